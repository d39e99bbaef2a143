"""Two steps of verl's GRPO, with packed rows and dynamic micro-batches, judged by its own log."""

import os
import subprocess
import sys

import pytest
import torch

from tests.engines.checkpoints import WIDE, checkpoint
from tests.engines.verl.trainer import train
from tests.support.helpers import slow

FSDP2 = "actor.strategy=fsdp2 ref.strategy=fsdp2"
LORA = "model.lora_rank=8 model.lora_alpha=16 rollout.load_format=safetensors"
IN_BF16 = "actor.fsdp_config.model_dtype=bf16 ref.fsdp_config.model_dtype=bf16"
FP32_ROUTERS = {"gates": torch.float32}


@pytest.mark.parametrize(
    ("name", "saved", "options"),
    [
        ("deepseek_v3", {}, ""),  # transformers would load its routers in fp32
        slow("qwen3_moe", FP32_ROUTERS, f"{FSDP2} rollout.load_format=safetensors"),
        slow("deepseek_v3", FP32_ROUTERS, IN_BF16),  # which rounds its buffers too
        slow("deepseek_v3", FP32_ROUTERS, f"{FSDP2} {IN_BF16}"),
        slow("qwen3_next", {}, f"{FSDP2} rollout.temperature=0.7"),
        slow("olmo2", {}, f"{FSDP2} {LORA}"),  # its rotary angles are in fp32
        slow("llama", {"tie_word_embeddings": True}, f"{LORA} model.use_remove_padding=False"),
    ],
)
def test_the_actor_has_the_rollouts_log_probs_and_learns(name, saved, options, tmp_path):
    steps, said = train(checkpoint(name, tmp_path, **WIDE | saved), "bitwise", *options.split())
    assert len(steps) == 2, said
    for step in steps:
        assert step["training/rollout_probs_diff_max"] == step["rollout_corr/kl"] == 0
        assert step["actor/ppo_kl"] == 0 < step["actor/grad_norm"]
    # The reference has the actor's bits until the actor has moved.
    assert steps[0]["actor/kl_loss"] == 0 < steps[1]["actor/kl_loss"]
    assert "PrecisionWarning" not in said


@pytest.mark.slow
def test_exact_sites_alone_leave_a_gap(tmp_path):
    # On a CPU, vLLM's own MoE is far from the actor after verl's update, with no policy too.
    steps, said = train(checkpoint("llama", tmp_path, **WIDE), "accurate", *FSDP2.split())
    assert len(steps) == 2 and "lm_head.weight" in said, said
    assert 0 < steps[0]["training/rollout_probs_diff_max"] < 0.1 and steps[0]["actor/grad_norm"]


@pytest.mark.slow
def test_an_option_that_would_break_the_bits_is_refused(tmp_path):
    steps, said = train(checkpoint("llama", tmp_path), "bitwise", "model.use_fused_kernels=True")
    assert not steps and "in verl set use_fused_kernels=False" in said


def test_a_bad_policy_stops_verl_which_would_only_log_it():
    environment = os.environ | {"FXPRECISION_POLICY": "bitwize"}
    command = [sys.executable, "-c", "import verl"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "bitwize" in done.stderr.splitlines()[-1]
