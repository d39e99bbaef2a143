"""Reading graph nodes as the parts of `logits.gather(labels) - logits.logsumexp(-1)`."""

from typing import NamedTuple

import torch
from torch.fx import Node

from fxprecision._torch.dispatcher import statically_known_true
from fxprecision.passes.graph import nodes
from fxprecision.passes.graph.nodes import call_of, tensor_of
from fxprecision.semantics import calls


class Difference(NamedTuple):
    """The node that subtracts, and its operand that comes from the gather."""

    node: Node
    gathered: Node
    negated: bool  # `node` takes the gathered operand away
    passed: list[Node]  # from the logsumexp up to `node`


def is_logsumexp(node: Node) -> bool:
    """Whether `node` is a float32 logsumexp of each row."""
    call = call_of(node)
    if call.name != "logsumexp" or not call.args or "out" in call.kwargs:
        return False
    source, result = tensor_of(call.args[0]), tensor_of(node)
    alike = (source.dtype, source.requires_grad) == (torch.float32, result.requires_grad)
    return alike and calls.along_last(call, source.dim())


def as_log_softmax(logits: Node, readers: list[Node]) -> list[Node]:
    """Return the two nodes of `logits - logits.logsumexp(-1, keepdim=True)`, or none."""
    if len(readers) != 2:
        return []
    total, last = sorted(readers)
    call = call_of(last)
    if not (is_logsumexp(total) and calls.keeps_axes(call_of(total))) or call.kwargs:
        return []
    plain = (call.name, call.args, nodes.readers(total)) == ("sub", (logits, total), [last])
    return [total, last] if plain and _same_gradient(logits, last) else []


def sequence_by_sequence(logits: Node, readers: list[Node]) -> list[Node]:
    """Return the nodes of `torch.stack([row.logsumexp(-1) for row in logits])`, the stack last.

    The list is empty unless `readers` are that and nothing else.
    """
    whole, passed = tensor_of(logits), []
    if len(readers) == 1 and call_of(readers[0]).name == "unbind":
        if calls.argument(call_of(readers[0]), 1, "dim", 0) != 0:
            return []
        passed, readers = [readers[0]], nodes.readers(readers[0])
    rows = {row.args[1]: row for row in readers if _picks_one(row)}
    if not rows or whole.dim() < 2 or not statically_known_true(whole.shape[0] == len(readers)):
        return []
    if sorted(rows) != list(range(len(readers))):  # type: ignore[type-var]
        return []
    totals = [_only_reader(rows[index]) for index in range(len(rows))]
    if not all(total and is_logsumexp(total) for total in totals):
        return []
    stacks = {_only_reader(total) for total in totals if total}
    stack = stacks.pop() if len(stacks) == 1 else None
    if stack is None or not _same_gradient(logits, stack) or _stacked(stack) != totals:
        return []
    return [*passed, *readers, *filter(None, totals), stack]


def difference(gather: Node, total: Node) -> Difference | None:
    """Find where each token's logsumexp is taken from its gathered logit, or the other way round.

    Nothing else may read either of them.
    """
    (left, left_sign), (right, right_sign) = _onwards(gather), _onwards(total)
    node = _only_reader(left[-1])
    if node is None or node is not _only_reader(right[-1]):
        return None
    call, ours, theirs = call_of(node), tensor_of(left[-1]), tensor_of(right[-1])
    if call.name not in ("add", "sub") or call.kwargs or len(call.args) != 2:
        return None
    if (left_sign == right_sign) != (call.name == "sub") or type(ours) is not type(theirs):
        return None
    pairs = zip(ours.shape, theirs.shape, strict=False)
    if ours.dim() != theirs.dim() or not all(statically_known_true(a == b) for a, b in pairs):
        return None  # broadcasting would pair one token's logit with another's sum
    if not (_same_gradient(gather, node) and _same_gradient(total, node)):
        return None
    return Difference(node, left[-1], call.name == "sub" and call.args[1] is left[-1], right)


def keeps_order(view: Node) -> bool:
    """Whether `view` holds every value of its source, in the same order."""
    call = call_of(view)
    if not call.args or not (nodes.is_float(view) and nodes.is_float(call.args[0])):
        return False
    if call.name in calls.RESHAPES | calls.COPIES:
        return True
    plain = call.name in ("select", "slice")
    if call.name == "getitem":
        index = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
        plain = all(i is None or i is Ellipsis or type(i) in (int, slice) for i in index)
    sizes = tensor_of(view).numel(), tensor_of(call.args[0]).numel()
    return plain and statically_known_true(sizes[0] == sizes[1])


def _onwards(node: Node) -> tuple[list[Node], int]:
    """Follow one value for each token through reshapes and negations. Return them and the sign."""
    path, sign = [node], 1
    while (reader := _only_reader(path[-1])) and _same_gradient(node, reader):
        call = call_of(reader)
        if "out" in call.kwargs or tensor_of(reader).dtype != torch.float32:
            break
        moved = call.args[:1] == (path[-1],) and (keeps_order(reader) or nodes.is_cast(reader))
        if not (moved or call.name == "neg" or _stacked(reader) == [path[-1]]):
            break
        path.append(reader)
        sign *= -1 if call.name == "neg" else 1
    return path, sign


def _picks_one(node: Node) -> bool:
    return call_of(node).name == "getitem" and type(node.args[1]) is int


def _stacked(node: Node) -> list[Node | None]:
    """Return what `node` stacks along a new first axis."""
    call = call_of(node)
    if call.name != "stack" or not call.args or set(call.kwargs) - {"dim"}:
        return []
    return list(call.args[0]) if calls.argument(call, 1, "dim", 0) == 0 else []


def _only_reader(node: Node) -> Node | None:
    readers = nodes.readers(node)
    return readers[0] if len(readers) == 1 else None


def _same_gradient(source: Node, node: Node) -> bool:
    result = tensor_of(node)
    return result is not None and result.requires_grad == tensor_of(source).requires_grad
