"""Graph features and logits: leakage, and agreement with dense reference implementations."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import make_clustered_training_set, make_random_triples

from kgcover import KgcoverError
from kgcover.conformal.thresholds import Threshold, Thresholds
from kgcover.data.queries import Queries
from kgcover.data.triples import Role, TripleSet
from kgcover.models.model import EmbeddingModel
from kgcover.models.training import train_model
from kgcover.scoring import features
from kgcover.scoring.answer_sets import evaluate_answers
from kgcover.scoring.calibration import compute_calibration_scores
from kgcover.scoring.features.mining import MinedRules, hash_path
from kgcover.scoring.features.random_walks import MAX_HOPS
from kgcover.scoring.reranker.network import Reranker
from kgcover.scoring.reranker.training import fit_reranker_bundle
from kgcover.scoring.runtime import RerankerBundle
from kgcover.scoring.scorer import Scorer
from kgcover.settings import ScoreSettings, TrainSettings

rng = np.random.default_rng(0)


def make_random_model(entity_count, predicate_count):
    return EmbeddingModel(
        "complex",
        {},
        *(rng.standard_normal((n, 8), "f4") for n in (entity_count, 2 * predicate_count)),
    )


def make_random_bundle(triple_set):
    weights = vars(Reranker.make_identity(2 * triple_set.predicate_count)).values()
    return RerankerBundle(
        MinedRules.from_triples(triple_set),
        Reranker(*(rng.standard_normal(array.shape, "f4") for array in weights)),
    )


def make_timed_triple_set():
    ids = make_random_triples(40, 3, 700)
    triple_set = TripleSet.from_roles({Role.TRAINING: ids[:300], Role.UNASSIGNED: ids[300:]}, 40, 3)
    time = (np.arange(len(ids)) // 100 + 1).astype(np.int32)
    return replace(triple_set, time=time, visible_until=time - 1, is_masked=time < 0)


def test_later_triples_do_not_change_logits():
    triple_set = make_timed_triple_set()
    model = make_random_model(40, 3)
    bundle = make_random_bundle(triple_set)
    queries = Queries.from_triples(triple_set.triples[triple_set.time == 5], 4)
    served_logits = Scorer(
        model, triple_set.filter_rows(triple_set.time <= 4), bundle
    ).compute_logits(queries)
    assert np.array_equal(Scorer(model, triple_set, bundle).compute_logits(queries), served_logits)
    leaked_logits = Scorer(model, triple_set, bundle).compute_logits(
        replace(queries, time=queries.time + 1)
    )
    assert not np.allclose(leaked_logits, served_logits)


def test_rounding_does_not_exclude_an_answer_that_ties_with_its_threshold():
    triple_set = make_clustered_training_set()
    settings = ScoreSettings()
    scorer = Scorer(make_random_model(300, 3), triple_set, make_random_bundle(triple_set))
    queries = triple_set.make_queries(Role.VALIDATION)[:100]
    (calibration,) = compute_calibration_scores(scorer, queries, [settings])
    covered = []
    covered_without_tolerance = []
    for index, score in enumerate(calibration.scores):
        # Calibration scored the queries as one block. Here each is served alone, and the threshold
        # is one float32 rounding step lower, as another processor may have computed it.
        threshold = Threshold(score - np.spacing(np.float32(score)))
        thresholds = Thresholds.from_list([threshold] * 6, np.arange(6), np.ones(6, bool))
        arguments = settings, scorer, queries[[index]]
        covered.append(evaluate_answers(thresholds.copy_with_tolerance(settings), *arguments)[0, 0])
        covered_without_tolerance.append(evaluate_answers(thresholds, *arguments)[0, 0])
    assert all(covered)
    assert not all(covered_without_tolerance)


def test_masked_triples_do_not_change_logits():
    triple_set = make_clustered_training_set()
    model = make_random_model(300, 3)
    bundle = make_random_bundle(triple_set)
    validation_triples = triple_set.get_triples(Role.VALIDATION)
    # The queries use predicate 0 and the masked triples do not, so both graphs filter alike.
    triple_set = triple_set.filter_rows(~triple_set.is_masked | (triple_set.triples[:, 1] > 0))
    queries = Queries.from_triples(validation_triples * [1, 0, 1])
    expected_logits = Scorer(
        model, triple_set.filter_rows(~triple_set.is_masked), bundle
    ).compute_logits(queries)
    assert np.array_equal(
        Scorer(model, triple_set, bundle).compute_logits(queries), expected_logits
    )
    unmasked = replace(triple_set, is_masked=np.zeros_like(triple_set.is_masked))
    assert not np.allclose(Scorer(model, unmasked, bundle).compute_logits(queries), expected_logits)


def test_features_and_logits_match_dense_reference():
    triple_set = make_timed_triple_set()
    bundle = make_random_bundle(triple_set)
    scorer = Scorer(make_random_model(40, 3), triple_set, bundle)
    edges = Queries.from_triples(triple_set.triples)
    adjacency = np.zeros((6, 40, 40))
    adjacency[edges.relation_ids, edges.anchor_ids, edges.answer_ids] = 1
    transition = adjacency.sum(0) / adjacency.sum((0, 2))[:, None]
    queries = edges[[5]]
    anchor = queries.anchor_ids[0]
    relation = queries.relation_ids[0]
    query_features, feature_matrix, _ = next(scorer.iter_features(queries))
    is_not_anchor = np.arange(40) != anchor
    path_confidences = bundle.rules.build_path_table(relation)
    two_hop_mass = (transition @ transition)[anchor] * is_not_anchor
    rule_sums = sum(
        path_confidences[hash_path(a, b)] * (adjacency[a] @ adjacency[b])[anchor]
        for a in range(6)
        for b in range(6)
    )
    expected = {
        features.ANSWER_COUNT: adjacency[relation].sum(0),
        features.DEGREE: adjacency.sum((0, 1)),
        features.WALK_2_HOPS: 1e5 * two_hop_mass,
        features.WALK_3_HOPS: 1e5 * two_hop_mass @ transition,
        features.PEER_ANSWER_MASS: 1e5 * two_hop_mass @ adjacency[relation],
        features.RULE_SUM: 200 * rule_sums * is_not_anchor,
    }
    for row, values in expected.items():
        compressed = np.log2(1 + values) / 8
        assert np.allclose(feature_matrix[row], compressed, atol=0.011), features.FEATURE_NAMES[row]
    reranker = bundle.reranker
    bias = reranker.hidden_bias[relation] + query_features @ reranker.query_to_bias
    linear_weights = reranker.linear_weights[relation] + query_features @ reranker.query_to_linear
    hidden = np.maximum(reranker.hidden_weights @ feature_matrix + bias[:, None], 0)
    expected_logits = linear_weights @ feature_matrix + reranker.output_weights[relation] @ hidden
    logits = scorer.compute_logits(queries)[0]
    is_filtered = (adjacency[relation, anchor] > 0) & (np.arange(40) != queries.answer_ids[0])
    assert np.array_equal(np.isinf(logits), is_filtered)
    assert np.allclose(logits[~is_filtered], expected_logits[~is_filtered], atol=1e-3)


def test_logits_are_independent_of_block_composition():
    triple_set = make_timed_triple_set()
    scorer = Scorer(make_random_model(40, 3), triple_set, make_random_bundle(triple_set))
    queries = Queries.from_triples(triple_set.triples[:20])
    block_logits = scorer.compute_logits(queries)
    for row in [*range(40)] * 2:
        assert np.allclose(scorer.compute_logits(queries[[row]])[0], block_logits[row], atol=1e-3)


def test_reranker_learns_path_rule_with_random_embeddings():
    people = np.arange(600)
    city = 600 + people % 100
    country = 700 + people % 20
    born_in, located_in, citizen_of = (
        np.column_stack([h, h * 0 + p, t])
        for p, (h, t) in enumerate([(people, city), (city[:100], country[:100]), (people, country)])
    )
    triple_set = TripleSet.from_roles(
        {
            Role.TRAINING: np.vstack([born_in, located_in, citizen_of[:300]]),
            Role.VALIDATION: citizen_of[300:500],
        },
        720,
        3,
    )
    model = make_random_model(720, 3)
    queries = Queries.from_triples(citizen_of[500:])[:100]

    def compute_hits_at_1(bundle):
        scorer = Scorer(model, triple_set, bundle)
        (scores,) = compute_calibration_scores(scorer, queries, [ScoreSettings()])
        return np.mean(scores.ranks == 1)

    assert compute_hits_at_1(fit_reranker_bundle(model, triple_set, [])[0]) > 0.95
    path_families = ["rules", "proximity", "peers", "region"]
    assert compute_hits_at_1(fit_reranker_bundle(model, triple_set, path_families)[0]) < 0.4
    assert compute_hits_at_1(None) < 0.1


def test_diffusion_cosine_reflects_distance_beyond_max_hops():
    """The graph is a cycle of 2,000 entities, plus one entity without triples."""
    cycle = np.array([[entity, 0, (entity + 1) % 2000] for entity in range(2000)])
    rules = MinedRules.from_triples(TripleSet.from_roles({Role.TRAINING: cycle}, 2001, 1))
    cosines = rules.compute_diffusion_cosines(np.arange(2002))
    ids = np.arange(2000)
    near, far = (cosines[ids, (ids + steps) % 2000] for steps in (MAX_HOPS + 3, 1000))
    assert near.mean() > 0.5
    assert abs(far.mean()) < 0.05
    assert not cosines[2000:].any()
    assert not cosines[:, 2000].any()


def test_reranker_is_identity_with_few_validation_triples():
    triple_set = make_clustered_training_set()
    triple_set = triple_set.filter_rows(
        np.arange(len(triple_set.role)) < len(triple_set.get_triples(Role.TRAINING)) + 10
    )
    model, _ = train_model(triple_set, TrainSettings(dimension=8, epochs=2))
    fitted_bundle = fit_reranker_bundle(model, triple_set, [])[0]
    queries = triple_set.make_queries(Role.VALIDATION)
    reranked, baseline = (
        compute_calibration_scores(Scorer(model, triple_set, bundle), queries, [ScoreSettings()])[0]
        for bundle in (fitted_bundle, None)
    )
    assert np.allclose(reranked.scores, baseline.scores, atol=1e-4)


def test_nan_embedding_raises_error():
    triple_set = make_timed_triple_set()
    model = make_random_model(40, 3)
    model.entity_embeddings[39, 0] = np.nan
    with pytest.raises(KgcoverError, match="NaN"):
        Scorer(model, triple_set, None).compute_logits(Queries.from_triples(np.array([[0, 0, 1]])))
