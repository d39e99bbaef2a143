"""Reading the plugin's options, in the process that builds the engine's config."""

from typing import Any

from fxprecision.engines.settings import Settings
from fxprecision.engines.vllm import hooks
from fxprecision.engines.vllm.hooks import KEY
from fxprecision.errors import PolicyError
from fxprecision.policy.model import body_rules


def resolve_into(config: Any) -> Settings:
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
    settings, invariant = Settings.read(given), hooks.find(*hooks.INVARIANT)
    if body_rules(settings.policy) and hooks.find(*hooks.PLATFORM).is_cpu():
        invariant = False  # there it changes none of vLLM's kernels
    settings = settings.under("vLLM", invariant, "VLLM_BATCH_INVARIANT=1")
    config.additional_config = {**extra, KEY: settings.resolved()}
    return settings
