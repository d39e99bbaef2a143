"""The kernels as plain functions. They are differentiable, and work under any compile backend."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxprecision.errors import suggest
from fxprecision.ir import dtypes
from fxprecision.ir.spec import KERNELS, Routing, Spec
from fxprecision.ir.steps import BIAS, TOKEN, Step, Steps, softcap_steps
from fxprecision.ops import routing, sharded
from fxprecision.ops.label_ops import token_log_probs
from fxprecision.ops.rules import entry
from fxprecision.ops.token_stats import checked_temperature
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
    spec = _head_spec(*common, out_dtype, specialised(scale), specialised(softcap))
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
    ids: Tensor | None = None,
    group_top: int = 2,
) -> tuple[Tensor, Tensor]:
    """Return each token's `top_k` top-k weights and int64 expert ids, best first.

    `scoring` is "softmax", "sigmoid" or "sqrt_softplus", of all logits or, with `score_after`,
    of the chosen ones. `selection_bias` moves the choice but not the weights. With `groups`,
    only the `top_groups` whose `group_top` best experts sum highest are open. The lowest id wins
    a tie, and NaN ranks first.

    `ids`, as [..., top_k], fix the choice; a token with -1 in every slot chooses for itself.
    """
    _check_tensors(x=x, weight=weight)
    if weight.dim() != 2:
        raise ValueError(f"expected the weight as [experts, K], got {tuple(weight.shape)}")
    common = (_accumulate(x, weight), batch_invariant, kernel)
    experts = specialised(weight.shape[0])
    counts = (experts, specialised(top_k), specialised(groups), specialised(top_groups))
    rest = (scoring, score_after, renormalize, specialised(scale), out_dtype)
    spec = _checked(_route_spec(*common, *counts, *rest, specialised(group_top)))
    if ids is not None:
        _check_integers(ids=ids)
        if ids.shape != (*x.shape[:-1], top_k):
            shapes = f"{tuple(ids.shape)} for x of {tuple(x.shape)}"
            raise ValueError(f"expected {top_k} ids for each row of x, got {shapes}")
        ids = ids.long()
    weights, chosen, _ = entry(routing.route)(x, weight, bias, selection_bias, spec, ids)
    return weights, chosen


def log_probs(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    entropy: bool = False,
    scale: float | None = None,
    kernel: str = "auto",
    grad_dtype: torch.dtype = torch.float32,
    batch_invariant: bool = False,
) -> Any:
    """Return the fp32 log-prob of each label, without storing the logits.

    The logits are `x @ weight.T + bias`, times `scale`, under `softcap`, over `temperature`.
    The result is shaped like `labels` and is 0 where they equal `ignore_index`. With `entropy`
    it is a pair, whose second is each token's entropy. A label out of range is an error.

    `temperature` is a number, or a tensor that broadcasts to `labels`. The gradient at the logits
    is rounded to `grad_dtype`; bfloat16 halves the backward pass's matrix work on a GPU.

    With `batch_invariant`, a token's log-prob and entropy have the same bits alone or in any
    batch. The gradients have no such promise.
    """
    _check_tensors(x=x, weight=weight)
    _check_integers(labels=labels)
    if labels.shape != x.shape[:-1]:
        shapes = f"{tuple(labels.shape)} for x of {tuple(x.shape)}"
        raise ValueError(f"expected one label for each row of x, got {shapes}")
    learnt = isinstance(temperature, Tensor) and temperature.requires_grad
    learnt = learnt and torch.is_grad_enabled()
    if learnt and entropy:
        raise NotImplementedError("the entropy has no gradient for the temperature; detach it")
    each = _for_each_token(temperature, labels, ignore_index)
    common = (_accumulate(x, weight), batch_invariant, kernel, torch.float32)
    options = (specialised(scale), specialised(softcap), each is not None, entropy or learnt)
    spec = _checked(_head_spec(*common, *options, grad_dtype))
    fixed = None if each is None else each.detach()
    picked, spread = token_log_probs(x, weight, bias, labels, ignore_index, spec, fixed)
    if learnt and each is not None:  # d log p / dT = -(log p + entropy) / T
        slope = (-(picked + spread) / each).detach().nan_to_num(0.0, 0.0, 0.0)
        picked = picked + (each - each.detach()) * slope
    return (picked, spread) if entropy else picked


def _for_each_token(temperature: Any, labels: Tensor, ignore_index: int) -> Tensor | None:
    """Return the temperature as an operand, so that a new one needs no new kernel."""
    if not isinstance(temperature, Tensor):
        if not (isinstance(temperature, int | float) and 0 < temperature < math.inf):
            raise ValueError(f"temperature must be a positive, finite number, got {temperature!r}")
        if temperature == 1:
            return None
        return torch.ones(labels.shape, dtype=torch.float32, device=labels.device) * temperature
    sizes = zip(reversed(temperature.shape), reversed(labels.shape), strict=False)
    if temperature.dim() > labels.dim() or any(own not in (1, size) for own, size in sizes):
        shapes = f"{tuple(temperature.shape)} for labels of {tuple(labels.shape)}"
        raise ValueError(f"expected one temperature for each label, got {shapes}")
    each = temperature.to(labels.device, torch.float32).where(labels.long() != ignore_index, 1.0)
    return each + entry(checked_temperature)(each.detach())


def _check_integers(**tensors: Tensor) -> None:
    _check_tensors(**tensors)
    for name, tensor in tensors.items():
        if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
            raise TypeError(f"{name} must be integers, got {tensor.dtype}")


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


def _complaint(kernel: str, **named: torch.dtype) -> str | None:
    if kernel not in KERNELS:
        return f"unknown kernel {kernel!r}; {suggest(kernel, KERNELS)}"
    for name, dtype in named.items():
        if dtype not in dtypes.FLOATS:
            return f"{name} must be one of torch's {', '.join(dtypes.BY_NAME)}, got {dtype!r}"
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
    tempered: bool = False,
    entropy: bool = False,
    grad_dtype: torch.dtype = torch.float32,
) -> str:
    if complaint := _complaint(kernel, out_dtype=out_dtype, grad_dtype=grad_dtype):
        return complaint
    if softcap is not None and not (isinstance(softcap, int | float) and 0 < softcap < math.inf):
        return f"softcap must be a positive, finite number, got {softcap!r}"
    steps: Steps = (BIAS,)
    steps += () if scale is None else (Step("mul", float(scale)),)
    steps += () if softcap is None else softcap_steps(softcap)
    steps += (Step("div", TOKEN),) if tempered else ()
    return Spec(
        accumulate=accumulate,
        steps=steps,
        out_dtype=dtypes.name(out_dtype),
        entropy=bool(entropy),
        grad_dtype=dtypes.name(grad_dtype),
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
    group_top: int = 2,
) -> str:
    if complaint := _complaint(kernel, out_dtype=out_dtype):
        return complaint
    if scoring not in _SCORING:
        return f"unknown scoring {scoring!r}; {suggest(scoring, _SCORING)}"
    counts = {"top_k": top_k, "groups": groups, "top_groups": top_groups, "group_top": group_top}
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            return f"top_k, groups and the like must be positive integers, but {name} is {count!r}"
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
        group_top=1 if group_top == 2 and experts < 2 * groups else group_top,
        out_dtype=dtypes.name(out_dtype),
        keep_logits=False,
    )
    if complaint := form.objection(experts):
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
