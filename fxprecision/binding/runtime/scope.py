"""The sites that one `forward` can reach, and `semantics.region` over their real tensors."""

from typing import Any

import torch
from torch import Tensor

from fxprecision._torch import dynamo_hints
from fxprecision.aliases import Args
from fxprecision.binding.runtime.operands import Memory, Operands
from fxprecision.binding.runtime.sites import Place
from fxprecision.ops import sharded
from fxprecision.ops.cast import cast
from fxprecision.semantics import region
from fxprecision.semantics.calls import tensor_of
from fxprecision.semantics.contracts import OpContract
from fxprecision.semantics.region import Region, Tag


class Scope(Region):
    """The rules of some sites, for the length of one module's `forward`.

    Args:
        places: The sites whose weights this code can reach.
        op_contracts: The policy's contracts, by the name of their op.
        memory: What is known of the tensors seen so far.
    """

    def __init__(
        self, places: list[Place], op_contracts: dict[str, OpContract], memory: Memory
    ) -> None:
        self.places, self.op_contracts, self.memory = places, op_contracts, memory
        self.operands = Operands(places, memory)
        self.depth = 1  # how many nested scopes share that memory, this one included
        self.trains = torch.is_grad_enabled()
        self.in_backward = False  # whether this is the `backward` of a user's function

    def copy(self) -> "Scope":
        return Scope(self.places, self.op_contracts, self.memory.copy())

    def ignores(self, values: Args) -> bool:
        """Whether `release` would leave all of these as they are. Eager code asks, to save time."""
        if torch.compiler.is_compiling():
            return False
        for value in values:
            if type(value) is not Tensor or self.memory.tag(value) is not None:
                return False
        return True

    def release(self, value: object, into: Memory | None = None) -> Any:
        """Prepare what leaves the scope, and tell `into` of all that stays wide.

        A container that needs no change is not rebuilt.
        """
        if isinstance(value, Tensor):
            tag = self.memory.tag(value)
            if tag is None:
                return self.operands.real(value)
            value = self.released(value)
            if into is not None and value.dtype != tag.original:
                whole = len(tag.recipe.chain) == 1 or tag.phase != region.LOGITS
                into.mark(value, tag if whole else Tag(tag.recipe, region.DERIVED, tag.original))
        elif isinstance(value, dict):
            for key in list(value.keys()):
                item = self.release(value[key], into)
                if item is not value[key]:
                    value[key] = item
        elif isinstance(value, (tuple, list)):
            items, changed = [], False
            for old in value:
                items.append(self.release(old, into))
                changed = changed or items[-1] is not old
            if changed:
                return type(value)(*items) if hasattr(value, "_make") else type(value)(items)
        elif hasattr(value, "__dataclass_fields__"):
            for name in value.__dataclass_fields__:
                item = self.release(getattr(value, name), into)
                if item is not getattr(value, name):
                    object.__setattr__(value, name, item)
        return value

    def tensor(self, value: object) -> Tensor | None:
        return tensor_of(value)

    def tag(self, value: object) -> Tag | None:
        return self.memory.tag(value) if isinstance(value, Tensor) else None

    def mark(self, value: object, tag: Tag | None) -> None:
        self.memory.mark(value, tag)

    def convert(self, value: Tensor, dtype: torch.dtype, firmly: bool) -> Tensor:
        compiled = torch.compiler.is_compiling() and not sharded.is_sharded(value)
        return cast(value, dtype) if firmly and compiled else value.to(dtype)

    def distinct(self, value: Tensor, device: torch.device | None) -> Tensor:
        return value.clone() if device is None else value.to(device)

    def unrounded_bias(self, value: object) -> Tensor | None:
        origin = self.operands.origin(value) if self.tag(value) is None else None
        return origin.source if origin is not None and origin.kind == "bias" else None


dynamo_hints.inline_only(Scope.__init__, Scope.release, Memory.__init__)
