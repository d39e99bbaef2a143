"""What the function mode does with a torch call under a rule for the body."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision._torch import dispatcher, dynamo_hints
from fxprecision.aliases import Args, Function, Kwargs
from fxprecision.body import fast_paths, findings, safe_ops, torch_calls
from fxprecision.body.elementwise import CallTest
from fxprecision.body.override import Override
from fxprecision.body.token_marks import Marked
from fxprecision.body.written_out import Shares
from fxprecision.semantics import calls

_RAW = "its memory goes to a kernel that is no ATen op"
_ESCAPES = ("data_ptr", "numpy", "dlpack")
# For each function that eager code has called: its name, and whether it runs as it is. That may
# take a look at the arguments.
known: dict[Function, tuple[str, bool | CallTest]] = {}


def learn(function: Function) -> tuple[str, bool | CallTest]:
    name = calls.name_of(function)
    if name in fast_paths.ROUTES and calls.parse(function, (), {}).in_place:
        name += "_"  # no fast path works in place
    # Linear attention makes its shares with `exp`, so `Shares` must hear of that.
    plain = name not in (*_ESCAPES, "exp") and torch_calls.plainness(name)
    if len(known) < 4096:  # a program may make new functions without end
        known[function] = name, plain
    return name, plain


@dynamo_hints.constant
def _traced_kind(function: Function) -> tuple[str, bool]:
    """Return a function's name, and whether a graph may hold it as it is."""
    if dispatcher.is_higher_order(function):
        if function.name() not in safe_ops.TRANSPARENT:
            findings.report(function.name(), safe_ops.REASONS.get(function.name(), safe_ops.FUSED))
        return "", True
    name = calls.name_of(function)
    if "c10d" in name:  # it may be in a function's backward pass; `apply` names those that are not
        return name, True
    return name, torch_calls.moves(name) or getattr(function, "__name__", "") == "__get__"


class BodyScope(Marked):
    """The body's rule, for the length of the outermost `forward` that has one."""

    def __init__(self, kernel: str | None) -> None:
        super().__init__(kernel)
        self.shares, self.trains = Shares(), torch.is_grad_enabled()

    def set_kernel(self, kernel: str | None) -> None:
        self.kernel = kernel

    def run(self, kernel: str, func: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
        """Run an eager call that could round otherwise in another batch."""
        if name in fast_paths.ROUTES:
            if (result := fast_paths.attempt(name, kernel, args, kwargs)) is not None:
                if name == "softmax" or self.shares.follows:
                    self.shares.note(name, args, result)
                return result
        elif name in _ESCAPES:
            if args[0].is_floating_point() and not isinstance(args[0], nn.Parameter):
                if dynamo_hints.is_users(sys._getframe(2).f_code):
                    findings.report(f"Tensor.{name}", _RAW)
            return func(*args, **kwargs)
        operands = calls.operands(calls.Call(name, args, {})) if name == "einsum" else args
        override = Override(kernel, self.shares.orders(name, operands))
        result = torch_calls.run(override, func, args, kwargs)
        self.shares.note(name, operands, result)
        return result

    def trace(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """Put any call in the graph that Dynamo or an export is building."""
        name, as_it_is = _traced_kind(func)
        operands = calls.operands(calls.Call(name, args, {}))
        if as_it_is or self.kernel is None or not any([isinstance(v, Tensor) for v in operands]):  # noqa: C419
            result = func(*args, **kwargs)
        else:
            key, ordered = torch_calls.key_of(func), self.shares.orders(name, operands)
            result = torch_calls.call(key, self.kernel, ordered, *args, **kwargs)
        self.shares.note(name, operands, result)
        return result


dynamo_hints.inline_only(BodyScope.__init__, BodyScope.set_kernel)
