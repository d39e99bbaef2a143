"""Put our GEMM at each site, and carry the rule through the site's region.

Before:                                  After:
    logits = linear(x, w)                    logits = fxprecision.linear(x, w, None, spec)
    top, ids = logits.topk(2)                top, ids = logits.topk(2)
    mix = top.float().softmax(-1)            mix = top.softmax(-1)
    out = experts * mix.to(bfloat16)         out = experts * mix.to(bfloat16)
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxprecision.ir import dtypes
from fxprecision.ir.spec import decode
from fxprecision.ops import gemm, sharded
from fxprecision.ops.cast import cast
from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import boundaries, nodes
from fxprecision.passes.graph.nodes import call_of, tensor_of
from fxprecision.semantics import calls, region
from fxprecision.semantics.calls import Call
from fxprecision.semantics.region import Region, Tag


def apply_policy(context: Context) -> None:
    for found in context.at_hand():
        if found.site.status == "applied" and not found.lowered:
            rewrite(context, found)


def rewrite(context: Context, found: Found) -> None:
    """Apply `found.rule` to one site."""
    assert found.parts is not None and found.rule is not None
    old, (x, weight, bias, transposed) = found.gemm, found.parts
    result, site = tensor_of(old), found.site
    held = [nodes.operand(node, old).holder() for node in (x, weight)]
    recipe = region.make_recipe(found.rule, context.policy, held[1], result.dtype)
    if transposed:
        weight = nodes.insert(old, "t", (weight,), tensor_of(weight).t())
    target = sharded.linear if sharded.is_sharded(tensor_of(weight)) else gemm.linear
    value = nodes.retyped(result, recipe.chain[0])
    op = nodes.insert(old, target, (x, weight, bias, recipe.spec), value)
    old.replace_all_uses_with(op)
    old.graph.erase_node(old)
    found.gemm, found.lowered = op, True

    spec = decode(recipe.spec)
    added = {
        "input": spec.x_roundings(held[0]),
        "weight": spec.w_roundings(held[1]),
        "logits": dtypes.roundings(dtypes.BY_NAME[spec.accumulate], recipe.chain),
    }
    if result.dtype in added["logits"]:
        added["logits"].remove(result.dtype)
    elif not dtypes.holds(result.dtype, dtypes.BY_NAME[spec.accumulate]):
        site.roundings_removed.append(f"logits to {dtypes.name(result.dtype)}")
    site.roundings_added += [f"{part} to {dtypes.name(d)}" for part in added for d in added[part]]
    site.after["logits"] = dtypes.name(recipe.chain[-1])
    _GraphRegion(context, found).carry(Tag(recipe, region.LOGITS, result.dtype))


class _GraphRegion(Region):
    """The rule, over the nodes that follow one site's GEMM."""

    def __init__(self, context: Context, found: Found) -> None:
        self._context, self._found = context, found
        self._tags: dict[Node, Tag] = {}
        self._converted: dict[tuple[Node, torch.dtype], Node] = {}
        self._at = found.gemm  # new nodes go in front of this one
        self._stale: list[Node] = []

    def carry(self, tag: Tag) -> None:
        self._tags[self._found.gemm] = tag
        node = self._found.gemm
        pending = set(node.users)
        while pending:
            node = min(pending)
            pending.remove(node)
            users, self._at = list(node.users), node.next if node.op != "output" else node
            result = self._visit(node)
            if result is not node:
                for user in users:
                    user.replace_input_with(node, result)
                self._stale.append(node)
            if result in self._tags:
                pending.update(users)
        nodes.prune(self._stale)

    def _visit(self, node: Node) -> Node:
        call = call_of(node)
        inside = [n for n in node.all_input_nodes if n in self._tags]
        after, self._at = self._at, node
        if call.name in calls.QUERIES or not inside:
            return node
        narrow = boundaries.needs_narrow(self._context, self._found, node)
        if node.op == "output" or narrow:
            leave = self.restored if narrow else self.released
            node.args = torch.fx.map_arg(node.args, leave)  # type: ignore[assignment]
        elif tensor_of(inside[0]) is None:  # an item of a tuple, such as topk's values
            items = nodes.value_of(inside[0])
            index = call.args[1] if call.name == "getitem" else int(call.name == "indices")
            node.meta["example_value"] = items[index]
            self.mark(node, self._tags[inside[0]])
        elif self._tags[inside[0]].phase == region.WEIGHTS and node not in self._found.region:
            self._run(node, after, calls.with_operands(call, self._left(call)))
        else:
            result = self.step(call, functools.partial(self._run, node, after))
            if nodes.is_cast(node) and result is not node:
                self._record(node)
            return result
        return node

    def _left(self, call: Call) -> Callable[[object], object]:
        """Past the last step on the top-k weights, they take their old dtype at once."""
        return lambda v: v if call.in_place and v is call.args[0] else self.restored(v)

    def _record(self, removed: Node) -> None:
        site, dtype = self._found.site, tensor_of(removed).dtype
        if dtype in dtypes.HALVES:
            site.roundings_removed.append(f"{removed.name} to {dtypes.name(dtype)}")
        else:
            site.casts_removed.append(f"{removed.name} to {dtypes.name(dtype)}")

    def _run(self, node: Node, after: Node, call: Call) -> Node:
        """Give `node` its new operands, and the dtype that they lead to."""
        self._stale += node.all_input_nodes
        before = [tensor_of(n).dtype for n in node.all_input_nodes if nodes.is_float(n)]
        node.args = (*call.args, *node.args[len(call.args) :])
        node.kwargs = call.kwargs
        self._at = after
        given = [v for v in calls.operands(call) if isinstance(v, torch.dtype)]
        floats = [tensor_of(v) for v in calls.operands(call) if nodes.is_float(v)]
        if call.in_place or call.name in calls.VIEWS | calls.LIKES | calls.SCATTERS:
            floats = floats[:1]
        held = [t.dtype for t in floats if t.dim() > 0] or [t.dtype for t in floats]
        ours = any(n in self._tags for n in node.all_input_nodes) or before != held
        fixed = call.name in calls.CASTS | calls.GEMMS or "::" in call.name
        if ours and held and not fixed and nodes.carries_floats(node):
            dtype = given[0] if given else functools.reduce(torch.promote_types, held)
            node.meta["example_value"] = nodes.retyped(nodes.value_of(node), dtype)
        if call.in_place:
            self._converted.clear()
        return node

    def tensor(self, value: object) -> Tensor | None:
        return tensor_of(value)

    def tag(self, value: object) -> Tag | None:
        return self._tags.get(value) if isinstance(value, Node) else None

    def mark(self, value: Any, tag: Tag | None) -> None:
        if tag is not None and nodes.carries_floats(value):
            self._tags[value] = tag

    def convert(self, value: Node, dtype: torch.dtype, firmly: bool) -> Node:
        if (value, dtype) not in self._converted:
            fake = nodes.retyped(tensor_of(value), dtype)
            target = cast if firmly and not sharded.is_sharded(fake) else "to"
            self._converted[value, dtype] = nodes.insert(self._at, target, (value, dtype), fake)
        return self._converted[value, dtype]

    def distinct(self, value: Node, device: torch.device | None) -> Node:
        fake = tensor_of(value)
        if device is not None:
            return nodes.insert(self._at, "to", (value, device), fake.to(device))
        return nodes.insert(self._at, "clone", (value,), fake)

    def unrounded_bias(self, value: object) -> Node | None:
        if not isinstance(value, Node) or value is not self._found.bias:
            return None
        plain = nodes.without_casts(nodes.operand(value, self._at), self._at)
        self._stale.append(plain)
        return plain
