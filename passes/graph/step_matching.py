"""Reading graph nodes as epilogue steps."""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxprecision._torch import dynamo_hints
from fxprecision._torch.dispatcher import statically_known_true
from fxprecision.aliases import Args
from fxprecision.ir import dtypes
from fxprecision.ir.steps import BIAS, TOKEN, Step, Steps, cast_step
from fxprecision.passes.graph import nodes
from fxprecision.passes.graph.nodes import call_of, tensor_of, width
from fxprecision.semantics import calls
from fxprecision.semantics.calls import Call


class Link(NamedTuple):
    """One node as steps on another's value. A copy or a view of rows has no steps."""

    source: Node
    steps: Steps = ()
    bias: Node | None = None
    is_view: bool = False


def number(value: object) -> float | None:
    """Return a Python constant. A float that Dynamo made symbolic is fixed, under a guard."""
    if isinstance(value, Node) and isinstance(nodes.value_of(value), torch.SymFloat):
        if call_of(value).name != "item" or value.args[0].op == "placeholder":  # type: ignore[union-attr]
            symbol = nodes.value_of(value)
            value = dynamo_hints.specialised(symbol) if symbol.node.has_hint() else None
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def link_of(node: Node, detach: bool = False) -> Link | None:
    """Read `node` as steps. `detach` accepts a node that gradients do not cross."""
    call = call_of(node)
    if not nodes.is_float(node) or not call.args or "out" in call.kwargs:
        return None
    link = _arithmetic(node, call) or _other(node, call)
    if link is None or not nodes.is_float(link.source) or width(link.source) != width(node):
        return None
    source, result = tensor_of(link.source), tensor_of(node)
    if source.requires_grad and not result.requires_grad and not detach:
        return None
    shared = [u for u in link.source.users if u is not node and nodes.storage_of(u) is not u]
    if result.dtype not in dtypes.FLOATS or (call.in_place and shared):
        return None
    if link.steps and link.steps[-1].op != "cast":  # eager code rounds each result to its dtype
        return link._replace(steps=(*link.steps, cast_step(result.dtype)))
    return link


def _arithmetic(node: Node, call: Call) -> Link | None:
    if call.name not in ("add", "sub", "mul", "div") or len(call.args) != 2 or call.kwargs:
        return None
    orders = [call.args, call.args[::-1]] if call.name in ("add", "mul") else [call.args]
    for source, other in orders:
        if not nodes.is_float(source):
            continue
        if (constant := number(other)) is not None:
            step = Step("add", -constant) if call.name == "sub" else Step(call.name, constant)
            return Link(source, (step,))
        if call.name == "add" and (bias := _vector(other, node)) is not None:
            if tensor_of(source).dim() == tensor_of(node).dim() and not _vector(source, node):
                return Link(source, (BIAS,), bias)
    return None


def _vector(value: Any, reader: Node) -> Node | None:
    """Return the input or rounded input behind an addend with one number for each column."""
    if not nodes.is_float(value) or width(value) != width(reader):
        return None
    found = nodes.operand(value, reader)
    leading = tensor_of(found.base).shape[:-1]
    if not nodes.is_input(found.base) or not all(isinstance(n, int) and n == 1 for n in leading):
        return None
    if any(width(node) != width(found.base) for node in found.path):
        return None
    casts = [n for n in found.path if nodes.is_cast(n)]
    exact = found.holder() == tensor_of(found.base).dtype
    return found.base if exact else casts[-1]


def _other(node: Node, call: Call) -> Link | None:
    source = call.args[0]
    if not nodes.is_float(source):
        return None
    rank = tensor_of(source).dim()
    if nodes.is_cast(node):
        return Link(source, (cast_step(tensor_of(node).dtype),))
    if call.name in ("tanh", "sigmoid", "sqrt"):
        return Link(source, (Step(call.name),))
    if call.name == "softplus":
        plain = (calls.argument(call, 1, "beta", 1), calls.argument(call, 2, "threshold", 20))
        return Link(source, (Step("softplus"),)) if plain == (1, 20) else None
    if call.name == "softmax" and calls.along_last(call, rank):
        given = tuple(cast_step(v) for v in calls.operands(call) if v in dtypes.FLOATS)
        return Link(source, (*given, Step("softmax")))
    if call.name in calls.COPIES or call.name in ("detach", "alias"):
        return Link(source)
    return Link(source, is_view=True) if views_rows(node) else None


def views_rows(node: Node) -> bool:
    """Whether `node` regroups or slices the rows of its source, and leaves each row whole."""
    call = call_of(node)
    source = call.args[0]
    if width(node) is None or width(node) != width(source):
        return False
    rank = tensor_of(source).dim()
    if call.name == "getitem":
        index = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
        if not all(i is None or i is Ellipsis or isinstance(i, int | slice) for i in index):
            return False
        reaches_last = Ellipsis in index or sum(i is not None for i in index) == rank
        return not reaches_last or index[-1] is Ellipsis or index[-1] == slice(None)
    if call.name in ("slice", "select") and calls.along_last(call, rank):
        return False
    if call.name in ("view", "reshape"):
        return all(tensor_of(v) is None for v in calls.operands(call)[1:]) and not any(
            isinstance(nodes.value_of(v), torch.Size) for v in calls.operands(call)
        )
    return call.name in ("slice", "select", "flatten", "squeeze", "unsqueeze")


def column_slice(node: Node) -> tuple[slice | None, Args | None]:
    """Return the run of columns that `node` keeps, and the index that it puts on the rows."""
    call = call_of(node)
    source = call.args[0] if call.args else None
    kept, columns = width(node), width(source)
    if not (nodes.is_float(source) and kept and columns and kept < columns):
        return None, None
    if tensor_of(source).requires_grad and not tensor_of(node).requires_grad:
        return None, None
    rank, rows = tensor_of(source).dim(), None
    if call.name in ("narrow", "slice") and calls.along_last(call, rank):
        start = calls.argument(call, 2, "start") or 0
        step = calls.argument(call, 4, "step", 1)
    elif call.name == "getitem":
        index = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
        plain = all(i is None or i is Ellipsis or isinstance(i, int | slice) for i in index)
        reaches_last = Ellipsis in index or sum(i is not None for i in index) == rank
        if not (plain and reaches_last and isinstance(index[-1], slice)):
            return None, None
        start, step = index[-1].start or 0, index[-1].step or 1
        if any(i not in (Ellipsis, slice(None)) for i in index[:-1]):
            rows = (*index[:-1], slice(None))
    else:
        return None, None
    if not isinstance(start, int) or step != 1:
        return None, None
    start %= columns
    return slice(start, start + kept), rows


def token_step(node: Node, source: Node) -> tuple[Step, Node] | None:
    """Read `node` as scaling or shifting `source` by a tensor with one value for each token."""
    call = call_of(node)
    if call.name not in ("add", "mul", "div") or len(call.args) != 2 or call.kwargs:
        return None
    first, other = call.args[::-1] if call.args[1] is source and call.name != "div" else call.args
    if first is not source or not nodes.is_float(other) or width(other) not in (None, 1):
        return None
    same = tensor_of(node).dtype == tensor_of(source).dtype
    same = same and statically_known_true(tensor_of(node).numel() == tensor_of(source).numel())
    each = tensor_of(other).dim() == 0 or width(other) == 1
    return (Step(call.name, TOKEN), other) if same and each else None


def simplified(steps: Steps, dtype: torch.dtype) -> Steps:
    """Drop the casts that change nothing, for values that start in `dtype`."""
    kept: list[Step] = []
    work = torch.promote_types(dtype, torch.float32)  # what arithmetic runs in
    held = dtype
    for step in steps:
        if step.op == "cast":
            target = dtypes.BY_NAME[step.value]
            next_work = torch.promote_types(target, torch.float32)
            if dtypes.holds(target, held) and next_work == work:
                continue
            held, work = held if dtypes.holds(target, held) else target, next_work
        elif step in (Step("mul", 1.0), Step("div", 1.0)):
            continue
        else:
            held = work
        kept.append(step)
    return tuple(kept)


def make_available(value: Node | None, at: Node) -> None:
    """Move the casts and views that make `value` in front of `at`."""
    if value is not None and value > at:
        for source in value.all_input_nodes:
            make_available(source, at)
        at.prepend(value)


def as_vector(bias: Node | None, at: Node) -> Node | None:
    make_available(bias, at)
    if bias is None or tensor_of(bias).dim() == 1:
        return bias
    return nodes.insert(at, "flatten", (bias,), tensor_of(bias).flatten())
