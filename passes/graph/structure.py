"""The structural questions that tell a router or a head from any other GEMM."""

from typing import NamedTuple

from torch.fx import Graph, Node

from fxprecision.passes.graph import nodes
from fxprecision.passes.graph.naming import Names
from fxprecision.passes.graph.nodes import call_of, tensor_of, width
from fxprecision.semantics import calls, region

_POINTWISE = calls.STEPS | calls.SCORINGS | calls.CASTS | {nodes.FIRM_CAST}


class Reach(NamedTuple):
    """Where a GEMM's result goes before it meets another GEMM or another activation."""

    path: set[Node]  # with the GEMM's own columns still on the last axis
    ends: list[Node]  # the calls that read the path and do not continue it


class Structure:
    """Facts about one graph, computed once."""

    def __init__(self, graph: Graph, names: Names) -> None:
        self._names = names
        self.weights: dict[Node, Node | None] = {}  # constants, each with its largest stored matrix
        self.embedded: dict[Node, frozenset[Node]] = {}  # the embedding tables upstream
        for node in graph.nodes:
            self._visit(node)
        self.before_gemm: set[Node] = set()  # floats that flow on into a weight GEMM
        for node in reversed(graph.nodes):
            onward = (u in self.before_gemm or self._multiplies(u) for u in node.users)
            if nodes.carries_floats(node) and any(onward):
                self.before_gemm.add(node)

    def _visit(self, node: Node) -> None:
        name = call_of(node).name
        inputs = [n for n in node.all_input_nodes if nodes.value_of(n) is not None]
        data = [n for n in inputs if tensor_of(n) is not None or nodes.carries_floats(n)]
        tables = frozenset().union(*(self.embedded[n] for n in inputs))
        table = calls.argument(call_of(node), 1, "weight") if name == "embedding" else None
        self.embedded[node] = tables | {leaf} if (leaf := self.weights.get(table)) else tables  # type: ignore[arg-type]
        if node.op in ("placeholder", "get_attr"):
            if (tensor := tensor_of(node)) is not None and self._names.is_state(node):
                self.weights[node] = node if tensor.dim() >= 2 else None
        elif name in calls.LIKES or name in calls.NEWS:
            self.weights[node] = None
        elif name in calls.CASTS or name in ("view_as", "reshape_as", "expand_as"):
            if node.args[0] in self.weights:  # any other operand gives only a dtype or a shape
                self.weights[node] = self.weights[node.args[0]]  # type: ignore[index]
        elif node.op != "output" and all(n in self.weights for n in data):
            leaves = [leaf for n in data if (leaf := self.weights[n])]
            self.weights[node] = max(leaves, key=lambda n: tensor_of(n).numel(), default=None)

    def _multiplies(self, node: Node) -> bool:
        name = call_of(node).name
        if any(n.op == "get_attr" and tensor_of(n) is None for n in node.all_input_nodes):
            return True  # a nested graph
        if name not in calls.GEMMS and "::" not in name:
            return False
        return node not in self.weights and any(self.weights.get(n) for n in node.all_input_nodes)

    def is_vector(self, node: Node) -> bool:
        """Whether `node` is a constant, or an input with one number for each column at most."""
        base = nodes.operand(node, node).base
        return node in self.weights or (base.op == "placeholder" and tensor_of(base).dim() <= 1)

    def is_adapter(self, node: Node) -> bool:
        """Whether `node` is the scaled result of two GEMMs in a row, as LoRA's is."""
        for _ in range(2):
            while (call := call_of(node)).name in _POINTWISE | calls.VIEWS - calls.SCORINGS:
                sources = [n for n in node.all_input_nodes if nodes.is_float(n)]
                sources = [n for n in sources if n not in self.weights][
                    : 1 if nodes.is_cast(node) else 2
                ]
                if len(sources) != 1 or call.name in calls.SCORINGS - {"dropout"}:
                    return False
                node = sources[0]
            gemm = calls.gemm(call, tensor_of)
            if gemm is None or not self.weights.get(gemm.weight):
                return False
            node = gemm.x
        return True

    def _is_addend(self, node: Node) -> bool:
        """Whether adding `node` leaves logits the logits: an adapter, noise or a given mask."""
        factors = node.all_input_nodes if call_of(node).name == "mul" else []
        noise = any(call_of(n).name in calls.RANDOMS for n in factors)
        return noise or node.op == "placeholder" or self.is_adapter(node)

    def reach(self, gemm: Node) -> Reach:
        path, columns = {gemm}, width(gemm)

        def passes(node: Node) -> bool:
            call, size = call_of(node), width(node)
            if not nodes.is_float(node) or not size or not columns or size > columns or size < 2:
                return False
            if call.name in calls.VIEWS or call.name in calls.CASTS:
                kept = call.args[0] in path and not _moves_last_axis(node)
                return kept and (call.name == "getitem" or columns % size == 0)
            if call.name not in _POINTWISE and not (
                call.name in calls.SCATTERS and call.args[0] in path
            ):
                return False
            foreign = [n for n in node.all_input_nodes if nodes.is_float(n) and n not in path]
            return all(
                self.is_vector(n) or (call.name == "add" and self._is_addend(n)) for n in foreign
            )

        ends = []
        for node in nodes.downstream(gemm, lambda n: passes(n) and not path.add(n)):  # type: ignore[func-returns-value]
            if node not in path and call_of(node).name not in calls.QUERIES:
                ends.append(node)
        return Reach(path, ends)


def _moves_last_axis(node: Node) -> bool:
    call = call_of(node)
    rank = tensor_of(call.args[0]).dim()
    if call.name in ("t", "T", "mT", "movedim"):
        return True
    if call.name in ("transpose", "swapaxes"):
        return any(axis % rank == rank - 1 for axis in calls.operands(call)[1:])
    if call.name == "permute":
        return calls.operands(call)[-1] % rank != rank - 1
    if call.name == "getitem":
        index = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
        reaches_last = Ellipsis in index or sum(i is not None for i in index) == rank
        return reaches_last and not isinstance(index[-1], slice) and index[-1] is not Ellipsis
    return False


def selections(reach: Reach) -> list[Node]:
    """Return the calls that pick among the GEMM's columns."""
    found = []
    for node in reach.ends:
        call = call_of(node)
        source = calls.argument(call, 0, "input")
        if call.name in calls.SELECTIONS and source in reach.path:
            ids = [u for u in node.users if u.args[1:] in ((1,), ("indices",)) and u.users]
            if calls.along_last(call, tensor_of(source).dim()) and (call.name != "max" or ids):
                found.append(node)
    return found


def walk(gemm: Node, role: str) -> tuple[dict[Node, int], list[Node]]:
    """Return the phase of each node in a site's region, and the calls that mix it with the model.

    Views at the region's end are left out: they read the result, and do nothing to it.
    """
    phases, mixers = {gemm: region.LOGITS}, []

    def passes(node: Node) -> bool:
        call = call_of(node)
        inside = [n for n in node.all_input_nodes if n in phases]
        phase = max(phases[n] for n in inside)
        if node.op == "output" or call.name in calls.QUERIES:
            return False
        if call.name in calls.CASTS or call.name == nodes.FIRM_CAST or tensor_of(inside[0]) is None:
            result = phase if call.args[0] in phases else region.FREE
        else:
            floats = [n for n in node.all_input_nodes if nodes.is_float(n)]
            own, others = ([tensor_of(n) for n in floats if (n in phases) == b] for b in (1, 0))
            result = region.outcome(role, call, phase, own, others)
        if result == region.BACK and call.name not in calls.NEWS | calls.SPREADS:
            mixers.append(node)
        if result < region.DERIVED and nodes.carries_floats(node):
            phases[node] = result
        return node in phases

    for _ in nodes.downstream(gemm, passes):
        pass
    for node in reversed(list(phases)):
        of_tensor = tensor_of(node.args[0]) is not None if node.args else False
        idle = node is not gemm and call_of(node).name in calls.VIEWS and of_tensor
        if idle and not any(user in phases for user in node.users):
            del phases[node]
    return phases, mixers
