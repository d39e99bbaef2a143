"""vLLM with and without a policy, in turns: tokens per second, and the gap to a trainer.

Run it where vLLM is installed. `make bench-vllm` does so with the CPU build of the tests.
"""

import argparse
import contextlib
import functools
import importlib
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from tabulate import tabulate

import fxprecision
from benchmarks.real_model import GRANITE
from fxprecision.audit import loading

PROMPTS = ("The tide", "A recipe for bread:", "def parse(text):", "In 1905, the city")


class Rollouts(NamedTuple):
    seconds: float
    sequences: list[list[int]]
    log_probs: list[list[float]]  # of the new tokens


@functools.cache
def engine_of(model: str, policy: str | None) -> Any:
    on_cpu = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 28}
    return importlib.import_module("vllm").LLM(
        model,
        max_model_len=256,
        max_num_seqs=len(PROMPTS),
        enable_prefix_caching=False,
        additional_config={"fxprecision": {"policy": policy}} if policy else {},
        **({} if torch.cuda.is_available() else on_cpu),
    )


def rollouts(model: str, policy: str | None, tokens: int, seed: int) -> Rollouts:
    engine, options = engine_of(model, policy), importlib.import_module("vllm").SamplingParams
    sampling = options(max_tokens=tokens, logprobs=0, ignore_eos=True, seed=seed)
    start = time.perf_counter()
    results = engine.generate(list(PROMPTS), sampling, use_tqdm=False)
    seconds, new = time.perf_counter() - start, [result.outputs[0] for result in results]
    return Rollouts(
        seconds,
        [[*result.prompt_token_ids, *result.outputs[0].token_ids] for result in results],
        [[step[t].logprob for t, step in zip(o.token_ids, o.logprobs, strict=True)] for o in new],
    )


@torch.no_grad()
def log_ratios(model: Any, runs: list[Rollouts]) -> torch.Tensor:
    """Return the trainer's log-prob less the sampler's, for each sampled token."""
    found = []
    for run in runs:
        for sequence, sampled in zip(run.sequences, run.log_probs, strict=True):
            ids, new = torch.tensor(sequence, device=model.device), len(sampled)
            logits = model(ids[None, :-1], use_cache=False).logits[0, -new:]
            trained = logits.float().log_softmax(-1).gather(1, ids[-new:, None])[:, 0]
            found.append(trained.cpu().double() - torch.tensor(sampled))
    return torch.cat(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--policy", default="accurate")
    parser.add_argument("--tokens", type=int, default=32, help="for each prompt, in each turn")
    parser.add_argument("--turns", type=int, default=4)
    given = parser.parse_args()
    os.environ.pop("FXPRECISION_POLICY", None)
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
    runs: dict[str | None, list[Rollouts]] = {None: [], given.policy: []}
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as stock, ProcessPoolExecutor(1, spawn) as governed:
        sides = list(zip(runs, (stock, governed), strict=True))
        for warm_up in [pool.submit(rollouts, given.model, name, 2, 0) for name, pool in sides]:
            warm_up.result()
        for seed in range(given.turns):
            for name, pool in sides:
                runs[name].append(
                    pool.submit(rollouts, given.model, name, given.tokens, seed).result()
                )
    model, rows = loading.with_weights(given.model, "bfloat16", None, trust=False).model, []
    for sampler, trainer in ((None, None), (given.policy, None), (given.policy, given.policy)):
        with fxprecision.apply(model, policy=trainer) if trainer else contextlib.nullcontext():
            gaps = log_ratios(model, runs[sampler])
        speeds = [len(PROMPTS) * given.tokens / run.seconds for run in runs[sampler]]
        speed = f"{statistics.median(speeds):.1f} ({min(speeds):.1f} to {max(speeds):.1f})"
        kl = float((gaps.expm1() - gaps).mean())
        rows.append([sampler or "none", trainer or "none", speed, float(gaps.abs().mean()), kl])
    print(tabulate(rows, ["vLLM", "transformers", "tokens/s", "mean log-prob gap", "KL (k3)"]))


if __name__ == "__main__":
    main()
