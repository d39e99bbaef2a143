"""The kernels as plain functions. They are differentiable, and work under any compile backend."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxprecision._torch.dynamo_hints import constant, specialised
from fxprecision.errors import suggest
from fxprecision.ir import dtypes
from fxprecision.ir.spec import KERNELS, Routing, Spec
from fxprecision.ir.steps import BIAS, TOKEN, Step, Steps, softcap_steps
from fxprecision.ops import routing, sharded
from fxprecision.ops.label_ops import token_log_probs
from fxprecision.ops.rules import entry
from fxprecision.ops.token_stats import checked_temperature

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
    """Compute `x @ weight.T + bias` with fp32's accuracy, without upcasting the operands.

    Each product is exact, and the sum is in fp32 (in float64 if an operand is), whatever autocast
    and torch's matmul flags say.

    Args:
        x: Hidden states, [..., K], in bf16, fp16, fp32 or float64.
        weight: [N, K], in any of those dtypes. It need not match `x`.
        bias: [N], in any of those dtypes.
        out_dtype: The dtype of the result.
        scale: Multiplies the logits after the bias.
        softcap: Then turns each logit z into `softcap * tanh(z / softcap)`.
        batch_invariant: Give a token the same bits alone or in any batch.
        kernel: "auto", "triton" or "torch".

    Returns:
        The logits, [..., N], in `out_dtype`.

    Raises:
        ValueError: If the shapes or devices do not match, or an option has a bad value.
        TypeError: If an operand is no floating tensor.

    Example:
        >>> x, weight = torch.randn(4, 256).bfloat16(), torch.randn(64, 256).bfloat16()
        >>> fxprecision.linear(x, weight, softcap=30.0).dtype
        torch.float32
    """
    _check_tensors(x=x, weight=weight)
    if (reason := sharded.unsupported_reason(x, weight, bias)) is not None:
        raise ValueError(f"cannot run this GEMM: {reason}")
    common = (_accumulate(x, weight), batch_invariant, kernel)
    spec = _head_spec(*common, out_dtype, _fixed(scale), specialised(softcap))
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
    """Run a whole MoE router in one op: the GEMM, scoring and top-k.

    The lowest id wins a tie, and NaN ranks first.

    Args:
        x: Hidden states, [..., K], in bf16, fp16, fp32 or float64.
        weight: The router's weight, [experts, K], in any of those dtypes.
        top_k: How many experts each token gets.
        bias: Added to the logits; [experts], any float dtype.
        scoring: "softmax", "sigmoid" or "sqrt_softplus".
        score_after: Score only the chosen logits, after the top-k.
        selection_bias: `e_score_correction_bias`; [experts], any float dtype. It is added to the
            scores to choose the experts, and is no part of the top-k weights.
        groups: Split the experts into this many equal groups.
        top_groups: Choose only within this many of them.
        group_top: A group ranks by the sum of this many of its best scores.
        renormalize: Make each token's top-k weights sum to 1.
        scale: Then multiply them by this.
        out_dtype: The dtype of the top-k weights.
        batch_invariant: Give a token the same bits alone or in any batch.
        kernel: "auto", "triton" or "torch".
        ids: Experts to use in place of the router's choice; [..., top_k], any integer dtype. A
            token with -1 in every slot chooses for itself.

    Returns:
        `topk_weights`, [..., top_k] in `out_dtype`, and `topk_ids`, the same in int64, best first.

    Raises:
        ValueError: If the shapes or counts do not fit, or a given id is out of range or repeated.
        TypeError: If an operand has the wrong kind of dtype.

    Example:
        >>> x, weight = torch.randn(4, 256).bfloat16(), torch.randn(64, 256).bfloat16()
        >>> topk_weights, topk_ids = fxprecision.route(x, weight, 8, renormalize=True)
        >>> topk_ids.shape
        torch.Size([4, 8])
    """
    _check_tensors(x=x, weight=weight)
    if weight.dim() != 2:
        raise ValueError(f"expected the weight as [experts, K], got {tuple(weight.shape)}")
    common = (_accumulate(x, weight), batch_invariant, kernel)
    experts = specialised(weight.shape[0])
    counts = (experts, specialised(top_k), specialised(groups), specialised(top_groups))
    rest = (scoring, score_after, renormalize, _fixed(scale), out_dtype)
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
    """Compute the log-prob of each label from an lm_head, without storing the logits.

    The logits are `x @ weight.T`. They get the bias, scale, softcap and temperature, in that order.

    Args:
        x: Hidden states, [..., K], in bf16, fp16, fp32 or float64.
        weight: The head's weight, [vocabulary, K], in any of those dtypes. It may be a DTensor
            that is sharded by row.
        labels: One token id for each row of `x`; [...], any integer dtype.
        bias: [vocabulary], any float dtype.
        softcap: Turns each logit z into `softcap * tanh(z / softcap)`.
        temperature: Divides the logits. A number, or a tensor that broadcasts to `labels`.
        ignore_index: A token with this label costs no work, and its results are 0.
        entropy: Also return the entropy of each token's distribution.
        scale: Multiplies the logits.
        grad_dtype: What the gradient at the logits is rounded to. bfloat16 halves the backward
            pass's matrix work on a GPU or with AMX.
        batch_invariant: Give a token the same bits alone or in any batch: those of
            `(logits / temperature).log_softmax(-1)`, for a head under the preset `bitwise`.
        kernel: "auto", "triton" or "torch".

    Returns:
        The log-probs, fp32 and shaped like `labels`. With `entropy`, a pair of such tensors.

    Raises:
        IndexError: If a label is outside the vocabulary. On CUDA that is a device-side assert.
        ValueError: If the shapes do not match, or a temperature is not positive and finite.
        TypeError: If an operand has the wrong kind of dtype.

    Example:
        >>> x, weight = torch.randn(3, 256).bfloat16(), torch.randn(1000, 256).bfloat16()
        >>> fxprecision.log_probs(x, weight, torch.tensor([7, -100, 42]), temperature=0.7).shape
        torch.Size([3])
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
    # On CUDA, torch divides by a number and by a tensor with different roundings.
    divisor = None
    if batch_invariant and each is not None and not isinstance(temperature, Tensor):
        divisor, each = specialised(temperature), None
    common = (_accumulate(x, weight), batch_invariant, kernel, torch.float32)
    options = (_fixed(scale), specialised(softcap), each is not None, entropy or learnt)
    spec = _checked(_head_spec(*common, *options, grad_dtype, batch_invariant, divisor))
    fixed = None if each is None else each.detach()
    picked, spread = token_log_probs(x, weight, bias, labels, ignore_index, spec, fixed)
    if learnt and each is not None:  # d log p / dT = -(log p + entropy) / T
        slope = (-(picked + spread) / each).detach().nan_to_num(0.0, 0.0, 0.0)
        picked = picked + (each - each.detach()) * slope
    return (picked, spread) if entropy else picked


def _for_each_token(
    temperature: float | Tensor, labels: Tensor, ignore_index: int
) -> Tensor | None:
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


def _fixed(scale: float | None) -> float | None:
    if isinstance(scale, Tensor) and scale.requires_grad and torch.is_grad_enabled():
        raise TypeError(
            "scale is a constant of the kernel, and gets no gradient; multiply the result by it, "
            "or give log_probs its inverse as the temperature"
        )
    return specialised(scale)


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
    """Return a spec, or raise the problem that its builder returned in its place.

    The builders do not raise themselves, because Dynamo would bury their exception.
    """
    if not spec.startswith("{"):
        raise ValueError(spec)
    return spec


def _bad_option(kernel: str, **named: torch.dtype) -> str | None:
    if kernel not in KERNELS:
        return f"unknown kernel {kernel!r}; {suggest(kernel, KERNELS)}"
    for name, dtype in named.items():
        if dtype not in dtypes.FLOATS:
            return f"{name} must be one of torch's {', '.join(dtypes.BY_NAME)}, got {dtype!r}"
    return None


def _remembered(build: Callable[..., str]) -> Callable[..., str]:
    """Cache a builder of specs, which costs several times as much as a small call of the op."""
    cached = functools.lru_cache(maxsize=256, typed=True)(build)

    @constant
    def spec(*options: object) -> str:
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
    whole_rows: bool = False,
    divisor: float | None = None,
) -> str:
    if problem := _bad_option(kernel, out_dtype=out_dtype, grad_dtype=grad_dtype):
        return problem
    if softcap is not None and not (isinstance(softcap, int | float) and 0 < softcap < math.inf):
        return f"softcap must be a positive, finite number, got {softcap!r}"
    steps: Steps = (BIAS,)
    steps += () if scale is None else (Step("mul", float(scale)),)
    steps += () if softcap is None else softcap_steps(softcap)
    steps += (Step("div", TOKEN),) if tempered else ()
    steps += () if divisor is None else (Step("div", float(divisor)),)
    return Spec(
        accumulate=accumulate,
        steps=steps,
        whole_rows=bool(whole_rows),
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
    if problem := _bad_option(kernel, out_dtype=out_dtype):
        return problem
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
    if problem := form.unsupported_reason(experts):
        return problem
    if top_k > (available := experts // groups * top_groups):
        return f"top_k is {top_k}, but the {top_groups} open groups hold only {available} experts"
    return Spec(
        accumulate=accumulate,
        out_dtype=accumulate,
        routing=form,
        batch_invariant=bool(batch_invariant),
        kernel=kernel,
    ).encode()
