"""A release's file names and metadata: provenance, coverage guarantees and test metrics."""

from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import ValidationInfo, model_validator

from kgcover.common.formatting import format_name_and_label
from kgcover.common.records import StoredRecord, stored_as
from kgcover.data.splitting.cutoffs import Cutoffs
from kgcover.settings import ReleaseSettings


class ReleaseFile(StrEnum):
    MODEL = "model.safetensors"
    TRAINING = "training.safetensors"
    RULES = "rules.safetensors"
    RERANKER = "combiner.safetensors"
    TEXT = "text.safetensors"
    THRESHOLDS = "thresholds.safetensors"
    CALIBRATION = "calibration.safetensors"
    GRAPH = "graph.parquet"
    LAYOUT = "layout.safetensors"
    TYPES = "graph_types.safetensors"
    ENTITIES = "entities.parquet"
    PREDICATES = "predicates.parquet"
    REVIEW_DECISIONS = "verdicts.parquet"
    GUARANTEES = "promises.json"
    METRICS = "metrics.json"
    SPLIT_COUNTS = "split.json"
    UNANSWERABLE_COUNTS = "scoring.json"


# Name of the graph file before release format 5.
LEGACY_GRAPH_FILE = "graph.safetensors"
# The files that together define the score function.
SCORE_FILES = (ReleaseFile.MODEL, ReleaseFile.RULES, ReleaseFile.RERANKER)


class DataDocsDirectory(StrEnum):
    """Directories of Great Expectations' Data Docs."""

    TRIPLES = "fact_docs"
    EXCHANGEABILITY = "exchangeability_docs"


Action = Literal["none", "trained", "retrained", "recalibrated", "refreshed", "rolled_back", "held"]
HIGH_RANK_CUTOFF = 10


class InputChecksums(StoredRecord):
    """Checksums of the inputs of the split stage."""

    data: Annotated[str, stored_as("data")]
    cutoffs: Annotated[str, stored_as("cutoffs")]


class Baseline(StoredRecord):
    """Statistics right after training. `mean_sizes` is the mean set size per directed relation."""

    triple_count: Annotated[int, stored_as("facts")]
    unseen_fraction: Annotated[float, stored_as("unknown_share")]
    mean_sizes: Annotated[list[float | None], stored_as("sizes")]


class ReleaseProvenance(StoredRecord):
    """When, why and from which data and code a release was built."""

    parent: Annotated[str | None, stored_as("parent")]
    created: Annotated[str, stored_as("created")]
    action: Annotated[Action, stored_as("action")]
    reason: Annotated[str, stored_as("reason")]
    alarms: Annotated[list[str], stored_as("alarms")]
    data_version: Annotated[str | None, stored_as("data_version")]
    code_version: Annotated[str, stored_as("code_version")]


class SuspectFile(StoredRecord):
    """A file that caused a coverage drop, and the mean set size before fitting a release to it."""

    title: Annotated[str, stored_as("title")]
    batches: Annotated[list[int], stored_as("batches")]
    size_before: Annotated[float | None, stored_as("size_before")]


class Manifest(ReleaseProvenance):
    """The contents of manifest.json.

    Attributes:
        output_checksum: Checksum of the stage outputs that became the release's files.
        recalibrated_predicates: Predicates whose latest recalibration was due to an alarm.
        state_checksum: If `run` built the release, a checksum of the data and settings it used.
        weak_model_warning: Set if the model is no better than the frequency baseline.
    """

    reverted_batches: Annotated[list[int], stored_as("reverted")]
    input_checksums: Annotated[InputChecksums, stored_as("inputs")]
    output_checksum: Annotated[str, stored_as("outputs")]
    settings: Annotated[ReleaseSettings, stored_as("settings")]
    cutoffs: Annotated[Cutoffs, stored_as("cutoffs")]
    baseline: Annotated[Baseline, stored_as("baseline")]
    recalibrated_predicates: Annotated[list[str], stored_as("treated")]
    state_checksum: Annotated[str | None, stored_as("settled")] = None
    weak_model_warning: Annotated[str | None, stored_as("weakness")] = None
    suspect_files: Annotated[list[SuspectFile], stored_as("suspects")] = []


class CoverageGuarantee(StoredRecord):
    """The coverage guarantee of one directed relation.

    Attributes:
        guarantee_type: "own" if calibrated for this predicate, "borrowed" if approximate.
        min_calibration_count: Number of calibration triples that an "own" guarantee requires.
        interval: Interval that contains the true coverage with probability 90%.
        coverage: Coverage on the test triples.
        partition: Id of the set of directed relations that share calibration triples.
        plot_coordinates: 2-D projection of the predicate's embedding, for the report.
        miss_count: Number of calibration triples that their answer sets miss.
        double_miss_count: Number of calibration triples that are missed in both directions.
        high_rank_count: Number of calibration triples with a rank above `HIGH_RANK_CUTOFF`.
    """

    predicate: Annotated[str, stored_as("predicate")]
    direction: Annotated[str, stored_as("direction")]
    target_coverage: Annotated[float, stored_as("target")]
    guarantee_type: Annotated[Literal["own", "borrowed"], stored_as("guarantee")]
    calibration_count: Annotated[int, stored_as("calibration_facts")]
    min_calibration_count: Annotated[int, stored_as("facts_needed")]
    interval: Annotated[tuple[float, float] | None, stored_as("interval")]
    test_count: Annotated[int, stored_as("test_facts")]
    coverage: Annotated[float | None, stored_as("coverage")]
    mean_size: Annotated[float | None, stored_as("mean_size")]
    rank_cap: Annotated[int | None, stored_as("rank_cap")]
    partition: Annotated[int, stored_as("partition")]
    plot_coordinates: Annotated[list[float], stored_as("place")]
    name: Annotated[str | None, stored_as("name")] = None
    exchangeable: Annotated[bool, stored_as("exchangeable")] = True
    miss_count: Annotated[int, stored_as("left_out")] = 0
    double_miss_count: Annotated[int, stored_as("left_out_both_ways")] = 0
    high_rank_count: Annotated[int, stored_as("far")] = 0

    @property
    def title(self) -> str:
        return format_name_and_label(self.predicate, self.name)

    @model_validator(mode="before")
    @classmethod
    def _fill_miss_count(cls, values: Any, info: ValidationInfo) -> Any:
        """Estimate `miss_count`, which format 2 did not store, from the target coverage."""
        if info.mode != "json":
            return values
        allowed_misses = (values["calibration_facts"] + 1) * (1 - values["target"]) + 1e-9
        return {"left_out": max(0, int(allowed_misses) - 1)} | values


class ReleaseMetrics(StoredRecord):
    """The number of guarantees of each type and, if there are test triples, the test metrics.

    `covgap` (the mean absolute gap to the target), `spread` (the standard deviation), `under` (the
    fraction more than 0.05 below target) and `worst` describe the per-predicate coverages. `size`
    is the mean set size, and `empty` is the fraction of empty sets.
    """

    calibrated_count: Annotated[int, stored_as("own")]
    approximate_count: Annotated[int, stored_as("borrowed")]
    coverage: Annotated[float | None, stored_as("coverage")] = None
    covgap: Annotated[float | None, stored_as("covgap")] = None
    spread: Annotated[float | None, stored_as("spread")] = None
    under: Annotated[float | None, stored_as("under")] = None
    worst: Annotated[float | None, stored_as("worst")] = None
    size: Annotated[float | None, stored_as("size")] = None
    size_over_predicates: Annotated[float | None, stored_as("size_over_predicates")] = None
    empty: Annotated[float | None, stored_as("empty")] = None
    mrr: Annotated[float | None, stored_as("mrr")] = None


class UnanswerableCounts(StoredRecord):
    """Numbers of held-out queries that were skipped because no answer set could cover them."""

    unanswerable_calibration_queries: Annotated[int, stored_as("unanswerable_calibration_queries")]
    unanswerable_test_queries: Annotated[int, stored_as("unanswerable_test_queries")]


class SplitCounts(StoredRecord):
    """Sizes of the graph and of each split.

    `unseen_fraction` is the fraction of the newest triples with an otherwise unknown entity.
    `random_holdout_count` counts the calibration triples chosen at random rather than by time.
    """

    triple_count: Annotated[int, stored_as("facts")]
    entity_count: Annotated[int, stored_as("entities")]
    triple_count_at_training: Annotated[int, stored_as("facts_at_training")]
    training_count: Annotated[int, stored_as("training")]
    validation_count: Annotated[int, stored_as("tuning")]
    calibration_count: Annotated[int, stored_as("calibration")]
    test_count: Annotated[int, stored_as("test")]
    random_holdout_count: Annotated[int, stored_as("held_out_at_random")]
    unseen_fraction: Annotated[float, stored_as("unknown_share")]
    inverse_predicate_count: Annotated[int, stored_as("mirrored_predicates")]
