"""Adaptive conformal inference (Gibbs and Candès 2021), the baseline for monitoring policies."""

import numpy as np
import polars as pl

from kgcover.common.arrays import FloatArray
from kgcover.conformal.calibration_scores import CalibrationScores
from kgcover.conformal.quantiles import compute_conformal_threshold, compute_min_sample_size
from kgcover.conformal.thresholds import NO_RANK_CAP
from kgcover.data.queries import LATEST_TIME, Queries
from kgcover.inference.loaded_release import LoadedRelease
from kgcover.monitoring.outcomes import IS_ANSWERABLE
from kgcover.scoring.calibration import compute_calibration_scores

STEP_SIZE = 0.005  # The paper's step size.
SCORE_WINDOW_SIZE = 1000  # A relation's quantile uses this many of its newest scores.


def _encode_queries(release: LoadedRelease, outcomes: pl.DataFrame) -> Queries:
    """Return the query of each row of the answerable `outcomes`, in the ids of `release`."""
    head_ids, tail_ids = (
        np.array([release.entities.resolve_id(label) for label in outcomes[column]], np.int32)
        for column in ("head", "tail")
    )
    relation_ids = outcomes["group"].to_numpy().astype(np.int32)
    is_tail_query = relation_ids % 2 == 0
    return Queries(
        anchor_ids=np.where(is_tail_query, head_ids, tail_ids),
        relation_ids=relation_ids,
        answer_ids=np.where(is_tail_query, tail_ids, head_ids),
        time=np.full(len(relation_ids), LATEST_TIME, np.int32),
    )


class AdaptiveConformalBaseline:
    """Online thresholds with one quantile level per directed relation.

    A level falls slightly with each covered query and rises with each miss. A directed relation
    with too few scores for `target_coverage` takes its quantile from the scores of all relations.
    """

    def __init__(self, calibration_scores: CalibrationScores, target_coverage: float) -> None:
        self.relation_ids = calibration_scores.group_ids
        self.scores = calibration_scores.scores
        self.target_coverage = target_coverage
        self.quantile_levels: dict[int, float] = {}

    def _compute_threshold(self, relation_id: int) -> float:
        """Return the conformal threshold of `relation_id` at its current quantile level."""
        scores: FloatArray = self.scores[self.relation_ids == relation_id][-SCORE_WINDOW_SIZE:]
        if len(scores) < compute_min_sample_size(self.target_coverage):
            scores = self.scores
        quantile_level = np.clip(
            self.quantile_levels.get(relation_id, self.target_coverage),
            0.001,
            len(scores) / (len(scores) + 1.001),
        )
        return compute_conformal_threshold(scores, float(quantile_level))

    def evaluate_and_update(self, release: LoadedRelease, outcomes: pl.DataFrame) -> pl.DataFrame:
        """Re-evaluate one batch's `outcomes` at the current levels, then update the levels.

        The batch is scored with `release`, and its scores join the calibration scores. Unanswerable
        rows are returned unchanged, after the answerable ones.
        """
        answerable = outcomes.filter(IS_ANSWERABLE)
        queries = _encode_queries(release, answerable)
        (batch_scores,) = compute_calibration_scores(
            release.scorer, queries, [release.settings.score]
        )
        unique_ids, inverse_indices = np.unique(queries.relation_ids, return_inverse=True)
        relation_thresholds = [self._compute_threshold(id_) for id_ in unique_ids.tolist()]
        thresholds = np.array(relation_thresholds)[inverse_indices]
        covered = batch_scores.scores <= thresholds

        coverage_deficits = np.bincount(inverse_indices, self.target_coverage - covered)
        for relation_id, deficit in zip(unique_ids.tolist(), coverage_deficits, strict=True):
            level = self.quantile_levels.get(relation_id, self.target_coverage)
            self.quantile_levels[relation_id] = level + STEP_SIZE * deficit
        self.relation_ids = np.append(self.relation_ids, queries.relation_ids)
        self.scores = np.append(self.scores, batch_scores.scores)

        query_indices = np.arange(len(batch_scores))
        set_sizes = batch_scores.estimate_set_sizes_at(query_indices, thresholds, NO_RANK_CAP, 0)
        answerable = answerable.with_columns(
            covered=covered, size=set_sizes.round().astype(np.int64), guarantee=pl.lit("borrowed")
        )
        return answerable.vstack(outcomes.filter(~IS_ANSWERABLE))
