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
_OTHERS = (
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
