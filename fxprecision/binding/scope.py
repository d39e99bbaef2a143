"""The rule of `region` over real tensors: a torch function mode that lasts for one `forward`.

Dynamo traces all of this, which is how a bound policy reaches any backend.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxprecision import torch_private
from fxprecision.binding import choosing, multiplying, shortcuts
from fxprecision.binding.memory import Memory
from fxprecision.binding.operands import Operands, tensor_of
from fxprecision.binding.sites import BoundSite, Place
from fxprecision.ir import dtypes
from fxprecision.ops import sharded
from fxprecision.ops.cast import cast
from fxprecision.semantics import calls, contracts, region
from fxprecision.semantics.calls import Call
from fxprecision.semantics.contracts import Terms
from fxprecision.semantics.region import Region, Tag

__all__ = ["BoundSite", "Scope", "line_key", "within"]  # pickles of 0.1.0 look for the first here


def line_key(name: str, line: tuple[str, int]) -> str:
    """Name a call by where it stands, in a form that holds on another machine."""
    return f"{name} at {os.path.basename(line[0])}:{line[1]}"


def _here(call: Call) -> str:
    if torch.compiler.is_dynamo_compiling():
        return f"{call.name} at {torch_private.traced_user_line()}"
    return line_key(call.name, torch_private.user_line())


def _holds(kinds: tuple[type, ...], args: Any, kwargs: Any) -> bool:
    for value in (*args, *kwargs.values()):  # noqa: SIM110, as a generator costs several times more
        if isinstance(value, kinds):
            return True
    return False


class Scope(TorchFunctionMode, Region):
    """`depth` counts the scopes, this one included, that share its memory."""

    idle = False  # whether the rest of this forward is known to need nothing

    def __init__(
        self, places: list[Place], terms: dict[str, Terms], memory: Memory, depth: int = 1
    ) -> None:
        self.places, self.terms, self.memory, self.depth = places, terms, memory, depth
        self.operands = Operands(places, memory)
        self.trains = torch.is_grad_enabled()
        self.in_backward = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.idle:
            return func(*args, **kwargs)
        if torch.compiler.is_compiling():
            if torch_private.is_checkpoint(func):
                return self._checkpoint(func, args, kwargs)
            if torch_private.in_traced_function() and self._concerns((*args, *kwargs.values())):
                torch_private.graph_break()  # in there Dynamo cannot keep the scope's memory
            return self._decide(func, args, kwargs, None)
        name, memory = calls.name_of(func), self.memory
        if name in calls.QUERIES:
            result = func(*args, **kwargs)
            if name == "dtype" and memory.tag(args[0]) is not None:
                memory.read = result
            return result
        if not (memory.tags or memory.origins or self._may_matter(name, args, kwargs)):
            return func(*args, **kwargs)
        if self.trains:
            self._carry_into_backward(args)
        if name == "linear" and len(args) > 1 and not kwargs and not memory.origins:
            if (logits := multiplying.opened_plainly(self, *args)) is not None:
                return logits
        key = self._describe(func, args, kwargs)
        if key is None or (shortcut := shortcuts.known.get(key)) is None:
            return self._decide(func, args, kwargs, key)
        result = shortcuts.take(shortcut, func, args, kwargs)
        memory.mark(result, shortcut.tag)
        return result

    def _concerns(self, values: tuple[Any, ...]) -> bool:
        return any(self.tag(v) is not None or self.operands.origin(v) is not None for v in values)

    def _may_matter(self, name: str, args: Any, kwargs: Any) -> bool:
        """Whether a call needs a closer look, while no tensor of a site's is alive."""
        operands = self.operands
        if self.terms or self.in_backward or self.memory.site or operands.unusual:
            return True
        if name in calls.CASTS and operands.follows_inputs:
            return True
        return name in calls.JOINS or _holds((nn.Parameter, list, tuple), args, kwargs)

    def _decide(self, func: Any, args: Any, kwargs: Any, key: tuple[Any, ...] | None) -> Any:
        call = calls.parse(func, args, kwargs)
        if call.name in calls.QUERIES or call.name == "set":
            return func(*args, **kwargs)
        ran: list[tuple[Call, Any]] = []

        def run(each: Call) -> Any:
            if each.name in self.terms:
                terms = self.terms[each.name]
                for name, value, _, wanted in contracts.mismatches(terms, each, tensor_of):
                    each = contracts.replaced(terms, each, name, self.convert(value, wanted, True))
            ran.append((each, func(*each.args, **each.kwargs)))
            return ran[-1][1]

        call = self._with_the_models_dtypes(call)
        if call.name in calls.GEMMS and (product := multiplying.taken(self, call, run)) is not None:
            return product
        if self.in_backward and (product := multiplying.mixed_product(call)) is not None:
            return product
        if all(self.tag(value) is None for value in calls.operands(call)):
            if self.memory.site is not None and call.name in calls.FILLS and call.args:
                call = region.within_range(call, self.dtype(call.args[0]))
            return self.operands.follow(multiplying.mended(call) if self.in_backward else call, run)
        call = calls.with_operands(call, self.operands.real)
        if self.memory.given is not None and call.name == "masked_fill":
            call = choosing.unmasked(self.memory, call)
        elif self.memory.given is not None and call.name in calls.SELECTIONS:
            line = _here(call)
            return self.step(call, lambda each: choosing.selected(self.memory, each, line, run))
        result = self.step(call, run)
        if key is not None and "::" not in call.name:
            first = result[0] if isinstance(result, tuple) and result else result
            shortcuts.learn(key, call, ran, result, self.tag(first))
        return result

    def _describe(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
        """Return the key of a call on the region's values that involves no weight or bias."""
        memory = self.memory
        if not args or memory.given is not None or memory.tag(args[0]) is None:
            return None
        asks = memory.read is not None or (memory.site is not None and self._asks(memory.site))
        for value in (*args[1:], *kwargs.values()):
            if (asks and isinstance(value, torch.dtype)) or self.operands.origin(value) is not None:
                return None
        memory.read = None
        parts = shortcuts.describe(func, args, kwargs, memory.tag)
        return None if parts is None else tuple(parts)

    def _asks(self, site: BoundSite) -> bool:
        return site.reads_dtype or site.weights_follow_logits

    def _with_the_models_dtypes(self, call: Call) -> Call:
        """`logits.dtype` reads the policy's dtype. Where a call is given that, it means the old."""
        memory = self.memory
        site, read = memory.site, memory.read
        if read is not None:
            memory.read = None
        if site is None or not (read is not None or self._asks(site)):
            return call
        named = [
            v for v in calls.operands(call) if isinstance(v, torch.dtype) and v in dtypes.FLOATS
        ]
        if not named:
            return call
        line = _here(call)
        turns = None if site.asks is None else site.asks.get(line)
        if turns is not None:
            took = turns[memory.turn_of(line) % len(turns)]
        else:  # a line that the recorded run did not reach
            tag = self.tag(call.args[0]) if call.args else None
            mixing = tag is not None and tag.phase == region.WEIGHTS and call.name in calls.CASTS
            took = read == named[0] or (mixing and site.weights_follow_logits)
        if not took or named[0] == memory.original:
            return call
        call = calls.with_operands(call, lambda v: memory.original if v is named[0] else v)
        return region.within_range(call, memory.original)

    def _original(self, call: Call, floats: list[Any], lead: Tensor) -> torch.dtype:
        """Dynamo hides `randn_like` from a mode, so its noise is wide and yet has no tag."""
        site = self.memory.site
        if torch.compiler.is_compiling() and site is not None and site.draws_noise:
            like = (lead.shape, lead.dtype)
            floats = [v for v in floats if self.tag(v) is not None or (v.shape, v.dtype) != like]
        return super()._original(call, floats, lead)

    def _carry_into_backward(self, args: Any) -> None:
        """Have each block that is running, and that a backward pass repeats, repeat under us."""
        made = [getattr(value, "grad_fn", None) for value in args if self.tag(value) is not None]
        blocks: list[Any] = [(node, ()) for node in made if torch_private.is_function_node(node)]
        for block, given in (*blocks, *torch_private.recomputers(within.__code__, self.depth)):
            if "_fxprecision" in vars(block) or type(block).__name__.startswith("FxPrecision"):
                continue
            block._fxprecision = True
            known = [(self.tag(value), self.operands.origin(value)) for value in given]
            state = (self.places, self.terms, self.memory.copy())
            backward = torch_private.is_function_node(block)
            torch_private.around_repeat(block, functools.partial(_again, state, backward, known))

    def _checkpoint(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Dynamo traces a checkpointed function with the mode off, and gives it new results."""
        tags: list[Tag | None] = []

        def body(*inner: Any, **named: Any) -> Any:
            scope = Scope(self.places, self.terms, self.memory.copy())
            result = within(scope, None, args[0], inner, named)
            found = [scope.tag(value) for value in torch_private.tree_leaves(result)]
            torch_private.with_side_effects(tags.extend, found)
            return result

        result = func(body, *args[1:], **kwargs)
        for value, tag in zip(torch_private.tree_leaves(result), tags, strict=True):
            self.mark(value, tag)
        return result

    def ignores(self, values: tuple[Any, ...]) -> bool:
        """A quick test, for eager code, that `release` would leave all of these as they are."""
        if torch.compiler.is_compiling():
            return False
        for value in values:
            if type(value) is not Tensor or self.memory.tag(value) is not None:
                return False
        return True

    def release(self, value: Any, into: Memory | None = None) -> Any:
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

    def tensor(self, value: Any) -> Tensor | None:
        return tensor_of(value)

    def tag(self, value: Any) -> Tag | None:
        return self.memory.tag(value) if isinstance(value, Tensor) else None

    def mark(self, value: Any, tag: Tag | None) -> None:
        self.memory.mark(value, tag)

    def convert(self, value: Any, dtype: torch.dtype, firmly: bool) -> Tensor:
        compiled = torch.compiler.is_compiling() and not sharded.is_sharded(value)
        return cast(value, dtype) if firmly and compiled else value.to(dtype)

    def distinct(self, value: Any, device: Any) -> Tensor:
        return value.clone() if device is None else value.to(device)

    def unrounded_bias(self, value: Any) -> Tensor | None:
        origin = self.operands.origin(value) if self.tag(value) is None else None
        return origin.source if origin is not None and origin.kind == "bias" else None


def current() -> Scope | None:
    mode = torch_private.current_function_mode()
    return mode if isinstance(mode, Scope) else None


def switch(old: Scope | None, new: Scope | None) -> None:
    """Take one scope off the stack of modes, and put another on."""
    if old is not None:
        old.__exit__(None, None, None)
    if new is not None:
        new.__enter__()


def within(
    scope: Scope | None, outer: Scope | None, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Call `function` with `scope` on in the place of `outer`."""
    if outer is None and scope is not None and not torch.compiler.is_compiling():
        with scope:
            return function(*args, **kwargs)
    torch_private.with_side_effects(switch, outer, scope)
    try:
        return function(*args, **kwargs)
    finally:
        torch_private.with_side_effects(switch, scope, outer)


def _again(state: Any, in_backward: bool, known: list[Any], repeat: Any, *inputs: Any) -> Any:
    """Saved inputs may come back as other objects, so what was known of them goes by position."""
    places, terms, memory = state
    scope = Scope(places, terms, memory.copy())
    scope.trains, scope.in_backward = True, in_backward
    for value, (tag, origin) in zip(inputs[::-1], known[::-1], strict=False):
        scope.mark(value, tag)
        if origin is not None and origin.kind != "input" and origin.source.dtype == value.dtype:
            scope.memory.note(value, origin._replace(source=value))
    return within(scope, current(), repeat, inputs, {})


# After a graph break these run eagerly. As frames they would be compiled anew for each torch call.
torch_private.inline_only(
    Scope.__init__, Scope.__torch_function__, Scope.release, Memory.__init__, current, switch
)
torch_private.pass_through(within)
