"""`gap` finds the cause, and `explain` and `check` report the body."""

import json

import pytest
import torch

import fxprecision
from tests.audit.test_audit import run

pytest.importorskip("transformers", minversion="5.27")
from tests.support import zoo


def moe():
    return zoo.build("granitemoe")[0].float()  # in fp32 the first op that can differ does


def recurrent():
    model = moe()
    model.model.norm.forward = lambda x: x * x.sigmoid().cumprod(1)
    return model


def test_gap_is_zero_under_bitwise_and_names_a_cause_without_it():
    arguments = ("gap", f"{__name__}:moe", "--tokens", 24, "--policy", "bitwise")
    unchanged, _, bitwise, _ = json.loads(run(*arguments, "--json").stdout)["rows"]
    assert (bitwise["kl"], bitwise["identical_logits"]["rate"]) == (0, 1)
    assert bitwise["first_difference"] is None
    assert unchanged["identical_logits"]["rate"] < 1
    assert unchanged["first_difference"]["module"].startswith("model.layers.0.")


@pytest.mark.parametrize("place", ["model.layers.1.self_attn", "model.norm"])
def test_the_first_module_and_op_that_differ(place):
    model, ids = moe().train(), torch.randint(3, 256, (2, 12))
    module = model.get_submodule(place)
    forward = module.forward

    def by_length(hidden_states, *args, **kwargs):
        return forward(hidden_states / (1 + hidden_states.shape[1] / 64), *args, **kwargs)

    module.forward = by_length
    with pytest.warns(fxprecision.PrecisionWarning, match=f"{place} is not invariant at aten::div"):
        fxprecision.apply(model, policy="bitwise")
    result = fxprecision.gap(model, ids)
    row = result.data["rows"][2]
    assert row["policy"] == "bitwise"
    assert row["first_difference"] == {"module": place, "op": "aten::div", "token": 0}
    assert place in str(result)
    assert model.training
    with pytest.raises(ValueError, match="sequences, tokens"):
        fxprecision.gap(model, ids[0])


def test_explain_and_check_report_the_body(tmp_path):
    zoo.build("granitemoe")[0].config.save_pretrained(tmp_path)
    body = json.loads(run("explain", tmp_path, "--policy", "bitwise", "--json").stdout)["body"]
    assert (body["calls"]["attention"], body["calls"]["grouped GEMM"]) == (2, 4)
    assert body["findings"] == []
    done = run("check", f"{__name__}:recurrent", "--policy", "bitwise")
    assert done.exit_code == 1
    assert "finding: model.norm is not invariant at aten::cumprod" in done.stdout
