"""Remembering what the rule decided, for eager code, where deciding costs more than the call.

A decision depends only on the function and on its operands' dtypes, shapes and tags. Those
that leave the operands as they are get stored under that description. Without this, the scope adds
about a third more to a decode step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxprecision.semantics.calls import Call
from fxprecision.semantics.region import Tag

_PLAIN = {int, float, bool, str, type(None), torch.dtype}
_LIMIT = 4096  # sizes among the arguments can make descriptions without end


class Shortcut(NamedTuple):
    action: str  # "run" the call, give back the "same" tensor, or "copy" it
    tag: Tag | None


known: dict[tuple[Any, ...], Shortcut] = {}


def describe(
    func: Any, args: Any, kwargs: dict[str, Any], tag_of: Callable[[Any], Tag | None]
) -> list[Any] | None:
    """Return all that the rule can see of a call, or None if that is not simple to say."""
    parts = [func, torch.is_autocast_enabled(), *kwargs]
    for value in (*args, *kwargs.values()):
        kind = type(value)
        if kind is Tensor:
            parts.append((value.dtype, value.shape, value.get_device(), tag_of(value)))
        elif kind in _PLAIN:
            parts.append((kind, value))
        else:
            return None
    return parts


def take(shortcut: Shortcut, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if shortcut.action == "run":
        return func(*args, **kwargs)
    return args[0] if shortcut.action == "same" else args[0].clone()


def learn(
    key: tuple[Any, ...], call: Call, ran: list[tuple[Call, Any]], result: Any, tag: Tag | None
) -> None:
    """Store the decision on `call`, given the calls that the rule `ran` for it, with results."""
    source = call.args[0] if call.args else None
    if len(ran) == 1 and ran[0][1] is result and result is not None:
        before, after = ((*c.args, *c.kwargs.values()) for c in (call, ran[0][0]))
        action = "run" if all(a is b for a, b in zip(before, after, strict=True)) else None
    elif not ran and isinstance(source, Tensor):
        alike = (result.dtype, result.device) == (source.dtype, source.device)
        action = "same" if result is source else "copy" if alike else None
    else:
        action = None
    if action is not None:
        if len(known) >= _LIMIT:
            known.clear()
        known[key] = Shortcut(action, tag)
