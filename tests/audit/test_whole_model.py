"""`gap`, and what `compare` says of the whole model."""

import copy
import json

import pytest
import torch

import fxprecision
from fxprecision.audit import metrics, whole_model
from fxprecision.audit.gap import GapReport
from tests.audit.test_audit import TINY, run, tiny
from tests.support.helpers import error

pytest.importorskip("transformers", minversion="5.27")
from tests.support import zoo


def moe():
    return zoo.build("granitemoe", num_local_experts=32)[0]


def dense():
    return zoo.build("llama")[0]


@pytest.mark.parametrize("name", ["granitemoe", "deepseek_v3", "gpt_oss", "gpt2"])
@torch.no_grad()
def test_widening_each_op_gives_the_fp32_models_logits(name):
    model, inputs = zoo.build(name)
    with whole_model.InFloat32():
        got = model(**inputs).logits
    assert error(got, copy.deepcopy(model).float()(**inputs).logits) < 1e-5


@torch.no_grad()
def test_widening_takes_lora_on_experts_and_routers_and_leaves_them_as_they_were():
    peft, (model, inputs) = pytest.importorskip("peft"), zoo.build("qwen3_moe")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    before = model(**inputs).logits
    with whole_model.in_float32(model):
        got = model(**inputs).logits
    assert error(got, copy.deepcopy(model).float()(**inputs).logits) < 1e-5
    assert torch.equal(model(**inputs).logits, before)


@torch.no_grad()
def test_compare_measures_against_the_whole_model_in_fp32():
    model, ids = tiny(), torch.randint(256, (8, 64))
    result = fxprecision.compare(model, (ids,))
    want = copy.deepcopy(model).double()(ids).log_softmax(-1)

    def kl():
        return float((want.exp() * (want - model(ids).double().log_softmax(-1))).sum(-1).mean())

    unchanged, whole = kl(), result.data["whole_model"]
    assert whole["unchanged"]["kl"] == pytest.approx(unchanged, rel=1e-2)
    assert whole["accurate"]["other_experts"]["count"] > 0
    with fxprecision.apply(model, (ids,), policy={"rules": [{"role": "router"}]}):
        share = 1 - kl() / unchanged
    assert result.data["explained_by"]["router"]["share"] == pytest.approx(share, abs=0.02)
    assert "of the whole model's KL" in result.data["verdict"]
    assert "too short to tell" in fxprecision.compare(model, (ids[:1, :8],)).data["verdict"]


def test_a_share_knows_its_interval():
    share, whole = metrics.Share(), torch.ones(400)
    share.add(torch.arange(400.0) % 2, whole)
    assert share.summary()["interval"] == pytest.approx([0.451, 0.549], abs=1e-3)


@torch.no_grad()
def test_gap_agrees_with_a_direct_computation(tmp_path):
    text, page = tmp_path / "text.txt", tmp_path / "gap.html"
    text.write_text("A sampler and a trainer read the same forty-odd bytes.")
    done = run("gap", f"{__name__}:moe", "--text", text, "--json", "--html", page)
    rows = json.loads(done.stdout)["rows"]
    assert [(row["policy"], row["replay"]) for row in rows] == [
        (name, replay) for name in ("unchanged", "accurate") for replay in (False, True)
    ]
    model, ids, cache, each = moe(), torch.tensor([list(text.read_bytes())]), None, []
    for token in ids[:, :-1].split(1, 1):
        output = model(token, cache=cache, use_cache=True)
        cache, each = output.cache, [*each, output.logits]
    sampler = torch.cat(each, 1).double().log_softmax(-1)
    trainer = model(ids[:, :-1], use_cache=False).logits.double().log_softmax(-1)
    gaps = (trainer - sampler).gather(-1, ids[:, 1:, None])
    assert rows[0]["log_prob_gap"]["mean"] == pytest.approx(gaps.abs().mean().item())
    assert rows[0]["importance_ratio"]["max"] == pytest.approx(gaps.max().exp().item())
    assert rows[0]["kl"] == pytest.approx(
        (sampler.exp() * (sampler - trainer)).sum(-1).mean().item()
    )
    kls = (sampler.exp() * (sampler - trainer)).sum(-1).flatten()
    upper = kls.mean() + 1.96 * kls.std() / len(kls) ** 0.5
    assert rows[0]["kl_interval"][1] == pytest.approx(upper.item())
    assert rows[1]["other_experts"]["count"] == rows[3]["other_experts"]["count"] == 0
    assert page.read_text().count("data:image/svg+xml") == 2


def test_gap_on_models_that_it_cannot_replay_or_decode():
    assert "No replay" in run("gap", f"{__name__}:dense", "--tokens", 6).stdout
    done = run("gap", TINY)
    assert (done.exit_code, "KV cache" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("tokens", "high", "verdict"),
    [(15, 0.3, "too short"), (500, 1.1, "too short"), (500, 0.3, "is 20% [10%, 30%] of")],
)
def test_gap_claims_only_what_its_interval_shows(tokens, high, verdict):
    row = {"replay": False, "identical_logits": {"rate": 0}}
    share = {"share": 0.2, "interval": [0.1, high]}
    rows = [row | {"policy": "unchanged", "kl": 1.0}]
    rows.append(row | {"policy": "accurate", "kl": 0.2, "kl_of_unchanged": share})
    assert verdict in GapReport({"tokens": tokens, "rows": rows}).verdict()
