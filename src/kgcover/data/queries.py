"""Link-prediction queries, and the index of their known answers.

A *directed relation* is a predicate in one direction. For predicate p, relation id 2p predicts
tails and 2p + 1 predicts heads, as in PyKEEN's models with inverse triples. A query's *anchor* is
its given entity.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kgcover.common.arrays import IntArray, expand_ranges, lexsort_integers

DIRECTIONS = ("tail", "head")
# The time of a query to which all triples are visible.
LATEST_TIME = np.iinfo(np.int32).max - 1
# Later than every query: the time of an event that never occurs.
INFINITE_TIME = LATEST_TIME + 1


@dataclass(frozen=True)
class Queries:
    """Queries as parallel arrays. A triple is visible if its time is at most the query's `time`."""

    anchor_ids: IntArray
    relation_ids: IntArray
    answer_ids: IntArray
    time: IntArray

    @classmethod
    def from_triples(cls, triples: IntArray, time: IntArray | int = LATEST_TIME) -> Self:
        """Return n tail queries followed by n head queries for the [n, 3] `triples`."""
        head, predicate, tail = triples.astype(np.int32, copy=False).T
        times = np.broadcast_to(np.asarray(time, np.int32), head.shape)
        return cls(
            np.concatenate([head, tail]),
            np.concatenate([2 * predicate, 2 * predicate + 1]),
            np.concatenate([tail, head]),
            np.concatenate([times, times]),
        )

    @classmethod
    def from_anchors(cls, anchor_ids: IntArray, relation_ids: IntArray) -> Self:
        """Return queries at LATEST_TIME that have no true answer, so `answer_ids` is -1."""
        anchor_ids, relation_ids = anchor_ids.astype(np.int32), relation_ids.astype(np.int32)
        return cls(
            anchor_ids,
            relation_ids,
            np.full_like(anchor_ids, -1),
            np.full_like(anchor_ids, LATEST_TIME),
        )

    @property
    def keys(self) -> IntArray:
        """One int64 key for each (anchor, relation) pair, ordered by anchor first."""
        return (self.anchor_ids.astype(np.int64) << 32) | self.relation_ids

    def __len__(self) -> int:
        return len(self.anchor_ids)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(
            self.anchor_ids[rows], self.relation_ids[rows], self.answer_ids[rows], self.time[rows]
        )


class AnswerIndex:
    """Both directions of each triple, sorted by anchor and then by directed relation."""

    def __init__(self, triples: IntArray, time: IntArray | int = 0) -> None:
        edges = Queries.from_triples(triples, time)
        self.edges = edges[lexsort_integers(edges.relation_ids, edges.anchor_ids)]
        self.keys = self.edges.keys

    def count_answers(self, queries: Queries) -> IntArray:
        """Return the number of known answers of each of `queries`, regardless of time."""
        keys = queries.keys
        return np.searchsorted(self.keys, keys, "right") - np.searchsorted(self.keys, keys)

    def find_answers(self, queries: Queries) -> tuple[IntArray, IntArray]:
        """Return the known answers visible to `queries`, as (query indices, entity ids)."""
        rows, edge_indices = expand_ranges(
            np.searchsorted(self.keys, queries.keys), self.count_answers(queries)
        )
        is_visible = self.edges.time[edge_indices] <= queries.time[rows]
        return rows[is_visible], self.edges.answer_ids[edge_indices[is_visible]]
