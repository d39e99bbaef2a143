"""`fxprecision bench`. No time is asserted."""

import json

import pytest
import torch
from typer.testing import CliRunner

import fxprecision
from fxprecision.cli import app
from fxprecision.kernels import dispatch
from tests.kernels.test_dispatch import slowest_first  # noqa: F401
from tests.support.helpers import BOUND, TinyMoE, compiled, tokens


def tiny():
    return TinyMoE(layers=2), (tokens(),)


def bench(*words):
    return CliRunner().invoke(app, ["bench", f"{__name__}:tiny", *map(str, words)])


def test_each_site_is_timed_beside_its_rivals():
    result = json.loads(bench("--json", "--tokens", 3, "--device", "cpu", "--tune").stdout)
    assert [(row["weight"], row["op"], row["kernel"]) for row in result["rows"]] == [
        ("layers.{0-1}.gate.weight", "linear", "C++"),
        ("layers.{0-1}.gate.weight", "route", "C++"),
        ("lm_head.weight", "linear", "C++"),
    ]
    assert list(result["rows"][0]["microseconds"]) == ["fxprecision", "bf16", "upcast"]
    assert result["rows"][2]["error"] < BOUND
    assert (result["table"], "Nothing was stored" in result["notes"][-1]) == (None, True)


@pytest.mark.parametrize("words", [("--device", "abacus"), ("--kernel", "cuda")])
def test_bad_use(words):
    done = bench(*words)
    assert (done.exit_code, words[1] in done.output) == (2, True)


@pytest.mark.slow
@torch.no_grad()
def test_every_route_uses_the_tuned_tiles(slowest_first, triton_device):  # noqa: F811
    words = ("--tune", "--json", "--tokens", 2, "--kernel", "triton", "--device", triton_device)
    rows = json.loads(bench(*words).stdout)["rows"]
    model, ids = TinyMoE(layers=1).to(triton_device), tokens(1, 2).to(triton_device)
    dispatch._kernels.clear()  # as in a new process
    with dispatch.observed() as served:
        fxprecision.linear(model.embed(ids), model.layers[0].gate.weight, kernel="triton")
        compiled(model, kernel="triton")(ids)
    assert [call.kernel for call in served] == [row["kernel"] for row in rows]
    assert rows[0]["kernel"] == f"Triton, {slowest_first[2][-1]}"
