"""The in-process runner selects the same stages as DVC."""

import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from dvc.repo import Repo

import kgcover
from kgcover.pipeline.in_process import reproduce_stages
from kgcover.workspace.dvc import read_stage_definitions, update_ignore_file
from kgcover.workspace.scaffold import update_settings

STORED_WORKSPACE = Path(__file__).parents[1] / "registry/stored/format-5-ivf.tar.xz"
BATCH_FILE = "data/facts-000001-000001.csv"
ALL_STAGES = "split check encode train tune index score calibrate exchangeability"


def make_stub_command(stage):
    """Return a shell command that writes a checksum of the stage's deps to each of its outputs.

    The split stage's outputs are constant except for graph.parquet, which is a copy of the batch.
    """
    if stage.name == "split":
        outputs = " ".join(stage.outputs)
        return f"mkdir -p candidate && touch {outputs} && cp {BATCH_FILE} candidate/graph.parquet"
    directories = [path for path in stage.outputs if not Path(path).suffix]
    files = [f"{path}/index.html" if path in directories else path for path in stage.outputs]
    return (
        f"mkdir -p candidate {' '.join(directories)} && "
        f"cat {' '.join(stage.dependencies)} | cksum | tee {' '.join(files)}"
    )


def create_stub_workspace(root):
    """Create a workspace whose dvc.yaml is the shipped one, except for the stage commands."""
    workspace = kgcover.init(root, versioned=False)
    for stage in read_stage_definitions(root):
        command = f"python -m kgcover.pipeline.stage {stage.name}"
        replace_text(root / "dvc.yaml", command, make_stub_command(stage))
    (root / "data").mkdir()
    (root / BATCH_FILE).write_text("first")
    return workspace


def replace_text(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def change_setting(key, value):
    return lambda workspace: update_settings(workspace, {key: value})


def edit_file(name, old, new):
    return lambda workspace: replace_text(workspace.root / name, old, new)


def overwrite_file(name, text="changed"):
    return lambda workspace: (workspace.root / name).write_text(text)


def delete_file(name):
    return lambda workspace: (workspace.root / name).unlink()


def make_irrelevant_changes(workspace):
    update_settings(workspace, {"monitor.policy": "frozen"})
    replace_text(workspace.settings_path, "# Every value", "# Each value")
    replace_text(workspace.settings_path, "model: complex", "model: 'complex'")
    os.utime(workspace.root / BATCH_FILE)
    for name in ("data/notes.txt", "data/facts-000001-000001 copy.csv", "candidate/fact_docs/x~"):
        (workspace.root / name).write_text("ignored")


# Each step lists its changes, each with the stages that it must select. The changes of one step
# select disjoint stages, so they can share one DVC call.
STEPS = {
    "first build": [(lambda _: None, ALL_STAGES)],
    "no change": [],
    "irrelevant changes": [(make_irrelevant_changes, "")],
    "sections": [
        (change_setting("split.seed", 1), "split"),
        (change_setting("train.epochs", 2), "train"),
        (change_setting("score.text", "none"), "encode"),
        (change_setting("calibrate.targets", {"treats": 0.8}), "calibrate"),
        (change_setting("check.significance", 0.1), "exchangeability"),
    ],
    # The changed graph.parquet changes checked.json, and so the model. `encode` reads neither.
    "data": [
        (overwrite_file(BATCH_FILE), "split check train tune index score calibrate exchangeability")
    ],
    "dotted key": [(change_setting("score.without", ["rules"]), "encode tune")],
    "dotted key of the split": [
        (change_setting("score.types", {"treats": {"tail": ["A"]}}), "split encode"),
    ],
    "cut-off and outputs": [
        (edit_file("configs/cutoffs.yaml", "through: null", "through: 1"), "split"),
        (delete_file("candidate/test.safetensors"), "score"),
        (delete_file("candidate/metrics.json"), "calibrate"),
        (overwrite_file("candidate/tuning.safetensors"), "tune"),
        (overwrite_file("candidate/fact_docs/extra.html"), "check"),
    ],
    "cut-off param and dvc.yaml": [
        (edit_file("configs/cutoffs.yaml", "reuse: false", "reuse: true"), "split train"),
        (edit_file("dvc.yaml", "tee candidate/text.", "tee -a candidate/text."), "index"),
        (edit_file("dvc.yaml", "      - candidate/groups.json\n", ""), ""),
    ],
}


def run_in_process(workspace):
    """Run the outdated stages' commands, and return the names of those stages."""
    commands = {stage.name: stage.command for stage in read_stage_definitions(workspace.root)}
    selected_stages = set()

    def run_stage(name):
        selected_stages.add(name)
        subprocess.run(commands[name], shell=True, cwd=workspace.root, check=True)

    reproduce_stages(workspace, run_stage)
    return selected_stages


@pytest.mark.filterwarnings("ignore:_NoneStep.value:DeprecationWarning")
def test_in_process_runner_selects_the_same_stages_as_dvc(tmp_path, monkeypatch):
    unversioned = create_stub_workspace(tmp_path / "unversioned")
    versioned = create_stub_workspace(tmp_path / "versioned")
    monkeypatch.chdir(versioned.root)
    monkeypatch.setenv("SHELL", "/bin/sh")
    Repo.init(no_scm=True).close()
    update_ignore_file(versioned.root)
    for description, changes in STEPS.items():
        expected_stages = set()
        for apply_change, stage_names in changes:
            apply_change(unversioned)
            apply_change(versioned)
            expected_stages.update(stage_names.split())
        # The result includes the stages that DVC restored from its cache.
        with Repo() as repository:
            dvc_stages = {stage.name for stage in repository.reproduce("dvc.yaml")}
        assert run_in_process(unversioned) == dvc_stages, description
        assert dvc_stages == expected_stages, description


def test_interrupted_stage_runs_again_after_its_inputs_are_restored(tmp_path):
    workspace = create_stub_workspace(tmp_path)
    run_in_process(workspace)

    def interrupt_stage(_):
        raise KeyboardInterrupt

    update_settings(workspace, {"calibrate.target": 0.8})
    with pytest.raises(KeyboardInterrupt):
        reproduce_stages(workspace, interrupt_stage)
    update_settings(workspace, {"calibrate.target": 0.9})
    assert run_in_process(workspace) == {"calibrate"}


def test_legacy_fingerprints_keep_stages_up_to_date(tmp_path):
    with tarfile.open(STORED_WORKSPACE) as archive:
        archive.extractall(tmp_path, filter="data")
    workspace = kgcover.Workspace(tmp_path)
    update_settings(workspace, {"check.significance": 0.1})
    stored_candidate = workspace.candidate_directory.copy(tmp_path / "stored-candidate")
    selected_stages = []

    def restore_outputs(name):
        selected_stages.append(name)
        shutil.copytree(stored_candidate, workspace.candidate_directory, dirs_exist_ok=True)

    reproduce_stages(workspace, restore_outputs)
    # The stored workspace has a batch that is newer than its candidate.
    assert selected_stages == ["split", "exchangeability"]
    assert not (workspace.scratch_directory / "built.json").exists()


def test_user_defined_stage_is_skipped_and_keeps_its_output(tmp_path):
    workspace = create_stub_workspace(tmp_path / "workspace")
    user_stage = "stages:\n  export:\n    cmd: ./export\n    outs: [export.csv]\n"
    replace_text(workspace.root / "dvc.yaml", "stages:\n", user_stage)
    (workspace.root / "export.csv").write_text("exported")
    executed_stages = []
    reproduce_stages(workspace, executed_stages.append)
    assert "split" in executed_stages
    assert "export" not in executed_stages
    assert (workspace.root / "export.csv").read_text() == "exported"
