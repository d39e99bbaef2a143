"""Attention's backward pass: one launch for the queries, and one for the keys and their values.

Each computes the shares again from the forward pass's statistics, one tile at a time. No two
programs write to one place, so there are no atomics, and every run gives the same gradients.

Tensors are [batch, head, position, last], and each comes with its first three strides. BOUNDS holds
the first key that each query sees and the end of its last. MASK, if given, holds bools or biases.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201  (Triton reads annotations as argument types)

import triton
import triton.language as tl

from fxprecision.kernels.gpu.body.attention import LOG2_E, nothing, tile_of
from fxprecision.kernels.gpu.body.matmuls import store_tile

_SIZES = ["heads", "group", "queries", "keys", "b_batch", "b_head", "m_batch", "m_head", "m_row"]


@triton.jit
def bounds_of(BOUNDS, query, queries, keys):
    first = tl.load(BOUNDS + 2 * query, mask=query < queries, other=0)
    stop = tl.load(BOUNDS + 2 * query + 1, mask=query < queries, other=0)
    return tl.maximum(first, 0), tl.minimum(stop, keys)


@triton.jit
def shares_of(scores, key, first, stop, stats, MASK, offsets):
    """The arguments broadcast to the scores, whose first axis is the keys or the queries."""
    seen = (key >= first) & (key < stop)
    if MASK is not None:
        given = tl.load(MASK + offsets + key, mask=seen, other=nothing(MASK))
        if given.dtype == tl.uint8:
            seen &= given != 0
        else:
            scores += given.to(tl.float32)
    return tl.where(seen, tl.exp2((scores - stats) * LOG2_E), 0.0)


@triton.jit(do_not_specialize=_SIZES)
def for_queries(
    Q, K, V, GRAD, STATS, DOTS, BOUNDS, MASK, OUT, DQ, heads, group, queries, keys, scale,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row, g_batch, g_head, g_row,
    b_batch, b_head, m_batch, m_head, m_row, o_batch, o_head, o_row,
    DEPTH: tl.constexpr, DEPTH_LANES: tl.constexpr, WIDTH: tl.constexpr, WIDTH_LANES: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Write DQ [batch, queries, heads, DEPTH], and to DOTS each result's product with GRAD."""
    tiles = tl.cdiv(queries, OWN)
    plane = (tl.program_id(0) // tiles).to(tl.int64)
    batch, head = plane // heads, plane % heads
    query = (tiles - 1 - tl.program_id(0) % tiles) * OWN + tl.arange(0, OWN)
    live, place = query < queries, query.to(tl.int64)
    q = tile_of(Q + batch * q_batch + head * q_head, place * q_row, live, DEPTH, DEPTH_LANES)
    grad = tile_of(GRAD + batch * g_batch + head * g_head, place * g_row, live, WIDTH, WIDTH_LANES)
    out = tile_of(OUT + batch * o_batch + head * o_head, place * o_row, live, WIDTH, WIDTH_LANES)
    dots = tl.sum(grad.to(tl.float32) * out.to(tl.float32), 1)
    tl.store(DOTS + plane * queries + query, dots, mask=live)
    stats = tl.load(STATS + plane * queries + query, mask=live, other=0.0)
    first, stop = bounds_of(BOUNDS + batch * b_batch + head * b_head, query, queries, keys)
    K += batch * k_batch + head // group * k_head
    V += batch * v_batch + head // group * v_head
    rows = batch * m_batch + head * m_head + place * m_row
    total, end = tl.zeros((OWN, DEPTH_LANES), tl.float32), tl.max(stop, 0)
    for block in range(tl.min(tl.where(first < stop, first, keys), 0), end, STEP):
        key = block + tl.arange(0, STEP)
        k = tile_of(K, key.to(tl.int64) * k_row, key < end, DEPTH, DEPTH_LANES)
        v = tile_of(V, key.to(tl.int64) * v_row, key < end, WIDTH, WIDTH_LANES)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        shares = shares_of(
            scores, key[None, :], first[:, None], stop[:, None], stats[:, None], MASK, rows[:, None]
        )
        slopes = shares * (tl.dot(grad, tl.trans(v), input_precision="ieee") - dots[:, None])
        total = tl.dot(slopes.to(k.dtype), k, total, input_precision="ieee")
    at = DQ + ((batch * queries + place) * heads + head) * DEPTH
    store_tile(at, live, tl.arange(0, DEPTH_LANES), DEPTH, total * scale)


@triton.jit(do_not_specialize=_SIZES)
def for_keys(
    Q, K, V, GRAD, STATS, DOTS, BOUNDS, MASK, DK, DV, heads, group, queries, keys, scale,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row, g_batch, g_head, g_row,
    b_batch, b_head, m_batch, m_head, m_row,
    DEPTH: tl.constexpr, DEPTH_LANES: tl.constexpr, WIDTH: tl.constexpr, WIDTH_LANES: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Write DK and DV, as [batch, keys, heads of keys, last]."""
    tiles, key_heads = tl.cdiv(keys, OWN), heads // group
    plane = (tl.program_id(0) // tiles).to(tl.int64)
    batch, key_head, lowest = plane // key_heads, plane % key_heads, tl.program_id(0) % tiles * OWN
    key = lowest + tl.arange(0, OWN)
    live, place = key < keys, key.to(tl.int64)
    k = tile_of(K + batch * k_batch + key_head * k_head, place * k_row, live, DEPTH, DEPTH_LANES)
    v = tile_of(V + batch * v_batch + key_head * v_head, place * v_row, live, WIDTH, WIDTH_LANES)
    for_k, for_v = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    for member in range(group):
        head = key_head * group + member
        bounds, column = BOUNDS + batch * b_batch + head * b_head, (batch * heads + head) * queries
        start, end = queries, 0  # of the queries that see any of these keys
        for block in range(0, queries, 512):
            asked = block + tl.arange(0, 512)
            low, high = bounds_of(bounds, asked, queries, keys)
            sees = (low < lowest + OWN) & (high > lowest)
            start = tl.minimum(start, tl.min(tl.where(sees, asked, queries), 0))
            end = tl.maximum(end, tl.max(tl.where(sees, asked + 1, 0), 0))
        own_q, own_grad = (
            Q + batch * q_batch + head * q_head,
            GRAD + batch * g_batch + head * g_head,
        )
        for block in range(start, end, STEP):
            query = block + tl.arange(0, STEP)
            there, row = query < end, query.to(tl.int64)
            q = tile_of(own_q, row * q_row, there, DEPTH, DEPTH_LANES)
            grad = tile_of(own_grad, row * g_row, there, WIDTH, WIDTH_LANES)
            first, stop = bounds_of(bounds, query, end, keys)
            stats = tl.load(STATS + column + query, mask=there, other=0.0)
            dots = tl.load(DOTS + column + query, mask=there, other=0.0)
            scores = tl.dot(k, tl.trans(q), input_precision="ieee") * scale
            shares = shares_of(
                scores, key[:, None], first[None, :], stop[None, :], stats[None, :],
                MASK, (batch * m_batch + head * m_head + row * m_row)[None, :],
            )  # fmt: skip
            for_v = tl.dot(shares.to(v.dtype), grad, for_v, input_precision="ieee")
            slopes = shares * (tl.dot(v, tl.trans(grad), input_precision="ieee") - dots[None, :])
            for_k = tl.dot(slopes.to(k.dtype), q, for_k, input_precision="ieee")
    rows = (batch * keys + place) * key_heads + key_head
    store_tile(DK + rows * DEPTH, live, tl.arange(0, DEPTH_LANES), DEPTH, for_k * scale)
    store_tile(DV + rows * WIDTH, live, tl.arange(0, WIDTH_LANES), WIDTH, for_v)
