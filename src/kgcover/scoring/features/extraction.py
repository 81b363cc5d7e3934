"""Kernels that compute the features of a query and of its candidates."""

import numpy as np
from numba import njit

from kgcover.common.arrays import BoolArray, FloatArray, IntArray
from kgcover.common.numerics import (
    F32,
    NJIT_OPTIONS,
    NJIT_SEQUENTIAL_OPTIONS,
    approximate_log1p,
    compute_logsumexp,
    compute_max,
)
from kgcover.scoring.features import (
    ANSWER_COUNT,
    ANSWER_RECENCY,
    COOCCURRENCE_MAX,
    COOCCURRENCE_MEAN,
    COOCCURRENCE_RIDGE,
    DEGREE,
    DIFFUSION_COSINE,
    GRAPH_FEATURE_COUNT,
    IS_ANSWER,
    IS_UNSEEN,
    MODEL_LOG_PROB,
    MODEL_SCALE,
    RECENCY,
)
from kgcover.scoring.features.adjacency import find_pair
from kgcover.scoring.features.buffers import (
    STATE_ENTITY_COUNT,
    STATE_RELATION,
    STATE_TIME,
    STATE_VERSION,
    KernelInputs,
    ScratchBuffers,
)
from kgcover.scoring.features.random_walks import write_walk_features
from kgcover.scoring.features.text_features import write_text_features
from kgcover.scoring.reranker.network import QUERY_FEATURE_COUNT

# The model logit of a candidate without an embedding. It is finite because -inf marks
# non-candidates.
UNSEEN_LOGIT = F32(-1e30)
U64 = np.uint64


@njit(**NJIT_SEQUENTIAL_OPTIONS)
def update_entity_features(
    inputs: KernelInputs, buffers: ScratchBuffers, entity_ids: IntArray
) -> None:
    """Write the anchor-independent features of `entity_ids` to `buffers.raw_features`.

    Overwrites the rows ANSWER_COUNT to ANSWER_RECENCY, which all queries with the current relation
    and time share. Entities that are up to date in `buffers.feature_versions` are skipped.
    """
    adjacency = inputs.adjacency
    relation_index = inputs.relation_index
    raw_features = buffers.raw_features
    recency_weights = buffers.recency_weights
    inverse_id = buffers.state[STATE_RELATION] ^ 1
    query_time = buffers.state[STATE_TIME]
    version = buffers.state[STATE_VERSION]
    confidences = buffers.cooccurrence[0]
    ridge_weights = buffers.cooccurrence[1]
    times = adjacency.times
    entity_indptr = relation_index.entity_indptr
    edge_indptr = relation_index.edge_indptr
    for entity_id in entity_ids:
        if buffers.feature_versions[entity_id] == version:
            continue
        answer_count = relation_count = F32(0)
        confidence_sum = max_confidence = ridge_sum = F32(0)
        recency = answer_recency = F32(0)
        for pair in range(U64(entity_indptr[entity_id]), U64(entity_indptr[entity_id + 1])):
            relation_id = relation_index.relation_ids[pair]
            if relation_id == inverse_id:
                for edge in range(edge_indptr[pair], edge_indptr[pair + 1]):
                    if times[edge] <= query_time:
                        answer_count += F32(1)
                        answer_recency += recency_weights[times[edge]]
            elif relation_index.first_times[pair] <= query_time:
                relation_count += F32(1)
                confidence = confidences[relation_id]
                confidence_sum += confidence
                ridge_sum += ridge_weights[relation_id]
                max_confidence = confidence if confidence > max_confidence else max_confidence
        if query_time and inputs.history.has_timed_edge[entity_id]:
            start, end = adjacency.indptr[entity_id], adjacency.indptr[entity_id + 1]
            for edge in range(U64(start), U64(end)):
                if 0 < times[edge] <= query_time:
                    recency += recency_weights[times[edge]]
        buffers.feature_versions[entity_id] = version
        raw_features[DEGREE, entity_id] = buffers.degrees[entity_id]
        raw_features[ANSWER_COUNT, entity_id] = answer_count
        raw_features[IS_ANSWER, entity_id] = answer_count > 0
        raw_features[COOCCURRENCE_MEAN, entity_id] = confidence_sum / max(relation_count, F32(1))
        raw_features[COOCCURRENCE_MAX, entity_id] = max_confidence
        raw_features[COOCCURRENCE_RIDGE, entity_id] = max(ridge_sum, F32(0))
        raw_features[RECENCY, entity_id] = recency
        raw_features[ANSWER_RECENCY, entity_id] = answer_recency


@njit(**NJIT_OPTIONS)
def write_model_features(
    buffers: ScratchBuffers,
    logits: FloatArray,
    log_normalizer: float,
    is_cold_start: bool,
    cosines: FloatArray,
    out: FloatArray,
) -> None:
    """Overwrite the rows MODEL_LOG_PROB, IS_UNSEEN and DIFFUSION_COSINE of `out`.

    Column j describes logits[j] and cosines[j]; `cosines` may be the shorter. `log_normalizer`
    and `is_cold_start` come from `compute_softmax_stats`. If the model never saw the anchor or the
    candidate, the probability is uniform over the existing entities and the cosine is 0.
    """
    model_row = out[MODEL_LOG_PROB]
    unseen_row = out[IS_UNSEEN]
    cosine_row = out[DIFFUSION_COSINE]
    offset = F32(log_normalizer - MODEL_SCALE)
    min_value = F32(-3 * MODEL_SCALE)
    uniform_value = F32(1 - np.log(buffers.state[STATE_ENTITY_COUNT]) / MODEL_SCALE)
    for j in range(len(logits)):
        value = logits[j] - offset
        is_seen = (logits[j] != UNSEEN_LOGIT) & (not is_cold_start)
        value = (value if value > min_value else min_value) * F32(1 / MODEL_SCALE)
        model_row[j] = value if is_seen else uniform_value
        unseen_row[j] = F32(not is_seen)
    for j in range(len(cosines)):
        cosine_row[j] = cosines[j] * (F32(1) - unseen_row[j])


@njit(**NJIT_OPTIONS)
def compute_query_features(
    inputs: KernelInputs,
    buffers: ScratchBuffers,
    anchor_id: int,
    max_log_prob: float,
    is_cold_start: bool,
) -> FloatArray:
    """Return the query features [QUERY_FEATURE_COUNT].

    They are the anchor's log degree, the log count of the query's visible answers in the context,
    the model's `max_log_prob` (0 if `is_cold_start`), and `is_cold_start`.
    """
    relation_index = inputs.relation_index
    answer_count = 0
    pair = find_pair(
        relation_index.entity_indptr,
        relation_index.relation_ids,
        anchor_id,
        buffers.state[STATE_RELATION],
    )
    if pair >= 0:
        for edge in range(relation_index.edge_indptr[pair], relation_index.edge_indptr[pair + 1]):
            answer_count += inputs.adjacency.times[edge] <= buffers.state[STATE_TIME]
    query_features = np.empty(QUERY_FEATURE_COUNT, np.float32)
    query_features[0] = approximate_log1p(buffers.degrees[anchor_id], 1)
    query_features[1] = np.log1p(answer_count) / 4
    query_features[2] = 0 if is_cold_start else max_log_prob / MODEL_SCALE
    query_features[3] = is_cold_start
    return query_features


@njit(**NJIT_OPTIONS)
def compute_softmax_stats(
    has_embedding: BoolArray, anchor_id: int, logits: FloatArray
) -> tuple[float, float, bool]:
    """Return the maximum of `logits`, their log-sum-exp, and whether the query is cold-start.

    It is cold-start if the model never saw the anchor, or saw none of the candidates. The
    log-sum-exp is then given as 0.
    """
    max_logit = compute_max(logits)
    is_cold_start = not has_embedding[anchor_id] or max_logit <= UNSEEN_LOGIT
    return max_logit, 0.0 if is_cold_start else compute_logsumexp(logits, max_logit), is_cold_start


@njit(**NJIT_OPTIONS)
def write_anchor_features(
    inputs: KernelInputs,
    buffers: ScratchBuffers,
    anchor_id: int,
    logits: FloatArray,
    cosines: FloatArray,
    text_logits: FloatArray,
) -> FloatArray:
    """Write the anchor-dependent features of every entity, and return the query features.

    Overwrites the walk, model and text rows of `buffers.raw_features`, and modifies `text_logits`.
    `logits`, `cosines` and `text_logits` are one query's rows. Call `prepare_buffers` first.
    """
    relation_id = buffers.state[STATE_RELATION]
    query_time = buffers.state[STATE_TIME]
    write_walk_features(
        inputs.adjacency, inputs.relation_index, buffers, anchor_id, relation_id, query_time
    )
    max_logit, log_normalizer, is_cold_start = compute_softmax_stats(
        inputs.has_embedding, anchor_id, logits
    )
    write_model_features(
        buffers, logits, log_normalizer, is_cold_start, cosines, buffers.raw_features
    )
    if len(buffers.raw_features) > GRAPH_FEATURE_COUNT:
        query = (anchor_id, relation_id, query_time)
        text_rows = buffers.raw_features[GRAPH_FEATURE_COUNT:]
        write_text_features(
            inputs.term_index,
            inputs.adjacency,
            query,
            text_logits,
            buffers.degrees,
            buffers.term_sums,
            text_rows,
        )
    return compute_query_features(
        inputs, buffers, anchor_id, max_logit - log_normalizer, is_cold_start
    )


@njit(**NJIT_OPTIONS)
def gather_features(
    raw_features: FloatArray, scales: FloatArray, entity_ids: IntArray, out: FloatArray
) -> None:
    """Overwrite out[:, :len(entity_ids)] with those entities' columns of `raw_features`.

    Rows with a nonzero entry in `scales` [features] are log-compressed.
    """
    has_all_entities = len(entity_ids) == raw_features.shape[1]
    is_identity = has_all_entities and np.all(entity_ids[1:] > entity_ids[:-1])
    for feature in range(len(scales)):
        source = raw_features[feature]
        target = out[feature]
        scale = scales[feature]
        if is_identity:
            for j in range(len(entity_ids)):
                target[j] = source[j]
        else:
            for j in range(len(entity_ids)):
                target[j] = source[entity_ids[j]]
        for j in range(len(entity_ids) if scale else 0):
            target[j] = approximate_log1p(target[j], scale)
