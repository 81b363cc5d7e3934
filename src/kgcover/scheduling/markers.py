"""Marker files, which keep flow runs from repeating an event or a notification."""

import time
from pathlib import Path


def is_recently_marked(marker_path: Path, deduplication_key: str, max_age_seconds: float) -> bool:
    """Return whether `deduplication_key` was written to `marker_path` within `max_age_seconds`."""
    if not marker_path.exists() or time.time() - marker_path.stat().st_mtime >= max_age_seconds:
        return False
    return marker_path.read_bytes() == deduplication_key.encode()
