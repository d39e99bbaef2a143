"""Whether SGLang hosts the model, and fitting its options to that as they are resolved."""

from typing import Any

from fxprecision.aliases import Function
from fxprecision.engines.settings import Settings
from fxprecision.engines.sglang import hooks
from fxprecision.errors import CoverageError
from fxprecision.policy.model import body_rules

SWITCH = "--enable-deterministic-inference"
# What a hosted model needs of each option.
_NEEDED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("pp_size", "dcp_size", "attn_cp_size", "attn_dp_size"), (1, None)),
    **dict.fromkeys(("speculative_algorithm", "dllm_algorithm", "quantization"), (None,)),
    **dict.fromkeys(("rl_on_policy_target", "lora_paths", "enable_lora"), (None, False, [])),
    **dict.fromkeys(("is_embedding", "enable_eplb", "enable_two_batch_overlap"), (False,)),
    **dict.fromkeys(("enable_unified_memory", "enable_page_major_kv_layout"), (False,)),
    **dict.fromkeys(("enable_int8_mamba_checkpoint", "enable_linear_replayssm"), (False,)),
    **dict.fromkeys(("enable_hierarchical_cache", "enable_hisparse"), (False,)),
    "mamba_radix_cache_strategy": ("no_buffer", "auto"),
    "disaggregation_mode": ("null",),
    "kv_cache_dtype": ("auto",),
}
_SET = {
    "disable_prefill_cuda_graph": True,  # those graphs are cut at SGLang's own attention layers
    "enable_torch_compile": False,  # we compile the layers
    "enable_multimodal": False,
    "disable_hybrid_swa_memory": True,
}


def is_hosted(deterministic: bool) -> bool:
    """`SWITCH` keeps the body for SGLang's own kernels."""
    return bool(body_rules(Settings.read({}).policy)) and not deterministic


def stop(needs: list[str]) -> CoverageError:
    return CoverageError(
        "To go on without a trainer's bits, use the preset 'reproducible', or on a GPU set "
        f"{SWITCH}, with which SGLang agrees with itself. For a trainer's bits under a rule for "
        f"the body: {'; '.join(needs)}"
    )


def resolve(arguments: Any, previous: Function) -> None:
    """A step of the resolution of `ServerArgs`, before those that look at the model."""
    previous(arguments)
    given = hooks.find(*hooks.RESOLVING)(arguments)
    if not is_hosted(given.enable_deterministic_inference):
        return
    if odd := [name for name, values in _NEEDED.items() if getattr(given, name) not in values]:
        raise stop([f"leave out --{name.replace('_', '-')}" for name in odd])
    hooks.find(*hooks.DECLARE)(arguments, "fxprecision", **_SET)


def around_extra_buffer(supports: Function, given: Any, *rest: object) -> bool:
    """A hosted model hands the radix cache no state from the middle of a step."""
    return not is_hosted(given.enable_deterministic_inference) and supports(given, *rest)
