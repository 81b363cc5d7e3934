"""Offline HTML pages: autoescaped Jinja templates, with Plotly figures as dictionaries."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from kgcover.common.files import write_text
from kgcover.common.formatting import format_cell

Figure = dict[str, Any]
TRACE_COLOURS = [
    "#1d5fa8",
    "#d9822b",
    "#22824d",
    "#c0392b",
    "#7b52ab",
    "#5b6775",
    "#16a3b5",
    "#000",
]


def build_figure(
    title: str,
    traces: list[dict[str, Any]],
    x_axis: dict[str, Any],
    y_axis: dict[str, Any],
    **layout: Any,
) -> Figure:
    """Return a Plotly figure in the report's style, with `layout` overriding the defaults.

    Plotly interprets some HTML tags, so user-supplied text in `traces` must be escaped first.
    """
    default_layout = {
        "title": {"text": title, "font": {"size": 15}, "x": 0.02},
        "margin": {"l": 55, "r": 15, "t": 40, "b": 45},
        "legend": {"orientation": "h", "y": -0.22},
        "colorway": TRACE_COLOURS,
    }
    config = {"displayModeBar": False, "responsive": True}
    return {
        "data": traces,
        "layout": default_layout | {"xaxis": x_axis, "yaxis": y_axis} | layout,
        "config": config,
    }


def build_horizontal_line(value: float) -> dict[str, Any]:
    """Return a Plotly shape: a dashed horizontal line at y = `value`."""
    style = {"dash": "dash", "width": 1, "color": "#5b6775"}
    return {
        "type": "line",
        "xref": "paper",
        "x0": 0,
        "x1": 1,
        "y0": value,
        "y1": value,
        "line": style,
    }


def render_template(template: str, **values: Any) -> str:
    """Render the file `template` from templates/, escaping HTML in `values`."""
    environment = Environment(loader=PackageLoader("kgcover.reporting"), autoescape=True)
    environment.filters["cell"] = format_cell
    environment.filters["percent"] = lambda fraction: "-" if fraction is None else f"{fraction:.0%}"
    return environment.get_template(template).render(values)


def write_page(path: Path, template: str, **values: Any) -> None:
    """Render `template` to `path`, and write plotly.min.js to the same directory."""
    from plotly.offline import get_plotlyjs

    write_text(path.with_name("plotly.min.js"), get_plotlyjs())
    write_text(path, render_template(template, **values))
