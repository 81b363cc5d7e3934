"""Select the fastest retrieval strategy whose answer sets stay close to the exhaustive size."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kgcover.common.arrays import BoolArray, IntArray
from kgcover.conformal.calibration_scores import CalibrationScores
from kgcover.conformal.thresholds import NO_RANK_CAP
from kgcover.data.queries import Queries
from kgcover.models.model import EmbeddingModel
from kgcover.scoring.calibration import compute_calibration_scores
from kgcover.scoring.reranker.sampling import CandidateSample
from kgcover.scoring.retrieval.distillation import fit_retrieval_weights
from kgcover.scoring.retrieval.ivf_index import IvfIndex
from kgcover.scoring.retrieval.retriever import Retriever
from kgcover.scoring.runtime import RerankerBundle
from kgcover.scoring.scorer import Scorer
from kgcover.settings import ScoreSettings

# Below these entity counts, retrieval and the IVF index save too little time.
MIN_ENTITIES_FOR_RETRIEVAL = 5000
MIN_ENTITIES_FOR_IVF = 50_000
# The base parameters of a `Retriever`. Each strategy scales the two counts.
MIN_LOG_PROB = -11.0
MIN_RETRIEVED = 768
MAX_RETRIEVED = 4096
# An IVF index is rejected if a larger fraction of the queries needs exhaustive reranking.
MAX_EXHAUSTIVE_FRACTION = 0.25
# A strategy is evaluated on this many queries times entities, within the bounds on the query count.
EVALUATION_SCORE_BUDGET = 2 * 10**8
EVALUATION_QUERY_BOUNDS = (600, 6000)
EVALUATION_COVERAGE = 0.9
MAX_SIZE_RATIO = 1.03  # The limit on the mean set size, relative to reranking every candidate.
POOL_SIZE = 200
MAX_RANKED_QUERIES = 8000


def _pool_by_difficulty(scores: CalibrationScores) -> list[IntArray]:
    """Split the query rows into pools of about POOL_SIZE, by their relation's mean score.

    One relation alone has too few queries to estimate a quantile.
    """
    relation_ids = scores.group_ids
    score_sums = np.bincount(relation_ids, scores.scores)
    relation_means = score_sums[relation_ids] / np.bincount(relation_ids)[relation_ids]
    order = np.lexsort((relation_ids, relation_means))
    return np.array_split(order, max(1, len(scores) // POOL_SIZE))


def _compute_mean_set_size(scores: CalibrationScores, pools: list[IntArray]) -> float:
    """Return the mean set size when each pool is thresholded at EVALUATION_COVERAGE."""
    sizes = [
        scores.estimate_set_sizes_at(
            rows, np.quantile(scores.scores[rows], EVALUATION_COVERAGE), NO_RANK_CAP, 0
        )
        for rows in pools
    ]
    return float(np.concatenate(sizes).mean())


def _find_exhaustive_relations(scorer: Scorer, validation_queries: Queries) -> BoolArray:
    """Return a mask [relations] of the relations for which every candidate must be reranked.

    So many of their answers rank beyond MAX_RETRIEVED // 2 that their sets would outgrow the
    retrieved candidates, and would depend too much on the retrieval score.
    """
    (scores,) = compute_calibration_scores(
        scorer, validation_queries[:MAX_RANKED_QUERIES], [ScoreSettings()], with_profiles=False
    )
    relation_count = len(scorer.runtime.is_exhaustive)
    is_low_ranked = scores.ranks > MAX_RETRIEVED // 2
    low_ranked_counts = np.bincount(scores.group_ids, is_low_ranked, relation_count)
    query_counts = np.bincount(scores.group_ids, minlength=relation_count)
    return low_ranked_counts >= np.maximum(2, (1 - EVALUATION_COVERAGE) * query_counts)


def _iter_strategies(scorer: Scorer, sample: CandidateSample) -> Iterator[RerankerBundle]:
    """Yield the scorer's bundle with each applicable retrieval strategy, fastest first."""
    bundle = scorer.reranker_bundle
    model = scorer.model
    assert bundle is not None
    retrieval_weights = fit_retrieval_weights(bundle, sample)
    is_exhaustive = np.zeros(len(retrieval_weights), bool)

    def make_retriever(size_multiplier: float) -> Retriever:
        min_retrieved = int(size_multiplier * MIN_RETRIEVED)
        max_retrieved = int(size_multiplier * MAX_RETRIEVED)
        return Retriever(
            retrieval_weights, MIN_LOG_PROB, min_retrieved, max_retrieved, is_exhaustive
        )

    if (
        scorer.entity_count >= MIN_ENTITIES_FOR_IVF
        and isinstance(model, EmbeddingModel)
        and model.is_dot_product
        and not bundle.text_index
    ):
        ivf_index = IvfIndex.from_embeddings(
            model.entity_embeddings, bundle.rules.diffusion_embeddings
        )
        # With IVF, each retrieved entity costs a random access to its vectors and edges.
        for size_multiplier in (0.5, 2):
            yield replace(bundle, retriever=make_retriever(size_multiplier), ivf_index=ivf_index)
    for size_multiplier in (1, 2, 4):
        yield replace(bundle, retriever=make_retriever(size_multiplier))


def select_retrieval_strategy(
    scorer: Scorer, validation_queries: Queries, sample: CandidateSample
) -> RerankerBundle:
    """Return the scorer's bundle with the fastest retrieval strategy that passes validation.

    A strategy passes if its mean set size is at most MAX_SIZE_RATIO times that of reranking every
    candidate. If none passes, or the graph is small, the bundle is returned unchanged.
    """
    assert scorer.reranker_bundle is not None
    if scorer.entity_count < MIN_ENTITIES_FOR_RETRIEVAL:
        return scorer.reranker_bundle
    query_count = np.clip(EVALUATION_SCORE_BUDGET // scorer.entity_count, *EVALUATION_QUERY_BOUNDS)
    queries = validation_queries[:query_count]
    (baseline_scores,) = compute_calibration_scores(scorer, queries, [ScoreSettings()])
    pools = _pool_by_difficulty(baseline_scores)
    max_set_size = MAX_SIZE_RATIO * _compute_mean_set_size(baseline_scores, pools)
    for bundle in _iter_strategies(scorer, sample):
        assert bundle.retriever is not None
        is_exhaustive = _find_exhaustive_relations(scorer.with_bundle(bundle), validation_queries)
        # With this many exhaustive queries, an IVF index saves less than dense retrieval.
        exhaustive_fraction = is_exhaustive[validation_queries.relation_ids].mean()
        if bundle.ivf_index and exhaustive_fraction > MAX_EXHAUSTIVE_FRACTION:
            continue
        bundle = replace(bundle, retriever=replace(bundle.retriever, is_exhaustive=is_exhaustive))
        (strategy_scores,) = compute_calibration_scores(
            scorer.with_bundle(bundle), queries, [ScoreSettings()]
        )
        if _compute_mean_set_size(strategy_scores, pools) <= max_set_size:
            return bundle
    return scorer.reranker_bundle
