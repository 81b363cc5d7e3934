"""Conformal calibration methods. Each combines a pooling strategy with a threshold rule.

A *group* is a predicate in one direction. A *stratum* is what gets a threshold: a group or, if
`calibrate.by_direction` is false, a predicate.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product

import numpy as np

from kgcover.common.arrays import FloatArray, IntArray, hash_columns, split_indices_by_group
from kgcover.conformal.calibration_scores import CalibrationScores
from kgcover.conformal.metrics import CoverageMetrics, MetricAccumulator
from kgcover.conformal.quantiles import compute_min_sample_size
from kgcover.conformal.threshold_selection import (
    compute_condkgcp_threshold,
    compute_lexicographic_threshold,
    select_rank_cap,
)
from kgcover.conformal.thresholds import NO_RANK_CAP, Threshold, Thresholds
from kgcover.settings import CalibrateSettings

DISTANCE_METRICS = {"manhattan": "cityblock", "euclidean": "euclidean", "cosine": "cosine"}
# Search grids for CondKGCP's minimum stratum size (phi) and rank miscoverage weight (gamma).
PHI_GRID = (11, 22, 50, 100, 200, 400, 800, 1600)
GAMMA_GRID = (0.01, 0.25, 0.5, 0.75, 1.0)
DEFAULT_GAMMA = 0.75
MIN_QUERIES_FOR_GRID_SEARCH = 100
GRID_SEARCH_SPLIT_COUNT = 10
# A rare stratum borrows about this many times the minimum sample size from its neighbors.
BORROWED_POOL_MULTIPLIER = 10
# With fewer calibration queries than this since a change point, the threshold is computed with at
# least POST_CHANGE_CONFIDENCE, as a margin for sampling variation.
MIN_POST_CHANGE_QUERIES = 1000
POST_CHANGE_CONFIDENCE = 0.75


def compute_predicate_distances(
    vectors: FloatArray, predicate_id: int, merging: str, seed: int
) -> FloatArray:
    """Return the distance from row `predicate_id` of `vectors` [predicates, d] to every row.

    If `merging` is not a key of DISTANCE_METRICS, the distances are random.
    """
    if merging not in DISTANCE_METRICS:
        return np.random.default_rng([seed, predicate_id]).random(len(vectors))
    from scipy.spatial.distance import cdist

    distances = cdist(vectors[[predicate_id]], vectors, DISTANCE_METRICS[merging])[0]
    return np.nan_to_num(distances, nan=1)


def cluster_by_score_quantiles(
    stratum_scores: list[FloatArray], target_coverage: float, seed: int
) -> IntArray:
    """Return each stratum's ClusterCP cluster id, from k-means on its score quantiles.

    The id is -1 for a stratum with too few scores for a finite threshold at `target_coverage`, and
    for all strata if fewer than two have enough.
    """
    from sklearn.cluster import KMeans

    counts = np.array([len(scores) for scores in stratum_scores])
    eligible = np.flatnonzero(counts >= compute_min_sample_size(target_coverage))
    cluster_ids = np.full(len(stratum_scores), -1)
    if len(eligible) > 1:
        levels = sorted({0.5, 0.6, 0.7, 0.8, 0.9, target_coverage})
        quantiles = np.array([np.quantile(stratum_scores[stratum], levels) for stratum in eligible])
        cluster_count = max(1, int(np.sqrt(len(np.unique(quantiles, axis=0)))))
        kmeans = KMeans(cluster_count, n_init=1, random_state=seed)
        cluster_ids[eligible] = kmeans.fit_predict(
            quantiles, sample_weight=np.sqrt(counts[eligible])
        )
    return cluster_ids


@dataclass(frozen=True)
class CalibrationPool:
    """The calibration data that determine one stratum's threshold.

    Attributes:
        rows: Row indices into the calibration scores.
        partition_id: The id recorded in `Thresholds.partition_ids`.
        is_single_stratum: Whether all rows belong to the stratum itself.
        min_threshold: A lower bound on the score threshold.
    """

    rows: IntArray
    partition_id: int
    is_single_stratum: bool = False
    min_threshold: float = -math.inf


class ConformalCalibrator:
    """Computes the thresholds of the method that `settings.method` names.

    Rank caps, phi and gamma are fitted on the `validation` scores only, so they are independent
    of the scores passed to `calibrate`.

    Args:
        predicate_vectors: [predicates, d] Embeddings that define the nearest predicates.
        target_coverages: [predicates] The coverage to guarantee.
        change_points: [predicates] The first batch of each calibration window. A predicate never
            borrows from one whose window starts before its own.
    """

    def __init__(
        self,
        settings: CalibrateSettings,
        predicate_vectors: FloatArray,
        target_coverages: FloatArray,
        validation: CalibrationScores,
        change_points: IntArray | None = None,
    ) -> None:
        self.settings = settings
        self.predicate_vectors = predicate_vectors
        self.target_coverages = target_coverages
        self.validation = validation
        self.groups_per_stratum = 1 if settings.by_direction else 2
        self.stratum_ids = np.arange(2 * len(predicate_vectors) // self.groups_per_stratum)
        self.predicate_ids = self.stratum_ids * self.groups_per_stratum // 2
        self.stratum_targets: list[float] = target_coverages[self.predicate_ids].tolist()
        self.min_sample_sizes = np.array(
            [
                compute_min_sample_size(target, settings.confidence)
                for target in self.stratum_targets
            ]
        )
        if change_points is None:
            change_points = np.zeros(len(predicate_vectors), np.int64)
        self.change_points = change_points[self.predicate_ids]
        self.phi = settings.phi or 0
        self.gamma = settings.gamma or 0.0
        self.get_neighbors = cache(self._compute_neighbors)
        if settings.method == "condkgcp" and (settings.phi is None or settings.gamma is None):
            self.phi, self.gamma = self._tune_condkgcp()

    def _get_row_strata(self, data: CalibrationScores) -> IntArray:
        """Return the stratum id of each row of `data`."""
        return data.group_ids // self.groups_per_stratum

    def _split_rows_by_stratum(self, data: CalibrationScores) -> list[IntArray]:
        return split_indices_by_group(self._get_row_strata(data), len(self.stratum_ids))

    def _compute_neighbors(self, stratum: int) -> IntArray:
        """Return the strata with the same direction as `stratum`, nearest first."""
        settings = self.settings
        distances = compute_predicate_distances(
            self.predicate_vectors,
            int(self.predicate_ids[stratum]),
            settings.merging,
            settings.seed,
        )
        order = np.argsort(distances, kind="stable")
        return 2 * order + stratum % 2 if settings.by_direction else order

    @cached_property
    def rank_caps(self) -> list[int]:
        """The rank cap of each stratum. Only the default method selects caps in advance."""
        if not (self.settings.rank_cap and self.settings.method == "default"):
            return [NO_RANK_CAP] * len(self.stratum_ids)
        stratum_rows = self._split_rows_by_stratum(self.validation)
        return [
            select_rank_cap(self.validation, stratum_rows[stratum], self.stratum_targets[stratum])
            for stratum in self.stratum_ids
        ]

    def _tune_condkgcp(self) -> tuple[int, float]:
        """Select (phi, gamma) by the CondKGCP paper's rule, on random splits of the validation set.

        A choice is feasible if it reaches the target coverage, or that of the marginal method. The
        feasible choice with the smallest macro-averaged set size is returned. phi is limited to the
        largest stratum's query count in one half of the split.
        """
        settings = self.settings
        if settings.phi:
            phis = [settings.phi]
        else:
            stratum_sizes = np.bincount(self._get_row_strata(self.validation), minlength=1)
            max_phi = max(int(stratum_sizes.max()) // 2, PHI_GRID[0])
            phis = [phi for phi in PHI_GRID if phi <= max_phi]
        default_gamma = DEFAULT_GAMMA if settings.gamma is None else settings.gamma
        if len(self.validation) < MIN_QUERIES_FOR_GRID_SEARCH:
            return phis[0], default_gamma

        gammas = GAMMA_GRID if settings.gamma is None and settings.rank_cap else (default_gamma,)
        results = {
            (phi, gamma): self._evaluate_on_validation(settings.copy_with(phi=phi, gamma=gamma))
            for phi, gamma in product(phis, gammas)
        }
        marginal_metrics = self._evaluate_on_validation(settings.copy_with(method="kgcp"))
        best_coverage = max(metrics.coverage for metrics in results.values())
        min_coverage = min(settings.target, marginal_metrics.coverage, best_coverage)
        feasible = [choice for choice in results if results[choice].coverage >= min_coverage]
        return min(feasible, key=lambda choice: results[choice].size_over_predicates)

    def _evaluate_on_validation(self, settings: CalibrateSettings) -> CoverageMetrics:
        """Return the metrics of `settings` on random splits of the validation scores."""
        calibrator = ConformalCalibrator(
            settings, self.predicate_vectors, self.target_coverages, self.validation
        )
        calibrator.get_neighbors = self.get_neighbors
        accumulator = calibrator.evaluate_random_splits(
            self.validation, GRID_SEARCH_SPLIT_COUNT, settings.seed
        )
        return accumulator.compute_metrics(self.target_coverages)

    def evaluate_random_splits(
        self, data: CalibrationScores, split_count: int, seed: int
    ) -> MetricAccumulator:
        """Calibrate on a random half of `data` and test on the other half, `split_count` times."""
        rng = np.random.default_rng(seed)
        without_profiles = data.drop_profiles()
        accumulator = MetricAccumulator(
            without_profiles.group_ids // 2, len(self.predicate_vectors)
        )
        for _ in range(split_count):
            calibration_rows, test_rows = np.array_split(rng.permutation(len(without_profiles)), 2)
            thresholds = self.calibrate(without_profiles[calibration_rows])
            accumulator.add_outcomes(
                test_rows,
                without_profiles[test_rows].is_covered(thresholds),
                data.estimate_set_sizes(thresholds, test_rows),
            )
        return accumulator

    def _build_marginal_pools(
        self, data: CalibrationScores, stratum_rows: list[IntArray]
    ) -> list[CalibrationPool]:
        """Pool all rows for every stratum (KGCP)."""
        return [CalibrationPool(np.arange(len(data)), 0)] * len(stratum_rows)

    def _build_mondrian_pools(
        self, data: CalibrationScores, stratum_rows: list[IntArray]
    ) -> list[CalibrationPool]:
        """Give each stratum only its own rows (MCP)."""
        return [
            CalibrationPool(rows, stratum, is_single_stratum=True)
            for stratum, rows in enumerate(stratum_rows)
        ]

    def _build_clustered_pools(
        self, data: CalibrationScores, stratum_rows: list[IntArray]
    ) -> list[CalibrationPool]:
        """Cluster the strata on half of the rows, and pool the rest by cluster (ClusterCP)."""
        row_hashes = hash_columns(np.arange(len(data)), self.settings.seed)
        is_clustering_row = row_hashes % np.uint64(2) == 0
        scores = [data.scores[rows[is_clustering_row[rows]]] for rows in stratum_rows]
        cluster_ids = cluster_by_score_quantiles(scores, self.settings.target, self.settings.seed)
        calibration_rows = np.flatnonzero(~is_clustering_row)
        row_cluster_ids = cluster_ids[self._get_row_strata(data)[calibration_rows]]
        # A stratum in no cluster gets the marginal threshold.
        pools = {-1: CalibrationPool(calibration_rows, 0)}
        for cluster_id in set(cluster_ids.tolist()) - {-1}:
            cluster_rows = calibration_rows[row_cluster_ids == cluster_id]
            pools[cluster_id] = CalibrationPool(cluster_rows, cluster_id + 1)
        return [pools[cluster_id] for cluster_id in cluster_ids]

    def _build_merged_pools(
        self, data: CalibrationScores, stratum_rows: list[IntArray]
    ) -> list[CalibrationPool]:
        """Merge each stratum with fewer than phi rows into the nearest frequent one (CondKGCP).

        As published, the merged rows also change the frequent stratum's threshold.
        """
        if self.settings.merging == "none":
            return self._build_mondrian_pools(data, stratum_rows)
        is_frequent = np.array([len(rows) >= self.phi for rows in stratum_rows])
        partition_ids = self.stratum_ids.copy()
        for stratum in np.flatnonzero(~is_frequent):
            neighbors = self.get_neighbors(stratum)
            frequent_neighbors = neighbors[is_frequent[neighbors]]
            if len(frequent_neighbors):
                partition_ids[stratum] = frequent_neighbors[0]
            else:
                partition_ids[stratum] = neighbors.min()
        partition_rows = split_indices_by_group(
            partition_ids[self._get_row_strata(data)], len(stratum_rows)
        )
        return [
            CalibrationPool(
                partition_rows[partition_id],
                int(partition_id),
                is_single_stratum=len(partition_rows[partition_id]) == len(stratum_rows[stratum]),
            )
            for stratum, partition_id in enumerate(partition_ids)
        ]

    def _select_borrowed_counts(self, stratum: int, row_counts: IntArray) -> dict[int, int]:
        """Return the number of rows that `stratum` borrows from each neighbor, nearest first.

        If the neighbors have enough rows, each one's count is limited so that none dominates.
        `row_counts` is the number of calibration rows of each stratum.
        """
        neighbors = self.get_neighbors(stratum)
        neighbors = neighbors[(row_counts[neighbors] > 0) & (neighbors != stratum)]
        neighbors = neighbors[self.change_points[neighbors] >= self.change_points[stratum]]
        pool_size = BORROWED_POOL_MULTIPLIER * self.min_sample_sizes[stratum]
        counts = np.minimum(row_counts[neighbors], 2 * self.min_sample_sizes[stratum])
        if counts.sum() >= pool_size:
            neighbor_count = np.searchsorted(np.cumsum(counts), pool_size) + 1
            neighbors = neighbors[:neighbor_count]
            counts = counts[:neighbor_count]
        else:
            counts = row_counts[neighbors]
        return dict(zip(neighbors.tolist(), counts.tolist(), strict=True))

    def _build_borrowing_pools(
        self, data: CalibrationScores, stratum_rows: list[IntArray]
    ) -> list[CalibrationPool]:
        """Extend each rare stratum's pool with rows of its nearest neighbors (the default method).

        If a stratum's n scores are too few for a finite threshold, its threshold is at least their
        maximum, so its coverage is at least n / (n + 1).
        """
        pools = self._build_mondrian_pools(data, stratum_rows)
        if self.settings.merging == "none":
            return pools
        row_counts = np.array([len(rows) for rows in stratum_rows])
        shuffle_keys = hash_columns(np.arange(len(data)))
        shuffled_rows = [rows[np.argsort(shuffle_keys[rows])] for rows in stratum_rows]
        is_rare = row_counts < np.maximum(self.min_sample_sizes, self.phi)
        for stratum in np.flatnonzero(is_rare).tolist():
            rows = stratum_rows[stratum]
            borrowed_counts = self._select_borrowed_counts(stratum, row_counts)
            borrowed_rows = [
                shuffled_rows[neighbor][:count] for neighbor, count in borrowed_counts.items()
            ]
            min_threshold = -math.inf
            if len(rows) < self.min_sample_sizes[stratum]:
                min_threshold = float(data.scores[rows].max(initial=-np.inf))
            pools[stratum] = CalibrationPool(
                np.concatenate([rows, *borrowed_rows]),
                partition_id=next(iter(borrowed_counts), stratum),
                min_threshold=min_threshold,
            )
        return pools

    def get_confidence(
        self, stratum: int, sample_size: int, data: CalibrationScores
    ) -> float | None:
        """Return the probability with which the threshold of `stratum` must reach its target.

        None means that the target is met in expectation. Shortly after a change point the
        confidence is raised, provided that `sample_size` still gives a finite threshold.
        """
        configured_confidence = self.settings.confidence
        change_point = self.change_points[stratum]
        if not change_point:
            return configured_confidence
        target_coverage = self.stratum_targets[stratum]
        if sample_size < compute_min_sample_size(target_coverage, POST_CHANGE_CONFIDENCE):
            return configured_confidence
        row_change_points = self.change_points[self._get_row_strata(data)]
        if np.count_nonzero(row_change_points >= change_point) >= MIN_POST_CHANGE_QUERIES:
            return configured_confidence
        return max(configured_confidence or 0, POST_CHANGE_CONFIDENCE)

    def _build_pools(self, data: CalibrationScores) -> list[CalibrationPool]:
        """Return the pool of each stratum, by the strategy of `settings.method`."""
        build_pools = {
            "default": self._build_borrowing_pools,
            "kgcp": self._build_marginal_pools,
            "mcp": self._build_mondrian_pools,
            "clustercp": self._build_clustered_pools,
            "condkgcp": self._build_merged_pools,
        }[self.settings.method]
        return build_pools(data, self._split_rows_by_stratum(data))

    @property
    def _uses_dual_calibration(self) -> bool:
        """Whether the rank cap is fitted on the calibration scores, as CondKGCP does."""
        return self.settings.method == "condkgcp" and self.settings.rank_cap

    def _compute_stratum_thresholds(
        self, data: CalibrationScores, pools: list[CalibrationPool]
    ) -> list[Threshold]:
        """Return the threshold of each stratum, from the rows of `data` in its pool."""
        thresholds = []
        # Strata that share a pool share its `rows` array, so its quantile is computed once.
        threshold_cache: dict[tuple[int, float, int, float | None], Threshold] = {}
        for stratum, pool in enumerate(pools):
            target_coverage = self.stratum_targets[stratum]
            rank_cap = self.rank_caps[stratum] if pool.is_single_stratum else NO_RANK_CAP
            confidence = self.get_confidence(stratum, len(pool.rows), data)
            key = id(pool.rows), target_coverage, rank_cap, confidence
            if key not in threshold_cache:
                scores, ranks = data.scores[pool.rows], data.ranks[pool.rows]
                if self._uses_dual_calibration:
                    threshold_cache[key] = compute_condkgcp_threshold(
                        scores, ranks, target_coverage, self.gamma, confidence
                    )
                else:
                    threshold_cache[key] = compute_lexicographic_threshold(
                        scores, ranks, rank_cap, target_coverage, confidence
                    )
            threshold = threshold_cache[key]
            max_score = max(threshold.max_score, pool.min_threshold)
            thresholds.append(threshold._replace(max_score=max_score))
        return thresholds

    def calibrate(self, data: CalibrationScores) -> Thresholds:
        """Return the thresholds of all groups, computed from the calibration scores in `data`."""
        pools = self._build_pools(data)
        thresholds = self._compute_stratum_thresholds(data, pools)
        # A guarantee is exact only if its threshold uses the group's own triples alone, and no rank
        # cap was fitted on them.
        is_exact = np.array(
            [
                pool.is_single_stratum and math.isfinite(threshold.max_score)
                for pool, threshold in zip(pools, thresholds, strict=True)
            ]
        )
        is_exact &= self.settings.by_direction and not self._uses_dual_calibration
        partition_ids = np.array([pool.partition_id for pool in pools])
        return Thresholds.from_list(
            [threshold for threshold in thresholds for _ in range(self.groups_per_stratum)],
            partition_ids.repeat(self.groups_per_stratum),
            is_exact.repeat(self.groups_per_stratum),
        )
