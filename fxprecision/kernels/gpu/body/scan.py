"""The recurrence of `kernels.body.recurrence`, in chunks that run in parallel.

Within a chunk of C tokens that begins with the state S, let G be the product of the decays so far.
With the state written as [K, V], and a row for each token:

    R = v - (G k) @ S under the delta rule, or else v
    out = (G q) @ S + P @ R
    the next S = G S + Z.T @ R

Z and P are the state and the output of the same recurrence, begun at 0, if token j had the j-th
unit vector as its value. They need no S, so `prepare` finds them for all chunks at once. `carry`
then walks the chunks with matrix products alone.

A token's rows depend on no later token. So decoding runs the same two binaries on one more row of
the open chunk, and has prefill's bits: no size, stride or alignment is specialised. Chunks are
counted from a sequence's first real token, and the cached state holds the open one. In rows of K:

    S [V], Z [C], G [1], the number of its tokens [1], and then R as a flat [C, V]

RECORDS is [batch * heads, C + tokens, TERMS, P | G q | Z | G k], by C plus a token's rank among the
real ones of its row. A value there is a sum of TERMS numbers in bf16, for the tensor cores.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201  (Triton reads annotations as argument types)

import triton
import triton.language as tl

from fxprecision.kernels.body import recurrence
from fxprecision.kernels.gpu import device
from fxprecision.kernels.gpu.body.rows import is_finite

C = tl.constexpr(recurrence.CHUNK)
START = tl.constexpr(recurrence.START)
EPSILON = tl.constexpr(recurrence.EPSILON)
_GIVEN = ["Q", "K", "V", "DECAY", "BETA", "STATE", "MARKS", "tokens", "heads", "group", "size"]
_GIVEN += ["q_batch", "q_token", "q_head", "k_batch", "k_token", "k_head"]
_GIVEN += ["v_batch", "v_token", "v_head", "FINAL", "SLOTS", "pooled", "s_row"]


def _for_any_operands(function) -> triton.JITFunction:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return triton.jit(function, do_not_specialize=[name for name in _GIVEN if name in names])


@triton.jit
def expm1(x):
    """A decay near 1 would lose its last bits as a factor, and the same ones at every token."""
    series = 1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * (1 / 40320)))
    series = x * (1.0 + x * (0.5 + x * (1 / 6 + x * (1 / 24 + x * series))))
    return tl.where(x * x < 0.125, series, device.exp(x) - 1.0)


@triton.jit
def terms(x, TERMS: tl.constexpr):
    """Return x as a sum of bf16 numbers, largest first. Each is the nearest, so none has a bias."""
    first = x.to(tl.bfloat16)
    rest = x - first.to(tl.float32)
    second = rest.to(tl.bfloat16)
    if TERMS == 2:
        found = (first, second)
    else:
        found = (first, second, (rest - second.to(tl.float32)).to(tl.bfloat16))
    return found


@triton.jit
def record(AT, x, PITCH: tl.constexpr, TERMS: tl.constexpr):
    parts = terms(x, TERMS)
    for i in tl.static_range(TERMS):
        tl.store(AT + i * PITCH, parts[i])


@triton.jit
def product(AT, mask, right, PITCH: tl.constexpr, TERMS: tl.constexpr):
    """Multiply the records at a tile of pointers by a tile's terms, the smallest products first."""
    total = tl.zeros((AT.shape[0], right[0].shape[1]), tl.float32)
    if TERMS == 3:  # a real loop, or all three terms would load at once and spill
        for i in range(2):
            small = tl.load(AT + (2 - i) * PITCH, mask=mask, other=0.0)
            total = tl.dot(small, right[0], tl.dot(small, right[1], total))
    else:
        total = tl.dot(tl.load(AT + PITCH, mask=mask, other=0.0), right[0], total)
    left = tl.load(AT, mask=mask, other=0.0)
    for j in tl.static_range(TERMS):
        total = tl.dot(left, right[TERMS - 1 - j], total)
    return total


@triton.jit
def state_of(batch, SLOTS, pooled, s_row):
    """Return where a row's state begins. In an engine's pool, SLOTS says which one it has."""
    slot = tl.load(SLOTS + batch, mask=pooled != 0, other=0)
    return tl.where(pooled != 0, slot.to(tl.int64), batch) * s_row


@_for_any_operands
def plan(MARKS, STATE, PLAN, SLOTS, pooled, s_row, tokens, AGE_AT: tl.constexpr):
    """Write a row's count of real tokens, and then the column and the age of each.

    An age is a token's place in its chunk, or C for the first token of a packed sequence.
    """
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, C)
    PLAN += row * (2 * tokens + 1)
    held = tl.load(STATE + state_of(row, SLOTS, pooled, s_row) + AGE_AT)
    # Before a sequence's start, a pool's slot may hold anything.
    origin, count = -tl.where((held > 0) & (held < C), held, 0.0).to(tl.int32), 0
    for first in range(0, tokens, C):
        column = first + lane
        mark = (column < tokens).to(tl.int32)
        if MARKS is not None:
            mark = tl.load(MARKS + row * tokens + column, mask=column < tokens, other=0).to(
                tl.int32
            )
        real = (mark != 0).to(tl.int32)
        rank = count + tl.cumsum(real, 0) - 1
        begins = tl.where(mark == START, rank, origin)
        begun = tl.max(tl.where(lane[None, :] <= lane[:, None], begins[None, :], origin), 1)
        tl.store(PLAN + 1 + 2 * rank, column, mask=mark != 0)
        age = tl.where(mark == START, C, (rank - begun) % C)
        tl.store(PLAN + 2 + 2 * rank, age, mask=mark != 0)
        origin, count = tl.max(begins, 0), count + tl.sum(real, 0)
    tl.store(PLAN, count)


@triton.jit
def chunk_at(PLAN, first, count):
    """For the chunk of the token of rank `first`: that token's age, and where the chunk ends."""
    age, lane = tl.load(PLAN + 2 + 2 * first), tl.arange(0, C)
    rank = first + lane - age % C
    ages = tl.load(PLAN + 2 + 2 * rank, mask=(rank > first) & (rank < count), other=-1)
    return age, age % C + 1 + tl.sum((ages == lane).to(tl.int32), 0)


@_for_any_operands
def prepare(
    Q, K, DECAY, BETA, STATE, PLAN, RECORDS, ENDS, FINAL, SLOTS, pooled, s_row,
    tokens, heads, group, size, q_batch, q_token, q_head, k_batch, k_token, k_head, scale,
    DEPTH: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr, DECAYS: tl.constexpr,
    DELTA: tl.constexpr, NORMALISES: tl.constexpr, TERMS: tl.constexpr,
):  # fmt: skip
    """Take the chunks that begin among C ranks. ENDS gets the last G of each whole one."""
    PITCH: tl.constexpr = C + (2 + DELTA) * LANES
    plane = tl.program_id(0).to(tl.int64)
    batch, head, lane, key = plane // heads, plane % heads, tl.arange(0, C), tl.arange(0, LANES)
    Q += batch * q_batch + head // group * q_head + key
    K += batch * k_batch + head // group * k_head + key
    PLAN += batch * (2 * tokens + 1)
    RECORDS += (plane * (C + tokens) + C) * TERMS * PITCH
    ENDS += plane * tl.cdiv(tokens, C) * LANES + key
    own, has = state_of(batch, SLOTS, pooled, s_row) + head * size + WIDTH * DEPTH, key < DEPTH
    z_at, g_at = own + lane[:, None] * DEPTH + key[None, :], own + C * DEPTH + key
    count, rank = tl.load(PLAN), tl.program_id(1) * C + lane
    ages = tl.load(PLAN + 2 + 2 * rank, mask=rank < count, other=1)
    first = tl.min(tl.where((ages % C == 0) | (rank == 0), rank, count), 0)
    if count + tl.program_id(1) == 0:  # a row of padding leaves its state as it is
        tl.store(FINAL + z_at, tl.load(STATE + z_at, mask=has[None, :]), mask=has[None, :])
        for i in tl.static_range(2):
            tl.store(
                FINAL + g_at + i * DEPTH, tl.load(STATE + g_at + i * DEPTH, mask=has), mask=has
            )
    while first < tl.minimum(count, (tl.program_id(1) + 1) * C):
        age, high = chunk_at(PLAN, first, count)
        low = age % C
        z = tl.load(STATE + z_at, mask=(lane < low)[:, None] & has[None, :], other=0.0)
        gone = tl.load(STATE + g_at, mask=key < tl.where(low > 0, DEPTH, 0), other=1.0)
        for place in range(low, high):
            at = (first + place - low).to(tl.int64)
            column = tl.load(PLAN + 1 + 2 * at).to(tl.int64)
            q = tl.load(Q + column * q_token, mask=has, other=0.0).to(tl.float32)
            k = tl.load(K + column * k_token, mask=has, other=0.0).to(tl.float32)
            if NORMALISES:
                q *= tl.rsqrt(tl.sum(q * q, 0) + EPSILON)
                k *= tl.rsqrt(tl.sum(k * k, 0) + EPSILON)
            q *= scale
            token = (batch * tokens + column) * heads + head
            change = expm1(tl.load(DECAY + token * DECAYS + key % DECAYS))
            z, gone = tl.fma(z, change[None, :], z), tl.fma(gone, change, gone)
            rest = (lane == place).to(tl.float32)
            if DELTA:
                rest -= tl.sum(z * k[None, :], 1)
            z = tl.fma((tl.load(BETA + token) * rest)[:, None], k[None, :], z)
            row = RECORDS + at * TERMS * PITCH
            record(row + lane, tl.sum(z * q[None, :], 1), PITCH, TERMS)
            record(row + C + key, gone * q, PITCH, TERMS)
            if DELTA:
                record(row + C + 2 * LANES + key, gone * k, PITCH, TERMS)
        first += high - low
        if high == C:
            rows = RECORDS + (first - C + lane).to(tl.int64) * TERMS * PITCH
            record(rows[:, None] + C + LANES + key[None, :], z, PITCH, TERMS)
            tl.store(ENDS + (first - 1) // C * LANES, gone)
        if first == count:
            tl.debug_barrier()  # FINAL may be STATE, which every warp must have read by then
            tl.store(FINAL + z_at, tl.where(high < C, z, 0.0), mask=has[None, :])
            tl.store(FINAL + g_at, gone, mask=has)
            tl.store(FINAL + g_at + DEPTH, (high % C).to(tl.float32), mask=has)


@_for_any_operands
def carry(
    V, STATE, PLAN, RECORDS, ENDS, OUT, FINAL, SLOTS, pooled, s_row, tokens, heads, size,
    v_batch, v_token, v_head,
    DEPTH: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr, STRIP: tl.constexpr,
    DELTA: tl.constexpr, TERMS: tl.constexpr,
):  # fmt: skip
    """Walk one head's chunks, for a strip of its values."""
    PITCH: tl.constexpr = C + (2 + DELTA) * LANES
    plane = tl.program_id(0).to(tl.int64)
    batch, head, lane, key = plane // heads, plane % heads, tl.arange(0, C), tl.arange(0, LANES)
    value = (tl.program_id(1) * STRIP + tl.arange(0, STRIP))[None, :]
    V += batch * v_batch + head * v_head
    PLAN += batch * (2 * tokens + 1)
    RECORDS += (plane * (C + tokens) + C) * TERMS * PITCH
    ENDS += plane * tl.cdiv(tokens, C) * LANES
    own = state_of(batch, SLOTS, pooled, s_row) + head * size
    STATE, FINAL = STATE + own, FINAL + own
    s_at, s_has = value * DEPTH + key[:, None], (value < WIDTH) & (key < DEPTH)[:, None]
    r_at = (WIDTH + C + 2) * DEPTH + lane[:, None] * WIDTH + value
    matrix = tl.load(STATE + s_at, mask=s_has, other=0.0)
    rests = tl.load(STATE + r_at, mask=value < WIDTH, other=0.0)
    first, count = 0, tl.load(PLAN)
    while first < count:
        age, high = chunk_at(PLAN, first, count)
        low = age % C
        rank, new = first - low + lane, (lane >= low) & (lane < high)
        column = tl.load(PLAN + 1 + 2 * rank, mask=new, other=0).to(tl.int64)[:, None]
        rows, live = RECORDS + rank.to(tl.int64) * TERMS * PITCH, new[:, None]
        matrix = tl.where(age == C, 0.0, matrix)
        held = terms(matrix, TERMS)
        v = tl.load(V + column * v_token + value, mask=live & (value < WIDTH), other=0.0)
        v, wide = v.to(tl.float32), rows[:, None] + C + key[None, :]
        if DELTA:
            v -= product(wide + 2 * LANES, live, held, PITCH, TERMS)
        out = product(wide, live, held, PITCH, TERMS)
        rests = tl.where(live, v, tl.where((lane < low)[:, None], rests, 0.0))
        # A NaN must not reach the tokens before it, through their zeros in P.
        finite = is_finite(rests)
        spoiled = tl.min(tl.where(finite, C, lane[:, None]), 0)[None, :]
        kept = terms(tl.where(finite, rests, 0.0), TERMS)
        out += product(rows[:, None] + lane[None, :], live, kept, PITCH, TERMS)
        at = OUT + ((batch * tokens + column) * heads + head) * WIDTH + value
        tl.store(at, tl.where(lane[:, None] < spoiled, out, float("nan")), live & (value < WIDTH))
        first += high - low
        if high == C:
            turned = rows[None, :] + C + LANES + key[:, None]
            added = product(turned, (lane < high)[None, :], kept, PITCH, TERMS)
            matrix = matrix * tl.load(ENDS + (first - 1) // C * LANES + key)[:, None] + added
            matrix, rests = tl.where(spoiled < C, float("nan"), matrix), tl.zeros_like(rests)
    tl.debug_barrier()
    tl.store(FINAL + s_at, matrix, mask=s_has)
    tl.store(FINAL + r_at, rests, mask=value < WIDTH)


@_for_any_operands
def by_channel(
    Q, K, V, DECAY, BETA, STATE, MARKS, OUT, FINAL, SLOTS, pooled, s_row, tokens, heads, group,
    q_batch, q_token, q_head, k_batch, k_token, k_head, v_batch, v_token, v_head,
    DEPTH: tl.constexpr, LANES: tl.constexpr, DECAYS: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """Mamba's form, token by token. Its thousands of heads fill the GPU, and have no matrix."""
    batch, key = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)[None, :]
    head = tl.program_id(1).to(tl.int64) * HEADS + tl.arange(0, HEADS)
    live, own = head < heads, (state_of(batch, SLOTS, pooled, s_row) + head * DEPTH)[:, None] + key
    has = live[:, None] & (key < DEPTH)
    Q += batch * q_batch + (head // group * q_head)[:, None] + key
    K += batch * k_batch + (head // group * k_head)[:, None] + key
    V += batch * v_batch + head * v_head
    matrix, token = tl.load(STATE + own, mask=has, other=0.0), batch * tokens * heads + head
    for column in range(tokens):
        mark = tl.load(MARKS + batch * tokens + column)
        decay = tl.load(DECAY + token[:, None] * DECAYS + key % DECAYS, mask=has, other=0.0)
        written = tl.load(BETA + token, mask=live) * tl.load(V, mask=live).to(tl.float32)
        new = tl.where(mark == START, 0.0, matrix)
        new = tl.fma(new, expm1(decay), new)
        new = tl.fma(written[:, None], tl.load(K, mask=has, other=0.0).to(tl.float32), new)
        out = tl.sum(new * tl.load(Q, mask=has, other=0.0).to(tl.float32), 1)
        tl.store(OUT + token, tl.where(mark != 0, out, 0.0), mask=live)
        matrix = tl.where(mark != 0, new, matrix)
        Q, K, V, token = Q + q_token, K + k_token, V + v_token, token + heads
    tl.debug_barrier()
    tl.store(FINAL + own, matrix, mask=has)
