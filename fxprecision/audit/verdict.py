"""Saying in plain words what a comparison shows."""

from typing import Any

from fxprecision.audit.measurement import UNCHANGED

_EXACT = 1e-4  # a mean log-prob error below this is fp32's own
_RARE = 0.02  # a rate of wrong experts must be known to lie below this, to count as none
_MOST, _LITTLE = 0.5, 0.2  # shares of the whole error
ENOUGH = 100  # tokens: a few of them carry most of the KL, so fewer give no true interval


def percent(rate: float) -> str:
    return "0" if rate == 0 else f"{rate:.1%}" if rate >= 0.001 else f"{100 * rate:.2g}%"


def verdict(data: dict[str, Any]) -> str:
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
            lines.append(
                (
                    "The routers are right as they are: "
                    if rate["interval"][1] < _RARE
                    else "The text is too short to tell whether the routers are right: "
                )
                + "no token went to a wrong expert "
                + f"(the true rate is under {percent(rate['interval'][1])})."
                + "".join(f" Policy {h}." for h in harms)
            )
    if (head := own["head"]) is not None:
        error, changed = head["log_prob_error"]["mean"], percent(head["changed_tokens"]["rate"])
        if error > _EXACT:
            cures = [
                name for name, s in others.items() if s["head"]["log_prob_error"]["mean"] <= _EXACT
            ]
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


def _of_the_whole(data: dict[str, Any]) -> list[str]:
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
