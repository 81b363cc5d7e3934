"""Parsing of delimited text, including title lines, empty rows, ragged rows and quoting."""

import codecs
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import polars as pl

from kgcover.data.readers.input_files import (
    MAX_LINE_BYTES,
    make_encoding_error,
    read_bytes,
    require_table,
)
from kgcover.data.readers.input_warnings import (
    make_bad_line_error,
)
from kgcover.data.readers.separators import (
    SEPARATORS,
    convert_to_tabs,
    detect_separator,
    find_modal_width,
    split_line,
)
from kgcover.errors import AmbiguousInputError, InputError
from kgcover.settings import ReadOptions

SAMPLE_LINE_COUNT = 100
MAX_LINES_ABOVE_HEADER = 20
MAX_TITLE_LINES = 5
# Matches a quoted field of a tab-separated file that contains a tab or a line break.
QUOTED_DELIMITER_PATTERN = re.compile(
    rb'(?<![^\t\r\n])("(?:[^"\t\r\n]|"")*+[\t\r\n](?:[^"]|"")*+")(?=[\t\r\n])'
)
HeaderDetector = Callable[[list[str]], bool]


@dataclass(frozen=True)
class RawTable:
    """The cells of an input table, before roles are assigned to its columns.

    Attributes:
        line_numbers: The 1-based input line of each row.
        field_counts: Each row's number of fields before padding; None unless delimited text.
        title_lines: The non-empty lines above the table.
        bad_lines: The numbers of the lines that were skipped as invalid.
        has_raw_quotes: Whether quote parsing was off, so that cells retain their quotes.
        has_final_newline: Whether the file ends with a line break; if not, it may be truncated.
    """

    cells: pl.DataFrame
    line_numbers: pl.Series
    field_counts: pl.Series | None = None
    title_lines: list[str] = field(default_factory=list)
    bad_lines: list[int] = field(default_factory=list)
    has_raw_quotes: bool = False
    has_final_newline: bool = True

    def filter_rows(self, mask: pl.Series) -> RawTable:
        """Return a copy with only the rows where `mask` is true."""
        field_counts = None if self.field_counts is None else self.field_counts.filter(mask)
        return replace(
            self,
            cells=self.cells.filter(mask),
            line_numbers=self.line_numbers.filter(mask),
            field_counts=field_counts,
        )


def _check_line_lengths(path: Path, content: bytes) -> None:
    """Raise InputError if a line of `content` is longer than MAX_LINE_BYTES."""
    start = 0
    while len(content) - start > MAX_LINE_BYTES:
        end = start + MAX_LINE_BYTES + 1
        newline_offset = max(content.rfind(b"\n", start, end), content.rfind(b"\r", start, end))
        if newline_offset < 0:
            line_number = content.count(b"\n", 0, start) + 1
            raise InputError(
                f"{path}, line {line_number}: "
                f"longer than the limit of {MAX_LINE_BYTES // 2**20} MiB for a line."
            )
        start = newline_offset + 1


def _sample_lines(path: Path, content: bytes, skip_count: int) -> dict[int, str]:
    """Return the first non-empty lines after `skip_count` lines, keyed by 0-based line index."""
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(content[: 2 * MAX_LINE_BYTES])
    except UnicodeDecodeError:
        raise make_encoding_error(path) from None
    if "\0" in text:
        raise make_encoding_error(path)
    lines = re.split(r"\r\n?|\n", text, maxsplit=skip_count + 50 * SAMPLE_LINE_COUNT)
    nonempty_lines = [
        (index, line)
        for index, line in enumerate(lines[skip_count:], skip_count)
        if line.strip(SEPARATORS + ' "')
    ]
    # Leading comments do not count toward the sample size; SSSOM files have long comment blocks.
    comment_count = next(
        (position for position, (_, line) in enumerate(nonempty_lines) if line[0] != "#"), 0
    )
    if not nonempty_lines:
        raise InputError(f"{path}, line {skip_count + 1}: the file is empty.")
    return dict(nonempty_lines[: comment_count + SAMPLE_LINE_COUNT])


def _find_first_row(rows: dict[int, list[str]], width: int, is_header: HeaderDetector) -> int:
    """Return the line index at which the table starts.

    Only comments and title lines, which do not have the shape of a full row, may be skipped.
    """
    nonempty_counts = {
        index: sum(bool(cell.strip()) for cell in cells) for index, cells in rows.items()
    }
    non_comment_indices = (
        index
        for index, cells in rows.items()
        if cells[0][:1] != "#" or nonempty_counts[index] == width
    )
    start = next(non_comment_indices, min(rows))
    indices = [index for index in rows if index >= start]
    for offset, index in enumerate(indices[:MAX_LINES_ABOVE_HEADER]):
        if is_header(rows[index]):
            min_cell_count = min(3, len(rows[index]))
            if all(
                nonempty_counts[earlier_index] < min_cell_count or len(rows[earlier_index]) != width
                for earlier_index in indices[:offset]
            ):
                return index
            break
    title_count = next(
        (offset for offset, index in enumerate(indices) if nonempty_counts[index] > 1), 0
    )
    return indices[title_count] if title_count <= MAX_TITLE_LINES else start


def _has_row_names(rows: dict[int, list[str]], start: int) -> bool:
    """Return whether the rows below header line `start` begin with R-style row numbers.

    R writes no header cell for that column, so each row has one more field than the header.
    """
    data_rows = [cells for index, cells in rows.items() if index > start]
    if not data_rows or any(len(cells) != len(rows[start]) + 1 for cells in data_rows):
        return False
    row_names = [cells[0] for cells in data_rows]
    are_numbers = all(name.strip('"').isdecimal() for name in row_names)
    are_distinct = len(set(row_names)) == len(row_names)
    return are_numbers and are_distinct and all(cells[-1].strip() for cells in data_rows)


def _parse_csv(
    path: Path,
    content: bytes,
    separator: str,
    start: int,
    width: int,
    use_quotes: bool,
    skip_bad: bool,
) -> tuple[pl.DataFrame, dict[int, list[str]]]:
    """Parse `content` from line index `start`.

    Returns:
        The rows that have `width` fields, and the cells of all other rows by 1-based line number.
    """
    from pyarrow import ArrowInvalid, BufferReader, py_buffer, string
    from pyarrow import csv as arrow

    irregular_rows: dict[int, list[str]] = {}

    def is_fatal(cells: list[str]) -> bool:
        return not skip_bad and any(cell.strip() for cell in cells[width:])

    def handle_invalid_row(row: arrow.InvalidRow) -> str:
        cells = split_line(row.text, separator, use_quotes)
        irregular_rows[row.number] = cells
        return "error" if is_fatal(cells) else "skip"

    column_names = [str(number) for number in range(1, width + 1)]
    try:
        parsed = arrow.read_csv(
            BufferReader(py_buffer(content)),
            arrow.ReadOptions(
                use_threads=False, block_size=2**24, skip_rows=start, column_names=column_names
            ),
            arrow.ParseOptions(
                delimiter=separator,
                quote_char=use_quotes and '"',
                newlines_in_values=use_quotes,
                ignore_empty_lines=False,
                invalid_row_handler=handle_invalid_row,
            ),
            arrow.ConvertOptions(column_types=dict.fromkeys(column_names, string())),
        )
    except ArrowInvalid as error:
        fatal_lines = [number for number, cells in irregular_rows.items() if is_fatal(cells)]
        if fatal_lines:
            cells = irregular_rows[fatal_lines[0]]
            raise make_field_count_error(str(path), fatal_lines[0], width, cells) from None
        # Arrow has no exception type or error code for invalid UTF-8.
        if "UTF8" in str(error):
            raise make_encoding_error(path) from None
        raise InputError(f"{path}: {error}") from None
    return pl.DataFrame(parsed), irregular_rows


def _describe_field_count(expected_count: int, cells: list[str]) -> str:
    return f"expected {expected_count} fields, found {len(cells)} in {' | '.join(cells)[:80]!r}"


def make_field_count_error(
    source: str, line_number: int, expected_count: int, cells: list[str]
) -> AmbiguousInputError:
    """Return the error for a line whose `cells` are not `expected_count` fields."""
    return make_bad_line_error(source, line_number, _describe_field_count(expected_count, cells))


def _build_raw_table(
    table: pl.DataFrame, irregular_rows: dict[int, list[str]], start: int, use_quotes: bool
) -> RawTable:
    """Merge `irregular_rows` into `table` in line order, and drop empty rows.

    Short rows are padded with "". Rows with non-empty extra fields occur only with --skip-bad,
    and are recorded in `bad_lines`.
    """
    width = table.width
    line_numbers = np.arange(start + 1, start + 1 + table.height + len(irregular_rows))
    line_numbers = np.delete(line_numbers, np.array(list(irregular_rows), int) - start - 1)
    field_counts = np.full(len(line_numbers), width)
    bad_lines = [line for line, cells in irregular_rows.items() if "".join(cells[width:]).strip()]
    if usable_lines := sorted(set(irregular_rows) - set(bad_lines)):
        rows = [[*irregular_rows[line], *[""] * width][:width] for line in usable_lines]
        order = np.argsort(np.append(line_numbers, usable_lines))
        table = table.vstack(pl.DataFrame(rows, table.columns, orient="row"))[order]
        irregular_counts = [len(irregular_rows[line]) for line in usable_lines]
        field_counts = np.append(field_counts, irregular_counts)[order]
        line_numbers = np.append(line_numbers, usable_lines)[order]
    is_nonempty = table.select(pl.any_horizontal(pl.all().str.strip_chars() != "")).to_series()
    raw_table = RawTable(
        table,
        pl.Series(line_numbers),
        pl.Series(field_counts),
        bad_lines=bad_lines,
        has_raw_quotes=not use_quotes,
    )
    return raw_table.filter_rows(is_nonempty)


def unquote_cells(table: pl.DataFrame) -> pl.DataFrame:
    """Remove CSV-style quoting from the cells of a tab-separated `table`.

    Quotes are kept as text unless all of them follow the convention of R (whole columns are
    quoted) or of spreadsheets (cells with a quote, comma or semicolon are quoted).
    """
    quoted_columns = [
        series.filter(series.str.contains('"', literal=True)) for series in table.iter_columns()
    ]
    cells = pl.concat(quoted_columns)
    if cells.is_empty() or not cells.str.contains(r'^"([^"]|"")*"$').all():
        return table
    quoted_column_count = sum(len(column) == table.height for column in quoted_columns)
    is_fully_quoted = quoted_column_count >= min(3, table.width)
    if not is_fully_quoted and not cells.str.contains('^".*[",;].*"$').all():
        return table
    return table.select(pl.all().str.replace('^"(.*)"$', "${1}").str.replace_all('""', '"'))


def read_delimited(
    path: Path, options: ReadOptions, min_width: int, is_header: HeaderDetector
) -> RawTable:
    """Read the non-empty rows of the delimited file `path`, including its header if it has one.

    `min_width` is the minimum number of columns that the table must have.
    """
    content = read_bytes(path)
    _check_line_lengths(path, content)
    sample = _sample_lines(path, content, options.skip)
    if not options.format:
        require_table(path, [line for line in sample.values() if line[0] != "#"])
    separator = options.separator or detect_separator(path, sample, min_width, is_header)
    use_quotes = separator != "\t"
    if separator == " " or len(separator) > 1:
        content = convert_to_tabs(content, separator)
        separator = "\t"
        sample = _sample_lines(path, content, options.skip)
    rows = {index: split_line(line, separator, use_quotes) for index, line in sample.items()}
    width = find_modal_width(list(rows.values()), min_width)
    if not width:
        raise InputError(f"{path}: with that --separator, no line has {min_width} fields.")
    start = _find_first_row(rows, width, is_header)
    if is_header(rows[start]) and _has_row_names(rows, start):
        width = len(rows[start]) + 1
        lines = content.splitlines(keepends=True)
        lines[start] = separator.encode() + lines[start].removeprefix(codecs.BOM_UTF8)
        content = b"".join(lines)
    elif is_header(rows[start]):
        width = len(rows[start])
    elif not _is_complete_row(rows[start], width, min_width):
        _check_first_row(path, rows, start, width, min_width)
    has_final_newline = content.endswith((b"\n", b"\r"))
    # Arrow parses an unterminated last line only if another line precedes it.
    content += b"\n"
    use_quotes = use_quotes or _needs_quote_parsing(content, width)
    table, irregular_rows = _parse_csv(
        path, content, separator, start, width, use_quotes, options.skip_bad
    )
    title_lines = [sample[index].strip(SEPARATORS + " ") for index in sample if index < start]
    return replace(
        _build_raw_table(table, irregular_rows, start, use_quotes),
        title_lines=title_lines,
        has_final_newline=has_final_newline,
    )


def _is_complete_row(cells: list[str], width: int, min_width: int) -> bool:
    """Return whether there are `width` cells, of which at least `min_width` are not empty."""
    return len(cells) == width and sum(bool(cell.strip()) for cell in cells) >= min_width


def _check_first_row(
    path: Path, rows: dict[int, list[str]], start: int, width: int, min_width: int
) -> None:
    """Raise AmbiguousInputError for the irregular row `start` if a complete row follows it."""
    complete_indices = [
        index
        for index, cells in rows.items()
        if index > start and _is_complete_row(cells, width, min_width)
    ]
    if complete_indices:
        table_start = complete_indices[0]
        reason = _describe_field_count(width, [cell for cell in rows[start] if cell.strip()])
        raise AmbiguousInputError(
            f"{path}, line {start + 1}: {reason}. Fix the line, or:",
            {f"If the table begins at line {table_start + 1}": f"--skip {table_start}"},
        )


def _needs_quote_parsing(content: bytes, width: int) -> bool:
    """Return whether a row has `width` fields only if quotes can enclose a tab or line break."""
    if b'"' not in content:
        return False
    for match in QUOTED_DELIMITER_PATTERN.finditer(content):
        start = content.rfind(b"\n", 0, match.start(1)) + 1
        row = content[start : content.index(b"\n", match.end())]
        unquoted_widths = {line.count(b"\t") + 1 for line in row.splitlines()}
        if unquoted_widths != {width} and row.replace(match[1], b"").count(b"\t") + 1 == width:
            return True
    return False
