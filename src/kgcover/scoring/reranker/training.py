"""Fit the reranker on validation triples, and decide by ablation whether to use text."""

import logging
from dataclasses import replace

import numpy as np
import polars as pl
import torch
from torch import Tensor

from kgcover.common.arrays import BoolArray, FloatArray, hash_columns
from kgcover.data.queries import Queries
from kgcover.data.triples import Role, TripleSet
from kgcover.errors import InputError
from kgcover.models.descent import minimize_with_adam
from kgcover.models.model import Model
from kgcover.models.text.entity_texts import has_text
from kgcover.models.text.model import TextModel
from kgcover.models.text.training import train_text_model
from kgcover.scoring import features
from kgcover.scoring.features import text_features
from kgcover.scoring.features.mining import MinedRules
from kgcover.scoring.reranker.network import Reranker
from kgcover.scoring.reranker.sampling import CandidateSample
from kgcover.scoring.reranker.trainable import TrainableReranker
from kgcover.scoring.retrieval.strategy_selection import select_retrieval_strategy
from kgcover.scoring.runtime import RerankerBundle
from kgcover.scoring.scorer import Scorer

logger = logging.getLogger(__name__)

MIN_QUERIES = 60
MAX_QUERIES = 40_000
MAX_SCORES = 3 * 10**9  # The limit on queries times entities.
BATCH_SIZE = 256
EPOCHS = 20
MIN_STEPS = 400
LEARNING_RATE = 0.04
MAX_TEXT_ABLATION_QUERIES = 12_000
MIN_Z_SCORE = 2.0  # Text features must lower the holdout loss by this many standard errors.


def build_feature_mask(excluded_families: list[str]) -> BoolArray:
    """Return a mask [GRAPH_FEATURE_COUNT] of the features not in `excluded_families`.

    Raises:
        InputError: If a family is unknown, or is `model`.
    """
    families = [family for family in features.FEATURE_FAMILIES if family != "model"]
    if unknown := [family for family in excluded_families if family not in families]:
        raise InputError(
            f"score.without: feature family {unknown[0]!r} is not one of {', '.join(families)}."
        )
    excluded_names = [
        name for family in excluded_families for name in features.FEATURE_FAMILIES[family]
    ]
    return ~np.isin(features.FEATURE_NAMES, excluded_names)


def _train_network(
    network: TrainableReranker, sample: CandidateSample, rng: np.random.Generator
) -> None:
    """Update the parameters of `network` by minibatch gradient descent on `sample`."""
    query_count = len(sample.relation_ids)
    batch_size = min(BATCH_SIZE, query_count // 4)

    def compute_batch_gradients() -> list[Tensor]:
        batch = sample.select_rows(rng.choice(query_count, batch_size, replace=False))
        return [torch.from_numpy(network.compute_gradient(batch, penalty_weight=1 / query_count))]

    step_count = max(MIN_STEPS, EPOCHS * query_count // BATCH_SIZE)
    minimize_with_adam(
        network.parameters,
        compute_batch_gradients,
        step_count,
        LEARNING_RATE,
        "Fitting the reranker",
    )


def _fit_and_validate(
    training: TripleSet,
    fit_sample: CandidateSample,
    holdout_sample: CandidateSample,
    feature_mask: BoolArray,
) -> tuple[Reranker, FloatArray]:
    """Fit a reranker on `fit_sample`, and return it with its losses on `holdout_sample`.

    If fitting does not lower the mean holdout loss, return the identity reranker and its losses.
    Modifies `fit_sample` through `simulate_cold_start`.
    """
    relation_count = 2 * training.predicate_count
    rng = np.random.default_rng(0)
    fit_sample.simulate_cold_start(training.entity_count, rng)
    # A feature that is constant in the sample, such as recency in a snapshot, gets no weight.
    candidate_features = fit_sample.candidate_features
    is_varying = candidate_features.max(0).max(0) > candidate_features.min(0).min(0)
    network = TrainableReranker(relation_count, feature_mask & is_varying)
    initial_losses = network.compute_losses(holdout_sample)
    _train_network(network, fit_sample, rng)
    final_losses = network.compute_losses(holdout_sample)
    if final_losses.mean() < initial_losses.mean():
        return network.to_reranker(), final_losses
    return Reranker.make_identity(relation_count), initial_losses


def _fit_reranker(
    training: TripleSet, sample: CandidateSample, feature_mask: BoolArray
) -> Reranker:
    """Fit a reranker on `sample`, holding out a fifth of its queries, 1,000 at most."""
    holdout_count = min(len(sample.relation_ids) // 5, 1000)
    holdout_sample = sample.select_rows(slice(holdout_count))
    fit_sample = sample.select_rows(slice(holdout_count, None))
    reranker, _ = _fit_and_validate(training, fit_sample, holdout_sample, feature_mask)
    return reranker


def _is_text_beneficial(
    training: TripleSet,
    validation_queries: Queries,
    sample: CandidateSample,
    feature_mask: BoolArray,
) -> bool:
    """Return whether text features lower the holdout loss by over MIN_Z_SCORE standard errors.

    Rerankers with and without text are fitted on half the entity pairs and compared on the rest.
    """
    pair_hashes = hash_columns(
        np.minimum(validation_queries.anchor_ids, validation_queries.answer_ids),
        np.maximum(validation_queries.anchor_ids, validation_queries.answer_ids),
    )
    is_holdout = pair_hashes % np.uint64(2) == 0
    if min(is_holdout.sum(), (~is_holdout).sum()) < MIN_QUERIES // 2:
        return False

    def compute_holdout_losses(mask: BoolArray) -> FloatArray:
        fit_sample = sample.select_rows(~is_holdout)
        _, losses = _fit_and_validate(training, fit_sample, sample.select_rows(is_holdout), mask)
        return losses

    is_graph_feature = np.arange(len(feature_mask)) < features.GRAPH_FEATURE_COUNT
    text_losses = compute_holdout_losses(feature_mask)
    baseline_losses = compute_holdout_losses(feature_mask & is_graph_feature)
    _, pair_ids = np.unique(pair_hashes[is_holdout], return_inverse=True)
    gains = np.bincount(pair_ids, baseline_losses - text_losses)
    return bool(gains.mean() > MIN_Z_SCORE * gains.std() / np.sqrt(len(gains)))


def _fit_with_text(
    scorer: Scorer, validation_queries: Queries, feature_mask: BoolArray
) -> RerankerBundle | None:
    """Return a fitted bundle that uses text features, or None if they do not lower the loss."""
    assert scorer.reranker_bundle is not None
    feature_mask = np.append(feature_mask, np.ones(text_features.TEXT_FEATURE_COUNT, bool))
    ablation_queries = validation_queries[:MAX_TEXT_ABLATION_QUERIES]
    sample = CandidateSample.from_queries(scorer, ablation_queries)
    if not _is_text_beneficial(scorer.triple_set, ablation_queries, sample, feature_mask):
        return None
    remaining_queries = validation_queries[MAX_TEXT_ABLATION_QUERIES:]
    if len(remaining_queries):
        sample = sample.concatenate(CandidateSample.from_queries(scorer, remaining_queries))
    reranker = _fit_reranker(scorer.triple_set, sample, feature_mask)
    if reranker.feature_count < len(feature_mask):  # The fit fell back to the identity reranker.
        return None
    bundle = replace(scorer.reranker_bundle, reranker=reranker)
    return select_retrieval_strategy(scorer.with_bundle(bundle), validation_queries, sample)


def fit_reranker_bundle(
    model: Model,
    training: TripleSet,
    excluded_families: list[str],
    texts: pl.DataFrame | None = None,
) -> tuple[RerankerBundle, TextModel | None]:
    """Fit the graph-aware score, and return it with its text model, if it uses one.

    If text does not lower the validation loss, the result is identical to that for `texts=None`.
    With fewer than MIN_QUERIES answerable validation queries, the reranker is the identity.

    Args:
        model: The trained embedding model.
        training: The training and validation triples.
        excluded_families: The setting `score.without`.
        texts: One row for each entity, as `build_texts` or `encode_texts` returns them.
    """
    feature_mask = build_feature_mask(excluded_families)
    baseline = RerankerBundle(
        MinedRules.from_triples(training), Reranker.make_identity(2 * training.predicate_count)
    )
    scorer = Scorer(model, training, baseline)
    validation_queries = scorer.select_answerable(training.make_queries(Role.VALIDATION))
    if len(validation_queries) < MIN_QUERIES:
        return baseline, None
    max_queries = min(MAX_QUERIES, MAX_SCORES // training.entity_count)
    permutation = np.random.default_rng(0).permutation(len(validation_queries))
    validation_queries = validation_queries[permutation[:max_queries]]
    if texts is not None and has_text(texts).any():
        if text_model := train_text_model(texts, training):
            text_baseline = replace(baseline, text_index=text_model.build_index(texts, training))
            text_scorer = scorer.with_bundle(text_baseline)
            if bundle := _fit_with_text(text_scorer, validation_queries, feature_mask):
                return bundle, text_model
        logger.info("Entity texts do not improve the score, so text features are disabled.")
    sample = CandidateSample.from_queries(scorer, validation_queries)
    bundle = replace(baseline, reranker=_fit_reranker(training, sample, feature_mask))
    return select_retrieval_strategy(scorer.with_bundle(bundle), validation_queries, sample), None
