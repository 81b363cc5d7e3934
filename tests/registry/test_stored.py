"""Workspaces stored by earlier versions, each with the answers and status that it gave.

Each holds a constructed graph.

- Format 1 has a first release and an evaluated batch without drift.
- Format 2 has git, DVC, four releases, a rollback, a reverted batch and an active alarm.
- Format 4 has a refreshed release, a named source, and a batch that is evaluated but not released.
- The two of format 5 have compacted files, reviews, cold-start entities, triple checks and
  proposals. One has text and retrieval, and the other an IVF index and a stored graph layout; the
  size limits of those features were lowered to build them.
"""

import json
import re
import tarfile
from pathlib import Path

import pytest
from graphs import make_synthetic_graph
from services import run_command

import kgcover
from kgcover.conformal.thresholds import SCORE_TOLERANCE, Thresholds
from kgcover.monitoring.assessment import compute_monitoring_result
from kgcover.monitoring.threshold_keys import compute_threshold_keys
from kgcover.registry.manifest import ReleaseFile
from kgcover.workspace import upgrade

ARCHIVE_DIRECTORY = Path(__file__).with_name("stored")
FORMATS = [1, 2, 4, "5-text", "5-ivf"]


def extract_workspace(format_name, directory):
    with tarfile.open(ARCHIVE_DIRECTORY / f"format-{format_name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return kgcover.Workspace(directory)


def read_expected(workspace):
    return json.loads((workspace.root / "expected.json").read_text())


def read_live_tolerance(workspace):
    path = workspace.releases.require_live().get_verified_path(ReleaseFile.THRESHOLDS)
    return Thresholds.load(path).tolerance


def is_sentence(value):
    return isinstance(value, str) and value.count(" ") >= 3


def extract_values(sentence):
    """Return the numbers and quoted commands in `sentence`, which rewording must not change."""
    return sorted(re.findall(r"\d+(?:\.\d+)?|`[^`]*`", sentence))


def project_onto(actual, expected):
    """Return `actual` without the keys that `expected` lacks, and in its wording of sentences."""
    if isinstance(expected, dict):
        return {key: project_onto(actual[key], expected[key]) for key in expected}
    if isinstance(expected, list):
        return [project_onto(*pair) for pair in zip(actual, expected, strict=True)]
    is_reworded = is_sentence(expected) and extract_values(actual) == extract_values(expected)
    return expected if is_reworded else actual


def flatten_json(value, path=()):
    """Return the scalars of a JSON value by path, with each sentence reduced to its values."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, item in items for k, v in flatten_json(item, (*path, key)).items()}
    return {path: extract_values(value) if is_sentence(value) else value}


def pop_scores(result):
    return {answer["entity"]: answer["score"] for answer in result.pop("answers")}


@pytest.mark.parametrize("format_name", FORMATS)
def test_status_and_answers_are_unchanged(format_name, tmp_path):
    workspace = extract_workspace(format_name, tmp_path)
    expected = read_expected(workspace)
    expected_status = expected["status"]
    alarmed_predicates = expected_status["alarms"]
    for row in expected_status["predicates"]:
        row["guarantee"] = "borrowed" if row["predicate"] in alarmed_predicates else "own"
    assert project_onto(kgcover.status(workspace), expected_status) == expected_status

    results = kgcover.load(workspace).ask_many(expected["answers"])
    for result, expected_result in zip(results, expected["answers"], strict=True):
        assert pop_scores(result) == pytest.approx(pop_scores(expected_result), rel=1e-4)
        projected_result = project_onto(result, expected_result)
        if expected_result["predicate"] in alarmed_predicates:
            expected_result["guarantee"] = "borrowed"
        assert projected_result == expected_result


@pytest.mark.parametrize("format_name", ["5-text", "5-ivf"])
def test_triple_checks_and_proposals_are_unchanged(format_name, tmp_path):
    workspace = extract_workspace(format_name, tmp_path)
    expected = read_expected(workspace)
    predictor = kgcover.load(workspace)
    triples = [(row["head"], row["predicate"], row["tail"]) for row in expected["checks"]]
    actual = flatten_json([predictor.ask_many(triples), predictor.propose(5)])
    assert actual == {
        path: pytest.approx(value, rel=1e-3) if isinstance(value, float) else value
        for path, value in flatten_json([expected["checks"], expected["proposals"]]).items()
    }


# The ledgers of formats 1 and 2 have no threshold keys.
@pytest.mark.parametrize("format_name", [4, "5-text", "5-ivf"])
def test_stored_threshold_keys_are_unchanged(format_name, tmp_path):
    workspace = extract_workspace(format_name, tmp_path)
    live_release = workspace.releases.require_live()
    rows = workspace.ledger.read_rows(workspace.batches.read_reverted())
    rows = rows.filter(outcome="answerable")
    assert rows.height
    keys = compute_threshold_keys(live_release)
    assert rows["thresholds"].to_list() == keys[rows["group"].to_numpy()].tolist()


@pytest.mark.parametrize("format_name", FORMATS)
def test_stored_outcomes_and_alarms_belong_to_the_stored_thresholds(format_name, tmp_path):
    workspace = extract_workspace(format_name, tmp_path)
    live_release = workspace.releases.require_live()
    # Computed from the ledger's rows, because `status` may read the cached result.
    monitoring_result = compute_monitoring_result(
        workspace.read_outcomes(),
        workspace.ledger.get_position().batch,
        live_release,
        workspace.read_settings().monitor,
    )
    expected_status = read_expected(workspace)["status"]
    assert monitoring_result.alarmed_predicates == expected_status["alarms"]
    expected_count = sum(row["labels"] for row in expected_status["predicates"])
    assert monitoring_result.outcome_count == expected_count > 0


@pytest.mark.parametrize("format_name", FORMATS)
def test_workspace_can_be_recalibrated_retrained_and_rolled_back(format_name, tmp_path):
    workspace = extract_workspace(format_name, tmp_path)
    stored_name = workspace.releases.get_live().name
    assert read_live_tolerance(workspace) == 0
    kgcover.add(workspace, [*make_synthetic_graph().drift_triples, ("e1", "treats", "stranger")])
    assert kgcover.upgrade(workspace)["files"] == []
    result = kgcover.run(workspace)
    assert (result["action"], result["alarms"]) == ("recalibrated", ["treats"])
    assert read_live_tolerance(workspace) == SCORE_TOLERANCE
    assert kgcover.load(workspace).ask(tail="stranger", predicate="binds")["answers"]
    assert kgcover.retrain(workspace)["action"] == "retrained"
    assert kgcover.rollback(workspace, stored_name)["release"] == stored_name
    assert read_live_tolerance(workspace) == 0
    if workspace.is_versioned:
        assert run_command(workspace.root, "git", "status", "--porcelain", "-uno") == ""
        run_command(workspace.root, "dvc", "repro")


def test_upgrade_replaces_template_files_and_backs_up_edits(tmp_path, run_cli):
    workspace = extract_workspace(2, tmp_path)
    jobs_path = tmp_path / "flows/jobs.py"
    edited_text = jobs_path.read_text().replace("retries=2", "retries=5")
    jobs_path.write_text(edited_text)
    (tmp_path / "flows/own.py").write_text("# A user's own flow.\n")
    init_path = tmp_path / "flows/__init__.py"
    original_init_text = init_path.read_text()
    kgcover.monitor(workspace)
    assert (jobs_path.read_text(), init_path.read_text()) == (edited_text, original_init_text)
    assert "stage encode" in (tmp_path / "dvc.yaml").read_text()
    assert "kgcover upgrade" in run_cli("schedule", "-w", workspace, status=2)

    assert "goes to flows/jobs.py.yours" in run_cli("upgrade", "-w", workspace)
    assert jobs_path.with_suffix(".py.yours").read_text() == edited_text
    assert {path.name for path in jobs_path.parent.glob("*.py")} == {
        f"{name}.py" for name in ("__init__", "deployments", "jobs", "own", "sweeps")
    }
    assert kgcover.upgrade(workspace)["files"] == []
    run_command(tmp_path, "python", "-c", "from flows.jobs import refresh")


def test_edited_dvc_yaml_of_an_earlier_version_requires_an_upgrade(tmp_path, run_cli):
    workspace = extract_workspace(1, tmp_path)
    with (tmp_path / "dvc.yaml").open("a") as file:
        file.write("# The user's line.\n")
    assert "Run `kgcover upgrade`" in run_cli("retrain", "-w", workspace, status=2)


def test_upgrade_merges_an_edit_into_the_new_template(tmp_path, monkeypatch):
    workspace = kgcover.init(tmp_path / "workspace")
    template_directory = kgcover.init(tmp_path / "templates", versioned=False).root
    jobs_path = workspace.root / "flows/jobs.py"
    jobs_path.write_text(jobs_path.read_text() + "# The user's line.\n")
    assert kgcover.upgrade(workspace)["files"] == []
    (template_directory / "flows/jobs.py").write_text(
        "# A new line.\n" + (template_directory / "flows/jobs.py").read_text()
    )
    monkeypatch.setattr(upgrade, "get_template_directory", lambda: template_directory)
    assert [file["change"] for file in kgcover.upgrade(workspace)["files"]] == ["merged"]
    lines = jobs_path.read_text().splitlines()
    assert (lines[0], lines[-1]) == ("# A new line.", "# The user's line.")
