"""Build, with no GPU, the kernel that dispatch picks for each benchmark shape, and describe it.

python -m benchmarks.kernel_report --target sm_90 --json
"""

import argparse
import json
import math
import multiprocessing
import os
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from tqdm import tqdm

from benchmarks.shapes import MODELS, TOKENS, Model
from fxprecision.ir.spec import Spec
from fxprecision.kernels import dispatch, softmax_stats
from fxprecision.kernels.gpu import launch, tiles

_BF16, _FP32 = torch.bfloat16, torch.float32


class Case(NamedTuple):
    name: str
    tail: str
    spec: Spec
    operands: tuple[Any, ...]


def _empty(*shape: int, dtype: torch.dtype = _BF16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _router_cases(model: Model, m: int) -> Iterator[Case]:
    x = _empty(m, model.hidden)
    for label, dtype in (("bf16", _BF16), ("fp32", _FP32)):
        weight = _empty(model.experts, model.hidden, dtype=dtype)
        bias = _empty(model.experts, dtype=dtype) if model.bias else None
        shift = _empty(model.experts, dtype=_FP32) if model.selection_bias else None
        whole, operands = Spec(routing=model.routing(), role="router"), (x, weight, bias, shift)
        yield Case(f"router-gemm/{label}", "store", Spec(role="router"), operands[:3])
        yield Case(f"router/{label}", "route", whole, operands)
        invariant = whole.replace(batch_invariant=True)
        yield Case(f"router-invariant/{label}", "route", invariant, operands)
        if m == 4096:
            yield from _backward_cases(f"router-backward/{label}", x, weight)


def _backward_cases(name: str, x: torch.Tensor, weight: torch.Tensor) -> Iterator[Case]:
    grad = _empty(len(x), len(weight), dtype=_FP32)
    for part, left, right, like in (("x", grad, weight.T, x), ("weight", grad.T, x.T, weight)):
        spec = softmax_stats.grad_spec(Spec(), (), str(like.dtype).removeprefix("torch."))
        yield Case(f"{name}/{part}", "store", spec, (left, right, None))


def _head_cases(model: Model, m: int) -> Iterator[Case]:
    # "triton" shows our own kernel also where "auto" would call the vendor GEMM.
    spec = Spec(steps=model.head_steps(), role="lm_head", kernel="triton")
    x, weight = _empty(m, model.hidden), _empty(model.vocabulary, model.hidden)
    yield Case("head", "store", spec, (x, weight, None))
    yield Case("head-invariant", "store", spec.replace(batch_invariant=True), (x, weight, None))
    if m in (64, 4096):
        spec, operands = spec.replace(entropy=True), (x, weight, None, _empty(m, dtype=torch.int64))
        yield Case("log-probs", "stats", spec, operands)
        yield Case("log-probs-backward", "stats_grad", spec, (*operands, _empty(m, 5, dtype=_FP32)))
        yield from _backward_cases("head-backward", x, weight)


def cases() -> Iterator[Case]:
    for model in MODELS:
        for m in TOKENS:
            routers = _router_cases(model, m) if model.experts else ()
            for case in (*routers, *_head_cases(model, m)):
                yield case._replace(name=f"{model.name}/{case.name}/M={m}")


def unchecked(tail: str, spec: Spec, operands: tuple[Any, ...], target: str) -> launch.TritonKernel:
    """The kernel that dispatch picks, without the check on first use, which needs results."""
    card, problem = tiles.CARDS[target], dispatch.problem_of(tail, spec, *operands)
    return launch.TritonKernel(problem, tiles.candidates(problem, card)[0], card)


def compiled(case: Case, target: str) -> Iterator[tuple[launch.Launch, tiles.Tile, Any]]:
    """Build each launch of `case`."""
    from benchmarks import absent_gpu

    kernel = unchecked(case.tail, case.spec, case.operands, target)
    for each in kernel.prepare(*case.operands)[0]:
        with absent_gpu.pretending(target):
            binary = each.build()
        yield each, kernel.tile, binary


def rows(case: Case, target: str) -> list[dict[str, Any]]:
    from benchmarks import binaries

    card = tiles.CARDS[target]
    return [
        {
            "name": case.name + ("/finish" if i else ""),
            "tile": "one row" if i else str(tile),
            **binaries.resources(binary),
            "shared_limit": card.shared_bytes,
            "programs": math.prod(each.grid),
            "multiprocessors": card.multiprocessors,
        }
        for i, (each, tile, binary) in enumerate(compiled(case, target))
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", choices=list(tiles.CARDS), default="sm_90")
    parser.add_argument("--only", default="", metavar="REGEX", help="rows whose name matches")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    os.environ.pop("TRITON_INTERPRET", None)
    chosen = [case for case in cases() if re.search(arguments.only, case.name)]
    if not chosen:
        parser.error(f"no row matches {arguments.only!r}")
    workers = min(8, os.cpu_count() or 1, math.ceil(len(chosen) / 16))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        built = pool.map(rows, chosen, [arguments.target] * len(chosen))
        table = [row for part in tqdm(built, total=len(chosen), disable=None) for row in part]
    print(json.dumps(table, indent=1) if arguments.json else tabulate(table, headers="keys"))
    faults = [
        row["name"]
        for row in table
        if row["spill_bytes"] or row["uses_tf32"] or row["shared_bytes"] > row["shared_limit"]
    ]
    if faults:
        print(f"spills, TF32 or too much shared memory: {', '.join(faults)}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
