"""Reading the region after a router's GEMM as a `Routing`."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from fxprecision.aliases import Kwargs
from fxprecision.ir import dtypes
from fxprecision.ir.spec import Routing
from fxprecision.ir.steps import Step, Steps, cast_step
from fxprecision.passes.graph import nodes
from fxprecision.passes.graph.nodes import call_of, tensor_of, width
from fxprecision.passes.graph.step_matching import link_of, number, simplified
from fxprecision.semantics import calls

_REGROUPINGS = calls.RESHAPES | calls.COPIES
_MASK_VIEWS = _REGROUPINGS | calls.SPREADS | calls.CASTS | {"bool", "getitem"}


class Inexpressible(Exception):
    """The region has no `Routing`. The message is the reason, for the report."""


@dataclass
class Match:
    op: Node
    routing: Routing = field(default_factory=lambda: Routing(0))
    selection_bias: Node | None = None
    ids: list[Node] = field(default_factory=list)
    given: Node | None = None  # the ids of a replay
    weights: Node | None = None
    views: list[Node] = field(default_factory=list)  # of the rows, between the GEMM and top-k
    open_experts: int | None = None  # where a mask is written over the scores themselves
    covered: set[Node] = field(default_factory=set)

    def steps_to(self, node: Node, detach: bool) -> Steps:
        """Return the steps from the GEMM to `node`."""
        steps: Steps = ()
        self.views = []
        while node is not self.op:
            link = link_of(node, detach)
            if link is None or (link.is_view and call_of(node).name == "getitem"):
                raise Inexpressible(f"{call_of(node).name} is no routing step")
            if link.bias is not None:
                if self.selection_bias not in (None, link.bias):
                    raise Inexpressible("it adds more than one selection bias")
                self.selection_bias = link.bias
            self.views[:0] = [node] * link.is_view
            self.covered.add(node)
            steps, node = link.steps + steps, link.source
        if sum(step.op == "bias" for step in steps) > 1:
            raise Inexpressible("it adds more than one selection bias")
        return simplified(steps, tensor_of(self.op).dtype)


def match(op: Node, top_k: Node) -> Match:
    """Describe the routing that ends in the selection `top_k`."""
    found, call = Match(op), call_of(top_k)
    count = _count(top_k)
    if count is None:
        raise Inexpressible(f"it selects with {call.name}, not with a top-k of fixed size")
    ranked, groups = _ungrouped(found, call.args[0])
    opened = found.open_experts
    if opened is not None and (count > opened or groups["fill"] > -math.inf):
        raise Inexpressible("it may choose a score that its mask has overwritten")
    found.covered.add(top_k)
    found.ids = _items(top_k, 1)
    kept = [node for node in _items(top_k, 0) if node.users]
    used = [_steered(found, ids, count) for ids in found.ids]
    gathers = [user for ids in used for user in ids.users if _gathers(user, ids)]
    values = None
    if kept:
        found.weights = kept[0]
    elif gathers:
        values = found.steps_to(gathers[0].args[0], detach=False)  # type: ignore[arg-type]
        found.weights = gathers[0]
    choice = found.steps_to(ranked, detach=not kept)
    final = _final_steps(found, choice if values is None else values)
    dtype = tensor_of(found.weights or ranked).dtype
    found.routing = Routing(count, choice, values, final, out_dtype=dtypes.name(dtype), **groups)
    return found


def _steered(found: Match, ids: Node, count: int) -> Node:
    """Return the ids in use. `steer` stays in the graph, and sees what the kernel chose."""
    steer = next((user for user in ids.users if call_of(user).name == "fxprecision::steer"), None)
    if steer is None:
        return ids
    found.given = steer.args[1]  # type: ignore[assignment]
    if width(found.given) != count or not found.given < found.op:  # type: ignore[operator]
        raise Inexpressible("a replay gives it other ids than those of this top-k")
    return steer


def _count(node: Node) -> int | None:
    """Return k, if `node` takes the k largest along the last axis."""
    call = call_of(node)
    if call.name != "topk" or not calls.along_last(call, tensor_of(call.args[0]).dim()):
        return None
    count = calls.argument(call, 1, "k")
    return count if isinstance(count, int) and calls.argument(call, 3, "largest", True) else None


def _is_item(node: Any, index: int) -> bool:
    call = call_of(node)
    by_index = call.name == "getitem" and call.args[1] == index
    by_name = call.name == ("values", "indices")[index]
    return (by_index or by_name) and tensor_of(call.args[0]) is None


def _items(node: Node, index: int) -> list[Node]:
    return [user for user in node.users if _is_item(user, index)]


def _gathers(node: Node, ids: Node) -> bool:
    call = call_of(node)
    if call.name not in calls.GATHERS or not nodes.is_float(node) or call.args[0] is ids:
        return False
    return calls.along_last(call, tensor_of(node).dim())


def _past(found: Match, node: Any, names: frozenset[str] | set[str]) -> Any:
    """Return the first node upstream that is none of `names`."""
    while call_of(node).name in names and tensor_of(node.args[0]) is not None:
        found.covered.add(node)
        node = node.args[0]
    return node


def _group_marks(found: Match, mask: Any) -> Node | None:
    """Return the scatter behind a mask that is true outside the groups whose ids it takes."""
    shut = True
    while call_of(mask := _past(found, mask, _MASK_VIEWS)).name in ("logical_not", "eq"):
        if call_of(mask).name == "eq" and number(mask.args[1]) != 0:
            return None
        found.covered.add(mask)
        shut, mask = not shut, mask.args[0]
    scatter = call_of(mask)
    if scatter.name != "scatter" or len(scatter.args) != 4 or not _is_item(scatter.args[2], 1):
        return None
    blank = _past(found, scatter.args[0], calls.CASTS | calls.COPIES | {"bool"})
    start = call_of(blank).name.removeprefix("new_").removesuffix("_like")
    found.covered |= {mask, blank}
    expected = ("ones", 0) if shut else ("zeros", 1)
    return mask if (start, number(scatter.args[3])) == expected else None


def _ungrouped(found: Match, ranked: Node) -> tuple[Node, Kwargs]:
    """If `ranked` masks all but the best groups, return the scores before that, and the groups.

    The form: scores.masked_fill(~spread(zeros.scatter(topk(group scores).indices, 1)), fill), or
    the same on scores viewed by group, or in place, or with ones and no negation.
    """
    masked = _past(Match(found.op), ranked, _REGROUPINGS)
    call = call_of(masked)
    if call.name != "masked_fill":
        return _past(found, ranked, calls.COPIES), {}
    _past(found, ranked, _REGROUPINGS)
    unknown = Inexpressible("its scores are masked in a way other than by the best groups")
    scores = call.args[0]
    mask = calls.argument(call, 1, "mask")
    fill = calls.argument(call, 2, "value")
    marks = _group_marks(found, mask)
    if marks is None or not isinstance(fill, int | float):
        raise unknown
    scatter, by_group = call_of(marks), width(scores) != width(ranked)
    chosen = scatter.args[2]
    if by_group:
        scores = _past(found, scores, _REGROUPINGS)
    if tensor_of(scores).shape != tensor_of(ranked).shape:
        raise unknown
    top_groups, experts, groups = _count(chosen.args[0]), width(scores), width(marks)
    spread = found.covered.intersection(nodes.downstream(marks, found.covered.__contains__))
    blocks = [tuple(tensor_of(n).shape[-2:]) for n in spread if call_of(n).name in calls.SPREADS]
    if not (top_groups and experts and groups):
        raise unknown
    if by_group and tuple(tensor_of(mask).shape[-2:]) == (groups, 1):
        blocks = [tuple(tensor_of(masked).shape[-2:])]
    if blocks != [(groups, experts // groups)]:
        raise unknown
    found.open_experts = top_groups * experts // groups if call.in_place else None
    grouped, group_top = _group_scores(found, chosen.args[0].args[0])
    if not group_top or tuple(tensor_of(grouped).shape[-2:]) != blocks[0]:
        raise unknown
    if _past(found, grouped, _REGROUPINGS) is not _past(found, scores, _REGROUPINGS):
        raise unknown
    if (
        not calls.along_last(scatter, tensor_of(marks).dim())
        or tensor_of(grouped).dtype in dtypes.HALVES
    ):
        raise unknown
    found.covered |= {masked, chosen, chosen.args[0]}
    shape = {"groups": groups, "top_groups": top_groups, "group_top": group_top}
    return scores, {**shape, "fill": float(fill)}


def _group_scores(found: Match, node: Node) -> tuple[Any, int | None]:
    """Return the grouped scores, and how many of each group's best are summed."""
    found.covered.add(node)
    call = call_of(node)
    summed = call.name == "sum" and calls.along_last(call, tensor_of(call.args[0]).dim())
    best: Any = call.args[0] if summed else node
    source: Any = best.args[0] if _is_item(best, 0) else best
    inner = call_of(source)
    found.covered |= {best, source}
    if summed or inner.name not in ("max", "amax"):
        return inner.args[0], _count(source) if summed else None
    return inner.args[0], 1 if calls.along_last(inner, tensor_of(inner.args[0]).dim()) else None


def _final_steps(found: Match, earlier: Steps) -> Steps:
    """Follow the chosen values for as long as each step is their only reader."""
    if found.weights is None:
        return ()
    start = tensor_of(found.weights).dtype
    steps: Steps = ()
    while True:
        node = found.weights
        found.covered.add(node)
        readers = nodes.readers(node)
        link = link_of(readers[0]) if len(readers) == 1 else None
        if link is not None and link.source is node and link.bias is None and not link.is_view:
            steps, found.weights = steps + link.steps, readers[0]
            continue
        done = [step.op for step in (*earlier, *steps) if step.op != "cast"]
        step = _normalising(found, readers, done[-1:] in (["softmax"], ["sigmoid"]))
        if step is None:
            return simplified(steps, start)
        steps += (step, cast_step(tensor_of(found.weights).dtype))


def _normalising(found: Match, readers: list[Node], positive: bool) -> Step | None:
    """Match `weights / sum(weights)`, with or without a guard against zero, and move past it."""
    weights = found.weights
    if len(readers) != 2 or tensor_of(weights).dtype in dtypes.HALVES:
        return None
    total, divide = sorted(readers)
    adding, dividing = call_of(total), call_of(divide)
    l1 = adding.name in ("norm", "vector_norm") and positive
    l1 = l1 and calls.argument(adding, 1, "p", adding.kwargs.get("ord")) == 1
    rank = tensor_of(weights).dim()
    if not (adding.name == "sum" or l1) or not calls.along_last(adding, rank):
        return None
    if dividing.name != "div" or dividing.args[0] is not weights or dividing.kwargs:
        return None
    step, divisor = Step("normalize", 0.0), dividing.args[1]
    if divisor is not total:
        guard = call_of(divisor) if isinstance(divisor, Node) else None
        if guard is None or total not in guard.args[:1] or len(calls.operands(guard)) != 2:
            return None
        constant = number(calls.argument(guard, 1, "min"))
        kinds = {"add": "normalize", "clamp": "normalize_clamped", "clamp_min": "normalize_clamped"}
        if constant is None or guard.name not in kinds:
            return None
        step = Step(kinds[guard.name], constant)
    if tensor_of(divisor).dim() != rank or tensor_of(divisor).dtype != tensor_of(weights).dtype:
        return None
    found.covered |= {total, divisor}
    found.weights = divide
    return step
