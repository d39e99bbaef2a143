"""The op `fxprecision::scan`: a recurrent layer, as `kernels.body.recurrence` defines it.

On a GPU the state has more rows than S. Its gradient is that of the S which it stands for, and
zeros after it, since only this op reads a state.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxprecision.aliases import Args
from fxprecision.kernels import dispatch
from fxprecision.kernels.body import choice, recurrence
from fxprecision.kernels.body.recurrence import Operands, Rule
from fxprecision.kernels.body.reference import Reference
from fxprecision.ops import rules


def _wide(v: Tensor) -> torch.dtype:
    return torch.float64 if v.dtype == torch.float64 else torch.float32


def _kernels(kernel: str, v: Tensor) -> Reference:
    return choice.kernels_for("torch" if v.dtype == torch.float64 else kernel, v.device)


def state_shape(q: Tensor, v: Tensor, delta: bool, kernel: str) -> tuple[int, ...]:
    (batch, _, heads, rows), depth = v.shape, q.shape[3]
    if v.dtype != torch.float64 and choice.family(kernel, v.device) == dispatch.TRITON:
        rows = recurrence.rows_with_a_chunk(depth, rows, delta)
    return batch, heads, rows, depth


def _whole_state(state: Tensor | None, shape: tuple[int, ...], v: Tensor) -> Tensor:
    """A state may also be S alone, as the model's own code leaves it."""
    if state is None:
        return v.new_zeros(shape, dtype=_wide(v))
    if state.shape != shape:
        if state.shape != (*shape[:2], v.shape[3], shape[3]):
            raise ValueError(
                f"a recurrent layer's cached state is {tuple(state.shape)}, not {shape}; it is "
                "of another batch, or was made on another kind of device"
            )
        state = F.pad(state, (0, 0, 0, shape[2] - v.shape[3]))
    return state.to(_wide(v)).contiguous()


def _check(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> None:
    """The kernels read by these sizes, and would read beyond an operand that lacks them."""
    fits = q.shape == k.shape and q.shape[:2] == v.shape[:2] and not v.shape[2] % q.shape[2]
    fits = fits and beta.shape == decay.shape[:3] == v.shape[:3]
    if not fits or decay.shape[3] not in (1, q.shape[3]):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v, decay, beta))
        raise ValueError(f"the q, k, v, decay and beta of a recurrent layer do not fit: {shapes}")


def _scan(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, decay, beta, state, marks, delta, normalises, dtype, kernel = arguments
    _check(q, k, v, decay, beta)
    state = _whole_state(state, state_shape(q, v, delta, kernel), v)
    if not v.numel():
        return v.new_empty(v.shape, dtype=dtype), state.clone()
    marks = None if marks is None else marks.to(torch.int8).expand(v.shape[:2]).contiguous()
    given = _operands(q, k, v, decay, beta, state)
    return _kernels(kernel, given.v).scan(given, marks, Rule(delta, normalises, dtype))


def _operands(*tensors: Tensor) -> Operands:
    q, k, v, decay, beta, state = tensors
    common = v.dtype if q.dtype == k.dtype == v.dtype else state.dtype
    q, k, v = ((x if x.stride(3) == 1 else x.contiguous()).to(common) for x in (q, k, v))
    decay, beta = (x.to(state.dtype).contiguous() for x in (decay, beta))
    return Operands(q, k, v, decay, beta, state)


def in_place(
    operands: list[Tensor], pool: Tensor, slots: Tensor, marks: Tensor, rule: Rule, kernel: str
) -> Tensor:
    """The op's output, for rows whose states are those at `slots` in an engine's `pool`."""
    given = _operands(*operands, pool)
    return _kernels(kernel, given.v).scan_in_place(given, slots, marks, rule)


def _fake(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, delta, _, dtype, kernel = rest
    state = v.new_empty(state_shape(q, v, delta, kernel), dtype=_wide(v))
    return v.new_empty(v.shape, dtype=dtype), state


def _gradients(grad: Tensor, state_grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *tensors, state, marks, delta, normalises, kernel = arguments
    into = _empty_gradients(grad, state_grad, *arguments)
    width, wide = grad.shape[3], _wide(tensors[2])
    whole = _whole_state(state, state_grad.shape, tensors[2])
    q, k, v, decay, beta, grad = (x.to(wide) for x in (*tensors, grad))
    if marks is not None:  # padding becomes a token that changes nothing, and a start decays to 0
        kinds = marks[:, :, None, None]
        q, k, v, decay, grad = (x.where(kinds != 0, 0) for x in (q, k, v, decay, grad))
        decay = decay.masked_fill(kinds == recurrence.START, -torch.inf)
        beta = beta.where(kinds[..., 0] != 0, 0)
    inverses = [recurrence.inverse_length(x) for x in (q, k) if normalises]
    if normalises:
        q, k = q * inverses[0], k * inverses[1]
    scale = q.shape[3] ** -0.5 if delta else 1
    given = Operands(*(x.contiguous() for x in (q * scale, k, v, decay, beta, whole)))
    later = state_grad[:, :, :width].to(wide).contiguous()
    found = [*recurrence.empty_gradients(given)[:5], later]
    if v.numel():
        found = [*_kernels(kernel, v).scan_grad(given, grad.contiguous(), later, delta)]
    found[:2] = [x.unflatten(2, (q.shape[2], -1)).sum(3) for x in found[:2]]
    found[0] *= scale
    for i, (unit, inverse) in enumerate(zip((q, k), inverses, strict=False)):
        found[i] = (found[i] - unit * (unit * found[i]).sum(-1, True)) * inverse
    if marks is not None:
        found[3].masked_fill_(kinds != recurrence.TOKEN, 0)
    for target, values in zip(into[:5], found, strict=False):
        target.copy_(values)
    if state is not None:
        into[5].zero_()[:, :, :width] = found[5]
    return into


def _empty_gradients(grad: Tensor, state_grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(grad.new_empty(0) if x is None else x.new_empty(x.shape) for x in arguments[:6])


def _save(ctx: Any, inputs: Args, output: object) -> None:
    *tensors, delta, normalises, _, kernel = inputs
    ctx.save_for_backward(*tensors)
    ctx.options = delta, normalises, kernel


def _backward(ctx: Any, grad: Tensor, state_grad: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    found = rules.entry(_SCAN_GRAD)(grad, state_grad, *saved, *ctx.options)
    return *found[:5], None if saved[5] is None else found[5]


def _no_second_derivative(ctx: object, *_: object) -> None:
    raise NotImplementedError(
        "a recurrent layer has no second derivative under a rule for the body"
    )


rules.define("scan", _scan, _fake, _save, _backward)
_SCAN_GRAD = rules.define("scan_grad", _gradients, _empty_gradients, backward=_no_second_derivative)
