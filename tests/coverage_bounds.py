"""Bounds on measured coverage, derived from its sampling error."""

import math
from collections import Counter

TARGET_COVERAGE = 0.9
Z_SCORE = 2.5  # A correct implementation fails a one-sided bound for 0.6% of seeds.


def compute_sampling_variance(workspace, query_predicates):
    """Return the variance of the coverage measured on some queries, if the guarantee holds.

    `query_predicates` has the predicate of each query, two for each test triple. The variance is
    the sum of two independent errors, where c is the target coverage:

    - Calibration. The true coverage of a threshold fitted on n triples is beta-distributed, with a
      variance of about c(1 - c) / (n + 2). Each predicate contributes that, times the square of its
      fraction of the queries.
    - Measurement. The covered fraction of m test triples has the variance c(1 - c) / m.

    Both count triples and not queries, as if a triple's two directions were perfectly correlated.
    """
    guarantees = workspace.releases.require_live().guarantees
    calibration_counts = {entry.predicate: entry.calibration_count for entry in guarantees}
    query_counts = Counter(query_predicates)
    calibration_term = sum(
        (query_count / len(query_predicates)) ** 2 / (calibration_counts.get(predicate, 0) + 2)
        for predicate, query_count in query_counts.items()
    )
    measurement_term = 2 / len(query_predicates)
    return TARGET_COVERAGE * (1 - TARGET_COVERAGE) * (calibration_term + measurement_term)


def assert_on_target(coverage, workspace, test_triples):
    """Assert that `coverage`, over both queries of `test_triples`, is within its sampling error."""
    query_predicates = 2 * [predicate for _, predicate, _ in test_triples]
    tolerance = Z_SCORE * math.sqrt(compute_sampling_variance(workspace, query_predicates))
    assert tolerance < 0.045, "too few calibration or test triples for a tight bound"
    assert abs(coverage - TARGET_COVERAGE) < tolerance
