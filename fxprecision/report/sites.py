"""What is known of each router and head, and of the body: the records that reports show."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import sympy

from fxprecision import serialization
from fxprecision.semantics.names import family, shared_name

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


RANDOM = "it draws random numbers; turn dropout off, as disable_dropout=True does in a TRL config"


@serialization.stored
class Finding(NamedTuple):
    """An op that gives a token other bits in another batch, and the path of its module."""

    module: str
    op: str
    why: str

    def key(self) -> tuple[str, str]:
        """The same for this op in every layer, and for all of a model's dropout."""
        return ("", RANDOM) if self.why == RANDOM else (family(self.module), self.op)

    def __str__(self) -> str:
        return f"{self.module or 'the model'} is not invariant at {self.op}: {self.why}"


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Join findings that differ only in the numbers of their layers."""
    alike: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        alike.setdefault(finding.key(), []).append(finding)
    joined = []
    for first, *rest in alike.values():
        paths = [f.module for f in (first, *rest) if family(f.module) == family(first.module)]
        joined.append(first._replace(module=shared_name(paths)))
    return joined


@dataclass
class Body:
    """All that is no site, under a policy that has a rule for it.

    Attributes:
        kernel: The family of kernels that runs it.
        calls: How many calls of each row of the op table those kernels take.
        findings: What cannot be made invariant.
        tried: Whether decoding and a padded batch were compared with a lone pass. Without that,
            only each op is known to be invariant.
    """

    kernel: str = ""
    calls: Counter[str] = field(default_factory=Counter)
    findings: list[Finding] = field(default_factory=list)
    tried: bool = False

    def summary(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in self.calls.items())
        state = "invariant" if self.tried else "invariant ops, but not tried as a whole"
        state = "not invariant" if self.findings else state if self.calls else "not under its rule"
        return f"Body: {state}; {counts or 'no calls'} on {self.kernel or 'no kernel'}"

    def to_dict(self) -> dict[str, object]:
        findings = [finding._asdict() for finding in self.findings]
        return vars(self) | {"calls": dict(self.calls), "findings": findings}
