"""Putting a wrapper around a module's `forward`, and keeping it there when the module is patched.

The wrapper lives in a subclass with the same name. So it is handed the module that is really
called, a DataParallel replica too, and nothing refers back to that module. Whatever is later
assigned to `forward`, on the module or on its class, is wrapped in turn.

A wrapper calls `run` of the binding that it finds on the module, and is inert without one.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from fxprecision import serialization
from fxprecision._torch import dynamo_hints
from fxprecision.aliases import Function
from fxprecision.ir import dtypes
from fxprecision.report.bound import ATTRIBUTE

_MARK = "_fxprecision_wrapper"


def subclass(base: type, members: dict[str, object], metaclass: type | None = None) -> type:
    """Return a subclass of `base` with `members`, which shows under the name of `base`."""
    named = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    options = {"metaclass": metaclass} if metaclass else {}
    return types.new_class(base.__name__, (base,), options, lambda own: own.update(named | members))


def call_forward(
    module: nn.Module, forward: Function | None, /, *args: object, **kwargs: object
) -> Any:
    """The wrapper around a `forward` that is no method, or around the class's if that is None."""
    forward = functools.partial(type(module).forward, module) if forward is None else forward
    binding = getattr(module, ATTRIBUTE, None)
    return (
        forward(*args, **kwargs) if binding is None else binding.run(module, forward, args, kwargs)
    )


def _is_wrapper(function: Function) -> bool:
    """Whether `_wrapped` made this very function.

    `functools.wraps` copies attributes to other functions, so the mark is the wrapper's own code.
    """
    return inspect.isfunction(function) and vars(function).get(_MARK) is function.__code__


def _wrapped(function: Function, base: type[nn.Module] | None = None) -> Function:
    """Return a method that runs `function`, or the present `base.forward`, under the binding."""

    def forward(self: nn.Module, *args: object, **kwargs: object) -> Any:
        inner = functools.partial(function if base is None else base.forward, self)
        binding = getattr(self, ATTRIBUTE, None)
        return inner(*args, **kwargs) if binding is None else binding.run(self, inner, args, kwargs)

    if base is None and _is_wrapper(function):
        return function
    # Dynamo counts compilations by code object, so each wrapper gets its own.
    forward.__code__ = forward.__code__.replace()
    functools.update_wrapper(forward, function)  # `generate` reads its signature
    vars(forward)[_MARK] = forward.__code__
    return forward


def _as_function(member: Any) -> Function:
    """Return a plain function that does what `member` does as an attribute of a class."""
    if inspect.isfunction(member):
        return member
    bind = getattr(member, "__get__", lambda *_: member)
    return lambda self, *args, **kwargs: bind(self, type(self))(*args, **kwargs)


@functools.cache
def _metaclass(base: type[type]) -> type:
    def set_attribute(cls: Any, name: str, value: Any) -> None:
        is_method = callable(value) or hasattr(value, "__get__")
        if is_method and "_fxprecision_patches" in vars(cls):
            cls._fxprecision_patches[name] = value
        base.__setattr__(cls, name, _wrapped(_as_function(value)) if name == "forward" else value)

    return subclass(base, {"__setattr__": set_attribute})


def _sparing(
    kept: list[Tensor], function: Callable[[Tensor], Tensor]
) -> Callable[[Tensor], Tensor]:
    """Return what `Module.to` does to each tensor, except that it only moves those in `kept`."""
    wide = [t for t in kept if isinstance(t, Tensor) and t.dtype == torch.float32]
    wide += [t.grad for t in wide if t.is_leaf and t.grad is not None]

    def convert(tensor: Tensor) -> Tensor:
        result = function(tensor)
        spared = result.dtype in dtypes.HALVES and any(tensor is each for each in wide)
        return tensor.to(result.device) if spared else result

    return convert if wide else function


class Classes:
    """The subclasses of one model. Its layers share them, and no other model does.

    A deep copy keeps the methods that were patched into them. A pickle does not, as for any class.
    """

    def __init__(self) -> None:
        self._made: dict[type, Any] = {}

    def __reduce__(self) -> serialization.Reduced:
        return serialization.stored_as("module_classes")

    def __deepcopy__(self, memo: object) -> "Classes":
        twin = Classes()
        for base, made in self._made.items():
            for name, value in made._fxprecision_patches.items():
                setattr(twin.of(base), name, value)
        return twin

    def of(self, base: type[nn.Module]) -> type[nn.Module]:
        def reduce(module: nn.Module, protocol: int) -> object:
            if type(module) is not self._made[base]:
                return base.__reduce_ex__(module, protocol)
            return *serialization.stored_as(
                "module", base=base, classes=self
            ), module.__getstate__()

        def set_attribute(module: nn.Module, name: str, value: Any) -> None:
            base.__setattr__(module, name, value)
            if name == "forward" and ATTRIBUTE in vars(module):
                _wrap_attribute(module)

        def convert(
            module: nn.Module, function: Function, *args: object, **kwargs: object
        ) -> nn.Module:
            binding = getattr(module, ATTRIBUTE)
            kept = [] if binding is None else binding.kept_in_fp32(module)
            return base._apply(module, _sparing(kept, function), *args, **kwargs)

        def compiled_call(module: nn.Module, config: object) -> Function:
            binding = getattr(module, ATTRIBUTE)
            config = config if binding is None else binding.compile_config(module, config)
            return base.get_compiled_call(module, config)  # type: ignore[attr-defined]

        if base not in self._made:
            members = {
                "forward": _wrapped(base.forward, base),
                "__reduce_ex__": reduce,
                "__setattr__": set_attribute,
                "_apply": convert,
                ATTRIBUTE: None,
            }
            if hasattr(base, "get_compiled_call"):  # by which `generate` compiles its decoding
                members["get_compiled_call"] = compiled_call
            self._made[base] = subclass(base, members, _metaclass(type(base)))  # type: ignore[arg-type]
            # Only now, since what `__init_subclass__` sets is no patch.
            self._made[base]._fxprecision_patches = {}
        return self._made[base]


def blank(base: type, classes: Classes) -> nn.Module:
    """Return a wrapped module for unpickling to fill."""
    return object.__new__(classes.of(base))


def _wrap_attribute(module: nn.Module) -> None:
    """Wrap the `forward` that is set on the module itself.

    A method stays a method, since accelerate takes one apart and binds it again.
    """
    given = vars(module).get("forward")
    if inspect.ismethod(given) and given.__self__ is module:
        vars(module)["forward"] = types.MethodType(_wrapped(given.__func__), module)
    elif getattr(given, "func", None) is not call_forward:
        wrapper = functools.partial(call_forward, module, given)
        functools.update_wrapper(wrapper, module.forward, ("__name__", "__doc__"), ())
        vars(module)["forward"] = wrapper


def wrap(module: nn.Module, classes: Classes) -> None:
    """Make each call of the module's `forward` go through its binding."""
    # Whoever has made a class for this one module expects to find it there.
    custom = is_parametrized(module) or isinstance(module, torch.fx.GraphModule)
    if custom or "forward" in vars(module):
        _wrap_attribute(module)
    if not custom and not hasattr(type(module), ATTRIBUTE):
        module.__class__ = classes.of(type(module))


def unwrap(module: nn.Module) -> None:
    """Undo `wrap`. A wrapper that something has since wrapped or patched stays, and is inert."""
    attributes = vars(module)
    given: Any = attributes.get("forward")
    if getattr(given, "func", None) is call_forward:
        attributes["forward"] = given.args[1]
        if given.args[1] is None:
            del attributes["forward"]
    elif inspect.ismethod(given) and _is_wrapper(given.__func__):
        original = inspect.unwrap(given.__func__, stop=lambda function: not _is_wrapper(function))
        attributes["forward"] = types.MethodType(original, module)
    if vars(type(module)).get("_fxprecision_patches") == {}:
        module.__class__ = type(module).__bases__[0]


dynamo_hints.pass_through(call_forward)
call_forward.__module__ = serialization.__name__  # its name in a pickle
