"""The commands judge the model that is there, and never call something broken right."""

import json

import pytest
import torch

import fxprecision
from fxprecision.audit import loading, metrics
from fxprecision.errors import InputError
from tests.audit.test_audit import run, zoo  # noqa: F401
from tests.support.helpers import TinyMoE, tokens


@pytest.mark.parametrize("where", ["lm_head.weight", "layers.1.gate.weight", "embed.weight"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_model_that_is_not_finite_cannot_be_compared(where, value):
    model = TinyMoE()
    model.get_parameter(where).data[:, 0] = value
    with pytest.raises(InputError, match="not finite"):
        fxprecision.compare(model, (tokens(),))


def test_nan_on_one_side_is_the_largest_error():
    errors, want = metrics.LogitErrors(), torch.randn(4, 9)
    want[:, 0] = 9  # where argmax also puts a NaN
    assert errors.add(want.index_fill(0, torch.tensor(2), torch.nan), want, None).tolist() == [
        False, False, True, False
    ]  # fmt: skip
    assert errors.summary()["log_prob_error"]["max"] > 1e9 < errors.summary()["kl"] * 4


def test_a_body_rule_that_matches_nothing(zoo, tmp_path):  # noqa: F811
    model = zoo.build("llama", num_hidden_layers=1)[0]
    model.save_pretrained(tmp_path)
    policy = tmp_path / "p.yaml"
    policy.write_text("rules: [{role: body, batch_invariant: true, targets: [model.layer]}]")
    done = run("check", tmp_path, "--policy", policy)
    assert (done.exit_code, "match no module" in done.stdout) == (1, True)
    assert "Body: invariant" not in done.stdout
    with pytest.warns(fxprecision.PrecisionWarning, match="match no module"):
        fxprecision.apply(model, policy=policy)
    with pytest.raises(fxprecision.CoverageError, match="match no module"):
        fxprecision.verify(model)


@pytest.mark.parametrize("auto", ["AutoModel", "AutoModelForSequenceClassification"])
def test_a_folder_without_a_head_gets_none(zoo, tmp_path, monkeypatch, auto):  # noqa: F811
    import transformers

    config = zoo.build("qwen3_moe", num_hidden_layers=1, tie_word_embeddings=False)[0].config
    getattr(transformers, auto).from_config(config).save_pretrained(tmp_path)
    sites = json.loads(run("explain", tmp_path, "--json").stdout)["sites"]
    assert [site["role"] for site in sites] == ["router"]
    config.architectures = ["Qwen3MoeForCausalLM"]
    config.save_pretrained(tmp_path)
    done = run("check", tmp_path, "--policy", "accurate")
    assert (done.exit_code, "lacks lm_head.weight" in done.stdout) == (1, True)
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: None)
    with pytest.raises(InputError, match=r"lacks lm_head\.weight"):
        loading.with_weights(str(tmp_path), None, "cpu", trust=False)
