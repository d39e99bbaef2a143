"""A head's log-probs and their gradients from kernel calls, never holding all the logits.

Ignored tokens are moved behind the others first. A CPU then drops them. A GPU, whose host may not
wait to learn their number, hands that number to the kernels, which skip the tiles beyond it.
cuBLAS cannot skip them, and multiplies zeros there.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxprecision.ir import dtypes, steps
from fxprecision.ir.spec import Spec
from fxprecision.kernels import dispatch, softmax_stats
from fxprecision.kernels.problem import ALIGNMENT, round_up, with_plain_rows
from fxprecision.kernels.tails import stats as tiles
from fxprecision.kernels.tails.base import CHUNK, LIVE_UNIT

# Columns whose gradients a GPU holds at one time. A width that followed the token count would
# need new kernels for each count.
_GPU_SPAN = 16384


class Head(NamedTuple):
    """The operands of a loss. A label may lie in another shard; `active` is False to ignore it."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    labels: Tensor
    active: Tensor | None = None
    per_token: Tensor | None = None


def unsupported_reason(spec: Spec) -> str | None:
    """Return why the loss's kernels cannot run these steps, if they cannot.

    The bias's gradient is taken as that of the sums, so no step may scale between them.
    """
    scaled = False
    for step in spec.steps:
        if step.reads() == steps.COLUMN and (scaled or steps.FORMULAS[step.op].slope != "1.0"):
            return "a fused loss takes a value for each column only as a bias, before any scale"
        scaled |= steps.FORMULAS[step.op].slope != "1.0"
    return None


class _Tokens:
    """A call's tokens, with the active ones first."""

    def __init__(self, spec: Spec, head: Head) -> None:
        if reason := unsupported_reason(spec):
            raise ValueError(reason)
        x, active = head.x, head.active
        dispatch.check_storage(*head)
        self.spec, self.head, self.total = spec, head, len(x)
        self.on_gpu = dispatch.family(spec, x.device, x.dtype, head.weight.dtype) == dispatch.TRITON
        self._order: Tensor | None = None
        self._count: Tensor | None = None
        self.active = active
        if active is not None and x.is_cpu and not self.on_gpu:
            self._order, self.active = None if active.all() else active.nonzero()[:, 0], None
        elif active is not None:
            self._order = (~active).to(torch.uint8).argsort(stable=True)
            self._count = ((active.sum() + LIVE_UNIT - 1) // LIVE_UNIT * LIVE_UNIT).int()
            self.active = active[self._order]
        self.x, self.labels = with_plain_rows(self.packed(x)), self.packed(head.labels)
        self.per_token = None if head.per_token is None else self.packed(head.per_token, 1)

    def packed(self, values: Tensor, ignored: int = 0) -> Tensor:
        """Put the active tokens' rows first, and blank the others, which may even hold NaN."""
        values = values if self._order is None else values[self._order]
        return self.masked(values, slice(None), ignored)

    def masked(self, values: Tensor, rows: slice, ignored: int = 0) -> Tensor:
        if self.active is None:
            return values
        return values.where(self.active[rows].view(-1, *[1] * (values.dim() - 1)), ignored)

    def unpacked(self, values: Tensor) -> Tensor:
        values = self.masked(values, slice(None))
        if self._order is None:
            return values
        return values.new_zeros((self.total, *values.shape[1:])).index_copy_(0, self._order, values)

    def live(self, rows: slice) -> Tensor | None:
        return None if self._count is None else self._count - (rows.start or 0)

    def run(self, tail: str, rows: slice, span: slice, **named: Tensor | None) -> Any:
        """Run a tail of `tails.stats` on some tokens and a span of the vocabulary."""
        head = self.head
        return dispatch.run(
            tail,
            dispatch.encode(self.spec),
            self.x[rows],
            head.weight[span],
            labels=self.labels[rows] - span.start if span.start else self.labels[rows],
            bias=None if head.bias is None else head.bias[span],
            per_token=None if self.per_token is None else self.per_token[rows],
            live_rows=self.live(rows),
            **named,
        )


def _part_of(spec: Spec, casts: tuple[str, ...], stored: torch.dtype) -> str:
    """The spec of a GEMM that adds to the gradient of a tensor of dtype `stored`."""
    backward = spec.backward(casts, spec.accumulate)
    return dispatch.encode(backward.replace(rounded_later=stored in dtypes.HALVES))


class _Gradients:
    """Wide sums for the gradients of x and bias, which tiles add to. An unwanted one is empty."""

    def __init__(self, tokens: _Tokens, wanted: list[bool]) -> None:
        self._tokens, self._wanted, spec = tokens, wanted, tokens.spec
        self._for_x = _part_of(spec, spec.w_casts, tokens.x.dtype)
        self._for_weight = _part_of(spec, spec.x_casts, tokens.head.weight.dtype)
        self.dtype = dtypes.BY_NAME[spec.accumulate]
        self.x = tokens.x.new_zeros(tokens.x.shape if wanted[0] else 0, dtype=self.dtype)
        self.bias = tokens.x.new_zeros(len(tokens.head.weight) * wanted[2], dtype=self.dtype)

    def add(
        self, planes: Sequence[Tensor], rows: slice, span: slice, g_weight: Tensor | None
    ) -> Tensor | None:
        """Take in one tile's gradient, and return `g_weight`, the weight's rows in `span`.

        On a CPU that may be None at first, which saves a pass over memory to write zeros.
        """
        tokens, live = self._tokens, self._tokens.live(rows)
        high, low = planes[0], planes[1] if len(planes) > 1 else None
        if self._wanted[0]:
            text, block = self._for_x, tokens.head.weight[span].T
            dispatch.run(
                "accumulate", text, high, block, x_low=low, into=self.x[rows], live_rows=live
            )
        text, x = self._for_weight, tokens.x[rows].T
        if self._wanted[1] and g_weight is None:
            g_weight = dispatch.run("store", text, high.T, x)
        elif self._wanted[1]:
            low = None if low is None else low.T
            dispatch.run("accumulate", text, high.T, x, x_low=low, into=g_weight, live_depth=live)
        for plane in planes if self._wanted[2] else ():
            self.bias[span] += plane.sum(0, dtype=self.dtype)
        return g_weight

    def start(self, columns: int) -> Tensor | None:
        """Return what `add` first takes as the gradient of so many rows of the weight."""
        tokens = self._tokens
        if not self._wanted[1]:
            return tokens.x.new_zeros(0, dtype=self.dtype)
        if tokens.on_gpu or not len(tokens.x):
            return tokens.x.new_zeros((columns, tokens.x.shape[1]), dtype=self.dtype)
        return None


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, max(1, step))]


def stats(spec: Spec, head: Head) -> Tensor:
    """Return the statistics as [4, tokens], zeros for an ignored token."""
    tokens = _Tokens(spec, head)
    return tokens.unpacked(tokens.run("stats", slice(None), slice(None)).T).T.contiguous()


def gradients(
    spec: Spec, head: Head, stats: Tensor, grad: Tensor, wanted: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x, weight and bias, by computing the logits again.

    Each block of the vocabulary finishes its rows of the weight's gradient, so that no fp32
    buffer of the weight's size exists.
    """
    tokens, weight = _Tokens(spec, head), head.weight
    factors, count = tokens.packed(softmax_stats.factors(stats, grad)), len(tokens.x)
    height, width = tiles.ROWS, tiles.COLUMNS
    if tokens.on_gpu:
        height, width = CHUNK, _GPU_SPAN
    sums = _Gradients(tokens, wanted)
    g_weight = weight.new_empty(weight.shape if wanted[1] else 0)
    for span in _slices(len(weight), width):
        block: Any = sums.start(len(weight[span]))
        for rows in _slices(count, height):
            planes = tokens.run("stats_grad", rows, span, factors=factors[rows])
            block = sums.add(planes, rows, span, block)
        g_weight[span] = block
    g_x = tokens.unpacked(sums.x) if wanted[0] else sums.x
    g_bias = sums.bias.to((stats if head.bias is None else head.bias).dtype)
    return g_x.to(head.x.dtype), g_weight, g_bias


def _chunk(tokens: _Tokens) -> int:
    """Return how many tokens keep their logits at one time: at most a quarter of them.

    Each chunk makes one pass over the weight's fp32 gradient, so few chunks are faster. Logits
    up to half that gradient's size add little to the memory; beyond it, an eighth must do.
    """
    total, hidden = tokens.total, tokens.x.shape[1]
    wanted = max(1, min(hidden // 2, total // 4), total // 8)
    return min(CHUNK, round_up(wanted, LIVE_UNIT if tokens.on_gpu else 64))


def total_with_gradients(spec: Spec, head: Head, wanted: list[bool]) -> tuple[Tensor, ...]:
    """Return the sum of the log-probs, and its wide gradients, with nothing computed twice.

    A chunk of tokens keeps its logits until their gradient is taken.
    """
    tokens, weight = _Tokens(spec, head), head.weight
    count, everything, height = len(tokens.x), slice(None), _chunk(tokens)
    width, stride = len(weight), len(weight)
    if tokens.on_gpu:
        width, stride = _GPU_SPAN, round_up(stride, ALIGNMENT)
    sums = _Gradients(tokens, wanted)
    g_weight: Any = sums.start(len(weight))
    room = weight.new_empty((min(height, count), stride), dtype=sums.dtype)
    picked = weight.new_empty(count, dtype=tiles.dtype_of(spec))
    for rows in _slices(count, height):
        kept = room[: len(picked[rows]), : len(weight)]
        stats = tokens.run("stats", rows, everything, keep=kept)
        picked[rows] = softmax_stats.log_prob(stats)
        factors = tokens.masked(softmax_stats.log_prob_factors(stats), rows)
        for span in _slices(len(weight), width):
            planes = tokens.run("stats_grad", rows, span, factors=factors, sums=kept[:, span])
            if g_weight is None:  # a CPU has one span
                g_weight = sums.add(planes, rows, span, None)
            else:
                sums.add(planes, rows, span, g_weight[span])
    g_x = tokens.unpacked(sums.x) if wanted[0] else sums.x
    return tokens.masked(picked, everything).sum(), g_x, g_weight, sums.bias
