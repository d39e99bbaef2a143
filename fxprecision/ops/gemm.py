"""`fxprecision::linear`: a GEMM and its epilogue. Its backward pass is the same op twice."""

import math
from typing import Any

import torch
from torch import Tensor

from fxprecision.ir import dtypes, steps
from fxprecision.ir.spec import Spec, decode
from fxprecision.kernels import dispatch, softmax_stats
from fxprecision.ops import witness
from fxprecision.ops.library import define

_FLOATS = frozenset(dtypes.FLOATS)


def as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def with_rows_of(x: Tensor, result: Tensor) -> Tensor:
    """Undo `as_rows` in place: autograd would forbid the caller to modify a view made in an op."""
    return result.resize_((*x.shape[:-1], result.shape[1]))


def check_operands(x: Tensor, weight: Tensor, *biases: Tensor | None) -> None:
    """The kernels take raw pointers, so nothing reaches them unchecked."""
    shape, lead = weight.shape, x.shape
    if len(shape) != 2 or not lead or lead[-1] != shape[1]:
        shapes = f"x is {tuple(lead)} and the weight {tuple(shape)}"
        raise ValueError(f"expected x as [..., K] and the weight as [N, K], but {shapes}")
    if x.dtype not in _FLOATS:
        raise TypeError(f"expected {', '.join(dtypes.BY_NAME)} operands, got {x.dtype}")
    for tensor in (weight, *biases):
        if tensor is None:
            continue
        if tensor is not weight and tensor.shape != (shape[0],):
            raise ValueError(f"expected a bias of shape ({shape[0]},), got {tuple(tensor.shape)}")
        if tensor.dtype not in _FLOATS:
            raise TypeError(f"expected {', '.join(dtypes.BY_NAME)} operands, got {tensor.dtype}")
        if not (x.is_cpu and tensor.is_cpu) and tensor.device != x.device:
            raise ValueError(f"operands are on both {x.device} and {tensor.device}")


def _compute(x: Tensor, weight: Tensor, bias: Tensor | None, spec: str) -> Tensor:
    check_operands(x, weight, bias)
    if witness.watchers:
        witness.note(weight, spec)
    out = dispatch.run("store", spec, as_rows(x), weight, bias)
    return out if x.dim() == 2 else with_rows_of(x, out)


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, spec: str) -> Tensor:
    check_operands(x, weight, bias)
    dtype = dtypes.BY_NAME[decode(spec).out_dtype]
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.spec = decode(inputs[3])


def gradients(
    spec: Spec, grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Return the gradients of x, weight and bias, given the one at the finished logits."""
    rows, grad = as_rows(x), as_rows(grad)
    if spec.accumulate == "float64":
        grad = grad.double()
    elif any(step.op not in ("bias", "cast") for step in spec.steps):
        grad = steps.widened(grad)
    raw = None
    if not steps.is_affine(spec.steps):
        raw = linear(rows, weight, None, softmax_stats.raw_spec(spec).encode())
    grad, at_bias = steps.pull_back(spec.steps, grad, raw, bias)
    g_x = g_weight = g_bias = None
    if wanted[0]:
        for_x = softmax_stats.grad_spec(spec, spec.w_casts, dtypes.name(x.dtype))
        g_x = linear(grad, weight.t(), None, for_x.encode()).view(x.shape)
    if wanted[1]:
        for_weight = softmax_stats.grad_spec(spec, spec.x_casts, dtypes.name(weight.dtype))
        g_weight = linear(grad.t(), rows.t(), None, for_weight.encode())
    if bias is not None and at_bias is not None and wanted[2]:
        g_bias = at_bias.sum(0, dtype=torch.promote_types(grad.dtype, torch.float32)).to(bias.dtype)
    return g_x, g_weight, g_bias


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias = ctx.saved_tensors
    return *gradients(ctx.spec, grad, x, weight, bias, ctx.needs_input_grad), None


linear = define(
    "linear(Tensor x, Tensor weight, Tensor? bias, str spec) -> Tensor",
    _compute,
    _fake,
    _save,
    _backward,
)
