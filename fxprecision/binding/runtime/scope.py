"""Applying a policy to real tensors: a torch function mode that lasts for one `forward`.

The mode sees each torch call. It replaces a matmul of a site's weight by our op, tags the result,
and hands each later call on a tagged value to `semantics.region`, which decides its dtypes.
Dynamo traces all of this, which is how a bound policy reaches any compile backend.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxprecision import torch_private
from fxprecision.binding.runtime import matmul_rewrite, metadata, recompute, topk_replay
from fxprecision.binding.runtime.memory import Memory
from fxprecision.binding.runtime.operands import Operands
from fxprecision.binding.runtime.sites import Place
from fxprecision.ir import dtypes
from fxprecision.ops import sharded
from fxprecision.ops.cast import cast
from fxprecision.semantics import calls, contracts, region
from fxprecision.semantics.calls import Call, tensor_of
from fxprecision.semantics.contracts import OpContract
from fxprecision.semantics.region import Region, Tag


def _holds(kinds: tuple[type, ...], args: Any, kwargs: Any) -> bool:
    for value in (*args, *kwargs.values()):  # noqa: SIM110, as a generator costs several times more
        if isinstance(value, kinds):
            return True
    return False


class Scope(TorchFunctionMode, Region):
    """The policy, for the length of one module's `forward`.

    Args:
        places: The sites whose weights this code can reach.
        op_contracts: The policy's contracts, by the name of their op.
        memory: What is known of the tensors seen so far.
        depth: How many nested scopes share that memory, this one included.
    """

    def __init__(
        self,
        places: list[Place],
        op_contracts: dict[str, OpContract],
        memory: Memory,
        depth: int = 1,
    ) -> None:
        self.places, self.op_contracts, self.memory, self.depth = (
            places,
            op_contracts,
            memory,
            depth,
        )
        self.operands = Operands(places, memory)
        self.trains = torch.is_grad_enabled()
        self.in_backward = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            if torch_private.is_checkpoint(func):
                return self._checkpoint(func, args, kwargs)
            if torch_private.in_traced_function() and self._concerns((*args, *kwargs.values())):
                torch_private.graph_break()  # in there Dynamo cannot keep the scope's memory
            if self.memory.in_function and torch.is_grad_enabled():
                if any(self.tag(value) is not None for value in args):
                    torch_private.graph_break()  # only eager code can reach that function's node
            return self._decide(func, args, kwargs)
        name, memory = calls.name_of(func), self.memory
        if name in calls.QUERIES:
            result = func(*args, **kwargs)
            tag = memory.tag(args[0]) if name == "dtype" else None
            if tag is not None and tag.original != result:
                memory.read = result
            if name == "data_ptr" and torch_private.in_function_forward():
                self._warn_of_a_raw_kernel(args[0])
            return result
        if not (memory.tags or memory.origins or self._may_matter(name, args, kwargs)):
            return func(*args, **kwargs)
        if self.trains:
            self._carry_into_backward(args)
        return self._decide(func, args, kwargs)

    def call_function(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Take a call of a function that a contract names, as if it were a torch op."""
        return within(None, self, self.__torch_function__, (function, (), args, kwargs), {})

    def _warn_of_a_raw_kernel(self, tensor: Tensor) -> None:
        origin, caller = self.operands.origin(tensor), sys._getframe(2).f_code
        if origin and origin.kind == "weight" and origin.site and torch_private.is_users(caller):
            origin.site.warn("a kernel that is no torch op reads it; use fxprecision.log_probs")

    def _concerns(self, values: tuple[Any, ...]) -> bool:
        return any(self.tag(v) is not None or self.operands.origin(v) is not None for v in values)

    def _may_matter(self, name: str, args: Any, kwargs: Any) -> bool:
        """Whether a call needs a closer look, while no tensor of a site's is alive."""
        operands = self.operands
        if self.op_contracts or self.in_backward or self.memory.site or operands.unusual:
            return True
        if (name in calls.CASTS and operands.follows_inputs) or torch_private.transforms_active():
            return True
        return name in calls.JOINS or _holds((nn.Parameter, list, tuple), args, kwargs)

    def _decide(self, func: Any, args: Any, kwargs: Any) -> Any:
        call = calls.parse(func, args, kwargs)
        if call.name in calls.QUERIES or call.name == "set":
            return func(*args, **kwargs)

        def run(each: Call) -> Any:
            if each.name in self.op_contracts:
                op = self.op_contracts[each.name]
                for name, value, _, wanted in contracts.mismatches(op, each, tensor_of):
                    each = contracts.replaced(op, each, name, self.convert(value, wanted, True))
            return func(*each.args, **each.kwargs)

        call = self._with_the_models_dtypes(call)
        if (
            call.name in calls.GEMMS
            and (matmul := matmul_rewrite.rewrite_matmul(self, call, run)) is not None
        ):
            return matmul
        if self.in_backward and (matmul := matmul_rewrite.mixed_matmul(call)) is not None:
            return matmul
        if all(self.tag(value) is None for value in calls.operands(call)):
            if self.memory.site is not None and call.name in calls.FILLS and call.args:
                call = region.within_range(call, self.dtype(call.args[0]))
            return self.operands.follow(
                matmul_rewrite.with_one_dtype(call) if self.in_backward else call, run
            )
        call = calls.with_operands(call, self.operands.real)
        if self.memory.given is not None and call.name == "masked_fill":
            call = topk_replay.unmasked(self.memory, call)
        elif self.memory.given is not None and call.name in calls.SELECTIONS:
            return self.step(call, lambda each: topk_replay.selected(self.memory, each, run))
        elif self.in_backward and call.in_place:
            return self.step(call, lambda each: run(matmul_rewrite.with_one_dtype(each)))
        return self.step(call, run)

    def _may_be_given_a_read_dtype(self) -> bool:
        site = self.memory.site
        recorded = site is not None and site.facts.dtype_arguments is not None
        return recorded or self.memory.read is not None

    def _with_the_models_dtypes(self, call: Call) -> Call:
        """Keep `x.to(logits.dtype)` at the dtype that the logits had before the policy.

        Dynamo does not show a mode that `.dtype` was read, so the example run says which calls
        were given such a dtype.
        """
        memory = self.memory
        site, read, concerned = memory.site, memory.read, self._may_be_given_a_read_dtype()
        if read is not None:
            memory.read = None
        if site is None or not concerned:
            return call
        named = [
            v for v in calls.operands(call) if isinstance(v, torch.dtype) and v in dtypes.FLOATS
        ]
        if not named:
            return call
        first = tensor_of(call.args[0]) if call.args else None
        tag, recorded = self.tag(first), site.facts.dtype_arguments or {}
        phase = None if tag is None or tag.phase == region.DERIVED else tag.phase
        had = None if first is None else first.dtype if tag is None else tag.original
        key = metadata.dtype_key(call.name, phase, None if had is None else had == memory.original)
        key = key if key in recorded else call.name  # a name alone stands for any call of it
        turns, turn = recorded.get(key, ()), memory.turn_of(key)
        if turn < len(turns) or len(set(turns)) == 1:
            took = turns[turn % len(turns)]
        else:  # a call that the example run did not make
            is_weights_cast = phase == region.WEIGHTS and call.name in calls.CASTS
            took = read == named[0] or (is_weights_cast and site.facts.weights_follow_logits)
        if not took or named[0] == memory.original:
            return call
        call = calls.with_operands(call, lambda v: memory.original if v is named[0] else v)
        return region.within_range(call, memory.original)

    def _carry_into_backward(self, args: Any) -> None:
        """Put the policy around the backward pass of each running checkpoint or function.

        Those passes run the model's code again, after this scope has ended.
        """
        made = [getattr(value, "grad_fn", None) for value in args if self.tag(value) is not None]
        if made and torch.is_grad_enabled():
            self.memory.in_function = False
        blocks: list[Any] = [(node, ()) for node in made if torch_private.is_function_node(node)]
        for block, given in (*blocks, *torch_private.recomputers(within.__code__, self.depth)):
            if not recompute.is_ours(block):
                recompute.carry(block, Scope, functools.partial(self._resumed, block, given))

    def _resumed(self, block: object, given: tuple[object, ...]) -> recompute.Around:
        known = [(self.tag(value), self.operands.origin(value)) for value in given]
        state = (self.places, self.op_contracts, self.memory.copy())
        return functools.partial(_again, state, torch_private.is_function_node(block), known)

    def _checkpoint(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run a checkpointed function that Dynamo is tracing, and tag its results.

        Dynamo traces it with the mode off, and gives the caller other tensors than it returned.
        """
        tags: list[Tag | None] = []

        def body(*inner: Any, **named: Any) -> Any:
            scope = Scope(self.places, self.op_contracts, self.memory.copy())
            result = within(scope, None, args[0], inner, named)
            found = [scope.tag(value) for value in torch_private.tree_leaves(result)]
            torch_private.with_side_effects(tags.extend, found)
            return result

        result = func(body, *args[1:], **kwargs)
        for value, tag in zip(torch_private.tree_leaves(result), tags, strict=True):
            self.mark(value, tag)
        return result

    def ignores(self, values: tuple[Any, ...]) -> bool:
        """Whether `release` would leave all of these as they are. Eager code asks, to save time."""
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
            if self.memory.in_function and not torch.compiler.is_compiling():
                self._carry_into_backward((value,))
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
    """Run a recomputation or a backward pass under a scope like that of its forward pass.

    Saved inputs may come back as other objects, so what was known of them goes by position.
    """
    places, op_contracts, memory = state
    scope = Scope(places, op_contracts, memory.copy())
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
torch_private.pass_through(within, Scope.call_function)
