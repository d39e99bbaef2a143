"""Sums, norms, softmax and top-k, lowered to kernels whose bits follow neither layout nor zeros."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fxprecision.body import safe_ops
from fxprecision.body.lowering import Dtype, Job, require
from fxprecision.body.safe_ops import Safe
from fxprecision.kernels import whole_rows
from fxprecision.kernels.dispatch import check_storage

Dims = int | list[int] | None


def axes_of(x: Tensor, dim: Dims) -> list[int]:
    named = [dim] if isinstance(dim, int) else dim or range(x.dim())
    rank = x.dim() or 1
    require(all(-rank <= axis < rank for axis in named))
    return sorted(axis % rank for axis in named if x.dim())


def _total(job: Job, x: Tensor, dim: Dims, keepdim: bool, mean: bool, dtype: torch.dtype) -> Tensor:
    shape = x.shape
    if dim in (-1, [-1]) and shape and x.is_contiguous():  # a norm's, many times in each layer
        rows, result = x.view(-1, shape[-1], 1), (*shape[:-1], *(1,) * keepdim)
    else:
        axes = axes_of(x, dim)
        require(len(set(axes)) == len(axes))
        count = math.prod(shape[axis] for axis in axes)
        kept = [axis for axis in range(x.dim()) if keepdim or axis not in axes]
        result = tuple(1 if axis in axes else shape[axis] for axis in kept)
        if axes and x.is_contiguous() and axes[-1] - axes[0] < len(axes):
            rows = x.view(math.prod(shape[: axes[0]]), count, -1)
        else:
            rows = x.movedim(axes, list(range(-len(axes), 0))).contiguous().view(-1, count, 1)
    return job.kernels.sum(rows, rows.shape[1] if mean else 1, dtype).resize_(result)


def _given(x: Tensor, dtype: Dtype) -> Tensor:
    """torch casts to a `dtype` argument first. The kernels widen as they read."""
    return x if dtype in (None, x.dtype) or dtype == torch.float32 else x.to(dtype)


def _reduce(
    mean: bool, job: Job, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Dtype = None
) -> Tensor:
    return _total(job, _given(x, dtype), dim, keepdim, mean, dtype or x.dtype)


sum_, mean = functools.partial(_reduce, False), functools.partial(_reduce, True)


def why_not_scan(name: str, x: Tensor, dim: int, dtype: Dtype = None) -> Safe | str | None:
    """Along the last axis, `cumsum` counts positions, the rows of each expert, or their shares."""
    along_rows = dim in (-1, x.dim() - 1)
    if x.dim() == 1 or not (dtype or x.dtype).is_floating_point:
        return Safe.MOVES if along_rows else safe_ops.ACROSS_TOKENS
    return None if along_rows and x.dim() == 2 else safe_ops.RECURRENT


def cumsum(job: Job, x: Tensor, dim: int, dtype: Dtype = None) -> Tensor:
    """In float64, since a GPU's order follows the number of rows."""
    return _given(x, dtype).double().cumsum(dim).to(dtype or x.dtype).contiguous()


def _log_sum(job: Job, x: Tensor, dim: list[int]) -> tuple[Tensor, Tensor]:
    """Return the maximum, and the log of the sum of exp(x - that), with their axes kept."""
    top = x.amax(dim, True).to(job.kernels.wide).nan_to_num(math.nan, 0, 0)
    return top, _total(job, (x - top).exp_(), dim, True, False, top.dtype).log_()


def logsumexp(job: Job, x: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    top, log_sum = _log_sum(job, x, dim)
    log_sum = log_sum.add_(top).to(x.dtype)
    return log_sum if keepdim else log_sum.squeeze_(axes_of(x, dim))


def why_not_vector_norm(
    name: str, x: Tensor, order: float = 2, *_: object, **__: object
) -> Safe | str | None:
    if order in (math.inf, -math.inf):
        return Safe.MOVES
    return None if order in (1, 2) else f"only the norms 1, 2 and inf have a kernel, not {order}"


def vector_norm(
    job: Job,
    x: Tensor,
    order: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: Dtype = None,
) -> Tensor:
    require(dtype is None or torch.promote_types(x.dtype, dtype) == dtype)
    wide = x.to(job.kernels.wide)
    total = _total(job, wide.abs() if order == 1 else wide * wide, dim, keepdim, False, wide.dtype)
    return (total if order == 1 else total.sqrt_()).to(dtype or x.dtype)


def variance(
    job: Job, x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """`var` and `std`, and their forms that also return the mean."""
    name, wide = job.op.name(), job.kernels.wide
    centre = _total(job, x, dim, True, True, wide)
    freedom = x.numel() // centre.numel() - (1 if correction is None else correction)
    spread = _total(job, (x - centre).square_(), dim, keepdim, False, wide).div_(max(0, freedom))
    spread = (spread.sqrt_() if "std" in name else spread).to(x.dtype)
    return (spread, centre.resize_(spread.shape).to(x.dtype)) if "mean" in name else spread


def _softmax(job: Job, x: Tensor, dim: int, safe: bool, dtype: torch.dtype) -> Tensor:
    if dim in (-1, x.dim() - 1) or not x.dim():
        rows = x.contiguous().view(-1, x.shape[-1] if x.dim() else 1)
        return job.kernels.softmax(rows, safe, dtype).resize_(x.shape)
    return _softmax(job, x.movedim(dim, -1), -1, safe, dtype).movedim(-1, dim).contiguous()


def softmax(job: Job, x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    return _softmax(job, x, dim, False, torch.float32 if half_to_float else x.dtype)


def safe_softmax(job: Job, x: Tensor, dim: int, dtype: Dtype = None) -> Tensor:
    return _softmax(job, _given(x, dtype), dim, True, dtype or x.dtype)


def why_not_log_softmax(name: str, x: Tensor, dim: int, *_: object) -> Safe | None:
    """Over a vocabulary, torch's own kernel treats each aligned row alike.

    It stays, so that log-probs have the same bits inside a model and outside it.
    """
    stays = _is_over_a_vocabulary(x, dim) and not whole_rows.is_misaligned(x)
    return Safe.ROUNDS if stays else None


def _is_over_a_vocabulary(x: Tensor, dim: int) -> bool:
    return x.dim() < 4 and dim in (-1, x.dim() - 1)


def log_softmax(job: Job, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    if _is_over_a_vocabulary(x, dim):
        return whole_rows.log_softmax(x, torch.float32 if half_to_float else None).contiguous()
    top, log_sum = _log_sum(job, x, [dim])
    return (x - top).sub_(log_sum).to(torch.float32 if half_to_float else x.dtype).contiguous()


def _norm(
    job: Job,
    x: Tensor,
    shape: list[int],
    factors: tuple[Tensor | None, Tensor | None],
    eps: float,
    centres: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the result, the mean and 1 / deviation; the last two in fp32, with their axes kept."""
    given = [factor for factor in factors if factor is not None]
    require(list(x.shape[-len(shape) :]) == list(shape))
    require(all(list(t.shape) == list(shape) and t.device == x.device for t in given))
    check_storage(*given)
    weight, bias = (None if t is None else t.float().contiguous().view(-1) for t in factors)
    rows = x.contiguous().view(-1, math.prod(shape))
    out, stats = job.kernels.norm(rows, weight, bias, eps, centres)
    kept = (*x.shape[: -len(shape)], *[1] * len(shape))
    centre, inverse = (t.clone(memory_format=torch.contiguous_format) for t in stats.unbind(1))
    return out.resize_(x.shape), centre.resize_(kept), inverse.resize_(kept)


def layer_norm(
    job: Job, x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    mixable = (x.dtype, torch.float32)
    require(not x.is_cpu or all(t.dtype in mixable for t in (weight, bias) if t is not None))
    out, *stats = _norm(job, x, shape, (weight, bias), eps, True)
    return out, *(t.to(statistics_dtype(x, weight, bias)) for t in stats)


def statistics_dtype(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> torch.dtype:
    """Return the dtype in which torch's backward kernel reads a layer norm's statistics."""
    lead = next(tensor for tensor in (weight, bias, x) if tensor is not None)
    return lead.dtype if x.is_cpu else torch.float32


def rms_norm(
    job: Job, x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, ...]:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _norm(job, x, shape, (weight, None), eps, False)[::2]


def why_not_top_k(name: str, x: Tensor, k: int, dim: int = -1, *_: object) -> str | None:
    return safe_ops.ACROSS_TOKENS if x.dim() > 1 and dim in (0, -x.dim()) else None


def top_k(
    job: Job, x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: object
) -> tuple[Tensor, Tensor]:
    """The lowest index wins a tie. torch's own choice follows the length of the row."""
    require(0 <= k <= (x.shape[dim] if x.dim() else 1))
    values, ids = x.sort(dim=dim, descending=largest, stable=True)
    if not x.dim():
        return values, ids
    return values.narrow_copy(dim, 0, k).contiguous(), ids.narrow_copy(dim, 0, k).contiguous()


def why_not_sort(name: str, x: Tensor, *_: object, **kwargs: object) -> Safe | None:
    return Safe.MOVES if kwargs.get("stable") or not x.is_floating_point() else None


def sort(
    job: Job, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Tensor, ...]:
    return tuple(x.sort(dim=dim, descending=descending, stable=True))


def index_add(
    job: Job, into: Tensor, dim: int, index: Tensor, terms: Tensor, alpha: float = 1
) -> Tensor:
    """Each row's few terms are summed in float64, where their order leaves no trace.

    Only the rows that are named are touched, since a loop over experts calls this for each.
    """
    require(into.dtype == terms.dtype and index.dim() <= 1)
    if not job.op.name().endswith("_"):
        into = into.clone(memory_format=torch.contiguous_format)
    index, count = index.long().view(-1), index.numel()
    slots = index.new_zeros(into.shape[dim] if into.dim() else 1)
    slots = slots.scatter_(0, index, torch.arange(count, device=index.device))[index]
    sums = torch.zeros_like(terms, dtype=torch.float64).index_add_(dim, slots, terms.double())
    sums = sums.index_select(dim, slots).mul_(alpha).add_(into.index_select(dim, index))
    return into.index_copy_(dim, index, sums.to(into.dtype))


def why_not_scatter(name: str, *args: object, **kwargs: object) -> Safe | None:
    if name.endswith("index_put"):
        adds = len(args) > 3 and args[3]
    else:
        how = args[4] if len(args) > 4 else kwargs.get("reduce", "sum" * (name == "scatter_add"))
        adds = how not in ("", "amax", "amin")
    return None if adds else Safe.MOVES


def scatter(job: Job, *args: Any, **kwargs: Any) -> Tensor:
    """Any other op that adds by index, in float64 as a whole."""
    floats = [v for v in args if isinstance(v, Tensor) and v.is_floating_point()]
    require(all(tensor.dtype == args[0].dtype for tensor in floats))
    wide = [v.double() if isinstance(v, Tensor) and v.is_floating_point() else v for v in args]
    return job.op(*wide, **kwargs).to(args[0].dtype)
