"""HTML pages with the plots and tables of benchmarks and replays."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from kgcover.benchmarks.results import MethodEvaluation
from kgcover.reporting.pages import Figure, build_figure, build_horizontal_line, write_page

Row = dict[str, Any]


def _make_axis(title: str, **options: Any) -> dict[str, Any]:
    return {"title": {"text": title}, **options}


def _make_traces(
    rows: list[Row], get_series_name: Callable[[Row], str], x_key: str, y_key: str, **style: Any
) -> list[Row]:
    """Return one Plotly trace of `y_key` against `x_key` for each series name in `rows`."""
    rows_by_series: dict[str, list[Row]] = {}
    for row in rows:
        rows_by_series.setdefault(get_series_name(row), []).append(row)
    return [
        {
            "name": series_name,
            "x": [point[x_key] for point in series_rows],
            "y": [point[y_key] for point in series_rows],
            "text": [point.get("method") for point in series_rows],
            **style,
        }
        for series_name, series_rows in rows_by_series.items()
    ]


def _format_method_label(row: Row) -> str:
    return f"{row['method']} ({row['score']})"


def _write_result_page(
    path: Path, title: str, summary: str, figures: list[Figure], rows: list[Row]
) -> None:
    columns = [key for key, value in rows[0].items() if not isinstance(value, list)]
    write_page(
        path,
        "study.html",
        title=title,
        summary=summary,
        figures=figures,
        rows=rows,
        columns=columns,
    )


def _is_main_evaluation(evaluation: MethodEvaluation) -> bool:
    """Return whether `evaluation` uses the softmax score, or kgcover's default score and method."""
    return evaluation.score_name == "softmax" or (
        evaluation.score_name == "graph" and evaluation.method.is_default
    )


def write_comparison_page(path: Path, result: Row, evaluations: list[MethodEvaluation]) -> None:
    """Write the page of a `run_benchmark` result to `path`.

    `evaluations` are the source of `result["rows"]`. Their ablations are not plotted.
    """
    unablated = [evaluation for evaluation in evaluations if evaluation.ablation is None]
    method_rows = [evaluation.to_row() for evaluation in unablated]
    main_rows = [evaluation.to_row() for evaluation in unablated if _is_main_evaluation(evaluation)]
    coverage_traces = [
        {"name": _format_method_label(row), "y": sorted(row["coverages"]), "mode": "lines"}
        for row in main_rows or method_rows
    ]
    size_axis = _make_axis("mean set size", type="log")
    covgap_axis = _make_axis("CovGap", rangemode="tozero")
    legend_layout = {"legend": {"font": {"size": 10}}}
    figures = [
        build_figure(
            "Coverage of each predicate",
            coverage_traces,
            _make_axis("predicates, lowest coverage first"),
            _make_axis("coverage"),
            shapes=[build_horizontal_line(result["target"])],
            **legend_layout,
        ),
        build_figure(
            "Mean set size against CovGap",
            _make_traces(method_rows, lambda row: row["score"], "covgap", "size", mode="markers"),
            covgap_axis,
            size_axis,
            **legend_layout,
        ),
        build_figure(
            "Mean set size against target coverage",
            _make_traces(result["targets"], _format_method_label, "target", "size"),
            _make_axis("target coverage"),
            size_axis,
            **legend_layout,
        ),
        build_figure(
            "CovGap against target coverage",
            _make_traces(result["targets"], _format_method_label, "target", "covgap"),
            _make_axis("target coverage"),
            covgap_axis,
            **legend_layout,
        ),
    ]
    summary = (
        f"Target coverage {result['target']}, "
        f"pooled over {result['halvings']} random 50/50 splits of the test queries. "
        "CovGap is the mean absolute difference between a predicate's coverage and the target. "
        f"{result['left_out']} test triples are excluded because an entity or their predicate "
        "is not in the train split."
    )
    _write_result_page(
        path, f"{result['dataset']} with {result['model']}", summary, figures, result["rows"]
    )


def write_replay_page(path: Path, result: Row) -> None:
    """Write the page of a `run_replay` result to `path`."""
    titles = {
        "coverage": "Coverage of new triples",
        "size": "Mean set size",
        "unanswerable": "Fraction of unanswerable triples",
        "unseen": "Fraction with an entity or predicate unseen in training",
    }
    figures = [
        build_figure(
            title,
            _make_traces(result["steps"], lambda row: row["policy"], "date", key),
            {},
            {} if key == "coverage" else {"rangemode": "tozero"},
            shapes=[build_horizontal_line(result["target"])] if key == "coverage" else [],
        )
        for key, title in titles.items()
    ]
    _write_result_page(
        path,
        f"Replay of {result['file']}",
        f"From {result['start']}, in steps of {result['days']} days.",
        figures,
        result["policies"],
    )
