"""What each of the body's kernels computes, in float64 and rounded once.

Another order of summation moves a float64 result so little that it almost never rounds otherwise.
So this is invariant on any device, and is both the fallback and `compute_dtype: float64`.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from fxprecision.kernels.body import recurrence
from fxprecision.kernels.body.pages import Pages
from fxprecision.kernels.body.recurrence import Operands, Rule

_AT_ONCE = 1 << 22  # float64 values in one block of a weight, or of attention's scores
# A bias at or below this hides its key, even one that holds NaN. Models use -1e4, -1e9 or their
# dtype's lowest number.
MASKED = -1e4
GRID_BITS = 40  # fast kernels add terms as integers, on a grid this far below the largest
WIDEST_NORM = 16384  # on a GPU one program holds a row


def are_spans(mask: object) -> bool:
    """Whether attention's mask is [B, H, L, 2]: each query's first key, and the end of its last."""
    return isinstance(mask, Tensor) and mask.dtype == torch.int32 and mask.shape[3:] == (2,)


def spans_as_mask(spans: Tensor, first: int, stop: int) -> Tensor:
    """Return [B, H, L, stop - first]: which of those keys each query sees."""
    keys = torch.arange(first, stop, device=spans.device)
    return (keys >= spans[..., :1]) & (keys < spans[..., 1:])


def _scores(q: Tensor, k: Tensor, mask: Tensor | bool, scale: float, rows: slice) -> Tensor:
    """Return the masked scores of some queries. k is in float64, and has all of their heads."""
    scores = q[:, :, rows].double() @ k.mT * scale
    if not isinstance(mask, Tensor):
        later = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(rows.start + 1)
        return scores.masked_fill(later, -torch.inf) if mask else scores
    own = spans_as_mask(mask[:, :, rows], 0, k.shape[2]) if are_spans(mask) else mask[:, :, rows]
    if own.dtype == torch.bool:
        return scores.where(own, -torch.inf)
    return without_masked_nan(scores, own) + own


def without_masked_nan(scores: Tensor, bias: Tensor) -> Tensor:
    """Put 0 for each score that is not finite, where `bias` hides its key."""
    return torch.where(bias <= MASKED, scores.nan_to_num(0, 0, 0), scores)


def _sum_over_keys(shares: Tensor, values: Tensor) -> Tensor:
    """Return `shares @ values`, to which a share of 0 adds nothing, whatever its value is."""
    plain = shares @ values
    if plain.is_cpu and not plain.isnan().any():  # on a GPU, asking would wait for the device
        return plain
    spoiled = (shares != 0).float() @ values.isfinite().logical_not().float()
    return plain.where(spoiled > 0, shares @ values.nan_to_num(0, 0, 0))


def _batched(
    multiply: Callable[..., Tensor], x: Tensor, weight: Tensor, dtype: torch.dtype
) -> Tensor:
    step = max(1, _AT_ONCE // weight[0].numel())
    pairs = zip(x.split(step), weight.split(step), strict=True)
    return torch.cat([multiply(a.double(), b.double().mT).to(dtype) for a, b in pairs])


class Reference:
    """The kernels, which the fast families override. Operands share one dtype, and none is empty.

    Every result is contiguous.
    """

    name = "float64"
    fallback: str | None = None  # why it runs in the place of faster kernels
    wide = torch.float64  # for the elementwise arithmetic around a reduction

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        """x [M, K] times weight [N, K], plus bias [N]. A row's bits depend on nothing but K."""
        out, x, width = x.new_empty((len(x), len(weight)), dtype=dtype), x.double(), x.shape[1]
        for first in range(0, len(weight), step := max(1, _AT_ONCE // width)):
            span = slice(first, first + step)
            sums = x @ weight[span].double().T
            out[:, span] = sums if bias is None else sums + bias[span]
        return out

    def grouped(self, x: Tensor, weight: Tensor, ends: Tensor | None, dtype: torch.dtype) -> Tensor:
        """`matmul` for groups of the rows of x [M, K], each with its own weight of [G, N, K].

        Group g ends at row `ends[g]`, an int32; without `ends` the groups are equal. Rows beyond
        the last group give zeros.
        """
        if ends is None:
            rows = x.unflatten(0, (len(weight), -1))
            return _batched(torch.bmm, rows, weight, dtype).flatten(0, 1)
        out = x.new_zeros((len(x), weight.shape[1]), dtype=dtype)
        for group, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
            if end > start:
                out[start:end] = Reference.matmul(self, x[start:end], weight[group], None, dtype)
        return out

    def ordered(self, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """x [B, M, K] times weight [B, N, K]. A 0 in x changes no bit, even against NaN."""
        return _batched(_sum_over_keys, x, weight, dtype)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | bool,
        scale: float,
        out: Tensor,
        stats: Tensor | None = None,
    ) -> Tensor:
        """Fill and return `out` [B, H, L, E], from q [B, H, L, D] and the keys and their values.

        k is [B, G, S, D] and v is [B, G, S, E], where G divides H. `mask` is [B, H, L, S], of bools
        or of biases, or is spans, or else says whether to mask causally. Each last axis is
        contiguous. A query that sees no key gives zeros, and a key that it does not see may hold
        anything. A contiguous fp32 `stats` [B, H, L] gets the logsumexp of the scores, or else 0.
        """
        k, v = (t.double().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        for first in range(0, q.shape[2], step := max(1, _AT_ONCE // k[..., 0].numel())):
            scores = _scores(q, k, mask, scale, rows := slice(first, first + step))
            out[:, :, rows] = _sum_over_keys(Reference.softmax(self, scores, True, v.dtype), v)
            if stats is not None:
                stats[:, :, rows] = scores.logsumexp(-1).nan_to_num(torch.nan, torch.inf, 0)
        return out

    def paged_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        spans: Tensor,
        window: int,
        pages: Pages,
        scale: float,
        out: Tensor,
    ) -> Tensor:
        """Store k [T, G, D] and v [T, G, E], and give q [T, H, D] the bits of `attention`.

        The contiguous `spans` [T, 2] count a request's keys, and are at most `window` long, unless
        that is 0. `out` [T, H, E] is contiguous, and its rows of padding may hold anything.
        """
        pages.store(k, v)
        for row, (start, end) in enumerate(itertools.pairwise(pages.starts.tolist())):
            if end > start:
                first, stop = int(spans[start, 0]), int(spans[end - 1, 1])
                keys = torch.arange(first, stop, device=q.device)[None]
                seen = (spans[start:end] - first).expand(1, q.shape[1], -1, -1)
                own, into = (x[None, start:end].transpose(1, 2) for x in (q, out))
                given = own, *pages.gathered(slice(row, row + 1), keys), seen, scale, into
                Reference.attention(self, *given)
        return out

    def attention_grad(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | bool,
        scale: float,
        out: Tensor,
        stats: Tensor,
        grad: Tensor,
        into: tuple[Tensor, ...],
    ) -> tuple[Tensor, ...]:
        """Fill and return `into`: the gradients of q, k and v, each stored token by token."""
        group = q.shape[1] // k.shape[1]
        k, v = (t.double().repeat_interleave(group, 1) for t in (k, v))
        for_k, for_v = torch.zeros_like(k), torch.zeros_like(v)
        for first in range(0, q.shape[2], step := max(1, _AT_ONCE // k[..., 0].numel())):
            scores = _scores(q, k, mask, scale, rows := slice(first, first + step))
            shares, own = Reference.softmax(self, scores, True, v.dtype), grad[:, :, rows].double()
            slopes = own @ v.mT
            slopes = shares * (slopes - (shares * slopes).sum(-1, True)) * scale
            into[0][:, :, rows] = slopes @ k
            for_k += slopes.mT @ q[:, :, rows].double()
            for_v += shares.mT @ own
        for target, sums in zip(into[1:], (for_k, for_v), strict=True):
            target.copy_(sums.unflatten(1, (-1, group)).sum(2))
        return into

    def scan(self, given: Operands, marks: Tensor | None, rule: Rule) -> tuple[Tensor, ...]:
        """A recurrent layer. How its tokens are split among calls changes no bit."""
        return recurrence.scan(given, marks, rule)

    def scan_in_place(self, given: Operands, slots: Tensor, marks: Tensor, rule: Rule) -> Tensor:
        """`scan` on the rows `slots` [B], in int32, of a pool of states that it updates.

        The pool's first axis may have any stride. Before a start, a state may hold anything.
        """
        out, final = self.scan(given._replace(state=given.state[slots]), marks, rule)
        given.state[slots] = final
        return out

    def scan_grad(
        self, given: Operands, grad: Tensor, state_grad: Tensor, delta: bool
    ) -> tuple[Tensor, ...]:
        return recurrence.gradients(given, grad, state_grad, delta)

    def sum(self, x: Tensor, divisor: int, dtype: torch.dtype) -> Tensor:
        """Sum a contiguous x [outer, n, inner] over n, and divide. Order and zeros do not count."""
        return (x.sum(1, dtype=torch.float64) / divisor).to(dtype)

    def softmax(self, x: Tensor, safe: bool, dtype: torch.dtype) -> Tensor:
        """Of each row of a contiguous x [M, N]. If `safe`, a row of -inf gives zeros, not NaN."""
        shares = x.softmax(-1, dtype=torch.float64)
        return (shares.masked_fill(x.isneginf().all(-1, True), 0) if safe else shares).to(dtype)

    def norm(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centres: bool
    ) -> tuple[Tensor, Tensor]:
        """LayerNorm, or RMSNorm if not `centres`, of each row of a contiguous x [M, N].

        The weight and bias are [N] in fp32. Also returns [M, 2] in fp32: mean and 1 / deviation.
        """
        mean = x.mean(1, True, dtype=torch.float64) * centres
        inverse = ((x - mean).square().mean(1, True) + eps).rsqrt()
        out = (x - mean) * inverse * (1 if weight is None else weight)
        out = out if bias is None else out + bias
        return out.to(x.dtype), torch.cat([mean, inverse], 1).float()

    def lookup(self, x: Tensor, table: Tensor) -> Tensor:
        """Index `table` [65536] by the bits of a 16-bit x [M, N], whose last axis is contiguous."""
        return table[x.view(torch.uint16).int()].contiguous()
