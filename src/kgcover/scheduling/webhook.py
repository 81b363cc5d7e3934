"""Webhook notifications. The URL is a secret: no message, log or task parameter contains it."""

import logging
from pathlib import Path
from typing import Any

import httpx
from prefect import task

from kgcover.common.files import compute_fingerprint, write_text
from kgcover.common.records import to_json_value
from kgcover.controller.plans import OperationResult
from kgcover.errors import KgcoverError
from kgcover.scheduling.markers import is_recently_marked
from kgcover.workspace.paths import Workspace
from kgcover.workspace.secrets import resolve_webhook_url

REMINDER_INTERVAL_SECONDS = 86400


def post_webhook(root: Path, event_type: str, text: str, **details: object) -> None:
    """POST an event as JSON to the webhook, if one is configured. Raise KgcoverError on failure."""
    if not (url := resolve_webhook_url(Workspace(root))):
        return
    # httpx logs each request URL at the INFO level.
    logging.getLogger("httpx").setLevel(logging.WARNING)
    body = {"event": event_type, "workspace": root.name, "text": text, **details}
    try:
        response = httpx.post(url, json=body, timeout=10)
        failure_reason = "" if response.is_success else f"HTTP status {response.status_code}"
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        failure_reason = type(error).__name__
    if failure_reason:
        raise KgcoverError(f"The webhook request failed: {failure_reason}.")


_post_webhook_task: Any = task(name="Call the webhook", retries=3, retry_delay_seconds=[2, 10, 30])(
    post_webhook
)


def send_notification(root: Path, event_type: str, text: str, **details: object) -> bool:
    """POST an event in a Prefect task with retries, and return whether it succeeded.

    An unreachable webhook fails only that task, not the flow.
    """
    return _post_webhook_task(root, event_type, text, return_state=True, **details).is_completed()


def get_failure_marker_path(root: Path, flow_name: str) -> Path:
    """Return the path of the file that records the last notified failure of `flow_name`."""
    return Workspace(root).scratch_directory / f"told-of-{compute_fingerprint([flow_name])[:8]}"


def notify_failure(root: Path, flow_name: str, message: str, flow_run_id: str) -> None:
    """Report a flow failure to the webhook, at most once a day while `message` is unchanged."""
    if not resolve_webhook_url(Workspace(root)):
        return
    marker_path = get_failure_marker_path(root, flow_name)
    deduplication_key = compute_fingerprint([message])
    if not is_recently_marked(marker_path, deduplication_key, REMINDER_INTERVAL_SECONDS):
        post_webhook(root, "failure", f"{flow_name} failed: {message}", flow_run=flow_run_id)
        write_text(marker_path, deduplication_key)


def notify_alarm_or_hold(workspace: Workspace, result: OperationResult) -> None:
    """Report an alarm or a hold to the webhook, at most once a day while it is unchanged."""
    marker_path = workspace.scratch_directory / "told"
    summary = result.status_summary
    held = summary.held if summary else None
    root_cause_files = summary.culprit_files if summary else []
    alarms = result.alarms + result.other_alarms
    deduplication_key = compute_fingerprint([bool(alarms), held, root_cause_files, result.alarms])
    is_notified = is_recently_marked(marker_path, deduplication_key, REMINDER_INTERVAL_SECONDS)
    if (alarms or held) and not is_notified:
        event_type = "alarm" if alarms or held == "file" else "held"
        if send_notification(
            workspace.root, event_type, "\n".join(result.lines), **to_json_value(result)
        ):
            write_text(marker_path, deduplication_key)
    is_resolved = result.action in ("recalibrated", "retrained") and not held
    if is_resolved or not (alarms or held):
        marker_path.unlink(missing_ok=True)
