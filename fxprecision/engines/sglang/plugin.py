"""The entry point that SGLang calls in each of its processes. With no policy it does nothing."""

import functools
import importlib
import os
from typing import Any

from fxprecision.aliases import Function


def _scheduler_module() -> Any:
    """Return the code for this scheduler: a hosted model, or a policy for SGLang's own."""
    from fxprecision.engines.sglang import hooks, options

    deterministic = hooks.find(*hooks.OPTIONS)().deterministic.enable_deterministic_inference
    name = "hosting" if options.is_hosted(deterministic) else "scheduler"
    return importlib.import_module(f"fxprecision.engines.sglang.{name}")


def _around(name: str, original: Function, *arguments: object, **named: object) -> object:
    around = getattr(_scheduler_module(), name, None)
    return around(original, *arguments, **named) if around else original(*arguments, **named)


def _around_state(state: Function, scheduler: object, *rest: object) -> Any:
    """Add the report to what `/server_info` returns."""
    result = state(scheduler, *rest)
    result.internal_state["fxprecision"] = _scheduler_module().report_of(scheduler)
    return result


def register() -> None:
    if not os.environ.get("FXPRECISION_POLICY"):
        return
    try:
        from fxprecision.engines.settings import Settings
        from fxprecision.engines.sglang import hooks, options

        Settings.read({})
        hooks.check()
        hooks.find(*hooks.RESOLUTION)("handle_model_source_paths")(options.resolve)
        registry = importlib.import_module("sglang.srt.plugins.hook_registry")
        for (module, name, *_), hook in (
            (hooks.BUILD, functools.partial(_around, "around_building")),
            (hooks.ARCHITECTURE, functools.partial(_around, "around_architecture")),
            (hooks.START, functools.partial(_around, "around_start")),
            (hooks.LOAD, functools.partial(_around, "around_loading")),
            (hooks.BUILD_BACKENDS, functools.partial(_around, "around_backends")),
            (hooks.GRAPHS, functools.partial(_around, "around_graphs")),
            (hooks.EXTRA_BUFFER, options.around_extra_buffer),
            (hooks.STATE, _around_state),
        ):
            registry.HookRegistry.register(f"{module}.{name}", hook, registry.HookType.AROUND)
    except Exception as error:  # SGLang would only log it, and serve without the policy
        raise SystemExit(f"fxprecision: error: {error}") from error
