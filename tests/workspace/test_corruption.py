"""Recovery from unrelated files, corrupt files and stale locks, using the suggested commands."""

import json
import os
import re
import shlex
import shutil

import pytest
from graphs import compute_file_checksums, make_synthetic_graph
from services import run_command

import kgcover
from kgcover.workspace.scaffold import update_settings

GRAPH = make_synthetic_graph()
UNRELATED_FILE_NAMES = [
    ".DS_Store",
    ".facts-000001-000001.csv.swp",
    "facts-000001-000001 copy.csv",
    "x~",
]


def extract_commands(message):
    return [shlex.split(text) for text in re.findall("`([^`]+)`", message)]


def truncate_at_line_boundary(path):
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:-141]))


@pytest.fixture
def derive_workspace(build_once, released_workspace, tmp_path):
    """Return a copy of `released_workspace` after adding `triples` and calling `operation`."""

    def derive(name, triples, operation):
        def build(root):
            workspace = kgcover.Workspace(shutil.copytree(released_workspace.root, root))
            kgcover.add(workspace, triples)
            operation(workspace)

        return kgcover.Workspace(shutil.copytree(build_once(name, build), tmp_path / name))

    return derive


def test_unrelated_files_are_ignored(versioned_workspace):
    root = versioned_workspace.root
    directories = [root / name for name in ("data", "ledger", "releases")]
    directories.append(versioned_workspace.releases.get_live().directory)
    paths = [directory / name for directory in directories for name in UNRELATED_FILE_NAMES]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("unrelated")
    kgcover.add(versioned_workspace, GRAPH.stable_triples[:100])
    kgcover.monitor(versioned_workspace)
    for path in paths:
        path.unlink()
    assert run_command(root, "dvc", "status", "--json", "data.dvc").strip() == "{}"
    assert kgcover.add(versioned_workspace, GRAPH.stable_triples)["added"] == 100


@pytest.mark.parametrize("after_dvc_repro", [False, True])
def test_truncated_batch_is_rejected_and_can_be_restored(
    versioned_workspace, run_cli, write_file, after_dvc_repro
):
    root = versioned_workspace.root
    batch_path = versioned_workspace.batches.list_batch_files()[0].path
    truncate_at_line_boundary(batch_path)
    if after_dvc_repro:
        assert batch_path.name in run_command(root, "dvc", "repro", expected_status=255)
    checksums_before = compute_file_checksums(root)
    for command in (["add", write_file(GRAPH.stable_triples)], ["run"], ["batches"]):
        message = run_cli(*command, "-w", root, status=1)
        assert f"{batch_path.name} is missing or corrupt" in message
    assert compute_file_checksums(root) == checksums_before
    run_command(root, *extract_commands(message)[-1 if after_dvc_repro else 0])
    result = kgcover.add(versioned_workspace, GRAPH.initial_triples + GRAPH.stable_triples)
    assert result["added"] == 200


def test_run_succeeds_with_nologin_shell_reused_pid_and_corrupt_dvc_lock(
    versioned_workspace, monkeypatch
):
    monkeypatch.setenv("SHELL", "/usr/sbin/nologin")
    holder = {"pid": os.getpid(), "cmd": "dvc repro"}
    lock = {"write": {"candidate/groups.json": holder}, "read": {"data": [holder]}}
    (versioned_workspace.root / ".dvc/tmp/rwlock").write_text(json.dumps(lock))
    (versioned_workspace.root / "dvc.lock").write_text("stages: [cut")
    update_settings(versioned_workspace, {"calibrate.target": 0.8, "compute.wait_seconds": 0})
    assert kgcover.run(versioned_workspace)["action"] == "recalibrated"


def test_error_names_the_corrupt_file_and_a_command_that_restores_it(versioned_workspace, run_cli):
    root = versioned_workspace.root
    kgcover.add(versioned_workspace, GRAPH.stable_triples)
    kgcover.run(versioned_workspace)
    first_release, live_release = versioned_workspace.releases.list_releases()
    ask_status_by_path = {
        versioned_workspace.ledger.list_files()[0]: 0,
        root / "data/checksums.json": 0,
        first_release.directory / "manifest.json": 0,
        live_release.directory / "model.safetensors": 1,
        root / "releases/live.json": 1,
    }
    for path, ask_status in ask_status_by_path.items():
        path.write_bytes(path.read_bytes()[:-20])
        message = run_cli("monitor", "-w", root, status=1)
        assert path.name in message
        run_cli("ask", "--head", "e1", "--predicate", "treats", "-w", root, status=ask_status)
        run_command(root, *extract_commands(message)[0])
        assert kgcover.monitor(versioned_workspace)["release"] == live_release.name


@pytest.mark.parametrize(
    "name", ["ledger/verdict.json", "configs/cutoffs.yaml", ".kgcover/stamps.json"]
)
def test_corrupt_derived_file_is_regenerated(derive_workspace, name):
    workspace = derive_workspace("corruption-alarmed", GRAPH.drift_triples, kgcover.monitor)
    path = workspace.root / name
    original_content = path.read_bytes()
    path.write_bytes(b'{"\xff: [')
    assert kgcover.load(workspace).ask(head="e1", predicate="treats")["guarantee"] == "borrowed"
    assert kgcover.status(workspace)["alarms"] == kgcover.monitor(workspace)["alarms"] == ["treats"]
    assert name.startswith(".") or path.read_bytes() == original_content


@pytest.mark.parametrize("name", ["live.json", "manifest.json", "model.safetensors"])
def test_rollback_recovers_from_a_corrupt_live_release_without_a_backup(
    derive_workspace, run_cli, name
):
    workspace = derive_workspace("corruption-refreshed", GRAPH.stable_triples, kgcover.run)
    first_release, second_release = workspace.releases.list_releases()
    if name == "live.json":
        (workspace.releases.directory / name).write_text("{")
        expected_release = second_release
    else:
        (second_release.directory / name).write_text("{")
        expected_release = first_release
    assert "kgcover rollback" in run_cli("run", "-w", workspace, status=1)
    assert kgcover.rollback(workspace, dry_run=True)["release"] == expected_release.name
    assert kgcover.rollback(workspace)["release"] == expected_release.name
    kgcover.add(workspace, GRAPH.drift_triples)
    assert kgcover.run(workspace)["action"] == "recalibrated"
