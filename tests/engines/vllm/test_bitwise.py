"""The real engine under `bitwise`, against a training pass in transformers."""

import functools

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import fxprecision
from tests.engines.checkpoints import (
    COMMON,
    CONFIGS,
    IDS,
    PROMPTS,
    WIDE,
    checkpoint,
    identical_share,
    trainer,
)
from tests.engines.vllm.models import engine
from tests.support.helpers import BF16, slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUSY = {
    "max_model_len": 192,
    "max_num_batched_tokens": 96,
    "max_num_seqs": 4,
    "block_size": 32,
    "enable_prefix_caching": True,
}


def rollouts(llm, temperature=1.0, prompts=PROMPTS, lora=None, **options):
    """Return each sequence, and the log-probs that the engine gave for its last tokens."""
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=temperature, max_tokens=30, logprobs=0, ignore_eos=True, seed=1, **options
    )
    found = []
    for result in llm.generate(
        [{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False, lora_request=lora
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


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return checkpoint("qwen3_moe", tmp_path_factory.mktemp("models"), **WIDE)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (SMOL, None),
        ("gemma2", {"sliding_window": 40, "head_dim": 64, "tie_word_embeddings": True}),
        slow("mistral", {"sliding_window": 40}),
        slow("granitemoe", {"logits_scaling": 6.0, "tie_word_embeddings": True}),
        slow("gpt_oss", {"sliding_window": 40, "num_local_experts": 8, "head_dim": 64}),
        slow("glm4_moe", {}),
        slow("falcon_h1", {"mamba_d_ssm": 256, "mamba_n_heads": 8, "mamba_d_state": 16}),
        slow("mamba2", {"num_heads": 8, "state_size": 16, "n_groups": 1}),
    ],
)
def test_each_log_prob_is_a_trainers_in_any_batch(name, options, tmp_path):
    path = name if options is None else checkpoint(name, tmp_path, **WIDE | options)
    seen = engine(path, env={"FXPRECISION_POLICY": "bitwise"}, scenario=served, **BUSY)
    model, report = trainer(path)
    assert seen["alone"] == seen["together"][:3]
    assert [ids for ids, _ in seen["with prompts"]] == [ids for ids, _ in seen["together"]]
    assert identical_share(model, seen["together"] + seen["with prompts"]) == 1
    assert seen["report"]["fingerprint"] == report.policy.fingerprint
    assert "Body: invariant" in seen["log"]


def adapter(path, folder, seed, **options):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(path, dtype=BF16)
    layers = [name for name, m in model.model.named_modules() if isinstance(m, torch.nn.Linear)]
    # peft takes a dense MLP's names in a MoE for those of its experts.
    layers = [name for name in layers if ".mlp." not in name or "moe" not in str(model.config)]
    targets = "|".join(f"model.{name}" for name in layers[seed % 2 :: seed])
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, **options)
    peft.get_peft_model(model, config).save_pretrained(folder / f"adapter{seed}")
    return str(folder / f"adapter{seed}")


def with_adapters(folders, llm):
    """Each prompt runs with each adapter and with none, all at once, in too small a cache."""
    from vllm.lora.request import LoRARequest

    requests = [None, *(LoRARequest(each, i + 1, each) for i, each in enumerate(folders))]
    every = {"prompts": [p for p in PROMPTS for _ in requests], "lora": requests * len(PROMPTS)}
    found = [rollouts(llm, prompts=PROMPTS[2:3], lora=each)[0] for each in requests for _ in "12"][
        1::2
    ]
    found += rollouts(llm, **every) + rollouts(llm, **every, prompt_logprobs=0)
    counters = {each.name: getattr(each, "value", None) for each in llm.get_metrics()}
    work = llm.collective_rpc("compiled_graphs")
    return {"sampled": found, "counters": counters, "graphs": work}


@pytest.mark.parametrize(
    ("name", "ranks", "compiled"),
    [
        ("qwen3_5_moe_text", 1, True),
        ("deepseek_v3", 2, False),
        *(slow(name, 1, True) for name in ("llama", "qwen3_moe", "deepseek_v3")),
        *(
            slow(name, 2, True)
            for name in ("llama", "qwen3_moe", "deepseek_v3", "qwen3_5_moe_text")
        ),
    ],
)
def test_compiled_sharded_and_preempted_with_adapters_as_peft_has_them(
    name, ranks, compiled, tmp_path
):
    few = {"num_attention_heads": 4, "num_key_value_heads": 1, "num_hidden_layers": 4}
    few |= {"tie_word_embeddings": True, "vocab_size": 515}
    path = checkpoint(name, tmp_path, **WIDE | few if name == "llama" else WIDE)
    folders = [adapter(path, tmp_path, 1, r=4, lora_alpha=7)]
    folders += [adapter(path, tmp_path, 2, r=16, use_rslora=True, alpha_pattern={"o_proj": 3})]
    options = {"enforce_eager": not compiled, "tensor_parallel_size": ranks, "enable_lora": True}
    options |= {"max_loras": 1 + (name == "llama"), "max_cpu_loras": 2, "disable_log_stats": False}
    options |= {"num_gpu_blocks_override": 12 if "3_5" in name else 8}
    scenario = functools.partial(with_adapters, folders)
    seen = engine(path, "bitwise", {"VLLM_MLA_DISABLE": "0"}, scenario=scenario, **BUSY | options)
    for i, folder in enumerate([None, *folders]):
        model = AutoModelForCausalLM.from_pretrained(path, dtype=BF16)
        model = peft.PeftModel.from_pretrained(model, folder) if folder else model
        fxprecision.apply(model, policy="bitwise")
        assert identical_share(model, seen["sampled"][i::3]) == 1
        assert identical_share(model, seen["sampled"][(i + 1) % 3 :: 3][:1]) < 0.1
    assert seen["counters"]["vllm:num_preemptions"] and seen["counters"]["vllm:prefix_cache_hits"]
    # One graph for a lone token and one for more, for each kind of layer.
    assert seen["graphs"] == [compiled * (4 if "3_5" in name else 2)] * ranks


@pytest.mark.slow
def test_hf_overrides_choose_the_trainers_implementations(qwen):
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    seen = engine(qwen, "bitwise", scenario=served, hf_overrides=options, **BUSY)
    assert identical_share(trainer(qwen, **options)[0], seen["together"]) == 1
    assert "bfloat16 weights, eager attention, eager experts" in seen["log"]


@pytest.mark.slow
def test_without_the_body_the_same_test_fails(qwen):
    seen = engine(qwen, "reproducible", scenario=served, **BUSY)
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
    second = checkpoint("qwen3_moe", tmp_path, seed=1, **WIDE)
    options = {"logprobs_mode": "processed_logprobs", "num_gpu_blocks_override": 8}
    seen = engine(
        qwen, "bitwise", scenario=functools.partial(updated, qwen, second), **BUSY, **options
    )
    assert identical_share(trainer(second)[0], seen["sent"], 0.7) == 1
    assert identical_share(trainer(qwen)[0], seen["reloaded"], 0.7) == 1


_ROPE = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
STOPS = {
    "VLLM_BATCH_INVARIANT=0 on a CPU": {"env": {"VLLM_BATCH_INVARIANT": "1"}},
    "pipeline_parallel_size=1": {"pipeline_parallel_size": 2},
    "max_model_len to 64": {
        "hf_overrides": {"rope_parameters": _ROPE, "max_position_embeddings": 64}
    },
}


@pytest.mark.parametrize("cause", STOPS)
def test_the_engine_stops_and_names_what_to_set(qwen, cause):
    printed = engine(qwen, "bitwise", check=False, **STOPS[cause]).split("Traceback")[-1]
    last = [line for line in printed.splitlines() if line.strip() and "[rank0]:[W" not in line][-1]
    assert cause in last and "VLLM_BATCH_INVARIANT=1" in last, printed


def steps_and_experts(llm):
    from vllm import SamplingParams

    from benchmarks.vllm_speed import work_of

    sampling, work = SamplingParams(max_tokens=9, ignore_eos=True), []
    results = llm.generate([{"prompt_token_ids": p} for p in PROMPTS], sampling, use_tqdm=False)
    for length in (3, 90):
        llm.llm_engine.add_request("0", {"prompt_token_ids": IDS[:length]}, sampling)
        for _ in range(3):
            llm.llm_engine.step()
        work.append(work_of(llm.llm_engine))
        llm.llm_engine.abort_request(["0"])
    routed = [
        (r.prompt_token_ids + list(r.outputs[0].token_ids), r.outputs[0].routed_experts.tolist())
        for r in results
    ]
    return {"work": work, "routed": routed}


@pytest.mark.parametrize("compiled", [False, slow(True)])
def test_routed_experts_are_a_trainers_and_a_decode_step_copies_no_keys(compiled, tmp_path):
    path = checkpoint("glm4_moe", tmp_path, **WIDE, num_hidden_layers=3, first_k_dense_replace=1)
    options = {"enable_return_routed_experts": True, "enforce_eager": not compiled}
    seen, model = (
        engine(path, "bitwise", scenario=steps_and_experts, **BUSY, **options),
        trainer(path)[0],
    )
    for ids, experts in seen["routed"]:
        with fxprecision.record_routing(model) as recorded:
            model(torch.tensor([ids[:-1]]))
        assert torch.equal(torch.tensor(experts)[:, 1:], recorded.ids[0])
    short, long = seen["work"]
    assert short == long and (long["passes"], long["host syncs"]) == (1, 0)


@pytest.mark.parametrize("kind", ["qwen3_5_moe", slow("qwen2_5_vl")])
def test_a_checkpoint_for_images_serves_text(kind, tmp_path):
    text = COMMON | WIDE | (CONFIGS["qwen3_5_moe_text"] if "moe" in kind else {})
    if "moe" not in kind:
        text["rope_parameters"] = {"rope_type": "default", "mrope_section": [16, 24, 24]}
    tower = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 256,
    }
    config = AutoConfig.for_model(kind, text_config=text, vision_config=tower)
    AutoModelForImageTextToText.from_config(config, dtype=BF16).save_pretrained(tmp_path)
    seen = engine(str(tmp_path), "bitwise", scenario=served, **BUSY)
    model = AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=BF16)
    fxprecision.apply(model, policy="bitwise")
    assert identical_share(model, seen["together"] + seen["with prompts"]) == 1
    assert "serves text alone" in seen["log"]


def on_the_gpus_runner(folder, llm):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    runner = type(llm.llm_engine.model_executor.driver_worker.model_runner)
    found = {"plain": rollouts(llm, prompts=PROMPTS[:3]), "runner": str(runner.__mro__)}
    found["adapted"] = rollouts(llm, prompts=PROMPTS[3:], lora=LoRARequest("a", 1, folder))
    (result,) = llm.generate({"prompt_token_ids": PROMPTS[4]}, SamplingParams(max_tokens=1))
    return found | {"routed": result.outputs[0].routed_experts.tolist()}


def test_the_runner_of_a_gpu_serves_it_too(tmp_path, monkeypatch):
    """Under Triton's interpreter, vLLM's CPU runner is a subclass of that one."""
    for name, value in {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}.items():
        monkeypatch.setenv(name, value)
    path = checkpoint("qwen3_5_moe_text", tmp_path, **WIDE)
    scenario = functools.partial(on_the_gpus_runner, folder := adapter(path, tmp_path, 1, r=4))
    options = BUSY | {
        "enable_lora": True,
        "enable_return_routed_experts": True,
        "scenario": scenario,
    }
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"}
    seen, model = engine(path, "bitwise", env, start="spawn", **options), trainer(path)[0]
    assert "GPUModelRunner" in seen["runner"] and identical_share(model, seen["plain"]) == 1
    with fxprecision.record_routing(model) as recorded:
        model(torch.tensor(PROMPTS[4:]))
    assert recorded.ids[0].tolist() == seen["routed"]
    model = peft.PeftModel.from_pretrained(model, folder)
    fxprecision.apply(model, policy="bitwise")
    assert identical_share(model, seen["adapted"]) == 1
