"""Attention on a flat batch and a paged cache. Only its addresses differ from `attention.py`'s.

A launch follows the numbers of tokens and requests alone, so a CUDA graph serves any lengths.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201  (Triton reads annotations as argument types)

import triton
import triton.language as tl

from fxprecision.kernels.gpu.body.attention import (
    SEGMENT,
    all_segments,
    finish,
    keep,
    one_segment,
    tile_of,
)
from fxprecision.kernels.gpu.body.rows import is_finite

_SEARCHED = tl.constexpr(128)  # requests at once


@triton.jit(do_not_specialize=["heads", "page"])
def store(
    K, V, KEYS, VALUES, SLOTS, heads, page,
    k_token, k_head, v_token, v_head, k_page, k_row, k_across, v_page, v_row, v_across,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """One program copies one head of one token to its slot."""
    token, head = (tl.program_id(0) // heads).to(tl.int64), (tl.program_id(0) % heads).to(tl.int64)
    slot, lane = tl.load(SLOTS + token), tl.arange(0, LANES)
    if slot >= 0:
        KEYS += slot // page * k_page + slot % page * k_row + head * k_across
        VALUES += slot // page * v_page + slot % page * v_row + head * v_across
        k = tl.load(K + token * k_token + head * k_head + lane, mask=lane < DEPTH)
        v = tl.load(V + token * v_token + head * v_head + lane, mask=lane < WIDTH)
        tl.store(KEYS + lane, k, mask=lane < DEPTH)
        tl.store(VALUES + lane, v, mask=lane < WIDTH)


@triton.jit
def request_of(tile, STARTS, requests, group, HEIGHT: tl.constexpr):
    """Request r's tiles begin at `STARTS[r] * group // HEIGHT + r`, which leaves room for all."""
    found = -1
    for first in range(0, requests, _SEARCHED):
        each = first + tl.arange(0, _SEARCHED)
        begins = tl.load(STARTS + each, mask=each < requests, other=0) * group // HEIGHT + each
        found += tl.sum(((each < requests) & (begins <= tile)).to(tl.int32), 0)
    return found


@triton.jit
def rows_at(
    tile, request, STARTS, key_head, group, slides, HEIGHT: tl.constexpr, KEYS: tl.constexpr
):
    """Return each row's token and head, and whether there is such a row.

    In a sliding window only queries that are KEYS apart line up, so those become neighbours.
    """
    start = tl.load(STARTS + request)
    queries = tl.load(STARTS + request + 1) - start
    slot = (tile - start * group // HEIGHT - request) * HEIGHT + tl.arange(0, HEIGHT)
    rank, short, longer = slot // group, queries // KEYS, queries % KEYS
    later = rank - longer * (short + 1)
    by_residue = tl.where(
        later < 0,
        rank % (short + 1) * KEYS + rank // (short + 1),
        later % tl.maximum(short, 1) * KEYS + later // tl.maximum(short, 1) + longer,
    )
    token = start + tl.where(slides != 0, by_residue, rank)
    return token.to(tl.int64), key_head * group + slot % group, slot < queries * group


@triton.jit(do_not_specialize=["requests", "key_heads", "group", "longest", "slides", "t_row"])
def attention(
    Q, K, V, OUT, PARTS, SPANS, TABLE, STARTS, requests, key_heads, group, longest, slides,
    scale, q_token, q_head, k_page, k_row, k_head, v_page, v_row, v_head, t_row, PAGE: tl.constexpr,
    DEPTH: tl.constexpr, DEPTH_LANES: tl.constexpr, WIDTH: tl.constexpr, WIDTH_LANES: tl.constexpr,
    HEIGHT: tl.constexpr, KEYS: tl.constexpr, CAREFUL: tl.constexpr,
):  # fmt: skip
    """One program serves HEIGHT pairs of a query and a head, of one request. OUT is contiguous."""
    tile, key_head = tl.program_id(0) // key_heads, tl.program_id(0) % key_heads
    request = request_of(tile, STARTS, requests, group, HEIGHT)
    token, head, live = rows_at(tile, request, STARTS, key_head, group, slides, HEIGHT, KEYS)
    first = tl.load(SPANS + 2 * token, mask=live, other=0)
    stop = tl.minimum(tl.load(SPANS + 2 * token + 1, mask=live, other=0), longest)
    if tl.max(stop - first, 0) <= tl.program_id(1) * SEGMENT:
        return
    if CAREFUL:
        results = (token * key_heads * group + head) * WIDTH
        if tl.min(is_finite(tile_of(OUT, results, live, WIDTH, WIDTH_LANES)).to(tl.int32)) != 0:
            return
    q = tile_of(Q, token * q_token + head * q_head, live, DEPTH, DEPTH_LANES)
    K, V = K + key_head.to(tl.int64) * k_head, V + key_head.to(tl.int64) * v_head
    pages = TABLE + request.to(tl.int64) * t_row, PAGE, k_page, v_page
    if PARTS is None:
        done = all_segments(
            q, K, V, None, pages, first, stop, k_row, v_row, scale,
            DEPTH, WIDTH, WIDTH_LANES, KEYS, CAREFUL,
        )  # fmt: skip
    else:
        done = one_segment(
            q, K, V, None, pages, first, stop, tl.program_id(1) * SEGMENT, k_row, v_row, scale,
            DEPTH, WIDTH, WIDTH_LANES, KEYS, CAREFUL,
        )  # fmt: skip
    # This adds 0. Working the rows out again frees the registers that would have held them.
    request, group = request + (longest >> 31), group + (longest >> 31)
    token, head, live = rows_at(tile, request, STARTS, key_head, group, slides, HEIGHT, KEYS)
    index = token * key_heads * group + head
    if PARTS is None:
        finish(done, OUT + index * WIDTH, None, index, live, WIDTH, CAREFUL)
    else:
        keep(done, PARTS, index, live)
