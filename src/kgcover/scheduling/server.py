"""`kgcover schedule`: runs a Prefect runner and, if none is configured, a local server.

If either process exits, the other is stopped.
"""

import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import httpx
from prefect.settings import get_current_settings

from kgcover.errors import InputError, KgcoverError
from kgcover.scheduling.deployments import deployment_values
from kgcover.workspace.paths import Workspace
from kgcover.workspace.processes import build_subprocess_environment, terminate_process_tree
from kgcover.workspace.secrets import move_webhook_to_secret_file
from kgcover.workspace.upgrade import upgrade_if_unedited

STARTUP_TIMEOUT_SECONDS = 180
VACUUM_SETTING_PREFIX = "PREFECT_SERVER_SERVICES_DB_VACUUM"
RUNNER_SCRIPT = "from kgcover.scheduling.deployments import serve_deployments; serve_deployments()"


class ProcessSupervisor(ExitStack):
    """A context manager that starts subprocesses, and stops them on exit in reverse order.

    SIGINT, SIGTERM and SIGHUP set `stop_requested`.
    """

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.root = workspace.root
        self.environment_variables = build_subprocess_environment()
        self.stop_requested = threading.Event()
        self.processes: list[subprocess.Popen[str]] = []
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(signal_number, lambda *_: self.stop_requested.set())

    def start_process(self, *arguments: str, log_file: IO[str] | None = None) -> None:
        """Start Python with `arguments` in a new session, writing its output to `log_file`."""
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=self.root,
            env=self.environment_variables,
            stdout=log_file,
            stderr=log_file,
            text=True,
            start_new_session=True,
        )
        self.processes.append(process)
        self.callback(terminate_process_tree, process)

    def is_running(self) -> bool:
        """Return whether every started process is still running."""
        return all(process.poll() is None for process in self.processes)


def _build_server_environment(
    server_url: str, prefect_home: Path, retention_days: int | None
) -> dict[str, str]:
    """Return the environment variables of the local server and of the runner that uses it."""
    variables = {
        "PREFECT_API_URL": f"{server_url}/api",
        "PREFECT_HOME": str(prefect_home),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_API_URL": "/api",
        "KGCOVER_REPORT": f"{server_url}/report/",
    }
    if retention_days:
        variables[f"{VACUUM_SETTING_PREFIX}_ENABLED"] = "events,flow_runs"
        variables[f"{VACUUM_SETTING_PREFIX}_RETENTION_PERIOD"] = str(retention_days * 24 * 3600)
    return variables


def _start_server(workspace: Workspace, supervisor: ProcessSupervisor) -> str:
    """Start a local Prefect server; return its URL once it is healthy or a stop is requested."""
    settings = workspace.read_settings()
    port = settings.schedule.port
    prefect_home = workspace.scratch_directory / "prefect"
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", port)) == 0:
            raise InputError(
                f"Port {port} is in use. Change schedule.port, or set PREFECT_API_URL."
            )
    server_url = f"http://127.0.0.1:{port}"
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    prefect_home.mkdir(parents=True, exist_ok=True)
    supervisor.environment_variables |= _build_server_environment(
        server_url, prefect_home, settings.keep.prefect_days
    )
    log_file = supervisor.enter_context((prefect_home / "server.log").open("w"))
    supervisor.start_process(
        "-m",
        "kgcover.scheduling.api",
        str(port),
        str(workspace.reports_directory),
        log_file=log_file,
    )
    while supervisor.is_running() and time.monotonic() < deadline:
        with suppress(httpx.HTTPError):
            is_stopping = supervisor.stop_requested.wait(0.3)
            if is_stopping or httpx.get(f"{server_url}/api/health", trust_env=False).is_success:
                return server_url
    raise KgcoverError("The Prefect server did not start. See .kgcover/prefect/server.log.")


def run_scheduler(workspace: Workspace) -> None:
    """Serve the workspace's deployments until a signal arrives or a subprocess exits."""
    with workspace.acquire_lock():
        if upgrade_if_unedited(workspace):
            raise InputError("The flows are out of date. Run `kgcover upgrade` first.")
        move_webhook_to_secret_file(workspace)
    prefect_settings = get_current_settings()
    deployment_name = deployment_values(workspace.root)["name"]
    with ProcessSupervisor(workspace) as supervisor:
        ui_url = prefect_settings.ui_url
        if not prefect_settings.api.url:
            ui_url = _start_server(workspace, supervisor)
        api_url = prefect_settings.api.url or f"{ui_url}/api"
        supervisor.start_process("-c", RUNNER_SCRIPT)
        print(f"Prefect UI: {ui_url}")
        if report_url := supervisor.environment_variables.get("KGCOVER_REPORT"):
            print(f"Report (available after the first flow run): {report_url}")
        print(
            f"Manual run: PREFECT_API_URL={api_url} prefect deployment run "
            f"recalibrate/{deployment_name}"
        )
        print("Press Ctrl-C to stop.", flush=True)
        while not supervisor.stop_requested.wait(0.5):
            if not supervisor.is_running():
                raise KgcoverError(
                    "The Prefect server or runner exited. No data is lost; "
                    "restart `kgcover schedule`."
                )
