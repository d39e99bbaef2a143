"""The backward pass of `scan.py`, whose notation this follows. It need not be invariant.

So its chunks are fixed runs of C columns. `edges` finds the state and its gradient at their edges,
and `within` then takes all chunks at once, token by token. Operands are contiguous and in fp32, and
the tokens are a multiple of C.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201  (Triton reads annotations as argument types)

import triton
import triton.language as tl

from fxprecision.kernels.gpu import device
from fxprecision.kernels.gpu.body.scan import C, product, terms

_SIZES = ["tokens", "heads", "group"]


@triton.jit(do_not_specialize=_SIZES[:2])
def edges(
    V, GRAD, STATE, LATER, RECORDS, ENDS, STATES, LATERS, DV, DSTATE, tokens, heads,
    DEPTH: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr, STRIP: tl.constexpr,
    DELTA: tl.constexpr, TERMS: tl.constexpr,
):  # fmt: skip
    """STATES gets S before each chunk, and LATERS the gradient of S after it: [planes, n, V, K]."""
    PITCH: tl.constexpr = C + (2 + DELTA) * LANES
    plane, chunks = tl.program_id(0).to(tl.int64), tokens // C
    lane, key = tl.arange(0, C), tl.arange(0, LANES)
    value = (tl.program_id(1) * STRIP + tl.arange(0, STRIP))[None, :]
    RECORDS += (plane * (C + tokens) + C) * TERMS * PITCH
    ENDS += plane * chunks * LANES
    s_at, has = value * DEPTH + key[:, None], (value < WIDTH) & (key < DEPTH)[:, None]
    first = (plane // heads * tokens * heads + plane % heads) * WIDTH
    v_at, down, across = lane[:, None] * heads * WIDTH + value, lane[:, None] < C, lane[None, :] < C
    matrix = tl.load(STATE + plane * WIDTH * DEPTH + s_at, mask=has, other=0.0)
    for chunk in range(chunks):
        tl.store(STATES + (plane * chunks + chunk) * WIDTH * DEPTH + s_at, matrix, mask=has)
        column = tl.cast(chunk * C, tl.int64)
        rows = RECORDS + column * TERMS * PITCH + lane * TERMS * PITCH + C
        rests = tl.load(V + first + column * heads * WIDTH + v_at, mask=value < WIDTH, other=0.0)
        if DELTA:
            at = rows[:, None] + 2 * LANES + key[None, :]
            rests -= product(at, down, terms(matrix, TERMS), PITCH, TERMS)
        at = rows[None, :] + LANES + key[:, None]
        added = product(at, across, terms(rests, TERMS), PITCH, TERMS)
        matrix = matrix * tl.load(ENDS + chunk * LANES + key)[:, None] + added
    later = tl.load(LATER + plane * WIDTH * DEPTH + s_at, mask=has, other=0.0)
    for back in range(chunks):
        index = chunks - 1 - back
        tl.store(LATERS + (plane * chunks + index) * WIDTH * DEPTH + s_at, later, mask=has)
        column = tl.cast(index * C, tl.int64)
        rows, own = RECORDS + column * TERMS * PITCH + lane * TERMS * PITCH, column * heads * WIDTH
        for_v = product(
            rows[:, None] + C + LANES + key[None, :], down, terms(later, TERMS), PITCH, TERMS
        )
        grad = terms(tl.load(GRAD + first + own + v_at, mask=value < WIDTH, other=0.0), TERMS)
        for_v += product(rows[None, :] + lane[:, None], across, grad, PITCH, TERMS)
        tl.store(DV + first + own + v_at, for_v, mask=value < WIDTH)
        turned = rows[None, :] + C + key[:, None]
        later *= tl.load(ENDS + index * LANES + key)[:, None]
        later += product(turned, across, grad, PITCH, TERMS)
        if DELTA:
            later -= product(turned + 2 * LANES, across, terms(for_v, TERMS), PITCH, TERMS)
    tl.store(DSTATE + plane * WIDTH * DEPTH + s_at, later, mask=has)


@triton.jit(do_not_specialize=_SIZES)
def within(
    Q, K, V, DECAY, BETA, GRAD, DV, STATES, LATERS, RESTS, READS, DQ, DK, DDECAY, DBETA,
    tokens, heads, group,
    DEPTH: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr, STRIP: tl.constexpr,
    DECAYS: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    """One chunk of one head, forward and then back. The last five outputs have an axis of strips.

    A decay's gradient is the sum over V of S times its gradient, which are never held together. But
    from one token to the one before, that sum changes only by q dq + k (read - written).
    """
    chunks, index = tokens // C, tl.program_id(0).to(tl.int64)
    plane, key = index // chunks, tl.arange(0, LANES)
    value = tl.program_id(1) * STRIP + tl.arange(0, STRIP)
    has, wide, strip = (
        key < DEPTH,
        value < WIDTH,
        tl.program_id(1) * tl.num_programs(0).to(tl.int64) * C,
    )
    s_at, s_has = (
        (index * WIDTH + value[:, None]) * DEPTH + key[None, :],
        wide[:, None] & has[None, :],
    )
    first = (plane // heads * tokens + index % chunks * C) * heads + plane % heads
    matrix = tl.load(STATES + s_at, mask=s_has, other=0.0)
    for step in range(C):
        token = first + step * heads
        by_key, by_value = (strip + token) * DEPTH + key, token * WIDTH + value
        k = tl.load(K + token // group * DEPTH + key, mask=has, other=0.0)
        matrix *= device.exp(tl.load(DECAY + token * DECAYS + key % DECAYS))[None, :]
        rest = tl.load(V + by_value, mask=wide, other=0.0)
        if DELTA:
            rest -= tl.sum(matrix * k[None, :], 1)
            for_v = tl.load(DV + by_value, mask=wide, other=0.0)
            tl.store(READS + by_key, -tl.sum(matrix * for_v[:, None], 0), mask=has)
        tl.store(RESTS + by_value, rest, mask=wide)
        matrix = tl.fma((tl.load(BETA + token) * rest)[:, None], k[None, :], matrix)
        grad = tl.load(GRAD + by_value, mask=wide, other=0.0)
        tl.store(DQ + by_key, tl.sum(matrix * grad[:, None], 0), mask=has)
    later = tl.load(LATERS + s_at, mask=s_has, other=0.0)
    for_decay = tl.sum(later * matrix, 0)
    tl.debug_barrier()  # other threads read what was stored above
    for step in range(C):
        token = first + (C - 1 - step) * heads
        by_key, by_value = (strip + token) * DEPTH + key, token * WIDTH + value
        q = tl.load(Q + token // group * DEPTH + key, mask=has, other=0.0)
        k = tl.load(K + token // group * DEPTH + key, mask=has, other=0.0)
        beta, rest = tl.load(BETA + token), tl.load(RESTS + by_value, mask=wide, other=0.0)
        later = tl.fma(tl.load(GRAD + by_value, mask=wide, other=0.0)[:, None], q[None, :], later)
        seen, for_k = tl.sum(later * k[None, :], 1), tl.sum(later * (beta * rest)[:, None], 0)
        tl.store(DBETA + strip + token, tl.sum(seen * rest, 0))
        for_decay += q * tl.load(DQ + by_key, mask=has, other=0.0) - k * for_k
        if DELTA:
            read = tl.load(READS + by_key, mask=has, other=0.0)
            for_decay, for_k = for_decay + k * read, for_k + read
            later = tl.fma((-beta * seen)[:, None], k[None, :], later)
        tl.store(DK + by_key, for_k, mask=has)
        if DECAYS == 1:
            tl.store(DDECAY + strip + token, tl.sum(for_decay, 0))
        else:
            tl.store(DDECAY + by_key, for_decay, mask=has)
        later *= device.exp(tl.load(DECAY + token * DECAYS + key % DECAYS))[None, :]


@triton.jit(do_not_specialize=_SIZES)
def by_channel(
    Q, K, V, DECAY, BETA, STATE, GRAD, LATER, KEPT, DQ, DK, DV, DDECAY, DBETA, DSTATE,
    tokens, heads, group, DEPTH: tl.constexpr, LANES: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """Mamba's form, with a decay for each key. KEPT holds each token's decayed state."""
    batch, key = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)[None, :]
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    live, own = head < heads, (batch * heads + head) * DEPTH + key
    has, matrix = live & (key < DEPTH), tl.load(STATE + own, mask=live & (key < DEPTH), other=0.0)
    for column in range(tokens):
        token = (batch * tokens + column) * heads + head
        at, k = token * DEPTH + key, tl.load(K + token // group * DEPTH + key, mask=has, other=0.0)
        matrix *= device.exp(tl.load(DECAY + at, mask=has, other=0.0))
        tl.store(KEPT + at, matrix, mask=has)
        matrix += tl.load(BETA + token, mask=live) * tl.load(V + token, mask=live) * k
        tl.store(DQ + at, matrix * tl.load(GRAD + token, mask=live), mask=has)
    later = tl.load(LATER + own, mask=has, other=0.0)
    tl.debug_barrier()
    for back in range(tokens):
        token = (batch * tokens + tokens - 1 - back) * heads + head
        at, shared = token * DEPTH + key, token // group * DEPTH + key
        beta, v = tl.load(BETA + token, mask=live), tl.load(V + token, mask=live)
        later += tl.load(GRAD + token, mask=live) * tl.load(Q + shared, mask=has, other=0.0)
        seen = tl.sum(later * tl.load(K + shared, mask=has, other=0.0), 1)[:, None]
        tl.store(DK + at, later * (beta * v), mask=has)
        tl.store(DV + token, beta * seen, mask=live)
        tl.store(DBETA + token, v * seen, mask=live)
        tl.store(DDECAY + at, later * tl.load(KEPT + at, mask=has, other=0.0), mask=has)
        later *= device.exp(tl.load(DECAY + at, mask=has, other=0.0))
    tl.store(DSTATE + own, later, mask=has)
