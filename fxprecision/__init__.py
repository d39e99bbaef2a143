"""The same bits in a sampler and its trainer, and fp32's answers at MoE routers and the lm_head.

    fxprecision.apply(trainer, policy="bitwise")
    model.compile(backend="fxprecision")

Names load on first use, and no subpackage's `__init__` imports anything: `--help` has to be
quick, and `TORCH_LOGS=+fxprecision` imports these packages while torch is half loaded. Only the
ops are registered as soon as torch is there, since a saved program names them.
"""

import importlib
import importlib.util
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from fxprecision.serialization import old_names

if TYPE_CHECKING:
    from fxprecision.audit.comparison import compare
    from fxprecision.audit.gap import gap
    from fxprecision.binding.applying import apply, enforce
    from fxprecision.compiler.inductor_pass import InductorPass
    from fxprecision.coverage.verification import verify, watch
    from fxprecision.errors import CoverageError, KernelWarning, PolicyError, PrecisionWarning
    from fxprecision.kernels.dispatch import warm_up
    from fxprecision.ops.functional import linear, log_probs, route
    from fxprecision.policy.model import Policy
    from fxprecision.replay.routing import record_routing, replay_routing
    from fxprecision.semantics.annotation import annotate
    from fxprecision.tracing.explanation import explain

__version__ = "0.4.0"

_NAMES = {
    "audit.comparison": "compare",
    "audit.gap": "gap",
    "binding.applying": "apply enforce",
    "compiler.inductor_pass": "InductorPass",
    "coverage.verification": "watch verify",
    "errors": "CoverageError KernelWarning PolicyError PrecisionWarning",
    "kernels.dispatch": "warm_up",
    "ops.functional": "linear log_probs route",
    "policy.model": "Policy",
    "replay.routing": "record_routing replay_routing",
    "semantics.annotation": "annotate",
    "tracing.explanation": "explain",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fxprecision' has no attribute {name!r}")
    globals()[name] = pkgutil.resolve_name(f"fxprecision.{_MODULES[name]}:{name}")
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


class _AfterTorch:
    """An import hook that registers the ops once torch has loaded, and then removes itself."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch":
            return None
        sys.meta_path.remove(self)  # type: ignore[arg-type]
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)  # type: ignore[arg-type]  # it may only have been asked for
        if spec is not None:
            load = spec.loader.exec_module

            def load_and_register(module: ModuleType) -> None:
                load(module)
                sys.meta_path.remove(self)  # type: ignore[arg-type]
                importlib.import_module("fxprecision.ops.library")

            spec.loader.exec_module = load_and_register
        return spec


old_names.install()
if "torch" not in sys.modules:
    sys.meta_path.insert(0, _AfterTorch())  # type: ignore[arg-type]
elif not getattr(sys.modules["torch"].__spec__, "_initializing", False):
    importlib.import_module("fxprecision.ops.library")
