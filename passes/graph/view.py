"""The one interface through which passes learn of a graph's weights, names and surroundings.

A graph's own names are relative to whichever frame was compiled, and a tied head carries the
embedding's. So names come from looking the real tensors up in the model. `frontends.views` makes
a view of each kind of graph, and gives every node a stand-in for `nodes.value_of`.
"""

import re
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor, nn
from torch.fx import Graph, Node

from fxprecision.passes.graph import nodes
from fxprecision.policy.model import any_match
from fxprecision.semantics.names import without_wrappers


class Home(NamedTuple):
    """One place where the model keeps a tensor."""

    name: str
    module: nn.Module


Homes = dict[int, list[Home]]  # by the tensor's id


def _is_table(home: Home) -> bool:
    if type(home.module) is nn.Module:  # exporting keeps a module's path, but not its class
        return bool(re.search(r"(^|\.)(wte|shared|\w*emb(?!ed_out)\w*)\.weight$", home.name))
    return "embedding" in type(home.module).__name__.lower()


def homes_in(root: nn.Module) -> Homes:
    """Return where each parameter and buffer lives; an embedding's place comes last."""
    homes = defaultdict(list)
    for path, module in root.named_modules(remove_duplicate=False):
        for name, tensor in (*module.named_parameters("", False), *module.named_buffers("", False)):
            full = without_wrappers(f"{path}.{name}" if path else name)
            homes[id(tensor)].append(Home(full, module))
    for places in homes.values():
        places.sort(key=lambda home: _is_table(home))
    return dict(homes)


class GraphView:
    """Some graphs, the outermost first, with the real tensors behind their inputs."""

    whole = False  # the graph is the whole model, run once, so it serves no other layer
    faithful = True  # stand-ins have their values' device, aliasing and `requires_grad`
    broken = False  # the code goes on, unseen, after the outermost graph

    def __init__(
        self,
        graphs: list[Graph],
        tensors: dict[Node, Tensor],
        roots: list[nn.Module],
        homes: list[Homes] | None = None,
    ) -> None:
        self.graphs, self.tensors, self.roots = graphs, tensors, roots
        self._homes = [homes_in(root) for root in roots] if homes is None else homes

    def later_code_needs_narrow(self) -> bool:
        """Whether the code after a `broken` graph may do more with logits than read them."""
        return False

    def finish(self) -> None:
        """Make the rewritten graphs ready to run."""
        for graph in self.graphs:
            if graph.owning_module is not None:
                graph.owning_module.recompile()

    def names_by_root(self) -> list[tuple[nn.Module, set[str]]]:
        """Return each module that names some of the graph's tensors, with those names."""
        return [
            (
                root,
                {h.name for n in self.tensors if self.model_of(n) is homes for h in self.homes(n)},
            )
            for root, homes in zip(self.roots, self._homes, strict=False)
        ]

    def model_of(self, node: Node) -> Homes:
        """Return all homes in the model that holds this input."""
        key = id(self.tensors.get(node))
        return next((homes for homes in self._homes if key in homes), {})

    def homes(self, node: Node) -> list[Home]:
        return self.model_of(node).get(id(self.tensors.get(node)), [])

    def is_state(self, node: Node) -> bool:
        """Whether an input is a parameter or a buffer, and no activation."""
        stand_in = nodes.tensor_of(node)
        return node.op == "get_attr" or isinstance(stand_in, nn.Parameter) or bool(self.homes(node))

    def name(self, node: Node) -> str:
        if homes := self.homes(node):
            return homes[0].name
        return re.sub(r"^[lg]_|_$", "", node.name)

    def embeddings(self, node: Node) -> list[Tensor]:
        """Return the largest embedding tables of the model that holds this input."""
        modules = {id(h.module): h.module for homes in self.model_of(node).values() for h in homes}
        tables = [m.weight for m in modules.values() if isinstance(m, nn.Embedding)]
        return [t for t in tables if t.shape[0] == max(other.shape[0] for other in tables)]

    def lookalikes(self, node: Node) -> list[Home]:
        """Return the homes of other tensors with this input's shape."""
        own = self.tensors.get(node)
        return [
            homes[0]
            for key, homes in self.model_of(node).items()
            if own is not None and key != id(own) and tensor_at(homes[0]).shape == own.shape
        ]


def tensor_at(home: Home) -> Tensor:
    return getattr(home.module, home.name.rpartition(".")[2])


def names_any(root: nn.Module, patterns: list[str] | tuple[str, ...]) -> bool:
    """Whether any pattern matches the path of a module in `root`."""
    paths = (without_wrappers(f"{path}.")[:-1] for path, _ in root.named_modules())
    return any(any_match(patterns, path) for path in paths)
