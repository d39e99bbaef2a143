"""The calls that a decode step makes in every layer, taken straight to their lowerings.

In the cold caches between two GEMMs, a trip through the override costs several times as much as
a norm or a softmax itself. These give the same bits, and return None for a call that they do not
know. They serve plain floating tensors that need no gradient, and that autocast would not cast.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision._torch import autograd, dispatcher
from fxprecision.aliases import Args, Function, Kwargs
from fxprecision.body import elementwise, matmuls, reductions
from fxprecision.body.lowering import Dtype, Job, Malformed
from fxprecision.body.reductions import Dims
from fxprecision.kernels.body import choice
from fxprecision.semantics import calls

_PLAIN, _DTYPES = (Tensor, nn.Parameter), (torch.bfloat16, torch.float32, torch.float16)
_SILU = torch.ops.aten.silu.default  # the one op here whose lowering asks what it is


def _linear(
    job: Job, x: Tensor, weight: Any = None, bias: Tensor | None = None, **other: Any
) -> Tensor | None:
    if other or type(weight) not in _PLAIN or not weight.numel() or weight.layout is not x.layout:
        return None
    if bias is not None and (type(bias) not in _PLAIN or bias.dtype is not x.dtype):
        return None
    *rows, depth = x.shape
    result = matmuls.linear(job, x.reshape(-1, depth), weight, bias, x.dtype)
    return result.resize_(*rows, len(weight))


def _grouped(
    job: Job, x: Tensor, b: Any = None, offs: Tensor | None = None, *more: object, **other: object
) -> Tensor | None:
    if more or other.get("bias") is not None or other.get("out_dtype") is not None:
        return None
    if type(b) not in _PLAIN or type(offs) is not Tensor:
        return None
    return matmuls.grouped_mm(job, x, b, offs) if b.numel() else None


def _attention(
    job: Job,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | tuple[Tensor, Tensor] | None:
    if dropout_p or type(key) is not Tensor or type(value) is not Tensor or not value.numel():
        return None
    if attn_mask is not None and type(attn_mask) is not Tensor:
        return None
    given = (query, key, value, attn_mask, dropout_p, is_causal)
    return matmuls.attention(job, *given, scale=scale, enable_gqa=enable_gqa)


def _reduced(
    lower: Function, job: Job, x: Tensor, dim: Dims = None, keepdim: bool = False, **other: object
) -> Tensor | None:
    return None if other or type(dim) is not int else lower(job, x, dim, keepdim)


def _softmax(
    job: Job, x: Tensor, dim: int | None = None, dtype: Dtype = None, **other: object
) -> Tensor | None:
    if type(dim) is not int or dtype not in (None, x.dtype, torch.float32) or "out" in other:
        return None
    return None if "axis" in other else reductions.softmax(job, x, dim, dtype is torch.float32)


def _top_k(
    job: Job, x: Tensor, k: int | None = None, dim: int | None = -1, *more: object, **other: object
) -> tuple[Tensor, Tensor] | None:
    if dim != -1 or type(k) is not int or more or other.keys() - {"sorted"}:
        return None
    return torch.return_types.topk(reductions.top_k(job, x, k))


def _silu(job: Job, x: Tensor, inplace: bool = False) -> Tensor | None:
    if inplace or not x.is_cpu:
        return None if inplace else torch.nn.functional.silu(x)
    return elementwise.lower(job, x)


ROUTES: dict[str, Function] = {
    "linear": _linear,
    "_grouped_mm": _grouped,
    "scaled_dot_product_attention": _attention,
    "mean": functools.partial(_reduced, reductions.mean),
    "sum": functools.partial(_reduced, reductions.sum_),
    "softmax": _softmax,
    "topk": _top_k,
    "silu": _silu,
}


def _is_cast(name: str, x: Tensor, args: Args, kwargs: Kwargs) -> bool:
    """Whether autocast may cast an operand."""
    if (dtype := calls.autocast_dtype(x)) is None or name in ("mean", "topk", "silu"):
        return False
    if name in ("sum", "softmax"):
        return not x.is_cpu and x.dtype is not torch.float32
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    return any(tensor.is_floating_point() and tensor.dtype is not dtype for tensor in tensors)


def attempt(
    name: str, kernel: str, args: Args, kwargs: Kwargs
) -> Tensor | tuple[Tensor, Tensor] | None:
    """Return the result of a call through one of `ROUTES`, or None to leave it to the override."""
    x = args[0] if args else None
    if type(x) is not Tensor or x.dtype not in _DTYPES or torch.is_grad_enabled():
        return None
    if dispatcher.is_intercepted() or autograd.transforms_active():
        return None
    if x.layout is not torch.strided or x.is_nested or x.is_meta or x.is_neg():
        return None
    if not x.numel() or not x.dim():
        return None
    if dispatcher.any_autocast() and _is_cast(name, x, args, kwargs):
        return None
    job = Job(_SILU, choice.kernels_for(kernel, x.device), False)
    try:
        return ROUTES[name](job, *args, **kwargs)
    except Malformed:
        return None
