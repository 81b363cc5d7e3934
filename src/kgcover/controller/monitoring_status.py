"""The monitoring status of a release, which every command, page and answer reports.

`get_monitoring_status` is its only builder, so all of them agree.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from kgcover.common.files import compute_fingerprint
from kgcover.monitoring.result import MonitoringResult
from kgcover.monitoring.summary import PendingChanges, StatusSummary, build_status_summary
from kgcover.registry.store import Release, Rollback
from kgcover.settings import Settings
from kgcover.workspace.paths import Workspace

if TYPE_CHECKING:
    import polars as pl

    from kgcover.monitoring.drift_metric import MonitoringCheck


@dataclass(frozen=True)
class MonitoringStatus:
    """The monitoring result of `release`, and the values that are derived from it.

    Attributes:
        result: The detector readings and their root cause.
        check: The Evidently check that produced `result`, if Evidently was used.
    """

    workspace: Workspace
    release: Release
    result: MonitoringResult
    check: MonitoringCheck | None = None

    @property
    def last_evaluated_batch(self) -> int:
        """The last batch that is in the ledger or in the release's graph."""
        return max(self.result.check_number, self.release.manifest.cutoffs.last_context_batch or 0)

    def summarize(self) -> StatusSummary:
        """Summarize `result` with the workspace's current held candidate, batches and reverts."""
        batches = self.workspace.batches
        reverted_batches = batches.read_reverted()
        new_batches = set(range(self.last_evaluated_batch + 1, batches.get_last_batch() + 1))
        has_new_revert = not set(reverted_batches) <= set(self.release.manifest.reverted_batches)
        pending_changes = PendingChanges(
            held_candidate=self.workspace.read_held_candidate(self.release),
            unevaluated_batch_count=len(new_batches - set(reverted_batches)),
            reverted_batches=reverted_batches,
            is_rolled_back=has_new_revert and _is_unchanged_since_rollback(self.workspace),
        )
        return build_status_summary(self.result, self.release, pending_changes)

    def get_evidently_check(self) -> MonitoringCheck:
        """Return `check` or, if Evidently was not used, run it on the outcomes in the ledger."""
        return self.check or _run_evidently_check(
            self.workspace, self.release, self.workspace.read_outcomes(), self.result.check_number
        )

    def compute_checksum(self) -> str:
        """Return the key under which `result` is stored, given the current ledger."""
        return _compute_input_checksum(self.workspace, self.release)

    def is_stored(self) -> bool:
        """Return whether the ledger has an up-to-date result for `release`."""
        return self.workspace.ledger.load_result(self.compute_checksum()) is not None

    def store(self) -> None:
        """Store `result`. The ledger must already have the outcomes that it was computed from."""
        self.workspace.ledger.save_result(self.result, self.compute_checksum())


def get_monitoring_status(
    workspace: Workspace,
    release: Release,
    *,
    outcomes: pl.DataFrame | None = None,
    check_number: int | None = None,
    use_evidently: bool = False,
) -> MonitoringStatus:
    """Return the status that `release` has if it is live. This writes nothing.

    With the defaults, the stored result is used unless it is stale.

    Args:
        outcomes: Annotated coverage outcomes. The default is those in the ledger.
        check_number: The last batch that `outcomes` covers. The default is the ledger's.
        use_evidently: Run the detectors through Evidently, which is slower but can render a page.
    """
    if outcomes is None and check_number is None and not use_evidently:
        stored_result = workspace.ledger.load_result(_compute_input_checksum(workspace, release))
        if stored_result:
            return MonitoringStatus(workspace, release, stored_result)
    if check_number is None:
        check_number = workspace.ledger.get_position().batch
    if outcomes is None:
        outcomes = workspace.read_outcomes()
    if use_evidently:
        check = _run_evidently_check(workspace, release, outcomes, check_number)
        return MonitoringStatus(workspace, release, check.monitoring_result, check)
    result = _run_detectors(workspace, release, outcomes, check_number)
    return MonitoringStatus(workspace, release, result)


def has_rollback_with_inputs(
    rollbacks: list[Rollback], data_checksum: str, settings: Settings
) -> bool:
    """Return whether one of `rollbacks` was made with this `data_checksum` and these `settings`."""
    release_settings = settings.to_release_settings()
    return any(
        rollback.data_checksum == data_checksum and rollback.settings == release_settings
        for rollback in rollbacks
    )


def _is_unchanged_since_rollback(workspace: Workspace) -> bool:
    rollbacks = workspace.releases.read_live_pointer().get_rollbacks_to_live()
    if not rollbacks:
        return False
    data_checksum = workspace.batches.compute_data_checksum()
    return has_rollback_with_inputs(rollbacks, data_checksum, workspace.read_settings())


def _compute_input_checksum(workspace: Workspace, release: Release) -> str:
    """Return a checksum of all inputs of the monitoring result, for use as its cache key."""
    return compute_fingerprint(
        [
            release.name,
            workspace.ledger.get_position(),
            workspace.batches.read_reverted(),
            (workspace.batches.read_origins(), workspace.batches.read_sources()),
            workspace.read_settings().monitor,
        ]
    )


def _run_detectors(
    workspace: Workspace, release: Release, outcomes: pl.DataFrame, check_number: int
) -> MonitoringResult:
    """Run the detectors on `outcomes` without Evidently, and attach the root cause."""
    from kgcover.monitoring.assessment import compute_monitoring_result

    settings = workspace.read_settings().monitor
    result = compute_monitoring_result(outcomes, check_number, release, settings)
    return _attach_root_cause(workspace, release, outcomes, result)


def _run_evidently_check(
    workspace: Workspace, release: Release, outcomes: pl.DataFrame, check_number: int
) -> MonitoringCheck:
    """Run the detectors on `outcomes` through Evidently, and attach the root cause."""
    from kgcover.monitoring.drift_metric import run_check

    check = run_check(outcomes, check_number, release, workspace.read_settings().monitor)
    result = _attach_root_cause(workspace, release, outcomes, check.monitoring_result)
    return replace(check, monitoring_result=result)


def _attach_root_cause(
    workspace: Workspace, release: Release, outcomes: pl.DataFrame, result: MonitoringResult
) -> MonitoringResult:
    """Return `result` with a root-cause analysis if it has an alarm or low coverage."""
    if not (result.alarm_readings or result.low_readings):
        return result
    from kgcover.monitoring.assessment import select_detector_outcomes
    from kgcover.monitoring.root_cause import find_root_cause

    detector_outcomes = select_detector_outcomes(release, outcomes)
    root_cause = find_root_cause(result, detector_outcomes, release, workspace.batches)
    return result.model_copy(update={"root_cause": root_cause})
