"""The flows. Each is idempotent, and safe to kill."""

from typing import Any

from flows import ROOT
from kgcover import scheduling

job = scheduling.job(ROOT)


@job
def monitor() -> Any:
    """Evaluate new batches and emit an event if action is needed, or make the first release."""
    return scheduling.monitor(ROOT)


@job
def ingest() -> Any:
    """Add the inbox's complete files, reject invalid ones, and monitor what was added."""
    files = scheduling.ingest(ROOT)
    if any(file["added"] for file in files):
        monitor()
    return files


@job
def recalibrate(
    predicates: str | list[str] = "",
    dry_run: bool = False,
    reason: str = "Recalibrated through Prefect.",
    check: int = 0,
) -> Any:
    """Recalibrate the thresholds on recent triples. An alarm triggers this flow.

    Args:
        predicates: A comma-separated list of predicates. Empty means all.
        dry_run: Report what would change, and change nothing.
        reason: The reason to store in the release's manifest.
        check: Leave it at 0. An alarm sets its check number, so that it is handled only once.
    """
    return scheduling.recalibrate(ROOT, predicates, reason, check, dry_run)


@job
def retrain(
    fresh: bool = False,
    dry_run: bool = False,
    reason: str = "Retrained through Prefect.",
    check: int = 0,
) -> Any:
    """Train on all triples. The gate holds a model that is clearly worse than the live one.

    Args:
        fresh: Train from scratch, instead of warm-starting from the live model.
        dry_run: Report what would be done, and change nothing.
        reason: The reason to store in the release's manifest.
        check: Leave it at 0. An alarm sets its check number, so that it is handled only once.
    """
    return scheduling.retrain(ROOT, fresh, reason, check, dry_run)


@job
def refresh() -> Any:
    """Do as `kgcover run` does: add new triples to the context, and apply changed settings."""
    return scheduling.refresh(ROOT)
