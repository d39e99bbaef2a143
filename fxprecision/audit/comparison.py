"""`compare`: what each policy gets wrong at each site, against float64."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate
from torch import nn

from fxprecision.audit import text
from fxprecision.audit.measurement import UNCHANGED, Measurement
from fxprecision.audit.verdict import percent, verdict
from fxprecision.policy.model import ROLES, Policy
from fxprecision.tracing import recording

DEFAULT_POLICIES = ("bf16", "accurate")
OCTAVES = (-8, 10)  # the range of the margin histogram, in powers of two


@dataclass
class Comparison:
    """The figures of one comparison. `str()` gives tables and a verdict."""

    data: dict[str, Any]

    def to_json(self) -> str:
        return json.dumps(self.data, indent=1)

    def tables(self) -> list[tuple[str, list[str], list[list[str]]]]:
        """Return each table's title, header and rows."""
        data = self.data
        summary = [
            [
                name,
                _rate(s["wrong_in_any_layer"]),
                *_logit_cells(s["head"]),
                f"{s['milliseconds']:.1f}",
            ]
            for name, s in data["summary"].items()
        ]
        routers = [
            [
                site["weight"],
                name,
                _rate(result["wrong_experts"]),
                str(result["ties"]["count"]),
                f"{site['margin']['median']:.1e} / {site['margin']['p1']:.1e}",
                f"{result['milliseconds']:.2f}",
            ]
            for site in data["sites"]
            for name, result in site["policies"].items()
            if "wrong_experts" in result
        ]
        drift = [
            [name, *_logit_cells(d), "" if d["perplexity"] is None else f"{d['perplexity']:.4f}"]
            for name, d in data["end_to_end"].items()
        ]
        whole = [
            [name, _rate(d["other_experts"]), *_logit_cells(d)]
            for name, d in data["whole_model"].items()
        ]
        logit_header = ["changed greedy tokens", "KL", "log-prob error: mean / p99 / max"]
        tables = [
            (
                "Each router, on its own input",
                ["router", "policy", "wrong expert sets", "ties", "margin: median / p1", "ms"],
                routers,
            ),
            (
                "At the sites, against float64 on the same input "
                f"(time: eager, {data['timed_tokens']} tokens)",
                ["policy", "wrong experts in any layer", *logit_header, "ms"],
                summary,
            ),
            (
                "End to end, against the model with float64 sites",
                ["policy", *logit_header, "perplexity"],
                drift,
            ),
            (
                "End to end, against the whole model in fp32",
                ["policy", "other experts in any layer", *logit_header],
                whole,
            ),
        ]
        return [table for table in tables if table[2]]

    def __str__(self) -> str:
        return self.text()

    def text(self, layers: bool = False) -> str:
        """The summary and the verdict and, with `layers`, the rows for each router."""
        parts = [
            f"{title}\n{tabulate(rows, header, disable_numparse=True)}"
            for title, header, rows in self.tables()
            if layers or header[0] == "policy"
        ]
        size = f"{self.data['tokens']} tokens; brackets are 95% intervals."
        return "\n\n".join([*parts, "\n".join([size, *self.data["notes"]]), self.data["verdict"]])


def _rate(rate: dict[str, Any] | None) -> str:
    if rate is None:
        return ""
    low, high = rate["interval"]
    return f"{percent(rate['rate'])} [{percent(low)}, {percent(high)}]"


def _logit_cells(errors: dict[str, Any] | None) -> list[str]:
    if errors is None:
        return ["", "", ""]
    spread = " / ".join(f"{value:.1e}" for value in errors["log_prob_error"].values())
    return [_rate(errors["changed_tokens"]), f"{errors['kl']:.1e}", spread]


def named(policies: Any) -> dict[str, Policy]:
    """Load policies under distinct names, after the model as it is."""
    if isinstance(policies, Mapping) and not {"rules", "contracts", "version"} & set(policies):
        pairs = [(name, Policy.load(source)) for name, source in policies.items()]
    else:
        several = isinstance(policies, Iterable) and not isinstance(policies, str | Mapping)
        loaded = [Policy.load(source) for source in (policies if several else [policies])]
        pairs = [(policy.name, policy) for policy in loaded]
    result = {UNCHANGED: Policy.load({"rules": []})}
    for i, (name, policy) in enumerate(pairs, 1):
        result[f"{name} ({i})" if name in result or name in ("float64", *ROLES) else name] = policy
    return result


def compare(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    policies: Any = DEFAULT_POLICIES,
) -> Comparison:
    """Measure the unchanged model and each policy against float64, at every site and end to end.

    Args:
        model: Any module with real weights. It is left as it was.
        args: Positional inputs, as a tuple. A Hugging Face text model given none gets 8 tokens.
        kwargs: Keyword inputs.
        policies: A list of anything that `Policy.load` takes, or a dict of such by name.

    Returns:
        The figures. Print them for tables and a verdict, or read their `data` and `to_json()`.

    Raises:
        PolicyError: If a policy cannot be read.
        ValueError: If the model needs inputs, and none are given.

    Example:
        >>> model = torch.nn.Sequential()
        >>> model.add_module("lm_head", torch.nn.Linear(64, 500, dtype=torch.bfloat16))
        >>> comparison = fxprecision.compare(model, (torch.randn(2, 64).bfloat16(),))
        >>> [site["weight"] for site in comparison.data["sites"]]
        ['lm_head.weight']
    """
    measurement = Measurement(model, named(policies), end_to_end=True)
    measurement.add(text.of_inputs(recording.example_inputs(model, args, kwargs)))
    return summarise(measurement, type(measurement.model).__name__)


def summarise(measured: Measurement, model_name: str) -> Comparison:
    sites = []
    for weight, found in measured.found.items():
        site: dict[str, Any] = {"role": found.site.role, "weight": weight, "policies": {}}
        if weight in measured.margins:
            margin = measured.margins[weight]
            site["margin"] = {"median": margin.quantile(0.5), "p1": margin.quantile(0.01)}
        for name in measured.policies:
            tally = measured.sites[weight, name]
            result = tally.logits.summary() if found.site.role == "lm_head" else {}
            if "margin" in site:
                result = {"wrong_experts": tally.wrong.summary(), "ties": tally.tied.summary()}
            site["policies"][name] = {**result, "milliseconds": tally.milliseconds}
        sites.append(site)
    heads = [site["policies"] for site in sites if site["role"] == "lm_head"]
    summary = {
        name: {
            "fingerprint": policy.fingerprint,
            "wrong_in_any_layer": measured.any_layer[name].summary()
            if measured.any_layer
            else None,
            "head": max(
                (h[name] for h in heads), key=lambda r: r["log_prob_error"]["mean"], default=None
            ),
            "milliseconds": sum(site["policies"][name]["milliseconds"] for site in sites),
        }
        for name, policy in measured.policies.items()
    }
    data = {
        "model": model_name,
        "tokens": measured.tokens,
        "timed_tokens": measured.timed_tokens,
        "summary": summary,
        "sites": sites,
        "end_to_end": {name: errors.summary() for name, errors in measured.drift.items()},
        "whole_model": {
            name: {**errors.summary(), "other_experts": rate.summary() if rate else None}
            for name, errors in measured.whole.items()
            if name in measured.policies
            for rate in [measured.other_experts.get(name)]
        },
        "explained_by": {role: share.summary() for role, share in measured.shares.items()},
        "margin_in_bf16_steps": {
            "from_octave": OCTAVES[0],
            "counts": measured.margins_in_steps.by_octave(*OCTAVES),
        },
        "examples": dict(measured.examples),
        "notes": measured.notes,
    }
    return Comparison({**data, "verdict": verdict(data)})
