import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from kgcover.conformal.quantiles import (
    compute_conformal_index,
    compute_conformal_threshold,
    compute_coverage_interval,
    compute_min_sample_size,
)


@pytest.mark.parametrize(
    ("n", "target", "threshold"),
    [(19, 0.9, 18), (99, 0.9, 90), (149, 0.82, 123), (8, 0.9, math.inf), (9, 0.9, 9)],
)
def test_threshold_equals_known_value(n, target, threshold):
    assert compute_conformal_threshold(np.arange(n, 0.0, -1), target) == threshold


@given(st.integers(0, 300), st.integers(1, 99))
def test_conformal_index_is_the_smallest_that_reaches_the_target(n, percent):
    expected_index = next(k for k in range(n + 2) if Fraction(k, n + 1) >= Fraction(percent, 100))
    assert compute_conformal_index(n, percent / 100) == expected_index


@given(st.integers(50, 99), st.sampled_from([None, 0.8, 0.95]))
def test_min_sample_size_is_the_smallest_with_a_finite_threshold(percent, confidence):
    target = percent / 100
    n = compute_min_sample_size(target, confidence)
    assert compute_conformal_index(n, target, confidence) <= n
    assert compute_conformal_index(n - 1, target, confidence) > n - 1


def test_calibration_conditional_coverage_reaches_the_target_at_the_confidence():
    samples = np.random.default_rng(0).random((4000, 100))
    success_rates = {
        confidence: np.mean(
            [compute_conformal_threshold(scores, 0.9, confidence) >= 0.9 for scores in samples]
        )
        for confidence in (0.95, None)
    }
    assert success_rates[0.95] >= 0.95
    assert success_rates[None] < 0.7
    assert compute_coverage_interval(100, 91) == pytest.approx(stats.beta(91, 10).interval(0.9))
