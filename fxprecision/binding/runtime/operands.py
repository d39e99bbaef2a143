"""Following a site's weight, bias, input and results through the calls that a model makes."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fxprecision._torch import autograd, dispatcher, dynamo_hints
from fxprecision._torch.dispatcher import OpOverload
from fxprecision.aliases import Args, Kwargs
from fxprecision.binding.runtime.sites import BoundSite, Place
from fxprecision.ir import dtypes
from fxprecision.ops import sharded
from fxprecision.semantics import calls
from fxprecision.semantics.calls import Call, tensor_of
from fxprecision.semantics.region import Tag

Ref = weakref.ReferenceType[Tensor]
T = TypeVar("T")


class Origin(NamedTuple):
    """What a value was made from, by casts and views: a weight, a selection bias or an input."""

    kind: str  # "weight", "bias" or "input"
    source: Tensor  # the same without its exact casts
    site: BoundSite | None = None


class _Noted(NamedTuple):
    """An `Origin` that keeps no activation alive: neither an input, nor the value itself."""

    kind: str
    source: Tensor | None
    input: Ref | None
    site: BoundSite | None


class Memory:
    """What a scope remembers of the tensors that it has seen, without keeping one alive.

    These are lists of weak references, searched by identity, because Dynamo can follow those across
    a graph break.
    """

    def __init__(self, tags: list[tuple[Ref, Tag]], origins: list[tuple[Ref, _Noted]]) -> None:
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

    def tag(self, value: object, of_a_view: bool = False) -> Tag | None:
        for held, tag in self.tags:
            if held() is value and value is not None:
                return tag
        # Dynamo unpacks `a, b = tensor` without telling the mode; the parts are views. A base has
        # no base, and a graph that asks for one fails wherever its real tensor is no view.
        unpacks = not of_a_view and self.site is not None and self.site.facts.unpacks
        if unpacks and torch.compiler.is_compiling():
            base = dispatcher.base_of(value) if isinstance(value, Tensor) else None
            return None if base is None else self.tag(base, True)
        return None

    def mark(self, value: object, tag: Tag | None) -> None:
        for item in value if isinstance(value, (tuple, list)) else (value,):
            if tag is not None and isinstance(item, Tensor) and item.dtype.is_floating_point:
                self.tags = [(weakref.ref(item), tag), *_alive(self.tags)]  # the newest first

    def origin(self, value: Tensor) -> Origin | None:
        for held, origin in self.origins:
            if held() is value:
                source = origin.source if origin.input is None else origin.input()
                return Origin(origin.kind, value if source is None else source, origin.site)
        return None

    def note(self, value: Tensor, origin: Origin) -> Tensor:
        if origin.kind == "input":
            noted = _Noted(origin.kind, None, weakref.ref(origin.source), origin.site)
        else:
            source = None if origin.source is value else origin.source
            noted = _Noted(origin.kind, source, None, origin.site)
        self.origins = [(weakref.ref(value), noted), *_alive(self.origins)]
        return value

    def forget_inputs(self) -> None:
        """Forget which values are casts of an input, since a write may have changed either."""
        if any(origin.kind == "input" for _, origin in self.origins):
            self.origins = [entry for entry in self.origins if entry[1].kind != "input"]


def _alive(entries: list[tuple[Ref, T]]) -> list[tuple[Ref, T]]:
    return [entry for entry in entries if entry[0]() is not None]


Run = Callable[[Call], Any]


class Deferred(Tensor):
    """An upcast weight that is computed only if something needs its values.

    The recorded run showed that only the site's GEMM reads it, and that takes the weight as stored.
    On any other path it behaves as the true upcast does, gradient included.
    """

    __torch_function__ = dispatcher.no_torch_function  # type: ignore[assignment]
    held: Tensor  # the weight until its first use, then the upcast

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Args, kwargs: Kwargs
    ) -> Any:
        args, kwargs = dispatcher.tree_map(_computed, (args, kwargs))
        return func(*args, **kwargs)


def _computed(value: object) -> Any:
    if not isinstance(value, Deferred):
        return value
    value.held = value.held.to(value.dtype, memory_format=torch.contiguous_format)
    return value.held


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = weight.dtype
        return _wrapped(weight, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.to(ctx.dtype), None


def _wrapped(weight: Tensor, dtype: torch.dtype) -> Tensor:
    result = dispatcher.wrapper_subclass(Deferred, weight, dtype)
    result.held = weight.detach()
    return result


def deferred(weight: Tensor, dtype: torch.dtype) -> Tensor:
    learns = torch.is_grad_enabled() and weight.requires_grad
    return _Defer.apply(weight, dtype) if learns else _wrapped(weight, dtype)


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

    def origin(self, value: object) -> Origin | None:
        if not isinstance(value, Tensor):
            return None
        for place in self.places if isinstance(value, nn.Parameter) else self.unusual:
            if value is place.weight():
                return Origin("weight", value, place.site)
            if value is place.bias():
                return Origin("bias", value, place.site)
        found = self.memory.origin(value)
        return self._wrapped(value) if found is None and autograd.transforms_active() else found

    def _wrapped(self, value: Tensor) -> Origin | None:
        """Recognise a weight that was handed to `torch.func.grad`, as in Liger's chunked losses."""
        if torch.compiler.is_compiling():
            for place in self.places:
                weight = place.weight()
                if isinstance(weight, nn.Parameter) and weight.shape == value.shape:
                    if value.requires_grad and not isinstance(value, nn.Parameter):
                        dynamo_hints.graph_break()  # only eager code can see through the wrapper
            return None
        inner = autograd.outside_transforms(value)
        found = None if inner is value else self.origin(inner)
        return None if found is None or found.kind == "input" else found._replace(source=value)

    def real(self, value: object) -> Any:
        """Compute a deferred upcast in the ordinary way."""
        if torch.compiler.is_compiling() or not isinstance(value, Deferred):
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
            nested = torch.compiler.is_compiling() and dynamo_hints.in_nested_graph()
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
        lazy = not torch.compiler.is_compiling() and isinstance(first, Deferred)
        if origin.source is first:
            values = sources = run(call)
        else:
            rest = Call(call.name, (origin.source, *call.args[1:]), call.kwargs)
            reshaped = call.name == "view"  # the source may have other strides
            sources = origin.source.reshape(*call.args[1:]) if reshaped else run(rest)
            lazy = lazy and isinstance(sources, Tensor)
            real = call if lazy else calls.with_operands(call, self.real)
            values = deferred(sources, first.dtype) if lazy else run(real)
        many = isinstance(values, (tuple, list))
        for value, source in zip(values, sources, strict=True) if many else [(values, sources)]:
            if isinstance(value, Tensor) and value is not first:
                self.memory.note(value, Origin(origin.kind, source, origin.site))
        return values

    def _cast(self, call: Call, run: Run, origin: Origin) -> Tensor:
        dtype, device = calls.cast_target(call, tensor_of)
        source, site = origin.source, origin.site
        stays = device is None or device == source.device
        exact = stays and dtype is not None and dtypes.holds(dtype, source.dtype)
        if origin.kind == "weight" and exact and site is not None and site.facts.widens_weight:
            eager = not torch.compiler.is_compiling() and not autograd.transforms_active()
            if eager and dtype and dtype != source.dtype and not dispatcher.is_wrapper(source):
                return self.memory.note(deferred(source, dtype), origin)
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


def unsupported_reason(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """Return why our GEMM cannot take these operands, if it cannot."""
    shard = dispatcher.local_shard(weight) if sharded.is_sharded(weight) else weight
    traced = torch.compiler.is_compiling()
    subclass = type(shard) not in (Tensor, nn.Parameter)
    wrapped = subclass and (traced or dispatcher.is_wrapper(shard))
    if weight.dtype not in dtypes.FLOATS or (wrapped and not dispatcher.is_fake(shard)):
        return "its weight has been quantised, and is never forced to a float"
    if x.dtype not in dtypes.FLOATS:
        return "its operands are not 16, 32 or 64-bit floats"
    return sharded.unsupported_reason(x, weight, bias)
