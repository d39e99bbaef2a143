"""The stored form of a bound model: each of our objects is a kind, a version and its fields.

A pickle names `load` and the two functions in `_FUNCTIONS`, and no class of ours. So a class may
move or be renamed, as long as `_KINDS` follows it. A change to its fields needs a new `VERSION`,
and a step in `load` that brings older fields up to date.
"""

import dataclasses
import pkgutil
from collections.abc import Callable
from typing import TypeVar

VERSION = 1  # since release 0.4.0. `old_names` and `binding.old_pickles` open earlier files

# What builds each kind, from its fields as keywords.
_KINDS = {
    "module": "binding.runtime.forwards:blank",
    "module_classes": "binding.runtime.forwards:Classes",
    "binding": "binding.runtime.wrapper:Binding",
    "site": "binding.runtime.sites:BoundSite",
    "site_metadata": "binding.runtime.sites:SiteMetadata",
    "expert_choice": "binding.runtime.sites:Choice",
    "selection": "binding.runtime.sites:Selection",
    "token_input": "binding.runtime.sites:TokenInput",
    "body_state": "binding.runtime.body_parts:BodyState",
    "body_part": "binding.runtime.body_parts:BodyPart",
    "positions": "binding.runtime.positions:Positions",
    "finding": "report.sites:Finding",
    "site_report": "report.sites:Site",
    "resolved_rule": "semantics.region:Recipe",
    "op_contract": "semantics.contracts:OpContract",
    "policy": "policy.model:Policy",
    "rule": "policy.model:Rule",
    "contract": "policy.model:Contract",
    "step": "ir.steps:Step",
}
# torch keeps these among a module's own attributes, and pickle stores a function by its name.
_FUNCTIONS = {
    "pre_hook": "binding.runtime.wrapper:pre_hook",
    "call_forward": "binding.runtime.forwards:call_forward",
}
_KIND_OF = {f"fxprecision.{path}": kind for kind, path in _KINDS.items()}

T = TypeVar("T")
Reduced = tuple[Callable[..., object], tuple[int, str, dict[str, object]]]


def load(version: int, kind: str, fields: dict[str, object]) -> object:
    if version > VERSION:
        raise ValueError(
            "this model was stored by a later release of fxprecision; upgrade to load it"
        )
    return pkgutil.resolve_name(f"fxprecision.{_KINDS[kind]}")(**fields)


def stored_as(kind: str, **fields: object) -> Reduced:
    return load, (VERSION, kind, fields)


def stored(kind: type[T]) -> type[T]:
    """Have a named tuple or a dataclass of `_KINDS` pickled as the fields that `__init__` takes."""
    kind.__reduce__ = _reduce  # type: ignore[method-assign, assignment]
    return kind


def _reduce(value: object) -> Reduced:
    if dataclasses.is_dataclass(value):
        names = [each.name for each in dataclasses.fields(value) if each.init]
    else:
        names = value._fields  # type: ignore[attr-defined]
    kind = _KIND_OF[f"{type(value).__module__}:{type(value).__name__}"]
    return stored_as(kind, **{name: getattr(value, name) for name in names})


def __getattr__(name: str) -> object:
    if name not in _FUNCTIONS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"fxprecision.{_FUNCTIONS[name]}")
