"""Detection of selection-biased batches, whose triples were taken from kgcover's own answers.

Such triples are almost never missed, so a threshold calibrated on them would undercover all others.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from kgcover.common.arrays import FloatArray
from kgcover.conformal.quantiles import compute_beta_binomial_cdf
from kgcover.data.batches import TRIPLE_COLUMNS, Origin
from kgcover.data.queries import DIRECTIONS
from kgcover.monitoring.assessment import select_release_outcomes
from kgcover.monitoring.outcomes import IS_MISS
from kgcover.registry.manifest import HIGH_RANK_CUTOFF, CoverageGuarantee
from kgcover.registry.store import Release

MAX_P_VALUE = 1e-4
# The alternative hypothesis: an event's rate in biased triples, relative to its calibration rate.
# Some misses remain, because answer sets may have changed since the triples were selected.
BIASED_MISS_RATIO = 0.25
BIASED_TAIL_EVENT_RATIO = 0.05


class _EventTest(NamedTuple):
    """A test for an event that is rarer in selection-biased triples than in calibration triples.

    Attributes:
        direction: The query direction whose outcomes are tested.
        event: Whether an outcome has the event, such as a miss.
        event_counts: Number of calibration triples with the event, per directed relation.
        rate_ratio: Event rate under selection bias, relative to the calibration rate.
    """

    direction: str
    event: pl.Expr
    event_counts: FloatArray
    rate_ratio: float


def _build_event_tests(guarantees: Sequence[CoverageGuarantee]) -> list[_EventTest]:
    """Return tests of misses and of high ranks per direction, and of misses in both directions.

    A curator may have queried one direction or both, and may have read only the top answers.
    """
    miss_counts = np.array(
        [
            guarantee.miss_count + 1.0 if guarantee.guarantee_type == "own" else 0
            for guarantee in guarantees
        ]
    )
    high_rank_counts = np.array([guarantee.high_rank_count for guarantee in guarantees], float)
    double_miss_counts = np.array([guarantee.double_miss_count for guarantee in guarantees], float)
    is_high_rank = pl.col("rank") > HIGH_RANK_CUTOFF
    tests = []
    for direction in DIRECTIONS:
        tests.append(_EventTest(direction, IS_MISS, miss_counts, BIASED_MISS_RATIO))
        tests.append(_EventTest(direction, is_high_rank, high_rank_counts, BIASED_TAIL_EVENT_RATIO))
    is_double_miss = pl.col("is_double_miss")
    tests.append(_EventTest("tail", is_double_miss, double_miss_counts, BIASED_TAIL_EVENT_RATIO))
    return tests


def _find_biased_runs(
    outcomes: pl.DataFrame, test: _EventTest, calibration_counts: FloatArray, first_new_batch: int
) -> Iterator[tuple[int, int]]:
    """Yield (first, last) batch of each run of batches with significantly too few events.

    This is a CUSUM test. A run lasts while its likelihood ratio is above 1, so evidence accumulates
    over small batches, and one unbiased batch ends it.

    Args:
        calibration_counts: Number of calibration triples, per directed relation.
        first_new_batch: Only runs that end in this batch or later are yielded.
    """
    rows = outcomes.filter(direction=test.direction).select("batch", "group", test.event)
    batches, relation_ids, events = (column.to_numpy() for column in rows.drop_nulls())
    event_rates = (test.event_counts / calibration_counts)[relation_ids]
    outcome_log_ratios = (1 - test.rate_ratio) * event_rates + np.log(test.rate_ratio) * events
    batch_numbers, batch_indices = np.unique(batches, return_inverse=True)
    log_ratios = np.bincount(batch_indices, outcome_log_ratios)

    def compute_p_value(first_batch: int, last_batch: int) -> float:
        in_run = (batches >= first_batch) & (batches <= last_batch)
        trial_counts = np.bincount(relation_ids[in_run], minlength=len(calibration_counts))
        non_event_counts = calibration_counts - test.event_counts
        return compute_beta_binomial_cdf(
            int(events[in_run].sum()), trial_counts, test.event_counts, non_event_counts
        )

    threshold = -np.log(MAX_P_VALUE)
    statistic = 0.0
    run_start = 0
    for batch, log_ratio in zip(batch_numbers.tolist(), log_ratios, strict=True):
        if not statistic:
            run_start = batch
        statistic = float(np.clip(statistic + log_ratio, 0, threshold))
        is_detected = statistic == threshold and log_ratio > 0 and batch >= first_new_batch
        if is_detected and compute_p_value(run_start, batch) < MAX_P_VALUE:
            yield run_start, batch


def _find_biased_batches(
    outcomes: pl.DataFrame, live_release: Release, first_new_batch: int
) -> dict[int, int]:
    """Map each selection-biased batch from `first_new_batch` on to the first batch of its run."""
    guarantees = live_release.guarantees
    calibration_counts = np.array([guarantee.calibration_count + 1.0 for guarantee in guarantees])
    outcomes = outcomes.with_columns(is_double_miss=~pl.col("covered").any().over(TRIPLE_COLUMNS))
    run_starts: dict[int, int] = {}
    for test in _build_event_tests(guarantees):
        for start, end in _find_biased_runs(outcomes, test, calibration_counts, first_new_batch):
            run_starts[end] = min(start, run_starts.get(end, start))
    return run_starts


def flag_selection_bias(
    outcomes: pl.DataFrame,
    ledger: pl.DataFrame,
    live_release: Release,
    origins: Mapping[int, Origin],
) -> pl.DataFrame:
    """Return the new `outcomes` with `picked_since` set for selection-biased batches.

    `picked_since` is the first batch of the biased run. Batches in `origins`, whose origin the user
    declared, are not tested.
    """
    if outcomes.is_empty():
        return outcomes
    release_outcomes = select_release_outcomes(
        ledger.select(outcomes.columns).vstack(outcomes), live_release
    )
    undeclared_outcomes = release_outcomes.filter(~pl.col("batch").is_in(list(origins)))
    run_starts = _find_biased_batches(undeclared_outcomes, live_release, outcomes["batch"][0])
    run_start = pl.col("batch").replace_strict(run_starts, default=None, return_dtype=pl.Int64)
    return outcomes.with_columns(picked_since=run_start)


def add_proposed_column(ledger: pl.DataFrame, origins: Mapping[int, Origin]) -> pl.DataFrame:
    """Return `ledger` with a Boolean `proposed` column. `origins` overrides the detected bias."""
    runs = ledger.select("picked_since", "batch").drop_nulls().unique().rows()
    run_batches = {batch for start, end in runs for batch in range(start, end + 1)}
    detected_batches = run_batches - set(origins)
    declared_batches = {batch for batch, origin in origins.items() if origin == "proposed"}
    return ledger.with_columns(
        proposed=pl.col("batch").is_in(sorted(detected_batches | declared_batches))
    )
