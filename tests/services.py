"""Real servers on loopback, which the tests start and stop."""

import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil

from kgcover.workspace.processes import build_subprocess_environment

GIT_IDENTITY = {
    f"GIT_{role}_{key}": "test@localhost"
    for role in ("AUTHOR", "COMMITTER")
    for key in ("NAME", "EMAIL")
}


def run_command(root, *command, expected_status=0, env=None):
    """Run `command` in `root`. Return stdout, followed by stderr if a failure is expected."""
    process = subprocess.run(
        command,
        cwd=root,
        env=build_subprocess_environment() | GIT_IDENTITY | (env or {}),
        capture_output=True,
        text=True,
    )
    assert process.returncode == expected_status, process.stdout + process.stderr
    return process.stdout + (process.stderr if expected_status else "")


def find_free_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]


def wait_until(condition, timeout=240):
    """Poll `condition` for up to `timeout` seconds, and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.5)
    return result


def is_listening(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_in_background(*command, cwd=None, env=None):
    """Yield the process of `command`, and terminate it and its descendants on exit."""
    process = subprocess.Popen(
        list(map(str, command)), cwd=cwd, env=build_subprocess_environment() | (env or {})
    )
    try:
        yield process
    finally:
        descendants = []
        if process.poll() is None:
            descendants = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(45)
        for tree_process in (process, *descendants):
            with suppress(psutil.Error):
                tree_process.kill()


@contextmanager
def start_dask_cluster():
    """Yield a Dask scheduler and two worker processes."""
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        yield cluster
