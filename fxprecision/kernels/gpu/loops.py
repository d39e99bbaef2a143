"""The main loops. Each returns one tile of fp32 sums, for a generated kernel to finish.

For each operand, `at` is where its next [rows, DEPTH] tile lies, and moves on by `stride`. `ok`
says which rows may be read, and `size` how far along K. CASTS are the spec's roundings.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201  (Triton reads annotations as argument types)

import triton
import triton.language as tl

from fxprecision.kernels.gpu import device

RASTER = tl.constexpr(8)  # row tiles that run side by side, so that L2 serves both operands


@triton.jit
def place(M, N, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Return the first row and the first column of this program's tile."""
    band = RASTER * tl.cdiv(N, WIDTH)
    first = tl.program_id(0) // band * RASTER
    height = tl.minimum(tl.cdiv(M, HEIGHT) - first, RASTER)
    within = tl.program_id(0) % band
    return (first + within % height) * HEIGHT, within // height * WIDTH


@triton.jit
def load(source, at, ok, left, DEPTH: tl.constexpr, RAGGED: tl.constexpr, TMA: tl.constexpr):
    """Load [rows, DEPTH]. Rows that are not `ok`, and all beyond the next `left` values, are 0."""
    if TMA:
        tile = source.load([ok, at])  # `ok` is the first row here; the hardware knows the edges
    elif RAGGED:
        inside = tl.arange(0, DEPTH)[None, :] < left
        tile = tl.load(at, mask=ok[:, None] & inside, other=0.0)
    else:
        tile = tl.load(at, mask=ok[:, None], other=0.0)
    return tile


@triton.jit
def rounded(tile, CASTS: tl.constexpr):
    for i in tl.static_range(len(CASTS)):
        tile = tile.to(tl.float32).to(CASTS[i])
    return tile


@triton.jit
def pointers(source, index, row_stride, step, start, DEPTH: tl.constexpr):
    """Return the addresses of an operand's first tile, and the distance to its next."""
    depth = (start + tl.arange(0, DEPTH)).to(tl.int64)
    at = source + index[:, None] * row_stride + depth[None, :] * step
    return at, tl.cast(step, tl.int64) * DEPTH


@triton.jit
def fma_sums(
    x_at, x_stride, x_ok, w_at, w_stride, w_ok, K,
    X_CASTS: tl.constexpr, W_CASTS: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    """Few tokens, with no matrix unit: each row of the weight is read once for all of them."""
    DEPTH: tl.constexpr = x_at.shape[1]
    sums = tl.zeros((x_at.shape[0], w_at.shape[0], DEPTH), tl.float32)
    # Loaded in the shape of the sums, the operands need no trip through shared memory.
    x_at, x_ok = x_at[:, None, :], x_ok[:, None, None]
    w_at, w_ok = w_at[None, :, :], w_ok[None, :, None]
    for k in range(0, K, DEPTH):
        inside = tl.arange(0, DEPTH)[None, None, :] < K - k if RAGGED else True
        x = rounded(tl.load(x_at, mask=x_ok & inside, other=0.0), X_CASTS)
        w = rounded(tl.load(w_at, mask=w_ok & inside, other=0.0), W_CASTS)
        sums += x.to(tl.float32) * w.to(tl.float32)
        x_at += x_stride
        w_at += w_stride
    return tl.sum(sums, 2)


@triton.jit
def product(x, w, sums, WEIGHT_FIRST: tl.constexpr):
    """Only the matrix unit's first operand can come from registers, and it needs 64 rows."""
    if WEIGHT_FIRST:
        sums = tl.dot(w, tl.trans(x), sums, input_precision="ieee")
    else:
        sums = tl.dot(x, tl.trans(w), sums, input_precision="ieee")
    return sums


@triton.jit
def joined(main, small, APART: tl.constexpr):
    """Add the small terms' sum, unless an infinite operand has turned it into a false NaN."""
    if APART:
        main = tl.where(tl.abs(main) < float("inf"), main + small, main)
    return main


@triton.jit
def dot_sums(
    X, x_at, x_stride, x_ok, x_size, W, w_at, w_stride, w_ok, w_size, start, stop, total,
    DEPTH: tl.constexpr, FLUSH: tl.constexpr,
    X_CASTS: tl.constexpr, X_TERMS: tl.constexpr, W_CASTS: tl.constexpr, W_TERMS: tl.constexpr,
    APART: tl.constexpr, WEIGHT_FIRST: tl.constexpr, RAGGED: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """Add to `total` on tensor cores, over K from `start` to `stop`, which must not be empty.

    They truncate as they accumulate, so every FLUSH tiles their sum moves into `total`. Between
    flushes nothing reads it, which leaves one wgmma in flight. An operand that is split in
    registers makes each step wait in any case, so there every tile's sum leaves the tensor core.
    With APART, the products of the lower terms have a sum of their own.
    """
    if WEIGHT_FIRST:
        total = tl.trans(total)
    main = tl.zeros_like(total)
    small = tl.zeros_like(total)
    tl.assume(stop > start)  # or ptxas makes every wgmma wait for the last
    for k in range(start, stop, DEPTH):
        x = rounded(load(X, x_at, x_ok, x_size - k, DEPTH, RAGGED, TMA), X_CASTS)
        w = rounded(load(W, w_at, w_ok, w_size - k, DEPTH, RAGGED, TMA), W_CASTS)
        xs, ws = device.split(x, X_TERMS), device.split(w, W_TERMS)
        if X_TERMS * W_TERMS == 1:
            main = product(x, w, main, WEIGHT_FIRST)
        else:
            part = tl.zeros_like(total)
            for i in tl.static_range(X_TERMS - 1, -1, -1):
                for j in tl.static_range(W_TERMS - 1, -1, -1):
                    if APART and i + j > 0:
                        small = product(xs[i], ws[j], small, WEIGHT_FIRST)
                    else:
                        part = product(xs[i], ws[j], part, WEIGHT_FIRST)
            main = tl.fma(part, 1.0, main)  # Triton would fold `+=` back into the tensor core
        if FLUSH > 0 and (k - start + DEPTH) % (FLUSH * DEPTH) == 0:
            total += joined(main, small, APART)
            main = tl.zeros_like(total)
            small = tl.zeros_like(total)
        x_at += x_stride
        w_at += w_stride
    total += joined(main, small, APART)
    if WEIGHT_FIRST:
        total = tl.trans(total)
    return total


@triton.jit
def sum_parts(PARTS, rows, cols, inside, M, N, COUNT: tl.constexpr):
    """Add the partial sums of a split K, always in this order."""
    at = PARTS + rows * N + cols
    total = tl.zeros(at.shape, tl.float32)
    for _ in tl.static_range(COUNT):
        total += tl.load(at, mask=inside, other=0.0)
        at += tl.cast(M, tl.int64) * N
    return total
