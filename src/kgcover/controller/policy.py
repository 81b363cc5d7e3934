"""Decide whether a monitoring result calls for retraining or recalibration."""

from kgcover.common.formatting import format_list
from kgcover.monitoring.result import MonitoringResult
from kgcover.registry.store import Release
from kgcover.settings import MonitorSettings

# A new predicate with this many triples can be both trained and calibrated on its own triples.
MIN_NEW_PREDICATE_TRIPLES = 38
# With fewer calibration triples, a repeated alarm reflects sampling variation more than the model.
MIN_REPEAT_ALARM_CALIBRATION_TRIPLES = 50
# Retraining does not help until the graph has grown by this fraction.
MIN_RETRAIN_GROWTH = 0.02
# Recalibrate once the relations that could now be calibrated on their own triples account for this
# fraction of the coverage outcomes.
MIN_UPGRADABLE_OUTCOME_FRACTION = 0.02


def _list_repeat_alarms(monitoring_result: MonitoringResult, release: Release) -> list[str]:
    """Return the predicates with an alarm although an earlier alarm had them recalibrated."""
    well_calibrated = {
        guarantee.predicate
        for guarantee in release.guarantees
        if guarantee.calibration_count >= MIN_REPEAT_ALARM_CALIBRATION_TRIPLES
    }
    recalibrated = set(release.manifest.recalibrated_predicates)
    return sorted(well_calibrated & recalibrated & set(monitoring_result.alarmed_predicates))


def get_retrain_reason(
    monitoring_result: MonitoringResult, release: Release, settings: MonitorSettings
) -> str:
    """Return the reason to retrain the model of `release`, or "" if there is none."""
    if settings.policy == "retrain" and monitoring_result.triple_count:
        return "The policy is to retrain after every batch."
    if settings.policy != "default":
        return ""
    new_predicates = [
        predicate
        for predicate, triple_count in monitoring_result.new_predicates.items()
        if triple_count >= MIN_NEW_PREDICATE_TRIPLES
    ]
    if new_predicates:
        return f"New predicates have enough triples to be trained: {format_list(new_predicates)}."
    growth = monitoring_result.triple_count / release.manifest.baseline.triple_count
    if growth < MIN_RETRAIN_GROWTH:
        return ""
    if monitoring_result.unseen_reading.alarm:
        return (
            f"The unknown share has grown: {monitoring_result.unseen_reading.fraction:.0%} of new "
            "triples have an entity or predicate that the model has not seen."
        )
    if monitoring_result.set_size_reading.alarm:
        size_ratio = monitoring_result.set_size_reading.growth
        return f"Answer sets have grown to {size_ratio:.1f} times their size after training."
    if repeat_alarms := _list_repeat_alarms(monitoring_result, release):
        return f"Recalibrating did not help {format_list(repeat_alarms)}."
    if 1 + growth >= settings.graph_growth:
        return f"The graph has grown by {growth:.0%} since training."
    return ""


def get_recalibrate_reason(
    monitoring_result: MonitoringResult, release: Release, settings: MonitorSettings
) -> str:
    """Return the reason to recalibrate the thresholds of `release`, or "" if there is none."""
    if settings.policy == "frozen":
        return ""
    if monitoring_result.alarmed_scopes:
        return f"Coverage fell for {format_list(monitoring_result.alarmed_scopes)}."
    if low_coverage := monitoring_result.low_coverage_scopes:
        return (
            f"Coverage is low for {format_list(low_coverage)}, possibly from sampling "
            f"variation in calibration."
        )
    outcome_counts = [
        (release.guarantees[reading.relation_id], reading.outcome_count)
        for reading in monitoring_result.coverage_readings
        if reading.relation_id is not None
    ]
    monitored_predicates = {guarantee.predicate for guarantee, _ in outcome_counts}
    non_exchangeable = sorted(monitored_predicates & set(release.get_nonexchangeable_predicates()))
    if non_exchangeable:
        return (
            f"Calibration and test triples were not exchangeable for "
            f"{format_list(non_exchangeable)}."
        )
    upgradable = [
        (guarantee, count)
        for guarantee, count in outcome_counts
        if guarantee.calibration_count < guarantee.min_calibration_count <= count
    ]
    upgradable_count = sum(count for _, count in upgradable)
    total_count = sum(count for _, count in outcome_counts)
    if upgradable and upgradable_count >= MIN_UPGRADABLE_OUTCOME_FRACTION * total_count:
        predicate_labels = sorted({guarantee.predicate for guarantee, _ in upgradable})
        return (
            f"There are now enough triples for per-predicate calibration of "
            f"{format_list(predicate_labels)}."
        )
    return ""
