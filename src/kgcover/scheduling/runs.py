"""The name, final state and message that Prefect displays for a flow run."""

from collections.abc import Callable
from enum import StrEnum
from functools import wraps
from pathlib import Path
from textwrap import shorten
from typing import Any, NamedTuple

from prefect import flow, get_client
from prefect.runtime import flow_run
from prefect.states import Completed

from kgcover.common.formatting import format_list
from kgcover.controller.plans import OperationResult
from kgcover.ingestion.inbox import InboxFileResult
from kgcover.scheduling.webhook import get_failure_marker_path, notify_failure

MAX_RUN_NAME_LENGTH = 90
ATTENTION_TAG = "needs-attention"


class StateName(StrEnum):
    """The name of a completed flow run's state. All but COMPLETED need the user's attention."""

    COMPLETED = "Completed"
    REJECTED = "Rejected"
    HELD = "Held"
    ALARM = "Alarm"


class FlowRunSummary(NamedTuple):
    """The state name, run name and state message of a completed flow run."""

    state_name: StateName
    run_name: str
    message: str


def _summarize_ingestion(files: list[InboxFileResult]) -> FlowRunSummary:
    message = " ".join(file.summary for file in files)
    for status, state_name in (
        ("rejected", StateName.REJECTED),
        ("added", StateName.COMPLETED),
        ("waiting", StateName.COMPLETED),
    ):
        if file_names := [file.file for file in files if file.status == status]:
            return FlowRunSummary(
                state_name, f"{status.capitalize()}: {format_list(file_names, 3)}", message
            )
    return FlowRunSummary(StateName.COMPLETED, "The inbox is empty", message)


def _summarize_operation(result: OperationResult) -> FlowRunSummary:
    summary = result.status_summary
    message = " ".join(line.strip() for line in result.lines)
    if result.dry_run:
        action = "nothing to do" if result.action == "none" else result.action
        return FlowRunSummary(StateName.COMPLETED, f"Dry run: {action}", message)
    if result.action not in ("none", "held"):
        return FlowRunSummary(StateName.COMPLETED, result.conclusion, message)
    if summary and summary.held == "file":
        return FlowRunSummary(
            StateName.HELD, f"Held: check {format_list(summary.culprit_files, 3)}", message
        )
    if result.action == "held":
        return FlowRunSummary(StateName.HELD, "Held: the new model is clearly worse", message)
    if alarms := result.alarms + result.other_alarms:
        return FlowRunSummary(StateName.ALARM, f"Alarm: {format_list(alarms, 3)}", message)
    return FlowRunSummary(
        StateName.COMPLETED, summary.headline if summary else result.reason, message
    )


def _summarize_result(result: Any) -> FlowRunSummary | None:
    """Summarize a flow's result, or return None if it is a custom value from an edited flow."""
    try:
        if isinstance(result, list):
            return _summarize_ingestion([InboxFileResult.model_validate(file) for file in result])
        return _summarize_operation(OperationResult.model_validate(result))
    except ValueError:
        return None


def _update_flow_run(summary: FlowRunSummary) -> None:
    """Rename the current flow run, and add ATTENTION_TAG unless its state is COMPLETED."""
    run_name = shorten(summary.run_name, MAX_RUN_NAME_LENGTH, placeholder="...").removesuffix(".")
    tags = list(flow_run.tags)
    if summary.state_name is not StateName.COMPLETED:
        tags.append(ATTENTION_TAG)
    with get_client(sync_client=True) as client:
        client.update_flow_run(flow_run.id, name=run_name, tags=tags)


def job(root: Path) -> Any:
    """Return a decorator that makes a function a Prefect flow of the workspace at `root`.

    Each run is renamed after its result, and tagged if its state is not Completed. A failure or a
    crash is reported to the webhook.
    """

    def on_failure(flow: Any, flow_run: Any, state: Any) -> None:
        notify_failure(root, flow.name, state.message, str(flow_run.id))

    def decorate(function: Callable[..., Any]) -> Any:
        @wraps(function)
        def wrapper(*arguments: Any, **options: Any) -> Any:
            result = function(*arguments, **options)
            get_failure_marker_path(root, flow_run.flow_name or "").unlink(missing_ok=True)
            if not (summary := _summarize_result(result)):
                return result
            _update_flow_run(summary)
            return Completed(name=summary.state_name.value, message=summary.message, data=result)

        run_name = f"{function.__name__.capitalize()} {root.name}"
        # Prefect treats flow_run_name as a format string.
        run_name = run_name.replace("{", "{{").replace("}", "}}")
        hooks: Any = [on_failure]
        return flow(flow_run_name=run_name, on_failure=hooks, on_crashed=hooks)(wrapper)

    return decorate
