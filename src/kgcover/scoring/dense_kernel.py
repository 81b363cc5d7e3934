"""Score a block of queries densely, with one logit for every entity."""

import numpy as np
from numba import njit

from kgcover.common.arrays import BoolArray, FloatArray, IntArray
from kgcover.common.numerics import F32, NJIT_OPTIONS, compute_logsumexp, compute_max
from kgcover.scoring.features import ANSWER_COUNT, DIFFUSION_COSINE, IS_ANCHOR
from kgcover.scoring.features.buffers import KernelInputs, ScratchBuffers, prepare_buffers
from kgcover.scoring.features.extraction import (
    gather_features,
    update_entity_features,
    write_anchor_features,
)
from kgcover.scoring.reranker.network import RerankerWeights, compute_reranker_logits
from kgcover.scoring.retrieval.retriever import (
    add_walk_scores,
    add_weighted_feature,
    compute_score_offset,
    find_cutoff,
)


@njit(**NJIT_OPTIONS)
def _overwrite_logits(values: FloatArray, offset: float, logits: FloatArray) -> None:
    """Overwrite `logits` with `values` + `offset`, except where `logits` is -inf."""
    for j in range(len(logits)):
        logits[j] = values[j] + F32(offset) if logits[j] > -np.inf else F32(-np.inf)


@njit(**NJIT_OPTIONS)
def _compute_retrieval_scores(
    buffers: ScratchBuffers,
    scales: FloatArray,
    weights: FloatArray,
    shared_scores: FloatArray,
    logits: FloatArray,
) -> None:
    """Overwrite `logits` [entities] with the retrieval scores, except where it is -inf.

    `weights` [features] are the retriever's for the current relation, and `shared_scores`
    [entities] is the part of the score that does not depend on the anchor.
    """
    _overwrite_logits(shared_scores, 0.0, logits)
    for feature in range(len(scales)):
        if feature < ANSWER_COUNT or feature >= DIFFUSION_COSINE:
            add_weighted_feature(
                buffers.raw_features[feature], scales[feature], weights[feature], logits
            )
    add_walk_scores(buffers, scales, weights, logits)


@njit(**NJIT_OPTIONS)
def _select_above(scores: FloatArray, cutoff: float, out: IntArray) -> IntArray:
    """Write the indices at which `scores` exceeds `cutoff` to `out`, and return that prefix.

    The loop is branch-free, so `out` needs one more element than there are such indices.
    """
    count = np.uint64(0)
    for j in range(len(scores)):
        out[count] = j
        count += np.uint64(scores[j] > F32(cutoff))
    return out[:count]


@njit(**NJIT_OPTIONS)
def score_block_dense(
    inputs: KernelInputs,
    buffers: ScratchBuffers,
    weights: RerankerWeights,
    retriever_params: tuple[FloatArray, float, int, int],
    is_exhaustive: BoolArray,
    queries: IntArray,
    logits: FloatArray,
    cosines: FloatArray,
    text_logits: FloatArray,
) -> None:
    """Overwrite the model's `logits` with the graph-aware logits. Also overwrites `buffers`.

    Args:
        inputs: The graph and the rules.
        buffers: The calling thread's scratch buffers.
        weights: The reranker's weights.
        retriever_params: (weights, min_log_prob, min_retrieved, max_retrieved) of a `Retriever`.
        is_exhaustive: [relations]. Whether to skip retrieval and rerank every candidate.
        queries: [queries, 3]. Anchor id, relation id and time.
        logits: [queries, entities]. -inf marks a non-candidate, and is preserved.
        cosines: [queries, entities with a diffusion embedding].
        text_logits: [queries, entities], or no columns without text features.
    """
    retrieval_weights, min_log_prob, min_retrieved, max_retrieved = retriever_params
    entity_count = logits.shape[1]
    scales = inputs.feature_scales
    all_ids = np.arange(entity_count).astype(np.uint32)
    id_buffer = np.empty(max_retrieved + 1, np.uint32)
    max_reranked = entity_count if is_exhaustive[queries[:, 1]].any() else max_retrieved
    features = np.empty((len(scales), max_reranked), np.float32)
    reranker_scores = np.empty(entity_count, np.float32)
    shared_scores = np.empty(entity_count, np.float32)
    for query_index in range(len(queries)):
        anchor_id, relation_id, query_time = queries[query_index]
        row_logits = logits[query_index]
        if prepare_buffers(inputs, buffers, relation_id, query_time) or query_index == 0:
            update_entity_features(inputs, buffers, all_ids)
            shared_scores[:] = 0
            shared_end = ANSWER_COUNT if is_exhaustive[relation_id] else IS_ANCHOR
            for feature in range(ANSWER_COUNT, shared_end):
                add_weighted_feature(
                    buffers.raw_features[feature],
                    scales[feature],
                    retrieval_weights[relation_id, feature],
                    shared_scores,
                )
        query_features = write_anchor_features(
            inputs, buffers, anchor_id, row_logits, cosines[query_index], text_logits[query_index]
        )
        if is_exhaustive[relation_id]:
            gather_features(buffers.raw_features, scales, all_ids, features)
            compute_reranker_logits(weights, relation_id, query_features, features, reranker_scores)
            _overwrite_logits(reranker_scores, 0.0, row_logits)
            continue
        _compute_retrieval_scores(
            buffers, scales, retrieval_weights[relation_id], shared_scores, row_logits
        )
        max_score = compute_max(row_logits)
        if max_score == -np.inf:
            continue
        cutoff = find_cutoff(
            row_logits,
            np.zeros(0, np.int32),
            max_score,
            compute_logsumexp(row_logits, max_score) + min_log_prob,
            (min_retrieved, max_retrieved),
        )
        retrieved_ids = _select_above(row_logits, cutoff, id_buffer)
        gather_features(buffers.raw_features, scales, retrieved_ids, features)
        retrieved_scores = reranker_scores[: len(retrieved_ids)]
        compute_reranker_logits(weights, relation_id, query_features, features, retrieved_scores)
        offset = compute_score_offset(retrieved_scores, row_logits[retrieved_ids], cutoff)
        _overwrite_logits(row_logits, offset, row_logits)
        for j, entity_id in enumerate(retrieved_ids):
            row_logits[entity_id] = reranker_scores[j]
