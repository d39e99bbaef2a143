"""Timing and peak memory, on a GPU or a CPU."""

import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

Run = Callable[[], object]


def _synchronise(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def _wall(run: Run, device: str, calls: int) -> float:
    _synchronise(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    _synchronise(device)
    return (time.perf_counter() - start) / calls * 1e6


def wall_times(runs: dict[str, Run], device: str, seconds: float) -> dict[str, float]:
    """Median microseconds a call, launch cost included. Rivals take turns, so drift hits all."""
    once = {name: _wall(run, device, 1) for name, run in runs.items()}
    calls = {name: max(1, min(200, int(2e3 / once[name]))) for name in runs}
    samples: dict[str, list[float]] = {name: [] for name in runs}
    stop, rounds = time.perf_counter() + seconds * len(runs), 0
    while rounds < 3 or time.perf_counter() < stop:
        for name, run in runs.items():
            samples[name].append(_wall(run, device, calls[name]))
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def capture(run: Run, calls: int = 1) -> torch.cuda.CUDAGraph:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        for _ in range(calls):
            run()
    return graph


def _replayed(graph: torch.cuda.CUDAGraph, before: Run, repeats: int) -> float:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        before()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) * 1e3


def graph_times(run: Run, wall: float) -> dict[str, float]:
    """Microseconds a call under CUDA graph replay, with L2 warm and with it flushed.

    The cold time is that of a graph of one call, so it includes the launch of the graph.
    """
    calls, repeats = (20, 9) if wall < 1e3 else (1, 3)
    warm = _replayed(capture(run, calls), lambda: None, repeats) / calls
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    return {"warm_us": warm, "cold_us": _replayed(capture(run), flush.zero_, repeats)}


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found.group(1)) * 1024 if found else 0


def peak_bytes(run: Run, device: str) -> int | None:
    """How far one call raises memory use, its result included; None where that cannot be read."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
        before = _resident("VmRSS")
        run()
        return _resident("VmHWM") - before
    except OSError:
        return None


def ceilings(device: str) -> dict[str, float]:
    """Measured memory bandwidth and matrix rate (bf16, or fp32 on a CPU), per microsecond."""
    size, side = (1 << 30, 8192) if device == "cuda" else (1 << 26, 1024)
    source = torch.randn(size // 4, device=device)
    target, matrix = torch.empty_like(source), torch.randn(side, side, device=device)
    matrix = matrix.bfloat16() if device == "cuda" else matrix
    runs: dict[str, Run] = {"copy": lambda: target.copy_(source), "mm": lambda: matrix @ matrix}
    times = wall_times(runs, device, 0.1)
    return {"bytes_per_us": 2 * size / times["copy"], "flops_per_us": 2 * side**3 / times["mm"]}
