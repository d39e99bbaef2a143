"""Every form of a matmul, lowered to kernels that give one row the same bits in each."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxprecision import torch_private
from fxprecision.body.lowering import Job, require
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


def mm(job: Job, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    require(b.dim() == 2)
    base = torch_private.base_of(a)
    if isinstance(a if base is None else base, nn.Parameter):  # the tokens are b's columns
        return linear(job, b.T, a, None, out_dtype or a.dtype).T.contiguous()
    return linear(job, a, b.T, None, out_dtype or a.dtype)


def mv(job: Job, a: Tensor, vector: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return linear(job, vector[None], a, None, dtype or a.dtype).squeeze_(0)


def dot(job: Job, a: Tensor, b: Tensor) -> Tensor:
    return mv(job, a[None], b).squeeze_(0)


def bmm(job: Job, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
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


def _added(sums: Tensor, addend: Tensor, dtype: torch.dtype, beta: Any = 1, alpha: Any = 1) -> Any:
    sums = sums if alpha == 1 else sums.mul_(alpha)
    if beta != 0:  # as in torch, the addend's NaNs do not count then
        sums += addend if beta == 1 else addend.to(sums.dtype) * beta
    return sums.to(dtype)


def addmm(job: Job, addend: Tensor, a: Tensor, b: Tensor, out_dtype: Any = None, **by: Any) -> Any:
    require(b.dim() == 2 and addend.dtype in (a.dtype, out_dtype))
    if addend.shape == b.shape[1:] and not job.ordered and all(v == 1 for v in by.values()):
        return linear(job, a, b.T, addend, out_dtype or a.dtype)
    return _added(mm(job, a, b, job.kernels.wide), addend, out_dtype or a.dtype, **by)


def baddbmm(job: Job, addend: Tensor, a: Tensor, b: Tensor, dtype: Any = None, **by: Any) -> Any:
    require(addend.dtype in (a.dtype, dtype))
    return _added(bmm(job, a, b, job.kernels.wide), addend, dtype or a.dtype, **by)


def addmv(job: Job, addend: Tensor, a: Tensor, vector: Tensor, **by: Any) -> Tensor:
    return _added(mv(job, a, vector, job.kernels.wide), addend, a.dtype, **by)


def grouped_unsupported_reason(
    name: str, a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, *_: Any
) -> str | None:
    plain = b.dim() == 3 and bias is None and (offs is None) == (a.dim() == 3)
    return None if plain else "only groups of rows, each with its own matrix, have a kernel"


def grouped_mm(
    job: Job, a: Tensor, b: Tensor, offs: Any = None, bias: None = None, out_dtype: Any = None
) -> Tensor:
    if offs is None:
        return bmm(job, a, b, out_dtype)
    _check(a, weight := b.mT, (2, 3))
    require(offs.dtype == torch.int32 and offs.shape == b.shape[:1] and offs.device == a.device)
    return job.kernels.grouped(a, weight, offs, out_dtype or a.dtype)


def convolution_unsupported_reason(name: str, *arguments: Any) -> str | None:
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
    formats = [torch_private.memory_format_of(tensor) for tensor in (x, weight)]
    return formats[formats[0] == torch.contiguous_format]
