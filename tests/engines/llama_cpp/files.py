"""GGUF files of tiny checkpoints, written by llama.cpp's own library."""

import gguf
import torch
from transformers import AutoModelForCausalLM

from tests.engines.checkpoints import WIDE, checkpoint, with_tokenizer

ARCHITECTURES = {"qwen3_moe": "qwen3moe", "glm4_moe": "glm4moe", "granitemoe": "granitemoe"}
Type = gguf.GGMLQuantizationType


def original(name, folder, **options):
    return with_tokenizer(
        checkpoint(name, folder, **WIDE | {"moe_intermediate_size": 256} | options)
    )


def _tensors(model):
    """Yield the sites, and enough of the rest for a quantiser to work on."""
    yield "token_embd.weight", model.get_input_embeddings().weight
    if not model.config.tie_word_embeddings:
        yield "output.weight", model.lm_head.weight
    for i, layer in enumerate(model.model.layers):
        moe = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
        gate = moe.gate if hasattr(moe, "gate") else moe.router
        yield f"blk.{i}.attn_q.weight", layer.self_attn.q_proj.weight
        yield f"blk.{i}.attn_v.weight", layer.self_attn.v_proj.weight
        yield f"blk.{i}.ffn_down_exps.weight", moe.experts.down_proj
        yield f"blk.{i}.ffn_gate_inp.weight", gate.weight
        yield f"blk.{i}.ffn_gate_inp_shexp.weight", gate.weight[0]  # no router, despite its name
        if hasattr(gate, "e_score_correction_bias"):
            yield f"blk.{i}.exp_probs_b.bias", gate.e_score_correction_bias


@torch.no_grad()
def converted(path, target, types=(), **splitting):
    """Write matrices in bf16 and the rest in fp32, as the converter does, or else in `types`."""
    model = AutoModelForCausalLM.from_pretrained(path)
    config = model.config
    writer = gguf.GGUFWriter(target, ARCHITECTURES[config.model_type], **splitting)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_expert_feed_forward_length(256)
    writer.add_expert_shared_count(1)
    writer.add_logit_scale(1.0)
    for name, tensor in _tensors(model):
        usual = Type.F32 if tensor.dim() == 1 or "gate_inp" in name else Type.BF16
        kind = dict(types).get(name.split(".")[-2], usual)
        writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
