"""Plotly figures for the report."""

from collections.abc import Sequence
from html import escape
from typing import Any

import polars as pl

from kgcover.monitoring.outcomes import LEDGER_METRICS
from kgcover.registry.manifest import CoverageGuarantee, Manifest
from kgcover.reporting.pages import Figure, build_figure, build_horizontal_line

EVENT_COLOURS = {"alarm": "#c0392b", "recalibrated": "#d9822b", "retrained": "#7b52ab"}
EVENT_LINE_STYLES = {
    name: {"color": colour, "width": 1.5, "dash": "dot"} for name, colour in EVENT_COLOURS.items()
}
# Events are drawn slightly after their batch, so that an alarm and its action do not overlap.
ALARM_OFFSET = 0.15
ACTION_OFFSET = 0.3


def _build_event_line(event_name: str, x: float) -> dict[str, Any]:
    """Return a Plotly shape: a vertical line at `x` in the style of `event_name`."""
    style = EVENT_LINE_STYLES[event_name]
    return {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "x0": x, "x1": x, "line": style}


def plot_history(
    ledger: pl.DataFrame, manifests: list[Manifest], alarm_batches: list[int]
) -> list[Figure]:
    """Plot coverage, set size and unanswerable fraction per batch, marking alarms and actions."""
    per_batch = (
        ledger.group_by("batch").agg(pl.col("target").mean(), **LEDGER_METRICS).sort("batch")
    )
    if per_batch.is_empty():
        return []
    events = [("alarm", batch + ALARM_OFFSET) for batch in alarm_batches]
    events += [
        (manifest.action, (manifest.cutoffs.last_context_batch or 0) + ACTION_OFFSET)
        for manifest in manifests
        if manifest.action in EVENT_COLOURS
    ]
    lines = [_build_event_line(name, x) for name, x in events]
    legend_traces = [
        {"x": [None], "y": [None], "mode": "lines", "name": name, "line": EVENT_LINE_STYLES[name]}
        for name in sorted({name for name, _ in events})
    ]
    x_axis = {"title": {"text": "batch"}, "dtick": 1 if per_batch["batch"][-1] < 15 else None}

    def plot_metric(
        title: str, column: str, y_axis: dict[str, Any], *extra_shapes: dict[str, Any]
    ) -> Figure:
        trace = {
            "x": per_batch["batch"].to_list(),
            "y": per_batch[column].to_list(),
            "mode": "lines+markers",
            "showlegend": False,
        }
        return build_figure(
            title,
            [trace, *legend_traces],
            x_axis,
            y_axis,
            shapes=[*lines, *extra_shapes],
            showlegend=True,
        )

    figures = [
        plot_metric(
            "Coverage (dashed: the target)",
            "coverage",
            {"tickformat": ".1~%"},
            build_horizontal_line(per_batch["target"][-1]),
        ),
        plot_metric("Mean set size", "size", {"rangemode": "tozero"}),
    ]
    if per_batch["unanswerable"].sum():
        percent_axis = {"rangemode": "tozero", "tickformat": ".1%"}
        figures.append(
            plot_metric("Fraction of unanswerable triples", "unanswerable", percent_axis)
        )
    return figures


def _plot_partition_map(guarantees: Sequence[CoverageGuarantee]) -> Figure:
    """Plot predicates, linking each to the one with most calibration triples in its partition."""
    representatives: dict[int, CoverageGuarantee] = {}
    line_points: list[Sequence[float | None]] = []
    for guarantee in sorted(guarantees, key=lambda guarantee: -guarantee.calibration_count):
        representative = representatives.setdefault(guarantee.partition, guarantee)
        if representative is not guarantee:
            # Plotly breaks a line at a null point.
            line_points += [
                guarantee.plot_coordinates,
                representative.plot_coordinates,
                [None, None],
            ]
    line_style = {"mode": "lines", "line": {"color": "#c9d0d9", "width": 1}, "hoverinfo": "skip"}
    traces = [
        {
            "x": [x for x, _ in line_points],
            "y": [y for _, y in line_points],
            "showlegend": False,
            **line_style,
        }
    ]
    for guarantee_type, legend_label, colour in (
        ("borrowed", "approximate", "#d9822b"),
        ("own", "calibrated for this predicate", "#1d5fa8"),
    ):
        selected = [
            guarantee for guarantee in guarantees if guarantee.guarantee_type == guarantee_type
        ]
        traces.append(
            {
                "x": [guarantee.plot_coordinates[0] for guarantee in selected],
                "y": [guarantee.plot_coordinates[1] for guarantee in selected],
                "text": [escape(guarantee.title, quote=False) for guarantee in selected],
                "mode": "markers",
                "marker": {"color": colour, "size": 8 if len(guarantees) < 300 else 5},
                "name": legend_label,
                "hoverinfo": "text",
            }
        )
    hidden_axis = {"visible": False}
    return build_figure(
        f"{guarantees[0].direction.capitalize()} queries",
        traces,
        hidden_axis,
        hidden_axis,
        showlegend=True,
    )


def plot_partition_maps(guarantees: Sequence[CoverageGuarantee]) -> list[Figure]:
    """Return one partition map per query direction."""
    return [_plot_partition_map(guarantees[0::2]), _plot_partition_map(guarantees[1::2])]
