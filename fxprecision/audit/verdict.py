"""Saying in plain words what a comparison shows."""

from typing import Any

from fxprecision.audit.measurement import UNCHANGED

_EXACT = 1e-4  # a mean log-prob error below this is fp32's own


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
                f"The routers need fp32: unchanged, they send {percent(rate['rate'])} of tokens to "
                f"a wrong expert in some layer.{_remedy(cures, 'that falls to none')}"
            )
        else:
            harms = [
                f"{n} would misroute {percent(r['rate'])}" for n, r in wrong.items() if r["count"]
            ]
            lines.append(
                "The routers are right as they are: no token went to a wrong expert (the true rate "
                f"is under {percent(rate['interval'][1])})."
                + "".join(f" Policy {h}." for h in harms)
            )
    if (head := own["head"]) is not None:
        error, changed = head["log_prob_error"]["mean"], percent(head["changed_tokens"]["rate"])
        if error > _EXACT:
            cures = [
                name for name, s in others.items() if s["head"]["log_prob_error"]["mean"] <= _EXACT
            ]
            lines.append(
                "The head needs fp32 wherever log-probs or greedy tokens must match: unchanged, a "
                f"log-prob is off by {error:.2g} on average and {changed} of greedy tokens "
                f"change.{_remedy(cures, f'the error is under {_EXACT:g}')}"
            )
        else:
            lines.append(
                f"The head is right as it is: a log-prob is off by {error:.1g} on average."
            )
    drift = data["end_to_end"]
    if drift and drift["float64"]["perplexity"]:
        shift = abs(drift[UNCHANGED]["perplexity"] / drift["float64"]["perplexity"] - 1)
        blind = ", so it is no test of these errors" if shift < 0.01 else ""
        lines.append(f"Perplexity differs by {shift:.2%} from that with float64 sites{blind}.")
    return "Verdict: " + "\n".join(lines or ["no site makes a choice that precision can change."])


def _remedy(policies: list[str], effect: str) -> str:
    return f" Under {' or '.join(policies)} {effect}." if policies else ""
