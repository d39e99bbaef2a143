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
    settings = Settings.read(given)
    if body_rules(settings.policy):
        raise PolicyError(
            f"{settings.policy!r} has a rule for the body, but vLLM runs its layers on kernels of "
            "its own; use the preset 'reproducible', which covers the sites"
        )
    config.additional_config = {**extra, KEY: settings.resolved()}
    return settings
