"""Pruning of DVC's cache, restricted to the files that kgcover itself has replaced.

`dvc gc` is unsuitable: it would also delete old versions of anything else that the user tracks.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import batched
from pathlib import Path

from kgcover.common.files import read_optional_json, write_json
from kgcover.workspace.dvc import (
    HASH_PATTERN,
    REFERENCE_FILE_PATTERNS,
    expand_directory_hashes,
    parse_hashes,
    read_hashes,
    remove_from_cache,
)
from kgcover.workspace.git import run_git, try_run_git
from kgcover.workspace.paths import Workspace

KGCOVER_COMMIT_PATTERN = "^kgcover: "
MAX_COMMITS_PER_SEARCH = 500


def _get_replaced_log_path(workspace: Workspace) -> Path:
    return workspace.scratch_directory / "replaced.json"


def _read_replaced_log(workspace: Workspace) -> list[list[str]]:
    """Return the hashes that each logged change replaced, oldest change first."""
    return read_optional_json(list[list[str]], _get_replaced_log_path(workspace)) or []


@contextmanager
def log_replaced_files(workspace: Workspace, pointer_names: Collection[str]) -> Iterator[None]:
    """Log the hashes that `pointer_names` reference before the block but not after it.

    Wrap each DVC command that kgcover runs to change those files. Only logged hashes can be pruned.
    """
    paths = [workspace.root / name for name in pointer_names]
    old_hashes = read_hashes(paths)
    yield
    new_hashes = read_hashes(paths)
    replaced_hashes = expand_directory_hashes(workspace, old_hashes - new_hashes)
    replaced_hashes -= expand_directory_hashes(workspace, new_hashes)
    if replaced_hashes:
        entries = [*_read_replaced_log(workspace), sorted(replaced_hashes)]
        write_json(_get_replaced_log_path(workspace), entries)


def _find_hashes_referenced_in_git(root: Path) -> set[str]:
    """Return the hashes that DVC pointer and lock files in git still reference.

    The search covers the working tree, the index, the tip of every ref (branch, tag or experiment),
    and every commit that kgcover did not make.
    """
    commits = run_git(root, "rev-list", "--all", "--no-walk").split()
    commits += run_git(
        root, "rev-list", "--all", "--invert-grep", "--grep", KGCOVER_COMMIT_PATTERN
    ).split()
    commit_batches = batched(set(commits), MAX_COMMITS_PER_SEARCH, strict=False)
    hashes: set[str] = set()
    for scope in [("--untracked",), ("--cached",), *commit_batches]:
        arguments = ["-Eoh", "-e", HASH_PATTERN, *scope, "--", *REFERENCE_FILE_PATTERNS]
        hashes.update(parse_hashes(run_git(root, "grep", *arguments, allowed_exit_status=1)))
    return hashes


def _find_referenced_hashes(workspace: Workspace) -> set[str]:
    """Return the hashes that git, a pointer file, dvc.lock or a release's manifest references."""
    hashes = _find_hashes_referenced_in_git(workspace.root)
    for pattern in REFERENCE_FILE_PATTERNS:
        hashes |= read_hashes(workspace.root.glob(pattern))
    for release in workspace.releases.list_releases():
        if release.manifest.data_version:
            hashes.add(release.manifest.data_version)
    return expand_directory_hashes(workspace, hashes)


def prune_dvc_cache(workspace: Workspace, retained_change_count: int) -> None:
    """Delete replaced cache files, except those of the newest `retained_change_count` changes.

    Files that git, a pointer or a release still references are kept too. To amortize the search,
    nothing happens until more than twice `retained_change_count` changes are logged.
    """
    entries = _read_replaced_log(workspace)
    if len(entries) <= 2 * retained_change_count:
        return
    if not try_run_git(workspace.root, "rev-parse", "HEAD"):
        return
    expired_count = len(entries) - retained_change_count
    retained_entries = entries[expired_count:]
    retained_hashes = _find_referenced_hashes(workspace).union(*retained_entries)
    for md5 in set().union(*entries[:expired_count]) - retained_hashes:
        remove_from_cache(workspace, md5)
    write_json(_get_replaced_log_path(workspace), retained_entries)
