"""Passing a router's selection through its tape, while its choice is recorded or replayed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxprecision import torch_private
from fxprecision.binding.facts import Choice, selection_sizes
from fxprecision.binding.memory import Memory
from fxprecision.binding.sites import BoundSite
from fxprecision.ops.rules import entry
from fxprecision.ops.steering import given_ids, steer
from fxprecision.semantics import calls
from fxprecision.semantics.calls import Call


def key_of(site: BoundSite) -> Tensor | None:
    """Return the key of the router's tape. A recomputation has one if its forward call had."""
    if torch.compiler.is_compiling() or site.tape is None:
        return site.key
    if torch_private.in_backward():
        return site.tape.key if site.tape.calls else None
    if site.key is None:
        site.tape = None
    return site.key


def begin(site: BoundSite, x: Tensor) -> Tensor | None:
    key = key_of(site)
    if key is None or not isinstance(site.choice, Choice):
        return None
    call = site.tape.call
    return entry(given_ids)(x.detach(), key, call.batch, site.choice.top_k, call.restart)


def unmasked(memory: Memory, call: Call) -> Call:
    """Lift a router's mask on groups for the tokens whose experts are given.

    A replayed expert may lie outside the groups that the router would open now.
    """
    choice: Any = memory.site and memory.site.choice
    mask, given = calls.argument(call, 1, "mask"), memory.given
    if given is None or not choice.lifts_mask or not memory.grouped:
        return call
    axes = 1 if mask.shape[-1] == choice.experts else 2
    free = (given[..., 0] < 0).reshape(*mask.shape[:-axes], *[1] * axes)
    rest = {key: value for key, value in call.kwargs.items() if key != "mask"}
    return Call(call.name, (call.args[0], mask & free, *call.args[2:]), rest, call.in_place)


def _slots(memory: Memory, call: Call, width: int, count: int) -> tuple[int, int] | None:
    """Return the first slot of the router's choice that a selection fills, and how many."""
    site: Any = memory.site
    for i, known in enumerate(site.choice.selections):
        alike = known.width is None or (known.width == width and known.count == count)
        if known.name == call.name and alike:
            turn = memory.turn_of(f"selection {i}")
            slots = known.turns[turn] if turn < len(known.turns) else None
            fits = slots is None or "sort" in call.name or slots[1] == count
            if fits and (turn < len(known.turns) or not any(known.turns)):
                return slots
    if width == site.choice.experts and site.choice.top_k:
        raise ValueError(
            f"cannot record or replay {site.name}: it takes {count} of {width} experts in a "
            f"{call.name} that the example run did not make; call fxprecision.apply in the mode "
            "and with the top_k with which the model now runs"
        )
    return None


def selected(memory: Memory, call: Call, run: Callable[[Call], Any]) -> Any:
    """Run a selection. If it is the router's choice, its tape has the last word."""
    site: Any = memory.site
    source, result = calls.argument(call, 0, "input"), run(call)
    slots = _slots(memory, call, *selection_sizes(call, source, result))
    paired = not isinstance(result, Tensor)
    own = result[1] if paired else result
    if slots is None:
        memory.grouped = True
        if not (site.choice.unsorts and paired and own.shape == source.shape):
            return result
        order = torch.arange(source.shape[-1], device=own.device).expand(own.shape)
        return _like(call, source.clone(), order)
    (slot, count), flat = slots, own.dim() < source.dim()
    own = own.unsqueeze(-1) if flat else own
    whole = own.shape[-1] == count
    ids = entry(steer)(own if whole else own[..., :count], memory.given, key_of(site), slot)
    ids = ids if whole else torch.cat([ids, own[..., count:]], -1)  # a sort, to be cut later
    if not paired:
        return ids.squeeze(-1) if flat else ids
    values = source.gather(-1, ids)
    return _like(call, values.squeeze(-1), ids.squeeze(-1)) if flat else _like(call, values, ids)


def _like(call: Call, values: Tensor, ids: Tensor) -> Any:
    return getattr(torch.return_types, call.name)((values, ids))
