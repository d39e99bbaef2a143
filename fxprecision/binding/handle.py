"""Binding a policy to one model, and the handle that undoes it."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from fxprecision import torch_private
from fxprecision.binding import body_trial, copies, placement, storage, wrapper
from fxprecision.errors import PolicyError, PrecisionWarning
from fxprecision.passes import findings, runner
from fxprecision.passes.context import Context
from fxprecision.policy.model import Policy, PolicySource, resolve
from fxprecision.report import ledger
from fxprecision.report.bound import bindings_in
from fxprecision.report.tables import Report
from fxprecision.semantics import contracts
from fxprecision.tracing import checkpoints, recording
from fxprecision.tracing.recording import Inputs, Recorder


class Handle:
    """What `apply` returns. Leaving a `with` block on it calls `remove()`.

    Attributes:
        report: Each router and head that was found, and what the policy does to it.
    """

    def __init__(self, report: Report, *undo: Callable[[], None]) -> None:
        self.report, self._undo = report, list(undo)

    def remove(self) -> None:
        """Take the policy off, and convert weights back. A second call does nothing."""
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class Prepared:
    """All that binding a model needs, with nothing changed yet."""

    def __init__(self, model: nn.Module, inputs: Inputs, policy: Policy, convert: bool) -> None:
        self._model = model = torch_private.uncompiled(model)
        self._convert = convert
        if any(binding.steering is not None for _, binding in bindings_in(model)):
            raise ValueError("cannot apply a policy while routing is being recorded or replayed")
        self._runs = [_run(model, inputs, policy)]
        if findings.unreached(model, self._contexts()) or findings.unmet_contracts(
            self._contexts()
        ):
            # The other mode may take another branch.
            with contextlib.suppress(Exception), _in_the_other_mode(model):
                self._runs.append(_run(model, inputs, policy))
        contexts = self._contexts()
        for context in contexts:
            for found in context.found:
                if not context.view.owners(found.leaf):
                    raise PolicyError(
                        f"cannot bind a {found.site.role} of shape {found.site.shape}: its weight "
                        "is no parameter or buffer of the model"
                    )
        self._planned = placement.plan(model, self._runs)
        self._sites = {s.name: s for _, binding in self._planned for s in binding.sites}
        lines = [str(s) for s in findings.unreached(model, contexts) if s.weight not in self._sites]
        lines += contracts.warnings_for(findings.unmet_contracts(contexts))
        self._stored = checkpoints.unrounded(model, contexts)
        lines += [each.complaint() for each in self._stored if not (convert and each.fits_rule)]
        for context in contexts:
            runner.run(context, runner.REWRITES)  # on the record: it checks contracts, and reports
            lines += [*context.warnings, *map(str, context.suspects)]
        lines += findings.unmatched_rules(policy, [f.site for c in contexts for f in c.found])
        if contexts[0].body is not None:
            lines += body_trial.findings_of(model, self._planned, contexts[0].body)
        for line in dict.fromkeys(lines or ["no router or head was found"] * (not self._planned)):
            warnings.warn(f"fxprecision: {line}", PrecisionWarning, stacklevel=4)

    def _contexts(self) -> list[Context]:
        return [context for _, context in self._runs]

    def bind(self) -> Handle:
        first = self._contexts()[0]
        known = {found.site.weight for found in first.found}
        report = first.report()
        report.sites += [s.site for name, s in self._sites.items() if name not in known and s.site]
        conversions = storage.convert(self._contexts(), self._stored) if self._convert else []
        copies.cover_draft_models(self._model)
        wrapper.replace(bindings_in(self._model), self._planned)
        ledger.entry_of(self._model).dismissed.update(first.dismissed)
        held = [(weakref.ref(module), binding) for module, binding in self._planned]

        def unbind() -> None:
            planned: Any = [(module(), binding) for module, binding in held]
            wrapper.replace([pair for pair in planned if pair[0] is not None], [])
            storage.restore(conversions)

        return Handle(report, unbind)


def _run(model: nn.Module, inputs: Inputs, policy: Policy) -> tuple[Recorder, Context]:
    recorder = recording.record(model, inputs, policy)[0]
    return recorder, recording.analysed(model, recorder, policy)


@contextlib.contextmanager
def _in_the_other_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.train(not model.training)
        yield
    finally:
        for module, training in modes:
            module.training = training


def bind(
    model: nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    policy: "PolicySource | None",
    convert_weights: bool,
) -> Handle:
    loaded, inputs = resolve(policy), recording.example_inputs(model, args, kwargs)
    return Prepared(model, inputs, loaded, convert_weights).bind()
