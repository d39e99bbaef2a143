"""What is known of one router or head: the record that reports show."""

from dataclasses import dataclass, field
from typing import NamedTuple

import sympy

from fxprecision import serialization

NO_RULE = "no rule matches"
NO_GRAPH = "it reaches no compiled graph; fxprecision.apply covers it"
SPLIT = "its selection lies outside its graph; fxprecision.apply covers it"
TOKENS = sympy.Symbol("M", positive=True, integer=True)


class Suspect(NamedTuple):
    """A GEMM that looks like a router or a head, but is no site."""

    role: str
    weight: str
    why: str
    source: str | None = None

    def __str__(self) -> str:
        kind, where = self.role.removeprefix("lm_"), f" ({self.source})" if self.source else ""
        return (
            f"{self.weight}: left alone{where}. It may be a {kind}, but {self.why}; "
            f'annotate("{self.role}") makes it a site, and annotate(None) or a rule\'s `ignore` '
            "dismisses it"
        )


@dataclass
class Site:
    """One router or head. `before` and `after` give the dtypes of input, weight and logits."""

    role: str
    weight: str
    module: str
    evidence: list[str]
    shape: tuple[int, int]  # outputs, hidden size
    before: dict[str, str]
    rule: str | None = None
    status: str = "skipped"
    reason: str | None = NO_RULE
    after: dict[str, str] = field(default_factory=dict)
    selection_bias: str | None = None
    casts_removed: list[str] = field(default_factory=list)  # exact: no value changes
    roundings_removed: list[str] = field(default_factory=list)
    roundings_added: list[str] = field(default_factory=list)
    fused: list[str] = field(default_factory=list)
    op: str | None = None
    kernel: str | None = None
    flops: sympy.Expr | None = None  # for each call, in the token count M
    bytes: sympy.Expr | None = None
    notes: list[str] = field(default_factory=list)
    source: str | None = None  # the user's line

    def __post_init__(self) -> None:
        if isinstance(self.flops, str):  # as stored, so that no file depends on sympy's classes
            self.flops, self.bytes = sympy.sympify([self.flops, self.bytes], {"M": TOKENS})

    def __reduce__(self) -> serialization.Reduced:
        costs = {} if self.flops is None else {"flops": str(self.flops), "bytes": str(self.bytes)}
        return serialization.stored_as("site_report", **vars(self) | costs)

    def skip(self, reason: str) -> None:
        self.status, self.reason = "skipped", reason
