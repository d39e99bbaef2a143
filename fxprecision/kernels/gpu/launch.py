"""Loading a generated module and launching its kernels."""

import functools
import hashlib
import linecache
import os
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxprecision.kernels import reference
from fxprecision.kernels.gpu import source, tiles
from fxprecision.kernels.gpu.cards import Card
from fxprecision.kernels.gpu.tiles import Tile
from fxprecision.kernels.problem import ALIGNMENT, Named, Problem, round_up
from fxprecision.kernels.tails.table import tail_named

_FORMS = 256  # of calls, remembered for each kernel
_IN_PLACE = ("into", "keep", "sums", "x_low")  # operands that are written, or laid out as x is
_REGISTERS = 65536  # of an NVIDIA multiprocessor


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int]
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def build(self) -> Any:
        """Return the binary that Triton's JIT has for these arguments; None if it interprets."""
        return self.kernel.warmup(*self.arguments, grid=self.grid, **self.options)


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


def _padded(x: Tensor, unit: int | None) -> Tensor:
    """Return x, or a copy that goes on in zeros to the next boundary of its contiguous axis."""
    if unit is None or (x.shape[unit] % ALIGNMENT == 0 == x.stride(1 - unit) % ALIGNMENT):
        return x
    rows = x if unit else x.T
    copy = rows.new_zeros((rows.shape[0], round_up(rows.shape[1], ALIGNMENT)))[:, : rows.shape[1]]
    return copy.copy_(rows) if unit else copy.copy_(rows).T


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

    def __init__(self, problem: Problem, tile: Tile, card: Card) -> None:
        self.problem, self.tile, self._card = problem, tile, card
        self.name = f"Triton, {tile}"
        self._tail = tail_named(problem.tail)
        self._module = load(source.generate(problem, tile, card))
        self._two = tiles.needs_finish(problem, tile)
        self._width = tiles.finish_width(problem)
        self._in_loop = source.loop_operands(problem)
        # Contraction into FMAs depends on a tile's code, and so would the bits.
        options: dict[str, Any] = {"enable_fp_fusion": not problem.spec.batch_invariant}
        self._gemm_options = {**options, "num_warps": tile.warps, "num_stages": tile.stages}
        if card.generation() and (not self._tail.splits or card.name == "sm_100"):
            # Unless told its true limit, ptxas spills a little to fit one more program.
            self._gemm_options["maxnreg"] = min(255, _REGISTERS // (tile.warps * card.lanes))
        warps = tiles.finish_warps(problem, card)
        self._finish_options = {**options, "num_warps": warps, "num_stages": 1}
        if card.dependent_launch and self._two:
            self._finish_options["launch_pdl"] = True
        self._launchers: dict[tuple[Any, ...], list[Callable[..., Any]]] = {}

    def __call__(self, x: Tensor, weight: Tensor, named: Named) -> Any:
        if x.is_cuda and x.get_device() != torch.cuda.current_device():
            with torch.cuda.device(x.device):
                return self(x, weight, named)
        launches, results = self.prepare(x, weight, named)
        form = (x.shape, x.stride(), weight.stride())  # the problem fixes the rest
        if (launchers := self._launchers.get(form)) is None:
            if len(self._launchers) >= _FORMS:
                self._launchers.clear()
            launchers = self._launchers[form] = [self._launcher(each) for each in launches]
        for launcher, each in zip(launchers, launches, strict=True):
            launcher(*each.arguments)
        return self._tail.result(self.problem.spec, results, named, self.problem.n)

    def _launcher(self, launch: Launch) -> Callable[..., Any]:
        """Go straight to the binary: the JIT's search for it costs more than a launch.

        AMD's JIT also specialises on the size of each storage, and so is asked every time.
        """
        if self._card.generation() and (binary := launch.build()) is not None:
            return binary[(*launch.grid, 1)]
        through_the_jit = functools.partial(launch.kernel[launch.grid], **launch.options)
        if os.environ.get("TRITON_INTERPRET") != "1":
            return through_the_jit
        from fxprecision.kernels.gpu import interpreter

        return interpreter.corrected()(through_the_jit)

    def prepare(
        self, x: Tensor, weight: Tensor, named: Named
    ) -> tuple[list[Launch], dict[str, Tensor]]:
        """Allocate the results, and return them with the launches that will fill them."""
        problem, tile, tail = self.problem, self.tile, self._tail
        (m, k), n = x.shape, weight.shape[0]
        given = {
            name: named[name] if name in _IN_PLACE else _plain(named[name])
            for name, _ in problem.operands
        }
        rows = (m, 1 if tail.routes else -(-n // self._width))
        if tile.family == "given":
            results = tail.allocate(problem.spec, x, n)
            arguments = (*given.values(), *results.values(), m, n)
            return [Launch(self._module.finish, rows, arguments, self._finish_options)], results
        down = -(-m // tile.m)
        grid = (down * -(-n // tile.n), tile.splits)
        if tail.sweeps:
            grid = (tiles.sweep_parts(problem, tile, m, self._card), down)
        results = tail.allocate(problem.spec, x, n, grid[0])
        if tile.family == "dot" and not tile.tma and not tail.comes_padded(x):
            x = _padded(x, problem.x_layout.unit)
        sizes = (m, n, k, *x.stride(), *weight.stride())
        operands = self._descriptors(x, weight) if tile.tma else (x, weight)
        gemm, rest = self._module.gemm, (*given.values(), *results.values())
        if not self._two:
            return [Launch(gemm, grid, (*operands, *rest, *sizes), self._gemm_options)], results
        parts = x.new_empty((tile.splits, m, n), dtype=torch.float32)
        first = (*operands, *(given[name] for name in self._in_loop), parts, *sizes)
        return [
            Launch(gemm, grid, first, self._gemm_options),
            Launch(self._module.finish, rows, (parts, *rest, m, n), self._finish_options),
        ], results

    def _descriptors(self, x: Tensor, weight: Tensor) -> tuple[Any, Any]:
        from triton.tools.tensor_descriptor import TensorDescriptor

        return (
            TensorDescriptor.from_tensor(x, [self.tile.m, self.tile.k]),
            TensorDescriptor.from_tensor(weight, [self.tile.n, self.tile.k]),
        )


class VendorKernel:
    """`torch.mm(out_dtype=)`, then the epilogue in torch ops."""

    tile, name = tiles.VENDOR, str(tiles.VENDOR)

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def __call__(self, x: Tensor, weight: Tensor, named: Named) -> Tensor:
        with torch.autocast("cuda", enabled=False):
            sums = torch.mm(x, weight.T, out_dtype=torch.float32)
        return reference.logits(self.problem.spec, sums, **named)


def build(problem: Problem, tile: Tile, card: Card) -> TritonKernel | VendorKernel:
    return VendorKernel(problem) if tile == tiles.VENDOR else TritonKernel(problem, tile, card)
