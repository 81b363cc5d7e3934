"""Simulate false alarms and detection delays of the coverage monitor.

A simulated release has 20 directed relations, and gets ten monitoring checks with no drift and no
recalibration. Each threshold's true coverage varies with its own random calibration sample.
"""

import numpy as np
import polars as pl

from kgcover.common.arrays import BoolArray, IntArray
from kgcover.monitoring.assessment import (
    RELATION_BUDGET_FRACTION,
    compute_coverage_readings,
    detect_undercoverage,
)
from kgcover.registry.manifest import CoverageGuarantee
from kgcover.settings import MonitorSettings

RELATION_COUNT = 20
CHECK_COUNT = 10
OUTCOME_COUNT = 4_000_000
DROP_TRIAL_COUNT = 101
settings = MonitorSettings()
rng = np.random.default_rng(0)


def make_outcome_table(covered: BoolArray, batch_numbers: IntArray) -> pl.DataFrame:
    """Return a table of coverage outcomes.

    Args:
        covered: Shape [outcomes per relation, relation count].
        batch_numbers: Shape [outcomes per relation].
    """
    relation_count = covered.shape[1]
    table = pl.DataFrame(
        {"covered": covered.ravel(), "batch": batch_numbers.repeat(relation_count)}
    )
    table = table.with_columns(group=pl.int_range(pl.len()) % relation_count, target=0.9, size=1)
    return table.with_columns(
        predicate=(pl.col("group") // 2).cast(str),
        direction=pl.Series(["tail", "head"]).gather(table["group"] % 2),
        head_suspect=-1,
        tail_suspect=-1,
    )


def make_guarantees(calibration_size: int) -> list[CoverageGuarantee]:
    """Return a guarantee at target coverage 0.9 on `calibration_size` triples for each relation."""
    values = {
        "guarantee_type": "own",
        "calibration_count": calibration_size,
        "miss_count": (calibration_size + 1) // 10 - 1,
    }
    return [CoverageGuarantee.model_construct(**values)] * RELATION_COUNT  # type: ignore[arg-type]


def measure_false_alarms(calibration_size: int, outcomes_per_relation: int) -> None:
    """Print the counts of alarms and low-coverage flags in `OUTCOME_COUNT` drift-free outcomes."""
    alarm_count = 0
    low_coverage_count = 0
    batch_numbers = 1 + np.arange(outcomes_per_relation) * CHECK_COUNT // outcomes_per_relation
    for _ in range(OUTCOME_COUNT // RELATION_COUNT // outcomes_per_relation):
        # With uniform scores, a threshold equals its true coverage.
        sorted_scores = np.sort(rng.random((RELATION_COUNT, calibration_size)))
        true_coverages = sorted_scores[:, (calibration_size + 1) * 9 // 10 - 1]
        table = make_outcome_table(
            rng.random((outcomes_per_relation, RELATION_COUNT)) < true_coverages, batch_numbers
        )
        tables_by_check = (
            table.filter(pl.col("batch") <= check + 1) for check in range(CHECK_COUNT)
        )
        readings = [
            reading
            for rows in tables_by_check
            for reading in compute_coverage_readings(
                rows, make_guarantees(calibration_size), settings
            )
        ]
        alarm_count += len(
            {
                (reading.relation_id, reading.pool, reading.direction)
                for reading in readings
                if reading.alarm
            }
        )
        low_coverage_count += len(
            {
                reading.relation_id
                for reading in readings
                if reading.change_batch and reading.predicate
            }
        )
    print(
        f"{calibration_size} calibration triples, {outcomes_per_relation} outcomes per relation: "
        f"{alarm_count} alarms and {low_coverage_count} low-coverage flags in {OUTCOME_COUNT:,} "
        f"outcomes"
    )


def measure_detection_delay(
    calibration_size: int, pre_drop_count: int, post_drop_coverage: float
) -> None:
    """Print the median number of outcomes from a coverage drop to a low-coverage flag and an alarm.

    Coverage drops from 0.9 to `post_drop_coverage` after `pre_drop_count` outcomes. The detector
    reads ten outcomes at a time.
    """
    average_run_length = settings.labels_per_false_alarm / RELATION_BUDGET_FRACTION
    delays = np.full((DROP_TRIAL_COUNT, 2), np.inf)
    for trial in range(DROP_TRIAL_COUNT):
        covered = (
            rng.random((pre_drop_count + 600, 1))
            < np.repeat([0.9, post_drop_coverage], [pre_drop_count, 600])[:, None]
        )
        table = make_outcome_table(covered, 1 + np.arange(len(covered)) // 10)
        for end in range(pre_drop_count + 10, pre_drop_count + 601, 10):
            reading = detect_undercoverage(
                table[:end],
                make_guarantees(calibration_size),
                settings.tolerance,
                average_run_length,
            )
            current_delays = np.where(
                [bool(reading.change_batch), reading.alarm], end - pre_drop_count, np.inf
            )
            delays[trial] = np.minimum(delays[trial], current_delays)
            if reading.alarm:
                break
    print(
        f"{calibration_size} calibration triples, coverage drops to {post_drop_coverage} after "
        f"{pre_drop_count} outcomes: "
        f"median delay until [low coverage, alarm] {np.median(delays, 0)} outcomes"
    )


if __name__ == "__main__":
    for calibration_size in (19, 99):
        for outcomes_per_relation in (1000, 5000):
            measure_false_alarms(calibration_size, outcomes_per_relation)
        for pre_drop_count in (0, 500):
            for post_drop_coverage in (0.7, 0.8):
                measure_detection_delay(calibration_size, pre_drop_count, post_drop_coverage)
