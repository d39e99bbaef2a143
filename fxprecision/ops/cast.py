"""A cast that a compiler cannot drop. Inductor removes fp32 -> bf16 -> fp32 and its like."""

from typing import Any

import torch
from torch import Tensor

from fxprecision.ops.rules import define


def _compute(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _save(ctx: Any, inputs: tuple[Tensor, torch.dtype], output: Tensor) -> None:
    ctx.dtype = inputs[0].dtype


cast = define(
    "cast",
    _compute,
    lambda x, dtype: x.new_empty(x.shape, dtype=dtype),
    _save,
    lambda ctx, grad: (grad.to(ctx.dtype), None),
)


class _GradientOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, carrier: Tensor) -> Tensor:
        ctx.dtype = carrier.dtype
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad.to(ctx.dtype)


def with_gradient_of(value: Tensor, carrier: Tensor) -> Tensor:
    """Return `value`, and send its gradient to `carrier`, whose own values are never read."""
    return _GradientOf.apply(value, carrier)
