"""Tiny models in the real SGLang server. CI leaves out the cases marked slow."""

import base64

import numpy as np
import pytest
import torch

import fxprecision
from benchmarks.servers import Stopped
from tests.engines.sglang.server import BIAS, checkpoint, served
from tests.replay.models import by_token, experts_that_ran
from tests.support.helpers import BOUND, slow

PROMPT = list(range(5, 105))


@pytest.mark.parametrize("name", ["deepseek_v3", slow("qwen3_moe"), slow("glm4_moe")])
def test_the_sites_are_exact_and_the_ids_replay(name, tmp_path):
    model = checkpoint(name, tmp_path)
    with served(tmp_path, tmp_path, "accurate") as server:
        out, seen = server.generate(PROMPT, 8), server.probed()
        report = server.get("server_info").json()["internal_states"][0]["fxprecision"]
    layers = range(name != "qwen3_moe", 3)
    assert list(seen["errors"]) == [*(f"model.layers.{i}.mlp" for i in layers), "lm_head"]
    assert max(seen["errors"].values()) < BOUND
    assert (seen["wrong"], seen["choices"]) == (0, 107 * len(layers))
    assert all(bias == BIAS.tolist() for bias in seen["biases"].values())
    assert report["fingerprint"] == fxprecision.Policy.load("accurate").fingerprint
    assert f"{report['fingerprint']}): {len(layers) + 1} of {len(layers) + 1}" in server.log()

    ids = np.frombuffer(base64.b64decode(out["meta_info"]["routed_experts"]), np.int32)
    ids, tokens = ids.reshape(107, 3, 4), torch.tensor([PROMPT + out["output_ids"]])
    fxprecision.apply(model)
    with fxprecision.replay_routing(model, [ids]), experts_that_ran(model) as ran:
        logits = model(tokens).logits[0, 99:-1]
    assert by_token(ran, 1)[0, :-1].tolist() == ids[:, layers].tolist()
    sampled = torch.tensor([row[0] for row in out["meta_info"]["output_token_logprobs"]])
    assert (
        logits.log_softmax(-1).gather(1, tokens[0, 100:, None])[:, 0] - sampled
    ).abs().max() < 0.05


@pytest.mark.slow
def test_a_router_that_was_saved_in_fp32_is_restored(tmp_path):
    checkpoint("qwen3_moe", tmp_path, wide_gates=True)
    with served(tmp_path, tmp_path, "accurate") as server:
        server.generate(PROMPT, 2)
        report = server.get("server_info").json()["internal_states"][0]["fxprecision"]
    assert "float32 from the checkpoint: model.layers.0.mlp.gate.weight and 2" in report["notes"][0]
    assert max(server.probed()["errors"].values()) < BOUND


@pytest.mark.slow
def test_with_no_policy_nothing_changes(tmp_path):
    checkpoint("qwen3_moe", tmp_path)
    with served(tmp_path, tmp_path) as server:
        server.generate(PROMPT, 2)
        assert "fxprecision" not in server.get("server_info").json()["internal_states"][0]
    assert min(server.probed()["errors"].values()) > 1e-3
    assert server.probed()["wrong"] > 0


_BLOCK = "import sglang.srt.models.qwen3_moe as m\nB = m.Qwen3MoeSparseMoeBlock\n"
_ROUNDS = _BLOCK + "B.forward = lambda s, x, *_: s.topk(x, s.gate(x)[0].bfloat16().float())"
_ITSELF = _BLOCK + "B.forward = lambda s, x, *_: s.topk(x, x @ s.gate.weight.T)"


@pytest.mark.parametrize(
    ("policy", "prelude", "cause"),
    [
        ("acurate", "", "no policy file and no preset"),
        slow("accurate", _ROUNDS, "rounds its logits to bfloat16"),
        slow("accurate", _ITSELF, "computes in another way"),
    ],
)
def test_the_server_stops_and_names_the_cause(policy, prelude, cause, tmp_path):
    checkpoint("qwen3_moe", tmp_path)
    with pytest.raises(Stopped, match=cause), served(tmp_path, tmp_path, policy, prelude):
        pass
