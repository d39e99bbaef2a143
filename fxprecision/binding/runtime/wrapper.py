"""What a bound module does around its `forward`.

It turns a `Scope` on within the modules that can reach a site, and off again within their other
children, so that the rest of the model pays nothing. Dynamo traces `Binding.run`.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fxprecision import serialization
from fxprecision._torch import dynamo_hints, nn_modules
from fxprecision.aliases import Args, Function, Kwargs, PreTrainedModel
from fxprecision.binding.runtime import batch_sampler, forwards, gemm_only, mode, sites, topk_replay
from fxprecision.binding.runtime.body_parts import BodyPart
from fxprecision.binding.runtime.operands import Memory
from fxprecision.binding.runtime.scope import Scope
from fxprecision.binding.runtime.sites import BoundSite, Owner, Path, Place, TokenInput
from fxprecision.body import rotary
from fxprecision.policy.model import Policy
from fxprecision.report import bound
from fxprecision.semantics import selection_bias
from fxprecision.semantics.contracts import OpContract, intercept_functions

if TYPE_CHECKING:
    from fxprecision.replay.state import ReplayState

Planned = list[tuple[nn.Module, "Binding"]]


@serialization.stored
@dataclass(eq=False)
class Binding:
    """What one module's wrapper does.

    Attributes:
        sites: The sites whose weights this module's code can reach. With none, and no contract,
            the wrapper only pauses the scope of its caller.
        paths: For each site, the way from this module to its weight and to its selection bias.
        joins: Whether a site's region goes on from here into the forward that calls this one.
        receives: Whether it is called with the values of a region that it is not part of.
        entry: How it takes its tokens, if a router runs within it.
        replay_state: Opens each call of the model, while routing is recorded or replayed.
        body: The module's part of the body, if the policy has a rule for that.
        scoped: False if the module is wrapped only for those, and leaves the scope as it is.
        met: The calls of contracts that the example run made.
    """

    policy: Policy
    classes: forwards.Classes
    sites: list[BoundSite] = field(default_factory=list)
    paths: list[tuple[Path, Path | None]] = field(default_factory=list)
    op_contracts: dict[str, OpContract] = field(default_factory=dict)
    met: set[str] = field(default_factory=set)
    joins: bool = False
    receives: bool = False
    scoped: bool = True
    active: bool = True
    entry: TokenInput | None = field(default_factory=TokenInput)
    body: BodyPart | None = None
    hook: RemovableHandle | None = None
    replay_state: "ReplayState | None" = field(default=None, init=False)

    def __post_init__(self) -> None:
        """A binding may be loaded in a process where `apply` has never run."""
        mode.prepare_dynamo()
        if self.body is not None and self.body.positions is not None:
            batch_sampler.cover()
        if self.op_contracts:
            intercept_functions(self.policy)

    def owners(self, module: nn.Module, index: int) -> tuple[Owner | None, Owner | None]:
        """Return where one site's weight and selection bias are kept, as the module is now."""
        weight, bias = self.paths[index]
        return sites.owner_at(module, weight), sites.owner_at(module, bias)

    def run(self, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        """Call the module's own `forward` under the policy."""
        eager = not torch.compiler.is_compiling()
        if not self.active or (eager and bound.thread.unbound):
            return forward(*args, **kwargs)
        if self.body is not None and self.body.changes_the_mode(args, kwargs):
            return self.body.run(self.run, module, forward, args, kwargs)
        replay = self.replay_state
        if replay is not None and replay.call is None and self.entry is not None:
            return replay.around(self.entry, self.run, module, forward, args, kwargs)
        if self.body is not None and (self.body.longest or self.body.positions):
            args, kwargs = self.body.completed(module, args, kwargs)
        if not self.scoped:
            return forward(*args, **kwargs)
        outer = mode.current_scope()
        if outer is None and not self.sites and not self.op_contracts:
            return forward(*args, **kwargs)
        if eager and outer is None and not self.op_contracts and len(self.sites) == 1:
            site, in_body = self.sites[0], self.body is not None and self.body.kernel is not None
            fast = site.facts.gemm_only and gemm_only.mode_for(site, module, forward, in_body)
            if fast is not None:
                with fast:
                    return forward(*args, **kwargs)
        inner, args, kwargs = self._entered(module, outer, args, kwargs)
        result = mode.with_scope(inner, forward, args, kwargs)
        if inner is None or inner.depth > 1:
            return result
        if outer is None:
            return mode.release(inner, result, None)
        return _released(inner, result, outer.memory)

    def _entered(
        self, module: nn.Module, outer: Scope | None, args: Args, kwargs: Kwargs
    ) -> tuple[Scope | None, Args, Kwargs]:
        """Return the scope for this call, if it needs one, and the arguments that it gets."""
        places, memory = self.places(module), Memory([], [])
        if outer is None:
            return Scope(places, self.op_contracts, memory), args, kwargs
        if self.joins:
            inner = Scope(places + outer.places, outer.op_contracts, outer.memory)
            inner.depth, inner.trains = outer.depth + 1, inner.trains or outer.trains
            return inner, args, kwargs
        if outer.memory.tags or outer.memory.origins:
            args, kwargs = _released(outer, (args, kwargs), memory)
        given = [v for v in (*args, *kwargs.values()) if isinstance(v, (nn.Parameter, nn.Module))]
        if memory.tags or given:  # it is handed wide values, or perhaps a site's weight
            places = places + outer.places
        needed = places or self.op_contracts
        return Scope(places, self.op_contracts, memory) if needed else None, args, kwargs

    def kept_in_fp32(self, module: nn.Module) -> list[Tensor]:
        """Return the tensors, in or below the module, that `.to(bfloat16)` must not round."""
        kept = [*rotary.frequencies(module).values()] if self.body and self.body.kernel else []
        for i, site in enumerate(self.sites):
            weight, bias = self.owners(module, i)
            wide_bias = site.rule is not None and selection_bias.is_wanted_wide(site.rule)
            owners = [weight] * site.stays_wide + [bias] * wide_bias
            kept += [nn_modules.own_tensor(*owner) for owner in owners if owner is not None]
        return kept

    def compile_config(self, model: PreTrainedModel, config: Any) -> object:
        """Return a `CompileConfig` of transformers, with our backend if that can fuse the body."""
        config = config or model._default_compile_config()
        stock = self.body is not None and config.backend == "inductor"
        return dataclasses.replace(config, backend="fxprecision") if stock else config

    def places(self, module: nn.Module) -> list[Place]:
        """Find the tensors of each site that has a rule, or whose choice is being followed."""
        found = []
        for i, site in enumerate(self.sites):
            if site.recipes or topk_replay.key_of(site) is not None:
                owner, bias_owner = self.owners(module, i)
                reason = sites.lost_weight(site, owner)
                if owner is None or reason is not None:
                    site.warn(f"{reason}; call apply again")
                else:
                    found.append(Place(site, owner, bias_owner))
        return found


def pre_hook(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    """Release the arguments ahead of the module's other hooks."""
    outer = mode.current_scope()
    if outer is None or outer.ignores((*args, *kwargs.values())):
        return None
    return _released(outer, (args, kwargs), outer.memory)


def _released(scope: Scope, values: object, into: Memory | None) -> Any:
    return mode.with_scope(None, mode.release, (scope, values, into), {})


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
            binding.hook = module.register_forward_pre_hook(pre_hook, **options)


def _uninstall(module: nn.Module, binding: Binding) -> None:
    binding.active, attributes = False, vars(module)
    if binding.hook is not None:
        binding.hook.remove()
    if attributes.get(bound.ATTRIBUTE) is binding:
        del attributes[bound.ATTRIBUTE]
        forwards.unwrap(module)


dynamo_hints.inline_only(pre_hook, _released, Binding._entered)
dynamo_hints.pass_through(Binding.run)
pre_hook.__module__ = serialization.__name__  # its name in a pickle
