"""The adapter for DVC: its command line, file formats, cache layout, lock and error messages."""

import glob
import json
import logging
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from kgcover.common.files import (
    read_optional_json,
    read_required_json,
    read_yaml,
    write_text,
)
from kgcover.common.progress import PROGRESS_PREFIX
from kgcover.data.batches import METADATA_FILES
from kgcover.errors import BusyError, InputError, KgcoverError
from kgcover.workspace.paths import Workspace
from kgcover.workspace.processes import (
    LOCK_HELD_VARIABLE,
    OUTPUT_INODE_VARIABLE,
    build_subprocess_environment,
    terminate_process_tree,
)

logger = logging.getLogger(__name__)

PIPELINE_FILE = "dvc.yaml"
LOCK_FILE = "dvc.lock"
IGNORE_FILE = ".dvcignore"
DEFAULT_CACHE_DIRECTORY = ".dvc/cache"
# Glob patterns, also valid as git pathspecs, of the files that reference cached content.
REFERENCE_FILE_PATTERNS = ("*.dvc", f"*{LOCK_FILE}")
# A reference to a cached file or directory listing. It is also a POSIX extended regex.
HASH_PATTERN = r"md5: ([0-9a-f]{32}(\.dir)?)"

SIX_DIGITS_GLOB = "[0-9]" * 6
# DVC tracks only kgcover's files, so files from an editor or a file manager change no version.
IGNORE_PATTERNS = (
    ".*.partial",
    "/data/*",
    f"!/data/*-{SIX_DIGITS_GLOB}*.csv",
    *(f"!/data/{name}" for name in (*METADATA_FILES, "checksums.json")),
    "/ledger/*",
    "!/ledger/check-*.parquet",
    "!/ledger/verdict.json",
    "/data/**/.*",
    "/data/**/* *",
    "/ledger/**/.*",
    "/ledger/**/* *",
    "/releases/**/.*",
    "/releases/**/*~",
    "/candidate/**/.*",
    "/candidate/**/*~",
)

# `python -m dvc` with the settings of `reduce_garbage_collection`, which save about a fifth of a
# short command's time. The first argument is "dvc", so that `_is_dvc_process` recognizes it.
LAUNCHER_SCRIPT = (
    "import atexit, gc, sys; gc.set_threshold(100_000); atexit.register(gc.freeze); "
    "from dvc.cli import main; sys.exit(main(sys.argv[2:]))"
)
# A stage reports its error through DVC's output, on a line with this prefix.
ERROR_PREFIX = "kgcover error: "
BUSY_PATTERN = "is busy|Unable to acquire lock"
CORRUPT_LOCK_PATTERN = r"unable to read: 'dvc.lock'|dvc.lock' (validation failed|is invalid)"
INVALID_PIPELINE_PATTERN = r"dvc.yaml' (validation failed|is invalid)"
MAX_ERROR_CHARACTERS = 2000
RETRY_INTERVAL_SECONDS = 3

# Called with each line of a command's output as it arrives.
LineCallback = Callable[[str], None]


# Repository and .dvcignore


def create_repository(root: Path) -> None:
    """Write the files that `dvc init` adds to git, which avoids DVC's startup time."""
    write_text(root / ".dvc/.gitignore", "/config.local\n/tmp\n/cache\n")
    write_text(root / ".dvc/config", "[core]\n    analytics = false\n    check_update = false\n")
    update_ignore_file(root)


def update_ignore_file(root: Path) -> bool:
    """Append `IGNORE_PATTERNS` to .dvcignore if any is missing; return whether it changed."""
    path = root / IGNORE_FILE
    lines = _read_text_or_empty(path).splitlines()
    if set(IGNORE_PATTERNS) <= set(lines):
        return False
    write_text(path, "\n".join([*lines, *IGNORE_PATTERNS, ""]))
    return True


@cache
def _compile_ignore_pattern(pattern: str) -> re.Pattern[str]:
    pattern = pattern.removeprefix("!")
    anchored_pattern = pattern[1:] if pattern.startswith("/") else f"**/{pattern}"
    return re.compile(glob.translate(anchored_pattern, recursive=True, include_hidden=True))


def is_ignored(relative_path: str) -> bool:
    """Return whether the last of `IGNORE_PATTERNS` that matches `relative_path` excludes it.

    >>> is_ignored("data/notes.txt"), is_ignored("data/checksums.json")
    (True, False)
    """
    for pattern in reversed(IGNORE_PATTERNS):
        if _compile_ignore_pattern(pattern).match(relative_path):
            return not pattern.startswith("!")
    return False


def _read_text_or_empty(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


# dvc.yaml and dvc.lock


@dataclass(frozen=True)
class StageDefinition:
    """A stage of dvc.yaml. Paths are relative to the workspace.

    Attributes:
        param_keys: The dotted keys that the stage depends on, by params file.
        outputs: The stage's outs, metrics and plots.
    """

    name: str
    command: str | list[str]
    dependencies: list[str]
    param_keys: dict[str, list[str]]
    outputs: list[str]
    is_frozen: bool
    is_always_changed: bool


def _iter_output_paths(stage: Mapping[str, Any]) -> Iterator[str]:
    for section in ("outs", "metrics", "plots"):
        for entry in stage.get(section, []):
            # An entry is a path, or a mapping from a path to its options.
            yield from [entry] if isinstance(entry, str) else entry


def read_stage_definitions(root: Path) -> list[StageDefinition]:
    """Return the stages of dvc.yaml in file order."""
    return [
        StageDefinition(
            name=name,
            command=stage["cmd"],
            dependencies=stage.get("deps", []),
            param_keys={
                path: keys for entry in stage.get("params", []) for path, keys in entry.items()
            },
            outputs=list(_iter_output_paths(stage)),
            is_frozen=stage.get("frozen", False),
            is_always_changed=stage.get("always_changed", False),
        )
        for name, stage in read_yaml(root / PIPELINE_FILE)["stages"].items()
    ]


def read_locked_checksums(workspace: Workspace) -> dict[str, str]:
    """Return the MD5 that dvc.lock records for each output, keyed by its file name."""
    stages = (read_yaml(workspace.root / LOCK_FILE) or {}).get("stages", {})
    return {
        Path(output["path"]).name: output.get("md5")
        for stage in stages.values()
        for output in stage.get("outs", [])
    }


# Pointer files


@dataclass(frozen=True)
class Pointer:
    """The directory hash (`<md5>.dir`) and file count that a `.dvc` file records."""

    version: str
    file_count: int


def get_pointer_name(directory_name: str) -> str:
    return f"{directory_name}.dvc"


def read_pointer_text(workspace: Workspace, directory_name: str) -> str:
    """Return the text of the pointer file of `directory_name`, or "" if it is missing.

    DVC truncates a pointer file and rewrites it in one write, so a kill can only leave it empty.
    """
    return _read_text_or_empty(workspace.root / get_pointer_name(directory_name))


def parse_hashes(text: str) -> list[str]:
    """Return the hashes that the pointer or lock file content `text` references."""
    return [match[1] for match in re.finditer(HASH_PATTERN, text)]


def read_hashes(paths: Iterable[Path]) -> set[str]:
    """Return the hashes that the pointer or lock files at `paths` reference."""
    return {md5 for path in paths for md5 in parse_hashes(_read_text_or_empty(path))}


def parse_pointer_version(pointer_text: str) -> str | None:
    """Return the directory hash in `pointer_text`, or None if it has none."""
    return next(filter(_is_directory_hash, parse_hashes(pointer_text)), None)


def parse_pointer(pointer_text: str, directory_name: str) -> Pointer | None:
    """Parse the pointer file of `directory_name`, or return None if `pointer_text` is corrupt."""
    version = parse_pointer_version(pointer_text)
    file_count_match = re.search(r"nfiles: (\d+)", pointer_text)
    path_match = re.search(f"path: {directory_name}$", pointer_text, re.MULTILINE)
    if version and file_count_match and path_match:
        return Pointer(version, int(file_count_match[1]))
    return None


def read_directory_version(workspace: Workspace, directory_name: str) -> str | None:
    """Return the directory hash that the pointer file of `directory_name` records, or None."""
    return parse_pointer_version(read_pointer_text(workspace, directory_name))


# Cache


def _is_directory_hash(md5: str) -> bool:
    return md5.endswith(".dir")


def _get_cache_path(cache_directory: Path, md5: str) -> Path:
    return cache_directory / "files/md5" / md5[:2] / md5[2:]


def _index_listing(entries: list[dict[str, str]]) -> dict[str, str]:
    return {entry["relpath"]: entry["md5"] for entry in entries}


def read_directory_listing(workspace: Workspace, version: str) -> dict[str, str] | None:
    """Return the MD5 by relative path for the directory hash `version`, or None if not cached."""
    path = _get_cache_path(workspace.root / DEFAULT_CACHE_DIRECTORY, version)
    if not path.exists():
        configured_directory = Path(run_dvc(workspace.root, "cache", "dir").strip())
        path = _get_cache_path(configured_directory, version)
    if not path.exists():
        return None
    return _index_listing(read_required_json(list[dict[str, str]], path))


def expand_directory_hashes(workspace: Workspace, hashes: set[str]) -> set[str]:
    """Return `hashes`, plus the file hashes of each directory listing in the default cache."""
    expanded_hashes = set(hashes)
    for version in filter(_is_directory_hash, hashes):
        path = _get_cache_path(workspace.root / DEFAULT_CACHE_DIRECTORY, version)
        entries = read_optional_json(list[dict[str, str]], path) or []
        expanded_hashes.update(_index_listing(entries).values())
    return expanded_hashes


def remove_from_cache(workspace: Workspace, md5: str) -> None:
    """Delete `md5` from the default cache. A cache elsewhere may be shared, so it is left as is."""
    _get_cache_path(workspace.root / DEFAULT_CACHE_DIRECTORY, md5).unlink(missing_ok=True)


# Commands and locking


def format_stage_error(exit_status: int, message: str) -> str:
    """Return the output line from which `run_dvc` reconstructs a stage's error."""
    return ERROR_PREFIX + json.dumps([exit_status, message])


def _parse_stage_error(output: str) -> KgcoverError | None:
    match = re.search(f"^{ERROR_PREFIX}(.*)", output, re.MULTILINE)
    if not match:
        return None
    exit_status, message = json.loads(match[1])
    return InputError(message) if exit_status == InputError.exit_status else KgcoverError(message)


def _run_dvc_once(
    root: Path,
    arguments: tuple[str, ...],
    extra_environment: Mapping[str, str],
    on_line: LineCallback | None,
) -> tuple[int, str]:
    """Run DVC and return its exit status and output. Progress lines are logged, not returned."""
    read_descriptor, write_descriptor = os.pipe()
    environment = {
        **build_subprocess_environment(),
        LOCK_HELD_VARIABLE: "1",
        OUTPUT_INODE_VARIABLE: str(os.fstat(write_descriptor).st_ino),
        "KGCOVER_TERMINAL": os.ttyname(2) if os.isatty(2) else "",
        **extra_environment,
    }
    with os.fdopen(write_descriptor, "wb") as pipe_writer:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", LAUNCHER_SCRIPT, "dvc", *arguments],
            cwd=root,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=pipe_writer,
            stderr=pipe_writer,
            text=True,
        )
    lines = []
    with process, os.fdopen(read_descriptor, encoding="utf-8", errors="replace") as pipe_reader:
        try:
            for line in pipe_reader:
                if line.startswith(PROGRESS_PREFIX):
                    logger.info(line.removeprefix(PROGRESS_PREFIX).rstrip())
                    continue
                lines.append(line)
                if on_line:
                    on_line(line)
        except BaseException:
            terminate_process_tree(process)
            raise
    return process.returncode, "".join(lines)


def _is_dvc_process(pid: int, root: Path) -> bool:
    """Return whether `pid` is a DVC process whose working directory is in `root` or unreadable."""
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if "dvc" in {Path(argument).name for argument in process.cmdline()[:5]}:
            working_directory = process.as_dict(["cwd"])["cwd"]
            return not working_directory or Path(working_directory).is_relative_to(root)
    return False


def _sleep_before_retry(root: Path, deadline: float) -> None:
    """Sleep for one retry interval, or raise `BusyError` if `deadline` has passed."""
    if time.monotonic() > deadline:
        raise BusyError(f"A DVC command is running in {root}. Try again when it has finished.")
    logger.info("Waiting for another DVC command in this workspace.")
    time.sleep(RETRY_INTERVAL_SECONDS)


def wait_for_running_stages(root: Path, timeout: float) -> None:
    """Wait up to `timeout` seconds for DVC processes that hold DVC's lock; delete a stale lock.

    A stage can outlive the run that started it. DVC trusts the process ids in its lock file,
    although the operating system may have reused them for other programs.
    """
    lock_path = root / ".dvc/tmp/rwlock"
    deadline = time.monotonic() + timeout
    while lock_path.exists():
        holder_pids = re.findall(rb'"pid": *(\d+)', lock_path.read_bytes())
        if any(_is_dvc_process(int(pid), root) for pid in holder_pids):
            _sleep_before_retry(root, deadline)
        else:
            lock_path.unlink(missing_ok=True)


def run_dvc(
    root: Path,
    *arguments: str,
    lock_timeout: float = 0,
    extra_environment: Mapping[str, str] | None = None,
    on_line: LineCallback | None = None,
) -> str:
    """Run `dvc` with `arguments` in `root`, and return its output.

    While another DVC command holds the lock, retry for up to `lock_timeout` seconds. A stage's
    error is re-raised with its original message and exit status. A corrupt dvc.lock is deleted.
    """
    deadline = time.monotonic() + lock_timeout
    while True:
        exit_status, output = _run_dvc_once(root, arguments, extra_environment or {}, on_line)
        if not exit_status:
            return output
        if stage_error := _parse_stage_error(output):
            raise stage_error
        output_tail = output[-MAX_ERROR_CHARACTERS:].strip()
        if re.search(BUSY_PATTERN, output):
            _sleep_before_retry(root, deadline)
        elif re.search(CORRUPT_LOCK_PATTERN, output):
            # Deleting it is safe: the stages regenerate all of its contents.
            (root / LOCK_FILE).unlink()
        elif re.search(INVALID_PIPELINE_PATTERN, output):
            advice = "Fix it, or run `mv dvc.yaml dvc.yaml.yours` and kgcover will regenerate it."
            raise KgcoverError(f"{output_tail}\n{advice}")
        else:
            raise KgcoverError(f"`dvc {' '.join(arguments)}` failed:\n{output_tail}")
