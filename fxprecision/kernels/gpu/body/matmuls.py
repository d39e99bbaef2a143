"""The grouped GEMM, on the sites' main loop, and the ordered matmul. OUT is contiguous."""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201  (Triton reads annotations as argument types)

import triton
import triton.language as tl

from fxprecision.kernels.gpu import loops
from fxprecision.kernels.gpu.body.rows import is_finite


@triton.jit
def find_group(ENDS, M, groups, HEIGHT: tl.constexpr, SLOTS: tl.constexpr):
    """Return this program's group, its first row, and the group's end.

    The rows beyond the last group count as one more.
    """
    tile = tl.program_id(0)
    if ENDS is None:
        size = M // groups
        group = tile // tl.cdiv(size, HEIGHT)
        first, end = group * size + tile % tl.cdiv(size, HEIGHT) * HEIGHT, (group + 1) * size
    else:
        slot = tl.arange(0, SLOTS)
        ends = tl.minimum(tl.load(ENDS + slot, mask=slot < groups, other=M), M)
        starts = tl.maximum(
            tl.load(ENDS + slot - 1, mask=(slot > 0) & (slot <= groups), other=0), 0
        )
        tiles = tl.where(slot <= groups, tl.cdiv(tl.maximum(ends - starts, 0), HEIGHT), 0)
        passed = tl.cumsum(tiles, 0)
        group = tl.sum((passed <= tile).to(tl.int32), 0)
        first = tl.sum(tl.where(slot == group, starts + (tile - passed + tiles) * HEIGHT, 0), 0)
        end = tl.sum(tl.where(slot == group, ends, 0), 0)
    return group, first, end


@triton.jit(do_not_specialize=["M", "groups"])
def grouped(
    X, W, ENDS, OUT, M, N, K, groups, x_row, w_group, w_row, w_step,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, FLUSH: tl.constexpr,
    WEIGHT_FIRST: tl.constexpr, RAGGED: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    group, first, end = find_group(ENDS, M, groups, HEIGHT, SLOTS)
    if first >= end:
        return
    row = first.to(tl.int64) + tl.arange(0, HEIGHT)
    col = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)).to(tl.int64)
    W += tl.minimum(group, groups - 1).to(tl.int64) * w_group
    x_at, x_stride = loops.pointers(X, row, x_row, 1, 0, DEPTH)
    w_at, w_stride = loops.pointers(W, col, w_row, w_step, 0, DEPTH)
    z = loops.dot_sums(
        X, x_at, x_stride, row < end, K, W, w_at, w_stride, col < N, K, 0, K,
        tl.zeros((HEIGHT, WIDTH), tl.float32),
        DEPTH=DEPTH, FLUSH=FLUSH, APART=False, X_CASTS=(), X_TERMS=1, W_CASTS=(), W_TERMS=1,
        WEIGHT_FIRST=WEIGHT_FIRST, RAGGED=RAGGED, TMA=False,
    )  # fmt: skip
    store_tile(OUT + row * N, row < end, col, N, tl.where(group < groups, z, 0.0))


@triton.jit
def store_tile(starts, ok, col, N, z):
    inside = ok[:, None] & (col < N)[None, :]
    tl.store(starts[:, None] + col[None, :], z.to(starts.dtype.element_ty), mask=inside)


@triton.jit
def ordered_sums(X, x_at, x_stride, x_ok, W, w_at, w_stride, w_ok, K, CAREFUL: tl.constexpr):
    """If CAREFUL, take W's values that are not finite as 0, and flag the rows that need none."""
    DEPTH: tl.constexpr = x_at.shape[1]
    z, sound = tl.zeros((x_at.shape[0], w_at.shape[0]), tl.float32), x_ok
    for k in range(0, K, DEPTH):
        x = loops.load(X, x_at, x_ok, K - k, DEPTH, True, False).to(tl.float32)
        w = loops.load(W, w_at, w_ok, K - k, DEPTH, True, False).to(tl.float32)
        if CAREFUL:
            finite = tl.min(is_finite(w).to(tl.int32), 0)[None, :] != 0
            sound &= tl.min((finite | (x == 0.0)).to(tl.int32), 1) != 0
            w = tl.where(is_finite(w), w, 0.0)
        z = loops.product(x, w, z, False)
        x_at += x_stride
        w_at += w_stride
    return z, sound


@triton.jit(do_not_specialize=["M", "N", "K"])
def ordered(
    X, W, OUT, M, N, K, w_batch, w_row, w_step,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """An fp32 `dot` without tensor cores is one chain of FMAs along K, so zeros change nothing."""
    down, across = tl.cdiv(M, HEIGHT), tl.cdiv(N, WIDTH)
    batch = (tl.program_id(0) // (down * across)).to(tl.int64)
    row = (tl.program_id(0) // across % down * HEIGHT + tl.arange(0, HEIGHT)).to(tl.int64)
    col = (tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)).to(tl.int64)
    x_at, x_stride = loops.pointers(X, batch * M + row, K, 1, 0, DEPTH)
    w_at, w_stride = loops.pointers(W + batch * w_batch, col, w_row, w_step, 0, DEPTH)
    z, sound = ordered_sums(X, x_at, x_stride, row < M, W, w_at, w_stride, col < N, K, False)
    starts = OUT + (batch * M + row) * N
    store_tile(starts, sound, col, N, z)
    if tl.min(is_finite(z).to(tl.int32)) == 0:  # a 0 may have met a masked NaN
        tl.debug_barrier()  # another thread may have made the first store
        z, sound = ordered_sums(X, x_at, x_stride, row < M, W, w_at, w_stride, col < N, K, True)
        store_tile(starts, sound, col, N, z)
