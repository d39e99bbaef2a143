"""Where a head feeds only a loss or its labels' log-probs, never store its logits.

Before:                                  After:
    logits = op(x, w, spec)                  label_loss(x.reshape(-1, K), w, None, labels, ...)
    cross_entropy(logits.view(-1, V), labels)
"""

from typing import Any

import torch
from torch.fx import Node

from fxprecision.ir import dtypes
from fxprecision.ops import label_ops, sharded
from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import nodes, step_matching
from fxprecision.passes.graph.nodes import call_of, tensor_of, width
from fxprecision.semantics import calls

_ENDS = ("cross_entropy", "log_softmax")


class _Kept(Exception):
    """The logits must be stored. The message is the reason, for the report."""


def fuse_log_probs(context: Context) -> None:
    for found in context.lowered("lm_head"):
        light = calls.VIEWS | calls.CASTS | calls.STEPS
        after = nodes.downstream(found.gemm, lambda node, kinds=light: call_of(node).name in kinds)  # type: ignore[misc]
        if any(call_of(node).name in _ENDS for node in after):
            try:
                _fuse(found)
            except _Kept as reason:
                found.site.notes.append(f"the logits are kept: {reason}")


def _follow(node: Node, views: list[Node], passed: list[Node]) -> Node:
    """Return the first reader of `node` that does more than copy it or view its rows."""
    while True:
        passed.append(node)
        nodes.prune(list(node.users))
        readers = nodes.readers(node)
        if len(readers) != 1:
            names = ["the caller" if n.op == "output" else call_of(n).name for n in readers]
            raise _Kept(f"they are read by {' and '.join(dict.fromkeys(names))}")
        node, source = readers[0], node
        link = step_matching.link_of(node)
        whole = tensor_of(node) is not None and tensor_of(node).shape == tensor_of(source).shape
        if link and link.is_view:
            views.append(node)
        elif not (link and not step_matching.simplified(link.steps, torch.float32)):
            if not (call_of(node).name in calls.PLACEMENTS and whole):
                return node


def _fuse(found: Found) -> None:
    op, spec = found.gemm, nodes.spec_of(found.gemm)
    if spec.batch_invariant or spec.out_dtype != "float32":
        raise _Kept("the fused loss is neither batch-invariant nor in any dtype but float32")
    views: list[Node] = []
    passed: list[Node] = []
    end = _follow(op, views, passed)
    call, loss = call_of(end), "cross_entropy"
    if call.name == "log_softmax":
        if (
            not calls.along_last(call, tensor_of(end).dim())
            or tensor_of(end).dtype != torch.float32
        ):
            raise _Kept("log_softmax is not over the vocabulary in float32")
        end = _follow(end, views, passed)
        call, loss = call_of(end), "nll_loss"
    target: Any
    if call.name == loss:
        target, arguments = label_ops.label_loss, _loss_arguments(end)
    elif call.name in calls.GATHERS and loss == "nll_loss":
        target, arguments = label_ops.gathered_log_probs, _gather_arguments(end)
    else:
        raise _Kept(f"{call.name} reads them")
    x, weight, bias = op.args[:3]
    if nodes.is_mutated([x, weight, bias], op, end):
        raise _Kept("the head's operands change before the loss")
    hidden = width(x)
    for view in views:
        value = tensor_of(x)
        if not sharded.is_sharded(value):  # a DTensor cannot be made with symbolic sizes
            value = value.new_empty((*tensor_of(view).shape[:-1], hidden))
        x = nodes.replay(view, x, end, value, last=hidden)  # type: ignore[arg-type]
    placed = sharded.is_sharded(tensor_of(end))
    found.gemm = nodes.insert(
        end, target, (x, weight, bias, *arguments, placed, op.args[3]), tensor_of(end)
    )
    end.replace_all_uses_with(found.gemm)
    _detach_sizes(passed)
    nodes.prune([end], replaced=[end, *passed])
    found.site.fused += ["log_softmax", "gather" if call.name in calls.GATHERS else "loss"]
    found.site.after["logits"] = dtypes.name(torch.float32)


def _detach_sizes(passed: list[Node]) -> None:
    """Let questions about the logits' shape be asked of a tensor that holds nothing."""
    op = passed[0]
    if any(len(nodes.readers(node)) != len(node.users) for node in passed):
        args = (op.args[0], width(op))
        op.replace_all_uses_with(nodes.insert(op, label_ops.hollow_logits, args, tensor_of(op)))
        op.graph.erase_node(op)
        del passed[0]


def _loss_arguments(node: Node) -> tuple[Any, ...]:
    call = call_of(node)
    labels = calls.argument(call, 1, "target")
    unsupported = {"weight": 2, "size_average": 3, "reduce": 5}
    if any(calls.argument(call, i, name) is not None for name, i in unsupported.items()):
        raise _Kept("the loss has class weights or a deprecated argument")
    if nodes.is_float(labels) or calls.argument(call, 7, "label_smoothing", 0.0) != 0:
        raise _Kept("the loss has soft labels or label smoothing")
    if tensor_of(calls.argument(call, 0, "input")).dim() != 2:
        raise _Kept("the loss does not take the logits as [tokens, vocabulary]")
    ignored = calls.argument(call, 4, "ignore_index", -100)
    return labels, ignored, calls.argument(call, 6, "reduction", "mean")


def _gather_arguments(node: Node) -> tuple[Any, ...]:
    call = call_of(node)
    index = calls.argument(call, 2, "index") if call.name == "gather" else call.args[1]
    rows = tensor_of(call.args[0])
    if width(index) != 1 or not calls.along_last(call, rows.dim()):
        raise _Kept("more than one log-prob is read for each token")
    if tensor_of(index).shape[:-1] != rows.shape[:-1]:
        raise _Kept("the labels cover only some of the tokens")
    return (index,)
