"""The model of a policy, its sources and the presets."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    """Pickles of 0.1.0 name the classes here."""
    if name not in ("Policy", "Rule", "Contract"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("fxprecision.policy.model"), name)
