"""The time and memory of a whole model under `bitwise`, as ratios to plain bf16 in the same run.

Both sides are eager or, with `--compiled`, under Inductor: ours by the backend, and theirs stock.
"""

import argparse
import copy
import ctypes
import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor

import fxprecision
from benchmarks import resources
from benchmarks.real_model import GRANITE
from fxprecision.audit import loading
from fxprecision.backend import backend
from fxprecision.binding.plan.invariance_check import cache_argument
from fxprecision.kernels import timing

TIME, COMPILED_TIME, MEMORY = 1.25, 1.1, 1.1  # the targets
Work = Callable[[Any, Tensor], timing.Run]  # from a model and ids [rows, tokens] to one step


def decoding(model: Any, ids: Tensor) -> timing.Run:
    keyword = cache_argument(model)
    with torch.no_grad():
        cache = getattr(model(input_ids=ids[:, :-1], logits_to_keep=1), keyword)

    @torch.no_grad()
    def step() -> None:
        model(input_ids=ids[:, -1:], **{keyword: cache})
        cache.crop(-1)

    return step


def static_decoding(model: Any, ids: Tensor) -> timing.Run:
    """As `generate` compiles it. Each step writes the last place of the cache again."""
    from transformers import StaticCache

    cache, inner = StaticCache(model.config, ids.shape[1]), getattr(model, "_orig_mod", model)
    given = {cache_argument(inner): cache}
    with torch.no_grad():
        inner(input_ids=ids[:, :-1], logits_to_keep=1, **given)
    last, lengths = ids[:, -1:].clone(), [layer.cumulative_length for layer in cache.layers]

    @torch.no_grad()
    def step() -> None:
        model(input_ids=last, **given)
        torch._foreach_sub_(lengths, 1)

    return step


def compiled(plain: Any, bound: Any, mode: str | None = None) -> list[Any]:
    options: dict[str, Any] = {"dynamic": False, "mode": mode}
    return [torch.compile(plain, **options), torch.compile(bound, backend=backend, **options)]


def prefill(model: Any, ids: Tensor) -> timing.Run:
    return torch.no_grad()(functools.partial(model, input_ids=ids, logits_to_keep=1))


def training(model: Any, ids: Tensor) -> timing.Run:
    """Forward and backward. An optimizer would cost both sides the same, so there is none."""

    def step() -> None:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    return step


# The work, its rows and tokens, and how many times each side runs it.
CASES: list[tuple[Work, int, int, int]] = [
    (decoding, 1, 128, 60),
    (decoding, 8, 128, 30),
    (decoding, 1, 2048, 30),
    (prefill, 1, 512, 7),
    (prefill, 1, 2048, 3),
    (training, 2, 256, 3),
    (training, 1, 2048, 2),
]


def _seconds(run: timing.Run, device: str) -> float:
    start = time.perf_counter()
    run()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def peak(run: timing.Run, device: str) -> int:
    if device == "cpu" and sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # or memory that the last run freed would hide this one's
    return resources.peak_bytes(run, device) or 0


def measure(models: list[Any], work: Work, ids: Tensor, turns: int) -> dict[str, Any]:
    """`models` are the plain one and the bound one. They take turns, so that drift hits both."""
    runs, device, pairs = [work(model, ids) for model in models], ids.device.type, []
    for run in runs * hasattr(models[0], "_orig_mod"):  # the first call compiles
        run()
    peaks = [peak(run, device) for run in runs]  # this also warms both up
    for turn in range(turns):
        order = slice(None, None, -1 if turn % 2 else 1)
        pairs.append([_seconds(run, device) for run in runs[order]][order])
    weights = sum(parameter.nbytes for parameter in models[0].parameters())
    return {
        "work": f"{work.__name__}, {ids.shape[0]} x {ids.shape[1]} tokens",
        "bf16, ms": round(1e3 * statistics.median(plain for plain, _ in pairs)),
        "time": statistics.median(bound / plain for plain, bound in pairs),
        "bf16, MB beside the weights": peaks[0] >> 20,
        "bitwise, MB": peaks[1] >> 20,
        "memory": (weights + peaks[1]) / (weights + peaks[0]),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--only", nargs="*", type=int, help="places in the list of cases")
    parser.add_argument("--tokens", type=int, help="in a row, in the place of each case's own")
    parser.add_argument("--turns", type=int, help="likewise")
    parser.add_argument("--compiled", action="store_true")
    arguments = parser.parse_args()
    loaded = loading.with_weights(arguments.model, "bfloat16", None, trust=False)
    model: Any = loaded.model
    # Both are copies on the same weights, since a copy can be slower than the loaded model.
    models = [copy.deepcopy(model, {id(p): p for p in model.parameters()}) for _ in range(2)]
    fxprecision.apply(models[1], policy="bitwise")
    sample: Any = next(loading.batches(loaded, None, 1024, 1024)).ids
    rows = []
    for work, height, width, turns in [CASES[i] for i in arguments.only or range(len(CASES))]:
        width, turns = arguments.tokens or width, arguments.turns or turns
        ids = sample[0, torch.arange(height * width) % sample.shape[1]].view(height, width)
        if arguments.compiled:
            torch.compiler.reset()
            work = static_decoding if work is decoding else work
        rows.append(measure(compiled(*models) if arguments.compiled else models, work, ids, turns))
        print(rows[-1], file=sys.stderr, flush=True)
    print(timing.machine(sample.device.type))
    print(tabulate(rows, "keys", floatfmt=".2f"))
    most = COMPILED_TIME if arguments.compiled else TIME
    return int(any(row["time"] > most or row["memory"] > MEMORY for row in rows))


if __name__ == "__main__":
    sys.exit(main())
