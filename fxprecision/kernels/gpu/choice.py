"""Which tile serves a problem on this GPU, built and checked."""

import functools
import logging
from typing import Any

import torch
from torch import Tensor

from fxprecision.kernels.gpu import cards, launch, selfcheck, tiles, tuning
from fxprecision.kernels.gpu.tiles import Tile
from fxprecision.kernels.problem import Named, Problem

_log = logging.getLogger(__name__)


def vendor_is_exact(x: Tensor) -> bool:
    """A global flag can make the vendor GEMM sum fp16 operands in fp16."""
    lax = x.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    return x.is_cuda and not lax


def kernel_for(problem: Problem, x: Tensor, weight: Tensor, named: Named, retune: bool) -> Any:
    """Return the kernel. Tiles are timed if `retune`, or under `autotune` if none ever were."""
    device, card = x.device, cards.card_of(x.device)
    options = tiles.candidates(problem, card)
    options = [tile for tile in options if tile != tiles.VENDOR or vendor_is_exact(x)]

    def checked(tile: Tile) -> Any:
        kernel = launch.build(problem, tile, card)
        selfcheck.check(kernel, x, weight, named)
        _log.debug("%s: %s", problem, tile)
        return kernel

    tuned = None if retune else tuning.remembered(problem, device, options)
    first = tuned or tuning.untimed(problem, device, options)
    working = {first: checked(first)}
    if tuned or not (retune or problem.spec.autotune) or len(options) == 1:
        return working[first]
    for tile in tuning.open_to_timing(problem, device, options):
        try:
            working[tile] = working.get(tile) or checked(tile)
        except Exception:  # a rival that does not build or is wrong simply does not compete
            _log.debug("dropped %s for %s", tile, problem, exc_info=True)
    spare = {name: t.clone() if name == "into" else t for name, t in named.items()}
    runs: Any = {tile: functools.partial(k, x, weight, spare) for tile, k in working.items()}
    return working[tuning.tune(problem, device, runs)]
