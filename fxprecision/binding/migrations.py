"""Bringing the pickled state of a model bound by 0.1.0 or 0.2.0 up to date."""

from typing import Any

from fxprecision.binding import forwards
from fxprecision.binding.facts import Choice, Facts, Selection


def of_binding(state: dict[str, Any]) -> dict[str, Any]:
    """Return a `Binding`'s state. One of 0.1.0 has no paths: its sites refer to their modules."""
    if "classes" in state:
        return state
    old = dict(state)
    new = {"op_contracts": old.pop("terms"), "classes": forwards.OF_OLD_PICKLES}
    return {"paths": [], "joins": bool(old["sites"])} | old | new


def of_site(state: dict[str, Any]) -> dict[str, Any]:
    if "facts" in state:
        return state
    new = {name: state[name] for name in ("name", "policy", "rule", "recipes")}
    new |= {name: state[name] for name in ("site", "runs", "serves_a_trainer") if name in state}
    if "home" in state:
        new["owners"] = state["home"], state["bias_home"]
    known = {name: state[name] for name in Facts._fields if name in state}
    if state.get("reads_dtype") or state["weights_follow_logits"]:
        known["dtype_arguments"] = _by_name(state.get("asks") or {})
    choice = state.get("choice", "it was bound by fxprecision 0.1.0; call apply again")
    if isinstance(choice, Choice):
        named = _by_name(choice.selections).items()  # type: ignore[arg-type]
        choice = choice._replace(selections=tuple(Selection(n, None, None, t) for n, t in named))
    return new | {"facts": Facts(**known), "choice": choice}


def _by_name(calls: dict[str, tuple[Any, ...]]) -> dict[str, tuple[Any, ...]]:
    """Regroup the calls that 0.2.0 knew as "topk at model.py:12" by name alone, in order."""
    turns: dict[str, tuple[Any, ...]] = {}
    for key, own in calls.items():
        name = key.partition(" at ")[0]
        turns[name] = (*turns.get(name, ()), *own)
    return turns
