"""The Python snippets of each page run, in order. One that needs an engine is marked `py`."""

import re

import pytest

from tests.support.helpers import ROOT

_SNIPPET = re.compile(r"^```python\n(.*?)^```", re.S | re.M)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def marked(page):
    heavy = any("granite" in code for code in _SNIPPET.findall(page.read_text()))
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] * heavy)


@pytest.mark.filterwarnings("ignore::fxprecision.errors.PrecisionWarning")
@pytest.mark.parametrize("page", [marked(p) for p in PAGES if _SNIPPET.search(p.read_text())])
def test_snippets_run(page, tmp_path, monkeypatch):
    pytest.importorskip("transformers", minversion="5.27")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for code in _SNIPPET.findall(page.read_text()):
        exec(compile(code, page.name, "exec"), names)
    assert "fxprecision" in names


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        titles = re.findall(r"^#+ (.*)", text, re.M)
        anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert not anchor or anchor in anchors, (path, anchor)
