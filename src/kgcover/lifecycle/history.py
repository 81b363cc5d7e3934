"""List, compare and prune releases."""

from pydantic import JsonValue

from kgcover.common.records import Record
from kgcover.errors import InputError
from kgcover.lifecycle.retention import find_old_reports, find_removable_releases
from kgcover.registry.comparison import GuaranteeDifference, diff_guarantees, diff_settings
from kgcover.registry.manifest import ReleaseFile, ReleaseMetrics, ReleaseProvenance
from kgcover.workspace.paths import Workspace
from kgcover.workspace.tracking import lock_for_writing, record_changes


class ReleaseSummary(ReleaseProvenance):
    """One row of `kgcover releases`. `through_batch` is the last batch of its context."""

    release: str
    live: bool
    rolled_back: bool
    through_batch: int | None
    metrics: ReleaseMetrics


class ReleaseComparison(Record):
    """The differences between two releases. `settings` maps a setting to its (old, new) values."""

    releases: list[str]
    same_model: bool
    same_data: bool
    settings: dict[str, tuple[JsonValue, JsonValue]]
    metrics: list[ReleaseMetrics]
    changes: list[GuaranteeDifference]


class PruneResult(Record):
    """The names of the removed releases, and the number of removed report pages."""

    releases: list[str]
    reports: int
    dry_run: bool


def list_releases(workspace: Workspace) -> list[ReleaseSummary]:
    """Return a summary of each release, oldest first."""
    live_pointer = workspace.releases.read_live_pointer()
    return [
        ReleaseSummary(
            **release.manifest.model_dump(include=set(ReleaseProvenance.model_fields)),
            release=release.name,
            live=release.name == live_pointer.live,
            rolled_back=release.name in live_pointer.rollbacks,
            through_batch=release.manifest.cutoffs.last_context_batch,
            metrics=release.metrics,
        )
        for release in workspace.releases.list_releases()
    ]


def compare_releases(
    workspace: Workspace, first: str, second: str | None = None
) -> ReleaseComparison:
    """Return the differences between releases `first` and `second` (default: the live one)."""
    store = workspace.releases
    old_release = store.resolve_release(first)
    new_release = store.resolve_release(second) if second else store.require_live()
    old_manifest, new_manifest = old_release.manifest, new_release.manifest
    model_file = ReleaseFile.MODEL
    return ReleaseComparison(
        releases=[old_release.name, new_release.name],
        same_model=old_release.checksums[model_file] == new_release.checksums[model_file],
        same_data=old_manifest.input_checksums.data == new_manifest.input_checksums.data,
        settings=diff_settings(old_manifest.settings, new_manifest.settings),
        metrics=[old_release.metrics, new_release.metrics],
        changes=diff_guarantees(old_release.guarantees, new_release.guarantees),
    )


def prune_releases(workspace: Workspace, keep: int = 10, dry_run: bool = False) -> PruneResult:
    """Remove all but the newest `keep` releases and reports.

    The live release is never removed, nor is a release that a retained one depends on.
    """
    if keep < 1:
        raise InputError(f"--keep must be at least 1, got {keep}.")
    with lock_for_writing(workspace, dry_run):
        store = workspace.releases
        removed = find_removable_releases(workspace, store.list_releases()[-keep:])
        pages, snapshots = find_old_reports(workspace, keep)
        if not dry_run:
            for release in removed:
                store.remove_release(release)
            for path in (*pages, *snapshots):
                path.unlink()
            record_changes(workspace, f"pruned {len(removed)} releases")
    return PruneResult(
        releases=[release.name for release in removed],
        reports=len(pages),
        dry_run=dry_run,
    )
