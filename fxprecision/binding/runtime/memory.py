"""What a scope remembers of the tensors that it has seen, without keeping one alive.

These are lists of weak references, searched by identity, because Dynamo can follow those across
a graph break.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxprecision import torch_private
from fxprecision.binding.runtime.sites import BoundSite
from fxprecision.semantics.region import Tag


class Origin(NamedTuple):
    """What a value was made from, by casts and views: a weight, a selection bias or an input."""

    kind: str  # "weight", "bias" or "input"
    source: Any  # the same without its exact casts
    site: BoundSite | None = None


class Memory:
    def __init__(self, tags: list[Any], origins: list[Any]) -> None:
        self.tags, self.origins = tags, origins
        self.site: BoundSite | None = None  # whose GEMM ran last
        self.original: torch.dtype | None = None  # the dtype that the model gave that GEMM
        self.in_function = False  # whether it ran in an `autograd.Function` that is yet to be met
        self.counted: list[str] = []  # the keys of the calls since then that `turn_of` counted
        self.read: torch.dtype | None = None  # a dtype just read, which the policy has changed
        self.given: Tensor | None = None  # the ids that the last router is to replay
        self.offset = 0  # that router's rows before these, in the model's present call
        self.grouped = False  # whether that router has picked groups

    def copy(self) -> "Memory":
        twin = Memory(list(self.tags), list(self.origins))
        twin.site, twin.original, twin.given = self.site, self.original, self.given
        twin.offset = self.offset
        return twin

    def turn_of(self, key: str) -> int:
        """Return how many calls of this kind there were since the GEMM, and count one more."""
        turn = len([each for each in self.counted if each == key])
        self.counted = [*self.counted, key]
        return turn

    def tag(self, value: Any, of_a_view: bool = False) -> Tag | None:
        for held, tag in self.tags:
            if held() is value and value is not None:
                return tag
        # Dynamo unpacks `a, b = tensor` without telling the mode; the parts are views. A base has
        # no base, and a graph that asks for one fails wherever its real tensor is no view.
        unpacks = not of_a_view and self.site is not None and self.site.facts.unpacks
        if unpacks and torch.compiler.is_compiling():
            base = torch_private.base_of(value) if isinstance(value, Tensor) else None
            return None if base is None else self.tag(base, True)
        return None

    def mark(self, value: Any, tag: Tag | None) -> None:
        for item in value if isinstance(value, (tuple, list)) else (value,):
            if tag is not None and isinstance(item, Tensor) and item.dtype.is_floating_point:
                self.tags = [(weakref.ref(item), tag), *_alive(self.tags)]  # the newest first

    def origin(self, value: Tensor) -> Origin | None:
        for held, origin in self.origins:
            if held() is value:
                source = origin.source() if origin.kind == "input" else origin.source
                return Origin(origin.kind, value if source is None else source, origin.site)
        return None

    def note(self, value: Tensor, origin: Origin) -> Tensor:
        source = None if origin.source is value else origin.source
        source = weakref.ref(origin.source) if origin.kind == "input" else source
        entry = (weakref.ref(value), Origin(origin.kind, source, origin.site))
        self.origins = [entry, *_alive(self.origins)]
        return value

    def forget_inputs(self) -> None:
        """Forget which values are casts of an input, since a write may have changed either."""
        if any(origin.kind == "input" for _, origin in self.origins):
            self.origins = [entry for entry in self.origins if entry[1].kind != "input"]


def _alive(entries: list[Any]) -> list[Any]:
    return [entry for entry in entries if entry[0]() is not None]
