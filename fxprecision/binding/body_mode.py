"""The torch function mode that is on while a bound model's body runs. Dynamo traces it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxprecision import torch_private
from fxprecision.binding.runtime import recompute, scope
from fxprecision.body import fast_paths, findings, safe_ops, torch_calls
from fxprecision.body.override import Override
from fxprecision.body.written_out import Shares
from fxprecision.semantics import calls

_RAW = "its memory goes to a kernel that is no ATen op"
_ESCAPES = ("data_ptr", "numpy", "dlpack")
_is_traced, _is_exporting = torch.compiler.is_dynamo_compiling, torch.compiler.is_exporting
# For each function that eager code has called: its name, and whether it runs as it is. That may
# take a look at the arguments.
_known: dict[Any, tuple[str, Any]] = {}


def _learn(function: Any) -> tuple[str, Any]:
    name = calls.name_of(function)
    name += "_" * (name in fast_paths.ROUTES and calls.parse(function, (), {}).in_place)
    plain = name not in (*_ESCAPES, "exp") and torch_calls.plainness(name)
    if len(_known) < 4096:
        _known[function] = name, plain
    return name, plain


@torch_private.constant
def _traced_kind(function: Any) -> tuple[str, bool]:
    """Return a function's name, and whether a graph may hold it as it is."""
    if torch_private.is_higher_order(function):
        if function.name() not in safe_ops.TRANSPARENT:
            findings.report(function.name(), safe_ops.REASONS.get(function.name(), safe_ops.FUSED))
        return "", True
    name = calls.name_of(function)
    return name, torch_calls.moves(name) or getattr(function, "__name__", "") == "__get__"


class BodyMode(TorchFunctionMode):
    """Hands each torch call that could round otherwise in another batch to `body.torch_calls`.

    Attributes:
        kernel: "auto", "torch" for the float64 reference, or None in a module that has no rule.
    """

    def __init__(self, kernel: str | None) -> None:
        self.kernel, self.shares = kernel, Shares()
        self.trains = torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_traced() or _is_exporting():
            return self._traced(func, args, kwargs or {})
        name, plain = _known.get(func) or _learn(func)
        if plain is True or (plain and plain(args, kwargs)) or self.kernel is None:
            if not self.shares.follows:
                return func(*args, **kwargs) if kwargs else func(*args)
            if self.kernel is None or not self.shares.orders(name, args):
                result = func(*args, **kwargs) if kwargs else func(*args)
                self.shares.note(name, args, result)
                return result
        kwargs = kwargs or {}
        if self.trains:
            self._carry_into_backward()
        result = (
            fast_paths.attempt(name, self.kernel, args, kwargs)
            if name in fast_paths.ROUTES
            else None
        )
        if result is None:
            return self._overridden(func, name, args, kwargs)
        if name == "softmax" or self.shares.follows:
            self.shares.note(name, args, result)
        return result

    def _overridden(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name in _ESCAPES:
            caller: Any = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
            if args[0].is_floating_point() and not isinstance(args[0], nn.Parameter):
                if torch_private.is_users(caller.f_code):
                    findings.report(f"Tensor.{name}", _RAW)
            return func(*args, **kwargs)
        operands = calls.operands(calls.Call(name, args, {})) if name == "einsum" else args
        override = Override(self.kernel, self.shares.orders(name, operands))  # type: ignore[arg-type]
        result = torch_calls.run(override, func, args, kwargs)
        self.shares.note(name, operands, result)
        return result

    def _traced(self, func: Any, args: Any, kwargs: Any) -> Any:
        if torch_private.is_checkpoint(func):
            # Dynamo traces the checkpointed function with this mode off.
            return func(lambda *a, **k: under(self.kernel, args[0], a, k), *args[1:], **kwargs)
        name, as_it_is = _traced_kind(func)
        operands = calls.operands(calls.Call(name, args, {}))
        if as_it_is or self.kernel is None or not any([isinstance(v, Tensor) for v in operands]):  # noqa: C419
            result = func(*args, **kwargs)
        else:
            ordered = self.shares.orders(name, operands)
            result = torch_calls.call(
                torch_calls.key_of(func), self.kernel, ordered, *args, **kwargs
            )
        self.shares.note(name, operands, result)
        return result

    def _carry_into_backward(self) -> None:
        """Have each running checkpoint recompute under this mode, to get the same values."""
        for block, _ in torch_private.recomputers(under.__code__):
            if not recompute.is_ours(block):
                recompute.carry(block, BodyMode, lambda: functools.partial(_again, self.kernel))


def current() -> BodyMode | None:
    for mode in torch_private.function_modes():
        if isinstance(mode, BodyMode):
            return mode
    return None


def _switch(old: BodyMode | None, new: BodyMode | None) -> None:
    """Take the mode off the stack or put it on, beneath the scope of a site."""
    above = scope.current()
    scope.switch(above, None)
    scope.switch(old, new)  # type: ignore[arg-type]
    scope.switch(None, above)


def _set_kernel(mode: BodyMode, kernel: str | None) -> None:
    mode.kernel = kernel


def under(kernel: str | None, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `function` with the mode on, and set to `kernel`."""
    mode = current()
    if mode is None:
        mode = BodyMode(kernel)
        torch_private.with_side_effects(_switch, None, mode)
        try:
            return function(*args, **kwargs)
        finally:
            torch_private.with_side_effects(_switch, mode, None)
    before = mode.kernel
    torch_private.with_side_effects(_set_kernel, mode, kernel)
    try:
        return function(*args, **kwargs)
    finally:
        torch_private.with_side_effects(_set_kernel, mode, before)


def _again(kernel: str | None, repeat: Callable[..., Any], *inputs: Any) -> Any:
    return under(kernel, repeat, inputs, {})


torch_private.inline_only(
    BodyMode.__init__, BodyMode.__torch_function__, current, _switch, _set_kernel
)
torch_private.pass_through(under)
