"""Time heads, routers, log-probs and scans on this machine's CPU, and judge the targets."""

import argparse
import sys
from pathlib import Path

from benchmarks import contests, runner, scans
from benchmarks.contests import HALF_IGNORED, INVARIANT, LOSS, OURS, PER_TOKEN
from benchmarks.runner import Job, Target, gain_over, rows_of, speed
from benchmarks.shapes import MOE_MODELS, TOKENS, Model
from fxprecision.kernels.cpu import build

_UPCAST, _MIB = "upcast, Inductor", 1 << 20
_HEAD = Model("49152x1024", hidden=1024, vocabulary=49152)
_LOSS = Model("32000x1024", hidden=1024, vocabulary=32000)
_LONG = Model("151936x128", hidden=128, vocabulary=151936)
_HEAD_RIVALS = (OURS, INVARIANT, _UPCAST, "bf16, eager")

JOBS = {
    "head": [Job(contests.heads, _HEAD, (1, 4, 16, 128, 512), _HEAD_RIVALS, seconds=4)],
    "routers": [Job(contests.routers, model, TOKENS, (OURS, _UPCAST), 0.5) for model in MOE_MODELS],
    "log-probs": [Job(contests.losses, _LONG, (4096,), (OURS, _UPCAST))],
    "loss": [Job(contests.losses, _LOSS, (1024,), (OURS, _UPCAST), seconds=8)],
    "scans": [Job(scans.contests, layer, (1, 16, 1024), seconds=2) for layer in scans.LAYERS],
}
TARGETS = [
    scans.TARGETS[0],
    *(
        Target(
            f"head, M={m}: {gain}x the upcast under Inductor",
            rows_of("head", m, m),
            gain_over(_UPCAST),
            gain,
        )
        for m, gain in ((1, 10), (4, 3.5), (16, 3), (128, 1.5))
    ),
    Target(
        "head, 1-128 tokens: 85% of the limit",
        rows_of("head", high=128),
        lambda r: r["floor_us"] / speed(r, OURS),
        0.85,
    ),
    *(
        Target(
            f"{work}, K=1024: {gain}x the upcast under Inductor",
            rows_of(work, high=1024),
            gain_over(_UPCAST),
            gain,
        )
        for work, gain in ((LOSS, 1.2), (HALF_IGNORED, 2))
    ),
    Target("head: no slower than bf16 F.linear", rows_of("head"), gain_over("bf16, eager"), 1),
    Target(
        "head: under 64 MiB beyond its output",
        rows_of("head"),
        lambda r: (
            max(0, r["rivals"][OURS]["peak_bytes"] - 4 * r["tokens"] * _HEAD.vocabulary) / _MIB
        ),
        most=64,
    ),
    Target(
        "whole router: no slower than the upcast under Inductor",
        rows_of("router"),
        gain_over(_UPCAST),
        1,
    ),
    Target(
        "log_probs, K=128: no slower than the upcast under Inductor",
        rows_of(PER_TOKEN, 4096),
        gain_over(_UPCAST),
        1,
    ),
    Target(
        "log_probs, K=128: under 256 MiB",
        rows_of(PER_TOKEN, 4096),
        lambda r: r["rivals"][OURS]["peak_bytes"] / _MIB,
        most=256,
    ),
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(JOBS), action="append")
    parser.add_argument(
        "--output", type=Path, default=Path("cpu_check"), help="writes OUTPUT.json and .md"
    )
    parser.add_argument(
        "--plain", action="store_true", help="build our kernel without x86's bf16 instructions"
    )
    arguments = parser.parse_args()
    if arguments.plain:
        build.TARGET += " -mno-amx-bf16 -mno-avx512bf16"
    jobs = [job for name in arguments.only or JOBS for job in JOBS[name]]
    results = runner.Results(TARGETS, "cpu", arguments.output)
    for job in jobs:
        results.time(job)
    return results.conclude()


if __name__ == "__main__":
    sys.exit(main())
