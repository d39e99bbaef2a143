"""Reading the plugin's options, in the process that builds the engine's config."""

import torch

from fxprecision.aliases import VllmConfig
from fxprecision.engines.settings import Settings
from fxprecision.engines.vllm import hooks, last_line
from fxprecision.engines.vllm.hooks import KEY
from fxprecision.errors import PolicyError
from fxprecision.policy.model import body_rules
from fxprecision.tracing.rounded import is_mixed_precision

_SWITCH = "VLLM_BATCH_INVARIANT=1"


def is_hosted(settings: Settings) -> bool:
    """Whether the body runs as a transformers model. `_SWITCH` keeps a GPU's for vLLM's kernels."""
    on_a_gpu = not hooks.find(*hooks.PLATFORM).is_cpu()
    return bool(body_rules(settings.policy)) and not (on_a_gpu and hooks.find(*hooks.INVARIANT))


def _unserved(config: VllmConfig) -> list[str]:
    """Return what to set in place of each option that a hosted model cannot honour."""
    model, ranks, cache = config.model_config, config.parallel_config, config.cache_config
    shares_experts = ranks.data_parallel_size > 1 and ranks.enable_expert_parallel
    in_use = {
        "pipeline_parallel_size=1": ranks.pipeline_parallel_size > 1,
        "prefill_context_parallel_size=1": ranks.prefill_context_parallel_size > 1,
        "decode_context_parallel_size=1": ranks.decode_context_parallel_size > 1,
        "data_parallel_size=1 with enable_expert_parallel": shares_experts,
        "enable_eplb=False": ranks.enable_eplb,
        "enable_ep_weight_filter=False": ranks.enable_expert_parallel
        and ranks.enable_ep_weight_filter,
        "enable_dbo=False": ranks.use_ubatching,
        "speculative_config=None": config.speculative_config,
        "kv_transfer_config=None": config.kv_transfer_config,
        "kv_cache_dtype='auto'": cache.cache_dtype != "auto",
        "use_replayssm=False": getattr(cache, "use_replayssm", False),
        "enable_prompt_embeds=False": model.enable_prompt_embeds,
        "VLLM_BATCH_INVARIANT=0 on a CPU": hooks.find(*hooks.INVARIANT),
        "runner='generate'": model.runner_type != "generate",
        "a model that is not quantised": model.quantization,
        "a model without an encoder": model.is_encoder_decoder,
    }
    return [needed for needed, found in in_use.items() if found]


def _prepare_to_host(config: VllmConfig, settings: Settings) -> None:
    if needs := _unserved(config) + ["kernel='auto'"] * (settings.kernel != "auto"):
        wanted = [f"set {', '.join(needs)}"]
        raise last_line.stop(wanted)
    last_line.listen(config)
    model = config.model_config
    model.model_arch_config.is_deepseek_mla = False  # the pages hold whole keys
    if model.is_multimodal_model and not model.multimodal_config.language_model_only:
        model.multimodal_config.language_model_only = True
        hooks.logger().warning("fxprecision: under a rule for the body, vLLM serves text alone")
    if config.lora_config is not None and config.lora_config.lora_dtype in (None, "auto"):
        # peft computes in fp32, unless FSDP has rounded the adapter.
        config.lora_config.lora_dtype = model.dtype if is_mixed_precision() else torch.float32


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
    config.additional_config = {**config.additional_config, KEY: settings.resolved()}
    return settings
