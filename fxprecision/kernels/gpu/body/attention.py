"""Attention on tensor cores, for prefill and decoding alike.

A query meets its keys in blocks of a fixed size, counted from the first that it can see. So neither
padding nor a cache that has dropped old keys moves its blocks, and a block that it cannot see
changes no bit. The queries of a tile whose blocks line up take one pass over the keys together.

Blocks form segments of a fixed length. Each segment is summed from zero, and then joined to those
before it. So decoding can give each segment a program of its own, and still has prefill's bits.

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
SEGMENT = tl.constexpr(512)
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
def keys_at(
    BASE, PAGES, WHICH: tl.constexpr, block, slot, step, there,
    size: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Load the keys or values at `block + slot`. `PAGES[WHICH]` is the stride between pages."""
    if PAGES is None:
        found = tile_of(BASE + tl.cast(block, tl.int64) * step, slot * step, there, size, LANES)
    else:
        key = block + slot
        page = tl.load(PAGES[0] + key // PAGES[1], mask=there, other=0).to(tl.int64)
        found = tile_of(BASE, page * PAGES[WHICH] + key % PAGES[1] * step, there, size, LANES)
    return found


@triton.jit
def attend(
    state, q, K, V, MASK, PAGES, first, stop, start, end, k_row, v_row, scale,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, KEYS: tl.constexpr, CAREFUL: tl.constexpr,
):  # fmt: skip
    """Fold in the keys from `start` to `end`. Each query sees those from `first` to `stop`.

    If CAREFUL, keys and values that are not finite count only where a query sees them, and there
    they turn all of its result into NaN. PAGES, if the keys lie in pages, are their table, their
    size, and the strides between those of K and of V.
    """
    top, total, mixed = state
    slot = tl.arange(0, KEYS)
    for block in range(start, end, KEYS):
        there = slot < end - block
        k = keys_at(K, PAGES, 2, block, slot, k_row, there, DEPTH, q.shape[1])
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if MASK is None:
            seen = tl.where(block >= first, stop - block, 0)
            scores = tl.where(slot[None, :] < seen[:, None], scores, float("-inf"))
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
        v = keys_at(V, PAGES, 3, block, slot, v_row, there, WIDTH, mixed.shape[1])
        if CAREFUL:
            sound = tl.min(is_finite(v).to(tl.int32), 1)[None, :] != 0
            shares = tl.where(sound | (shares == 0.0), shares, float("nan"))
            v = tl.where(is_finite(v), v, tl.zeros_like(v))
        mixed = tl.dot(shares.to(v.dtype), v, mixed * kept[:, None], input_precision="ieee")
    return top, total, mixed


@triton.jit
def blank(HEIGHT: tl.constexpr, LANES: tl.constexpr):
    """The state before any key: the best score, the sum of shares, and the weighted values."""
    zeros = tl.zeros((HEIGHT,), tl.float32)
    return zeros - float("inf"), zeros, tl.zeros((HEIGHT, LANES), tl.float32)


@triton.jit
def one_segment(
    q, K, V, MASK, PAGES, first, stop, skipped, k_row, v_row, scale,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr,
    KEYS: tl.constexpr, CAREFUL: tl.constexpr,
):  # fmt: skip
    """Return the state of the segment that begins `skipped` keys after each query's first."""
    first += skipped
    stop = tl.minimum(stop, first + SEGMENT)
    if MASK is not None:
        MASK += skipped
    state, offset = blank(q.shape[0], LANES), tl.where(first < stop, first % KEYS, KEYS)
    turn = tl.min(offset, 0)
    while turn < KEYS:
        own = tl.where(offset == turn, stop, 0)
        end = tl.max(own, 0)
        start = tl.min(tl.where(offset == turn, first, end), 0)
        state = attend(
            state, q, K, V, MASK, PAGES, first, own, start, end, k_row, v_row, scale,
            DEPTH, WIDTH, KEYS, CAREFUL,
        )  # fmt: skip
        turn = tl.min(tl.where(offset > turn, offset, KEYS), 0)
    return state


@triton.jit
def joined(before, segment):
    """Joining a blank state changes no bit."""
    top = tl.maximum(before[0], segment[0])
    shift = tl.where(top == float("-inf"), 0.0, top)
    old, new = tl.exp2((before[0] - shift) * LOG2_E), tl.exp2((segment[0] - shift) * LOG2_E)
    mixed = before[2] * old[:, None] + segment[2] * new[:, None]
    return top, before[1] * old + segment[1] * new, mixed


@triton.jit
def all_segments(
    q, K, V, MASK, PAGES, first, stop, k_row, v_row, scale,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr,
    KEYS: tl.constexpr, CAREFUL: tl.constexpr,
):  # fmt: skip
    done = blank(q.shape[0], LANES)
    for skipped in range(0, tl.max(stop - first, 0), SEGMENT):
        state = one_segment(
            q, K, V, MASK, PAGES, first, stop, skipped, k_row, v_row, scale,
            DEPTH, WIDTH, LANES, KEYS, CAREFUL,
        )  # fmt: skip
        done = joined(done, state)
    return done


@triton.jit
def keep(state, PARTS, rows, live):
    """Leave the state of this program's segment for `join`."""
    top, total, mixed = state
    LANES: tl.constexpr = mixed.shape[1]
    part = PARTS + (rows * tl.num_programs(1) + tl.program_id(1)) * (LANES + 16)
    store_tile(part, live, tl.arange(0, LANES), LANES, mixed)
    tl.store(part + LANES, top, mask=live)
    tl.store(part + LANES + 1, total, mask=live)


@triton.jit
def finish(state, OUT, STATS, rows, live, WIDTH: tl.constexpr, CAREFUL: tl.constexpr):
    """OUT points at each row's result, and `rows` are their places in STATS."""
    top, total, mixed = state
    mixed /= tl.where(total == 0.0, 1.0, total)[:, None]
    if CAREFUL:
        # A query that does see such a key keeps its first result.
        live &= tl.min(is_finite(mixed).to(tl.int32), 1) != 0
    store_tile(OUT, live, tl.arange(0, mixed.shape[1]), WIDTH, mixed)
    if STATS is not None:
        tl.store(STATS + rows, tl.where(total == 0.0, 0.0, top + tl.log(total)), mask=live)


@triton.jit
def rows_at(slot, ORDER, batch, key_head, group, queries):
    """Return each row's query and head, and whether there is such a row."""
    query, live = slot // group, slot < queries * group
    if ORDER is not None:
        query = tl.load(ORDER + batch * queries + query, mask=live, other=0).to(tl.int32)
    return query, key_head * group + slot % group, live


@triton.jit(
    do_not_specialize=[
        "key_heads", "group", "queries", "keys", "causal",
        "m_batch", "m_head", "m_row",
    ]
)  # fmt: skip
def attention(
    Q, K, V, OUT, STATS, PARTS, MASK, BOUNDS, ORDER, key_heads, group, queries, keys, causal, scale,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row, o_batch, o_head, o_row,
    m_batch, m_head, m_row,
    DEPTH: tl.constexpr, DEPTH_LANES: tl.constexpr, WIDTH: tl.constexpr, WIDTH_LANES: tl.constexpr,
    HEIGHT: tl.constexpr, KEYS: tl.constexpr, CAREFUL: tl.constexpr,
):  # fmt: skip
    """One program serves HEIGHT pairs of a query and a head, which all read one head of keys.

    MASK and BOUNDS come from `align`, or BOUNDS alone are spans. Their strides count rows.
    ORDER lists the queries so that those whose blocks line up are neighbours. Given PARTS, a
    program takes one segment, and leaves its state there for `join`.

    A tensor core makes NaN of a masked NaN. That is rare and takes registers to avoid, so a second,
    CAREFUL launch mends it. Its programs end at once if their results are finite.
    """
    tiles = tl.cdiv(queries * group, HEIGHT)
    batch = (tl.program_id(0) // tiles // key_heads).to(tl.int64)
    key_head = (tl.program_id(0) // tiles % key_heads).to(tl.int64)
    # Under a causal mask the last tiles have the most work, so they start first.
    slot = (tiles - 1 - tl.program_id(0) % tiles) * HEIGHT + tl.arange(0, HEIGHT)
    query, head, live = rows_at(slot, ORDER, batch, key_head, group, queries)
    place = query.to(tl.int64)
    if CAREFUL:
        results = batch * o_batch + head * o_head + place * o_row
        if tl.min(is_finite(tile_of(OUT, results, live, WIDTH, WIDTH_LANES)).to(tl.int32)) != 0:
            return
    q = tile_of(Q, batch * q_batch + head * q_head + place * q_row, live, DEPTH, DEPTH_LANES)
    K, V = K + batch * k_batch + key_head * k_head, V + batch * v_batch + key_head * v_head
    row = batch * m_batch + head * m_head + place * m_row
    if BOUNDS is None:
        stop = tl.where(live, tl.where(causal != 0, tl.minimum(query + 1, keys), keys), 0)
        first = tl.zeros_like(stop)
    else:
        first = tl.maximum(tl.load(BOUNDS + 2 * row, mask=live, other=0), 0)
        stop = tl.minimum(tl.load(BOUNDS + 2 * row + 1, mask=live, other=0), keys)
    if MASK is not None:
        MASK += row * pitch(keys)
    if PARTS is None:
        done = all_segments(
            q, K, V, MASK, None, first, stop, k_row, v_row, scale,
            DEPTH, WIDTH, WIDTH_LANES, KEYS, CAREFUL,
        )  # fmt: skip
    else:
        done = one_segment(
            q, K, V, MASK, None, first, stop, tl.program_id(1) * SEGMENT, k_row, v_row, scale,
            DEPTH, WIDTH, WIDTH_LANES, KEYS, CAREFUL,
        )  # fmt: skip
    # This adds 0. Working the rows out again frees the registers that would have held them.
    query, head, live = rows_at(slot + (keys >> 31), ORDER, batch, key_head, group, queries)
    index = (batch * key_heads * group + head) * queries + query
    if PARTS is None:
        OUT += batch * o_batch + head * o_head + query.to(tl.int64) * o_row
        finish(done, OUT, STATS, index, live, WIDTH, CAREFUL)
    else:
        keep(done, PARTS, index, live)


@triton.jit(do_not_specialize=["count", "heads", "queries", "segments"])
def join(
    PARTS, OUT, STATS, SPANS, count, heads, queries, segments, o_batch, o_head, o_row,
    WIDTH: tl.constexpr, LANES: tl.constexpr, HEIGHT: tl.constexpr,
):  # fmt: skip
    """Join the states of PARTS [count, segments, LANES + 16] in order. The 16 keep rows aligned.

    Given SPANS [count / heads, 2], only the segments that a query's keys reach are there.
    """
    index = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    live, done = index < count, blank(HEIGHT, LANES)
    reached = tl.where(live, segments, 0)
    if SPANS is not None:
        first = tl.load(SPANS + index // heads * 2, mask=live, other=0)
        stop = tl.load(SPANS + index // heads * 2 + 1, mask=live, other=0)
        reached = tl.minimum(reached, tl.cdiv(stop - first, SEGMENT))
    for segment in range(tl.max(reached, 0)):
        at, there = (index * segments + segment) * (LANES + 16), segment < reached
        top = tl.load(PARTS + at + LANES, mask=there, other=float("-inf"))
        total = tl.load(PARTS + at + LANES + 1, mask=there, other=0.0)
        done = joined(done, (top, total, tile_of(PARTS, at, there, LANES, LANES)))
    OUT += index // queries // heads * o_batch + index // queries % heads * o_head
    finish(done, OUT + index % queries * o_row, STATS, index, live, WIDTH, False)
