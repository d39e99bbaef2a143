"""What every lowering of an ATen op is given, and how it declines a call."""

from typing import Any, NamedTuple

from fxprecision.kernels.body.reference import Reference


class Job(NamedTuple):
    op: Any  # the overload that was called
    kernels: Reference
    ordered: bool  # whether a matmul may be summing over keys


class Malformed(Exception):
    """The operands do not fit together. torch's own op then runs, to raise its own error."""


def require(condition: object) -> None:
    if not condition:
        raise Malformed
