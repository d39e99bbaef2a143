"""Attention on tensor cores, for prefill and decoding alike.

A query meets its keys in blocks of a fixed size, counted from the first that it can see. So neither
padding nor a cache that has dropped old keys moves its blocks, and a block that it cannot see
changes no bit. The queries of a tile whose blocks line up take one pass over the keys together.

Each kind of mask has its own binary, and Triton orders a floating-point `tl.sum` by the layout that
it picks for each. So no floats are summed along an axis here, except by `tl.dot`.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201  (Triton reads annotations as argument types)

import triton
import triton.language as tl

from fxprecision.kernels.body import reference
from fxprecision.kernels.gpu.body.matmuls import store_tile
from fxprecision.kernels.gpu.body.rows import is_finite

LOG2_E = tl.constexpr(1.4426950408889634)
BLOCKS = tl.constexpr(64)  # a multiple of every block of keys
HIDDEN = tl.constexpr(5000.0)  # a key whose bias is this far below its row's best has no share
MASKED = tl.constexpr(reference.MASKED)
GRID = tl.constexpr(2.0**48)  # a block's shares, which are at most 1, are added as integers


@triton.jit
def pitch(keys):
    """The length of an aligned row of the mask: whole blocks of any size."""
    return tl.cdiv(keys, BLOCKS) * BLOCKS


@triton.jit
def nothing(MASK):
    """What hides a key, in a mask of bools or of biases."""
    return 0 if MASK.dtype.element_ty == tl.uint8 else float("-inf")


@triton.jit(do_not_specialize=["heads", "queries", "keys"])
def align(MASK, BOUNDS, OUT, heads, queries, keys, m_batch, m_head, m_row, WIDTH: tl.constexpr):
    """Copy each row of the mask from its first visible key on, so that blocks load it whole.

    BOUNDS gets that key, and the end of the last visible one.
    """
    row = tl.program_id(0).to(tl.int64)
    MASK += row // queries // heads * m_batch + row // queries % heads * m_head
    MASK += row % queries * m_row
    lane = tl.arange(0, WIDTH)
    least = 1.0
    if MASK.dtype.element_ty != tl.uint8:
        best = tl.full((WIDTH,), float("-inf"), tl.float32)
        for start in range(0, keys, WIDTH):
            bias = tl.load(MASK + start + lane, mask=start + lane < keys, other=float("-inf"))
            best = tl.maximum(best, bias.to(tl.float32))
        least = tl.max(best, 0) - HIDDEN
    firsts, stops = tl.zeros((WIDTH,), tl.int32) + keys, tl.zeros((WIDTH,), tl.int32)
    for start in range(0, keys, WIDTH):
        key = start + lane
        seen = (key < keys) & ~(tl.load(MASK + key, mask=key < keys).to(tl.float32) < least)
        firsts, stops = (
            tl.where(seen, tl.minimum(firsts, key), firsts),
            tl.where(seen, key + 1, stops),
        )
    first, stop = tl.min(firsts, 0), tl.max(stops, 0)
    tl.store(BOUNDS + 2 * row, first)
    tl.store(BOUNDS + 2 * row + 1, stop)
    for start in range(0, stop - first, WIDTH):
        key = first + start + lane
        given = tl.load(MASK + key, mask=key < stop, other=nothing(MASK))
        tl.store(OUT + row * pitch(keys) + start + lane, given, mask=start + lane < pitch(keys))


@triton.jit
def tile_of(base, offsets, ok, size: tl.constexpr, LANES: tl.constexpr):
    """Load `size` values at each of the `offsets` from `base`, and pad them with zeros."""
    lane = tl.arange(0, LANES)[None, :]
    inside = ok[:, None] if size == LANES else ok[:, None] & (lane < size)
    return tl.load(base + (offsets[:, None] + lane), mask=inside, other=0.0)


@triton.jit
def attend(
    state, q, K, V, MASK, first, stop, start, end, k_row, v_row, scale,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, KEYS: tl.constexpr, CAREFUL: tl.constexpr,
):  # fmt: skip
    """Fold in the keys from `start` to `end`. Each query sees those from `first` to `stop`.

    If CAREFUL, keys and values that are not finite count only where a query sees them, and there
    they turn all of its result into NaN.
    """
    top, total, mixed = state
    slot = tl.arange(0, KEYS)
    for block in range(start, end, KEYS):
        there, place = slot < end - block, tl.cast(block, tl.int64)
        k = tile_of(K + place * k_row, slot * k_row, there, DEPTH, q.shape[1])
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if MASK is None:
            scores = tl.where(slot[None, :] < (stop - block)[:, None], scores, float("-inf"))
        else:
            own = (block >= first) & (block < stop)
            at = MASK[:, None] + (block - first)[:, None] // KEYS * KEYS + slot[None, :]
            given = tl.load(at, mask=own[:, None], other=nothing(MASK))
            if given.dtype == tl.uint8:
                scores = tl.where(given != 0, scores, float("-inf"))
            else:
                bias = given.to(tl.float32)
                if CAREFUL:
                    scores = tl.where((bias > MASKED) | is_finite(scores), scores, 0.0)
                scores += bias
        higher = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(higher == float("-inf"), 0.0, higher)
        shares, kept = tl.exp2((scores - shift[:, None]) * LOG2_E), tl.exp2((top - shift) * LOG2_E)
        added = tl.sum((shares * GRID).to(tl.int64), 1).to(tl.float32) * (1 / GRID)
        top, total = higher, total * kept + added
        v = tile_of(V + place * v_row, slot * v_row, there, WIDTH, mixed.shape[1])
        if CAREFUL:
            sound = tl.min(is_finite(v).to(tl.int32), 1)[None, :] != 0
            shares = tl.where(sound | (shares == 0.0), shares, float("nan"))
            v = tl.where(is_finite(v), v, tl.zeros_like(v))
        mixed = tl.dot(shares.to(v.dtype), v, mixed * kept[:, None], input_precision="ieee")
    return top, total, mixed


@triton.jit(
    do_not_specialize=[
        "key_heads", "group", "queries", "keys", "causal",
        "m_batch", "m_head", "m_row",
    ]
)  # fmt: skip
def attention(
    Q, K, V, OUT, MASK, BOUNDS, ORDER, key_heads, group, queries, keys, causal, scale,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row, o_batch, o_head, o_row,
    m_batch, m_head, m_row,
    DEPTH: tl.constexpr, DEPTH_LANES: tl.constexpr, WIDTH: tl.constexpr, WIDTH_LANES: tl.constexpr,
    HEIGHT: tl.constexpr, KEYS: tl.constexpr, CAREFUL: tl.constexpr,
):  # fmt: skip
    """One program serves HEIGHT pairs of a query and a head, which all read one head of keys.

    MASK and BOUNDS come from `align`, and their strides count rows.
    ORDER lists the queries so that those whose blocks line up are neighbours.

    A tensor core makes NaN of a masked NaN. That is rare and takes registers to avoid, so a second,
    CAREFUL launch mends it. Its programs end at once if their results are finite.
    """
    tiles = tl.cdiv(queries * group, HEIGHT)
    batch = (tl.program_id(0) // tiles // key_heads).to(tl.int64)
    key_head = (tl.program_id(0) // tiles % key_heads).to(tl.int64)
    # Under a causal mask the last tiles have the most work, so they start first.
    slot = (tiles - 1 - tl.program_id(0) % tiles) * HEIGHT + tl.arange(0, HEIGHT)
    query, head, live = slot // group, key_head * group + slot % group, slot < queries * group
    if ORDER is not None:
        query = tl.load(ORDER + batch * queries + query, mask=live, other=0).to(tl.int32)
    place, lane = query.to(tl.int64), tl.arange(0, WIDTH_LANES)
    results = batch * o_batch + head * o_head + place * o_row
    if CAREFUL:
        if tl.min(is_finite(tile_of(OUT, results, live, WIDTH, WIDTH_LANES)).to(tl.int32)) != 0:
            return
    q = tile_of(Q, batch * q_batch + head * q_head + place * q_row, live, DEPTH, DEPTH_LANES)
    K, V = K + batch * k_batch + key_head * k_head, V + batch * v_batch + key_head * v_head
    zeros = tl.zeros((HEIGHT,), tl.float32)
    state = zeros - float("inf"), zeros, tl.zeros((HEIGHT, WIDTH_LANES), tl.float32)
    if MASK is None:
        stop = tl.where(live, tl.where(causal != 0, tl.minimum(query + 1, keys), keys), 0)
        state = attend(
            state, q, K, V, None, tl.zeros_like(stop), stop, 0, tl.max(stop, 0), k_row, v_row,
            scale, DEPTH, WIDTH, KEYS, CAREFUL,
        )  # fmt: skip
    else:
        row = batch * m_batch + head * m_head + place * m_row
        first = tl.load(BOUNDS + 2 * row, mask=live, other=0)
        stop = tl.load(BOUNDS + 2 * row + 1, mask=live, other=0)
        rows = MASK + row * pitch(keys)
        offset = tl.where(first < stop, first % KEYS, KEYS)
        turn = tl.min(offset, 0)
        while turn < KEYS:
            own = tl.where(offset == turn, stop, 0)
            start = tl.min(tl.where(offset == turn, first, keys), 0)
            state = attend(
                state, q, K, V, rows, first, own, start, tl.max(own, 0), k_row, v_row,
                scale, DEPTH, WIDTH, KEYS, CAREFUL,
            )  # fmt: skip
            turn = tl.min(tl.where(offset > turn, offset, KEYS), 0)
    _, total, mixed = state
    mixed /= tl.where(total == 0.0, 1.0, total)[:, None]
    if CAREFUL:
        # A query that does see such a key keeps its first result.
        live &= tl.min(is_finite(mixed).to(tl.int32), 1) != 0
    store_tile(OUT + results, live, lane, WIDTH, mixed)
