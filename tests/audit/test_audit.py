"""`compare`, and the commands that read a policy."""

import gc
import json
import re

import pytest
import torch
from typer.testing import CliRunner

import fxprecision
from fxprecision.audit import comparison, loading, measurement, metrics, weightless
from fxprecision.cli import app
from tests.support.helpers import BF16, TinyMoE, exact, python, randn, router, slow, tokens

TINY, FEW = "tests.audit.test_audit:tiny", ("--tokens", 512)


def tiny():
    torch.manual_seed(0)
    print("noise on stdout")
    return TinyMoE(experts=64, vocabulary=256)


def stored_wide():
    model = tiny().float()
    model.lm_head.weight.data.normal_()
    return model, (tokens(8, 32),)


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


@torch.no_grad()
def test_compare_agrees_with_a_direct_float64_computation():
    model, ids = tiny(), torch.randint(256, (20, 64))  # more than one block of logits
    seen = {}
    sites = [layer.gate for layer in model.layers] + [model.lm_head]
    hooks = [
        m.register_forward_hook(lambda m, args, out: seen.update({m: (args[0], out)}))
        for m in sites
    ]
    model(ids)
    for hook in hooks:
        hook.remove()
    result = fxprecision.compare(model, (ids,))
    data = json.loads(result.to_json())

    wrong = []
    for gate, site in zip(sites[:2], data["sites"], strict=False):
        x, logits = seen[gate]
        top = exact(x, gate.weight).softmax(-1).topk(3)
        wrong.append(
            (
                logits.softmax(-1).topk(2).indices.sort().values
                != top.indices[..., :2].sort().values
            ).any(-1)
        )
        assert site["policies"]["unchanged"]["wrong_experts"]["count"] == wrong[-1].sum() > 0
        assert site["policies"]["accurate"]["wrong_experts"]["count"] == 0
        margins = top.values[..., 1] - top.values[..., 2]
        assert site["margin"]["median"] == pytest.approx(margins.median().item(), rel=0.025)
    rate = data["summary"]["unchanged"]["wrong_in_any_layer"]
    assert rate["count"] == (wrong[0] | wrong[1]).sum()
    assert rate["interval"][0] < rate["rate"] < rate["interval"][1]

    x, logits = seen[model.lm_head]
    got, want = logits.double().log_softmax(-1), exact(x, model.lm_head.weight).log_softmax(-1)
    labels = torch.cat([ids[:, 1:], want[:, -1:].argmax(-1)], 1)[..., None]
    errors, head = (got - want).gather(-1, labels).abs(), data["summary"]["unchanged"]["head"]
    assert head["log_prob_error"]["mean"] == pytest.approx(errors.mean().item())
    assert head["log_prob_error"]["max"] == pytest.approx(errors.max().item())
    assert head["log_prob_error"]["p99"] == pytest.approx(errors.quantile(0.99).item(), rel=0.05)
    assert head["kl"] == pytest.approx((want.exp() * (want - got)).sum(-1).mean().item())
    assert head["changed_tokens"]["count"] == (got.argmax(-1) != want.argmax(-1)).sum()
    perplexity = (-got.gather(-1, labels)[:, :-1].mean()).exp().item()
    assert data["end_to_end"]["unchanged"]["perplexity"] == pytest.approx(perplexity)
    assert data["summary"]["accurate"]["head"]["log_prob_error"]["max"] < 1e-5
    assert "Under accurate that falls to none" in str(result)
    assert "layers.0.gate" not in str(result)
    assert "layers.0.gate" in result.text(layers=True)
    assert model(ids).dtype == BF16


def test_ties_are_counted_apart():
    weight = randn(2, 32).repeat(20, 1)
    data = fxprecision.compare(router(weight), (randn(200, 32),), policies=["accurate"]).data
    counts = [result["ties"]["count"] for result in data["sites"][0]["policies"].values()]
    assert any(counts)
    assert data["summary"]["accurate"]["wrong_in_any_layer"]["count"] == 0


def test_compare_leaves_a_binding_in_place():
    model, ids = tiny(), tokens()
    handle = fxprecision.apply(model, (ids,), policy="native-lm-head")
    before = model(ids)
    fxprecision.compare(model, (ids,))
    assert torch.equal(model(ids), before)
    handle.remove()
    assert model(ids).dtype == BF16


def test_earlier_windows_leave_no_graphs_behind():
    measured = measurement.Measurement(tiny(), comparison.named("accurate"), end_to_end=True)
    counts = []
    gc.disable()  # left to itself, it runs too seldom beside a large model
    try:
        for _ in range(3):
            measured.add(loading.of_inputs(((tokens(1, 8),), {})))
            counts.append(sum(type(each) is torch.fx.Graph for each in gc.get_objects()))
    finally:
        gc.enable()
    assert counts[2] <= counts[0]


def test_wilson_interval():
    assert metrics.Rate(10, 100).summary()["interval"] == pytest.approx([0.0552, 0.1744], abs=1e-4)


def test_compare_keeps_stdout_clean_and_users_text_as_text(tmp_path):
    pytest.importorskip("matplotlib")
    text, page, named = tmp_path / "t.txt", tmp_path / "r.html", tmp_path / "$<i>.yaml"
    text.write_text("".join(f"<script>{chr(i)}\r\n" for i in range(33, 300)), encoding="utf-16")
    named.write_text("rules: [{role: router}]")
    done = run(
        "compare",
        TINY,
        "--text",
        text,
        "--tokens",
        2000,
        "--json",
        "--html",
        page,
        "--policy",
        named,
    )
    assert json.loads(done.stdout)["tokens"] == 2000
    html = page.read_text()
    assert html.count("data:image/svg+xml") == 3
    assert "<mark>" in html
    assert not re.search(r"<script|<i>|https?://", html)


def test_tune_follows_its_budget_and_never_overwrites(tmp_path):
    path = tmp_path / "policy.yaml"
    assert run("tune", TINY, "--output", path, "--max-log-prob-error", 1e-5).exit_code == 0
    assert fxprecision.Policy.load(path) == fxprecision.Policy.load("accurate")
    strict = path.read_text()
    assert "held-out" in strict
    loose = ("tune", TINY, "--output", path, "--max-wrong-experts", 0.5, "--max-log-prob-error", 1)
    assert (run(*loose).exit_code, path.read_text()) == (2, strict)
    assert run(*loose, "--force", *FEW).exit_code == 0
    assert {rule.output_dtype for rule in fxprecision.Policy.load(path).rules} == {("bfloat16",)}


def test_tune_notices_an_fp32_weight_that_fits_bf16(tmp_path):
    path = tmp_path / "policy.yaml"
    run("tune", "tests.audit.test_audit:stored_wide", "--output", path, "--max-wrong-experts", 0)
    assert "fits bf16" in path.read_text()
    rules = fxprecision.Policy.load(path).rules
    assert {rule.role: rule.weight_dtype for rule in rules} == {
        "router": "bfloat16",
        "lm_head": "keep",
    }


@pytest.fixture
def zoo():
    pytest.importorskip("transformers", minversion="5.27")
    from tests.support import zoo

    return zoo


@pytest.mark.parametrize("name", ["deepseek_v3", "dbrx", slow("jetmoe")])
def test_explain_needs_no_weights(zoo, tmp_path, monkeypatch, name):
    model, _ = zoo.build(name)
    model.config.save_pretrained(tmp_path)
    monkeypatch.setattr(weightless, "_SMALL_MODEL", 0)
    monkeypatch.setattr(weightless, "_SMALL_TENSOR", 10_000)
    sites = json.loads(run("explain", tmp_path, "--json").stdout)["sites"]
    truth = zoo.truth(model)
    assert sorted(site["weight"] for site in sites) == sorted(truth["router"] + truth["lm_head"])
    assert {site["status"] for site in sites} == {"applied"}


def test_check(zoo, tmp_path):
    model, _ = zoo.build("minimax_m2", num_hidden_layers=1)
    model.save_pretrained(tmp_path / "clean")
    block = model.model.layers[0].mlp
    block.e_score_correction_bias = block.e_score_correction_bias.float()
    model.save_pretrained(tmp_path / "mixed")
    policy = tmp_path / "p.yaml"
    assert run("check", tmp_path / "clean", "--policy", "accurate").exit_code == 0
    policy.write_text("rules:\n  - {role: router, targets: [model.layers.*.gait]}")
    done = run("check", tmp_path / "mixed", "--policy", policy, "--json")
    first, second = json.loads(done.stdout)["findings"]
    assert done.exit_code == 1
    assert re.search(r"p\.yaml:2: targets .* match no router", first)
    assert re.search("e_score_correction_bias is float32 in the checkpoint", second)
    policy.write_text("rules:\n  - rol: router")
    done = run("check", tmp_path / "clean", "--policy", policy)
    assert (done.exit_code, "did you mean 'role'" in done.stdout) == (1, True)


def test_remote_code_needs_the_flag(zoo, tmp_path):
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "--trust-remote-code" in run("explain", tmp_path).stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["explain", "./nowhere"], "no model folder"),
        (["explain", "nothing:here"], "No module named 'nothing'"),
        (["explain", "builtins:dict"], "must return a torch.nn.Module"),
        (["check", TINY, "--policy", "nowhere.yaml"], "no policy file"),
        (["compare", TINY, "--text", "nowhere.txt"], "cannot read nowhere.txt"),
        (["compare", TINY, "--text", "empty.txt"], "is empty"),
        (["compare", TINY, "--text", "latin.txt"], "neither UTF-8"),
        (["compare", TINY, "--html", "nowhere/r.html"], "cannot write"),
        (["compare", TINY, "--html", "r.html"], "'report' extra"),
    ],
)
def test_bad_use_gets_one_line(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(__import__("sys").modules, "matplotlib", None)
    (tmp_path / "empty.txt").write_text(" \n")
    (tmp_path / "latin.txt").write_bytes(b"caf\xe9 noir")
    done = run(*arguments)
    assert (done.exit_code, done.stdout) == (2, "")
    assert cause in done.stderr.splitlines()[-1]


def test_help_imports_no_torch():
    done = python("-X", "importtime", "-m", "fxprecision", "compare", "--help")
    assert "--trust-remote-code" in done.stdout
    assert " torch" not in done.stderr
