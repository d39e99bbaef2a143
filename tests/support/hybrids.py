"""Small models with recurrent layers."""

import dataclasses

import torch
import transformers

from tests.support import zoo

_SIZES = {
    "mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_ssm": 128, "mamba_d_state": 16,
    "mamba_chunk_size": 16, "n_mamba_heads": 2, "state_size": 16, "max_position_embeddings": 4096,
    "attn_layer_period": 2, "attn_layer_offset": 1, "attn_layer_indices": [1],
    "initializer_range": 0.08,
}  # fmt: skip
_PAIR = {"layer_types": ["linear_attention", "full_attention"]}
_OWN = {
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 2, "chunk_size": 16},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"], "chunk_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    **dict.fromkeys(("granitemoehybrid", "olmo_hybrid", "kimi_linear"), _PAIR),
}


def is_recurrent(module):
    return any(hasattr(module, name) for name in ("conv1d", "conv_kernel_size", "slope_rate"))


@torch.no_grad()
def let_the_state_matter(model):
    """As initialised, a state decays at once and hardly reaches the logits: any kernel passes."""
    generator = torch.Generator().manual_seed(0)
    for path, weight in model.named_parameters():
        if path.endswith("A_log"):
            weight.uniform_(-4, -2, generator=generator)
        elif path.endswith(("dt_bias", "dt_proj.bias")):
            weight.zero_()
        elif "conv1d.weight" in path:
            weight.normal_(std=0.5, generator=generator)
    return model


def build(name, dtype=torch.bfloat16, **options):
    fields = {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[name])}
    sizes = {key: value for key, value in _SIZES.items() if key in fields}
    config = zoo._config(name, sizes | _OWN.get(name, {}) | options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return let_the_state_matter(model).eval()
