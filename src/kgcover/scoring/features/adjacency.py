"""CSR indexes over the context triples, which are the triples that features may read."""

from typing import Annotated, NamedTuple, Self

import numpy as np
from numba import njit

from kgcover.common.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_group_minimum,
    lexsort_integers,
)
from kgcover.common.numerics import NJIT_OPTIONS
from kgcover.common.records import stored_as
from kgcover.data.queries import INFINITE_TIME, AnswerIndex, Queries
from kgcover.data.triples import Role, TripleSet


class Adjacency(NamedTuple):
    """CSR adjacency with two edges for each context triple, one in each direction.

    Attributes:
        indptr: [entities + 1]. Entity e has the edges indptr[e]:indptr[e + 1], sorted by
            directed relation.
        relation_ids: [edges]. The directed relation of each edge.
        neighbor_ids: [edges]. The entity that each edge leads to.
        times: [edges]. The time of each edge; 0 if its triple has no position in history.
        cumulative_counts: [times]. Element t is the number of triples with 0 < time <= t.
    """

    indptr: Annotated[IntArray, stored_as("starts")]
    relation_ids: Annotated[IntArray, stored_as("group")]
    neighbor_ids: Annotated[IntArray, stored_as("other")]
    times: Annotated[IntArray, stored_as("time")]
    cumulative_counts: Annotated[FloatArray, stored_as("clock")]
    relation_count: Annotated[int, stored_as("groups")]

    @classmethod
    def from_triples(cls, triple_set: TripleSet, mask: BoolArray | None = None) -> Self:
        """Index the triples in `mask`; by default, those that are neither masked nor retracted."""
        if mask is None:
            mask = ~triple_set.is_masked & (triple_set.role != Role.RETRACTED)
        edges = AnswerIndex(triple_set.triples[mask], triple_set.time[mask]).edges
        indptr = np.searchsorted(edges.anchor_ids, np.arange(triple_set.entity_count + 1))
        counts_by_time = np.bincount(triple_set.time[mask], minlength=1)
        cumulative_counts = np.cumsum(counts_by_time).astype(np.float32)
        # Unsigned, so that Numba omits the wraparound check for negative indices.
        relation_ids, neighbor_ids, times = (
            column.view(np.uint32) for column in (edges.relation_ids, edges.answer_ids, edges.time)
        )
        return cls(
            indptr,
            relation_ids,
            neighbor_ids,
            times,
            cumulative_counts - cumulative_counts[0],
            2 * triple_set.predicate_count,
        )

    def compute_first_seen_times(self) -> IntArray:
        """Return the time of each entity's first edge, or INFINITE_TIME if it has none."""
        return compute_group_minimum(
            self.neighbor_ids, self.times, len(self.indptr) - 1, INFINITE_TIME
        )


def build_indptr(row_ids: IntArray, row_count: int) -> IntArray:
    """Return the CSR row offsets [row_count + 1] that `row_ids` would have once sorted.

    >>> build_indptr(np.array([2, 0, 2]), 4).tolist()
    [0, 1, 1, 3, 3]
    """
    return np.append(0, np.cumsum(np.bincount(row_ids, minlength=row_count)))


class EntityRelationIndex(NamedTuple):
    """Index of the distinct (entity, directed relation) pairs of an `Adjacency`.

    The edges of one pair are contiguous. Pairs are sorted by entity and then by relation.

    Attributes:
        entity_indptr: [entities + 1]. Entity e has the pairs
            entity_indptr[e]:entity_indptr[e + 1].
        entity_ids: [pairs]. The entity of each pair.
        relation_ids: [pairs]. The directed relation of each pair.
        first_times: [pairs]. The time of each pair's earliest edge.
        edge_indptr: [pairs + 1]. Pair k has the edges edge_indptr[k]:edge_indptr[k + 1].
        pairs_by_relation: [pairs]. Pair indices, sorted by relation.
        relation_indptr: [relations + 1]. Each relation's offset in `pairs_by_relation`.
    """

    entity_indptr: Annotated[IntArray, stored_as("starts")]
    entity_ids: Annotated[IntArray, stored_as("owner")]
    relation_ids: Annotated[IntArray, stored_as("group")]
    first_times: Annotated[IntArray, stored_as("first")]
    edge_indptr: Annotated[IntArray, stored_as("edges")]
    pairs_by_relation: Annotated[IntArray, stored_as("order")]
    relation_indptr: Annotated[IntArray, stored_as("bounds")]

    @classmethod
    def from_adjacency(cls, adjacency: Adjacency) -> Self:
        is_pair_start = np.ones(len(adjacency.relation_ids) + 1, bool)
        is_pair_start[1:-1] = adjacency.relation_ids[1:] != adjacency.relation_ids[:-1]
        is_pair_start[adjacency.indptr] = True
        edge_indptr = np.flatnonzero(is_pair_start)
        entity_indptr = np.searchsorted(edge_indptr, adjacency.indptr)
        pair_counts = np.diff(entity_indptr)
        entity_ids = np.arange(len(pair_counts), dtype=np.uint32).repeat(pair_counts)
        relation_ids = adjacency.relation_ids[edge_indptr[:-1]]
        first_times = np.minimum.reduceat(adjacency.times, edge_indptr[:-1])
        pairs_by_relation = lexsort_integers(relation_ids).astype(np.uint32)
        relation_indptr = build_indptr(relation_ids, adjacency.relation_count)
        return cls(
            entity_indptr,
            entity_ids,
            relation_ids,
            first_times,
            edge_indptr.astype(np.uint32),
            pairs_by_relation,
            relation_indptr,
        )

    def get_relation_pairs(self, relation_id: int) -> IntArray:
        """Return the indices of the pairs of `relation_id`, in order of entity."""
        start, end = self.relation_indptr[relation_id], self.relation_indptr[relation_id + 1]
        return self.pairs_by_relation[start:end]

    def find_edge_ranges(self, queries: Queries) -> tuple[IntArray, IntArray]:
        """Return each query's first edge index and edge count; both are 0 if it has no edge.

        An anchor id may be out of range.
        """
        anchor_ids = queries.anchor_ids.astype(np.int64)
        relation_ids = queries.relation_ids.astype(np.int64)
        return _find_edge_ranges(self, anchor_ids, relation_ids)


@njit(**NJIT_OPTIONS)
def find_pair(
    entity_indptr: IntArray, relation_ids: IntArray, entity_id: int, relation_id: int
) -> int:
    """Return the index of the pair (entity_id, relation_id) by binary search, or -1.

    `entity_indptr` and `relation_ids` are the arrays of an `EntityRelationIndex`.
    """
    low, high = entity_indptr[entity_id], entity_indptr[entity_id + 1]
    while low < high:
        middle = (low + high) // 2
        if relation_ids[middle] < relation_id:
            low = middle + 1
        else:
            high = middle
    is_found = low < entity_indptr[entity_id + 1] and relation_ids[low] == relation_id
    return int(low) if is_found else -1


@njit(**NJIT_OPTIONS)
def _find_edge_ranges(
    relation_index: EntityRelationIndex, anchor_ids: IntArray, relation_ids: IntArray
) -> tuple[IntArray, IntArray]:
    edge_starts = np.zeros_like(anchor_ids)
    edge_counts = np.zeros_like(anchor_ids)
    for row, anchor_id in enumerate(anchor_ids):
        if 0 <= anchor_id < len(relation_index.entity_indptr) - 1:
            pair = find_pair(
                relation_index.entity_indptr,
                relation_index.relation_ids,
                anchor_id,
                relation_ids[row],
            )
            if pair >= 0:
                edge_starts[row] = relation_index.edge_indptr[pair]
                edge_counts[row] = relation_index.edge_indptr[pair + 1] - edge_starts[row]
    return edge_starts, edge_counts


class EdgeHistory(NamedTuple):
    """The edges that have a position in history (time > 0), grouped by time.

    Attributes:
        indptr: [times + 1]. The edges of time t lead to entity_ids[indptr[t]:indptr[t + 1]].
        has_timed_edge: [entities]. Whether the entity has any such edge.
    """

    indptr: Annotated[IntArray, stored_as("starts")]
    entity_ids: Annotated[IntArray, stored_as("ends")]
    has_timed_edge: Annotated[BoolArray, stored_as("dated")]

    @classmethod
    def from_adjacency(cls, adjacency: Adjacency) -> Self:
        timed_edges = np.flatnonzero(adjacency.times)
        times = adjacency.times[timed_edges]
        entity_ids = adjacency.neighbor_ids[timed_edges][lexsort_integers(times)]
        has_timed_edge = np.bincount(entity_ids, minlength=len(adjacency.indptr) - 1) > 0
        indptr = build_indptr(times, len(adjacency.cumulative_counts))
        return cls(indptr, entity_ids, has_timed_edge)
