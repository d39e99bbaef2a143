"""Which tile serves a problem on this GPU, built and checked."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fxprecision.kernels.gpu import cublas, hardware, launch, selfcheck, tiles, tuning
from fxprecision.kernels.gpu.cublas import GpuKernel
from fxprecision.kernels.gpu.hardware import Gpu
from fxprecision.kernels.gpu.tiles import Tile
from fxprecision.kernels.problem import Kernel, Named, Problem

Operands = tuple[Tensor, Tensor, Named]
_log = logging.getLogger(__name__)


class Capturing(Exception):
    """A kernel cannot be checked or timed now, since that waits for the GPU."""


def build(problem: Problem, tile: Tile, gpu: Gpu) -> GpuKernel:
    """Return the kernel of one tile, not yet checked."""
    if tile == tiles.CUBLAS:
        return cublas.CublasKernel(problem, gpu)
    return launch.TritonKernel(problem, tile, gpu)


def _identity(problem: Problem, tile: Tile) -> tuple[Problem, Tile]:
    """Return a key that is equal for buckets which can share one kernel and its check."""
    if tile == tiles.CUBLAS and not problem.spec.has_coarse_gradient():
        return problem, tile  # cuBLAS picks its algorithm by the size, and the error goes with it
    span = 0 if problem.sums_tokens() else tile.span
    return problem.with_tokens(0), dataclasses.replace(tile, span=span)


class Chooser:
    """The choice for one problem. `checked` are the kernels that this device already uses."""

    def __init__(
        self, problem: Problem, device: torch.device, with_cublas: bool, checked: Iterable[Kernel]
    ) -> None:
        self._problem, self._device, self._gpu = problem, device, hardware.gpu_of(device)
        self._with_cublas = with_cublas
        own = (kernel for kernel in checked if isinstance(kernel, GpuKernel))
        self._checked = {_identity(kernel.problem, kernel.tile): kernel for kernel in own}

    def kernel(self, operands: Operands | None, retune: bool) -> GpuKernel:
        """Return the kernel. Tiles are timed if `retune`, or under `autotune` if none ever were.

        Timing uses the caller's `operands`, or seeded ones of the same sizes.
        """
        problem, device = self._problem, self._device
        options = tiles.candidates(problem, self._gpu)
        options = [tile for tile in options if tile != tiles.CUBLAS or self._with_cublas]
        tuned = [] if retune else tuning.remembered(problem, device, options)
        tile, kernel = self._first_of([*tuned, *tuning.untimed(problem, device, options)])
        if tuned or not (retune or problem.spec.autotune) or len(options) == 1:
            return kernel
        return self._fastest({tile: kernel}, options, operands)

    def _first_of(self, ranking: list[Tile]) -> tuple[Tile, GpuKernel]:
        """Return the first tile of `ranking` that may run, and its kernel.

        cuBLAS gives way where it misses its bound. A fault of our own kernel is raised.
        """
        if ranking[0] == tiles.CUBLAS and (kernel := self._tried(tiles.CUBLAS)):
            return tiles.CUBLAS, kernel
        tile = next(tile for tile in ranking if tile != tiles.CUBLAS)
        return tile, self._ready(tile)

    def _fastest(
        self, working: dict[Tile, GpuKernel], options: list[Tile], operands: Operands | None
    ) -> GpuKernel:
        problem, device = self._problem, self._device
        self._refuse_in_capture()
        for tile in tuning.open_to_timing(problem, device, options):
            if kernel := self._tried(tile):
                working[tile] = kernel
        sizes = (problem.m, problem.n, problem.k)
        x, weight, named = operands or selfcheck.operands_for(problem, device, *sizes)
        spare = {name: t.clone() if name == "into" else t for name, t in named.items()}
        runs: dict[Tile, Callable[[], object]] = {
            tile: functools.partial(k, x, weight, spare) for tile, k in working.items()
        }
        return working[tuning.tune(problem, device, runs)]

    def _tried(self, tile: Tile) -> GpuKernel | None:
        """Return a tile's kernel, or None if it does not build or is not exact enough."""
        try:
            return self._ready(tile)
        except Exception:
            _log.debug("dropped %s for %s", tile, self._problem, exc_info=True)
            return None

    def _ready(self, tile: Tile) -> GpuKernel:
        identity = _identity(self._problem, tile)
        if identity not in self._checked:
            self._refuse_in_capture()
            kernel = build(self._problem, tile, self._gpu)
            selfcheck.check(kernel, self._device)
            _log.debug("%s: %s", self._problem, tile)
            self._checked[identity] = kernel
        return self._checked[identity]

    def _refuse_in_capture(self) -> None:
        if hardware.is_capturing(self._device):
            raise Capturing(
                "a first use fell inside a CUDA graph capture; run the model once and call "
                "fxprecision.warm_up() before it"
            )
