"""Generating the Triton lines that turn a tile of sums, `z`, into a kernel's results.

The lines may use `rows` and `cols` (64-bit indices), `live` (the rows that exist) and `real`
(the columns that exist), all two-dimensional.
"""

import math

from fxprecision.ir.spec import Steps
from fxprecision.kernels.gpu.tiles import Problem, power_of_two

_VALUES = {
    "bias": "{v} + {bias}",
    "cast": "{v}.to(tl.{name}).to(tl.float32)",
    "add": "{v} + {c}",
    "mul": "{v} * {c}",
    "div": "device.divide({v}, {c})",
    "tanh": "device.tanh({v})",
    "sigmoid": "device.sigmoid({v})",
    "softplus": "device.softplus({v})",
    "sqrt": "tl.sqrt_rn({v})",
    "softmax": "device.softmax({v}, {real})",
    "normalize": "device.divide({v}, device.total({v}, {real}) + {c})",
    "normalize_clamped": "device.divide({v}, tl.maximum(device.total({v}, {real}), {c}))",
}
# The factor by which a step scales the gradient, given its output `z`.
_SLOPES = {"mul": "{c}", "div": "(1.0 / {c})", "tanh": "(1.0 - z * z)", "sigmoid": "(z - z * z)"}

ARGUMENTS = {
    "store": ["OUT"],
    "route": ["SELECTION_BIAS", "WEIGHTS", "IDS", "OUT"],
    "stats": ["LABELS", "OUT"],
    "stats_grad": ["LABELS", "FACTORS", "OUT"],
}


def _literal(value: object) -> str:
    finite = not isinstance(value, float) or math.isfinite(value)
    return repr(value) if finite else f'float("{value}")'


def _step_lines(steps: Steps, name: str, bias: str | None, real: str = "real") -> list[str]:
    loaded = f"tl.load({bias} + cols, mask=real, other=0.0).to(tl.float32)"
    return [
        f"{name} = " + _VALUES[op].format(v=name, c=_literal(c), name=c, bias=loaded, real=real)
        for op, c in steps
        if op != "bias" or bias
    ]


def logits(problem: Problem, with_slope: bool = False) -> list[str]:
    """The spec's steps, in order; `slope` becomes their derivative."""
    lines = ["slope = 1.0"] if with_slope else []
    for step in problem.spec.steps:
        lines += _step_lines((step,), "z", "BIAS" if problem.bias_dtype else None)
        if with_slope and step.op in _SLOPES:
            lines.append("slope = slope * " + _SLOPES[step.op].format(c=_literal(step.value)))
    if problem.spec.out_dtype != "float32":
        lines.append(f"z = z.to(tl.{problem.spec.out_dtype}).to(tl.float32)")
    return lines


def expert_columns(problem: Problem, width: int) -> list[str]:
    """Lay every expert across `width` lanes, each group padded to a power of two."""
    routing = problem.spec.routing
    assert routing is not None
    size = problem.n // routing.groups
    lines = [f"lane = tl.arange(0, {width})"]
    if size == power_of_two(size) or routing.groups == 1:
        return [*lines, "col = lane.to(tl.int64)", f"col_ok = lane < {problem.n}"]
    padded = power_of_two(size)
    return [
        *lines,
        f"col = (lane // {padded} * {size} + lane % {padded}).to(tl.int64)",
        f"col_ok = (lane % {padded} < {size}) & (col < {problem.n})",
    ]


def store(problem: Problem) -> list[str]:
    value = f"z.to(tl.{problem.spec.out_dtype})"
    return [f"tl.store(OUT + rows * N + cols, {value}, mask=live & real)"]


def route(problem: Problem, width: int) -> list[str]:
    routing = problem.spec.routing
    assert routing is not None
    bias = "SELECTION_BIAS" if problem.selection_bias_dtype else None
    lines = store(problem) if routing.keep_logits else []
    shared = 0  # steps that ranking and weights have in common run once
    for ours, theirs in zip(routing.choice, routing.values or (), strict=False):
        if ours != theirs:
            break
        shared += 1
    lines += _step_lines(routing.choice[:shared], "z", bias)
    lines += ["choice = z", *_step_lines(routing.choice[shared:], "choice", bias)]
    if routing.groups > 1:
        groups = width // power_of_two(problem.n // routing.groups)
        counts = f"{groups}, {routing.group_top}, {routing.top_groups}"
        lines.append(f"kept = device.kept_by_group(choice, real, {counts})")
        lines.append(f"choice = tl.where(kept, choice, {_literal(routing.fill)})")
    lines += _step_lines((routing.values or ())[shared:], "z", bias)
    k, slots = routing.top_k, power_of_two(routing.top_k)
    values = "choice" if routing.values is None else "z"
    return [
        *lines,
        f"mix, ids = device.top_k(choice, {values}, cols.to(tl.int32), real, {k}, {slots})",
        f"slot = tl.arange(0, {slots})[None, :]",
        f"used = slot < {k}",
        *_step_lines(routing.final, "mix", None, "used"),
        f"tl.store(WEIGHTS + rows * {k} + slot, mix.to(tl.{routing.out_dtype}), mask=live & used)",
        f"tl.store(IDS + rows * {k} + slot, ids.to(tl.int64), mask=live & used)",
    ]


def stats_start(height: int) -> list[str]:
    return [
        "label = tl.load(LABELS + row, mask=row < M, other=-1)",
        "label = tl.where((label >= 0) & (label < N), label, -1).to(tl.int32)",
        f"top = tl.full(({height},), device.LOWEST, tl.float32)",
        *(f"{name} = tl.zeros(({height},), tl.float32)" for name in ("total", "picked", "moment")),
    ]


def stats_update(problem: Problem) -> list[str]:
    """Fold one tile into the running statistics of `softmax_stats`."""
    moment = [
        "moment = scale * (moment + total * tl.maximum(top - higher, -1e4))",
        "moment += tl.sum(e * tl.maximum(z, -1e4), 1)",
    ]
    return [
        "picked += tl.sum(tl.where(cols.to(tl.int32) == label[:, None], z, 0.0), 1)",
        'z = tl.where(real, z, float("-inf"))',
        "higher = tl.maximum(top, tl.max(z, 1))",
        "z -= higher[:, None]",
        "e = tl.exp(z)",
        "scale = device.exp(top - higher)",
        *(moment if problem.spec.entropy else []),
        "total = total * scale + tl.sum(e, 1)",
        "top = higher",
    ]


def stats_store() -> list[str]:
    values = ("top", "tl.log(total)", "picked", "moment / total")
    return [
        "total = tl.where(total == 0.0, 1.0, total)  # nothing but -inf",
        "part = tl.program_id(0).to(tl.int64) * 4",
        *(
            f"tl.store(OUT + (part + {i}) * M + row, {v}, mask=row < M)"
            for i, v in enumerate(values)
        ),
    ]


def stats_grad(problem: Problem) -> list[str]:
    """The gradient at one tile's sums, from the factors that `softmax_stats` prepares."""
    names = ("top", "log_sum", "g_picked", "g_share", "g_shifted")
    share = "(g_share + g_shifted * tl.maximum(z, -1e4))" if problem.spec.entropy else "g_share"
    return [
        *(
            f"{name} = tl.load(FACTORS + rows * 5 + {i}, mask=live, other=0.0)"
            for i, name in enumerate(names)
        ),
        "label = tl.load(LABELS + rows, mask=live, other=-1)",
        "z -= top",
        f"z = tl.exp(z - log_sum) * {share} + tl.where(cols == label, g_picked, 0.0)",
        "tl.store(OUT + rows * N + cols, z * slope, mask=live & real)",
    ]
