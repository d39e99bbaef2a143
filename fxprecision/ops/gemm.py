"""`fxprecision::linear`: a GEMM and its epilogue. Its backward pass is the same op twice."""

import math
from typing import Any

import torch
from torch import Tensor

from fxprecision import events
from fxprecision.aliases import Args
from fxprecision.ir import dtypes, steps
from fxprecision.ir.spec import Spec, decode
from fxprecision.kernels import dispatch
from fxprecision.kernels.problem import with_plain_rows
from fxprecision.ops.rules import define, entry


def as_rows(x: Tensor) -> Tensor:
    if x.dim() == 0:
        raise ValueError("expected x as [..., K], but it is a scalar")
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def with_rows_of(x: Tensor, result: Tensor) -> Tensor:
    """Undo `as_rows` in place: autograd would forbid the caller to modify a view made in an op."""
    return result if x.dim() == 2 else result.resize_((*x.shape[:-1], result.shape[1]))


def check(tail: str, spec: str, x: Tensor, weight: Tensor, **operands: Tensor | None) -> Spec:
    """What a fake rule can check of a call."""
    named = {name: tensor for name, tensor in operands.items() if tensor is not None}
    dispatch.check(tail, decode(spec), as_rows(x), weight, named)
    return decode(spec)


def compute(x: Tensor, weight: Tensor, bias: Tensor | None, spec: str) -> Tensor:
    if x.dim() != 2:
        dispatch.check_storage(x)
    events.note_op(weight, spec)
    return with_rows_of(x, dispatch.run("store", spec, as_rows(x), weight, bias=bias))


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, spec: str) -> Tensor:
    dtype = dtypes.BY_NAME[check("store", spec, x, weight, bias=bias).out_dtype]
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)


def _save(ctx: Any, inputs: Args, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.spec = decode(inputs[3])


def matmul(spec: Spec, x: Tensor, weight: Tensor) -> Tensor:
    return entry(linear)(x, weight, None, dispatch.encode(spec))


def gradients(
    spec: Spec, grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Return the gradients of x, weight and bias, given the one at the finished logits."""
    rows, grad = as_rows(x), as_rows(grad)
    if spec.accumulate == "float64":
        grad = grad.double()
    elif any(step.op not in ("bias", "cast") for step in spec.steps):
        grad = steps.widened(grad)
    raw = None if steps.is_affine(spec.steps) else matmul(spec.raw(), rows, weight)
    grad, at_bias = steps.pull_back(spec.steps, grad, raw, bias)
    grad = with_plain_rows(grad)
    g_x = g_weight = g_bias = None
    if wanted[0]:
        for_x = spec.backward(spec.w_casts, dtypes.name(x.dtype))
        g_x = matmul(for_x, grad, weight.t()).view(x.shape)
    if wanted[1]:
        for_weight = spec.backward(spec.x_casts, dtypes.name(weight.dtype))
        g_weight = matmul(for_weight, grad.t(), with_plain_rows(rows).t())
    if bias is not None and at_bias is not None and wanted[2]:
        g_bias = at_bias.sum(0, dtype=torch.promote_types(grad.dtype, torch.float32)).to(bias.dtype)
    return g_x, g_weight, g_bias


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias = ctx.saved_tensors
    return gradients(ctx.spec, grad, x, weight, bias, ctx.needs_input_grad)


linear = define("linear", compute, _fake, _save, _backward)
