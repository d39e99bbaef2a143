"""Triton functions that generated kernels call. Tiles are [tokens, columns] and fp32."""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201  (Triton reads annotations as argument types)

import triton
import triton.language as tl

LAST = tl.constexpr(-(2**31))  # a key below that of every float
NAN_KEY = tl.constexpr(2**31 - 1)
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def padded(size):
    """The next multiple of 16, in a form from which the compiler knows it for one."""
    return (size + 15) // 16 * 16


@triton.jit
def peel(v):
    """Split fp32 `v` into its top 16 bits, as bf16, and the exact remainder."""
    bits = v.to(tl.int32, bitcast=True)
    top = (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return top, v - (bits & -65536).to(tl.float32, bitcast=True)


@triton.jit
def split(v, TERMS: tl.constexpr):
    """Return `v` as a sum of bf16 terms, largest first. Three are exact; two keep 16 bits."""
    if TERMS == 1:
        terms = (v,)
    else:
        # Arithmetic makes a NaN quiet. Otherwise one with only low bits would read as infinity.
        first, rest = peel(v.to(tl.float32) + 0.0)
        if TERMS == 2:
            terms = (first, rest.to(tl.bfloat16))
        else:
            second, rest = peel(rest)
            terms = (first, second, peel(rest)[0])
    return terms


@triton.jit
def divide(a, b):
    """Correctly rounded, unlike `/`."""
    return tl.div_rn(a, b + tl.zeros_like(a))


@triton.jit
def exp(x):
    """`tl.exp` loses bits in proportion to |x|; reducing the range first does not."""
    n = tl.floor(tl.minimum(tl.maximum(x, -104.0), 89.0) * 1.4426950408889634 + 0.5)
    r = (x - n * 0.693359375) + n * 2.12194440e-4
    return tl.exp2(r * 1.4426950408889634) * tl.exp2(n)


@triton.jit
def sigmoid(x):
    return divide(tl.zeros_like(x) + 1.0, 1.0 + exp(-x))


@triton.jit
def tanh(x):
    """A series near 0, where the exponential form cancels."""
    s = x * x
    series = 62.0 / 2835 + s * (-1382.0 / 155925 + s * (21844.0 / 6081075))
    series = -1.0 / 3 + s * (2.0 / 15 + s * (-17.0 / 315 + s * series))
    far = 1.0 - 2.0 / (tl.exp(2.0 * tl.abs(x)) + 1.0)
    return tl.where(tl.abs(x) < 0.4, x + x * s * series, tl.where(x < 0, -far, far))


@triton.jit
def softplus(x):
    e = exp(x)
    u = 1.0 + e
    log1p = tl.where(u == 1.0, e, tl.log(u) * (e / (u - 1.0)))  # the ratio undoes u's rounding
    return tl.where(x > 20.0, x, log1p)


@triton.jit
def total(x, real):
    return tl.sum(tl.where(real, x, 0.0), 1)[:, None]


@triton.jit
def softmax(x, real):
    e = exp(x - tl.max(tl.where(real, x, float("-inf")), 1)[:, None])
    return divide(e, total(e, real))


@triton.jit
def to_key(x, real):
    """Integers that sort as the floats do, with NaN first and padding last."""
    bits = x.to(tl.int32, bitcast=True)
    key = tl.where(bits < 0, -(bits & NAN_KEY), bits)
    return tl.where(real, tl.where(x == x, key, NAN_KEY), LAST)


@triton.jit
def from_key(key):
    return tl.where(key < 0, (-key) | LAST, key).to(tl.float32, bitcast=True)


@triton.jit
def kept_by_group(x, real, SIZE: tl.constexpr, BEST: tl.constexpr, KEEP: tl.constexpr):
    """Whether each column lies in one of the KEEP groups of SIZE whose BEST values sum highest."""
    ROWS: tl.constexpr = x.shape[0]
    GROUPS: tl.constexpr = x.shape[1] // SIZE
    keys = tl.reshape(to_key(x, real), (ROWS, GROUPS, SIZE))
    lane = tl.arange(0, SIZE)[None, None, :]
    best = tl.max(keys, 2)
    exists = best != LAST
    score = from_key(best)
    for _ in tl.static_range(BEST - 1):
        first = tl.min(tl.where(keys == best[:, :, None], lane, SIZE), 2)
        keys = tl.where(lane == first[:, :, None], LAST, keys)
        best = tl.max(keys, 2)
        score += from_key(best)
    key = to_key(score, exists)
    mine, theirs = key[:, :, None], key[:, None, :]
    group = tl.arange(0, GROUPS)
    earlier = group[None, None, :] < group[None, :, None]
    rank = tl.sum(((theirs > mine) | ((theirs == mine) & earlier)).to(tl.int32), 2)
    rank = tl.broadcast_to(rank[:, :, None], (ROWS, GROUPS, SIZE))
    return tl.reshape(rank, (ROWS, GROUPS * SIZE)) < KEEP


@triton.jit
def top_k(choice, values, cols, real, given, COUNT: tl.constexpr, SLOTS: tl.constexpr):
    """Return `values` and `cols` at the COUNT best of `choice`; the lowest id wins a tie.

    An id in `given` that is not negative wins its round outright.
    """
    ids = cols.to(tl.int32)
    keys = to_key(choice, real)
    bits = values.to(tl.int32, bitcast=True)  # an integer sum is one instruction, and exact
    slot = tl.arange(0, SLOTS)[None, :]
    chosen = tl.zeros((choice.shape[0], SLOTS), tl.int32)
    picked = tl.zeros((choice.shape[0], SLOTS), tl.int32)
    for i in range(COUNT):
        best = tl.max(keys, 1)[:, None]
        winner = tl.min(tl.where(keys == best, ids, NAN_KEY), 1)[:, None]
        if given is not None:
            forced = tl.max(tl.where(slot == i, given.to(tl.int32), -1), 1)[:, None]
            winner = tl.where(forced >= 0, forced, winner)
        here = (ids == winner) & real
        chosen = tl.where(slot == i, winner, chosen)
        picked = tl.where(slot == i, tl.sum(tl.where(here, bits, 0), 1)[:, None], picked)
        keys = tl.where(here, LAST, keys)
    return picked.to(tl.float32, bitcast=True), chosen


@triton.jit
def no_stats(row):
    """The running statistics before any tile: top, total, picked and moment."""
    zeros = tl.zeros(row.shape, tl.float32)
    return zeros + LOWEST, zeros, zeros, zeros


@triton.jit
def fold_stats(state, z, cols, real, label, ENTROPY: tl.constexpr):
    """Fold one tile of logits into the running statistics."""
    top, total, picked, moment = state
    picked += tl.sum(tl.where(cols.to(tl.int32) == label[:, None], z, 0.0), 1)
    z = tl.where(real, z, float("-inf"))
    higher = tl.maximum(top, tl.max(z, 1))
    z -= higher[:, None]
    e = tl.exp(z)
    scale = exp(top - higher)
    if ENTROPY:
        moment = scale * (moment + total * tl.maximum(top - higher, -1e4))
        moment += tl.sum(e * tl.maximum(z, -1e4), 1)
    return higher, total * scale + tl.sum(e, 1), picked, moment


@triton.jit
def store_stats(OUT, state, row, M):
    """Write the four numbers of `softmax_stats`."""
    top, total, picked, moment = state
    total = tl.where(total == 0.0, 1.0, total)  # nothing but -inf
    values = (top, tl.log(total), picked, moment / total)
    for i in tl.static_range(4):
        tl.store(OUT + i * M + row, values[i], mask=row < M)


@triton.jit
def merge_stats(
    PARTS, OUT, M, count, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ENTROPY: tl.constexpr
):  # fmt: skip
    """`softmax_stats.merge` of PARTS [count, 4, M] into OUT [4, M], in one order for all tokens."""
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    part = tl.arange(0, WIDTH).to(tl.int64)[None, :]
    at, real = PARTS + part * 4 * M + row[:, None], (part < count) & (row[:, None] < M)
    tops = tl.load(at, mask=real, other=LOWEST)
    top = tl.max(tops, 1)
    shift = tl.maximum(tops - top[:, None], -1e4)
    shares = tl.where(real, exp(shift) * exp(tl.load(at + M, mask=real, other=0.0)), 0.0)
    picked = tl.sum(tl.load(at + 2 * M, mask=real, other=0.0), 1)
    moment = tl.zeros_like(top)
    if ENTROPY:
        moment = tl.sum(shares * (tl.load(at + 3 * M, mask=real, other=0.0) + shift), 1)
    store_stats(OUT, (top, tl.sum(shares, 1), picked, moment), row, M)


@triton.jit
def logit_grad(z, FACTORS, LABELS, rows, cols, live, ENTROPY: tl.constexpr):
    """The gradient at a tile of logits, from `softmax_stats.factors`."""
    factors = FACTORS + rows * 5
    z -= tl.load(factors, mask=live, other=0.0)
    share = tl.load(factors + 3, mask=live, other=0.0)
    if ENTROPY:
        share += tl.load(factors + 4, mask=live, other=0.0) * tl.maximum(z, -1e4)
    z = tl.exp(z - tl.load(factors + 1, mask=live, other=0.0)) * share
    picked = cols == tl.load(LABELS + rows, mask=live, other=-1)
    return z + tl.where(picked, tl.load(factors + 2, mask=live, other=0.0), 0.0)
