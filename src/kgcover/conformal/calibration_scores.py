"""Per-query summaries for calibration, so that no [queries, entities] score block is retained."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, Any, Self

import numpy as np
from numba import njit

from kgcover.common.arrays import BoolArray, FloatArray, IntArray
from kgcover.common.numerics import NJIT_OPTIONS
from kgcover.common.records import stored_as
from kgcover.common.tensor_files import TensorRecord
from kgcover.conformal.thresholds import Thresholds


@cache
def compute_profile_ranks(entity_count: int) -> IntArray:
    """Return the ranks of a score profile: 1 to 50, then steps of 4% to `entity_count` or more."""
    ranks = [1]
    while ranks[-1] < entity_count:
        ranks.append(max(ranks[-1] + 1, int(ranks[-1] * 1.04)))
    return np.array(ranks)


@njit(**NJIT_OPTIONS)
def _interpolate_set_sizes(
    profiles: FloatArray,
    profile_ranks: IntArray,
    candidate_counts: IntArray,
    rows: IntArray,
    max_scores: FloatArray,
) -> FloatArray:
    """Return the set size of each of `rows` at `max_scores`, interpolated in its score profile."""
    sizes = np.zeros(len(rows))
    for i in range(len(rows)):
        scores = profiles[rows[i]]
        count = candidate_counts[rows[i]]
        low, high = 0, len(scores)
        while low < high:
            middle = (low + high) // 2
            if scores[middle] <= max_scores[i]:
                low = middle + 1
            else:
                high = middle
        if low == len(scores):
            sizes[i] = count
        elif low:
            fraction = (max_scores[i] - scores[low - 1]) / (scores[low] - scores[low - 1])
            rank_gap = min(profile_ranks[low], count) - profile_ranks[low - 1] - 1
            sizes[i] = profile_ranks[low - 1] + fraction * rank_gap
    return sizes


@dataclass(frozen=True)
class CalibrationScores(TensorRecord):
    """The nonconformity scores of labeled queries.

    Attributes:
        group_ids: [queries] The group of each query.
        scores: [queries] The nonconformity score of the true answer.
        ranks: [queries] The rank of the true answer, from 1.
        candidate_counts: [queries] The number of candidate answers.
        profiles: [queries, m] The scores at the ranks of `compute_profile_ranks`. m is 0 if set
            sizes are not needed. A size estimated from it is exact up to 50, and within 4% above.
    """

    group_ids: Annotated[IntArray, stored_as("group")]
    scores: Annotated[FloatArray, stored_as("score")]
    ranks: Annotated[IntArray, stored_as("rank")]
    candidate_counts: Annotated[IntArray, stored_as("candidates")]
    profiles: Annotated[FloatArray, stored_as("profile")]
    entity_count: Annotated[int, stored_as("entities")]

    @classmethod
    def from_scores(cls, group_ids: IntArray, scores: FloatArray) -> Self:
        """Return an instance without ranks or profiles, for thresholds with no rank cap."""
        ones = np.ones(len(group_ids), np.int64)
        return cls(group_ids, scores, ones, ones, np.zeros((len(group_ids), 0)), 1)

    def __len__(self) -> int:
        return len(self.group_ids)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(
            self.group_ids[rows],
            self.scores[rows],
            self.ranks[rows],
            self.candidate_counts[rows],
            self.profiles[rows],
            self.entity_count,
        )

    def drop_profiles(self) -> Self:
        """Return a copy without the profiles, which makes row selection cheap."""
        return replace(self, profiles=self.profiles[:, :0])

    def is_covered(self, thresholds: Thresholds) -> BoolArray:
        """Return whether each query's true answer is in its prediction set under `thresholds`."""
        return thresholds.is_in_set(self.group_ids, self.scores, self.ranks)

    def estimate_set_sizes_at(
        self, rows: IntArray, max_score: Any, rank_cap: Any, rank_floor: Any
    ) -> FloatArray:
        """Estimate the set sizes of `rows`. Each limit is a scalar or has one value per row."""
        max_scores = np.zeros(len(rows)) + max_score
        sizes = _interpolate_set_sizes(
            self.profiles,
            compute_profile_ranks(self.entity_count),
            self.candidate_counts,
            rows,
            max_scores,
        )
        min_sizes = np.minimum(rank_floor, self.candidate_counts[rows])
        return np.maximum(np.minimum(sizes, rank_cap), min_sizes)

    def estimate_set_sizes(
        self, thresholds: Thresholds, rows: IntArray | None = None
    ) -> FloatArray:
        """Estimate the set sizes under `thresholds` of `rows`, or of all queries if it is None."""
        rows = np.arange(len(self)) if rows is None else rows
        group_ids = self.group_ids[rows]
        return self.estimate_set_sizes_at(
            rows,
            thresholds.max_scores[group_ids] + thresholds.tolerance,
            thresholds.rank_caps[group_ids],
            thresholds.rank_floors[group_ids],
        )
