"""`bench`: a model's sites on the user's own device, beside the other ways to write them."""

import functools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxprecision.aliases import Json
from fxprecision.errors import InputError, first_line, suggest
from fxprecision.ir import dtypes, steps
from fxprecision.ir.spec import KERNELS, Spec
from fxprecision.kernels import dispatch, reference, timing
from fxprecision.kernels.gpu import tuning
from fxprecision.kernels.problem import Problem, bucket, buckets
from fxprecision.passes.context import Context
from fxprecision.passes.graph import nodes
from fxprecision.semantics.names import shared_name

OURS, OUT_DTYPE = "fxprecision", "mm(out_dtype=)"
TOKENS = {"cuda": (1, 4, 16, 64, 512, 4096), "cpu": (1, 4, 16, 64)}
_CHECKED = 4  # rows compared with float64


class Shape(NamedTuple):
    """One op that a model's sites need."""

    spec: Spec
    size: tuple[int, int]
    x_dtype: torch.dtype
    w_dtype: torch.dtype
    vectors: tuple[tuple[str, torch.dtype], ...]


def shapes_of(context: Context, kernel: str) -> dict[Shape, list[str]]:
    """Return each distinct op with the weights that it serves.

    A fused router appears twice: whole, and as the GEMM that `apply` and vLLM run.
    """
    shapes: dict[Shape, list[str]] = {}
    for found in context.lowered():
        spec = nodes.spec_of(found.gemm).replace(kernel=kernel)
        x, weight, *rest = map(nodes.tensor_of, found.gemm.args[: 4 if spec.routing else 3])
        pairs = zip(("bias", "selection_bias"), rest, strict=False)
        vectors = tuple((name, t.dtype) for name, t in pairs if t is not None)
        whole = Shape(spec, found.site.shape, x.dtype, weight.dtype, vectors)
        own = tuple(pair for pair in vectors if pair[0] == "bias")
        alone = whole._replace(spec=spec.replace(routing=None), vectors=own)
        for shape in dict.fromkeys((alone, whole)):
            shapes.setdefault(shape, []).append(found.site.weight)
    return shapes


def _rivals(shape: Shape, x: Tensor, weight: Tensor, named: dict[str, Tensor]) -> Json:
    """Each other way to write the GEMM, followed by the site's steps in eager torch ops."""

    def finished(matmul: Callable[[], Tensor]) -> Tensor:
        logits = steps.run(shape.spec.steps, matmul(), named.get("bias"))
        if (routing := shape.spec.routing) is None:
            return logits
        ids = reference.ranking(routing, logits, named.get("selection_bias")).topk(routing.top_k)[1]
        chosen = reference.chosen_values(routing, logits, named.get("selection_bias"), ids)
        return steps.run(routing.final, chosen)

    narrow = (x.bfloat16(), weight.bfloat16())
    matmuls: dict[str, Callable[[], Tensor]] = {
        "bf16": lambda: F.linear(*narrow),
        "upcast": lambda: F.linear(x.float(), weight.float()),
    }
    if x.is_cuda and x.dtype == weight.dtype in dtypes.HALVES:
        matmuls[OUT_DTYPE] = lambda: torch.mm(x, weight.T, out_dtype=torch.float32)
    return {name: functools.partial(finished, matmul) for name, matmul in matmuls.items()}


def _error(shape: Shape, x: Tensor, weight: Tensor, named: dict[str, Tensor], got: Any) -> float:
    spec = shape.spec.replace(accumulate="float64")
    want = steps.run(spec.steps, reference.matmul(x[:_CHECKED], weight, spec), named.get("bias"))
    if spec.routing:
        got, ids = got[0], got[1][:_CHECKED]
        want = reference.chosen_values(spec.routing, want, named.get("selection_bias"), ids)
        want = steps.run(spec.routing.final, want)
    return float((got[:_CHECKED].double() - want).norm() / want.norm())


def tunes(shape: Shape, device: torch.device) -> bool:
    return dispatch.family(shape.spec, device, shape.x_dtype, shape.w_dtype) == dispatch.TRITON


@torch.no_grad()
def measure(
    shape: Shape, tokens: Sequence[int], device: torch.device, tune: bool
) -> Iterator[Json]:
    """Yield a row for each token count. Weights are random: only their shapes matter."""
    generator, (n, k) = torch.Generator(device).manual_seed(0), shape.size

    def normal(dtype: torch.dtype, scale: float, *size: int) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device).normal_(0, scale, generator=generator)

    weight, tail = normal(shape.w_dtype, k**-0.5, n, k), "route" if shape.spec.routing else "store"
    named = {name: normal(dtype, 0.01, n) for name, dtype in shape.vectors}
    tune = tune and tunes(shape, device)
    # Every bucket up to the largest count is tuned, since real batches fall between those shown.
    for m in sorted({*tokens, *(buckets(max(tokens)) if tune else ())}):
        x = normal(shape.x_dtype, 1.0, m, k)
        ours = functools.partial(dispatch.run, tail, shape.spec.encode(), x, weight, **named)
        if tune and m == bucket(m):
            with dispatch.retuning():
                ours()
        with dispatch.observed() as served:
            result = ours()
        runs = {OURS: ours, **_rivals(shape, x, weight, named)}
        runs = {name: run for name, run in runs.items() if m in tokens or name in (OURS, OUT_DTYPE)}
        times = timing.device_times(runs, device, 0.005 if device.type == "cuda" else 0.1)
        if tune and OUT_DTYPE in times:
            problem = Problem.of(tail, shape.spec, x, weight, named)
            tuning.note_gain(problem, device, times[OUT_DTYPE] / times[OURS])
        if m in tokens:
            yield {
                "role": shape.spec.role,
                "op": "route" if shape.spec.routing else "linear",
                "shape": [n, k],
                "weight_dtype": dtypes.name(shape.w_dtype),
                "tokens": m,
                "kernel": served[0].kernel,
                "error": _error(shape, x, weight, named, result),
                "microseconds": times,
            }


def device_for(name: str | None, kernel: str) -> torch.device:
    if kernel not in KERNELS:
        raise InputError(f"unknown kernel {kernel!r}; {suggest(kernel, KERNELS)}")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.empty(0, device=name or default).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use the device {name!r}: {first_line(error)}") from None
    if kernel == "triton" and device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise InputError("--kernel triton needs a CUDA device, or TRITON_INTERPRET=1")
    return device


def run(
    name: str, context: Context, device: torch.device, tokens: list[int], tune: bool, kernel: str
) -> Json:
    shapes = shapes_of(context, kernel)
    if not shapes:
        raise InputError(f"{name} has no router or head under this policy")
    rows = [
        {"weight": shared_name(weights), **row}
        for shape, weights in shapes.items()
        for row in measure(shape, tokens or TOKENS.get(device.type, TOKENS["cpu"]), device, tune)
    ]
    notes = [f"Rivals are eager torch ops{', under CUDA graph replay' * (device.type == 'cuda')}."]
    if not any(OUT_DTYPE in row["microseconds"] for row in rows):
        notes.append(f"{OUT_DTYPE} needs CUDA, and two operands of one 16-bit dtype.")
    table = None
    if tune and any(tunes(shape, device) for shape in shapes):
        table = str(tuning.own_table(device))
        notes.append(f"The winners are stored in {table}.")
    elif tune:
        notes.append("Nothing was stored: only the Triton kernels have tiles to choose among.")
    machine = timing.machine(device.type)
    return {"model": name, "device": machine, "rows": rows, "table": table, "notes": notes}


def shown(result: Json, as_json: bool) -> str:
    from tabulate import tabulate  # here, so that the GPU check runs where it is missing

    if as_json:
        return json.dumps(result, indent=1)
    table = [
        {
            "weight": row["weight"],
            "op": row["op"],
            "tokens": row["tokens"],
            "us": f"{(ours := row['microseconds'][OURS]):.1f}",
            **{k: f"{us / ours:.2f}x" for k, us in row["microseconds"].items() if k != OURS},
            "error": f"{row['error']:.1e}",
            "kernel": row["kernel"],
        }
        for row in result["rows"]
    ]
    title = f"{result['model']} on {result['device']}: our time, and our speed against each rival"
    return "\n".join([title, tabulate(table, "keys", disable_numparse=True), *result["notes"]])
