"""Adoption of a PyKEEN model that the user has trained."""

import numpy as np
import pytest
import torch
from graphs import compute_file_checksums, make_synthetic_graph
from pykeen.models import model_resolver
from pykeen.triples import TriplesFactory

import kgcover
from kgcover.workspace.scaffold import update_settings

GRAPH = make_synthetic_graph()


def make_pykeen_model(name, has_inverses=False, **options):
    factory = TriplesFactory.from_labeled_triples(
        np.array(GRAPH.initial_triples), create_inverse_triples=has_inverses
    )
    model = model_resolver.make(
        name, triples_factory=factory, embedding_dim=8, random_seed=0, **options
    )
    return model, factory


@pytest.mark.parametrize(
    ("name", "has_inverses"),
    [("complex", True), ("rotate", False), ("rescal", False), ("transe", False), ("transh", False)],
)
def test_adopted_model_keeps_its_ranking(empty_workspace, name, has_inverses):
    model, factory = make_pykeen_model(name, has_inverses)
    update_settings(empty_workspace, {"score.name": "softmax"})
    held_out = [*GRAPH.stable_triples, ("AAA", "treats", "e1")]
    assert kgcover.adopt(empty_workspace, model, factory, held_out)["action"] == "trained"
    result = kgcover.load(empty_workspace).ask(tail="e7", predicate="causes")
    query = torch.tensor([[factory.relation_to_id["causes"], factory.entity_to_id["e7"]]])
    ranked_ids = model.predict_h(query)[0].argsort(descending=True).tolist()
    ranked_labels = [factory.entity_id_to_label[entity_id] for entity_id in ranked_ids]
    expected_labels = [label for label in ranked_labels if label not in result["known"]]
    assert [answer["entity"] for answer in result["answers"][:5]] == expected_labels[:5]
    assert result["guarantee"] == "own"
    kgcover.add(empty_workspace, GRAPH.drift_triples)
    assert kgcover.recalibrate(empty_workspace)["action"] == "recalibrated"


def test_leaked_triples_and_missing_model_options_are_rejected(empty_workspace):
    checksums_before = compute_file_checksums(empty_workspace.root)
    with pytest.raises(
        kgcover.InputError, match="3 held-out triples are among the model's training"
    ):
        kgcover.adopt(
            empty_workspace,
            *make_pykeen_model("complex"),
            GRAPH.stable_triples + GRAPH.initial_triples[:3],
        )
    with pytest.raises(kgcover.InputError, match="model_options"):
        kgcover.adopt(
            empty_workspace,
            *make_pykeen_model("transh", scoring_fct_norm=1),
            GRAPH.stable_triples,
        )
    assert compute_file_checksums(empty_workspace.root) == checksums_before


def test_saved_labels_are_loaded_as_strings(empty_workspace, run_cli, write_file, tmp_path):
    numeric_triples = [
        (head[1:].zfill(3), predicate.replace("treats", "NA"), tail[1:].zfill(3))
        for head, predicate, tail in GRAPH.initial_triples
    ]
    factory = TriplesFactory.from_labeled_triples(np.array(numeric_triples[200:]))
    factory.to_path_binary(tmp_path / "training_triples")
    model = model_resolver.make("distmult", triples_factory=factory, embedding_dim=8, random_seed=0)
    torch.save(model, tmp_path / "trained_model.pkl")
    coerced_factory = TriplesFactory.from_path_binary(tmp_path / "training_triples")
    with pytest.raises(kgcover.InputError, match="non-string labels"):
        kgcover.adopt(empty_workspace, model, coerced_factory, numeric_triples[:200])
    run_cli(
        "adopt",
        tmp_path,
        "--held-out",
        write_file(numeric_triples[:200]),
        "--trust-pickle",
        "-w",
        empty_workspace,
    )
    assert kgcover.load(empty_workspace).ask(head="007", predicate="NA")["head"] == "007"


def test_loading_a_pickle_requires_trust_pickle(empty_workspace, run_cli, write_file, tmp_path):
    model, factory = make_pykeen_model("distmult")
    factory.to_path_binary(tmp_path / "training_triples")
    torch.save(model, tmp_path / "trained_model.pkl")
    arguments = (
        "adopt",
        tmp_path,
        "--held-out",
        write_file(GRAPH.stable_triples),
        "-w",
        empty_workspace,
    )
    assert "--trust-pickle" in run_cli(*arguments, status=2)
    assert run_cli(*arguments, "--trust-pickle", "--json")["action"] == "trained"
    kgcover.add(empty_workspace, GRAPH.drift_triples)
    assert kgcover.retrain(empty_workspace)["action"] == "retrained"
