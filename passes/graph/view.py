"""The one interface through which passes learn of a graph's weights, names and surroundings.

A graph's own names are relative to whichever frame was compiled, and a tied head carries the
embedding's. So names come from looking the real tensors up in the model. `compiler.views` makes
a view of each kind of graph, and gives every node a fake tensor for `nodes.value_of`.
"""

import re
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor, nn
from torch.fx import Graph, Node

from fxprecision.passes.graph import nodes
from fxprecision.policy.model import any_match
from fxprecision.semantics.names import plain_path, without_wrappers


class Owner(NamedTuple):
    """One place where the model keeps a tensor."""

    name: str
    module: nn.Module


Owners = dict[int, list[Owner]]  # by the tensor's id


def _is_table(owner: Owner) -> bool:
    if type(owner.module) is nn.Module:  # exporting keeps a module's path, but not its class
        return bool(re.search(r"(^|\.)(wte|shared|\w*emb(?!ed_out)\w*)\.weight$", owner.name))
    return "embedding" in type(owner.module).__name__.lower()


def owners_in(root: nn.Module) -> Owners:
    """Return where each parameter and buffer lives; an embedding's place comes last."""
    owners = defaultdict(list)
    for path, module in root.named_modules(remove_duplicate=False):
        for name, tensor in (*module.named_parameters("", False), *module.named_buffers("", False)):
            full = without_wrappers(f"{path}.{name}" if path else name)
            owners[id(tensor)].append(Owner(full, module))
    for places in owners.values():
        places.sort(key=lambda owner: _is_table(owner))
    return dict(owners)


class GraphView:
    """Some graphs, the outermost first, with the real tensors behind their inputs."""

    whole = False  # the graph is the whole model, run once, so it serves no other layer
    faithful = True  # fake tensors have their values' device, aliasing and `requires_grad`
    broken = False  # the code goes on, unseen, after the outermost graph
    partial = False  # some of the compiled function, before this graph or after it, runs eagerly

    def __init__(
        self,
        graphs: list[Graph],
        tensors: dict[Node, Tensor],
        roots: list[nn.Module],
        owners: list[Owners] | None = None,
    ) -> None:
        self.graphs, self.tensors, self.roots = graphs, tensors, roots
        self._owners = [owners_in(root) for root in roots] if owners is None else owners

    def later_code_needs_narrow(self) -> bool:
        """Whether the code after a `broken` graph may do more with logits than read them."""
        return False

    def path_of(self, node: Node) -> str:
        """Return the path of the module whose own code makes this call."""
        traced = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        stack = node.meta.get("modules") or traced
        return plain_path(stack[-1]) if stack else ""

    def finish(self) -> None:
        """Make the rewritten graphs ready to run."""
        for graph in self.graphs:
            if graph.owning_module is not None:
                graph.owning_module.recompile()

    def names_by_root(self) -> list[tuple[nn.Module, set[str]]]:
        """Return each module that names some of the graph's tensors, with those names."""
        found = []
        for root, owners in zip(self.roots, self._owners, strict=False):
            own = [node for node in self.tensors if self.model_of(node) is owners]
            found.append((root, {owner.name for node in own for owner in self.owners(node)}))
        return found

    def model_of(self, node: Node) -> Owners:
        """Return all owners in the model that holds this input."""
        key = id(self.tensors.get(node))
        return next((owners for owners in self._owners if key in owners), {})

    def owners(self, node: Node) -> list[Owner]:
        return self.model_of(node).get(id(self.tensors.get(node)), [])

    def is_state(self, node: Node) -> bool:
        """Whether an input is a parameter or a buffer, and no activation."""
        fake = nodes.tensor_of(node)
        return node.op == "get_attr" or isinstance(fake, nn.Parameter) or bool(self.owners(node))

    def name(self, node: Node) -> str:
        if owners := self.owners(node):
            return owners[0].name
        return re.sub(r"^[lg]_|_$", "", node.name)

    def embeddings(self, node: Node) -> list[Tensor]:
        """Return the largest embedding tables of the model that holds this input."""
        modules = {id(h.module): h.module for own in self.model_of(node).values() for h in own}
        tables = [m.weight for m in modules.values() if isinstance(m, nn.Embedding)]
        return [t for t in tables if t.shape[0] == max(other.shape[0] for other in tables)]

    def lookalikes(self, node: Node) -> list[Owner]:
        """Return the owners of other tensors with this input's shape."""
        own = self.tensors.get(node)
        return [
            owners[0]
            for key, owners in self.model_of(node).items()
            if own is not None and key != id(own) and tensor_at(owners[0]).shape == own.shape
        ]


def tensor_at(owner: Owner) -> Tensor:
    return getattr(owner.module, owner.name.rpartition(".")[2])


def names_any(root: nn.Module, patterns: list[str] | tuple[str, ...]) -> bool:
    """Whether any pattern matches the path of a module in `root`."""
    paths = (plain_path(path) for path, _ in root.named_modules())
    return any(any_match(patterns, path) for path in paths)
