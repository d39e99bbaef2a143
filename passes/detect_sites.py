"""Find the routers and heads. Structure decides; names only support it.

Nothing in the graph changes here.
"""

import re

import torch
from torch import Tensor, nn
from torch.fx import Node

from fxprecision.ir import dtypes
from fxprecision.ops import sharded
from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import nodes, structure
from fxprecision.passes.graph.naming import module_path
from fxprecision.passes.graph.nodes import call_of, tensor_of
from fxprecision.passes.graph.structure import Reach, Structure
from fxprecision.report.sites import SPLIT, Site
from fxprecision.semantics import annotation, calls, contracts, region
from fxprecision.semantics.calls import Gemm
from fxprecision.torch_private import is_wrapper, local_shard

_HEAD = re.compile(
    r"(^|\.)((lm|vocab|token|output)_?(head|layer|proj\w*)|embed_out|unembed\w*|head|output)$", re.I
)
_ROUTER = re.compile(
    r"(^|\.)(\w*router(_gate)?|(moe_)?gate|gating)(\.(layer|linear|proj|classifier|wg))?$", re.I
)
_CLASSIFIER = re.compile(r"(^|[._])(classifier|score|value|v_head|cls)", re.I)
_LOGITS_ARGUMENT = re.compile(r"logit|gating|score", re.I)


def detect_sites(context: Context) -> None:
    for graph in context.graphs:
        facts = Structure(graph, context.names)
        for node in graph.nodes:
            candidate = _candidate(context, facts, node)
            if candidate is not None and _classify(context, facts, candidate):
                _describe(context, facts, candidate)
                context.found.append(candidate)


def _candidate(context: Context, facts: Structure, node: Node) -> Found | None:
    """Return a record for any GEMM of an activation and a weight."""
    call = call_of(node)
    marked = node.meta.get("custom", {}).get(annotation.KEY)
    bound = call.name == "fxprecision::linear" and bool(nodes.spec_of(node).policy)
    if marked == annotation.NEVER or not nodes.is_float(node) or node in facts.weights:
        return None
    parts = Gemm(*call.args[:3], False) if bound else calls.gemm(call, tensor_of)  # type: ignore[call-arg]
    if parts is not None:
        leaf = facts.weights.get(parts.weight)
        if leaf is None and (marked or bound):
            leaf = nodes.operand(parts.weight, node).base
        x, weight = (nodes.operand(n, node).holder() for n in parts[:2])
        shape = tuple(tensor_of(parts.weight).shape)[:: -1 if parts.transposed else 1]
    else:  # a quantised kernel: any op on a floating activation and a matrix of small numbers
        stored = [leaf for n in node.all_input_nodes if (leaf := facts.weights.get(n))]
        leaf = next((n for n in stored if _is_quantised(context, n)), None)
        fed = [n for n in node.all_input_nodes if n not in facts.weights and nodes.width(n)]
        if leaf is None or not fed or not re.search(r"::|mm|matmul|linear|apply", call.name):
            return None
        x, weight = tensor_of(fed[0]).dtype, tensor_of(leaf).dtype
        shape = (nodes.width(node) or 0, nodes.width(fed[0]) or 0)
    if leaf is None or (not all(isinstance(size, int) for size in shape) and not (marked or bound)):
        return None
    key = id(context.stored(leaf))
    name = context.bound[key][0] if key in context.bound else context.names.name(leaf)
    held = {"input": x, "weight": weight, "logits": tensor_of(node).dtype}
    before = {part: dtypes.name(dtype) for part, dtype in held.items()}
    site = Site("", name, module_path(name), [], (int(shape[0]), int(shape[1])), before)
    return Found(site, node, parts, leaf, lowered=bound)


def _is_quantised(context: Context, leaf: Node) -> bool:
    stored = context.stored(leaf)
    tensor: Tensor = local_shard(tensor_of(leaf) if stored is None else stored)
    return tensor.dtype not in dtypes.FLOATS or is_wrapper(tensor) or tensor.layout != torch.strided


def _classify(context: Context, facts: Structure, found: Found) -> bool:
    """Fill in role and evidence, and return whether this GEMM is a site."""
    site, node = found.site, found.gemm
    reach = facts.reach(node)
    found.selections = structure.selections(reach)
    marked = node.meta.get("custom", {}).get(annotation.KEY)
    if found.lowered:
        site.role, site.evidence = nodes.spec_of(node).role, ["bound by fxprecision.apply"]
        return True
    if _is_side_branch(facts, node, reach):
        return False
    if marked:  # where the block holds several GEMMs in a row, the last is the site
        site.role, site.evidence = marked, ["annotated"]
        return not any(
            call_of(end).name in calls.GEMMS and end.meta.get("custom") == node.meta["custom"]
            for end in reach.ends
        )
    if site.shape[0] < 2:
        return False
    if evidence := _head_evidence(context, facts, found):
        site.role, site.evidence = "lm_head", ["the last weight GEMM", *evidence]
        return True
    site.role, site.evidence = "router", _router_evidence(context, facts, found, reach)
    named = bool(_ROUTER.search(site.module))
    if site.evidence:
        site.evidence += ["named as a router"] * named
        return True
    leaves_graph = any(end.op == "output" for end in reach.ends)
    if named and leaves_graph and site.shape[0] <= site.shape[1]:
        site.evidence, found.obstacle = ["named as a router", "its logits leave the graph"], SPLIT
        if context.names.whole:
            found.obstacle = 'nothing selects from its logits; annotate("router") makes it a site'
        return True
    vocabularies = [tensor_of(table).shape[0] for table in facts.embedded[node]]
    if node not in facts.before_gemm and site.shape[0] == max(vocabularies, default=0):
        context.notes.append(
            f"{site.weight}: left alone. It may be a head, but it is neither shaped like the "
            'embedding nor named as one; annotate("lm_head") makes it a site'
        )
    elif (named and site.shape[0] <= site.shape[1]) or found.selections:
        context.notes.append(
            f"{site.weight}: left alone. It may be a router, but no choice of experts from its "
            'logits is in sight; annotate("router") makes it a site'
        )
    return False


def _is_side_branch(facts: Structure, node: Node, reach: Reach) -> bool:
    """Whether this is an adapter's second matrix, whose result is added to another GEMM's."""
    sums = [n for n in (*reach.path, *reach.ends) if call_of(n).name == "add"]
    others = [n for s in sums for n in s.all_input_nodes if n not in reach.path]
    return any(nodes.is_float(n) and not facts.is_vector(n) for n in others) and facts.is_adapter(
        node
    )


def _head_evidence(context: Context, facts: Structure, found: Found) -> list[str]:
    if found.gemm in facts.before_gemm:
        return []
    names, leaf, site = context.names, found.leaf, found.site
    upstream, tables = facts.embedded[found.gemm], names.embeddings(leaf)
    evidence = []
    if leaf in upstream or any(table is context.stored(leaf) for table in tables):
        evidence.append("tied to the embedding")
    elif any(tuple(t.shape) == site.shape for t in tables or map(tensor_of, upstream)):
        # In part of a model any GEMM can be the last, so there its shape must be the only one.
        complete = upstream and not context.broken and found.gemm.graph is context.graphs[0]
        rivals = [h for h in names.lookalikes(leaf) if not isinstance(h.module, nn.Embedding)]
        if complete or not rivals:
            evidence.append("shaped like the embedding")
    vocabulary = max((table.shape[0] for table in tables), default=0)
    vague = site.module.rpartition(".")[2] in ("head", "output")  # also a classifier's names
    if _HEAD.search(site.module) and not (vague and site.shape[0] < vocabulary / 2):
        evidence.append("named as a head")
    return evidence


def _router_evidence(context: Context, facts: Structure, found: Found, reach: Reach) -> list[str]:
    if found.selections:
        kinds = sorted({call_of(node).name for node in found.selections})
        final = found.gemm not in facts.before_gemm and not context.broken and "topk" not in kinds
        answers = facts.embedded[found.gemm] or _CLASSIFIER.search(found.site.module)
        if final and answers and not _ROUTER.search(found.site.module):
            if not any(map(_feeds_gemm, found.selections)):
                return []  # a classifier that picks its answer
        return [f"its logits reach {' and '.join(kinds)}"]
    terms = contracts.terms_of(context.policy)
    for end in reach.ends:
        call = call_of(end)
        if call.name in terms:
            for name in filter(_LOGITS_ARGUMENT.search, terms[call.name].names):
                if contracts.value_of(terms[call.name], call, name) in reach.path:
                    return [f"it feeds {name!r} of {call.name}"]
        elif call.name == "gather" and calls.along_last(call, tensor_of(end).dim()):
            ids = calls.argument(call, 2, "index")
            scored = any(call_of(node).name in calls.SCORINGS for node in reach.path)
            if _from_table(facts, ids) or (scored and structure.walk(found.gemm, "router")[1]):
                found.selections = [end]
                return ["its scores are gathered by given expert ids"]
    return []


def _feeds_gemm(selection: Node) -> bool:
    return any(call_of(n).name in calls.GEMMS for n in nodes.downstream(selection, lambda _: True))


def _from_table(facts: Structure, ids: Node) -> bool:
    while call_of(ids).name in calls.VIEWS | calls.CASTS | {"long"}:
        ids = ids.args[0]  # type: ignore[assignment]
    return facts.weights.get(ids) is not None


def _describe(context: Context, facts: Structure, found: Found) -> None:
    site = found.site
    site.source = nodes.source_line(found.gemm)
    found.region, _ = structure.walk(found.gemm, site.role)
    if found.parts is None or _is_quantised(context, found.leaf):
        stored = context.stored(found.leaf)
        kind = tensor_of(found.leaf).dtype
        label = type(stored).__name__ if kind in dtypes.FLOATS else dtypes.name(kind)
        found.obstacle = f"its weight is quantised ({label}), and is never forced to a float"
    elif any(tensor_of(n).dtype not in dtypes.FLOATS for n in found.parts[:2]):
        found.obstacle = "its operands are not 16, 32 or 64-bit floats"
    elif reason := sharded.objection(*map(tensor_of, found.parts[:3])):
        found.obstacle = reason
    if site.role == "router":
        _find_selection_bias(context, facts, found)
        _check_break(context, found)


def _find_selection_bias(context: Context, facts: Structure, found: Found) -> None:
    """A selection bias is a vector added after scoring, or added for the ranking alone."""
    for node, phase in found.region.items():
        vectors = [n for n in node.all_input_nodes if nodes.width(n) and n not in found.region]
        if call_of(node).name != "add" or len(vectors) != 1 or not facts.is_vector(vectors[0]):
            continue
        leaf = nodes.operand(vectors[0], node).base
        after = set(nodes.downstream(node, lambda n: n in found.region))
        if phase == region.WEIGHTS or tensor_of(leaf).numel() != found.site.shape[0]:
            continue
        gathers = [n for n in found.region if call_of(n).name in calls.GATHERS and n not in after]
        if after.intersection(found.selections) and (phase == region.SCORES or gathers):
            found.bias, found.bias_leaf = vectors[0], leaf
            found.site.selection_bias = context.names.name(leaf)
            return


def _check_break(context: Context, found: Found) -> None:
    """Wide logits must not reach unseen code that would turn them into wide mixing weights."""
    unseen = context.broken or found.gemm.graph is not context.graphs[0]
    if not unseen or found.lowered or found.site.evidence == ["annotated"] or not found.selections:
        return
    leaving = [n for n in found.region if any(user.op == "output" for user in n.users)]
    weights = [
        n for n, phase in found.region.items() if phase == region.WEIGHTS and nodes.is_float(n)
    ]
    if any(found.region[n] < region.WEIGHTS for n in leaving) and not any(n.users for n in weights):
        found.obstacle = (
            "its mixing weights are made outside its graph; fxprecision.apply covers it"
        )
    elif any(n.args[0] in found.selections for n in leaving if n in weights):
        found.site.notes.append(
            "the chosen scores leave the graph in their own dtype, and any later step on them is "
            "outside the policy; fxprecision.apply covers it"
        )
