"""`check` and `compare` on GGUF files. `make test-llama` puts `llama-quantize` on the path."""

import json
import re
import shutil
import subprocess

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

from fxprecision.audit import loading
from tests.audit.test_audit import run
from tests.engines.llama_cpp.files import Type, converted, original

real = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp is not installed")


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return original("glm4_moe", tmp_path_factory.mktemp("models"))


def checked(path, *options):
    result = run("check", path, "--json", *options)
    found = json.loads(result.stdout)
    assert result.exit_code == bool(found["findings"])
    return found


def policy(folder, *rules):
    (folder / "policy.json").write_text(json.dumps({"rules": rules}))
    return "--policy", folder / "policy.json"


def quantised(source, target, kind, *options):
    subprocess.run(["llama-quantize", *options, source, target, kind], check=True)
    return target


@real
@pytest.mark.parametrize(
    ("name", "tied", "kind", "preset"),
    [
        ("qwen3_moe", False, "Q4_K_M", "accurate"),
        ("glm4_moe", False, "Q8_0", "bf16"),
        ("granitemoe", True, "Q4_0", "accurate"),
    ],
)
def test_a_quantised_file_passes_with_the_options_that_we_print(name, tied, kind, preset, tmp_path):
    path = original(name, tmp_path, tie_word_embeddings=tied, intermediate_size=256)
    source = converted(path, tmp_path / "whole.gguf")
    plain = quantised(source, tmp_path / "plain.gguf", kind)
    result = run("check", plain, "--policy", preset)
    assert result.exit_code == 1
    assert f"finding: {'token_embd' if tied else 'output'}.weight is stored as Q" in result.stdout
    options = re.search(r"llama-quantize (.*) UNQUANTISED", result.stdout)[1].split()
    mended = quantised(source, tmp_path / "mended.gguf", kind, *options)
    assert not checked(mended, "--policy", preset)["findings"]
    assert any(each.tensor_type.name[0] == "Q" for each in gguf.GGUFReader(mended).tensors)
    costs = [compared(file, path)["summary"][file.name] for file in (plain, mended)]
    assert costs[0]["head"]["kl"] > 1e-5 and costs[1]["head"]["kl"] == 0


@real
def test_no_option_of_the_quantiser_widens_a_router(glm, tmp_path):
    source = converted(glm, tmp_path / "half.gguf", {"ffn_gate_inp": Type.F16})
    again = quantised(source, tmp_path / "again.gguf", "Q8_0", "--tensor-type", "ffn_gate_inp=f32")
    found = checked(again, "--policy", "glm-4.5")
    assert found["options"] == []
    assert found["findings"] == [
        "blk.{0-1}.ffn_gate_inp.weight is stored as F16, but the policy needs F32. "
        "llama-quantize only copies it, so convert again with --outtype f32"
    ]


def test_each_site_is_listed_with_its_type(glm, tmp_path):
    file = converted(glm, tmp_path / "a.gguf", {"output": Type.Q8_0, "exp_probs_b": Type.BF16})
    result = run("check", file)
    rows = [line.split("  ") for line in result.stdout.splitlines()[3:6]]
    assert [[cell.strip() for cell in row if cell] for row in rows] == [
        ["blk.{0-1}.ffn_gate_inp.weight", "router", "16x256", "F32", "meets it"],
        ["blk.{0-1}.exp_probs_b.bias", "selection bias", "16", "BF16", "fails"],
        ["output.weight", "lm_head", "512x256", "Q8_0", "fails"],
    ]
    assert result.exit_code == 1 and "--output-tensor-type f32" in result.stdout
    assert not checked(file, *policy(tmp_path, {"role": "router", "bias_dtype": "keep"}))[
        "findings"
    ]


def test_a_rule_names_modules_as_the_checkpoint_does(glm, tmp_path):
    file = converted(glm, tmp_path / "a.gguf", {"ffn_gate_inp": Type.BF16})
    rule = {"role": "router", "weight_dtype": "fp32", "targets": ["model.layers.*.mlp.gate"]}
    (one,) = checked(file, *policy(tmp_path, rule | {"ignore": ["*.0.mlp.gate"]}))["findings"]
    assert one.startswith("blk.1.ffn_gate_inp.weight is stored as BF16")
    (none,) = checked(file, *policy(tmp_path, rule | {"targets": ["*.7.mlp.gate"]}))["findings"]
    assert "match no router" in none
    assert (
        "No file makes llama.cpp batch-invariant"
        in run("check", file, "--policy", "bitwise").stdout
    )


def test_any_part_of_a_split_file_stands_for_all(glm, tmp_path):
    whole = checked(converted(glm, tmp_path / "whole.gguf"))
    converted(glm, tmp_path / "split.gguf", split_max_tensors=5)
    first, *_, last = sorted(tmp_path.glob("split-*"))
    assert checked(first) == checked(last) == whole
    last.unlink()
    result = run("check", first)
    assert result.exit_code == 2 and f"cannot read {last}" in result.stderr


@pytest.mark.parametrize("command", ["check", "compare"])
def test_a_bad_file_gets_one_line(glm, tmp_path, command):
    good = converted(glm, tmp_path / "good.gguf").read_bytes()
    cases = [(good[:size], "cut short") for size in (4, 20, 300, 1200, len(good) // 2, -40)]
    cases += [(b"", "no GGUF"), (b"version https://git-lfs", "no GGUF"), (None, "No such file")]
    cases.append((good[:4] + b"\x09" + good[5:], "version 9"))
    for i, (content, said) in enumerate(cases):
        if content is not None:
            (tmp_path / f"{i}.gguf").write_bytes(content)
        result = run(command, tmp_path / f"{i}.gguf", *["--original", glm] * (command == "compare"))
        assert (result.exit_code, result.stdout) == (2, "")
        assert said in result.stderr and len(result.stderr.splitlines()) == 1


def compared(file, path, *options):
    result = run("compare", file, "--original", path, "--tokens", 256, "--json", *options)
    assert result.exit_code == 0, (result.stderr, result.exception)
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", ["qwen3_moe", "glm4_moe"])
@torch.no_grad()
def test_the_cost_is_that_of_the_stored_values_in_float64(name, tmp_path):
    path = original(name, tmp_path, n_group=1, topk_group=1)
    types = {"output": Type.Q4_0, "ffn_gate_inp": Type.Q8_0, "exp_probs_b": Type.BF16}
    file = converted(path, tmp_path / "a.gguf", types)
    found = compared(file, path, "--html", tmp_path / "page.html")
    stored = {
        each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)).double()
        for each in gguf.GGUFReader(file).tensors
    }
    model, seen = AutoModelForCausalLM.from_pretrained(path), {}
    gates = [layer.mlp.gate for layer in model.model.layers]
    for site in (*gates, model.lm_head):
        site.register_forward_pre_hook(
            lambda m, args: seen.update({m: args[0].double().view(256, -1)})
        )
    ids = next(loading.batches(loading.with_weights(path, None, "cpu", False), None, 256, 256)).ids
    model(ids)

    for i, (gate, site) in enumerate(zip(gates, found["sites"], strict=False)):
        own = gate.weight.double(), getattr(gate, "e_score_correction_bias", 0)
        other = stored[f"blk.{i}.ffn_gate_inp.weight"], stored.get(f"blk.{i}.exp_probs_b.bias", 0)
        scores = [(seen[gate] @ weight.T).sigmoid() + bias for weight, bias in (own, other)]
        want, got = (each.topk(4).indices.sort().values for each in scores)
        wrong = site["policies"]["a.gguf"]["wrong_experts"]["count"]
        assert wrong == (want != got).any(1).sum() > 0
    heads = model.lm_head.weight.double(), stored["output.weight"]
    want, got = ((seen[model.lm_head] @ weight.T).log_softmax(1) for weight in heads)
    labels = torch.cat([ids[0, 1:], want[-1:].argmax(1)])[:, None]
    head = found["summary"]["a.gguf"]["head"]
    assert head["changed_tokens"]["count"] == (want.argmax(1) != got.argmax(1)).sum() > 0
    error = (want - got).gather(1, labels).abs().mean().item()
    assert head["log_prob_error"]["mean"] == pytest.approx(error)
    assert "file&#39;s head puts a log-prob off" in (tmp_path / "page.html").read_text()


def test_another_checkpoint_is_refused(glm, tmp_path):
    file = converted(glm, tmp_path / "a.gguf", {"output": Type.Q4_0})
    others = [{"seed": 1}, {"hidden_size": 128}, {"num_hidden_layers": 3}]
    for i, options in enumerate(others):
        result = run(
            "compare", file, "--original", original("glm4_moe", tmp_path / str(i), **options)
        )
        assert result.exit_code == 2 and "error: a.gguf " in result.stderr
    for arguments in ([file], [glm, "--original", glm]):
        assert "FILE.gguf --original CHECKPOINT" in run("compare", *arguments).stderr
