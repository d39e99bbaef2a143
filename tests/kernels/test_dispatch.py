"""Choosing kernels: the first-use check, fallbacks, tuning, and the CPU build."""

import dataclasses
import json
import math

import pytest
import torch

import fxprecision
from benchmarks import gpu_check, gpu_tests, kernel_report, runner
from benchmarks.contests import Contest
from benchmarks.shapes import MODELS
from fxprecision.errors import KernelWarning
from fxprecision.ir.spec import Spec
from fxprecision.ir.steps import Step
from fxprecision.kernels import dispatch, timing
from fxprecision.kernels.gpu import hardware, source, tiles, tuning
from fxprecision.kernels.problem import Problem
from tests.kernels.test_kernels import operands
from tests.support.helpers import BF16, BOUND, ROOT, error, exact, python, slow


@pytest.fixture(autouse=True)
def _no_kernels_yet(monkeypatch):
    monkeypatch.setattr(dispatch, "_kernels", {})
    monkeypatch.setattr(dispatch, "_warned", set())


def break_kernels(monkeypatch, old, new):
    generate = source.generate
    monkeypatch.setattr(source, "generate", lambda *a: generate(*a).replace(old, new))


@pytest.mark.parametrize("fault", ["z = 1.001 * loops.", "z = tl.nothing + loops."])
def test_each_broken_kernel_warns_once_and_the_values_stay_right(monkeypatch, triton_device, fault):
    break_kernels(monkeypatch, "z = loops.", fault)
    with (
        pytest.warns(KernelWarning, match="cannot be used") as caught,
        dispatch.observed() as served,
    ):
        for n in (5, 5, 7):
            x, weight = operands(1, n, 40, triton_device)
            assert error(fxprecision.linear(x, weight, kernel="triton"), exact(x, weight)) < BOUND
    assert sum(warning.category is KernelWarning for warning in caught) == 2
    assert [call.kernel.startswith("torch ops (") for call in served] == [True] * 3


@pytest.mark.filterwarnings("ignore::fxprecision.errors.KernelWarning")
def test_a_broken_kernel_fails_the_gpu_tests_and_its_benchmark_row(monkeypatch, triton_device):
    x, weight = operands(2, 5, 40, triton_device)

    def ours(device=None):
        return fxprecision.linear(x, weight, kernel="triton")

    def row():
        runs = {"fxprecision": ours, "fails": lambda: 1 / 0, "bf16": lambda: x @ weight.T}
        contest = Contest("head", MODELS[0], 2, "bf16", runs, capturable=False)
        return runner.measure(contest, triton_device, {"bytes_per_us": 1, "flops_per_us": 1}, 0)

    target = runner.Target("any speed", runner.rows_of("head"), runner.gain_over("bf16"), 0)
    gpu_tests.run(ours, triton_device)
    sound = row()
    assert sound["rivals"]["fxprecision"]["kernel"].startswith("Triton, fma")
    assert (list(sound["failed"]), runner.judge(target, [sound])["status"]) == (["fails"], "met")
    dispatch._kernels.clear()
    break_kernels(monkeypatch, "z = loops.", "z = 1.001 * loops.")
    for _ in range(2):  # the second time there is no warning to go by
        with pytest.raises(AssertionError, match="fell back to torch ops"):
            gpu_tests.run(ours, triton_device)
        assert "fell back" in row()["failed"]["fxprecision"]
        assert runner.judge(target, [sound, row()])["status"] == "failed"


def test_every_public_call_runs_on_generated_kernels_forward_and_backward(triton_device):
    x, weight = (t.requires_grad_() for t in operands(20, 300, 128, triton_device))
    labels = torch.randint(300, (20,), device=triton_device)
    with dispatch.observed() as served:
        for result in (
            fxprecision.linear(x, weight, kernel="triton"),
            fxprecision.route(x, weight, 2, kernel="triton")[0],
            fxprecision.log_probs(x, weight, labels, kernel="triton"),
            fxprecision.log_probs(x, weight, labels, temperature=0.1, kernel="triton"),
        ):
            result.sum().backward()
    assert {call.kernel.split(",")[0] for call in served} == {"Triton"}
    assert {call.tail for call in served} == {"store", "route", "stats", "stats_grad", "accumulate"}


_SMALL = dataclasses.replace(MODELS[0], hidden=80, vocabulary=147, experts=32, softcap=9.0)


@pytest.mark.parametrize("tokens", [1, slow(64)])
def test_every_kind_of_row_in_the_kernel_report_passes_its_check(triton_device, tokens):
    def real(tensor):
        zeros = torch.zeros(1 << 15, dtype=tensor.dtype, device=triton_device)
        return zeros.as_strided(tensor.shape, tensor.stride())

    cases = list(kernel_report.cases_of(_SMALL, tokens, trained=tokens > 1))
    with dispatch.observed() as served:
        for case in cases:
            named = {name: real(tensor) for name, tensor in case.named.items()}
            text = case.spec.replace(kernel="triton").encode()
            dispatch.run(case.tail, text, real(case.x), real(case.weight), **named)
    assert [call.kernel.split(",")[0] for call in served] == ["Triton"] * len(cases)


def test_a_gpu_below_sm_80_takes_torch_ops_with_the_reason(monkeypatch, triton_device):
    monkeypatch.setattr(hardware, "gpu_of", lambda _: hardware.Gpu("sm_75", 40, 65536))
    x, weight = operands(3, 5, 40, triton_device)
    with pytest.warns(KernelWarning, match="sm_75 has no bf16 matrix instructions"):
        assert error(fxprecision.linear(x, weight, kernel="triton"), exact(x, weight)) < BOUND


def test_new_temperatures_share_a_kernel_and_new_scales_fill_no_table_for_ever(monkeypatch):
    (x, weight), labels = operands(2, 16, 32, "cpu"), torch.arange(2)
    for temperature in (0.5, 0.6, torch.tensor([0.7, 0.8])):
        fxprecision.log_probs(x, weight, labels, temperature=temperature)
    assert len(dispatch._kernels) == 1
    monkeypatch.setattr(dispatch, "_LIMIT", 8)
    for step in range(20):
        fxprecision.linear(x, weight, scale=1 + step / 8)
    assert len(dispatch._kernels) == 8


def test_triton_on_a_cpu_is_an_error(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="needs CUDA tensors"):
        fxprecision.linear(*operands(1, 5, 40, "cpu"), kernel="triton")


@pytest.fixture
def slowest_first(monkeypatch, tmp_path):
    """A clock under which the cost model's last choice wins, and an empty cache."""
    monkeypatch.setenv("FXPRECISION_CACHE_DIR", str(tmp_path))
    timed = []

    def times(runs, *_):
        timed.append(list(runs))
        return {key: 100.0 - i for i, key in enumerate(runs)}

    monkeypatch.setattr(timing, "device_times", times)
    return timed


def tile_of(x, weight, **fields):
    dispatch._kernels.clear()  # as in a new process
    with dispatch.observed() as served:
        got = dispatch.run("store", Spec(kernel="triton", **fields).encode(), x, weight)
    assert error(got, exact(x, weight)) < BOUND
    return served[0].kernel.removeprefix("Triton, ")


def test_tuning_runs_once_a_bucket_and_every_route_uses_it(slowest_first, tmp_path, triton_device):
    x, weight = operands(7, 6, 64, triton_device)
    default, tuned = tile_of(x, weight), tile_of(x[:5], weight, autotune=True)
    assert tuned == str(slowest_first[0][-1]) != default
    assert {tile_of(x, weight, autotune=True), tile_of(x, weight, role="router")} == {tuned}
    assert len(slowest_first) == 1
    (table,) = tmp_path.glob("tiles-*.json")
    good = table.read_bytes()
    for damage in (b"\xff{", b"[]", good.replace(b'"family"', b'"kind"')):
        table.write_bytes(damage)
        assert tile_of(x, weight) == default
    table.write_bytes(good)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "_GENERATIONS", ("later",))
        assert tile_of(x, weight) == default


def test_ranks_get_the_same_bits_from_any_timing_and_a_shipped_table_serves_them(
    slowest_first, monkeypatch, tmp_path, triton_device
):
    x, weight = operands(7, 6, 300, triton_device)
    before = fxprecision.linear(x, weight, kernel="triton")
    tuned = tile_of(x, weight, autotune=True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert tile_of(x, weight) != tuned
    assert torch.equal(fxprecision.linear(x, weight, kernel="triton"), before)
    tuning.own_table(x.device).rename(tmp_path / tuning.table_name(x.device))
    monkeypatch.setattr(tuning, "SHIPPED", tmp_path)
    assert tile_of(x, weight) == tuned


@pytest.mark.parametrize("generation", [b"8285d8cf9b6e", b"292e46b57da9"], ids=["0.2.0", "0.3.0"])
def test_released_tiles_still_serve(
    generation, slowest_first, monkeypatch, tmp_path, triton_device
):
    stored = (ROOT / "tests/released/0.2.0/tiles-interpreter.json").read_bytes()
    stored = stored.replace(b"8285d8cf9b6e", generation)  # the releases differ in nothing else
    monkeypatch.setattr(hardware, "gpu_of", lambda _: hardware.INTERPRETER)
    few, more = operands(7, 6, 64, triton_device), operands(40, 70, 256, triton_device)
    defaults = [tile_of(*few), tile_of(*more)]
    tuning.own_table(few[0].device).write_bytes(stored)
    tile_of(*operands(2, 6, 64, triton_device), autotune=True)  # writes the table again
    assert [tile_of(*few), tile_of(*more)] == ["dot 16x64x128", "dot 32x64x128"] != defaults
    assert json.loads(stored).items() < json.loads(next(tmp_path.iterdir()).read_text()).items()


def test_the_gpu_check_writes_a_table(slowest_first, tmp_path, triton_device):
    gpu_check.tune([_SMALL], (1,), triton_device, tmp_path / "out/gpu_check", math.inf)
    (table,) = (tmp_path / "out").iterdir()
    assert {key.split()[0] for key in json.loads(table.read_text())} >= {"store", "route"}


def test_the_default_choice_of_kernel():
    def choice(tokens, n=151936, **fields):
        x, weight = (torch.empty(rows, 2048, dtype=BF16, device="meta") for rows in (tokens, n))
        problem = Problem.of("store", Spec(**fields), x, weight, {})
        return tiles.candidates(problem, hardware.GPUS["sm_90"])

    assert choice(4096, role="lm_head")[0] == tiles.CUBLAS
    assert choice(64, role="lm_head")[-1] == tiles.CUBLAS
    assert choice(4096, role="lm_head", steps=(Step("tanh"),))[0] != tiles.CUBLAS
    assert tiles.CUBLAS not in choice(4096, role="lm_head", batch_invariant=True)
    assert choice(4, 128, role="router")[-1] == choice(4096, 128)[-1] == tiles.CUBLAS
    routers = [choice(tokens, 128)[0] for tokens in (1, 64, 16384)]
    assert [(t.family, t.splits > 1) for t in routers] == [
        ("fma", False),
        ("dot", True),
        ("dot", False),
    ]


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
