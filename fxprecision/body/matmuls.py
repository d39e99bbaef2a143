"""Every form of a matmul, and attention, lowered to kernels that keep one row's bits in each."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxprecision._torch import dispatcher
from fxprecision.body.lowering import Dtype, Job, require
from fxprecision.kernels.body.reference import are_spans
from fxprecision.kernels.dispatch import check_storage


def _check(x: Tensor, weight: Tensor, ranks: tuple[int, int]) -> None:
    """Kernels take raw pointers, and FSDP frees a weight's storage between uses."""
    ours, theirs = x.shape, weight.shape
    fits = (len(ours), len(theirs)) == ranks and ours[-1] == theirs[-1]
    require(fits and x.dtype is weight.dtype and x.get_device() == weight.get_device())
    require(not weight.is_meta)
    if not weight.untyped_storage().nbytes():
        check_storage(weight)


def linear(job: Job, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """x [M, K] times weight [N, K], plus bias [N], rounded once."""
    _check(x, weight, (2, 2))
    if bias is not None:
        require(bias.shape == weight.shape[:1] and bias.device == x.device)
        check_storage(bias)
    elif job.ordered:
        return job.kernels.ordered(x[None], weight[None], dtype)[0]
    return job.kernels.matmul(x, weight, bias, dtype)


def mm(job: Job, a: Tensor, b: Tensor, out_dtype: Dtype = None) -> Tensor:
    require(b.dim() == 2)
    base = dispatcher.base_of(a)
    if isinstance(a if base is None else base, nn.Parameter):  # the tokens are b's columns
        return linear(job, b.T, a, None, out_dtype or a.dtype).T.contiguous()
    return linear(job, a, b.T, None, out_dtype or a.dtype)


def mv(job: Job, a: Tensor, vector: Tensor, dtype: Dtype = None) -> Tensor:
    return linear(job, vector[None], a, None, dtype or a.dtype).squeeze_(0)


def dot(job: Job, a: Tensor, b: Tensor) -> Tensor:
    return mv(job, a[None], b).squeeze_(0)


def bmm(job: Job, a: Tensor, b: Tensor, out_dtype: Dtype = None) -> Tensor:
    require(b.dim() == 3 and a.shape[:1] == b.shape[:1])
    weight, dtype = b.mT, out_dtype or a.dtype
    _check(a, weight, (3, 3))
    shape = (*a.shape[:2], b.shape[2])
    if job.ordered:
        return job.kernels.ordered(a, weight, dtype)
    if shape[2] == 1:  # one token as a column, as where each has its own expert's weight
        a, weight = weight, a
    if weight.stride(0) == 0:
        return job.kernels.matmul(a.flatten(0, 1), weight[0], None, dtype).resize_(shape)
    return job.kernels.grouped(a.flatten(0, 1), weight, None, dtype).resize_(shape)


def _added(
    sums: Tensor, addend: Tensor, dtype: torch.dtype, beta: float = 1, alpha: float = 1
) -> Tensor:
    sums = sums if alpha == 1 else sums.mul_(alpha)
    if beta != 0:  # as in torch, the addend's NaNs do not count then
        sums += addend if beta == 1 else addend.to(sums.dtype) * beta
    return sums.to(dtype)


def addmm(
    job: Job, addend: Tensor, a: Tensor, b: Tensor, out_dtype: Dtype = None, **by: float
) -> Tensor:
    require(b.dim() == 2 and addend.dtype in (a.dtype, out_dtype))
    if addend.shape == b.shape[1:] and not job.ordered and all(v == 1 for v in by.values()):
        return linear(job, a, b.T, addend, out_dtype or a.dtype)
    return _added(mm(job, a, b, job.kernels.wide), addend, out_dtype or a.dtype, **by)


def baddbmm(
    job: Job, addend: Tensor, a: Tensor, b: Tensor, dtype: Dtype = None, **by: float
) -> Tensor:
    require(addend.dtype in (a.dtype, dtype))
    return _added(bmm(job, a, b, job.kernels.wide), addend, dtype or a.dtype, **by)


def addmv(job: Job, addend: Tensor, a: Tensor, vector: Tensor, **by: float) -> Tensor:
    return _added(mv(job, a, vector, job.kernels.wide), addend, a.dtype, **by)


def why_not_grouped(
    name: str,
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    *_: object,
) -> str | None:
    plain = b.dim() == 3 and bias is None and (offs is None) == (a.dim() == 3)
    return None if plain else "only groups of rows, each with its own matrix, have a kernel"


def grouped_mm(
    job: Job,
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: None = None,
    out_dtype: Dtype = None,
) -> Tensor:
    if offs is None:
        return bmm(job, a, b, out_dtype)
    _check(a, weight := b.mT, (2, 3))
    require(offs.dtype == torch.int32 and offs.shape == b.shape[:1] and offs.device == a.device)
    return job.kernels.grouped(a, weight, offs, out_dtype or a.dtype)


def why_not_convolution(name: str, *arguments: object) -> str | None:
    return "a transposed convolution has no kernel" if arguments[6] else None


def convolution(
    job: Job,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    """x [B, C, ...] by weight [N, C / groups, ...], as a matmul of each window."""
    require(x.dim() == weight.dim() and x.shape[1] == weight.shape[1] * groups)
    require(x.dtype == weight.dtype)
    rank, wide = x.dim() - 2, job.kernels.wide
    stride, padding, dilation = (own * (rank // len(own)) for own in (stride, padding, dilation))
    windows = F.pad(x, [size for size in padding[::-1] for _ in range(2)])
    for axis, (size, step, gap) in enumerate(zip(weight.shape[2:], stride, dilation, strict=True)):
        windows = windows.unfold(2 + axis, (size - 1) * gap + 1, step)[..., ::gap]
    if weight.shape[:2] == (groups, 1):  # depthwise: too few terms for a GEMM
        taps, by = windows.flatten(-rank), weight.to(wide).view(groups, *[1] * rank, -1)
        sums = sum(tap * own for tap, own in zip(taps.unbind(-1), by.unbind(-1), strict=True))
    else:
        places = (len(x), *windows.shape[2 : 2 + rank])
        rows = windows.unflatten(1, (groups, -1)).movedim((1, 2), (0, 2 + rank))
        rows = rows.reshape(groups * math.prod(places), -1)
        sums = job.kernels.grouped(rows, weight.reshape(groups, -1, rows.shape[1]), None, wide)
        sums = sums.view(groups, *places, -1).movedim((0, -1), (1, 2)).flatten(1, 2)
    sums = sums if bias is None else sums + bias.view(-1, *[1] * rank)
    return sums.to(x.dtype).contiguous(memory_format=convolution_format(x, weight))  # type: ignore[union-attr]


def convolution_format(x: Tensor, weight: Tensor) -> torch.memory_format:
    """As in torch, the result has its channels last if either operand has."""
    formats = [dispatcher.memory_format_of(tensor) for tensor in (x, weight)]
    return formats[formats[0] == torch.contiguous_format]


def empty_result(
    q: Tensor, k: Tensor, v: Tensor, *_: object, enable_gqa: bool, **__: object
) -> Tensor:
    """Return the result's tensor. As in torch's fused kernels, it lies in memory as q does."""
    batch, end = q.shape[:-2], -3 if enable_gqa else -2
    if not q.shape[:end] == k.shape[:end] == v.shape[:end]:
        batch = torch.broadcast_shapes(batch, *(t.shape[:end] + (1,) * enable_gqa for t in (k, v)))
    if len(batch) == q.dim() - 2 == 2 and q.stride(1) < q.stride(2):
        size, width = (*batch, q.shape[2], v.shape[-1]), v.shape[-1]
        return q.new_empty_strided(size, (size[1] * size[2] * width, width, size[1] * width, 1))
    return q.new_empty((*batch, q.shape[-2], v.shape[-1]))


def empty_stats(out: Tensor) -> Tensor:
    return out.new_empty(out.shape[:-1], dtype=torch.float32)


def as_heads(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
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
    with_stats: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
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
    if mask is not None and are_spans(mask):
        require(not is_causal and mask.device == q.device)
        seen = as_heads(mask, (*batch, q.shape[-2], 2))
    elif mask is not None:
        require(mask.dtype in (torch.bool, torch.float32, q.dtype) and mask.device == q.device)
        sizes = (q.shape[-2], k.shape[-2])
        if is_causal:
            earlier = torch.ones(sizes, dtype=torch.bool, device=q.device).tril_()
            mask = mask.where(earlier, False if mask.dtype == torch.bool else -torch.inf)
        seen = as_heads(mask, (*batch, *sizes))
    k, v = as_heads(k, (*shared, *k.shape[-2:])), as_heads(v, (*shared, *v.shape[-2:]))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    q = as_heads(q, (*batch, *q.shape[-2:]))
    stats = empty_stats(out) if with_stats else None
    job.kernels.attention(q, k, v, seen, scale, as_heads(out, out.shape), stats)
    return out if stats is None else (out, stats)
