"""Log-probs and losses of labels, composed from `token_stats`. The passes put these in graphs."""

from typing import Any

import torch
from torch import Tensor

from fxprecision.kernels import softmax_stats
from fxprecision.ops import sharded
from fxprecision.ops.token_stats import checked_labels
from fxprecision.torch_private import specialised


def token_log_probs(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Any,
    ignore_index: int | None,
    spec: str,
    entropy: bool = False,
) -> tuple[Tensor, ...]:
    """Return the labels' log-probs under `spec`, and the entropies if asked."""
    labels = checked_labels(sharded.whole(labels), specialised(weight.shape[0]), ignore_index)
    stats = sharded.stats(x, weight, bias, labels.reshape(-1), spec)
    results = [softmax_stats.log_prob(stats)]
    if entropy:
        results.append(softmax_stats.entropy(stats))
    results = [result.view(labels.shape) for result in results]
    if ignore_index is None:
        return tuple(results)
    return tuple(result.where(labels != ignore_index, 0.0) for result in results)


def label_loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignore_index: int,
    reduction: str,
    placed: bool,
    spec: str,
) -> Tensor:
    """`cross_entropy` of the head's logits; a replicated DTensor if `placed`."""
    loss = -token_log_probs(x, weight, bias, labels, ignore_index, spec)[0]
    if reduction != "none":
        loss = loss.sum()
    if reduction == "mean":
        loss = loss / (sharded.whole(labels) != ignore_index).sum()
    return sharded.replicated(loss, weight) if placed else loss


def gathered_log_probs(
    x: Tensor, weight: Tensor, bias: Tensor | None, index: Tensor, placed: bool, spec: str
) -> Tensor:
    """`log_softmax(-1).gather(-1, index)` of the head's logits, for one index a token."""
    picked = token_log_probs(x, weight, bias, index, None, spec)[0]
    return sharded.replicated(picked, weight) if placed else picked


def hollow_logits(x: Tensor, width: int) -> Tensor:
    """A tensor with the logits' shape and no storage, for code that asks only for sizes."""
    return torch.zeros((), device=x.device).expand(*x.shape[:-1], width)
