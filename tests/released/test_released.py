"""What users stored with each release opens whole."""

import dataclasses
import importlib
import io
import json
import pickletools
import zipfile

import pytest
import torch
from typer.testing import CliRunner

import fxprecision
from fxprecision import cli, serialization
from fxprecision.ir.spec import Spec, decode
from fxprecision.ops import library
from fxprecision.policy import model as policies
from tests.released.model import HERE, Ops
from tests.support.helpers import BOUND, FP32, error, python, slow

RELEASES = ["0.1.0", "0.2.0", "0.3.0"]
TOKENS = torch.arange(12)


@pytest.fixture(params=RELEASES)
def stored(request):
    return HERE / request.param


def check(got, folder, compiled=False):
    for ours, stored in zip(got, torch.load(folder / "values.pt"), strict=True):
        assert ours.dtype == stored.dtype
        # Inductor skips bf16 roundings between the sites.
        assert error(ours, stored) <= (0.02 if compiled else BOUND) * ours.is_floating_point()


@pytest.mark.parametrize(
    ("stored", "backend"),
    [
        *((release, None) for release in RELEASES),
        (RELEASES[0], "fxprecision"),  # once loaded, all releases are the same objects
        *(slow(release, "fxprecision") for release in RELEASES[1:]),
        *(slow(release, backend) for release in RELEASES for backend in ("aot_eager", "inductor")),
    ],
    indirect=["stored"],
)
@pytest.mark.parametrize("file", ["bound.pt", "exported.pt2"])
@pytest.mark.usefixtures("aten_graphs")
@torch.no_grad()
def test_stored_models_give_their_values(stored, file, backend):
    if file == "bound.pt":
        model = Ops(torch.load(stored / file, weights_only=False))
    else:
        model = torch.export.load(stored / file).module()
    got = (torch.compile(model, backend=backend) if backend else model)(TOKENS)
    check(got, stored, compiled=backend == "inductor")


def test_a_stored_binding_verifies_saves_again_and_comes_off(stored, tmp_path):
    model = torch.load(stored / "bound.pt", weights_only=False)
    if stored.name < "0.3":  # later releases note that the contract met no call
        assert len(fxprecision.verify(model, (TOKENS,)).sites) == 2
    else:
        with pytest.raises(fxprecision.CoverageError, match="never met"):
            fxprecision.verify(model, (TOKENS,))
    torch.save(model, tmp_path / "again.pt")
    check(Ops(torch.load(tmp_path / "again.pt", weights_only=False))(TOKENS), stored)
    fxprecision.apply(model, (TOKENS,)).remove()
    assert model.layer.gate(model.embed(TOKENS)).dtype != FP32


@pytest.mark.parametrize("backend", [None, "eager"])
@torch.no_grad()
@pytest.mark.parametrize("file", ["0.2.0/routing.pt", "0.3.0/routing.pt"])
def test_a_stored_router_records_and_replays_the_stored_ids(file, backend):
    model, x, free, ids, other, replayed = torch.load(HERE / file, weights_only=False)
    run = torch.compile(model, backend=backend) if backend else model
    with fxprecision.record_routing(model) as routing:
        torch.testing.assert_close(run(x), free, rtol=0, atol=0)
    assert torch.equal(routing.ids, ids)
    with fxprecision.replay_routing(model, ids):
        torch.testing.assert_close(run(other), replayed, rtol=0, atol=0)
    assert not torch.equal(model(other)[1], replayed[1])


def names_in(data):
    """Return the names of ours that the pickle in a file of `torch.save` holds."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    code = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    found = {argument for op, argument, _ in pickletools.genops(code) if op.name == "GLOBAL"}
    return {name for name in found if name.startswith(("fxprecision", "sympy"))}


@torch.no_grad()
def test_a_model_under_bitwise_keeps_its_bits_and_is_stored_as_plain_data(stored, monkeypatch):
    model, values = torch.load(HERE / "0.3.0/bitwise.pt", weights_only=False)
    torch.save((model, torch.load(stored / "bound.pt", weights_only=False)), file := io.BytesIO())
    stable = {f"fxprecision.serialization {name}" for name in ("load", "pre_hook", "call_forward")}
    assert names_in(file.getvalue()) == stable
    for each in (model, torch.load(io.BytesIO(file.getvalue()), weights_only=False)[0]):
        torch.testing.assert_close(each(TOKENS), values, rtol=1e-6, atol=1e-6)
        assert fxprecision.verify(each, (TOKENS,)).body.calls["matmul"]
    monkeypatch.setattr(serialization, "VERSION", 0)
    with pytest.raises(ValueError, match="later release"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_fingerprints(stored):
    for name, fingerprint in json.loads((stored / "fingerprints.json").read_text()).items():
        source = HERE / f"{name}.yaml" if name == "every-field" else name
        assert fxprecision.Policy.load(source).fingerprint == fingerprint


def test_every_public_name_still_imports(stored):
    names = json.loads((stored / "names.json").read_text())
    assert set(names) <= set(fxprecision.__all__)
    assert all(callable(getattr(fxprecision, name)) for name in fxprecision.__all__)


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


def test_the_command_tells_its_version():
    result = CliRunner().invoke(cli.app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"fxprecision {fxprecision.__version__}\n")


def test_importing_the_package_is_light_and_enough_to_load_an_export():
    code = f"""
import sys, fxprecision.cli
assert "torch" not in sys.modules
import torch
print(torch.export.load({str(HERE / "0.1.0/exported.pt2")!r}).module()(torch.arange(12))[0].dtype)
"""
    assert python("-c", code, env={"TORCH_LOGS": "+fxprecision"}).stdout.strip() == "torch.float32"


def test_every_op_finds_its_rules():
    """A stored program may name any of them, in a process that has imported nothing else."""
    for name, (module, _) in library._SCHEMAS.items():
        importlib.import_module(f"fxprecision.ops.{module}")
        assert name in library.RULES
