"""Old names that still import, because stored pickles or users' programs may name them.

Each is forwarded, on first use, to where the thing lives now.
"""

import importlib
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# Modules that are gone, and the modules that now hold their names.
_MODULES = {
    "region": "semantics.region",
    "contracts": "semantics.contracts",
    "frontends": "compiler",
    "frontends.explanation": "tracing.explanation",
    "frontends.handle": "binding.handle",
    "frontends.inductor_pass": "compiler.inductor_pass",
    "frontends.routing_replay": "replay.routing",
    "frontends.verification": "coverage.verification",
    "engines.applying": "binding.applying",
}
# Names that have left a module which remains. That module's `__getattr__` is `forwarder(__name__)`.
_NAMES = {
    "policy.Policy": "policy.model.Policy",
    "policy.Rule": "policy.model.Rule",
    "policy.Contract": "policy.model.Contract",
    "semantics.contracts.Terms": "semantics.contracts.OpContract",
    "binding.scope.BoundSite": "binding.sites.BoundSite",
    "binding.wrapper._blank": "binding.forwards.blank",
}


def forwarder(module: str) -> Callable[[str], Any]:
    """Return a module-level `__getattr__` that serves the names which `module` once had."""
    old = module.removeprefix("fxprecision.")

    def find(name: str) -> Any:
        new = _NAMES.get(f"{old}.{name}")
        if new is None and old in _MODULES and not name.startswith("__"):
            new = f"{_MODULES[old]}.{name}"
        if new is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        path, _, attribute = new.rpartition(".")
        return getattr(importlib.import_module(f"fxprecision.{path}"), attribute)

    return find


class _Finder:
    """An import hook for the modules that are gone."""

    def find_spec(self, name: str, *_: Any) -> Any:
        package, _, rest = name.partition(".")  # type: ignore[assignment]
        if package != "fxprecision" or rest not in _MODULES:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = forwarder(module.__name__)


def install() -> None:
    sys.meta_path.append(_Finder())  # type: ignore[arg-type]
