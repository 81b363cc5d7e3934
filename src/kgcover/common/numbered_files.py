"""Append-only series of numbered files, with compaction of small files.

A merged file covers the sequence number range of its inputs, which are superseded as soon as it
exists. They are deleted only by a later write, so a reader that holds no lock can finish reading.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from kgcover.common.files import list_matching_paths

# Compaction starts once a series ends in this many files, each smaller than SMALL_FILE_BYTES.
COMPACTION_FILE_COUNT = 50
SMALL_FILE_BYTES = 2**20
SequenceNumber = tuple[int, ...]


@dataclass(frozen=True)
class FileSeries:
    """The files in `directory` whose names match the regex `pattern`.

    `parse_range` maps a file's stem to its first and last sequence number.
    """

    directory: Path
    pattern: str
    parse_range: Callable[[str], tuple[SequenceNumber, SequenceNumber]]

    def _partition_files(self) -> tuple[list[Path], list[Path]]:
        """Return the active and the superseded files, each in sequence order."""
        ranges = {
            path: self.parse_range(path.stem)
            for path in list_matching_paths(self.directory, self.pattern)
        }

        def get_sort_key(path: Path) -> tuple[SequenceNumber, list[int]]:
            """Order by first sequence number, and the widest range first."""
            first, last = ranges[path]
            return first, [-number for number in last]

        active: list[Path] = []
        superseded: list[Path] = []
        for path in sorted(ranges, key=get_sort_key):
            if active and ranges[path][1] <= ranges[active[-1]][1]:
                superseded.append(path)
            else:
                active.append(path)
        return active, superseded

    def list_files(self) -> list[Path]:
        """Return the files that are not superseded, in sequence order."""
        return self._partition_files()[0]

    def is_superseded(self, file_name: str) -> bool:
        """Return whether the range of `file_name` is covered by a different, active file."""
        if not re.fullmatch(self.pattern, file_name):
            return False
        first, last = self.parse_range(Path(file_name).stem)
        ranges = (
            self.parse_range(path.stem) for path in self.list_files() if path.name != file_name
        )
        return any(start <= first and last <= end for start, end in ranges)

    def compact(self, merge_files: Callable[[list[Path]], None]) -> None:
        """Delete superseded files, and pass the trailing small files to `merge_files` if due."""
        active, superseded = self._partition_files()
        for path in superseded:
            path.unlink()
        small_files = list(
            takewhile(lambda path: path.stat().st_size < SMALL_FILE_BYTES, active[::-1])
        )
        if len(small_files) >= COMPACTION_FILE_COUNT:
            merge_files(small_files[::-1])
