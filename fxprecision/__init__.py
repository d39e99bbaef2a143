"""fp32's answers at bf16's speed, for MoE routers and the lm_head.

    torch.compile(model, backend="fxprecision")

Names load on first use, and no subpackage's `__init__` imports anything: `--help` has to be
quick, and `TORCH_LOGS=+fxprecision` imports these packages while torch is half loaded.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fxprecision.audit.comparison import compare
    from fxprecision.errors import CoverageError, PolicyError
    from fxprecision.frontends.explanation import explain
    from fxprecision.frontends.handle import apply
    from fxprecision.frontends.inductor_pass import InductorPass
    from fxprecision.frontends.verification import verify
    from fxprecision.ops.functional import linear, log_probs, route
    from fxprecision.policy.model import Policy
    from fxprecision.semantics.annotation import annotate

__version__ = "0.2.0"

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
    "InductorPass": "frontends.inductor_pass",
    "Policy": "policy.model",
    "PolicyError": "errors",
    "annotate": "semantics.annotation",
    "apply": "frontends.handle",
    "compare": "audit.comparison",
    "explain": "frontends.explanation",
    "linear": "ops.functional",
    "log_probs": "ops.functional",
    "route": "ops.functional",
    "verify": "frontends.verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fxprecision' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"fxprecision.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
