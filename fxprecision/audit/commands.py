"""The work of each command. Each returns what goes to stdout, and the exit status."""

import itertools
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from tqdm import tqdm

from fxprecision import torch_private
from fxprecision.audit import bench as benching
from fxprecision.audit import comparison, html_report, loading, text, tuner, weightless
from fxprecision.audit.gap import Gap
from fxprecision.audit.harness import Harness
from fxprecision.audit.measurement import UNCHANGED, Measurement
from fxprecision.audit.scores import Scores
from fxprecision.audit.text import Batch
from fxprecision.errors import InputError, PolicyError, suggest
from fxprecision.ir.spec import KERNELS
from fxprecision.policy.model import resolve

_WINDOW = 256  # tokens that the model sees at once


class Model(NamedTuple):
    name: str
    dtype: str | None
    trust_remote_code: bool
    device: str | None = None


def _say(message: str) -> None:
    print(f"fxprecision: {message}", file=sys.stderr, flush=True)


def explain(model: Model, policy: str | None, as_json: bool) -> tuple[str, int]:
    *_, report = weightless.survey(
        model.name, resolve(policy), model.dtype, model.trust_remote_code, _say
    )
    return report.to_json() if as_json else str(report), 0


def check(model: Model, policy: str, as_json: bool) -> tuple[str, int]:
    try:
        loaded = resolve(policy)
    except PolicyError as error:
        if not Path(policy).is_file():
            raise
        return _verdict([str(error)], [], as_json)
    try:
        built, whole, report = weightless.survey(
            model.name, loaded, model.dtype, model.trust_remote_code, _say
        )
    except PolicyError as error:
        return _verdict([str(error)], [], as_json)
    findings = weightless.findings(model.name, built, whole, report)
    notes = [str(report).splitlines()[0], *([report.body.summary()] if report.body else [])]
    notes += [note for note in report.notes if note not in findings]
    return _verdict(findings, notes, as_json)


def _verdict(findings: list[str], notes: list[str], as_json: bool) -> tuple[str, int]:
    lines = [*notes, *(f"finding: {line}" for line in findings)] + ["No findings."] * (not findings)
    document = json.dumps({"findings": findings, "notes": notes}, indent=1)
    return document if as_json else "\n".join(lines), int(bool(findings))


def bench(
    model: Model, policy: str | None, tokens: list[int], tune: bool, kernel: str, as_json: bool
) -> tuple[str, int]:
    if kernel not in KERNELS:
        raise InputError(f"unknown kernel {kernel!r}; {suggest(kernel, KERNELS)}")
    device = benching.device_named(model.device)
    if kernel == "triton" and device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise InputError("--kernel triton needs a CUDA device, or TRITON_INTERPRET=1")
    *_, whole = weightless.sites_of(
        model.name, resolve(policy), model.dtype, model.trust_remote_code, _say
    )
    _say("tuning" if tune else "timing")
    return benching.shown(benching.run(model.name, whole, device, tokens, tune, kernel), as_json), 0


def _check_writable(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"cannot write {path}: it is a folder, or its folder does not exist")


def _check_page(path: Path | None) -> None:
    if path is not None:
        _check_writable(path)
        for module in ("matplotlib", "jinja2"):
            loading.need(module, "report")


def _load(model: Model, path: Path | None) -> loading.Loaded:
    if path is not None:
        text.check_readable(path)
    _say(f"loading {model.name}")
    return loading.with_weights(model.name, model.dtype, model.device, model.trust_remote_code)


def _with_progress(batches: Iterable[Batch], total: int, label: str) -> Iterator[Batch]:
    with tqdm(total=total, desc=label, unit="token", file=sys.stderr, leave=False) as bar:
        for batch in batches:
            yield batch
            bar.update(0 if batch.ids is None else batch.ids.numel())


def compare(
    model: Model,
    path: Path | None,
    tokens: int,
    policies: list[str],
    html: Path | None,
    as_json: bool,
    layers: bool = False,
) -> tuple[str, int]:
    named = comparison.named(policies or comparison.DEFAULT_POLICIES)
    _check_page(html)
    loaded = _load(model, path)
    measurement = Measurement(loaded.model, named, end_to_end=True)
    for batch in _with_progress(text.batches(loaded, path, tokens, _WINDOW), tokens, "comparing"):
        measurement.add(batch)
    if measurement.tokens < tokens and (path or loaded.inputs is None):
        measurement.notes.append(
            f"The text ended after {measurement.tokens} of the {tokens} tokens asked for."
        )
    result = comparison.summarise(measurement, model.name)
    if html is not None:
        html.write_text(html_report.render(result), encoding="utf-8", errors="replace")
        _say(f"wrote {html}")
    return result.to_json() if as_json else result.text(layers), 0


def gap(
    model: Model,
    path: Path | None,
    tokens: int,
    policies: list[str],
    html: Path | None,
    as_json: bool,
) -> tuple[str, int]:
    named = comparison.named(policies or "accurate")
    _check_page(html)
    loaded = _load(model, path)
    total = tokens * len(named)
    with tqdm(total=total, desc="decoding", unit="token", file=sys.stderr, leave=False) as bar:
        measured = Gap(loaded.model, named, bar.update)
        for batch in text.batches(loaded, path, tokens, _WINDOW):
            measured.add(batch)
    result = measured.result(model.name)
    if html is not None:
        html.write_text(html_report.render_gap(result), encoding="utf-8", errors="replace")
        _say(f"wrote {html}")
    return result.to_json() if as_json else str(result), 0


def evaluate(
    model: Model,
    tasks: list[str],
    folder: Path | None,
    policies: list[str],
    options: dict[str, Any],
    as_json: bool,
) -> tuple[str, int]:
    named = comparison.named(policies or "accurate")
    del named[UNCHANGED]
    _say("reading the tasks")
    found = Harness(tasks, folder, options).compared(_load(model, None), named, _say)
    result = Scores({"model": model.name, **options, "policies": found})
    return result.to_json() if as_json else str(result), 0


def tune(
    model: Model, path: Path | None, tokens: int, output: Path, force: bool, budget: tuner.Budget
) -> tuple[str, int]:
    _check_writable(output)
    if output.exists() and not force:
        raise InputError(f"{output} exists; pass --force to replace it")
    loaded = _load(model, path)
    own_inputs = loaded.inputs if path is None else None
    start = [] if own_inputs else text.batches(loaded, path, min(tokens, _WINDOW), _WINDOW)
    window = math.ceil(sum(batch.ids.numel() for batch in start if batch.ids is not None) / 2)

    def part(index: int) -> Iterable[Batch]:
        """Every other window of the text, or one half of a factory's batch."""
        if own_inputs:
            halves = torch_private.tree_map(
                lambda v: v.tensor_split(2)[index] if isinstance(v, Tensor) and v.dim() else v,
                own_inputs,
            )
            sizes = [v.numel() for v in torch_private.tree_leaves(halves) if isinstance(v, Tensor)]
            return [text.of_inputs(halves)] * all(sizes)
        windows = itertools.islice(text.batches(loaded, path, tokens, window), index, None, 2)
        return _with_progress(windows, tokens // 2, ("tuning", "checking")[index])

    policy, within = tuner.tune(loaded.model, model.name, part, budget)
    with output.open("w" if force else "x", encoding="utf-8") as file:
        file.write(policy)
    _say(f"wrote {output}")
    return policy.rstrip(), int(not within)
