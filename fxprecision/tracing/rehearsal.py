"""Running a model on example inputs without leaving a trace in it, or in them."""

import contextlib
import copy
import enum
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision._torch import dispatcher
from fxprecision.aliases import Args, Kwargs

Inputs = tuple[Args, Kwargs]


def _is_a_counter(value: object) -> bool:
    """Whether a plain attribute of a module could be a statistic. A sharded weight is none."""
    if type(value) is Tensor:
        return not value.requires_grad and value.layout == torch.strided and bool(value.data_ptr())
    return type(value) in (int, float)


def _attributes(value: object) -> list[object]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | set):
        return list(value)
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    own = getattr(value, "__dict__", {})
    return [*own.values(), *(getattr(value, name, None) for name in slots)]


def _has_a_state(value: object) -> bool:
    """Whether an argument could be a cache that is still empty, and is safe to copy."""
    if hasattr(value, "get_seq_length"):
        return True
    if callable(value) or isinstance(value, enum.Enum):
        return False
    plain = (int, float, str, type(None), list, dict)
    return bool(own := _attributes(value)) and all(isinstance(each, plain) for each in own)


def _is_no_state(value: object) -> bool:
    opaque = not hasattr(value, "__dict__") and not hasattr(value, "__len__")
    return isinstance(value, nn.Parameter) or (opaque and not _attributes(value))


def _within(value: object, seen: set[int]) -> list[object]:
    """Return a user's object, such as a KV cache, and all that it holds."""
    if id(value) in seen or inspect.isroutine(value) or isinstance(value, type | types.ModuleType):
        return []
    seen.add(id(value))
    inner = [] if isinstance(value, Tensor) else _attributes(value)
    return [value, *(found for each in inner for found in _within(each, seen))]


@contextlib.contextmanager
def rehearsal(model: nn.Module, inputs: Inputs) -> Iterator[Inputs]:
    """Yield inputs for a run that changes no buffer, counter, cache or random state."""

    # What belongs to the model is shared, and is put back below.
    shared = {id(each): each for each in (*model.modules(), *model.parameters(), *model.buffers())}

    def own(value: object) -> Any:
        if isinstance(value, Tensor):
            return value.clone().detach().requires_grad_(value.requires_grad and value.is_leaf)
        inside = _within(value, set(shared))
        tensors = [each for each in inside if isinstance(each, Tensor)]
        if all(isinstance(each, nn.Parameter) for each in tensors) and not _has_a_state(value):
            return value
        # `deepcopy` refuses a tensor that has a history, and such things as locks.
        kept = {id(each): each for each in inside if _is_no_state(each)}
        detached = {id(tensor): own(tensor) for tensor in tensors if not tensor.is_leaf}
        return copy.deepcopy(value, shared | detached | kept)

    owners = [(m, name, b) for m in model.modules() for name, b in m.named_buffers(recurse=False)]
    owners += [(m, k, v) for m in model.modules() for k, v in vars(m).items() if _is_a_counter(v)]
    # Counters and running statistics are small. A larger buffer is a weight or a table.
    tensors = [b for *_, b in owners if isinstance(b, Tensor)]
    saved = [(b, b.clone()) for b in tensors if b.numel() <= 1 << 20 and not b.is_meta]
    gpus = {p.device.index for p in model.parameters() if p.is_cuda}
    try:
        with torch.random.fork_rng(devices=sorted(gpus)):
            yield dispatcher.tree_map(own, inputs)
    finally:
        for module in model.modules():
            if any(base.__name__ == "FSDPModule" for base in type(module).__mro__):
                module.reshard()  # type: ignore[operator]  # only a backward pass would do it
        for module, name, buffer in owners:
            if getattr(module, name, buffer) is not buffer:
                setattr(module, name, buffer)
        for buffer, before in saved:
            if buffer.shape == before.shape and not torch.equal(buffer, before):
                buffer.data.copy_(before)
