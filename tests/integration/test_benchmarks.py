"""The benchmark code runs and reports. No time is asserted."""

import dataclasses
import functools
import json
import math
import sys

import pytest
import torch

from benchmarks import gpu_check, gpu_tests, ranks, rivals, runner, scans, vllm_speed
from benchmarks.shapes import MOE_MODELS, Router
from tests.support.helpers import BF16, BOUND, error, randn, rewritten


def test_the_gpu_check_on_small_cpu_sizes(tmp_path, monkeypatch, capsys, aten_graphs):
    compile_ = functools.partial(torch.compile, backend="eager")  # for the rivals under Inductor
    monkeypatch.setattr(torch, "compile", compile_)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    pytest.importorskip("transformers")
    command = ["gpu_check", "--output", str(tmp_path / "out")]
    monkeypatch.setattr(sys, "argv", [*command, "--only", "whole_model"])
    assert gpu_check.main() == 0
    assert capsys.readouterr().out.count("passed: ") == 3
    monkeypatch.setattr(sys, "argv", [*command, "--resume", str(tmp_path / "out.json")])
    assert gpu_check.main() == 0
    results = json.loads((tmp_path / "out.json").read_text())
    rest = len(gpu_tests.ANY_DEVICE) + len(gpu_check.cpu_jobs())
    assert capsys.readouterr().out.count("passed: ") == rest == len(results["done"]) - 3
    assert results["rows"][0]["work"] == "whole model, eager"
    assert len({row["work"] for row in results["rows"]}) == 19
    assert {target["status"] for target in results["targets"]} == {"not run"}
    assert all(row["rivals"]["fxprecision"]["error"] < BOUND for row in results["rows"][3:8])
    assert "| router, small" in (tmp_path / "out.md").read_text()

    assert {row["rivals"]["fxprecision"]["kernel"] for row in results["rows"]} == {"C++"}

    results["rows"].append({**results["rows"][0], "work": "whole model, graphed"})
    in_vllm = dict.fromkeys((vllm_speed.STOCK, "fxprecision"))
    results["rows"].append({**results["rows"][0], "work": "a token", "rivals": in_vllm})
    layer = ranks.MODELS["Qwen3-32B"] | {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    across = runner.Results([ranks.TARGET], "cpu", tmp_path / "ranks")
    across.collect("two ranks", ranks.measure("small", layer, 2, "cpu", [0], 1), math.inf)
    results["rows"] += across.data["rows"]
    assert across.conclude() == 0 and results["rows"][-1]["rivals"]["fxprecision"]["bytes_a_token"]

    def statuses(ours):
        """With every rival at 1, and our figures at `ours`, on rows of every size."""
        rows = [{**row, "tokens": tokens} for row in results["rows"] for tokens in (4, 4096)]
        for row in rows:
            names = [*row["rivals"], "mm(out_dtype=)", rivals.FUSED_TOP_K, scans.KERNEL]
            levels = {name: ours if name.startswith("fxprecision") else 1 for name in names}
            if "fxprecision, batch-invariant" in levels:
                levels["fxprecision, batch-invariant"] = ours * max(1, ours)
            figures = ("wall_us", "peak_bytes", "error")
            row["rivals"] = {
                k: dict.fromkeys(figures, v) | {"kernel": ""} for k, v in levels.items()
            }
            row["memory_floor_us"] = 1
        return {runner.judge(target, rows)["status"] for target in gpu_check.TARGETS}

    assert (statuses(1e-9), statuses(10)) == ({"met"}, {"missed"})


def test_a_target_is_missed_if_any_row_misses():
    rows = [{"work": "w", "model": "m", "weight": "bf16", "tokens": tokens} for tokens in (1, 4)]
    target = runner.Target("t", runner.rows_of("w"), lambda row: row["tokens"], least=2)
    assert [runner.judge(target, some)["status"] for some in (rows, rows[1:], [])] == [
        "missed",
        "met",
        "not run",
    ]


@pytest.mark.parametrize("model", MOE_MODELS, ids=lambda model: model.name)
def test_the_kernel_report_describes_the_routing_that_the_passes_find(model, op_calls):
    rewritten(Router(model, BF16, "cpu"), randn(2, model.hidden))
    found, stated = op_calls[0].spec, model.routing()
    ahead = tuple(step for step in found.steps if step.op != "bias")
    assert (ahead + found.routing.choice, found.routing.final) == (stated.choice, stated.final)
    assert (found.routing.groups, found.routing.top_k) == (stated.groups, stated.top_k)


@pytest.mark.usefixtures("with_cublas")
def test_the_rival_of_cublas_and_one_top_k_kernel_routes_as_the_model_does(triton_device):
    model = dataclasses.replace(MOE_MODELS[0], hidden=64, experts=32)
    router, x = Router(model, BF16, triton_device), randn(3, 64, device=triton_device)
    got, want = rivals.cublas_then_top_k(router, x)(), router(x, "float64")
    assert torch.equal(got[1].sort().values, want[1].sort().values)
    assert error(got[0].sort().values, want[0].sort().values) < BOUND


@pytest.mark.gpu
@pytest.mark.parametrize("test", gpu_tests.ANY_DEVICE + gpu_tests.CUDA_ONLY)
def test_on_the_gpu(test):
    gpu_tests.run(test, "cuda")
