"""Telling the user of work in the body that cannot be made invariant."""

import inspect
from types import FrameType
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fxprecision import events
from fxprecision._torch import autograd, compilation, dynamo_hints
from fxprecision.errors import warn
from fxprecision.kernels.gpu.hardware import is_capturing
from fxprecision.report.bound import ATTRIBUTE
from fxprecision.report.sites import Finding

if TYPE_CHECKING:
    from fxprecision.binding.runtime.body_parts import BodyPart


def _running_part() -> "BodyPart | None":
    """Return the body's part of the binding of the innermost module whose method is running.

    There is none within a compiled graph, whose ops were judged as it was traced.
    """
    frame: FrameType | None = inspect.currentframe()
    while frame is not None and not dynamo_hints.runs_a_graph(frame.f_code):
        if frame.f_code.co_varnames[:1] == ("self",):
            module = frame.f_locals.get("self")
            binding = vars(module).get(ATTRIBUTE) if isinstance(module, nn.Module) else None
            if binding is not None and binding.body is not None:
                return binding.body
        frame = frame.f_back
    return None


@dynamo_hints.constant
def report(op: str, why: str) -> None:
    """Warn, once for each kind of layer, that `op` has run in a bound model.

    In a graph that no binding made, the pass `lower_body` has already named it.
    """
    if autograd.in_backward() or (part := _running_part()) is None:
        return
    finding, record = Finding(part.path, op, why), part.record
    if traced := compilation.graph_being_compiled() is not None:
        # Only the outermost module is running, so prefer what an eager run has found.
        finding = next((known for known in record.told.values() if known.op == op), finding)
    if traced or torch.compiler.is_exporting():
        record.lasting[finding.key()] = finding
    events.body_findings.emit((record, finding))
    if finding.key() not in record.told:
        warn(finding)
        record.told[finding.key()] = finding


def can_read(tensor: Tensor) -> bool:
    """Whether a check may look at a tensor's values."""
    return not (torch.compiler.is_compiling() or tensor.is_meta or is_capturing(tensor.device))
