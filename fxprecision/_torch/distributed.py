"""Process groups, functional collectives, and the insides of a DTensor."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import _functional_collectives as functional


def group_named(name: str) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def all_to_all(rows: Tensor, received: list[int], sent: list[int], group: Any) -> Tensor:
    """Exchange so many rows with each rank. It has a gradient, and a compiler can trace it."""
    return functional.all_to_all_single_autograd(rows, received, sent, group)


def join_columns(part: Tensor, ranks: int, group_name: str) -> Tensor:
    """From each rank's [rows, n] to [rows, ranks * n], in a way that a compiler can trace."""
    ops = torch.ops._c10d_functional
    parts = ops.wait_tensor(ops.all_gather_into_tensor(part.contiguous(), ranks, group_name))
    return parts.unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1)


def is_managed_by_fsdp(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def take_over(tensor: Any, other: Any) -> None:
    """Give a DTensor the shard and the placements of another, so that it stays the same object."""
    tensor._local_tensor, tensor._spec = other.to_local().contiguous(), other._spec
