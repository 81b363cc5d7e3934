"""Ingest the files that arrive in the inbox directory."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Literal

import psutil

from kgcover.common.files import find_unused_path, write_text
from kgcover.common.records import Record
from kgcover.data.readers.input_files import (
    COMPRESSION_SUFFIXES,
    RDF_FORMATS,
    detect_format,
    open_input,
)
from kgcover.errors import AmbiguousInputError, InputError, SettingsError
from kgcover.ingestion.nodes import add_names_with_options
from kgcover.ingestion.triples import add_triples_with_options
from kgcover.settings import InboxOptions
from kgcover.workspace.paths import Workspace
from kgcover.workspace.tracking import defer_recording, lock_for_writing

PARTIAL_FILE_SUFFIXES = {".part", ".partial", ".tmp", ".crdownload", ".filepart", ".download"}
# The parsers of these formats detect truncation themselves.
SELF_DELIMITING_FORMATS = {"parquet", "jsonl", "ttl", "trig"}
DONE_DIRECTORY = "done"
REJECTED_DIRECTORY = "rejected"
OPTIONS_HINT = "Pass the option to `kgcover add`, or set it in schedule.inbox_options."


class InboxFileResult(Record):
    """What happened to one inbox file. The status "gone" means that it is no longer eligible."""

    file: str
    status: Literal["added", "rejected", "waiting", "gone"]
    added: int = 0
    retracted: int = 0
    named: int = 0
    skipped: int = 0
    reason: str = ""

    @property
    def summary(self) -> str:
        """One line with the file's name, its counts or status, and the reason."""
        counts = {
            "triples added": self.added,
            "retracted": self.retracted,
            "names": self.named,
            "bad lines skipped": self.skipped,
        }
        counts_text = ", ".join(
            f"{count:,} {description}" for description, count in counts.items() if count
        )
        description = (counts_text or "nothing new") if self.status == "added" else self.status
        return f"{self.file}: {description}. {self.reason}".strip()


def _find_paths_open_for_writing() -> set[str]:
    """Return the paths that any accessible process has open for writing."""
    paths = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            paths |= {
                file.path for file in process.open_files() if getattr(file, "mode", "r") != "r"
            }
    return paths


def _get_inbox_directory(workspace: Workspace) -> Path:
    """Return the inbox directory, which must not contain the workspace or be its data/."""
    inbox_directory = (workspace.root / workspace.read_settings().schedule.inbox).resolve()
    if (
        workspace.root.is_relative_to(inbox_directory)
        or inbox_directory == workspace.batches.directory
    ):
        raise InputError(
            f"schedule.inbox must be a dedicated directory, as its files are moved; "
            f"got {inbox_directory}."
        )
    return inbox_directory


def match_inbox_options(
    relative_path: str, options_by_pattern: dict[str, InboxOptions]
) -> InboxOptions | None:
    """Return the options of the first pattern that matches `relative_path` or its directory.

    Without a match, a top-level file gets the default options and a file in a subdirectory None.
    """
    path = PurePosixPath(relative_path.casefold())
    for pattern, options in options_by_pattern.items():
        pattern_parts = PurePosixPath(pattern.casefold()).parts
        for path_parts in (path.parts, path.parent.parts):
            if len(path_parts) == len(pattern_parts) and all(
                map(fnmatchcase, path_parts, pattern_parts, strict=True)
            ):
                return options
    return None if path.parent.parts else InboxOptions()


def _iter_inbox_files(inbox_directory: Path) -> Iterator[Path]:
    """Yield the inbox's files, except hidden and temporary ones and those in done/ or rejected/."""
    for directory, subdirectories, file_names in os.walk(inbox_directory):
        reserved = (
            (DONE_DIRECTORY, REJECTED_DIRECTORY) if Path(directory) == inbox_directory else ()
        )
        subdirectories[:] = [
            name for name in subdirectories if name[0] not in ".~" and name not in reserved
        ]
        paths = (Path(directory, name) for name in file_names if name[0] not in ".~")
        yield from filter(Path.is_file, paths)


def scan_inbox(workspace: Workspace) -> tuple[list[Path], list[InboxFileResult]]:
    """Return the paths that are ready to ingest, oldest first, and results for waiting files."""
    settings = workspace.read_settings().schedule
    inbox_directory = _get_inbox_directory(workspace)
    inbox_directory.mkdir(parents=True, exist_ok=True)
    paths = sorted(
        _iter_inbox_files(inbox_directory), key=lambda path: (path.stat().st_mtime, path.name)
    )
    open_paths = _find_paths_open_for_writing() if paths else set()
    max_change_time = time.time() - settings.settle_seconds
    ready = []
    waiting = []
    for path in paths:
        relative_path = path.relative_to(inbox_directory).as_posix()
        # Use st_ctime: a copy can preserve the source's modification time, but not its change time.
        if (
            path.suffix.lower() in PARTIAL_FILE_SUFFIXES
            or str(path) in open_paths
            or path.stat().st_ctime > max_change_time
        ):
            reason = "It may still be in transfer."
        elif not match_inbox_options(relative_path, settings.inbox_options):
            reason = "schedule.inbox_options has no pattern for its directory."
        else:
            ready.append(path)
            continue
        waiting.append(InboxFileResult(file=relative_path, status="waiting", reason=reason))
    return ready, waiting


def _require_not_truncated(path: Path, options: InboxOptions) -> None:
    """Raise `InputError` if the last line of `path` is not terminated.

    A truncated last line could add a wrong triple, or be skipped as a malformed line.
    """
    file_format = detect_format(path, options)
    if file_format in SELF_DELIMITING_FORMATS or path.suffix.lower() in COMPRESSION_SUFFIXES:
        return
    terminators = (b"\n", b"\r", b".") if file_format in RDF_FORMATS else (b"\n", b"\r")
    with open_input(path) as file:
        file.seek(max(0, path.stat().st_size - 1))
        if file.read(1) not in terminators:
            raise InputError(
                f"{path} does not end with a line break, so it may be truncated. "
                "If it is complete, add it with `kgcover add`."
            )


def _add_file(
    workspace: Workspace, path: Path, relative_path: str, options: InboxOptions
) -> InboxFileResult:
    _require_not_truncated(path, options)
    if options.names:
        names_result = add_names_with_options(workspace, [path], options)
        return InboxFileResult(
            file=relative_path,
            status="added",
            named=names_result.named,
            skipped=names_result.skipped,
        )
    add_result = add_triples_with_options(
        workspace, [path], options, inbox_directory=_get_inbox_directory(workspace)
    )
    return InboxFileResult(
        file=relative_path,
        status="added",
        added=add_result.added,
        retracted=add_result.retracted,
        named=add_result.named,
        skipped=add_result.skipped,
        reason=" ".join(add_result.notes),
    )


def ingest_file(workspace: Workspace, path: Path) -> InboxFileResult:
    """Add the file at `path` and move it to done/, or to rejected/ with a .reason.txt file."""
    inbox_directory = _get_inbox_directory(workspace)
    relative_path = path.relative_to(inbox_directory).as_posix()
    # Workspace errors are raised here, outside the `try`, so that they do not reject the file.
    with lock_for_writing(workspace):
        options = match_inbox_options(
            relative_path, workspace.read_settings().schedule.inbox_options
        )
        if not (options and path.exists()):
            return InboxFileResult(file=relative_path, status="gone")
        try:
            result = _add_file(workspace, path, relative_path, options)
            destination = find_unused_path(inbox_directory / DONE_DIRECTORY / relative_path)
        except SettingsError:
            raise
        except InputError as error:
            reason = str(error)
            if isinstance(error, AmbiguousInputError) and error.suggested_options:
                reason += f"\n{OPTIONS_HINT}"
            result = InboxFileResult(file=relative_path, status="rejected", reason=reason)
            destination = find_unused_path(inbox_directory / REJECTED_DIRECTORY / relative_path)
            write_text(destination.with_name(f"{destination.name}.reason.txt"), f"{reason}\n")
        destination.parent.mkdir(parents=True, exist_ok=True)
        path.rename(destination)
        return result


def ingest_files(workspace: Workspace, paths: Sequence[Path]) -> list[InboxFileResult]:
    """Ingest each of `paths` as its own batch, and record them in DVC and git only once."""
    if not paths:
        return []
    with defer_recording(workspace):
        return [ingest_file(workspace, path) for path in paths]
