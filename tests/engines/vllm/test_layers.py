"""What the CPU runner cannot start, inside vLLM's real classes."""

import pytest
import torch
from vllm.config import LoRAConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import (
    cleanup_dist_env_and_memory,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.lora.layers import LogitsProcessorWithLoRA, LoRAMapping, ReplicatedLinearWithLoRA
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

import fxprecision
from benchmarks import rivals
from fxprecision.engines.vllm import worker
from tests.support.helpers import BF16, BOUND, FP32, error, exact, randn


@pytest.fixture
def config(tmp_path):
    config = VllmConfig(additional_config={"fxprecision": {"policy": "accurate"}})
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{tmp_path}/store", 0, "gloo")
        initialize_model_parallel()
        config.model_config = type("ModelConfig", (), {"dtype": BF16, "head_dtype": BF16})
        yield config
    cleanup_dist_env_and_memory()


def built(adapter, bias=False):
    model = torch.nn.Module()
    model.gate = GateLinear(128, 16, bias=bias, params_dtype=BF16, prefix="gate")
    model.lm_head = ParallelLMHead(256, 128, params_dtype=BF16)
    model.logits_processor = LogitsProcessor(256, scale=0.125, soft_cap=3.0)
    adapter.adopt(model)
    for parameter in model.parameters():
        parameter.data.normal_()
    return model


def test_the_benchmarks_rival_is_vllms_gate_on_our_weight():
    x, weight = randn(3, 128), randn(16, 128, dtype=FP32)
    assert error(rivals.vllms_gate(weight)["vLLM's gate"](x), exact(x, weight)) < BOUND


def logits_of(x, head):
    return (exact(x, head.weight) / 3).tanh() * 3 * 0.125


@torch.no_grad()
def test_a_gate_with_a_bias_and_a_drafts_shared_head_are_exact(config):
    adapter, x = worker.EngineAdapter(config), randn(5, 128, scale=0.1)
    target, draft = built(adapter, bias=True), built(adapter)
    assert error(target.gate(x)[0], exact(x, target.gate.weight, target.gate.bias)) < BOUND
    draft.lm_head = target.lm_head  # as EAGLE and MTP do, once both are loaded
    assert error(draft.logits_processor(draft.lm_head, x), logits_of(x, target.lm_head)) < BOUND


@torch.no_grad()
def test_lora_wrappers_keep_the_policy(config):
    model, x = built(worker.EngineAdapter(config)), randn(5, 128, scale=0.1)
    gate = ReplicatedLinearWithLoRA(model.gate)
    head = LogitsProcessorWithLoRA(model.logits_processor, 128, BF16, torch.device("cpu"), None)
    punica = PunicaWrapperCPU(8, 2, "cpu")
    for layer in (gate, head):
        layer.create_lora_weights(1, LoRAConfig(max_lora_rank=8, lora_dtype=BF16))
        layer.set_mapping(punica)
    punica.update_metadata(LoRAMapping([1] * 5, [1] * 5, False), [1], 1, 256)
    logits = gate(x)[0]
    assert logits.dtype == FP32
    assert error(logits, exact(x, model.gate.weight)) < BOUND
    assert error(head(model.lm_head, x), logits_of(x, model.lm_head)) < BOUND


@torch.no_grad()
def test_vllms_batch_invariance_holds_at_the_sites(config, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    adapter, x = worker.EngineAdapter(config), randn(67, 128)
    model = built(adapter)
    assert adapter.policy == fxprecision.Policy.load("reproducible")
    for site in (lambda x: model.gate(x)[0], lambda x: model.logits_processor(model.lm_head, x)):
        for size in (1, 3, 16):
            assert torch.equal(torch.cat([site(part) for part in x.split(size)]), site(x))


@torch.no_grad()
def test_identical_gates_give_identical_graphs(config):
    adapter, x, graphs = worker.EngineAdapter(config), randn(5, 128), []
    for model in (built(adapter), built(adapter)):
        torch.compiler.reset()
        run = torch.compile(model.gate, backend=lambda g, _: graphs.append(g.code) or g)
        assert error(run(x)[0], exact(x, model.gate.weight)) < BOUND
        assert model.gate.fxprecision.kernels
    assert graphs[0] == graphs[1]


def kernel(routing_logits, routing_bias):
    return routing_logits.dtype, routing_bias.dtype


def test_a_contract_on_a_function_holds_in_the_whole_worker(config):
    contract = {"function": f"{__name__}.kernel", "arguments": {"routing_bias": "bfloat16"}}
    config.additional_config = {"fxprecision": {"policy": {"contracts": [contract]}}}
    adapter = worker.EngineAdapter(config)
    assert kernel(torch.ones(2), routing_bias=torch.ones(2)) == (FP32, BF16)
    adapter.judge_contracts()
    assert ["loses bits" in note for note in adapter.notes] == [True]
