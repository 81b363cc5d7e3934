"""The monitoring result for the live release: detector readings and their root cause."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import model_validator

from kgcover.common.records import StoredRecord, stored_as
from kgcover.data.batches import DEFAULT_SOURCE
from kgcover.registry.manifest import CoverageGuarantee

WHOLE_GRAPH_POOL = "whole graph"
RARE_POOL = "rare predicates"
# A predicate with fewer calibration triples than this belongs to the rare pool.
RARE_TRIPLE_LIMIT = 30
# Classification of missed triples. "stray" triples are too few to test, and no predicate, head or
# tail occurs in more than half of them.
MissPattern = Literal["patterned", "scrambled", "reversed", "stray"]


def is_noise(pattern: MissPattern | None) -> bool:
    return pattern in ("scrambled", "reversed", "stray")


def is_rare(guarantee: CoverageGuarantee) -> bool:
    """Return whether the directed relation of `guarantee` belongs to the rare pool."""
    return guarantee.calibration_count < RARE_TRIPLE_LIMIT


def format_pool(pool: str | None) -> str:
    """Return the display name of `pool`, such as "the whole graph"."""
    return f"the {pool}"


def format_batch_range(first_batch: int, last_batch: int) -> str:
    """Return the display name of the batches from `first_batch` through `last_batch`.

    >>> format_batch_range(7, 7), format_batch_range(7, 9)
    ('batch 7', 'batches 7 to 9')
    """
    if first_batch == last_batch:
        return f"batch {first_batch}"
    return f"batches {first_batch} to {last_batch}"


class DetectorReading(StoredRecord):
    """The output of one detector.

    Attributes:
        level: Log of the ratio of the test statistic to its threshold.
        change_batch: First batch with excess misses. If sampling variation can explain them,
            `level` stays negative and coverage is *low*, without an alarm.
        alarm: Defaults to `level >= 0`.
    """

    level: Annotated[float, stored_as("level")]
    change_batch: Annotated[int | None, stored_as("change")] = None
    alarm: Annotated[bool, stored_as("alarm")] = False

    @model_validator(mode="before")
    @classmethod
    def _derive_alarm(cls, values: Any) -> Any:
        return {"alarm": bool(values.get("level", -1) >= 0)} | values


class CoverageReading(DetectorReading):
    """Coverage of one directed relation, or of a pool of predicates in one direction."""

    relation_id: Annotated[int | None, stored_as("group")]
    predicate: Annotated[str | None, stored_as("predicate")]
    pool: Annotated[str | None, stored_as("pool")]
    direction: Annotated[str, stored_as("direction")]
    outcome_count: Annotated[int, stored_as("results")]
    coverage: Annotated[float, stored_as("coverage")]
    interval: Annotated[tuple[float, float], stored_as("interval")]
    mean_size: Annotated[float, stored_as("mean_size")]


class UnseenReading(DetectorReading):
    """The fraction of new triples with an entity or predicate that the model was not trained on."""

    fraction: Annotated[float, stored_as("share")]

    @property
    def description(self) -> str:
        return f"{self.fraction:.0%} of new triples have an entity or predicate new to the model."


class SetSizeReading(DetectorReading):
    """The ratio of recent answer set sizes to those right after training."""

    growth: Annotated[float, stored_as("growth")]


class CoverageSample(StoredRecord):
    """Coverage measured on a sample of new triples."""

    triple_count: Annotated[int, stored_as("facts")]
    coverage: Annotated[float, stored_as("coverage")]


class CoverageDrop(CoverageSample):
    """Coverage of one predicate or pool from `since_batch` on."""

    predicate: Annotated[str | None, stored_as("predicate")]
    pool: Annotated[str | None, stored_as("pool")]
    directions: Annotated[list[str], stored_as("directions")]
    since_batch: Annotated[int, stored_as("since")]
    target_coverage: Annotated[float, stored_as("target")]


class IngestedFile(CoverageSample):
    """The triples that one `add` read from one file.

    `sibling_files` names the other files that contributed to the same batches.
    """

    file: Annotated[str, stored_as("file")]
    source: Annotated[str, stored_as("source")]
    batches: Annotated[list[int], stored_as("batches")]
    sibling_files: Annotated[list[str], stored_as("beside")] = []

    @property
    def title(self) -> str:
        """Display name, such as "feed.tsv (batch 7, source lab)"."""
        origin = format_batch_range(self.batches[0], self.batches[-1])
        if self.source != DEFAULT_SOURCE:
            origin += f", source {self.source}"
        return f"{self.file} ({origin})" if self.file else origin


class RootCause(StoredRecord):
    """The origin of a coverage drop. All figures cover only the affected predicates.

    Attributes:
        drops: One entry for each affected predicate or pool.
        since_batch: The earliest change point.
        files: The files ingested since the change point, by descending excess misses.
        culprit_files: The files that the drop is attributed to, if any.
        reference_sample: Coverage on all other triples or, without culprit files, on the triples
            before the change point.
        pattern: Classification of the culprit files, or of the only file; None if unknown.
    """

    drops: Annotated[list[CoverageDrop], stored_as("falls")]
    since_batch: Annotated[int, stored_as("since")]
    files: Annotated[list[IngestedFile], stored_as("deliveries")]
    culprit_files: Annotated[list[IngestedFile], stored_as("blamed")]
    reference_sample: Annotated[CoverageSample | None, stored_as("rest")]
    pattern: Annotated[MissPattern | None, stored_as("looks")]

    def is_culprit(self, ingested_file: IngestedFile) -> bool:
        first_batch = ingested_file.batches[0]
        return any(
            culprit.file == ingested_file.file and first_batch in culprit.batches
            for culprit in self.culprit_files
        )

    @property
    def requires_hold(self) -> bool:
        """Whether the culprit files are noise, so that new releases await the user's decision."""
        return bool(self.culprit_files) and is_noise(self.pattern)


class MonitoringResult(StoredRecord):
    """All detector readings for one release, and counts of the triples added since training.

    Attributes:
        check_number: The last evaluated batch.
        proposed_batches: Batches excluded from coverage as proposed or selection-biased.
        untested_count: Number of proposed triples since the last independent, answerable one.
        new_predicates: Number of triples for each predicate that the model does not know.
    """

    release: Annotated[str, stored_as("release")]
    check_number: Annotated[int, stored_as("check")]
    coverage_readings: Annotated[list[CoverageReading], stored_as("detectors")]
    unseen_reading: Annotated[UnseenReading, stored_as("unknown_share")]
    set_size_reading: Annotated[SetSizeReading, stored_as("set_size")]
    triple_count: Annotated[int, stored_as("facts")]
    already_known_count: Annotated[int, stored_as("already_known")]
    implied_count: Annotated[int, stored_as("implied")]
    proposed_batches: Annotated[list[int], stored_as("proposed")]
    proposed_count: Annotated[int, stored_as("proposed_facts")]
    untested_count: Annotated[int, stored_as("untested")]
    unanswerable_by_reason: Annotated[dict[str, int], stored_as("unanswerable")]
    unanswerable_by_predicate: Annotated[dict[str, int], stored_as("unanswerable_by_predicate")]
    new_predicates: Annotated[dict[str, int], stored_as("new_predicates")]
    root_cause: Annotated[RootCause | None, stored_as("trace")] = None

    @property
    def _relation_readings(self) -> list[CoverageReading]:
        """The coverage readings without those of pools, which count the same outcomes again."""
        return [reading for reading in self.coverage_readings if reading.relation_id is not None]

    @property
    def outcome_count(self) -> int:
        return sum(reading.outcome_count for reading in self._relation_readings)

    @property
    def overall_coverage(self) -> float:
        """The coverage over all directed relations. Requires a positive `outcome_count`."""
        covered_count = sum(
            reading.coverage * reading.outcome_count for reading in self._relation_readings
        )
        return covered_count / self.outcome_count

    @cached_property
    def alarm_readings(self) -> list[CoverageReading]:
        return [reading for reading in self.coverage_readings if reading.alarm]

    @cached_property
    def low_readings(self) -> list[CoverageReading]:
        """Readings with excess misses that sampling variation can explain."""
        return [
            reading
            for reading in self.coverage_readings
            if reading.change_batch and not reading.alarm
        ]

    @property
    def low_coverage_scopes(self) -> list[str]:
        """Display names of the predicates and pools with low coverage."""
        return sorted(
            {reading.predicate or format_pool(reading.pool) for reading in self.low_readings}
        )

    def get_change_batch(self, guarantee: CoverageGuarantee) -> int | None:
        """Return the change point of the alarm on `guarantee`'s predicate or its pools, or None."""
        pools = [WHOLE_GRAPH_POOL, RARE_POOL] if is_rare(guarantee) else [WHOLE_GRAPH_POOL]
        predicate_changes = [
            reading.change_batch or 0
            for reading in self.alarm_readings
            if reading.predicate == guarantee.predicate
        ]
        if predicate_changes:
            return max(predicate_changes)
        pool_changes = [
            reading.change_batch or 0 for reading in self.alarm_readings if reading.pool in pools
        ]
        return min(pool_changes, default=None)

    @property
    def alarmed_predicates(self) -> list[str]:
        """Labels of the predicates with a coverage alarm."""
        return sorted({reading.predicate for reading in self.alarm_readings if reading.predicate})

    @property
    def _alarmed_pools(self) -> list[str]:
        return sorted({reading.pool for reading in self.alarm_readings if reading.pool})

    @property
    def alarmed_scopes(self) -> list[str]:
        """Display names of the predicates and pools with a coverage alarm."""
        return self.alarmed_predicates + [format_pool(pool) for pool in self._alarmed_pools]

    @property
    def other_alarms(self) -> list[str]:
        """Names of the alarms that are not specific to one predicate."""
        staleness_readings = {
            "unknown share": self.unseen_reading,
            "set size": self.set_size_reading,
        }
        return self._alarmed_pools + [
            name for name, reading in staleness_readings.items() if reading.alarm
        ]
