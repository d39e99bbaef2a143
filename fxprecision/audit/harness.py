"""Running lm-eval on a loaded model, unchanged and under each policy."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fxprecision.audit import loading, scores
from fxprecision.binding.applying import apply
from fxprecision.coverage.verification import verify
from fxprecision.errors import CoverageError, InputError, PrecisionWarning, first_line, suggest
from fxprecision.policy.model import Policy


class Harness:
    """Some tasks, found and read before any model is loaded."""

    def __init__(self, tasks: list[str], folder: Path | None, options: dict[str, Any]) -> None:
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
        self._names, self._tasks = self._manager.match_tasks(wanted), dict[str, Any]()
        for name in self._names:
            try:
                self._tasks |= self._manager.load([name])["tasks"]
            except Exception as error:  # the task's own code, or its data set's
                raise InputError(
                    f"cannot load the task {name!r} or its data set: {first_line(error)}"
                ) from None

    def _run(self, loaded: loading.Loaded) -> scores.Columns:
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
        columns: scores.Columns = {}
        for task, items in samples.items():
            aggregates = self._tasks[task].aggregation()
            for item in items:
                for metric in (metric for metric in item["metrics"] if metric in aggregates):
                    name = f"{metric},{item['filter']}".removesuffix(",none")
                    column = columns.setdefault((task, name), scores.Column({}, aggregates[metric]))
                    value = item[metric]  # a NumPy scalar becomes a Python number
                    column.values[item["doc_id"]] = getattr(value, "item", lambda v=value: v)()
        return columns

    def compared(
        self, loaded: loading.Loaded, policies: dict[str, Policy], say: Callable[[str], None]
    ) -> list[dict[str, Any]]:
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
            before, after = scores.with_pooled(own, other), scores.with_pooled(other, own)
            found[name]["rows"] = [
                {"task": task, "metric": metric} | scores.paired(column, after[task, metric])
                for (task, metric), column in before.items()
            ]
        return list(found.values())


def _proved(loaded: loading.Loaded, name: str, policy: Policy) -> dict[str, Any]:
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
