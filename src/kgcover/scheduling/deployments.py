"""The deployments of prefect.yaml, which `prefect deploy` reads and `kgcover schedule` serves."""

from pathlib import Path
from typing import Any

from prefect import serve
from prefect.events import DeploymentEventTrigger
from prefect.flows import load_flow_from_entrypoint
from prefect.schedules import Cron
from prefect.utilities.templating import apply_values

from kgcover.common.files import read_yaml
from kgcover.errors import InputError
from kgcover.scheduling.events import get_resource_id
from kgcover.workspace.paths import Workspace

SCHEDULED_FLOWS = ("ingest", "monitor", "refresh", "retrain")
PLACEHOLDER_CRON = "0 0 1 1 *"


def deployment_values(root: Path) -> dict[str, object]:
    """Return the values for the placeholders of prefect.yaml, from configs/settings.yaml.

    A flow with no cron expression gets an inactive placeholder schedule.
    """
    workspace = Workspace(root)
    settings = workspace.read_settings().schedule
    values: dict[str, object] = {"name": settings.name, "timezone": settings.timezone}
    for flow_name in SCHEDULED_FLOWS:
        cron = getattr(settings, flow_name)
        try:
            Cron(cron or PLACEHOLDER_CRON, timezone=settings.timezone)
        except ValueError as error:
            raise InputError(f"schedule.{flow_name} or schedule.timezone: {error}") from None
        values[flow_name] = {"cron": cron or PLACEHOLDER_CRON, "active": bool(cron)}
    return values | {"root": str(workspace.root), "resource": get_resource_id(workspace)}


def _create_deployment(definition: Any) -> Any:
    """Create a Prefect deployment from one entry of prefect.yaml."""
    schedules = definition.get("schedules", [])
    return load_flow_from_entrypoint(definition["entrypoint"]).to_deployment(
        definition["name"],
        schedules=[
            Cron(entry["cron"], timezone=entry["timezone"], active=entry["active"])
            for entry in schedules
        ],
        triggers=[DeploymentEventTrigger(**trigger) for trigger in definition.get("triggers", [])],
    )


def serve_deployments() -> None:
    """Serve the deployments of the workspace in the current directory, until interrupted."""
    templates = read_yaml(Path("prefect.yaml"))["deployments"]
    values = deployment_values(Path())
    definitions: Any = apply_values(templates, {"settings": values}, remove_notset=False)
    serve(*map(_create_deployment, definitions), limit=2, print_starting_message=False)
