"""A comparison as one self-contained HTML page."""

import base64
from pathlib import Path

from fxprecision.audit import plots
from fxprecision.audit.comparison import Comparison
from fxprecision.audit.loading import need


def render(comparison: Comparison) -> str:
    environment = need("jinja2", "report").Environment(autoescape=True, trim_blocks=True)
    template = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    images = {
        title: base64.b64encode(svg).decode() for title, svg in plots.draw(comparison.data).items()
    }
    tables = comparison.tables()
    return environment.from_string(template).render(comparison.data, images=images, tables=tables)
