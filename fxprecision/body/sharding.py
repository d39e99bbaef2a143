"""The body's calls on DTensors, with no sum of floats across ranks.

A row-parallel layer cuts each dot product among the ranks, and adds the parts in an order that one
device does not have. Here it gathers its input and is cut along its output, so each dot product is
whole on one rank, and no kernel needs to know of ranks.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxprecision.aliases import Args, Function, Kwargs
from fxprecision.ops import sharded

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement


def by_output(weight: "DTensor") -> "list[Placement]":
    """Return the placements of a weight [out, in], with each cut along `in` turned to `out`."""
    from torch.distributed.tensor import Shard

    return [Shard(0) if sharded.is_cut(p, 1) else p for p in weight.placements]


def _placed(tensor: "DTensor", placements: "Sequence[Placement]") -> "DTensor":
    """`redistribute` costs a decode step much even if it has nothing to move."""
    same = tensor.placements == tuple(placements)
    return tensor if same else tensor.redistribute(placements=placements)


def _linear(
    function: Function, input: "DTensor", weight: "DTensor", bias: "DTensor | None" = None
) -> Tensor | None:
    from torch.distributed.tensor import Replicate

    operands = [t for t in (input, weight, bias) if t is not None]
    if not all(map(sharded.is_sharded, operands)) or weight.dim() != 2 or sharded.is_partial(input):
        return None
    if not all(p.is_replicate() or sharded.is_cut(p, 0, 1) for p in weight.placements):
        return None
    # `apply` turns a weight once. One that FSDP gathers for each call is turned in that call.
    weight = _placed(weight, by_output(weight))
    tokens = range(input.dim() - 1)
    whole = [p if sharded.is_cut(p, *tokens) else Replicate() for p in input.placements]
    bias = None if bias is None else _placed(bias, weight.placements)
    return sharded.on_shards(function, _placed(input, whole), weight, bias)


def _embedding(function: Function, *args: object, **kwargs: object) -> Tensor:
    """A row comes from one rank, and zeros from the others. That sum is exact in any order."""
    from torch.distributed.tensor import Replicate

    rows = torch.nn.functional.embedding(*args, **kwargs)  # type: ignore[arg-type]
    placements = rows.placements  # type: ignore[attr-defined]
    return rows.redistribute(placements=[Replicate() if p.is_partial() else p for p in placements])  # type: ignore[attr-defined]


CALLS: dict[str, Function] = {"linear": _linear, "embedding": _embedding}


def has_shards(args: Args, kwargs: Kwargs) -> bool:
    return any(map(sharded.is_sharded, (*args, *kwargs.values())))


def run(name: str, function: Function, args: Args, kwargs: Kwargs) -> Tensor | None:
    """Run a call on DTensors, with `function` on this rank's shards. None leaves it to torch."""
    if name not in CALLS or not has_shards(args, kwargs):
        return None
    return CALLS[name](function, *args, **kwargs)
