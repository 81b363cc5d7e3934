"""The operations that the CLI and the flows share: read the state, select a plan, execute it."""

from collections.abc import Collection

from kgcover.controller.dry_run import precompute_split, preview_recalibration
from kgcover.controller.executor import execute_plan
from kgcover.controller.monitoring_status import get_monitoring_status
from kgcover.controller.planner import select_plan
from kgcover.controller.plans import (
    HELD_REASON,
    MonitorCommandResult,
    OperationRequest,
    OperationResult,
    Plan,
    RecalibrationPreview,
    Recommendation,
)
from kgcover.controller.state import ReleasedState, WorkspaceState, read_state
from kgcover.monitoring.coverage_warnings import describe_excluded_batches, describe_untested_growth
from kgcover.monitoring.summary import describe_root_cause
from kgcover.registry.comparison import GuaranteeDifference, diff_guarantees, summarize_differences
from kgcover.registry.manifest import Action
from kgcover.workspace.paths import Workspace
from kgcover.workspace.tracking import lock_for_writing, record_changes

RECOMMENDATION_BY_ACTION: dict[Action, Recommendation] = {
    "retrained": "retrain",
    "recalibrated": "recalibrate",
}


def _collect_notes(state: ReleasedState) -> list[str]:
    """Describe the batches newly detected as selection-biased, and any untested graph growth."""
    result = state.monitoring_result
    known_batches = {*state.cutoffs.proposed_batches, *state.workspace.batches.list_proposed()}
    return [
        *describe_excluded_batches(sorted(set(result.proposed_batches) - known_batches)),
        *describe_untested_growth(result, state.live_release.manifest.baseline.triple_count),
    ]


def _build_result(
    state: WorkspaceState, action: Action, reason: str, dry_run: bool
) -> OperationResult:
    """Build the result from `state`, read before the operation, and the release now live."""
    live_release = state.workspace.releases.get_live()
    if not live_release:
        return OperationResult(action=action, release=None, reason=reason, dry_run=dry_run)
    if isinstance(state, ReleasedState) and live_release == state.live_release:
        status = state.monitoring_status
    else:
        status = get_monitoring_status(state.workspace, live_release)
    result = OperationResult(
        action=action,
        release=live_release.name,
        reason=reason,
        dry_run=dry_run,
        status_summary=status.summarize(),
    )
    if not isinstance(state, ReleasedState):
        return result
    findings: dict[str, object] = {
        "alarms": state.monitoring_result.alarmed_predicates,
        "other_alarms": state.monitoring_result.other_alarms,
        "notes": _collect_notes(state),
    }
    old_release = state.live_release
    if live_release != old_release:
        findings["alarm_findings"] = describe_root_cause(state.monitoring_result, old_release)
        if action == "recalibrated":
            differences = diff_guarantees(old_release.guarantees, live_release.guarantees)
            findings["change_summary"] = summarize_differences(differences)
    return result.model_copy(update=findings)


def _build_recalibration_preview(
    result: OperationResult, changes: list[GuaranteeDifference]
) -> RecalibrationPreview:
    if result.action == "recalibrated":
        result = result.model_copy(update={"change_summary": summarize_differences(changes)})
    return RecalibrationPreview(**dict(result), changes=changes)


def _preview_plan(state: WorkspaceState, request: OperationRequest, plan: Plan) -> OperationResult:
    """Validate `plan` and report what it would do, without changing the workspace."""
    with precompute_split(state, plan) as split:
        result = _build_result(state, plan.action, plan.reason, dry_run=True)
        if request.command == "recalibrate" and isinstance(state, ReleasedState):
            return _build_recalibration_preview(result, preview_recalibration(state, plan, split))
    return result


def _apply_plan(state: WorkspaceState, request: OperationRequest, plan: Plan) -> OperationResult:
    """Execute `plan`, and record the changes in DVC and git."""
    workspace = state.workspace
    with precompute_split(state, plan) as split:
        action = execute_plan(state, request, plan, split)
    verb = "checked" if action == "none" else action
    message = f"{verb} {workspace.releases.read_live_pointer().live}"
    workspace.run_step("Record the history", lambda: record_changes(workspace, message))
    is_held_by_gate = action == "held" and plan.cutoffs is not None
    reason = HELD_REASON if is_held_by_gate else plan.reason
    return _build_result(state, action, reason, dry_run=False)


def run_operation(
    workspace: Workspace, request: OperationRequest, dry_run: bool = False
) -> OperationResult:
    """Plan `request` under the workspace lock, and execute the plan unless `dry_run` is set.

    A `monitor` request stores the monitoring check, but only recommends the plan.
    """
    with lock_for_writing(workspace, dry_run):
        if request.command in ("monitor", "recalibrate", "promote"):
            workspace.releases.require_live()
        state = read_state(workspace)
        plan = select_plan(state, request)
        handle_plan = _preview_plan if dry_run else _apply_plan
        if request.command == "monitor" and isinstance(state, ReleasedState):
            result = handle_plan(state, request, Plan("none", plan.reason))
            return MonitorCommandResult(
                **dict(result),
                recommended=RECOMMENDATION_BY_ACTION.get(plan.action, "none"),
                check=state.monitoring_result.check_number,
            )
        return handle_plan(state, request, plan)


def run_loop(workspace: Workspace, dry_run: bool = False) -> OperationResult:
    """Build the first release or, if one is live, evaluate new batches and apply the policy."""
    return run_operation(workspace, OperationRequest(command="run"), dry_run)


def monitor_coverage(workspace: Workspace, dry_run: bool = False) -> OperationResult:
    """Evaluate new batches and report what the policy recommends, without changing releases."""
    return run_operation(workspace, OperationRequest(command="monitor"), dry_run)


def recalibrate_thresholds(
    workspace: Workspace,
    predicates: Collection[str] = (),
    dry_run: bool = False,
    reason: str = "Recalibrated manually.",
    answering: int | None = None,
) -> OperationResult:
    """Compute new thresholds from recent triples.

    Args:
        predicates: Labels or names of the predicates to recalibrate. Empty means all.
        reason: The reason to store in the release's manifest.
        answering: The number of the monitoring check that triggered this call. Nothing is done if
            a release already covers that check.
    """
    predicate_names = [predicates] if isinstance(predicates, str) else list(predicates)
    request = OperationRequest(
        command="recalibrate", reason=reason, predicates=predicate_names, triggering_check=answering
    )
    return run_operation(workspace, request, dry_run)


def retrain_model(
    workspace: Workspace,
    fresh: bool = False,
    reason: str = "Retrained manually.",
    answering: int | None = None,
    dry_run: bool = False,
) -> OperationResult:
    """Train on all triples so far, and calibrate.

    Args:
        fresh: Train from scratch instead of warm-starting from the live model.
        reason: The reason to store in the release's manifest.
        answering: The number of the monitoring check that triggered this call. Nothing is done if
            a release already covers that check.
    """
    request = OperationRequest(
        command="retrain", reason=reason, from_scratch=fresh, triggering_check=answering
    )
    return run_operation(workspace, request, dry_run)


def promote_candidate(workspace: Workspace, dry_run: bool = False) -> OperationResult:
    """Release the candidate that the gate held, including any triples added since."""
    return run_operation(workspace, OperationRequest(command="promote"), dry_run)
