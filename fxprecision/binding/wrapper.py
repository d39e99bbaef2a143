"""The wrapper around a bound module's `forward`.

It turns a `Scope` on within the modules that can reach a site, and off again within their other
children, so that the rest of the model pays nothing.

A bound module gets a subclass of its class, under the same name. So the wrapper is handed the
module that is really called, a replica too, and nothing refers back to that module.
"""

import contextlib
import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.hooks import RemovableHandle

from fxprecision import torch_private
from fxprecision.binding import choosing, scope
from fxprecision.binding.memory import Memory
from fxprecision.binding.scope import Scope
from fxprecision.binding.sites import BoundSite, Path, Place, home_at
from fxprecision.policy.model import Policy
from fxprecision.semantics.contracts import Terms

Planned = list[tuple[nn.Module, "Binding"]]

_classes: weakref.WeakValueDictionary[type, Any] = weakref.WeakValueDictionary()
_thread = threading.local()


class Binding:
    """What one module's wrapper does. The defaults on the class serve pickles of 0.1.0."""

    paths: list[tuple[Path, Path | None]] | None = None  # to each site's weight and bias
    joins = True  # whether a region goes on from here in the forward that calls this one
    as_attribute = True  # whether the wrapper is an attribute of the module, and not in its class
    module: nn.Module  # only then
    inner: Any = None  # the attribute that it replaced, such as accelerate's wrapper
    call: Any = None  # learns of each call of the model, while routing is recorded or replayed

    def __init__(self, policy: Policy) -> None:
        self.policy, self.paths, self.joins = policy, [], False
        self.sites: list[BoundSite] = []
        self.terms: dict[str, Terms] = {}
        self.receives = False  # whether it is called with the values of a region that it is not in
        self.hook: RemovableHandle | None = None
        self.active = True

    def places(self, module: nn.Module) -> list[Place]:
        """Find the tensors of each site that has a rule, as the module is now."""
        found = []
        for i, site in enumerate(self.sites):
            if not site.recipes and choosing.key_of(site) is None:
                continue
            if self.paths is None:
                found.append(Place(site, site.home, site.bias_home))
                continue
            home, bias_home = home_at(module, self.paths[i][0]), home_at(module, self.paths[i][1])
            if home is not None and isinstance(torch_private.own_tensor(*home), Tensor):
                found.append(Place(site, home, bias_home))
            else:
                site.warn("its module has been replaced by one without it; call apply again")
        return found


def _hand_over(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Release the arguments ahead of the module's other hooks, which run outside `forward`."""
    outer = scope.current()
    if outer is None or outer.ignores((*args, *kwargs.values())):
        return None
    return _released(outer, (args, kwargs), outer.memory)


def _released(outer: Scope, values: Any, into: Memory | None) -> Any:
    return scope.within(None, outer, outer.release, (values, into), {})


def _run(
    binding: Any, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    traced = torch.compiler.is_compiling()
    if binding is None or not binding.active or (not traced and getattr(_thread, "unbound", False)):
        return forward(*args, **kwargs)
    if binding.call is not None:
        binding.call.begin(binding, args, kwargs)
    outer = scope.current()
    if outer is None and not binding.sites and not binding.terms:
        return forward(*args, **kwargs)
    inner, args, kwargs = _entered(binding, module, outer, args, kwargs)
    result = scope.within(inner, outer, forward, args, kwargs)
    if inner is None or inner.depth > 1 or inner.idle:
        return result
    if outer is None:
        return inner.release(result)
    return scope.within(None, outer, inner.release, (result, outer.memory), {})


def _entered(
    binding: Binding, module: nn.Module, outer: Scope | None, args: Any, kwargs: Any
) -> tuple[Scope | None, Any, Any]:
    """Return the scope for this call, if it needs one, and the arguments that it gets."""
    places, memory = binding.places(module), Memory([], [])
    if outer is None:
        return Scope(places, binding.terms, memory), args, kwargs
    if binding.joins and (binding.paths is not None or binding.sites):
        inner = Scope(places + outer.places, outer.terms, outer.memory, outer.depth + 1)
        inner.trains = inner.trains or outer.trains
        return inner, args, kwargs
    if outer.memory.tags or outer.memory.origins:
        args, kwargs = _released(outer, (args, kwargs), memory)
    given = [v for v in (*args, *kwargs.values()) if isinstance(v, (nn.Parameter, nn.Module))]
    if memory.tags or given:  # it is handed wide values, or perhaps a site's weight
        places = places + outer.places
    return Scope(places, binding.terms, memory) if places or binding.terms else None, args, kwargs


def bound_forward(binding: Binding, /, *args: Any, **kwargs: Any) -> Any:
    """The wrapper as an attribute, for a module whose class is not ours to change."""
    module, forward = binding.module, binding.inner
    if forward is None:
        forward = functools.partial(type(module).forward, module)
    return _run(binding, module, forward, args, kwargs)


def _bound_class(base: Any) -> Any:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        binding = self._fxprecision_binding
        own = binding if binding is not None and not binding.as_attribute else None
        return _run(own, self, functools.partial(base.forward, self), args, kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        if type(self) is not _classes[base]:
            return base.__reduce_ex__(self, protocol)
        return _blank, (base,), self.__getstate__()

    if (known := _classes.get(base)) is not None:
        return known
    # Dynamo counts compilations by code object, so each class gets its own.
    forward.__code__ = forward.__code__.replace()
    functools.update_wrapper(forward, base.forward)  # `generate` reads its signature
    members = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "_fxprecision_binding": None,
        **{name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")},
    }
    made = types.new_class(base.__name__, (base,), {}, lambda space: space.update(members))
    _classes[base] = made
    return made


def _blank(base: type) -> nn.Module:
    """Pickles name this."""
    return object.__new__(_bound_class(base))


def _has_our_class(module: nn.Module) -> bool:
    return "_fxprecision_binding" in vars(type(module))


def bindings_in(model: nn.Module) -> Planned:
    found = [(module, vars(module).get("_fxprecision_binding")) for module in model.modules()]
    return [
        (module, binding) for module, binding in found if binding is not None and binding.active
    ]


def sites_in(model: nn.Module) -> list[BoundSite]:
    return list({id(s): s for _, binding in bindings_in(model) for s in binding.sites}.values())


def weights_in(model: nn.Module) -> dict[int, BoundSite]:
    """Return each bound site by the id of its weight, those without a rule too."""
    found = {}
    for module, binding in bindings_in(model):
        for i, site in enumerate(binding.sites):
            home = site.home if binding.paths is None else home_at(module, binding.paths[i][0])
            if home is not None:
                found[id(torch_private.own_tensor(*home))] = site
    return found


def policy_of(model: nn.Module) -> Policy | None:
    return next((binding.policy for _, binding in bindings_in(model)), None)


@contextlib.contextmanager
def unbound() -> Iterator[None]:
    """Let this thread's eager code run as it is written, for the length of a block."""
    before, _thread.unbound = getattr(_thread, "unbound", False), True
    try:
        yield
    finally:
        _thread.unbound = before


@contextlib.contextmanager
def installed(model: nn.Module, planned: Planned) -> Iterator[None]:
    """Put other bindings in the place of the model's own, for the length of a block."""
    own = bindings_in(model)
    replace(own, planned)
    try:
        yield
    finally:
        replace(planned, own)


def replace(old: Planned, new: Planned) -> None:
    for module, binding in old:
        _uninstall(module, binding)
    for module, binding in new:
        _install(module, binding)


def _install(module: nn.Module, binding: Binding) -> None:
    binding.active = True
    # Whoever has made a class for this one module expects to find it there.
    custom = is_parametrized(module) or isinstance(module, torch.fx.GraphModule)
    binding.as_attribute = "forward" in vars(module) or custom or binding.paths is None
    if binding.as_attribute:
        binding.module, binding.inner = module, vars(module).get("forward")
        wrapper = functools.partial(bound_forward, binding)
        functools.update_wrapper(
            wrapper, module.forward, assigned=("__name__", "__doc__"), updated=()
        )
        vars(module)["forward"] = wrapper
    elif not hasattr(type(module), "_fxprecision_binding"):
        module.__class__ = _bound_class(type(module))
    vars(module)["_fxprecision_binding"] = binding
    if binding.receives:
        binding.hook = module.register_forward_pre_hook(_hand_over, prepend=True, with_kwargs=True)


def _uninstall(module: nn.Module, binding: Binding) -> None:
    """If something has wrapped our wrapper since, ours stays in place and does nothing."""
    binding.active = False
    if binding.hook is not None:
        binding.hook.remove()
    attributes = vars(module)
    if attributes.get("_fxprecision_binding") is binding:
        del attributes["_fxprecision_binding"]
        if _has_our_class(module):
            module.__class__ = type(module).__bases__[0]
    if getattr(attributes.get("forward"), "args", None) == (binding,):
        del attributes["forward"]
        if binding.inner is not None:
            attributes["forward"] = binding.inner


torch_private.inline_only(_hand_over, _released, _entered)
torch_private.pass_through(_run, bound_forward)
