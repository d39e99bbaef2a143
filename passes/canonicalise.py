"""Give every matmul of a weight the one form that the later passes know.

Before:                                  After:
    einsum("td,ed->et", x, w)                linear(x, w).permute(1, 0).contiguous()
    linear_cross_entropy(x, w, y)            cross_entropy(linear(x, w), y)
    Projection.apply(x, w)                   with_gradient_of(linear(x, w), Projection.apply(x, w))

This is on trial. `restore_forms` puts the model's own back wherever no policy applies, so that
the rest of the model keeps its kernels and its bits.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node
from torch.fx.node import Target

from fxprecision._torch import dispatcher
from fxprecision.aliases import Args, Kwargs
from fxprecision.ops.cast import with_gradient_of
from fxprecision.passes.context import Canonicalised, Context
from fxprecision.passes.graph import nodes
from fxprecision.passes.graph.nodes import call_of, tensor_of
from fxprecision.passes.graph.structure import Structure
from fxprecision.semantics import annotation, calls, matmuls

_PROJECTING = calls.CASTS | calls.VIEWS | calls.QUERIES | {"add", "_set_grad_enabled"}
_CHUNKED_LOSS = "torch_nn::_linear_cross_entropy_batch_chunked"


class _Builder:
    """Inserts the calls that stand in for `old`, behind it."""

    def __init__(self, old: Node) -> None:
        self.old = old
        self.added = list[Node]()
        self._readers = list(old.users)
        self._next = old.next

    def call(self, target: Target, *args: object, value: object) -> Node:
        node = nodes.insert(self._next, target, args, value)
        node.meta |= {k: v for k, v in self.old.meta.items() if k not in ("example_value", "val")}
        self.added.append(node)
        return node

    def viewed(self, node: Node, views: matmuls.Views) -> Node:
        for method, arguments in views:
            value = matmuls.viewed(tensor_of(node), [(method, arguments)])
            node = self.call(method, node, *arguments, value=value)
        return node

    def linear(self, x: Node, weight: Node, bias: Node | None, dtype: torch.dtype) -> Node:
        shape = (*tensor_of(x).shape[:-1], len(tensor_of(weight)))
        value = tensor_of(x).new_empty(shape, dtype=dtype)
        if tensor_of(self.old).requires_grad:
            with torch.enable_grad():
                value = value.requires_grad_().clone()
        return self.call(F.linear, x, weight, bias, value=value)

    def done(self, new: Node, gemm: Node) -> Canonicalised:
        for reader in self._readers:
            reader.replace_input_with(self.old, new)
        return Canonicalised(self.old, new, gemm, self.added)


def canonicalise(context: Context) -> None:
    for graph in context.graphs:
        for call, inner in nodes.nested_calls(graph):
            if nodes.call_of(call).name == nodes.FUNCTION and inner is nodes.forward_of(call):
                context.canonicalised += _opened(call, inner)
        for node in [n for n in graph.nodes if call_of(n).name.startswith(_CHUNKED_LOSS)]:
            context.canonicalised += _unchunked(node)
        odd = [n for n in graph.nodes if call_of(n).name in calls.GEMMS and nodes.is_float(n)]
        odd = [n for n in odd if call_of(n).name != "linear" or tensor_of(n).dim() == 0]
        facts = Structure(graph, context.view) if odd else None
        for node in odd:
            if facts and node not in facts.weights and (found := _plain(facts, node)):
                context.canonicalised.append(found)


def _loss(old: Node, operands: Args, options: Kwargs) -> Canonicalised:
    build, (x, weight, labels, bias) = _Builder(old), operands
    gemm = build.linear(x, weight, bias, tensor_of(x).dtype)
    loss = build.call(F.cross_entropy, gemm, labels, value=tensor_of(old))
    loss.kwargs = options
    return build.done(loss, gemm)


def _unchunked(node: Node) -> list[Canonicalised]:
    """Spell out one of the two ops that `F.linear_cross_entropy(options=)` is traced to."""
    names = dispatcher.op_arguments(call_of(node).name) or []
    given = {"reduction": "none", **dict(zip(names, node.args, strict=False))}
    kept = ("weight", "reduction", "ignore_index", "label_smoothing")
    options = {name: given[name] for name in kept if given.get(name) is not None}
    losses = [node] if nodes.is_float(node) else [n for n in node.users if n.args[1:] == (0,)]
    return [_loss(loss, node.args[:4], options) for loss in losses]


def _plain(facts: Structure, node: Node) -> Canonicalised | None:
    call, build = call_of(node), _Builder(node)
    if call.name == "linear_cross_entropy":
        (x, weight, bias, _), labels, options = matmuls.cross_entropy_parts(call)
        if tensor_of(weight).dim() != 2:
            return None
        return _loss(node, (x, weight, labels, bias), options)
    matmul, parts = matmuls.matmul(call, tensor_of), matmuls.gemm(call, tensor_of)
    sides = [side for side in (1, 0) if matmul and facts.weights.get(matmul.operands[side])]
    if matmul is None or not sides or (parts and sides[0] == 1):
        return None
    x, weight = matmul.operands[1 - sides[0]], matmul.operands[sides[0]]
    plan = matmuls.canonical_form(matmul, sides[0], tensor_of(x), tensor_of(weight))
    if plan is None:
        return None
    x, weight = build.viewed(x, plan.x), build.viewed(weight, plan.weight)
    gemm = build.linear(x, weight, matmul.bias, tensor_of(node).dtype)
    result = build.viewed(gemm, plan.result)
    if matmul.addend is not None:
        result = build.call(torch.add, result, matmul.addend, value=tensor_of(node))
    return build.done(result, gemm)


def _opened(call: Node, forward: Graph) -> list[Canonicalised]:
    """Copy out the forward pass of an `autograd.Function` that only projects.

    The function stays, for its own backward pass. Its forward pass is then dead code.
    """
    results = [item for item in call.users if item.args[1:] == (0,) and nodes.is_float(item)]
    result: Any = torch.fx.map_arg(forward.output_node().args, lambda node: node)
    while isinstance(result, tuple | list) and result:
        result = result[0]
    needed = sorted(nodes.upstream(result)) if isinstance(result, Node) else []
    steps = [node for node in needed if node.op != "placeholder"]
    gemms = [node for node in steps if call_of(node).name not in _PROJECTING]
    if len(results) != 1 or len(gemms) != 1 or not matmuls.gemm(call_of(gemms[0]), tensor_of):
        return []
    build, inputs = _Builder(results[0]), forward.find_nodes(op="placeholder")
    copies: dict[Node, Any] = dict(zip(inputs[::-1], call.args[::-1], strict=False))
    for node in needed:
        if node.op == "placeholder" and tensor_of(node) is not None:
            copies[node] = build.call("detach", copies[node], value=tensor_of(node).detach())
    for node in steps:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = build.call(node.target, *args, value=nodes.value_of(node))  # type: ignore[misc]
        copies[node].kwargs, copies[node].meta["custom"] = kwargs, node.meta.get("custom", {})
    gemms[0].meta["custom"] = {annotation.KEY: annotation.COPIED}
    joined = build.call(with_gradient_of, copies[result], results[0], value=tensor_of(results[0]))
    return [build.done(joined, copies[gemms[0]])]


def restore_forms(context: Context) -> None:
    """Keep a new form where a policy applies to it; elsewhere put the model's own back."""
    applied = {found.gemm for found in context.found if found.site.status == "applied"}
    for old, new, gemm, added in reversed(context.canonicalised):
        if gemm not in applied:
            new.replace_all_uses_with(old)
            nodes.prune(added, replaced=added, only=added)
            for found in context.found:
                if found.gemm is gemm:
                    found.gemm, found.region, found.selections = old, {}, []
            continue
        new.meta["stands_for"] = old
        if not old.users:
            nodes.prune([old], replaced=[old], only=[old])
    context.canonicalised = []
