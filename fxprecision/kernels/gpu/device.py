"""Triton functions that generated kernels call. Tiles are [tokens, columns] and fp32."""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201  (Triton reads annotations as argument types)

import triton
import triton.language as tl

LAST = tl.constexpr(-(2**31))  # a key below that of every float
NAN_KEY = tl.constexpr(2**31 - 1)
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def peel(v):
    """Split fp32 `v` into its top 16 bits, as bf16, and the exact remainder."""
    top = (v.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    top = tl.where(v == v, top, v)  # a NaN whose payload is all in the low bits stays a NaN
    return top.to(tl.bfloat16), v - top


@triton.jit
def join(main, small):
    """Add the small terms' sum, which an infinite operand has turned into a false NaN."""
    return tl.where(tl.abs(main) < float("inf"), main + small, main)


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
def kept_by_group(x, real, GROUPS: tl.constexpr, BEST: tl.constexpr, KEEP: tl.constexpr):
    """Whether each column lies in one of the KEEP groups whose BEST values sum highest."""
    ROWS: tl.constexpr = x.shape[0]
    SIZE: tl.constexpr = x.shape[1] // GROUPS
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
def top_k(choice, values, ids, real, COUNT: tl.constexpr, SLOTS: tl.constexpr):
    """Return `values` and `ids` at the COUNT best of `choice`; the lowest id wins a tie."""
    keys = to_key(choice, real)
    bits = values.to(tl.int32, bitcast=True)  # an integer sum is one instruction, and exact
    slot = tl.arange(0, SLOTS)[None, :]
    chosen = tl.zeros((choice.shape[0], SLOTS), tl.int32)
    picked = tl.zeros((choice.shape[0], SLOTS), tl.int32)
    for i in range(COUNT):
        best = tl.max(keys, 1)[:, None]
        winner = tl.min(tl.where(keys == best, ids, NAN_KEY), 1)[:, None]
        here = (ids == winner) & real
        chosen = tl.where(slot == i, winner, chosen)
        picked = tl.where(slot == i, tl.sum(tl.where(here, bits, 0), 1)[:, None], picked)
        keys = tl.where(here, LAST, keys)
    return picked.to(tl.float32, bitcast=True), chosen
