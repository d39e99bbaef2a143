"""The tiles that can serve a problem, ranked by a cost model. Nothing here depends on timing."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fxprecision.ir import dtypes
from fxprecision.ir.spec import Spec
from fxprecision.ir.steps import present
from fxprecision.kernels.gpu.hardware import Gpu
from fxprecision.kernels.problem import ALIGNMENT, IN_ROWS, Problem, power_of_two
from fxprecision.kernels.tails.base import CHUNK
from fxprecision.kernels.tails.table import tail_named

# Rough rates of a current data-centre GPU, per microsecond. Only their ratios matter.
_MEMORY_BYTES = 3.0e6
_BYTES_PER_MULTIPROCESSOR = 6.0e4
_FLOPS_PER_MULTIPROCESSOR = 5.5e6
_LAUNCH = 2.0
_FLUSH_DEPTH = 256  # of K, summed by a tensor core before it moves to a true fp32 sum
FEW_ROWS = 1024  # a batch-invariant site with no more, such as a router, has its own order of sums


@dataclass(frozen=True)
class Tile:
    """How a problem is cut into programs."""

    family: str  # "fma" (no matrix unit), "dot", "vendor" (cuBLAS), or "given" (no GEMM)
    m: int = 0
    n: int = 0
    k: int = 0
    warps: int = 4
    stages: int = 1
    splits: int = 1  # programs along K; their partial sums meet in a second launch
    span: int = 0  # of K, for each of those
    flush: int = 4  # K tiles between moves into the total; 0 for none
    weight_first: bool = False  # the weight is the matrix unit's long, in-register operand
    routes: bool = False  # routing runs in the GEMM's own launch
    tma: bool = False  # operands come through tensor descriptors

    def __str__(self) -> str:
        if self.family in ("vendor", "given"):
            return "cuBLAS" if self.family == "vendor" else "one row"
        split = f", split-K {self.splits}" if self.splits > 1 else ""
        return f"{self.family} {self.m}x{self.n}x{self.k}{split}{', TMA' * self.tma}"

    def order(self) -> object:
        """Return a key that is equal for tiles which add in one order, and give the same bits."""
        if self.family != "dot" or self.routes:
            return dataclasses.replace(self, stages=1)
        first = self.n if self.weight_first else self.m
        return self.k, self.flush, self.span, self.weight_first, first >= 64


CUBLAS, GIVEN = Tile("vendor"), Tile("given")
CUBLAS_FROM = 256  # the first bucket at which it is the default for a bare head


def cublas_allowed(spec: Spec, x_dtype: torch.dtype, w_dtype: torch.dtype) -> bool:
    """Whether `torch.mm(out_dtype=)` can compute this spec's sums from the weight as stored."""
    x_dtype = [x_dtype, *spec.x_roundings(x_dtype)][-1]
    same = x_dtype == w_dtype in dtypes.HALVES and not spec.w_roundings(w_dtype)
    return same and spec.cublas_bound() is not None


def is_bare(problem: Problem) -> bool:
    """Whether the fp32 sums are the whole result, so that cuBLAS needs no second launch."""
    spec = problem.spec
    stepless = not present(spec.steps, problem.has("bias"))
    return problem.tail == "store" and stepless and spec.out_dtype == "float32"


def _cublas_first(problem: Problem) -> bool:
    """Whether cuBLAS is the default: for large GEMMs that gain nothing from a fused tail."""
    spec = problem.spec
    if problem.has("into"):
        return spec.has_coarse_gradient()
    lenient = (spec.cublas_bound() or 0) >= 2e-5
    plain = is_bare(problem) or spec.has_coarse_gradient()
    return lenient and plain and problem.tokens() >= CUBLAS_FROM


def needs_finish(problem: Problem, tile: Tile) -> bool:
    return tile.splits > 1 or (tail_named(problem.tail).routes and not tile.routes)


def finish_width(problem: Problem) -> int:
    """Columns for each program of `finish`."""
    if tail_named(problem.tail).routes:
        return problem.lanes_for_experts()
    return max(16, min(2048 if problem.has("sums") else 256, power_of_two(problem.n)))


def finish_warps(problem: Problem, gpu: Gpu) -> int:
    return min(8, max(1, finish_width(problem) // (16 * gpu.lanes)))


def sums_apart(problem: Problem) -> bool:
    """Whether the lower terms' products need a sum of their own to keep all of fp32's bits."""
    return problem.spec.fp32_terms == 3 and problem.terms() != (1, 1)


def sweep_parts(problem: Problem, tile: Tile, tokens: int, gpu: Gpu) -> int:
    """Programs along the vocabulary: enough to fill the GPU and to share x through L2.

    One token has the most. They fix the order of a sum, so batch invariance always takes those.
    """
    if tile == GIVEN:
        return math.ceil(problem.n / finish_width(problem))
    columns, down = math.ceil(problem.n / tile.n), math.ceil(tokens / tile.m)
    wanted = max(16, 2 * gpu.multiprocessors // (1 if problem.spec.batch_invariant else down))
    return math.ceil(columns / math.ceil(columns / wanted))


def merge_shape(problem: Problem, tile: Tile, gpu: Gpu) -> tuple[int, int]:
    """The tokens and the parts that one program of `merge` holds."""
    parts = max(2, power_of_two(sweep_parts(problem, tile, 1, gpu)))
    return min(128, max(1, 1024 // parts)), parts


def candidates(problem: Problem, gpu: Gpu) -> list[Tile]:
    """Return every tile worth timing, the default first."""
    if problem.has("sums"):
        return [GIVEN]
    ranked = _ranked(problem, gpu)
    if tail_named(problem.tail).of_a_loss:
        # One default for every token count, so that a single training step warms a loss. With
        # few tokens the weight's bytes set the time, whatever the tile's height.
        default = _ranked(problem.with_tokens(CHUNK), gpu)[0]
        others = [] if problem.spec.batch_invariant else ranked
        ranked = list(dict.fromkeys([default, *others]))
    if cublas_allowed(problem.spec, problem.x_dtype, problem.w_dtype):
        ranked.insert(0 if _cublas_first(problem) else len(ranked), CUBLAS)
    return ranked


def unsplit(problem: Problem, gpu: Gpu) -> Tile:
    """Return the best tile that takes all of K in one program, and loads through pointers."""
    whole = (tile for tile in _dot_tiles(problem, gpu) if tile.splits == 1)
    return min(whole, key=lambda tile: _cost(problem, tile, gpu))


def _ranked(problem: Problem, gpu: Gpu) -> list[Tile]:
    ranked = sorted(_dot_tiles(problem, gpu), key=lambda tile: _cost(problem, tile, gpu))[:8]
    if _takes_tma(problem, gpu):
        ranked[:0] = [dataclasses.replace(t, tma=True) for t in ranked[:3] if not t.routes]
    if fma := _fma_tiles(problem, gpu):
        at = 0 if problem.m <= 4 or fma[0].routes else 1
        ranked[at:at] = fma
    return ranked


def _takes_tma(problem: Problem, gpu: Gpu) -> bool:
    """Whether to load through TMA, whose cost to the host only a long launch hides."""
    plain = problem.x_dtype == problem.w_dtype in dtypes.HALVES and not problem.has("x_low")
    plain = plain and problem.operand_dtypes() == (problem.x_dtype, problem.w_dtype)
    in_rows = problem.x_layout == problem.w_layout == IN_ROWS
    long = problem.m * problem.n * problem.k >= 1 << 35
    return gpu.generation() == 90 and plain and in_rows and long


def _fma_tiles(problem: Problem, gpu: Gpu) -> list[Tile]:
    """Return the tiles without tensor cores: for one token each, then for several at once."""
    spec = problem.spec
    if problem.m > 32 or problem.n > 1024 or problem.tail not in ("store", "route"):
        return []
    if spec.batch_invariant or spec.fp32_terms < 3:
        return []

    def tile(m: int, n: int, values: int, routes: bool = False) -> Tile:
        k = max(16, min(power_of_two(problem.k), values // (m * n)))
        warps = min(512 // gpu.lanes, max(1, m * n * k // (32 * gpu.lanes)))
        return Tile("fma", m, n, k, warps, routes=routes)

    width = problem.lanes_for_experts()
    small = width <= 64 and problem.n * problem.k * problem.w_dtype.itemsize <= 128 * 1024
    found = []
    if problem.m <= 16 and spec.routing and small:
        found.append(tile(1, width, 16384, routes=True))
    elif problem.m <= 16:
        found.append(tile(1, 1 if problem.n * problem.m <= 8 * gpu.multiprocessors else 2, 8192))
    heights = {problem.m, max(2, problem.m // 2)} if problem.m > 1 else set()
    return found + [tile(m, n, 8192) for m in sorted(heights, reverse=True) for n in (1, 2)]


def _invariant_flush(problem: Problem, k: int) -> int:
    """Batch invariance fixes the order of summation from the weight's shape alone.

    K is then split at every flush or not at all, which adds the same numbers in the same order.
    """
    if problem.n > FEW_ROWS or problem.spec.sums_by_k_alone():
        return _FLUSH_DEPTH // k
    return min(8, max(2, math.ceil(problem.k / k / 16)))


def _cuts(problem: Problem, k: int) -> Iterator[tuple[int, int]]:
    """Yield each way to share K: the K tiles of one program, and of one flush."""
    steps = max(1, math.ceil(problem.k / k))
    splits = tail_named(problem.tail).splits
    if problem.spec.batch_invariant:
        flush = _invariant_flush(problem, k)
        yield steps, flush
        if splits and problem.n <= FEW_ROWS and flush < steps <= 64 * flush:
            yield flush, flush
        return
    flush = _FLUSH_DEPTH // k if problem.on_tensor_cores() else 4
    flush *= problem.terms() == (1, 1)
    for count in (1, 2, 4, 8, 16) if splits else (1,):
        if count == 1 or steps >= 2 * count:
            yield math.ceil(steps / count), flush


def _dot_tiles(problem: Problem, gpu: Gpu) -> Iterator[Tile]:
    invariant = problem.spec.batch_invariant
    x_terms, w_terms = problem.terms()
    exact_fp32 = not problem.on_tensor_cores()
    depths = (16,) if exact_fp32 else (64,) if invariant or x_terms + w_terms > 2 else (64, 128)
    for m, n, k in itertools.product((16, 32, 64, 128), (16, 32, 64, 128), depths):
        if m > max(16, problem.m) and not (m == 64 and x_terms > w_terms):
            continue
        # The matrix unit's first operand needs 64 rows for wgmma, and only it can be split in
        # registers. Under batch invariance every token count uses the same instruction.
        split_weight = w_terms > x_terms and problem.n > 32
        weight_first = not exact_fp32 and (invariant or split_weight or m < 64)
        if (n < max(64, m) and weight_first) or n > max(64, power_of_two(problem.n)):
            continue
        warps = _warps(problem, m, n, k, weight_first, gpu)
        spare = gpu.shared_bytes - _staging_bytes(problem, m, n, k, weight_first)
        stage_bytes = k * (m * problem.x_dtype.itemsize + n * problem.w_dtype.itemsize)
        stages = min(2 if gpu.lanes == 64 else 4, spare // stage_bytes)
        if not warps or stages < 2:
            continue
        fits = problem.lanes_for_experts() <= n and m * n <= 32 * 32 * warps
        for steps, flush in _cuts(problem, k):
            splits = max(1, math.ceil(problem.k / k / steps))
            routes = bool(problem.spec.routing) and splits == 1 and fits and not invariant
            span = steps * k * (splits > 1)
            yield Tile("dot", m, n, k, warps, stages, splits, span, flush, weight_first, routes)


def _staging_bytes(problem: Problem, m: int, n: int, k: int, weight_first: bool) -> int:
    """Shared memory for a second operand that is converted after loading, and for a margin."""
    x_terms, w_terms = problem.terms()
    x_dtype, w_dtype = problem.operand_dtypes()
    if weight_first:
        return 4096 + 2 * k * m * x_terms * (x_terms > 1 or x_dtype != problem.x_dtype)
    return 4096 + 2 * k * n * w_terms * (w_terms > 1 or w_dtype != problem.w_dtype)


def _warps(problem: Problem, m: int, n: int, k: int, weight_first: bool, gpu: Gpu) -> int:
    """Return the fewest warps whose registers hold the tile, or 0 if it is too large."""
    x_terms, w_terms = problem.terms()
    tail = tail_named(problem.tail)
    hopper = gpu.name == "sm_90"  # other GPUs also hold the operands in registers
    segments = problem.spec.batch_invariant and x_terms * w_terms > 1
    tiles = 2 + sums_apart(problem) + segments + tail.accumulators + problem.has("keep")
    tiles += (tail.sweeps or problem.has("into")) and not hopper
    tiles += tail.sweeps and weight_first and hopper  # a token's sums then lie across the warps
    tiles += gpu.name == "sm_100" and problem.n % ALIGNMENT != 0  # it stores one value at a time
    words = tiles * m * n
    x_dtype, w_dtype = problem.operand_dtypes()
    for rows, terms, converted in (
        (m, x_terms, x_dtype != problem.x_dtype),
        (n, w_terms, w_dtype != problem.w_dtype),
    ):
        if terms > 1 or converted or not problem.on_tensor_cores():
            words += rows * k * (terms + 1) // 2
    if problem.has("x_low"):  # its two loops each keep their addresses
        words += n * k if hopper and m == 128 else (m + n) * k
    budget = 160 if hopper else 128
    if not problem.on_tensor_cores():
        budget = 40
    elif gpu.name == "sm_80" and min(x_terms, w_terms) > 1 and not weight_first:
        budget = 100  # 128x32 spills
    for warps in (4, 8):
        if words <= budget * 32 * warps and (warps == 4 or (n if weight_first else m) >= 128):
            return warps if gpu.lanes == 32 else 4
    return 0


def _cost(problem: Problem, tile: Tile, gpu: Gpu) -> float:
    """Estimated microseconds: the slower of the busiest multiprocessor and of device memory."""
    planes = 1 + problem.has("x_low")
    x_size, w_size = problem.x_dtype.itemsize, problem.w_dtype.itemsize
    programs = math.ceil(problem.m / tile.m) * math.ceil(problem.n / tile.n) * tile.splits
    steps = math.ceil(problem.k / tile.k / tile.splits) * planes
    loaded = tile.k * (min(tile.m, problem.m) * x_size + min(tile.n, problem.n) * w_size)
    flops = 2 * tile.m * tile.n * tile.k * math.prod(problem.terms())
    between = tile.flush if problem.terms() == (1, 1) else 1  # steps, for each move of the sums
    compute = flops / _FLOPS_PER_MULTIPROCESSOR + tile.m * tile.n / 2.2e5 / between + 0.03
    step = max(loaded / _BYTES_PER_MULTIPROCESSOR, compute) * (1 + 0.5 / tile.stages)
    busiest = math.ceil(programs / gpu.multiprocessors) * (steps * step + 0.5)
    memory = problem.k * (problem.m * x_size + problem.n * w_size) / _MEMORY_BYTES
    time = max(busiest, memory) + 0.05 * busiest
    if needs_finish(problem, tile):
        time += _LAUNCH + tile.splits * (0.02 + 8 * problem.m * problem.n / _MEMORY_BYTES)
    return time
