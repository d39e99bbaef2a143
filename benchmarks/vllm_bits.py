"""What is left between vLLM under `reproducible` and transformers under `bitwise`, and where.

It takes a Llama-like dense model. `make bench-vllm BENCH=vllm_bits` runs it on the CPU build.
"""

import os
from typing import Any

import torch

import fxprecision
from benchmarks import vllm_check
from fxprecision.audit import loading

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each stage of the first layer: its module in vLLM, those in transformers, and whether it is their
# input that counts.
STAGES = {
    "norm": ("input_layernorm", ["input_layernorm"], False),
    "QKV GEMM": ("self_attn.qkv_proj", [f"self_attn.{n}_proj" for n in "qkv"], False),
    "rotary and attention": ("self_attn.o_proj", ["self_attn.o_proj"], True),
    "output GEMM": ("self_attn.o_proj", ["self_attn.o_proj"], False),
    "residual and norm": ("post_attention_layernorm", ["post_attention_layernorm"], False),
    "MLP": ("mlp", ["mlp"], False),
}


def noted(layer: torch.nn.Module) -> dict[Any, torch.Tensor]:
    """Return a dict that gains each module's first input and output, as [tokens, width]."""
    seen: dict[Any, torch.Tensor] = {}
    for path, module in layer.named_modules():

        def note(_: Any, args: Any, output: Any, path: str = path) -> None:
            first = output[0] if isinstance(output, tuple) else output
            for is_input, value in ((False, first), (True, args[0] if args else None)):
                if isinstance(value, torch.Tensor) and value.dim() > 1:
                    seen.setdefault((path, is_input), value.flatten(0, -2).clone())

        module.register_forward_hook(note)
    return seen


def main() -> None:
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
    run, engine = vllm_check.rollouts(MODEL, "reproducible", 64, 0), vllm_check.engine_of
    model: Any = loading.with_weights(MODEL, "bfloat16", None, trust=False).model
    fxprecision.apply(model, policy="bitwise")
    gaps = vllm_check.log_ratios(model, [run])
    kl = (gaps.expm1() - gaps).mean()
    print(f"{len(gaps)} tokens: mean log-prob gap {gaps.abs().mean():.3f}, KL (k3) {kl:.1e}")

    served, ours, seen = engine(MODEL, "reproducible"), noted(model.model.layers[0]), []
    served.apply_model(lambda each: seen.append(noted(each.model.layers[0])))
    served.generate({"prompt_token_ids": run.sequences[0]}, use_tqdm=False)
    with torch.no_grad():
        model(torch.tensor(run.sequences[:1], device=model.device))
    for stage, (theirs, own, is_input) in STAGES.items():
        same = seen[0][theirs, is_input] == torch.cat([ours[path, is_input] for path in own], -1)
        print(f"layer 0, {stage}: {int((~same).sum())} of {same.numel()} values differ")


if __name__ == "__main__":
    main()
