"""Checking a generated kernel against its torch reference before its first use."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxprecision.kernels import reference, softmax_stats
from fxprecision.kernels.gpu.tiles import Problem, Tile


class Disagreement(Exception):
    """A kernel built and ran, but its values are wrong."""


def expected(problem: Problem, *operands: Any) -> Any:
    """Compute `problem` with torch ops alone."""
    spec = problem.spec
    if problem.tail == "stats":
        return softmax_stats.forward_by_tiles(reference.linear, spec, *operands)
    if problem.tail == "stats_grad":
        return softmax_stats.tile_grad(reference.linear, spec, *operands)
    return (reference.route if problem.tail == "route" else reference.linear)(spec, *operands)


def check(kernel: Callable[..., Any], problem: Problem, tile: Tile, operands: tuple) -> None:
    """Raise `Disagreement` unless `kernel` is right on seeded data in the operands' layout.

    The caller's own data will not do: it may be all zeros, or hold NaN.
    """
    x, weight = operands[:2]
    spec = problem.spec.replace(batch_invariant=False)
    generator = torch.Generator(x.device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=x.device, dtype=torch.float32)

    def like(tensor: Tensor, rows: int, scale: float) -> Tensor:
        values = (normal(rows, tensor.shape[1]) * scale).to(tensor.dtype)
        return values if tensor.stride(1) == 1 else values.T.contiguous().T

    m = min(len(x), 2 * max(tile.m, 8) + 1)
    n = len(weight) if len(weight) <= 1024 or spec.routing else 512 + len(weight) % 256
    trial: list[Any] = [like(x, m, 1.0), like(weight, n, x.shape[1] ** -0.5)]
    biases = [problem.bias_dtype, problem.selection_bias_dtype][: 2 if spec.routing else 1]
    trial += [dtype and (normal(n) * 0.1).to(dtype) for dtype in biases]
    if problem.tail.startswith("stats"):
        trial.append(torch.randint(n, (m,), generator=generator, device=x.device))
    if problem.tail == "stats_grad":
        trial.append(normal(m, 5))
    got = kernel(*trial)
    want = expected(dataclasses.replace(problem, spec=spec), *trial)
    steps = (*spec.steps, *(spec.routing.all_steps() if spec.routing else ()))
    stored = [spec.out_dtype, *(step.value for step in steps if step.op == "cast")]
    if spec.routing:
        stored.append(spec.routing.out_dtype)
        agree = (got[1] == want[1]).all(-1)
        # Two right answers may order a near tie differently, in a row or two.
        if (~agree).sum() > (1 if set(stored) == {"float32"} else 2) + m // 16 - (m == 1):
            raise Disagreement(f"other experts in {int((~agree).sum())} of {m} rows")
        got, want = (torch.cat([r[0].double(), r[2].double()], 1)[agree] for r in (got, want))
    limit = 2e-3 if set(stored) != {"float32"} else 4e-5 if spec.role else 1e-5
    got, want = got.double().nan_to_num(), want.double().nan_to_num()
    error = float((got - want).norm() / want.norm().clamp(min=1e-30))
    if not error <= limit:
        raise Disagreement(f"relative error {error:.1e}")
