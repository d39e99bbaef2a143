"""A whole MoE with random weights under `bitwise`: its bits, and its speed beside plain bf16.

Heads of 256 fill the most shared memory, and an odd vocabulary leaves no row of logits aligned.
"""

import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch

import fxprecision
from benchmarks import bitwise
from benchmarks.contests import OURS, Contest
from fxprecision.kernels import timing, whole_rows

PLAIN, EAGER, GRAPHED = "plain bf16", "whole model, eager", "whole model, graphed"
DECODING, TRAINING = "compiled decode step", "compiled training step"


class Sizes(NamedTuple):
    name: str
    hidden: int
    layers: int
    heads: int
    experts: int
    top_k: int
    expert_width: int
    vocabulary: int


LARGE = Sizes("Qwen3-MoE with heads of 256", 2048, 4, 16, 64, 8, 768, 50257)
SMALL = Sizes("small", 64, 1, 2, 4, 2, 32, 301)


def config_of(sizes: Sizes) -> Any:
    from transformers import Qwen3MoeConfig

    return Qwen3MoeConfig(
        vocab_size=sizes.vocabulary, hidden_size=sizes.hidden, num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads, num_key_value_heads=2, head_dim=256,
        num_experts=sizes.experts, num_experts_per_tok=sizes.top_k,
        moe_intermediate_size=sizes.expert_width, pad_token_id=0,
    )  # fmt: skip


def _built(sizes: Sizes, device: str) -> tuple[Any, Any]:
    """Return a plain and a bound model on the same weights."""
    from transformers import AutoModelForCausalLM

    with torch.device(device):
        plain = AutoModelForCausalLM.from_config(config_of(sizes), dtype=torch.bfloat16).eval()
    bound = copy.deepcopy(plain, {id(p): p for p in plain.parameters()})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no multiple of 4")
        body = fxprecision.apply(bound, policy="bitwise").report.body
    assert body is not None and body.tried and not body.findings, body
    return plain, bound


def a_whole_model_decodes_with_a_trainers_bits(device: str) -> None:
    sizes, new = LARGE if device == "cuda" else SMALL, 6
    model, padding = _built(sizes, device)[1], (0, 5, 131)
    mask = torch.arange(200, device=device) >= torch.tensor(padding, device=device)[:, None]
    out = model.generate(
        torch.randint(1, sizes.vocabulary, mask.shape, device=device) * mask,
        attention_mask=mask.long(), min_new_tokens=new, max_new_tokens=new, do_sample=False,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    sampled = torch.stack(out.logits, 1)
    for row, skipped in enumerate(padding):
        with torch.enable_grad():
            trained = model(out.sequences[row, None, skipped:-1], use_cache=False).logits[0, -new:]
        assert torch.equal(trained, sampled[row]), f"the logits of row {row} differ"
        log_probs = whole_rows.log_softmax(trained), whole_rows.log_softmax(sampled)[row]
        assert torch.equal(*log_probs), f"the log-probs of row {row} differ"


def _never_waits(run: timing.Run) -> None:
    """Raise if a step reads a value from the GPU. A capture that fails leaves CUDA unusable."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def contests(sizes: Sizes, tokens: Sequence[int], device: str) -> Iterator[Contest]:
    """For each count: a decode step of that many rows after 512 tokens, or from 256 a prefill."""
    models = dict(zip((PLAIN, OURS), _built(sizes, device), strict=True))
    shown: Any = sizes
    for count in tokens:
        work, shape = (
            (bitwise.decoding, (count, 512)) if count < 256 else (bitwise.prefill, (1, count))
        )
        ids = torch.randint(1, sizes.vocabulary, shape, device=device)
        runs = {name: work(model, ids) for name, model in models.items()}
        yield Contest(EAGER, shown, count, "bf16", dict(runs), capturable=False)
        if device == "cuda":
            for run in runs.values():
                _never_waits(run)
            yield Contest(GRAPHED, shown, count, "bf16", runs)


def compiled_contests(sizes: Sizes, tokens: Sequence[int], device: str) -> Iterator[Contest]:
    """Against stock Inductor: a decode step of that many rows, or from 256 a training step."""
    eager, shown = _built(sizes, device), cast(Any, sizes)
    models = dict(zip((PLAIN, OURS), bitwise.compiled(*eager), strict=True))
    for count in tokens:
        ids = torch.randint(
            1, sizes.vocabulary, (count, 1024) if count < 256 else (1, count), device=device
        )
        if count < 256:
            runs = {name: bitwise.static_decoding(model, ids) for name, model in models.items()}
            for run in [*runs.values()] * (device == "cuda"):
                run()
                _never_waits(run)
            yield Contest(DECODING, shown, count, "bf16", runs)
            continue
        with torch.enable_grad():
            given = {"input_ids": ids, "labels": ids, "use_cache": False}
            got, want = (model(**given).logits for model in (models[OURS], eager[1]))
            assert torch.equal(got, want), "compiled code has other logits than eager code"
        del got, want
        runs = {n: torch.enable_grad()(bitwise.training(model, ids)) for n, model in models.items()}
        yield Contest(TRAINING, shown, count, "bf16", runs, capturable=False)
