"""The real engine under `bitwise`, against a training pass in transformers."""

import functools

import pytest
import torch
from transformers import AutoModelForCausalLM

import fxprecision
from tests.engines.vllm.models import checkpoint, engine
from tests.support.helpers import BF16, slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_IDS = torch.randint(3, 500, (200,), generator=torch.Generator().manual_seed(0)).tolist()
# Two share their first blocks, one needs several chunks, and one is a single token.
PROMPTS = [_IDS[:70], [*_IDS[:67], 9], _IDS[50:200], _IDS[100:101], _IDS[7:20]]
BUSY = {
    "max_model_len": 192,
    "max_num_batched_tokens": 96,
    "max_num_seqs": 4,
    "block_size": 32,
    "enable_prefix_caching": True,
    "enforce_eager": False,
}
_WIDE = {"hidden_size": 256, "initializer_range": 0.08}


def rollouts(llm, temperature=1.0, prompts=PROMPTS, **options):
    """Return each sequence, and the log-probs that the engine gave for its last tokens."""
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=temperature, max_tokens=12, logprobs=0, ignore_eos=True, seed=1, **options
    )
    found = []
    for result in llm.generate(
        [{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False
    ):
        ids = [*result.prompt_token_ids, *result.outputs[0].token_ids]
        steps = [*(result.prompt_logprobs or [None])[1:], *result.outputs[0].logprobs]
        found.append((ids, [s[t].logprob for t, s in zip(ids[-len(steps) :], steps, strict=True)]))
    return found


def served(llm):
    return {
        "together": rollouts(llm),
        "alone": [rollouts(llm, prompts=[prompt])[0] for prompt in PROMPTS[:3]],
        "with prompts": rollouts(llm, prompt_logprobs=0),
        "report": llm.collective_rpc("fxprecision_report")[0],
    }


def trainer(path, **options):
    model = AutoModelForCausalLM.from_pretrained(path, dtype=BF16, **options)
    return model, fxprecision.apply(model, policy="bitwise").report


def identical_share(model, sampled, temperature=1.0):
    same = []
    for sequence, log_probs in sampled:
        ids = torch.tensor(sequence)
        logits = model(ids[None, :-1], use_cache=False).logits[0] / temperature
        trained = logits.log_softmax(-1).gather(1, ids[1:, None])[-len(log_probs) :, 0]
        same += (trained == torch.tensor(log_probs)).tolist()
    return sum(same) / len(same)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return checkpoint("qwen3_moe", tmp_path_factory.mktemp("models"), **_WIDE)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (SMOL, None),
        ("deepseek_v3", {}),
        slow("granitemoe", {"logits_scaling": 6.0, "tie_word_embeddings": True}),
        slow("gpt_oss", {"sliding_window": 40, "num_local_experts": 8, "head_dim": 64}),
        slow("gemma2", {"sliding_window": 40, "head_dim": 64, "tie_word_embeddings": True}),
        slow("glm4_moe", {}),
    ],
)
def test_each_log_prob_is_a_trainers_in_any_batch(name, options, tmp_path):
    path = name if options is None else checkpoint(name, tmp_path, **_WIDE | options)
    env = {"FXPRECISION_POLICY": "bitwise", "VLLM_MLA_DISABLE": "0"}
    seen = engine(path, env=env, scenario=served, **BUSY)
    model, report = trainer(path)
    assert seen["alone"] == seen["together"][:3]
    assert [ids for ids, _ in seen["with prompts"]] == [ids for ids, _ in seen["together"]]
    assert identical_share(model, seen["together"] + seen["with prompts"]) == 1
    assert seen["report"]["fingerprint"] == report.policy.fingerprint
    assert "Body: invariant" in seen["log"] and "no CUDA graphs" in seen["log"]


@pytest.mark.slow
def test_hf_overrides_choose_the_trainers_implementations(qwen):
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    seen = engine(qwen, "bitwise", scenario=served, hf_overrides=options, **BUSY)
    assert identical_share(trainer(qwen, **options)[0], seen["together"]) == 1
    assert "bfloat16 weights, eager attention, eager experts" in seen["log"]


@pytest.mark.slow
def test_without_the_body_the_same_test_fails(qwen):
    seen = engine(qwen, "reproducible", scenario=served, **BUSY | {"enforce_eager": True})
    assert identical_share(trainer(qwen)[0], seen["together"]) < 0.1


def updated(first, second, llm):
    """Send a trainer's weights one at a time, as TRL does, and then reload a checkpoint."""
    weights = list(AutoModelForCausalLM.from_pretrained(second, dtype=BF16).named_parameters())
    llm.apply_model(lambda model: [model.load_weights([pair]) for pair in weights])
    llm.reset_prefix_cache()
    found = {"sent": rollouts(llm, 0.7)}
    llm.collective_rpc("reload_weights", kwargs={"weights_path": first})
    llm.reset_prefix_cache()
    return found | {"reloaded": rollouts(llm, 0.7)}


def test_new_weights_a_temperature_and_a_full_cache_keep_the_bits(qwen, tmp_path):
    second = checkpoint("qwen3_moe", tmp_path, seed=1, **_WIDE)
    options = {"logprobs_mode": "processed_logprobs", "num_gpu_blocks_override": 8}
    seen = engine(
        qwen, "bitwise", scenario=functools.partial(updated, qwen, second), **BUSY, **options
    )
    assert identical_share(trainer(second)[0], seen["sent"], 0.7) == 1
    assert identical_share(trainer(qwen)[0], seen["reloaded"], 0.7) == 1


_ROPE = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
STOPS = {
    "VLLM_BATCH_INVARIANT=0 on a CPU": {"env": {"VLLM_BATCH_INVARIANT": "1"}},
    "tensor_parallel_size=1, enable_lora=False": {"tensor_parallel_size": 2, "enable_lora": True},
    "max_model_len to 64": {
        "hf_overrides": {"rope_parameters": _ROPE, "max_position_embeddings": 64}
    },
}


@pytest.mark.parametrize("cause", STOPS)
def test_the_engine_stops_and_names_what_to_set(qwen, cause):
    printed = engine(qwen, "bitwise", check=False, **STOPS[cause]).split("Traceback")[-1]
    assert cause in printed and "VLLM_BATCH_INVARIANT=1" in printed, printed
