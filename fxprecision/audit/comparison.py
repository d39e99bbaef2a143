"""`compare`: what each policy gets wrong at each site, against float64."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias, cast

from torch import nn

from fxprecision.aliases import Json
from fxprecision.audit import loading
from fxprecision.audit.measurement import UNCHANGED, Measurement
from fxprecision.audit.metrics import Figures, Table, shown
from fxprecision.policy.model import ROLES, Policy, PolicySource
from fxprecision.tracing import recording

Policies: TypeAlias = "PolicySource | Iterable[PolicySource] | Mapping[str, PolicySource]"
DEFAULT_POLICIES = ("bf16", "accurate")
OCTAVES = (-8, 10)  # the range of the margin histogram, in powers of two


class Comparison(Figures):
    """The figures of one comparison. `str()` gives tables and a verdict."""

    def tables(self) -> list[Table]:
        """Return each table's title, header and rows."""
        data = self.data
        summary = []
        for name, own in data["summary"].items():
            wrong, time = _rate(own["wrong_in_any_layer"]), f"{own['milliseconds']:.1f}"
            summary.append([name, wrong, *_logit_cells(own["head"]), time])
        routers = []
        for site in (site for site in data["sites"] if "margin" in site):
            margin = f"{site['margin']['median']:.1e} / {site['margin']['p1']:.1e}"
            for name, own in site["policies"].items():
                wrong, ties = _rate(own["wrong_experts"]), str(own["ties"]["count"])
                time = f"{own['milliseconds']:.2f}"
                routers.append([site["weight"], name, wrong, ties, margin, time])
        drift = [
            [name, *_logit_cells(d), "" if d["perplexity"] is None else f"{d['perplexity']:.4f}"]
            for name, d in data["end_to_end"].items()
        ]
        whole = [
            [name, _rate(d["other_experts"]), *_logit_cells(d)]
            for name, d in data["whole_model"].items()
        ]
        errors = ["changed greedy tokens", "KL", "log-prob error: mean / p99 / max"]
        of_routers = ["router", "policy", "wrong expert sets", "ties", "margin: median / p1", "ms"]
        timed = f" (time: eager, {data['timed_tokens']} tokens)" * bool(data["timed_tokens"])
        at_sites = f"At the sites, against float64 on the same input{timed}"
        exact, wide = "the model with float64 sites", "the whole model in fp32"
        tables = [
            ("Each router, on its own input", of_routers, routers),
            (at_sites, ["policy", "wrong experts in any layer", *errors, "ms"], summary),
            (f"End to end, against {exact}", ["policy", *errors, "perplexity"], drift),
            (
                f"End to end, against {wide}",
                ["policy", "other experts in any layer", *errors],
                whole,
            ),
        ]
        if not timed:
            tables = [(title, top[:-1], [row[:-1] for row in rows]) for title, top, rows in tables]
        return [table for table in tables if table[2]]

    def __str__(self) -> str:
        return self.text()

    def text(self, layers: bool = False) -> str:
        """The summary and the verdict and, with `layers`, the rows for each router."""
        parts = [shown(table) for table in self.tables() if layers or table[1][0] == "policy"]
        size = f"{self.data['tokens']} tokens; brackets are 95% intervals."
        return "\n\n".join([*parts, "\n".join([size, *self.data["notes"]]), self.data["verdict"]])


def _rate(rate: Json | None) -> str:
    if rate is None:
        return ""
    low, high = rate["interval"]
    return f"{percent(rate['rate'])} [{percent(low)}, {percent(high)}]"


def _logit_cells(errors: Json | None) -> list[str]:
    if errors is None:
        return ["", "", ""]
    spread = " / ".join(f"{value:.1e}" for value in errors["log_prob_error"].values())
    return [_rate(errors["changed_tokens"]), f"{errors['kl']:.1e}", spread]


def named(policies: Policies) -> dict[str, Policy]:
    """Load policies under distinct names, after the model as it is."""
    if isinstance(policies, Mapping) and not {"rules", "contracts", "version"} & set(policies):
        pairs = [(name, Policy.load(source)) for name, source in policies.items()]
    else:
        one = isinstance(policies, str | Mapping) or not isinstance(policies, Iterable)
        sources = cast("Iterable[PolicySource]", [policies] if one else policies)
        loaded = [Policy.load(source) for source in sources]
        pairs = [(policy.name, policy) for policy in loaded]
    result = {UNCHANGED: Policy.load({"rules": []})}
    for i, (name, policy) in enumerate(pairs, 1):
        result[f"{name} ({i})" if name in result or name in ("float64", *ROLES) else name] = policy
    return result


def compare(
    model: nn.Module,
    args: object = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    policies: Policies = DEFAULT_POLICIES,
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
    measurement.add(loading.of_inputs(recording.example_inputs(model, args, kwargs)))
    return summarise(measurement, type(measurement.model).__name__)


def summarise(measured: Measurement, model_name: str) -> Comparison:
    sites = []
    for weight, found in measured.found.items():
        site: Json = {"role": found.site.role, "weight": weight, "policies": {}}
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
    summary = {}
    for name, policy in measured.policies.items():
        of_heads = (head[name] for head in heads)
        summary[name] = {
            "fingerprint": policy.fingerprint,
            "wrong_in_any_layer": measured.any_layer[name].summary()
            if measured.any_layer
            else None,
            "head": max(of_heads, key=lambda own: own["log_prob_error"]["mean"], default=None),
            "milliseconds": sum(site["policies"][name]["milliseconds"] for site in sites),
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
    said = _of_a_file(summary[measured.file.name]) if measured.file else verdict(data)
    return Comparison({**data, "verdict": said})


_EXACT = 1e-4  # a mean log-prob error below this is fp32's own
_RARE = 0.02  # a rate of wrong experts must be known to lie below this, to count as none
_MOST, _LITTLE = 0.5, 0.2  # shares of the whole error
ENOUGH = 100  # tokens: a few of them carry most of the KL, so fewer give no true interval


def percent(rate: float) -> str:
    return "0" if rate == 0 else f"{rate:.1%}" if rate >= 0.001 else f"{100 * rate:.2g}%"


def verdict(data: Json) -> str:
    summary = data["summary"]
    own, others = summary[UNCHANGED], {k: v for k, v in summary.items() if k != UNCHANGED}
    lines = []
    if (rate := own["wrong_in_any_layer"]) is not None:
        wrong = {name: s["wrong_in_any_layer"] for name, s in others.items()}
        if rate["count"]:
            cures = [name for name, r in wrong.items() if not r["count"]]
            lines.append(
                f"On their own inputs, the unchanged routers send {percent(rate['rate'])} of "
                f"tokens to a wrong expert in some layer.{_remedy(cures, 'that falls to none')}"
            )
        else:
            harms = [
                f"{n} would misroute {percent(r['rate'])}" for n, r in wrong.items() if r["count"]
            ]
            lead = "The text is too short to tell whether the routers are right"
            if (most := rate["interval"][1]) < _RARE:
                lead = "The routers are right as they are"
            found = f"no token went to a wrong expert (the true rate is under {percent(most)})."
            lines.append(f"{lead}: {found}" + "".join(f" Policy {h}." for h in harms))
    if (head := own["head"]) is not None:
        error, changed = head["log_prob_error"]["mean"], percent(head["changed_tokens"]["rate"])
        if error > _EXACT:
            cures = [k for k, s in others.items() if s["head"]["log_prob_error"]["mean"] <= _EXACT]
            lines.append(
                f"On its own input, the unchanged head puts a log-prob off by {error:.2g} on "
                f"average and changes {changed} of greedy "
                f"tokens.{_remedy(cures, f'the error is under {_EXACT:g}')}"
            )
        else:
            lines.append(
                f"The head is right as it is: a log-prob is off by {error:.1g} on average."
            )
    lines += _of_the_whole(data)
    drift = data["end_to_end"]
    if drift and drift["float64"]["perplexity"]:
        shift = abs(drift[UNCHANGED]["perplexity"] / drift["float64"]["perplexity"] - 1)
        blind = ", so it is no test of these errors" if shift < 0.01 else ""
        lines.append(f"Perplexity differs by {shift:.2%} from that with float64 sites{blind}.")
    return "Verdict: " + "\n".join(lines or ["no site makes a choice that precision can change."])


def _of_a_file(own: Json) -> str:
    lines = []
    if (rate := own["wrong_in_any_layer"]) is not None:
        lines.append(
            f"The file's routers send {percent(rate['rate'])} of tokens to a wrong expert in some "
            "layer."
        )
    if (head := own["head"]) is not None:
        error, changed = head["log_prob_error"]["mean"], percent(head["changed_tokens"]["rate"])
        lines.append(
            f"The file's head puts a log-prob off by {error:.2g} on average and changes {changed} "
            "of greedy tokens."
        )
    lines.append("That is the cost of these stored values alone, not of the file's other layers.")
    return "Verdict: " + "\n".join(lines)


def _of_the_whole(data: Json) -> list[str]:
    """Weigh the sites against the roundings in the rest of the model, which no policy removes."""
    whole, lines = data["whole_model"], []
    if not whole or whole[UNCHANGED]["kl"] < 1e-10:
        return []
    rates = {name: row["other_experts"] for name, row in whole.items() if row["other_experts"]}
    if rates:
        each = ", ".join(f"{percent(rate['rate'])} ({name})" for name, rate in rates.items())
        lines.append(f"Against the whole model in fp32, tokens with another expert are {each}.")
    for role, found in data["explained_by"].items():
        (low, high), share = found["interval"], found["share"]
        who = "the routers" if role == "router" else "the head"
        figure = f"{share:.0%} [{low:.0%}, {high:.0%}] of the whole model's KL"
        if data["tokens"] < ENOUGH or (low <= 0 and high >= _LITTLE):
            lines.append(
                f"The text is too short to tell what fp32 at {who} is worth: it removes {figure}."
            )
        else:
            weight = "most" if low > _MOST else "little" if high < _LITTLE else "part"
            lines.append(f"fp32 at {who} removes {weight} of the error: {figure}.")
    return lines


def _remedy(policies: list[str], effect: str) -> str:
    return f" Under {' or '.join(policies)} {effect}." if policies else ""
