"""Thresholds, which map scores and ranks to prediction sets."""

from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple, Self

import numpy as np

from kgcover.common.arrays import BoolArray, FloatArray, IntArray
from kgcover.common.records import stored_as
from kgcover.common.tensor_files import TensorRecord
from kgcover.conformal.scores import SOFTMAX_SCORE_NAMES, Ranking
from kgcover.settings import ScoreSettings

NO_RANK_CAP = 2**31 - 1
# A float32 score differs by up to about 1e-5 between block sizes and between processors.
SCORE_TOLERANCE = 1e-4


class Threshold(NamedTuple):
    """The membership rule of a prediction set.

    A candidate is a member if rank ≤ rank_floor, or if score ≤ max_score and rank ≤ rank_cap.
    """

    max_score: float
    rank_cap: int = NO_RANK_CAP
    rank_floor: int = 0


@dataclass(frozen=True)
class Thresholds(TensorRecord):
    """One `Threshold` per group, as parallel arrays of shape [groups].

    Attributes:
        partition_ids: The partition of the calibration data that each threshold comes from.
        is_exact: Whether the group's coverage guarantee is exact rather than approximate.
        cold_start_anchor_scores: A query about a cold-start entity also includes every candidate
            with at most this score. None if there are no cold-start entities.
        cold_start_answer_scores: Every query also includes the cold-start candidates with at most
            this score.
    """

    max_scores: Annotated[FloatArray, stored_as("score")]
    rank_caps: Annotated[IntArray, stored_as("cap")]
    rank_floors: Annotated[IntArray, stored_as("floor")]
    partition_ids: Annotated[IntArray, stored_as("partition")]
    is_exact: Annotated[BoolArray, stored_as("own")]
    cold_start_anchor_scores: Annotated[FloatArray | None, stored_as("new_anchor")] = None
    cold_start_answer_scores: Annotated[FloatArray | None, stored_as("new_answer")] = None
    # Added to every score threshold, so that rounding cannot exclude an answer that ties with one.
    # Releases before format 6 have none.
    tolerance: Annotated[float, stored_as("tolerance")] = 0.0

    @classmethod
    def from_list(
        cls, thresholds: list[Threshold], partition_ids: IntArray, is_exact: BoolArray
    ) -> Self:
        max_scores, rank_caps, rank_floors = map(np.array, zip(*thresholds, strict=True))
        return cls(max_scores, rank_caps, rank_floors, partition_ids, is_exact)

    def copy_with_tolerance(self, settings: ScoreSettings) -> Self:
        """Return a copy with the rounding tolerance of the score that `settings` names.

        APS and RAPS get none: they are randomized, so they do not tie, and they crowd near 1.
        """
        return replace(self, tolerance=0.0 if settings.name in ("aps", "raps") else SCORE_TOLERANCE)

    def is_in_set(self, group_ids: IntArray, scores: FloatArray, ranks: IntArray) -> BoolArray:
        """Return whether each candidate is in its group's set, ignoring cold-start thresholds."""
        is_below_threshold = scores <= self.max_scores[group_ids] + self.tolerance
        is_within_cap = ranks <= self.rank_caps[group_ids]
        return (is_below_threshold & is_within_cap) | (ranks <= self.rank_floors[group_ids])

    def compute_min_logits(
        self, group_ids: IntArray, ranking: Ranking, settings: ScoreSettings
    ) -> FloatArray:
        """Return [queries, 1]: the minimum logit of a member of each query's prediction set.

        A softmax score is inverted directly, and only the queries whose set is limited by a rank
        cap or floor are sorted. Other scores need a search for every query.
        """
        min_logits = np.empty((len(group_ids), 1), np.float32)
        rows = np.arange(len(group_ids))
        if settings.name in SOFTMAX_SCORE_NAMES:
            min_logits = ranking.invert_softmax_score(self.max_scores[group_ids] + self.tolerance)
            sizes = ranking.compute_ranks(min_logits)[:, 0]
            rows = rows[(sizes > self.rank_caps[group_ids]) | (sizes < self.rank_floors[group_ids])]
        if len(rows):
            ranking = ranking.select_rows(rows) if len(rows) < len(group_ids) else ranking
            sizes = self.compute_set_sizes(group_ids[rows], ranking, settings)[:, None]
            min_logits[rows] = np.where(sizes > 0, ranking.get_logits_at_ranks(sizes), np.inf)
        return min_logits

    def compute_set_sizes(
        self, group_ids: IntArray, ranking: Ranking, settings: ScoreSettings
    ) -> IntArray:
        """Return exact set sizes, by a 32-ary search: each set is a prefix of the ranking."""
        low, high = np.zeros_like(ranking.candidate_counts), ranking.candidate_counts
        steps = np.arange(1, 33)
        while (low < high).any():
            probe_ranks = low[:, None] - (low - high)[:, None] * steps // len(steps)
            logits = ranking.get_logits_at_ranks(probe_ranks)
            in_set = self.is_in_set(
                group_ids[:, None],
                ranking.compute_scores(logits, settings),
                ranking.compute_ranks(logits),
            )
            low = np.where(in_set, probe_ranks, low[:, None]).max(1)
            high = np.maximum(low, np.where(in_set, high[:, None], probe_ranks - 1).min(1))
        return low
