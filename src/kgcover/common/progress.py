"""Progress reporting on stderr: a progress bar on a terminal, periodic log lines otherwise."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

LOG_INTERVAL_SECONDS = 20
# Marks a stage's progress lines in DVC's output, so that the parent process can forward them.
PROGRESS_PREFIX = "kgcover: "

logger = logging.getLogger(__name__)


class ProgressHandler(logging.Handler):
    """Writes to the current `sys.stderr`, unless KGCOVER_QUIET is set."""

    def emit(self, record: logging.LogRecord) -> None:
        if not os.environ.get("KGCOVER_QUIET"):
            prefix = PROGRESS_PREFIX if "KGCOVER_LOCKED" in os.environ else ""
            print(prefix + self.format(record), file=sys.stderr, flush=True)


def configure_logging() -> None:
    """Send the records of the "kgcover" logger, from level INFO, to stderr."""
    package_logger = logging.getLogger("kgcover")
    package_logger.addHandler(ProgressHandler())
    package_logger.setLevel(package_logger.level or logging.INFO)
    # Prefect and DVC attach handlers to the root logger, which would print each record again.
    package_logger.propagate = False


@contextmanager
def _show_progress_bar(
    label: str, total: int, terminal_path: str
) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import Progress

    with (
        Path(terminal_path).open("w", encoding="utf-8") as terminal,
        Progress(console=Console(file=terminal), transient=True, redirect_stdout=False) as bar,
    ):
        task = bar.add_task(label, total=total)
        yield lambda increment: bar.advance(task, increment)


def _make_progress_logger(label: str, total: int) -> Callable[[int], None]:
    """Return a callback that logs the completed percentage every LOG_INTERVAL_SECONDS."""
    completed = 0
    last_log_time = time.monotonic()

    def advance(increment: int) -> None:
        nonlocal completed, last_log_time
        completed += increment
        if time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            logger.info(f"{label}: {completed / total:.0%}")

    return advance


@contextmanager
def track_progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a callback that advances the progress toward `total` by the given increment."""
    terminal_path = os.ttyname(2) if os.isatty(2) else os.environ.get("KGCOVER_TERMINAL")
    is_quiet = os.environ.get("KGCOVER_QUIET") or not logger.isEnabledFor(logging.INFO)
    if total > 2 and terminal_path and not is_quiet:
        with _show_progress_bar(label, total, terminal_path) as advance:
            yield advance
    else:
        yield _make_progress_logger(label, total)
