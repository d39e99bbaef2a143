"""What a bound module does around its `forward`.

It turns a `Scope` on within the modules that can reach a site, and off again within their other
children, so that the rest of the model pays nothing. Dynamo traces `Binding.run`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fxprecision import released, torch_private
from fxprecision.binding import batch_sampler, choosing, forwards, gemm_only, migrations, scope
from fxprecision.binding.body_mode import BodyMode
from fxprecision.binding.body_parts import Part
from fxprecision.binding.facts import Entry
from fxprecision.binding.memory import Memory
from fxprecision.binding.scope import Scope
from fxprecision.binding.sites import BoundSite, Owner, Path, Place, lost_weight, owner_at
from fxprecision.body import rotary, running
from fxprecision.policy.model import Policy
from fxprecision.report import bound
from fxprecision.semantics import calls, selection_bias
from fxprecision.semantics.contracts import OpContract, intercept_functions

Planned = list[tuple[nn.Module, "Binding"]]

__getattr__ = released.forwarder(__name__)


def _prepare_dynamo() -> None:
    """Let our modes see the same calls in compiled code as in eager code."""
    torch_private.show_hidden_calls(Scope, calls.is_an_op)
    torch_private.show_hidden_calls(BodyMode, calls.is_an_op)
    torch_private.show_hidden_calls(BodyMode, running.is_the_models)


class Binding:
    """What one module's wrapper does.

    Attributes:
        sites: The sites whose weights this module's code can reach. With none, and no contract,
            the wrapper only pauses the scope of its caller.
        paths: For each site, the way from this module to its weight and to its selection bias.
        joins: Whether a site's region goes on from here into the forward that calls this one.
        receives: Whether it is called with the values of a region that it is not part of.
        entry: How it takes its tokens, if a router runs within it.
        steering: Opens each call of the model, while routing is recorded or replayed.
        body: The module's part of the body, if the policy has a rule for that.
        scoped: False if the module is wrapped only for those, and leaves the scope as it is.
        met: The calls of contracts that the example run made. Older releases did not note them.
    """

    entry: Entry | None = Entry()
    steering: Any = None
    body: Part | None = None
    scoped = True
    met: set[str] | None = None

    def __init__(self, policy: Policy, classes: forwards.Classes) -> None:
        self.policy, self.classes = policy, classes
        self.sites: list[BoundSite] = []
        self.paths: list[tuple[Path, Path | None]] = []
        self.op_contracts: dict[str, OpContract] = {}
        self.joins, self.receives, self.active = False, False, True
        self.hook: RemovableHandle | None = None
        _prepare_dynamo()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "steering"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.of_binding(state))
        _prepare_dynamo()
        if self.body is not None and self.body.positions is not None:
            batch_sampler.cover()
        if self.op_contracts:
            intercept_functions(self.policy)

    def owners(self, module: nn.Module, index: int) -> tuple[Owner | None, Owner | None]:
        """Return where one site's weight and selection bias are kept, as the module is now."""
        if not self.paths:
            return self.sites[index].owners
        weight, bias = self.paths[index]
        return owner_at(module, weight), owner_at(module, bias)

    def run(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call the module's own `forward` under the policy."""
        eager = not torch.compiler.is_compiling()
        if not self.active or (eager and bound.thread.unbound):
            return forward(*args, **kwargs)
        if self.body is not None and self.body.changes_the_mode():
            return self.body.run(self.run, module, forward, args, kwargs)
        if self.steering is not None and self.steering.call is None:
            return self.steering.around(self.entry, self.run, module, forward, args, kwargs)
        if self.body is not None and (self.body.longest or self.body.positions):
            args, kwargs = self.body.completed(module, args, kwargs)
        if not self.scoped:
            return forward(*args, **kwargs)
        outer = scope.current()
        if outer is None and not self.sites and not self.op_contracts:
            return forward(*args, **kwargs)
        if eager and outer is None and not self.op_contracts and len(self.sites) == 1:
            site, in_body = self.sites[0], self.body is not None and self.body.kernel is not None
            if site.facts.gemm_only and (
                mode := gemm_only.mode_for(site, module, forward, in_body)
            ):
                with mode:
                    return forward(*args, **kwargs)
        inner, args, kwargs = self._entered(module, outer, args, kwargs)
        result = scope.within(inner, outer, forward, args, kwargs)
        if inner is None or inner.depth > 1:
            return result
        if outer is None:
            return inner.release(result)
        return scope.within(None, outer, inner.release, (result, outer.memory), {})

    def _entered(
        self, module: nn.Module, outer: Scope | None, args: Any, kwargs: Any
    ) -> tuple[Scope | None, Any, Any]:
        """Return the scope for this call, if it needs one, and the arguments that it gets."""
        places, memory = self.places(module), Memory([], [])
        if outer is None:
            return Scope(places, self.op_contracts, memory), args, kwargs
        if self.joins:
            inner = Scope(places + outer.places, outer.op_contracts, outer.memory, outer.depth + 1)
            inner.trains = inner.trains or outer.trains
            return inner, args, kwargs
        if outer.memory.tags or outer.memory.origins:
            args, kwargs = _released(outer, (args, kwargs), memory)
        given = [v for v in (*args, *kwargs.values()) if isinstance(v, (nn.Parameter, nn.Module))]
        if memory.tags or given:  # it is handed wide values, or perhaps a site's weight
            places = places + outer.places
        needed = places or self.op_contracts
        return Scope(places, self.op_contracts, memory) if needed else None, args, kwargs

    def kept_in_fp32(self, module: nn.Module) -> list[Any]:
        """Return the tensors, in or below the module, that `.to(bfloat16)` must not round."""
        kept = [*rotary.frequencies(module).values()] if self.body and self.body.kernel else []
        for i, site in enumerate(self.sites):
            weight, bias = self.owners(module, i)
            wide_bias = site.rule is not None and selection_bias.is_wanted_wide(site.rule)
            owners = [weight] * site.stays_wide + [bias] * wide_bias
            kept += [torch_private.own_tensor(*owner) for owner in owners if owner is not None]
        return kept

    def places(self, module: nn.Module) -> list[Place]:
        """Find the tensors of each site that has a rule, or whose choice is being followed."""
        found = []
        for i, site in enumerate(self.sites):
            if site.recipes or choosing.key_of(site) is not None:
                owner, bias_owner = self.owners(module, i)
                reason = lost_weight(site, owner)
                if owner is None or reason is not None:
                    site.warn(f"{reason}; call apply again")
                else:
                    found.append(Place(site, owner, bias_owner))
        return found


def _hand_over(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Release the arguments ahead of the module's other hooks. Pickles name this function."""
    outer = scope.current()
    if outer is None or outer.ignores((*args, *kwargs.values())):
        return None
    return _released(outer, (args, kwargs), outer.memory)


def _released(outer: Scope, values: Any, into: Memory | None) -> Any:
    return scope.within(None, outer, outer.release, (values, into), {})


def bound_forward(binding: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The wrapper that pickles of 0.1.0 and 0.2.0 hold as a module's `forward` attribute."""
    module, forward = binding.module, binding.inner
    if forward is None:
        forward = functools.partial(type(module).forward, module)
    return binding.run(module, forward, args, kwargs)


@contextlib.contextmanager
def installed(model: nn.Module, planned: Planned) -> Iterator[None]:
    """Put other bindings in the place of the model's own, for the length of a block."""
    own = bound.bindings_in(model)
    replace(own, planned)
    try:
        yield
    finally:
        replace(planned, own)


def replace(old: Planned, new: Planned) -> None:
    """Take the `old` bindings off their modules, and put the `new` ones on."""
    for module, binding in old:
        _uninstall(module, binding)
    for module, binding in new:
        binding.active, vars(module)[bound.ATTRIBUTE] = True, binding
        forwards.wrap(module, binding.classes)
        if binding.receives:
            options = {"prepend": True, "with_kwargs": True}
            binding.hook = module.register_forward_pre_hook(_hand_over, **options)


def _uninstall(module: nn.Module, binding: Any) -> None:
    binding.active, attributes = False, vars(module)
    if binding.hook is not None:
        binding.hook.remove()
    if attributes.get(bound.ATTRIBUTE) is binding:
        del attributes[bound.ATTRIBUTE]
        forwards.unwrap(module)
    if getattr(attributes.get("forward"), "func", None) is bound_forward:
        del attributes["forward"]
        if binding.inner is not None:
            attributes["forward"] = binding.inner


torch_private.inline_only(_hand_over, _released, Binding._entered)
torch_private.pass_through(Binding.run, bound_forward)
