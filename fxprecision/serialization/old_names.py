"""The names in the pickles of releases 0.1.0 to 0.3.0 that are gone, and what serves each now.

Those pickles also name `policy.model`'s classes, `Site`, `Recipe`, `OpContract` and
`Step` where they still are. Whoever moves one adds it here.
"""

import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType

_NAMES = {
    "binding.body_parts.Part": "binding.runtime.body_parts:BodyPart",
    "binding.body_parts.Positions": "binding.runtime.positions:Positions",
    "binding.body_parts.Record": "binding.runtime.body_parts:BodyState",
    "binding.facts.Choice": "binding.runtime.sites:Choice",
    "binding.facts.Entry": "binding.runtime.sites:TokenInput",
    "binding.facts.Facts": "binding.runtime.sites:SiteMetadata",
    "binding.facts.Selection": "binding.runtime.sites:Selection",
    "binding.forwards.Classes": "binding.runtime.forwards:Classes",
    "binding.forwards._call": "binding.runtime.forwards:call_forward",
    "binding.forwards.blank": "binding.old_pickles:blank",
    "binding.scope.BoundSite": "binding.old_pickles:OldSite",
    "binding.sites.BoundSite": "binding.old_pickles:OldSite",
    "binding.sites.Choice": "binding.runtime.sites:Choice",
    "binding.wrapper.Binding": "binding.old_pickles:OldBinding",
    "binding.wrapper._blank": "binding.old_pickles:blank",
    "binding.wrapper._hand_over": "binding.runtime.wrapper:pre_hook",
    "binding.wrapper.bound_forward": "binding.old_pickles:old_forward",
    "contracts.Terms": "semantics.contracts:OpContract",
    "report.body.Finding": "report.sites:Finding",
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


def install() -> None:
    """Put a stand-in where pickle will look for each module that is gone."""
    for name in _MODULES - {"fxprecision.policy", "fxprecision.semantics.contracts"}:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name])["__getattr__"] = forwarder(name)
