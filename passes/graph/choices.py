"""Which of a router's selections pick its experts."""

from torch.fx import Node

from fxprecision.passes.context import Found
from fxprecision.passes.graph import nodes
from fxprecision.passes.graph.nodes import call_of
from fxprecision.semantics import calls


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
