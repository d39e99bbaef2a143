"""Where a site ends: at its choice of experts, and at code that the passes cannot see into."""

from torch.fx import Graph, Node

from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import nodes
from fxprecision.passes.graph.nodes import call_of
from fxprecision.semantics import calls, region

_REMEDY = "fxprecision.apply covers it"


def function_graphs(graphs: list[Graph], forward: bool) -> list[Graph]:
    """Return the forward, or the backward, graphs of every `autograd.Function`."""
    return [
        inner
        for graph in graphs
        for call, inner in nodes.nested_calls(graph)
        if call_of(call).name == nodes.FUNCTION and (inner is nodes.forward_of(call)) == forward
    ]


def needs_narrow(context: Context, found: Found, reader: Node) -> bool:
    """Whether `reader` hands its operands to code that expects the old dtype."""
    if reader.op != "output":
        if not any(n.op == "get_attr" for n in reader.all_input_nodes):
            return False
        inner = [graph for call, graph in nodes.nested_calls(reader.graph) if call is reader]
        strict = calls.GEMMS | calls.SCATTERS | calls.SELECTIONS | {"binary_cross_entropy"}
        return any(call_of(node).name in strict for graph in inner for node in graph.nodes)
    if found.site.evidence == ["annotated"]:
        return False
    if reader.graph is not context.graphs[0]:
        nested = (pair for graph in context.graphs for pair in nodes.nested_calls(graph))
        calls_of_it = [call for call, inner in nested if inner is reader.graph]
        return any(map(_mixes_later, calls_of_it))
    view = context.view
    return view.broken and view.later_code_needs_narrow()


def _mixes_later(call: Node) -> bool:
    return any(call_of(n).name in calls.GEMMS for n in nodes.downstream(call, lambda _: True))


def obstacle(context: Context, found: Found) -> str | None:
    """Return why the site cannot be made exact within its graph, if it cannot."""
    graph, site = found.gemm.graph, found.site
    if graph in function_graphs(context.graphs, forward=True):
        return f"it runs inside an autograd.Function that does more than project; {_REMEDY}"
    unseen = context.view.broken or graph is not context.graphs[0]
    inside = set(found.region)
    views = nodes.downstream(found.gemm, lambda n: n in inside or call_of(n).name in calls.VIEWS)
    readers = [node for node in views if node not in inside]
    if site.role == "lm_head":
        if any(needs_narrow(context, found, reader) for reader in readers):
            return (
                f"its logits go on, past its graph, to code that expects their old dtype; {_REMEDY}"
            )
        return None
    if not unseen or site.evidence == ["annotated"] or not found.selections:
        return None
    leaving = [n for n in found.region if any(user.op == "output" for user in n.users)]
    weights = [n for n in found.region if found.region[n] == region.WEIGHTS and nodes.is_float(n)]
    if any(found.region[n] < region.WEIGHTS for n in leaving) and not any(n.users for n in weights):
        return f"its top-k weights are made outside its graph; {_REMEDY}"
    if any(n.args[0] in found.selections for n in leaving if n in weights):
        site.notes.append(
            "the chosen scores leave the graph in their own dtype, and any later step on them is "
            f"outside the policy; {_REMEDY}"
        )
    return None


def selections_of(found: Found) -> list[Node]:
    """Return every selection that reads the site's values, in order."""
    readers = {user for node in found.region for user in node.users} | {*found.selections}
    return sorted(node for node in readers if call_of(node).name in calls.SELECTIONS)


def choices_of(found: Found) -> list[tuple[Node, Node]]:
    """Return the selections that pick experts, each with the node that holds its ids."""
    picks = []
    for node in selections_of(found):
        whole = nodes.tensor_of(node) is not None
        ids = [node] if whole else [u for u in node.users if u.users and not nodes.is_float(u)]
        picks += [(node, each) for each in ids[:1] if each.users]
    # Ids that are only compared with others, as sampled ones are with the best, pick nothing.
    picks = [p for p in picks if any(call_of(u).name != "eq" for u in p[1].users)] or picks
    final = [pick for pick in picks if nodes.width(pick[0].args[0]) == found.site.shape[0]]
    final = final or picks[-1:]
    return final[:1] if final and call_of(final[0][0]).name == "topk" else final
