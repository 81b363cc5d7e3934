"""Coverage drift as an Evidently metric. Its failed tests are the monitoring result's alarms.

Stored snapshots refer to this module's path and to its Evidently classes by name, so neither may
change.
"""

from dataclasses import dataclass
from typing import Any

import polars as pl
from evidently import DataDefinition, Dataset, Report
from evidently.core.metric_types import (
    BoundTest,
    MetricTestResult,
    SingleValue,
    SingleValueCalculation,
    SingleValueMetric,
)
from evidently.legacy.renderers.html_widgets import table_data
from evidently.legacy.tests.base_test import TestStatus
from evidently.tests import lt

from kgcover.errors import KgcoverError
from kgcover.monitoring.assessment import (
    build_partial_result,
    compute_coverage_readings,
    select_detector_outcomes,
)
from kgcover.monitoring.outcomes import LEDGER_METRICS
from kgcover.monitoring.result import (
    CoverageReading,
    DetectorReading,
    MonitoringResult,
    SetSizeReading,
    UnseenReading,
    format_pool,
)
from kgcover.registry.store import Release
from kgcover.settings import MonitorSettings

SUMMARY_TITLES = {
    "coverage": "Coverage on this check's answerable triples",
    "mean_size": "Mean set size",
    "unanswerable_share": "Fraction of unanswerable triples",
}
DETECTOR_COLUMNS = ("batch", "group", "predicate", "direction", "covered", "size", "target")
BURST_ENTITY_COLUMNS = ("head_suspect", "tail_suspect")
STATUS_LABELS = {
    TestStatus.FAIL: "alarm",
    TestStatus.WARNING: "low",
    TestStatus.SUCCESS: "no alarm",
}
TABLE_COLUMNS = ["Predicate", "Direction", "New triples", "Coverage", "Mean set size", "Status"]
MAX_TABLE_ROWS = 200


def _get_test_status(reading: DetectorReading) -> TestStatus:
    if reading.alarm:
        return TestStatus.FAIL
    return TestStatus.WARNING if reading.change_batch else TestStatus.SUCCESS


def _format_scope(reading: CoverageReading, live_release: Release) -> str:
    """Return the display name of the predicate or pool of `reading`."""
    if reading.relation_id is None:
        return format_pool(reading.pool)
    return live_release.guarantees[reading.relation_id].title


def _build_coverage_table(readings: list[CoverageReading], live_release: Release) -> Any:
    """Return an Evidently table widget with the `MAX_TABLE_ROWS` worst of `readings`."""
    has_predicate_alarm = any(reading.alarm for reading in readings if reading.predicate)
    rows = []
    for reading in sorted(readings, key=lambda reading: -reading.level)[:MAX_TABLE_ROWS]:
        scope = _format_scope(reading, live_release)
        status_label = STATUS_LABELS[_get_test_status(reading)]
        if reading.pool and has_predicate_alarm and not reading.change_batch:
            status_label = "no further alarm"
        rows.append(
            [
                f"({scope})" if reading.pool else scope,
                reading.direction,
                reading.outcome_count,
                f"{reading.coverage:.0%}",
                f"{reading.mean_size:.1f}",
                status_label,
            ]
        )
    return table_data(
        title="Coverage since the last calibration, worst first",
        column_names=TABLE_COLUMNS,
        data=rows,
    )


def _describe_test(reading: DetectorReading, live_release: Release) -> tuple[str, str]:
    """Return the name and description of the Evidently test for `reading`.

    Evidently renders the description as Markdown, so it must not contain user-supplied labels.
    """
    if isinstance(reading, UnseenReading):
        return "Unseen entities and predicates", reading.description
    if isinstance(reading, SetSizeReading):
        description = f"Answer sets are {reading.growth:.1f} times their size right after training."
        return "Answer set size", description
    assert isinstance(reading, CoverageReading)
    scope = _format_scope(reading, live_release)
    description = (
        f"Since calibration, answer sets contained the true answer for {reading.coverage:.0%} of "
        f"{reading.outcome_count:,} new triples."
    )
    if reading.change_batch:
        qualifier = "" if reading.alarm else ", though sampling variation may explain that"
        description += f" Too many were missed from batch {reading.change_batch} on{qualifier}."
    return f"Coverage of {scope} ({reading.direction} queries)", description


class NoAlarm(BoundTest[SingleValue]):
    """Test of the detector reading at index `position`.

    It fails on an alarm, and warns if coverage is low but within sampling variation.
    """

    position: int

    def run_test(self, context: Any, calculation: Any, metric_result: Any) -> MetricTestResult:
        report: DriftReport = context.configuration
        reading = report.readings[self.position]
        name, description = _describe_test(reading, report.live_release)
        return MetricTestResult(
            id=f"no_alarm_{self.position}",
            name=name,
            description=description,
            status=_get_test_status(reading),
            metric_config=metric_result.get_metric_value_location().metric,
            test_config={"position": self.position},
        )


class Alarms(SingleValueMetric):
    """Metric that counts the detectors above their threshold, with one test per detector."""

    def get_bound_tests(self, context: Any) -> list[BoundTest[Any]]:
        readings = context.configuration.readings
        common_fields: Any = {
            "test": lt(0).for_metric(),
            "metric_fingerprint": self.get_fingerprint(),
        }
        sorted_indices = sorted(range(len(readings)), key=lambda index: -readings[index].level)
        return [NoAlarm(position=index, **common_fields) for index in sorted_indices]


class AlarmsCalculation(SingleValueCalculation[Alarms]):
    """Runs the coverage detectors and stores all readings in `DriftReport.readings`."""

    def calculate(
        self, context: Any, current_data: Dataset, reference_data: Dataset | None
    ) -> SingleValue:
        report: DriftReport = context.configuration
        outcomes = pl.from_pandas(current_data.as_dataframe())
        coverage_readings = compute_coverage_readings(
            outcomes, report.live_release.guarantees, report.settings
        )
        report.readings = [*coverage_readings, *report.staleness_readings]
        result = self.result(sum(reading.alarm for reading in report.readings))
        result.widget = [_build_coverage_table(coverage_readings, report.live_release)]
        return result

    def display_name(self) -> str:
        return "Alarms"


class CheckSummary(SingleValueMetric):
    """Mean of `column` over the outcomes of the latest check only. It never raises an alarm."""

    column: str


class CheckSummaryCalculation(SingleValueCalculation[CheckSummary]):
    """Looks up the mean that `DriftReport` precomputed."""

    def calculate(
        self, context: Any, current_data: Dataset, reference_data: Dataset | None
    ) -> SingleValue:
        return self.result(context.configuration.summary_values[self.metric.column])

    def display_name(self) -> str:
        return SUMMARY_TITLES[self.metric.column]


def compute_check_summary(outcomes: pl.DataFrame) -> dict[str, float | None]:
    """Return the metrics named in `SUMMARY_TITLES`. A metric is None if no outcome qualifies."""
    return outcomes.select(
        coverage=LEDGER_METRICS["coverage"],
        mean_size=LEDGER_METRICS["size"],
        unanswerable_share=LEDGER_METRICS["unanswerable"],
    ).row(0, named=True)


class DriftReport(Report):
    """Evidently report that also carries the metrics' inputs other than the dataset.

    `readings` is empty until `run` fills it.
    """

    def __init__(
        self,
        live_release: Release,
        settings: MonitorSettings,
        monitoring_result: MonitoringResult,
        latest_outcomes: pl.DataFrame,
    ) -> None:
        self.live_release = live_release
        self.settings = settings
        self.staleness_readings = [
            monitoring_result.unseen_reading,
            monitoring_result.set_size_reading,
        ]
        self.readings: list[Any] = []
        self.summary_values = compute_check_summary(latest_outcomes)
        summary_metrics = [
            CheckSummary(column=name)
            for name in SUMMARY_TITLES
            if self.summary_values[name] is not None
        ]
        super().__init__([Alarms(), *summary_metrics])


@dataclass(frozen=True)
class MonitoringCheck:
    """A monitoring result and the snapshot of the Evidently report that produced it."""

    monitoring_result: MonitoringResult
    snapshot: Any


def _apply_test_status[ReadingType: DetectorReading](
    reading: ReadingType, status: TestStatus | None
) -> ReadingType:
    """Return `reading` with its alarm and change point set from the Evidently test's `status`."""
    if status not in STATUS_LABELS:
        raise ValueError(f"test status must be FAIL, WARNING or SUCCESS, got {status}")
    change_batch = None if status == TestStatus.SUCCESS else reading.change_batch
    return reading.model_copy(
        update={"alarm": status == TestStatus.FAIL, "change_batch": change_batch}
    )


def run_check(
    ledger: pl.DataFrame, check_number: int, live_release: Release, settings: MonitorSettings
) -> MonitoringCheck:
    """Run the Evidently report on the ledger, and take the alarms from its test statuses.

    Raises:
        KgcoverError: If a metric or a test raises an error. An error never counts as a pass.
    """
    detector_outcomes = select_detector_outcomes(live_release, ledger)
    monitoring_result = build_partial_result(
        ledger, detector_outcomes, check_number, live_release, settings
    )
    latest_outcomes = ledger.filter(check=check_number, release=live_release.name)
    report = DriftReport(live_release, settings, monitoring_result, latest_outcomes)
    data_definition = DataDefinition(numerical_columns=[], categorical_columns=[])
    try:
        columns = detector_outcomes.select(*DETECTOR_COLUMNS, *BURST_ENTITY_COLUMNS)
        snapshot = report.run(
            Dataset.from_pandas(columns.to_pandas(), data_definition),
            metadata={"release": live_release.name, "check": str(check_number)},
        )
        statuses = {test.test_config["position"]: test.status for test in snapshot.tests_results}
        *coverage_readings, unseen_reading, set_size_reading = (
            _apply_test_status(reading, statuses.get(index))
            for index, reading in enumerate(report.readings)
        )
    except Exception as error:
        raise KgcoverError(
            f"Evidently could not test coverage, so nothing was changed: {error!r}"
        ) from error
    tested_readings = {
        "coverage_readings": coverage_readings,
        "unseen_reading": unseen_reading,
        "set_size_reading": set_size_reading,
    }
    return MonitoringCheck(monitoring_result.model_copy(update=tested_readings), snapshot)
