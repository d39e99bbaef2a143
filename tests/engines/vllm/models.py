"""Tiny checkpoints, and engines that run them."""

import json
import multiprocessing
import tempfile

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.engines.vllm.engine import main

COMMON = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
COMMON |= {"moe_intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
COMMON |= {"num_experts_per_tok": 4, "max_position_embeddings": 256, "tie_word_embeddings": False}
_GROUPED = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32}
CONFIGS = {
    "qwen3_moe": {"num_experts": 16, "head_dim": 64},
    "glm4_moe": {**_GROUPED, "head_dim": 64},
    "deepseek_v3": {
        **_GROUPED,
        **_LATENT,
        "v_head_dim": 64,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    },
    "qwen3_5_moe_text": {
        "num_experts": 8,
        "head_dim": 64,
        "shared_expert_intermediate_size": 64,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "layer_types": ["linear_attention", "full_attention"],
    },
}
BIAS = 7 + torch.arange(16) * 0.001  # bf16 would make all of these 7


@torch.no_grad()
def checkpoint(name, folder, seed=0, gates=torch.bfloat16, **options):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(name, **COMMON | CONFIGS.get(name, {}) | options)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for path, module in model.named_modules():
        if path.endswith(".gate") and gates != torch.bfloat16:
            module.to(gates)
        if path.endswith((".gate", "lm_head")):
            module.weight.normal_(std=0.15)
        if hasattr(module, "e_score_correction_bias"):
            module.e_score_correction_bias = BIAS.clone()
    model.save_pretrained(folder / name)
    return str(folder / name)


def engine(model, policy=None, env=None, check=True, start="forkserver", **options):
    """Return what the engine saw or, without `check`, all that it printed as it stopped."""
    if policy is not None:
        options["additional_config"] = {
            "fxprecision": {"policy": policy, **options.pop("more", {})}
        }
    processes = multiprocessing.get_context(start)
    processes.set_forkserver_preload(["tests.engines.vllm.preload"])
    with tempfile.NamedTemporaryFile("r") as log:
        process = processes.Process(
            target=main, args=({"model": model, **options}, env or {}, log.name)
        )
        process.start()
        process.join()
        printed = log.read()
    assert (process.exitcode == 0) == check, printed[-12000:]
    if not check:
        return printed
    return {**json.loads(printed.split("RESULT ")[1].splitlines()[0]), "log": printed}
