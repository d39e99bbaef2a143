"""Every part of SGLang that the plugin relies on. One that has moved stops the engine."""

import functools

from fxprecision.engines import hooks

_LAYERS = "sglang.srt.layers"

# The module, the name in it, and the parameters that a function must begin with.
BUILD = ("sglang.srt.model_loader.loader", "_initialize_model", "model_config")
START = ("sglang.srt.managers.scheduler", "Scheduler.init_model_worker", "self")
STATE = (START[0], "Scheduler.get_internal_state", "self")
OPTIONS = ("sglang.srt.runtime_context", "get_exec")
STAGES = (OPTIONS[0], "get_parallel")
TOP_K = (f"{_LAYERS}.moe.topk", "TopK")
LINEAR = (f"{_LAYERS}.linear", "LinearBase")
REPLICATED = (LINEAR[0], "ReplicatedLinear")
HEAD = (f"{_LAYERS}.logits_processor", "LogitsProcessor")
TABLE = (f"{_LAYERS}.vocab_parallel_embedding", "VocabParallelEmbedding")
WHOLE_KERNELS = (
    ("sglang.srt.kernel_plugins.nvidia.binding", "megakernel_enabled"),
    ("sglang.srt.kernel_plugins.amd.binding", "_backend"),
)
# For a hosted model.
_RUNNER, _ARGUMENTS = "sglang.srt.model_executor", "sglang.srt.arg_groups"
LOAD = (f"{_RUNNER}.model_runner", "ModelRunner.load_model", "self")
ARCHITECTURE = ("sglang.srt.model_loader.utils", "get_model_architecture", "model_config")
GRAPHS = (LOAD[0], "ModelRunner.init_cuda_graphs", "self", "capture_decode_cuda_graph")
BACKENDS = (f"{_RUNNER}.model_runner_components.attention_backend_setup", "AttentionBackends")
BUILD_BACKENDS = (BACKENDS[0], "build_attention_backends", "model_runner")
BACKEND = (f"{_LAYERS}.attention.base_attn_backend", "AttentionBackend")
CAPTURING = (f"{_RUNNER}.runner_utils.capture_mode", "get_is_capture_mode")
CAPTURER = ("sglang.srt.state_capturer.routed_experts", "get_global_experts_capturer")
HYBRID = ("sglang.srt.configs.hybrid_arch", "mambaish_config")
MODEL_OPTIONS, SCHEDULE = (OPTIONS[0], "get_model"), (OPTIONS[0], "get_schedule")
RESOLUTION = (f"{_ARGUMENTS}.resolution_hooks", "register_resolution_hook")
RESOLVING = (f"{_ARGUMENTS}.model_override_base", "resolving_view")
DECLARE = (f"{_ARGUMENTS}.overrides", "declare_resolution")
EXTRA_BUFFER = (DECLARE[0], "supports_mamba_cache_extra_buffer", "view")
_OTHERS = (
    LOAD,
    ARCHITECTURE,
    GRAPHS,
    BUILD_BACKENDS,
    EXTRA_BUFFER,
    *WHOLE_KERNELS,
    (TOP_K[0], "TopK.forward_native", "self", "hidden_states", "router_logits"),
    (HEAD[0], "LogitsProcessor._compute_lm_head", "self", "hidden_states", "lm_head"),
    (HEAD[0], "LogitsProcessor._get_logits", "self"),
    (HEAD[0], "LogitsProcessor._is_lm_head_vp"),
)

find = functools.partial(hooks.find, "SGLang", "1.0")


def check() -> None:
    for hook in (BUILD, START, STATE, OPTIONS, STAGES, TOP_K, REPLICATED, HEAD, TABLE, *_OTHERS):
        find(*hook)
