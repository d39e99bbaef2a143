"""Telling the user of work in the body that cannot be made invariant."""

import inspect
import warnings
from typing import Any

import torch
from torch import nn

from fxprecision import events, torch_private
from fxprecision.errors import PrecisionWarning
from fxprecision.report.body import Finding
from fxprecision.report.bound import ATTRIBUTE


def _running_part() -> Any:
    """Return the body's part of the binding of the innermost module whose method is running.

    There is none within a compiled graph, whose ops were judged as it was traced.
    """
    frame: Any = inspect.currentframe()
    while frame is not None and not torch_private.runs_a_graph(frame.f_code):
        if frame.f_code.co_varnames[:1] == ("self",):
            module = frame.f_locals.get("self")
            binding = vars(module).get(ATTRIBUTE) if isinstance(module, nn.Module) else None
            if binding is not None and binding.body is not None:
                return binding.body
        frame = frame.f_back
    return None


@torch_private.constant
def report(op: str, why: str) -> None:
    """Warn, once for each kind of layer, that `op` has run in a bound model.

    In a graph that no binding made, the pass `lower_body` has already named it.
    """
    if torch_private.in_backward() or (part := _running_part()) is None:
        return
    finding, record = Finding(part.path, op, why), part.record
    if traced := torch_private.graph_being_compiled() is not None:
        # Only the outermost module is running, so prefer what an eager run has found.
        finding = next((known for known in record.told.values() if known.op == op), finding)
    if traced or torch.compiler.is_exporting():
        record.lasting[finding.key()] = finding
    events.body_findings.emit((record, finding))
    if finding.key() not in record.told:
        warnings.warn(f"fxprecision: {finding}", PrecisionWarning, stacklevel=2)
        record.told[finding.key()] = finding
