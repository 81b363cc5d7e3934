"""Scoring how well an entity matches the known anchors of a directed relation."""

import numpy as np
from numba import njit

from kgcover.common.arrays import FloatArray, IntArray
from kgcover.common.numerics import NJIT_OPTIONS
from kgcover.scoring.features.adjacency import EntityRelationIndex, find_pair

# An entity is an outlier for a directed relation if its compatibility is below OUTLIER_FACTOR
# times the OUTLIER_QUANTILE quantile of the members' compatibilities.
OUTLIER_QUANTILE = 0.02
OUTLIER_FACTOR = 0.5


@njit(**NJIT_OPTIONS)
def _count_cooccurrences(relation_index: EntityRelationIndex, member_ids: IntArray) -> IntArray:
    """Return, for each directed relation, the number of `member_ids` that have it."""
    cooccurrence_counts = np.zeros(len(relation_index.relation_indptr) - 1, np.int64)
    offsets = relation_index.entity_indptr
    for entity_id in member_ids:
        for relation_id in relation_index.relation_ids[offsets[entity_id] : offsets[entity_id + 1]]:
            cooccurrence_counts[relation_id] += 1
    return cooccurrence_counts


@njit(**NJIT_OPTIONS)
def _compute_compatibility(
    relation_index: EntityRelationIndex,
    cooccurrence_counts: IntArray,
    relation_id: int,
    entity_ids: IntArray,
) -> FloatArray:
    """Return the compatibility of each of `entity_ids` with `relation_id`.

    `cooccurrence_counts` has shape [relation_count], and comes from `_count_cooccurrences`.
    """
    member_counts = relation_index.relation_indptr[1:] - relation_index.relation_indptr[:-1]
    # Members get leave-one-out rates, so that an entity does not count toward its own score.
    member_rates = (cooccurrence_counts - 1) / (member_counts + 1)
    nonmember_rates = cooccurrence_counts / (member_counts + 2)
    nonmember_rates[relation_id] = member_rates[relation_id] = 0
    offsets = relation_index.entity_indptr
    relation_ids = relation_index.relation_ids
    scores = np.zeros(len(entity_ids))
    for row, entity_id in enumerate(entity_ids):
        is_member, nonmember_sum, member_sum = 0, 0.0, 0.0
        for entry in range(np.uint64(offsets[entity_id]), np.uint64(offsets[entity_id + 1])):
            is_member += relation_ids[entry] == relation_id
            nonmember_sum += nonmember_rates[relation_ids[entry]]
            member_sum += member_rates[relation_ids[entry]]
        other_relation_count = offsets[entity_id + 1] - offsets[entity_id] - is_member
        scores[row] = (member_sum if is_member else nonmember_sum) / max(other_relation_count, 1)
    return scores


class AnchorCompatibility:
    """Scores entities as anchors of a directed relation, from the other relations they have.

    The members of a directed relation r are the entities that have an edge of r. An entity's
    compatibility with r is the mean, over its other directed relations s, of the smoothed
    probability that a member of s is also a member of r.
    """

    def __init__(self, relation_index: EntityRelationIndex) -> None:
        self.relation_index = relation_index
        self.entity_count = len(relation_index.entity_indptr) - 1
        self._baselines: dict[int, tuple[IntArray, IntArray, float]] = {}

    def _get_member_ids(self, relation_id: int) -> IntArray:
        return self.relation_index.entity_ids[self.relation_index.get_relation_pairs(relation_id)]

    def compute_scores(self, relation_id: int, entity_ids: IntArray) -> FloatArray:
        """Return the compatibility of each of `entity_ids` with `relation_id`."""
        cooccurrence_counts = _count_cooccurrences(
            self.relation_index, self._get_member_ids(relation_id)
        )
        return _compute_compatibility(
            self.relation_index, cooccurrence_counts, relation_id, entity_ids.astype(np.uint32)
        )

    def _compute_baseline(self, relation_id: int) -> tuple[IntArray, IntArray, float]:
        """Return the members' directed relations, the member count of each, and a low quantile.

        The quantile is the OUTLIER_QUANTILE of the compatibilities of those members that have
        another directed relation too.
        """
        member_ids = self._get_member_ids(relation_id)
        offsets = self.relation_index.entity_indptr
        cooccurrence_counts = _count_cooccurrences(self.relation_index, member_ids)
        comparable_ids = member_ids[offsets[member_ids + 1] - offsets[member_ids] > 1]
        scores = _compute_compatibility(
            self.relation_index, cooccurrence_counts, relation_id, comparable_ids
        )
        quantile_score = np.quantile(scores, OUTLIER_QUANTILE, method="lower") if len(scores) else 0
        relation_ids = np.flatnonzero(cooccurrence_counts)
        return relation_ids, cooccurrence_counts[relation_ids], float(quantile_score)

    def is_outlier(self, entity_id: int, relation_id: int) -> bool:
        """Return whether `entity_id` is an atypical anchor for `relation_id`. A member never is."""
        index = self.relation_index
        if find_pair(index.entity_indptr, index.relation_ids, entity_id, relation_id) >= 0:
            return False
        if relation_id not in self._baselines:
            self._baselines[relation_id] = self._compute_baseline(relation_id)
        relation_ids, counts, quantile_score = self._baselines[relation_id]
        cooccurrence_counts = np.zeros(len(self.relation_index.relation_indptr) - 1, np.int64)
        cooccurrence_counts[relation_ids] = counts
        scores = _compute_compatibility(
            self.relation_index, cooccurrence_counts, relation_id, np.array([entity_id], np.uint32)
        )
        return bool(scores[0] < OUTLIER_FACTOR * quantile_score)
