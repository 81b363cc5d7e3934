"""Conformal p-values from the calibration scores that a release stores."""

from pathlib import Path

from kgcover.common.arrays import split_indices_by_group
from kgcover.conformal.threshold_selection import compute_p_value
from kgcover.conformal.thresholds import NO_RANK_CAP, Thresholds
from kgcover.registry.loading import load_calibration


class PValueCalculator:
    """Computes p-values against the calibration scores stored at `path`.

    `cap_in_score` is whether the rank caps of `thresholds` are part of the nonconformity score.
    """

    def __init__(self, path: Path, thresholds: Thresholds, cap_in_score: bool) -> None:
        self.calibration_scores, self.cold_start_scores, _ = load_calibration(path)
        self.rows_by_relation = split_indices_by_group(
            self.calibration_scores.group_ids, len(thresholds.max_scores)
        )
        self.rank_caps = [
            (rank_floor or rank_cap) if cap_in_score else NO_RANK_CAP
            for rank_cap, rank_floor in zip(
                thresholds.rank_caps.tolist(), thresholds.rank_floors.tolist(), strict=True
            )
        ]

    def compute_p_value(
        self,
        relation_id: int,
        score: float,
        rank: int,
        is_cold_start_anchor: bool,
        is_cold_start_answer: bool,
    ) -> float:
        """Return the p-value of `score` and `rank` among the calibration scores of `relation_id`.

        For a cold-start anchor or answer, return the larger of that and the p-value among the
        corresponding cold-start calibration scores.
        """
        rows = self.rows_by_relation[relation_id]
        cold_start_scores = self.cold_start_scores
        relation_p_value = compute_p_value(
            score,
            self.calibration_scores.scores[rows],
            rank,
            self.calibration_scores.ranks[rows],
            self.rank_caps[relation_id],
        )
        if (is_cold_start_anchor or is_cold_start_answer) and cold_start_scores.scores is not None:
            is_comparable = cold_start_scores.relation_ids == relation_id
            is_comparable &= cold_start_scores.is_cold_anchor == is_cold_start_anchor
            cold_start_p_value = compute_p_value(score, cold_start_scores.scores[is_comparable])
            return max(relation_p_value, cold_start_p_value)
        return relation_p_value
