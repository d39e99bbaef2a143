"""Running contests against a deadline, and writing their rows and targets."""

import contextlib
import json
import math
import re
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import resources
from benchmarks.contests import OURS, Contest
from fxprecision.errors import first_line
from fxprecision.kernels import dispatch, timing

Row = dict[str, Any]  # one contest: its rivals' figures are under "rivals"


class Job(NamedTuple):
    contests: Callable[[Any, Sequence[int], str], Iterator[Contest]]
    model: Any  # the sizes that `contests` takes
    tokens: Sequence[int]
    only: Sequence[str] = ()  # the rivals to run, if not all
    seconds: float = 0.005  # of timing, for each rival in each contest

    def title(self) -> str:
        work = f"{self.contests.__module__.rpartition('.')[2]}.{self.contests.__name__}"
        return f"{work} of {self.model.name}, M={list(self.tokens)}"


class Target(NamedTuple):
    """`figure` must be at least `least`, or at most `most`, on every row that `applies`."""

    name: str
    applies: Callable[[Row], bool]
    figure: Callable[[Row], float]
    least: float | None = None
    most: float | None = None


def rows_of(
    work: str, low: int = 1, high: int = 1 << 20, weight: str | None = None
) -> Callable[[Row], bool]:
    return lambda r: (
        r["work"] == work and low <= r["tokens"] <= high and weight in (None, r["weight"])
    )


def speed(row: Row, rival: str) -> float:
    """A rival's time: under a CUDA graph where there is one, else by the clock.

    L2 is cold, as it is in a model, where a whole layer runs between two calls of a site.
    """
    figures = row["rivals"][rival]
    return figures.get("cold_us", figures["wall_us"])


def gain_over(rival: str) -> Callable[[Row], float]:
    return lambda row: speed(row, rival) / speed(row, OURS)


def contests_of(job: Job, device: str) -> Iterator[Contest]:
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=64):
        for contest in job.contests(job.model, job.tokens, device):
            contest.runs = {k: v for k, v in contest.runs.items() if not job.only or k in job.only}
            yield contest


def _first_run(name: str, run: timing.Run, contest: Contest, device: str) -> Row:
    """Raises if a kernel of ours falls back: torch ops must never be timed under our name."""
    with dispatch.observed() as served:
        result = run()
    if fallback := next((call.fallback for call in served if call.fallback), None):
        raise RuntimeError(f"fell back to torch ops: {fallback}")
    if name.startswith(OURS) and not served:
        raise RuntimeError("ran none of fxprecision's kernels")
    figures: Row = {"error": contest.error(result) if contest.error else None}
    del result
    kernel = "; ".join(dict.fromkeys(call.kernel for call in served)) or "torch"
    return {**figures, "kernel": kernel, "peak_bytes": resources.peak_bytes(run, device)}


def measure(contest: Contest, device: str, ceilings: dict[str, float], seconds: float) -> Row:
    """Return the contest's row. A rival that fails is left out, and named under "failed"."""
    rivals: dict[str, dict[str, Any]] = {}
    failed = {}
    for name, run in contest.runs.items():
        try:
            rivals[name] = _first_run(name, run, contest, device)
        except Exception as error:
            failed[name] = first_line(error)
    contest.runs = {name: contest.runs[name] for name in rivals}
    walls = timing.wall_times(
        contest.runs | ({"": contest.read} if contest.read else {}), device, seconds
    )
    moving = walls.pop("", contest.bytes / ceilings["bytes_per_us"])
    for name, wall in walls.items():
        rivals[name]["wall_us"] = wall
        if device == "cuda" and contest.capturable:
            try:
                rivals[name] |= resources.graph_times(contest.runs[name], wall)
            except Exception as error:
                failed[name] = first_line(error)
                del rivals[name]
    return {
        "work": contest.work,
        "model": contest.model.name,
        "tokens": contest.tokens,
        "weight": contest.weight,
        "memory_floor_us": moving,
        "flops": contest.flops,
        "floor_us": max(moving, contest.flops / ceilings["flops_per_us"]),
        "rivals": rivals,
        "failed": failed,
    }


def _raise_floors(rows: list[Row], ceilings: dict[str, float]) -> None:
    """The matrix rate that counts is the best of the run, which may be our own kernel's."""
    rates = [row["flops"] / speed(row, OURS) for row in rows if OURS in row["rivals"]]
    ceilings["flops_per_us"] = max([ceilings["flops_per_us"], *rates])
    for row in rows:
        row["floor_us"] = max(row["memory_floor_us"], row["flops"] / ceilings["flops_per_us"])


def _label(row: Row) -> str:
    return f"{row['work']}, {row['model']}, {row['weight']} weight, M={row['tokens']}"


def _progress(row: Row) -> str:
    if OURS not in row["rivals"]:
        return f"{_label(row)}: FAILED"
    rivals = ", ".join(f"{r} {gain_over(r)(row):.2f}x" for r in row["rivals"] if r != OURS)
    return f"{_label(row)}: {speed(row, OURS):.1f} us [{row['rivals'][OURS]['kernel']}]; {rivals}"


def judge(target: Target, rows: list[Row]) -> Row:
    rows = [row for row in rows if target.applies(row)]
    if broken := [row for row in rows if any(n.startswith(OURS) for n in row.get("failed", ()))]:
        return {
            "target": target.name,
            "status": "failed",
            "rows": 0,
            "worst_row": _label(broken[0]),
        }
    figures = []
    for row in rows:
        with contextlib.suppress(KeyError):  # its rival failed, and is listed among the failures
            figures.append((target.figure(row), _label(row)))
    if not figures:
        return {"target": target.name, "status": "not run", "rows": 0}
    low, high = min(figures), max(figures)
    worst = low if target.least is not None else high
    passed = sum(
        f >= target.least if target.least is not None else f <= (target.most or 0)
        for f, _ in figures
    )
    status = "met" if passed == len(figures) else "missed"
    span = {"lowest": low[0], "highest": high[0], "worst_row": worst[1]}
    return {
        "target": target.name,
        "status": status,
        "rows": len(figures),
        "rows_met": passed,
        **span,
    }


def _table(results: Row) -> str:
    columns = ("wall_us", "warm_us", "cold_us", "error", "peak_bytes")
    lines = [
        f"# {results['machine']}",
        "",
        f"| work | floor_us | rival | kernel | {' | '.join(columns)} |",
        "|---" * 9 + "|",
    ]
    for row in results["rows"]:
        for name, figures in row["rivals"].items():
            cells = ["" if figures.get(c) is None else f"{figures[c]:.4g}" for c in columns]
            cells[:0] = [_label(row), f"{row['floor_us']:.4g}", name, figures["kernel"]]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", *(f"- {line}" for line in _verdicts(results)), ""])


def _verdicts(results: Row) -> list[str]:
    lines = []
    for t in results["targets"]:
        detail = t["rows"] and (
            f" on {t['rows_met']} of {t['rows']} rows, {t['lowest']:.3g} to {t['highest']:.3g}; "
            f"worst: {t['worst_row']}"
        )
        lines.append(
            f"{t['status'].upper()}: {t['target']}" + (f" (holds{detail})" if detail else "")
        )
    return (
        lines
        + [f"FAILED: {line}" for line in results["failures"]]
        + [f"NOT RUN, for lack of time: {line}" for line in results["not_run"]]
    )


class Results:
    """What a run has found so far. Its files are rewritten after every step.

    Args:
        only: A regular expression for the titles of the steps to run.
        earlier: The JSON file of a run that was cut. The steps that it finished are left out.
    """

    def __init__(
        self,
        targets: list[Target],
        device: str,
        output: Path,
        only: str = "",
        earlier: Path | None = None,
    ) -> None:
        self._targets, self._device, self._output, self._only = targets, device, output, only
        self.data: Row = {"machine": timing.machine(device), "rows": [], "done": []}
        if earlier is not None:
            found = json.loads(earlier.read_text())
            if found["machine"] != self.data["machine"]:
                raise SystemExit(f"{earlier} is from another machine: {found['machine']}")
            rows = [row for row in found["rows"] if row["step"] in found["done"]]
            self.data |= {"rows": rows, "done": found["done"]}
        self.data |= {"ceilings": resources.ceilings(device), "failures": [], "not_run": []}

    def is_due(self, title: str) -> bool:
        return title not in self.data["done"] and bool(re.search(self._only, title))

    def step(self, title: str, work: Callable[[], object], deadline: float = math.inf) -> None:
        """A step is done if it ends in time and nothing in it fails."""
        if not self.is_due(title):
            return
        failures, before = self.data["failures"], len(self.data["failures"])
        try:
            if time.monotonic() < deadline:
                work()
        except Exception as error:  # the time on a borrowed GPU is too short to stop for one
            traceback.print_exc()
            failures.append(f"{title}: {first_line(error)}")
        if time.monotonic() > deadline:
            self.data["not_run"].append(title)
        elif len(failures) == before:
            self.data["done"].append(title)
            print(f"passed: {title}", flush=True)
        self._save()

    def time(self, job: Job, deadline: float = math.inf) -> None:
        contests, ceilings = contests_of(job, self._device), self.data["ceilings"]
        rows = (measure(contest, self._device, ceilings, job.seconds) for contest in contests)
        self.collect(job.title(), rows, deadline)

    def collect(self, title: str, rows: Iterator[Row], deadline: float) -> None:
        """Run a step whose `rows` are measured as they are asked for."""

        def work() -> None:
            for row in rows:
                self.data["rows"].append(row | {"step": title})
                self.data["failures"] += [
                    f"{_label(row)}, {n}: {why}" for n, why in row["failed"].items()
                ]
                print(_progress(row), flush=True)
                if time.monotonic() > deadline:
                    break

        self.step(title, work, deadline)

    def _save(self) -> None:
        _raise_floors(self.data["rows"], self.data["ceilings"])
        self.data["targets"] = [judge(target, self.data["rows"]) for target in self._targets]
        self._output.parent.mkdir(parents=True, exist_ok=True)
        self._output.with_suffix(".json").write_text(json.dumps(self.data, indent=1))
        self._output.with_suffix(".md").write_text(_table(self.data))

    def conclude(self) -> int:
        """Print the verdicts, and return the exit status."""
        self._save()
        print("", self.data["machine"], *_verdicts(self.data), sep="\n")
        return int(bool(self.data["failures"]))
