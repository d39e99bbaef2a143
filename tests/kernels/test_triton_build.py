"""The generated code, as the GPU compilers see it. These run without the interpreter."""

import json

import pytest

from tests.support.helpers import python

pytest.importorskip("triton")

_ROWS = (
    r"(deepseek-v3/router(-invariant)?/fp32|granite.*/router/bf16"
    r"|gpt-oss.*/(router/bf16|router-backward/fp32/x)"
    r"|gemma.*/(head|log-probs.*|head-backward/x))/M=(1|4096)$"
)


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_kernels_build_within_each_cards_limits(target):
    rows = json.loads(
        python(
            "-m", "benchmarks.kernel_report", "--target", target, "--json", "--only", _ROWS
        ).stdout
    )
    assert len(rows) >= 11
    for row in rows:
        assert (row["spill_bytes"], row["uses_tf32"]) == (0, False), row
        assert row["shared_bytes"] <= row["shared_limit"]
        if row["name"].endswith("M=4096"):
            assert row["mma"] == "wgmma" if target == "sm_90" else row["mma"]


_PTX = """
import re, sys
from benchmarks import kernel_report
from fxprecision.kernels.gpu import source

case = next(c for c in kernel_report.cases() if c.name == "deepseek-v3/head/M=4096")
generate = source.generate
for form in (r"\\g<0>", r"acc += \\1"):
    source.generate = lambda *a: re.sub(r"acc = tl.fma\\((.*), 1.0, acc\\)", form, generate(*a))
    _, tile, binary = next(kernel_report.compiled(case, "sm_90"))
    adds = re.findall(r"\\b(?:fma|add)(?:\\.rn)?\\.f32\\b", binary.asm["ptx"])
    print(len(adds) / (tile.m * tile.n / tile.warps / 32))
"""


def test_partial_sums_leave_the_tensor_core():
    """Each accumulator register gets an fp32 add; written as `+=`, Triton would fold it away."""
    promoted, folded = map(float, python("-c", _PTX).stdout.split())
    assert promoted >= 1
    assert folded == 0


_LAUNCHES = """
import torch
from benchmarks import absent_gpu, kernel_report, launch_cost
from fxprecision.ir.spec import Routing, Spec

def launched(call, *arguments):
    call(*arguments)
    described = lambda a: (a.shape, a.dtype) if isinstance(a, torch.Tensor) else a
    return [(binary, grid, [*map(described, given)]) for binary, grid, given in absent_gpu.launches]

pool, weight, bias = (torch.zeros(n).bfloat16() for n in (8192, (128, 1024), 129))
x = pool[:3072].view(3, 1024)
forms = [
    (x, bias[:128]),
    (pool[:4096].view(4, 1024), bias[:128]),
    (pool[1:3073].view(3, 1024), bias[:128]),
    (pool[:6144].view(3, 2048)[:, ::2], bias[:128]),
    (x, bias[1:]),
]
with absent_gpu.pretending(launch_cost.TARGET):
    spec, operands = Spec(routing=Routing(2)), (x, weight, bias, None)
    kernel = kernel_report.unchecked("route", spec, operands, launch_cost.TARGET)
    binaries = set()
    for x, bias in forms * 2:
        ours = launched(kernel, x, weight, bias, None)
        assert ours == launched(launch_cost.through_the_jit, kernel, x, weight, bias, None)
        binaries.add(tuple(binary for binary, *_ in ours))
print(len(binaries))
"""


def test_a_launch_gets_the_binary_and_arguments_that_the_jit_would_give_it():
    """A new token count shares a binary; a stride or a misaligned operand needs another."""
    assert int(python("-c", _LAUNCHES).stdout) == 4
