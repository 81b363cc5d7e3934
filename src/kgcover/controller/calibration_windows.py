"""Choose the calibration window of each predicate."""

from collections.abc import Collection

import numpy as np

from kgcover.common.arrays import split_indices_by_group
from kgcover.conformal.quantiles import compute_min_sample_size
from kgcover.data.splitting.cutoffs import CalibrationWindow
from kgcover.data.splitting.splitter import MIN_CALIBRATION_TRIPLES, Splitter, compute_window_size
from kgcover.data.triples import Role
from kgcover.monitoring.result import MonitoringResult
from kgcover.registry.store import Release
from kgcover.settings import Settings


def _compute_min_window_size(predicate: str, settings: Settings) -> int:
    """Return the smallest window with which `predicate` is calibrated on its own triples."""
    required_count = compute_min_sample_size(
        settings.calibrate.get_target_coverage(predicate), settings.calibrate.confidence
    )
    return int(compute_window_size(max(required_count, MIN_CALIBRATION_TRIPLES)))


def _compute_grown_window_size(
    current_size: int, new_count: int, ordered_count: int, min_size: int
) -> int:
    """Return the size of a window that grows by `new_count` triples.

    Triples held out at random are dropped once the `ordered_count` time-ordered ones suffice.
    """
    window_size = current_size + new_count
    if ordered_count >= max(current_size, min_size):
        window_size = min(window_size, ordered_count)
    return max(window_size, min_size)


def get_change_points(monitoring_result: MonitoringResult, live_release: Release) -> dict[str, int]:
    """Return the change point, as a batch number, of each predicate that an alarm applies to."""
    return {
        guarantee.predicate: change_batch
        for guarantee in live_release.guarantees
        if (change_batch := monitoring_result.get_change_batch(guarantee))
    }


def plan_windows(
    splitter: Splitter,
    monitoring_result: MonitoringResult,
    live_release: Release,
    settings: Settings,
    selected_predicates: Collection[str],
) -> dict[str, CalibrationWindow]:
    """Return new calibration windows for the predicates with new triples or a change point.

    After an alarm, a window has only the triples since the change point, however few. With low
    coverage or a failed exchangeability test, it has the triples since the change or the last
    calibration, extended backward to the minimum size. Otherwise it grows by the new triples, and
    triples held out at random are dropped as soon as there are enough time-ordered ones.

    An empty `selected_predicates` selects all predicates.
    """
    last_batch = splitter.log.last_batch
    cutoffs = splitter.cutoffs
    holdout = splitter.build_holdout()
    classes = splitter.get_equivalence_classes(last_batch)
    eligible_indices = np.flatnonzero(splitter.select_calibration_eligible(last_batch))
    is_held_out = np.isin(holdout.role, (Role.CALIBRATION, Role.TEST))
    current_sizes = np.bincount(
        holdout.triples[is_held_out, 1], minlength=classes.graph.predicate_count
    )
    change_points = get_change_points(monitoring_result, live_release)
    non_exchangeable = live_release.get_nonexchangeable_predicates()
    low_coverage_starts = {
        reading.predicate: reading.change_batch for reading in monitoring_result.low_readings
    }
    indices_by_predicate = split_indices_by_group(
        classes.predicate_ids[eligible_indices], classes.graph.predicate_count
    )
    windows = {}
    for predicate_id, member_indices in enumerate(indices_by_predicate):
        predicate = splitter.log.predicate_labels[predicate_id]
        if selected_predicates and predicate not in selected_predicates:
            continue
        class_indices = eligible_indices[member_indices]
        times = classes.times[class_indices]
        calibrated_batch = cutoffs.get_last_calibration_batch(predicate)
        new_count = int(np.count_nonzero(times > calibrated_batch))
        if not new_count and predicate not in change_points:
            continue
        min_size = _compute_min_window_size(predicate, settings)
        start_batch = cutoffs.windows[predicate].first_batch if predicate in cutoffs.windows else 0
        if predicate in change_points:
            start_batch = change_points[predicate]
            window_size = int(np.count_nonzero(times >= start_batch))
        elif predicate in low_coverage_starts or predicate in non_exchangeable:
            since_batch = low_coverage_starts.get(predicate) or calibrated_batch + 1
            window_size = max(int(np.count_nonzero(times >= since_batch)), min_size)
        else:
            ordered_count = int(np.count_nonzero(~classes.is_random_split[class_indices]))
            window_size = _compute_grown_window_size(
                int(current_sizes[predicate_id]), new_count, ordered_count, min_size
            )
        window_size = min(window_size, max(settings.split.most, min_size), len(class_indices))
        windows[predicate] = CalibrationWindow(
            last_batch=last_batch, max_triples=window_size, first_batch=start_batch
        )
    return windows if any(window.max_triples for window in windows.values()) else {}
