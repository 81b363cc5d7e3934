"""A Shiryaev-Roberts e-detector for an increase in the miss rate.

While each outcome's miss probability is at most its entry in `max_rates`, the expected number of
outcomes before an alarm is at least `mean_run_length`, however often the detector is evaluated.
"""

from dataclasses import dataclass

import numpy as np

from kgcover.common.arrays import BoolArray, FloatArray, IntArray, hash_columns

# The alternative hypotheses: the odds of a miss have increased by these factors.
ODDS_RATIOS = np.array([1.25, 1.6, 2.1, 3.4, 6.0])[:, None]
MIN_PERSISTENT_BATCHES = 5
# Assumed correlation between the misses of triples that share an entity.
INTRA_ENTITY_CORRELATION = 0.2


@dataclass(frozen=True)
class Detection:
    """The output of the e-detector.

    Attributes:
        level: Log of the ratio of the peak statistic to its threshold; 0 or more is an alarm.
        change_index: Index of the first outcome after the most likely change point.
        peak_index: Index of the outcome at which the statistic peaked.
    """

    level: float = -np.inf
    change_index: int = 0
    peak_index: int = 0

    @property
    def is_alarm(self) -> bool:
        return self.level >= 0


def detect_rate_increase(
    is_miss: BoolArray,
    max_rates: FloatArray,
    mean_run_length: float,
    batches: IntArray | None = None,
) -> Detection:
    """Run the recursion R ← (R + 1)·likelihood ratio, vectorized, and average over `ODDS_RATIOS`.

    All arrays have shape [outcomes]. If `batches` is given, the change point is the start of a
    batch, because the order within a batch is arbitrary.
    """
    if not len(is_miss):
        return Detection()
    log_ratios = is_miss * np.log(ODDS_RATIOS) - np.log1p(max_rates * (ODDS_RATIOS - 1))
    inclusive_sums = np.cumsum(log_ratios, axis=1)
    exclusive_sums = inclusive_sums - log_ratios
    log_statistics = inclusive_sums + np.logaddexp.accumulate(-exclusive_sums, axis=1)
    max_log_statistic = log_statistics.max(0)
    log_mixture = max_log_statistic + np.log(np.exp(log_statistics - max_log_statistic).mean(0))
    peak_index = int(log_mixture.argmax())
    if batches is None:
        start_indices = np.arange(peak_index + 1)
    else:
        start_indices = np.flatnonzero(np.diff(batches[: peak_index + 1], prepend=-1))
    best_alternative = log_statistics[:, peak_index].argmax()
    change_index = start_indices[exclusive_sums[best_alternative, start_indices].argmin()]
    level = log_mixture[peak_index] - np.log(mean_run_length)
    return Detection(float(level), int(change_index), peak_index)


def _compute_excess_cluster_size(
    entity_ids: IntArray, batches: IntArray, start_index: int
) -> float:
    """Return the mean excess number of outcomes in the same batch that share an outcome's entity.

    The excess is relative to a random assignment to batches, and the mean is over the outcomes from
    `start_index` on. The result is the larger of the values for heads and tails, and at least 0.
    """

    def count_matches(*keys: IntArray) -> IntArray:
        _, key_indices, counts = np.unique(
            hash_columns(*keys), return_inverse=True, return_counts=True
        )
        return counts[key_indices] - 1

    batch_fraction = count_matches(batches) / max(1, len(batches) - 1)
    excess = [
        (count_matches(column, batches) - batch_fraction * count_matches(column)) * (column >= 0)
        for column in entity_ids.T
    ]
    return max(0.0, *(float(values[start_index:].mean()) for values in excess))


def detect_ignoring_bursts(
    is_miss: BoolArray,
    max_rates: FloatArray,
    entity_ids: IntArray,
    batches: IntArray,
    mean_run_length: float,
) -> Detection:
    """Run `detect_rate_increase`, discounting bursts of misses that involve one entity.

    An alarm must persist after removing the entity with the most misses since the change point,
    unless that entity is missed in at least `MIN_PERSISTENT_BATCHES` batches that mostly contain
    other triples. If the remaining triples are clustered by entity, as in a sorted dump, the
    statistic is divided by a design effect.

    Requiring both tests only removes alarms, so the false-alarm budget still holds. Subsampling one
    outcome per entity would instead bias the miss rate.

    `entity_ids` has shape [outcomes, 2], with -1 for an entity that is exempt from this correction.
    """
    detection = detect_rate_increase(is_miss, max_rates, mean_run_length, batches)
    is_recent_miss = is_miss & (np.arange(len(is_miss)) >= detection.change_index)
    missed_entity_ids = entity_ids[is_recent_miss].ravel()
    if not detection.is_alarm or not (missed_entity_ids >= 0).any():
        return detection
    top_entity_id = np.bincount(missed_entity_ids[missed_entity_ids >= 0]).argmax()
    has_top_entity = (entity_ids == top_entity_id).any(1)
    miss_batches = np.unique(batches[has_top_entity & is_recent_miss])
    top_entity_fraction = has_top_entity[np.isin(batches, miss_batches)].mean()
    if len(miss_batches) >= MIN_PERSISTENT_BATCHES and top_entity_fraction < 0.5:
        return detection

    other_indices = np.flatnonzero(~has_top_entity)
    if not len(other_indices):
        return Detection()
    other_detection = detect_rate_increase(
        is_miss[other_indices], max_rates[other_indices], mean_run_length, batches[other_indices]
    )
    design_effect = 1.0
    if other_detection.is_alarm:
        design_effect += INTRA_ENTITY_CORRELATION * _compute_excess_cluster_size(
            entity_ids[other_indices], batches[other_indices], other_detection.change_index
        )
    log_threshold = np.log(mean_run_length)
    adjusted_level = (other_detection.level + log_threshold) / design_effect - log_threshold
    return Detection(
        level=float(min(detection.level, adjusted_level)),
        change_index=int(other_indices[other_detection.change_index]),
        peak_index=int(other_indices[other_detection.peak_index]),
    )
