"""The tails of a loss on the CPU: a tile of sums from the GEMM, then one pass over its rows."""

import struct
from typing import Any

import torch
from torch import Tensor

from fxprecision.ir.spec import Spec
from fxprecision.ir.steps import Step
from fxprecision.kernels.cpu.launch import Gemm, addresses, contiguous
from fxprecision.kernels.problem import Named
from fxprecision.kernels.tails.stats import Stats, StatsGrad, tiles_of

_PER_ROW = ("per_token", "labels", "states")


def _words(*values: int) -> bytes:
    return struct.pack(f"{len(values)}Q", *values)


class Softmax:
    """The tails stats and stats_grad, for one spec and one set of operand dtypes."""

    name, tails = "C++", (Stats.name, StatsGrad.name)

    def __init__(self, tail: str, spec: Spec, x: Tensor, weight: Tensor, named: Named) -> None:
        self._spec, self._gradient = spec, tail == StatsGrad.name
        self._gemm = Gemm(spec.raw(), x, weight, {})
        rounding = () if spec.out_dtype == "float32" else (Step("cast", spec.out_dtype),)
        self._epilogue = Gemm(spec.replace(steps=(*spec.steps, *rounding)), x, weight, named)

    def __call__(self, x: Tensor, weight: Tensor, named: Named) -> Any:
        if not self._gradient:
            return self._stats(x, weight, named)
        sums = named["sums"] if "sums" in named else self._matmul(x, weight)
        return StatsGrad().of_sums(self._grad, self._spec, sums, named)

    def _matmul(self, x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None or out.is_contiguous():
            return self._gemm(x, weight, {}, out)
        return out.copy_(self._gemm(x, weight, {}))

    def _stats(self, x: Tensor, weight: Tensor, named: Named) -> Tensor:
        states = x.new_zeros((len(x), 4), dtype=torch.float64)  # `Running` in softmax.h
        states[:, 0] = torch.finfo(torch.float32).min
        held = contiguous({k: v for k, v in named.items() if k != "keep"} | {"states": states})
        for rows, span, sums in tiles_of(self._matmul, x, weight, named.get("keep")):
            own = {name: held[name][rows] for name in _PER_ROW if name in held}
            pointers = (sums.data_ptr(), *addresses(held, ("bias",)), *addresses(own, _PER_ROW))
            sizes = (*sums.shape, sums.stride(0), span.start, torch.get_num_threads())
            self._gemm.library.fxprecision_fold(_words(self._epilogue.plan, *pointers, *sizes))
        out = x.new_empty((4, len(x)), dtype=torch.float32)
        call = _words(states.data_ptr(), out.data_ptr(), len(x), self._spec.entropy)
        self._gemm.library.fxprecision_stats(call)
        return out

    def _grad(self, logits: Tensor, labels: Tensor, factors: Tensor) -> Tensor:
        logits, labels, factors = logits.contiguous(), labels.contiguous(), factors.contiguous()
        pointers = (logits.data_ptr(), labels.data_ptr(), factors.data_ptr())
        self._gemm.library.fxprecision_logit_grad(
            _words(*pointers, *logits.shape, torch.get_num_threads())
        )
        return logits
