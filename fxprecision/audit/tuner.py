"""Choosing the cheapest rule for each site that keeps within a budget of error."""

import json
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import yaml
from torch import nn

from fxprecision.aliases import Json
from fxprecision.audit.comparison import percent
from fxprecision.audit.loading import Batch
from fxprecision.audit.measurement import Measurement
from fxprecision.errors import InputError
from fxprecision.ir import dtypes
from fxprecision.policy.model import ROLES, Policy
from fxprecision.semantics.names import shared_name

_HALF = {"weight_dtype": "bfloat16", "compute_dtype": "bfloat16"}
# Cheapest first: each moves fewer bytes than the next, and needs no more passes of the matrix unit.
TIERS: dict[str, Json] = {
    "bf16 throughout": {**_HALF, "output_dtype": "bfloat16"},
    "bf16 operands with fp32 logits": _HALF,
    "exact": {},
}


class Budget(NamedTuple):
    wrong_experts: float  # the share of tokens with a wrong expert set in any layer
    log_prob_error: float  # the mean


def _measure(
    model: nn.Module, policies: dict[str, Policy], batches: Iterable[Batch]
) -> Measurement:
    measurement = Measurement(model, policies, end_to_end=False)
    for batch in batches:
        measurement.add(batch)
    if not measurement.tokens:
        raise InputError("there is too little text to tune on one part and check on another")
    return measurement


def _error(measured: Measurement, weight: str, name: str) -> float:
    tally = measured.sites[weight, name]
    if measured.found[weight].site.role == "lm_head":
        return tally.logits.error.mean()
    return tally.wrong.count / max(1, tally.wrong.total)


def _choose(measured: Measurement, budget: Budget) -> dict[str, str]:
    """Give cheap tiers to the sites that they hurt least. Routers share their budget."""
    chosen = dict.fromkeys(measured.found, "exact")
    for tier in reversed(list(TIERS)[:-1]):
        for weight in sorted(chosen, key=lambda w: _error(measured, w, tier)):
            site = measured.found[weight].site
            if site.role == "router":
                routers = [w for w in chosen if measured.found[w].site.role == "router"]
                total = sum(_error(measured, w, (chosen | {weight: tier})[w]) for w in routers)
                # Hashed experts cannot change, so nothing here would show their weights' error.
                allowed = total <= budget.wrong_experts and weight in measured.margins
            else:
                allowed = _error(measured, weight, tier) <= budget.log_prob_error
            narrow = {site.before["input"], site.before["weight"]} <= {"bfloat16", "float16"}
            if allowed and (not narrow or "output_dtype" in TIERS[tier]):  # else nothing is saved
                chosen[weight] = tier
    return chosen


def _is_free_to_halve(measured: Measurement, weight: str) -> bool:
    stored = measured.weights[weight]
    wide = stored is not None and stored.dtype == torch.float32
    return wide and dtypes.fits(stored, torch.bfloat16)  # type: ignore[arg-type]


def _write(measured: Measurement, chosen: dict[str, str]) -> str:
    """Return the rules as YAML, each under its evidence."""
    lines = ["version: 1", "rules:"]
    for role in ROLES:
        groups: dict[tuple[str, bool], list[str]] = {}
        for weight, tier in chosen.items():
            if measured.found[weight].site.role == role:
                groups.setdefault((tier, _is_free_to_halve(measured, weight)), []).append(weight)
        for (tier, free), weights in groups.items():
            alike = len({weight.count(".") for weight in weights}) == 1
            lines.append(f"  # {_comment(shared_name(weights) if alike else role)}: {tier}.")
            for each in TIERS:
                errors = [_error(measured, weight, each) for weight in weights]
                if role == "router":
                    span = dict.fromkeys(map(percent, (min(errors), max(errors))))
                    found = f"{' to '.join(span)} wrong expert sets a layer"
                else:
                    found = f"mean log-prob error {max(errors):.1e}"
                lines.append(f"  #   {each}: {found}")
            if free:
                lines.append(
                    "  # Every value of the fp32 weight fits bf16, so storing it at half the size"
                )
                lines.append(
                    "  # loses nothing: apply(convert_weights=True). Tune again after training."
                )
            rule: Json = {"role": role}
            if len(groups) > 1:
                paths = [measured.found[weight].site.module for weight in weights]
                rule["targets"] = [path.replace("[", "[[]") for path in paths]
            rule |= {"weight_dtype": "bfloat16"} if free else {}
            rule |= {"compute_dtype": "float32", "output_dtype": "float32", **TIERS[tier]}
            lines += [f"  {line}" for line in yaml.safe_dump([rule], sort_keys=False).splitlines()]
    return "\n".join(lines) + "\n"


def _comment(text: str) -> str:
    return json.dumps(text)[1:-1]  # no line break in a name can end the comment


def tune(
    model: nn.Module, name: str, part: Callable[[int], Iterable[Batch]], budget: Budget
) -> tuple[str, bool]:
    """Return a policy file's text, and whether it kept the budget on the held-out text.

    `part(0)` is tuned on and `part(1)` held out. A role that fails the check falls back to the
    exact rule, which owes nothing to either part.
    """
    tiers = {
        t: Policy.load({"rules": [{"role": r, **fields} for r in ROLES]})
        for t, fields in TIERS.items()
    }
    tuned = _measure(model, tiers, part(0))
    chosen, notes = _choose(tuned, budget), []
    while True:
        text = _write(tuned, chosen)
        held = _measure(model, {"tuned": Policy.load(yaml.safe_load(text))}, part(1))
        heads = [w for w in held.found if held.found[w].site.role == "lm_head"]
        wrong = held.any_layer["tuned"].summary()
        error = max((_error(held, weight, "tuned") for weight in heads), default=0.0)
        over = {
            "router": wrong["rate"] > budget.wrong_experts,
            "lm_head": error > budget.log_prob_error,
        }
        cheap = [w for w in chosen if chosen[w] != "exact" and over[tuned.found[w].site.role]]
        if not cheap:
            break
        notes.append("# A cheaper choice passed in tuning but failed on the held-out text.")
        chosen |= dict.fromkeys(cheap, "exact")
    results = [f"mean log-prob error {error:.1e}"] * bool(heads)
    if wrong["total"]:
        results.insert(
            0, f"{percent(wrong['rate'])} wrong experts (95% limit {percent(wrong['interval'][1])})"
        )
    header = [
        f"# Tuned for {_comment(name)} on {tuned.tokens} tokens, against float64 at each site.",
        f"# Budget: {percent(budget.wrong_experts)} of tokens with a wrong expert in any layer; "
        f"mean log-prob error {budget.log_prob_error:g}.",
        f"# On {held.tokens} held-out tokens: {'; '.join(results)}.",
        *notes,
        *["# Even the exact rule is over this budget."] * any(over.values()),
    ]
    return "\n".join([*header, text]), not any(over.values())
