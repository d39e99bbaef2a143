"""`eval`: running lm-eval unchanged and under each policy, and whether the scores differ."""

import json
import math
import random
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from fxprecision.aliases import Json
from fxprecision.audit import loading
from fxprecision.audit.metrics import Figures
from fxprecision.binding.applying import apply
from fxprecision.coverage.verification import verify
from fxprecision.errors import CoverageError, InputError, PrecisionWarning, first_line, suggest
from fxprecision.policy.model import Policy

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


def paired(before: Column, after: Column) -> Json:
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


class Scores(Figures):
    """The figures of one evaluation. `str()` gives a table and a verdict for each policy."""

    def to_json(self) -> str:
        policies = [each | {"verdict": _verdict(each)} for each in self.data["policies"]]
        return json.dumps(self.data | {"policies": policies}, indent=1)

    def __str__(self) -> str:
        return "\n\n".join(map(_section, self.data["policies"]))


def _section(policy: Json) -> str:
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


def _verdict(policy: Json) -> str:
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


class Harness:
    """Some tasks, found and read before any model is loaded."""

    def __init__(self, tasks: list[str], folder: Path | None, options: Json) -> None:
        self._lm_eval, self._options = loading.need("lm_eval", "eval"), options
        manager = loading.need("lm_eval.tasks", "eval").TaskManager
        if folder is not None and not folder.is_dir():
            raise InputError(f"--include-path {folder} is no folder")
        wanted = [name.strip() for each in tasks for name in each.split(",") if name.strip()]
        if not wanted:
            raise InputError("--tasks names no task")
        self._manager = manager(include_path=folder, include_defaults=False)
        if not set(wanted) <= set(self._manager.all_subtasks):  # its own take long to index
            self._manager = manager(include_path=folder)
        for name in (name for name in wanted if not self._manager.match_tasks([name])):
            raise InputError(f"unknown task {name!r}; {suggest(name, self._manager.all_tasks)}")
        self._names, self._tasks = self._manager.match_tasks(wanted), Json()
        for name in self._names:
            try:
                self._tasks |= self._manager.load([name])["tasks"]
            except Exception as error:  # the task's own code, or its data set's
                raise InputError(
                    f"cannot load the task {name!r} or its data set: {first_line(error)}"
                ) from None

    def _run(self, loaded: loading.Loaded) -> Columns:
        wrapper = loading.need("lm_eval.models.huggingface", "eval").HFLM
        size = self._options["batch_size"]
        try:
            samples = self._lm_eval.simple_evaluate(
                wrapper(loaded.model, tokenizer=loaded.tokenizer, batch_size=size),
                tasks=self._names,
                task_manager=self._manager,
                bootstrap_iters=0,
                **self._options,
            )["samples"]
        except Exception as error:  # the task's own code, or the model's
            raise InputError(f"lm-eval has failed: {first_line(error)}") from None
        columns: Columns = {}
        for task, items in samples.items():
            aggregates = self._tasks[task].aggregation()
            for item in items:
                for metric in (metric for metric in item["metrics"] if metric in aggregates):
                    name = f"{metric},{item['filter']}".removesuffix(",none")
                    column = columns.setdefault((task, name), Column({}, aggregates[metric]))
                    value = item[metric]  # a NumPy scalar becomes a Python number
                    column.values[item["doc_id"]] = getattr(value, "item", lambda v=value: v)()
        return columns

    def compared(
        self, loaded: loading.Loaded, policies: dict[str, Policy], say: Callable[[str], None]
    ) -> list[Json]:
        """Return the rows of each policy. All runs have the same items, examples and seeds."""
        if loaded.tokenizer is None or not hasattr(loaded.model, "config"):
            raise InputError("eval needs a Hugging Face model and its tokenizer")
        # Each policy is tried first, so that none fails after a long run.
        found = {name: _proved(loaded, name, policy) for name, policy in policies.items()}
        say("scoring the unchanged model")
        own = self._run(loaded)
        for name, policy in policies.items():
            say(f"scoring it under {name}")
            with apply(loaded.model, policy=policy):
                other = self._run(loaded)
            before, after = with_pooled(own, other), with_pooled(other, own)
            found[name]["rows"] = [
                {"task": task, "metric": metric} | paired(column, after[task, metric])
                for (task, metric), column in before.items()
            ]
        return list(found.values())


def _proved(loaded: loading.Loaded, name: str, policy: Policy) -> Json:
    """Return what a policy does to this model, with a note for all that falls short."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PrecisionWarning)
        handle = apply(loaded.model, policy=policy)
    notes = [str(each.message) for each in caught if each.category is PrecisionWarning]
    with handle:
        try:
            verify(loaded.model)
        except CoverageError as error:
            notes += error.findings
    sites = sum(site.status == "applied" for site in handle.report.sites)
    notes += ["This policy covers no site of this model."] * (not sites)
    notes = list(dict.fromkeys(note.removeprefix("fxprecision: ") for note in notes))
    return {"policy": name, "fingerprint": policy.fingerprint, "sites": sites, "notes": notes}
