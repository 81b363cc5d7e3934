"""Guard writes to the DVC-tracked directories: verify them first, and record their changes."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from kgcover.common.files import (
    compute_checksum,
    compute_fingerprint,
    make_corrupt_file_error,
    read_optional_json,
    write_json,
)
from kgcover.data.batches import CSV_FILE_PATTERN, METADATA_FILES
from kgcover.errors import InputError, KgcoverError
from kgcover.monitoring.ledger import CHECK_FILE_PATTERN
from kgcover.workspace.cache import log_replaced_files, prune_dvc_cache
from kgcover.workspace.clones import UPSTREAM, require_up_to_date
from kgcover.workspace.dvc import (
    LOCK_FILE,
    get_pointer_name,
    parse_pointer,
    parse_pointer_version,
    read_directory_listing,
    read_pointer_text,
    run_dvc,
    wait_for_running_stages,
)
from kgcover.workspace.git import commit_paths, run_git, try_run_git
from kgcover.workspace.paths import TRACKED_DIRECTORIES, Workspace
from kgcover.workspace.secrets import move_webhook_to_secret_file
from kgcover.workspace.upgrade import upgrade_if_unedited

POINTER_FILES = tuple(map(get_pointer_name, TRACKED_DIRECTORIES))
CONFIG_FILES = tuple(f"configs/{name}.yaml" for name in ("cutoffs", "settings", "expectations"))
COMMITTED_FILES = (*POINTER_FILES, LOCK_FILE, *CONFIG_FILES)
STAMPS_FILE = "stamps.json"
MAX_MESSAGES_PER_COMMIT = 3
# Any other file in the tracked directories is foreign, is verified by a manifest, or can be
# regenerated.
IMMUTABLE_FILE_PATTERN = re.compile(f"{CSV_FILE_PATTERN}|{CHECK_FILE_PATTERN}|[^/]+/manifest.json")
MUTABLE_FILES = (*METADATA_FILES, "checksums.json", "live.json")


class DirectoryStamp(NamedTuple):
    """A directory's pointer text and a fingerprint of its files' sizes and modification times.

    While the stamp is unchanged, the directory needs neither verification nor `dvc add`.
    """

    pointer_text: str
    stats_fingerprint: str


def _iter_file_stats(
    directory: str | os.PathLike[str], prefix: str = ""
) -> Iterator[tuple[str, int, int]]:
    """Yield (relative path, size, mtime in ns) for each non-hidden file under `directory`."""
    with suppress(FileNotFoundError), os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from _iter_file_stats(entry, f"{prefix}{entry.name}/")
            elif not entry.name.startswith(".") and entry.is_file():
                yield prefix + entry.name, entry.stat().st_size, entry.stat().st_mtime_ns


def _compute_stamp(workspace: Workspace, directory_name: str) -> DirectoryStamp:
    return DirectoryStamp(
        read_pointer_text(workspace, directory_name),
        compute_fingerprint(sorted(_iter_file_stats(workspace.root / directory_name))),
    )


def _read_stamps(workspace: Workspace) -> dict[str, DirectoryStamp]:
    path = workspace.scratch_directory / STAMPS_FILE
    return read_optional_json(dict[str, DirectoryStamp], path) or {}


def _find_mismatched_file(
    workspace: Workspace, directory_name: str, md5_by_path: Mapping[str, str], pointer_changed: bool
) -> Path | None:
    """Return a file of the listing `md5_by_path` that is missing or modified, or None.

    Pruned releases and compacted files may be absent. The content of a mutable file is compared
    only if `pointer_changed`, and a batch with its own checksum is verified by the batch store.
    """
    batch_checksums = workspace.batches.read_checksums()
    for relative_path, md5 in md5_by_path.items():
        path = workspace.root / directory_name / relative_path
        if relative_path in MUTABLE_FILES:
            if not path.exists() or (pointer_changed and compute_checksum(path, "md5") != md5):
                return path
            continue
        if not IMMUTABLE_FILE_PATTERN.fullmatch(relative_path) or relative_path in batch_checksums:
            continue
        may_be_absent = (
            (directory_name == "releases" and not pointer_changed and not path.parent.exists())
            or workspace.batches.is_compacted(relative_path)
            or workspace.ledger.file_series.is_superseded(relative_path)
        )
        if not may_be_absent and (not path.exists() or compute_checksum(path, "md5") != md5):
            return path
    return None


def _verify_against_pointer(
    workspace: Workspace, directory_name: str, last_stamp: DirectoryStamp | None
) -> None:
    """Raise if `directory_name` lacks or has modified a file that its DVC pointer records.

    If the pointer changed since `last_stamp`, as after `git pull`, a mismatch means that the
    directory is out of date; otherwise it means corruption.
    """
    pointer_text = read_pointer_text(workspace, directory_name)
    pointer_name = get_pointer_name(directory_name)
    if not pointer_text or not workspace.is_versioned:
        return
    if "<<<<<<<" in pointer_text:
        raise InputError(
            f"{pointer_name} has a merge conflict, and choosing one side would lose the other's "
            "changes. Abort the merge or rebase, then rerun this command for the steps that "
            "keep both."
        )
    if not (pointer := parse_pointer(pointer_text, directory_name)):
        raise KgcoverError(
            f"{workspace.root / pointer_name} is corrupt. "
            f"Run `rm {pointer_name}` and kgcover will regenerate it."
        )
    pointer_changed = (
        last_stamp is not None and parse_pointer_version(last_stamp.pointer_text) != pointer.version
    )
    out_of_date_error = InputError(
        f"{directory_name}/ does not match the version in {pointer_name}. "
        "Run `dvc pull --allow-missing` (or `kgcover demo --data` in kgcover's own checkout)."
    )
    md5_by_path = read_directory_listing(workspace, pointer.version)
    if md5_by_path is None:
        entry_count = len(list((workspace.root / directory_name).rglob("*")))
        if pointer_changed or entry_count < pointer.file_count:
            raise out_of_date_error
    elif path := _find_mismatched_file(workspace, directory_name, md5_by_path, pointer_changed):
        raise out_of_date_error if pointer_changed else make_corrupt_file_error(path)


def require_intact(
    workspace: Workspace, directory_names: Collection[str] = TRACKED_DIRECTORIES
) -> None:
    """Raise if one of `directory_names` has a missing or modified stored file.

    Operations call this first, so that they never record a corrupt directory as a new version.
    """
    stamps = _read_stamps(workspace)
    for name in directory_names:
        if stamps.get(name) == _compute_stamp(workspace, name):
            continue
        _verify_against_pointer(workspace, name, stamps.get(name))
        if name == "data":
            workspace.batches.compute_data_checksum()
        elif name == "releases":
            workspace.releases.verify()


def track_directories(
    workspace: Workspace, directory_names: Collection[str] = TRACKED_DIRECTORIES
) -> None:
    """Run `dvc add` on those of `directory_names` that changed since they were last tracked."""
    root = workspace.root
    stamps = _read_stamps(workspace)
    changed_names = [
        name
        for name in directory_names
        if any((root / name).glob("[!.]*")) and stamps.get(name) != _compute_stamp(workspace, name)
    ]
    if not changed_names:
        return
    if workspace.is_versioned:
        for name in TRACKED_DIRECTORIES:
            if not read_pointer_text(workspace, name):
                # DVC rejects the empty pointer file that a kill can leave.
                (root / get_pointer_name(name)).unlink(missing_ok=True)
        # Relinking would briefly remove the live release's files, hence --no-relink.
        lock_timeout = workspace.read_settings().compute.wait_seconds
        with log_replaced_files(workspace, POINTER_FILES):
            run_dvc(root, "add", "--no-relink", *changed_names, lock_timeout=lock_timeout)
    stamps |= {name: _compute_stamp(workspace, name) for name in changed_names}
    write_json(workspace.scratch_directory / STAMPS_FILE, stamps)


def _push_commits(workspace: Workspace) -> None:
    """Run `git push` if the branch has an upstream, and report a divergence if it is rejected."""
    if not try_run_git(workspace.root, "rev-parse", UPSTREAM):
        return
    try:
        run_git(workspace.root, "push")
    except KgcoverError:
        require_up_to_date(workspace)
        raise


def record_changes(workspace: Workspace, message: str) -> None:
    """Finish an operation: track its changes, then commit, push and prune as the settings specify.

    Inside `defer_recording`, only queue `message`.
    """
    if workspace.pending_commit_messages is not None:
        workspace.pending_commit_messages.append(message)
        return
    move_webhook_to_secret_file(workspace)
    track_directories(workspace)
    settings = workspace.read_settings()
    if not workspace.is_versioned:
        return
    if settings.history.commit:
        commit_paths(workspace.root, COMMITTED_FILES, f"kgcover: {message}")
    if settings.history.push:
        run_dvc(workspace.root, "push", lock_timeout=settings.compute.wait_seconds)
        if settings.history.commit:
            _push_commits(workspace)
    if settings.keep.dvc_changes:
        prune_dvc_cache(workspace, settings.keep.dvc_changes)


def _join_commit_messages(messages: list[str]) -> str:
    if len(messages) > MAX_MESSAGES_PER_COMMIT:
        messages = [*messages[:MAX_MESSAGES_PER_COMMIT], "and more"]
    return "; ".join(messages)


@contextmanager
def defer_recording(workspace: Workspace) -> Iterator[None]:
    """Run several operations under one lock, and track and commit them together on exit."""
    with workspace.acquire_lock():
        messages: list[str] = []
        workspace.pending_commit_messages = messages
        try:
            yield
        finally:
            workspace.pending_commit_messages = None
            if messages:
                record_changes(workspace, _join_commit_messages(messages))


@contextmanager
def lock_for_writing(
    workspace: Workspace, dry_run: bool = False, allow_corrupt_releases: bool = False
) -> Iterator[None]:
    """Lock `workspace`, and check that it is intact and not behind its upstream branch.

    Unless `dry_run` is true, also wait for running stages, upgrade unedited template files, and
    record missing batch checksums. `allow_corrupt_releases` skips the verification of releases/.
    """
    with workspace.acquire_lock():
        if workspace.pending_commit_messages:
            # An earlier operation already did these steps under the same lock.
            yield
            return
        require_intact(
            workspace, ("data", "ledger") if allow_corrupt_releases else TRACKED_DIRECTORIES
        )
        require_up_to_date(workspace)
        if not dry_run:
            wait_for_running_stages(workspace.root, workspace.read_settings().compute.wait_seconds)
            upgrade_if_unedited(workspace)
            workspace.batches.record_checksums()
        yield
