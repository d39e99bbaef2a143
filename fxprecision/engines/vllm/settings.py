"""Reading the plugin's options, in the process that builds the engine's config."""

from fxprecision.aliases import VllmConfig
from fxprecision.engines.settings import Settings
from fxprecision.engines.vllm import hooks
from fxprecision.engines.vllm.hooks import KEY
from fxprecision.errors import PolicyError
from fxprecision.policy.model import body_rules

_SWITCH = "VLLM_BATCH_INVARIANT=1"


def is_hosted(settings: Settings) -> bool:
    """Whether the body runs as a transformers model. `_SWITCH` keeps a GPU's for vLLM's kernels."""
    on_a_gpu = not hooks.find(*hooks.PLATFORM).is_cpu()
    return bool(body_rules(settings.policy)) and not (on_a_gpu and hooks.find(*hooks.INVARIANT))


def remedy() -> str:
    """Say what is left to a user whose engine cannot have a trainer's bits."""
    return (
        f"To go on without a trainer's bits, use the preset 'reproducible', or on a GPU set "
        f"{_SWITCH}, with which vLLM agrees with itself"
    )


def _unserved(config: VllmConfig) -> list[str]:
    """Return what to set in place of each option that a hosted model cannot honour."""
    model, ranks = config.model_config, config.parallel_config
    extras = getattr(config, "aux_output_config", model)
    in_use = {
        "tensor_parallel_size=1": ranks.tensor_parallel_size > 1,
        "pipeline_parallel_size=1": ranks.pipeline_parallel_size > 1,
        "prefill_context_parallel_size=1": ranks.prefill_context_parallel_size > 1,
        "enable_expert_parallel=False": ranks.enable_expert_parallel,
        "enable_lora=False": config.lora_config,
        "speculative_config=None": config.speculative_config,
        "kv_transfer_config=None": config.kv_transfer_config,
        "kv_cache_dtype='auto'": config.cache_config.cache_dtype != "auto",
        "enable_prompt_embeds=False": model.enable_prompt_embeds,
        "enable_return_routed_experts=False": extras.enable_return_routed_experts,
        "VLLM_BATCH_INVARIANT=0 on a CPU": hooks.find(*hooks.INVARIANT),
        "runner='generate'": model.runner_type != "generate",
        "a model that is not quantised": model.quantization,
        "a model for text alone": model.is_multimodal_model or model.is_encoder_decoder,
        "a model with no recurrent layer": model.is_hybrid or model.is_attention_free,
    }
    return [needed for needed, found in in_use.items() if found]


def _prepare_to_host(config: VllmConfig, settings: Settings) -> None:
    if needs := _unserved(config) + ["kernel='auto'"] * (settings.kernel != "auto"):
        raise PolicyError(
            f"{settings.policy!r} has a rule for the body, which in vLLM needs "
            f"{', '.join(needs)}. {remedy()}"
        )
    if not config.model_config.enforce_eager:
        config.model_config.enforce_eager = True
        hooks.logger().warning(
            "fxprecision: under a rule for the body, vLLM runs the model's transformers code "
            "eagerly, with no CUDA graphs"
        )


def resolve_into(config: VllmConfig) -> Settings:
    """Put the policy's meaning into `additional_config`, and return the settings.

    From there it reaches every worker, on any machine, and the key of vLLM's compile cache.
    """
    hooks.check_version()
    hooks.find(*hooks.WORKER)
    extra = config.additional_config
    if not isinstance(extra, dict):
        raise PolicyError("fxprecision needs vLLM's additional_config to be a dict")
    given = extra.get(KEY, {})
    if not isinstance(given, dict):
        raise PolicyError(f'additional_config["{KEY}"] must be a mapping such as {{"policy": ...}}')
    settings = Settings.read(given)
    if getattr(config.kernel_config, "monokernel", False) and any(
        r.role == "router" for r in settings.policy.rules
    ):
        raise PolicyError(
            "with --monokernel, decoding reads the routers' weights in its own kernel, outside "
            "the policy; leave that option out, or give the policy no rule for routers"
        )
    if is_hosted(settings):
        _prepare_to_host(config, settings)
    else:
        settings = settings.under("vLLM", hooks.find(*hooks.INVARIANT), _SWITCH)
    config.additional_config = {**extra, KEY: settings.resolved()}
    return settings
