"""Coverage and set size metrics, accumulated over calibration/test splits."""

from dataclasses import dataclass

import numpy as np

from kgcover.common.arrays import BoolArray, FloatArray, IntArray

MIN_QUERIES_PER_PREDICATE = 10


@dataclass(frozen=True)
class CoverageMetrics:
    """Coverage and set size on test queries. The field names are keys in JSON output.

    `covgap`, `spread`, `under` and `worst` use the predicates with at least
    MIN_QUERIES_PER_PREDICATE queries.

    Attributes:
        coverage: The fraction of sets that contain the true answer.
        covgap: The mean absolute difference between a predicate's coverage and its target.
        spread: The standard deviation of the predicates' coverages.
        under: The fraction of predicates whose coverage is more than 0.05 below the target.
        worst: The minimum coverage of a predicate.
        size: The mean set size over queries.
        size_over_predicates: The mean set size, macro-averaged over predicates.
        empty: The fraction of sets that are empty.
    """

    coverage: float
    covgap: float
    spread: float
    under: float
    worst: float
    size: float
    size_over_predicates: float
    empty: float

    def compute_efficiency_rate(self, marginal: CoverageMetrics) -> float | None:
        """Return the mean set size added per 0.01 of CovGap removed, relative to `marginal`.

        The result is None if CovGap is not reduced.
        """
        covgap_reduction = marginal.covgap - self.covgap
        if covgap_reduction > 0:
            return (self.size - marginal.size) / (100 * covgap_reduction)
        return None


class MetricAccumulator:
    """Accumulates test outcomes by predicate.

    Attributes:
        predicate_ids: [queries] The predicate of every query that may be tested.
        query_counts: [predicates] The number of those queries.
        test_counts: [predicates] The number of outcomes. A query can be tested in several splits.
    """

    def __init__(self, predicate_ids: IntArray, predicate_count: int) -> None:
        self.predicate_ids = predicate_ids
        self.query_counts = np.bincount(predicate_ids, minlength=predicate_count)
        self.test_counts = np.zeros(predicate_count)
        self.covered_counts = np.zeros(predicate_count)
        self.size_sums = np.zeros(predicate_count)
        self.empty_counts = np.zeros(predicate_count)

    def add_outcomes(self, rows: IntArray, covered: BoolArray, sizes: FloatArray) -> None:
        """Add the outcomes `covered` and `sizes` of the queries at `rows`."""
        predicate_ids = self.predicate_ids[rows]
        predicate_count = len(self.test_counts)
        self.test_counts += np.bincount(predicate_ids, None, predicate_count)
        self.covered_counts += np.bincount(predicate_ids, covered, predicate_count)
        self.size_sums += np.bincount(predicate_ids, sizes, predicate_count)
        self.empty_counts += np.bincount(predicate_ids, sizes == 0, predicate_count)

    def select_evaluable_predicates(self) -> BoolArray:
        """Return a mask of the tested predicates with enough queries, or else of all tested."""
        is_tested = self.test_counts > 0
        has_enough_queries = is_tested & (self.query_counts >= MIN_QUERIES_PER_PREDICATE)
        return has_enough_queries if has_enough_queries.any() else is_tested

    def compute_coverages(self) -> FloatArray:
        """Return the coverage of each predicate that `select_evaluable_predicates` selects."""
        is_evaluable = self.select_evaluable_predicates()
        return self.covered_counts[is_evaluable] / self.test_counts[is_evaluable]

    def compute_metrics(self, target_coverages: FloatArray) -> CoverageMetrics:
        """Return the metrics of all outcomes so far, given `target_coverages` [predicates]."""
        is_tested = self.test_counts > 0
        test_counts = self.test_counts[is_tested]
        size_sums = self.size_sums[is_tested]
        coverages = self.compute_coverages()
        gaps = coverages - target_coverages[self.select_evaluable_predicates()]
        return CoverageMetrics(
            coverage=float(self.covered_counts.sum() / test_counts.sum()),
            covgap=float(np.abs(gaps).mean()),
            spread=float(coverages.std()),
            under=float((gaps < -0.05).mean()),
            worst=float(coverages.min()),
            size=float(size_sums.sum() / test_counts.sum()),
            size_over_predicates=float((size_sums / test_counts).mean()),
            empty=float(self.empty_counts.sum() / test_counts.sum()),
        )
