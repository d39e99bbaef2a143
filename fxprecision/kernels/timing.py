"""Timing and peak memory, on a GPU or a CPU: for tuning, `fxprecision bench` and benchmarks."""

import functools
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import torch

Run = Callable[[], object]
Key = TypeVar("Key")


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


def wall_times(runs: Mapping[Key, Run], device: str, seconds: float) -> dict[Key, float]:
    """Median microseconds a call, launch cost included. Rivals take turns, so drift hits all."""
    once = {name: _wall(run, device, 1) for name, run in runs.items()}
    calls = {name: max(1, min(200, int(2e3 / once[name]))) for name in runs}
    samples: dict[Key, list[float]] = {name: [] for name in runs}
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
    # In the default mode, a CUDA call from any other thread would break the capture.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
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


def _warm(run: Run, wall: float) -> float:
    calls, repeats = (20, 9) if wall < 1e3 else (1, 3)
    return _replayed(capture(run, calls), lambda: None, repeats) / calls


def graph_times(run: Run, wall: float) -> dict[str, float]:
    """Microseconds a call under CUDA graph replay, with L2 warm and with it flushed.

    The cold time is that of a graph of one call, so it includes the launch of the graph.
    """
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    cold = _replayed(capture(run), flush.zero_, 9 if wall < 1e3 else 3)
    return {"warm_us": _warm(run, wall), "cold_us": cold}


def device_times(
    runs: Mapping[Key, Run], device: torch.device, seconds: float = 0.005
) -> dict[Key, float]:
    """Microseconds a call: on a GPU under graph replay, where the host's cost hides nothing."""
    if device.type != "cuda":
        return wall_times(runs, "cpu", seconds)
    with torch.cuda.device(device):
        walls = wall_times(runs, "cuda", seconds)
        return {name: _warm(run, walls[name]) for name, run in runs.items()}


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
    """Measured memory bandwidth and matrix rate, per microsecond.

    A GPU copies and multiplies in bf16. A CPU reads, since its writes cost more, and uses fp32.
    """
    size, side = (1 << 30, 8192) if device == "cuda" else (1 << 28, 1024)
    source, matrix = torch.ones(size // 4, device=device), torch.randn(side, side, device=device)
    move: Run = source.sum
    if device == "cuda":
        move, matrix = functools.partial(torch.empty_like(source).copy_, source), matrix.bfloat16()
        size *= 2
    times = wall_times({"move": move, "mm": lambda: matrix @ matrix}, device, 0.1)
    return {"bytes_per_us": size / times["move"], "flops_per_us": 2 * side**3 / times["mm"]}


def machine(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    name = torch.cpu.get_capabilities().get("cpu_name") or "CPU"
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"
