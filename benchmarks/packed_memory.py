"""The peak memory of attention's forward and backward passes under `bitwise`, on a packed row.

The model is one layer with Granite's attention and almost nothing else. The row holds two
sequences, so each is as long as half of it, and anything quadratic would show.
"""

import functools
import sys
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor

import fxprecision
from benchmarks.bitwise import peak

TOKENS = (2048, 4096, 8192)
GROWTH = 1.2  # the most that a token may cost in the longest row, over its cost in the shortest


def _step(model: Any, positions: Tensor) -> None:
    logits = model(input_ids=positions % 64, position_ids=positions, use_cache=False).logits
    logits.sum().backward()


def main() -> int:
    from transformers import AutoConfig, AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = AutoConfig.for_model(
        "llama", hidden_size=1024, num_attention_heads=16, num_key_value_heads=8,
        num_hidden_layers=1, intermediate_size=16, vocab_size=64,
    )  # fmt: skip
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device)
    fxprecision.apply(model, policy="bitwise")
    _step(model, torch.arange(8, device=device)[None])  # the weights' gradients now exist
    rows = []
    for tokens in TOKENS:
        positions = torch.arange(tokens, device=device)[None] % (tokens // 2)
        used = peak(functools.partial(_step, model, positions), device)
        rows.append((tokens, used >> 20, used / tokens / 1024))
    print(tabulate(rows, ["tokens", "MiB", "KiB a token"], floatfmt=".0f"))
    return int(rows[-1][2] > GROWTH * rows[0][2])


if __name__ == "__main__":
    sys.exit(main())
