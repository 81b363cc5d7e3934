"""Text output for the results of workspace and release commands."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from kgcover.cli.output import (
    BATCHES_LEGEND,
    GUARANTEE_CHANGES_LEGEND,
    GUARANTEE_LABELS,
    MISSES_LEGEND,
    STATUS_LEGEND,
    TEST_METRICS_LEGEND,
    print_definitions,
    print_line,
    print_table,
)
from kgcover.common.formatting import format_cell, format_count, format_list, format_name_and_label
from kgcover.data.batches import TRIPLE_COLUMNS

if TYPE_CHECKING:
    from kgcover.controller.plans import OperationResult
    from kgcover.data.batches import BatchSummary
    from kgcover.lifecycle.history import ReleaseComparison, ReleaseSummary
    from kgcover.registry.comparison import GuaranteeDifference
    from kgcover.registry.manifest import ReleaseMetrics
    from kgcover.reporting.misses import Miss
    from kgcover.reporting.status import LiveStatus, RelationStatus, WorkspaceStatus
    from kgcover.workspace.upgrade import UpgradeResult

DEFAULT_MAX_ROWS = 20


def print_guarantee_changes(rows: list[GuaranteeDifference]) -> None:
    """Print the coverage guarantees that differ between two releases, as "before → after"."""

    def format_row(row: GuaranteeDifference) -> Iterable[str]:
        yield from (format_name_and_label(row.predicate, row.name), row.direction)
        for key in ("guarantee_type", "calibration_count", "coverage", "mean_size"):
            values = (
                format_cell(getattr(metrics, key, None)) for metrics in (row.before, row.after)
            )
            yield " → ".join(dict.fromkeys(GUARANTEE_LABELS.get(text, text) for text in values))

    header = ("predicate", "direction", "guarantee", "n", "coverage", "set size")
    if rows:
        print_table(header, (list(format_row(row)) for row in rows[:DEFAULT_MAX_ROWS]))
        print_definitions(GUARANTEE_CHANGES_LEGEND)
    hint = " --json lists them all." if len(rows) > DEFAULT_MAX_ROWS else ""
    print_line(f"{format_count(len(rows), 'changed coverage guarantee')}.{hint}")


def print_operation_result(result: OperationResult) -> None:
    from kgcover.controller.plans import RecalibrationPreview

    if isinstance(result, RecalibrationPreview) and result.changes:
        print_guarantee_changes(result.changes)
    for message in result.lines:
        print_line(message)


def print_misses(rows: list[Miss], max_rows: int | None) -> None:
    """Print at most `max_rows` missed triples (all if None)."""

    def format_row(row: Miss) -> list[object]:
        titles = [
            format_name_and_label(getattr(row, column), getattr(row, f"{column}_name"))
            for column in TRIPLE_COLUMNS
        ]
        return [*titles, row.direction, row.rank, row.size, row.batch, row.file]

    if not rows:
        print_line(
            "No misses among the matching evaluated triples. "
            "`kgcover monitor` evaluates the batches added after the first release."
        )
        return
    print_table(
        (*TRIPLE_COLUMNS, "direction", "rank", "set size", "batch", "file"),
        map(format_row, rows[:max_rows]),
    )
    print_definitions(MISSES_LEGEND)
    if max_rows and len(rows) > max_rows:
        print_line(
            f"Showing {max_rows} of {len(rows):,}, newest batch first. --all shows every row."
        )


def print_upgrade_result(result: UpgradeResult) -> None:
    for update in result.files:
        change = f"would be {update.change}" if result.dry_run else update.change
        message = f"{update.file}: {change}."
        if update.backup_path:
            message += f" Your edits cannot be merged; your version goes to {update.backup_path}."
        print_line(message)
    has_pending_changes = result.dry_run and result.files
    print_line(
        "Dry run: nothing was changed." if has_pending_changes else "The workspace is up to date."
    )


def _format_metrics(metrics: ReleaseMetrics) -> str:
    if metrics.coverage is None:
        return "too few triples were held out to measure coverage"
    return f"coverage {format_cell(metrics.coverage)}, mean set size {format_cell(metrics.size)}"


def _format_status_row(row: RelationStatus) -> dict[str, object]:
    lacks_triples = row.calibration_count < row.min_calibration_count
    flags = {
        "ALARM": row.alarm,
        "not exchangeable": not row.exchangeable,
        f"needs {row.min_calibration_count} triples": lacks_triples,
    }
    return {
        "predicate": row.title,
        "direction": row.direction,
        "target": row.target_coverage,
        "guarantee": GUARANTEE_LABELS[row.guarantee_type],
        "n": row.calibration_count,
        "expected": row.interval and "{:.2f}-{:.2f}".format(*row.interval),
        "coverage": row.coverage,
        "sample": f"{row.outcome_count} new" if row.outcome_count else f"{row.test_count} test",
        "set size": row.mean_size,
        "": ", ".join(text for text, applies in flags.items() if applies),
    }


def _print_live_release(status: LiveStatus) -> None:
    """Print the live release's origin and test metrics, and the count of new triples."""
    print_line(f"Live release: {status.release}, {status.action} {status.created}. {status.reason}")
    calibrated_count = len(status.predicates) - status.warning_count
    print_line(
        f"Coverage guarantees apply to {status.guarantee_scope}: "
        f"{calibrated_count} calibrated, {status.warning_count} approximate."
    )
    print_line(f"On test triples: {_format_metrics(status.test)}.")
    if status.new_triple_count:
        reasons = ", ".join(
            f"{count:,} ({reason})" for reason, count in status.unanswerable_by_reason.items()
        )
        print_line(
            f"New triples since training: {status.new_triple_count:,}. "
            f"Unanswerable: {reasons or 'none'}."
        )
    for note in status.notes:
        print_line(note)


def _print_guarantees(rows: list[RelationStatus], max_rows: int | None) -> None:
    """Print the first `max_rows` of `rows` (all if None), which are sorted by severity."""
    print_records([_format_status_row(row) for row in rows[:max_rows]], STATUS_LEGEND)
    if max_rows and len(rows) > max_rows:
        print_line(f"Showing the worst {max_rows} of {len(rows):,}. --all shows every row.")
    if any(row.calibration_count < row.min_calibration_count for row in rows):
        print_line("For more calibration triples, add triples or increase split.enough_for.")


def print_status(result: WorkspaceStatus, max_rows: int | None) -> None:
    """Print the monitoring summary, the live release, and its `max_rows` worst guarantees."""
    from kgcover.reporting.status import LiveStatus, sort_by_severity

    if result.summary:
        for message in result.summary.lines:
            print_line(message)
        print_line()
    print_line(f"{format_count(result.triple_count, 'triple')}, {result.entity_count:,} entities.")
    if result.candidate:
        metrics_text = _format_metrics(result.candidate)
        print_line(
            f"`dvc repro` has built a candidate ({metrics_text}). `kgcover run` releases it."
        )
    if isinstance(result, LiveStatus):
        _print_live_release(result)
        _print_guarantees(sort_by_severity(result.predicates), max_rows)
        return
    if result.candidate:
        print_definitions(TEST_METRICS_LEGEND)
    advice = "Run `kgcover run`." if result.triple_count else "Start with `kgcover add FILE`."
    print_line(f"There is no release yet. {advice}")


def print_batches(rows: list[BatchSummary]) -> None:
    def format_row(row: BatchSummary) -> dict[str, object]:
        cells = dict(row) | {"files": format_list(row.files, 3)}
        return {"added" if key == "facts" else key: value for key, value in cells.items()}

    print_records(map(format_row, rows), BATCHES_LEGEND)


def print_releases(rows: list[ReleaseSummary]) -> None:
    def format_row(row: ReleaseSummary) -> list[object]:
        state = ""
        if row.live:
            state = "live"
        elif row.rolled_back:
            state = "rolled back"
        values = [row.through_batch, row.metrics.coverage, row.metrics.size]
        return [row.release, state, row.created, row.action, *values, row.reason]

    header = ("release", "", "created", "action", "batch", "coverage", "set size", "reason")
    print_table(header, map(format_row, rows))
    print_definitions(TEST_METRICS_LEGEND)


def print_release_comparison(result: ReleaseComparison) -> None:
    for name, metrics in zip(result.releases, result.metrics, strict=True):
        print_line(f"{name}: {_format_metrics(metrics)}")
    if not result.changes:
        print_definitions(TEST_METRICS_LEGEND)
    print_line(f"Model: {'identical' if result.same_model else 'different'}.")
    print_line(f"Data: {'identical' if result.same_data else 'different'}.")
    for key, (old_value, new_value) in result.settings.items():
        print_line(f"{key}: {old_value} → {new_value}")
    print_guarantee_changes(result.changes)


def print_records(records: Iterable[Any], legend: Mapping[str, str] | None = None) -> None:
    """Print `records` as a table, then `legend`. List and dict fields appear only under --json."""
    rows = [dict(record) for record in records]
    first_row = rows[0] if rows else {}
    keys = [key for key, value in first_row.items() if not isinstance(value, list | dict)]
    print_table(
        [key.replace("_", " ") for key in keys], ([row.get(key) for key in keys] for row in rows)
    )
    print_definitions(legend or {})
