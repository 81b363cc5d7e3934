"""Thresholds and p-values from the calibration scores and ranks of one partition."""

import math
from fractions import Fraction

import numpy as np

from kgcover.common.arrays import FloatArray, IntArray
from kgcover.conformal.calibration_scores import CalibrationScores
from kgcover.conformal.quantiles import (
    compute_conformal_index,
    compute_conformal_threshold,
    to_fraction,
)
from kgcover.conformal.thresholds import NO_RANK_CAP, Threshold

MIN_QUERIES_FOR_RANK_CAP = 40
MIN_SIZE_REDUCTION = 0.05


def compute_lexicographic_threshold(
    scores: FloatArray,
    ranks: IntArray,
    rank_cap: int,
    target_coverage: float,
    confidence: float | None = None,
) -> Threshold:
    """Return the conformal quantile of the pairs (rank > rank_cap, score), in lexicographic order.

    The coverage guarantee is exact if `rank_cap` was chosen independently of `scores` and `ranks`.
    If the quantile lies beyond the cap, the cap becomes the threshold's rank floor.
    """
    quantile_index = compute_conformal_index(len(scores), target_coverage, confidence)
    if quantile_index > len(scores):
        return Threshold(math.inf)
    exceeds_cap = ranks > rank_cap
    row = np.lexsort((scores, exceeds_cap))[quantile_index - 1]
    if exceeds_cap[row]:
        return Threshold(float(scores[row]), rank_floor=rank_cap)
    return Threshold(float(scores[row]), rank_cap)


def compute_condkgcp_threshold(
    scores: FloatArray,
    ranks: IntArray,
    target_coverage: float,
    gamma: float,
    confidence: float | None = None,
) -> Threshold:
    """Return the threshold of CondKGCP's dual calibration, as published.

    The rank cap is chosen on the same `ranks` that calibrate, so the guarantee is not exact. The
    score quantile's level is raised by `gamma` times the miscoverage that the cap causes.
    """
    n = len(scores)
    miscoverage = 1 - to_fraction(target_coverage)
    if not n:
        return Threshold(math.inf)
    rank_cap = int(np.sort(ranks)[n - math.ceil(miscoverage * n)])
    rank_miscoverage = Fraction(int(np.count_nonzero(ranks > rank_cap)), n)
    score_level = 1 - miscoverage + to_fraction(gamma) * rank_miscoverage
    return Threshold(compute_conformal_threshold(scores, score_level, confidence), rank_cap)


def _estimate_mean_set_size(
    data: CalibrationScores, rows: IntArray, rank_cap: int, target_coverage: float
) -> float:
    """Return the mean set size of `data[rows]` under the threshold that they calibrate."""
    threshold = compute_lexicographic_threshold(
        data.scores[rows], data.ranks[rows], rank_cap, target_coverage
    )
    return float(data.estimate_set_sizes_at(rows, *threshold).mean())


def select_rank_cap(validation: CalibrationScores, rows: IntArray, target_coverage: float) -> int:
    """Return the rank cap that most reduces the mean set size at `target_coverage`.

    The reduction must exceed MIN_SIZE_REDUCTION on both halves of `validation[rows]`. If it does
    not, or there are fewer than MIN_QUERIES_FOR_RANK_CAP rows, the result is NO_RANK_CAP.
    """
    if len(rows) < MIN_QUERIES_FOR_RANK_CAP:
        return NO_RANK_CAP
    levels = target_coverage + (1 - target_coverage) * np.array([0.2, 0.4, 0.6, 0.8, 1])
    caps = [NO_RANK_CAP, *np.quantile(validation.ranks[rows], levels, method="higher").tolist()]
    sizes = np.array(
        [
            [_estimate_mean_set_size(validation, half, cap, target_coverage) for cap in caps]
            for half in (rows[::2], rows[1::2])
        ]
    )
    worst_size_ratios = (sizes / np.maximum(sizes[:, :1], 1e-9)).max(0)
    if worst_size_ratios.min() < 1 - MIN_SIZE_REDUCTION:
        return int(caps[worst_size_ratios.argmin()])
    return NO_RANK_CAP


def compute_p_value(
    score: float,
    calibration_scores: FloatArray,
    rank: int = 0,
    calibration_ranks: IntArray | int = 0,
    rank_cap: int = NO_RANK_CAP,
) -> float:
    """Return (1 + calibration triples at least as nonconforming) / (1 + calibration triples).

    As in `compute_lexicographic_threshold`, a triple ranked beyond `rank_cap` is more nonconforming
    than every triple within it.

    >>> compute_p_value(18.5, np.arange(1.0, 20.0)), compute_p_value(99, np.zeros(0))
    (0.1, 1.0)
    """
    calibration_exceeds_cap = np.greater(calibration_ranks, rank_cap)
    exceeds_cap = rank > rank_cap
    is_as_extreme = (calibration_exceeds_cap > exceeds_cap) | (
        (calibration_exceeds_cap == exceeds_cap) & (calibration_scores >= score)
    )
    return (1 + int(np.count_nonzero(is_as_extreme))) / (1 + len(calibration_scores))
