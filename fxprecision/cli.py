"""The `fxprecision` command. Torch is imported only once a command runs, so `--help` is quick."""

import contextlib
import functools
import json
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from tqdm import tqdm

from fxprecision import __version__
from fxprecision.errors import InputError, PolicyError, PrecisionWarning

if TYPE_CHECKING:
    from fxprecision.audit.loading import Batch, Loaded

_WINDOW = 256  # tokens that the model sees at once
Outcome = tuple[str, int]  # what goes to stdout, and the exit status

app = typer.Typer(
    help="Does my model need fp32, and where?",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Model = Annotated[
    str,
    typer.Argument(
        help="A Hugging Face name or folder, a LoRA adapter's folder, or module:factory. "
        "For check and compare, also a GGUF file."
    ),
]
Dtype = Annotated[str | None, typer.Option(help="Load in this dtype, not in the config's.")]
Device = Annotated[str | None, typer.Option(help="Where to run; CUDA if there is one.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, to stdout.")]
Text = Annotated[Path | None, typer.Option(help="A text file, in place of the built-in sample.")]
Tokens = Annotated[int, typer.Option(min=2, help="How many tokens of the text to use.")]
Html = Annotated[Path | None, typer.Option(help="Also write a report to this file.")]
_POLICY = "A preset or a policy file."
Policies = Annotated[list[str] | None, typer.Option(help=f"{_POLICY} Repeat it; default accurate.")]


def _command(work: Callable[..., Outcome]) -> None:
    """Register a command. Whatever else it prints goes to stderr, so that stdout can be parsed."""

    @app.command(work.__name__.rstrip("_"))
    @functools.wraps(work)
    def run(**options: object) -> None:
        try:
            with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
                warnings.simplefilter("ignore", PrecisionWarning)  # the output says the same
                output, status = work(**options)
        except (InputError, PolicyError, OSError) as error:
            _say(f"error: {error}")
            raise typer.Exit(2) from None
        print(output)
        raise typer.Exit(status)


def _say(message: str) -> None:
    print(f"fxprecision: {message}", file=sys.stderr, flush=True)


def _check_writable(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"cannot write {path}: it is a folder, or its folder does not exist")


def _check_files(text: Path | None, html: Path | None) -> None:
    """Fail for a file or an extra that the command will need, before a model is loaded."""
    from fxprecision.audit import loading

    if html is not None:
        _check_writable(html)
        for module in ("matplotlib", "jinja2"):
            loading.need(module, "report")
    if text is not None:
        loading.check_readable(text)


def _load(
    name: str,
    dtype: str | None,
    device: str | None,
    trust: bool,
    text: Path | None,
    html: Path | None,
) -> "Loaded":
    from fxprecision.audit import loading

    _check_files(text, html)
    _say(f"loading {name}")
    return loading.with_weights(name, dtype, device, trust)


def _write_page(path: Path, page: str) -> None:
    path.write_text(page, encoding="utf-8", errors="replace")
    _say(f"wrote {path}")


def _with_progress(batches: Iterable["Batch"], total: int, label: str) -> Iterator["Batch"]:
    with tqdm(total=total, desc=label, unit="token", leave=False) as bar:
        for batch in batches:
            yield batch
            bar.update(0 if batch.ids is None else batch.ids.numel())


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fxprecision {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Takes the options that come before a command."""


@_command
def explain(
    model: Model,
    policy: Annotated[str | None, typer.Option(help=_POLICY)] = None,
    as_json: Json = False,
    dtype: Dtype = None,
    trust_remote_code: Trust = False,
) -> Outcome:
    """List the routers and heads, from the config alone."""
    from fxprecision.audit import weightless
    from fxprecision.policy.model import resolve

    *_, report = weightless.survey(model, resolve(policy), dtype, trust_remote_code, _say)
    return report.to_json() if as_json else str(report), 0


@_command
def check(
    model: Model,
    policy: Annotated[str | None, typer.Option(help=_POLICY)] = None,
    as_json: Json = False,
    dtype: Dtype = None,
    trust_remote_code: Trust = False,
) -> Outcome:
    """Check a policy against a model or a GGUF file, for CI.

    Exits with 0, with 1 for findings, or with 2 for bad use.
    """
    from fxprecision.audit import gguf_check, gguf_file, weightless
    from fxprecision.policy.model import resolve

    lines, loaded = [], None
    try:
        loaded = resolve(policy)
        if gguf_file.is_meant(model):
            lines = gguf_check.described(result := gguf_check.check(model, loaded))
        else:
            findings, notes = weightless.check(model, loaded, dtype, trust_remote_code, _say)
            result = {"findings": findings, "notes": notes}
    except PolicyError as error:  # a policy that is there but is wrong is a finding, not bad use
        if loaded is None and not Path(policy or "").is_file():
            raise
        result = {"findings": [str(error)], "notes": []}
    lines += result["notes"]
    lines += [f"finding: {line}" for line in result["findings"]] or ["No findings."]
    shown = json.dumps(result, indent=1) if as_json else "\n".join(lines)
    return shown, int(bool(result["findings"]))


@_command
def compare(
    model: Model,
    original: Annotated[
        str | None, typer.Option(help="If MODEL is a GGUF file: the checkpoint it was made from.")
    ] = None,
    text: Text = None,
    tokens: Tokens = 1024,
    policy: Annotated[
        list[str] | None, typer.Option(help=f"{_POLICY} Repeat it; bf16 and accurate if left out.")
    ] = None,
    html: Html = None,
    as_json: Json = False,
    layers: Annotated[bool, typer.Option("--layers", help="Print a row for each router.")] = False,
    dtype: Dtype = None,
    device: Device = None,
    trust_remote_code: Trust = False,
) -> Outcome:
    """Measure each site under each policy, or as a GGUF file stores it, against float64."""
    from fxprecision.audit import (
        comparison,
        gguf_cost,
        gguf_file,
        html_report,
        loading,
        measurement,
    )

    if gguf_file.is_meant(model) != bool(original):
        raise InputError("a GGUF file and --original go together: FILE.gguf --original CHECKPOINT")
    file = gguf_cost.File(model) if original else None
    named = comparison.named(policy or (() if file else comparison.DEFAULT_POLICIES))
    loaded = _load(original or model, dtype, device, trust_remote_code, text, html)
    measured = measurement.Measurement(loaded.model, named, end_to_end=not file, file=file)
    batches = loading.batches(loaded, text, tokens, _WINDOW)
    for batch in _with_progress(batches, tokens, "comparing"):
        measured.add(batch)
    if measured.tokens < tokens and (text or loaded.inputs is None):
        measured.notes.append(
            f"The text ended after {measured.tokens} of the {tokens} tokens asked for."
        )
    result = comparison.summarise(measured, model)
    if html is not None:
        _write_page(html, html_report.render(result))
    return result.to_json() if as_json else result.text(layers), 0


@_command
def gap(
    model: Model,
    text: Text = None,
    tokens: Tokens = 512,
    policy: Policies = None,
    sampler_ranks: Annotated[int, typer.Option(min=1, help="Decode in tensor parallel.")] = 1,
    trainer_ranks: Annotated[int, typer.Option(min=1, help="Make the one pass under FSDP2.")] = 1,
    html: Html = None,
    as_json: Json = False,
    dtype: Dtype = None,
    device: Device = None,
    trust_remote_code: Trust = False,
) -> Outcome:
    """Measure cached decoding against one forward pass, and find where they first differ."""
    from fxprecision.audit import comparison, html_report, loading, sharded_gap
    from fxprecision.audit.gap import Gap

    named = comparison.named(policy or "accurate")
    if max(sampler_ranks, trainer_ranks) > 1:
        _check_files(text, html)
        both = (model, dtype, device, trust_remote_code, text, tokens, _WINDOW, named)
        result = sharded_gap.measure(sharded_gap.Request(*both), sampler_ranks, trainer_ranks)
    else:
        loaded = _load(model, dtype, device, trust_remote_code, text, html)
        with tqdm(total=tokens * len(named), desc="decoding", unit="token", leave=False) as bar:
            measured = Gap(loaded.model, named, bar.update)
            for batch in loading.batches(loaded, text, tokens, _WINDOW):
                measured.add(batch)
        result = measured.result(model)
    if html is not None:
        _write_page(html, html_report.render_gap(result))
    return result.to_json() if as_json else str(result), 0


@_command
def eval_(
    model: Model,
    tasks: Annotated[list[str], typer.Option(help="lm-eval's tasks. Repeat it, or use commas.")],
    policy: Policies = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The most items of a task.")] = None,
    include_path: Annotated[Path | None, typer.Option(help="A folder of your own tasks.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Requests in each pass.")] = 8,
    as_json: Json = False,
    dtype: Dtype = None,
    device: Device = None,
    trust_remote_code: Trust = False,
) -> Outcome:
    """Score a benchmark with and without a policy, and tell a change from noise."""
    from fxprecision.audit import comparison, evaluation

    named = comparison.named(policy or "accurate")
    del named[comparison.UNCHANGED]
    _say("reading the tasks")
    options = {"limit": limit, "batch_size": batch_size}
    harness = evaluation.Harness(tasks, include_path, options)
    loaded = _load(model, dtype, device, trust_remote_code, None, None)
    found = harness.compared(loaded, named, _say)
    result = evaluation.Scores({"model": model, **options, "policies": found})
    return result.to_json() if as_json else str(result), 0


@_command
def tune(
    model: Model,
    output: Annotated[Path, typer.Option(help="The policy file to write.")],
    text: Text = None,
    tokens: Tokens = 1536,
    max_wrong_experts: Annotated[
        float, typer.Option(min=0, max=1, help="Share of tokens with a wrong expert in any layer.")
    ] = 0.001,
    max_log_prob_error: Annotated[float, typer.Option(min=0, help="Mean, at the head.")] = 0.001,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    dtype: Dtype = None,
    device: Device = None,
    trust_remote_code: Trust = False,
) -> Outcome:
    """Write the cheapest policy that keeps within a budget of error."""
    from fxprecision.audit import loading, tuner

    _check_writable(output)
    if output.exists() and not force:
        raise InputError(f"{output} exists; pass --force to replace it")
    loaded = _load(model, dtype, device, trust_remote_code, text, None)

    def part(index: int) -> Iterable["Batch"]:
        half = loading.half_of(loaded, text, tokens, _WINDOW, index)
        return _with_progress(half, tokens // 2, ("tuning", "checking")[index])

    budget = tuner.Budget(max_wrong_experts, max_log_prob_error)
    policy, within = tuner.tune(loaded.model, model, part, budget)
    with output.open("w" if force else "x", encoding="utf-8") as file:
        file.write(policy)
    _say(f"wrote {output}")
    return policy.rstrip(), int(not within)


@_command
def bench(
    model: Model,
    tune: Annotated[bool, typer.Option("--tune", help="Store this GPU's fastest tiles.")] = False,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, help="A token count to time. Repeat it.")
    ] = None,
    policy: Annotated[str | None, typer.Option(help=_POLICY)] = None,
    kernel: Annotated[str, typer.Option(help="auto, triton or torch.")] = "auto",
    as_json: Json = False,
    dtype: Dtype = None,
    device: Device = None,
    trust_remote_code: Trust = False,
) -> Outcome:
    """Time a model's sites on this device, from the config alone."""
    from fxprecision.audit import bench, weightless
    from fxprecision.policy.model import resolve

    chosen = bench.device_for(device, kernel)
    *_, whole = weightless.sites_of(model, resolve(policy), dtype, trust_remote_code, _say)
    _say("tuning" if tune else "timing")
    return bench.shown(bench.run(model, whole, chosen, tokens or [], tune, kernel), as_json), 0


def main() -> None:
    app(prog_name="fxprecision")
