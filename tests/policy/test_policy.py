import json

import pytest
import torch
import yaml

from fxprecision import Policy, PolicyError
from fxprecision.policy import model as policies
from tests.support.helpers import policy

TEXT = """\
version: 1
rules:
  - role: router
    targets: ["model.layers.*.gate", "re:a|b"]
    compute_dtype: bfloat16
    output_dtype: [float16, float32]
  - role: lm_head
contracts:
  - op: "mylib::moe"
    arguments: {logits: float32, bias: "like:logits"}
"""
REFERENCE = Policy.load(yaml.safe_load(TEXT))


def load(tmp_path, content):
    path = tmp_path / "p.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Policy.load(path)


@pytest.mark.parametrize(
    "content",
    [
        *(
            TEXT.encode(e)
            for e in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32")
        ),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", " \t\n").replace(": 1", ':\u00a0"1"'),
        "# caf\u00e9\n---\n" + TEXT.replace("lm_head", "LM_HEAD  # the head"),
        "// a comment\n" + json.dumps(yaml.safe_load(TEXT), indent="\t"),
        TEXT.replace("bfloat16", "BF16")
        .replace("[float16", "[half")
        .replace("float32", "torch.Float32"),
        TEXT.replace(
            "- role: lm_head", "- {role: lm_head, weight_dtype: keep, output_dtype: [fp32]}"
        ),
        TEXT.replace("- role: lm_head", "- <<: {role: router}\n    role: lm_head"),
    ],
    ids=range(13),
)
def test_files_as_people_save_them_mean_the_same(tmp_path, content):
    assert load(tmp_path, content) == REFERENCE


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("compute_dtype", "compute_dtpye", 5, "did you mean 'compute_dtype'"),
        ("bfloat16", "bflaot16", 5, "did you mean 'bfloat16'"),
        ("bfloat16", "keep", 5, "unknown dtype"),
        ("bfloat16", "", 5, "got nothing"),
        ("lm_head", "lmhead", 7, "did you mean 'lm_head'"),
        ("re:a|b", "re:(a", 4, "bad regex"),
        ("version: 1", "version: 2\nnew: 1", 1, "upgrade"),
        ("role: lm_head", "role: lm_head\n    role: router", 8, "duplicate key 'role'"),
        ("role: lm_head", 'role: lm_head\n    batch_invariant: "false"', 8, "without quotes"),
        ("role: lm_head", "ignore: []", 7, "needs 'role'"),
        ("role: lm_head", "role: lm_head\n    targets: []", 8, "'targets' is empty"),
        ("[float16, float32]", "[]", 6, "empty list"),
        ("[float16, float32]", "[float16, float32", 7, "not valid YAML"),
        ("logits: float32", 'logits: "like:bias"', 10, "circle"),
        ("mylib::moe", "moe", 9, "op name"),
        ("bfloat16", "!!python/object/apply:os.getcwd []", 5, "not allowed"),
        (TEXT, "# nothing\n", 1, "empty"),
        (TEXT, "- 1", 1, "must be a mapping"),
        (TEXT, "rules: " + "[" * 5000, 1, "nesting"),
        (TEXT, "rules: &a [*a]", 1, "no finished anchor"),
        (TEXT, "#" * 300_000, 1, "256 KiB"),
        (
            TEXT,
            "a0: &a0 [x]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12)),
            6,
            "aliases expanded",
        ),
    ],
    ids=range(22),
)
def test_faults_name_file_line_and_cause(tmp_path, old, new, line, cause):
    with pytest.raises(PolicyError, match=rf"p\.yaml:{line}: .*{cause}"):
        load(tmp_path, TEXT.replace(old, new))


def test_other_bad_sources(tmp_path):
    circular = {"rules": []}
    circular["rules"].append(circular)
    sources = {
        "did you mean 'accurate'": "acurate",
        "cannot read": tmp_path,
        "not int": 3,
        r"policy\['rules'\]\[0\]\['role'\]": policy("gate"),
        "limit": circular,
    }
    for cause, source in sources.items():
        with pytest.raises(PolicyError, match=cause):
            Policy.load(source)
    with pytest.raises(PolicyError, match="not Unicode text"):
        load(tmp_path, b"# caf\xe9\n" + TEXT.encode())


def test_fingerprints_follow_meaning():
    changes = [{}, {"weight_dtype": torch.bfloat16}, {"batch_invariant": True}, {"ignore": ["a"]}]
    changes += [{"grad_dtype": "bf16"}, {"output_dtype": "keep"}, {"bias_dtype": "keep"}]
    assert len({Policy.load(policy(**change)).fingerprint for change in changes}) == len(changes)
    assert Policy.load({"rules": [{"role": "lm_head"}, {"role": "router"}]}) == Policy.load(
        "accurate"
    )
    assert Policy.load("fp32-lm-head").fingerprint != Policy.load("native-lm-head").fingerprint
    assert Policy.load("accurate").fingerprint == "d6d0c6698d297bd0"  # users store and compare it


@pytest.mark.parametrize("source", [REFERENCE, *policies.presets()], ids=str)
def test_a_policy_is_frozen_and_survives_being_written(source):
    loaded = Policy.load(source)
    assert Policy.load(loaded.to_dict()) == loaded
    with pytest.raises(AttributeError):
        loaded.rules = ()


def test_the_first_matching_rule_wins():
    first = {"role": "router", "targets": ["layers.*.gate", r"re:top\.\d"], "ignore": "layers.1.*"}
    loaded = Policy.load({"rules": [first, {"role": "router", "compute_dtype": "bf16"}]})
    paths = {"layers.0.mlp.gate": 0, "layers.1.gate": 1, "top.3": 0, "top.33": 1}
    assert {p: loaded.rules.index(policies.rule_for(loaded, "router", p)) for p in paths} == paths
    assert policies.rule_for(loaded, "lm_head", "top.3") is None
