"""The steps of an epilogue. One table holds all that any kernel needs to know of each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxprecision import serialization
from fxprecision.errors import suggest
from fxprecision.ir import dtypes

# In place of a constant, these make a step read the call's operand with one value for each.
TOKEN, COLUMN = "token", "column"


@serialization.stored
class Step(NamedTuple):
    """`op` names a row of `FORMULAS`. `value` is a number, `TOKEN`, `COLUMN` or a dtype's name."""

    op: str
    value: Any = None

    def __str__(self) -> str:
        return self.op if self.value is None else f"{self.op}({self.value})"

    def reads(self) -> str | None:
        """Return `TOKEN` or `COLUMN` if this step takes an operand."""
        value = COLUMN if self.op == "bias" else self.value
        return value if value in (TOKEN, COLUMN) else None


Steps = tuple[Step, ...]
BIAS = Step("bias")  # adds the column operand, and does nothing where the call has none
Derivative = Callable[[Tensor, Any, Any, Any], Tensor]  # (gradient, input, output, value)


class Formula(NamedTuple):
    """One kind of step. In the Triton text `{v}` is the tile and `{c}` the step's value."""

    value: Callable[[Tensor, Any], Tensor]
    grad: Derivative
    triton: str
    slope: str | None  # the derivative as Triton text, in the step's result; None across a row
    opcode: str  # its case in the C++ kernel's `run_steps`
    affine: bool = False  # `grad` reads neither input nor output
    operand_grad: Derivative | None = None  # only a step with this can take an operand


def widened(x: Tensor) -> Tensor:
    """Steps run in fp32 at least, as torch's own 16-bit ops do inside."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _total(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def _unchanged(g: Tensor, x: object, y: object, c: object) -> Tensor:
    return g


_ADD = Formula(lambda x, c: x + c, _unchanged, "{v} + {c}", "1.0", "ADD", True, _unchanged)
FORMULAS = {
    "bias": _ADD,
    "add": _ADD,
    # Its gradient passes unrounded: `grad_dtype` alone decides that rounding.
    "cast": Formula(
        lambda x, c: widened(x.to(dtypes.BY_NAME[c])),
        _unchanged,
        "{v}.to(tl.{c}).to(tl.float32)",
        "1.0",
        "CAST",
        affine=True,
    ),
    "mul": Formula(
        lambda x, c: x * c,
        lambda g, x, y, c: g * c,
        "{v} * {c}",
        "{c}",
        "MUL",
        affine=True,
        operand_grad=lambda g, x, y, c: g * x,
    ),
    "div": Formula(
        lambda x, c: x / c,
        lambda g, x, y, c: g / c,
        "device.divide({v}, {c})",
        "(1.0 / {c})",
        "DIV",
        affine=True,
        operand_grad=lambda g, x, y, c: -g * y / c,
    ),
    "tanh": Formula(
        lambda x, c: x.tanh(),
        lambda g, x, y, c: g * (1 - y * y),
        "device.tanh({v})",
        "(1.0 - {v} * {v})",
        "TANH",
    ),
    "sigmoid": Formula(
        lambda x, c: x.sigmoid(),
        lambda g, x, y, c: g * y * (1 - y),
        "device.sigmoid({v})",
        "({v} - {v} * {v})",
        "SIGMOID",
    ),
    "softplus": Formula(
        lambda x, c: F.softplus(x),
        lambda g, x, y, c: g * x.sigmoid(),
        "device.softplus({v})",
        "(1.0 - device.exp(-{v}))",
        "SOFTPLUS",
    ),
    "sqrt": Formula(
        lambda x, c: x.sqrt(),
        lambda g, x, y, c: torch.where(g == 0, g, g / (2 * y)),
        "tl.sqrt_rn({v})",
        "(0.5 / {v})",
        "SQRT",
    ),
    "softmax": Formula(
        lambda x, c: x.softmax(-1),
        lambda g, x, y, c: y * (g - _total(g * y)),
        "device.softmax({v}, {real})",
        None,
        "SOFTMAX",
    ),
    "normalize": Formula(
        lambda x, c: x / (_total(x) + c),
        lambda g, x, y, c: (g - _total(g * y)) / (_total(x) + c),
        "device.divide({v}, device.total({v}, {real}) + {c})",
        None,
        "NORMALIZE",
    ),
    "normalize_clamped": Formula(
        lambda x, c: x / _total(x).clamp(min=c),
        lambda g, x, y, c: (g - _total(g * y) * (_total(x) >= c)) / _total(x).clamp(min=c),
        "device.divide({v}, tl.maximum(device.total({v}, {real}), {c}))",
        None,
        "CLAMPED",
    ),
}


def cast_step(dtype: torch.dtype) -> Step:
    return Step("cast", dtypes.name(dtype))


def softcap_steps(cap: float) -> Steps:
    return Step("div", float(cap)), Step("tanh"), Step("mul", float(cap))


def check(step: Step) -> None:
    """Raise `ValueError` for a step that the table does not define."""
    if step.op not in FORMULAS:
        raise ValueError(f"unknown step {step.op!r}; {suggest(step.op, FORMULAS)}")
    formula = FORMULAS[step.op]
    if step.op == "cast":
        valid = step.value in dtypes.BY_NAME
    elif step.reads():
        valid = formula.operand_grad is not None
    else:
        valid = isinstance(step.value, int | float) == ("{c}" in formula.triton)
    if not valid:
        raise ValueError(f"the step {step.op!r} cannot take the value {step.value!r}")


def present(steps: Steps, has_column: bool) -> Steps:
    """Return the steps that do something in a call with or without a column operand."""
    return steps if has_column else tuple(step for step in steps if step != BIAS)


def _argument(step: Step, column: Tensor | None, token: Tensor | None) -> Any:
    if step.reads() == TOKEN and token is not None:
        return token[..., None]
    return column if step.reads() == COLUMN else step.value


def run(
    steps: Steps, x: Tensor, column: Tensor | None = None, token: Tensor | None = None
) -> Tensor:
    for step in present(steps, column is not None):
        x = FORMULAS[step.op].value(x, _argument(step, column, token))
    return x


def is_affine(steps: Steps) -> bool:
    """Whether `pull_back` can do without the input."""
    return all(FORMULAS[step.op].affine and step.value != COLUMN for step in steps)


def pull_back(
    steps: Steps,
    grad: Tensor,
    x: Tensor | None,
    column: Tensor | None = None,
    token: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients at the input `x` of `steps` and, not yet summed, at `column`."""
    steps, values = present(steps, column is not None), [x]
    for step in steps:
        last = values[-1]
        values.append(None if last is None else run((step,), last, column, token))
    at_column = None
    for i, step in reversed(list(enumerate(steps))):
        formula, around = FORMULAS[step.op], (*values[i : i + 2], _argument(step, column, token))
        if step.reads() == COLUMN and formula.operand_grad is not None:
            part = formula.operand_grad(grad, *around)
            at_column = part if at_column is None else at_column + part
        grad = formula.grad(grad, *around)
    return grad, at_column
