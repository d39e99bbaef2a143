"""Checking a generated kernel against float64 before its first use, on the binary that will run."""

import dataclasses

import torch
from torch import Tensor

from fxprecision.ir.spec import Spec
from fxprecision.kernels.gpu import tiles
from fxprecision.kernels.gpu.cublas import GpuKernel
from fxprecision.kernels.problem import ALIGNMENT, IN_ROWS, Layout, Named, Problem, round_up
from fxprecision.kernels.tails.base import Trial
from fxprecision.kernels.tails.table import tail_named


class Disagreement(Exception):
    """A kernel built and ran, but its values are wrong."""


def fewer(size: int, about: int) -> int:
    """A smaller size that Triton and the main loop cannot tell from `size`."""
    return size if size <= about + 256 else about + size % 256


def _laid_out(values: Tensor, layout: Layout) -> Tensor:
    """Copy `values` into memory of that layout, with zeros around them."""
    inner = 1 if layout.unit is None else layout.unit
    strides, least = [0, 0], 1
    for axis in (inner, 1 - inner):
        odd = not layout.even[axis]
        strides[axis] = 1 if axis == layout.unit else round_up(least, ALIGNMENT) + odd
        least = strides[axis] * round_up(values.shape[axis], ALIGNMENT)
    offset = int(not layout.aligned)
    return values.new_zeros(offset + least).as_strided(values.shape, strides, offset).copy_(values)


def operands_for(
    problem: Problem, device: torch.device, m: int, n: int, k: int
) -> tuple[Tensor, Tensor, Named]:
    """Return seeded x [m, k], weight [n, k] and named operands, laid out as `problem` says."""
    generator, tail = torch.Generator(device).manual_seed(0), tail_named(problem.tail)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=torch.float32)

    trial = Trial(problem.spec, m, n, k, normal)
    named = {name: tail.operands[name].trial(trial).to(dtype) for name, dtype in problem.operands}
    for name, layout in {"x_low": problem.x_layout, "keep": IN_ROWS, "sums": IN_ROWS}.items():
        if name in named:
            named[name] = _laid_out(named[name], layout)
    x = _laid_out(normal(m, k).to(problem.x_dtype), problem.x_layout)
    return x, _laid_out(normal(n, k).mul_(k**-0.5).to(problem.w_dtype), problem.w_layout), named


def trial_for(kernel: GpuKernel, device: torch.device) -> tuple[Tensor, Tensor, Named]:
    """Return small operands that select the binaries which serve the kernel's problem.

    The caller's own data will not do: it may be all zeros, hold NaN, or be very large.
    """
    problem, tile = kernel.problem, kernel.tile
    whole = tail_named(problem.tail).routes
    if tile == tiles.CUBLAS:  # its error grows with K, and is largest where tiles fill the GPU
        n = problem.n if whole else fewer(problem.n, 2048)
        return operands_for(problem, device, min(problem.m, 2048), n, problem.k)
    m = tile.m + 3 * (problem.m > tile.m)
    k = problem.k if tile.splits > 1 else fewer(problem.k, 4096)
    if problem.sums_tokens():
        k = tile.k * max(tile.splits, tile.flush + 1) + 3
    return operands_for(problem, device, m, problem.n if whole else fewer(problem.n, 512), k)


def _in_float64(spec: Spec) -> Spec:
    """The same roundings to 16 bits, and none to fp32."""

    def wide(name: str) -> str:
        return "float64" if name == "float32" else name

    routing = spec.routing
    routing = routing and dataclasses.replace(routing, out_dtype=wide(routing.out_dtype))
    return spec.replace(
        accumulate="float64", out_dtype=wide(spec.out_dtype), routing=routing, batch_invariant=False
    )


def _limit(kernel: GpuKernel) -> float:
    spec = kernel.problem.spec
    stored = {spec.out_dtype, *(step.value for step in spec.all_steps() if step.op == "cast")}
    stored |= {spec.routing.out_dtype} if spec.routing else set()
    stored |= {spec.grad_dtype} if kernel.problem.tail == "stats_grad" else set()
    if stored - {"float32", "float64"}:
        return 4e-3
    if kernel.problem.tail == "stats_grad":  # two bf16 planes keep 16 bits
        return 4e-5
    if kernel.tile == tiles.CUBLAS:
        return spec.cublas_bound() or 0.0
    return 4e-5 if spec.fp32_terms < 3 else 1e-5


def check(kernel: GpuKernel, device: torch.device) -> None:
    """Raise `Disagreement` unless `kernel` is right on a trial of its problem."""
    tail = tail_named(kernel.problem.tail)
    x, weight, named = trial_for(kernel, device)
    wide = {name: t.double() if t.is_floating_point() else t for name, t in named.items()}
    got = kernel(x, weight, named)
    want = tail.reference(_in_float64(kernel.problem.spec), x, weight, **wide)
    kept = [(named["keep"], wide["keep"])] if "keep" in named else []
    for ours, exact in (*tail.pairs(got, want), *kept):
        ours, exact = ours.double().nan_to_num(), exact.double().nan_to_num()
        error = float((ours - exact).norm() / exact.norm().clamp(min=1e-30))
        if not error <= _limit(kernel):
            raise Disagreement(f"relative error {error:.1e} against float64")
