"""Read the status of a workspace. This takes no lock and writes nothing."""

from kgcover.common.files import compute_fingerprint, read_optional_json, read_required_json
from kgcover.controller.monitoring_status import MonitoringStatus, get_monitoring_status
from kgcover.monitoring.coverage_warnings import describe_untested_growth, get_guarantee_warning
from kgcover.monitoring.result import CoverageReading, MonitoringResult
from kgcover.pipeline.runner import is_candidate_current
from kgcover.registry.manifest import (
    CoverageGuarantee,
    ReleaseFile,
    ReleaseMetrics,
    SplitCounts,
    UnanswerableCounts,
)
from kgcover.registry.store import Release
from kgcover.reporting.status import HoldoutMetrics, LiveStatus, RelationStatus, WorkspaceStatus
from kgcover.workspace.dvc import read_locked_checksums
from kgcover.workspace.paths import Workspace


def _read_candidate_metrics(
    workspace: Workspace, live_release: Release | None
) -> ReleaseMetrics | None:
    """Return the metrics of the candidate, if it is complete, up to date and unreleased.

    A candidate with the outputs of the live release or a rolled-back one counts as released.
    """
    outputs = read_locked_checksums(workspace)
    if not set(ReleaseFile) <= set(outputs):
        return None
    outputs_checksum = compute_fingerprint([outputs[release_file] for release_file in ReleaseFile])
    rollbacks = workspace.releases.read_live_pointer().rollbacks
    is_released = any(
        release.manifest.output_checksum == outputs_checksum
        for release in workspace.releases.list_releases()
        if release == live_release or release.name in rollbacks
    )
    if is_released or not is_candidate_current(workspace):
        return None
    return read_optional_json(ReleaseMetrics, workspace.candidate_directory / ReleaseFile.METRICS)


def _build_status_row(
    guarantee: CoverageGuarantee,
    reading: CoverageReading | None,
    monitoring_result: MonitoringResult,
) -> RelationStatus:
    """Build the row of one directed relation. A `reading` replaces the test-set metrics."""
    values = dict(guarantee)
    warning = get_guarantee_warning(guarantee, monitoring_result)
    values.update(warning=warning, guarantee_type="borrowed" if warning else "own")
    if reading:
        values.update(
            outcome_count=reading.outcome_count,
            coverage=reading.coverage,
            alarm=reading.alarm,
            mean_size=reading.mean_size,
            measured_interval=reading.interval,
        )
    return RelationStatus(
        **values,
        unanswerable_count=monitoring_result.unanswerable_by_predicate.get(guarantee.predicate, 0),
    )


def _describe_guarantee_scope(counts: SplitCounts) -> str:
    """Describe the distribution of triples to which the coverage guarantee applies."""
    if not counts.random_holdout_count:
        return "triples like the newest"
    if counts.random_holdout_count == counts.calibration_count:
        return "triples missing at random"
    return "triples like the newest, and for some predicates triples missing at random"


def _describe_excluded_triples(monitoring_result: MonitoringResult) -> list[str]:
    """Return a note for each category of new triples that is excluded from coverage."""
    counts = {
        "were implied by their inverse triples": monitoring_result.implied_count,
        "came from kgcover's own answers": monitoring_result.proposed_count,
        "were known from a reverted batch": monitoring_result.already_known_count,
    }
    return [
        f"{count:,} new triples {reason}, and are excluded from coverage."
        for reason, count in counts.items()
        if count
    ]


def _read_holdout_metrics(release: Release) -> HoldoutMetrics:
    counts_path = release.get_verified_path(ReleaseFile.UNANSWERABLE_COUNTS)
    unanswerable_counts = read_required_json(UnanswerableCounts, counts_path)
    return HoldoutMetrics(**dict(release.metrics), **dict(unanswerable_counts))


def build_live_status(monitoring_status: MonitoringStatus) -> LiveStatus:
    """Build the status of a workspace from the monitoring status of its live release."""
    workspace = monitoring_status.workspace
    live_release = monitoring_status.release
    monitoring_result = monitoring_status.result
    manifest = live_release.manifest
    counts = live_release.split_counts
    last_batch = workspace.batches.get_last_batch()
    readings = {reading.relation_id: reading for reading in monitoring_result.coverage_readings}
    rows = [
        _build_status_row(guarantee, readings.get(relation_id), monitoring_result)
        for relation_id, guarantee in enumerate(live_release.guarantees)
    ]
    held_candidate = workspace.read_held_candidate(live_release)
    return LiveStatus(
        release=live_release.name,
        triple_count=counts.triple_count,
        entity_count=counts.entity_count,
        batch_count=last_batch,
        candidate=None if held_candidate else _read_candidate_metrics(workspace, live_release),
        summary=monitoring_status.summarize(),
        held=held_candidate.gate_result if held_candidate else None,
        alarms=monitoring_result.alarmed_predicates,
        predicates=rows,
        action=manifest.action,
        reason=manifest.reason,
        created=manifest.created,
        guarantee_scope=_describe_guarantee_scope(counts),
        confidence=manifest.settings.calibrate.confidence,
        test=_read_holdout_metrics(live_release),
        unevaluated_batch_count=last_batch - monitoring_status.last_evaluated_batch,
        new_triple_count=monitoring_result.triple_count,
        already_known_count=monitoring_result.already_known_count,
        implied_count=monitoring_result.implied_count,
        proposed_count=monitoring_result.proposed_count,
        proposed_batches=monitoring_result.proposed_batches,
        warning_count=sum(row.warning is not None for row in rows),
        notes=[
            *_describe_excluded_triples(monitoring_result),
            *describe_untested_growth(monitoring_result, manifest.baseline.triple_count),
        ],
        unanswerable_by_reason=monitoring_result.unanswerable_by_reason,
        other_alarms=monitoring_result.other_alarms,
    )


def get_standalone_status(release: Release) -> WorkspaceStatus:
    """Return the status of `release` outside its workspace, without a monitoring result."""
    counts = release.split_counts
    return WorkspaceStatus(
        release=release.original_name,
        triple_count=counts.triple_count,
        entity_count=counts.entity_count,
        batch_count=release.manifest.cutoffs.last_context_batch or 0,
        candidate=None,
        predicates=[
            RelationStatus(
                **dict(guarantee),
                unanswerable_count=0,
                warning=get_guarantee_warning(guarantee, None),
            )
            for guarantee in release.guarantees
        ],
    )


def get_status(workspace: Workspace) -> WorkspaceStatus:
    """Return the live release and each predicate's guarantee, coverage, set size and alarm."""
    if live_release := workspace.releases.get_live():
        return build_live_status(get_monitoring_status(workspace, live_release))
    from kgcover.data.triple_log import TripleLog

    graph = TripleLog.read(workspace.batches).build_snapshot()
    return WorkspaceStatus(
        release=None,
        triple_count=int((~graph.is_retracted).sum()),
        entity_count=graph.entity_count,
        batch_count=workspace.batches.get_last_batch(),
        candidate=_read_candidate_metrics(workspace, None),
    )
