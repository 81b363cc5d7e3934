"""Remove refreshed releases and reports according to the `keep` settings."""

from collections.abc import Collection
from pathlib import Path

from kgcover.registry.store import Release
from kgcover.workspace.paths import Workspace


def find_removable_releases(
    workspace: Workspace, releases_to_keep: Collection[Release]
) -> list[Release]:
    """Return all releases except `releases_to_keep`, the live one, and their dependencies.

    A model, including that of a held candidate, depends on the release that it was initialized
    from. A review depends on the release that produced the cached proposals.
    """
    store = workspace.releases
    retained = {store.require_live(), *releases_to_keep}
    required_names = {release.manifest.cutoffs.training.parent for release in retained}
    if held_candidate := store.read_held_candidate():
        required_names.add(held_candidate.cutoffs.training.parent)
    required_names.update(workspace.list_cached_proposals())
    return [
        release
        for release in store.list_releases()
        if release not in retained and release.name not in required_names
    ]


def find_old_reports(workspace: Workspace, keep_count: int) -> tuple[list[Path], list[Path]]:
    """Return Evidently's (pages, snapshots), without the newest `keep_count` of each."""
    pages = sorted(workspace.reports_directory.glob("checks/check-*.html"))
    snapshots = sorted(workspace.reports_directory.glob("evidently/*/snapshots/*.json"))
    return pages[:-keep_count], snapshots[:-keep_count]


def apply_report_retention(workspace: Workspace) -> None:
    """Delete the check pages and snapshots beyond `keep.reports`, if that is set."""
    if keep_count := workspace.read_settings().keep.reports:
        pages, snapshots = find_old_reports(workspace, keep_count)
        for path in (*pages, *snapshots):
            path.unlink()


def apply_release_retention(workspace: Workspace) -> None:
    """Delete the refreshed releases beyond `keep.refreshed_releases`, if that is set.

    Only refreshed releases are deleted, because a retained release has the same model and
    thresholds. The live release's parent is always retained.
    """
    store = workspace.releases
    if not (keep_count := workspace.read_settings().keep.refreshed_releases):
        return
    releases = store.list_releases()
    parent_name = store.require_live().manifest.parent
    refreshed = [release for release in releases if release.manifest.action == "refreshed"]
    expired = {release for release in refreshed[:-keep_count] if release.name != parent_name}
    for release in find_removable_releases(workspace, set(releases) - expired):
        store.remove_release(release)
