"""The ops of log-probs and losses, which store no logits."""

from typing import Any

import torch
from torch import Tensor

from fxprecision import events
from fxprecision._torch import dispatcher
from fxprecision.aliases import Args
from fxprecision.ir import dtypes
from fxprecision.ir.spec import Spec
from fxprecision.kernels import dispatch, losses
from fxprecision.kernels.losses import Head
from fxprecision.kernels.tails.stats import dtype_of
from fxprecision.ops import gemm
from fxprecision.ops.rules import define, entry


def _checked(spec: str, head: Head) -> Spec:
    x, weight, bias, labels, active, per_token = head
    if x.dim() != 2 or labels.shape != x.shape[:1] or labels.device != x.device:
        raise ValueError(f"expected one label on {x.device} for each row of x")
    if active is not None and (active.shape, active.dtype) != (labels.shape, torch.bool):
        raise ValueError("expected one bool for each token, to say whether it counts")
    return gemm.check("stats", spec, x, weight, bias=bias, labels=labels, per_token=per_token)


def _stats(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, spec: str, *more: Tensor | None
) -> Tensor:
    events.note_op(weight, spec)
    head = Head(x, weight, bias, labels, *more)
    return losses.stats(_checked(spec, head), head)


def _fake_stats(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, spec: str, *more: Tensor | None
) -> Tensor:
    decoded = _checked(spec, Head(x, weight, bias, labels, *more))
    return x.new_empty((4, x.shape[0]), dtype=dtype_of(decoded))


def save(ctx: Any, inputs: Args, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4], output, *inputs[5:])
    ctx.spec = inputs[4]


def backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    saved, wanted = ctx.saved_tensors, [bool(flag) for flag in ctx.needs_input_grad[:3]]
    grads = entry(token_stats_grad)(*saved[:5], grad, wanted, ctx.spec, *saved[5:])
    return [g if w else None for g, w in zip(grads, wanted, strict=True)]


def _grad(*arguments: Any) -> tuple[Tensor, ...]:
    stats, grad, wanted, spec = arguments[4:8]
    head = Head(*arguments[:4], *arguments[8:])
    decoded = _checked(spec, head)
    if not stats.shape == grad.shape == (4, len(head.x)) or len(wanted) != 3:
        raise ValueError(f"expected statistics and their gradient as [4, {len(head.x)}]")
    dispatch.check_storage(stats, grad)
    return losses.gradients(decoded, head, stats, grad, wanted)


def _fake_grad(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    stats, wanted = rest[1], rest[3]
    likes = (x, weight, stats if bias is None else bias)
    return tuple(t.new_empty(t.shape if w else 0) for t, w in zip(likes, wanted, strict=True))


def _total(*arguments: Any) -> tuple[Tensor, ...]:
    (wanted, spec), head = arguments[4:6], Head(*arguments[:4], *arguments[6:])
    events.note_op(head.weight, spec)
    return losses.total_with_gradients(_checked(spec, head), head, wanted)


def _fake_total(*arguments: Any) -> tuple[Tensor, ...]:
    (wanted, spec), head = arguments[4:6], Head(*arguments[:4], *arguments[6:])
    decoded, shapes = _checked(spec, head), (head.x.shape, head.weight.shape, head.weight.shape[:1])
    wide = dtypes.BY_NAME[decoded.accumulate]
    sizes = [shape if is_wanted else 0 for shape, is_wanted in zip(shapes, wanted, strict=True)]
    grads = [head.x.new_empty(size, dtype=wide) for size in sizes]
    return head.x.new_empty((), dtype=dtype_of(decoded)), *grads


def _save_total(ctx: Any, inputs: Args, output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    pairs = zip(inputs[:3], inputs[4], strict=True)
    ctx.dtypes = [operand.dtype if wanted else None for operand, wanted in pairs]


def _total_backward(ctx: Any, grad: Tensor | None, *_: object) -> list[Tensor | None]:
    pairs = zip(ctx.dtypes, ctx.needs_input_grad, strict=False)
    if torch.is_grad_enabled() or any(needed and dtype is None for dtype, needed in pairs):
        raise NotImplementedError(
            "fxprecision's fused loss takes its gradients in the forward pass, so it has no "
            "second derivative, and none for an operand that was frozen when it was compiled"
        )
    return [
        (unit * grad).to(dtype) if dtype and grad is not None else None
        for unit, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
    ]


def _check_labels(labels: Tensor, size: int, ignore_index: int | None) -> Tensor:
    dispatch.check_storage(labels)
    labels = labels.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    bad = (labels < 0) | (labels >= size)
    if ignore_index is not None:
        bad &= labels != ignore_index
    if not labels.is_cpu:
        dispatcher.assert_on_device(~bad.any(), f"a label is outside the vocabulary of {size}")
    elif bad.any():
        raise IndexError(f"label {int(labels[bad][0])} is outside the vocabulary of {size}")
    return labels


def _check_temperature(temperature: Tensor) -> Tensor:
    valid = (temperature > 0) & temperature.isfinite()
    if not temperature.is_cpu:
        dispatcher.assert_on_device(valid.all(), "a temperature is not positive and finite")
    elif not valid.all():
        wrong = float(temperature[~valid][0])
        raise ValueError(f"each temperature must be positive and finite, got {wrong}")
    return temperature.new_zeros(())


# Returns the statistics of `softmax_stats` as [4, tokens].
token_stats = define("token_stats", _stats, _fake_stats, save, backward)
token_stats_grad = define("token_stats_grad", _grad, _fake_grad)
# Returns the sum of the labels' log-probs, then the `wanted` gradients that its backward scales.
total_log_prob = define("total_log_prob", _total, _fake_total, _save_total, _total_backward)
# An op, so that the check survives compilation and costs a GPU no synchronisation.
checked_labels = define(
    "checked_labels",
    _check_labels,
    lambda labels, size, ignore_index: labels.new_empty(labels.shape, dtype=torch.int64),
)
# Returns 0, for the caller to add.
checked_temperature = define("checked_temperature", _check_temperature, lambda t: t.new_zeros(()))
