"""Log-probs and losses of labels, composed from `token_stats`. The passes put these in graphs."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fxprecision._torch.dynamo_hints import specialised
from fxprecision.kernels import softmax_stats
from fxprecision.ops import gemm, sharded
from fxprecision.ops.rules import entry
from fxprecision.ops.token_stats import checked_labels, total_log_prob


def unsupported_reason(
    chain: Sequence[torch.dtype], class_weights: bool = False, soft_labels: bool = False
) -> str | None:
    """Return why a head must store its logits for a loss or log-probs, or None if they fuse.

    Args:
        chain: The dtypes that the rule rounds the logits to, in order.
        class_weights: Whether the loss weighs its classes.
        soft_labels: Whether its labels are probabilities, or are smoothed.
    """
    if tuple(chain) != (torch.float32,):
        return "the fused loss has no dtype but float32"
    if class_weights:
        return "the loss has class weights"
    return "the loss has soft labels or label smoothing" if soft_labels else None


def _prepared(
    weight: Tensor, labels: Tensor, ignore_index: int | None, per_token: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the labels, which of them count, and `per_token`, each with one value a token."""
    size = specialised(weight.shape[0])
    labels = entry(checked_labels)(sharded.whole(labels), size, ignore_index).reshape(-1)
    active = None if ignore_index is None else labels != ignore_index
    return labels, active, None if per_token is None else per_token.reshape(-1)


def token_log_probs(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignore_index: int | None,
    spec: str,
    per_token: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the labels' log-probs under `spec`, and the entropies if it asks for them."""
    flat, *more = _prepared(weight, labels, ignore_index, per_token)
    stats = sharded.stats(x, weight, bias, flat, spec, *more)
    results = softmax_stats.log_prob(stats), softmax_stats.entropy(stats)
    if more[0] is not None and sharded.is_sharded(weight):  # merging shards of zeros gives none
        results = results[0].where(more[0], 0.0), results[1].where(more[0], 0.0)
    return results[0].view(labels.shape), results[1].view(labels.shape)


def label_loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignore_index: int,
    reduction: str,
    placed: bool,
    per_token: Tensor | None,
    spec: str,
) -> Tensor:
    """`cross_entropy` of the head's logits; a replicated DTensor if `placed`."""
    operands = (x, weight, bias)
    if reduction != "none" and sharded.has_whole_rows(spec):
        # torch's own loss, on the one column that counts, adds up in the order of eager code.
        picked = token_log_probs(*operands, labels, ignore_index, spec, per_token)[0].view(-1, 1)
        column = (sharded.whole(labels).reshape(-1) == ignore_index).long() * -100
        loss = F.nll_loss(picked, column, reduction=reduction)
        return sharded.replicated(loss, weight) if placed else loss
    wanted = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in operands]
    if reduction != "none" and any(wanted) and not sharded.is_sharded(weight):
        flat, *more = _prepared(weight, labels, ignore_index, per_token)
        loss = -entry(total_log_prob)(gemm.as_rows(x), weight, bias, flat, wanted, spec, *more)[0]
        # With no label to count, the division that follows sends back an infinite gradient.
        loss = loss.where((flat != ignore_index).any(), 0.0)
    else:
        loss = -token_log_probs(*operands, labels, ignore_index, spec, per_token)[0]
        loss = loss if reduction == "none" else loss.sum()
    if reduction == "mean":
        loss = loss / (sharded.whole(labels).long() != ignore_index).sum()
    return sharded.replicated(loss, weight) if placed else loss


def gathered_log_probs(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    index: Tensor,
    placed: bool,
    per_token: Tensor | None,
    spec: str,
) -> Tensor:
    """`log_softmax(-1).gather(-1, index)` of the head's logits, for one index a token."""
    picked = token_log_probs(x, weight, bias, index, None, spec, per_token)[0]
    return sharded.replicated(picked, weight) if placed else picked


def for_each_row(values: Tensor, x: Tensor) -> Tensor:
    """Broadcast `values` to one for each row of x, as [..., 1]."""
    return values.to(x.device).expand(*x.shape[:-1], 1)


def hollow_logits(x: Tensor, width: int) -> Tensor:
    """A tensor with the logits' shape and no storage, for code that asks only for sizes."""
    return torch.zeros((), device=x.device).expand(*x.shape[:-1], width)
