"""The structural questions that tell a router or a head from any other GEMM."""

from typing import NamedTuple

from torch import nn
from torch.fx import Graph, Node

from fxprecision._torch.dispatcher import statically_known_true
from fxprecision.passes.graph import nodes
from fxprecision.passes.graph.nodes import call_of, tensor_of, width
from fxprecision.passes.graph.view import GraphView
from fxprecision.semantics import calls, matmuls, region

_POINTWISE = calls.STEPS | calls.SCORINGS | calls.CASTS | {nodes.FIRM_CAST}
_DISTRIBUTIONS = ("softmax", "log_softmax", "gumbel_softmax")


class Reach(NamedTuple):
    """Where a GEMM's result goes before it meets another GEMM or another activation."""

    path: dict[Node, bool]  # each with whether the GEMM's own columns are on its last axis
    ends: list[Node]  # the calls that read the path and do not continue it


class Structure:
    """Facts about one graph, computed once."""

    def __init__(self, graph: Graph, view: GraphView) -> None:
        self._view = view
        self.weights: dict[Node, Node | None] = {}  # constants, each with its largest stored tensor
        self.embedded: dict[Node, frozenset[Node]] = {}  # the embedding tables upstream
        self._noise: set[Node] = set()
        for node in graph.nodes:
            self._visit(node)
        self.before_gemm = self._feeding(graph, (), set())  # floats that flow into a weight GEMM
        # And not as their own probabilities. Attention's are those of a product of two results.
        products = {n for n in self.before_gemm if call_of(n).name in calls.GEMMS | {"sum"}}
        self.before_layer = self._feeding(graph, _DISTRIBUTIONS, products)

    def _feeding(self, graph: Graph, but: tuple[str, ...], layers: set[Node]) -> set[Node]:
        feeding, filled = set[Node](), set[Node]()
        for node in reversed(graph.nodes):
            onward = (u in feeding or u in layers or self._multiplies(u) for u in node.users)
            if nodes.carries_floats(node) and any(onward) and call_of(node).name not in but:
                feeding.add(node)
                filled.add(nodes.storage_of(node))
            elif any(nodes.storage_of(target) in filled for target in nodes.written_by(node)):
                feeding.add(node)
        return feeding

    def _visit(self, node: Node) -> None:
        name = call_of(node).name
        inputs = [n for n in node.all_input_nodes if nodes.value_of(n) is not None]
        data = [n for n in inputs if bool(nodes.tensors_in(nodes.value_of(n)))]
        tables = frozenset().union(*(self.embedded[n] for n in inputs))
        if name == "embedding":  # ATen's takes the table first
            tables |= {leaf for n in data if nodes.is_float(n) and (leaf := self.weights.get(n))}
        self.embedded[node] = tables
        if name in calls.RANDOMS or (name in _POINTWISE and self._noise.intersection(data)):
            self._noise.add(node)
        if nodes.is_input(node):
            if tensor_of(node) is not None and self._view.is_state(node):
                self.weights[node] = node
        elif name in calls.LIKES or name in calls.NEWS:
            self.weights[node] = None
        elif name in calls.CASTS or name in ("view_as", "reshape_as", "expand_as"):
            if node.args[0] in self.weights:  # any other operand gives only a dtype or a shape
                self.weights[node] = self.weights[node.args[0]]  # type: ignore[index]
        elif node.op != "output" and all(n in self.weights for n in data):
            leaves = [leaf for n in data if (leaf := self.weights[n])]
            self.weights[node] = max(leaves, key=lambda n: tensor_of(n).numel(), default=None)
        else:
            for target in nodes.written_by(node):
                self._note_filled(nodes.storage_of(target), tables)

    def _note_filled(self, buffer: Node, tables: frozenset[Node]) -> None:
        """Count a tensor as an activation once an activation has been written into it."""
        if isinstance(self._view.tensors.get(buffer), nn.Parameter):
            return
        for node in (buffer, *nodes.downstream(buffer, lambda n: nodes.storage_of(n) is buffer)):
            if node in self.embedded and nodes.storage_of(node) is buffer:
                self.weights.pop(node, None)
                self.embedded[node] |= tables

    def matrix_behind(self, node: Node) -> Node | None:
        """Return the stored tensor from which a constant of two or more axes is made."""
        tensor = tensor_of(node)
        return self.weights.get(node) if tensor is not None and tensor.dim() >= 2 else None

    def _multiplies(self, node: Node) -> bool:
        name = call_of(node).name
        if any(n.op == "get_attr" and tensor_of(n) is None for n in node.all_input_nodes):
            return True  # a nested graph
        if name not in calls.GEMMS and "::" not in name:
            return False
        return node not in self.weights and any(map(self.matrix_behind, node.all_input_nodes))

    def is_vector(self, node: Node) -> bool:
        """Whether `node` is a constant, or an input with one number for each column at most."""
        base = nodes.operand(node, node).base
        return node in self.weights or (nodes.is_input(base) and tensor_of(base).dim() <= 1)

    def is_adapter(self, node: Node) -> bool:
        """Whether `node` is the scaled result of two GEMMs in a row, as LoRA's is."""
        for _ in range(2):
            while (call := call_of(node)).name in _POINTWISE | calls.VIEWS - calls.SCORINGS:
                sources = [n for n in node.all_input_nodes if nodes.is_float(n)]
                sources = [n for n in sources if n not in self.weights]
                if nodes.is_cast(node):  # any other operand gives only a dtype
                    del sources[1:]
                if len(sources) != 1 or call.name in calls.SCORINGS - {"dropout"}:
                    return False
                node = sources[0]
            gemm = matmuls.gemm(call, tensor_of)
            if gemm is None or not self.weights.get(gemm.weight):
                return False
            node = gemm.x
        return True

    def _is_sibling(self, node: Node, gemm: Node) -> bool:
        """Whether `node` holds more logits of the same tokens: another weight on the same input."""
        while call_of(node).name in calls.CASTS:
            node = node.args[0]  # type: ignore[assignment]
        inputs = []
        for each in (node, gemm):
            call = call_of(each)
            ours = call.name == "fxprecision::linear"
            parts = call.args if ours else matmuls.gemm(call, tensor_of)
            if parts is None or not (ours or self.weights.get(parts[1])):
                return False
            inputs.append(nodes.operand(parts[0], each).base)
        return inputs[0] is inputs[1]

    def _leaves_logits(self, step: Node, other: Node, own: Node) -> bool:
        """Whether logits are still logits after meeting `other` in `step`."""
        mine, theirs = tensor_of(own), tensor_of(other)
        if not region.covers(mine, theirs):
            return False
        fewer = not statically_known_true(theirs.numel() == mine.numel())  # as for each token
        if fewer or self.is_vector(other) or other in self._noise:
            return True
        given = nodes.is_input(nodes.operand(other, step).base)
        return call_of(step).name in ("add", "sub", "where") and (given or self.is_adapter(other))

    def reach(self, gemm: Node) -> Reach:
        path, widths = {gemm: True}, [width(gemm)]

        def passes(node: Node) -> bool:
            call = call_of(node)
            own = [n for n in node.all_input_nodes if n in path]
            if not nodes.carries_floats(node) or call.name in calls.SPREADS:
                return False
            if call.name in calls.VIEWS or call.name in calls.CASTS:
                if call.args[0] not in path or calls.picks_columns(call, tensor_of):
                    return False
                path[node] = any(_keeps_columns_last(node, path[own[0]], n) for n in widths)
                return True
            written = call.name in calls.SCATTERS and call.args[0] in path
            if not (written or call.name in _POINTWISE or call.name in calls.JOINS):
                return False
            foreign = [n for n in node.all_input_nodes if nodes.is_float(n) and n not in path]
            if call.name in calls.JOINS:
                kept = all(self.is_vector(n) or self._is_sibling(n, gemm) for n in foreign)
                widths.append(width(node) if kept else None)
            else:
                kept = all(self._leaves_logits(node, other, own[0]) for other in foreign)
            if kept:
                path[node] = any(path[n] for n in own)
            return kept

        ends = [
            node
            for node in nodes.downstream(gemm, passes)
            if node not in path and call_of(node).name not in calls.QUERIES
        ]
        return Reach(path, ends)


def _keeps_columns_last(view: Node, were_last: bool, columns: int | None) -> bool:
    source = view.args[0]
    if tensor_of(source) is None or tensor_of(view) is None:  # into or out of a tuple of pieces
        return were_last
    if _moves_last_axis(view):
        return not were_last and width(view) == columns
    size = width(view)
    return were_last and bool(size and columns and 2 <= size <= columns)


def _moves_last_axis(node: Node) -> bool:
    call = call_of(node)
    rank = tensor_of(call.args[0]).dim()
    if call.name in ("t", "T", "mT", "movedim", "moveaxis"):
        return True
    if call.name in ("transpose", "swapaxes", "swapdims"):
        return any(axis % rank == rank - 1 for axis in calls.operands(call)[1:])
    if call.name == "permute":
        return calls.operands(call)[-1] % rank != rank - 1
    if call.name == "getitem":
        index = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
        reaches_last = Ellipsis in index or sum(i is not None for i in index) == rank
        return reaches_last and not isinstance(index[-1], slice) and index[-1] is not Ellipsis
    return False


def selections(reach: Reach, of_tokens: bool) -> list[Node]:
    """Return the calls that pick among the GEMM's columns or, if `of_tokens`, along any axis."""
    found = []
    for node in reach.ends:
        call = call_of(node)
        source = calls.argument(call, 0, "input")
        if call.name not in calls.SELECTIONS or source not in reach.path:
            continue
        ids = [u for u in node.users if u.args[1:] in ((1,), ("indices",)) and u.users]
        last = calls.along_last(call, tensor_of(source).dim())
        if call.name == "max" and not ids:
            continue
        picks_tokens = of_tokens and (call.name == "topk" or not reach.path[source])
        if picks_tokens or (last and reach.path[source]):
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
        whole = [n for n in inside if tensor_of(n) is not None]
        phase = region.leading_phase([*map(tensor_of, whole)], [phases[n] for n in whole or inside])
        if node.op == "output" or call.name in calls.QUERIES:
            return False
        if call.name in calls.CASTS or call.name == nodes.FIRM_CAST or tensor_of(inside[0]) is None:
            result = phase if call.args[0] in phases else region.FREE
        else:
            floats = [n for n in node.all_input_nodes if nodes.is_float(n)]
            own, others = ([tensor_of(n) for n in floats if (n in phases) == b] for b in (1, 0))
            picks = calls.picks_columns(call, tensor_of)
            result = region.outcome(role, call, phase, own, others, picks)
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
        idle = idle and not calls.picks_columns(call_of(node), tensor_of)
        if idle and not any(user in phases for user in node.users):
            del phases[node]
    return phases, mixers
