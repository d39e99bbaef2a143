"""The entry point that SGLang calls in each of its processes. With no policy it does nothing."""

import importlib
import os


def register() -> None:
    if not os.environ.get("FXPRECISION_POLICY"):
        return
    try:
        from fxprecision.engines.settings import Settings
        from fxprecision.engines.sglang import hooks, scheduler

        Settings.read({})
        hooks.check()
        registry = importlib.import_module("sglang.srt.plugins.hook_registry")
        for (module, name, *_), hook in (
            (hooks.BUILD, scheduler.around_building),
            (hooks.START, scheduler.around_start),
            (hooks.STATE, scheduler.around_state),
        ):
            registry.HookRegistry.register(f"{module}.{name}", hook, registry.HookType.AROUND)
    except Exception as error:  # SGLang would only log it, and serve without the policy
        raise SystemExit(f"fxprecision: error: {error}") from error
