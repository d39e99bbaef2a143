"""One kind of call: all that decides which kernel serves it, and which binary."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fxprecision.ir import dtypes
from fxprecision.ir.spec import Spec

Named = Mapping[str, Tensor]  # a call's operands beside x and the weight
ALIGNMENT = 16  # Triton builds another binary where a number or an address is no multiple of it


def power_of_two(n: int) -> int:
    return 1 << max(0, n - 1).bit_length()


def round_up(n: int, unit: int) -> int:
    return -(-n // unit) * unit


def bucket(tokens: int) -> int:
    """Token counts that share a kernel."""
    return min(power_of_two(tokens), 16384)


class Layout(NamedTuple):
    """What Triton's JIT can see of a matrix in memory."""

    unit: int | None  # the axis whose stride is 1
    even: tuple[bool, bool]  # whether each stride is a multiple of `ALIGNMENT`
    aligned: bool

    @classmethod
    def of(cls, matrix: Tensor) -> "Layout":
        row, step = matrix.stride()
        even = (row % ALIGNMENT == 0, step % ALIGNMENT == 0)
        unit = 1 if step == 1 else 0 if row == 1 else None
        return cls(unit, even, matrix.data_ptr() % ALIGNMENT == 0)

    def in_rows(self) -> bool:
        """Whether every row is contiguous and starts on a boundary."""
        return self == (1, (True, False), True)


@dataclass(frozen=True)
class Problem:
    """A call without its exact token count. `tail` names what happens to the finished logits."""

    spec: Spec
    tail: str
    m: int  # a bucket of token counts
    n: int
    k: int  # a bucket too where x is transposed, since K counts tokens there
    whole_k: int  # a power of two that is known to divide K
    x_dtype: torch.dtype
    w_dtype: torch.dtype
    x_layout: Layout
    w_layout: Layout
    operands: tuple[tuple[str, torch.dtype], ...] = ()

    @classmethod
    def of(cls, tail: str, spec: Spec, x: Tensor, weight: Tensor, named: Named) -> "Problem":
        operands = tuple(sorted((name, tensor.dtype) for name, tensor in named.items()))
        return cls(
            spec, tail, *sizes(x, weight), x.dtype, weight.dtype, *layouts(x, weight), operands
        )

    def has(self, operand: str) -> bool:
        return any(name == operand for name, _ in self.operands)

    def operand_dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        """The dtypes that hold x and the weight once the spec has rounded them."""
        x = [self.x_dtype, *self.spec.x_roundings(self.x_dtype)][-1]
        return x, [self.w_dtype, *self.spec.w_roundings(self.w_dtype)][-1]

    def terms(self) -> tuple[int, int]:
        """Into how many bf16 terms a kernel splits each operand. Like ones are multiplied whole."""
        x, w = self.operand_dtypes()
        if x == w in dtypes.HALVES or not self.on_tensor_cores():
            return 1, 1
        count = {torch.bfloat16: 1, torch.float16: 2, torch.float32: self.spec.fp32_terms}
        return count[x], count[w]

    def on_tensor_cores(self) -> bool:
        """Two exact fp32 operands would take nine products there, and take IEEE arithmetic."""
        return self.spec.fp32_terms < 3 or any(d in dtypes.HALVES for d in self.operand_dtypes())

    def lanes_for_experts(self) -> int:
        """The tile width that holds every expert, each group padded to a power of two."""
        groups = self.spec.routing.groups if self.spec.routing else 1
        return power_of_two(groups) * power_of_two(self.n // groups)


def sizes(x: Tensor, weight: Tensor) -> tuple[int, int, int, int]:
    """`Problem`'s m, n, k and whole_k."""
    (m, k), n = x.shape, weight.shape[0]
    if x.stride(1) != 1 and weight.stride(1) != 1:
        return bucket(m), n, power_of_two(k), min(k & -k, 128)
    return bucket(m), n, k, k & -k


def layouts(x: Tensor, weight: Tensor) -> tuple[Layout, Layout]:
    return Layout.of(x), Layout.of(weight)
