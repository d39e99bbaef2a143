"""Test the kernels on this machine's GPU, time them, and judge the targets. Needs no network.

Without a GPU the same code runs on small CPU sizes, which tests the code and measures no target.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib.util
import multiprocessing
import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import body, contests, gpu_tests, ranks, runner, scans, vllm_speed, whole_model
from benchmarks.contests import INVARIANT, LOSS, NARROW, OURS, PER_TOKEN
from benchmarks.rivals import FUSED_TOP_K
from benchmarks.runner import Job, Row, Target, gain_over, rows_of, speed
from benchmarks.shapes import MODELS, MOE_MODELS, TOKENS, Model
from fxprecision.audit import bench
from fxprecision.ir.spec import Spec
from fxprecision.kernels.gpu import tuning

_MM = "mm(out_dtype=)"


def _ratio(figure: str, rival: str, ours: str = OURS) -> Callable[[Row], float]:
    return lambda row: row["rivals"][ours][figure] / row["rivals"][rival][figure]


def _error(row: Row) -> float:
    """The error as a share of its bound, which is wider for a head on cuBLAS."""
    lenient = "cuBLAS" in row["rivals"][OURS]["kernel"] and row["work"] == "head"
    return row["rivals"][OURS]["error"] / (2e-5 if lenient else 2e-6)


_BF16, _BIG_FP32 = "bf16, Inductor", rows_of("router GEMM", 4096, weight="fp32")
TARGETS = [
    *(
        Target(
            f"{work}: bitwise within 1.25x of bf16",
            rows_of(work),
            lambda r: 1 / gain_over(whole_model.PLAIN)(r),
            most=1.25,
        )
        for work in (whole_model.EAGER, whole_model.GRAPHED)
    ),
    *(
        Target(
            f"{work}: bitwise within 1.1x of bf16 under stock Inductor",
            rows_of(work),
            lambda r: 1 / gain_over(whole_model.PLAIN)(r),
            most=1.1,
        )
        for work in (whole_model.DECODING, whole_model.TRAINING)
    ),
    *scans.TARGETS,
    ranks.TARGET,
    vllm_speed.TARGET,
    Target(
        "every result within its error bound", lambda r: INVARIANT in r["rivals"], _error, most=1
    ),
    Target(
        "whole router, 1-16 tokens: 3x the upcast under Inductor",
        rows_of("router", high=16),
        gain_over("upcast, Inductor"),
        3,
    ),
    Target(
        "whole router, 1-16 tokens: 1.5x bf16 under Inductor",
        rows_of("router", high=16),
        gain_over("bf16, Inductor"),
        1.5,
    ),
    Target(
        f"whole router, bf16 weight: never behind {FUSED_TOP_K}",
        rows_of("router", weight="bf16"),
        gain_over(FUSED_TOP_K),
        1,
    ),
    Target(
        "router GEMM, fp32 weight, 4096+ tokens: 3.5x fp32 F.linear",
        _BIG_FP32,
        gain_over("fp32 F.linear"),
        3.5,
    ),
    Target(
        "router GEMM, fp32 weight, 4096+ tokens: no more error",
        _BIG_FP32,
        _ratio("error", "fp32 F.linear"),
        most=1,
    ),
    Target(
        f"router GEMM, bf16 weight, 1-16 tokens: faster than {_MM}",
        rows_of("router GEMM", high=16, weight="bf16"),
        gain_over(_MM),
        1,
    ),
    Target(
        f"router GEMM, bf16 weight, more tokens: within 1.15x of {_MM}",
        rows_of("router GEMM", 17, weight="bf16"),
        lambda r: 1 / gain_over(_MM)(r),
        most=1.15,
    ),
    Target(
        "head, 1-64 tokens: 90% of measured bandwidth",
        rows_of("head", high=64),
        lambda r: r["memory_floor_us"] / speed(r, OURS),
        0.9,
    ),
    Target(
        "head, 1-64 tokens: 4x the upcast", rows_of("head", high=64), gain_over("upcast, eager"), 4
    ),
    Target(
        f"head, 1-64 tokens: never behind {_MM} and its epilogue",
        rows_of("head", high=64),
        gain_over(_MM),
        1,
    ),
    Target(
        "batch invariance: within 1.3x of the default",
        lambda r: INVARIANT in r["rivals"],
        gain_over(INVARIANT),
        most=1.3,
    ),
    Target(
        "head forward and backward: 5x the upcast",
        rows_of("head and backward"),
        gain_over("upcast, eager"),
        5,
    ),
    Target(
        "the body's kernels: within 1.25x of cuBLAS and of torch's own",
        lambda r: body.TORCH in r["rivals"],
        lambda r: 1 / gain_over(body.TORCH)(r),
        most=1.25,
    ),
    *(
        target
        for name, work, ours, most in (
            ("scalar loss, bf16 gradients", LOSS, NARROW, 1),
            ("log_probs, bf16 gradients", PER_TOKEN, NARROW, 1.4),
            ("log_probs, fp32 gradients", PER_TOKEN, OURS, 2),
        )
        for target in (
            Target(
                f"{name}: within {most}x of bf16 cross-entropy under Inductor",
                rows_of(work),
                _ratio("wall_us", _BF16, ours),
                most=most,
            ),
            Target(
                f"{name}: a quarter of its memory",
                rows_of(work),
                _ratio("peak_bytes", _BF16, ours),
                most=0.25,
            ),
        )
    ),
]


def gpu_jobs() -> list[Job]:
    """Most important first, since the deadline cuts from the end."""
    qwen, few, many = MODELS[3], TOKENS[:4], TOKENS[4:]
    slow_head = (OURS, INVARIANT, "bf16, eager", _MM)  # the upcast takes seconds at these sizes
    return [
        *(Job(contests.routers, model, TOKENS) for model in MOE_MODELS[:1]),
        Job(contests.decode_step, qwen, (1,)),
        Job(contests.losses, qwen, (16384,)),
        Job(contests.trained_heads, qwen, (16384,)),
        *(Job(body.contests, layer, body.TOKENS) for layer in body.LAYERS[:3]),
        *(Job(scans.contests, layer, (1, 64, 4096)) for layer in scans.LAYERS),
        *(Job(contests.heads, model, few) for model in MODELS),
        *(Job(contests.router_gemms, model, TOKENS) for model in MOE_MODELS),
        *(Job(contests.routers, model, TOKENS) for model in MOE_MODELS[1:]),
        *(Job(contests.heads, model, many, slow_head) for model in MODELS),
    ]


def cpu_jobs() -> list[Job]:
    small = dataclasses.replace(MODELS[8], name="small", hidden=128, vocabulary=1000)
    kinds: tuple[Any, ...] = (
        contests.routers,
        contests.router_gemms,
        contests.heads,
        contests.losses,
    )
    kinds += (contests.trained_heads,)
    return [
        *(Job(kind, small, (4,)) for kind in kinds),
        Job(contests.decode_step, small, (1,)),
        Job(body.contests, body.Layer("small", 64, 2, 1, 32, 4, 2, 32), (16,)),
        *(Job(scans.contests, s._replace(groups=1, heads=2), (2, 256)) for s in scans.LAYERS),
    ]


def _warm(index: int) -> None:
    """Fill Triton's and Inductor's caches for one job, from a process of its own."""
    for contest in runner.contests_of(gpu_jobs()[index], "cuda"):
        for run in contest.runs.values():
            with contextlib.suppress(Exception):  # the timed run will report it
                run()


def _warm_all(jobs: list[Job], results: runner.Results, until: float) -> None:
    """Compiling takes far longer than timing, so it is shared among the cores first."""
    heavy = (contests.losses, contests.trained_heads, contests.heads)
    light = [
        i for i, job in enumerate(jobs) if job.contests not in heavy and results.is_due(job.title())
    ]
    light.sort(key=lambda i: jobs[i].contests is contests.router_gemms)
    with (
        mock.patch.dict(os.environ, TORCHINDUCTOR_COMPILE_THREADS="1"),  # read as torch loads
        multiprocessing.get_context("spawn").Pool(min(14, os.cpu_count() or 1)) as pool,
    ):
        pool.map_async(_warm, light, chunksize=1).wait(max(0, until - time.monotonic()))


def tune(
    models: Sequence[Model], tokens: Sequence[int], device: str, output: Path, until: float
) -> None:
    """Tune the routers and heads of `models`, and write the GPU's table beside `output`."""
    place, bf16, kernel = bench.device_for(device, "auto"), torch.bfloat16, "auto"
    if device != "cuda":
        kernel = "triton"
    for model in models:
        head = Spec(steps=model.head_steps(), role="lm_head", kernel=kernel)
        shapes = [bench.Shape(head, (model.vocabulary, model.hidden), bf16, bf16, ())]
        for routing in (None, model.routing()) if model.experts else ():
            spec = Spec(routing=routing, role="router", kernel=kernel)
            shapes.append(bench.Shape(spec, (model.experts, model.hidden), bf16, bf16, ()))
        for shape in shapes:
            if time.monotonic() < until:
                list(bench.measure(shape, tokens, place, tune=True))
    if tuning.own_table(place).exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        table = shutil.copy(tuning.own_table(place), output.with_name(tuning.table_name(place)))
        print(f"wrote {table}; to ship it, put it in fxprecision/kernels/gpu/tables/")


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(os.environ.get("OUT", "."), "gpu_check")
    parser.add_argument("--output", type=Path, default=default, help="writes OUTPUT.json and .md")
    parser.add_argument("--minutes", type=float, default=7.0, help="start no timing after this")
    parser.add_argument("--tune-minutes", type=float, default=1.5, help="for the table of tiles")
    parser.add_argument("--only", default="", help="a regular expression for the steps' titles")
    parser.add_argument("--resume", type=Path, help="a run's JSON file: skip what it finished")
    arguments = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    device, deadline = "cuda" if on_gpu else "cpu", start + arguments.minutes * 60
    print(torch.cuda.get_device_name() if on_gpu else "No GPU: small sizes on the CPU.", flush=True)
    targets = TARGETS if on_gpu else [t._replace(applies=lambda _: False) for t in TARGETS]
    results = runner.Results(targets, device, arguments.output, arguments.only, arguments.resume)

    def check(*tests: Callable[[str], None]) -> None:
        for test in tests:
            results.step(test.__name__, functools.partial(gpu_tests.run, test, device))

    check(whole_model.a_whole_model_decodes_with_a_trainers_bits)
    sizes, tokens = (whole_model.LARGE, (1, 32, 2048)) if on_gpu else (whole_model.SMALL, (1,))
    results.time(Job(whole_model.contests, sizes, tokens), deadline)
    results.time(Job(whole_model.compiled_contests, sizes, (8, 2048 if on_gpu else 256)), deadline)
    for count in (n for n in (2, 4, 8) if n <= torch.cuda.device_count()):
        for name, layer in ranks.MODELS.items():
            rows = ranks.measure(name, layer, count, device, [*range(len(ranks.CASES))], 5)
            results.collect(f"{name} on {count} ranks", rows, deadline)
    if on_gpu and importlib.util.find_spec("vllm"):
        results.collect(
            "vLLM", vllm_speed.rows_on(whole_model.config_of(whole_model.LARGE)), deadline
        )
    check(*gpu_tests.ANY_DEVICE, *gpu_tests.CUDA_ONLY * on_gpu)
    jobs = gpu_jobs() if on_gpu else cpu_jobs()
    if on_gpu:
        torch.cuda.empty_cache()
        _warm_all(jobs, results, (time.monotonic() + deadline) / 2)
    for job in jobs:
        results.time(job, deadline)
    if on_gpu:
        until = deadline + arguments.tune_minutes * 60
        results.step("tuning", lambda: tune(MODELS, (64,), device, arguments.output, until), until)
        check(gpu_tests.a_first_use_during_capture_is_right_and_warns)
    return results.conclude()


if __name__ == "__main__":
    sys.exit(main())
