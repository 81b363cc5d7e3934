"""The report's timeline: ingested files, alarms, actions, and each action's effect on coverage."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

import polars as pl

from kgcover.common.formatting import format_count
from kgcover.conformal.quantiles import compute_clopper_pearson_interval
from kgcover.data.batches import DEFAULT_SOURCE, ChangeType
from kgcover.monitoring.ledger import Alarm
from kgcover.monitoring.outcomes import ANSWERABLE, IS_ANSWERABLE, join_provenance
from kgcover.monitoring.result import format_batch_range
from kgcover.monitoring.summary import MIN_OUTCOMES, format_gate_failures
from kgcover.registry.manifest import Manifest
from kgcover.registry.store import Release
from kgcover.workspace.paths import Workspace

MAX_TIMELINE_ENTRIES = 200
OUTCOME_AGGREGATES = {
    "coverage": pl.col("covered").mean(),
    "mean_size": pl.col("size").mean(),
    "outcome_count": pl.len(),
}


class TimelineTag(StrEnum):
    """A badge on a timeline entry. The value is its text, and the lowercase name its CSS class."""

    REVERTED = "reverted"
    PROPOSED = "proposed"
    ROLLED_BACK = "rolled back"
    UNTESTED = "too few outcomes yet"
    ON_TARGET = "on target"
    BELOW_TARGET = "below target"


@dataclass(frozen=True)
class OutcomeMetrics:
    """Coverage and mean set size over `outcome_count` outcomes."""

    coverage: float
    mean_size: float
    outcome_count: int


@dataclass(frozen=True)
class TimelineEvent:
    """One timeline entry. A file has metrics in `after` only; an action has `before` too."""

    batch: int
    event_type: Literal["file", "alarm", "action"]
    title: str
    text: str
    before: OutcomeMetrics | None = None
    after: OutcomeMetrics | None = None
    tag: TimelineTag | None = None


def _measure_outcomes(outcomes: pl.DataFrame) -> OutcomeMetrics | None:
    if outcomes.is_empty():
        return None
    return OutcomeMetrics(**outcomes.select(**OUTCOME_AGGREGATES).row(0, named=True))


def _measure_files(workspace: Workspace, since_batch: int) -> dict[tuple[int, str], OutcomeMetrics]:
    """Return the metrics of each file from `since_batch` on, by (add id, file name).

    Reverted files are included, because their metrics show why they were reverted.
    """
    rows = workspace.ledger.read_rows(reverted_batches=[])
    outcomes = rows.filter(pl.col("batch") >= since_batch, outcome=ANSWERABLE)
    outcomes = join_provenance(outcomes, workspace.batches)
    per_file = outcomes.group_by("add", "file").agg(**OUTCOME_AGGREGATES)
    return {(add_id, file): OutcomeMetrics(*values) for add_id, file, *values in per_file.rows()}


def _describe_file(added_count: int, retracted_count: int, source: str) -> str:
    """Return the text of a file's timeline entry.

    >>> _describe_file(1, 2, "lab")
    '1 triple, 2 retracted; source lab.'
    """
    counts = []
    if added_count:
        counts.append(format_count(added_count, "triple"))
    if retracted_count:
        counts.append(f"{retracted_count:,} retracted")
    source_note = "" if source == DEFAULT_SOURCE else f"; source {source}"
    return f"{', '.join(counts)}{source_note}."


def _build_file_events(
    workspace: Workspace, add_rows: pl.DataFrame, ledger: pl.DataFrame
) -> Iterator[TimelineEvent]:
    """Yield an event for each ingested file in `add_rows`."""
    batch_store = workspace.batches
    sources = batch_store.read_sources()
    reverted_batches = set(batch_store.read_reverted())
    proposed_batches = {*ledger.filter("proposed")["batch"].unique(), *batch_store.list_proposed()}
    metrics_by_file = _measure_files(workspace, add_rows["add"][0])
    is_addition = pl.col("retract") == ChangeType.ADD
    files = add_rows.group_by("add", "file", maintain_order=True).agg(
        first_batch=pl.col("batch").min(),
        last_batch=pl.col("batch").max(),
        added_count=is_addition.sum(),
        retracted_count=(~is_addition).sum(),
    )
    for add_id, file, first_batch, last_batch, added_count, retracted_count in files.rows():
        batch_range = format_batch_range(first_batch, last_batch).capitalize()
        source = sources.get(first_batch, DEFAULT_SOURCE)
        tag = None
        if first_batch in reverted_batches:
            tag = TimelineTag.REVERTED
        elif first_batch in proposed_batches:
            tag = TimelineTag.PROPOSED
        yield TimelineEvent(
            batch=last_batch,
            event_type="file",
            title=f"{batch_range}: {file}" if file else batch_range,
            text=_describe_file(added_count, retracted_count, source),
            after=metrics_by_file.get((add_id, file)),
            tag=tag,
        )


def _classify_coverage(outcomes: pl.DataFrame) -> TimelineTag:
    """Return the tag for the coverage of the `outcomes` that followed an action."""
    if outcomes.height < MIN_OUTCOMES:
        return TimelineTag.UNTESTED
    covered_count = int(outcomes["covered"].sum())
    _, upper_bound = compute_clopper_pearson_interval(covered_count, outcomes.height)
    target_coverage = outcomes["target"].to_numpy().mean()
    return TimelineTag.BELOW_TARGET if upper_bound < target_coverage else TimelineTag.ON_TARGET


def _partition_by_release(outcomes: pl.DataFrame, releases: list[Release]) -> list[pl.DataFrame]:
    """Return the outcomes before the first of `releases`, then those from each one to the next."""
    names = pl.Series("period", [release.name for release in releases], pl.String)
    period_indices = names.search_sorted(outcomes["release"], "right")
    partitions = outcomes.with_columns(period_indices).partition_by("period", as_dict=True)
    return [partitions.get((index,), outcomes.clear()) for index in range(len(releases) + 1)]


def _select_changed_predicates(
    before: pl.DataFrame, after: pl.DataFrame, manifest: Manifest, previous_cutoff: int
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Restrict both frames to predicates whose calibration window starts after `previous_cutoff`.

    If `manifest` has no such window, the frames are returned unchanged.
    """
    window_starts = {name: window.first_batch for name, window in manifest.cutoffs.windows.items()}
    if max(window_starts.values(), default=0) <= previous_cutoff:
        return before, after
    window_start = pl.col("predicate").replace_strict(
        window_starts, default=0, return_dtype=pl.Int64
    )
    is_changed = window_start > previous_cutoff
    return before.filter(is_changed, pl.col("batch") >= window_start), after.filter(is_changed)


def _build_action_events(workspace: Workspace, outcomes: pl.DataFrame) -> Iterator[TimelineEvent]:
    """Yield an event for each release that is not a refresh, with metrics before and after it.

    If the release responded to a change point, the metrics cover only the changed predicates.
    """
    releases = [
        release
        for release in workspace.releases.list_releases()
        if release.manifest.action != "refreshed"
    ]
    rollbacks = workspace.releases.read_live_pointer().rollbacks
    periods = _partition_by_release(
        outcomes.select("release", "predicate", "batch", "covered", "size", "target"), releases
    )
    for index, release in list(enumerate(releases))[-MAX_TIMELINE_ENTRIES:]:
        manifest = release.manifest
        previous_cutoff = 0
        if index:
            previous_cutoff = releases[index - 1].manifest.cutoffs.get_last_calibration_batch()
        before, after = _select_changed_predicates(
            periods[index], periods[index + 1], manifest, previous_cutoff
        )
        yield TimelineEvent(
            batch=manifest.cutoffs.last_context_batch or 0,
            event_type="action",
            title=f"{manifest.action.capitalize()}: release {release.name}",
            text=f"{manifest.reason} {manifest.created[:16].replace('T', ' ')} UTC.",
            before=_measure_outcomes(before),
            after=_measure_outcomes(after),
            tag=TimelineTag.ROLLED_BACK if release.name in rollbacks else _classify_coverage(after),
        )


def build_timeline(
    workspace: Workspace,
    live_release: Release,
    add_rows: pl.DataFrame,
    ledger: pl.DataFrame,
    alarms: list[Alarm],
) -> list[TimelineEvent]:
    """Return all events, newest first. `add_rows` has the rows of the `add` operations to show."""
    events = list(_build_file_events(workspace, add_rows, ledger)) if add_rows.height else []
    events += [
        TimelineEvent(alarm.check_number, "alarm", "Alarm", " ".join(alarm.messages))
        for alarm in alarms
    ]
    events += _build_action_events(workspace, ledger.filter(IS_ANSWERABLE))
    if held_candidate := workspace.read_held_candidate(live_release):
        failures = format_gate_failures(held_candidate.gate_result.failures)
        events.append(
            TimelineEvent(
                batch=held_candidate.cutoffs.last_context_batch or 0,
                event_type="alarm",
                title="The gate held a new model",
                text=f"Compared with the live release, {failures}.",
            )
        )
    return sorted(events, key=lambda event: event.batch)[::-1]
