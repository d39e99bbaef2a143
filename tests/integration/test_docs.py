"""The Python snippets of each page run, in order. One that needs an engine is marked `py`."""

import doctest
import re

import pytest
import torch

import fxprecision
from tests.support.helpers import FP32, ROOT, slow

_SNIPPET = re.compile(r"^```python\n(.*?)^```", re.S | re.M)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


SMOLLM = 'AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"'
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def run(page, replace=("", "")):
    names = {"__name__": "__main__"}
    for code in _SNIPPET.findall(page.read_text()):
        exec(compile(code.replace(*replace), page.name, "exec"), names)
    return names


@pytest.fixture
def _with_transformers(tmp_path, monkeypatch):
    pytest.importorskip("transformers", minversion="5.27")
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("ignore::fxprecision.errors.PrecisionWarning")
@pytest.mark.usefixtures("_with_transformers", "aten_graphs")
@pytest.mark.parametrize(
    "page", [p for p in PAGES[1:] if _SNIPPET.search(p.read_text())], ids=lambda page: page.name
)
def test_snippets_run(page):
    assert "fxprecision" in run(page, (SMOLLM, f"{SMOLLM}, num_hidden_layers=1"))


@pytest.mark.usefixtures("_with_transformers")
@pytest.mark.parametrize("size", ["small", slow("whole")])
def test_the_readmes_example(size, tmp_path, capsys):
    from tests.support import zoo

    assert GRANITE in PAGES[0].read_text()
    if size == "small":
        zoo.build("granitemoe", num_hidden_layers=1, vocab_size=19000)[0].save_pretrained(tmp_path)
    names = run(PAGES[0], (GRANITE, str(tmp_path) if size == "small" else GRANITE))
    sites = 2 if size == "small" else 25
    assert names["logits"].dtype == FP32
    assert f"{sites} of {sites} sites applied" in capsys.readouterr().out


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        titles = re.findall(r"^#+ (.*)", text, re.M)
        anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert not anchor or anchor in anchors, (path, anchor)


@pytest.mark.parametrize(
    "name", [n for n in fxprecision.__all__ if not n.endswith(("Error", "Warning"))]
)
def test_the_example_in_each_public_docstring_runs(name):
    names = {"torch": torch, "fxprecision": fxprecision}
    example = doctest.DocTestParser().get_doctest(
        getattr(fxprecision, name).__doc__, names, name, None, 0
    )
    assert example.examples
    assert doctest.DocTestRunner().run(example).failed == 0


def test_the_reference_has_every_public_name_and_variable():
    page = (ROOT / "docs/reference.md").read_text()
    source = "".join(path.read_text() for path in (ROOT / "fxprecision").rglob("*.py"))
    names = {*fxprecision.__all__, *re.findall(r"FXPRECISION_[A-Z_]+", source)}
    assert {name for name in names if f"`{name}" not in page} == set()
