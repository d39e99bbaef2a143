"""The `fxprecision` command. Torch is imported only once a command runs, so `--help` is quick."""

import contextlib
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from fxprecision import __version__
from fxprecision.errors import InputError, PolicyError, PrecisionWarning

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
        help="A Hugging Face name or folder, a LoRA adapter's folder, or module:factory."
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
Policies = Annotated[
    list[str] | None, typer.Option(help=f"{_POLICY} Repeat it; accurate if left out.")
]


def _run(work: Callable[[Any], tuple[str, int]]) -> None:
    try:
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.simplefilter("ignore", PrecisionWarning)  # the output says the same
            from fxprecision.audit import commands

            output, status = work(commands)
    except (InputError, PolicyError, OSError) as error:
        print(f"fxprecision: error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None
    print(output)
    raise typer.Exit(status)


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


@app.command()
def explain(
    model: Model,
    policy: Annotated[str | None, typer.Option(help=_POLICY)] = None,
    as_json: Json = False,
    dtype: Dtype = None,
    trust_remote_code: Trust = False,
) -> None:
    """List the routers and heads, from the config alone."""
    _run(lambda c: c.explain(c.Model(model, dtype, trust_remote_code), policy, as_json))


@app.command()
def check(
    model: Model,
    policy: Annotated[str, typer.Option(help=_POLICY)],
    as_json: Json = False,
    dtype: Dtype = None,
    trust_remote_code: Trust = False,
) -> None:
    """Check a policy against a model, for CI.

    Exits with 0, with 1 for findings, or with 2 for bad use.
    """
    _run(lambda c: c.check(c.Model(model, dtype, trust_remote_code), policy, as_json))


@app.command()
def compare(
    model: Model,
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
) -> None:
    """Measure each site under each policy, against float64."""
    source = (model, dtype, trust_remote_code, device)
    _run(lambda c: c.compare(c.Model(*source), text, tokens, policy or [], html, as_json, layers))


@app.command()
def gap(
    model: Model,
    text: Text = None,
    tokens: Tokens = 512,
    policy: Policies = None,
    html: Html = None,
    as_json: Json = False,
    dtype: Dtype = None,
    device: Device = None,
    trust_remote_code: Trust = False,
) -> None:
    """Measure cached decoding against one forward pass, and find where they first differ."""
    source = (model, dtype, trust_remote_code, device)
    _run(lambda c: c.gap(c.Model(*source), text, tokens, policy or [], html, as_json))


@app.command("eval")
def evaluate(
    model: Model,
    tasks: Annotated[list[str], typer.Option(help="lm-eval's tasks. Repeat it, or use commas.")],
    policy: Policies = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="At most this many items a task.")
    ] = None,
    include_path: Annotated[Path | None, typer.Option(help="A folder of your own tasks.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Requests in each pass.")] = 8,
    as_json: Json = False,
    dtype: Dtype = None,
    device: Device = None,
    trust_remote_code: Trust = False,
) -> None:
    """Score a benchmark with and without a policy, and tell a change from noise."""
    source = (model, dtype, trust_remote_code, device)
    options = {"limit": limit, "batch_size": batch_size}
    _run(
        lambda c: c.evaluate(c.Model(*source), tasks, include_path, policy or [], options, as_json)
    )


@app.command()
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
) -> None:
    """Write the cheapest policy that keeps within a budget of error."""
    source = (model, dtype, trust_remote_code, device)
    limits = (max_wrong_experts, max_log_prob_error)
    _run(lambda c: c.tune(c.Model(*source), text, tokens, output, force, c.tuner.Budget(*limits)))


@app.command()
def bench(
    model: Model,
    tune: Annotated[
        bool, typer.Option("--tune", help="Store the fastest tiles for this GPU.")
    ] = False,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, help="A token count to time. Repeat it.")
    ] = None,
    policy: Annotated[str | None, typer.Option(help=_POLICY)] = None,
    kernel: Annotated[str, typer.Option(help="auto, triton or torch.")] = "auto",
    as_json: Json = False,
    dtype: Dtype = None,
    device: Device = None,
    trust_remote_code: Trust = False,
) -> None:
    """Time a model's sites on this device, from the config alone."""
    source = (model, dtype, trust_remote_code, device)
    _run(lambda c: c.bench(c.Model(*source), policy, tokens or [], tune, kernel, as_json))


def main() -> None:
    app(prog_name="fxprecision")
