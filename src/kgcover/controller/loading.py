"""Load a release for prediction, with its monitoring result and the review decisions."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from kgcover.common.cache import DiskCache
from kgcover.controller.monitoring_status import get_monitoring_status
from kgcover.data.review_decisions import read_decisions
from kgcover.errors import InputError, KgcoverError
from kgcover.inference.predictor import Predictor
from kgcover.inference.proposals.listing import Proposal
from kgcover.monitoring.ledger import Ledger
from kgcover.monitoring.result import MonitoringResult
from kgcover.registry.store import Release, ReleaseStore
from kgcover.workspace.paths import Workspace


@dataclass(frozen=True)
class ReleaseDirectory:
    """A workspace, a copy of its releases/ directory, or the directory of one release.

    An intact release can answer queries even if all other files are corrupt or missing.
    """

    root: Path

    @property
    def is_workspace(self) -> bool:
        return (self.root / "configs" / "settings.yaml").exists()

    @property
    def store(self) -> ReleaseStore:
        return ReleaseStore(
            self.root if (self.root / "live.json").exists() else self.root / "releases"
        )

    @property
    def proposal_cache(self) -> DiskCache | None:
        """The cache of proposal searches, or None outside a workspace."""
        return Workspace(self.root).proposal_cache if self.is_workspace else None

    def get_live_release(self) -> Release:
        if (self.root / "manifest.json").exists() and not self.is_workspace:
            return Release(self.root)
        return self.store.require_live()

    def get_monitoring_result(self, release: Release) -> MonitoringResult | None:
        """Return the monitoring result of `release`, or None if the ledger is empty.

        If it cannot be computed, fall back to the stored result.
        """
        ledger = Ledger(self.root / "ledger")
        try:
            if not ledger.list_files():
                return None
            return get_monitoring_status(Workspace(self.root), release).result
        except KgcoverError:
            return ledger.load_result()

    def read_review_decisions(self) -> pl.DataFrame | None:
        """Return the review decisions, or None if data/ is missing or unreadable."""
        try:
            return read_decisions(self.root / "data") if (self.root / "data").is_dir() else None
        except KgcoverError:
            return None


def load(
    workspace: str | os.PathLike[str] = ".", release: str | None = None, cluster: str | None = None
) -> Predictor:
    """Load a release for answering queries.

    Args:
        workspace: A workspace, a copy of its releases/, or the directory of one release.
        release: The name or number of a release. The default is the live release.
        cluster: The Dask cluster on which bulk queries are sharded.
    """
    directory = ReleaseDirectory(Path(workspace).resolve())
    if not directory.root.is_dir():
        raise InputError(f"{directory.root} is not a directory.")
    if release:
        return Predictor(directory, directory.store.resolve_release(release), cluster)
    return Predictor(directory, directory.get_live_release(), cluster)


def propose_triples(workspace: Workspace, top: int = 20, **options: Any) -> list[Proposal]:
    """Return the `top` most probable missing triples according to the live release.

    `options` are passed to `Predictor.propose`.
    """
    predictor = load(workspace, cluster=workspace.read_settings().compute.cluster)
    return predictor.propose(top, **options)
