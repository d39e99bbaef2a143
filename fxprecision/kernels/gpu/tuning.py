"""Timing candidate tiles once for each problem, and remembering the winner on disk."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from fxprecision import __version__
from fxprecision.kernels import cache
from fxprecision.kernels.gpu.tiles import Problem, Tile

_log = logging.getLogger(__name__)


def _path(problem: Problem, device: torch.device) -> Path:
    import triton

    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    shape = dataclasses.replace(problem, spec=problem.spec.replace(policy=""))
    key = repr((shape, card, __version__, torch.__version__, triton.__version__))
    return cache.directory() / f"tile-{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


def remembered(problem: Problem, device: torch.device, candidates: list[Tile]) -> Tile | None:
    """Return the stored winner. A file that names no candidate is damaged, and counts as absent."""
    try:
        stored = json.loads(_path(problem, device).read_bytes())
    except (OSError, ValueError):
        return None
    return next((tile for tile in candidates if dataclasses.asdict(tile) == stored), None)


def tune(problem: Problem, device: torch.device, runs: dict[Tile, Callable[[], object]]) -> Tile:
    """Time each of `runs`, then store and return the fastest tile."""
    times = {tile: _milliseconds(run, device) for tile, run in runs.items()}
    best = min(times, key=times.__getitem__)
    _log.debug("tuned %s: %s", problem, {str(tile): ms for tile, ms in times.items()})
    with contextlib.suppress(OSError):  # an unwritable cache costs time, not correctness
        cache.write(_path(problem, device), json.dumps(dataclasses.asdict(best)).encode())
    return best


def _milliseconds(run: Callable[[], object], device: torch.device) -> float:
    if device.type == "cuda":
        from triton.testing import do_bench

        with torch.cuda.device(device):
            return do_bench(run, warmup=5, rep=25, return_mode="median")
    times = []
    for _ in range(2):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3
