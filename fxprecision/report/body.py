"""What is known of the body: the record that reports show."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from fxprecision import serialization
from fxprecision.semantics.names import family, shared_name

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
    return [
        first._replace(
            module=shared_name(
                [f.module for f in (first, *rest) if family(f.module) == family(first.module)]
            )
        )
        for first, *rest in alike.values()
    ]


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
        return {
            "kernel": self.kernel,
            "calls": dict(self.calls),
            "findings": findings,
            "tried": self.tried,
        }
