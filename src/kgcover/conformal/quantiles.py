"""The conformal quantile, and the sampling distribution of its coverage.

A threshold that excludes m of its n calibration triples has a miss rate that follows
Beta(m + 1, n - m). The number of new misses is therefore beta-binomial, which has a larger variance
than a binomial.
"""

import math
from fractions import Fraction
from functools import cache

import numpy as np

from kgcover.common.arrays import FloatArray, IntArray

CoverageLevel = float | Fraction


def to_fraction(level: CoverageLevel) -> Fraction:
    """Convert `level` by its decimal representation, so that 0.9 becomes exactly 9/10."""
    return level if isinstance(level, Fraction) else Fraction(str(float(level)))


@cache
def compute_conformal_index(
    n: int, target_coverage: CoverageLevel, confidence: float | None = None
) -> int:
    """Return the 1-based index of the threshold among n sorted scores, or above n if there is none.

    With `confidence`, the index is raised until the coverage, which follows a Beta distribution,
    reaches `target_coverage` with at least that probability.

    >>> compute_conformal_index(149, 0.82), compute_conformal_index(29, 0.9, 0.95)
    (123, 29)
    """
    index = math.ceil((n + 1) * to_fraction(target_coverage))
    if confidence is None:
        return index
    from scipy.special import bdtr

    probabilities = bdtr(np.arange(n + 1), n, float(target_coverage))
    return max(index, int(np.searchsorted(probabilities, confidence)) + 1)


def compute_conformal_threshold(
    scores: FloatArray, target_coverage: CoverageLevel, confidence: float | None = None
) -> float:
    """Return the ⌈(n + 1)·target_coverage⌉-th smallest of n scores, or infinity if n is too small.

    `confidence` raises the index as in `compute_conformal_index`.

    >>> compute_conformal_threshold(np.arange(1.0, 20.0), Fraction(9, 10))
    18.0
    """
    index = compute_conformal_index(len(scores), target_coverage, confidence)
    return float(np.partition(scores, index - 1)[index - 1]) if index <= len(scores) else math.inf


def compute_min_sample_size(target_coverage: CoverageLevel, confidence: float | None = None) -> int:
    """Return the minimum number of calibration scores that gives a finite threshold.

    >>> compute_min_sample_size(0.9), compute_min_sample_size(0.99)
    (9, 99)
    >>> compute_min_sample_size(0.9, 0.95)
    29
    """
    coverage = to_fraction(target_coverage)
    min_size = math.ceil(coverage / (1 - coverage))
    if confidence is None:
        return min_size
    return max(min_size, math.ceil(math.log(1 - confidence) / math.log(target_coverage) - 1e-12))


def compute_coverage_interval(
    n: int, index: int, confidence_level: float = 0.9
) -> tuple[float, float]:
    """Return the equal-tailed interval of the coverage of the `index`-th smallest of n scores.

    Over calibration samples, that coverage follows Beta(index, n + 1 - index).
    """
    from scipy.special import betaincinv

    quantile_levels = [(1 - confidence_level) / 2, (1 + confidence_level) / 2]
    low, high = betaincinv(index, n + 1 - index, quantile_levels)
    return float(low), float(high)


def compute_clopper_pearson_interval(
    covered_count: int, n: int, confidence_level: float = 0.95
) -> tuple[float, float]:
    """Return the Clopper-Pearson interval for an observed coverage of `covered_count` / n."""
    low, high = 0.0, 1.0
    if covered_count:
        low, _ = compute_coverage_interval(n, covered_count, confidence_level)
    if covered_count < n:
        _, high = compute_coverage_interval(n, covered_count + 1, confidence_level)
    return low, high


def compute_beta_binomial_cdf(
    max_count: int, trial_counts: IntArray, alphas: FloatArray, betas: FloatArray
) -> float:
    """Return the probability of at most `max_count` events in total over all groups.

    Group g has `trial_counts[g]` trials, with an event rate drawn from Beta(alphas[g], betas[g]).
    The result is exact for one group. For several, it uses the beta-binomial distribution with the
    mean and variance of their sum.

    >>> round(compute_beta_binomial_cdf(0, np.array([9]), np.array([1.0]), np.array([9.0])), 3)
    0.5
    """
    from scipy.special import betaln

    total_trials = int(trial_counts.sum())
    concentrations = alphas + betas
    rates = alphas / concentrations
    mean_rate = float(trial_counts @ rates) / total_trials
    variance = (
        trial_counts * rates * (1 - rates) * (concentrations + trial_counts) / (concentrations + 1)
    ).sum()
    binomial_variance = total_trials * mean_rate * (1 - mean_rate)
    correlation = (variance / binomial_variance - 1) / max(1, total_trials - 1)
    concentration = 1 / max(correlation, 1e-7) - 1
    alpha = mean_rate * concentration
    beta = (1 - mean_rate) * concentration
    k = np.arange(max_count + 1)
    log_binomial = -np.log(total_trials + 1) - betaln(k + 1, total_trials - k + 1)
    log_pmf = log_binomial + betaln(k + alpha, total_trials - k + beta) - betaln(alpha, beta)
    return float(np.exp(log_pmf).sum())
