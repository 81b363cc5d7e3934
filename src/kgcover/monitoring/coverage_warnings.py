"""Warnings about coverage guarantees, shared by answers, `status` and the report."""

from kgcover.common.formatting import format_list
from kgcover.monitoring.result import MonitoringResult
from kgcover.registry.manifest import CoverageGuarantee

# Warn once untested proposed triples reach this count, or this fraction of the graph.
MAX_UNTESTED_TRIPLES = 1000
MAX_UNTESTED_FRACTION = 0.02


def get_guarantee_warning(
    guarantee: CoverageGuarantee, monitoring_result: MonitoringResult | None
) -> str | None:
    """Return the most serious reason why `guarantee` is only approximate, or None."""
    if monitoring_result and monitoring_result.get_change_batch(guarantee):
        return "An alarm is active: too many new triples are missed. See `kgcover status`."
    if monitoring_result and any(
        reading.predicate == guarantee.predicate for reading in monitoring_result.low_readings
    ):
        return "Coverage on new triples is below target, possibly due to sampling variation."
    if not guarantee.exchangeable:
        return (
            "This predicate failed the exchangeability test: its newest triples differ from its "
            "calibration triples."
        )
    if guarantee.calibration_count < guarantee.min_calibration_count:
        return (
            f"This predicate has {guarantee.calibration_count} of the "
            f"{guarantee.min_calibration_count} calibration triples that it needs, so its "
            "threshold comes from other predicates."
        )
    if guarantee.guarantee_type == "borrowed":
        return "With this calibrate.method, the predicate's coverage guarantee is only approximate."
    return None


def describe_untested_growth(monitoring_result: MonitoringResult, triple_count: int) -> list[str]:
    """Return a warning if many proposed triples were added since the last independent one.

    The list has one item or none. `triple_count` is the size of the graph at training.
    """
    untested_count = monitoring_result.untested_count
    if untested_count < min(MAX_UNTESTED_TRIPLES, MAX_UNTESTED_FRACTION * triple_count):
        return []
    return [
        f"The coverage guarantee has had no independent test while {untested_count:,} proposed "
        "triples were added. To test it, add a few hundred triples that were found without "
        "kgcover's answers."
    ]


def describe_excluded_batches(batches: list[int]) -> list[str]:
    """Return a notice that the selection-biased `batches` are excluded, or [] if there are none."""
    if not batches:
        return []
    batch_numbers = [str(batch) for batch in batches]
    return [
        f"Excluded as selection-biased: batch {format_list(batch_numbers)}. These triples were "
        "missed far less often than independent ones, so they probably came from kgcover's own "
        "answers. They are used for training and as context, but not for calibration. If they are "
        f"independent, run `kgcover mark --independent {' '.join(batch_numbers)}`."
    ]
