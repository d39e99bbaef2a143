"""Each script in `tests/faults` names a fault, and exits with 0 if the right value comes out."""

import runpy

import pytest

from tests.support.helpers import ROOT

SCRIPTS = sorted(path for path in (ROOT / "tests/faults").glob("*.py"))


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_the_fault_is_absent(script):
    if "transformers" in script.read_text():
        pytest.importorskip("transformers")
    with pytest.raises(SystemExit) as exit:
        runpy.run_path(str(script))
    assert not exit.value.code
