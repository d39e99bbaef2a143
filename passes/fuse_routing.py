"""Replace a router's GEMM, scoring, selection and weighting with one op.

Before:                                  After:
    logits = op(x, w, spec)                  mix, ids, _ = fxprecision.route(x, w, None, b, spec)
    scores = logits.sigmoid()
    ids = (scores + b).topk(8).indices
    mix = scores.gather(1, ids) * 2.5

Whatever else reads the logits or the scores keeps doing so, and only then are logits written.
"""

import dataclasses
import operator

from torch.fx import Node

from fxprecision.ops import routing, sharded
from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import nodes, route_matching, step_matching, structure
from fxprecision.passes.graph.nodes import call_of, tensor_of
from fxprecision.passes.graph.route_matching import Inexpressible, Match
from fxprecision.semantics import calls, region


def fuse_routing(context: Context) -> None:
    for found in context.lowered("router"):
        try:
            _fuse(found, _match(found))
        except Inexpressible as reason:
            found.site.notes.append(f"routing is left to Inductor: {reason}")


def _match(found: Found) -> Match:
    op, experts = found.gemm, found.site.shape[0]
    if sharded.is_sharded(tensor_of(op)):
        raise Inexpressible("its logits are a DTensor")
    inside, _ = structure.walk(op, "router")
    nodes.prune(user for node in inside for user in node.users)
    readers = sorted({user for node in structure.walk(op, "router")[0] for user in node.users})
    picks = [node for node in readers if call_of(node).name in calls.SELECTIONS]
    over_all = [node for node in picks if nodes.width(node.args[0]) == experts]
    if not over_all:
        raise Inexpressible("the graph has no top-k over all its experts")
    # With a single group, the group's own top-2 is over all experts too; nothing reads its ids.
    choosing = [n for n in over_all if any(u.users and not nodes.is_float(u) for u in n.users)]
    match = route_matching.match(op, (choosing or over_all)[0])
    if reason := match.routing.unsupported_reason(experts):
        raise Inexpressible(reason)
    watched = [op, match.selection_bias, *match.covered]
    if nodes.is_mutated(watched, op, max(match.covered), but=match.covered):
        raise Inexpressible("something writes to its scores or bias in between")
    for writer in (node for node in match.covered if call_of(node).in_place):
        storage = nodes.storage_of(writer)
        shared = [n for n in (op, *match.covered) if nodes.storage_of(n) is storage]
        others = {r for n in shared if n is not match.weights for r in nodes.readers(n)}
        if others - match.covered:
            raise Inexpressible("it writes to scores that something else reads")
    return match


def _fuse(found: Found, match: Match) -> None:
    op, form = match.op, match.routing
    logits, lead = tensor_of(op), tensor_of(op)[..., : form.top_k]
    dtype = tensor_of(match.weights).dtype if match.weights else logits.dtype
    values = (nodes.retyped(lead, dtype), lead.detach().long(), logits)
    bias = step_matching.as_vector(match.selection_bias, op)
    given = () if match.given is None else (match.given,)
    fused = nodes.insert(op, routing.route, (*op.args[:3], bias, op.args[3], *given), values)
    weights, ids, kept = (
        nodes.insert(op, operator.getitem, (fused, i), values[i]) for i in range(3)
    )
    mix = weights
    if match.weights and not tensor_of(match.weights).requires_grad:  # chosen without gradients
        mix = nodes.detached(weights, op)
    for new, replaced in ((mix, [match.weights] if match.weights else []), (ids, match.ids)):
        for old in replaced:
            old.replace_all_uses_with(_regrouped(match, new, old))
    op.replace_all_uses_with(kept)
    op.graph.erase_node(op)
    nodes.prune([*match.covered, *match.ids], replaced=match.covered)
    form = dataclasses.replace(form, keep_logits=bool(kept.users))
    nodes.set_spec(fused, nodes.spec_of(fused).replace(routing=form))
    found.gemm = fused

    site = found.site
    site.fused += [("selection bias" if s.op == "bias" else str(s)) for s in form.choice]
    site.fused += [f"{form.top_groups} of {form.groups} groups"] * (form.groups > 1)
    site.fused += [f"top-{form.top_k}", *map(str, form.final)]
    if rest := _left_over(weights):
        site.notes.append(f"left to Inductor after the fused routing: {', '.join(rest)}")
    nodes.prune([mix, weights, ids, kept])


def _regrouped(match: Match, value: Node, old: Node) -> Node:
    for view in match.views:
        value = nodes.repeat_view(view, value, old, tensor_of(old), last=match.routing.top_k)
    return value


def _left_over(weights: Node) -> list[str]:
    inside, _ = structure.walk(weights, "router")
    names = [call_of(node).name for node in inside if inside[node] != region.DERIVED]
    return list(dict.fromkeys(n for n in names if n not in calls.VIEWS | calls.CASTS))
