"""Root-cause analysis: attribute a coverage drop to the ingested files that caused it."""

from collections.abc import Iterator

import polars as pl
from scipy.stats import binom, hypergeom

from kgcover.data.batches import DEFAULT_SOURCE, TRIPLE_COLUMNS, BatchStore
from kgcover.monitoring.assessment import build_pool_filter
from kgcover.monitoring.noise import NoiseTest
from kgcover.monitoring.outcomes import ALLOWED_MISS_RATE, EXCESS_MISSES, IS_MISS, join_provenance
from kgcover.monitoring.result import (
    CoverageDrop,
    CoverageReading,
    CoverageSample,
    IngestedFile,
    MissPattern,
    MonitoringResult,
    RootCause,
    is_noise,
)
from kgcover.registry.store import Release

# Significance level for a file's miss rate, against other files or against the target coverage.
MAX_P_VALUE = 1e-4
# A drop is attributed to a file or source only if at least this many other triples are on target.
MIN_ON_TARGET_TRIPLES = 10
# Outcomes are on target if the binomial p-value of their misses is at least this.
MIN_ON_TARGET_P_VALUE = 0.01
# On-target triples may have this multiple of the nominal miss rate, because thresholds vary with
# the calibration sample.
MISS_RATE_TOLERANCE = 1.3
# A file is severely undercovered if its coverage is below this fraction of the target coverage.
SEVERE_COVERAGE_RATIO = 0.5
MAX_LISTED_FILES = 50


def measure_coverage(outcomes: pl.DataFrame) -> CoverageSample:
    """Return the coverage of `outcomes` and the number of distinct triples in them."""
    covered_count = int(outcomes["covered"].sum())
    return CoverageSample(
        triple_count=outcomes.n_unique(TRIPLE_COLUMNS), coverage=covered_count / outcomes.height
    )


def _build_detector_filter(reading: CoverageReading, live_release: Release) -> pl.Expr:
    """Return an expression that selects the outcomes of the predicate or pool of `reading`."""
    if reading.predicate:
        return pl.col("predicate") == reading.predicate
    return build_pool_filter(reading.pool, live_release.guarantees)


def _find_coverage_drops(
    outcomes: pl.DataFrame, readings: list[CoverageReading], live_release: Release, min_batch: int
) -> Iterator[CoverageDrop]:
    """Yield one coverage drop for each predicate or pool in `readings`.

    A drop starts no earlier than `min_batch`, unless it has no outcome from that batch on.
    """
    readings_by_scope: dict[tuple[str | None, str | None], list[CoverageReading]] = {}
    for reading in sorted(readings, key=lambda reading: (bool(reading.pool), -reading.level)):
        readings_by_scope.setdefault((reading.predicate, reading.pool), []).append(reading)
    for (predicate, pool), scope_readings in readings_by_scope.items():
        since_batch = min(reading.change_batch or 0 for reading in scope_readings)
        directions = sorted(reading.direction for reading in scope_readings)
        rows = outcomes.filter(
            _build_detector_filter(scope_readings[0], live_release),
            pl.col("direction").is_in(directions),
        )
        if (rows["batch"] >= min_batch).any():
            since_batch = max(since_batch, min_batch)
        rows = rows.filter(pl.col("batch") >= since_batch)
        yield CoverageDrop(
            **dict(measure_coverage(rows)),
            predicate=predicate,
            pool=pool,
            directions=directions,
            since_batch=since_batch,
            target_coverage=rows["target"].to_numpy().mean(),
        )


def _count_misses_and_trials(outcomes: pl.DataFrame) -> tuple[int, int]:
    """Return (misses, trials). A triple's two outcomes are dependent, so they are one trial."""
    return round(outcomes.select(IS_MISS.sum()).item() / 2), round(outcomes.height / 2)


def _has_higher_miss_rate(suspect_outcomes: pl.DataFrame, other_outcomes: pl.DataFrame) -> bool:
    """Return whether `suspect_outcomes` have the higher miss rate by Fisher's exact test."""
    miss_count, trial_count = _count_misses_and_trials(suspect_outcomes)
    other_miss_count, other_trial_count = _count_misses_and_trials(other_outcomes)
    p_value = hypergeom.sf(
        miss_count - 1, trial_count + other_trial_count, miss_count + other_miss_count, trial_count
    )
    return p_value < MAX_P_VALUE


def _is_on_target(outcomes: pl.DataFrame) -> bool:
    """Return whether the misses in `outcomes` are consistent with the target (binomial test)."""
    miss_count, trial_count = _count_misses_and_trials(outcomes)
    if not trial_count:
        return True
    max_miss_rate = MISS_RATE_TOLERANCE * outcomes.select(ALLOWED_MISS_RATE.mean()).item()
    return binom.sf(miss_count - 1, trial_count, max_miss_rate) >= MIN_ON_TARGET_P_VALUE


def _is_from_files(file_ids: pl.Series) -> pl.Expr:
    """Return an expression that selects the outcomes of the ingested files in `file_ids`."""
    return pl.col("file_id").is_in(file_ids.implode())


def _find_severely_undercovered_files(outcomes: pl.DataFrame) -> pl.Series:
    """Return the ids of the files whose coverage is both significantly and far below target."""
    per_file = outcomes.group_by("file_id").agg(
        pl.col("covered", "target").mean(), trials=(pl.len() + 1) // 2
    )
    coverages = per_file["covered"].to_numpy()
    target_coverages = per_file["target"].to_numpy()
    trial_counts = per_file["trials"].to_numpy()
    p_values = binom.cdf(coverages * trial_counts, trial_counts, target_coverages)
    is_far_below_target = coverages < SEVERE_COVERAGE_RATIO * target_coverages
    return per_file["file_id"].filter((p_values < MAX_P_VALUE) & is_far_below_target)


def _has_single_origin(outcomes: pl.DataFrame) -> bool:
    """Return whether all `outcomes` share one ingested file, named source or file name."""
    null_values = {"file_id": -1, "source": DEFAULT_SOURCE, "file": ""}
    return any(
        outcomes[column].n_unique() == 1 and outcomes[column][0] != null_value
        for column, null_value in null_values.items()
    )


def _summarize_files(outcomes: pl.DataFrame, file_outcomes: pl.DataFrame) -> list[IngestedFile]:
    """Summarize `outcomes` per ingested file, in descending order of excess misses.

    Each file's batch numbers come from `file_outcomes`, which holds all outcomes of those files.
    """
    per_file = outcomes.group_by("file_id").agg(
        pl.col("file", "source").first(),
        excess=EXCESS_MISSES,
        triple_count=pl.struct(TRIPLE_COLUMNS).n_unique(),
        coverage=pl.col("covered").mean(),
    )
    batches_per_file = file_outcomes.group_by("file_id").agg(
        batches=pl.col("batch").unique().sort()
    )
    per_file = per_file.join(batches_per_file, "file_id").sort(-pl.col("excess"), "file_id")
    return [IngestedFile(**row) for row in per_file.drop("file_id", "excess").to_dicts()]


def _list_suspect_file_groups(drop_outcomes: pl.DataFrame) -> list[pl.Series]:
    """Return two groups of file ids: the worst file, and its source's files with excess misses."""
    excess_misses = EXCESS_MISSES.over("file_id")
    worst_row = drop_outcomes.sort(-excess_misses, "file_id").row(0, named=True)
    source_outcomes = drop_outcomes.filter(
        excess_misses > 0, pl.col("source") != DEFAULT_SOURCE, source=worst_row["source"]
    )
    return [pl.Series([worst_row["file_id"]]), source_outcomes["file_id"].unique()]


def _find_culprit_files(
    drop_outcomes: pl.DataFrame, file_outcomes: pl.DataFrame, noise_test: NoiseTest
) -> tuple[pl.Series, MissPattern | None]:
    """Return the ids of the files that caused the drop, and the pattern of their triples.

    If no file is the cause, the ids are empty, and the pattern is None unless there is only one
    file.

    Args:
        drop_outcomes: Outcomes of the affected predicates since the change point.
        file_outcomes: All outcomes of the files that appear in `drop_outcomes`.
        noise_test: Classifier of the files' triples.
    """
    # Severely undercovered files are the cause if their triples are noise.
    severe_file_ids = _find_severely_undercovered_files(file_outcomes)
    is_selected = _is_from_files(severe_file_ids)
    suspect_outcomes = drop_outcomes.filter(is_selected)
    other_outcomes = drop_outcomes.filter(~is_selected)
    is_sole_cause = _is_on_target(other_outcomes) and _has_single_origin(suspect_outcomes)
    if suspect_outcomes.height and (
        is_sole_cause or _has_higher_miss_rate(suspect_outcomes, other_outcomes)
    ):
        pattern = noise_test.classify_pattern(file_outcomes.filter(is_selected))
        if is_noise(pattern):
            return severe_file_ids, pattern

    # Otherwise a file or a source is the cause if enough other triples are on target.
    for file_ids in _list_suspect_file_groups(drop_outcomes):
        is_selected = _is_from_files(file_ids)
        other_outcomes = drop_outcomes.filter(~is_selected)
        if (
            other_outcomes.height >= 2 * MIN_ON_TARGET_TRIPLES
            and _is_on_target(other_outcomes)
            and _has_higher_miss_rate(drop_outcomes.filter(is_selected), other_outcomes)
        ):
            return file_ids, noise_test.classify_pattern(file_outcomes.filter(is_selected))

    no_file_ids = severe_file_ids.clear()
    if file_outcomes["file_id"].n_unique() == 1:
        return no_file_ids, noise_test.classify_pattern(file_outcomes)
    return no_file_ids, None


def find_root_cause(
    monitoring_result: MonitoringResult,
    detector_outcomes: pl.DataFrame,
    live_release: Release,
    batch_store: BatchStore,
) -> RootCause | None:
    """Return the root cause of the alarms or, without alarms, of low coverage; else None.

    `detector_outcomes` are the outcomes from which `monitoring_result` was computed.
    """
    if not (readings := monitoring_result.alarm_readings or monitoring_result.low_readings):
        return None
    since_batch = min(reading.change_batch or 0 for reading in readings)
    # The change point is estimated from misses, so a multi-batch file may start before it.
    start_batch = batch_store.get_add_range(since_batch).start if since_batch else 0
    outcomes = join_provenance(
        detector_outcomes.filter(pl.col("batch") >= start_batch), batch_store
    )
    scope_filters = {
        (reading.predicate, reading.pool): _build_detector_filter(reading, live_release)
        for reading in readings
    }
    is_affected = pl.any_horizontal(scope_filters.values())
    drop_outcomes = outcomes.filter(is_affected, pl.col("batch") >= since_batch)
    file_outcomes = outcomes.filter(_is_from_files(drop_outcomes["file_id"]))
    culprit_file_ids, pattern = _find_culprit_files(
        drop_outcomes, file_outcomes, NoiseTest(live_release)
    )
    is_culprit = _is_from_files(culprit_file_ids)
    reference_outcomes = detector_outcomes.filter(is_affected, pl.col("batch") < since_batch)
    if len(culprit_file_ids):
        other_outcomes = drop_outcomes.filter(~is_culprit).select(detector_outcomes.columns)
        reference_outcomes = pl.concat([reference_outcomes, other_outcomes])
    reference_sample = measure_coverage(reference_outcomes) if reference_outcomes.height else None
    culprit_files = _complete_file_batches(
        _summarize_files(drop_outcomes.filter(is_culprit), file_outcomes), batch_store
    )
    # The estimated change point is imprecise and may fall in a batch that is on target.
    first_batch = min((file.batches[0] for file in culprit_files), default=0)
    return RootCause(
        drops=list(_find_coverage_drops(detector_outcomes, readings, live_release, first_batch)),
        since_batch=since_batch,
        files=_summarize_files(drop_outcomes, file_outcomes)[:MAX_LISTED_FILES],
        culprit_files=culprit_files,
        reference_sample=reference_sample,
        pattern=pattern,
    )


def _complete_file_batches(
    culprit_files: list[IngestedFile], batch_store: BatchStore
) -> list[IngestedFile]:
    """Return `culprit_files` with all of their batches and the other files in those batches."""
    if not culprit_files:
        return []
    first_batches = [file.batches[0] for file in culprit_files]
    start_batch = batch_store.get_add_range(min(first_batches)).start
    stop_batch = batch_store.get_add_range(max(first_batches)).stop
    provenance = batch_store.read_provenance(range(start_batch, stop_batch))
    add_by_batch = dict(provenance.select("batch", "add").unique().rows())
    rows_by_add = provenance.partition_by("add", as_dict=True)
    completed_files = []
    for file in culprit_files:
        add_rows = rows_by_add[add_by_batch[file.batches[0]],]
        batches = add_rows.filter(file=file.file)["batch"].unique().sort().to_list()
        file_names = add_rows.filter(pl.col("batch").is_in(batches))["file"].unique().sort()
        sibling_files = [name for name in file_names if name != file.file]
        completed_files.append(
            file.model_copy(update={"batches": batches, "sibling_files": sibling_files})
        )
    return completed_files
