"""The passes under stock Inductor."""

import functools
import hashlib
from pathlib import Path

from torch.fx import Graph

from fxprecision._torch import compilation
from fxprecision.compiler import dynamo, views
from fxprecision.passes.context import Context
from fxprecision.passes.graph import nodes
from fxprecision.policy.model import PolicySource, resolve
from fxprecision.semantics import annotation


@functools.cache
def _sources_digest() -> bytes:
    package = Path(__file__).parents[1]
    folders = (package, (package / "passes").resolve())
    files = {path.resolve() for folder in folders for path in folder.rglob("*.py")}
    contents = sorted(path.read_bytes() for path in files)
    return hashlib.sha256(b"\0".join(contents)).digest()


class InductorPass(compilation.CustomGraphPass):
    """The backend's passes, for stock Inductor to run as its `pre_grad_custom_pass`.

    Inductor does not call it on a cache hit, so it neither warns nor dumps then. It can also be
    called on the graph of an exported program's `module()`.

    Args:
        policy: A preset's name, a YAML or JSON file, a dict or a `Policy`. The default is the
            bound one, or else `$FXPRECISION_POLICY`, or else "accurate".

    Raises:
        PolicyError: If the policy cannot be read.
        ValueError: When it is called on a graph that lacks the model's weights or shapes.

    Example:
        >>> options = {"pre_grad_custom_pass": fxprecision.InductorPass("accurate")}
        >>> compiled = torch.compile(torch.nn.Linear(64, 500), options=options)
    """

    def __init__(self, policy: "PolicySource | None" = None) -> None:
        self.policy = resolve(policy)
        self._named = None if policy is None else self.policy

    def __call__(self, graph: Graph) -> None:
        module = graph.owning_module
        graphs = nodes.graphs_in(module) if module is not None else [graph]
        if any(compilation.real_input(n) is not None for n in graph.find_nodes(op="placeholder")):
            context = dynamo.context_for(graphs, self._named)
            if not context.bound:
                context.policy = self.policy
            dynamo.run_passes(context)
            dynamo.warn_of_eager_code(context)
        elif compilation.graph_being_compiled() is None:  # else it was rewritten with its parent
            dynamo.run_passes(Context(views.ExportedView(graph), self.policy))

    def uuid(self) -> str:
        """A digest of the policy and of this package's sources.

        While a graph is being compiled it also covers that graph's names and annotations: the
        passes depend on them, and Inductor's own key leaves them out.
        """
        digest = hashlib.sha256(_sources_digest() + self.policy.fingerprint.encode())
        if (graph := compilation.graph_being_compiled()) is not None:
            context = dynamo.context_for([graph], self._named)
            names = [own.name for n in context.view.tensors for own in context.view.owners(n)]
            marks = [node.meta.get("custom", {}).get(annotation.KEY) for node in graph.nodes]
            digest.update(repr((names, marks, context.view.broken)).encode())
        return digest.hexdigest()
