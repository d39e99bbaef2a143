"""Every part of vLLM that the plugin relies on. One that has moved stops the engine."""

import functools
import importlib
import re
import sys
from logging import Logger
from types import ModuleType
from typing import Any

from fxprecision.aliases import VllmConfig
from fxprecision.engines import hooks
from fxprecision.errors import PolicyError

KEY = "fxprecision"  # of our options in `additional_config`
OLDEST = (0, 33)
_LAYERS, _MOE = "vllm.model_executor.layers", "vllm.model_executor.layers.fused_moe"

# The module, the name in it, and the parameters that a function must begin with.
WORKER = ("vllm.v1.worker.worker_base", "WorkerWrapperBase.init_device")
GATE = (f"{_MOE}.router.gate_linear", "GateLinear")
HEAD = (f"{_LAYERS}.logits_processor", "LogitsProcessor")
TABLE = (f"{_LAYERS}.vocab_parallel_embedding", "VocabParallelEmbedding")
RUNNER = (f"{_MOE}.runner.moe_runner", "MoERunner")
MOE_CONFIG = (f"{_MOE}.config", "FusedMoEConfig")
EXPERTS = (f"{_MOE}.modular_kernel", "FusedMoEExperts")
BUILT = ("vllm.model_executor.model_loader.utils", "record_metadata_for_reloading", "model")
INVARIANT = ("vllm.envs", "VLLM_BATCH_INVARIANT")
PLATFORM = ("vllm.platforms", "current_platform")
_OTHERS = (
    (RUNNER[0], "MoERunner._apply_quant_method", "self", "hidden_states", "router_logits"),
    (GATE[0], "GateLinear.forward", "self", "x"),
    (GATE[0], "GateLinear.set_out_dtype", "self", "out_dtype"),
    (HEAD[0], "LogitsProcessor._apply_head", "self", "lm_head", "hidden_states", "embedding_bias"),
    (MOE_CONFIG[0], "FusedMoEConfig.router_logits_dtype"),
    (EXPERTS[0], "FusedMoEExperts.is_supported_config", "cls", "moe_config"),
)
# For a hosted model.
ARCHITECTURE = (BUILT[0], "get_model_architecture", "model_config")
ATTENTION = (f"{_LAYERS}.attention", "Attention", "num_heads", "head_size", "scale")
BACKEND = ("vllm.v1.attention.backend", "AttentionBackend")
BUILDER = (BACKEND[0], "AttentionMetadataBuilder")
CONTEXT = ("vllm.forward_context", "get_forward_context")
LAYOUT = ("vllm.v1.kv_cache_interface", "KVCacheLayout.LBHNC")
GRAPHS = (BACKEND[0], "AttentionCGSupport.UNIFORM_BATCH")
BREAK = ("vllm.compilation.breakable_cudagraph", "eager_break_during_capture")
RECURRENT = (f"{_LAYERS}.mamba.abstract", "MambaBase")
STATE_KIND = (RECURRENT[0], "MambaAttentionBackendEnum.LINEAR")
COPY_STATE = (f"{_LAYERS}.mamba.mamba_utils", "get_temporal_copy_spec")
CURRENT = ("vllm.config", "set_current_vllm_config")
ENGINES = ("vllm.v1.engine.llm_engine", "LLMEngine"), ("vllm.v1.engine.async_llm", "AsyncLLM")
RANKS = ("vllm.distributed", "get_tp_group")
ADAPTER_FOLDER = ("vllm.lora.utils", "get_adapter_absolute_path")
NO_ADAPTER = ("vllm.exceptions", "LoRAAdapterNotFoundError")
LOG_PROBS, _RUNNERS = "compute_token_logprobs", "vllm.v1.worker"
_SAMPLERS = [
    f"{_RUNNERS}.{name}"
    for name in ("cpu.logprob", "gpu.sample.logprob", "gpu.sample.prompt_logprob")
]


def _version() -> str:
    return importlib.import_module("vllm").__version__


def logger() -> Logger:
    return importlib.import_module("vllm.logger").init_logger("vllm.fxprecision")


def extras_of(config: VllmConfig) -> Any:
    """Return the part of a config that has `enable_return_routed_experts`."""
    return getattr(config, "aux_output_config", config.model_config)


def check_version() -> None:
    """Raise `PolicyError` for too old a vLLM. A build with no number is judged by its hooks."""
    number = re.match(r"(\d+)\.(\d+)(?!\.dev)", _version())
    if number and tuple(map(int, number.groups())) < OLDEST:
        wanted = ".".join(map(str, OLDEST))
        raise PolicyError(f"fxprecision needs vLLM {wanted} or later, but this is {_version()}")


find = functools.partial(hooks.find, "vLLM", "0.36")


def check() -> None:
    for hook in (GATE, HEAD, TABLE, RUNNER, MOE_CONFIG, EXPERTS, BUILT, *_OTHERS):
        find(*hook)


def samplers() -> list[ModuleType]:
    """Return the modules that hold `LOG_PROBS`, once the worker's runner has imported its own."""
    names = [name for name in _SAMPLERS if name in sys.modules] or _SAMPLERS
    for name in names:
        find(name, LOG_PROBS, "logits", "token_ids")
    return [sys.modules[name] for name in names]
