"""The tiles, scratch space and launches of `scan.py` and `scan_grad.py`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxprecision.aliases import Function
from fxprecision.kernels.body import recurrence
from fxprecision.kernels.body.recurrence import CHUNK, Operands, Rule
from fxprecision.kernels.gpu.body import scan, scan_grad
from fxprecision.kernels.problem import power_of_two

_STRIP = 16  # the values of a program that walks a head's chunks
_TILE = 512  # the values of the state that a program holds, in Mamba's form


def _cdiv(n: int, unit: int) -> int:
    return -(-n // unit)


def _lanes(size: int) -> int:
    return max(16, power_of_two(size))


def _rows(state: Tensor, slots: Tensor | None, unread: Tensor) -> tuple[Tensor, int, int]:
    """Return the arguments of `scan.state_of`. With or without slots it is the same binary."""
    return unread if slots is None else slots, int(slots is not None), state.stride(0)


def _prepared(
    launch: Function,
    given: Operands,
    marks: Tensor | None,
    rule: Rule,
    final: Tensor,
    scale: float,
    slots: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the plan, the records and the decays of whole chunks."""
    q, k, v, decay, beta, state = given
    (batch, tokens, heads, width), depth = v.shape, q.shape[3]
    lanes, windows = _lanes(depth), _cdiv(tokens, CHUNK)
    terms = 3 if v.dtype == torch.float32 else 2  # two keep 16 bits, far more than v has
    plan = state.new_empty((batch, 2 * tokens + 1), dtype=torch.int32)
    shape = batch * heads, CHUNK + tokens, terms, CHUNK + (2 + rule.delta) * lanes
    records = state.new_empty(shape, dtype=torch.bfloat16)
    ends, size = state.new_empty((batch * heads, windows, lanes)), state[0, 0].numel()
    age_at = (width + CHUNK + 1) * depth
    launch(scan.plan, (batch, 1), marks, state, plan, *_rows(state, slots, plan), tokens, age_at)
    launch(
        scan.prepare, (batch * heads, windows),
        q, k, decay, beta, state, plan, records, ends, final, *_rows(state, slots, plan),
        tokens, heads, heads // q.shape[2], size, *q.stride()[:3], *k.stride()[:3], scale,
        depth, lanes, width, decay.shape[3], int(rule.delta), rule.normalises, terms,
        warps=4 if lanes <= 64 else 8,
    )  # fmt: skip
    return plan, records, ends


def forward(
    launch: Function, given: Operands, marks: Tensor | None, rule: Rule, slots: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """With `slots`, it changes those rows of the state in place."""
    q, k, v, decay, _, state = given
    (batch, tokens, heads, width), depth = v.shape, q.shape[3]
    out = (v.new_empty if marks is None else v.new_zeros)(v.shape, dtype=rule.dtype)
    final, lanes = state, _lanes(depth)
    if slots is None:
        final = (torch.zeros_like if CHUNK * width % depth else torch.empty_like)(state)
    if recurrence.is_by_channel(width, rule.delta):
        marks = v.new_ones((batch, tokens), dtype=torch.int8) if marks is None else marks
        launch(
            scan.by_channel, (batch, _cdiv(heads, own := max(1, _TILE // lanes))),
            *given, marks, out, final, *_rows(state, slots, v.new_empty(1, dtype=torch.int32)),
            tokens, heads, heads // q.shape[2],
            *q.stride()[:3], *k.stride()[:3], *v.stride()[:3], depth, lanes, decay.shape[3], own,
        )  # fmt: skip
        return out, final
    scale = depth**-0.5 if rule.delta else 1.0
    plan, records, ends = _prepared(launch, given, marks, rule, final, scale, slots)
    launch(
        scan.carry, (batch * heads, _cdiv(width, _STRIP)),
        v, state, plan, records, ends, out, final, *_rows(state, slots, plan), tokens, heads,
        state[0, 0].numel(), *v.stride()[:3], depth, lanes, width, _STRIP, int(rule.delta),
        records.shape[2], warps=4 if lanes <= 64 else 8,
    )  # fmt: skip
    return out, final


def _matrix_of(state: Tensor, width: int) -> Tensor:
    """Return the S [B, H, V, K] that a state with an open chunk stands for."""
    matrix, z, gone, age, rests = state.tensor_split(
        [width + n for n in (0, CHUNK, CHUNK + 1, CHUNK + 2)], 2
    )
    rests = rests.flatten(2)[..., : CHUNK * width].unflatten(2, (CHUNK, width))
    return matrix * gone.where(age > 0, 1) + (rests.mT.double() @ z.double()).float()


def _by_channel(launch: Function, given: Operands, grad: Tensor, later: Tensor) -> Operands:
    (batch, tokens, heads, _), depth = given.v.shape, given.q.shape[3]
    whole = given._replace(decay=given.decay.expand(-1, -1, -1, depth).contiguous())
    found, lanes = Operands(*recurrence.empty_gradients(whole)), _lanes(depth)
    launch(
        scan_grad.by_channel, (batch, _cdiv(heads, own := max(1, _TILE // lanes))),
        *whole, grad, later, torch.empty_like(whole.decay), *found,
        tokens, heads, heads // given.q.shape[2], depth, lanes, own,
    )  # fmt: skip
    return found._replace(decay=found.decay.sum_to_size(given.decay.shape))


def backward(
    launch: Function, given: Operands, grad: Tensor, later: Tensor, delta: bool
) -> Operands:
    (batch, count, heads, width), depth = given.v.shape, given.q.shape[3]
    if recurrence.is_by_channel(width, delta):
        return _by_channel(launch, given, grad, later)
    tensors = [*given[:5], grad]
    if extra := -count % CHUNK:  # a token of zeros changes nothing
        tensors = [F.pad(x, (0, 0) * (x.dim() - 2) + (0, extra)) for x in tensors]
    q, k, v, decay, beta, grad = tensors
    tokens, lanes, empty = count + extra, _lanes(depth), torch.zeros_like(given.state)
    padded, rule = Operands(q, k, v, decay, beta, empty), Rule(delta, False, v.dtype)
    _, records, ends = _prepared(launch, padded, None, rule, torch.empty_like(empty), 1.0)
    states, laters = v.new_empty((2, batch * heads, tokens // CHUNK, width, depth))
    for_v, for_state = torch.empty_like(v), torch.empty_like(later)
    launch(
        scan_grad.edges, (batch * heads, _cdiv(width, _STRIP)),
        v, grad, _matrix_of(given.state, width).contiguous(), later, records, ends, states, laters,
        for_v, for_state, tokens, heads, depth, lanes, width, _STRIP, int(delta), records.shape[2],
        warps=4 if lanes <= 64 else 8,
    )  # fmt: skip
    del records
    strip = min(_lanes(width), max(16, 8192 // lanes))
    strips, by_key = _cdiv(width, strip), (batch, tokens, heads, depth)
    reads, *parts = (v.new_empty((strips, *s)) for s in (*[by_key] * 3, decay.shape, beta.shape))
    launch(
        scan_grad.within, (batch * heads * tokens // CHUNK, strips),
        q, k, v, decay, beta, grad, for_v, states, laters, torch.empty_like(v), reads, *parts,
        tokens, heads, heads // q.shape[2], depth, lanes, width, strip, decay.shape[3], delta,
        warps=8,
    )  # fmt: skip
    for_q, for_k, for_decay, for_beta = (part.sum(0)[:, :count] for part in parts)
    return Operands(for_q, for_k, for_v[:, :count], for_decay, for_beta, for_state)
