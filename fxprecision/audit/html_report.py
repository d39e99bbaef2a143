"""A comparison, or a gap, as one self-contained HTML page."""

import base64
from pathlib import Path
from typing import Any

from fxprecision.audit import plots
from fxprecision.audit.comparison import Comparison
from fxprecision.audit.gap import GapReport
from fxprecision.audit.loading import need


def render(comparison: Comparison) -> str:
    return _page(comparison.data, plots.draw(comparison.data), comparison.tables())


def render_gap(gap: GapReport) -> str:
    drawn = plots.draw(gap.data, plots.GAP_PLOTS)
    return _page({**gap.data, "verdict": gap.verdict()}, drawn, gap.tables())


def _page(data: dict[str, Any], drawn: dict[str, bytes], tables: list[Any]) -> str:
    environment = need("jinja2", "report").Environment(autoescape=True, trim_blocks=True)
    template = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    images = {title: base64.b64encode(svg).decode() for title, svg in drawn.items()}
    return environment.from_string(template).render(data, images=images, tables=tables)
