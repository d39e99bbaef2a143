"""TRL's real GRPOTrainer, with the real vLLM in its process as the sampler."""

import warnings

import torch

import fxprecision
from tests.engines.trainers import setups
from tests.engines.vllm.models import engine

ENV = {"FXPRECISION_POLICY": "bitwise", "VLLM_CPU_KVCACHE_SPACE": "1", "MASTER_PORT": "1"}


def trained(folder):
    """Train for three steps, and then bind the trainer in ways that cannot keep the bits."""
    # With a group already there, vLLM opens no port.
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, rank=0, world_size=1)
    options = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 64, "bf16": True}
    trainer = setups.trainer("GRPO", folder, words=12, temperature=0.7, max_steps=3, **options)

    def said(policy):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fxprecision.apply(trainer, policy=policy)
        return " ".join(
            str(w.message) for w in caught if w.category is fxprecision.PrecisionWarning
        )

    seen = {"other policy": said("accurate"), "bitwise": said("bitwise")}
    trainer.train()
    trainer.model.float()
    trainer.model.set_attn_implementation("eager")
    trainer.model.set_experts_implementation("eager")
    return seen | {"steps": trainer.state.log_history[:-1], "fp32": said("bitwise")}


def test_the_importance_ratio_is_exactly_one_after_each_update(tmp_path):
    setups.tokenizer().save_pretrained(tmp_path)
    seen = engine(setups.checkpoint(tmp_path, hidden_size=256), env=ENV, owner=trained)
    assert len(seen["steps"]) == 3
    for step in seen["steps"]:
        assert float(step["sampling/sampling_logp_difference/max"]) == 0
        assert float(step["sampling/importance_sampling_ratio/min"]) == 1
        assert step["fxprecision/logprob_gap"] == 0
        assert float(step["grad_norm"]) > 0
    assert seen["bitwise"] == ""
    assert "FXPRECISION_POLICY naming" in seen["other policy"]
    assert "fp32 weights under autocast" in seen["fp32"]
    assert "eager attention, eager experts, but vLLM has bfloat16 weights, sdpa" in seen["fp32"]


def rloo(folder):
    """TRL asks vLLM for no log-probs here, and the log has the gap all the same."""
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
    options = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 64}
    trainer = setups.trainer("RLOO", folder, temperature=0.7, **options)
    fxprecision.apply(trainer, policy="bitwise")
    trainer.train()
    return {"gaps": [step["fxprecision/logprob_gap"] for step in trainer.state.log_history[:-1]]}


def test_rloo_logs_its_gap(tmp_path):
    setups.tokenizer().save_pretrained(tmp_path)
    assert engine(setups.checkpoint(tmp_path), env=ENV, owner=rloo)["gaps"] == [0, 0]
