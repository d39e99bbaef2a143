"""Following a site's weight, selection bias and input through the calls that prepare them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision import torch_private
from fxprecision.binding.runtime import upcast
from fxprecision.binding.runtime.memory import Memory, Origin
from fxprecision.binding.runtime.sites import Place
from fxprecision.ir import dtypes
from fxprecision.ops import sharded
from fxprecision.semantics import calls
from fxprecision.semantics.calls import Call, tensor_of

Run = Callable[[Call], Any]


class Operands:
    def __init__(self, places: list[Place], memory: Memory) -> None:
        self.places, self.memory = places, memory
        # A buffer, a replica's weight and one of `functional_call` are no parameters.
        self.unusual: list[Place] = []
        self.follows_inputs = False
        for place in places:
            if place.bias_owner is not None or not isinstance(place.weight(), nn.Parameter):
                self.unusual.append(place)
            self.follows_inputs = self.follows_inputs or place.site.facts.widens_input

    def origin(self, value: Any) -> Origin | None:
        if not isinstance(value, Tensor):
            return None
        for place in self.places if isinstance(value, nn.Parameter) else self.unusual:
            if value is place.weight():
                return Origin("weight", value, place.site)
            if value is place.bias():
                return Origin("bias", value, place.site)
        found = self.memory.origin(value)
        return (
            self._wrapped(value) if found is None and torch_private.transforms_active() else found
        )

    def _wrapped(self, value: Tensor) -> Origin | None:
        """Recognise a weight that was handed to `torch.func.grad`, as in Liger's chunked losses."""
        if torch.compiler.is_compiling():
            for place in self.places:
                weight = place.weight()
                if isinstance(weight, nn.Parameter) and weight.shape == value.shape:
                    if value.requires_grad and not isinstance(value, nn.Parameter):
                        torch_private.graph_break()  # only eager code can see through the wrapper
            return None
        inner = torch_private.outside_transforms(value)
        found = None if inner is value else self.origin(inner)
        return None if found is None or found.kind == "input" else found._replace(source=value)

    def real(self, value: Any) -> Any:
        """Compute a deferred upcast in the ordinary way."""
        if torch.compiler.is_compiling() or not isinstance(value, upcast.Deferred):
            return value
        origin = self.origin(value)
        untouched = origin is not None and value.held.dtype != value.dtype
        return origin.source.to(value.dtype) if origin and untouched else value

    def follow(self, call: Call, run: Run) -> Any:
        """Run a call outside any region, and keep track of what becomes of a site's operands."""
        first: Any = call.args[0] if call.args else None
        origin = self.origin(first)
        if call.in_place:
            self.memory.forget_inputs()
            result = run(call)
            if origin is not None and origin.source is not first:  # it has left its source behind
                self.memory.note(first, Origin(origin.kind, first, origin.site))
            return result
        if call.name in calls.CASTS and isinstance(first, Tensor):
            nested = torch.compiler.is_compiling() and torch_private.in_nested_graph()
            if origin is not None or (self.follows_inputs and not nested):
                return self._cast(call, run, origin or Origin("input", first))
        indexed = any(isinstance(value, Tensor) for value in calls.operands(call)[1:])
        if origin is not None and call.name in calls.VIEWS and not indexed:
            return self._view(call, run, origin)
        value = run(calls.with_operands(call, self.real))
        for operand in calls.operands(call) if isinstance(value, Tensor) else ():
            each = self.origin(operand)
            if each is not None and each.site is not None and _derives(call, each, operand, value):
                return self.memory.note(value, Origin(each.kind, value, each.site))
        return value

    def _view(self, call: Call, run: Run, origin: Origin) -> Any:
        first = call.args[0]
        lazy = not torch.compiler.is_compiling() and isinstance(first, upcast.Deferred)
        if origin.source is first:
            values = sources = run(call)
        else:
            rest = Call(call.name, (origin.source, *call.args[1:]), call.kwargs)
            reshaped = call.name == "view"  # the source may have other strides
            sources = origin.source.reshape(*call.args[1:]) if reshaped else run(rest)
            lazy = lazy and isinstance(sources, Tensor)
            values = (
                upcast.deferred(sources, first.dtype)
                if lazy
                else run(calls.with_operands(call, self.real))
            )
        many = isinstance(values, (tuple, list))
        for value, source in zip(
            values if many else [values], sources if many else [sources], strict=True
        ):
            if isinstance(value, Tensor) and value is not first:
                self.memory.note(value, Origin(origin.kind, source, origin.site))
        return values

    def _cast(self, call: Call, run: Run, origin: Origin) -> Tensor:
        dtype, device = calls.cast_target(call, tensor_of)
        source, site = origin.source, origin.site
        stays = device is None or device == source.device
        exact = stays and dtype is not None and dtypes.holds(dtype, source.dtype)
        if origin.kind == "weight" and exact and site is not None and site.facts.widens_weight:
            eager = not torch.compiler.is_compiling() and not torch_private.transforms_active()
            if eager and dtype and dtype != source.dtype and not torch_private.is_wrapper(source):
                return self.memory.note(upcast.deferred(source, dtype), origin)
        value = run(calls.with_operands(call, self.real))
        if value is call.args[0] or (origin.kind == "input" and not exact):
            return value
        kept = source if exact or (origin.kind == "bias" and stays) else value
        return self.memory.note(value, Origin(origin.kind, kept, site))


def _derives(call: Call, origin: Origin, operand: Tensor, result: Tensor) -> bool:
    """Whether a call makes another form of a weight, as scaling or joining does."""
    if origin.kind != "weight" or call.name in calls.GEMMS or call.name in calls.LIKES:
        return False
    if not result.is_floating_point() or origin.site is None or call.name == "embedding":
        return False
    if call.name in calls.JOINS or call.name in origin.site.facts.derivations:
        return True
    return call.name not in calls.VIEWS and result.dim() > 1 and result.shape == operand.shape


def unsupported_reason(x: Tensor, weight: Tensor, bias: Any) -> str | None:
    """Return why our GEMM cannot take these operands, if it cannot."""
    shard = torch_private.local_shard(weight) if sharded.is_sharded(weight) else weight
    traced = torch.compiler.is_compiling()
    subclass = type(shard) not in (Tensor, nn.Parameter)
    wrapped = subclass and (traced or torch_private.is_wrapper(shard))
    if weight.dtype not in dtypes.FLOATS or (wrapped and not torch_private.is_fake(shard)):
        return "its weight has been quantised, and is never forced to a float"
    if x.dtype not in dtypes.FLOATS:
        return "its operands are not 16, 32 or 64-bit floats"
    return sharded.unsupported_reason(x, weight, bias)
