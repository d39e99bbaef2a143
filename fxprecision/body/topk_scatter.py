"""Choosing experts and combining their outputs: top-k with its ties, and sums by index."""

from typing import Any

import torch
from torch import Tensor

from fxprecision.body import safe_ops
from fxprecision.body.lowering import Job, require
from fxprecision.body.safe_ops import Safe


def top_k_unsupported_reason(name: str, x: Tensor, k: int, dim: int = -1, *_: Any) -> str | None:
    return safe_ops.ACROSS_TOKENS if x.dim() > 1 and dim in (0, -x.dim()) else None


def top_k(job: Job, x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
    """The lowest index wins a tie. torch's own choice follows the length of the row."""
    require(0 <= k <= (x.shape[dim] if x.dim() else 1))
    values, ids = x.sort(dim=dim, descending=largest, stable=True)
    if not x.dim():
        return values, ids
    return values.narrow_copy(dim, 0, k).contiguous(), ids.narrow_copy(dim, 0, k).contiguous()


def sort_unsupported_reason(name: str, x: Tensor, *_: Any, **kwargs: Any) -> Safe | None:
    return Safe.MOVES if kwargs.get("stable") or not x.is_floating_point() else None


def sort(job: Job, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return tuple(x.sort(dim=dim, descending=descending, stable=True))


def index_add(
    job: Job, into: Tensor, dim: int, index: Tensor, terms: Tensor, alpha: Any = 1
) -> Any:
    """Each row's few terms are summed in float64, where their order leaves no trace.

    Only the rows that are named are touched, since a loop over experts calls this for each.
    """
    require(into.dtype == terms.dtype and index.dim() <= 1)
    into = (
        into if job.op.name().endswith("_") else into.clone(memory_format=torch.contiguous_format)
    )
    index, count = index.long().view(-1), index.numel()
    slots = index.new_zeros(into.shape[dim] if into.dim() else 1)
    slots = slots.scatter_(0, index, torch.arange(count, device=index.device))[index]
    sums = torch.zeros_like(terms, dtype=torch.float64).index_add_(dim, slots, terms.double())
    sums = sums.index_select(dim, slots).mul_(alpha).add_(into.index_select(dim, index))
    return into.index_copy_(dim, index, sums.to(into.dtype))


def scatter_unsupported_reason(name: str, *args: Any, **kwargs: Any) -> Safe | None:
    if name.endswith("index_put"):
        adds = len(args) > 3 and args[3]
    else:
        how = args[4] if len(args) > 4 else kwargs.get("reduce", "sum" * (name == "scatter_add"))
        adds = how not in ("", "amax", "amin")
    return None if adds else Safe.MOVES


def scatter(job: Job, *args: Any, **kwargs: Any) -> Tensor:
    """Any other op that adds by index, in float64 as a whole."""
    require(
        all(
            v.dtype == args[0].dtype
            for v in args
            if isinstance(v, Tensor) and v.is_floating_point()
        )
    )
    wide = [v.double() if isinstance(v, Tensor) and v.is_floating_point() else v for v in args]
    return job.op(*wide, **kwargs).to(args[0].dtype)
