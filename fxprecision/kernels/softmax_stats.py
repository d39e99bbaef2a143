"""Log-probs without the logits: four numbers a token, and a backward pass by recomputation.

For a token with logits z over any part of the vocabulary, the statistics are

    top = max z              log_sum = log sum exp(z - top)
    picked = z[label]        mean = sum softmax(z) * (z - top)

with `picked` 0 where the label lies in another part. Parts merge exactly, so the same four serve
CPU chunks, GPU programs and ranks. Keeping `top` apart leaves a confident token's log-prob free
of cancellation. `top` counts as a constant in every derivative.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fxprecision.ir import steps
from fxprecision.ir.spec import Spec

Linear = Callable[[Spec, Tensor, Tensor, Tensor | None], Tensor]

_LOWEST = torch.finfo(torch.float32).min
# A tile of logits that stays in cache. Rows a power of two apart would evict each other.
_ROWS, _COLUMNS = 1024, 1056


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


def raw_spec(spec: Spec) -> Spec:
    """The spec of the product alone, as accumulated."""
    return spec.replace(steps=(), out_dtype=spec.accumulate, routing=None, entropy=False)


def grad_spec(spec: Spec, operand_casts: tuple[str, ...], out_dtype: str) -> Spec:
    """The spec of a backward GEMM: the gradient times one of the forward pass's operands."""
    wide = spec.accumulate == "float64"
    return Spec(
        x_casts=() if wide and spec.grad_dtype == "float32" else (spec.grad_dtype,),
        w_casts=operand_casts,
        accumulate="float64" if wide or spec.grad_dtype == "float64" else "float32",
        steps=(),
        out_dtype=out_dtype,
        kernel=spec.kernel,
        autotune=spec.autotune,
        role="grad",
    )


def _label_columns(labels: Tensor, width: int) -> tuple[Tensor, Tensor]:
    return labels.clamp(0, width - 1)[:, None], (labels >= 0) & (labels < width)


def _tile_stats(logits: Tensor, labels: Tensor) -> Tensor:
    columns, inside = _label_columns(labels, logits.shape[1])
    picked = logits.gather(1, columns)[:, 0].where(inside, 0.0)
    top = logits.amax(1).clamp_(min=_LOWEST)
    shifted = logits.sub_(top[:, None])
    weights = shifted.exp()
    total = weights.sum(1).clamp_(min=1.0)  # only a tile of nothing but -inf sums to less
    mean = weights.mul_(shifted.clamp_(min=_LOWEST)).sum(1) / total
    return torch.stack([top, total.log(), picked, mean])


def _logit_grad(logits: Tensor, labels: Tensor, factors: Tensor) -> Tensor:
    top, log_sum, g_picked, g_share, g_shifted = factors.split(1, dim=1)
    shifted = logits.sub_(top)
    scale = shifted.clamp(min=-1e4).mul_(g_shifted).add_(g_share)
    grad = shifted.sub_(log_sum).exp_().mul_(scale)
    columns, inside = _label_columns(labels, grad.shape[1])
    return grad.scatter_add_(1, columns, g_picked.where(inside[:, None], 0.0))


def forward_by_tiles(
    linear: Linear,
    spec: Spec,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    tile_stats: Callable[[Tensor, Tensor], Tensor] = _tile_stats,
) -> Tensor:
    """Return the statistics [4, tokens], holding one tile of logits at a time."""
    width = _COLUMNS * max(1, _ROWS // max(1, len(x)))
    blocks = []
    for rows, wanted in zip(x.split(_ROWS), labels.split(_ROWS), strict=True):
        starts = range(0, len(weight), width)
        dtype = torch.float64 if spec.out_dtype == "float64" else torch.float32
        parts = x.new_empty((len(starts), 4, len(rows)), dtype=dtype)
        for part, start in zip(parts, starts, strict=True):
            span = slice(start, start + width)
            logits = linear(spec, rows, weight[span], None if bias is None else bias[span])
            part.copy_(tile_stats(steps.widened(logits), wanted - start))
            del logits
        blocks.append(merge(parts))
    return torch.cat(blocks, dim=1)


def tile_grad(
    linear: Linear,
    spec: Spec,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    factors: Tensor,
    logit_grad: Callable[[Tensor, Tensor, Tensor], Tensor] = _logit_grad,
) -> Tensor:
    """Return the gradient at the logits of one tile, pulled back through `spec.steps`."""
    raw = None
    if steps.is_affine(spec.steps):
        logits = steps.widened(linear(spec, x, weight, bias))
    else:
        raw = linear(raw_spec(spec), x, weight, None)
        logits = steps.run(spec.steps, raw, bias)
    return steps.pull_back(spec.steps, logit_grad(logits, labels, factors), raw, bias)[0]


def backward_by_tiles(
    linear: Linear,
    tile: Callable[..., Tensor],
    spec: Spec,
    operands: tuple[Tensor, Tensor, Tensor | None, Tensor],
    stats: Tensor,
    grad: Tensor,
    wanted: list[bool],
) -> list[Tensor]:
    """Return the gradients of x, weight and bias; an unwanted one is empty and costs no GEMM.

    `tile` is `tile_grad` or a kernel in its place. Each block of the vocabulary finishes its rows
    of the weight's gradient, so that no fp32 buffer of the weight's size exists.
    """
    x, weight, bias, labels = operands
    top, log_sum, _, mean = stats
    _, g_log_sum, g_picked, g_mean = grad
    factors = torch.stack([top, log_sum, g_picked, g_log_sum + g_mean * (1 - mean), g_mean], 1)
    height = max(1, len(x)) if x.is_cuda else _ROWS
    width = max(256, (1 << 26) // height // 256 * 256) if x.is_cuda else _COLUMNS
    g_x = x.new_zeros(x.shape if wanted[0] else 0, dtype=stats.dtype)
    g_weight = weight.new_zeros(weight.shape if wanted[1] else 0)
    g_bias = x.new_zeros(len(weight) if wanted[2] else 0, dtype=stats.dtype)
    for_x = grad_spec(spec, spec.w_casts, spec.accumulate)
    for_weight = grad_spec(spec, spec.x_casts, spec.accumulate)
    for start in range(0, len(weight), width):
        span = slice(start, start + width)
        block, block_bias = weight[span], None if bias is None else bias[span]
        g_block = None
        for first in range(0, len(x), height):
            rows = slice(first, first + height)
            g = tile(spec, x[rows], block, block_bias, labels[rows] - start, factors[rows])
            if wanted[0]:
                g_x[rows] += linear(for_x, g, block.T, None)
            if wanted[1]:
                part = linear(for_weight, g.T, x[rows].T, None)
                g_block = part if g_block is None else g_block.add_(part)
            if wanted[2]:
                g_bias[span] += g.sum(0)
            del g  # so that the next tile can take its memory
        if g_block is not None:
            g_weight[span] = g_block
    return [g_x.to(x.dtype), g_weight, g_bias if bias is None else g_bias.to(bias.dtype)]
