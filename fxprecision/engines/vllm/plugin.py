"""The entry point that vLLM calls in each of its processes.

A policy may arrive in the engine's config, which does not exist yet, so two methods are wrapped
to look for one. Where there is none they do nothing, and nothing more is imported.
"""

import functools
import importlib
import os
from typing import Any

from fxprecision.engines.vllm.hooks import KEY
from fxprecision.errors import PolicyError


def is_wanted(config: Any = None) -> bool:
    extra = getattr(config, "additional_config", None)
    return bool(os.environ.get("FXPRECISION_POLICY")) or (isinstance(extra, dict) and KEY in extra)


def _govern(own: Any) -> None:
    from fxprecision.engines.vllm import settings, worker

    if settings.is_hosted(given := settings.resolve_into(own.vllm_config)):
        from fxprecision.engines.vllm import hosting

        hosting.govern(own, given)
    else:
        worker.govern(own)


def register() -> None:
    try:
        config = importlib.import_module("vllm.config").VllmConfig
        finish_config = config.__post_init__
    except (ImportError, AttributeError) as error:
        if is_wanted():
            raise PolicyError(f"fxprecision cannot reach this vLLM's config: {error}") from None
        return
    if hasattr(finish_config, "looks_for_a_policy"):
        return

    @functools.wraps(finish_config)
    def with_the_policy(self: Any, *arguments: Any) -> None:
        if is_wanted(self) and self.model_config is not None:
            from fxprecision.engines.vllm import settings

            settings.resolve_into(self)
        finish_config(self, *arguments)

    with_the_policy.looks_for_a_policy = True  # type: ignore[attr-defined]
    config.__post_init__ = with_the_policy
    try:
        wrapper = importlib.import_module("vllm.v1.worker.worker_base").WorkerWrapperBase
        init_device = wrapper.init_device
    except (ImportError, AttributeError):
        return  # `resolve_into` names the missing hook if a policy is given

    @functools.wraps(init_device)
    def with_the_sites(self: Any, *arguments: Any, **named: Any) -> Any:
        result = init_device(self, *arguments, **named)
        if is_wanted(self.vllm_config):
            _govern(self.worker)
        return result

    wrapper.init_device = with_the_sites
