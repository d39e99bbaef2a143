"""Choosing kernels: the first-use check, fallbacks, tuning, and the CPU build."""

import platform

import pytest
import torch

import fxprecision
from fxprecision.errors import KernelWarning
from fxprecision.ir.spec import Spec, Step
from fxprecision.kernels import dispatch
from fxprecision.kernels.cpu import build
from fxprecision.kernels.gpu import source, tiles, tuning
from tests.kernels import test_kernels
from tests.kernels.test_kernels import operands
from tests.support.helpers import BF16, BOUND, FP16, FP32, error, exact, python

pytestmark = test_kernels.pytestmark


@pytest.fixture(autouse=True)
def _no_kernels_yet(monkeypatch):
    monkeypatch.setattr(dispatch, "_kernels", {})
    monkeypatch.setattr(dispatch, "_warned", set())


@pytest.mark.parametrize(
    "fault", [("z = tl.sum(acc, 1)", "z = 1.001 * tl.sum(acc, 1)"), ("tl.sum", "tl.nothing")]
)
def test_a_wrong_or_unbuildable_kernel_warns_once_and_the_values_stay_right(
    monkeypatch, triton_device, fault
):
    generate = source.generate
    monkeypatch.setattr(source, "generate", lambda *a: generate(*a).replace(*fault))
    with pytest.warns(KernelWarning, match="cannot be used") as caught:
        for tokens in (1, 3):
            x, weight = operands(tokens, 5, 40, triton_device)
            assert error(fxprecision.linear(x, weight, kernel="triton"), exact(x, weight)) < BOUND
    assert sum(warning.category is KernelWarning for warning in caught) == 1


def test_triton_on_a_cpu_is_an_error(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="needs CUDA tensors"):
        fxprecision.linear(*operands(1, 5, 40, "cpu"), kernel="triton")


def test_tuning_runs_once_a_bucket_and_rebuilds_a_damaged_cache(
    monkeypatch, tmp_path, triton_device
):
    monkeypatch.setenv("FXPRECISION_CACHE_DIR", str(tmp_path))
    timed, tune = [], tuning.tune
    monkeypatch.setattr(tuning, "tune", lambda *a: timed.append(len(a[2])) or tune(*a))

    def call(tokens):
        dispatch._kernels.clear()  # as in a new process
        x, weight = operands(tokens, 6, 64, triton_device)
        got = dispatch.linear(Spec(kernel="triton", autotune=True), x, weight, None)
        assert error(got, exact(x, weight)) < BOUND

    call(5)
    call(7)
    assert len(timed) == 1
    assert timed[0] > 1
    for damage in (b"\xff{", b'{"family": "dot", "m": 3}'):
        next(tmp_path.glob("tile-*.json")).write_bytes(damage)
        call(5)
    call(5)
    assert len(timed) == 3


def test_the_default_choice_of_kernel():
    def choice(tokens, n=151936, **fields):
        x, weight = (torch.empty(rows, 2048, dtype=BF16, device="meta") for rows in (tokens, n))
        problem = dispatch.problem_of("store", Spec(**fields), x, weight, None)
        return tiles.candidates(problem, tiles.CARDS["sm_90"])

    assert choice(4096, role="lm_head")[0] == tiles.VENDOR
    assert choice(64, role="lm_head")[-1] == tiles.VENDOR
    assert choice(4096, role="lm_head", steps=(Step("tanh"),))[0] != tiles.VENDOR
    assert tiles.VENDOR not in choice(4096, role="lm_head", batch_invariant=True) + choice(
        4096, role="router"
    )
    routers = [choice(tokens, 128)[0] for tokens in (1, 64, 16384)]
    assert [(t.family, t.splits > 1) for t in routers] == [
        ("fma", False),
        ("dot", True),
        ("dot", False),
    ]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 targets")
@pytest.mark.parametrize("target", ["-march=x86-64", "-march=x86-64-v3"])
def test_the_cpu_kernel_on_narrower_vectors(monkeypatch, target):
    monkeypatch.setattr(build, "TARGET", target)
    on_cpu = ("auto", "cpu")
    for dtypes in ((BF16, BF16), (FP32, BF16), (FP16, FP16)):
        test_kernels.test_linear_on_seeded_random_shapes(on_cpu, dtypes)
    test_kernels.test_route(on_cpu, "odd-groups", 19, 96, BF16)
    test_kernels.test_ties_go_to_the_lowest_id_and_nan_ranks_first(on_cpu, 1)
    every_half = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(FP16)[:, None]
    x = torch.tensor([[1.0], [1 + 2**-11], [0.37]])
    got = fxprecision.linear(x, every_half, out_dtype=FP16)
    torch.testing.assert_close(
        got, (x * every_half.float().T).half(), rtol=0, atol=0, equal_nan=True
    )


_PLAIN = """
import sys, torch, fxprecision
sys.modules["triton"] = None
ones = torch.ones(2, 300, dtype=torch.bfloat16)
print(fxprecision.linear(ones, ones * 1.0078125)[0, 0].item())
"""


def test_no_triton_no_compiler_and_a_damaged_library(tmp_path):
    env = {"FXPRECISION_CACHE_DIR": str(tmp_path)}
    runs = [python("-c", _PLAIN, env=env)]
    (library,) = tmp_path.glob("*.so")
    library.write_bytes(library.read_bytes()[:5000])
    runs += [
        python("-c", _PLAIN, env=env),
        python("-c", _PLAIN, env={**env, "CXX": "no-such-compiler"}),
    ]
    assert [float(run.stdout) for run in runs] == [302.34375] * 3
    assert ["KernelWarning" in run.stderr for run in runs] == [False, False, True]
