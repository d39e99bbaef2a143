"""`apply` with its handle, and `enforce`, for the code around a bound model."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fxprecision._torch import nn_modules
from fxprecision.aliases import Trainer
from fxprecision.binding.plan import (
    body_plan,
    copies,
    flash_attention,
    invariance_check,
    placement,
    ranks,
    storage,
)
from fxprecision.binding.runtime import batch_sampler, mode, wrapper
from fxprecision.binding.runtime.operands import Memory
from fxprecision.binding.runtime.scope import Scope
from fxprecision.errors import PolicyError, warn
from fxprecision.kernels import whole_rows
from fxprecision.passes import findings, runner
from fxprecision.passes.context import Context
from fxprecision.patching import modes_restored
from fxprecision.policy.model import Policy, PolicySource, resolve
from fxprecision.report.bound import bindings_in, state_of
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
        self._model = model = nn_modules.uncompiled(model)
        self._convert = convert
        if any(binding.replay_state is not None for _, binding in bindings_in(model)):
            raise ValueError("cannot apply a policy while routing is being recorded or replayed")
        ranks.check_policies(model, policy.fingerprint)
        flash_attention.replace(earlier := state_of(model).attention, [])
        self._attention = flash_attention.switches(model, policy)
        try:
            flash_attention.replace([], self._attention)
            lines = self._examine(inputs, policy, needs_sites)
            if self._attention and not any(
                b.body and b.body.record.takes_masks for _, b in self._planned
            ):
                # Only FlashAttention itself would then keep packed sequences apart.
                flash_attention.replace(self._attention, [])
                self._attention, lines = [], self._examine(inputs, policy, needs_sites)
        finally:
            flash_attention.replace(self._attention, earlier)
        if needs_sites and not (lines or self._planned):
            lines = ["no router or head was found"]
        for line in dict.fromkeys(lines):
            warn(line, 3)

    def _examine(self, inputs: Inputs, policy: Policy, needs_sites: bool) -> list[str]:
        """Run the model, with what loading has rounded restored for the while, and plan."""
        model = self._model
        self._runs = _runs(model, inputs, policy)
        self._rounded = rounded.in_model(model, self._contexts())
        rounded.refuse_the_lost(model, self._contexts(), self._rounded)
        conversions = storage.unround(self._rounded)
        try:
            self._runs = _runs(model, inputs, policy) if conversions else self._runs
            return self._plan(policy, needs_sites)
        finally:
            storage.restore(conversions)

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
            lines += ranks.thin_heads(contexts[0])
            lines += invariance_check.findings_of(model, self._planned, contexts[0])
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
                    warn(f"{name} {ODD}", 3)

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
        state, attention = state_of(self._model), self._attention
        flash_attention.replace(state.attention, attention)
        state.attention = attention
        report.notes += {f"{s.ours} attention runs in the place of {s.loaded}" for s in attention}
        copies.cover_draft_models(self._model)
        if first.body is not None:
            batch_sampler.cover()
        wrapper.replace(bindings_in(self._model), self._planned)
        ranks.turn_back(state.cuts)
        state.cuts = ranks.turn_weights(self._model, self._planned)
        state.dismissed.update(first.dismissed)
        held = [(weakref.ref(module), binding) for module, binding in self._planned]

        def unbind() -> None:
            planned: Any = [(module(), binding) for module, binding in held]
            wrapper.replace([pair for pair in planned if pair[0] is not None], [])
            storage.restore(conversions)
            if state.attention is attention:  # or a later binding has taken them over
                flash_attention.replace(attention, [])
                state.attention = []
                ranks.turn_back(state.cuts)

        return Handle(report, unbind)


def _runs(model: nn.Module, inputs: Inputs, policy: Policy) -> list[tuple[Recorder, Context]]:
    runs = [_run(model, inputs, policy)]
    if findings.unreached(model, [runs[0][1]]) or findings.unmet_contracts([runs[0][1]]):
        with contextlib.suppress(Exception), modes_restored(model):
            model.train(not model.training)  # it may take another branch
            runs.append(_run(model, inputs, policy))
    return runs


def _run(model: nn.Module, inputs: Inputs, policy: Policy) -> tuple[Recorder, Context]:
    recorder = recording.record(model, inputs, policy)[0]
    return recorder, recording.analysed(model, recorder, policy)


def apply(
    model: nn.Module | Trainer,
    args: object = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    policy: "PolicySource | None" = None,
    convert_weights: bool = False,
    replay: bool = False,
) -> Handle:
    """Bind a policy to a model, so that it holds in eager code and under any compile backend.

    The model is run on the example inputs to find its routers and heads. An earlier binding is
    replaced. On an error nothing changes.

    Args:
        model: A `torch.nn.Module`, or a transformers or TRL trainer, all of whose models are bound.
        args: Positional example inputs, as a tuple. A Hugging Face text model needs none.
        kwargs: Keyword example inputs.
        policy: A preset's name, a YAML or JSON file, a dict or a `Policy`. The default is
            `$FXPRECISION_POLICY`, or else "accurate".
        convert_weights: Store each site's weight in its rule's `weight_dtype`.
        replay: For TRL's GRPO and RLOO trainers: record each rollout's experts, and use them in
            the policy model's passes over that rollout.

    Returns:
        A handle with the `report` of sites. Its `remove()` takes the policy off.

    Raises:
        PolicyError: If the policy cannot be read, or cannot be honoured on this model.
        ValueError: If the model needs example inputs, and none are given, or `replay` cannot be
            honoured.

    Warns:
        PrecisionWarning: For each site, or likely site, that is left as it is.

    Example:
        >>> model = torch.nn.Sequential()
        >>> model.add_module("lm_head", torch.nn.Linear(64, 500, dtype=torch.bfloat16))
        >>> x = torch.randn(2, 64).bfloat16()
        >>> with fxprecision.apply(model, (x,)):
        ...     model(x).dtype
        torch.float32
    """
    trainers = sys.modules.get("transformers.trainer")
    if trainers is not None and isinstance(model, trainers.Trainer):
        from fxprecision.engines.trainers.binding import bind_trainer

        return bind_trainer(model, args, kwargs, policy, convert_weights, replay)
    if replay:
        raise ValueError(
            "replay=True needs a trainer; with a model, use record_routing and replay_routing"
        )
    inputs = recording.example_inputs(model, args, kwargs)
    try:
        loaded = resolve(policy)
    except PolicyError:
        ranks.from_all(model, "none that it can read")  # the others wait to compare theirs
        raise
    prepared = Prepared(model, inputs, loaded, convert_weights)
    prepared.warn_of_odd_heads()
    return prepared.bind()


@contextlib.contextmanager
def enforce(model: nn.Module) -> Iterator[None]:
    """Hold a bound model's policy in code outside it too, for this thread and a `with` block.

    That is for a fused loss which is handed `lm_head.weight`, such as Liger's. Each matmul of a
    site's weight then runs under the site's rule, also in a backward pass after the block.

    Args:
        model: A module that `apply` has bound.

    Raises:
        ValueError: If the model is not bound.

    Warns:
        PrecisionWarning: If a site's weight goes to a kernel that is no torch op.

    Example:
        >>> model = torch.nn.Sequential()
        >>> model.add_module("lm_head", torch.nn.Linear(64, 500, dtype=torch.bfloat16))
        >>> x = torch.randn(2, 64).bfloat16()
        >>> with fxprecision.apply(model, (x,)), fxprecision.enforce(model):
        ...     (x @ model.lm_head.weight.T).dtype
        torch.float32
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if not (bound := bindings_in(model)):
        raise ValueError("the model is not bound; call fxprecision.apply(model) first")
    places = {place.owner: place for module, binding in bound for place in binding.places(module)}
    own = Scope([p for p in places.values() if p.site.recipes], {}, Memory([], []))
    own.trains = True
    outer, inner = mode.modes_for(own)
    mode.switch(outer, inner)
    try:
        yield
    finally:
        mode.switch(inner, outer)
