"""The tails that write their tile: as logits, or added to a gradient."""

from typing import ClassVar

import torch
from torch import Tensor

from fxprecision.ir import dtypes
from fxprecision.ir.spec import Spec
from fxprecision.kernels import reference
from fxprecision.kernels.problem import Named, Problem
from fxprecision.kernels.tails import base
from fxprecision.kernels.tails.base import CHUNK, LIVE, Fragment, Operand, Tail


def store_line(problem: Problem) -> str:
    return f"tl.store(OUT + rows * N + cols, z.to(tl.{problem.spec.out_dtype}), mask=live & real)"


class Store(Tail):
    """Returns the logits."""

    name = "store"

    def allocate(self, spec: Spec, x: Tensor, n: int) -> dict[str, Tensor]:
        return {"out": x.new_empty((x.shape[0], n), dtype=dtypes.BY_NAME[spec.out_dtype])}

    def result(self, spec: Spec, results: dict[str, Tensor], named: Named, n: int) -> Tensor:
        return results["out"]

    def reference(self, spec: Spec, x: Tensor, weight: Tensor, **named: Tensor) -> Tensor:
        bias = named.pop("bias", None)

        def compute(x: Tensor, per_token: Tensor | None = None) -> Tensor:
            return reference.logits(spec, reference.matmul(x, weight, spec), bias, per_token)

        if spec.batch_invariant and len(x) > 1:
            return torch.cat(base.row_by_row(compute, x, named))
        return compute(x, **named)

    def fragment(self, problem: Problem) -> Fragment:
        loads, body, *_ = base.logits_fragment(problem)
        return Fragment(loads, [*body, store_line(problem)])


class Accumulate(Tail):
    """Adds the matmul to `into`, and returns that: a backward GEMM on one block of a loss.

    x is a gradient from `StatsGrad`. Where that split it, `x_low` is its second bf16 plane, laid
    out as x is. The tokens that count lie along x's rows or, for a weight's gradient, along K.
    """

    name, of_a_loss = "accumulate", True
    operands: ClassVar = {
        "into": Operand(lambda spec, m, n, k: (m, n), lambda t: t.normal(t.m, t.n)),
        "x_low": Operand(lambda spec, m, n, k: (m, k), lambda t: t.normal(t.m, t.k) / 256),
        "live_rows": LIVE,
        "live_depth": LIVE,
    }
    required = ("into",)

    def check_operands(self, spec: Spec, x: Tensor, weight: Tensor, named: Named) -> None:
        super().check_operands(spec, x, weight, named)
        into = named["into"]
        if not into.is_contiguous() or into.dtype != dtypes.BY_NAME[spec.out_dtype]:
            raise ValueError(f"a matmul is added only to a contiguous {spec.out_dtype} tensor")
        if named.get("x_low", x).stride() != x.stride():
            raise ValueError("the two planes of a gradient must have the same strides")

    def allocate(self, spec: Spec, x: Tensor, n: int) -> dict[str, Tensor]:
        return {}

    def result(self, spec: Spec, results: dict[str, Tensor], named: Named, n: int) -> Tensor:
        return named["into"]

    def reference(self, spec: Spec, x: Tensor, weight: Tensor, **named: Tensor) -> Tensor:
        if "x_low" in named:
            x = x.float() + named["x_low"]
        if "live_depth" in named:  # a kernel may have left the rest unwritten
            x = x.where(torch.arange(x.shape[1], device=x.device) < named["live_depth"], 0.0)
        return named["into"].add_(reference.matmul(x, weight, spec))

    def fragment(self, problem: Problem) -> Fragment:
        body = [
            "into = INTO + rows * N + cols",
            "tl.store(into, tl.load(into, mask=live & real) + z, mask=live & real)",
        ]
        return Fragment([], body)

    def most_tokens(self, problem: Problem) -> int:
        return CHUNK

    def comes_padded(self, x: Tensor) -> bool:
        return x.dtype in dtypes.HALVES  # only a Triton kernel makes such planes
