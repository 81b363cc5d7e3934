"""Hot reloading of the live release. A new one is served only after it passes a smoke test."""

import logging
import threading
import time

from kgcover.common.formatting import escape_control_characters
from kgcover.controller.loading import ReleaseDirectory
from kgcover.inference.predictor import Predictor

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.5
RETRY_INTERVAL_SECONDS = 10
# Writes are atomic renames, so the modification time of each of these files and directories
# changes whenever its content does.
WATCHED_PATHS = ("live.json", "releases/live.json", "ledger", "data", "configs/settings.yaml")


class ReleaseWatcher:
    """Keeps `predictor` on the live release of `source`.

    `reload_error` is the message of the latest reload if it failed, and None otherwise.
    """

    def __init__(self, source: ReleaseDirectory) -> None:
        self.source = source
        self.reload_error: str | None = None
        self._lock = threading.Lock()
        self._last_mtimes = self.read_mtimes()
        self._last_attempt_time = time.monotonic()
        self.predictor = Predictor(source, source.get_live_release(), None)
        self.predictor.loaded_release.run_smoke_test()

    def read_mtimes(self) -> list[int | None]:
        """Return each watched path's modification time in nanoseconds, or None if unreadable."""

        def read_mtime(relative_path: str) -> int | None:
            try:
                return (self.source.root / relative_path).stat().st_mtime_ns
            except OSError:
                return None

        return [read_mtime(relative_path) for relative_path in WATCHED_PATHS]

    def reload_if_changed(self) -> None:
        """Reload if a watched path has changed, or if a failed reload is due for a retry.

        If the reload fails, the previous release continues to be served.
        """
        with self._lock:
            mtimes = self.read_mtimes()
            is_retry_due = (
                self.reload_error
                and time.monotonic() > self._last_attempt_time + RETRY_INTERVAL_SECONDS
            )
            if mtimes == self._last_mtimes and not is_retry_due:
                return
            self._last_mtimes = mtimes
            self._last_attempt_time = time.monotonic()
            try:
                if self.predictor.reload():
                    logger.info(f"Now serving release {self.predictor.release}.")
                self.reload_error = None
            except Exception as error:
                # A retry that fails in the same way is not logged again.
                if self.reload_error != str(error):
                    release = self.predictor.release
                    message = f"Still serving release {release}; reload failed: {error}"
                    logger.warning(escape_control_characters(message))
                self.reload_error = str(error)

    def poll_until_stopped(self, stop_event: threading.Event) -> None:
        """Call `reload_if_changed` every POLL_INTERVAL_SECONDS until `stop_event` is set."""
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            self.reload_if_changed()
