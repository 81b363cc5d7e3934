"""The results of Great Expectations and Evidently decide the action. An error is never a pass."""

import pytest
from evidently.legacy.tests.base_test import TestStatus as Status
from graphs import compute_file_checksums, make_synthetic_graph, write_triples

import kgcover
from kgcover.ingestion import inbox
from kgcover.monitoring import drift_metric
from kgcover.validation import expectation
from kgcover.workspace.scaffold import update_settings

GRAPH = make_synthetic_graph()


def raise_error(*_):
    raise ZeroDivisionError("injected error")


def force_evidently_status(monkeypatch, status):
    original_method = drift_metric.NoAlarm.run_test

    def run_test(*arguments):
        result = original_method(*arguments)
        if "treats" in result.name:
            result.status = status
        return result

    monkeypatch.setattr(drift_metric.NoAlarm, "run_test", run_test)


@pytest.mark.parametrize(
    ("triples", "normal_action", "forced_status", "forced_action"),
    [
        (GRAPH.stable_triples, "refreshed", Status.FAIL, "recalibrated"),
        (
            GRAPH.drift_triples[:25] + GRAPH.stable_triples,
            "recalibrated",
            Status.SUCCESS,
            "refreshed",
        ),
    ],
)
def test_evidently_test_status_determines_the_action(
    released_workspace, monkeypatch, triples, normal_action, forced_status, forced_action
):
    kgcover.add(released_workspace, triples)
    assert kgcover.run(released_workspace, dry_run=True)["action"] == normal_action
    force_evidently_status(monkeypatch, forced_status)
    assert kgcover.run(released_workspace)["action"] == forced_action


@pytest.mark.parametrize("error_source", ["metric", "test"])
def test_evidently_error_fails_the_run_and_changes_no_file(
    released_workspace, monkeypatch, run_cli, error_source
):
    kgcover.add(released_workspace, GRAPH.stable_triples)
    initial_checksums = compute_file_checksums(released_workspace.root)
    if error_source == "metric":
        monkeypatch.setattr(drift_metric, "compute_coverage_readings", raise_error)
    else:
        force_evidently_status(monkeypatch, Status.ERROR)
    assert "Evidently could not test" in run_cli("run", "-w", released_workspace, status=1)
    assert compute_file_checksums(released_workspace.root) == initial_checksums


def test_failed_exchangeability_expectation_causes_warnings_then_recalibration(
    released_workspace, monkeypatch
):
    expectation_class = expectation.ExpectScoresToBeExchangeable
    original_method = expectation_class._validate

    def validate_inverted(*arguments, **options):
        result = original_method(*arguments, **options)
        return result | {"success": not result["success"]}

    assert kgcover.status(released_workspace)["cautions"] == 0
    monkeypatch.setattr(expectation_class, "_validate", validate_inverted)
    update_settings(released_workspace, {"check.significance": 0.03})
    kgcover.run(released_workspace)
    answer = kgcover.load(released_workspace).ask(head="e1", predicate="treats")
    assert answer["guarantee"] == "borrowed"
    kgcover.add(released_workspace, GRAPH.stable_triples)
    assert "not exchangeable" in kgcover.run(released_workspace)["reason"]


def test_error_in_exchangeability_metric_creates_no_release(
    released_workspace, monkeypatch, run_cli
):
    first_release = released_workspace.releases.get_live()
    monkeypatch.setattr(expectation, "compute_exchangeability_p_values", raise_error)
    update_settings(released_workspace, {"calibrate.target": 0.8})
    assert "injected error" in run_cli("run", "-w", released_workspace, status=1)
    assert released_workspace.releases.list_releases() == [first_release]


def write_expectations(workspace, *entries):
    workspace.expectations_path.write_text(f"expectations: {list(entries)}")


def test_user_expectation_rejects_or_warns_by_severity(released_workspace, run_cli, write_file):
    kwargs = {"column": "predicate", "value_set": ["treats", "causes"]}
    entry = {"type": "expect_column_values_to_be_in_set", "kwargs": kwargs, "description": "Known."}
    path = write_file([("e1", "treats", "e3"), ("e1", "binds", "<e5>")])
    write_expectations(released_workspace, entry)
    initial_checksums = compute_file_checksums(released_workspace.root)
    error_message = run_cli("add", path, "--yes", "-w", released_workspace, status=2)
    assert "Known. Failed for 1 of the triples, such as (e1 | binds | <e5>)" in error_message
    assert compute_file_checksums(released_workspace.root) == initial_checksums
    inbox_path = write_triples(released_workspace.root / "inbox/a.tsv", [("e1", "binds", "e3")])
    assert inbox.ingest_file(released_workspace, inbox_path).status == "rejected"
    retraction = kgcover.add(released_workspace, GRAPH.initial_triples[:9], retract=True)
    assert retraction["retracted"] == 9
    write_expectations(released_workspace, entry | {"severity": "warning"})
    assert "not met: Known." in run_cli("add", path, "--yes", "-w", released_workspace)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"type": "expect_column_values_to_be_in_sett"}, "Did you mean"),
        ({"type": "expect_column_values_to_be_unique"}, "column"),
        ({"type": "expect_column_values_to_be_unique", "kwargs": {"column": "x"}}, "columns are"),
        ({"kind": "x"}, "type"),
    ],
)
def test_invalid_expectation_stops_ingestion_without_rejecting_the_file(
    released_workspace, entry, message
):
    write_expectations(released_workspace, entry)
    inbox_path = write_triples(released_workspace.root / "inbox/a.tsv", GRAPH.stable_triples)
    with pytest.raises(kgcover.InputError, match=message):
        inbox.ingest_file(released_workspace, inbox_path)
    assert (inbox_path.exists(), released_workspace.batches.get_last_batch()) == (True, 1)
