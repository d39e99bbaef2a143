"""Tiny checkpoints for the engines, and a trainer to compare them with."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import fxprecision
from tests.support.helpers import BF16

IDS = torch.randint(3, 500, (200,), generator=torch.Generator().manual_seed(0)).tolist()
# Two share their first blocks, one needs several chunks, and one is a single token.
PROMPTS = [IDS[:70], [*IDS[:67], 9], IDS[50:200], IDS[100:101], IDS[7:20]]
WIDE = {"hidden_size": 256, "initializer_range": 0.08}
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
CONFIGS["qwen3_next"] = CONFIGS["qwen3_5_moe_text"]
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
    if "layer_types" in CONFIGS.get(name, ()):
        model.config.full_attention_interval = (
            2  # released checkpoints have it, and SGLang reads it
        )
    model.save_pretrained(folder / name)
    return str(folder / name)


def with_tokenizer(path):
    """A token is a character. There are fewer than the model has, as in Qwen's checkpoints."""
    letters = Tokenizer(models.WordLevel({chr(i): i for i in range(500)}, unk_token="\0"))
    letters.pre_tokenizer = pre_tokenizers.FixedLength(1)
    template = "{% for message in messages %}{{ message['content'] }}<|im_end|>{% endfor %}"
    special = {"pad_token": "<pad>", "eos_token": "<|im_end|>", "chat_template": template}
    special["sep_token"] = "<\uff5cend\u2581of\u2581sentence\uff5c>"  # verl asks DeepSeek for it
    PreTrainedTokenizerFast(tokenizer_object=letters, **special).save_pretrained(path)
    return path


def trainer(path, **options):
    model = AutoModelForCausalLM.from_pretrained(path, dtype=BF16, **options)
    return model, fxprecision.apply(model, policy="bitwise").report


def identical_share(model, sampled, temperature=1.0):
    same = []
    for sequence, log_probs in sampled:
        ids = torch.tensor(sequence)
        logits = model(ids[None, :-1], use_cache=False).logits[0] / temperature
        trained = logits.log_softmax(-1).gather(1, ids[1:, None])[-len(log_probs) :, 0]
        same += (trained == torch.tensor(log_probs)).tolist()
    return sum(same) / len(same)
