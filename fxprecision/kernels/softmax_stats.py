"""Log-probs without the logits: four numbers for each token.

For a token with logits z over any part of the vocabulary, the statistics are

    top = max z              log_sum = log sum exp(z - top)
    picked = z[label]        mean = sum softmax(z) * (z - top)

with `picked` 0 where the label lies in another part, and `mean` 0 unless entropy is wanted.
Parts merge exactly, so the same four serve CPU chunks, GPU programs and ranks. Keeping `top` apart
leaves a confident token's log-prob free of cancellation.
`top` counts as a constant in every derivative.
"""

import torch
from torch import Tensor

_LOWEST = torch.finfo(torch.float32).min


def merge(parts: Tensor) -> Tensor:
    """Merge statistics shaped [parts, 4, ...] into [4, ...], in a fixed order."""
    tops, log_sums, picked, means = parts.unbind(1)
    top = tops.detach().amax(0)
    shift = (tops.detach() - top).clamp(min=_LOWEST)
    log_sum = (log_sums + shift).logsumexp(0)
    share = (log_sums + shift - log_sum).exp()
    return torch.stack([top, log_sum, picked.sum(0), (share * (means + shift)).sum(0)])


def log_prob(stats: Tensor) -> Tensor:
    return (stats[2] - stats[0].detach()) - stats[1]


def entropy(stats: Tensor) -> Tensor:
    return stats[1] - stats[3]


def factors(stats: Tensor, grad: Tensor) -> Tensor:
    """Return [tokens, 5]: what `logit_grad` needs of the statistics and of their gradient."""
    top, log_sum, _, mean = stats
    _, g_log_sum, g_picked, g_mean = grad
    return torch.stack([top, log_sum, g_picked, g_log_sum + g_mean * (1 - mean), g_mean], 1)


def log_prob_factors(stats: Tensor) -> Tensor:
    """`factors` for a gradient of 1 at each token's log-prob."""
    zeros, ones = torch.zeros_like(stats[0]), torch.ones_like(stats[0])
    return factors(stats, torch.stack([zeros, -ones, ones, zeros]))


def _label_columns(labels: Tensor, width: int) -> tuple[Tensor, Tensor]:
    return labels.clamp(0, width - 1)[:, None], (labels >= 0) & (labels < width)


def of_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the statistics [4, tokens] of one tile."""
    columns, inside = _label_columns(labels, logits.shape[1])
    picked = logits.gather(1, columns)[:, 0].where(inside, 0.0)
    top = logits.amax(1).clamp_(min=_LOWEST)
    shifted = logits - top[:, None]
    weights = shifted.exp()
    total = weights.sum(1).clamp_(min=1.0)  # only a tile of nothing but -inf sums to less
    mean = weights.mul_(shifted.clamp_(min=_LOWEST)).sum(1) / total
    return torch.stack([top, total.log(), picked, mean])


def logit_grad(logits: Tensor, labels: Tensor, factors: Tensor) -> Tensor:
    """Return the gradient at one tile of logits, which it overwrites."""
    top, log_sum, g_picked, g_share, g_shifted = factors.to(logits.dtype).split(1, dim=1)
    shifted = logits.sub_(top)
    scale = shifted.clamp(min=-1e4).mul_(g_shifted).add_(g_share)
    grad = shifted.sub_(log_sum).exp_().mul_(scale)
    columns, inside = _label_columns(labels, grad.shape[1])
    return grad.scatter_add_(1, columns, g_picked.where(inside[:, None], 0.0))
