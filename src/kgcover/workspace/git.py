"""Running git."""

import subprocess
from collections.abc import Collection
from pathlib import Path

from kgcover.errors import KgcoverError

# Used only if git has no committer identity configured.
FALLBACK_IDENTITY_OPTIONS = ("-c", "user.name=kgcover", "-c", "user.email=kgcover@localhost")


def run_git(root: Path, *arguments: str, allowed_exit_status: int = 0) -> str:
    """Run `git` in `root` and return its stdout; `allowed_exit_status` is a success, like 0."""
    process = subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True)
    if process.returncode not in (0, allowed_exit_status):
        raise KgcoverError(
            f"`git {arguments[0]}` failed:\n{(process.stderr or process.stdout).strip()}"
        )
    return process.stdout


def try_run_git(root: Path, *arguments: str) -> str | None:
    """Run `git` in `root` and return its stdout, or None if it fails."""
    try:
        return run_git(root, *arguments)
    except KgcoverError:
        return None


def commit_paths(root: Path, paths: Collection[str], message: str) -> None:
    """Commit the changes to `paths`, if any, leaving other modified or staged files uncommitted."""
    tracked_paths = run_git(root, "ls-files", "--", *paths).splitlines()
    paths_to_commit = [name for name in paths if name in tracked_paths or (root / name).exists()]
    run_git(root, "add", "--", *paths_to_commit)
    if run_git(root, "diff", "--cached", "--name-only", "--", *paths_to_commit):
        has_identity = try_run_git(root, "var", "GIT_COMMITTER_IDENT")
        identity_options = () if has_identity else FALLBACK_IDENTITY_OPTIONS
        run_git(root, *identity_options, "commit", "--message", message, "--", *paths_to_commit)
