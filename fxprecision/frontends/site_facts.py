"""Reading from a recorded run all that a bound site decides by."""

import itertools
from collections import defaultdict

import torch
from torch.fx import Node

from fxprecision.binding.scope import line_key
from fxprecision.binding.sites import BoundSite, Choice, recipe_key
from fxprecision.frontends import reachability
from fxprecision.frontends.recording import Recorder
from fxprecision.ir import dtypes
from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import choices, nodes
from fxprecision.passes.graph.nodes import call_of, tensor_of
from fxprecision.semantics import calls, region


def bound_site(recorder: Recorder, context: Context, found: Found) -> BoundSite:
    site = BoundSite(found.site.weight, context.policy, found.rule)
    site.site = found.site
    site.choice = None if found.site.role != "router" else f"it is skipped: {found.site.reason}"
    if is_unruled_router(found):
        site.choice, site.widens_input = _choice(found), False
    if found.site.status != "applied" or found.rule is None or found.parts is None:
        return site
    site.recipes = {
        recipe_key(*pair): region.make_recipe(found.rule, context.policy.fingerprint, *pair)
        for pair in itertools.product(dtypes.FLOATS, repeat=2)
    }
    site.hidden, site.in_float64 = found.site.shape[1], found.site.before["logits"] == "float64"
    site.unpacks = any(call_of(node).name == "unbind" for node in found.region)
    drawn = [n for n in found.region if call_of(n).name in calls.RANDOMS & calls.LIKES]
    site.draws_noise = any(tensor_of(n).dtype == tensor_of(found.gemm).dtype for n in drawn)
    from_the_leaf = nodes.downstream(found.leaf, lambda n: n < found.gemm)
    made = nodes.upstream(found.parts.weight).intersection(from_the_leaf)
    site.derivations = frozenset(call_of(node).name for node in made)
    x, weight = (nodes.operand(node, found.gemm) for node in found.parts[:2])
    site.widens_input = tensor_of(found.parts.x).dtype != x.holder()
    wide = [node for node in weight.path if tensor_of(node).dtype != weight.holder()]
    private = all(len(node.users) == 1 for node in wide) and not recorder.outliving() & set(wide)
    site.widens_weight = bool(wide) and private
    _note_dtypes(site, recorder, context, found)
    if found.site.role == "router":
        site.choice = _choice(found)
        if not site.reads_dtype and _is_exact_as_written(recorder, found):
            site.needs_only_its_gemm = tensor_of(found.gemm).dtype
    return site


def _is_exact_as_written(recorder: Recorder, found: Found) -> bool:
    """Whether a router widens its logits at once and keeps them so, in code with no branch."""
    first, *rest = [*found.gemm.users] or [found.gemm]
    stack = found.gemm.meta["modules"]
    kept = {*recorder.outliving(), *recorder.returned.get(stack[-1], ())} if stack else {found.gemm}
    if rest or call_of(first).name != "float" or found.gemm in kept or found.bias is not None:
        return False
    if found.rule is None or found.rule.output_dtype != ("float32",) or len(found.leaf.users) > 1:
        return False
    lines = reachability.straight_lines(recorder.model.get_submodule(stack[-1]))
    for node, phase in found.region.items():
        last = phase == region.WEIGHTS and not any(user in found.region for user in node.users)
        if node.meta["modules"] != stack or node.meta.get("line", first.meta["line"]) not in lines:
            return False
        call = call_of(node)
        named = any(isinstance(value, torch.dtype) for value in calls.operands(call))
        if (named or call.name in calls.CASTS) and node is not first and not last:
            return False
    return True


def is_unruled_router(found: Found) -> bool:
    """Such a router keeps its numerics, but its choice can still be recorded and replayed."""
    plain = found.parts is not None and not found.obstacle
    return found.site.role == "router" and found.rule is None and plain


def _key(node: Node) -> str:
    return line_key(call_of(node).name, node.meta["line"])


def _note_dtypes(site: BoundSite, recorder: Recorder, context: Context, found: Found) -> None:
    """Find the calls that were given a dtype which the model had read from the site's values."""
    result = tensor_of(found.gemm).dtype
    views = nodes.downstream(
        found.gemm, lambda n: n in found.region or call_of(n).name in calls.VIEWS
    )
    inside = {*found.region, *(node for node in views if call_of(node).name in calls.VIEWS)}
    inside |= {node.meta["stands_for"] for node in inside if "stands_for" in node.meta}
    reads = [r for r in recorder.dtype_reads if r[0] in inside and tensor_of(r[0]).dtype == result]
    site.reads_dtype = bool(reads)
    first = min((r[1] if nodes.in_graph(r[1]) else found.gemm for r in reads), default=found.gemm)
    apart = [f for f in context.found if not f.region.keys() & found.region.keys()]  # not joined
    later = [f.gemm for f in apart if f.gemm > found.gemm]
    asks: dict[str, tuple[bool, ...]] = defaultdict(tuple)
    node, end = found.gemm.next, min(later, default=found.gemm.graph.output_node())
    while node < end:
        named = [
            v
            for v in calls.operands(call_of(node))
            if not isinstance(v, Node) and v in dtypes.FLOATS
        ]
        if named and "line" in node.meta:
            # A 16-bit dtype can stand for itself unharmed. fp32 may well be meant as written.
            near = result in dtypes.HALVES or any(read[2] == node.meta["line"] for read in reads)
            took = bool(reads) and node > first and named[0] == result and near
            asks[_key(node)] += (took,)
            site.weights_follow_logits |= took and found.region.get(node) == region.WEIGHTS
        node = node.next
    site.asks = dict(asks)


def _choice(found: Found) -> Choice | str | None:
    """Return how the router chooses, why that cannot be replayed, or None if its ids are given."""
    picks, every = choices.choices_of(found), choices.selections_of(found)
    if not picks:
        return None
    if _is_joined(found):
        return "its logits are joined from several GEMMs"
    rows = tensor_of(found.gemm).shape[:-1].numel()
    slots, count = {}, 0
    for node, ids in picks:
        call, source = call_of(node), tensor_of(node.args[0])
        if not calls.along_last(call, source.dim()) or source.shape[:-1].numel() != rows:
            return "it does not choose along its last axis, once for each token"
        cuts = [u for u in ids.users if call_of(u).name in ("getitem", "narrow")]
        if call.name in ("sort", "argsort") and not cuts:
            return "it sorts its experts, but takes no first few of them"
        width = tensor_of(cuts[0] if "sort" in call.name else ids).numel() // max(1, rows)
        slots[node], count = (count, width), count + width
    selections: dict[str, tuple[tuple[int, int] | None, ...]] = defaultdict(tuple)
    for node in every:
        selections[_key(node)] += (slots.get(node),)
    last, experts = picks[-1][0], nodes.width(picks[-1][0].args[0]) or 0
    earlier = [n for n in every if n < last and n not in slots]
    masks = [n for n in found.region if call_of(n).name == "masked_fill" and n < last]
    read = any(u.users and nodes.is_float(u) for u in last.users)
    read = read or any(call_of(n).in_place for n in masks)
    unsorts = experts != found.site.shape[0] and any(n in nodes.upstream(last) for n in earlier)
    return Choice(experts, count, dict(selections), bool(masks and earlier and read), unsorts)


def _is_joined(found: Found) -> bool:
    logits = [node for node, phase in found.region.items() if phase == region.LOGITS]
    joins = [node for node in logits if call_of(node).name in calls.JOINS]
    outside = [n for join in joins for n in join.all_input_nodes if n not in found.region]
    return any(call_of(nodes.operand(n, n).base).name in calls.GEMMS for n in outside)
