"""A candidate's coverage guarantee for each directed relation, and its test metrics."""

from dataclasses import asdict
from typing import Any

import numpy as np

from kgcover.common.arrays import FloatArray, IntArray, split_indices_by_group
from kgcover.conformal.calibration_scores import CalibrationScores
from kgcover.conformal.calibrator import ConformalCalibrator
from kgcover.conformal.metrics import MetricAccumulator
from kgcover.conformal.quantiles import (
    compute_conformal_index,
    compute_coverage_interval,
    compute_min_sample_size,
)
from kgcover.conformal.thresholds import NO_RANK_CAP, Thresholds
from kgcover.data.queries import DIRECTIONS
from kgcover.registry.manifest import HIGH_RANK_CUTOFF, CoverageGuarantee, ReleaseMetrics


def _compute_group_means(group_ids: IntArray, values: Any, group_count: int) -> list[float | None]:
    """Return the mean of `values` for each group, or None for an empty group."""
    sums = np.bincount(group_ids, values, group_count)
    counts = np.bincount(group_ids, minlength=group_count)
    return [
        float(total / count) if count else None for total, count in zip(sums, counts, strict=True)
    ]


def _project_to_2d(vectors: FloatArray) -> FloatArray:
    """Project `vectors` onto two principal components, for the report's plot of the partitions.

    Input that is too small or constant is spaced along the x-axis instead.
    """
    from scipy.sparse.linalg import svds

    centered = vectors - vectors.mean(0)
    if min(centered.shape) <= 2 or not centered.any():
        return np.column_stack([np.arange(len(vectors)), np.zeros(len(vectors))])
    return np.round(svds(centered.astype(float), 2, random_state=0)[0], 4)


def compute_guarantees(
    calibrator: ConformalCalibrator,
    thresholds: Thresholds,
    predicate_labels: list[str],
    calibration: CalibrationScores,
    test: CalibrationScores,
) -> tuple[list[CoverageGuarantee], ReleaseMetrics]:
    """Return the CoverageGuarantee of each directed relation, and the overall test metrics.

    Coverage is measured on test triples only. Set size does not depend on the true answer, so each
    relation's mean set size also includes the validation queries.
    """
    relation_count = 2 * len(predicate_labels)
    validation = calibrator.validation
    is_covered = test.is_covered(thresholds)
    set_sizes = test.estimate_set_sizes(thresholds)
    coverage = _compute_group_means(test.group_ids, is_covered, relation_count)
    mean_size = _compute_group_means(
        np.append(test.group_ids, validation.group_ids),
        np.append(set_sizes, validation.estimate_set_sizes(thresholds)),
        relation_count,
    )
    calibration_counts = np.bincount(calibration.group_ids, minlength=relation_count).tolist()
    test_counts = np.bincount(test.group_ids, minlength=relation_count).tolist()
    coordinates = _project_to_2d(calibrator.predicate_vectors)
    is_missed = ~calibration.is_covered(thresholds)
    rows_by_relation = split_indices_by_group(calibration.group_ids, relation_count)

    def make_guarantee(relation_id: int) -> CoverageGuarantee:
        target_coverage = float(calibrator.target_coverages[relation_id // 2])
        calibration_count = calibration_counts[relation_id]
        is_calibrated = thresholds.is_exact[relation_id]
        rank_cap = int(thresholds.rank_floors[relation_id] or thresholds.rank_caps[relation_id])
        rows = rows_by_relation[relation_id]
        misses = is_missed[rows]
        reverse_misses = is_missed[rows_by_relation[relation_id ^ 1]]
        double_miss_count = 0
        if len(misses) == len(reverse_misses):
            double_miss_count = int((misses & reverse_misses).sum())
        stratum_id = relation_id // calibrator.groups_per_stratum
        confidence = calibrator.get_confidence(stratum_id, calibration_count, calibration)
        quantile_index = compute_conformal_index(calibration_count, target_coverage, confidence)
        interval = None
        if is_calibrated:
            interval = compute_coverage_interval(calibration_count, quantile_index)
        return CoverageGuarantee(
            predicate=predicate_labels[relation_id // 2],
            direction=DIRECTIONS[relation_id % 2],
            target_coverage=target_coverage,
            guarantee_type="own" if is_calibrated else "borrowed",
            calibration_count=calibration_count,
            min_calibration_count=compute_min_sample_size(
                target_coverage, calibrator.settings.confidence
            ),
            interval=interval,
            test_count=test_counts[relation_id],
            coverage=coverage[relation_id],
            mean_size=mean_size[relation_id],
            rank_cap=None if rank_cap == NO_RANK_CAP else rank_cap,
            partition=int(thresholds.partition_ids[relation_id]),
            plot_coordinates=coordinates[relation_id // 2].tolist(),
            miss_count=int(misses.sum()),
            double_miss_count=double_miss_count,
            high_rank_count=int((calibration.ranks[rows] > HIGH_RANK_CUTOFF).sum()),
        )

    test_metrics = {}
    if len(test):
        accumulator = MetricAccumulator(test.group_ids // 2, len(predicate_labels))
        accumulator.add_outcomes(np.arange(len(test)), is_covered, set_sizes)
        test_metrics = asdict(accumulator.compute_metrics(calibrator.target_coverages))
        test_metrics["mrr"] = float((1 / test.ranks).mean())
    calibrated_count = int(thresholds.is_exact.sum())
    metrics = ReleaseMetrics(
        calibrated_count=calibrated_count,
        approximate_count=relation_count - calibrated_count,
        **test_metrics,
    )
    return list(map(make_guarantee, range(relation_count))), metrics
