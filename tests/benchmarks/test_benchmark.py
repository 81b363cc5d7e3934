from copy import deepcopy
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest
from graphs import make_synthetic_graph, write_triples

from kgcover.benchmarks import pykeen_timing
from kgcover.benchmarks.datasets import load_dataset
from kgcover.data.queries import AnswerIndex, Queries
from kgcover.data.triples import Role
from kgcover.models import training
from kgcover.models.evaluation import compute_filtered_mrr
from kgcover.models.pykeen_adapter import to_embedding_model
from kgcover.models.serialization import load_model
from kgcover.scoring.reranker import training as reranker_training
from kgcover.settings import TrainSettings

SMALL_MODEL_OPTIONS = ("-S", "train.epochs=6", "-S", "train.dimension=16")


def compute_split_mrr(model, dataset, role):
    known_answers = AnswerIndex(np.vstack(list(dataset.triples_by_role.values())))
    queries = Queries.from_triples(dataset.triples_by_role[role])
    return compute_filtered_mrr(model, queries, known_answers, dataset.entity_count)


def test_benchmark_compares_all_methods_and_caches_model_and_reranker(
    run_cli, tmp_path, monkeypatch
):
    triples = make_synthetic_graph().initial_triples
    write_triples(tmp_path / "train.txt", triples[1200:])
    write_triples(tmp_path / "valid.txt", triples[:400])
    write_triples(tmp_path / "test.txt", [*triples[400:1200], ("x", "treats", "e1")])
    options = ("--halvings", 10, "--output", tmp_path / "out", "--json", *SMALL_MODEL_OPTIONS)
    result = run_cli("benchmark", tmp_path, *options)
    assert result["left_out"] == 1
    assert len(result["rows"]) == 6 * 6 + 2 * 5
    assert len(result["targets"]) == (6 + 2) * 4
    assert result["rows"][7]["method"] == "CondKGCP: no merging"
    assert all(0.87 < row["coverage"] < 0.94 for row in result["rows"])
    assert "Mean set size against CovGap" in Path(result["page"]).read_text()

    (model_path,) = (tmp_path / "out/models").glob("*-model-*")
    expected_mrr = compute_split_mrr(load_model(model_path), load_dataset(str(tmp_path)), Role.TEST)
    assert result["mrr"]["embeddings"] == pytest.approx(expected_mrr, abs=1e-4)

    monkeypatch.setattr(training, "train_model", None)
    monkeypatch.setattr(reranker_training, "fit_reranker_bundle", None)
    cached_result = run_cli("benchmark", tmp_path, *options, "--scores", "softmax,graph")
    assert cached_result["rows"] == result["rows"][:11] + result["rows"][-11:]


def test_pykeen_datasets_are_resolved_by_name(run_cli):
    assert load_dataset("UMLS").entity_count == 135
    assert "Did you mean 'yago310'" in run_cli("benchmark", "yago31", status=2)


def test_replay_recovers_from_drift_under_every_policy_except_frozen(run_cli, write_file, tmp_path):
    graph = make_synthetic_graph()
    first_date = date(2024, 1, 1)
    rows = [
        (*triple, str(first_date - timedelta(index % 50)))
        for index, triple in enumerate(graph.initial_triples)
    ]
    weekly_batches = (graph.stable_triples, graph.drift_triples, graph.post_drift_triples)
    for week, triples in enumerate(weekly_batches, 1):
        rows += [(*triple, str(first_date + timedelta(weeks=week))) for triple in triples]
    path = write_file(rows)
    options = ("--start", "2024-01-02", "--every", "1w", "--output", tmp_path, "--json")
    result = run_cli("replay", path, *options, *SMALL_MODEL_OPTIONS)
    final_coverages = {step["policy"]: step["coverage"] for step in result["steps"]}
    assert final_coverages.pop("frozen") < 0.2
    assert min(final_coverages.values()) > 0.8
    retraining_counts = {row["policy"]: row["retrainings"] for row in result["policies"]}
    assert (retraining_counts["recalibrate"], retraining_counts["retrain"]) == (0, 3)
    assert "must lie within" in run_cli("replay", path, "--start", "2030-01-01", status=2)


def test_speed_benchmark_trains_and_evaluates_each_trainer(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(pykeen_timing, "PYKEEN_TIME_FACTOR", 1)
    monkeypatch.setattr(pykeen_timing, "MIN_TIMING_SECONDS", 0)
    build_module = pykeen_timing.build_pykeen_module
    modules_with_initial_models = []

    def build_and_record_module(*arguments):
        module = build_module(*arguments)
        modules_with_initial_models.append((module, deepcopy(to_embedding_model(module))))
        return module

    monkeypatch.setattr(pykeen_timing, "build_pykeen_module", build_and_record_module)
    options = ("--parts", "scoring,training", "--mrr", 0.1, "--output", tmp_path, "--json")
    result = run_cli("speed", "UMLS", *options)
    assert len({row["model"] for row in result["scoring"]}) == 6

    dataset = load_dataset("UMLS")
    kgcover_row, *pykeen_rows = result["training"]
    assert kgcover_row["validation_mrr"] >= 0.1
    epoch_count = int(kgcover_row["trainer"].split()[1])
    model, _ = training.train_model(dataset.training_set, TrainSettings(epochs=epoch_count))
    expected_mrr = compute_split_mrr(model, dataset, Role.VALIDATION)
    assert kgcover_row["validation_mrr"] == pytest.approx(expected_mrr)

    # Each PyKEEN row reports its own model, after at least one optimizer step.
    assert len(pykeen_rows) == 3
    for row, (module, initial_model) in zip(pykeen_rows, modules_with_initial_models, strict=True):
        model = to_embedding_model(module)
        assert not np.allclose(model.entity_embeddings, initial_model.entity_embeddings)
        expected_mrr = compute_split_mrr(model, dataset, Role.VALIDATION)
        assert row["validation_mrr"] == pytest.approx(expected_mrr)
    assert "not one of" in run_cli("speed", "UMLS", "--parts", "all", status=2)
