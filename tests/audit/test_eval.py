"""`eval` on local tasks with the real lm-eval, and an adapter's folder as a command's model."""

import json
import statistics
import sys

import pytest
import torch

import fxprecision
from fxprecision.audit import evaluation, loading
from tests.audit.test_audit import run
from tests.replay.models import language_model
from tests.support.helpers import slow

transformers = pytest.importorskip("transformers", minversion="5.27")
lm_eval, peft = pytest.importorskip("lm_eval"), pytest.importorskip("peft")

WORDS = [f"w{i}" for i in range(128)]
KINDS = {
    "choice": "output_type: multiple_choice\ndoc_to_choice: choices\ndoc_to_target: label",
    "surprise": "output_type: loglikelihood\ndoc_to_target: ' {{choices[0]}}'",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import tokenizers

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("eval")
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w0")
    for each in (words, language_model(bound=False)):
        each.save_pretrained(folder / "model")
    rows = [[WORDS[i] for i in row] for row in torch.randint(1, 128, (40, 8)).tolist()]
    items = [{"text": " ".join(row[:6]), "choices": row[6:], "label": 0} for row in rows]
    (folder / "items.jsonl").write_text("\n".join(map(json.dumps, items)))
    for name, kind in (*KINDS.items(), ("dataless", KINDS["choice"])):
        data = folder / ("items.jsonl" if name in KINDS else "missing.jsonl")
        options = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
        (folder / f"{name}.yaml").write_text(
            f"task: {name}\ndataset_path: json\ndataset_kwargs: {json.dumps(options)}\n"
            f"test_split: test\ndoc_to_text: text\n{kind}\n"
        )
    return folder


def evaluated(folder, *arguments):
    return run("eval", folder / "model", "--include-path", folder, *arguments)


def test_both_scores_are_lm_evals_own(folder):
    arguments = ("--tasks", "choice,surprise", "--policy", "fp32-routers", "--limit", 30, "--json")
    (found,) = json.loads(evaluated(folder, *arguments).stdout)["policies"]
    assert found["fingerprint"] == fxprecision.Policy.load("fp32-routers").fingerprint
    assert (found["sites"], found["notes"]) == (2, [])
    loaded = loading.with_weights(str(folder / "model"), None, None, False)
    manager = lm_eval.tasks.TaskManager(include_path=folder, include_defaults=False)
    for column in ("unchanged", "score"):
        model = lm_eval.models.huggingface.HFLM(
            loaded.model, tokenizer=loaded.tokenizer, batch_size=8
        )
        want = lm_eval.simple_evaluate(
            model, tasks=list(KINDS), limit=30, task_manager=manager, bootstrap_iters=0
        )["results"]
        for row in found["rows"][:-1]:  # the last pools the tasks
            assert row[column] == pytest.approx(want[row["task"]][f"{row['metric']},none"])
        fxprecision.apply(loaded.model, policy="fp32-routers")
    assert any(row["difference"] for row in found["rows"])
    assert "Verdict" in evaluated(folder, "--tasks", "choice", "--limit", 4).stdout


@pytest.mark.parametrize(
    ("gained", "lost", "noise", "interval"),
    [(0, 0, True, 0.0192), (5, 0, True, 0.0461), (6, 0, False, 0.0495), (20, 15, True, 0.1149)],
)
def test_flips_are_told_from_noise(gained, lost, noise, interval):
    before = {i: int(i >= gained) for i in range(100)}
    after = {i: int(i < 100 - lost) for i in range(100)}
    row = evaluation.paired(
        *(evaluation.Column(each, statistics.fmean) for each in (before, after))
    )
    assert (row["gained"], len(row["lost"]), row["noise"]) == ([*range(gained)], lost, noise)
    assert (row["interval"][1] - row["interval"][0]) / 2 == pytest.approx(interval, abs=1e-4)


@pytest.mark.parametrize(
    ("task", "cause"),
    [("dataless", "'dataless' or its data set"), ("", "no task"), slow("choise", "'choice'")],
)
def test_bad_tasks_get_one_line(folder, task, cause):
    done = evaluated(folder, "--tasks", task)
    assert (done.exit_code, cause in done.stderr.splitlines()[-1]) == (2, True)


def test_a_missing_extra_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "'eval' extra" in evaluated(folder, "--tasks", "choice").stderr


def test_commands_take_an_adapters_folder(folder, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    config = peft.LoraConfig(
        target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False
    )
    tuned, ids = (
        peft.get_peft_model(base, config, autocast_adapter_dtype=False),
        torch.arange(9)[None],
    )
    tuned.save_pretrained(tmp_path)
    loaded = loading.with_weights(str(tmp_path), None, None, False)
    assert torch.equal(loaded.model(ids).logits, tuned(ids).logits)
    (tmp_path / "text.txt").write_text(" ".join(WORDS[:16]))
    text = ("--text", tmp_path / "text.txt")
    assert "15 tokens" in run("gap", tmp_path, *text).stdout
    assert run("compare", tmp_path, *text).exit_code == 0
    assert "lm_head" in run("explain", tmp_path).stdout
    assert "No findings" in run("check", tmp_path, "--policy", "accurate").stdout
