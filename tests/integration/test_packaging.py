"""Installed away from the checkout, the backend's name resolves with no import."""

import shutil
import subprocess
import sysconfig
import venv
import zipfile

import pytest

from tests.support.helpers import ROOT, python, slow

_USE = """
import sys, torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lm_head = torch.nn.Linear(128, 9, dtype=torch.bfloat16)
    def forward(self, x):
        return self.lm_head(x)
with torch.no_grad():
    out = torch.compile(Model(), backend="fxprecision")(torch.ones(2, 128, dtype=torch.bfloat16))
print(out.dtype, sys.modules["fxprecision.passes.lower"].__file__.startswith(sys.prefix))
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for name in ("fxprecision", "passes"):
        shutil.copytree(
            ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "copy"]):
        subprocess.run(["git", *command], cwd=copy, check=True)
    return copy


@pytest.mark.parametrize("source", ["wheel", slow("git")])
def test_an_installed_copy_runs(repository, tmp_path, source):
    requirement = f"git+file://{repository}"
    if source == "wheel":
        pytest.importorskip("build")
        python("-m", "build", "--outdir", tmp_path, repository)  # by way of the sdist
        (requirement,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(requirement).namelist()
        assert all(name.startswith("fxprecision") for name in names)
        assert {"sample.txt", "report.html.jinja", "vector.h"} <= {
            n.rpartition("/")[2] for n in names
        }
    venv.create(tmp_path / "env")
    interpreter = tmp_path / "env/bin/python"
    python(
        "-m",
        "pip",
        "--python",
        interpreter,
        "install",
        "-q",
        "--no-deps",
        requirement,
        cwd=tmp_path,
    )
    site = next((tmp_path / "env").glob("lib/*/site-packages"))
    # This lends torch, but none of the .pth files beside it.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    done = subprocess.run(
        [interpreter, "-W", "error::RuntimeWarning", "-c", _USE],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["torch.float32", "True"], done.stderr
