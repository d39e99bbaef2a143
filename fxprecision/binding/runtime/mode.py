"""The torch function mode of a bound model: turning it on, and carrying it into a backward pass.

The mode sees each torch call, and hands it to `site_calls`, which also replays experts, and then to
`body_calls`. Dynamo traces all of this, which is how a bound policy reaches any compile backend.
"""

import functools
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fxprecision._torch import autograd, dispatcher, dynamo_hints, patches
from fxprecision.aliases import Args, Function, Kwargs
from fxprecision.binding.runtime import site_calls
from fxprecision.binding.runtime.body_calls import BodyScope, known, learn
from fxprecision.binding.runtime.operands import Memory
from fxprecision.binding.runtime.scope import Scope
from fxprecision.body.torch_calls import is_the_models
from fxprecision.body.written_out import FOLLOWED
from fxprecision.semantics import calls
from fxprecision.semantics.region import Tag

_is_traced = torch.compiler.is_dynamo_compiling


class PolicyMode(TorchFunctionMode):
    """Holds the sites' scope, the body's or both. With neither, it is off the stack."""

    def __init__(self, scope: Scope | None, body: BodyScope | None) -> None:
        self.scope, self.body = scope, body
        self.op_contracts = {} if scope is None else scope.op_contracts
        self.exports = torch.compiler.is_exporting()

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        scope, body, kwargs = self.scope, self.body, kwargs or {}
        if self.exports or _is_traced():
            if dynamo_hints.is_checkpoint(func):
                return self._traced_checkpoint(func, args, kwargs)
            # The body must see a function that `allow_in_graph` keeps whole. A site cannot read it.
            if scope is not None and (body is not None or not is_the_models(func)):
                return self._at_a_site(scope, func, args, kwargs)
            return func(*args, **kwargs) if body is None else body.trace(func, args, kwargs)
        if scope is not None and site_calls.may_matter(scope, func, args, kwargs):
            return self._at_a_site(scope, func, args, kwargs)
        if body is None or body.kernel is None:
            return func(*args, **kwargs)
        # A decode step makes thousands of plain calls, so theirs is the shortest way.
        name, plain = known.get(func) or learn(func)
        if plain is True or (plain and plain(args, kwargs)):
            if not body.shares.follows or name not in FOLLOWED:
                return func(*args, **kwargs) if kwargs else func(*args)
            if name != "add" or not body.shares.orders(name, args):
                result = func(*args, **kwargs)
                body.shares.note(name, args, result)
                return result
        for block, _ in autograd.recomputers(with_body.__code__) if body.trains else ():
            carry(block, BodyScope, functools.partial(_resume_body, body.kernel))
        return body.run(body.kernel, func, name, args, kwargs)

    def call_function(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Take a call of a function that a contract names, as if it were a torch op."""
        return _call_under(self, None, self._at_a_site, (self.scope, function, args, kwargs), {})

    def _at_a_site(self, scope: Scope, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """torch has taken this mode off, but the body must see the calls that a site makes."""
        if torch.compiler.is_compiling():
            site_calls.break_graph_if_untraceable(scope, args, kwargs)
        elif scope.trains:
            _carry_scope(scope, args)
        if self.body is None:
            return site_calls.run_call(scope, func, args, kwargs)
        inner = PolicyMode(None, self.body)
        return _call_under(None, inner, site_calls.run_call, (scope, func, args, kwargs), {})

    def _traced_checkpoint(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """Dynamo traces a checkpointed function with modes off, and copies what it returns."""
        tags: list[Tag | None] = []

        def function(*inner: object, **named: object) -> object:
            scope = None if self.scope is None else self.scope.copy()
            body = None if self.body is None else BodyScope(self.body.kernel)
            result = _call_under(None, PolicyMode(scope, body), args[0], inner, named)
            if scope is not None:
                found = [scope.tag(value) for value in dispatcher.tree_leaves(result)]
                dynamo_hints.with_side_effects(tags.extend, found)
            return result

        result = func(function, *args[1:], **kwargs)
        if self.scope is not None:
            for value, tag in zip(dispatcher.tree_leaves(result), tags, strict=True):
                self.scope.mark(value, tag)
        return result


@functools.cache
def prepare_dynamo() -> None:
    """Let the mode see the same calls in compiled code as in eager code."""
    patches.show_hidden_calls(PolicyMode, lambda f: calls.is_an_op(f) or is_the_models(f))


def _innermost() -> PolicyMode | None:
    mode = dispatcher.current_function_mode()
    return mode if isinstance(mode, PolicyMode) else None


def current_scope() -> Scope | None:
    mode = _innermost()
    return None if mode is None else mode.scope


def current_body() -> BodyScope | None:
    """The body goes on beneath any mode that the model's own code has entered."""
    if (top := _innermost()) is not None and top.body is not None:
        return top.body
    for mode in dispatcher.function_modes():
        if isinstance(mode, PolicyMode) and mode.body is not None:
            return mode.body
    return None


def modes_for(scope: Scope | None) -> tuple[PolicyMode | None, PolicyMode | None]:
    """Return the mode that is on, and the one that has `scope` in the place of its sites."""
    outer = _innermost()
    body = None if outer is None else outer.body
    return outer, None if scope is None and body is None else PolicyMode(scope, body)


def switch(old: PolicyMode | None, new: PolicyMode | None) -> None:
    if old is not None:
        old.__exit__(None, None, None)
    if new is not None:
        new.__enter__()


def _call_under(
    old: PolicyMode | None, new: PolicyMode | None, function: Function, args: Args, kwargs: Kwargs
) -> Any:
    if old is None and new is not None and not torch.compiler.is_compiling():
        with new:
            return function(*args, **kwargs)
    dynamo_hints.with_side_effects(switch, old, new)
    try:
        return function(*args, **kwargs)
    finally:
        dynamo_hints.with_side_effects(switch, new, old)


def with_scope(scope: Scope | None, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Call `function` with these sites on, or with none. The body stays as it is."""
    outer, inner = modes_for(scope)
    return _call_under(outer, inner, function, args, kwargs)


def with_body(kernel: str | None, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Call `function` with the body on `kernel`. The sites stay as they are."""
    body = current_body()
    if body is None:
        inner = PolicyMode(current_scope(), BodyScope(kernel))
        return _call_under(_innermost(), inner, function, args, kwargs)
    before = body.kernel
    dynamo_hints.with_side_effects(body.set_kernel, kernel)
    try:
        return function(*args, **kwargs)
    finally:
        dynamo_hints.with_side_effects(body.set_kernel, before)


def afresh(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Call a bound module with the mode off, unless sites are on. It turns on one of its own.

    Compiled code then depends on nothing that an earlier layer has left in the mode.
    """
    outer = _innermost() if current_scope() is None else None
    return _call_under(outer, None, function, args, kwargs)


def release(scope: Scope, values: object, into: Memory | None) -> Any:
    """Prepare what leaves a scope. Call it with no scope on."""
    if scope.memory.in_function and not torch.compiler.is_compiling():
        _carry_scope(scope, tuple(held() for held, _ in scope.memory.tags))
    return scope.release(values, into)


def carry(block: autograd.Block, owner: object, resume: Function) -> Function:
    """Have `resume(repeat, *inputs)` run a block's backward pass. Each owner's first one stays.

    A checkpoint runs its function again, and an `autograd.Function` runs its `backward`, long after
    the `forward` that had the policy on. The backward pass of our own ops needs no policy.
    """
    if type(block).__name__.startswith("FxPrecision"):
        return resume
    carried: dict[object, Function] = vars(block).setdefault("_fxprecision_carried", {})
    if owner not in carried:
        carried[owner] = resume
        autograd.around_repeat(block, resume)
    return carried[owner]


def _resume_body(kernel: str, repeat: Function, *inputs: object) -> object:
    return with_body(kernel, repeat, inputs, {})


def _carry_scope(scope: Scope, values: Args) -> None:
    """Carry a scope into each running block, and into each function that made one of `values`."""
    made = [value.grad_fn for value in values if scope.tag(value) is not None]
    if made and torch.is_grad_enabled():
        scope.memory.in_function = False
    functions = [(node, ()) for node in made if autograd.is_function_node(node)]
    for block, inputs in (*functions, *autograd.recomputers(with_scope.__code__, scope.depth)):
        carry(block, Scope, _resumer(scope, inputs, autograd.is_function_node(block)))


def _resumer(forward: Scope, inputs: Args, in_backward: bool) -> Function:
    """Saved inputs may come back as other objects, so what is known of them goes by position."""
    kept, seen = forward.copy(), [(forward.tag(v), forward.operands.origin(v)) for v in inputs]

    def resume(repeat: Function, *saved: Any) -> object:
        scope = kept.copy()
        scope.trains, scope.in_backward = True, in_backward
        for value, (tag, origin) in zip(saved[::-1], seen[::-1], strict=False):
            scope.mark(value, tag)
            if origin is not None and origin.kind != "input" and origin.source.dtype == value.dtype:
                scope.memory.note(value, origin._replace(source=value))
        return with_scope(scope, repeat, saved, {})

    return resume


# After a graph break these run eagerly. As frames they would be compiled anew for each torch call.
dynamo_hints.inline_only(
    PolicyMode.__init__, PolicyMode.__torch_function__, PolicyMode._at_a_site, _innermost,
    current_scope, current_body, modes_for, switch, release,
)  # fmt: skip
dynamo_hints.pass_through(_call_under, with_scope, with_body, PolicyMode.call_function)
