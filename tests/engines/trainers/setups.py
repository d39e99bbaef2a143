"""TRL's trainers around a small MoE."""

import datasets
import tokenizers
import torch
import transformers
import trl

from tests.support import hybrids

WORDS = ["<pad>", "<eos>", *(f"w{i}" for i in range(510))]


def tokenizer():
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<pad>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"
    )


def checkpoint(folder, kind="Qwen3Moe", **sizes):
    torch.manual_seed(0)
    small = {"vocab_size": 512, "hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 8}
    if kind == "Qwen3_5MoeText":
        small |= {"layer_types": ["linear_attention", "full_attention"]}
        small |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        small |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    elif kind != "Qwen3Moe":
        small = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 32}
    config = getattr(transformers, f"{kind}Config")(
        **{"head_dim": 32} | small | sizes, num_hidden_layers=2, num_attention_heads=2,
        num_key_value_heads=2, num_experts_per_tok=2, pad_token_id=0, eos_token_id=1,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.lm_head.weight.data.normal_(std=2 * config.hidden_size**-0.5)
    hybrids.let_the_state_matter(model).save_pretrained(folder)
    return str(folder)


def trainer(kind, folder, peft_config=None, words=6, dtype=torch.bfloat16, **options):
    def text(seed):
        return " ".join(WORDS[2 + (seed * 37 + i * 11) % 500] for i in range(words))

    rows = [{"prompt": text(i) + " ", "completion": text(i + 9)} for i in range(8)]
    extra = {}
    if kind == "DPO":
        rows = [
            {"prompt": r["prompt"], "chosen": r["completion"], "rejected": text(3)} for r in rows
        ]
    elif kind in ("GRPO", "RLOO"):
        rows = [{"prompt": row["prompt"]} for row in rows]
        options = {"num_generations": 2, "max_completion_length": words, "beta": 0.1} | options
        extra["reward_funcs"] = lambda completions, **_: [
            float(sum(c.encode()) % 5) for c in completions
        ]
    arguments = getattr(trl, f"{kind}Config")(
        **{"max_steps": 2, "learning_rate": 1e-3, "bf16": False} | options,
        output_dir=f"{folder}/run", use_cpu=True, per_device_train_batch_size=4, logging_steps=1,
        report_to=[], save_strategy="no", disable_tqdm=True,
        model_init_kwargs={"dtype": dtype},
    )  # fmt: skip
    return getattr(trl, f"{kind}Trainer")(
        folder, args=arguments, train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer(), peft_config=peft_config, **extra,
    )  # fmt: skip
