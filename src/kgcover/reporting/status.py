"""A workspace's status, as shown by `status`, the report and the Prefect artifact."""

from typing import Annotated

from pydantic import Field

from kgcover.common.records import Record, stored_as
from kgcover.monitoring.summary import StatusSummary
from kgcover.registry.gate_results import GateResult
from kgcover.registry.manifest import Action, CoverageGuarantee, ReleaseMetrics, UnanswerableCounts


class RelationStatus(CoverageGuarantee):
    """A directed relation's guarantee, with its monitoring figures.

    `coverage` and `mean_size` are measured on new triples if there are any outcomes, and otherwise
    keep the values from the release.
    """

    outcome_count: int = Field(0, serialization_alias="labels")
    alarm: bool = False
    measured_interval: tuple[float, float] | None = None
    unanswerable_count: Annotated[int, stored_as("unanswerable")]
    warning: Annotated[str | None, stored_as("caution")]


class HoldoutMetrics(UnanswerableCounts, ReleaseMetrics):
    """The live release's metrics on test triples, and its counts of unanswerable queries."""


class WorkspaceStatus(Record):
    """The status of a workspace, with or without a live release.

    `candidate` has the metrics of the latest `dvc repro` output, unless that has been released.
    """

    release: str | None
    triple_count: Annotated[int, stored_as("facts")]
    entity_count: Annotated[int, stored_as("entities")]
    batch_count: Annotated[int, stored_as("batches")]
    candidate: ReleaseMetrics | None
    alarms: list[str] = []
    predicates: list[RelationStatus] = []
    summary: Annotated[StatusSummary | None, stored_as("verdict")] = None


class LiveStatus(WorkspaceStatus):
    """The status of a workspace that has a live release."""

    action: Action
    reason: str
    created: str
    guarantee_scope: Annotated[str, stored_as("promise_is_for")]
    confidence: float | None
    test: HoldoutMetrics
    unevaluated_batch_count: Annotated[int, stored_as("unjudged_batches")]
    new_triple_count: Annotated[int, stored_as("new_facts")]
    already_known_count: Annotated[int, stored_as("already_known")]
    implied_count: Annotated[int, stored_as("implied_facts")]
    proposed_count: Annotated[int, stored_as("proposed_facts")]
    proposed_batches: list[int]
    warning_count: Annotated[int, stored_as("cautions")]
    notes: list[str]
    unanswerable_by_reason: Annotated[dict[str, int], stored_as("unanswerable")]
    other_alarms: list[str]
    held: GateResult | None

    @property
    def has_active_alarm(self) -> bool:
        """Whether any detector has an alarm, or a file is held as noise."""
        is_file_held = self.summary is not None and self.summary.held == "file"
        return bool(self.alarms or self.other_alarms or is_file_held)


def sort_by_severity(rows: list[RelationStatus]) -> list[RelationStatus]:
    """Sort `rows`: alarms, then failed exchangeability tests, then significant undercoverage."""

    def compute_scaled_margin(row: RelationStatus) -> float:
        sample_size = row.outcome_count or row.test_count
        return ((row.coverage or 0) - row.target_coverage) * sample_size**0.5

    return sorted(
        rows, key=lambda row: (not row.alarm, row.exchangeable, compute_scaled_margin(row))
    )
