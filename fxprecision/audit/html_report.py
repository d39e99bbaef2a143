"""A comparison, or a gap, as one self-contained HTML page with its plots."""

import base64
import io
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from fxprecision.aliases import Json
from fxprecision.audit.comparison import Comparison
from fxprecision.audit.gap import GapReport, label
from fxprecision.audit.loading import need
from fxprecision.audit.metrics import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def render(comparison: Comparison) -> str:
    return _page(comparison.data, draw(comparison.data), comparison.tables())


def render_gap(gap: GapReport) -> str:
    drawn = draw(gap.data, GAP_PLOTS)
    return _page({**gap.data, "verdict": gap.verdict()}, drawn, gap.tables())


def _page(data: Json, drawn: dict[str, bytes], tables: list[Table]) -> str:
    environment = need("jinja2", "report").Environment(autoescape=True, trim_blocks=True)
    template = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    images = {title: base64.b64encode(svg).decode() for title, svg in drawn.items()}
    return environment.from_string(template).render(data, images=images, tables=tables)


_COLOURS = ("#6b7280", "#d95f02", "#1b7f5f", "#5e4fa2", "#b0306a", "#1f6fb2")
Plot = Callable[[Json, "Figure"], bool]  # draws, and says whether it had something to show
_MARKERS = "os^Dvx"


def _style(i: int) -> Json:
    return {"color": _COLOURS[i % 6], "marker": _MARKERS[i % 6], "markersize": 9 - 2 * min(i, 2)}


def _wrong_by_layer(data: Json, figure: "Figure") -> bool:
    routers = [site["policies"] for site in data["sites"] if "margin" in site]
    axes = figure.subplots()
    for i, name in enumerate(data["summary"]):
        rates = [router[name]["wrong_experts"] for router in routers]
        axes.plot([100 * rate["rate"] for rate in rates], label=name, linewidth=1, **_style(i))
        low, high = ([100 * rate["interval"][end] for rate in rates] for end in (0, 1))
        axes.fill_between(range(len(rates)), low, high, color=_COLOURS[i % 6], alpha=0.1, lw=0)
    axes.set(xlabel="router, in the order run", ylabel="tokens with a wrong expert set (%)")
    axes.locator_params("x", integer=True)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return bool(routers)


def _margins(data: Json, figure: "Figure") -> bool:
    start, counts = data["margin_in_bf16_steps"].values()
    axes, octaves = figure.subplots(), range(start, start + len(counts))
    shares = [100 * count / max(1, sum(counts)) for count in counts]
    colours = [_COLOURS[1 if octave < 0 else 0] for octave in octaves]
    axes.bar(octaves, shares, width=0.94, align="edge", color=colours)
    axes.axvline(0, color="black", linewidth=1)
    axes.set_xticks(octaves[::2], [f"1/{2**-o}" if o < 0 else str(2**o) for o in octaves[::2]])
    axes.set_xlabel("gap from the last chosen expert to the next, in bf16 steps")
    axes.set_ylabel("choices (%)")
    axes.set_title(f"{sum(shares[:-start]):.1f}% of choices lie within one step", fontsize=10)
    return any(counts)


def _accuracy_and_cost(data: Json, figure: "Figure") -> bool:
    roles = sorted({site["role"] for site in data["sites"]}, reverse=True)  # routers first
    for role, axes in zip(roles, figure.subplots(1, len(roles), squeeze=False)[0], strict=True):
        for i, (name, summary) in enumerate(data["summary"].items()):
            own = (site["policies"][name] for site in data["sites"] if site["role"] == role)
            cost = sum(each["milliseconds"] for each in own)
            if role == "router":
                error = 100 * (summary["wrong_in_any_layer"] or {"rate": 0})["rate"]
            else:
                error = max(summary["head"]["log_prob_error"]["mean"], 1e-16)
            axes.plot([cost], [error], ls="", label=name if role == roles[0] else None, **_style(i))
        axes.set_xlim(0, axes.get_xlim()[1] * 1.1)
        if role == "router":
            axes.set(xlabel="all routers (ms)", ylabel="wrong experts in any layer (%)")
        else:
            axes.set(xlabel="head (ms)", ylabel="mean log-prob error", yscale="log")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return True


PLOTS: dict[str, Plot] = {
    "Wrong experts by layer": _wrong_by_layer,
    "Margins against bf16's rounding step": _margins,
    "Accuracy against cost": _accuracy_and_cost,
}


def _kl_of_each(data: Json, figure: "Figure") -> bool:
    axes, rows = figure.subplots(), data["rows"][::-1]
    colours = [_COLOURS[2 * row["replay"]] for row in rows]
    bars = axes.barh([label(row) for row in rows], [row["kl"] for row in rows], color=colours)
    axes.bar_label(bars, fmt="%.1e", padding=3)
    axes.set(xlabel="KL from cached decoding to one forward pass")
    return True


def _disagreement(data: Json, figure: "Figure") -> bool:
    axes = figure.subplots()
    for i, row in enumerate(row for row in data["rows"] if not row["replay"]):
        rates = [100 * rate for rate in row["other_experts_by_layer"]]
        axes.plot(rates, label=label(row), linewidth=1, **_style(i))
    axes.set(xlabel="router, in the order run", ylabel="tokens with other experts (%)")
    axes.locator_params("x", integer=True)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return bool(data["routers"])


GAP_PLOTS: dict[str, Plot] = {
    "The gap": _kl_of_each,
    "Disagreement on experts by layer": _disagreement,
}


def draw(data: Json, plots: dict[str, Plot] = PLOTS) -> dict[str, bytes]:
    """Return, by title, an SVG of each plot that has something to show."""
    matplotlib, figures = need("matplotlib", "report"), need("matplotlib.figure", "report")
    settings = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    drawn = {}
    with matplotlib.rc_context(settings):
        for title, plot in plots.items():
            figure, file = figures.Figure(figsize=(8, 3.4), layout="constrained"), io.BytesIO()
            if plot(data, figure):
                for axes in figure.axes:
                    if axes.get_yscale() == "log":
                        axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
                        axes.yaxis.set_minor_formatter(lambda *_: "")
                figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
                drawn[title] = file.getvalue()
    return drawn
