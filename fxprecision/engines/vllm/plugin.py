"""The entry point that vLLM calls in each of its processes.

A policy may arrive in the engine's config, which does not exist yet, so two methods are wrapped
to look for one. Where there is none they do nothing, and nothing more is imported.
"""

import contextlib
import os
import pkgutil
from typing import Any

from fxprecision.aliases import Function, VllmConfig
from fxprecision.engines.vllm import hooks
from fxprecision.engines.vllm.hooks import KEY
from fxprecision.errors import PolicyError
from fxprecision.patching import patch


def is_wanted(config: VllmConfig | None = None) -> bool:
    extra = getattr(config, "additional_config", None)
    return bool(os.environ.get("FXPRECISION_POLICY")) or (isinstance(extra, dict) and KEY in extra)


def _finish_config(finish: Function, config: VllmConfig, *arguments: object) -> None:
    if os.environ.get("FXPRECISION_ROUTED_EXPERTS") == "1" and config.model_config is not None:
        # TRL has no way to pass this option to the engine that it builds.
        hooks.extras_of(config).enable_return_routed_experts = True
    if is_wanted(config) and config.model_config is not None:
        from fxprecision.engines.vllm import settings

        settings.resolve_into(config)
    finish(config, *arguments)


def _init_device(init: Function, wrapper: Any, *arguments: object, **named: object) -> object:
    result = init(wrapper, *arguments, **named)
    if is_wanted(wrapper.vllm_config):
        from fxprecision.engines.vllm import settings, worker

        if settings.is_hosted(given := settings.resolve_into(wrapper.worker.vllm_config)):
            from fxprecision.engines.vllm import hosting

            hosting.install_policy(wrapper.worker, given)
        else:
            worker.install_policy(wrapper.worker)
    return result


def register() -> None:
    try:
        patch(pkgutil.resolve_name("vllm.config:VllmConfig"), "__post_init__", _finish_config)
    except (ImportError, AttributeError) as error:
        if is_wanted():
            raise PolicyError(f"fxprecision cannot reach this vLLM's config: {error}") from None
    with contextlib.suppress(ImportError, AttributeError):  # `resolve_into` names a missing hook
        wrapper = pkgutil.resolve_name("vllm.v1.worker.worker_base:WorkerWrapperBase")
        patch(wrapper, "init_device", _init_device)
