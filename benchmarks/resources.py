"""What only the benchmarks measure: cold caches, peak memory and the machine's ceilings."""

import functools
import re
from pathlib import Path

import torch

from fxprecision.kernels.timing import Run, capture, replay_time, wall_times, warm_time


def graph_times(run: Run, wall: float) -> dict[str, float]:
    """Microseconds a call under CUDA graph replay, with L2 warm and with it flushed.

    The cold time is that of a graph of one call, so it includes the launch of the graph.
    """
    flush = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    cold = replay_time(capture(run), flush.zero_, 9 if wall < 1e3 else 3)
    return {"warm_us": warm_time(run, wall), "cold_us": cold}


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
