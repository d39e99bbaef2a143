"""What is known of the body: the record that reports show."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from fxprecision.semantics.names import family, shared_name


class Finding(NamedTuple):
    """An op that gives a token other bits in another batch, and the path of its module."""

    module: str
    op: str
    why: str

    def key(self) -> tuple[str, str]:
        """The same for this op in every layer."""
        return family(self.module), self.op

    def __str__(self) -> str:
        return f"{self.module or 'the model'} is not invariant at {self.op}: {self.why}"


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Join findings that differ only in the numbers of their layers."""
    alike: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        alike.setdefault(finding.key(), []).append(finding)
    return [
        group[0]._replace(module=shared_name([finding.module for finding in group]))
        for group in alike.values()
    ]


@dataclass
class Body:
    """All that is no site, under a policy that has a rule for it.

    Attributes:
        kernel: The family of kernels that runs it.
        calls: How many calls of each row of the op table those kernels take.
        findings: What cannot be made invariant.
    """

    kernel: str = ""
    calls: Counter[str] = field(default_factory=Counter)
    findings: list[Finding] = field(default_factory=list)

    def summary(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in self.calls.items())
        state = "not invariant" if self.findings else "invariant"
        return f"Body: {state}; {counts or 'no calls'} on {self.kernel or 'no kernel'}"

    def to_dict(self) -> dict[str, object]:
        findings = [finding._asdict() for finding in self.findings]
        return {"kernel": self.kernel, "calls": dict(self.calls), "findings": findings}
