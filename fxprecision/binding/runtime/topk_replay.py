"""Passing a router's selection through `ops.replay_ops`, while it is recorded or replayed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxprecision._torch import autograd, dynamo_hints
from fxprecision.binding.runtime.operands import Memory
from fxprecision.binding.runtime.sites import BoundSite, Choice, selection_sizes
from fxprecision.ops.replay_ops import given_ids, steer
from fxprecision.ops.rules import entry
from fxprecision.semantics import calls
from fxprecision.semantics.calls import Call


def key_of(site: BoundSite) -> Tensor | None:
    """Return the router's key. A recomputation has one only if its forward call had."""
    if site.key is None or torch.compiler.is_compiling() or site.repeats:
        return site.key
    return None if autograd.in_backward() else site.key


def begin(memory: Memory, site: BoundSite, x: Tensor) -> None:
    """Fetch the ids that the router is to use for the rows of x."""
    memory.given, memory.grouped, key = None, False, key_of(site)
    if key is None or site.replay_state is None or not isinstance(site.choice, Choice):
        return
    memory.offset = 0
    if site.runs_in_parts():
        memory.offset = site.seen
        dynamo_hints.with_side_effects(_count, site, x.shape[:-1].numel())
    call, top_k = site.replay_state.call, site.choice.top_k
    memory.given = entry(given_ids)(x.detach(), key, memory.offset, top_k, False, call)


def _count(site: BoundSite, rows: int) -> None:
    site.seen += rows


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


def selected(
    memory: Memory, call: Call, run: Callable[[Call], Any]
) -> Tensor | tuple[Tensor, Tensor]:
    """Run a selection. If it is the router's choice, given ids have the last word."""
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
    where = (key_of(site), slot, site.replay_state.call, memory.offset)
    ids = entry(steer)(own if whole else own[..., :count], memory.given, *where)
    ids = ids if whole else torch.cat([ids, own[..., count:]], -1)  # a sort, to be cut later
    if not paired:
        return ids.squeeze(-1) if flat else ids
    values = source.gather(-1, ids)
    return _like(call, values.squeeze(-1), ids.squeeze(-1)) if flat else _like(call, values, ids)


def _like(call: Call, values: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    return getattr(torch.return_types, call.name)((values, ids))
