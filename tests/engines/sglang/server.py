"""Tiny checkpoints, and a real server for each on loopback."""

import contextlib
import json
import os

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.servers import Sglang, sglang_on_cpu
from tests.support.helpers import ROOT

_COMMON = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 3}
_COMMON |= {"moe_intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
_COMMON |= {"num_experts_per_tok": 4, "max_position_embeddings": 256, "initializer_range": 0.05}
_GROUPED = {"n_routed_experts": 32, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
_LATENT = {"kv_lora_rank": 64, "q_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32}
# On a CPU, SGLang's DeepSeek accepts only YaRN.
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0, "beta_fast": 32.0}
_YARN |= {"original_max_position_embeddings": 64, "mscale_all_dim": 1.0, "beta_slow": 1.0}
_LATENT |= {"v_head_dim": 32, "rope_parameters": _YARN, "moe_layer_freq": 1}
CONFIGS = {
    "qwen3_moe": {"num_experts": 32, "head_dim": 64},
    "glm4_moe": {**_GROUPED, "head_dim": 64},
    "deepseek_v3": {**_GROUPED, **_LATENT, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
}
BIAS = 7 + torch.arange(32) * 0.0004  # bf16 would make all of these 7


@torch.no_grad()
def checkpoint(name, folder, wide_gates=False):
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **_COMMON, **CONFIGS[name], norm_topk_prob=True)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for path, module in model.named_modules():
        if wide_gates and path.endswith(".gate"):
            module.weight.data = torch.randn(module.weight.shape) * 0.05
        if hasattr(module, "e_score_correction_bias"):
            module.e_score_correction_bias = BIAS.clone()
    model.save_pretrained(folder)
    return model


class Server(Sglang):
    def __init__(self, url, folder):
        super().__init__(url)
        self.folder = folder

    def get(self, path):
        return self.http.get(f"{self.url}/{path}", timeout=60)

    def probed(self):
        return json.loads((self.folder / "probed.json").read_text())

    def log(self):
        return (self.folder / "log").read_text()


@contextlib.contextmanager
def served(model, folder, policy=None, prelude="", flags="--enable-return-routed-experts", **env):
    """Run `python -m sglang.launch_server` on a checkpoint, with `folder` for its files."""
    (info := folder / "probe-0.dist-info").mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: probe\nVersion: 0\n")
    entry = "[sglang.srt.plugins]\nprobe = tests.engines.sglang.probe:register\n"
    (info / "entry_points.txt").write_text("" if policy == "bitwise" else entry)
    path = os.pathsep.join([str(folder), str(ROOT), os.getenv("PYTHONPATH", "")])
    probe = {"PROBE_FILE": str(folder / "probed.json"), "PROBE_PRELUDE": prelude}
    with sglang_on_cpu(
        model, folder, flags, **env, PYTHONPATH=path, FXPRECISION_POLICY=policy or "", **probe
    ) as url:
        yield Server(url, folder)
