"""What each epilogue step computes, and its derivative, in plain torch ops."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxprecision.ir import dtypes
from fxprecision.ir.spec import Steps


class Formula(NamedTuple):
    value: Callable[[Tensor, Any], Tensor]  # (input, constant)
    grad: Callable[[Tensor, Any, Any, Any], Tensor]  # (gradient, input, output, constant)


def widened(x: Tensor) -> Tensor:
    """Steps run in fp32 at least, as torch's own 16-bit ops do inside."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _total(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


FORMULAS = {
    "bias": Formula(lambda x, b: x if b is None else x + b, lambda g, x, y, b: g),
    "cast": Formula(lambda x, c: widened(x.to(dtypes.BY_NAME[c])), lambda g, x, y, c: g),
    "add": Formula(lambda x, c: x + c, lambda g, x, y, c: g),
    "mul": Formula(lambda x, c: x * c, lambda g, x, y, c: g * c),
    "div": Formula(lambda x, c: x / c, lambda g, x, y, c: g / c),
    "tanh": Formula(lambda x, c: x.tanh(), lambda g, x, y, c: g * (1 - y * y)),
    "sigmoid": Formula(lambda x, c: x.sigmoid(), lambda g, x, y, c: g * y * (1 - y)),
    "softplus": Formula(lambda x, c: F.softplus(x), lambda g, x, y, c: g * x.sigmoid()),
    "sqrt": Formula(lambda x, c: x.sqrt(), lambda g, x, y, c: torch.where(g == 0, g, g / (2 * y))),
    "softmax": Formula(lambda x, c: x.softmax(-1), lambda g, x, y, c: y * (g - _total(g * y))),
    "normalize": Formula(
        lambda x, c: x / (_total(x) + c), lambda g, x, y, c: (g - _total(g * y)) / (_total(x) + c)
    ),
    "normalize_clamped": Formula(
        lambda x, c: x / _total(x).clamp(min=c),
        lambda g, x, y, c: (g - _total(g * y) * (_total(x) >= c)) / _total(x).clamp(min=c),
    ),
}
ROW_WISE = ("softmax", "normalize", "normalize_clamped")
_AFFINE = ("bias", "cast", "add", "mul", "div")


def run(steps: Steps, x: Tensor, bias: Tensor | None = None) -> Tensor:
    for op, constant in steps:
        x = FORMULAS[op].value(x, bias if op == "bias" else constant)
    return x


def is_affine(steps: Steps) -> bool:
    """Whether `pull_back` can do without the input."""
    return all(step.op in _AFFINE for step in steps)


def pull_back(
    steps: Steps, grad: Tensor, x: Tensor | None, bias: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients at the input of `steps` and at the bias, not yet summed over rows.

    A cast passes its gradient through unrounded: `grad_dtype` alone decides that rounding.
    """
    values = [x]
    for step in steps:
        last = values[-1]
        values.append(None if last is None else run((step,), last, bias))
    at_bias = None
    for i, (op, constant) in reversed(list(enumerate(steps))):
        grad = FORMULAS[op].grad(grad, values[i], values[i + 1], constant)
        if op == "bias":
            at_bias = grad
    return grad, at_bias
