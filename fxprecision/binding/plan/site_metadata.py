"""Reading from a recorded run all that a bound site decides by."""

import itertools
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch.fx import Node

from fxprecision.binding.runtime import bytecode_analysis, sites
from fxprecision.binding.runtime.sites import BoundSite, Choice, Selection, SiteMetadata
from fxprecision.ir import dtypes
from fxprecision.ir.steps import Steps
from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import boundaries, nodes
from fxprecision.passes.graph.nodes import call_of, tensor_of
from fxprecision.passes.graph.step_matching import link_of
from fxprecision.semantics import calls, region
from fxprecision.tracing.recording import Recorder


def _steps_after(node: Node) -> Steps:
    """Return the scales and softcap that a value goes through, one after another."""
    steps: Steps = ()
    while len(readers := nodes.readers(node)) == 1 and (link := link_of(readers[0])):
        steps += tuple(step for step in link.steps if step.op in ("mul", "div", "tanh"))
        node = readers[0]
    return steps


def _derivations(found: Found) -> frozenset[str]:
    """Return the names of the calls between a site's stored weight and its GEMM."""
    assert found.parts is not None
    from_the_leaf = nodes.downstream(found.leaf, lambda n: n < found.gemm)
    made = nodes.upstream(found.parts.weight).intersection(from_the_leaf)
    return frozenset(call_of(node).name for node in made)


def bound_site(recorder: Recorder, context: Context, found: Found) -> BoundSite:
    """Return a site for the binding, with all of its facts but those of `note_dtypes`."""
    site = BoundSite(found.site.weight, context.policy, found.rule)
    site.site = found.site
    site.choice = None if found.site.role != "router" else f"it is skipped: {found.site.reason}"
    if is_unruled_router(found):
        site.choice = _choice(found)
        site.facts = SiteMetadata(derivations=_derivations(found), widens_input=False)
    if found.site.status != "applied" or found.rule is None or found.parts is None:
        return site
    site.recipes = {
        sites.recipe_key(*pair): region.make_recipe(found.rule, context.policy, *pair)
        for pair in itertools.product(dtypes.FLOATS, repeat=2)
    }
    x, weight = (nodes.operand(node, found.gemm) for node in found.parts[:2])
    wide = [node for node in weight.path if tensor_of(node).dtype != weight.holder()]
    private = all(len(node.users) == 1 for node in wide) and not recorder.kept & set(wide)
    site.facts = SiteMetadata(
        hidden=found.site.shape[1],
        in_float64=found.site.before["logits"] == "float64",
        derivations=_derivations(found),
        widens_input=tensor_of(found.parts.x).dtype != x.holder(),
        widens_weight=bool(wide) and private,
        unpacks=any(call_of(node).name == "unbind" for node in found.region),
        head_steps=_steps_after(found.gemm) if found.site.role == "lm_head" else (),
    )
    if found.site.role == "router":
        site.choice = _choice(found)
        site.facts = site.facts._replace(gemm_only=_gemm_only(recorder, context, found))
    return site


def _gemm_only(
    recorder: Recorder, context: Context, found: Found
) -> tuple[str, torch.dtype, str] | None:
    """Describe a router that widens its logits at once and keeps them so, with no branch."""
    gemm, owners = found.gemm, context.view.owners(found.leaf)
    stack, (first, *rest) = gemm.meta["modules"], [*gemm.users] or [gemm]
    if not stack or gemm.target is not F.linear or gemm.args[1:] != (found.leaf,) or gemm.kwargs:
        return None
    module = recorder.model.get_submodule(stack[-1])
    kept = {*recorder.kept, *recorder.returned.get(stack[-1], ())}
    read = any(value in found.region for value, _ in recorder.dtype_reads)
    if rest or call_of(first).name != "float" or gemm in kept or read or found.bias is not None:
        return None
    if found.rule is None or found.rule.output_dtype != ("float32",) or len(found.leaf.users) > 1:
        return None
    if owners[0].module is not module or not (code := bytecode_analysis.without_branches(module)):
        return None
    lines = {(code.co_filename, line) for *_, line in code.co_lines()}
    for node, phase in found.region.items():
        if node.meta["modules"] != stack or node.meta.get("line", first.meta["line"]) not in lines:
            return None  # other code made this call
        last = phase == region.WEIGHTS and not any(user in found.region for user in node.users)
        call = call_of(node)
        named = any(isinstance(value, torch.dtype) for value in calls.operands(call))
        if (named or call.name in calls.CASTS) and node is not first and not last:
            return None
    return owners[0].name.rpartition(".")[2], tensor_of(gemm).dtype, bytecode_analysis.digest(code)


def is_unruled_router(found: Found) -> bool:
    """Whether this router has no rule, and yet its choice can be recorded and replayed."""
    plain = found.parts is not None and not found.obstacle
    return found.site.role == "router" and found.rule is None and plain


def note_dtypes(
    site: BoundSite, recorder: Recorder, context: Context, found: Found, paused: set[str]
) -> None:
    """Find the calls that were given a dtype which the model had read from the site's values.

    The calls inside `paused` modules are left out, since the site's scope will not see them.
    """
    result = tensor_of(found.gemm).dtype
    own = found.region
    views = nodes.downstream(found.gemm, lambda n: n in own or call_of(n).name in calls.VIEWS)
    inside = {*found.region, *(node for node in views if call_of(node).name in calls.VIEWS)}
    inside |= {node.meta["stands_for"] for node in inside if "stands_for" in node.meta}
    reads = [
        before if nodes.in_graph(before) else found.gemm
        for value, before in recorder.dtype_reads
        if value in inside and tensor_of(value).dtype == result
    ]
    if not reads or not site.recipes:
        return
    apart = [f for f in context.found if not f.region.keys() & found.region.keys()]  # not joined
    later = [f.gemm for f in apart if f.gemm > found.gemm]
    unseen = paused - set(found.gemm.meta["modules"])
    turns: dict[str, tuple[bool, ...]] = defaultdict(tuple)
    follow, node, end = False, found.gemm.next, min(later, default=found.gemm.graph.output_node())
    while node < end:
        call = call_of(node)
        named = [v for v in calls.operands(call) if not isinstance(v, Node) and v in dtypes.FLOATS]
        if named and "line" in node.meta and not unseen.intersection(node.meta["modules"]):
            # A 16-bit dtype can stand for itself unharmed. fp32 may well be meant as written.
            near = result in dtypes.HALVES or node.prev in reads
            took = node > min(reads) and named[0] == result and near
            turns[_dtype_key(found, call, result)] += (took,)
            follow |= took and found.region.get(node) == region.WEIGHTS
        node = node.next
    # One turn stands for any number that are alike, so the last layer's facts are as the others'.
    short = {key: took[:1] if len(set(took)) == 1 else took for key, took in turns.items()}
    site.facts = site.facts._replace(dtype_arguments=short, weights_follow_logits=follow)


def _dtype_key(found: Found, call: calls.Call, logits: torch.dtype) -> str:
    first = call.args[0] if call.args and isinstance(call.args[0], Node) else None
    if first is None or tensor_of(first) is None:
        return sites.dtype_key(call.name, None, None)
    phase = found.region.get(first)
    phase = None if phase is None or phase >= region.DERIVED else phase
    return sites.dtype_key(call.name, phase, tensor_of(first).dtype == logits)


def _choice(found: Found) -> Choice | str | None:
    """Return how the router chooses, why that cannot be replayed, or None if its ids are given."""
    picks, every = boundaries.choices_of(found), boundaries.selections_of(found)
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
    turns: dict[tuple[str, int, int], tuple[tuple[int, int] | None, ...]] = defaultdict(tuple)
    for node in every:
        sizes = sites.selection_sizes(call_of(node), tensor_of(node.args[0]), nodes.value_of(node))
        turns[(call_of(node).name, *sizes)] += (slots.get(node),)
    selections = tuple(Selection(*kind, own) for kind, own in turns.items())
    last, experts = picks[-1][0], nodes.width(picks[-1][0].args[0]) or 0
    earlier = [n for n in every if n < last and n not in slots]
    masks = [n for n in found.region if call_of(n).name == "masked_fill" and n < last]
    read = any(u.users and nodes.is_float(u) for u in last.users)
    read = read or any(call_of(n).in_place for n in masks)
    unsorts = experts != found.site.shape[0] and any(n in nodes.upstream(last) for n in earlier)
    return Choice(experts, count, selections, bool(masks and earlier and read), unsorts)


def _is_joined(found: Found) -> bool:
    logits = [node for node, phase in found.region.items() if phase == region.LOGITS]
    joins = [node for node in logits if call_of(node).name in calls.JOINS]
    outside = [n for join in joins for n in join.all_input_nodes if n not in found.region]
    return any(call_of(nodes.operand(n, n).base).name in calls.GEMMS for n in outside)
