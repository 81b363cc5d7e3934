"""The Prefect events that trigger deployments."""

from prefect.events import emit_event

from kgcover.common.files import write_text
from kgcover.common.records import to_json_value
from kgcover.controller.plans import MonitorCommandResult
from kgcover.scheduling.markers import is_recently_marked
from kgcover.workspace.paths import Workspace

EVENT_BY_ACTION = {"recalibrate": "kgcover.drift", "retrain": "kgcover.retrain"}
# If a recommendation is unchanged after this long, its event or the triggered run is assumed lost,
# and the event is emitted again.
EVENT_REPEAT_SECONDS = 1800


def get_resource_id(workspace: Workspace) -> str:
    """Return the Prefect resource id that the triggers in prefect.yaml match."""
    return f"kgcover.{workspace.read_settings().schedule.name}"


def emit_monitoring_event(workspace: Workspace, result: MonitorCommandResult) -> None:
    """Emit the event for the action that `result` recommends, if there is one.

    An event for the same release, check and action is not repeated within EVENT_REPEAT_SECONDS.
    """
    marker_path = workspace.scratch_directory / "announced"
    deduplication_key = f"{result.release} {result.check} {result.recommended}"
    with workspace.acquire_lock():
        if is_recently_marked(marker_path, deduplication_key, EVENT_REPEAT_SECONDS):
            return
        if event := EVENT_BY_ACTION.get(result.recommended):
            resource = {"prefect.resource.id": get_resource_id(workspace)}
            emit_event(event, resource, payload=to_json_value(result))
        write_text(marker_path, deduplication_key)
