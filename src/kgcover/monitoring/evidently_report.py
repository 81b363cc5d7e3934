"""Evidently's HTML page for a monitoring check, and the workspace that `evidently ui` reads."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from evidently.sdk.models import PanelMetric
from evidently.sdk.panels import line_plot_panel
from evidently.ui.workspace import Workspace

from kgcover.common.files import read_optional_json
from kgcover.monitoring.drift_metric import SUMMARY_TITLES, MonitoringCheck

PROJECT_NAME = "kgcover"


def _create_project(workspace: Workspace) -> Any:
    """Create the Evidently project, with a dashboard panel for each metric."""
    project = workspace.create_project(PROJECT_NAME, "Coverage on new triples per monitoring check")
    panels = {
        title: PanelMetric(legend=title, metric="CheckSummary", metric_labels={"column": name})
        for name, title in SUMMARY_TITLES.items()
    }
    panels["Alarms"] = PanelMetric(legend="Alarms", metric="Alarms")
    for title, metric in panels.items():
        project.dashboard.add_panel(line_plot_panel(title, [metric], size="half"), tab="Coverage")
    return project


def _find_project_directory(directory: Path) -> Path | None:
    """Return the directory of kgcover's project in the Evidently workspace at `directory`."""
    for metadata_path in directory.glob("*/metadata.json"):
        metadata = read_optional_json(dict, metadata_path) or {}
        if metadata.get("name") == PROJECT_NAME:
            return metadata_path.parent
    return None


def render_check_page(check: MonitoringCheck) -> str:
    """Return Evidently's HTML page for `check`, with "<" escaped in the embedded data.

    Evidently embeds its data in a script unescaped, so "</script>" in a label would close it.
    """
    data_line_pattern = re.compile(r"^\s*var (metric_|additional_graphs_).*$", re.MULTILINE)
    html = check.snapshot.get_html_str(as_iframe=False)
    return data_line_pattern.sub(lambda line: line[0].replace("<", r"\u003c"), html)


def save_snapshot(check: MonitoringCheck, name: str, directory: Path) -> None:
    """Save the snapshot of `check` under `name` in the Evidently workspace at `directory`.

    Evidently does not write atomically, so it writes to a temporary directory, and the complete
    files are then renamed into `directory`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    check.snapshot.set_name(name)
    with TemporaryDirectory(dir=directory.parent, prefix=".") as temporary_directory:
        workspace = Workspace.create(temporary_directory)
        project_id = _create_project(workspace).id
        workspace.add_run(project_id, check.snapshot)
        project_directory = Path(temporary_directory, str(project_id))
        if existing_directory := _find_project_directory(directory):
            (snapshot_path,) = project_directory.glob("snapshots/*.json")
            (existing_directory / "snapshots").mkdir(exist_ok=True)
            snapshot_path.rename(existing_directory / "snapshots" / snapshot_path.name)
        else:
            project_directory.rename(directory / project_directory.name)
