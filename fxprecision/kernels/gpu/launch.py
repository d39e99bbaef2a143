"""Loading a generated module and launching its kernels."""

import contextlib
import functools
import hashlib
import linecache
import os
import types
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from fxprecision.aliases import Args, CompiledKernel, Function, JITFunction, Kwargs
from fxprecision.kernels.gpu import source, tiles
from fxprecision.kernels.gpu.hardware import Gpu
from fxprecision.kernels.gpu.tiles import Tile
from fxprecision.kernels.problem import ALIGNMENT, Layout, Named, Problem, Result, round_up
from fxprecision.kernels.tails.table import tail_named

_FORMS = 256  # of calls, remembered for each kernel
_IN_PLACE = ("into", "keep", "sums", "x_low")  # operands that are written, or laid out as x is
_REGISTERS = 65536  # of an NVIDIA multiprocessor


class Launch(NamedTuple):
    kernel: JITFunction
    grid: tuple[int, int]
    arguments: Args
    options: Kwargs
    form: tuple[int, ...] = ()  # of a call's first launch: all that can select another binary

    def build(self) -> CompiledKernel | None:
        """Return the binary that Triton's JIT has for these arguments; None if it interprets."""
        return self.kernel.warmup(*self.arguments, grid=self.grid, **self.options)

    def through_the_jit(self) -> None:
        corrections: Function = contextlib.nullcontext
        if os.environ.get("TRITON_INTERPRET") == "1":
            from fxprecision.kernels.gpu.interpreter import corrected as corrections
        with corrections():
            self.kernel[self.grid](*self.arguments, **self.options)


@functools.lru_cache(maxsize=1024)
def load(text: str) -> types.ModuleType:
    """Import generated source. Triton reads a kernel's text back through `linecache`."""
    name = f"fxprecision_kernel_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    module = types.ModuleType(name)
    module.__file__ = path = f"{name}.py"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    weakref.finalize(module, linecache.cache.pop, path, None)
    exec(compile(text, path, "exec"), module.__dict__)
    return module


def in_layout(matrix: Tensor, layout: Layout, padded: bool) -> Tensor:
    """Return `matrix`, or a copy, in `IN_ROWS` or `IN_COLUMNS`.

    It goes on in zeros to the next boundary of its contiguous axis; `padded` says that it does so
    already, or need not.
    """
    axis = layout.unit or 0
    if (padded or matrix.shape[axis] % ALIGNMENT == 0) and Layout.of(matrix) == layout:
        return matrix
    rows = matrix if axis else matrix.T
    copy = rows.new_zeros((rows.shape[0], round_up(rows.shape[1], ALIGNMENT)))[:, : rows.shape[1]]
    return copy.copy_(rows) if axis else copy.copy_(rows).T


def _plain(tensor: Tensor) -> Tensor:
    """Small operands are made contiguous and aligned, so that they never select a binary."""
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class TritonKernel:
    """The generated kernels for one problem and tile.

    Results and workspace come from torch's allocator on every call, and nothing waits for the
    device, so calls are safe across streams and under CUDA graph capture.
    """

    def __init__(self, problem: Problem, tile: Tile, gpu: Gpu) -> None:
        self.problem, self.tile, self._gpu = problem, tile, gpu
        self.name = f"Triton, {tile}"
        self._tail = tail_named(problem.tail)
        self._module = load(source.generate(problem, tile, gpu))
        self._two = tile.family != "given" and tiles.needs_finish(problem, tile)
        self._merged = tiles.merge_shape(problem, tile, gpu)[0] if self._tail.sweeps else 0
        self._width = tiles.finish_width(problem)
        self._in_loop = source.loop_operands(problem)
        # Contraction into FMAs depends on a tile's code, and so would the bits.
        options: Kwargs = {"enable_fp_fusion": not problem.spec.batch_invariant}
        self._merge_options = {**options, "num_warps": 4, "num_stages": 1}
        self._gemm_options = {**options, "num_warps": tile.warps, "num_stages": tile.stages}
        if gpu.generation() and (not self._tail.splits or gpu.name == "sm_100"):
            # Unless told its true limit, ptxas spills a little to fit one more program.
            self._gemm_options["maxnreg"] = min(255, _REGISTERS // (tile.warps * gpu.lanes))
        warps = tiles.finish_warps(problem, gpu)
        self._finish_options = {**options, "num_warps": warps, "num_stages": 1}
        if gpu.dependent_launch and self._two:
            self._finish_options["launch_pdl"] = True
        self._binaries: dict[tuple[int, ...], list[CompiledKernel | None]] = {}

    def __call__(self, x: Tensor, weight: Tensor, named: Named) -> Result:
        if x.is_cuda and x.get_device() != torch.cuda.current_device():
            with torch.cuda.device(x.device):
                return self(x, weight, named)
        launches, results = self.prepare(x, weight, named)
        for launch, binary in zip(launches, self._binaries_for(launches), strict=True):
            if binary is None:
                launch.through_the_jit()
            else:
                binary[(*launch.grid, 1)](*launch.arguments)
        return self._tail.result(self.problem.spec, results, named, len(weight))

    def _binaries_for(self, launches: list[Launch]) -> list[CompiledKernel | None]:
        """Go straight to the binaries: the JIT's search for one costs more than its launch.

        Only binaries are kept, and a grid is always the call's own. AMD's JIT also specialises on
        the size of each storage, and so is asked every time.
        """
        if not self._gpu.generation():
            return [None] * len(launches)
        form = launches[0].form
        if (binaries := self._binaries.get(form)) is None:
            if len(self._binaries) >= _FORMS:
                self._binaries.clear()
            binaries = self._binaries[form] = [launch.build() for launch in launches]
        return binaries

    def prepare(
        self, x: Tensor, weight: Tensor, named: Named
    ) -> tuple[list[Launch], dict[str, Tensor]]:
        """Allocate the results, and return them with the launches that will fill them."""
        problem, m, n = self.problem, x.shape[0], weight.shape[0]
        given = {
            name: named[name] if name in _IN_PLACE else _plain(named[name])
            for name, _ in problem.operands
        }
        results = self._tail.allocate(problem.spec, x, n)
        if not self._tail.sweeps:
            return self._launches(x, weight, given, results), results
        count = tiles.sweep_parts(problem, self.tile, m, self._gpu)
        parts = results["out"].new_empty((count, 4, m))
        grid, arguments = (-(-m // self._merged), 1), (parts, results["out"], m, count)
        merge = Launch(self._module.merge, grid, arguments, self._merge_options)
        return [*self._launches(x, weight, given, {"out": parts}), merge], results

    def _launches(
        self, x: Tensor, weight: Tensor, given: dict[str, Tensor], results: dict[str, Tensor]
    ) -> list[Launch]:
        problem, tile, tail = self.problem, self.tile, self._tail
        (m, k), n = x.shape, weight.shape[0]
        if tile.family != "given":
            padded = tail.comes_padded(x)
            x = in_layout(x, problem.x_layout, padded)
            if "x_low" in given:
                given["x_low"] = in_layout(given["x_low"], problem.x_layout, padded)
            if problem.sums_tokens():
                weight = in_layout(weight, problem.w_layout, True)
        strides = [given[name].stride(0) for name in ("keep", "sums") if name in given]
        rest = (*given.values(), *results.values(), *strides)
        sizes = (m, n, k, *x.stride(), *weight.stride())
        offsets = [given[name].data_ptr() % ALIGNMENT for name in _IN_PLACE if name in given]
        form = (n, not problem.sums_tokens() and k, *sizes[3:], *strides, *offsets)
        rows = (m, 1 if tail.routes else -(-n // self._width))
        if tail.sweeps:
            rows = (m, len(results["out"]))
        if tile.family == "given":
            return [Launch(self._module.finish, rows, (*rest, m, n), self._finish_options, form)]
        down = -(-m // tile.m)
        grid = (rows[1], down) if tail.sweeps else (down * -(-n // tile.n), tile.splits)
        operands = self._descriptors(x, weight) if tile.tma else (x, weight)
        gemm = self._module.gemm
        if not self._two:
            return [Launch(gemm, grid, (*operands, *rest, *sizes), self._gemm_options, form)]
        parts = x.new_empty((tile.splits, m, n), dtype=torch.float32)
        first = (*operands, *(given[name] for name in self._in_loop), parts, *sizes)
        return [
            Launch(gemm, grid, first, self._gemm_options, form),
            Launch(self._module.finish, rows, (parts, *rest, m, n), self._finish_options),
        ]

    def _descriptors(self, x: Tensor, weight: Tensor) -> tuple[object, object]:
        from triton.tools.tensor_descriptor import TensorDescriptor

        return (
            TensorDescriptor.from_tensor(x, [self.tile.m, self.tile.k]),
            TensorDescriptor.from_tensor(weight, [self.tile.n, self.tile.k]),
        )
