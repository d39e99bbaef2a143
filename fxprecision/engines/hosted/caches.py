"""What a hosted model's layers keep between tokens, and the form in which an engine offers it."""

import itertools
import math
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from fxprecision.aliases import Function
from fxprecision.kernels.body.pages import Pages
from fxprecision.kernels.body.recurrence import START, TOKEN


class Attention(NamedTuple):
    """One attention layer, on this rank.

    Attributes:
        heads: Those of its keys.
        window: The most keys that a token sees, or 0 for all.
        own: The model's "eager" attention, where a trainer runs that and not our kernel.
    """

    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    window: int
    scale: float
    own: Function | None

    def bytes_per_token(self) -> int:
        return self.heads * (self.key_width + self.value_width) * self.dtype.itemsize


class State(NamedTuple):
    """One tensor that a recurrent layer keeps for each sequence."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Layers(NamedTuple):
    """A model's layers of each kind, in the order in which they run."""

    attention: list[Attention]
    convolutions: list[State]
    scans: list[State]

    def recurrent(self) -> list[tuple[State, ...]]:
        """Return each scan's state with that of its convolution. Either may be missing."""
        pairs = itertools.zip_longest(self.scans, self.convolutions)
        return [tuple(state for state in pair if state is not None) for pair in pairs]


class Rows(NamedTuple):
    """Neighbouring requests with equally many new tokens, which a recurrent layer runs together.

    Attributes:
        tokens: Their part of the flat batch.
        slots: [rows] in int32, each one's place in the pools of states.
        marks: [rows, tokens of each], as in `body.token_marks`.
    """

    tokens: slice
    slots: Tensor
    marks: Tensor


class States(NamedTuple):
    """One recurrent layer's cache, for one step. `pools` are as in `Layers.recurrent`."""

    pools: tuple[Tensor, ...]
    rows: list[Rows]


class Caches(Protocol):
    """An engine's caches at its present step. Without any, as it measures memory, they are None."""

    def pages(self, layer: int) -> Pages | None: ...

    def states(self, layer: int) -> States | None: ...

    def outside_graphs(self, function: Function, *tensors: Tensor) -> None:
        """Call `function`, and again in each replay of a CUDA graph for mixed requests."""


def runs_of(starts: list[int]) -> list[tuple[slice, slice]]:
    """Return the requests and the tokens of each run of requests with equally many tokens."""
    found, first = [], 0
    for count, run in itertools.groupby(b - a for a, b in itertools.pairwise(starts)):
        stop = first + len(list(run))
        found += [(slice(first, stop), slice(starts[first], starts[stop]))] * bool(count)
        first = stop
    return found


def in_rows(on_the_host: list[int], starts: Tensor, lengths: Tensor, slots: Tensor) -> list[Rows]:
    """Group requests by their `starts` [R + 1]. `lengths` [R] count their cached and new tokens.

    A decoding graph is replayed with fewer requests than it was captured with. So whether a row
    is padding is read on the device, and such a row gets slot 0, which engines give to nobody.
    """
    new = starts.diff()
    firsts = (torch.where(lengths == new, START, TOKEN) * (new > 0)).to(torch.int8)[:, None]
    slots, found = (slots * (new > 0)).int(), []
    for rows, tokens in runs_of(on_the_host):
        later = (tokens.stop - tokens.start) // (rows.stop - rows.start) - 1
        found.append(Rows(tokens, slots[rows], F.pad(firsts[rows], (0, later), value=TOKEN)))
    return found
