"""Checking a generated kernel against float64 before its first use, on the binary that will run."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fxprecision.ir.spec import Spec
from fxprecision.kernels.gpu import tiles
from fxprecision.kernels.problem import ALIGNMENT, Named, round_up
from fxprecision.kernels.tails.base import Trial
from fxprecision.kernels.tails.table import tail_named


class Disagreement(Exception):
    """A kernel built and ran, but its values are wrong."""


def _fewer(size: int, about: int) -> int:
    """A smaller size that Triton and the main loop cannot tell from `size`."""
    return size if size <= about + 256 else about + size % 256


def _laid_out(values: Tensor, like: Tensor, padded: bool = False) -> Tensor:
    """Copy `values` into strides and an address of the same kinds as those of `like`."""
    inner = int(like.stride(1) == 1 or 1 != like.stride(0) > like.stride(1))
    strides, least = [0, 0], 1
    for axis in (inner, 1 - inner):
        stride = like.stride(axis)
        unit = stride == 1 == least
        strides[axis] = 1 if unit else round_up(least + 1, ALIGNMENT) + stride % ALIGNMENT
        least = strides[axis] * round_up(values.shape[axis], ALIGNMENT if padded else 1)
    offset = like.data_ptr() % ALIGNMENT // like.itemsize
    pool = values.new_zeros(offset + least, dtype=like.dtype)
    return pool.as_strided(values.shape, strides, offset).copy_(values)


def trial_for(kernel: Any, x: Tensor, weight: Tensor, named: Named) -> tuple[Tensor, Tensor, Named]:
    """Return seeded operands that select the same binary as the caller's.

    The caller's own data will not do: it may be all zeros, hold NaN, or be very large.
    """
    problem, generator = kernel.problem, torch.Generator(x.device).manual_seed(0)
    tail = tail_named(problem.tail)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=x.device, dtype=torch.float32)

    m = min(len(x), 2 * max(kernel.tile.m, 8) + len(x) % ALIGNMENT)
    n = len(weight) if tail.routes else _fewer(len(weight), 512)
    k = x.shape[1] if kernel.tile.splits > 1 else _fewer(x.shape[1], 4096)
    trial, padded = Trial(problem.spec, m, n, k, normal), tail.comes_padded(x)
    operands = {name: tail.operands[name].trial(trial).to(t.dtype) for name, t in named.items()}
    if "x_low" in operands:
        operands["x_low"] = _laid_out(operands["x_low"], named["x_low"], padded)
    return _laid_out(normal(m, k), x, padded), _laid_out(normal(n, k) * k**-0.5, weight), operands


def _in_float64(spec: Spec) -> Spec:
    """The same roundings to 16 bits, and none to fp32."""

    def wide(name: str) -> str:
        return "float64" if name == "float32" else name

    routing = spec.routing and dataclasses.replace(
        spec.routing, out_dtype=wide(spec.routing.out_dtype)
    )
    return spec.replace(
        accumulate="float64", out_dtype=wide(spec.out_dtype), routing=routing, batch_invariant=False
    )


def _limit(kernel: Any) -> float:
    spec = kernel.problem.spec
    stored = {spec.out_dtype, *(step.value for step in spec.all_steps() if step.op == "cast")}
    stored |= {spec.routing.out_dtype} if spec.routing else set()
    stored |= {spec.grad_dtype} if kernel.problem.tail == "stats_grad" else set()
    if stored - {"float32", "float64"}:
        return 4e-3
    loose = (
        spec.fp32_terms < 3 or kernel.problem.tail == "stats_grad" or kernel.tile == tiles.VENDOR
    )
    return 4e-5 if loose else 1e-5


def check(kernel: Any, x: Tensor, weight: Tensor, named: Named) -> None:
    """Raise `Disagreement` unless `kernel` is right on a trial like this call."""
    tail = tail_named(kernel.problem.tail)
    x, weight, named = trial_for(kernel, x, weight, named)
    wide = {name: t.double() if t.is_floating_point() else t for name, t in named.items()}
    got = kernel(x, weight, named)
    want = tail.reference(_in_float64(kernel.problem.spec), x, weight, **wide)
    kept = [(named["keep"], wide["keep"])] if "keep" in named else []
    for ours, exact in (*tail.pairs(got, want), *kept):
        ours, exact = ours.double().nan_to_num(), exact.double().nan_to_num()
        error = float((ours - exact).norm() / exact.norm().clamp(min=1e-30))
        if not error <= _limit(kernel):
            raise Disagreement(f"relative error {error:.1e} against float64")
