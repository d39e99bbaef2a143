"""Sums, softmax and norms. Terms are added as integers, in the steps of `body.fusable`."""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201  (Triton reads annotations as argument types)

import triton
import triton.language as tl

from fxprecision.kernels.gpu import device

INFINITY = tl.constexpr(0x7F800000)


@triton.jit
def size_of(v):
    """Integers that sort as the magnitudes do, with NaN above infinity."""
    return v.to(tl.int32, bitcast=True) & device.NAN_KEY


@triton.jit
def is_finite(v):
    return size_of(v.to(tl.float32)) < INFINITY


@triton.jit
def unbounded(v):
    """Flags for a term: 1 for infinity, 2 for minus infinity, and both for NaN."""
    return tl.where(v < float("inf"), 0, 1) | tl.where(v > float("-inf"), 0, 2)


@triton.jit
def scale_for(top, BITS: tl.constexpr):
    """The power of two that puts the grid BITS below the magnitude `top`."""
    return ((1023 + 127 + BITS - (top >> 23)).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def on_grid(v, scale):
    """The integers nearest to v * scale. After this addition they are a double's lowest bits."""
    shift = tl.full(v.shape, 1.5 * 2.0**52, tl.float64)
    shifted = v.to(tl.float64) * scale + shift
    return shifted.to(tl.int64, bitcast=True) - shift.to(tl.int64, bitcast=True)


@triton.jit
def exp(x):
    """For x <= 0. Unlike the GPU's own instruction, it has the same bits in any compiler."""
    x = tl.where(x < -88.0, -88.0, x)
    n = (x * 1.44269504 + 1.5 * 2.0**23) - 1.5 * 2.0**23
    r = (x - n * 0.693359375) + n * 2.12194440e-4
    series = (((r * (1 / 5040) + 1 / 720) * r + 1 / 120) * r + 1 / 24) * r + 1 / 6
    series = ((series * r + 0.5) * r + 1.0) * r + 1.0
    return series * ((n.to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def finished(total, scale, divisor, flags):
    """Return the sum over `divisor`. `flags` are the `unbounded` of its terms, along axis 1."""
    exact = (total.to(tl.float64) / (scale * divisor)).to(tl.float32)
    above, below = tl.max(flags & 1, 1) != 0, tl.max(flags & 2, 1) != 0
    exact = tl.where(above | below, 0.0, exact)
    return exact + tl.where(above, float("inf"), 0.0) + tl.where(below, float("-inf"), 0.0)


@triton.jit(do_not_specialize=["count", "divisor"])
def total(
    X, OUT, count, N, inner, divisor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, BITS: tl.constexpr
):  # fmt: skip
    """Sum X [outer, N, inner] over N, into the `count` results."""
    place = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    lane = tl.arange(0, WIDTH).to(tl.int64)[None, :]
    at, live = X + (place // inner * N * inner + place % inner)[:, None], (place < count)[:, None]
    tops, flags = tl.zeros((HEIGHT, WIDTH), tl.int32), tl.zeros((HEIGHT, WIDTH), tl.int32)
    for first in range(0, N, WIDTH):
        v = tl.load(at + (first + lane) * inner, mask=live & (first + lane < N), other=0.0)
        tops = tl.maximum(tops, size_of(v.to(tl.float32)))
        flags |= unbounded(v.to(tl.float32))
    scale, wholes = scale_for(tl.max(tops, 1), BITS), tl.zeros((HEIGHT, WIDTH), tl.int64)
    for first in range(0, N, WIDTH):
        v = tl.load(at + (first + lane) * inner, mask=live & (first + lane < N), other=0.0)
        wholes += on_grid(v.to(tl.float32), scale[:, None])
    result = finished(tl.sum(wholes, 1), scale, divisor, flags)
    tl.store(OUT + place, result.to(OUT.dtype.element_ty), mask=place < count)


@triton.jit
def scores(X, row, live, first, N, WIDTH: tl.constexpr):
    col = first + tl.arange(0, WIDTH)[None, :]
    at, inside = row[:, None] * N + col, live[:, None] & (col < N)
    return tl.load(X + at, mask=inside, other=float("-inf")).to(tl.float32), at, inside


@triton.jit(do_not_specialize=["M"])
def softmax(
    X, OUT, M, N, SAFE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, BITS: tl.constexpr
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    tops = tl.full((HEIGHT, WIDTH), float("-inf"), tl.float32)
    for first in range(0, N, WIDTH):
        tops = tl.maximum(tops, scores(X, row, row < M, first, N, WIDTH)[0])
    top = tl.max(tops, 1)
    top = tl.where(top == float("-inf"), 0.0, top)[:, None]
    wholes, worst = tl.zeros((HEIGHT, WIDTH), tl.int64), tl.zeros((HEIGHT, WIDTH), tl.int32)
    for first in range(0, N, WIDTH):
        e = exp(scores(X, row, row < M, first, N, WIDTH)[0] - top)
        wholes, worst = wholes + on_grid(e, 2.0**BITS), tl.maximum(worst, size_of(e))
    by = tl.sum(wholes, 1).to(tl.float64).to(tl.float32) * 2.0**-BITS
    by = tl.where(tl.max(worst, 1) >= INFINITY, float("nan"), by)
    if SAFE:
        by = tl.where(by == 0.0, 1.0, by)
    for first in range(0, N, WIDTH):
        v, at, inside = scores(X, row, row < M, first, N, WIDTH)
        shares = device.divide(exp(v - top), by[:, None])
        tl.store(OUT + at, shares.to(OUT.dtype.element_ty), mask=inside)


@triton.jit
def mean_of(v, N, BITS: tl.constexpr):
    scale = scale_for(tl.max(size_of(v), 1), BITS)
    return finished(tl.sum(on_grid(v, scale[:, None]), 1), scale, N, unbounded(v))[:, None]


@triton.jit(do_not_specialize=["M"])
def norm(
    X, WEIGHT, BIAS, OUT, STATS, M, N, eps,
    CENTRES: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, BITS: tl.constexpr,
):  # fmt: skip
    """WIDTH holds a whole row."""
    row = (tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    col = tl.arange(0, WIDTH)[None, :]
    inside = (row < M) & (col < N)
    v = tl.load(X + row * N + col, mask=inside, other=0.0).to(tl.float32)
    mean = tl.zeros((HEIGHT, 1), tl.float32)
    if CENTRES:
        mean = mean_of(v, N, BITS)
        v = tl.where(inside, v - mean, 0.0)
    variance = mean_of(v * v, N, BITS).to(tl.float64) + tl.cast(eps, tl.float32).to(tl.float64)
    inverse = (1.0 / tl.sqrt(variance)).to(tl.float32)
    v *= inverse
    if WEIGHT is not None:
        v *= tl.load(WEIGHT + col, mask=col < N, other=0.0)
    if BIAS is not None:
        v += tl.load(BIAS + col, mask=col < N, other=0.0)
    tl.store(OUT + row * N + col, v.to(OUT.dtype.element_ty), mask=inside)
    tl.store(STATS + 2 * row, mean, mask=row < M)
    tl.store(STATS + 2 * row + 1, inverse, mask=row < M)
