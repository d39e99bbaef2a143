"""The log-probs of a head that is sharded by vocabulary, with the bits of the whole head.

torch's `log_softmax` adds up a row in an order of its own, so one rank must hold all of that row.
Each rank takes a share of the tokens, a few at a time, and is sent their logits alone.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fxprecision import events
from fxprecision._torch import distributed
from fxprecision.aliases import Args
from fxprecision.ir.spec import decode
from fxprecision.kernels import dispatch, reference, whole_rows
from fxprecision.kernels.problem import with_plain_rows
from fxprecision.kernels.tails.stats import dtype_of
from fxprecision.ops import token_stats
from fxprecision.ops.rules import define


def shares(size: int, ranks: int) -> list[int]:
    """Return how much of an axis each rank holds, as a DTensor splits it. The last may get none."""
    most = -(-size // ranks)
    return [max(0, min(most, size - rank * most)) for rank in range(ranks)]


def _own_rows(logits: Tensor, widths: list[int], group: dist.ProcessGroup) -> Tensor:
    """From all tokens' logits [tokens, own width] to [own tokens, vocabulary]."""
    heights, rank = shares(len(logits), group.size()), group.rank()
    received = [heights[rank] * width for width in widths]
    flat = logits.new_empty(sum(received))
    sent = [height * widths[rank] for height in heights]
    dist.all_to_all_single(flat, logits.flatten(), received, sent, group)
    parts = zip(flat.split(received), widths, strict=True)
    return torch.cat([part.view(heights[rank], width) for part, width in parts], 1)


def _stats(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    text: str,
    active: Tensor | None,
    per_token: Tensor | None,
    group_name: str,
    vocabulary: int,
) -> Tensor:
    """`weight` and `bias` are this rank's shards, and `labels` count from its first row."""
    events.note_op(weight, text)
    spec, group = decode(text), distributed.group_named(group_name)
    widths, rank = shares(vocabulary, group.size()), group.rank()
    x, labels = with_plain_rows(x), labels + sum(widths[:rank])
    stats = x.new_zeros((4, len(x)), dtype=dtype_of(spec))
    height = whole_rows.height_for(x, vocabulary) * group.size()
    for first in range(0, len(x), height):
        rows = slice(first, first + height)
        sums = dispatch.run("store", spec.raw().encode(), x[rows], weight)
        each = None if per_token is None else per_token[rows]
        logits = _own_rows(reference.logits(spec, sums, bias, each).to(stats.dtype), widths, group)
        start = first + sum(shares(len(sums), group.size())[:rank])
        own = slice(start, start + len(logits))
        whole_rows.fill(stats[:, own], logits, labels[own], spec.entropy)
    dist.all_reduce(stats, group=group)  # one value and zeros, which is exact in any order
    return stats if active is None else stats.where(active, 0)


def _fake(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((4, x.shape[0]), dtype=dtype_of(decode(rest[3])))


def _save(ctx: object, inputs: Args, output: Tensor) -> None:
    token_stats.save(ctx, inputs[:-2], output)


# Given the whole head's statistics, a shard's gradients need nothing more from other ranks.
stats = define("token_stats_across", _stats, _fake, _save, token_stats.backward)
