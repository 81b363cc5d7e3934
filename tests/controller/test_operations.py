"""`run`, `monitor`, `recalibrate`, `retrain` and `rollback`, end to end."""

import shutil

import numpy as np
import pytest
from coverage_bounds import assert_on_target
from graphs import (
    compute_file_checksums,
    make_extension_triples,
    make_synthetic_graph,
    make_unseen_triples,
)

import kgcover
from kgcover.data.splitting import equivalence_classes
from kgcover.data.triple_log import TripleLog
from kgcover.data.triples import Role, TripleSet
from kgcover.models import training
from kgcover.workspace.scaffold import update_settings

GRAPH = make_synthetic_graph()


def get_model_checksum(workspace):
    return workspace.releases.get_live().checksums["model.safetensors"]


def compute_last_batch_coverage(workspace):
    outcomes = workspace.read_outcomes().filter(
        check=workspace.batches.get_last_batch(), outcome="answerable"
    )
    return outcomes["covered"].mean()


def run_and_promote_if_held(workspace):
    result = kgcover.run(workspace)
    return kgcover.promote(workspace) if result["action"] == "held" else result


def test_drift_is_detected_recalibrated_and_rolled_back(released_workspace, run_cli):
    first_model_checksum = get_model_checksum(released_workspace)
    assert kgcover.run(released_workspace)["action"] == "none"
    kgcover.add(released_workspace, GRAPH.stable_triples)
    refresh = kgcover.run(released_workspace)
    assert (refresh["action"], refresh["alarms"]) == ("refreshed", [])
    kgcover.add(released_workspace, GRAPH.drift_triples)
    monitor_result = run_cli("monitor", "-w", released_workspace, "--json")
    assert (monitor_result["release"], monitor_result["alarms"]) == (refresh["release"], ["treats"])
    assert {
        row["predicate"] for row in kgcover.status(released_workspace)["predicates"] if row["alarm"]
    } == {"treats"}
    cutoffs = released_workspace.read_cutoffs()
    recalibration = kgcover.run(released_workspace)
    assert (recalibration["action"], recalibration["reason"]) == (
        "recalibrated",
        "Coverage fell for treats.",
    )
    assert get_model_checksum(released_workspace) == first_model_checksum
    assert kgcover.status(released_workspace)["alarms"] == []
    assert released_workspace.read_cutoffs().windows["treats"].max_triples == len(
        GRAPH.drift_triples
    )

    assert run_cli("rollback", "-w", released_workspace, "--json")["release"] == refresh["release"]
    assert released_workspace.read_cutoffs() == cutoffs
    assert kgcover.run(released_workspace)["action"] == "none"
    assert kgcover.monitor(released_workspace)["recommended"] == "none"
    assert kgcover.recalibrate(released_workspace)["action"] == "recalibrated"
    kgcover.add(released_workspace, GRAPH.post_drift_triples)
    assert kgcover.monitor(released_workspace)["alarms"] == []
    assert compute_last_batch_coverage(released_workspace) > 0.82
    assert released_workspace.ledger.read_rows([]).height == 2 * len(
        {*GRAPH.stable_triples, *GRAPH.drift_triples, *GRAPH.post_drift_triples}
    )
    kgcover.add(released_workspace, make_synthetic_graph(seed=1).post_drift_triples)
    assert "grown" in kgcover.run(released_workspace)["reason"]
    assert get_model_checksum(released_workspace) != first_model_checksum


def test_coverage_holds_for_entities_added_in_one_batch(released_workspace, monkeypatch, tmp_path):
    def measure_extension_coverage(workspace, operation=kgcover.run):
        kgcover.add(workspace, make_extension_triples()[:4000])
        assert operation(workspace)["action"] == "retrained"
        kgcover.add(workspace, make_extension_triples()[4000:])
        kgcover.monitor(workspace)
        return compute_last_batch_coverage(workspace)

    control = kgcover.Workspace(shutil.copytree(released_workspace.root, tmp_path / "control"))
    # Four standard deviations of the coverage that 4 x 99 calibration triples give.
    assert measure_extension_coverage(released_workspace) == pytest.approx(0.9, abs=0.06)
    monkeypatch.setattr(equivalence_classes, "MIN_EXTENSION_FRACTION", 1)
    assert measure_extension_coverage(control, run_and_promote_if_held) < 0.8


def test_known_triples_are_not_evaluated_and_unanswerable_ones_are_counted(released_workspace):
    new_triples = [("e1", "treats", "unknown"), ("e1", "eats", "e2")]
    kgcover.add(
        released_workspace,
        GRAPH.initial_triples[:300] + GRAPH.stable_triples[:5] + new_triples,
    )
    kgcover.monitor(released_workspace)
    kgcover.add(released_workspace, GRAPH.stable_triples[:6])
    kgcover.monitor(released_workspace)
    status = kgcover.status(released_workspace)
    assert status["new_facts"] == 8
    assert status["unanswerable"] == {"unknown entity": 1, "unknown predicate": 1}


def test_manual_recalibration_matches_its_dry_run(released_workspace, run_cli):
    assert "nothing new to learn from" in run_cli("recalibrate", "-w", released_workspace)
    assert "Did you mean 'treats'" in run_cli(
        "recalibrate", "--predicate", "treat", "-w", released_workspace, status=2
    )
    kgcover.add(
        released_workspace,
        GRAPH.stable_triples + GRAPH.drift_triples,
    )
    checksums_before = compute_file_checksums(released_workspace.root)
    arguments = ("recalibrate", "--predicate", "treats", "-w", released_workspace, "--json")
    planned_changes = run_cli(*arguments, "--dry-run")["changes"]
    assert compute_file_checksums(released_workspace.root) == checksums_before
    assert {change["predicate"] for change in planned_changes} == {"treats"}
    assert run_cli(*arguments)["action"] == "recalibrated"
    assert run_cli("compare", "1", "-w", released_workspace, "--json")["changes"] == planned_changes


def test_triggered_recalibration_runs_once_per_check(released_workspace):
    kgcover.add(released_workspace, GRAPH.drift_triples)
    check_number = kgcover.monitor(released_workspace)["check"]
    assert (
        kgcover.recalibrate(released_workspace, answering=check_number)["action"] == "recalibrated"
    )
    kgcover.add(released_workspace, GRAPH.stable_triples)
    assert kgcover.recalibrate(released_workspace, answering=check_number)["action"] == "none"


def test_retraining_adds_new_labels_with_stable_ids_and_no_leakage(released_workspace):
    parent = released_workspace.releases.get_live()
    old_predictor = kgcover.load(released_workspace)
    new_triples = [(f"e{index}", "alters", f"e{index + 1}") for index in range(30)] + [
        ("AAA", "treats", "e1")
    ]
    kgcover.add(released_workspace, GRAPH.stable_triples + new_triples)
    update_settings(released_workspace, {"monitor.policy": "recalibrate"})
    kgcover.run(released_workspace)
    with pytest.raises(kgcover.InputError, match="not trained on predicate 'alters' yet"):
        kgcover.load(released_workspace).ask(head="e1", predicate="alters")
    assert kgcover.retrain(released_workspace)["action"] == "retrained"
    predictor = kgcover.load(released_workspace)
    assert predictor.entities == [*old_predictor.entities, "AAA"]
    assert predictor.predicates == [*old_predictor.predicates, "alters"]
    assert predictor.ask(head="AAA", predicate="alters")["guarantee"] == "own"
    holdout = TripleSet.load(released_workspace.candidate_directory / "holdout.safetensors")
    held_out_triples = {
        tuple(triple)
        for role in (Role.CALIBRATION, Role.TEST)
        for triple in holdout.get_triples(role)
    }
    parent_training = TripleSet.load(parent.get_verified_path("training.safetensors"))
    assert not held_out_triples & set(map(tuple, parent_training.triples))
    assert "nothing new" in kgcover.retrain(released_workspace)["reason"]


@pytest.mark.parametrize(
    ("triples", "reason"),
    [
        ([(f"e{index}", "alters", f"e{index + 1}") for index in range(40)], "New predicates"),
        ([(f"e{index}", "treats", f"new{index}") for index in range(100)], "unknown share"),
    ],
)
def test_policy_retrains_a_stale_model(released_workspace, triples, reason):
    kgcover.add(released_workspace, triples)
    result = kgcover.run(released_workspace, dry_run=True)
    assert result["action"] == "retrained"
    assert reason in result["reason"]


def test_reverted_batch_is_excluded_from_graph_and_ledger(released_workspace, run_cli):
    kgcover.add(released_workspace, GRAPH.drift_triples)
    kgcover.monitor(released_workspace)
    kgcover.add(
        released_workspace,
        GRAPH.drift_triples[:1] + GRAPH.stable_triples,
    )
    assert "no batch 9" in run_cli("revert", 9, "-w", released_workspace, status=2)
    run_cli("revert", 2, "-w", released_workspace)
    assert kgcover.run(released_workspace)["alarms"] == []
    status = kgcover.status(released_workspace)
    assert status["facts"] == len(GRAPH.initial_triples) + 201
    assert status["new_facts"] == 201


def test_reverting_a_training_batch_retrains_from_scratch(released_workspace, run_cli):
    kgcover.add(released_workspace, GRAPH.drift_triples)
    kgcover.retrain(released_workspace)
    run_cli("revert", 2, "-w", released_workspace)
    assert kgcover.run(released_workspace)["action"] == "retrained"
    assert released_workspace.read_cutoffs().training.parent is None


def test_failed_exchangeability_test_flags_predicate_and_triggers_recalibration(empty_workspace):
    dated_triples = [
        (*triple, f"2024-01-{1 + index * 28 // len(GRAPH.initial_triples):02}")
        for index, triple in enumerate(GRAPH.initial_triples)
    ]
    dated_triples += [(*triple, "2024-02-01") for triple in GRAPH.drift_triples[:24]]
    kgcover.add(empty_workspace, dated_triples)
    assert kgcover.run(empty_workspace)["action"] == "trained"
    assert {
        row["predicate"]
        for row in kgcover.status(empty_workspace)["predicates"]
        if not row["exchangeable"]
    } == {"treats"}
    assert kgcover.load(empty_workspace).ask(head="e1", predicate="treats")["exchangeable"] is False
    kgcover.add(empty_workspace, GRAPH.drift_triples[24:28])
    assert kgcover.run(empty_workspace)["action"] == "recalibrated"


def test_coverage_holds_when_a_triple_and_its_inverse_are_both_new(empty_workspace):
    def add_inverses(triples):
        return triples + [(tail, predicate, head) for head, predicate, tail in triples]

    kgcover.add(empty_workspace, add_inverses(GRAPH.initial_triples))
    kgcover.run(empty_workspace)
    new_triples = make_unseen_triples()[:2000]
    kgcover.add(empty_workspace, add_inverses(new_triples))
    kgcover.monitor(empty_workspace)
    assert kgcover.status(empty_workspace)["new_facts"] == len(new_triples)
    assert_on_target(compute_last_batch_coverage(empty_workspace), empty_workspace, new_triples)


def test_release_is_reproducible(released_workspace, empty_workspace):
    kgcover.add(empty_workspace, GRAPH.initial_triples)
    assert kgcover.run(empty_workspace)["release"] == released_workspace.releases.get_live().name


def test_model_with_nan_embeddings_is_not_released(released_workspace, run_cli, monkeypatch):
    train_model = training.train_model
    first_release = released_workspace.releases.get_live()

    def train_with_nan(*arguments):
        model, loss_curve = train_model(*arguments)
        model.entity_embeddings[7] = np.nan
        return model, loss_curve

    monkeypatch.setattr(training, "train_model", train_with_nan)
    kgcover.add(released_workspace, GRAPH.stable_triples)
    assert "NaN" in run_cli("retrain", "-w", released_workspace, status=1)
    assert released_workspace.releases.list_releases() == [first_release]


def test_pruning_keeps_the_parent_of_the_live_release(released_workspace, run_cli):
    for batch_slice in (slice(0, 50), slice(50, 100)):
        kgcover.add(released_workspace, GRAPH.stable_triples[batch_slice])
        kgcover.run(released_workspace)
    kgcover.retrain(released_workspace)
    assert run_cli("prune", "--keep", 1, "-w", released_workspace, "--json")["reports"] == 1
    rows = run_cli("releases", "-w", released_workspace, "--json")
    assert [(row["release"][:6], row["live"]) for row in rows] == [
        ("000003", False),
        ("000004", True),
    ]
    update_settings(released_workspace, {"train.seed": 1})
    assert kgcover.run(released_workspace)["action"] == "retrained"
    assert TripleLog.read(released_workspace.batches).last_batch == 3
