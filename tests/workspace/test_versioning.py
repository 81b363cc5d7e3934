import json
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest
from graphs import make_synthetic_graph
from services import run_command

import kgcover
from kgcover.controller import publication
from kgcover.pipeline import stages
from kgcover.workspace.dvc import read_locked_checksums
from kgcover.workspace.git import run_git
from kgcover.workspace.processes import build_subprocess_environment
from kgcover.workspace.scaffold import update_settings

CHECKOUT = Path(__file__).parents[2]
GRAPH = make_synthetic_graph()


def parse_executed_stages(output):
    return [line.split("'")[1] for line in output.splitlines() if line.startswith("Running stage")]


def test_init_creates_the_same_repository_files_as_dvc_init(tmp_path, monkeypatch):
    from dvc.repo import Repo

    root = kgcover.init(tmp_path / "workspace").root
    monkeypatch.chdir(tmp_path)
    run_git(tmp_path, "init")
    Repo.init().close()
    assert run_git(root, "ls-files", ".dvc*") == run_git(tmp_path, "ls-files", ".dvc*")
    assert (root / ".dvc/.gitignore").read_text() == (tmp_path / ".dvc/.gitignore").read_text()


def test_dvc_experiment_with_another_target_recalibrates_without_training(versioned_workspace):
    root = versioned_workspace.root
    run_command(root, "git", "add", "--all")
    run_command(root, "git", "commit", "--message", "first release")
    output = run_command(
        root, "dvc", "exp", "run", "-S", "configs/settings.yaml:calibrate.target=0.8"
    )
    assert parse_executed_stages(output) == ["calibrate", "exchangeability"]
    difference = json.loads(run_command(root, "dvc", "metrics", "diff", "--json"))
    assert difference["candidate/metrics.json"]["size"]["diff"] < 0
    assert "tuning_mrr" in run_command(root, "dvc", "plots", "show", "--json")
    assert kgcover.status(versioned_workspace)["candidate"]["coverage"] < 0.88
    assert kgcover.run(versioned_workspace)["action"] == "recalibrated"
    assert kgcover.status(versioned_workspace)["candidate"] is None
    assert kgcover.load(versioned_workspace).ask(head="e1", predicate="treats")["target"] == 0.8


def test_new_clone_restores_the_workspace_and_unrelated_changes_stay_uncommitted(
    versioned_workspace, tmp_path
):
    root = versioned_workspace.root
    run_command(root, "dvc", "remote", "add", "--default", "store", tmp_path / "remote")
    run_command(root, "git", "commit", "--message", "remote", ".dvc/config")
    update_settings(versioned_workspace, {"history.commit": True, "history.push": True})
    (root / "notes.txt").write_text("unrelated")
    run_git(root, "add", "notes.txt")
    kgcover.add(versioned_workspace, GRAPH.stable_triples)
    assert kgcover.run(versioned_workspace)["action"] == "refreshed"
    assert run_git(root, "status", "--short") == "A  notes.txt\n"

    run_git(tmp_path, "clone", str(root), "clone")
    clone = kgcover.Workspace(tmp_path / "clone")
    for operation in (
        kgcover.load,
        lambda workspace: kgcover.add(workspace, GRAPH.drift_triples),
    ):
        with pytest.raises(kgcover.InputError, match="dvc pull"):
            operation(clone)
    run_command(clone.root, "dvc", "pull")
    assert kgcover.status(clone) == kgcover.status(versioned_workspace)
    assert clone.ledger.read_rows([]).equals(versioned_workspace.ledger.read_rows([]))
    expected_answer = kgcover.load(versioned_workspace).ask(head="e1", predicate="treats")
    assert kgcover.load(clone).ask(head="e1", predicate="treats") == expected_answer
    assert parse_executed_stages(run_command(clone.root, "dvc", "repro")) == []


def test_demo_writes_the_data_that_the_checkout_tracks(tmp_path):
    for name in ("configs", "dvc.yaml", "data.dvc", ".gitignore", ".dvc/config"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (CHECKOUT / name).copy(tmp_path / name)
    run_git(tmp_path, "init")
    run_command(tmp_path, "kgcover", "demo", "--data")
    assert parse_executed_stages(run_command(tmp_path, "dvc", "repro", "split")) == ["split"]
    assert (tmp_path / "data.dvc").read_bytes() == (CHECKOUT / "data.dvc").read_bytes()


def test_concurrent_runs_wait_for_the_lock_or_fail_with_a_message(versioned_workspace):
    root = versioned_workspace.root
    update_settings(versioned_workspace, {"calibrate.target": 0.8, "compute.wait_seconds": 0})
    with versioned_workspace.acquire_lock():
        assert "Another run holds" in run_command(root, "kgcover", "run", expected_status=1)
        assert "Another run holds" in run_command(root, "dvc", "repro", expected_status=255)
    update_settings(versioned_workspace, {"compute.wait_seconds": 300})
    commands = [["dvc", "repro"], ["kgcover", "run"], ["kgcover", "run"]]
    processes = [
        subprocess.Popen(
            command, cwd=root, env=build_subprocess_environment(), stderr=subprocess.PIPE, text=True
        )
        for command in commands
    ]
    errors = [process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes[1:]] == [0, 0], errors
    assert len(versioned_workspace.releases.list_releases()) == 2
    versioned_workspace.releases.get_live().verify()


def test_candidate_that_differs_from_dvc_lock_is_not_released(versioned_workspace, monkeypatch):
    (versioned_workspace.candidate_directory / "metrics.json").write_text("{}")
    monkeypatch.setattr(
        publication,
        "build_candidate",
        lambda workspace, *_: read_locked_checksums(workspace),
    )
    update_settings(versioned_workspace, {"calibrate.target": 0.8})
    with pytest.raises(kgcover.KgcoverError, match=r"metrics\.json does not match dvc\.lock"):
        kgcover.run(versioned_workspace)
    assert len(versioned_workspace.releases.list_releases()) == 1


def test_input_error_in_a_stage_exits_with_status_2(versioned_workspace, run_cli, monkeypatch):
    update_settings(versioned_workspace, {"calibrate.targets": {"treets": 0.95}})
    # Skip the early validation, which would reject the plan before any stage ran.
    monkeypatch.setattr("kgcover.controller.operations.precompute_split", lambda *_: nullcontext())
    error = run_cli("run", "-w", versioned_workspace, status=2)
    assert "no predicate 'treets'. Did you mean 'treats'?" in error
    assert "Traceback" not in error


def test_settings_change_during_a_build_leaves_no_stale_stage(versioned_workspace, monkeypatch):
    def score_then_edit_settings(context):
        stages.run_score_stage(context)
        update_settings(versioned_workspace, {"calibrate.target": 0.7})

    kgcover.add(versioned_workspace, GRAPH.stable_triples)
    with monkeypatch.context() as patch, pytest.raises(kgcover.KgcoverError, match="changed"):
        patch.setitem(stages.STAGES, "score", score_then_edit_settings)
        kgcover.recalibrate(versioned_workspace)
    kgcover.recalibrate(versioned_workspace)
    guarantees = versioned_workspace.releases.get_live().guarantees
    assert {guarantee.target_coverage for guarantee in guarantees} == {0.7}


def test_stage_with_redirected_output_runs_in_its_own_process(versioned_workspace):
    path = versioned_workspace.root / "dvc.yaml"
    path.write_text(
        path.read_text().replace("stage calibrate", "stage calibrate 2>&1 | sort > log")
    )
    update_settings(versioned_workspace, {"calibrate.target": 0.8})
    assert kgcover.run(versioned_workspace)["action"] == "recalibrated"
    assert "Calibrating" in (versioned_workspace.root / "log").read_text()
