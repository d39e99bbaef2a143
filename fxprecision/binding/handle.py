"""Binding a policy to one model, and the handle that undoes it."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fxprecision import torch_private
from fxprecision.binding import body_plan, copies, invariance_check, placement, storage
from fxprecision.binding.runtime import batch_sampler, wrapper
from fxprecision.errors import PolicyError, PrecisionWarning
from fxprecision.kernels import whole_rows
from fxprecision.passes import findings, runner
from fxprecision.passes.context import Context
from fxprecision.policy.model import Policy, PolicySource, resolve
from fxprecision.report import compile_state
from fxprecision.report.bound import bindings_in
from fxprecision.report.tables import Report
from fxprecision.semantics import contracts
from fxprecision.tracing import recording, rounded
from fxprecision.tracing.recording import Inputs, Recorder

ODD = (
    "has a vocabulary that is no multiple of 4, so on CUDA torch's own log_softmax of its logits "
    "follows their row in the batch; use fxprecision.log_probs(batch_invariant=True)"
)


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
    """All that binding a model needs, with nothing changed yet.

    `needs_sites` is False for a model that may well have none, such as a trainer's reward model.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Inputs,
        policy: Policy,
        convert: bool,
        needs_sites: bool = True,
    ) -> None:
        self._model = model = torch_private.uncompiled(model)
        self._convert = convert
        if any(binding.steering is not None for _, binding in bindings_in(model)):
            raise ValueError("cannot apply a policy while routing is being recorded or replayed")
        self._runs = _runs(model, inputs, policy)
        self._rounded = rounded.in_model(model, self._contexts())
        rounded.refuse_the_lost(model, self._contexts(), self._rounded)
        conversions = storage.unround(self._rounded)
        try:
            self._runs = _runs(model, inputs, policy) if conversions else self._runs
            lines = self._plan(policy, needs_sites)
        finally:
            storage.restore(conversions)
        lines = lines or ["no router or head was found"] * (needs_sites and not self._planned)
        for line in dict.fromkeys(lines):
            warnings.warn(f"fxprecision: {line}", PrecisionWarning, stacklevel=4)

    def _plan(self, policy: Policy, needs_sites: bool) -> list[str]:
        """Decide on the bindings, and return what the user must be warned of."""
        model = self._model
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
        for context in contexts:
            runner.run(context, runner.REWRITES)  # on the record: it checks contracts, and reports
            lines += [*context.warnings, *map(str, context.suspects)]
        sites = [found.site for context in contexts for found in context.found]
        lines += findings.unmatched_rules(policy, sites) if needs_sites else []
        if contexts[0].body is not None:
            lines += invariance_check.findings_of(model, self._planned, contexts[0].body)
        for site in self._sites.values() if body_plan.half_of(model) else ():
            wide = site.rule is not None and site.rule.weight_dtype in ("keep", "float32")
            site.stays_wide = wide and site.rule.role == "router"  # type: ignore[union-attr]
        return lines

    def _contexts(self) -> list[Context]:
        return [context for _, context in self._runs]

    def warn_of_odd_heads(self) -> None:
        """For a user who takes log-probs outside the model. A bound trainer's are ours."""
        first = self._contexts()[0]
        for found in first.found if first.body is not None else ():
            weight, name = first.stored(found.leaf), found.site.weight
            if found.site.role == "lm_head" and weight is not None:
                logits = torch.empty((0, found.site.shape[0]), device=weight.device)
                if whole_rows.is_misaligned(logits):
                    warnings.warn(f"fxprecision: {name} {ODD}", PrecisionWarning, stacklevel=4)

    def bind(self) -> Handle:
        first = self._contexts()[0]
        known = {found.site.weight for found in first.found}
        report = first.report()
        report.sites += [s.site for name, s in self._sites.items() if name not in known and s.site]
        report.notes += rounded.notes_on(self._rounded)
        conversions = storage.unround(self._rounded)
        try:
            conversions += storage.convert(self._contexts()) if self._convert else []
        except BaseException:
            storage.restore(conversions)
            raise
        copies.cover_draft_models(self._model)
        if first.body is not None:
            batch_sampler.cover()
        wrapper.replace(bindings_in(self._model), self._planned)
        compile_state.entry_of(self._model).dismissed.update(first.dismissed)
        held = [(weakref.ref(module), binding) for module, binding in self._planned]

        def unbind() -> None:
            planned: Any = [(module(), binding) for module, binding in held]
            wrapper.replace([pair for pair in planned if pair[0] is not None], [])
            storage.restore(conversions)

        return Handle(report, unbind)


def _runs(model: nn.Module, inputs: Inputs, policy: Policy) -> list[tuple[Recorder, Context]]:
    runs = [_run(model, inputs, policy)]
    if findings.unreached(model, [runs[0][1]]) or findings.unmet_contracts([runs[0][1]]):
        with (
            contextlib.suppress(Exception),
            _in_the_other_mode(model),
        ):  # it may take another branch
            runs.append(_run(model, inputs, policy))
    return runs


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
    prepared = Prepared(model, inputs, loaded, convert_weights)
    prepared.warn_of_odd_heads()
    return prepared.bind()
