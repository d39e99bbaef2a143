"""`fxprecision::token_stats`: what log-probs and entropy need of a head, with no logits stored."""

from typing import Any

import torch
from torch import Tensor

from fxprecision import torch_private
from fxprecision.ir.spec import decode
from fxprecision.kernels import dispatch, softmax_stats
from fxprecision.ops import gemm, witness
from fxprecision.ops.library import define


def _compute(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, spec: str) -> Tensor:
    _check(x, weight, bias, labels)
    if witness.watchers:
        witness.note(weight, spec)
    return dispatch.run("stats", spec, x, weight, bias, labels)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> None:
    gemm.check_operands(x, weight, bias)
    if x.dim() != 2 or labels.shape != x.shape[:1] or labels.device != x.device:
        raise ValueError(f"expected one label on {x.device} for each row of x")


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, spec: str) -> Tensor:
    _check(x, weight, bias, labels)
    wide = decode(spec).out_dtype == "float64"
    return x.new_empty((4, x.shape[0]), dtype=torch.float64 if wide else torch.float32)


def _compute_grad(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    stats: Tensor,
    grad: Tensor,
    wanted: list[bool],
    spec: str,
) -> tuple[Tensor, ...]:
    operands = (x, weight, bias, labels)
    kernels = (dispatch.linear, dispatch.stats_grad)
    return tuple(
        softmax_stats.backward_by_tiles(*kernels, decode(spec), operands, stats, grad, wanted)
    )


def _fake_grad(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    stats, wanted = rest[1], rest[3]
    likes = (x, weight, stats if bias is None else bias)
    return tuple(t.new_empty(t.shape if w else 0) for t, w in zip(likes, wanted, strict=True))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4], output)
    ctx.spec = inputs[4]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wanted = [bool(flag) for flag in ctx.needs_input_grad[:3]]
    grads = token_stats_grad(*ctx.saved_tensors, grad, wanted, ctx.spec)
    return *(g if w else None for g, w in zip(grads, wanted, strict=True)), None, None


def _check_labels(labels: Tensor, size: int, ignore_index: int | None) -> Tensor:
    bad = (labels < 0) | (labels >= size)
    if ignore_index is not None:
        bad &= labels != ignore_index
    if not labels.is_cpu:
        torch_private.assert_on_device(~bad.any(), f"a label is outside the vocabulary of {size}")
    elif bad.any():
        raise IndexError(f"label {int(labels[bad][0])} is outside the vocabulary of {size}")
    return labels.to(torch.int64, copy=True, memory_format=torch.contiguous_format)


# Returns the statistics of `softmax_stats` as [4, tokens]. A label may lie in another shard.
token_stats = define(
    "token_stats(Tensor x, Tensor weight, Tensor? bias, Tensor labels, str spec) -> Tensor",
    _compute,
    _fake,
    _save,
    _backward,
)
token_stats_grad = define(
    "token_stats_grad(Tensor x, Tensor weight, Tensor? bias, Tensor labels, Tensor stats,"
    " Tensor grad, bool[] wanted, str spec) -> (Tensor, Tensor, Tensor)",
    _compute_grad,
    _fake_grad,
)
# An op, so that the check survives compilation and costs a GPU no synchronisation.
checked_labels = define(
    "checked_labels(Tensor labels, int size, int? ignore_index) -> Tensor",
    _check_labels,
    lambda labels, size, ignore_index: labels.new_empty(labels.shape, dtype=torch.int64),
)
