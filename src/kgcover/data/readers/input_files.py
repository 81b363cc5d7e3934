"""Access to input files: format detection, decompression and size limits."""

import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from xopen import xopen

from kgcover.errors import AmbiguousInputError, InputError
from kgcover.settings import FileFormat, ReadOptions

MAX_FILE_BYTES = 4 * 2**30
MAX_LINE_BYTES = 2**20
MAX_LABEL_CHARACTERS = 10_000
COMPRESSION_SUFFIXES = {".gz", ".bz2", ".xz", ".zst"}
RDF_FORMATS: tuple[FileFormat, ...] = ("nt", "nq", "ttl", "trig")
FORMATS_BY_SUFFIX: dict[str, FileFormat] = {
    **{f".{name}": name for name in RDF_FORMATS},
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
UNSUPPORTED_FORMATS = {
    ".tar .tgz .zip .7z .rar": "an archive. Unpack it, and pass the extracted files",
    ".xlsx .xls .ods .numbers": "a spreadsheet. Save its sheet as CSV in UTF-8",
    ".xml .rdf .owl .jsonld .graphml .obo": "in a format that kgcover does not read. "
    "Convert it to Turtle or CSV; if it is Turtle already, use --format ttl",
}
FIRST_LINE_PATTERNS: dict[FileFormat, tuple[str, str]] = {
    "jsonl": ("JSON", r'\s*(\[\s*)?\{\s*".*"\s*:.*'),
    "ttl": ("Turtle", r"(?i)\s*@?(prefix\s+\S*:|base)\s*<.*"),
    "nt": ("N-Triples", r'(<[^>]*>|_:\S+)\s+<[^>]*>\s+[<_"].*\.\s*'),
}


def get_format_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path`, ignoring a compression suffix.

    >>> get_format_suffix(Path("facts.NT.gz"))
    '.nt'
    """
    if path.suffix.lower() in COMPRESSION_SUFFIXES:
        path = path.with_suffix("")
    return path.suffix.lower()


def detect_format(path: Path, options: ReadOptions) -> FileFormat:
    """Return `options.format` if it is set, else the format that the suffix of `path` implies."""
    if options.format:
        return options.format
    if path.is_dir():
        raise InputError(f"{path} is a directory. Pass the files inside it.")
    for suffixes, description in UNSUPPORTED_FORMATS.items():
        if get_format_suffix(path) in suffixes.split():
            raise InputError(f"{path} is {description}.")
    return FORMATS_BY_SUFFIX.get(get_format_suffix(path), "table")


def require_table(path: Path, lines: list[str]) -> None:
    """Raise AmbiguousInputError if the first of `lines` looks like JSON, Turtle or N-Triples.

    These formats also contain commas and tabs, so parsing them as tables would give wrong labels.
    """
    for format_name, (display_name, pattern) in FIRST_LINE_PATTERNS.items():
        if lines and re.fullmatch(pattern, lines[0][:2000]):
            raise AmbiguousInputError(
                f"{path} looks like {display_name}, but its file extension does not match.",
                {
                    f"If it is {display_name}": f"--format {format_name}",
                    "If it is a table": "--format table",
                },
            )


def _check_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_FILE_BYTES / 2**30:g} GiB for one file. "
            "Split it into several."
        )


@contextmanager
def open_input(path: Path) -> Iterator[BinaryIO]:
    """Open `path` as a decompressed binary stream, converting read errors to InputError."""
    try:
        _check_size(path, path.stat().st_size)
        with xopen(path, "rb", threads=0) as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {reason}") from None


def read_bytes(path: Path) -> bytes:
    """Return the decompressed content of `path`, which may not exceed MAX_FILE_BYTES."""
    content = io.BytesIO()
    with open_input(path) as file:
        while chunk := file.read(2**24):
            content.write(chunk)
            _check_size(path, content.tell())
    return content.getvalue()


def make_encoding_error(path: Path) -> InputError:
    return InputError(f"{path} is not UTF-8 text. Save it as UTF-8, or as Parquet.")


def read_text(path: Path) -> str:
    """Return the decompressed content of `path` decoded as UTF-8, without a byte-order mark."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise make_encoding_error(path) from None
