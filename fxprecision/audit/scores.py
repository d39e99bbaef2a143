"""What `eval` reports: the scores of two runs on the same items, and whether they differ."""

import json
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tabulate import tabulate

POOLED = "all tasks"
_Z, _RESAMPLES = 1.96, 500
_ENOUGH = 20  # items; a bootstrap over fewer gives no true interval


class Column(NamedTuple):
    """One metric of one task: its value for each item, and how they make a score."""

    values: dict[Any, Any]
    aggregate: Callable[[list[Any]], float]

    def is_right_or_wrong(self) -> bool:
        values = list(self.values.values())
        if not all(isinstance(value, int | float) and value in (0, 1) for value in values):
            return False
        return math.isclose(self.aggregate(values), sum(values) / len(values))


Columns = dict[tuple[str, str], Column]  # by task and metric


def with_pooled(columns: Columns, like: Columns) -> Columns:
    """Add, for each right-or-wrong metric that several tasks share, a column of all their items."""
    pooled: dict[str, list[tuple[str, Column]]] = {}
    for (task, metric), column in columns.items():
        if column.is_right_or_wrong() and like[task, metric].is_right_or_wrong():
            pooled.setdefault(metric, []).append((task, column))
    return columns | {
        (POOLED, metric): Column(
            {f"{task}/{item}": v for task, column in parts for item, v in column.values.items()},
            parts[0][1].aggregate,
        )
        for metric, parts in pooled.items()
        if len(parts) > 1
    }


def paired(before: Column, after: Column) -> dict[str, Any]:
    """Return both scores and their difference, with its 95% interval."""
    pairs = [(value, after.values[item]) for item, value in before.values.items()]
    scores = [float(each.aggregate(list(each.values.values()))) for each in (before, after)]
    row = {"items": len(pairs), "unchanged": scores[0], "score": scores[1]}
    row["difference"] = scores[1] - scores[0]
    if not (before.is_right_or_wrong() and after.is_right_or_wrong()):
        low, high = _resampled(pairs, before.aggregate)
        noise = len(pairs) < _ENOUGH or not (low > 0 or high < 0)
        return row | {"interval": [low, high], "noise": noise, "gained": None, "lost": None}
    gained = [item for item, value in before.values.items() if after.values[item] > value]
    lost = [item for item, value in before.values.items() if after.values[item] < value]
    low, high = _of_flips(len(gained), len(lost), len(pairs))
    noise = low <= 0 <= high or _sign_test(len(gained), len(lost)) >= 0.05
    return row | {"interval": [low, high], "noise": noise, "gained": gained, "lost": lost}


def _of_flips(gained: int, lost: int, items: int) -> tuple[float, float]:
    """Agresti and Min's interval for paired proportions, which holds with few flips or none."""
    up, down, total = gained + 0.5, lost + 0.5, items + 2
    centre = (up - down) / total
    spread = _Z * math.sqrt(up + down - (up - down) ** 2 / total) / total
    return max(-1.0, centre - spread), min(1.0, centre + spread)


def _sign_test(gained: int, lost: int) -> float:
    """McNemar's exact test: the chance of flips this one-sided if each went either way."""
    flips = gained + lost
    return 2 * sum(math.comb(flips, k) for k in range(min(gained, lost) + 1)) / 2**flips


def _resampled(pairs: list[Any], aggregate: Callable[[list[Any]], float]) -> tuple[float, float]:
    draws, found = random.Random(0), []
    for _ in range(_RESAMPLES):
        before, after = zip(*draws.choices(pairs, k=len(pairs)), strict=True)
        found.append(float(aggregate(list(after)) - aggregate(list(before))))
    tail = round(0.025 * _RESAMPLES)
    return sorted(found)[tail], sorted(found)[-1 - tail]


@dataclass
class Scores:
    """The figures of one evaluation. `str()` gives a table and a verdict for each policy."""

    data: dict[str, Any]

    def to_json(self) -> str:
        policies = [each | {"verdict": _verdict(each)} for each in self.data["policies"]]
        return json.dumps(self.data | {"policies": policies}, indent=1)

    def __str__(self) -> str:
        return "\n\n".join(map(_section, self.data["policies"]))


def _section(policy: dict[str, Any]) -> str:
    header = ["task", "metric", "items", "unchanged", policy["policy"], "difference [95%]"]
    rows = [
        [
            *(row["task"], row["metric"], row["items"]),
            *(f"{row[key]:.4f}" for key in ("unchanged", "score")),
            "{:+.4f} [{:+.4f}, {:+.4f}]".format(row["difference"], *row["interval"]),
            *("" if row[key] is None else len(row[key]) for key in ("gained", "lost")),
        ]
        for row in policy["rows"]
    ]
    table = tabulate(rows, [*header, "gained", "lost"], disable_numparse=True)
    title = f"{policy['policy']} ({policy['fingerprint']}) at {policy['sites']} sites"
    return "\n".join([title, table, *policy["notes"], _verdict(policy)])


def _verdict(policy: dict[str, Any]) -> str:
    rows = policy["rows"]
    if real := [row for row in rows if not row["noise"]]:
        moves = "; ".join(
            f"{'raises' if row['difference'] > 0 else 'lowers'} {row['metric']} on {row['task']}"
            for row in real
        )
        rest = " The other differences are noise." * (len(real) < len(rows))
        chance = f" Of {len(rows)} scores, about 1 in 20 would pass by chance." * (len(rows) > 4)
        return f"Verdict: {policy['policy']} {moves}.{rest}{chance}"
    if not any(row["difference"] or row["gained"] for row in rows):
        return f"Verdict: {policy['policy']} changes no score on these items."
    return "Verdict: every difference is noise. These items show neither a gain nor a loss."
