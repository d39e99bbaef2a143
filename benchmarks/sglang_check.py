"""The gap between a rollout in SGLang and its pass in transformers, with and without replay.

    make bench-sglang

Both run Granite under `accurate`. The KL is estimated from the sampled tokens.
"""

import base64
import contextlib
import tempfile
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import fxprecision
from benchmarks.servers import Sglang, sglang_on_cpu

MODEL, NEW_TOKENS = "ibm-granite/granite-3.1-1b-a400m-instruct", 32
TOPICS = ["The tide", "A compiler", "Bread", "The violin", "A glacier", "Chess", "The moon", "Tea"]


@torch.no_grad()
def main() -> None:
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    words = AutoTokenizer.from_pretrained(folder)
    prompts = [words.encode(f"{topic} is") for topic in TOPICS]
    with (
        tempfile.TemporaryDirectory() as scratch,
        sglang_on_cpu(folder, Path(scratch), FXPRECISION_POLICY="accurate") as url,
    ):
        outputs = Sglang(url).generate(prompts, NEW_TOKENS, temperature=1)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    fxprecision.apply(model)
    for replays in (False, True):
        gaps, others = [], []
        for prompt, output in zip(prompts, outputs, strict=True):
            tokens, told = torch.tensor([prompt + output["output_ids"]]), output["meta_info"]
            ids = np.frombuffer(base64.b64decode(told["routed_experts"]), np.int32)
            ids = ids.reshape(tokens.shape[1] - 1, -1, model.config.num_experts_per_tok)
            steered = fxprecision.replay_routing(model, [ids])
            with (
                steered if replays else contextlib.nullcontext(),
                fxprecision.record_routing(model) as routing,
            ):
                shares = model(tokens[:, :-1]).logits[0, -NEW_TOKENS:].log_softmax(-1)
            sampled = torch.tensor([row[0] for row in told["output_token_logprobs"]])
            gaps.append(shares.gather(1, tokens[0, -NEW_TOKENS:, None])[:, 0] - sampled)
            others.append((np.sort(routing.ids[0].numpy()) != np.sort(ids)).any((1, 2)))
        gap, share = torch.cat(gaps).double(), np.concatenate(others).mean()
        print(
            f"replay {replays}: {len(gap)} tokens, mean log-prob gap {gap.abs().mean():.3f}, "
            f"KL {(gap.expm1() - gap).mean():.1e}, other experts {share:.0%}"
        )


if __name__ == "__main__":
    main()
