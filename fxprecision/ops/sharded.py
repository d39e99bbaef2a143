"""The ops on DTensors: each rank runs the kernel on its shard, and placements are kept.

The public functions also take plain tensors, so that their callers need not ask.
"""

import sys
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fxprecision._torch.dynamo_hints import constant
from fxprecision.aliases import Function
from fxprecision.ir.spec import decode
from fxprecision.kernels import softmax_stats
from fxprecision.ops import across_ranks, gemm
from fxprecision.ops.rules import entry
from fxprecision.ops.token_stats import token_stats

if TYPE_CHECKING:
    from torch.distributed.tensor import DeviceMesh, DTensor, Placement


def is_sharded(tensor: object) -> bool:
    if (
        type(tensor) in (Tensor, torch.nn.Parameter)
        or "torch.distributed.tensor" not in sys.modules
    ):
        return False
    return isinstance(tensor, torch.distributed.tensor.DTensor)  # type: ignore[attr-defined]


def is_partial(tensor: object) -> bool:
    """Whether each rank holds only a term of this tensor's values."""
    return is_sharded(tensor) and any(p.is_partial() for p in tensor.placements)  # type: ignore[attr-defined]


def whole(tensor: "DTensor") -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def replicated(tensor: "DTensor", like: "DTensor") -> Tensor:
    """Return `tensor` whole on every rank of the mesh of `like`."""
    from torch.distributed.tensor import DTensor, Replicate

    everywhere = [Replicate()] * like.device_mesh.ndim
    if is_sharded(tensor):
        return tensor.redistribute(placements=everywhere)
    return DTensor.from_local(tensor, like.device_mesh, everywhere, run_check=False)


def unsupported_reason(x: "DTensor", weight: "DTensor", bias: "DTensor | None") -> str | None:
    """Return why these placements are not supported, if they are not."""
    operands = [t for t in (x, weight, bias) if t is not None]
    if not any(is_sharded(t) for t in operands):
        return None
    if not all(is_sharded(t) and t.device_mesh == weight.device_mesh for t in operands):
        return "its operands are not all DTensors on one mesh"
    if bias is not None and bias.placements != weight.placements:
        return f"its bias is placed {bias.placements} but its weight {weight.placements}"
    for of_x, of_weight in zip(x.placements, weight.placements, strict=True):
        by_token, by_column = is_cut(of_x, *range(x.dim() - 1)), is_cut(of_weight, 0)
        if not (of_x.is_replicate() or by_token) or not (of_weight.is_replicate() or by_column):
            return (
                f"the placement {x.placements} x {weight.placements} is not supported: x may be "
                "sharded by token and the weight by row, but neither along the hidden size"
            )
    return None


def is_cut(placement: "Placement", *axes: int) -> bool:
    """Whether each rank holds one block of one of these axes."""
    return type(placement) is torch.distributed.tensor.Shard and placement.dim in axes  # type: ignore[attr-defined]


def _locals(
    x: "DTensor", weight: "DTensor", bias: "DTensor | None"
) -> tuple["DTensor", Tensor, Tensor, Tensor | None]:
    """Return x, gathered where the weight is split, and the local shard of each operand.

    An operand that meets only part of the other gets only part of its gradient.
    """
    from torch.distributed.tensor import Partial, Replicate

    pairs = zip(x.placements, weight.placements, strict=True)
    x = x.redistribute(placements=[Replicate() if w.is_shard() else p for p, w in pairs])
    both = list(zip(x.placements, weight.placements, strict=True))
    for_x = [Partial() if w.is_shard() else p for p, w in both]
    for_weight = [Partial() if p.is_shard() else w for p, w in both]
    own_bias = None if bias is None else bias.to_local(grad_placements=for_weight)
    own_weight = weight.to_local(grad_placements=for_weight)
    return x, x.to_local(grad_placements=for_x), own_weight, own_bias


def _from_local(
    local: Tensor, mesh: "DeviceMesh", placements: "list[Placement]", shape: tuple[int, ...]
) -> "DTensor":
    from torch.distributed.tensor import DTensor

    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * size)
    return DTensor.from_local(
        local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=tuple(strides)
    )


def on_shards(
    function: Function, x: "DTensor", weight: "DTensor", bias: "DTensor | None", *more: object
) -> "DTensor":
    """Run a linear layer whose placements are supported, with `function` on this rank's shards."""
    from torch.distributed.tensor import Shard

    x, *shards = _locals(x, weight, bias)
    pairs = zip(x.placements, weight.placements, strict=True)
    placements = [Shard(x.dim() - 1) if w.is_shard() else p for p, w in pairs]
    shape = (*x.shape[:-1], weight.shape[0])
    return _from_local(function(*shards, *more), weight.device_mesh, placements, shape)


def linear(x: "DTensor", weight: "DTensor", bias: "DTensor | None", spec: str) -> Tensor:
    """`fxprecision::linear` for plain tensors and DTensors alike."""
    if not is_sharded(weight):
        return entry(gemm.linear)(x, weight, bias, spec)
    return on_shards(gemm.linear, x, weight, bias, spec)


@constant
def has_whole_rows(spec: str) -> bool:
    return decode(spec).whole_rows


def stats(
    x: "DTensor",
    weight: "DTensor",
    bias: "DTensor | None",
    labels: Tensor,
    spec: str,
    *more: Tensor | None,
) -> Tensor:
    """`fxprecision::token_stats` over the whole vocabulary, as a plain tensor [4, tokens].

    Ranks exchange four numbers for each token, unless the spec asks for `log_softmax`'s own bits.
    Every rank holds all of x and of the labels.
    """
    if not is_sharded(weight):
        return entry(token_stats)(gemm.as_rows(x), weight, bias, labels, spec, *more)
    mesh, x = weight.device_mesh, replicated(x, weight)
    if (reason := unsupported_reason(x, weight, bias)) is not None:
        raise ValueError(f"cannot compute log-probs of this head: {reason}")
    cuts = [axis for axis, placement in enumerate(weight.placements) if placement.is_shard()]
    if has_whole_rows(spec) and len(cuts) > 1:  # one group of ranks must hold the whole head
        kept = [
            p if axis == cuts[-1] else x.placements[axis]
            for axis, p in enumerate(weight.placements)
        ]
        weight, cuts = weight.redistribute(placements=kept), cuts[-1:]
        bias = None if bias is None else bias.redistribute(placements=kept)
    _, rows, shard, shard_bias = _locals(x, weight, bias)
    first, size, parts = 0, weight.shape[0], 1
    for axis in cuts:
        sizes, rank = across_ranks.shares(size, mesh.size(axis)), mesh.get_local_rank(axis)
        first, size, parts = first + sum(sizes[:rank]), sizes[rank], parts * len(sizes)
    operands = (gemm.as_rows(rows), shard, shard_bias, labels - first, spec)
    if has_whole_rows(spec) and cuts:
        group = mesh.get_group(cuts[0]).group_name
        return across_ranks.stats(*operands, *(more or (None, None)), group, weight.shape[0])
    local = token_stats(*operands, *more)
    placed = _from_local(local[None], mesh, list(weight.placements), (parts, *local.shape))
    return softmax_stats.merge(placed.full_tensor())
