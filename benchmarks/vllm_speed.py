"""vLLM under `bitwise` against vLLM's own model, in turns: tokens a second, and a step's work.

Run it where vLLM is installed; `make bench-vllm BENCH=vllm_speed` uses the tests' CPU build. A
batch's requests share all but the last block of their prompt, so that a CPU can prefill it.
"""

import argparse
import functools
import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from tabulate import tabulate
from torch.profiler import ProfilerActivity, profile, record_function

from benchmarks.contests import OURS
from benchmarks.real_model import GRANITE
from benchmarks.runner import Row, Target, gain_over
from fxprecision.aliases import Json, PreTrainedConfig
from fxprecision.patching import wrapped

LEAST = 0.95  # the target, as a share of vLLM's own tokens a second
CASES = [(batch, context) for context in (128, 4096) for batch in (1, 8, 64)]
_SYNCS = (
    "aten::_local_scalar_dense",
    "aten::nonzero",
    "cudaStreamSynchronize",
    "cudaDeviceSynchronize",
)
_MODEL, STOCK = "the model", "vLLM's own model"
TARGET = Target(
    f"in vLLM: bitwise at {LEAST}x of {STOCK}",
    lambda row: STOCK in row["rivals"],
    gain_over(STOCK),
    LEAST,
)


@functools.cache
def _engine(model: str, policy: str | None, eager: bool) -> Any:
    os.environ.pop("FXPRECISION_POLICY", None)
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
    return importlib.import_module("vllm").LLM(
        model,
        skip_tokenizer_init=True,
        enforce_eager=eager,
        max_model_len=4200,
        max_num_seqs=64,
        max_num_batched_tokens=2048,
        kv_cache_memory_bytes=2 << 30,
        gpu_memory_utilization=0.4,  # two engines share the device
        additional_config={"fxprecision": {"policy": policy}} if policy else {},
    )


def _start(options: tuple[Any, ...], batch: int, context: int, seed: int) -> tuple[Any, float]:
    """Return an engine in which a batch is decoding, and the seconds of its prefill."""
    engine, vllm = _engine(*options).llm_engine, importlib.import_module("vllm")
    chance = torch.Generator().manual_seed(seed)
    shared = torch.randint(10, 1000, (context,), generator=chance).tolist()
    sampling = vllm.SamplingParams(max_tokens=90, ignore_eos=True, logprobs=0, seed=seed)
    begun, waiting = time.perf_counter(), {str(row) for row in range(batch)}
    for row in range(batch):
        engine.add_request(str(row), {"prompt_token_ids": [*shared, 10 + row]}, sampling)
    while waiting:
        waiting -= {output.request_id for output in engine.step()}
    return engine, time.perf_counter() - begun


def prefill(options: tuple[Any, ...], context: int, seed: int) -> float:
    engine, seconds = _start(options, 1, context, seed)
    engine.abort_request(["0"])
    return seconds


def decode(options: tuple[Any, ...], batch: int, context: int, steps: int) -> tuple[float, Json]:
    """Return the median seconds of a step, and the work of one more."""
    engine, times = _start(options, batch, context, context)[0], []
    for _ in range(steps):
        begun = time.perf_counter()
        engine.step()
        times.append(time.perf_counter() - begun)
    work = work_of(engine)
    engine.abort_request([str(row) for row in range(batch)])
    return statistics.median(times), work


def work_of(engine: Any) -> Json:
    """Profile one step. A CUDA graph runs none of the model's Python, so it has no passes."""
    model = engine.model_executor.driver_worker.get_model()

    def marked(forward: Any, *args: object, **kwargs: object) -> Any:
        with record_function(_MODEL):
            return forward(*args, **kwargs)

    devices = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * torch.cuda.is_available()
    with (
        wrapped(model, "forward", marked),
        profile(activities=devices, profile_memory=True) as seen,
    ):
        engine.step()
    passes = [
        each for each in seen.events() if each.name == _MODEL and each.device_type.name == "CPU"
    ]
    inside = list(_within(passes))
    kernels = [each for each in seen.events() if each.device_type.name == "CUDA"]
    sizes = [max(0, each.self_cpu_memory_usage, each.self_device_memory_usage) for each in inside]
    return {
        "passes": len(passes),
        "GPU kernels": len(kernels),
        "host syncs": sum(each.name in _SYNCS for each in inside),
        "bytes allocated": sum(sizes),
    }


def _within(events: Sequence[Any]) -> Iterator[Any]:
    for event in events:
        yield event
        yield from _within(event.cpu_children)


def measure(
    model: str,
    cases: Sequence[tuple[int, int]],
    turns: int,
    eager: bool = False,
) -> Iterator[Json]:
    """Yield a row for each batch and context, and one for a prefill."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as stock, ProcessPoolExecutor(1, spawn) as hosted:
        sides = {"vLLM": (stock, None), "bitwise": (hosted, "bitwise")}

        def run(side: str, function: Any, *arguments: object) -> Any:
            pool, policy = sides[side]
            return pool.submit(function, (model, policy, eager), *arguments).result()

        def row(work: str, tokens: int, times: dict[str, list[float]]) -> Json:
            speeds = {side: tokens / statistics.median(each) for side, each in times.items()}
            return {"work": work, **speeds, "ratio": speeds["bitwise"] / speeds["vLLM"]}

        for side in sides:
            run(side, decode, 2, 16, 2)
        for batch, context in cases:
            found = [
                {s: run(s, decode, batch, context, 3 + 16 // batch) for s in sides}
                for _ in range(turns)
            ]
            times = {side: [turn[side][0] for turn in found] for side in sides}
            counts = {
                key: " / ".join(str(found[0][s][1][key]) for s in sides)
                for key in found[0]["vLLM"][1]
            }
            yield row(f"decode, {batch} x {context}", batch, times) | counts
        timed = [{side: run(side, prefill, 1024, turn) for side in sides} for turn in range(turns)]
        yield row(
            "prefill, 1 x 1024", 1024, {side: [turn[side] for turn in timed] for side in sides}
        )


def rows_on(config: PreTrainedConfig) -> Iterator[Row]:
    """Yield rows as `gpu_check` has them, for a model with random weights."""
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        for row in measure(folder, CASES, turns=2):
            counts = f"{row.get('GPU kernels', '?')} kernels (vLLM / ours)"
            sides = {STOCK: row["vLLM"], OURS: row["bitwise"]}
            rivals = {
                name: {"wall_us": 1e6 / rate, "kernel": counts} for name, rate in sides.items()
            }
            given = {"work": f"a token in {row['work']}", "model": config.model_type, "tokens": 1}
            unknown = dict.fromkeys(("floor_us", "flops", "memory_floor_us"), 0)
            yield given | unknown | {"weight": "bf16", "rivals": rivals, "failed": {}}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--eager", action="store_true", help="give both enforce_eager")
    parser.add_argument("--cases", nargs="*", default=[], metavar="BATCHxCONTEXT")
    given = parser.parse_args()
    cases: Any = [tuple(map(int, case.split("x"))) for case in given.cases] or CASES
    rows = list(measure(given.model, cases, given.turns, given.eager))
    print(tabulate(rows, "keys", floatfmt=".2f"))
    return int(any(row["ratio"] < LEAST for row in rows))


if __name__ == "__main__":
    sys.exit(main())
