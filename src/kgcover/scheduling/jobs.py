"""The operations as Prefect tasks, with their report, artifacts and events.

Each operation returns a JSON-compatible value.
"""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from prefect import get_run_logger, task
from prefect.artifacts import create_table_artifact
from prefect.cache_policies import NO_CACHE

from kgcover.common.records import to_json_value
from kgcover.controller import operations
from kgcover.controller.plans import MonitorCommandResult, OperationResult, RecalibrationPreview
from kgcover.controller.report import write_report
from kgcover.controller.status import get_status
from kgcover.errors import BusyError
from kgcover.ingestion import inbox
from kgcover.registry.comparison import GuaranteeDifference
from kgcover.reporting.status import sort_by_severity
from kgcover.scheduling.events import emit_monitoring_event
from kgcover.scheduling.webhook import notify_alarm_or_hold, send_notification
from kgcover.workspace.paths import Workspace

COVERAGE_ARTIFACT_FIELDS = {
    "predicate",
    "direction",
    "target_coverage",
    "guarantee_type",
    "outcome_count",
    "coverage",
    "mean_size",
    "alarm",
}


def _is_retryable(task: Any, task_run: Any, state: Any) -> bool:
    """Return whether a task's error may be transient: a locked workspace or an OSError."""
    return isinstance(state.result(raise_on_failure=False), BusyError | OSError)


def _run_as_task(name: str, function: Callable[[], Any]) -> Any:
    """Call `function` as a Prefect task named `name`, retrying transient errors."""

    @task(
        cache_policy=NO_CACHE, retries=2, retry_delay_seconds=20, retry_condition_fn=_is_retryable
    )
    def call_function() -> Any:
        return function()

    return call_function.with_options(name=name)()


def _publish_result(workspace: Workspace, result: OperationResult) -> Any:
    """Log `result` and return it as JSON. Except in a dry run, notify and write the report too."""

    def write_artifacts() -> str:
        report_path = Path(write_report(workspace).report)
        rows = sort_by_severity(get_status(workspace).predicates)
        create_table_artifact(
            [row.model_dump(include=COVERAGE_ARTIFACT_FIELDS) for row in rows], key="coverage"
        )
        return os.environ.get("KGCOVER_REPORT") or report_path.as_uri()

    logger = get_run_logger()
    for level, message in build_log_messages(result):
        logger.log(level, "%s", message)
    if isinstance(result, RecalibrationPreview) and result.changes:
        create_table_artifact([_flatten_change(change) for change in result.changes], key="changes")
    if not result.dry_run:
        notify_alarm_or_hold(workspace, result)
        with workspace.acquire_lock():
            logger.info("Report: %s", workspace.run_step("Write the report", write_artifacts))
    if result.change_summary:
        logger.info("Summary: %s %s", result.change_summary, result.conclusion)
    return to_json_value(result)


def build_log_messages(result: OperationResult) -> list[tuple[int, str]]:
    """Return a (log level, message) pair for each of `result.lines`.

    Alarm findings, notes and a status that recommends next steps are warnings.
    """
    findings = [(logging.WARNING, line) for line in result.alarm_findings]
    notes = [(logging.WARNING, line) for line in result.notes]
    action_only = result.model_copy(
        update={"alarm_findings": [], "notes": [], "status_summary": None}
    )
    action = [(logging.INFO, line) for line in action_only.lines]
    status = []
    if summary := result.status_summary:
        status_level = logging.WARNING if summary.steps else logging.INFO
        status = [(status_level, line) for line in summary.lines]
    if result.dry_run or result.action in ("none", "held"):
        return status + notes + action
    return findings + notes + action + status


def _flatten_change(change: GuaranteeDifference) -> dict[str, object]:
    """Flatten `change` into a table row, with a "before" and an "after" column for each field."""
    metrics_by_suffix = {"before": change.before, "after": change.after}
    columns = {
        f"{key} {suffix}": value
        for suffix, metrics in metrics_by_suffix.items()
        for key, value in (metrics.model_dump().items() if metrics else ())
    }
    return change.model_dump(exclude=set(metrics_by_suffix)) | dict(sorted(columns.items()))


def refresh(root: Path) -> Any:
    """Do the work of `kgcover run`. Do nothing if the workspace has no batches."""
    workspace = Workspace(root, _run_as_task)
    if not workspace.batches.get_last_batch():
        return to_json_value(
            OperationResult(action="none", release=None, reason="There are no triples yet.")
        )
    return _publish_result(workspace, operations.run_loop(workspace))


def monitor(root: Path) -> Any:
    """Evaluate new batches, and emit an event if recalibration or retraining is recommended.

    If there is no live release, create the first one instead.
    """
    workspace = Workspace(root, _run_as_task)
    if not workspace.releases.get_live():
        return refresh(root)
    result = operations.monitor_coverage(workspace)
    if isinstance(result, MonitorCommandResult):
        emit_monitoring_event(workspace, result)
    return _publish_result(workspace, result)


def recalibrate(
    root: Path, predicates: str | list[str], reason: str, check: int | None, dry_run: bool = False
) -> Any:
    """Recalibrate the thresholds on recent triples.

    Args:
        root: The workspace directory.
        predicates: The predicates to recalibrate, as a list or a comma-separated string. Empty
            means all.
        reason: The reason to record in the release manifest.
        check: The monitoring check whose event triggered this run, so that the event is handled
            only once. 0 or None for a manual run.
        dry_run: If True, report what would change without changing it.
    """
    workspace = Workspace(root, _run_as_task)
    if isinstance(predicates, str):
        predicates = [name.strip() for name in predicates.split(",") if name.strip()]
    result = operations.recalibrate_thresholds(
        workspace, predicates, dry_run, reason, check or None
    )
    return _publish_result(workspace, result)


def retrain(root: Path, fresh: bool, reason: str, check: int | None, dry_run: bool = False) -> Any:
    """Retrain on all triples: from scratch if `fresh`, otherwise from the live model.

    The other parameters are those of `recalibrate`.
    """
    workspace = Workspace(root, _run_as_task)
    return _publish_result(
        workspace, operations.retrain_model(workspace, fresh, reason, check or None, dry_run)
    )


def ingest(root: Path) -> Any:
    """Add the completely written files in the inbox, and return a result for each inbox file.

    Each rejected file is reported to the webhook.
    """
    workspace = Workspace(root, _run_as_task)
    ready_files, waiting_files = inbox.scan_inbox(workspace)
    file_results = waiting_files
    if ready_files:
        add_ready_files = partial(inbox.ingest_files, workspace, ready_files)
        file_results = workspace.run_step("Add the files", add_ready_files) + waiting_files
    if file_results:
        create_table_artifact(to_json_value(file_results), key="inbox")
    else:
        get_run_logger().info("The inbox is empty.")
    for file_result in file_results:
        is_rejected = file_result.status == "rejected"
        get_run_logger().log(
            logging.WARNING if is_rejected else logging.INFO, "%s", file_result.summary
        )
        if is_rejected:
            send_notification(root, "rejected", file_result.reason, file=file_result.file)
    return to_json_value(file_results)
