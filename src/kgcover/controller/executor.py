"""Execute a plan: write the ledger, monitoring result, cut-offs, release and live.json in order."""

from typing import TYPE_CHECKING

from kgcover.common.files import write_json
from kgcover.controller.drift_pages import get_check_page_path, write_check_page
from kgcover.controller.monitoring_status import get_monitoring_status
from kgcover.controller.plans import InProgressMarker, OperationRequest, Plan
from kgcover.controller.publication import publish_release
from kgcover.controller.state import ReleasedState, WorkspaceState
from kgcover.data.splitting.cutoffs import Cutoffs
from kgcover.lifecycle.retention import apply_release_retention, apply_report_retention
from kgcover.monitoring.ledger import Alarm
from kgcover.monitoring.summary import describe_root_cause
from kgcover.registry.manifest import Action
from kgcover.reporting.embedded_pages import install_assets
from kgcover.workspace.paths import Workspace

if TYPE_CHECKING:
    from kgcover.pipeline.stages import PrecomputedSplit


def store_monitoring_check(state: ReleasedState) -> None:
    """Store the new coverage outcomes, the check's page and the monitoring result.

    Steps that an earlier run completed are skipped.
    """
    workspace = state.workspace
    status = state.monitoring_status
    check_number = status.result.check_number
    page_path = get_check_page_path(workspace, check_number)
    if state.new_outcomes is not None:
        page_path.unlink(missing_ok=True)
        alarm = None
        if status.result.alarm_readings:
            alarm = Alarm(
                check_number=check_number,
                release=status.release.name,
                messages=describe_root_cause(status.result, status.release),
            )
        workspace.ledger.append(state.new_outcomes, state.ledger_position, alarm)
    if not status.is_stored():
        if check_number and not page_path.exists():
            workspace.run_step("Write Evidently's page", lambda: write_check_page(status))
            apply_report_retention(workspace)
        status.store()


def restore_cutoffs(workspace: Workspace) -> None:
    """Reset configs/cutoffs.yaml to the live release's cut-offs, which it holds outside a build."""
    live_release = workspace.releases.get_live()
    cutoffs = live_release.manifest.cutoffs if live_release else Cutoffs()
    cutoffs.write_yaml(workspace.cutoffs_path)


def _write_in_progress_marker(state: WorkspaceState, request: OperationRequest) -> None:
    live_release_name = state.live_release.name if isinstance(state, ReleasedState) else None
    marker = InProgressMarker(request=request, live_release_name=live_release_name)
    write_json(state.workspace.unfinished_request_path, marker)


def execute_plan(
    state: WorkspaceState, request: OperationRequest, plan: Plan, split: PrecomputedSplit | None
) -> Action:
    """Store the monitoring check, publish a release if `plan` has cut-offs, and return the action.

    The in-progress marker is removed on success and on failure. Only a killed process leaves it
    behind, and the next `run` then resumes the request.
    """
    workspace = state.workspace
    try:
        # A plain `run` needs no marker, because the next one selects the same plan.
        if plan.cutoffs and (request.command != "run" or request.adopted_release_name):
            _write_in_progress_marker(state, request)
        if isinstance(state, ReleasedState):
            store_monitoring_check(state)
        if not plan.cutoffs:
            return plan.action
        release = publish_release(state, request, plan, split)
        if not release:
            return "held"
        get_monitoring_status(workspace, release).store()
        apply_release_retention(workspace)
        # Written with the first release, so that each check adds only its own files.
        install_assets(workspace.reports_directory)
        return release.manifest.action
    finally:
        if plan.cutoffs or request.command == "run":
            workspace.unfinished_request_path.unlink(missing_ok=True)
        restore_cutoffs(workspace)
