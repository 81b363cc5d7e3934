"""A workspace's paths, and the lock that serializes the operations that modify it."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgcover.common.cache import DiskCache
from kgcover.common.files import compute_fingerprint
from kgcover.data.batches import BatchStore
from kgcover.data.splitting.cutoffs import Cutoffs
from kgcover.errors import BusyError, InputError
from kgcover.monitoring.ledger import Ledger
from kgcover.registry.gate_results import HeldCandidate
from kgcover.registry.manifest import InputChecksums
from kgcover.registry.store import Release, ReleaseStore
from kgcover.settings import Settings

if TYPE_CHECKING:
    import polars as pl

logger = logging.getLogger(__name__)

# The directories that DVC tracks, each with its own pointer file.
TRACKED_DIRECTORIES = ("data", "releases", "ledger")

StepRunner = Callable[[str, Callable[[], Any]], Any]


class Workspace:
    """A directory created by `kgcover init`.

    Args:
        root: The workspace directory.
        run_step: An optional wrapper for each named step of an operation. It is called with the
            step's name and function, and returns the function's result.
    """

    def __init__(
        self, root: str | os.PathLike[str] = ".", run_step: StepRunner | None = None
    ) -> None:
        self.root = Path(root).resolve()
        self._step_runner = run_step
        self.settings_path = self.root / "configs" / "settings.yaml"
        self.cutoffs_path = self.root / "configs" / "cutoffs.yaml"
        self.expectations_path = self.root / "configs" / "expectations.yaml"
        if not self.settings_path.exists():
            raise InputError(
                f"{self.root} is not a workspace: it has no configs/settings.yaml. "
                "Create one with `kgcover init DIR`, or pass --workspace DIR."
            )
        self.batches = BatchStore(self.root / "data")
        self.ledger = Ledger(self.root / "ledger")
        self.releases = ReleaseStore(self.root / "releases")
        self.candidate_directory = self.root / "candidate"
        self.reports_directory = self.root / "reports"
        self.scratch_directory = self.root / ".kgcover"
        self.encoded_texts_directory = self.scratch_directory / "encoded"
        self.score_cache = DiskCache(self.scratch_directory / "scores")
        self.proposal_cache = DiskCache(self.scratch_directory / "proposals")
        self.unfinished_request_path = self.scratch_directory / "unfinished.json"
        # Inside `defer_recording`, the commit messages of the finished operations; else None.
        self.pending_commit_messages: list[str] | None = None
        self._lock_owner_thread_id: int | None = None

    def __repr__(self) -> str:
        return f"Workspace({str(self.root)!r})"

    def __fspath__(self) -> str:
        return str(self.root)

    @property
    def is_versioned(self) -> bool:
        """Whether the workspace uses DVC. If not, as in a replay, the stages run in-process."""
        return (self.root / ".dvc").is_dir()

    def list_cached_proposals(self) -> dict[str, str]:
        """Return the keys of `proposal_cache`, `<release name>-<version>`, by release name."""
        return {key.rpartition("-")[0]: key for key in self.proposal_cache.list_keys()}

    def read_settings(self) -> Settings:
        return Settings.from_yaml(self.settings_path)

    def read_cutoffs(self) -> Cutoffs:
        return Cutoffs.from_yaml(self.cutoffs_path)

    def fingerprint_inputs(self, cutoffs: Cutoffs) -> InputChecksums:
        """Return the checksum of the current data and the fingerprint of `cutoffs`."""
        values = cutoffs.model_dump(exclude={"reason"})
        return InputChecksums(
            data=self.batches.compute_data_checksum(), cutoffs=compute_fingerprint(values)
        )

    def read_held_candidate(self, live_release: Release) -> HeldCandidate | None:
        """Return the candidate that the gate held, or None if there is none or it is stale.

        It is stale once the score of `live_release`, the reverted batches, or the settings that
        determine the score have changed.
        """
        held = self.releases.read_held_candidate()
        is_current = (
            held is not None
            and held.live_score_checksum == live_release.score_checksum
            and held.reverted_batches == self.batches.read_reverted()
            and held.settings.scoring_sections == self.read_settings().scoring_sections
        )
        return held if is_current else None

    def read_stored_outcomes(self) -> pl.DataFrame:
        """Return the ledger rows of unreverted batches, each with the key of its thresholds."""
        from kgcover.monitoring.threshold_keys import fill_threshold_keys

        return fill_threshold_keys(
            self.ledger.read_rows(self.batches.read_reverted()), self.releases
        )

    def annotate_outcomes(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Apply retraction rows to the outcomes in `rows`, and add the `proposed` column.

        The column flags selection-biased batches; a user's mark overrides the automatic detection.
        """
        from kgcover.monitoring.outcomes import apply_tombstones
        from kgcover.monitoring.selection_bias import add_proposed_column

        return add_proposed_column(apply_tombstones(rows), self.batches.read_origins())

    def read_outcomes(self, new_rows: pl.DataFrame | None = None) -> pl.DataFrame:
        """Return the annotated coverage outcomes in the ledger, plus the unsaved `new_rows`."""
        rows = self.read_stored_outcomes()
        return self.annotate_outcomes(rows if new_rows is None else rows.vstack(new_rows))

    def run_step[Result](self, name: str, function: Callable[[], Result]) -> Result:
        """Call `function` as the step `name`, through the step runner if there is one."""
        return self._step_runner(name, function) if self._step_runner else function()

    @contextmanager
    def acquire_lock(self, timeout: float | None = None) -> Iterator[None]:
        """Hold the workspace's file lock, which is reentrant for this thread and instance.

        The operating system releases the lock when its process dies, so it is never stale.

        Raises:
            BusyError: The lock was not acquired within `timeout` seconds, which defaults to the
                setting `compute.wait_seconds`.
        """
        from filelock import FileLock, Timeout

        if self._lock_owner_thread_id == threading.get_ident():
            yield
            return
        timeout = self.read_settings().compute.wait_seconds if timeout is None else timeout
        lock = FileLock(self.scratch_directory / "lock")
        try:
            try:
                lock.acquire(timeout=0)
            except Timeout:
                if timeout:
                    logger.info(
                        f"Another run holds the workspace lock. Waiting up to {timeout:.0f} s."
                    )
                lock.acquire(timeout=timeout)
        except Timeout:
            raise BusyError(
                f"Another run holds the lock on {self.root}. Try again when it has finished."
            ) from None
        self._lock_owner_thread_id = threading.get_ident()
        try:
            yield
        finally:
            self._lock_owner_thread_id = None
            lock.release()
