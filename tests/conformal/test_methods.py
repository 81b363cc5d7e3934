import math

import numpy as np
import pytest

from kgcover.conformal.calibration_scores import CalibrationScores, compute_profile_ranks
from kgcover.conformal.calibrator import ConformalCalibrator
from kgcover.conformal.metrics import MetricAccumulator
from kgcover.conformal.threshold_selection import compute_condkgcp_threshold
from kgcover.conformal.thresholds import NO_RANK_CAP
from kgcover.settings import CalibrateSettings

ENTITY_COUNT = 1000


def simulate_scores(rng, query_counts, with_profiles=False):
    """Return calibration scores with `query_counts[g]` queries in group g. Odd groups are harder.

    Half of the queries have a flat score profile, so a low threshold includes hundreds of entities.
    """
    group_ids = np.repeat(np.arange(len(query_counts)), query_counts)
    query_count = len(group_ids)
    ranks = np.ceil(rng.exponential(5, query_count)).astype(int)
    slopes = rng.choice([0.001, 0.2], query_count)
    offsets = group_ids % 2 * 2 + rng.random(query_count)
    profile_ranks = compute_profile_ranks(ENTITY_COUNT)[: None if with_profiles else 0]
    profiles = offsets[:, None] + slopes[:, None] * profile_ranks
    candidate_counts = np.full(query_count, ENTITY_COUNT)
    return CalibrationScores(
        group_ids, offsets + slopes * ranks, ranks, candidate_counts, profiles, ENTITY_COUNT
    )


def make_calibrator(validation, targets=0.9, **settings):
    predicate_count = (validation.group_ids.max() + 1) // 2
    predicate_vectors = np.arange(predicate_count)[:, None] ** 2.0
    return ConformalCalibrator(
        CalibrateSettings(**settings),
        predicate_vectors,
        np.full(predicate_count, targets),
        validation,
    )


def estimate_coverage(calibrator, n, rng, trial_count=1500):
    """Return two groups' mean coverage and its standard error, with n calibration scores each."""
    coverages = np.empty((trial_count, 2))
    for trial in range(trial_count):
        test_scores = simulate_scores(rng, [40, 40])
        thresholds = calibrator.calibrate(simulate_scores(rng, [n, n]))
        coverages[trial] = test_scores.is_covered(thresholds).reshape(2, -1).mean(1)
    return coverages.mean(0), coverages.std(0) / math.sqrt(trial_count)


@pytest.mark.parametrize("n", [9, 11, 21, 51])
def test_group_coverage_is_exact_for_the_default_method_and_not_for_kgcp(n):
    rng = np.random.default_rng(n)
    validation = simulate_scores(rng, [400, 400], with_profiles=True)
    exact_coverage = math.ceil((n + 1) * 9 / 10) / (n + 1)
    calibrator = make_calibrator(validation)
    assert all(cap < NO_RANK_CAP for cap in calibrator.rank_caps)
    coverage, standard_error = estimate_coverage(calibrator, n, rng)
    assert (abs(coverage - exact_coverage) < 3.5 * standard_error).all()
    coverage, standard_error = estimate_coverage(make_calibrator(validation, method="kgcp"), n, rng)
    assert (abs(coverage - exact_coverage) > 3.5 * standard_error).all()


def test_selected_rank_cap_reduces_set_size():
    rng = np.random.default_rng(0)
    validation, data = (simulate_scores(rng, [400, 400], with_profiles=True) for _ in range(2))
    sizes = [
        make_calibrator(validation, rank_cap=cap)
        .evaluate_random_splits(data, 5, 0)
        .compute_metrics(np.array([0.9]))
        .size
        for cap in (True, False)
    ]
    assert sizes[0] < sizes[1] / 2


@pytest.mark.parametrize("gamma", [0.01, 0.5, 1])
@pytest.mark.parametrize(("n", "bound_holds"), [(2000, True), (11, False)])
def test_condkgcp_coverage_bounds_hold_only_in_large_samples(gamma, n, bound_holds):
    rng = np.random.default_rng(1)
    coverages, rank_miss_rates = [], []
    test_scores = simulate_scores(rng, [20_000])
    for _ in range(200):
        data = simulate_scores(rng, [n])
        threshold = compute_condkgcp_threshold(data.scores, data.ranks, 0.9, gamma)
        is_covered = (test_scores.scores <= threshold.max_score) & (
            test_scores.ranks <= threshold.rank_cap
        )
        coverages.append(np.mean(is_covered))
        rank_miss_rates.append(np.mean(data.ranks > threshold.rank_cap))
    coverage, rank_miss_rate = np.mean(coverages), np.mean(rank_miss_rates)
    assert rank_miss_rate < 0.1
    assert coverage <= 0.9 + gamma * rank_miss_rate + 1 / (n + 1) + 0.005
    if bound_holds or gamma == 1:
        assert (coverage >= 0.9 - (1 - gamma) * rank_miss_rate - 0.005) == bound_holds


def test_rare_group_borrows_scores_without_changing_its_neighbors_thresholds():
    rng = np.random.default_rng(0)
    validation = simulate_scores(rng, [5] * 6)
    data = simulate_scores(rng, [200, 200, 200, 200, 8, 9])
    merged = make_calibrator(validation, merging="manhattan").calibrate(data)
    unmerged = make_calibrator(validation, merging="none").calibrate(data)
    assert merged.is_exact.tolist() == [True] * 4 + [False, True]
    assert np.array_equal(merged.max_scores[merged.is_exact], unmerged.max_scores[merged.is_exact])
    assert (merged.partition_ids[4], unmerged.max_scores[4]) == (2, np.inf)
    assert merged.max_scores[4] < np.inf
    condkgcp_thresholds = make_calibrator(
        validation, method="condkgcp", phi=11, gamma=0.5
    ).calibrate(data)
    assert condkgcp_thresholds.partition_ids.tolist() == [0, 1, 2, 3, 2, 3]


def test_rare_group_with_higher_scores_than_neighbors_covers_n_over_n_plus_1():
    rng = np.random.default_rng(0)
    calibrator = make_calibrator(simulate_scores(rng, [1] * 4))
    test_scores = simulate_scores(rng, [0, 0, 0, 2000])
    test_scores.scores[:] += 50
    coverages = []
    for _ in range(400):
        data = simulate_scores(rng, [100, 100, 100, 4])
        data.scores[-4:] += 50
        coverages.append(test_scores.is_covered(calibrator.calibrate(data)).mean())
    assert np.mean(coverages) == pytest.approx(4 / 5, abs=0.03)


@pytest.mark.parametrize(
    ("settings", "is_exact"),
    [
        ({}, True),
        ({"method": "mcp"}, True),
        ({"method": "condkgcp", "rank_cap": False, "phi": 11}, True),
        ({"method": "condkgcp"}, False),
        ({"method": "kgcp"}, False),
        ({"method": "clustercp"}, False),
        ({"by_direction": False}, False),
        ({"phi": 100}, False),
        ({"targets": 0.99}, False),
        ({"confidence": 0.999}, False),
    ],
)
def test_is_exact_is_set_only_for_exact_guarantees(settings, is_exact):
    rng = np.random.default_rng(0)
    calibrator = make_calibrator(simulate_scores(rng, [40] * 8, with_profiles=True), **settings)
    thresholds = calibrator.calibrate(simulate_scores(rng, [50] * 8))
    assert thresholds.is_exact.tolist() == [is_exact] * 8


def test_clustercp_separates_groups_by_score_distribution():
    rng = np.random.default_rng(0)
    calibrator = make_calibrator(simulate_scores(rng, [1] * 6), method="clustercp")
    thresholds = calibrator.calibrate(simulate_scores(rng, [400] * 6))
    assert len(set(thresholds.partition_ids[::2])) == len(set(thresholds.partition_ids[1::2])) == 1
    assert thresholds.max_scores[0] < thresholds.max_scores[1]


def test_metrics_equal_known_values():
    predicate_ids = np.repeat([0, 1, 2], [10, 20, 2])
    accumulator = MetricAccumulator(predicate_ids, 4)
    accumulator.add_outcomes(
        np.arange(32), np.arange(32) >= 3, np.array([4.0, 1, 0])[predicate_ids]
    )
    metrics = accumulator.compute_metrics(np.full(4, 0.9))
    assert list(vars(metrics).values()) == pytest.approx(
        [29 / 32, 0.15, 0.15, 0.5, 0.7, 60 / 32, 5 / 3, 2 / 32]
    )
