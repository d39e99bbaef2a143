"""`scaled_dot_product_attention` on one kernel."""

from typing import Any

import torch
from torch import Tensor

from fxprecision.body.lowering import Job, require


def empty_result(q: Tensor, k: Tensor, v: Tensor, *_: Any, enable_gqa: bool, **__: Any) -> Tensor:
    """Return the result's tensor. As in torch's fused kernels, it lies in memory as q does."""
    batch, end = q.shape[:-2], -3 if enable_gqa else -2
    if not q.shape[:end] == k.shape[:end] == v.shape[:end]:
        batch = torch.broadcast_shapes(batch, *(t.shape[:end] + (1,) * enable_gqa for t in (k, v)))
    if len(batch) == q.dim() - 2 == 2 and q.stride(1) < q.stride(2):
        size, width = (*batch, q.shape[2], v.shape[-1]), v.shape[-1]
        return q.new_empty_strided(size, (size[1] * size[2] * width, width, size[1] * width, 1))
    return q.new_empty((*batch, q.shape[-2], v.shape[-1]))


def _as_heads(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Broadcast to `shape`, and return that as [batch, head, position, last] with dense rows."""
    if len(shape) == 4 and tensor.shape == shape and tensor.stride(3) == 1:
        return tensor
    if tensor.dim() < 1 or tensor.stride(-1) != 1 or tensor.shape[-1] != shape[-1]:
        tensor = tensor.expand(*tensor.shape[:-1], shape[-1]).contiguous()
    tensor = tensor if tensor.shape == shape else tensor.expand(shape)
    return tensor if len(shape) == 4 else tensor.reshape(-1, *(1, *shape)[-3:])


def attention(
    job: Job,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    require(q.dtype == k.dtype == v.dtype and q.device == k.device == v.device)
    require(min(q.dim(), k.dim(), v.dim()) >= 2 + enable_gqa)
    require(q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2])
    out = empty_result(q, k, v, enable_gqa=enable_gqa)
    batch = shared = out.shape[:-2]
    if enable_gqa:
        require(batch[-1] % k.shape[-3] == 0 and batch[-1] % v.shape[-3] == 0)
        if k.shape[-3] != v.shape[-3]:
            k, v = (t.repeat_interleave(batch[-1] // t.shape[-3], -3) for t in (k, v))
        shared = (*batch[:-1], k.shape[-3])  # type: ignore[assignment]
    seen: Tensor | bool = bool(is_causal)
    if mask is not None:
        require(mask.dtype in (torch.bool, torch.float32, q.dtype) and mask.device == q.device)
        sizes = (q.shape[-2], k.shape[-2])
        if is_causal:
            earlier = torch.ones(sizes, dtype=torch.bool, device=q.device).tril_()
            mask = mask.where(earlier, False if mask.dtype == torch.bool else -torch.inf)
        seen = _as_heads(mask, (*batch, *sizes))
    k, v = _as_heads(k, (*shared, *k.shape[-2:])), _as_heads(v, (*shared, *v.shape[-2:]))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    q = _as_heads(q, (*batch, *q.shape[-2:]))
    job.kernels.attention(q, k, v, seen, scale, _as_heads(out, out.shape))
    return out
