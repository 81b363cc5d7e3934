"""Recovery from kills, cancellations and a full disk.

KGCOVER_KILLS sets the number of kill tests. With KGCOVER_STRIDE=1 the disk fills at every write.
"""

import contextlib
import itertools
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
from graphs import make_synthetic_graph

import kgcover
from kgcover.workspace.processes import build_subprocess_environment

KILL_COUNT = int(os.environ.get("KGCOVER_KILLS", 2))
WRITE_STRIDE = int(os.environ.get("KGCOVER_STRIDE", 41))
GRAPH = make_synthetic_graph()

KILLED_COMMANDS = ["add", "run", "recalibrate", "retrain"]
# A kill is triggered by the first write to one of these paths. Each write precedes the work of the
# command's final `dvc add`, so the command is still running whatever the machine's speed.
ADD_TRIGGERS = ["data", ".dvc/tmp/lock", "data/checksums.json"]
RELEASE_TRIGGERS = [
    "ledger",
    "configs/cutoffs.yaml",
    "releases",
    "releases/live.json",
    ".dvc/tmp/lock",
    "candidate/graph.parquet",
    "candidate/calibration.safetensors",
    "candidate/thresholds.safetensors",
]
MAX_KILL_DELAY_SECONDS = 0.02
POLL_INTERVAL_SECONDS = 0.005
TIMEOUT_SECONDS = 240


def assert_recovers(workspace):
    """Assert that the next run completes, with every triple stored and evaluated exactly once."""
    assert kgcover.load(workspace).ask(head="e1", predicate="treats")["answers"]
    kgcover.add(workspace, GRAPH.drift_triples)
    kgcover.run(workspace)
    status = kgcover.status(workspace)
    assert status["facts"] == len(GRAPH.initial_triples) + len(GRAPH.drift_triples)
    assert status["alarms"] == []
    assert workspace.ledger.read_rows([]).height == 2 * len(GRAPH.drift_triples)
    assert workspace.read_cutoffs() == workspace.releases.get_live().manifest.cutoffs
    for release in workspace.releases.list_releases():
        release.verify()


def read_modification_time(path):
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None


def start_until_write(workspace, arguments, trigger_name):
    """Start kgcover in its own process group, and return the process once it modifies a path."""
    trigger_path = workspace.root / trigger_name
    initial_time = read_modification_time(trigger_path)
    process = subprocess.Popen(
        ["kgcover", *arguments],
        cwd=workspace.root,
        env=build_subprocess_environment(),
        start_new_session=True,
    )
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while read_modification_time(trigger_path) == initial_time:
        assert process.poll() is None, f"kgcover exited without modifying {trigger_name}"
        if time.monotonic() > deadline:
            os.killpg(process.pid, signal.SIGKILL)
            pytest.fail(f"Timed out waiting for a write to {trigger_name}")
        time.sleep(POLL_INTERVAL_SECONDS)
    return process


@pytest.mark.parametrize("seed", range(KILL_COUNT))
def test_kill_at_a_random_write_loses_no_data(versioned_workspace, write_file, seed):
    rng = random.Random(seed)
    command = KILLED_COMMANDS[seed % len(KILLED_COMMANDS)]
    triples_path = write_file(GRAPH.drift_triples)
    if command == "add":
        arguments = [command, triples_path]
        trigger_name = rng.choice(ADD_TRIGGERS)
    else:
        kgcover.add(versioned_workspace, triples_path)
        arguments = [command]
        trigger_name = rng.choice(RELEASE_TRIGGERS)
    process = start_until_write(versioned_workspace, arguments, trigger_name)
    time.sleep(rng.uniform(0, MAX_KILL_DELAY_SECONDS))
    # Every third seed kills only the parent, so that DVC keeps running as an orphan process.
    send_signal = os.kill if seed % 3 == 2 else os.killpg
    send_signal(process.pid, signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    assert_recovers(versioned_workspace)


class FullDiskSimulator:
    """Limits the file size to a few bytes after a given number of writes in a directory."""

    def __init__(self):
        self.directory = None
        self.remaining_writes = 0
        self.original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        sys.addaudithook(self.count_write)

    def count_write(self, event, arguments):
        if not self.directory or event not in ("open", "os.rename", "os.mkdir"):
            return
        is_write = event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_write and str(arguments[0]).startswith(self.directory):
            self.remaining_writes -= 1
            if self.remaining_writes == -1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (20, self.original_limits[1]))

    @contextlib.contextmanager
    def fill_after(self, write_count, directory):
        self.directory = str(directory)
        self.remaining_writes = write_count
        try:
            yield
        finally:
            self.directory = None
            resource.setrlimit(resource.RLIMIT_FSIZE, self.original_limits)


@pytest.mark.parametrize(
    "operation", [kgcover.run, pytest.param(kgcover.retrain, marks=pytest.mark.slow)]
)
def test_full_disk_at_any_write_loses_no_data(released_workspace, tmp_path, monkeypatch, operation):
    monkeypatch.setenv("KGCOVER_QUIET", "1")
    disk = FullDiskSimulator()
    failure_count = 0
    first_write_count = 0 if operation is kgcover.run else WRITE_STRIDE // 2
    for write_count in itertools.count(first_write_count, WRITE_STRIDE):
        workspace = kgcover.Workspace(shutil.copytree(released_workspace.root, tmp_path / "copy"))
        try:
            with disk.fill_after(write_count, workspace.root):
                kgcover.add(workspace, GRAPH.drift_triples)
                operation(workspace)
        except OSError:
            failure_count += 1
        assert_recovers(workspace)
        shutil.rmtree(workspace.root)
        if disk.remaining_writes >= 0:
            break
    assert failure_count > 60 / WRITE_STRIDE


@pytest.fixture
def monitored_workspace(build_once, versioned_workspace, tmp_path):
    """A versioned workspace with a new batch that has been evaluated but not released."""

    def build(root):
        workspace = kgcover.Workspace(shutil.copytree(versioned_workspace.root, root))
        kgcover.add(workspace, GRAPH.stable_triples)
        kgcover.monitor(workspace)

    source = build_once("failures-monitored", build)
    return kgcover.Workspace(shutil.copytree(source, tmp_path / "monitored"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_retraining_resumes_only_after_sigkill(monitored_workspace, signal_number):
    cutoffs_before = monitored_workspace.read_cutoffs()
    (monitored_workspace.root / ".dvc/tmp/rwlock").unlink(missing_ok=True)
    process = start_until_write(monitored_workspace, ["retrain"], ".dvc/tmp/rwlock")
    assert monitored_workspace.read_cutoffs() != cutoffs_before
    os.killpg(process.pid, signal_number)
    assert process.wait() != 0
    was_killed = signal_number == signal.SIGKILL
    assert (monitored_workspace.read_cutoffs() != cutoffs_before) == was_killed
    expected_action = "retrained" if was_killed else "refreshed"
    assert kgcover.run(monitored_workspace, dry_run=True)["action"] == expected_action
