"""Score a block of queries through the IVF index, at a cost sublinear in the entity count.

Each output row has one column for each IVF cell, which represents the members that were not
retrieved, followed by one column for each retrieved candidate.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from kgcover.common.arrays import FloatArray, IntArray
from kgcover.common.numerics import F32, NJIT_OPTIONS, compute_logsumexp, compute_max
from kgcover.scoring.features import (
    DIFFUSION_COSINE,
    GRAPH_FEATURE_COUNT,
    IS_UNSEEN,
    MODEL_LOG_PROB,
    MODEL_SCALE,
)
from kgcover.scoring.features.adjacency import EntityRelationIndex
from kgcover.scoring.features.buffers import (
    STATE_RELATION,
    STATE_TIME,
    KernelInputs,
    ScratchBuffers,
    prepare_buffers,
)
from kgcover.scoring.features.extraction import (
    UNSEEN_LOGIT,
    compute_query_features,
    compute_softmax_stats,
    gather_features,
    update_entity_features,
    write_model_features,
)
from kgcover.scoring.features.random_walks import write_walk_features
from kgcover.scoring.reranker.network import RerankerWeights, compute_reranker_logits
from kgcover.scoring.retrieval.ivf_index import InvertedLists
from kgcover.scoring.retrieval.retriever import (
    add_walk_scores,
    add_weighted_feature,
    compute_score_offset,
    find_cutoff,
)


class DotProductInputs(NamedTuple):
    """The operands of a dot-product score.

    Attributes:
        query_vectors: [queries, dim].
        entity_vectors: [entities, dim].
        cell_scores: [queries, cells]. Each query's dot product with each cell's centroid.
    """

    query_vectors: FloatArray
    entity_vectors: FloatArray
    cell_scores: FloatArray


@njit(**NJIT_OPTIONS)
def _compute_dot_products(
    query_vector: FloatArray, entity_vectors: FloatArray, entity_ids: IntArray, out: FloatArray
) -> None:
    """Overwrite out[j] with query_vector · entity_vectors[entity_ids[j]].

    An id beyond the end of `entity_vectors` gives 0.
    """
    for j, entity_id in enumerate(entity_ids):
        total = F32(0)
        if entity_id < len(entity_vectors):
            vector = entity_vectors[entity_id]
            for k in range(len(query_vector)):
                total += query_vector[k] * vector[k]
        out[j] = total


@njit(**NJIT_OPTIONS)
def _add_to_prefix(values: FloatArray, addends: FloatArray) -> FloatArray:
    """Return a copy of `values` with `addends` added to its first len(addends) elements."""
    result = values.copy()
    for j in range(len(addends)):
        result[j] += addends[j]
    return result


@njit(**NJIT_OPTIONS)
def _compute_log_answer_counts(
    relation_index: EntityRelationIndex, inverted_lists: InvertedLists, buffers: ScratchBuffers
) -> FloatArray:
    """Return [cells]: log(0.5 + number of members that answer the current relation).

    Only edges that are visible at the current time count.
    """
    answer_counts = np.full(len(inverted_lists.indptr) - 1, F32(0.5))
    inverse_id = buffers.state[STATE_RELATION] ^ 1
    relation_indptr = relation_index.relation_indptr
    start, end = relation_indptr[inverse_id], relation_indptr[inverse_id + 1]
    for pair in relation_index.pairs_by_relation[start:end]:
        cell = inverted_lists.cell_ids[relation_index.entity_ids[pair]]
        answer_counts[cell] += relation_index.first_times[pair] <= buffers.state[STATE_TIME]
    return np.log(answer_counts)


@njit(**NJIT_OPTIONS)
def _score_visited(
    inverted_lists: InvertedLists, buffers: ScratchBuffers, cell_scores: FloatArray
) -> tuple[IntArray, FloatArray]:
    """Return the ids and the retrieval scores of the candidates that the walk visited.

    The returned scores are `cell_scores` [cells], followed by one score for each id: its cell's
    score plus its `buffers.walk_mass`. Entities in `buffers.is_marked` and those of an excluded
    type are skipped. Resets `buffers.walk_mass` to zero.
    """
    visited_ids = buffers.visited_ids[: buffers.segment_indptr[-1]]
    is_type_allowed = inverted_lists.is_type_allowed[buffers.state[STATE_RELATION]]
    candidate_ids = np.empty(len(visited_ids), np.uint32)
    candidate_count = 0
    scores = np.concatenate((cell_scores, np.empty(len(visited_ids), np.float32)))
    for entity_id in visited_ids:
        if not buffers.is_marked[entity_id] and (
            len(is_type_allowed) == 1 or is_type_allowed[inverted_lists.type_ids[entity_id]]
        ):
            buffers.is_marked[entity_id] = True
            candidate_ids[candidate_count] = entity_id
            scores[len(cell_scores) + candidate_count] = (
                cell_scores[inverted_lists.cell_ids[entity_id]] + buffers.walk_mass[entity_id]
            )
            candidate_count += 1
        buffers.walk_mass[entity_id] = 0
    for entity_id in candidate_ids[:candidate_count]:
        buffers.is_marked[entity_id] = False
    return candidate_ids[:candidate_count], scores[: len(cell_scores) + candidate_count]


@njit(**NJIT_OPTIONS)
def _retrieve_candidates(
    inverted_lists: InvertedLists,
    buffers: ScratchBuffers,
    cell_scores: FloatArray,
    cell_counts: IntArray,
    log_counts: FloatArray,
    limits: tuple[float, int, int],
    retrieved_ids: IntArray,
) -> tuple[FloatArray, float]:
    """Fill `retrieved_ids` with the visited entities and the cell members above a cutoff.

    Entities already in `buffers.is_marked` are excluded. The retrieved entities that the walk
    visited are left marked, and the caller must clear them. Resets `buffers.walk_mass` to zero.

    Args:
        inverted_lists: The members of each cell.
        buffers: Holds the walk, with its part of the retrieval score in `walk_mass`.
        cell_scores: [cells]. The retrieval score of each cell's members.
        cell_counts: [cells]. The number of candidates in each cell.
        log_counts: [cells]. The logarithm of `cell_counts`.
        limits: (min_log_prob, min_retrieved, max_retrieved), as in `Retriever`.
        retrieved_ids: [max_retrieved]. Output.

    Returns:
        The retrieval score of each retrieved entity, and the cutoff.
    """
    min_log_prob, min_retrieved, max_retrieved = limits
    visited_ids, scores = _score_visited(inverted_lists, buffers, cell_scores)
    weighted_scores = _add_to_prefix(scores, log_counts)
    log_normalizer = compute_logsumexp(weighted_scores, compute_max(weighted_scores))
    # Count oversized cells as empty, or they would raise the cutoff above all lower scores.
    retrievable_counts = np.where(cell_counts > max_retrieved // 2, np.int32(0), cell_counts)
    cutoff = find_cutoff(
        scores,
        retrievable_counts,
        compute_max(scores),
        log_normalizer + min_log_prob,
        (min_retrieved, max_retrieved),
    )
    retrieval_scores = np.empty(max_retrieved, np.float32)
    retrieved_count = 0
    for j, entity_id in enumerate(visited_ids):
        if scores[len(cell_scores) + j] > cutoff:
            buffers.is_marked[entity_id] = True
            retrieved_ids[retrieved_count] = entity_id
            retrieval_scores[retrieved_count] = scores[len(cell_scores) + j]
            retrieved_count += 1
    is_type_allowed = inverted_lists.is_type_allowed[buffers.state[STATE_RELATION]]
    query_time = buffers.state[STATE_TIME]
    for cell in range(len(cell_scores)):
        if cell_scores[cell] > cutoff and retrievable_counts[cell]:
            start, end = inverted_lists.indptr[cell], inverted_lists.indptr[cell + 1]
            for entity_id in inverted_lists.entity_ids[start:end]:
                is_candidate = (
                    inverted_lists.first_seen_times[entity_id] <= query_time
                    and is_type_allowed[inverted_lists.type_ids[entity_id]]
                )
                if is_candidate and not buffers.is_marked[entity_id]:
                    retrieved_ids[retrieved_count] = entity_id
                    retrieval_scores[retrieved_count] = cell_scores[cell]
                    retrieved_count += 1
    return retrieval_scores[:retrieved_count], cutoff


@njit(**NJIT_OPTIONS)
def score_block_ivf(
    inputs: KernelInputs,
    buffers: ScratchBuffers,
    weights: RerankerWeights,
    retriever_params: tuple[FloatArray, float, int, int],
    inverted_lists: InvertedLists,
    queries: IntArray,
    excluded: tuple[IntArray, IntArray],
    products: tuple[DotProductInputs, DotProductInputs],
    outputs: tuple[FloatArray, IntArray, IntArray],
) -> None:
    """Retrieve and rerank the candidates of each query, overwriting `outputs` and `buffers`.

    Args:
        inputs: The graph and the rules.
        buffers: The calling thread's scratch buffers.
        weights: The reranker's weights.
        retriever_params: (weights, min_log_prob, min_retrieved, max_retrieved) of a `Retriever`.
        inverted_lists: The members of each cell.
        queries: [queries, 3]. Anchor id, relation id and time.
        excluded: (indptr, entity ids): each query's known answers in CSR form.
        products: The operands of the model's score and of the diffusion cosine.
        outputs: Logits and candidate counts, each [queries, cells + max_retrieved], and
            retrieved ids [queries, max_retrieved]. On entry the logits must be -inf, and the
            counts must hold each cell's candidate count followed by zeros.
    """
    retrieval_weights, min_log_prob, min_retrieved, max_retrieved = retriever_params
    known_indptr, all_known_ids = excluded
    block_logits, block_counts, block_retrieved_ids = outputs
    model, diffusion = products
    cell_count = len(inverted_lists.indptr) - 1
    features = np.empty((GRAPH_FEATURE_COUNT, max(max_retrieved, cell_count)), np.float32)
    cosines = np.empty(max_retrieved, np.float32)
    for query_index in range(len(queries)):
        anchor_id, relation_id, query_time = queries[query_index]
        logits = block_logits[query_index]
        counts = block_counts[query_index]
        known_ids = all_known_ids[known_indptr[query_index] : known_indptr[query_index + 1]]
        if prepare_buffers(inputs, buffers, relation_id, query_time) or query_index == 0:
            log_answer_counts = _compute_log_answer_counts(
                inputs.relation_index, inverted_lists, buffers
            )
        write_walk_features(
            inputs.adjacency,
            inputs.relation_index,
            buffers,
            anchor_id,
            relation_id,
            buffers.state[STATE_TIME],
        )

        # Retrieve the candidates.
        log_counts = np.log(counts[:cell_count].astype(np.float32))
        _, log_normalizer, is_cold_start = compute_softmax_stats(
            inputs.has_embedding,
            anchor_id,
            _add_to_prefix(model.cell_scores[query_index], log_counts),
        )
        write_model_features(
            buffers,
            model.cell_scores[query_index],
            log_normalizer,
            is_cold_start,
            diffusion.cell_scores[query_index],
            features,
        )
        # The fraction of a cell that answers the relation replaces the per-entity features.
        prior_weight = F32(max(1, retrieval_weights[relation_id, MODEL_LOG_PROB] / MODEL_SCALE))
        cell_scores = prior_weight * (log_answer_counts - np.maximum(log_counts, F32(0)))
        for feature in (MODEL_LOG_PROB, IS_UNSEEN, DIFFUSION_COSINE):
            add_weighted_feature(
                features[feature], F32(0), retrieval_weights[relation_id, feature], cell_scores
            )
        add_walk_scores(
            buffers, inputs.feature_scales, retrieval_weights[relation_id], buffers.walk_mass
        )
        for entity_id in known_ids:
            buffers.is_marked[entity_id] = True
        limits = min_log_prob, min_retrieved, max_retrieved
        retrieval_scores, cutoff = _retrieve_candidates(
            inverted_lists,
            buffers,
            cell_scores,
            counts[:cell_count],
            log_counts,
            limits,
            block_retrieved_ids[query_index],
        )
        retrieved_ids = block_retrieved_ids[query_index, : len(retrieval_scores)]
        column_count = cell_count + len(retrieval_scores)
        for entity_id in known_ids:
            buffers.is_marked[entity_id] = False

        # Move each retrieved candidate from its cell's column to its own, and rerank it.
        retrieved_logits = logits[cell_count:column_count]
        _compute_dot_products(
            model.query_vectors[query_index], model.entity_vectors, retrieved_ids, retrieved_logits
        )
        _compute_dot_products(
            diffusion.query_vectors[query_index], diffusion.entity_vectors, retrieved_ids, cosines
        )
        for j, entity_id in enumerate(retrieved_ids):
            buffers.is_marked[entity_id] = False
            counts[cell_count + j] = 1
            cell_id = inverted_lists.cell_ids[entity_id]
            counts[cell_id] -= 1
            log_counts[cell_id] = np.log(F32(counts[cell_id]))
            retrieved_logits[j] = (
                retrieved_logits[j] if inputs.has_embedding[entity_id] else UNSEEN_LOGIT
            )
        for cell in range(cell_count):
            logits[cell] = model.cell_scores[query_index, cell] if counts[cell] else -np.inf
        _, log_normalizer, is_cold_start = compute_softmax_stats(
            inputs.has_embedding, anchor_id, _add_to_prefix(logits[:column_count], log_counts)
        )
        query_features = compute_query_features(
            inputs,
            buffers,
            anchor_id,
            compute_max(logits[:column_count]) - log_normalizer,
            is_cold_start,
        )
        update_entity_features(inputs, buffers, retrieved_ids)
        gather_features(buffers.raw_features, inputs.feature_scales, retrieved_ids, features)
        write_model_features(
            buffers,
            retrieved_logits,
            log_normalizer,
            is_cold_start,
            cosines[: len(retrieved_ids)],
            features,
        )
        compute_reranker_logits(weights, relation_id, query_features, features, retrieved_logits)
        offset = compute_score_offset(retrieved_logits, retrieval_scores, cutoff)
        for cell in range(cell_count):
            logits[cell] = cell_scores[cell] + offset if counts[cell] else -np.inf
