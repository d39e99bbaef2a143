"""The generated code, as the GPU compilers see it. These run without the interpreter."""

import json

import pytest

from tests.support.helpers import python, slow

pytest.importorskip("triton")

_TARGETS = ("sm_90", "sm_80", "sm_100", "gfx942")
_NARROW = r"(deepseek-v3/router/fp32|gemma.*/loss)/M=(1|4096)$"
_WIDE = (
    r"(deepseek-v3/router(-invariant)?/fp32|granite.*/router/bf16"
    r"|gpt-oss.*/(router/bf16|router-backward/fp32/x)"
    r"|gemma.*/(head|log-probs.*|loss|loss-backward/fp32/.*|head-backward/x))/M=(1|4096)$"
)


@pytest.mark.parametrize(
    ("target", "sample"),
    [
        *((target, "narrow") for target in _TARGETS),
        *(slow(target, "wide") for target in _TARGETS),
    ],
)
def test_kernels_build_within_each_gpus_limits(target, sample):
    wanted, least = {"wide": (_WIDE, 11), "narrow": (_NARROW, 4)}[sample]
    report = python(
        "-m", "benchmarks.kernel_report", "--target", target, "--json", "--only", wanted
    )
    rows = json.loads(report.stdout)
    assert len(rows) >= least
    for row in rows:
        assert (row["spill_bytes"], row["uses_tf32"]) == (0, False), row
        assert row["shared_bytes"] <= row["shared_limit"]
        if row["name"].endswith("M=4096") and row["tile"] != "one row":
            assert row["mma"] == "wgmma" if target == "sm_90" else row["mma"]


@pytest.mark.parametrize("target", ["sm_90", slow("sm_80"), slow("sm_100")])
def test_the_bodys_kernels_build_without_spills(target):
    kinds = (
        r"(grouped|attention-(packed|paged|masked|packed-backward)|ordered|softmax|mean|layer-norm)"
    )
    wanted = rf"^body/qwen3-30b/((linear|{kinds}/bf16)/M=4096|attention-(packed|paged)/bf16/M=1)$"
    report = python(
        "-m", "benchmarks.kernel_report", "--target", target, "--json", "--only", wanted
    )
    every = json.loads(report.stdout)
    assert [r["name"] for r in every if r["spill_bytes"] or r["uses_tf32"]] == []
    assert [r["name"] for r in every if r["float_sums"] and "backward" not in r["name"]] == []
    on_tensor_cores = {row["name"].split("/")[2] for row in every if row["mma"]}
    attention = {f"attention-{kind}" for kind in ("packed", "paged", "masked", "packed-backward")}
    assert on_tensor_cores == {"linear", "grouped", *attention}
    names = {part for row in every for part in row["name"].split("/")}
    assert {"ordered", "softmax", "mean", "layer-norm", "join"} <= names


@pytest.mark.parametrize("target", ["sm_90", slow("sm_80"), slow("sm_100")])
def test_a_scan_builds_without_spills_and_decodes_on_the_binaries_of_prefill(target):
    options = "--target", target, "--only", r"^body/(qwen3.5-35b|mamba)/scan(/bf16|-backward)/"
    every = json.loads(python("-m", "benchmarks.kernel_report", "--json", *options).stdout)
    assert [r["name"] for r in every if r["spill_bytes"] or r["uses_tf32"]] == []
    decoding, prefill = (
        [r["binary"] for r in every if f"/scan/bf16/M={m}" in r["name"]] for m in (1, 4096)
    )
    assert len(decoding) == 4 and decoding == prefill
    assert {r["name"].rpartition("/")[2] for r in every if r["mma"]} == {"carry", "edges"}


def test_what_the_sm_90_machine_code_shows():
    wanted = (
        r"(deepseek-v3/(router/bf16|log-probs)/M=(1|4096)$"
        r"|granite.*/(head-backward|loss-backward/fp32)/weight/M=4096"
        r"|mixtral/router-backward/bf16/weight/M=4096)"
    )
    report = python("-m", "benchmarks.kernel_report", "--json", "--only", wanted).stdout
    rows = {row["name"]: row for row in json.loads(report)}
    for name in ("deepseek-v3/router/bf16/M=4096", "deepseek-v3/log-probs/M=4096"):
        assert rows[name]["wgmma_in_flight"] is True
    decode = [rows[f"deepseek-v3/router/bf16/M=1{part}"] for part in ("", "/finish")]
    assert [(row["launches"], row["dependent_launch"]) for row in decode] == [(2, True)] * 2
    gradients = [row for name, row in rows.items() if name.endswith("/weight/M=4096")]
    assert [row["copy_bits"] for row in gradients] == [[128]] * 3


_SASS = """
import dataclasses
from benchmarks import binaries, kernel_report
from fxprecision.kernels.gpu import tiles

cases, candidates = {c.name: c for c in kernel_report.cases()}, tiles.candidates
for name, flush in (("head", 4), ("head", 0), ("router-gemm/fp32", 0)):
    ours = lambda *a: (tile for tile in candidates(*a) if tile != tiles.CUBLAS)
    tiles.candidates = lambda *a: [dataclasses.replace(next(ours(*a)), flush=flush)]
    _, tile, binary = next(kernel_report.compiled(cases[f"deepseek-v3/{name}/M=4096"], "sm_90"))
    loop = binaries.main_loop(binaries.sass(binary))
    adds = sum(text.startswith(("FADD", "FFMA")) for text in loop)
    adds -= 3 * tile.n * tile.k / tile.warps / 32 * ("fp32" in name)  # the split's own
    print(adds / (tile.m * tile.n / tile.warps / 32))
"""


def test_partial_sums_leave_the_tensor_core():
    """Each accumulator register gets a true fp32 add inside the loop, unless the flush is off."""
    flushed, never, split = map(float, python("-c", _SASS).stdout.split())
    assert (flushed, never, split) == (1, 0, 1)


_LAUNCHES = """
import torch
from benchmarks import absent_gpu, kernel_report, launch_cost
from fxprecision.ir.spec import Routing, Spec
from fxprecision.kernels.gpu import hardware, selfcheck

def launched(call, *arguments):
    absent_gpu.launches.clear()
    call(*arguments)
    described = lambda a: (a.shape, a.dtype) if isinstance(a, torch.Tensor) else a
    return [(binary, grid, [*map(described, given)]) for binary, grid, given in absent_gpu.launches]

pool, weight, bias = (torch.zeros(n).bfloat16() for n in (8192, (128, 1024), 129))
x, routed, grad = pool[:3072].view(3, 1024), Spec(routing=Routing(2)), torch.zeros(700, 1001)
backward, hidden = Spec().backward((), "bfloat16"), torch.zeros(1001, 48).bfloat16()
labels = lambda m: {"labels": torch.arange(m), "keep": torch.zeros(m, 128)}
forms = [
    ("route", routed, x, weight, {"bias": bias[:128]}),
    ("route", routed, pool[:4096].view(4, 1024), weight, {"bias": bias[:128]}),
    ("route", routed, x, weight, {"bias": bias[1:]}),
    ("route", routed, pool[1:3073].view(3, 1024), weight, {"bias": bias[:128]}),
    ("route", routed, pool[:6144].view(3, 2048)[:, ::2], weight, {"bias": bias[:128]}),
    ("route", routed, x, torch.zeros(128, 1027).bfloat16()[:, 3:], {"bias": bias[:128]}),
    ("store", backward, grad, hidden.T, {}),
    *(("store", backward, grad[:m].T, hidden[:m].T, {}) for m in (700, 640)),
    *(("stats", Spec(), pool[:m * 1024].view(m, 1024), weight, labels(m)) for m in (1, 5)),
]
with absent_gpu.pretending(launch_cost.TARGET):
    binaries = set()
    for tail, spec, *operands in forms:
        case = kernel_report.Case("", tail, spec, *operands)
        kernel = kernel_report.unchecked(case, hardware.GPUS[launch_cost.TARGET])
        ours = launched(kernel, *operands)
        assert ours == launched(kernel, *operands)
        assert ours == launched(launch_cost.through_the_jit, kernel, *operands)
        tried = launched(kernel, *selfcheck.trial_for(kernel, x.device))
        assert [each[0] for each in tried] == [each[0] for each in ours], operands[0].stride()
        binaries.add(tuple(binary for binary, *_ in ours))
    for n in (528, 2048):  # one kernel and equal strides, but each call has its own grid
        operands = (pool[:448].view(4, 112)[:, :100], torch.zeros(n, 112).bfloat16()[:, :100], {})
        case = kernel_report.Case("", "store", Spec(batch_invariant=True), *operands)
        kernel = kernel if n == 2048 else kernel_report.unchecked(case, hardware.GPUS["sm_90"])
        assert launched(kernel, *operands)[0][1][0] * kernel.tile.n >= n
print(len(binaries))
"""


def test_a_launch_and_its_trial_get_the_binary_that_the_jit_would_give_them():
    """Token counts and the layouts of x share a binary; a misaligned weight needs another."""
    assert int(python("-c", _LAUNCHES).stdout) == 5
