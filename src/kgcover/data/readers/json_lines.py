"""Parsing of JSON Lines into text columns. Numbers keep their original spelling."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from kgcover.data.readers.delimited import RawTable
from kgcover.data.readers.input_files import read_text
from kgcover.data.readers.input_warnings import (
    make_bad_line_error,
)
from kgcover.errors import InputError
from kgcover.settings import ReadOptions

MAX_KEYS = 1000
# Marks a nested JSON value. Labels may not contain this character, so a nested value is rejected
# only if its column is used as a label.
NESTED_MARKER = "\0"
LIST_SEPARATOR = NESTED_MARKER + "|"


def _to_text(value: object) -> str:
    """Convert a JSON `value` to text: lists are joined, and objects become NESTED_MARKER."""
    if isinstance(value, list):
        return LIST_SEPARATOR.join(map(_to_text, value))
    if isinstance(value, dict):
        return NESTED_MARKER
    return "" if value is None else str(value)


def _iterate_rows(path: Path, options: ReadOptions) -> Iterator[tuple[int, object]]:
    """Yield each line's number and decoded value, or its raw text if it is not valid JSON.

    If the file is a single JSON array of rows, yield each element with its 1-based position.
    """
    decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode
    text = read_text(path)
    if re.match(r"\s*\[\s*[\[{]", text):
        try:
            yield from enumerate(decode(text), 1)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} cannot be read as JSON: {error}.") from None
        return
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line_number > options.skip and not line.isspace():
            try:
                yield line_number, decode(line)
            except ValueError, RecursionError:
                yield line_number, line


def read_json_lines(path: Path, options: ReadOptions) -> tuple[RawTable, bool]:
    """Read the JSON Lines file `path`, whose rows are objects or arrays.

    Returns:
        The table, and whether its columns have names (true if any row is an object).
    """
    columns: dict[str, list[str]] = {}
    line_numbers: list[int] = []
    bad_lines = []
    has_names = False
    for line_number, row in _iterate_rows(path, options):
        if type(row) is list and row and type(row[0]) is str:
            row = {str(position): value for position, value in enumerate(row, 1)}
        elif type(row) is dict:
            has_names = True
        elif options.skip_bad:
            bad_lines.append(line_number)
            continue
        elif line_number == 1 and str(row).strip() == "{":
            raise _make_single_object_error(path)
        else:
            reason = f"{str(row).strip()[:80]!r} is not a JSON object"
            raise make_bad_line_error(str(path), line_number, reason)
        for key, value in row.items():
            column = columns.setdefault(key, [])
            if len(column) < len(line_numbers):
                column.extend([""] * (len(line_numbers) - len(column)))
            column.append(value if type(value) is str else _to_text(value))
        line_numbers.append(line_number)
        if len(columns) > MAX_KEYS:
            raise InputError(f"{path}, line {line_number}: over the limit of {MAX_KEYS:,} keys.")
    if len(line_numbers) == 1 and all(NESTED_MARKER in column[0] for column in columns.values()):
        raise _make_single_object_error(path)
    if not line_numbers:
        raise InputError(f"{path}, line 1: the file is empty.")
    try:
        cells = pl.DataFrame(
            {
                key: column + [""] * (len(line_numbers) - len(column))
                for key, column in columns.items()
            }
        )
    except UnicodeError:
        raise InputError(f"{path} contains an unpaired Unicode surrogate escape.") from None
    return RawTable(cells, pl.Series(line_numbers), bad_lines=bad_lines), has_names


def _make_single_object_error(path: Path) -> InputError:
    return InputError(
        f"{path} is one JSON object. Convert its list of triples to JSON Lines: "
        "use `jq -c '.edges[]'` for a key named edges, or in pandas `to_json(orient='records')`."
    )
