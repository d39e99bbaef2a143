"""What the function mode does with a torch call while a site's scope is on.

A matmul of the site's weight is replaced by our op, and its result is tagged. Each later call on a
tagged value goes to `semantics.region`, which decides its dtypes.
"""

import sys
from typing import Any

import torch
from torch import nn

from fxprecision._torch import autograd, dynamo_hints
from fxprecision.aliases import Args, Function, Kwargs
from fxprecision.binding.runtime import matmul_rewrite, sites, topk_replay
from fxprecision.binding.runtime.scope import Scope
from fxprecision.ir import dtypes
from fxprecision.semantics import calls, contracts, region
from fxprecision.semantics.calls import Call, tensor_of


def may_matter(scope: Scope, func: Function, args: Args, kwargs: Kwargs) -> bool:
    """Whether an eager call needs `run_call`. Most do not, and this test is all that they pay."""
    name, memory, operands = calls.name_of(func), scope.memory, scope.operands
    if name in calls.QUERIES:
        if name == "dtype" and (tag := memory.tag(args[0])) and tag.original != args[0].dtype:
            memory.read = args[0].dtype
        if name == "data_ptr" and autograd.in_function_forward():
            origin, caller = operands.origin(args[0]), sys._getframe(2).f_code
            if origin and origin.kind == "weight" and origin.site and dynamo_hints.is_users(caller):
                origin.site.warn("a kernel that is no torch op reads it; use fxprecision.log_probs")
        return False
    if memory.tags or memory.origins or memory.site or operands.unusual:
        return True
    if scope.op_contracts or scope.in_backward or autograd.transforms_active():
        return True
    for value in (*args, *kwargs.values()):  # a generator costs several times more
        if isinstance(value, (nn.Parameter, list, tuple)):
            return True
    return name in calls.JOINS or (name in calls.CASTS and operands.follows_inputs)


def break_graph_if_untraceable(scope: Scope, args: Args, kwargs: Kwargs) -> None:
    """Leave the work of a site within a user's `autograd.Function` to eager code."""
    if autograd.in_traced_function():
        for value in (*args, *kwargs.values()):
            if scope.tag(value) is not None or scope.operands.origin(value) is not None:
                dynamo_hints.graph_break()  # in there Dynamo cannot keep the scope's memory
    if scope.memory.in_function and torch.is_grad_enabled():
        if any(scope.tag(value) is not None for value in args):
            dynamo_hints.graph_break()  # only eager code can reach that function's node


def run_call(scope: Scope, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Run one torch call under the rules of the scope's sites."""
    call = calls.parse(func, args, kwargs)
    if call.name in calls.QUERIES or call.name == "set":
        return func(*args, **kwargs)

    def run(each: Call) -> Any:
        if each.name in scope.op_contracts:
            op = scope.op_contracts[each.name]
            for name, value, _, wanted in contracts.mismatches(op, each, tensor_of):
                each = contracts.replaced(op, each, name, scope.convert(value, wanted, True))
        return func(*each.args, **each.kwargs)

    call = _with_the_models_dtypes(scope, call)
    if (
        call.name in calls.GEMMS
        and (matmul := matmul_rewrite.rewrite_matmul(scope, call, run)) is not None
    ):
        return matmul
    if scope.in_backward and (matmul := matmul_rewrite.mixed_matmul(call)) is not None:
        return matmul
    if all(scope.tag(value) is None for value in calls.operands(call)):
        if scope.memory.site is not None and call.name in calls.FILLS and call.args:
            call = region.within_range(call, scope.dtype(call.args[0]))
        return scope.operands.follow(
            matmul_rewrite.with_one_dtype(call) if scope.in_backward else call, run
        )
    call = calls.with_operands(call, scope.operands.real)
    if scope.memory.given is not None and call.name == "masked_fill":
        call = topk_replay.unmasked(scope.memory, call)
    elif scope.memory.given is not None and call.name in calls.SELECTIONS:
        return scope.step(call, lambda each: topk_replay.selected(scope.memory, each, run))
    elif scope.in_backward and call.in_place:
        return scope.step(call, lambda each: run(matmul_rewrite.with_one_dtype(each)))
    return scope.step(call, run)


def _with_the_models_dtypes(scope: Scope, call: Call) -> Call:
    """Keep `x.to(logits.dtype)` at the dtype that the logits had before the policy.

    Dynamo does not show a mode that `.dtype` was read, so the example run says which calls
    were given such a dtype.
    """
    memory = scope.memory
    site, read = memory.site, memory.read
    if read is not None:
        memory.read = None
    if site is None or (site.facts.dtype_arguments is None and read is None):
        return call
    named = [v for v in calls.operands(call) if isinstance(v, torch.dtype) and v in dtypes.FLOATS]
    if not named:
        return call
    first = tensor_of(call.args[0]) if call.args else None
    tag, recorded = scope.tag(first), site.facts.dtype_arguments or {}
    phase = None if tag is None or tag.phase == region.DERIVED else tag.phase
    had = None if first is None else first.dtype if tag is None else tag.original
    key = sites.dtype_key(call.name, phase, None if had is None else had == memory.original)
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
