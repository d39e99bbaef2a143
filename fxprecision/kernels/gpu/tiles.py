"""Choosing a kernel family and tile for a shape, from a cost model. No choice depends on timing."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fxprecision.ir import dtypes
from fxprecision.ir.spec import Spec


class Card(NamedTuple):
    """What the cost model knows of a GPU."""

    name: str
    multiprocessors: int
    shared_bytes: int  # the most that one program may use
    lanes: int = 32


CARDS = {
    "sm_80": Card("sm_80", 108, 166912),
    "sm_90": Card("sm_90", 132, 232448),
    "sm_100": Card("sm_100", 148, 232448),
    "gfx942": Card("gfx942", 304, 65536, 64),
}

# Rough rates of a current data-centre card, per microsecond. Only their ratios matter.
_MEMORY_BYTES = 3.0e6
_BYTES_PER_MULTIPROCESSOR = 6.0e4
_FLOPS_PER_MULTIPROCESSOR = 5.5e6
_LAUNCH = 2.0


@dataclass(frozen=True)
class Problem:
    """One call, without its exact token count. `tail` is what happens to the finished logits."""

    spec: Spec
    tail: str  # "store", "route", "stats" or "stats_grad"
    m: int  # a bucket of token counts
    n: int
    k: int
    x_dtype: torch.dtype
    w_dtype: torch.dtype
    bias_dtype: torch.dtype | None = None
    selection_bias_dtype: torch.dtype | None = None
    whole_k: int = 0  # a power of two known to divide K

    def operand_dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        """The dtypes that hold x and the weight once the spec has rounded them."""
        x = [self.x_dtype, *self.spec.x_roundings(self.x_dtype)][-1]
        return x, [self.w_dtype, *self.spec.w_roundings(self.w_dtype)][-1]

    def terms(self) -> tuple[int, int]:
        """Into how many bf16 terms each operand is split. Like operands are multiplied whole."""
        x, w = self.operand_dtypes()
        if x == w in dtypes.HALVES or not self.on_tensor_cores():
            return 1, 1
        # Two terms keep 16 bits of fp32, which meets the bound on gradients.
        count = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3 - (self.spec.role == "grad")}
        return count[x], count[w]

    def on_tensor_cores(self) -> bool:
        """Two true fp32 operands take IEEE arithmetic instead, except in a backward GEMM."""
        return self.spec.role == "grad" or any(d in dtypes.HALVES for d in self.operand_dtypes())

    def lanes_for_experts(self) -> int:
        """The tile width that holds every expert, each group padded to a power of two."""
        groups = self.spec.routing.groups if self.spec.routing else 1
        return power_of_two(groups) * power_of_two(self.n // groups)


@dataclass(frozen=True)
class Tile:
    """How a problem is cut into programs."""

    family: str  # "fma" (one token a program, no matrix unit), "dot" or "vendor"
    m: int = 0
    n: int = 0
    k: int = 0
    warps: int = 4
    stages: int = 1
    splits: int = 1  # programs along K; their partial sums meet in a second launch
    segment: int = 0  # K tiles summed apart before joining the total; 0 for all of them
    weight_first: bool = False  # the weight is the matrix unit's long, in-register operand
    routes: bool = False  # routing runs in the GEMM's own launch

    def __str__(self) -> str:
        if self.family == "vendor":
            return "vendor GEMM"
        split = f", split-K {self.splits}" if self.splits > 1 else ""
        return f"{self.family} {self.m}x{self.n}x{self.k}{split}"


VENDOR = Tile("vendor")
VENDOR_FROM = 256  # tokens


def power_of_two(n: int) -> int:
    return 1 << max(0, n - 1).bit_length()


def bucket(tokens: int) -> int:
    """Token counts that share a kernel."""
    return min(power_of_two(tokens), 16384)


def vendor_allowed(spec: Spec, x_dtype: torch.dtype, w_dtype: torch.dtype) -> bool:
    """Only a head may go to the vendor GEMM, whose accumulation is less exact than ours."""
    plain = not spec.x_roundings(x_dtype) and not spec.w_roundings(w_dtype)
    free = spec.kernel == "auto" and not spec.batch_invariant and not spec.needs_float64()
    return spec.role == "lm_head" and plain and free and x_dtype == w_dtype in dtypes.HALVES


def finish_warps(width: int, card: Card) -> int:
    return min(8, max(1, width // (16 * card.lanes)))


def stats_splits(problem: Problem, tile: Tile, tokens: int, card: Card) -> int:
    """Programs along the vocabulary: enough to fill the card and to share x through L2."""
    columns = math.ceil(problem.n / tile.n)
    wanted = max(16, 2 * card.multiprocessors // math.ceil(tokens / tile.m))
    return math.ceil(columns / math.ceil(columns / wanted))


def candidates(problem: Problem, card: Card) -> list[Tile]:
    """Return every tile worth timing, the default first."""
    ranked = sorted(_dot_tiles(problem, card), key=lambda tile: _cost(problem, tile, card))[:8]
    if fma := _fma_tile(problem, card):
        ranked.insert(0 if problem.m <= 4 or fma.routes else 1, fma)
    if problem.tail == "store" and vendor_allowed(problem.spec, problem.x_dtype, problem.w_dtype):
        bare = problem.bias_dtype is None and all(op == "bias" for op, _ in problem.spec.steps)
        wins = bare and problem.spec.out_dtype == "float32" and problem.m >= VENDOR_FROM
        ranked.insert(0 if wins else len(ranked), VENDOR)
    return ranked


def _fma_tile(problem: Problem, card: Card) -> Tile | None:
    spec = problem.spec
    if problem.m > 16 or problem.n > 1024 or problem.tail not in ("store", "route"):
        return None
    if spec.batch_invariant or spec.role == "grad":
        return None
    width = problem.lanes_for_experts()
    small = width <= 64 and problem.n * problem.k * problem.w_dtype.itemsize <= 128 * 1024
    routes = problem.tail == "route" and small
    n = width if routes else 1 if problem.n * problem.m <= 8 * card.multiprocessors else 2
    k = max(16, min(power_of_two(problem.k), (16384 if routes else 8192) // n))
    warps = min(512 // card.lanes, max(1, n * k // (32 * card.lanes)))
    return Tile("fma", 1, n, k, warps, routes=routes)


def _invariant_segment(problem: Problem, k: int) -> int:
    """Batch invariance fixes the order of summation from the weight's shape alone."""
    return max(2, math.ceil(problem.k / k / 16)) if problem.n <= 1024 and problem.k > 2 * k else 0


def _dot_tiles(problem: Problem, card: Card) -> list[Tile]:
    invariant = problem.spec.batch_invariant
    x_terms, w_terms = problem.terms()
    exact_fp32 = not problem.on_tensor_cores()
    depths = (16,) if exact_fp32 else (64,) if invariant or x_terms + w_terms > 2 else (64, 128)
    tiles = []
    for m, n, k in itertools.product((16, 32, 64, 128), (16, 32, 64, 128), depths):
        if m > max(16, problem.m) and not (m == 64 and x_terms > w_terms):
            continue
        # The matrix unit's first operand needs 64 rows for wgmma, and only it can be split in
        # registers. Under batch invariance every token count uses the same instruction.
        split_weight = w_terms > x_terms and problem.n > 32
        weight_first = not exact_fp32 and (invariant or split_weight or m < 64)
        if (n < 64 and weight_first) or n > max(64, power_of_two(problem.n)):
            continue
        segment = _invariant_segment(problem, k) if invariant else 0
        steps = max(1, math.ceil(problem.k / k))
        if problem.tail.startswith("stats"):
            ways, segment = [1], 0
        elif invariant:
            ways = [1, math.ceil(steps / segment)] if segment else [1]
        else:
            ways = [s for s in (1, 2, 4, 8, 16) if s == 1 or steps >= 2 * s]
        for splits in ways:
            kept = segment if invariant else math.ceil(steps / splits) * (splits > 1)
            warps = _warps(problem, m, n, k, weight_first, bool(kept) and splits == 1, card)
            stage_bytes = k * (m * problem.x_dtype.itemsize + n * problem.w_dtype.itemsize)
            spare = card.shared_bytes - _staging_bytes(problem, m, n, k, weight_first)
            stages = min(2 if card.lanes == 64 else 4, spare // stage_bytes)
            if not warps or stages < 2:
                continue
            fits = problem.lanes_for_experts() <= n and m * n <= 32 * 32 * warps
            routes = problem.tail == "route" and splits == 1 and fits and not invariant
            count = math.ceil(steps / kept) if splits > 1 else 1
            tiles.append(Tile("dot", m, n, k, warps, stages, count, kept, weight_first, routes))
    return tiles


def _staging_bytes(problem: Problem, m: int, n: int, k: int, weight_first: bool) -> int:
    """Shared memory for a second operand that is converted after loading, and for a margin."""
    x_terms, w_terms = problem.terms()
    x_dtype, w_dtype = problem.operand_dtypes()
    if weight_first:
        return 4096 + 2 * k * m * x_terms * (x_terms > 1 or x_dtype != problem.x_dtype)
    return 4096 + 2 * k * n * w_terms * (w_terms > 1 or w_dtype != problem.w_dtype)


def _warps(
    problem: Problem, m: int, n: int, k: int, weight_first: bool, has_total: bool, card: Card
) -> int:
    """Return the fewest warps whose registers hold the tile, or 0 if it is too large."""
    x_terms, w_terms = problem.terms()
    hopper = card.name == "sm_90"  # other cards also hold the operands in registers
    epilogue = problem.tail == "stats_grad" or (problem.tail == "stats" and not hopper)
    accumulators = 2 + (x_terms + w_terms > 2) + has_total + epilogue
    words = accumulators * m * n
    x_dtype, w_dtype = problem.operand_dtypes()
    for rows, terms, converted in (
        (m, x_terms, x_dtype != problem.x_dtype),
        (n, w_terms, w_dtype != problem.w_dtype),
    ):
        if terms > 1 or converted or not problem.on_tensor_cores():
            words += rows * k * (terms + 1) // 2
    budget = 160 if hopper else 128
    if not problem.on_tensor_cores():
        budget = 40
    elif card.name == "sm_80" and min(x_terms, w_terms) > 1 and not weight_first:
        budget = 100  # 128x32 spills
    for warps in (4, 8):
        if words <= budget * 32 * warps and (warps == 4 or (n if weight_first else m) >= 128):
            return warps if card.lanes == 32 else 4
    return 0


def _cost(problem: Problem, tile: Tile, card: Card) -> float:
    """Estimated microseconds: the slower of the busiest multiprocessor and of device memory."""
    x_size, w_size = problem.x_dtype.itemsize, problem.w_dtype.itemsize
    programs = math.ceil(problem.m / tile.m) * math.ceil(problem.n / tile.n) * tile.splits
    steps = math.ceil(problem.k / tile.k / tile.splits)
    loaded = tile.k * (min(tile.m, problem.m) * x_size + min(tile.n, problem.n) * w_size)
    flops = 2 * tile.m * tile.n * tile.k * math.prod(problem.terms())
    promotion = tile.m * tile.n / 2.2e5 + 0.03
    compute = flops / _FLOPS_PER_MULTIPROCESSOR + promotion
    step = max(loaded / _BYTES_PER_MULTIPROCESSOR, compute) * (1 + 0.5 / tile.stages)
    busiest = math.ceil(programs / card.multiprocessors) * (steps * step + 0.5)
    memory = problem.k * (problem.m * x_size + problem.n * w_size) / _MEMORY_BYTES
    time = max(busiest, memory) + 0.05 * busiest
    if tile.splits > 1 or (problem.tail == "route" and not tile.routes):
        time += _LAUNCH + tile.splits * (0.02 + 8 * problem.m * problem.n / _MEMORY_BYTES)
    return time
