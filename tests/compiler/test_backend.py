"""Options, reports, dumps and `InductorPass`."""

import json

import pytest
import torch

import fxprecision
from fxprecision._torch import compilation
from fxprecision.passes import lower, runner
from tests.support.helpers import BF16, FP32, Site, TinyMoE, compiled, head, policy, randn, tokens


def test_the_public_names():
    assert all(getattr(fxprecision, name) for name in fxprecision.__all__)
    assert set(fxprecision.__all__) == set(fxprecision._MODULES)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"mode": "reduce-overhead"}, {"triton.cudagraphs": True}),
        (
            {"options": {"mode": "reduce-overhead", "epilogue-fusion": False}},
            {"triton.cudagraphs": True, "epilogue_fusion": False},
        ),
        ({"mode": "max-autotune-no-cudagraphs"}, {"max_autotune": True}),
    ],
)
def test_mode_and_options_reach_inductor(monkeypatch, op_calls, arguments, expected):
    seen = []
    monkeypatch.setattr(
        compilation, "compile_with_inductor", lambda m, _, patches: seen.append(patches) or m
    )
    model, x = torch.compile(head(randn(40, 32)), backend="fxprecision", **arguments), randn(3, 32)
    fxprecision.verify(model, (x,))
    assert seen[0].items() >= expected.items()
    assert op_calls[0].spec.autotune == ("max_autotune" in expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"polcy": "accurate"}, "did you mean 'policy'"),
        ({"kernel": "cuda"}, "unknown kernel"),
        ({"mode": "fastest"}, "fastest"),
        ({"policy": "missing.yaml"}, "no policy file"),
    ],
)
def test_bad_options_are_errors(options, cause):
    with pytest.raises(Exception, match=cause):
        compiled(head(randn(40, 32)), **options)(randn(3, 32))


def test_the_environment_names_the_policy_and_the_dump(monkeypatch, tmp_path):
    monkeypatch.setenv("FXPRECISION_POLICY", "glm-4.5")
    monkeypatch.setenv("FXPRECISION_DUMP", str(tmp_path))
    assert compiled(head(randn(40, 32)))(randn(3, 32)).dtype == BF16
    assert fxprecision.Policy.load(next(tmp_path.glob("*/policy.yaml"))) == fxprecision.Policy.load(
        "glm-4.5"
    )


def test_a_dump_holds_every_stage(tmp_path):
    compiled(head(randn(40, 32), lambda m, x: m.lm_head(x).float() / 6), dump=tmp_path)(
        randn(3, 32)
    )
    (folder,) = tmp_path.iterdir()
    assert folder.name.startswith("rank0_graph")
    names = [each.__name__ for each in runner.PASSES]
    for i, name in enumerate((n for n in names if n not in ("open_calls", "lower_body")), 1):
        compile((folder / f"{i:02d}_{name}.py").read_text(), "dump", "exec")
    assert "fxprecision.linear" in (folder / "05_apply_policy.diff").read_text()
    assert "device.divide(z, 6.0)" in (folder / "triton_lm_head.weight_M64.py").read_text()
    assert json.loads((folder / "report.json").read_text())["sites"][0]["fused"] == ["div(6.0)"]


def test_a_dump_is_written_on_failure_too(tmp_path, monkeypatch):
    monkeypatch.setattr(lower, "_describe", lambda *_: 1 / 0)
    with pytest.raises(Exception, match="ZeroDivisionError"):
        compiled(head(randn(40, 32)), dump=tmp_path)(randn(3, 32))
    (folder,) = tmp_path.iterdir()
    assert "ZeroDivisionError" in (folder / "error.txt").read_text()
    assert {"11_lower.py", "report.json", "policy.yaml"} <= {path.name for path in folder.iterdir()}


def test_explain_reports_builds_no_kernel_and_leaves_no_trace(monkeypatch):
    from fxprecision.kernels import dispatch

    monkeypatch.setattr(dispatch, "_kernels", {})
    model, ids = TinyMoE(layers=3), tokens()
    model.register_buffer("steps", torch.zeros(()))
    model.register_forward_hook(lambda module, _, out: out + module.steps.add_(1) * torch.rand(()))
    state = torch.get_rng_state()
    report = fxprecision.explain(model, (ids,), policy=policy())
    assert not dispatch._kernels
    assert model.steps == 0
    assert torch.equal(torch.get_rng_state(), state)
    *routers, last = json.loads(report.to_json())["sites"]
    assert all(model.get_parameter(site["weight"]) is not None for site in routers)
    assert (last["role"], last["status"], last["reason"]) == (
        "lm_head",
        "skipped",
        "no rule matches",
    )
    first = routers[0]
    assert (first["before"]["logits"], first["after"]["logits"]) == ("bfloat16", "float32")
    assert (first["flops"], first["kernel"]) == ("512*M", "C++")
    assert "logits to bfloat16" in first["roundings_removed"]
    assert "layers.{0-2}.gate.weight" in str(report)


def test_explain_does_not_use_up_the_recompile_limit():
    model = head(randn(40, 32))
    for rows in range(1, 10):
        assert fxprecision.explain(model, (randn(*[2] * rows, 32),)).sites[0].status == "applied"
    assert compiled(model)(randn(3, 32)).dtype == FP32


def test_missing_inputs_are_named():
    with pytest.raises(ValueError, match="TinyMoE needs example inputs"):
        fxprecision.explain(TinyMoE())


def test_inductor_pass_and_its_cache_key():
    def under(name, source):
        torch.compiler.reset()
        model = Site(name, randn(40, 32), lambda m, x: next(m.children())(x))
        options = {"pre_grad_custom_pass": fxprecision.InductorPass(source)}
        with torch.no_grad():
            return torch.compile(model, options=options)(randn(3, 32)).dtype

    assert under("lm_head", "accurate") == FP32
    assert under("lm_head", "glm-4.5") == BF16
    assert under("value", "accurate") == BF16  # the same graph, but no head
    uuids = [fxprecision.InductorPass(name).uuid() for name in ("accurate", "accurate", "glm-4.5")]
    assert uuids[0] == uuids[1] != uuids[2]
