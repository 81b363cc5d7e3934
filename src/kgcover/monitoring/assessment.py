"""Computation of the monitoring result from the outcomes in the ledger."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from kgcover.conformal.quantiles import compute_beta_binomial_cdf, compute_clopper_pearson_interval
from kgcover.data.batches import TRIPLE_COLUMNS
from kgcover.data.queries import DIRECTIONS
from kgcover.monitoring.detector import Detection, detect_ignoring_bursts
from kgcover.monitoring.outcomes import (
    ALLOWED_MISS_RATE,
    ALREADY_KNOWN,
    ANSWERABLE,
    IMPLIED,
    IS_ANSWERABLE,
    IS_MISS,
    IS_UNANSWERABLE,
    UNKNOWN_PREDICATE,
)
from kgcover.monitoring.result import (
    RARE_POOL,
    WHOLE_GRAPH_POOL,
    CoverageReading,
    DetectorReading,
    MonitoringResult,
    SetSizeReading,
    UnseenReading,
    is_rare,
)
from kgcover.monitoring.threshold_keys import compute_threshold_keys
from kgcover.registry.manifest import Baseline, CoverageGuarantee
from kgcover.registry.store import Release
from kgcover.settings import MonitorSettings

# Split of the false-alarm budget. An outcome feeds its directed relation's detector, the
# whole-graph detector and at most one other pool's: 0.6 + 0.2 + 0.2.
RELATION_BUDGET_FRACTION = 0.6
POOL_BUDGET_FRACTION = 0.2
# The sampling variation of per-predicate calibration averages out over the whole graph, so that
# detector's tolerance is scaled down by this factor.
WHOLE_GRAPH_TOLERANCE_FACTOR = 0.3
# The beta-binomial test runs on batches selected for their misses, so it may use only these
# fractions of the budget: for a change point at the first batch, and for a later one. Set by
# simulation; benchmarks/false_alarms.py measures the resulting false-alarm rate.
INITIAL_CHANGE_BUDGET_FRACTION = 0.3
LATER_CHANGE_BUDGET_FRACTION = 0.04
# Once a predicate has an alarm, these weaker criteria decide whether the rest of its pool changed
# too: a p-value, and a ratio of observed to allowed misses.
RESIDUAL_MAX_P_VALUE = 0.002
RESIDUAL_MIN_MISS_RATIO = 1.3
# The unseen fraction may exceed its baseline by this much.
UNSEEN_MARGIN = 0.05
MIN_SET_SIZE_OUTCOMES = 500
# Set sizes are monitored on this many of the most recent outcomes.
SET_SIZE_WINDOW = 5000
# A finite floor for detector levels, because JSON cannot represent -inf.
MIN_LEVEL = -99.0
# Added to a p-value, so that its logarithm is finite.
P_VALUE_EPSILON = 1e-300


def _run_detector(
    outcomes: pl.DataFrame, event: pl.Expr, max_rate: pl.Expr, mean_run_length: float
) -> Detection:
    """Test whether the rate of `event` in `outcomes` has risen above `max_rate`."""
    columns = outcomes.with_columns(event=event, max_rate=max_rate)
    return detect_ignoring_bursts(
        is_miss=columns["event"].to_numpy(),
        max_rates=columns["max_rate"].to_numpy(),
        entity_ids=outcomes.select("head_suspect", "tail_suspect").to_numpy(),
        batches=outcomes["batch"].to_numpy(),
        mean_run_length=mean_run_length,
    )


def _get_beta_parameters(guarantee: CoverageGuarantee) -> tuple[float, float]:
    """Return the (miss, hit) parameters of the Beta distribution of `guarantee`'s miss rate.

    An approximate threshold is treated as calibrated on the fewest triples that its target allows.
    """
    if guarantee.guarantee_type == "own":
        return guarantee.miss_count + 1, guarantee.calibration_count - guarantee.miss_count
    return 1, guarantee.target_coverage / (1 - guarantee.target_coverage)


def _compute_miss_p_value(
    outcomes: pl.DataFrame,
    guarantees: Sequence[CoverageGuarantee],
    first_batch: int,
    last_batch: int,
) -> float:
    """Return the beta-binomial p-value of the misses from `first_batch` through `last_batch`.

    Each miss rate's Beta distribution comes from the calibration triples and the earlier outcomes.
    """
    relation_ids, relation_indices = np.unique(outcomes["group"].to_numpy(), return_inverse=True)
    covered = outcomes["covered"].to_numpy()
    batches = outcomes["batch"].to_numpy()
    is_earlier = batches < first_batch
    is_tested = (batches >= first_batch) & (batches <= last_batch)
    beta_parameters = [_get_beta_parameters(guarantees[index]) for index in relation_ids]
    miss_counts, hit_counts = np.array(beta_parameters, float).T
    miss_counts += np.bincount(relation_indices, is_earlier & ~covered)
    hit_counts += np.bincount(relation_indices, is_earlier & covered)
    trial_counts = np.bincount(relation_indices[is_tested], minlength=len(relation_ids))
    return compute_beta_binomial_cdf(
        int(covered[is_tested].sum()), trial_counts, hit_counts, miss_counts
    )


def detect_undercoverage(
    outcomes: pl.DataFrame,
    guarantees: Sequence[CoverageGuarantee],
    tolerance: float,
    mean_run_length: float,
) -> DetectorReading:
    """Return the reading of one coverage detector on `outcomes`.

    An alarm requires both that the e-detector fires, at (1 + `tolerance`) times the nominal miss
    rate, and that the beta-binomial p-value is within the false-alarm budget accrued so far. If
    only the first holds, the reading has a change point but no alarm: coverage is low.
    """
    max_miss_rate = (ALLOWED_MISS_RATE * (1 + tolerance)).clip(upper_bound=0.999)
    detection = _run_detector(outcomes, IS_MISS, max_miss_rate, mean_run_length)
    if not detection.is_alarm:
        return DetectorReading(level=max(detection.level, MIN_LEVEL))
    batches = outcomes["batch"]
    first_batch = batches[detection.change_index]
    last_batch = batches[detection.peak_index]
    if first_batch == batches[0]:
        budget_fraction = INITIAL_CHANGE_BUDGET_FRACTION
    else:
        budget_fraction = LATER_CHANGE_BUDGET_FRACTION
    budget = budget_fraction * (batches <= last_batch).sum() / mean_run_length
    p_value = _compute_miss_p_value(outcomes, guarantees, first_batch, last_batch)
    significance_level = np.log(budget) - np.log(p_value + P_VALUE_EPSILON)
    return DetectorReading(level=min(detection.level, significance_level), change_batch=first_batch)


def _retest_pool_residual(
    outcomes: pl.DataFrame, guarantees: Sequence[CoverageGuarantee], pool_reading: DetectorReading
) -> DetectorReading:
    """Retest `pool_reading` on `outcomes` that exclude the predicates with their own alarm.

    Otherwise one drifting predicate would raise an alarm for its entire pool.
    """
    since_change = outcomes.filter(pl.col("batch") >= pool_reading.change_batch)
    allowed_misses = float((1 - since_change["target"]).sum())
    if (~since_change["covered"]).sum() <= allowed_misses * RESIDUAL_MIN_MISS_RATIO:
        return DetectorReading(level=MIN_LEVEL)
    p_value = _compute_miss_p_value(
        outcomes, guarantees, pool_reading.change_batch or 0, since_change["batch"][-1]
    )
    level = min(pool_reading.level, np.log(RESIDUAL_MAX_P_VALUE / (p_value + P_VALUE_EPSILON)))
    return DetectorReading(
        level=level, change_batch=pool_reading.change_batch if level >= 0 else None
    )


def _build_coverage_reading(
    outcomes: pl.DataFrame, reading: DetectorReading, pool: str | None = None
) -> CoverageReading:
    covered_count = int(outcomes["covered"].sum())
    return CoverageReading(
        **dict(reading),
        relation_id=None if pool else outcomes["group"][0],
        predicate=None if pool else outcomes["predicate"][0],
        pool=pool,
        direction=outcomes["direction"][0],
        outcome_count=outcomes.height,
        coverage=covered_count / outcomes.height,
        interval=compute_clopper_pearson_interval(covered_count, outcomes.height),
        mean_size=int(outcomes["size"].sum()) / outcomes.height,
    )


def build_pool_filter(pool: str | None, guarantees: Sequence[CoverageGuarantee]) -> pl.Expr:
    """Return an expression that selects the outcomes of the directed relations in `pool`."""
    if pool != RARE_POOL:
        return pl.col("group") >= 0
    rare_relation_ids = [
        relation_id for relation_id, guarantee in enumerate(guarantees) if is_rare(guarantee)
    ]
    return pl.col("group").is_in(rare_relation_ids)


def compute_coverage_readings(
    outcomes: pl.DataFrame, guarantees: Sequence[CoverageGuarantee], settings: MonitorSettings
) -> list[CoverageReading]:
    """Return a reading for each directed relation in `outcomes`, then for each pool."""
    relation_run_length = settings.labels_per_false_alarm / RELATION_BUDGET_FRACTION
    readings = []
    for relation_outcomes in outcomes.sort("group", maintain_order=True).partition_by("group"):
        reading = detect_undercoverage(
            relation_outcomes, guarantees, settings.tolerance, relation_run_length
        )
        readings.append(_build_coverage_reading(relation_outcomes, reading))

    alarmed_predicates = [reading.predicate for reading in readings if reading.alarm]
    pool_run_length = settings.labels_per_false_alarm / POOL_BUDGET_FRACTION
    pool_tolerances = {
        RARE_POOL: settings.tolerance,
        WHOLE_GRAPH_POOL: settings.tolerance * WHOLE_GRAPH_TOLERANCE_FACTOR,
    }
    for pool, tolerance in pool_tolerances.items():
        is_in_pool = build_pool_filter(pool, guarantees)
        # A triple's two queries are dependent, so each direction has its own detector.
        for direction in DIRECTIONS:
            pool_outcomes = outcomes.filter(is_in_pool, direction=direction)
            if pool_outcomes.is_empty():
                continue
            reading = detect_undercoverage(pool_outcomes, guarantees, tolerance, pool_run_length)
            if reading.change_batch and alarmed_predicates:
                is_residual = ~pl.col("predicate").is_in(alarmed_predicates)
                residual_outcomes = pool_outcomes.filter(is_residual)
                reading = _retest_pool_residual(residual_outcomes, guarantees, reading)
            readings.append(_build_coverage_reading(pool_outcomes, reading, pool))
    return readings


def _compute_set_size_reading(
    outcomes: pl.DataFrame, baseline: Baseline, settings: MonitorSettings
) -> SetSizeReading:
    """Compare the set sizes of recent `outcomes` with those in `baseline`."""
    recent = outcomes.tail(SET_SIZE_WINDOW)
    baseline_sizes = np.array(baseline.mean_sizes, float)[recent["group"].to_numpy()]
    has_baseline = np.isfinite(baseline_sizes)
    if has_baseline.sum() < MIN_SET_SIZE_OUTCOMES:
        return SetSizeReading(level=MIN_LEVEL, growth=1)
    recent_sizes = recent["size"].to_numpy()
    growth = (recent_sizes[has_baseline] + 1).sum() / (baseline_sizes[has_baseline] + 1).sum()
    return SetSizeReading(level=np.log(growth / settings.size_growth), growth=growth)


def _compute_unseen_reading(
    triples: pl.DataFrame, baseline: Baseline, settings: MonitorSettings
) -> UnseenReading:
    """Test whether the unseen fraction of `triples`, sorted by batch, exceeds its baseline."""
    max_rate = min(0.99, baseline.unseen_fraction + UNSEEN_MARGIN)
    detection = _run_detector(
        triples, pl.col("unseen"), pl.lit(max_rate), settings.labels_per_false_alarm
    )
    fraction = triples.select(pl.col("unseen").mean()).item() or 0
    return UnseenReading(level=max(detection.level, MIN_LEVEL), fraction=fraction)


def _count_values(values: pl.Series) -> dict[str, int]:
    return dict(sorted(values.value_counts().rows()))


def select_release_outcomes(ledger: pl.DataFrame, live_release: Release) -> pl.DataFrame:
    """Return the answerable outcomes of `live_release`'s thresholds, sorted by batch.

    Outcomes recorded by other releases with the same thresholds are included. Those up to the end
    of their predicate's calibration window are not: they helped to set the threshold, so they
    cannot test it.
    """
    cutoffs = live_release.manifest.cutoffs
    window_ends = {name: window.last_batch for name, window in cutoffs.windows.items()}
    calibrated_through = pl.col("predicate").replace_strict(
        window_ends, default=cutoffs.last_training_batch, return_dtype=pl.Int64
    )
    has_same_threshold = pl.col("thresholds").is_in(compute_threshold_keys(live_release).tolist())
    outcomes = ledger.filter(
        has_same_threshold, pl.col("batch") > calibrated_through, outcome=ANSWERABLE
    )
    return outcomes.sort("batch", maintain_order=True)


def select_detector_outcomes(live_release: Release, ledger: pl.DataFrame) -> pl.DataFrame:
    """Return the input of the coverage detectors: the release's outcomes on independent triples."""
    return select_release_outcomes(ledger, live_release).filter(IS_ANSWERABLE)


def build_partial_result(
    ledger: pl.DataFrame,
    detector_outcomes: pl.DataFrame,
    check_number: int,
    live_release: Release,
    settings: MonitorSettings,
) -> MonitoringResult:
    """Return the monitoring result with everything except `coverage_readings` and `root_cause`."""
    baseline = live_release.manifest.baseline
    proposed = ledger.filter("proposed", direction="tail")
    last_tested_batch = ledger.filter(IS_ANSWERABLE)["batch"].max() or 0
    untested = proposed.filter(pl.col("batch") > last_tested_batch, pl.col("outcome") != IMPLIED)
    new_rows = ledger.filter(pl.col("batch") > live_release.manifest.cutoffs.last_training_batch)
    # The rows of one direction count each triple once.
    triples = new_rows.filter(pl.col("outcome") != IMPLIED, direction="tail")
    independent = triples.filter(~pl.col("proposed")).sort("batch", maintain_order=True)
    unanswerable = new_rows.filter(IS_UNANSWERABLE).unique(TRIPLE_COLUMNS)
    return MonitoringResult(
        release=live_release.name,
        check_number=check_number,
        coverage_readings=[],
        unseen_reading=_compute_unseen_reading(independent, baseline, settings),
        set_size_reading=_compute_set_size_reading(detector_outcomes, baseline, settings),
        triple_count=triples.height,
        already_known_count=triples.filter(outcome=ALREADY_KNOWN).height,
        implied_count=new_rows.filter(outcome=IMPLIED, direction="tail").height,
        proposed_batches=proposed["batch"].unique().sort().to_list(),
        proposed_count=triples.height - independent.height,
        untested_count=untested.height,
        unanswerable_by_reason=_count_values(unanswerable["outcome"]),
        unanswerable_by_predicate=_count_values(unanswerable["predicate"]),
        new_predicates=_count_values(triples.filter(outcome=UNKNOWN_PREDICATE)["predicate"]),
    )


def compute_monitoring_result(
    ledger: pl.DataFrame, check_number: int, live_release: Release, settings: MonitorSettings
) -> MonitoringResult:
    """Recompute the result from `ledger` without Evidently, after a revert or a new release."""
    detector_outcomes = select_detector_outcomes(live_release, ledger)
    coverage_readings = compute_coverage_readings(
        detector_outcomes, live_release.guarantees, settings
    )
    monitoring_result = build_partial_result(
        ledger, detector_outcomes, check_number, live_release, settings
    )
    return monitoring_result.model_copy(update={"coverage_readings": coverage_readings})
