"""Build, with no GPU, the kernel that dispatch picks for each benchmark shape, and describe it.

python -m benchmarks.kernel_report --target sm_90 --json
"""

import argparse
import itertools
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

from benchmarks import body, scans
from benchmarks.shapes import MODELS, TOKENS, Model
from fxprecision.ir import dtypes
from fxprecision.ir.spec import Spec
from fxprecision.kernels.gpu import hardware, launch, tiles
from fxprecision.kernels.problem import Problem
from fxprecision.kernels.tails.table import tail_named

_BF16, _FP32 = torch.bfloat16, torch.float32


class Case(NamedTuple):
    name: str
    tail: str
    spec: Spec
    x: torch.Tensor
    weight: torch.Tensor
    named: dict[str, torch.Tensor]


def _empty(*shape: int, dtype: torch.dtype = _BF16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _router_cases(model: Model, m: int, trained: bool) -> Iterator[Case]:
    x = _empty(m, model.hidden)
    for label, dtype in (("bf16", _BF16), ("fp32", _FP32)):
        weight = _empty(model.experts, model.hidden, dtype=dtype)
        bias = {"bias": _empty(model.experts, dtype=dtype)} if model.bias else {}
        shift = (
            {"selection_bias": _empty(model.experts, dtype=_FP32)} if model.selection_bias else {}
        )
        whole = Spec(routing=model.routing(), role="router")
        yield Case(f"router-gemm/{label}", "store", Spec(role="router"), x, weight, bias)
        yield Case(f"router/{label}", "route", whole, x, weight, bias | shift)
        invariant = whole.replace(batch_invariant=True)
        yield Case(f"router-invariant/{label}", "route", invariant, x, weight, bias | shift)
        if m in (1, 4096):
            given = {"given": _empty(m, model.top_k, dtype=torch.int64)}
            yield Case(f"router-replay/{label}", "route", whole, x, weight, bias | shift | given)
        if trained:
            yield from _backward_cases(f"router-backward/{label}", x, weight)


def _backward_cases(name: str, x: torch.Tensor, weight: torch.Tensor) -> Iterator[Case]:
    grad = _empty(len(x), len(weight), dtype=_FP32)
    for part, left, right, like in (("x", grad, weight.T, x), ("weight", grad.T, x.T, weight)):
        spec = Spec().backward((), dtypes.name(like.dtype))
        yield Case(f"{name}/{part}", "store", spec, left, right, {})


def _loss_cases(spec: Spec, x: torch.Tensor, weight: torch.Tensor) -> Iterator[Case]:
    m, n = len(x), len(weight)
    live = _empty(dtype=torch.int32)
    named = {"labels": _empty(m, dtype=torch.int64), "live_rows": live}
    factors, sums = {"factors": _empty(m, 5, dtype=_FP32)}, _empty(m, n, dtype=_FP32)
    with_entropy = spec.replace(entropy=True)
    yield Case("log-probs", "stats", with_entropy, x, weight, named)
    yield Case("log-probs-backward", "stats_grad", with_entropy, x, weight, named | factors)
    yield Case("log-probs-invariant", "stats", spec.replace(batch_invariant=True), x, weight, named)
    yield Case("loss", "stats", spec, x, weight, named | {"keep": sums})
    for label, dtype in (("bf16", "bfloat16"), ("fp32", "float32")):
        own, name = spec.replace(grad_dtype=dtype), f"loss-backward/{label}"
        yield Case(f"{name}/logits", "stats_grad", own, x, weight, named | factors | {"sums": sums})
        tail, backward = tail_named("stats_grad"), own.backward((), "float32")
        high, *low = tail.result(own, tail.allocate(own, x, n), {}, n)
        for_x = {"into": _empty(*x.shape, dtype=_FP32), "live_rows": live}
        for_weight = {"into": _empty(*weight.shape, dtype=_FP32), "live_depth": live}
        for plane in low:
            for_x["x_low"], for_weight["x_low"] = plane, plane.T
        yield Case(f"{name}/x", "accumulate", backward, high, weight.T, for_x)
        yield Case(f"{name}/weight", "accumulate", backward, high.T, x.T, for_weight)


def _head_cases(model: Model, m: int, trained: bool) -> Iterator[Case]:
    spec = Spec(steps=model.head_steps(), role="lm_head")
    x, weight = _empty(m, model.hidden), _empty(model.vocabulary, model.hidden)
    yield Case("head", "store", spec, x, weight, {})
    yield Case("head-invariant", "store", spec.replace(batch_invariant=True), x, weight, {})
    if trained:
        yield from _loss_cases(spec, x, weight)
        yield from _backward_cases("head-backward", x, weight)


def cases_of(model: Model, m: int, trained: bool) -> Iterator[Case]:
    routers = _router_cases(model, m, trained) if model.experts else ()
    for case in (*routers, *_head_cases(model, m, trained)):
        yield case._replace(name=f"{model.name}/{case.name}/M={m}")


def cases() -> Iterator[Case]:
    for model in MODELS:
        for m in TOKENS:
            for case in cases_of(model, m, trained=m in (64, 4096)):
                yield case
                if m == 4096 and re.search("/(router/bf16|head|log-probs)/M", case.name):
                    yield after_cublas(case)


def _body_gemms() -> Iterator[Case]:
    for layer, m in itertools.product(body.LAYERS, body.TOKENS):
        spec = Spec(out_dtype="bfloat16", batch_invariant=True, role="body")
        x, weight = _empty(m, layer.hidden), _empty(layer.heads * layer.depth, layer.hidden)
        yield Case(f"body/{layer.name}/linear/M={m}", "store", spec, x, weight, {})


def after_cublas(case: Case) -> Case:
    """The same tail, on sums that cuBLAS has computed."""
    named = {name: tensor for name, tensor in case.named.items() if name != "keep"}
    named["sums"] = _empty(len(case.x), len(case.weight), dtype=_FP32)
    return case._replace(name=case.name.replace("/M=", "/after-cublas/M="), named=named)


def unchecked(case: Case, gpu: hardware.Gpu) -> launch.TritonKernel:
    """The best generated kernel for `case`, without the check on first use, which needs a GPU."""
    problem = Problem.of(*case[1:])
    tile = next(tile for tile in tiles.candidates(problem, gpu) if tile != tiles.CUBLAS)
    return launch.TritonKernel(problem, tile, gpu)


def compiled(case: Case, target: str) -> Iterator[tuple[launch.Launch, tiles.Tile, Any]]:
    """Build each launch of `case`."""
    from benchmarks import absent_gpu

    kernel = unchecked(case, hardware.GPUS[target])
    for each in kernel.prepare(case.x, case.weight, case.named)[0]:
        with absent_gpu.pretending(target):
            binary = each.build()
        yield each, kernel.tile, binary


def _compiled_for_the_body(case: body.Case, target: str) -> Iterator[tuple[Any, str, Any]]:
    from benchmarks import absent_gpu

    for each in body.launches(case, hardware.GPUS[target]):
        with absent_gpu.pretending(target):
            binary = each.build()
        yield each, f"{each.kernel.__name__}, {each.options['num_warps']} warps", binary


def rows(case: Case | body.Case, target: str) -> list[dict[str, Any]]:
    from benchmarks import binaries

    build: Any = compiled if isinstance(case, Case) else _compiled_for_the_body
    gpu, built = hardware.GPUS[target], list(build(case, target))
    return [
        {
            "name": case.name + (f"/{each.kernel.__name__}" if i else ""),
            "tile": "one row" if i and isinstance(case, Case) else str(tile),
            **binaries.resources(binary),
            "float_sums": binaries.adds_floats_along_an_axis(binary),
            "binary": binary.hash[:8],
            "launches": len(built),
            "shared_limit": gpu.shared_bytes,
            "programs": math.prod(each.grid),
            "multiprocessors": gpu.multiprocessors,
        }
        for i, (each, tile, binary) in enumerate(built)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", choices=list(hardware.GPUS), default="sm_90")
    parser.add_argument("--only", default="", metavar="REGEX", help="rows whose name matches")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    os.environ.pop("TRITON_INTERPRET", None)
    everything: list[Any] = [*cases(), *_body_gemms(), *body.cases(), *scans.cases()]
    chosen = [case for case in everything if re.search(arguments.only, case.name)]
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
