"""The same bits on any number of ranks, on real gloo ranks."""

import json

import pytest
import tokenizers
import transformers
from typer.testing import CliRunner

from fxprecision.audit.processes import on_ranks
from fxprecision.cli import app
from tests.support import sharded

EAGER = """tensor_parallel by_all_reduce by_all_to_all idle_ranks rollout_and_fsdp sequence_parallel
a_sharded_head decoding_moves_no_weight"""
ONCE = "the_stock_plan_differs_and_comes_back optimizers_and_checkpoints what_cannot_be_exact"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    sharded.save_models(folder := tmp_path_factory.mktemp("models"))
    return folder


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        pytest.param(2, f"{EAGER} {ONCE}", id="2"),
        pytest.param(4, EAGER, id="4", marks=pytest.mark.slow),
        pytest.param(2, "when_compiled", id="2-inductor", marks=pytest.mark.slow),
        pytest.param(4, "when_compiled", id="4-inductor", marks=pytest.mark.slow),
    ],
)
def test_ranks_have_the_bits_of_one_process(ranks, cases, root, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert on_ranks(ranks, "cpu", sharded.run, root, cases.split()) == cases.split()


def gap(folder, *options):
    core = tokenizers.Tokenizer(tokenizers.models.BPE({chr(i): i for i in range(128)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    return CliRunner().invoke(app, ["gap", str(folder), "--tokens", "12", *options])


def test_gap_takes_the_ranks_of_each_side(root):
    ranks = ("--sampler-ranks", "2", "--trainer-ranks", "2")
    result = gap(root / "qwen2_moe", *ranks, "--policy", "bitwise", "--json")
    data = json.loads(result.stdout)
    kls = {row["policy"]: row["kl"] for row in data["rows"] if not row["replay"]}
    assert kls["bitwise"] == 0 < kls["unchanged"]
    assert (data["tokens"], data["sampler_ranks"], data["trainer_ranks"]) == (11, 2, 2)


@pytest.mark.slow
def test_gap_says_why_a_model_cannot_be_sharded(root):
    result = gap(root / "qwen2_moe", "--sampler-ranks", "3")
    assert result.exit_code == 2 and "cannot load" in result.stderr.splitlines()[-1]
