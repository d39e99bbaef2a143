"""What users stored with 0.1.0 opens whole, and what they imported stays where it was."""

import dataclasses
import importlib
import json

import pytest
import torch

import fxprecision
from fxprecision.ir.spec import Spec, decode
from fxprecision.policy import model as policies
from tests.released.model import HERE, Ops
from tests.support.helpers import BOUND, FP32, error, python, slow

TOKENS = torch.arange(12)


def check(got, compiled=False):
    for ours, stored in zip(got, torch.load(HERE / "values.pt"), strict=True):
        assert ours.dtype == stored.dtype
        # Inductor skips bf16 roundings between the sites.
        assert error(ours, stored) <= (0.02 if compiled else BOUND) * ours.is_floating_point()


@pytest.mark.parametrize("backend", [None, "aot_eager", slow("inductor"), "fxprecision"])
@pytest.mark.parametrize("file", ["bound.pt", "exported.pt2"])
def test_stored_models_give_their_values(file, backend):
    if file == "bound.pt":
        model = Ops(torch.load(HERE / file, weights_only=False))
    else:
        model = torch.export.load(HERE / file).module()
    got = (torch.compile(model, backend=backend) if backend else model)(TOKENS)
    check(got, compiled=backend in ("inductor", "fxprecision"))


def test_a_stored_binding_verifies_saves_again_and_comes_off(tmp_path):
    model = torch.load(HERE / "bound.pt", weights_only=False)
    assert len(fxprecision.verify(model, (TOKENS,)).sites) == 2
    torch.save(model, tmp_path / "again.pt")
    check(Ops(torch.load(tmp_path / "again.pt", weights_only=False))(TOKENS))
    fxprecision.apply(model, (TOKENS,)).remove()
    assert model.layer.gate(model.embed(TOKENS)).dtype != FP32


def test_fingerprints():
    for name, stored in json.loads((HERE / "fingerprints.json").read_text()).items():
        source = HERE / f"{name}.yaml" if name == "every-field" else name
        assert fxprecision.Policy.load(source).fingerprint == stored


def test_a_new_rule_field_counts_only_away_from_its_default():
    later = dataclasses.make_dataclass(
        "Later", [("new", int, 0)], bases=(policies.Rule,), frozen=True
    )
    today = fxprecision.Policy((policies.Rule("router"),))
    assert fxprecision.Policy((later("router"),)) == today
    assert fxprecision.Policy((later("router", new=1),)) != today


def test_a_spec_of_a_later_schema_is_refused():
    with pytest.raises(ValueError, match="schema"):
        decode(json.dumps({**json.loads(Spec().encode()), "schema": 99}))


@pytest.mark.parametrize(
    "path", ["backend.backend", "errors.PrecisionWarning", "errors.KernelWarning"]
)
def test_names_stay_importable(path):
    module, name = path.split(".")
    assert callable(getattr(importlib.import_module(f"fxprecision.{module}"), name))


def test_importing_the_package_is_light_and_enough_to_load_an_export():
    code = f"""
import sys, fxprecision.cli
assert "torch" not in sys.modules
import torch
print(torch.export.load({str(HERE / "exported.pt2")!r}).module()(torch.arange(12))[0].dtype)
"""
    assert python("-c", code, env={"TORCH_LOGS": "+fxprecision"}).stdout.strip() == "torch.float32"
