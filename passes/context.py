"""What the passes share while they work on one graph."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fxprecision.passes.graph.view import GraphView
from fxprecision.policy.model import Policy, Rule
from fxprecision.report.sites import Body, Site, Suspect
from fxprecision.report.tables import Report
from fxprecision.semantics.matmuls import Gemm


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


class Canonicalised(NamedTuple):
    """A matmul of the model's, and the plain form that stands in for it on trial."""

    old: Node
    new: Node  # what its readers now read
    gemm: Node
    added: list[Node]


@dataclass
class Context:
    view: GraphView
    policy: Policy
    kernel: str = "auto"
    autotune: bool = False
    fuses_on: Callable[[torch.device], bool] = lambda device: False  # see `compiler.fusion`
    strict: bool = True  # whether a rule that cannot be placed is an error or a skipped site
    bound: dict[int, tuple[str, Rule | None]] = field(default_factory=dict)  # by id of weight
    found: list[Found] = field(default_factory=list)
    only: Found | None = None  # the one site that a pass may rewrite, when the runner retries it
    suspects: list[Suspect] = field(default_factory=list)
    dismissed: list[str] = field(default_factory=list)  # weights under `annotate(None)`
    canonicalised: list[Canonicalised] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    body: Body | None = None  # set by `lower_body`, if the policy has a rule for it

    @property
    def graphs(self) -> list[Graph]:
        return self.view.graphs

    def stored(self, node: Node | None) -> Tensor | None:
        return self.view.tensors.get(node) if node else None

    def kept(self, node: Node | None) -> Tensor | None:
        """As `stored`, but what the model holds now: FSDP2 runs on copies, and then frees them."""
        if node and (owners := self.view.owners(node)):
            return getattr(owners[0].module, owners[0].name.rpartition(".")[2], self.stored(node))
        return self.stored(node)

    def at_hand(self) -> list[Found]:
        return self.found if self.only is None else [self.only]

    def lowered(self, role: str | None = None) -> list[Found]:
        return [f for f in self.at_hand() if f.lowered and role in (None, f.site.role)]

    def report(self) -> Report:
        return Report(self.policy, [found.site for found in self.found], self.notes, self.body)
