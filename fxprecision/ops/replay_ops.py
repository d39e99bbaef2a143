"""The ops through which a router's choice is recorded or replayed.

Each takes keys: small CPU tensors that stand for Python objects, which are looked up when the op
runs. So new ids and new batch sizes change no compiled graph, and a recomputation within a compiled
backward pass finds its forward call by the key that it saved. No CUDA graph may hold these ops.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from fxprecision.ops.rules import define

_serials = itertools.count()
_objects: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def key_for(value: object) -> Tensor:
    """Return a key that keeps `value` alive, also as a tensor that autograd has saved."""
    key = torch.tensor([serial := next(_serials)], device="cpu")
    _objects[serial] = key.untyped_storage().value = value  # type: ignore[attr-defined]
    return key


def _found(key: Tensor | None) -> Any:
    return None if key is None else _objects[key.tolist()[0]]


def _begin(
    key: Tensor, tokens: Tensor, axis: int, start: int, later: Tensor | None = None
) -> Tensor:
    return key_for(_found(key).begin(tokens, axis, start if later is None else int(later)))


def _given(
    x: Tensor, key: Tensor, offset: int, k: int, restart: bool, call: Tensor | None = None
) -> Tensor:
    ids = _found(key).given(_found(call), offset, x.shape[:-1].numel(), x.device)
    return ids.reshape(*x.shape[:-1], k).clone(memory_format=torch.contiguous_format)


def _steer(
    own: Tensor, given: Tensor, key: Tensor, slot: int, call: Tensor | None = None, offset: int = 0
) -> Tensor:
    part = given.flatten(0, -2) if given.dim() > 1 else given[None]
    part = part[:, slot : slot + own.shape[-1]]
    ids = part.reshape(own.shape).where(part.reshape(own.shape) >= 0, own).contiguous()
    _found(key).note(_found(call), offset, ids.reshape(part.shape), slot)
    return ids


# Returns the key of a new call of the model. `axis` is that of the batch in `tokens`, and their
# position is `start`, or `later` where a static cache keeps that on its device.
begin_call = define("begin_call", _begin, lambda key, *_: torch.empty_like(key))
# Returns the ids for the rows of x, or -1 for a row that chooses for itself. `offset` counts the
# rows that this router has already seen in the `call`.
given_ids = define(
    "given_ids",
    _given,
    lambda x, key, offset, k, *_: x.new_empty((*x.shape[:-1], k), dtype=torch.int64),
)
# Returns the ids to use in the place of the router's `own`, from `slot` on, and records them.
steer = define("steer", _steer, lambda own, *_: own.new_empty(own.shape))
