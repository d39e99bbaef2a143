"""The kernels as plain functions. They are differentiable, and work under any compile backend."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxprecision.errors import suggest
from fxprecision.ir import dtypes
from fxprecision.ir.spec import BIAS, KERNELS, Routing, Spec, Step, Steps, softcap_steps
from fxprecision.ops import routing, sharded
from fxprecision.ops.label_ops import token_log_probs
from fxprecision.ops.library import cheapest
from fxprecision.torch_private import constant, specialised

_SCORING: dict[str, Steps] = {
    "softmax": (Step("softmax"),),
    "sigmoid": (Step("sigmoid"),),
    "sqrt_softplus": (Step("softplus"), Step("sqrt")),
}
_IMMUTABLE = {bool, int, float, str, type(None), torch.dtype}


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype = torch.float32,
    scale: float | None = None,
    softcap: float | None = None,
    batch_invariant: bool = False,
    kernel: str = "auto",
) -> Tensor:
    """Return `x @ weight.T + bias`, times `scale`, under `softcap`, as `out_dtype`.

    Operands are read as stored and may differ in dtype. Products are exact and summed in fp32
    (in fp64 if an operand is), whatever autocast and torch's matmul flags say.
    """
    _check_tensors(x=x, weight=weight)
    if (reason := sharded.objection(x, weight, bias)) is not None:
        raise ValueError(f"cannot run this GEMM: {reason}")
    common = (_accumulate(x, weight), batch_invariant, kernel)
    spec = _head_spec(*common, out_dtype, specialised(scale), specialised(softcap), 1.0, False)
    return sharded.linear(x, weight, bias, _checked(spec))


def route(
    x: Tensor,
    weight: Tensor,
    top_k: int,
    *,
    bias: Tensor | None = None,
    scoring: str = "softmax",
    score_after: bool = False,
    selection_bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    renormalize: bool = False,
    scale: float = 1.0,
    out_dtype: torch.dtype = torch.float32,
    batch_invariant: bool = False,
    kernel: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Return each token's `top_k` mixing weights and int64 expert ids, best first.

    `scoring` is "softmax", "sigmoid" or "sqrt_softplus", of all logits or, with `score_after`,
    of the chosen ones. `selection_bias` moves the choice but not the weights. With `groups`,
    only the `top_groups` whose two best experts sum highest are open. The lowest id wins a tie,
    and NaN ranks first.
    """
    _check_tensors(x=x, weight=weight)
    if weight.dim() != 2:
        raise ValueError(f"expected the weight as [experts, K], got {tuple(weight.shape)}")
    common = (_accumulate(x, weight), batch_invariant, kernel)
    experts = specialised(weight.shape[0])
    counts = (experts, specialised(top_k), specialised(groups), specialised(top_groups))
    factor = specialised(scale)
    spec = _route_spec(*common, *counts, scoring, score_after, renormalize, factor, out_dtype)
    weights, ids, _ = cheapest(routing.route)(x, weight, bias, selection_bias, _checked(spec))
    return weights, ids


def log_probs(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    softcap: float | None = None,
    temperature: float = 1.0,
    ignore_index: int = -100,
    entropy: bool = False,
    scale: float | None = None,
    kernel: str = "auto",
) -> Any:
    """Return the fp32 log-prob of each label, without storing the logits.

    The logits are `x @ weight.T + bias`, times `scale`, under `softcap`, over `temperature`.
    The result is shaped like `labels` and is 0 where they equal `ignore_index`. With `entropy`
    it is a pair, whose second is each token's entropy. A label out of range is an error.
    """
    _check_tensors(x=x, weight=weight, labels=labels)
    if labels.is_floating_point() or labels.dtype == torch.bool:
        raise TypeError(f"labels must be integers, got {labels.dtype}")
    if labels.shape != x.shape[:-1]:
        shapes = f"{tuple(labels.shape)} for x of {tuple(x.shape)}"
        raise ValueError(f"expected one label for each row of x, got {shapes}")
    common = (_accumulate(x, weight), False, kernel)
    factors = (specialised(scale), specialised(softcap), specialised(temperature))
    spec = _head_spec(*common, torch.float32, *factors, entropy)
    results = token_log_probs(x, weight, bias, labels, ignore_index, _checked(spec), entropy)
    return results if entropy else results[0]


def _check_tensors(**tensors: object) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")


def _accumulate(x: Tensor, weight: Tensor) -> str:
    return "float64" if torch.float64 in (x.dtype, weight.dtype) else "float32"


def _checked(spec: str) -> str:
    """The builders below return a complaint, not raise it: Dynamo would bury their exception."""
    if not spec.startswith("{"):
        raise ValueError(spec)
    return spec


def _complaint(kernel: str, out_dtype: torch.dtype, **positive: float | None) -> str | None:
    if kernel not in KERNELS:
        return f"unknown kernel {kernel!r}; {suggest(kernel, KERNELS)}"
    if out_dtype not in dtypes.FLOATS:
        return f"out_dtype must be one of torch's {', '.join(dtypes.BY_NAME)}, got {out_dtype!r}"
    for name, value in positive.items():
        if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
            return f"{name} must be a positive, finite number, got {value!r}"
    return None


def _remembered(build: Callable[..., str]) -> Callable[..., str]:
    """Building a spec costs several times as much as a small call of the op."""
    cached = functools.lru_cache(maxsize=256, typed=True)(build)

    @constant
    def spec(*options: Any) -> str:
        return (cached if _IMMUTABLE.issuperset(map(type, options)) else build)(*options)

    return spec


@_remembered
def _head_spec(
    accumulate: str,
    batch_invariant: bool,
    kernel: str,
    out_dtype: torch.dtype,
    scale: float | None,
    softcap: float | None,
    temperature: float,
    entropy: bool,
) -> str:
    if complaint := _complaint(kernel, out_dtype, softcap=softcap, temperature=temperature):
        return complaint
    steps: Steps = (BIAS,)
    steps += () if scale is None else (Step("mul", float(scale)),)
    steps += () if softcap is None else softcap_steps(softcap)
    steps += () if temperature == 1 else (Step("div", float(temperature)),)
    return Spec(
        accumulate=accumulate,
        steps=steps,
        out_dtype=dtypes.name(out_dtype),
        entropy=bool(entropy),
        batch_invariant=bool(batch_invariant),
        kernel=kernel,
    ).encode()


@_remembered
def _route_spec(
    accumulate: str,
    batch_invariant: bool,
    kernel: str,
    experts: int,
    top_k: int,
    groups: int,
    top_groups: int,
    scoring: str,
    score_after: bool,
    renormalize: bool,
    scale: float,
    out_dtype: torch.dtype,
) -> str:
    if complaint := _complaint(kernel, out_dtype):
        return complaint
    if scoring not in _SCORING:
        return f"unknown scoring {scoring!r}; {suggest(scoring, _SCORING)}"
    if not all(isinstance(count, int) and count > 0 for count in (top_k, groups, top_groups)):
        counts = f"{top_k!r}, {groups!r} and {top_groups!r}"
        return f"top_k, groups and top_groups must be positive integers, got {counts}"
    before, after = ((), _SCORING[scoring]) if score_after else (_SCORING[scoring], ())
    after += (Step("normalize", 1e-20),) if renormalize else ()
    after += () if scale == 1 else (Step("mul", float(scale)),)
    form = Routing(
        top_k,
        choice=(*before, BIAS),
        values=before,
        final=after,
        groups=groups,
        top_groups=top_groups,
        group_top=max(1, min(2, experts // groups)),
        out_dtype=dtypes.name(out_dtype),
        keep_logits=False,
    )
    if complaint := routing.objection(form, experts):
        return complaint
    if top_k > (available := experts // groups * top_groups):
        return f"top_k is {top_k}, but the {top_groups} open groups hold only {available} experts"
    return Spec(
        accumulate=accumulate,
        out_dtype=accumulate,
        routing=form,
        batch_invariant=bool(batch_invariant),
        kernel=kernel,
    ).encode()
