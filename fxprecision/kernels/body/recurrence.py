"""The recurrence of Gated DeltaNet, KDA, Mamba, Mamba-2 and lightning attention, in float64.

Each head has a matrix S [V, K], which a token changes and then reads:

    S = S * exp(decay)
    r = v - S @ k under the delta rule, or else v
    S = S + outer(beta * r, k)
    out = S @ q
"""

from typing import NamedTuple

import torch
from torch import Tensor

PADDING, TOKEN, START = range(3)  # marks, as int8 [B, T]. A start forgets all that came before
EPSILON = 1e-6  # under the root of a length, as in flash-linear-attention
CHUNK = 64


class Operands(NamedTuple):
    """The first three share a dtype, and their last axis is contiguous. The others are contiguous.

    Attributes:
        q: [B, T, G, K], as is k. G divides H.
        v: [B, T, H, V].
        decay: [B, T, H, 1 or K], in the state's dtype, as is beta [B, T, H].
        state: [B, H, V or more, K], in fp32 or float64. Its first rows are S.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    decay: Tensor
    beta: Tensor
    state: Tensor


class Rule(NamedTuple):
    """Which recurrence it is.

    Attributes:
        delta: Whether it follows the delta rule, which also divides q by the root of K.
        normalises: Whether the delta rule first scales q and k to a length of 1.
        dtype: That of the output.
    """

    delta: bool
    normalises: bool
    dtype: torch.dtype


def is_by_channel(width: int, delta: bool) -> bool:
    """Whether it is Mamba's form, in which each channel is a head with one value."""
    return width == 1 and not delta


def rows_with_a_chunk(depth: int, width: int, delta: bool) -> int:
    """Return the rows of K in a state that holds its open chunk too, as a GPU's does."""
    return width if is_by_channel(width, delta) else width + CHUNK + 2 - (-CHUNK * width // depth)


def inverse_length(x: Tensor) -> Tensor:
    return (x.square().sum(-1, True) + EPSILON).rsqrt()


def _token(given: Operands, t: int) -> Operands:
    """Return one token's operands in float64, so that each broadcasts to S [B, H, V, K]."""
    q, k, v, decay, beta = (x[:, t].double() for x in given[:5])
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1)[:, :, None] for x in (q, k))
    return Operands(q, k, v[..., None], decay[:, :, None], beta[..., None, None], given.state)


def _step(matrix: Tensor, token: Operands, delta: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the next S, the decayed one, and r."""
    decayed = matrix * token.decay.exp()
    rest = token.v - (decayed * token.k).sum(-1, True) if delta else token.v
    return decayed + token.beta * rest * token.k, decayed, rest


def scan(given: Operands, marks: Tensor | None, rule: Rule) -> tuple[Tensor, Tensor]:
    """Return the output [B, T, H, V], which is 0 for padding, and the next state.

    S is rounded after each token, as it is in a cache.
    """
    v, scale = given.v, given.q.shape[3] ** -0.5 if rule.delta else 1
    out, final = v.new_empty(v.shape, dtype=rule.dtype), torch.zeros_like(given.state)
    matrix = given.state[:, :, : v.shape[3]]
    marks = v.new_full(v.shape[:2], TOKEN, dtype=torch.int8) if marks is None else marks
    for t, mark in enumerate(marks.T[:, :, None, None, None]):
        token = _token(given, t)
        if rule.normalises:
            q, k = (x * inverse_length(x) for x in token[:2])
            token = token._replace(q=q, k=k)
        new = _step(matrix.where(mark != START, 0), token, rule.delta)[0]
        out[:, t] = ((new * token.q).sum(-1) * scale).where(mark[..., 0] != PADDING, 0)
        matrix = new.to(final.dtype).where(mark != PADDING, matrix)
    final[:, :, : v.shape[3]] = matrix
    return out, final


def empty_gradients(given: Operands) -> list[Tensor]:
    """Those of q and k are [B, T, H, K], one for each head. That of the state is [B, H, V, K]."""
    (batch, tokens, heads, width), depth = given.v.shape, given.q.shape[3]
    shapes = [(batch, tokens, heads, depth)] * 2 + [x.shape for x in given[2:5]]
    return [given.v.new_empty(shape) for shape in (*shapes, (batch, heads, width, depth))]


def gradients(given: Operands, grad: Tensor, state_grad: Tensor, delta: bool) -> tuple[Tensor, ...]:
    """Return the operands' gradients, from those of the output and of the last S.

    Here q and k are already scaled, there are no marks, and all is contiguous and in one dtype.
    """
    found, tokens = Operands(*empty_gradients(given)), given.q.shape[1]

    def steps(first: int, matrix: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        taken = []
        for t in range(first, min(first + CHUNK, tokens)):
            taken.append(_step(matrix, _token(given, t), delta))
            matrix = taken[-1][0]
        return taken

    kept = {0: given.state[:, :, : given.v.shape[3]].double()}
    for first in range(CHUNK, tokens, CHUNK):
        kept[first] = steps(first - CHUNK, kept[first - CHUNK])[-1][0]
    later = state_grad.double()
    for first, start in reversed(kept.items()):
        for t, (matrix, decayed, rest) in reversed(list(enumerate(steps(first, start), first))):
            token, own = _token(given, t), grad[:, t, :, :, None]
            later = later + own * token.q
            written = (later * token.k).sum(-1, True)
            read = token.beta * written * delta
            found.q[:, t] = (matrix * own).sum(2)
            found.k[:, t] = (later * token.beta * rest - decayed * read).sum(2)
            found.v[:, t] = (token.beta * written)[..., 0]
            found.beta[:, t] = (written * rest).sum((2, 3))
            later = later - read * token.k
            found.decay[:, t] = (later * decayed).sum(2).sum_to_size(found.decay[:, t].shape)
            later = later * token.decay.exp()
    found.state.copy_(later)
    return found
