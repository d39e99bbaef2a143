"""Tiny models in the real engine, eager and on the path that a GPU compiles by."""

import functools

import pytest
import torch
from safetensors.torch import load_file

from tests.engines.checkpoints import BIAS, checkpoint
from tests.engines.vllm.engine import probed
from tests.engines.vllm.models import engine
from tests.support.helpers import BOUND, policy, slow

GATES = [f"model.layers.{i}.mlp.gate.weight" for i in range(2)]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return checkpoint("qwen3_moe", tmp_path_factory.mktemp("models"))


def holds(seen, weights):
    assert sorted(seen["errors"]) == sorted(weights)
    assert max(seen["errors"].values()) < BOUND
    assert seen["wrong"] == 0 < seen["choices"]
    assert seen["report"]["fingerprint"] in seen["log"]


def test_a_warm_cache_does_not_cancel_a_policy(qwen, tmp_path):
    """The longest test stands first, so that the others run beside it."""
    options = {"env": {"VLLM_CACHE_ROOT": str(tmp_path)}, "piecewise": True}
    assert engine(qwen, **options)["errors"] == {}
    for cached in (False, True):
        seen = engine(qwen, "accurate", **options)
        holds(seen, [*GATES, "lm_head.weight"])
        assert ("Directly load" in seen["log"]) == cached


@pytest.mark.parametrize("piecewise", [False, slow(True)])
def test_a_rule_for_one_of_two_like_layers(qwen, piecewise, tmp_path):
    options = {"env": {"VLLM_CACHE_ROOT": str(tmp_path)}, "piecewise": piecewise}
    one = engine(qwen, policy(targets=["model.layers.1.*"]), **options)
    holds(one, GATES[1:])
    assert list(one["logits dtypes"].values()) == ["torch.bfloat16", "torch.float32"]
    assert one["head is bf16"]


@pytest.mark.parametrize(
    ("name", "preset", "piecewise"),
    [
        ("glm4_moe", "glm-4.5", False),
        ("deepseek_v3", "nemotron-h", False),
        slow("glm4_moe", "glm-4.5", True),
        slow("deepseek_v3", "nemotron-h", True),
    ],
)
def test_a_preset_holds_and_the_bias_is_never_rounded(name, preset, piecewise, tmp_path):
    env = {"FXPRECISION_POLICY": preset, "VLLM_CACHE_ROOT": str(tmp_path)}
    seen = engine(checkpoint(name, tmp_path), env=env, piecewise=piecewise)
    holds(seen, GATES)
    assert seen["biases"] == [["torch.float32", BIAS.tolist()]] * 2


def test_reloaded_weights_are_used_at_once(qwen):
    seen = engine(qwen, "accurate", scenario=functools.partial(probed, reloads=True))
    holds(seen, [*GATES, "lm_head.weight"])
    assert seen["head"][0] == "torch.float32"
    # On this CPU build a reload shifts the experts' values, with no policy too.
    assert seen["negated"][0][0] != seen["tokens"][0][0] == seen["reloaded"][0][0]


def test_with_no_policy_the_bits_are_stock_vllms(qwen):
    loaded = engine(qwen)
    assert "report" not in loaded
    assert loaded["tokens"] == engine(qwen, env={"VLLM_PLUGINS": ""})["tokens"]


def test_the_native_head_is_rounded_and_then_widened(qwen):
    seen = engine(qwen, "native-lm-head")
    assert (seen["head"][0], seen["head is bf16"]) == ("torch.float32", True)


_MODEL = "import vllm.model_executor.models.qwen3_moe as m, torch\n"
_PLAIN_GATE = """
from vllm.model_executor.layers.linear import ReplicatedLinear
m.GateLinear = lambda i, o, prefix, **_: ReplicatedLinear(i, o, bias=False, prefix=prefix)
"""
_OWN_HEAD = "m.Qwen3MoeForCausalLM.compute_logits = lambda s, x: x @ s.lm_head.weight.T"
_MOVED = _MODEL + "m.LogitsProcessor._apply_head = lambda self, x: x"
_ROUNDS = """
import vllm.model_executor.layers.fused_moe.runner.moe_runner as r
forward = r.MoERunner.forward
def rounding(self, hidden_states, router_logits, **named):  # as Ling and Ring do
    gate, self.gate = self.gate or vars(self).get("held"), None
    vars(self)["held"] = gate
    return forward(self, hidden_states, gate(hidden_states)[0].bfloat16(){}, **named)
r.MoERunner.forward = rounding
"""
_FUNCTION = {
    "function": "colorsys.rgb_to_hls",
    "arguments": {"r": "float32"},
    "on_mismatch": "error",
}
_CONTRACT = {"op": "aten::addmv", "arguments": {"vec": "float32"}}
STOPS = {
    "unknown": (policy(compute_dtype="float33"), ""),
    "model.layers.9": (policy(targets=["model.layers.9.*"]), ""),
    "0.33 or later": ("accurate", "import vllm; vllm.__version__ = '0.30.1'"),
    "_apply_head has changed": ("accurate", _MOVED),
    "no GateLinear": ("accurate", _MODEL + _PLAIN_GATE),
    "lm_head.weight ran outside": ("accurate", _MODEL + _OWN_HEAD),
    "rounds its logits to bfloat16": ("accurate", _ROUNDS.format("")),
    "to bfloat16 after the gate": ("accurate", _ROUNDS.format(".float()")),
    "never met colorsys.rgb_to_hls": ({**policy(), "contracts": [_FUNCTION]}, ""),
    "cannot hold": ({**policy(), "contracts": [_CONTRACT]}, ""),
}


@pytest.mark.parametrize("cause", STOPS)
def test_the_engine_stops_and_names_the_cause(qwen, cause):
    given, prelude = STOPS[cause]
    printed = engine(qwen, given, prelude=prelude, check=False)
    assert cause in printed.split("Traceback")[-1], printed[-3000:]


def _gates(llm):
    """Each gate's weight, before a reload and after it."""

    def weights(model):
        return [model.get_parameter(name).tolist() for name in GATES]

    before = llm.apply_model(weights)[0]
    llm.generate([{"prompt_token_ids": [3, 4, 5]}])
    llm.collective_rpc("reload_weights")
    return {"weights": before + llm.apply_model(weights)[0]}


@pytest.mark.parametrize(
    ("preset", "reload"), [("accurate", "auto"), ("bitwise", "auto"), slow("accurate", "layerwise")]
)
def test_a_router_that_was_saved_in_fp32_keeps_its_bits(preset, reload, tmp_path):
    path = checkpoint("qwen3_moe", tmp_path, gates=torch.float32)
    seen = engine(path, preset, {"VLLM_RELOAD_MODE": reload}, scenario=_gates)
    saved = load_file(f"{path}/model.safetensors")
    assert seen["weights"] == [saved[name].tolist() for name in GATES] * 2
    assert "restored in float32 from the checkpoint" in seen["log"]


def test_a_monokernel_is_refused(qwen):
    printed = engine(qwen, "accurate", monokernel=True, check=False)
    assert "with --monokernel, decoding reads the routers" in printed
