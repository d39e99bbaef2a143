"""Loading a generated module and launching its kernels."""

import functools
import hashlib
import linecache
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxprecision.ir import dtypes, steps
from fxprecision.kernels import softmax_stats
from fxprecision.kernels.gpu import source, tiles
from fxprecision.kernels.gpu.tiles import Card, Problem, Tile

_FORMS = 256  # of calls, remembered for each kernel
_REGISTERS = 65536  # of an NVIDIA multiprocessor


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int]
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def build(self) -> Any:
        """Return the binary that Triton's JIT has for these arguments; None if it interprets."""
        return self.kernel.warmup(*self.arguments, grid=self.grid, **self.options)


@functools.cache
def card_of(device: torch.device) -> Card:
    """Describe a GPU. The interpreter, and fake tensors with no driver, plan as for an H100."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return tiles.CARDS["sm_90"]
    found = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        name = found.gcnArchName.split(":")[0]
        return Card(name, found.multi_processor_count, 65536, found.warp_size)
    shared = getattr(found, "shared_memory_per_block_optin", 49152)
    return Card(f"sm_{found.major}{found.minor}", found.multi_processor_count, shared)


@functools.cache
def load(text: str) -> types.ModuleType:
    """Import generated source. Triton reads a kernel's text back through `linecache`."""
    name = f"fxprecision_kernel_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    module = types.ModuleType(name)
    module.__file__ = path = f"{name}.py"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    sys.modules[name] = module
    exec(compile(text, path, "exec"), module.__dict__)
    return module


class TritonKernel:
    """The generated kernels for one problem and tile.

    Results and workspace come from torch's allocator on every call, and nothing waits for the
    device, so calls are safe across streams and under CUDA graph capture.
    """

    def __init__(self, problem: Problem, tile: Tile, card: Card) -> None:
        self.problem, self.tile, self._card = problem, tile, card
        self._module = load(source.generate(problem, tile))
        self._two = source.needs_finish(problem, tile)
        self._width = source.finish_width(problem)
        self._out_dtype = dtypes.BY_NAME[problem.spec.out_dtype]
        self._nvidia = card.name.startswith("sm_")
        options: dict[str, Any] = {}
        if problem.spec.batch_invariant:  # contraction would depend on the tile's code
            options["enable_fp_fusion"] = False
        self._gemm_options = {**options, "num_warps": tile.warps, "num_stages": tile.stages}
        if self._nvidia and (problem.tail.startswith("stats") or card.name == "sm_100"):
            # Unless told its true limit, ptxas spills a little to fit one more program.
            self._gemm_options["maxnreg"] = min(255, _REGISTERS // (tile.warps * card.lanes))
        warps = tiles.finish_warps(self._width, card)
        self._finish_options = {**options, "num_warps": warps, "num_stages": 1}
        self._launchers: dict[tuple[Any, ...], list[Callable[..., Any]]] = {}

    def __call__(self, x: Tensor, weight: Tensor, *rest: Tensor | None) -> Any:
        if x.is_cuda and x.get_device() != torch.cuda.current_device():
            with torch.cuda.device(x.device):
                return self(x, weight, *rest)
        vectors = [t if t is None else t.contiguous() for t in rest]
        launches, result = self.prepare(x, weight, *vectors)
        # All that the JIT can specialise on; results and workspace are always aligned.
        places = [(t.dtype, t.data_ptr() % 16) for t in (x, weight, *vectors) if t is not None]
        form = (x.shape, weight.shape, x.stride(), weight.stride(), *places)
        if (launchers := self._launchers.get(form)) is None:
            if len(self._launchers) >= _FORMS:
                self._launchers.clear()
            launchers = self._launchers[form] = [self._launcher(each) for each in launches]
        for launcher, each in zip(launchers, launches, strict=True):
            launcher(*each.arguments)
        return softmax_stats.merge(result) if self.problem.tail == "stats" else result

    def _launcher(self, launch: Launch) -> Callable[..., Any]:
        """Go straight to the binary: the JIT's search for it costs more than a launch.

        AMD's JIT also specialises on the size of each storage, and so is asked every time.
        """
        if self._nvidia and (binary := launch.build()) is not None:
            return binary[(*launch.grid, 1)]
        return functools.partial(launch.kernel[launch.grid], **launch.options)

    def prepare(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, *extra: Tensor | None
    ) -> tuple[list[Launch], Any]:
        """Allocate the results, and return them with the launches that will fill them.

        `bias` and `extra` must be contiguous.
        """
        problem, tile = self.problem, self.tile
        (m, k), n = x.shape, weight.shape[0]
        down, across = -(-m // tile.m), -(-n // tile.n)
        grid = (down * across, tile.splits)
        result: Any
        if routing := problem.spec.routing:
            weights = x.new_empty((m, routing.top_k), dtype=dtypes.BY_NAME[routing.out_dtype])
            ids = x.new_empty((m, routing.top_k), dtype=torch.int64)
            logits = x.new_empty((m, n * routing.keep_logits), dtype=self._out_dtype)
            result = weights, ids, logits
            outputs = (weights, ids, logits if routing.keep_logits else None)
        else:
            shape: tuple[int, ...] = (m, n)
            if problem.tail == "stats":
                grid = (tiles.stats_splits(problem, tile, m, self._card), down)
                shape = (grid[0], 4, m)
            dtype = self._out_dtype if problem.tail == "store" else torch.float32
            result = x.new_empty(shape, dtype=dtype)
            outputs = (result,)  # type: ignore[assignment]
        tail = (bias, *extra, *outputs)
        sizes = (m, n, k, *x.stride(), *weight.stride())
        gemm = self._module.gemm
        if not self._two:
            return [Launch(gemm, grid, (x, weight, *tail, *sizes), self._gemm_options)], result
        parts = x.new_empty((tile.splits, m, n), dtype=torch.float32)
        rows = (m, 1 if routing else -(-n // self._width))
        return [
            Launch(gemm, grid, (x, weight, parts, *sizes), self._gemm_options),
            Launch(self._module.finish, rows, (parts, *tail, m, n), self._finish_options),
        ], result


class VendorKernel:
    """`torch.mm(out_dtype=)`, then the epilogue in torch ops."""

    tile = tiles.VENDOR

    def __init__(self, problem: Problem) -> None:
        self._spec = problem.spec

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        with torch.autocast("cuda", enabled=False):
            sums = torch.mm(x, weight.T, out_dtype=torch.float32)
        return steps.run(self._spec.steps, sums, bias).to(dtypes.BY_NAME[self._spec.out_dtype])


def build(problem: Problem, tile: Tile, card: Card) -> TritonKernel | VendorKernel:
    return VendorKernel(problem) if tile == tiles.VENDOR else TritonKernel(problem, tile, card)
