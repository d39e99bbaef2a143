"""`apply`, and the handle that undoes it."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from fxprecision import torch_private
from fxprecision.binding import wrapper
from fxprecision.binding.wrapper import Binding
from fxprecision.errors import PolicyError, PrecisionWarning
from fxprecision.frontends import placement, recording, storage
from fxprecision.frontends.verification import unmatched_rules
from fxprecision.passes import runner
from fxprecision.policy.model import PolicySource, resolve
from fxprecision.report.tables import Report


class Handle:
    """A bound policy. `remove()` undoes it, as does leaving a `with` block."""

    def __init__(
        self, bindings: list[Binding], conversions: list[storage.Conversion], report: Report
    ) -> None:
        self.report = report
        self._bindings, self._conversions = bindings, conversions

    def remove(self) -> None:
        for binding in self._bindings:
            wrapper.uninstall(binding)
        storage.restore(self._conversions)
        self._bindings, self._conversions = [], []

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def apply(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    policy: "PolicySource | None" = None,
    convert_weights: bool = False,
) -> Handle:
    """Bind a policy to the model, so that it holds in eager code and under any compile backend.

    The model is run once on the example inputs to find its sites. An earlier binding is replaced.
    `convert_weights` stores each weight in its rule's `weight_dtype`. On an error nothing changes.
    """
    loaded = resolve(policy)
    inputs = recording.example_inputs(model, args, kwargs)
    inner = torch_private.uncompiled(model)
    context = recording.survey(inner, inputs, loaded)
    for found in context.found:
        if not context.names.homes(found.leaf):
            raise PolicyError(
                f"cannot bind a {found.site.role} of shape {found.site.shape}: its weight is no "
                "parameter or buffer of the model"
            )
    bindings = placement.plan(inner, context)
    runner.run(context, runner.REWRITES)  # on the record only: it checks contracts, and reports
    runner.warn(context)
    for finding in unmatched_rules(context) or (
        [] if bindings else ["no router or head was found"]
    ):
        warnings.warn(f"fxprecision: {finding}", PrecisionWarning, stacklevel=2)
    conversions = storage.convert(context) if convert_weights else []
    for earlier in wrapper.bindings_in(inner):
        wrapper.uninstall(earlier)
    for binding in bindings:
        wrapper.install(binding)
    return Handle(bindings, conversions, context.report())
