"""Training data for the reranker: features of true answers and of importance-sampled negatives."""

from typing import NamedTuple, Self

import numpy as np

from kgcover.common.arrays import BoolArray, FloatArray, IntArray, hash_columns
from kgcover.data.queries import Queries
from kgcover.scoring import features
from kgcover.scoring.features import MODEL_SCALE, text_features
from kgcover.scoring.reranker.network import QUERY_FEATURE_COUNT
from kgcover.scoring.scorer import Scorer

NEGATIVE_COUNT = 127
UNIFORM_WEIGHT = 0.2  # The mixture weight of the uniform component of the proposal.
# The fraction of anchors that are simulated as cold-start. For candidates it is a quarter of this.
COLD_START_RATE = 0.04


def _compute_proposal_components(feature_matrix: FloatArray) -> list[tuple[float, FloatArray]]:
    """Return the (mixture weight, unnormalized density [entities]) pairs of the proposal.

    Each is a heuristic for hard negatives, computed from `feature_matrix` [features, entities].
    """
    proximity = (
        feature_matrix[features.WALK_2_HOPS]
        + feature_matrix[features.WALK_3_HOPS]
        + feature_matrix[features.RULE_MAX]
    )
    proximity += 3 * (feature_matrix[features.IS_LINKED] + feature_matrix[features.IS_ANCHOR])
    model_weights = np.exp(feature_matrix[features.MODEL_LOG_PROB] * (0.8 * MODEL_SCALE))
    if len(feature_matrix) == features.GRAPH_FEATURE_COUNT:
        return [(0.55, model_weights), (0.25, proximity * proximity * proximity)]
    text_rows = feature_matrix[features.GRAPH_FEATURE_COUNT :]
    text_similarity = text_rows[: text_features.TEXT_MODEL_LOG_PROB].sum(0)
    text_model_weights = np.exp(
        text_rows[text_features.TEXT_MODEL_LOG_PROB] * (0.6 * text_features.TEXT_MODEL_SCALE)
    )
    return [
        (0.25, model_weights),
        (0.15, proximity * proximity * proximity),
        (0.35, text_model_weights),
        (0.15, text_similarity**4),
    ]


def _sample_negatives(
    feature_matrix: FloatArray, is_negative: BoolArray, offset: float
) -> tuple[IntArray, FloatArray]:
    """Draw NEGATIVE_COUNT entities in `is_negative`; return their ids and log importance weights.

    The sampling is systematic: `offset`, in [0, 1), positions an evenly spaced grid on the CDF.
    """
    entity_count = feature_matrix.shape[1]
    probs = np.full(entity_count, UNIFORM_WEIGHT / entity_count, np.float32)
    for mixture_weight, component in _compute_proposal_components(feature_matrix):
        component *= is_negative
        probs += component * (mixture_weight / (component.sum() + 1e-20))
    probs *= is_negative
    cumulative_probs = np.cumsum(probs, dtype=np.float64)
    spacing = cumulative_probs[-1] / NEGATIVE_COUNT
    negative_ids = np.searchsorted(cumulative_probs, (np.arange(NEGATIVE_COUNT) + offset) * spacing)
    return negative_ids, np.log((spacing + 1e-30) / (probs[negative_ids] + 1e-12))


def _sample_block(scorer: Scorer, block: Queries) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the query features, candidate features and log weights of a sample of `block`."""
    query_features, candidate_features, log_weights = _allocate_arrays(scorer, len(block))
    offsets = hash_columns(block.anchor_ids, block.relation_ids, block.answer_ids) / 2.0**64
    for row, (query, feature_matrix, is_negative) in enumerate(scorer.iter_features(block)):
        answer_id = block.answer_ids[row]
        is_negative[answer_id] = False
        negative_ids, negative_log_weights = _sample_negatives(
            feature_matrix, is_negative, offsets[row]
        )
        query_features[row] = query
        candidate_features[row] = feature_matrix[:, np.append(answer_id, negative_ids)].T
        log_weights[row, 1:] = negative_log_weights
    return query_features, candidate_features, log_weights


def _allocate_arrays(scorer: Scorer, query_count: int) -> list[FloatArray]:
    """Return zero-filled query features, candidate features and log weights."""
    shapes = (
        (query_count, QUERY_FEATURE_COUNT),
        (query_count, 1 + NEGATIVE_COUNT, scorer.runtime.feature_count),
        (query_count, 1 + NEGATIVE_COUNT),
    )
    return [np.zeros(shape, np.float32) for shape in shapes]


class CandidateSample(NamedTuple):
    """The true answer and NEGATIVE_COUNT sampled negatives of each query.

    Attributes:
        relation_ids: [queries].
        query_features: [queries, QUERY_FEATURE_COUNT].
        candidate_features: [queries, 1 + NEGATIVE_COUNT, features]. The answer is first.
        log_weights: [queries, 1 + NEGATIVE_COUNT]. Log importance weights. Sampling favors
            plausible candidates, and the weighted sum estimates the sum over all candidates.
    """

    relation_ids: IntArray
    query_features: FloatArray
    candidate_features: FloatArray
    log_weights: FloatArray

    @classmethod
    def from_queries(cls, scorer: Scorer, validation_queries: Queries) -> Self:
        query_features, candidate_features, log_weights = _allocate_arrays(
            scorer, len(validation_queries)
        )
        for rows, block_sample in scorer.map_query_blocks(
            _sample_block, validation_queries, "Computing features"
        ):
            query_features[rows], candidate_features[rows], log_weights[rows] = block_sample
        return cls(
            validation_queries.relation_ids.astype(np.int64),
            query_features,
            candidate_features,
            log_weights,
        )

    def select_rows(self, rows: BoolArray | IntArray | slice) -> Self:
        return type(self)(*(array[rows] for array in self))  # type: ignore[arg-type]

    def concatenate(self, other: CandidateSample) -> Self:
        return type(self)(*map(np.concatenate, zip(self, other, strict=True)))  # type: ignore[arg-type]

    def simulate_cold_start(self, entity_count: int, rng: np.random.Generator) -> None:
        """Overwrite the model features of random anchors and candidates with cold-start values.

        The validation triples of a snapshot contain no new entity, so without this the reranker
        would have no such example.
        """
        is_cold_anchor = rng.random(len(self.query_features)) < COLD_START_RATE
        is_cold_candidate = rng.random(self.log_weights.shape) < COLD_START_RATE / 4
        is_unseen = is_cold_anchor[:, None] | is_cold_candidate
        # The last two query features are the model's top log-probability and the cold-start flag.
        self.query_features[is_cold_anchor, 2:] = 0, 1
        uniform_value = 1 - np.log(entity_count) / MODEL_SCALE
        self.candidate_features[is_unseen, features.MODEL_LOG_PROB] = uniform_value
        self.candidate_features[is_unseen, features.IS_UNSEEN] = 1
        self.candidate_features[is_unseen, features.DIFFUSION_COSINE] = 0
