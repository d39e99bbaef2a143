"""One kind of call: all that decides which kernel serves it, and which binary."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fxprecision.ir import dtypes
from fxprecision.ir.spec import Spec

Result = Tensor | tuple[Tensor, ...]  # by the tail
Named = Mapping[str, Tensor]  # a call's operands beside x and the weight
ALIGNMENT = 16  # Triton builds another binary where a number or an address is no multiple of it
LAST_BUCKET = 16384  # serves every larger token count too


def power_of_two(n: int) -> int:
    return 1 << max(0, n - 1).bit_length()


def round_up(n: int, unit: int) -> int:
    return -(-n // unit) * unit


def bucket(tokens: int) -> int:
    """Return the power of two under which a token count is tuned and given a kernel."""
    return min(power_of_two(tokens), LAST_BUCKET)


def buckets(most: int = LAST_BUCKET) -> list[int]:
    """Return the buckets of all token counts from 1 to `most`."""
    return [1 << i for i in range(bucket(most).bit_length())]


Geometry = tuple[int, int, int, "Layout", "Layout"]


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


# Contiguous rows, or columns, that each start on a boundary. A launch brings activations and
# gradients into one of these two, so that their strides never call for another binary.
IN_ROWS, IN_COLUMNS = Layout(1, (True, False), True), Layout(0, (False, True), True)


@dataclass(frozen=True)
class Problem:
    """A call of `x [M, K] @ weight [N, K].T`, without its exact token count.

    `tail` names what happens to the sums. Tokens lie along M, or along K in the GEMM of a weight's
    gradient. Either way a site has one problem for each of `buckets()`, and no more.
    """

    spec: Spec
    tail: str
    m: int  # a bucket
    n: int
    k: int  # a bucket too if `sums_tokens()`
    x_dtype: torch.dtype
    w_dtype: torch.dtype
    x_layout: Layout
    w_layout: Layout
    operands: tuple[tuple[str, torch.dtype], ...] = ()

    @classmethod
    def of(cls, tail: str, spec: Spec, x: Tensor, weight: Tensor, named: Named) -> "Problem":
        operands = tuple(sorted((name, tensor.dtype) for name, tensor in named.items()))
        m, n, k, *layouts = geometry(spec, x, weight)
        return cls(spec, tail, m, n, k, x.dtype, weight.dtype, *layouts, operands)  # type: ignore[call-arg, arg-type]

    def geometry(self) -> Geometry:
        return self.m, self.n, self.k, self.x_layout, self.w_layout

    def sums_tokens(self) -> bool:
        """Whether K counts tokens, so that a kernel may assume nothing about it."""
        return self.x_layout == IN_COLUMNS

    def tokens(self) -> int:
        return self.k if self.sums_tokens() else self.m

    def with_tokens(self, count: int) -> "Problem":
        """Return the same site's problem for another bucket."""
        if self.sums_tokens():
            return dataclasses.replace(self, k=count)
        return dataclasses.replace(self, m=count)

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
        """Whether tensor cores serve. Two exact fp32 operands would need nine products there."""
        return self.spec.fp32_terms < 3 or any(d in dtypes.HALVES for d in self.operand_dtypes())

    def lanes_for_experts(self) -> int:
        """The tile width that holds every expert, each group padded to a power of two."""
        groups = self.spec.routing.groups if self.spec.routing else 1
        return power_of_two(groups) * power_of_two(self.n // groups)


def with_plain_rows(matrix: Tensor) -> Tensor:
    """Return [tokens, columns] with contiguous rows, by which `geometry` finds the tokens."""
    return matrix if matrix.stride(1) == 1 and matrix.stride(0) else matrix.contiguous()


def geometry(spec: Spec, x: Tensor, weight: Tensor) -> Geometry:
    """Return a call's `Problem.m`, `n`, `k`, `x_layout` and `w_layout`."""
    (m, k), n = x.shape, weight.shape[0]
    if spec.is_backward() and x.stride(1) != 1 and weight.stride(1) != 1:
        return bucket(m), n, bucket(k), IN_COLUMNS, IN_COLUMNS
    return bucket(m), n, k, IN_ROWS, Layout.of(weight)


class Kernel(Protocol):
    """Runs one tail and one spec on x [M, K] and a weight [N, K]."""

    name: str

    def __call__(self, x: Tensor, weight: Tensor, named: Named) -> Result: ...
