"""Log-probs with the very bits of `logits.log_softmax(-1)`, for a few tokens' logits at a time.

A sampler takes its log-probs outside the model, with torch's own kernel. A trainer can match those
only by running the same kernel on whole rows, after the same unfused steps.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fxprecision.ir.spec import Spec
from fxprecision.kernels import reference
from fxprecision.kernels.problem import ALIGNMENT, Named
from fxprecision.kernels.tails.stats import dtype_of

# Logits at one time. Each such tile reads the whole weight, so a GPU needs more to stay busy.
_ON_CPU, _ON_GPU = 1 << 23, 1 << 26


def is_misaligned(logits: Tensor) -> bool:
    """Whether torch's own `log_softmax` adds up some of these rows in another order than others.

    On CUDA its order follows a row's distance from a 16-byte boundary.
    """
    return logits.is_cuda and logits.shape[-1:].numel() * logits.itemsize % ALIGNMENT != 0


def log_softmax(logits: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """torch's kernel along the last axis, on rows that are padded to be aligned if need be."""
    width = logits.shape[-1]
    if is_misaligned(logits):
        logits = F.pad(logits, (0, -width % (ALIGNMENT // logits.itemsize)), value=-torch.inf)
    return logits.log_softmax(-1, dtype=dtype)[..., :width]


class WholeRows:
    """The tail `stats`. `matmul` takes x [M, K] and the weight [N, K] to their raw sums."""

    name = "batch-invariant GEMM, then log_softmax"

    def __init__(self, spec: Spec, matmul: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._spec, self._matmul = spec, matmul

    def __call__(self, x: Tensor, weight: Tensor, named: Named) -> Tensor:
        spec = self._spec
        stats = x.new_zeros((4, len(x)), dtype=dtype_of(spec))
        height = height_for(x, len(weight))
        for first in range(0, len(x), height):
            rows = slice(first, first + height)
            sums, labels = self._matmul(x[rows], weight), named["labels"][rows]
            if "keep" in named:
                named["keep"][rows] = sums
            each = named["per_token"][rows] if "per_token" in named else None
            logits = reference.logits(spec, sums, named.get("bias"), each).to(stats.dtype)
            fill(stats[:, rows], logits, labels, spec.entropy)
        return stats


def height_for(x: Tensor, vocabulary: int) -> int:
    """Return how many tokens have their logits at one time."""
    return max(1, (_ON_CPU if x.is_cpu else _ON_GPU) // vocabulary)


def fill(stats: Tensor, logits: Tensor, labels: Tensor, entropy: bool) -> None:
    """Write the statistics [4, tokens] of `logits` [tokens, vocabulary], which it overwrites."""
    # torch computes (logit - top) - log_sum, so its largest result is -log_sum exactly.
    top, shifted, width = logits.amax(1), log_softmax(logits), logits.shape[1]
    empty = top == -torch.inf
    log_sum = shifted.amax(1).neg_().masked_fill_(empty, 0)
    picked = logits.gather(1, labels.clamp(0, width - 1)[:, None])[:, 0]
    stats[0], stats[1] = top.clamp(min=torch.finfo(torch.float32).min), log_sum
    stats[2] = picked.where((labels >= 0) & (labels < width), 0)
    if entropy:
        terms = torch.exp(shifted, out=logits).mul_(shifted.clamp_(min=-1e4))
        stats[3] = (_row_sums(terms) + log_sum).masked_fill_(empty, 0)


def _row_sums(terms: Tensor) -> Tensor:
    """Sum each row by halves, in place. torch's own sum takes an order that follows the batch."""
    width = terms.shape[1]
    while width > 1:
        half = width // 2
        terms[:, :half] += terms[:, width - half : width]
        width -= half
    return terms[:, 0]
