"""Dense and IVF retrieval, compared with reranking every entity."""

import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from graphs import make_clustered_training_set, make_synthetic_graph

import kgcover
from kgcover.common import tensor_files
from kgcover.conformal.quantiles import compute_conformal_threshold
from kgcover.conformal.thresholds import NO_RANK_CAP, Threshold, Thresholds
from kgcover.data.entity_types import EntityTypes
from kgcover.data.queries import Queries
from kgcover.data.triples import Role, TripleSet
from kgcover.inference.loaded_release import _compute_block_answer_sets
from kgcover.models.training import train_model
from kgcover.scoring import graph_layout
from kgcover.scoring.answer_sets import evaluate_answers
from kgcover.scoring.calibration import compute_calibration_scores
from kgcover.scoring.reranker.sampling import CandidateSample
from kgcover.scoring.reranker.training import fit_reranker_bundle
from kgcover.scoring.retrieval import strategy_selection
from kgcover.scoring.retrieval.distillation import fit_retrieval_weights
from kgcover.scoring.retrieval.ivf_index import IvfIndex
from kgcover.scoring.retrieval.retriever import Retriever
from kgcover.scoring.scorer import Scorer
from kgcover.settings import ScoreSettings, TrainSettings

SCORE_SETTINGS = ScoreSettings()
STRATEGIES = ["dense", "ivf"]


@cache
def fit_scorer():
    """Return a scorer, its validation sample, and the queries of 1,000 held-out triples.

    A query's answers are one cluster of 30 entities.
    """
    triple_set = make_clustered_training_set(sample_count=6000)
    held_out_rows = np.flatnonzero(triple_set.role == Role.TRAINING)[-1000:]
    queries = Queries.from_triples(triple_set.triples[held_out_rows])
    triple_set = triple_set.filter_rows(~np.isin(np.arange(len(triple_set.role)), held_out_rows))
    model, _ = train_model(triple_set, TrainSettings(dimension=16, epochs=8, regularization=0.05))
    scorer = Scorer(model, triple_set, fit_reranker_bundle(model, triple_set, [])[0])
    return (
        scorer,
        CandidateSample.from_queries(scorer, triple_set.make_queries(Role.VALIDATION)),
        queries,
    )


@cache
def fit_weights():
    scorer, sample, _ = fit_scorer()
    return fit_retrieval_weights(scorer.reranker_bundle, sample)


def make_retrieval_bundle(strategy, max_retrieved):
    scorer, _, _ = fit_scorer()
    retriever = Retriever(
        fit_weights(),
        -300.0 if max_retrieved > 300 else -9.0,
        max_retrieved // 2,
        max_retrieved,
        np.zeros(6, bool),
    )
    ivf_index = IvfIndex.from_embeddings(
        scorer.model.entity_embeddings, scorer.reranker_bundle.rules.diffusion_embeddings
    )
    return replace(
        scorer.reranker_bundle,
        retriever=retriever,
        ivf_index=ivf_index if strategy == "ivf" else None,
    )


def make_edge_case_scorer(strategy, max_retrieved):
    """Return a scorer and queries with times, cold-start entities, types and inverse triples."""
    scorer, _, queries = fit_scorer()
    later_triples = [[300 + n, n % 3, 7 * n] for n in range(20)]
    triple_set = TripleSet.from_roles(
        {Role.TRAINING: scorer.triple_set.triples, Role.UNASSIGNED: np.array(later_triples)}, 320, 3
    )
    time = np.append(np.zeros(len(scorer.triple_set.triples)), np.arange(20) // 5 + 1)
    time = time.astype(np.int32)
    is_masked = np.arange(len(time)) % 17 == 0
    inverse_predicates = np.array([[0, 0]], np.int32)
    triple_set = replace(
        triple_set,
        time=time,
        is_masked=is_masked & (time == 0),
        inverse_predicates=inverse_predicates,
    )
    triple_set = replace(triple_set, is_cold_start=np.arange(320) >= 310, cold_start_degree=1)
    types = EntityTypes((np.arange(320) % 7 == 0).astype(np.int32), np.ones((6, 2), bool))
    types.is_allowed[::2, 1] = False
    queries = replace(queries[::10], time=np.arange(200, dtype=np.int32) % 5)
    queries = replace(
        queries, anchor_ids=np.where(queries.time == 4, 312, queries.anchor_ids).astype(np.int32)
    )
    bundle = make_retrieval_bundle(strategy, max_retrieved) if strategy else scorer.reranker_bundle
    return Scorer(scorer.model, triple_set, bundle, types), queries


def avoid_ties(threshold, scores):
    """Raise `threshold` until no score is so close that rounding could decide the comparison."""
    while (np.abs(scores - threshold) < 2e-5).any():
        threshold += 1e-4
    return threshold


def make_thresholds(relation_thresholds, **overrides):
    return replace(
        Thresholds.from_list(relation_thresholds, np.arange(6), np.ones(6, bool)), **overrides
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_retrieving_all_candidates_equals_exhaustive_reranking(strategy):
    exhaustive_scorer, queries = make_edge_case_scorer(None, 0)
    retrieval_scorer, _ = make_edge_case_scorer(strategy, 2000)
    assert np.allclose(
        retrieval_scorer.compute_logits(queries),
        exhaustive_scorer.compute_logits(queries),
        atol=1e-3,
    )


def test_only_retrieved_candidates_get_reranker_scores():
    exhaustive_scorer, queries = make_edge_case_scorer(None, 0)
    retrieval_scorer, _ = make_edge_case_scorer("dense", 20)
    reranker = exhaustive_scorer.reranker_bundle.reranker
    # The retrieved candidates do not depend on the reranker. Comparing under two rerankers rules
    # out the other candidates whose retrieval score is close to the reranker's by chance.
    is_reranked = True
    for variant in (reranker, replace(reranker, linear_weights=-reranker.linear_weights)):
        expected, actual = (
            scorer.with_bundle(replace(scorer.reranker_bundle, reranker=variant)).compute_logits(
                queries
            )
            for scorer in (exhaustive_scorer, retrieval_scorer)
        )
        assert np.array_equal(np.isinf(expected), np.isinf(actual))
        is_reranked &= np.isfinite(expected) & np.isclose(actual, expected, rtol=0, atol=1e-4)
    reranked_counts = is_reranked.sum(1)
    assert 10 <= np.median(reranked_counts) <= reranked_counts.max() <= 20


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_exhaustive_and_retrieval_relations_share_a_block(strategy):
    exhaustive_scorer, queries = make_edge_case_scorer(None, 0)
    retrieval_scorer, _ = make_edge_case_scorer(strategy, 20)
    retriever = replace(retrieval_scorer.reranker_bundle.retriever, is_exhaustive=np.arange(6) == 1)
    mixed_scorer = retrieval_scorer.with_bundle(
        replace(retrieval_scorer.reranker_bundle, retriever=retriever)
    )
    is_exhaustive = queries.relation_ids == 1
    logits = mixed_scorer.compute_logits(queries)
    assert np.allclose(
        logits[is_exhaustive], exhaustive_scorer.compute_logits(queries)[is_exhaustive], atol=1e-3
    )
    assert np.allclose(
        logits[~is_exhaustive], retrieval_scorer.compute_logits(queries)[~is_exhaustive], atol=1e-3
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_sets_ranks_and_sizes_match_brute_force_beyond_retrieved_candidates(strategy):
    scorer, queries = make_edge_case_scorer(strategy, 20)
    logits = scorer.compute_logits(queries).astype(np.float64)
    scores = np.logaddexp.reduce(logits, 1, keepdims=True) - logits
    ranks = (logits[:, None, :] >= logits[:, :, None]).sum(2)
    relation_thresholds = [
        Threshold(avoid_ties(3.5, scores)),
        Threshold(avoid_ties(5.0, scores)),
        Threshold(avoid_ties(7.0, scores), rank_cap=40),
        Threshold(avoid_ties(1.0, scores), rank_floor=60),
        Threshold(np.inf),
        Threshold(avoid_ties(9.0, scores)),
    ]
    max_anchor_score = avoid_ties(6.5, scores)
    max_answer_score = avoid_ties(8.0, scores)
    thresholds = make_thresholds(
        relation_thresholds,
        cold_start_anchor_scores=np.full(6, max_anchor_score),
        cold_start_answer_scores=np.full(6, max_answer_score),
    )
    is_in_set = thresholds.is_in_set(queries.relation_ids[:, None], scores, ranks)
    is_in_set |= scorer.is_cold_start & (scores <= max_answer_score)
    is_in_set |= (queries.anchor_ids == 312)[:, None] & (scores <= max_anchor_score)
    symmetric_triples = scorer.triple_set.triples[scorer.triple_set.triples[:, 1] == 0]
    for row in np.flatnonzero(queries.relation_ids < 2):
        anchor_column = 2 * (1 - queries.relation_ids[row])
        implied_ids = symmetric_triples[
            symmetric_triples[:, anchor_column] == queries.anchor_ids[row], 2 - anchor_column
        ]
        is_in_set[row, implied_ids] = True
    is_in_set &= logits > -np.inf
    assert (is_in_set.sum(1) > 20).mean() > 0.5

    answer_sets = _compute_block_answer_sets(thresholds, SCORE_SETTINGS, scorer, queries)
    assert [sorted(ids) for ids, _, _ in answer_sets] == [
        row.nonzero()[0].tolist() for row in is_in_set
    ]
    outcomes = evaluate_answers(thresholds, SCORE_SETTINGS, scorer, queries)
    answer_index = (range(200), queries.answer_ids)
    is_candidate = logits[answer_index] > -np.inf
    assert np.array_equal(outcomes[:, 0], is_in_set[answer_index])
    assert np.array_equal(outcomes[:, 2], is_in_set.sum(1))
    assert np.array_equal(outcomes[:, 3], ranks[answer_index] * is_candidate)
    (calibration_scores,) = compute_calibration_scores(
        scorer, queries[is_candidate], [SCORE_SETTINGS]
    )
    assert np.allclose(calibration_scores.scores, scores[answer_index][is_candidate], atol=1e-4)
    assert np.allclose(
        calibration_scores.profiles[:, :25], np.sort(scores[is_candidate])[:, :25], atol=1e-4
    )
    assert np.array_equal(
        calibration_scores.candidate_counts, np.isfinite(logits[is_candidate]).sum(1)
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_later_triples_do_not_change_retrieval_logits(strategy):
    scorer, queries = make_edge_case_scorer(strategy, 20)
    earlier_scorer = Scorer(
        scorer.model,
        scorer.triple_set.filter_rows(scorer.triple_set.time <= 1),
        scorer.reranker_bundle,
        scorer.entity_types,
    )
    queries = queries[queries.time <= 1]
    assert np.array_equal(scorer.compute_logits(queries), earlier_scorer.compute_logits(queries))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_coverage_holds_when_sets_exceed_max_retrieved(strategy):
    """As a control, the same thresholds undercover with a rank cap of `max_retrieved`."""
    exhaustive_scorer, _, queries = fit_scorer()
    scorer = exhaustive_scorer.with_bundle(make_retrieval_bundle(strategy, 10))
    calibration = queries[::2]
    test = queries[1::2]
    (scores,) = compute_calibration_scores(scorer, calibration, [SCORE_SETTINGS])
    threshold = compute_conformal_threshold(scores.scores, 0.9)

    def compute_coverage(rank_cap):
        thresholds = make_thresholds([Threshold(threshold, rank_cap)] * 6)
        return evaluate_answers(thresholds, SCORE_SETTINGS, scorer, test)[:, 0].mean()

    assert 0.87 < compute_coverage(NO_RANK_CAP) < 0.95
    assert compute_coverage(10) < 0.6


def test_strategy_that_enlarges_sets_is_rejected(monkeypatch):
    scorer, sample, queries = fit_scorer()

    def select_retriever():
        return strategy_selection.select_retrieval_strategy(scorer, queries, sample).retriever

    monkeypatch.setattr(strategy_selection, "MIN_ENTITIES_FOR_RETRIEVAL", 0)
    monkeypatch.setattr(strategy_selection, "MIN_RETRIEVED", 100)
    monkeypatch.setattr(strategy_selection, "MAX_RETRIEVED", 200)
    assert select_retriever().max_retrieved == 200
    negated_weights = -fit_weights()
    monkeypatch.setattr(strategy_selection, "fit_retrieval_weights", lambda *_: negated_weights)
    monkeypatch.setattr(strategy_selection, "MIN_RETRIEVED", 5)
    monkeypatch.setattr(strategy_selection, "MAX_RETRIEVED", 10)
    assert select_retriever().is_exhaustive.all()
    monkeypatch.setattr(
        strategy_selection, "_find_exhaustive_relations", lambda *_: np.zeros(6, bool)
    )
    assert select_retriever() is None


def test_ivf_release_is_memory_mapped_and_survives_directory_removal(empty_workspace, monkeypatch):
    monkeypatch.setattr(graph_layout, "MIN_TRIPLES_TO_STORE", 0)
    monkeypatch.setattr(tensor_files, "MIN_MMAP_BYTES", 0)
    for name, value in {
        "MIN_ENTITIES_FOR_RETRIEVAL": 0,
        "MIN_ENTITIES_FOR_IVF": 0,
        "MIN_RETRIEVED": 80,
        "MAX_RETRIEVED": 240,
    }.items():
        monkeypatch.setattr(strategy_selection, name, value)
    graph = make_synthetic_graph()
    kgcover.add(empty_workspace, graph.initial_triples)
    kgcover.run(empty_workspace)
    kgcover.add(empty_workspace, graph.stable_triples)
    assert kgcover.monitor(empty_workspace)["alarms"] == []
    with monkeypatch.context() as patch:
        patch.setattr(graph_layout.GraphLayout, "from_triples", None)
        predictor = kgcover.load(empty_workspace)
    assert predictor.loaded_release.scorer.reranker_bundle.ivf_index is not None
    assert not predictor.loaded_release.scorer.adjacency.neighbor_ids.flags.owndata
    shutil.rmtree(empty_workspace.releases.directory)
    responses = predictor.ask_many(
        [(head, predicate, "?") for head, predicate, _ in graph.stable_triples]
    )
    covered = [
        tail in {answer["entity"] for answer in response["answers"]}
        for (*_, tail), response in zip(graph.stable_triples, responses, strict=True)
    ]
    assert np.mean(covered) > 0.83
    ledger_rows = empty_workspace.ledger.read_rows([]).filter(direction="tail")
    assert sum(covered) == ledger_rows["covered"].sum()
    assert len(predictor.propose(5)) == 5
