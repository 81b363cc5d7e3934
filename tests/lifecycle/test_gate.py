"""The gate holds a candidate that is clearly worse than the live release."""

import json
import shutil

import numpy as np
import pytest
from graphs import make_random_triples, make_synthetic_graph, make_unseen_triples, shuffle_tails

import kgcover
from kgcover.models import training
from kgcover.workspace.scaffold import update_settings

UNTRAINED = {"train.learning_rate": 1e-6}


@pytest.fixture
def held_workspace(build_once, released_workspace, tmp_path):
    """A copy of `released_workspace` after a `run` whose untrained candidate the gate held.

    The result of that `run` is in its file result.json.
    """

    def build(root):
        workspace = kgcover.Workspace(shutil.copytree(released_workspace.root, root))
        update_settings(workspace, UNTRAINED)
        (root / "result.json").write_text(json.dumps(kgcover.run(workspace)))

    return kgcover.Workspace(shutil.copytree(build_once("gate-held", build), tmp_path / "held"))


def test_untrained_model_is_held_with_its_metrics_until_promoted(
    released_workspace, held_workspace, run_cli
):
    assert "nothing to promote" in run_cli("promote", "-w", released_workspace, status=2)
    first_name = released_workspace.releases.get_live().name
    result = json.loads((held_workspace.root / "result.json").read_text())
    assert (result["action"], result["release"]) == ("held", first_name)
    assert [release.name for release in held_workspace.releases.list_releases()] == [first_name]
    assert held_workspace.read_cutoffs() == released_workspace.read_cutoffs()
    status = kgcover.status(held_workspace)
    gate_result = status["held"]
    assert gate_result["candidate"]["embedding_mrr"] < gate_result["live"]["embedding_mrr"] / 3
    assert f"{gate_result['candidate']['mrr']:.3f}" in run_cli(
        "status", "--check", "-w", held_workspace
    )
    assert (status["verdict"], status["candidate"]) == (result["verdict"], None)
    assert "train.learning_rate" in run_cli("run", "-w", held_workspace)

    kgcover.add(held_workspace, make_synthetic_graph().stable_triples)
    assert kgcover.promote(held_workspace)["action"] == "retrained"
    status = kgcover.status(held_workspace)
    assert status["held"] is None
    assert status["facts"] == len(make_synthetic_graph().initial_triples) + 200
    assert "no better than the frequency baseline" in str(status["verdict"])
    assert kgcover.run(held_workspace)["action"] == "none"


def test_gate_evaluates_both_models_on_the_same_graph(released_workspace):
    update_settings(released_workspace, UNTRAINED)
    kgcover.add(released_workspace, make_unseen_triples())
    assert kgcover.retrain(released_workspace, fresh=True)["action"] == "held"
    gate_result = kgcover.status(released_workspace)["held"]
    assert gate_result["candidate"]["chance_mrr"] == pytest.approx(
        gate_result["live"]["chance_mrr"]
    )


def test_next_steps_name_their_prerequisites(held_workspace):
    kgcover.add(held_workspace, shuffle_tails(make_unseen_triples()[:80]))
    steps = kgcover.run(held_workspace)["verdict"]["steps"]
    purposes = {step["command"]: step["why"] for step in steps}
    assert "restore train.learning_rate" in purposes["kgcover recalibrate"]
    assert purposes["kgcover promote"].startswith("After deciding on the file")


def test_restoring_the_settings_ends_the_hold(released_workspace):
    update_settings(released_workspace, UNTRAINED | {"split.seed": 5})
    assert kgcover.run(released_workspace)["action"] == "held"
    update_settings(released_workspace, {"train.learning_rate": None, "split.seed": 0})
    result = kgcover.run(released_workspace)
    assert (result["action"], result["verdict"]["held"]) == ("none", None)


def test_held_retraining_does_not_block_recalibration(released_workspace, monkeypatch):
    train_model = training.train_model

    def train_corrupted_model(*arguments):
        model, curve = train_model(*arguments)
        np.random.default_rng(0).shuffle(model.entity_embeddings)
        return model, curve

    monkeypatch.setattr(training, "train_model", train_corrupted_model)
    kgcover.add(
        released_workspace,
        [(f"e{n}", "treats", f"new{n}") for n in range(100)] + make_synthetic_graph().drift_triples,
    )
    assert kgcover.run(released_workspace)["action"] == "held"
    result = kgcover.run(released_workspace)
    assert (result["action"], result["verdict"]["held"]) == ("recalibrated", "candidate")
    kgcover.prune(released_workspace, keep=1)
    assert kgcover.promote(released_workspace)["action"] == "retrained"


@pytest.mark.parametrize("is_refreshed", [False, True])
def test_normal_retraining_passes_even_if_the_live_release_contains_its_triples(
    released_workspace, is_refreshed
):
    for seed in range(2):
        kgcover.add(released_workspace, make_unseen_triples()[300 * seed :][:300])
        if is_refreshed:
            kgcover.run(released_workspace)
        update_settings(released_workspace, {"train.seed": seed})
        assert kgcover.retrain(released_workspace, fresh=bool(seed))["action"] == "retrained"


def test_first_release_warns_if_no_better_than_the_frequency_baseline(
    empty_workspace, released_workspace
):
    kgcover.add(
        empty_workspace,
        [(f"e{h}", f"p{p}", f"e{t}") for h, p, t in make_random_triples(200, 3, 4000)],
    )
    result = kgcover.run(empty_workspace)
    assert result["action"] == "trained"
    assert "This release is no better than the frequency baseline" in str(result["verdict"])
    assert "frequency baseline" not in str(kgcover.status(released_workspace)["verdict"])
