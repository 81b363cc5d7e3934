"""The read-only inputs of the scoring kernels, and the scratch buffers that they overwrite."""

from typing import NamedTuple, Self

import numpy as np
from numba import njit

from kgcover.common.arrays import BoolArray, FloatArray, IntArray
from kgcover.common.numerics import F32, NJIT_OPTIONS
from kgcover.scoring.features.adjacency import Adjacency, EdgeHistory, EntityRelationIndex
from kgcover.scoring.features.mining import PATH_TABLE_SIZE, RuleTables
from kgcover.scoring.features.text_features import TermIndex

# Indices into `ScratchBuffers.state`.
STATE_RELATION = 0  # The current directed relation, or -1.
STATE_TIME = 1  # The current query time.
STATE_VERSION = 2  # Incremented whenever the relation or the time changes.
STATE_ENTITY_COUNT = 3  # The number of entities with an edge at the current time.
# The segments of `visited_ids`: up to one hop, two hops, three hops, more hops, peers' answers.
SEGMENT_COUNT = 5


class KernelInputs(NamedTuple):
    """The arrays that the kernels read and never write, shared by all threads.

    Attributes:
        has_embedding: [entities]. Whether the embedding model's score applies to the entity.
        feature_scales: [features]. Each feature's scale for log compression, or 0 for none.
            Its length is the feature count, including any text features.
    """

    adjacency: Adjacency
    relation_index: EntityRelationIndex
    history: EdgeHistory
    rules: RuleTables
    has_embedding: BoolArray
    term_index: TermIndex
    feature_scales: FloatArray


class ScratchBuffers(NamedTuple):
    """One thread's working memory.

    It is reused between queries, so a walk costs only as much as the entities that it visits.
    "Current" refers to the relation and the time in `state`.

    Attributes:
        state: [4]. Indexed by the STATE_* constants.
        raw_features: [features, entities]. Feature values before log compression.
        visited_ids: The entities that the last walk visited, in SEGMENT_COUNT segments. An
            entity occurs at most once in each segment.
        segment_indptr: [SEGMENT_COUNT + 1]. Each segment's offset in `visited_ids`.
        path_confidences: [PATH_TABLE_SIZE]. The current relation's rules, by `hash_path`.
        cooccurrence: [2, relations]. The current relation's co-occurrence confidences (row 0)
            and ridge weights (row 1).
        recency_weights: [times]. The weight of an edge of each time, up to the current time.
        degrees: [entities]. The number of edges that are visible at the current time.
        feature_versions: [entities]. The value of state[STATE_VERSION] when
            `update_entity_features` last wrote the entity's features.
        walk_mass: [entities]. An accumulator, all zero between uses.
        is_marked: [entities]. A set of entities, all False between uses.
        frontier_ids: [entities + 1]. The entities from which the walk takes its next hop.
        frontier_flows: [entities + 1]. The mass that each of them sends along each edge.
        term_sums: [term keys]. An accumulator for text features, all zero between uses.
    """

    state: IntArray
    raw_features: FloatArray
    visited_ids: IntArray
    segment_indptr: IntArray
    path_confidences: FloatArray
    cooccurrence: FloatArray
    recency_weights: FloatArray
    degrees: FloatArray
    feature_versions: IntArray
    walk_mass: FloatArray
    is_marked: BoolArray
    frontier_ids: IntArray
    frontier_flows: FloatArray
    term_sums: FloatArray

    @classmethod
    def allocate(cls, inputs: KernelInputs) -> Self:
        """Allocate buffers for `inputs`, with no current relation and with every edge visible."""
        adjacency = inputs.adjacency
        degrees = np.diff(adjacency.indptr).astype(np.float32)
        entity_count = len(degrees)
        return cls(
            state=np.array([-1, len(adjacency.cumulative_counts), 0, np.count_nonzero(degrees)]),
            raw_features=np.zeros((len(inputs.feature_scales), entity_count), np.float32),
            visited_ids=np.empty((SEGMENT_COUNT + 1) * (entity_count + 1), np.uint32),
            segment_indptr=np.zeros(SEGMENT_COUNT + 1, np.int64),
            path_confidences=np.zeros(PATH_TABLE_SIZE, np.float32),
            cooccurrence=np.zeros((2, adjacency.relation_count), np.float32),
            recency_weights=np.zeros(len(adjacency.cumulative_counts), np.float32),
            degrees=degrees,
            feature_versions=np.zeros(entity_count, np.int64),
            walk_mass=np.zeros(entity_count, np.float32),
            is_marked=np.zeros(entity_count, bool),
            frontier_ids=np.empty(entity_count + 1, np.uint32),
            frontier_flows=np.empty(entity_count + 1, np.float32),
            term_sums=np.zeros(inputs.term_index.key_count, np.float32),
        )


@njit(**NJIT_OPTIONS)
def _scatter_rules(
    rules: RuleTables, buffers: ScratchBuffers, relation_id: int, factor: float
) -> None:
    """Write the rules of `relation_id`, multiplied by `factor`, into the dense rule tables.

    Overwrites that relation's entries in `buffers.path_confidences` and `buffers.cooccurrence`.
    A `factor` of 0 clears them.
    """
    for i in range(rules.path_indptr[relation_id], rules.path_indptr[relation_id + 1]):
        buffers.path_confidences[rules.path_slots[i]] = rules.path_confidences[i] * F32(factor)
    indptr = rules.cooccurrence_indptr
    for i in range(indptr[relation_id], indptr[relation_id + 1]):
        column = rules.cooccurrence_relation_ids[i]
        buffers.cooccurrence[0, column] = rules.cooccurrence_confidences[i] * F32(factor)
        buffers.cooccurrence[1, column] = rules.cooccurrence_weights[i] * F32(factor)


@njit(**NJIT_OPTIONS)
def _set_time(
    cumulative_counts: FloatArray, history: EdgeHistory, buffers: ScratchBuffers, query_time: int
) -> None:
    """Update `buffers.degrees`, `buffers.recency_weights` and the entity count to `query_time`.

    Only the edges between the previous time and `query_time` are applied; the caller then sets
    state[STATE_TIME]. The recency weight is 1 for the newest edges, 0.5 for those that are a
    twentieth of the history older, and 0 for time 0.
    """
    degrees = buffers.degrees
    start = history.indptr[min(buffers.state[STATE_TIME] + 1, len(cumulative_counts))]
    end = history.indptr[query_time + 1]
    increment = F32(1 if start < end else -1)
    for entity_id in history.entity_ids[min(start, end) : max(start, end)]:
        had_edges = degrees[entity_id] > 0
        degrees[entity_id] += increment
        buffers.state[STATE_ENTITY_COUNT] += int(degrees[entity_id] > 0) - int(had_edges)
    decay_rate = F32(20) / max(cumulative_counts[max(query_time, 0)], F32(1))
    for time in range(1, query_time + 1):
        age = cumulative_counts[query_time] - cumulative_counts[time]
        buffers.recency_weights[time] = F32(1) / (F32(1) + decay_rate * age)


@njit(**NJIT_OPTIONS)
def prepare_buffers(
    inputs: KernelInputs, buffers: ScratchBuffers, relation_id: int, query_time: int
) -> bool:
    """Set `buffers` to `relation_id` and `query_time`, and return whether either changed.

    A change updates the rule tables, degrees and recency weights, and increments
    state[STATE_VERSION], which invalidates the per-entity features.
    """
    state = buffers.state
    query_time = min(query_time, len(inputs.adjacency.cumulative_counts) - 1)
    if relation_id == state[STATE_RELATION] and query_time == state[STATE_TIME]:
        return False
    if relation_id != state[STATE_RELATION]:
        if state[STATE_RELATION] >= 0:
            _scatter_rules(inputs.rules, buffers, state[STATE_RELATION], 0.0)
        _scatter_rules(inputs.rules, buffers, relation_id, 1.0)
    if query_time != state[STATE_TIME]:
        _set_time(inputs.adjacency.cumulative_counts, inputs.history, buffers, query_time)
    state[STATE_RELATION] = relation_id
    state[STATE_TIME] = query_time
    state[STATE_VERSION] += 1
    return True
