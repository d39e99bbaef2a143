"""The host's work in one GPU call, from the op down to Triton's launcher. Needs no GPU.

The tensors are the CPU's, so CUDA's allocator and the driver's own launch are not counted.
"""

import functools
import os
from typing import Any
from unittest import mock

import torch

import fxprecision
from benchmarks import kernel_report
from benchmarks.shapes import MOE_MODELS
from fxprecision.ir.spec import Spec
from fxprecision.kernels import dispatch, timing
from fxprecision.kernels.gpu import launch
from fxprecision.kernels.gpu.hardware import GPUS

TARGET = "sm_90"


def through_the_jit(kernel: launch.TritonKernel, *operands: Any) -> None:
    """Launch as `kernel[grid](...)` does."""
    for each in kernel.prepare(*operands)[0]:
        each.through_the_jit()


@torch.no_grad()
def main() -> None:
    os.environ.pop("TRITON_INTERPRET", None)
    from benchmarks import absent_gpu

    model = MOE_MODELS[0]
    x, weight = (torch.zeros(n, model.hidden, dtype=torch.bfloat16) for n in (1, model.experts))
    calls = {
        "linear": lambda: fxprecision.linear(x, weight, kernel="triton"),
        "route": lambda: fxprecision.route(x, weight, model.top_k, kernel="triton"),
    }
    chosen = []

    def choose(tail: str, spec: Spec, *operands: Any) -> tuple[Any, bool]:
        case = kernel_report.Case("", tail, spec, *operands)
        chosen.append((kernel_report.unchecked(case, GPUS[TARGET]), operands))
        return chosen[-1][0], True

    with absent_gpu.pretending(TARGET), mock.patch.object(dispatch, "_choose", choose):
        for name, call in calls.items():
            call()
            kernel, operands = chosen[-1]
            runs: dict[str, timing.Run] = {
                "the whole call": call,
                "its launches": functools.partial(kernel, *operands),
                "the same through the JIT": functools.partial(through_the_jit, kernel, *operands),
            }
            times = timing.wall_times(runs, "cpu", 1.0)
            print(f"{name}: " + "; ".join(f"{part} {us:.0f} us" for part, us in times.items()))


if __name__ == "__main__":
    main()
