"""Find the routers and heads. Structure decides; names only support it.

Nothing in the graph changes here.
"""

import re

import torch
from torch import Tensor, nn
from torch.fx import Node

from fxprecision._torch.dispatcher import is_wrapper, local_shard
from fxprecision.ir import dtypes
from fxprecision.ops import sharded
from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import boundaries, nodes, structure
from fxprecision.passes.graph.nodes import call_of, tensor_of
from fxprecision.passes.graph.structure import Reach, Structure
from fxprecision.policy.model import ROLES
from fxprecision.report.sites import SPLIT, Site, Suspect
from fxprecision.semantics import annotation, calls, contracts, matmuls, names, region
from fxprecision.semantics.matmuls import Gemm

_LOGITS_ARGUMENT = re.compile(r"logit|gating|score", re.I)


def detect_sites(context: Context) -> None:
    backward = boundaries.function_graphs(context.graphs, forward=False)
    replaced = {each.old for each in context.canonicalised}
    for graph in (graph for graph in context.graphs if graph not in backward):
        facts = Structure(graph, context.view)
        for node in (node for node in graph.nodes if node not in replaced):
            candidate = _candidate(context, facts, node)
            if candidate is not None and _classify(context, facts, candidate):
                _describe(context, facts, candidate)
                context.found.append(candidate)
    sites = {found.site.weight for found in context.found}
    context.suspects = [suspect for suspect in context.suspects if suspect.weight not in sites]
    context.notes += map(str, context.suspects)


def _candidate(context: Context, facts: Structure, node: Node) -> Found | None:
    """Return a record for any GEMM of an activation and a weight."""
    call = call_of(node)
    marked = node.meta.get("custom", {}).get(annotation.KEY)
    bound = call.name == "fxprecision::linear" and nodes.spec_of(node).role in ROLES
    if marked == annotation.COPIED or not nodes.is_float(node) or node in facts.weights:
        return None
    parts = Gemm(*call.args[:3], False) if bound else matmuls.gemm(call, tensor_of)  # type: ignore[call-arg]
    if parts is not None:
        leaf = facts.weights.get(parts.weight)
        if leaf is None and (marked or bound):
            leaf = nodes.operand(parts.weight, node).base
        x, weight = (nodes.operand(n, node).holder() for n in parts[:2])
        shape = tuple(tensor_of(parts.weight).shape)[:: -1 if parts.transposed else 1]
    else:  # a quantised kernel, or a matmul that no `linear` can spell
        stored = [leaf for n in node.all_input_nodes if (leaf := facts.matrix_behind(n))]
        odd = call.name in calls.GEMMS and [leaf for leaf in stored if tensor_of(leaf).dim() == 2]
        leaf = next((n for n in stored if _is_quantised(context, n)), odd[0] if odd else None)
        fed = [n for n in node.all_input_nodes if n not in facts.weights and nodes.width(n)]
        if leaf is None or not fed or not re.search(r"::|mm|matmul|linear|apply|einsum", call.name):
            return None
        x, weight = tensor_of(fed[0]).dtype, tensor_of(leaf).dtype
        shape = (nodes.width(node) or 0, nodes.width(fed[-1]) or 0)
    if leaf is None or (not all(isinstance(size, int) for size in shape) and not (marked or bound)):
        return None
    key = id(context.stored(leaf))
    name = context.bound[key][0] if key in context.bound else context.view.name(leaf)
    if marked == annotation.NEVER and not bound:
        context.dismissed.append(name)
        return None
    held = {"input": x, "weight": weight, "logits": tensor_of(node).dtype}
    before = {part: dtypes.name(dtype) for part, dtype in held.items()}
    site = Site("", name, names.module_path(name), [], (int(shape[0]), int(shape[1])), before)
    return Found(site, node, parts, leaf, lowered=bound)


def _is_quantised(context: Context, leaf: Node) -> bool:
    stored = context.stored(leaf)
    tensor: Tensor = local_shard(tensor_of(leaf) if stored is None else stored)
    return tensor.dtype not in dtypes.FLOATS or is_wrapper(tensor) or tensor.layout != torch.strided


def _classify(context: Context, facts: Structure, found: Found) -> bool:
    """Fill in role and evidence, and return whether this GEMM is a site."""
    site, node = found.site, found.gemm
    reach = facts.reach(node)
    named, narrow = names.like_a_router(site.module), site.shape[0] <= site.shape[1]
    scored = any(call_of(step).name == "softmax" for step in reach.path)
    likely = narrow and (named or scored or site.shape[0] * 2 <= site.shape[1])
    found.selections = structure.selections(reach, likely)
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
    if site.evidence:
        site.evidence += ["named as a router"] * named
        return True
    leaves_graph = any(end.op == "output" for end in reach.ends)
    if named and leaves_graph and narrow:
        site.evidence, found.obstacle = ["named as a router", "its logits leave the graph"], SPLIT
        if context.view.whole:
            found.obstacle = 'nothing selects from its logits; annotate("router") makes it a site'
        return True
    vocabularies = [tensor_of(table).shape[0] for table in facts.embedded[node]]
    line = nodes.source_line(node)
    if node not in facts.before_layer and site.shape[0] == max(vocabularies, default=0):
        why = "it is neither shaped like the embedding nor named as one"
        context.suspects.append(Suspect("lm_head", site.weight, why, line))
    elif any(call_of(step).name == "expand" for step in reach.path) and not named:
        pass  # one score serves many choices, as a key's does in sparse attention
    elif found.selections and not names.like_a_classifier(site.module) and _mixes(found):
        why = "what it picks is never fed to a later layer"
        context.suspects.append(Suspect("router", site.weight, why, line))
    elif found.selections:
        context.notes.append(f"{site.weight}: left alone. It is a classifier that picks its answer")
    elif named and narrow and (site.shape[0] < site.shape[1] or scored):
        why = "no choice of experts from its logits is in sight"
        context.suspects.append(Suspect("router", site.weight, why, line))
    return False


def _mixes(found: Found) -> bool:
    """Whether values that come from the GEMM go on to scale something larger."""
    return bool(structure.walk(found.gemm, "router")[1])


def _is_side_branch(facts: Structure, node: Node, reach: Reach) -> bool:
    """Whether this is an adapter's second matrix, whose result is added to another GEMM's."""
    sums = [n for n in (*reach.path, *reach.ends) if call_of(n).name == "add"]
    others = [n for s in sums for n in s.all_input_nodes if n not in reach.path]
    joins_logits = any(nodes.is_float(n) and not facts.is_vector(n) for n in others)
    return joins_logits and facts.is_adapter(node)


def _head_evidence(context: Context, facts: Structure, found: Found) -> list[str]:
    if found.gemm in facts.before_layer:
        return []
    view, leaf, site = context.view, found.leaf, found.site
    upstream, tables = facts.embedded[found.gemm], view.embeddings(leaf)
    evidence, stored = [], context.stored(leaf)
    read = [context.stored(table) for table in upstream if stored is not None]
    if leaf in upstream or any(table is stored for table in (*tables, *read)):
        if site.shape[1] != tensor_of(leaf).shape[-1]:
            return []  # probabilities times the table: an embedding, not a head
        evidence.append("tied to the embedding")
    elif any(tuple(t.shape) == site.shape for t in tables or map(tensor_of, upstream)):
        # In part of a model any GEMM can be the last, so there its shape must be the only one.
        complete = upstream and not context.view.broken and found.gemm.graph is context.graphs[0]
        rivals = [h for h in view.lookalikes(leaf) if not isinstance(h.module, nn.Embedding)]
        if complete or not rivals:
            evidence.append("shaped like the embedding")
    vocabulary = max((table.shape[0] for table in tables), default=0)
    feeds = found.gemm in facts.before_gemm and names.is_vague(site.module)
    if names.like_a_head(site.module, site.shape[0], vocabulary) and not feeds:
        evidence.append("named as a head")
    return evidence


def _router_evidence(context: Context, facts: Structure, found: Found, reach: Reach) -> list[str]:
    if found.selections:
        kinds = sorted({call_of(node).name for node in found.selections})
        final = not (found.gemm in facts.before_gemm or context.view.broken or "topk" in kinds)
        answers = facts.embedded[found.gemm] or names.like_a_classifier(found.site.module)
        if final and answers and not names.like_a_router(found.site.module):
            if not any(map(_feeds_gemm, found.selections)):
                return []  # a classifier that picks its answer
        return [f"its logits reach {' and '.join(kinds)}"]
    op_contracts = contracts.by_op(context.policy)
    for end in reach.ends:
        call = call_of(end)
        if call.name in op_contracts:
            for name in filter(_LOGITS_ARGUMENT.search, op_contracts[call.name].names):
                if contracts.value_of(op_contracts[call.name], call, name) in reach.path:
                    return [f"it feeds {name!r} of {call.name}"]
        elif _gathers_columns(end, reach):
            ids = next(n for n in reversed(end.all_input_nodes) if not nodes.is_float(n))
            outputs, hidden = found.site.shape
            named = names.like_a_router(found.site.module)
            several = 1 < (nodes.width(end) or 0) < outputs  # a label picks one
            several = several and not names.like_a_classifier(found.site.module)
            chooses = outputs <= hidden and (several or _mixes(found))
            if _from_table(facts, ids) or named or chooses:
                found.selections = [end]
                return ["its scores are gathered by given expert ids"]
    return []


def _gathers_columns(node: Node, reach: Reach) -> bool:
    call = call_of(node)
    if not call.args or not isinstance(call.args[0], Node) or not reach.path.get(call.args[0]):
        return False
    along = call.name in calls.GATHERS and calls.along_last(call, tensor_of(node).dim())
    return along or calls.picks_columns(call, tensor_of)


def _feeds_gemm(selection: Node) -> bool:
    return any(call_of(n).name in calls.GEMMS for n in nodes.downstream(selection, lambda _: True))


def _from_table(facts: Structure, ids: Node) -> bool:
    while call_of(ids).name in calls.VIEWS | calls.CASTS | {"long"}:
        ids = ids.args[0]  # type: ignore[assignment]
    return facts.weights.get(ids) is not None and tensor_of(ids).dim() >= 2


def _describe(context: Context, facts: Structure, found: Found) -> None:
    site = found.site
    site.source = nodes.source_line(found.gemm)
    found.region, _ = structure.walk(found.gemm, site.role)
    if _is_quantised(context, found.leaf):
        stored = context.stored(found.leaf)
        kind = tensor_of(found.leaf).dtype
        label = type(stored).__name__ if kind in dtypes.FLOATS else dtypes.name(kind)
        found.obstacle = f"its weight is quantised ({label}), and is never forced to a float"
    elif found.parts is None:
        found.obstacle = f"this {call_of(found.gemm).name} is no plain matmul; write it as F.linear"
    elif any(tensor_of(n).dtype not in dtypes.FLOATS for n in found.parts[:2]):
        found.obstacle = "its operands are not 16, 32 or 64-bit floats"
    elif reason := sharded.unsupported_reason(*map(tensor_of, found.parts[:3])):
        found.obstacle = reason
    if site.role == "router":
        _find_selection_bias(context, facts, found)
    if not found.lowered:
        found.obstacle = found.obstacle or boundaries.obstacle(context, found)


def _find_selection_bias(context: Context, facts: Structure, found: Found) -> None:
    """Look for a vector that is added after scoring, or for the ranking alone."""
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
            found.site.selection_bias = context.view.name(leaf)
            return
