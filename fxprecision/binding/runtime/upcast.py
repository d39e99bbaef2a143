"""An upcast weight that is computed only if something needs its values.

The recorded run showed that only the site's GEMM reads it, and that takes the weight as stored.
On any other path it behaves as the true upcast does, gradient included.
"""

from typing import Any

import torch
from torch import Tensor

from fxprecision import torch_private


class Deferred(Tensor):
    __torch_function__ = torch_private.no_torch_function  # type: ignore[assignment]
    held: Tensor  # the weight until its first use, then the upcast

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = torch_private.tree_map(_computed, (args, kwargs or {}))
        return func(*args, **kwargs)


def _computed(value: Any) -> Any:
    if not isinstance(value, Deferred):
        return value
    value.held = value.held.to(value.dtype, memory_format=torch.contiguous_format)
    return value.held


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = weight.dtype
        return _wrapped(weight, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.to(ctx.dtype), None


def _wrapped(weight: Tensor, dtype: torch.dtype) -> Tensor:
    result = torch_private.wrapper_subclass(Deferred, weight, dtype)
    result.held = weight.detach()
    return result


def deferred(weight: Tensor, dtype: torch.dtype) -> Tensor:
    learns = torch.is_grad_enabled() and weight.requires_grad
    return _Defer.apply(weight, dtype) if learns else _wrapped(weight, dtype)
