"""What every lowering of an ATen op is given, and how it declines a call."""

from typing import NamedTuple

import torch

from fxprecision._torch.dispatcher import OpOverload
from fxprecision.kernels.body.reference import Reference

Dtype = torch.dtype | None  # an argument that a call may leave out


class Job(NamedTuple):
    op: OpOverload  # the overload that was called
    kernels: Reference
    ordered: bool  # whether a matmul may be summing over keys


class Malformed(Exception):
    """The operands do not fit together. torch's own op then runs, to raise its own error."""


def require(condition: object) -> None:
    if not condition:
        raise Malformed
