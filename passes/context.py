"""What the passes share while they work on one graph."""

from dataclasses import dataclass, field

from torch import Tensor
from torch.fx import Graph, Node

from fxprecision.passes.graph.naming import Names
from fxprecision.policy.model import Policy, Rule
from fxprecision.report.sites import Site
from fxprecision.report.tables import Report
from fxprecision.semantics.calls import Gemm


@dataclass
class Found:
    """A site, with its place in a graph."""

    site: Site
    gemm: Node  # the model's GEMM, until a pass puts one of our ops in its place
    parts: Gemm | None  # None for a quantised op that is only recognised, never rewritten
    leaf: Node  # the graph's input that holds the weight
    region: dict[Node, int] = field(default_factory=dict)  # each node's phase
    selections: list[Node] = field(default_factory=list)
    bias: Node | None = None  # the selection bias, as the scores read it
    bias_leaf: Node | None = None
    obstacle: str | None = None  # why no rule can be applied
    rule: Rule | None = None
    lowered: bool = False  # whether `gemm` is our op


@dataclass
class Context:
    graphs: list[Graph]  # the outermost first
    policy: Policy
    names: Names
    broken: bool = False  # whether the code goes on, unseen, after the outermost graph
    kernel: str = "auto"
    autotune: bool = False
    strict: bool = True  # whether a rule that cannot be placed is an error or a skipped site
    bound: dict[int, tuple[str, Rule | None]] = field(default_factory=dict)  # by id of weight
    found: list[Found] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def stored(self, node: Node | None) -> Tensor | None:
        return self.names.tensors.get(node) if node else None

    def lowered(self, role: str | None = None) -> list[Found]:
        return [f for f in self.found if f.lowered and role in (None, f.site.role)]

    def report(self) -> Report:
        return Report(self.policy, [found.site for found in self.found], self.notes)
