"""The coverage detectors on simulated outcomes: false alarms, delay, bursts and pools."""

from itertools import accumulate

import numpy as np
import polars as pl
import pytest
from scipy.stats import betabinom

from kgcover.conformal.quantiles import compute_beta_binomial_cdf
from kgcover.monitoring.assessment import compute_coverage_readings
from kgcover.monitoring.detector import ODDS_RATIOS, detect_rate_increase
from kgcover.registry.manifest import CoverageGuarantee
from kgcover.settings import MonitorSettings

RELATION_COUNT = 200


def make_outcomes(covered, relation_ids=0, head_ids=None, batch_size=20):
    """Return outcomes of tail queries at target 0.9. By default, no two share an entity."""
    indices = np.arange(len(covered))
    outcomes = pl.DataFrame(
        {
            "covered": covered,
            "batch": 1 + indices // batch_size,
            "group": np.zeros_like(indices) + relation_ids,
        }
    )
    return outcomes.with_columns(
        predicate=pl.format("p{}", "group"),
        direction=pl.lit("tail"),
        target=0.9,
        size=1,
        head_suspect=indices if head_ids is None else head_ids,
        tail_suspect=indices + 10**6,
    )


def find_alarms(outcomes, calibration_count=999):
    """Return the change point of each predicate or pool with an alarm."""
    guarantee = CoverageGuarantee.model_construct(
        guarantee_type="own",
        calibration_count=calibration_count,
        miss_count=(calibration_count + 1) // 10 - 1,
    )
    readings = compute_coverage_readings(outcomes, [guarantee] * RELATION_COUNT, MonitorSettings())
    return {
        reading.predicate or reading.pool: reading.change_batch
        for reading in readings
        if reading.alarm
    }


def test_vectorized_statistic_equals_the_recursion():
    is_miss = np.random.default_rng(0).random(300) < 0.2
    max_rate = 0.11
    rates = (ODDS_RATIOS * max_rate / (1 - max_rate + ODDS_RATIOS * max_rate)).ravel()
    statistic = np.zeros(len(rates))
    peak = 0
    for miss in is_miss:
        statistic = (statistic + 1) * (rates / max_rate if miss else (1 - rates) / (1 - max_rate))
        peak = max(peak, statistic.mean())
    detection = detect_rate_increase(is_miss, np.full(300, max_rate), 50)
    assert detection.level == pytest.approx(np.log(peak / 50))


@pytest.mark.parametrize("batch_size", [20, 200, 20_000])
def test_false_alarms_stay_within_the_budget_at_any_batch_size(batch_size):
    rng = np.random.default_rng(batch_size)

    def simulate_alarm_counts(coverage):
        for _ in range(30):
            covered = rng.random(20_000) < coverage
            relation_ids = rng.integers(5, size=20_000)
            yield len(find_alarms(make_outcomes(covered, relation_ids, batch_size=batch_size)))

    assert sum(simulate_alarm_counts(0.9)) <= 30 * 20_000 / 200_000
    # The total cannot decrease, so the simulation stops once it reaches the bound.
    assert any(total >= 30 for total in accumulate(simulate_alarm_counts(0.85)))


@pytest.mark.parametrize(("coverage", "max_delay"), [(0.7, 100), (0.8, 300)])
def test_coverage_drop_is_detected_promptly_with_its_change_point(coverage, max_delay):
    rng = np.random.default_rng(0)
    coverages = np.repeat([0.9, coverage], [500, max_delay])
    trials = [
        find_alarms(make_outcomes(rng.random(len(coverages)) < coverages)) for _ in range(200)
    ]
    change_batches = [alarms["p0"] for alarms in trials if "p0" in alarms]
    assert len(change_batches) > 100
    assert abs(np.median(change_batches) - 26) <= 1


def test_burst_of_misses_on_one_entity_raises_no_alarm():
    covered = np.append(np.random.default_rng(0).random(500) < 0.9, np.zeros(200, bool))
    assert not find_alarms(make_outcomes(covered, head_ids=np.minimum(np.arange(700), 500)))
    assert "p0" in find_alarms(make_outcomes(covered))


def test_persistent_misses_on_one_entity_raise_an_alarm():
    has_entity = np.arange(600) % 4 == 0
    head_ids = np.where(has_entity, 0, np.arange(600))
    assert "p0" in find_alarms(make_outcomes(~has_entity, head_ids=head_ids))


def test_misses_clustered_by_entity_are_discounted():
    covered = np.arange(2000) < 1900
    covered[1900::2] = True
    assert not find_alarms(make_outcomes(covered, head_ids=np.arange(2000) // 20))
    assert "p0" in find_alarms(make_outcomes(covered))


def test_pools_detect_a_diffuse_drop_but_do_not_repeat_a_predicate_alarm():
    rng = np.random.default_rng(0)
    diffuse_outcomes = make_outcomes(rng.random(1000) < 0.75, np.arange(1000) % 200)
    alarms = find_alarms(diffuse_outcomes, calibration_count=29)
    assert set(alarms) == {"rare predicates", "whole graph"}
    relation_ids = np.arange(2000) % 2
    covered = rng.random(2000) < 0.4 + 0.52 * relation_ids
    assert set(find_alarms(make_outcomes(covered, relation_ids))) == {"p0"}


def test_beta_binomial_cdf_is_exact_for_one_group_and_matches_simulation_for_several():
    probability = compute_beta_binomial_cdf(7, np.array([50]), np.array([2.0]), np.array([18.0]))
    assert probability == pytest.approx(betabinom.cdf(7, 50, 2, 18))
    trial_counts = np.array([50, 200, 30])
    miss_counts = np.array([2.0, 10, 1])
    hit_counts = np.array([18.0, 90, 9])
    rng = np.random.default_rng(0)
    totals = rng.binomial(trial_counts, rng.beta(miss_counts, hit_counts, (100_000, 3))).sum(1)
    for total in (12, 28, 50):
        probability = compute_beta_binomial_cdf(total, trial_counts, miss_counts, hit_counts)
        assert probability == pytest.approx((totals <= total).mean(), abs=0.01)


@pytest.mark.parametrize("calibration_count", [19, 99])
def test_sampling_variation_of_calibration_stays_within_the_budget(calibration_count):
    rng = np.random.default_rng(calibration_count)
    relation_ids = np.arange(200_000) % RELATION_COUNT
    sorted_scores = np.sort(rng.random((RELATION_COUNT, calibration_count)))
    coverages = sorted_scores[:, (calibration_count + 1) * 9 // 10 - 1]
    covered = rng.random(len(relation_ids)) < coverages[relation_ids]
    outcomes = make_outcomes(covered, relation_ids, batch_size=20_000)
    assert len(find_alarms(outcomes, calibration_count)) <= 1
    assert len(find_alarms(outcomes, calibration_count=99_999)) > 4


def test_graph_wide_drop_is_not_attributed_only_to_the_first_alarmed_predicate():
    relation_ids = np.maximum(0, np.arange(160) % 80 - 59)
    covered = np.random.default_rng(0).random(160) < 0.55
    outcomes = make_outcomes(covered, relation_ids, batch_size=200)
    assert set(find_alarms(outcomes, calibration_count=99)) == {"p0", "whole graph"}


def test_change_point_is_the_start_of_a_batch():
    covered = np.append(np.arange(1000) % 10 > 0, np.zeros(60, bool))
    covered[-62:] = False
    assert find_alarms(make_outcomes(covered, batch_size=1000))["p0"] == 2
