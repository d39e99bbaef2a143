"""Tables of timed tiles: one that the package ships for a GPU, and one that the user made.

A table maps a problem's key to its tiles, fastest first. A key ends in the kernels' generation.
"""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Callable
from pathlib import Path

import torch

from fxprecision.aliases import Json
from fxprecision.ir.spec import MAX_EXPERTS
from fxprecision.kernels import cache, timing
from fxprecision.kernels.gpu.tiles import Tile
from fxprecision.kernels.problem import Problem

SHIPPED = Path(__file__).with_name("tables")
# New entries get the first. Replace them all when a tile comes to mean other code; a change that
# leaves the kernels as they are must not cost users their tables.
_GENERATIONS = ("292e46b57da9", "8285d8cf9b6e", "dbf2480d582f")


def key_of(problem: Problem) -> str:
    """Name what decides a GEMM's speed. Every route to one site gets the same key."""
    spec, dtypes = problem.spec, (problem.x_dtype, problem.w_dtype, *problem.operand_dtypes())
    words = [
        f"{problem.tail} {problem.m}x{problem.n}x{problem.k}",
        *(str(dtype).removeprefix("torch.") for dtype in dtypes),
        f"terms={spec.fp32_terms + problem.has('x_low')}",
        f"units={problem.x_layout.unit},{problem.w_layout.unit}",
        *["invariant"] * spec.batch_invariant,
        _GENERATIONS[0],
    ]
    return " ".join(words)


def table_name(device: torch.device) -> str:
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    return re.sub(r"\W+", "-", gpu).strip("-").lower() + ".json"


def own_table(device: torch.device) -> Path:
    return cache.directory() / f"tiles-{table_name(device)}"


def _read(path: Path) -> Json:
    """Return a table of tiles. A missing or damaged one counts as empty."""
    try:
        table = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return table if isinstance(table, dict) else {}


def _entry(path: Path, key: str) -> object:
    table, stem = _read(path), key.removesuffix(_GENERATIONS[0])
    keys = (stem + generation for generation in _GENERATIONS)
    return next((table[each] for each in keys if each in table), None)


def _ranking(path: Path, problem: Problem, allowed: list[Tile]) -> list[Tile]:
    """Return those of `allowed` that the table has timed, fastest first."""
    entries, known = _entry(path, key_of(problem)), [dataclasses.asdict(t) for t in allowed]
    entries = entries if isinstance(entries, list) else []
    return [allowed[known.index(entry)] for entry in entries if entry in known]


def untimed(problem: Problem, device: torch.device, candidates: list[Tile]) -> list[Tile]:
    """Return the candidates in an order that is the same on every machine with this GPU."""
    return [*_ranking(SHIPPED / table_name(device), problem, candidates), *candidates]


def _has_peers() -> bool:
    dist = torch.distributed
    joined = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return joined or os.environ.get("WORLD_SIZE", "1") not in ("", "1")


def open_to_timing(problem: Problem, device: torch.device, candidates: list[Tile]) -> list[Tile]:
    """Return the candidates that timing may choose among.

    Ranks that replicate a router must agree in every bit, and their timings may differ. So they get
    only tiles that add in one order.
    """
    if not _has_peers() or not problem.spec.may_be_a_router(problem.n):
        return candidates
    order = untimed(problem, device, candidates)[0].order()
    return [tile for tile in candidates if tile.order() == order]


def remembered(problem: Problem, device: torch.device, candidates: list[Tile]) -> list[Tile]:
    """Return the tiles that the user has timed, fastest first."""
    with contextlib.suppress(OSError):
        return _ranking(own_table(device), problem, open_to_timing(problem, device, candidates))
    return []


def store(device: torch.device, key: str, value: object) -> None:
    path = own_table(device)
    table = {k: v for k, v in _read(path).items() if k.endswith(_GENERATIONS)} | {key: value}
    lines = (f" {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(table.items()))
    cache.write(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def tune(problem: Problem, device: torch.device, runs: dict[Tile, Callable[[], object]]) -> Tile:
    """Time each of `runs`, store their ranking and return the fastest tile."""
    times = timing.device_times(runs, device)
    ranking = sorted(times, key=times.__getitem__)
    with contextlib.suppress(OSError):  # an unwritable cache costs time, not correctness
        store(device, key_of(problem), [dataclasses.asdict(tile) for tile in ranking])
    return ranking[0]


def note_gain(problem: Problem, device: torch.device, gain: float) -> None:
    """Store our speed as a multiple of `torch.mm(out_dtype=)`'s, for engines that have a choice."""
    store(device, f"gain {key_of(problem)}", gain)


def beats_cublas(problem: Problem, device: torch.device) -> bool:
    """Whether tuning found our kernel the faster. Ranks heed only the shipped table."""
    paths = [SHIPPED / table_name(device)]
    with contextlib.suppress(OSError):
        paths[:0] = [] if _has_peers() and problem.n <= MAX_EXPERTS else [own_table(device)]
    gains = [_entry(path, f"gain {key_of(problem)}") for path in paths]
    return next((gain > 1 for gain in gains if isinstance(gain, float)), False)
