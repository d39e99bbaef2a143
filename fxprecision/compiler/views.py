"""A `GraphView` of each kind of graph that a compiler gives: Dynamo's, and an exported one."""

import contextlib
import functools
import operator
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from fxprecision._torch import compilation, dispatcher
from fxprecision.passes.graph import nodes
from fxprecision.passes.graph.view import GraphView, names_any
from fxprecision.policy.model import Policy
from fxprecision.semantics import calls
from fxprecision.semantics.names import plain_path

_NARROW_READERS = calls.GEMMS | calls.SCATTERS | {"@", "binary_cross_entropy", "lerp", "dot"}


class DynamoView(GraphView):
    """The graphs of the frame that Dynamo is compiling."""

    def __init__(self, graphs: list[Graph], policy: Policy) -> None:
        inputs = graphs[0].find_nodes(op="placeholder")
        real = {id(nodes.value_of(node)): compilation.real_input(node) for node in inputs}
        # A nested graph's inputs are the same fake tensors.
        every = [node for graph in graphs for node in graph.find_nodes(op="placeholder")]
        found = {node: real.get(id(nodes.value_of(node))) for node in every}
        tensors = {node: value for node, value in found.items() if isinstance(value, Tensor)}
        roots = compilation.modules_around(inputs)
        patterns = [pattern for rule in policy.rules for pattern in (*rule.targets, *rule.ignore)]
        if patterns:  # paths start at the outermost module in which the patterns mean something
            roots.sort(key=lambda root: not names_any(root, patterns))
        super().__init__(graphs, tensors, roots)
        self.broken = compilation.ends_in_graph_break()
        self.partial = self.broken or compilation.runs_eager_code()

    @functools.cached_property
    def _paths(self) -> dict[int, str]:
        named = (pair for root in self.roots[::-1] for pair in root.named_modules())
        return {id(module): plain_path(path) for path, module in named}

    def path_of(self, node: Node) -> str:
        return self._paths.get(compilation.module_id_of(node), "")

    def later_code_needs_narrow(self) -> bool:
        """Whether the code after the graph break multiplies, scatters or names a weight."""
        named = (pair for r in self.roots for pair in r.named_parameters(remove_duplicate=False))
        weighty = {part for name, tensor in named if tensor.dim() > 1 for part in name.split(".")}
        words = {word.rstrip("_") for word in compilation.words_after_break()}
        return bool(words & (_NARROW_READERS - {"copy"} | weighty))


class ExportedView(GraphView):
    """The module of an exported program, whose weights are attributes."""

    whole = True

    def __init__(self, outermost: Graph) -> None:
        module, inputs = outermost.owning_module, [*filter(nodes.is_input, outermost.nodes)]
        described = [node for node in inputs if isinstance(node.meta.get("val"), Tensor)]
        lifted = any(node.op == "placeholder" and node.name[:2] == "p_" for node in described)
        if lifted or not described or not isinstance(module, GraphModule):
            raise ValueError(
                "fxprecision cannot read this graph: it lacks the model's "
                f"{'weights' if lifted else 'shapes and dtypes'}. Give it a graph from "
                "torch.compile, or that of torch.export.export(...).module()"
            )
        graphs, tensors = nodes.graphs_in(module), dict[Node, Tensor]()
        for graph in graphs:
            for node in list(graph.nodes):
                node.meta["example_value"] = node.meta.get("val")
                if nodes.call_of(node).name == "_assert_tensor_metadata":
                    graph.erase_node(node)  # it would pin the dtype that a site had
        for node in module.graph.find_nodes(op="get_attr"):
            if isinstance(value := operator.attrgetter(str(node.target))(module), Tensor):
                tensors[node] = value
        for graph in graphs:
            for call, inner in nodes.nested_calls(graph):
                pairs = zip(inner.find_nodes(op="placeholder")[::-1], call.args[::-1], strict=False)
                tensors |= {own: tensors[given] for own, given in pairs if given in tensors}  # type: ignore[index]
        super().__init__(graphs, tensors, [module])
        self._propagate(outermost, described)

    def _propagate(self, graph: Graph, described: list[Node]) -> None:
        """Run the graph on fake tensors, since exporting keeps no gradients or aliasing."""
        mode: Any = dispatcher.faking([nodes.value_of(node) for node in described])
        for node in graph.nodes:
            if node in self.tensors:
                fake = mode.from_tensor(self.tensors[node], static_shapes=True)
                node.meta["example_value"] = fake
            elif node.op == "call_function" and nodes.carries_floats(node):
                args, kwargs = map_arg((node.args, node.kwargs), nodes.value_of)  # type: ignore[misc]
                with mode, contextlib.suppress(Exception):  # a nested graph keeps what it had
                    node.meta["example_value"] = node.target(*args, **kwargs)

    def finish(self) -> None:
        for node in (node for graph in self.graphs for node in graph.nodes):
            if (value := node.meta.pop("example_value", None)) is not None:
                node.meta["val"] = value
        super().finish()
