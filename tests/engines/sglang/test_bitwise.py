"""The real SGLang server under `bitwise`, against a training pass in transformers."""

import base64
import os

import numpy as np
import pytest
import torch

import fxprecision
from benchmarks.servers import Stopped
from tests.engines.checkpoints import PROMPTS, WIDE, checkpoint, identical_share, trainer
from tests.engines.sglang.server import served
from tests.support.helpers import slow

FLAGS = "--chunked-prefill-size 64 --max-running-requests 4 --admin-api-key test"


def rollouts(server, prompts=PROMPTS, temperature=1.0, **options):
    """Return each sequence with its last tokens' log-probs, and all else that the server said."""
    sampling = {"temperature": temperature, "max_new_tokens": 20, "ignore_eos": True}
    request = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True, **options}
    results = server.http.post(f"{server.url}/generate", json=request, timeout=600).json()
    found = []
    for prompt, result in zip(prompts, results, strict=True):
        meta = result["meta_info"]
        steps = meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]
        found.append((prompt + result["output_ids"], [step[0] for step in steps]))
    return found, [result["meta_info"] for result in results]


@pytest.mark.parametrize(
    ("name", "ranks", "compiled"),
    [
        ("qwen3_next", 2, False),
        slow("qwen3_next", 1, True),
        slow("qwen3_5_moe_text", 1, False),
        *(slow(name, ranks, False) for name in ("llama", "qwen3_moe") for ranks in (1, 2)),
        slow("deepseek_v3", 1, False),
        slow("gemma2", 1, False),
    ],
)
def test_each_log_prob_is_a_trainers_also_after_an_update(name, ranks, compiled, tmp_path):
    sizes = WIDE | ({"sliding_window": 40, "head_dim": 64} if name == "gemma2" else {})
    first, second = (checkpoint(name, tmp_path / str(seed), seed, **sizes) for seed in (0, 1))
    flags = f"{FLAGS} --tp-size {ranks}" + " --disable-decode-cuda-graph" * (not compiled)
    flags += " --enable-return-routed-experts" * ("qwen3" in name)
    env = {"TORCHDYNAMO_DISABLE": str(int(not compiled)), "OMP_NUM_THREADS": "1"}
    env["SGLANG_NCCL_SO_PATH"] = os.devnull  # a CPU build of torch has no NCCL
    env["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(map(str, sorted(os.sched_getaffinity(0))[:ranks]))
    with served(first, tmp_path, "bitwise", flags=flags, **env) as server:
        sampled, _ = rollouts(server, logprob_start_len=0)
        # A later turn finds the whole of its first one in the radix cache.
        turns = [[*ids, 7, 8] for ids, _ in sampled]
        again, said = rollouts(server, turns, return_routed_experts="qwen3" in name)
        sampled += again + rollouts(server, PROMPTS[1:2])[0]
        update = {"model_path": second}
        server.http.headers["Authorization"] = "Bearer test"
        assert server.http.post(f"{server.url}/update_weights_from_disk", json=update).json()[
            "success"
        ]
        updated, _ = rollouts(server, temperature=0.7)
        report = server.get("server_info").json()["internal_states"][0]["fxprecision"]
    model, bound = trainer(first)
    assert (
        identical_share(model, sampled) == 1 and report["fingerprint"] == bound.policy.fingerprint
    )
    assert identical_share(trainer(second)[0], updated, 0.7) == 1
    assert max(meta["cached_tokens"] for meta in said) > 64
    for (ids, _), meta in zip(again, said, strict=True) if "qwen3" in name else ():
        with fxprecision.record_routing(model) as recorded:
            model(torch.tensor([ids[:-1]]))
        heard = np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32)
        assert heard.tolist() == recorded.ids.flatten().tolist()


@pytest.mark.slow
def test_the_server_stops_and_names_the_flag(tmp_path):
    path = checkpoint("llama", tmp_path)
    with pytest.raises(Stopped) as stopped, served(path, tmp_path, "bitwise", flags="--pp-size 2"):
        pass
    assert str(stopped.value).strip().endswith("leave out --pp-size")
