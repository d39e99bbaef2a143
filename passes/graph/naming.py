"""Which of a graph's inputs are the model's own tensors, and what the model calls them.

A graph's own names are relative to whichever frame was compiled, and a tied head carries the
embedding's. So names come from looking the real tensors up in the model.
"""

import re
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor, nn
from torch.fx import Graph, Node

from fxprecision import torch_private
from fxprecision.passes.graph import nodes
from fxprecision.policy.model import Policy, any_match

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")
_INNER = re.compile(
    r"(\.(base_layer|original_module|modules_to_save\.\w+|parametrizations\.\w+))+$"
)


class Home(NamedTuple):
    """One place where the model keeps a tensor."""

    name: str
    module: nn.Module


Homes = dict[int, list[Home]]  # by the tensor's id


def module_path(weight_name: str) -> str:
    """Return the path that `targets` match: the weight's module, or the adapter around it."""
    return _INNER.sub("", weight_name.rpartition(".")[0])


def homes_in(root: nn.Module) -> Homes:
    """Return where each parameter and buffer lives; an embedding's place comes last."""
    homes = defaultdict(list)
    for path, module in root.named_modules(remove_duplicate=False):
        for name, tensor in (*module.named_parameters("", False), *module.named_buffers("", False)):
            full = _WRAPPERS.sub("", f"{path}.{name}" if path else name)
            homes[id(tensor)].append(Home(full, module))
    for places in homes.values():
        places.sort(key=lambda home: "embedding" in type(home.module).__name__.lower())
    return dict(homes)


class Names:
    """The real tensors behind a graph's inputs, and their homes in the model."""

    def __init__(
        self, tensors: dict[Node, Tensor], roots: list[nn.Module], recorded: Homes | None = None
    ) -> None:
        self.tensors, self.roots = tensors, roots
        self.whole = recorded is not None  # whether the graph is the whole model, run once
        self._homes = [homes_in(root) for root in roots] if recorded is None else [recorded]

    @classmethod
    def of_dynamo(cls, graphs: list[Graph], policy: Policy) -> "Names":
        inputs = graphs[0].find_nodes(op="placeholder")
        real = {id(nodes.value_of(node)): torch_private.real_input(node) for node in inputs}
        tensors = {
            node: real[id(nodes.value_of(node))]  # a nested graph's inputs are the same stand-ins
            for graph in graphs
            for node in graph.find_nodes(op="placeholder")
            if isinstance(real.get(id(nodes.value_of(node))), Tensor)
        }
        roots = torch_private.modules_around(inputs)
        patterns = [pattern for rule in policy.rules for pattern in (*rule.targets, *rule.ignore)]
        if patterns:  # paths start at the outermost module in which the patterns mean something
            roots.sort(key=lambda root: not names_any(root, patterns))
        return cls(tensors, roots)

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
    paths = (_WRAPPERS.sub("", f"{path}.")[:-1] for path, _ in root.named_modules())
    return any(any_match(patterns, path) for path in paths)
