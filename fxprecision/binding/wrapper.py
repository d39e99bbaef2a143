"""The wrapper that takes the place of a bound module's `forward`.

It turns a `Scope` on within the modules that a region spans, and off again within their other
children, so that the rest of the model pays nothing.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from fxprecision import torch_private
from fxprecision.binding.scope import BoundSite, Scope
from fxprecision.policy.model import Policy
from fxprecision.semantics.contracts import Terms


class Binding:
    """The wrapper of one module's `forward`. It survives `deepcopy` and pickling."""

    def __init__(self, module: nn.Module, policy: Policy) -> None:
        self.module, self.policy = module, policy
        self.inner: Any = None  # an earlier wrapper, such as accelerate's
        self.sites: list[BoundSite] = []
        self.terms: dict[str, Terms] = {}
        self.pauses = False  # whether this module runs inside a region without being part of it
        self.receives = False  # whether it pauses, and is called with the region's values
        self.hook: RemovableHandle | None = None
        self.active = True


def _hand_over(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Release the arguments ahead of the module's other hooks, which run outside `forward`."""
    outer = torch_private.current_function_mode()
    if not isinstance(outer, Scope):
        return None
    torch_private.change_mode_stack(_pop, outer)
    try:
        return outer.release(args), outer.release(kwargs)
    finally:
        torch_private.change_mode_stack(_push, outer)


def bound_forward(binding: Binding, /, *args: Any, **kwargs: Any) -> Any:
    outer = torch_private.current_function_mode()
    if not binding.active or not isinstance(outer, Scope):
        return _scoped(binding, args, kwargs)
    if not binding.pauses:
        if binding.sites and any(site is binding.sites[0] for site in outer.sites):
            return _forward(binding, args, kwargs)
        return _scoped(binding, args, kwargs)
    torch_private.change_mode_stack(_pop, outer)
    try:
        return _scoped(binding, outer.release(args), outer.release(kwargs))
    finally:
        torch_private.change_mode_stack(_push, outer)


def _scoped(binding: Binding, args: Any, kwargs: Any) -> Any:
    if not binding.active or not (binding.sites or binding.terms):
        return _forward(binding, args, kwargs)
    scope = Scope(binding.sites, binding.terms)
    torch_private.change_mode_stack(_push, scope)
    try:
        result = _forward(binding, args, kwargs)
    finally:
        torch_private.change_mode_stack(_pop, scope)
    return scope.release(result)


def _forward(binding: Binding, args: Any, kwargs: Any) -> Any:
    if binding.inner is not None:
        return binding.inner(*args, **kwargs)
    return type(binding.module).forward(binding.module, *args, **kwargs)


def _push(scope: "Scope") -> None:
    scope.__enter__()


def _pop(scope: "Scope") -> None:
    scope.__exit__(None, None, None)


def bindings_in(model: nn.Module) -> list[Binding]:
    found = [vars(module).get("_fxprecision_binding") for module in model.modules()]
    return [binding for binding in found if binding is not None and binding.active]


def sites_in(model: nn.Module) -> list[BoundSite]:
    return list({id(s): s for binding in bindings_in(model) for s in binding.sites}.values())


def policy_of(model: nn.Module) -> Policy | None:
    return next((binding.policy for binding in bindings_in(model)), None)


@contextlib.contextmanager
def unbound(model: nn.Module) -> Iterator[None]:
    """Let the model run as it is written, for the length of a block."""
    bindings = bindings_in(model)
    for binding in bindings:
        binding.active = False
    try:
        yield
    finally:
        for binding in bindings:
            binding.active = True


@contextlib.contextmanager
def installed(model: nn.Module, bindings: list[Binding]) -> Iterator[None]:
    """Put `bindings` in the place of the model's own, for the length of a block."""
    with unbound(model):
        own = [vars(binding.module).get("_fxprecision_binding") for binding in bindings]
        for binding in bindings:
            install(binding)
        try:
            yield
        finally:
            for binding, earlier in zip(bindings, own, strict=True):
                uninstall(binding)
                if earlier is not None:
                    vars(binding.module)["_fxprecision_binding"] = earlier


def install(binding: Binding) -> None:
    module = binding.module
    binding.inner, binding.active = vars(module).get("forward"), True
    wrapper = functools.partial(bound_forward, binding)
    # `generate` reads the signature of `forward`.
    functools.update_wrapper(wrapper, module.forward, assigned=("__name__", "__doc__"), updated=())
    vars(module).update(forward=wrapper, _fxprecision_binding=binding)
    if binding.receives:
        binding.hook = module.register_forward_pre_hook(_hand_over, prepend=True, with_kwargs=True)


def uninstall(binding: Binding) -> None:
    """If something has wrapped our wrapper since, ours stays in place and does nothing."""
    binding.active = False
    if binding.hook is not None:
        binding.hook.remove()
    attributes = vars(binding.module)
    if attributes.get("_fxprecision_binding") is binding:
        del attributes["_fxprecision_binding"]
    if getattr(attributes.get("forward"), "args", None) == (binding,):
        del attributes["forward"]
        if binding.inner is not None:
            attributes["forward"] = binding.inner


torch_private.inline_only(_push, _pop, _hand_over)
