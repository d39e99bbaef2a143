"""Turning what releases 0.1.0 to 0.3.0 pickled into today's objects, as it is unpickled.

Those releases stored live objects. `serialization.old_names` hands their names to this module.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NoReturn, cast

from torch import nn

from fxprecision.binding.runtime import forwards, sites
from fxprecision.binding.runtime.sites import BoundSite, Owner, Path
from fxprecision.binding.runtime.wrapper import Binding

State = dict[str, Any]  # an old object's attributes

_CLASSES = forwards.Classes()  # 0.1.0 and 0.2.0 do not say which modules belong to one model


def blank(base: type, classes: forwards.Classes = _CLASSES) -> nn.Module:
    return forwards.blank(base, classes)


def old_forward(*_: object, **__: object) -> NoReturn:
    """Stands for the wrapper that was a module's `forward` attribute, until `_finish` drops it."""
    raise RuntimeError("this module was unpickled without the binding that it was stored with")


def _become(old: Any, kind: Any, state: State) -> None:
    """Change an object in place, since the pickle may already have handed it to others."""
    old.__class__ = kind
    names = {each.name for each in dataclasses.fields(kind) if each.init}
    kind.__init__(old, **{name: value for name, value in state.items() if name in names})


class OldSite:
    def __setstate__(self, state: State) -> None:
        if "facts" not in state:
            state = state | _before_0_3(state)
        _become(self, BoundSite, state)
        if "home" in state:  # 0.1.0 refers to the modules, where later releases have paths
            vars(self)["_homes"] = state["home"], state["bias_home"]


def _before_0_3(state: State) -> State:
    known = {name: state[name] for name in sites.SiteMetadata._fields if name in state}
    if state.get("reads_dtype") or state["weights_follow_logits"]:
        known["dtype_arguments"] = _by_name(state.get("asks") or {})
    choice = state.get("choice", "it was bound by fxprecision 0.1.0; call apply again")
    if isinstance(choice, sites.Choice):
        named = _by_name(choice.selections).items()  # type: ignore[arg-type]
        selections = tuple(sites.Selection(name, None, None, turns) for name, turns in named)
        choice = choice._replace(selections=selections)
    return {"facts": sites.SiteMetadata(**known), "choice": choice}


def _by_name(calls: dict[str, tuple[Any, ...]]) -> dict[str, tuple[Any, ...]]:
    """Regroup the calls that 0.2.0 knew as "topk at model.py:12" by name alone, in order."""
    turns: dict[str, tuple[Any, ...]] = {}
    for key, own in calls.items():
        name = key.partition(" at ")[0]
        turns[name] = (*turns.get(name, ()), *own)
    return turns


class OldBinding:
    def __setstate__(self, state: State) -> None:
        contracts = state["op_contracts" if "op_contracts" in state else "terms"]
        defaults = {"classes": _CLASSES, "op_contracts": contracts, "joins": bool(state["sites"])}
        # Without a note of the contracts that the example run met, all are trusted.
        met = set(contracts) if state.get("met") is None else state["met"]
        _become(self, Binding, defaults | state | {"met": met})
        if (module := state.get("module")) is not None:
            # The module is still empty. pickle looks for `__setstate__` on the object itself.
            finish = functools.partial(_finish, module, cast(Binding, self), state["inner"])
            module.__dict__["__setstate__"] = finish


def _finish(module: nn.Module, binding: Binding, inner: object, state: State) -> None:
    """Fill a module, and wrap it in today's way. `inner` is the `forward` that it had before."""
    del vars(module)["__setstate__"]
    if getattr(state.get("forward"), "func", None) is old_forward:
        del state["forward"]
        state |= {} if inner is None else {"forward": inner}
    module.__setstate__(state)
    forwards.wrap(module, binding.classes)
    # A module within may have been filled before the sites or the modules that it refers to.
    for _, each in _within(module):
        own = vars(each).get("_fxprecision_binding")
        if isinstance(own, Binding) and own.sites and all("_homes" in vars(s) for s in own.sites):
            homes = [vars(site)["_homes"] for site in own.sites]
            own.paths = [(_path(each, weight), _path(each, bias)) for weight, bias in homes]  # type: ignore[misc]


def _within(module: nn.Module, path: Path = ()) -> Iterator[tuple[Path, nn.Module]]:
    """`named_modules`, for a tree in which some modules are still empty."""
    yield path, module
    for name, child in vars(module).get("_modules", {}).items():
        if child is not None:
            yield from _within(child, (*path, name))


def _path(module: nn.Module, owner: Owner | None) -> Path | None:
    if owner is None:
        return None
    return next(((*path, owner[1]) for path, each in _within(module) if each is owner[0]), None)
