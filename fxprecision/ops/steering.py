"""The ops through which a router's choice is recorded or replayed.

They look their `Tape` up when they run, so that new ids change no compiled graph.
"""

import weakref
from typing import Protocol

import torch
from torch import Tensor

from fxprecision.ops.rules import define


class Tape(Protocol):
    def given(self, x: Tensor, batch: int, restart: bool) -> Tensor:
        """Begin one call of the router on x. Return its ids as [rows, k], -1 to choose freely."""

    def note(self, ids: Tensor, slot: int) -> None:
        """Learn the ids that this call really uses, from `slot` on."""


tapes: weakref.WeakValueDictionary[int, Tape] = weakref.WeakValueDictionary()


def _given(x: Tensor, key: Tensor, batch: int, k: int, restart: bool) -> Tensor:
    ids = tapes[int(key)].given(x, batch, restart)
    return ids.reshape(*x.shape[:-1], k).clone(memory_format=torch.contiguous_format)


def _steer(own: Tensor, given: Tensor, key: Tensor, slot: int) -> Tensor:
    part = given.reshape(-1, given.shape[-1])[:, slot : slot + own.shape[-1]]
    ids = part.reshape(own.shape).where(part.reshape(own.shape) >= 0, own).contiguous()
    tapes[int(key)].note(ids.reshape(part.shape).clone(), slot)
    return ids


given_ids = define(
    "given_ids",
    _given,
    lambda x, key, batch, k, restart: x.new_empty((*x.shape[:-1], k), dtype=torch.int64),
)
steer = define("steer", _steer, lambda own, given, key, slot: own.new_empty(own.shape))
