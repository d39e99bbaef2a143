"""cuBLAS with an fp32 result, followed by our own tail: a rival to each generated GEMM."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from fxprecision.kernels import reference
from fxprecision.kernels.gpu import tiles
from fxprecision.kernels.gpu.hardware import Gpu
from fxprecision.kernels.gpu.launch import TritonKernel
from fxprecision.kernels.problem import ALIGNMENT, Named, Problem, Result, round_up
from fxprecision.kernels.tails.base import LIVE_UNIT
from fxprecision.kernels.tails.table import tail_named

_MOST_LOGITS = 1 << 27  # that log-probs hold at one time


def sums_in_fp32(weight: Tensor) -> bool:
    """Whether cuBLAS is there for this weight. A global flag can make it sum fp16 in fp16."""
    lax = weight.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    return weight.is_cuda and not lax


def tail_alone(problem: Problem, gpu: Gpu) -> TritonKernel:
    """Return the kernel that runs the problem's tail on an operand `sums`, fp32 [M, N]."""
    operands = {name: dtype for name, dtype in problem.operands if name != "keep"}
    operands["sums"] = torch.float32
    given = dataclasses.replace(problem, operands=tuple(sorted(operands.items())))
    return TritonKernel(given, tiles.GIVEN, gpu)


class CublasKernel:
    """`torch.mm(out_dtype=float32)`, then the tail in one launch unless there is none to run."""

    tile = tiles.CUBLAS

    def __init__(self, problem: Problem, gpu: Gpu) -> None:
        self.problem, self._x_roundings = problem, problem.spec.x_roundings(problem.x_dtype)
        alone = tiles.is_bare(problem) or problem.has("into")
        self._finish = None if alone else tail_alone(problem, gpu)
        self.name = f"{self.tile}{'' if alone else ', then Triton'}"

    def __call__(self, x: Tensor, weight: Tensor, named: Named) -> Result:
        x = reference.rounded(x, self._x_roundings)
        with torch.autocast(x.device.type, enabled=False):
            if "into" in named:
                return self._added(x, weight, named)
            if self._finish is None:
                return torch.mm(x, weight.T, out_dtype=torch.float32)
            if tail_named(self.problem.tail).sweeps and "keep" not in named:
                return self._by_chunks(self._finish, x, weight, named)
            return self._finished(self._finish, x, weight, named)

    def _added(self, x: Tensor, weight: Tensor, named: Named) -> Tensor:
        """Add the matmul to `into`. Ignored tokens are zeros in x, so they need no skipping."""
        into = named["into"]
        for plane in (named["x_low"], x) if "x_low" in named else (x,):
            torch.addmm(into, plane, weight.T, out_dtype=torch.float32, out=into)
        return into

    def _finished(self, finish: TritonKernel, x: Tensor, weight: Tensor, named: Named) -> Any:
        if (sums := named.get("keep")) is None:  # cuBLAS is slow on rows that are not aligned
            shape = (len(x), round_up(len(weight), ALIGNMENT))
            sums = x.new_empty(shape, dtype=torch.float32)[:, : len(weight)]
        torch.mm(x, weight.T, out_dtype=torch.float32, out=sums)
        return finish(x, weight, {**named, "sums": sums})

    def _by_chunks(self, finish: TritonKernel, x: Tensor, weight: Tensor, named: Named) -> Tensor:
        height, chunks = round_up(max(1, _MOST_LOGITS // len(weight)), LIVE_UNIT), []
        for first in range(0, len(x), height):
            rows, own = slice(first, first + height), dict(named)
            own |= {name: named[name][rows] for name in ("labels", "per_token") if name in named}
            if "live_rows" in named:
                own["live_rows"] = named["live_rows"] - first
            chunks.append(self._finished(finish, x[rows], weight, own))
        return torch.cat(chunks, 1)


GpuKernel = TritonKernel | CublasKernel
