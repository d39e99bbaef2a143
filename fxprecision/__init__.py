"""fp32's answers at bf16's speed, for MoE routers and the lm_head.

    torch.compile(model, backend="fxprecision")

Names load on first use, and no subpackage's `__init__` imports anything: `--help` has to be
quick, and `TORCH_LOGS=+fxprecision` imports these packages while torch is half loaded.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fxprecision.annotation import annotate
    from fxprecision.audit.comparison import compare
    from fxprecision.binding.handle import apply
    from fxprecision.coverage import verify
    from fxprecision.errors import CoverageError, PolicyError
    from fxprecision.explanation import explain
    from fxprecision.functional import linear, log_probs, route
    from fxprecision.inductor_pass import InductorPass
    from fxprecision.policy import Policy

__version__ = "0.1.0"

__all__ = [
    "CoverageError",
    "InductorPass",
    "Policy",
    "PolicyError",
    "annotate",
    "apply",
    "compare",
    "explain",
    "linear",
    "log_probs",
    "route",
    "verify",
]

_HOMES = {
    "CoverageError": "errors",
    "InductorPass": "inductor_pass",
    "Policy": "policy",
    "PolicyError": "errors",
    "annotate": "annotation",
    "apply": "binding.handle",
    "compare": "audit.comparison",
    "explain": "explanation",
    "linear": "functional",
    "log_probs": "functional",
    "route": "functional",
    "verify": "coverage",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fxprecision' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"fxprecision.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
