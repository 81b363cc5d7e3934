"""Atomic writes that survive a kill or a full disk, checksums, and validated reads."""

import hashlib
import io
import json
import os
import re
import time
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python
from ruamel.yaml import YAML, YAMLError

from kgcover.errors import CorruptFileError

if TYPE_CHECKING:
    import polars as pl

CHECKSUM_CACHE_MIN_AGE_SECONDS = 2


def fsync_path(path: Path) -> None:
    """Flush the file or directory entries at `path` to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` if the block raises no exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        yield temporary_path
        fsync_path(temporary_path)
        temporary_path.replace(path)
        fsync_path(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as JSON. NaN and infinity raise ValueError."""
    text = json.dumps(to_jsonable_python(value), indent=1, ensure_ascii=False, allow_nan=False)
    write_text(path, text + "\n")


def write_parquet(path: Path, table: pl.DataFrame, **metadata: str) -> None:
    """Write `table` and the key-value `metadata` to `path` atomically.

    The table is serialized in memory first, so that a full disk raises OSError and not a Polars
    exception.
    """
    buffer = io.BytesIO()
    table.write_parquet(buffer, metadata=metadata or None)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


@lru_cache(16)
def _parse_yaml_cached(content: bytes) -> Any:
    return YAML(typ="safe").load(content)


def parse_yaml(content: bytes) -> Any:
    """Return the value of the YAML document `content`, or raise YAMLError.

    The parser is slow and each operation reads the same files, so results are cached by content.
    """
    return deepcopy(_parse_yaml_cached(content))


def read_yaml(path: Path) -> Any:
    """Return the parsed YAML at `path`, or None if the file is unreadable or invalid."""
    try:
        return parse_yaml(path.read_bytes())
    except OSError, YAMLError:
        return None


def make_corrupt_file_error(path: Path, extra_advice: str = "") -> CorruptFileError:
    """Return the error for a corrupt file under data/, ledger/ or releases/.

    The message gives the DVC command that restores `path`, followed by `extra_advice`.
    """
    dvc_target = re.sub(r"(?s).*/(?=(data|ledger|releases)/)", "", path.as_posix())
    if dvc_target.startswith("releases/") and path.is_file() and path.stat().st_nlink > 1:
        # The file is hard-linked, so the other releases that link to it are corrupt too.
        dvc_target = "releases"
    message = (
        f"{path} is missing or corrupt. To restore it, run `dvc checkout --force {dvc_target}` in "
        "the workspace; in a new clone, run `dvc pull --allow-missing` first."
    )
    return CorruptFileError(f"{message} {extra_advice}".strip())


@cache
def _get_type_adapter(value_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(value_type)


def read_optional_json[Value](value_type: type[Value], path: Path) -> Value | None:
    """Parse the JSON at `path` as `value_type`. Return None if the file is missing or invalid."""
    adapter = _get_type_adapter(cast(Hashable, value_type))
    try:
        return adapter.validate_json(path.read_bytes())
    except FileNotFoundError, ValueError:
        return None


def read_required_json[Value](value_type: type[Value], path: Path, extra_advice: str = "") -> Value:
    """Parse the JSON at `path` as `value_type`.

    Raises:
        CorruptFileError: If the file is missing or invalid. The message ends with `extra_advice`.
    """
    if (value := read_optional_json(value_type, path)) is None:
        raise make_corrupt_file_error(path, extra_advice)
    return value


def write_checksummed_json(path: Path, values: Mapping[str, object]) -> None:
    """Write `values` as JSON, with their checksum under the key "checksum"."""
    write_json(path, {**values, "checksum": compute_fingerprint(values)})


def read_checksummed_json(path: Path) -> Any:
    """Return the values at `path`, or None if the file is missing or its checksum is wrong."""
    values = read_optional_json(dict, path) or {}
    return values if values.pop("checksum", None) == compute_fingerprint(values) else None


def list_matching_paths(directory: Path, pattern: str) -> list[Path]:
    """Return the sorted entries of `directory` whose name fully matches the regex `pattern`.

    Unrelated files are ignored, and a missing directory counts as empty.
    """
    names = os.listdir(directory) if directory.is_dir() else ()  # noqa: PTH208
    return [directory / name for name in sorted(filter(re.compile(pattern).fullmatch, names))]


def find_unused_path(path: Path) -> Path:
    """Return `path` or, if it exists, the first unused of `2-<name>`, `3-<name>`, ..."""
    unused_path = path
    copy_number = 1
    while unused_path.exists():
        copy_number += 1
        unused_path = path.with_name(f"{copy_number}-{path.name}")
    return unused_path


@lru_cache(1024)
def _compute_file_digest(path: Path, algorithm: str, _stat_key: tuple[int, ...]) -> str:
    """Return the hex digest of `path`. `_stat_key` only invalidates the cache entry."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def compute_checksum(path: Path, algorithm: str = "sha256") -> str:
    """Return the hex digest of `path`, cached by inode, size, mtime and ctime."""
    stat = path.stat()
    # A second write within one tick of the file system's clock would leave the timestamps
    # unchanged, so a recently changed file bypasses the cache.
    is_cacheable = time.time() - stat.st_ctime > CHECKSUM_CACHE_MIN_AGE_SECONDS
    stat_key = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    compute_digest = _compute_file_digest if is_cacheable else _compute_file_digest.__wrapped__
    return compute_digest(path, algorithm, stat_key)


def compute_fingerprint(value: Any) -> str:
    """Return the SHA-256 hex digest of `value` serialized as JSON with sorted keys."""
    text = json.dumps(to_jsonable_python(value), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def compute_code_version() -> str:
    """Return `<version>+<source checksum>`, which distinguishes checkouts of the same version."""
    from kgcover import __version__

    source_paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    fingerprint = compute_fingerprint([compute_checksum(path) for path in source_paths])
    return f"{__version__}+{fingerprint[:8]}"
