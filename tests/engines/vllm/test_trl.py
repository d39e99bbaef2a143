"""TRL's real GRPOTrainer, with the real vLLM in its process as the sampler."""

import functools
import warnings

import peft
import pytest
import torch

import fxprecision
from tests.engines.trainers import setups
from tests.engines.vllm.models import engine
from tests.support.helpers import slow

ENV = {"FXPRECISION_POLICY": "bitwise", "VLLM_CPU_KVCACHE_SPACE": "1", "MASTER_PORT": "1"}
_LORA = {"r": 4, "lora_alpha": 24, "target_modules": "all-linear"}
SETUPS = {
    "bf16": {},
    "master weights": {"dtype": torch.float32, "learning_rate": 1e-6, "top_p": 0.9, "top_k": 50},
    "lora": {"peft_config": _LORA},
    "lora on fp32": {
        "peft_config": _LORA,
        "dtype": torch.float32,
        "gradient_accumulation_steps": 2,
    },
}


def colocated(folder, kind="GRPO", peft_config=None, **options):
    # With a group already there, vLLM opens no port.
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
    options = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 64} | options
    adapter = peft_config and peft.LoraConfig(**peft_config)
    return setups.trainer(kind, folder, adapter, words=12, temperature=0.7, **options)


def said(trainer, policy, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fxprecision.apply(trainer, policy=policy, **options)
    return " ".join(str(w.message) for w in caught if w.category is fxprecision.PrecisionWarning)


def three_steps(trainer, **options):
    before = {p: p.detach().clone() for p in trainer.model.parameters() if p.requires_grad}
    warned = said(trainer, "bitwise", **options)
    trainer.train()
    moved = sum((p != old).sum() for p, old in before.items()) / sum(map(torch.numel, before))
    kept = all(p.dtype == old.dtype for p, old in before.items())
    kept = kept and before.keys() <= set(trainer.model.parameters())
    return {
        "steps": trainer.state.log_history[:-1],
        "said": warned,
        "moved": float(moved),
        "kept": kept,
    }


def trained(setup, folder):
    return three_steps(colocated(folder, bf16=True, max_steps=3, **SETUPS[setup]))


def assert_no_gap(seen):
    assert len(seen["steps"]) == 3 and seen["said"] == "" and seen["kept"]
    for step in seen["steps"]:
        assert float(step["sampling/sampling_logp_difference/max"]) == 0
        assert float(step["sampling/importance_sampling_ratio/min"]) == 1
        assert step["fxprecision/logprob_gap"] == 0
        assert float(step["grad_norm"]) > 0


def saved(folder, kind="Qwen3Moe"):
    setups.tokenizer().save_pretrained(folder)
    return setups.checkpoint(folder, kind, hidden_size=256)


@pytest.mark.parametrize(
    ("setup", "kind", "compiled"),
    [
        *((setup, "Qwen3Moe", False) for setup in list(SETUPS)[:3]),
        slow("lora on fp32", "Qwen3", True),
        slow("lora on fp32", "Qwen3Moe", False),
        slow("master weights", "Qwen3_5MoeText", False),
    ],
)
def test_the_importance_ratio_is_exactly_one_after_each_update(setup, kind, compiled, tmp_path):
    owner = functools.partial(trained, setup)
    seen = engine(saved(tmp_path, kind), env=ENV, owner=owner, enforce_eager=not compiled)
    assert_no_gap(seen)
    assert setup == "bf16" or seen["moved"] > 0.5


def unlike(folder):
    trainer = colocated(
        folder, peft_config={**_LORA, "target_modules": ["q_proj"], "use_dora": True}
    )
    seen = {"other policy": said(trainer, "accurate"), "dora": said(trainer, "bitwise")}
    trainer.model.float()
    trainer.model.set_attn_implementation("eager")
    trainer.model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match="FXPRECISION_ROUTED_EXPERTS=1"):
        fxprecision.apply(trainer, policy="accurate", replay=True)
    return seen | {"fp32": said(trainer, "bitwise")}


def test_a_trainer_that_cannot_have_the_bits_is_told_why(tmp_path):
    seen = engine(saved(tmp_path), env=ENV, owner=unlike)
    assert "FXPRECISION_POLICY naming" in seen["other policy"]
    assert "layers.0.self_attn.q_proj merged into its weight" in seen["dora"]
    assert "float32 weights, eager attention, eager experts, but vLLM has bfloat16" in seen["fp32"]


def replayed(policy, folder):
    """Return the experts of each pass of the loss. Large steps would soon change a router's own."""
    trainer, chosen = (
        colocated(folder, learning_rate=0.05, num_iterations=3, max_steps=3, beta=0),
        [],
    )
    fxprecision.apply(trainer, policy=policy, replay=True)

    def listen(module, args, result):
        if torch.is_grad_enabled() and not torch._C._current_graph_task_id() + 1:
            x, weight = args[0].detach().flatten(0, -2), module.weight.detach()
            free = (x.double() @ weight.double().T).topk(2).indices
            chosen.append(
                [
                    each.sort().values.flatten().bincount(minlength=8).tolist()
                    for each in (result[2], free)
                ]
            )

    trainer.model.model.layers[1].mlp.gate.register_forward_hook(listen)
    trainer.train()
    return {"used": [used for used, _ in chosen], "free": [free for _, free in chosen]}


@pytest.mark.parametrize(
    ("policy", "asked"), [("bitwise", "0"), ("bitwise", "1"), slow("accurate", "1")]
)
def test_each_update_replays_the_experts_of_its_rollout(policy, asked, tmp_path):
    env = ENV | {"FXPRECISION_POLICY": policy, "FXPRECISION_ROUTED_EXPERTS": asked}
    env["TORCH_COMPILE_DISABLE"] = "1"  # on a CPU, vLLM's own model cannot return them compiled
    setups.tokenizer().save_pretrained(tmp_path)
    path = setups.checkpoint(tmp_path, hidden_size=128, head_dim=64)
    seen = engine(path, env=env, owner=functools.partial(replayed, policy))
    used, free = (torch.tensor(seen[name]) for name in ("used", "free"))
    # Only the last token of each of four rows has no experts from the rollout.
    assert (used[2] - used[0]).abs().sum() <= 4 * 4 < (free[2] - used[0]).abs().sum()


def rloo(folder):
    """TRL asks vLLM for no log-probs here, and the log has the gap all the same."""
    trainer = colocated(folder, "RLOO")
    fxprecision.apply(trainer, policy="bitwise")
    trainer.train()
    return {"gaps": [step["fxprecision/logprob_gap"] for step in trainer.state.log_history[:-1]]}


def test_rloo_logs_its_gap(tmp_path):
    assert engine(saved(tmp_path), env=ENV, owner=rloo)["gaps"] == [0, 0]
