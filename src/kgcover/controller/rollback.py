"""Make an earlier release live again, and recover from a corrupt live release or live.json."""

from contextlib import suppress
from dataclasses import dataclass

from kgcover.common.records import get_utc_timestamp
from kgcover.controller.executor import restore_cutoffs, store_monitoring_check
from kgcover.controller.monitoring_status import get_monitoring_status
from kgcover.controller.plans import OperationResult
from kgcover.controller.state import read_released_state
from kgcover.errors import CorruptFileError, InputError
from kgcover.registry.store import LivePointer, Release, Rollback, is_intact
from kgcover.workspace.paths import Workspace
from kgcover.workspace.tracking import lock_for_writing, record_changes


@dataclass(frozen=True)
class _ReleaseInventory:
    """The stored releases by integrity, oldest first. `intact` includes `repairable`."""

    intact: list[Release]
    repairable: list[Release]
    corrupt: list[Release]


def _repair_releases(workspace: Workspace, dry_run: bool) -> _ReleaseInventory:
    """Repair corrupt releases from candidate/ unless `dry_run` is set, and classify all."""
    store = workspace.releases
    releases = store.list_releases()
    # A corrupt hard-linked file also corrupts the previous release, so repair comes first.
    repairable = [
        release
        for release in releases
        if store.find_repairable_files(release, workspace.candidate_directory)
    ]
    if not dry_run:
        for release in repairable:
            store.repair_release(release, workspace.candidate_directory)
        releases = store.list_releases()
    intact = [release for release in releases if release in repairable or is_intact(release)]
    corrupt = [release for release in releases if release not in intact]
    return _ReleaseInventory(intact, repairable, corrupt)


def _find_previous_release(
    live_release: Release, live_pointer: LivePointer, intact_releases: list[Release]
) -> Release:
    """Return the parent of `live_release` or, if that is unavailable, the newest earlier release.

    Releases that were never rolled back are preferred to those that were.
    """
    parent_name = live_release.manifest.parent if live_release in intact_releases else None
    earlier_releases = [release for release in intact_releases if release.name < live_release.name]
    if not earlier_releases:
        is_first = int(live_release.name[:6]) <= 1
        reason = "it is the first" if is_first else "the earlier ones are pruned or corrupt"
        raise InputError(
            f"There is no release before {live_release.name} to roll back to: {reason}."
        )
    return max(
        earlier_releases,
        key=lambda release: (
            release.name == parent_name,
            release.name not in live_pointer.rollbacks,
            release.name,
        ),
    )


def _infer_live_release(workspace: Workspace, intact_releases: list[Release]) -> Release:
    """Infer which release was live when live.json is unreadable.

    It is the newest intact release whose cut-offs match the workspace's, or else the newest one.
    """
    if not intact_releases:
        raise InputError("No intact release is left. `dvc pull --force` restores stored ones.")
    with suppress(InputError):
        cutoffs = workspace.read_cutoffs()
        for release in reversed(intact_releases):
            if release.manifest.cutoffs == cutoffs:
                return release
    return intact_releases[-1]


def _select_target_release(
    workspace: Workspace, target_name: str | None, intact_releases: list[Release]
) -> tuple[Release, LivePointer]:
    """Return the release to roll back to, and the contents of live.json (empty if corrupt)."""
    store = workspace.releases
    try:
        live_pointer = store.read_live_pointer()
        live_release = store.require_live()
    except CorruptFileError:
        empty_pointer = LivePointer(live=None, rollbacks={})
        if target_name:
            return store.resolve_release(target_name), empty_pointer
        return _infer_live_release(workspace, intact_releases), empty_pointer
    if target_name:
        target = store.resolve_release(target_name)
    else:
        target = _find_previous_release(live_release, live_pointer, intact_releases)
    if target == live_release:
        raise InputError(f"Release {live_release.name} is already live.")
    return target, live_pointer


def _build_live_pointer(
    workspace: Workspace, old_pointer: LivePointer, target: Release, intact_releases: list[Release]
) -> LivePointer:
    """Return a pointer to `target` that marks the live and all newer releases as rolled back."""
    rollback = Rollback(
        time=get_utc_timestamp(),
        settings=workspace.read_settings().to_release_settings(),
        data_checksum=workspace.batches.compute_data_checksum(),
        restored_release=target.name,
    )
    newer_names = [release.name for release in intact_releases if release.name > target.name]
    rollbacks = dict.fromkeys(newer_names, rollback) | old_pointer.rollbacks
    if old_pointer.live:
        rollbacks[old_pointer.live] = rollback
    rollbacks.pop(target.name, None)
    return LivePointer(live=target.name, rollbacks=rollbacks)


def _describe_rollback(
    workspace: Workspace, replaced_name: str | None, target: Release, dry_run: bool
) -> str:
    """Return the result's reason. `replaced_name` is None if live.json was corrupt."""
    reason = "live.json was corrupt."
    if replaced_name:
        reason = f"Release {replaced_name} {'would be' if dry_run else 'was'} rolled back."
    if target.manifest.settings != workspace.read_settings().to_release_settings():
        reason += " configs/settings.yaml differs from this release's, and applies to the next one."
    return reason


def _describe_corrupt_releases(inventory: _ReleaseInventory) -> list[str]:
    moved_notes = [
        f"Corrupt release {release.name} is moved to .kgcover/damaged/."
        for release in inventory.corrupt
    ]
    repaired_notes = [
        f"Corrupt release {release.name} is repaired from candidate/."
        for release in inventory.repairable
    ]
    return moved_notes + repaired_notes


def _switch_live_release(
    workspace: Workspace, live_pointer: LivePointer, corrupt_releases: list[Release]
) -> None:
    """Write `live_pointer`, restore the cut-offs, and move `corrupt_releases` out of the store."""
    workspace.unfinished_request_path.unlink(missing_ok=True)
    workspace.releases.write_live_pointer(live_pointer)
    restore_cutoffs(workspace)
    for release in corrupt_releases:
        workspace.releases.move_release(release, workspace.scratch_directory / "damaged")


def roll_back_release(
    workspace: Workspace, to: str | None = None, dry_run: bool = False
) -> OperationResult:
    """Make the release `to` live and restore its cut-offs. The default is the live one's parent.

    Corrupt releases are repaired from candidate/ where possible, or else moved to
    .kgcover/damaged/.
    """
    is_store_corrupt = not is_intact(workspace.releases)
    with lock_for_writing(workspace, dry_run, allow_corrupt_releases=is_store_corrupt):
        inventory = _repair_releases(workspace, dry_run)
        target, old_pointer = _select_target_release(workspace, to, inventory.intact)
        if target not in inventory.repairable:
            target.verify()
        new_pointer = _build_live_pointer(workspace, old_pointer, target, inventory.intact)
        replaced_release = next(
            (release for release in inventory.intact if release.name == old_pointer.live), None
        )
        reason = _describe_rollback(workspace, old_pointer.live, target, dry_run)
        notes = _describe_corrupt_releases(inventory)
        if not to and replaced_release and replaced_release.manifest.parent != target.name:
            notes.append("Its parent is unavailable, so the nearest earlier release is used.")
        if dry_run and inventory.repairable:
            # The monitoring result cannot be computed from files that are not yet repaired.
            return OperationResult(
                action="rolled_back", release=target.name, reason=reason, notes=notes, dry_run=True
            )
        # Evaluate new triples against the release that was live when they arrived, if it is intact.
        state = read_released_state(workspace, replaced_release or target)
        status = get_monitoring_status(
            workspace,
            target,
            outcomes=workspace.read_outcomes(state.new_outcomes),
            check_number=state.monitoring_result.check_number,
        )
        if not dry_run:
            store_monitoring_check(state)
            _switch_live_release(workspace, new_pointer, inventory.corrupt)
            get_monitoring_status(workspace, target).store()
            record_changes(workspace, f"rolled back to {target.name}")
    return OperationResult(
        action="rolled_back",
        release=target.name,
        alarms=status.result.alarmed_predicates,
        other_alarms=status.result.other_alarms,
        reason=reason,
        notes=notes,
        dry_run=dry_run,
        status_summary=status.summarize(),
    )
