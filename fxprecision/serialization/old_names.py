"""The names in the pickles of releases 0.1.0 to 0.3.0 that are gone, and what serves each now.

Those pickles also name `policy.model`'s classes, `Site`, `Finding`, `Recipe`, `OpContract` and
`Step` where they still are. Whoever moves one adds it here.
"""

import importlib.machinery
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType

_NAMES = {
    "binding.body_parts.Part": "binding.runtime.body_parts:BodyPart",
    "binding.body_parts.Positions": "binding.runtime.positions:Positions",
    "binding.body_parts.Record": "binding.runtime.body_parts:BodyState",
    "binding.facts.Choice": "binding.runtime.metadata:Choice",
    "binding.facts.Entry": "binding.runtime.metadata:TokenInput",
    "binding.facts.Facts": "binding.runtime.metadata:SiteMetadata",
    "binding.facts.Selection": "binding.runtime.metadata:Selection",
    "binding.forwards.Classes": "binding.runtime.forwards:Classes",
    "binding.forwards._call": "binding.runtime.forwards:call_forward",
    "binding.forwards.blank": "binding.old_pickles:blank",
    "binding.scope.BoundSite": "binding.old_pickles:OldSite",
    "binding.sites.BoundSite": "binding.old_pickles:OldSite",
    "binding.sites.Choice": "binding.runtime.metadata:Choice",
    "binding.wrapper.Binding": "binding.old_pickles:OldBinding",
    "binding.wrapper._blank": "binding.old_pickles:blank",
    "binding.wrapper._hand_over": "binding.runtime.wrapper:pre_hook",
    "binding.wrapper.bound_forward": "binding.old_pickles:old_forward",
    "contracts.Terms": "semantics.contracts:OpContract",
    "region.Recipe": "semantics.region:Recipe",
    # These two modules remain. Each has `forwarder(__name__)` as its `__getattr__`.
    "policy.Contract": "policy.model:Contract",
    "policy.Policy": "policy.model:Policy",
    "policy.Rule": "policy.model:Rule",
    "semantics.contracts.Terms": "semantics.contracts:OpContract",
}
_MODULES = {f"fxprecision.{name.rpartition('.')[0]}" for name in _NAMES}


def forwarder(module: str) -> Callable[[str], object]:
    """Return a module-level `__getattr__` that serves the names which `module` once had."""

    def find(name: str) -> object:
        new = _NAMES.get(f"{module}.{name}".removeprefix("fxprecision."))
        if new is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"fxprecision.{new}")

    return find


class _Finder:
    """An import hook that comes last, so it is asked only for the modules that are gone."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in _MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = forwarder(module.__name__)


def install() -> None:
    sys.meta_path.append(_Finder())  # type: ignore[arg-type]
