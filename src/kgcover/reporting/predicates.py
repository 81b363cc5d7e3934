"""Per-predicate data for the report: coverage guarantees, sources and missed triples."""

import shlex
from collections import defaultdict
from typing import Any

import polars as pl

from kgcover.common.formatting import format_name_and_label
from kgcover.common.records import Record
from kgcover.data.batches import TRIPLE_COLUMNS, BatchStore
from kgcover.monitoring.outcomes import EXCESS_MISSES, IS_ANSWERABLE, IS_MISS, join_provenance
from kgcover.reporting.status import LiveStatus, RelationStatus, sort_by_severity

# Row limits per table, so that the page opens quickly even with thousands of predicates.
MAX_ROWS_PER_PREDICATE = 20
MAX_TOTAL_ROWS = 20_000
RECENT_MISS_COUNT = 100


class DirectionView(Record):
    """One query direction of a predicate, as read by predicates.js.

    `coverage` is measured on `outcome_count` new triples or, if that is 0, on `test_count` test
    triples.
    """

    direction: str
    coverage: float | None
    mean_size: float | None
    outcome_count: int
    test_count: int
    calibration_count: int
    warning: str | None


class PredicateView(Record):
    """One predicate, as read by predicates.js.

    Attributes:
        sources: Rows of (source, file, triple count, coverage).
        misses: Rows of (head, tail, direction, rank, set size, batch, file).
        command: The command that lists all misses of the predicate.
    """

    title: str
    target_coverage: float
    alarm: bool
    directions: list[DirectionView]
    unanswerable_count: int
    sources: list[tuple[str, str, int, float]]
    misses: list[tuple[str, str, str, int | None, int, int, str]]
    command: str


def _build_direction_view(row: RelationStatus) -> DirectionView:
    return DirectionView(
        direction=row.direction,
        coverage=row.coverage,
        mean_size=row.mean_size,
        outcome_count=row.outcome_count,
        test_count=row.test_count,
        calibration_count=row.calibration_count,
        warning=row.warning,
    )


def _summarize_sources(outcomes: pl.DataFrame, max_rows: int) -> dict[str, list[Any]]:
    """Return the rows of `PredicateView.sources` by predicate, in descending excess misses."""
    per_file = outcomes.group_by("predicate", "source", "file").agg(
        triple_count=pl.struct(TRIPLE_COLUMNS).n_unique(),
        coverage=pl.col("covered").mean(),
        excess=EXCESS_MISSES,
    )
    per_file = per_file.sort(-pl.col("excess"), "source", "file").drop("excess")
    return per_file.group_by("predicate").head(max_rows).rows_by_key("predicate")


def _list_recent_misses(
    outcomes: pl.DataFrame, batch_store: BatchStore, max_rows: int
) -> dict[str, list[Any]]:
    """Return the rows of `PredicateView.misses` by predicate, worst rank first."""
    selected_misses = (
        outcomes.filter(IS_MISS)
        .sort("batch", descending=True, maintain_order=True)
        .group_by("predicate")
        .head(RECENT_MISS_COUNT)
        .sort("rank", descending=True, nulls_last=True, maintain_order=True)
        .group_by("predicate")
        .head(max_rows)
    )
    rows_by_predicate = defaultdict(list)
    for miss in batch_store.attach_names(selected_misses).iter_rows(named=True):
        head = format_name_and_label(miss["head"], miss["head_name"])
        tail = format_name_and_label(miss["tail"], miss["tail_name"])
        details = (miss[key] for key in ("direction", "rank", "size", "batch", "file"))
        rows_by_predicate[miss["predicate"]].append((head, tail, *details))
    return rows_by_predicate


def build_predicate_views(
    status: LiveStatus, ledger: pl.DataFrame, batch_store: BatchStore, since_batch: int
) -> list[PredicateView]:
    """Return a view of each predicate, worst first.

    Sources and misses include all outcomes from `since_batch` on, from any release.
    """
    rows_by_predicate = defaultdict(list)
    for row in sort_by_severity(status.predicates):
        rows_by_predicate[row.predicate].append(row)
    max_rows = min(MAX_ROWS_PER_PREDICATE, max(3, MAX_TOTAL_ROWS // len(rows_by_predicate)))
    recent_outcomes = ledger.filter(IS_ANSWERABLE, pl.col("batch") >= since_batch)
    outcomes = join_provenance(recent_outcomes, batch_store)
    sources = _summarize_sources(outcomes, max_rows)
    misses = _list_recent_misses(outcomes, batch_store, max_rows)
    return [
        PredicateView(
            title=rows[0].title,
            target_coverage=rows[0].target_coverage,
            alarm=any(row.alarm for row in rows),
            directions=[
                _build_direction_view(row)
                for row in sorted(rows, key=lambda row: row.direction, reverse=True)
            ],
            unanswerable_count=rows[0].unanswerable_count,
            sources=sources.get(predicate, []),
            misses=misses.get(predicate, []),
            command=f"kgcover misses --predicate={shlex.quote(predicate)}",
        )
        for predicate, rows in rows_by_predicate.items()
    ]
