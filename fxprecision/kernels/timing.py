"""Timing, on a GPU or a CPU: for tuning and for `fxprecision bench`."""

import statistics
import time
from collections.abc import Callable, Mapping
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


def replay_time(graph: torch.cuda.CUDAGraph, before: Run, repeats: int) -> float:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        before()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) * 1e3


def warm_time(run: Run, wall: float) -> float:
    calls, repeats = (20, 9) if wall < 1e3 else (1, 3)
    return replay_time(capture(run, calls), lambda: None, repeats) / calls


def device_times(
    runs: Mapping[Key, Run], device: torch.device, seconds: float = 0.005
) -> dict[Key, float]:
    """Microseconds a call: on a GPU under graph replay, where the host's cost hides nothing."""
    if device.type != "cuda":
        return wall_times(runs, "cpu", seconds)
    with torch.cuda.device(device):
        walls = wall_times(runs, "cuda", seconds)
        return {name: warm_time(run, walls[name]) for name, run in runs.items()}


def machine(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    name = torch.cpu.get_capabilities().get("cpu_name") or "CPU"
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"
