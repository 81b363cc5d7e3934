"""The data of the report page, other than the status summary."""

from dataclasses import dataclass
from typing import NamedTuple

from kgcover.common.records import to_json_value
from kgcover.monitoring.summary import MIN_OUTCOMES
from kgcover.registry.store import Release
from kgcover.reporting.figures import plot_history, plot_partition_maps
from kgcover.reporting.pages import Figure
from kgcover.reporting.predicates import build_predicate_views
from kgcover.reporting.status import LiveStatus
from kgcover.reporting.timeline import MAX_TIMELINE_ENTRIES, TimelineEvent, build_timeline
from kgcover.workspace.paths import Workspace


class OverallMetrics(NamedTuple):
    """Coverage and mean set size over all predicates, and the sample that they were measured on."""

    coverage: float | None
    mean_size: float | None
    sample_description: str


@dataclass(frozen=True)
class ReportData:
    """Template variables of report.html.

    `predicates` is a JSON value, which the page renders lazily.
    """

    overall: OverallMetrics
    events: list[TimelineEvent]
    predicates: object
    history_figures: list[Figure]
    partition_figures: list[Figure]


def _compute_overall_metrics(status: LiveStatus) -> OverallMetrics:
    """Return the metrics on new triples, or on test triples if there are too few outcomes."""
    outcome_count = sum(row.outcome_count for row in status.predicates)
    if outcome_count < MIN_OUTCOMES:
        return OverallMetrics(status.test.coverage, status.test.size, "held-out test triples")
    covered_count = sum((row.coverage or 0) * row.outcome_count for row in status.predicates)
    size_sum = sum((row.mean_size or 0) * row.outcome_count for row in status.predicates)
    return OverallMetrics(
        covered_count / outcome_count, size_sum / outcome_count, "new triples since calibration"
    )


def build_report_data(
    workspace: Workspace, live_release: Release, status: LiveStatus
) -> ReportData:
    """Read the ledger, the batches and the releases, and return the data of the report page."""
    ledger = workspace.read_outcomes()
    alarms = workspace.ledger.read_alarms(MAX_TIMELINE_ENTRIES)
    manifests = [release.manifest for release in workspace.releases.list_releases()]
    # Skip the snapshot batches: the first release's event represents them.
    add_rows = workspace.batches.read_latest_adds(
        MAX_TIMELINE_ENTRIES, live_release.manifest.cutoffs.last_snapshot_batch or 0
    )
    since_batch = add_rows["add"][0] if add_rows.height else 0
    predicate_views = build_predicate_views(status, ledger, workspace.batches, since_batch)
    return ReportData(
        overall=_compute_overall_metrics(status),
        events=build_timeline(workspace, live_release, add_rows, ledger, alarms),
        predicates=to_json_value(predicate_views),
        history_figures=plot_history(ledger, manifests, [alarm.check_number for alarm in alarms]),
        partition_figures=plot_partition_maps(status.predicates),
    )
