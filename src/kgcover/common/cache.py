"""The disk cache, for results that are stored only to save time."""

import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kgcover.common.files import compute_checksum, list_matching_paths, write_atomically
from kgcover.errors import CorruptFileError

CHECKSUM_SUFFIX_PATTERN = "-[0-9a-f]{64}"


@dataclass(frozen=True)
class DiskCache:
    """A directory with one file for each key, named `<key>-<SHA-256 of the content>`.

    A key identifies all inputs of its value. A missing, corrupt or unwritable entry is a cache
    miss and never an error, so the directory may be deleted at any time.
    """

    directory: Path

    def list_keys(self) -> list[str]:
        """Return the keys of all entries, sorted."""
        paths = list_matching_paths(self.directory, ".+" + CHECKSUM_SUFFIX_PATTERN)
        return [path.name.rpartition("-")[0] for path in paths]

    def load[Value](self, key: str, read: Callable[[Path], Value]) -> Value | None:
        """Return `read` of the file stored under `key`, or None on a cache miss."""
        for path in list_matching_paths(self.directory, re.escape(key) + CHECKSUM_SUFFIX_PATTERN):
            with suppress(OSError, CorruptFileError):
                if path.name.endswith(compute_checksum(path)):
                    return read(path)
        return None

    def store(self, key: str, write: Callable[[Path], object]) -> None:
        """Store under `key` the file that `write` creates at the path that it is given."""
        with suppress(OSError):
            path = self.directory / key
            with write_atomically(path) as temporary_path:
                write(temporary_path)
            path.rename(path.with_name(f"{key}-{compute_checksum(path)}"))

    def replace_all(self, key: str, write: Callable[[Path], object]) -> None:
        """Store an entry as `store` does, and evict all others."""
        self.clear()
        self.store(key, write)

    def clear(self) -> None:
        """Evict all entries."""
        shutil.rmtree(self.directory, ignore_errors=True)
