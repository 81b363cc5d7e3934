"""Reading of tabular files and data frames into tables with column roles."""

import io
import shlex
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import polars as pl

from kgcover.data.batches import TRIPLE_COLUMNS
from kgcover.data.readers import headers
from kgcover.data.readers.columns import (
    NODE_LAYOUT,
    TRIPLE_LAYOUT,
    TableLayout,
    assign_roles,
    find_column_index,
    format_column_reference,
    normalize_column_name,
)
from kgcover.data.readers.delimited import (
    RawTable,
    make_field_count_error,
    read_delimited,
    unquote_cells,
)
from kgcover.data.readers.input_files import MAX_LABEL_CHARACTERS, detect_format, read_bytes
from kgcover.data.readers.input_warnings import (
    make_bad_line_error,
)
from kgcover.data.readers.json_lines import LIST_SEPARATOR, NESTED_MARKER, read_json_lines
from kgcover.data.readers.rdf_terms import has_rdf_terms, is_requoted, read_terms
from kgcover.errors import AmbiguousInputError, InputError
from kgcover.settings import ReadOptions

# Placeholders that tools write for a missing value. "NA" and "null" can be real labels, so they
# are not included.
MISSING_VALUES = ["?", "\\N", "#N/A", "#REF!", "#VALUE!", "#NAME?", "sssom:NoTermFound"]


@dataclass(frozen=True)
class InputTable:
    """The data rows of an input table, with a role assigned to each used column.

    Attributes:
        source: The name of the input, for error messages.
        header: The column names, or 1-based column numbers if the input has no header.
        line_numbers: The 1-based input line of each row.
        roles: The column index of each role.
        is_positional: Whether roles were inferred from column order rather than from names.
        title_lines: The non-empty lines above the table.
        bad_lines: The numbers of the lines that were skipped as invalid.
        languages: If the cells were RDF terms, each literal's language tag ("" if it has none)
            and null for other cells. Otherwise None.
    """

    source: str
    header: list[str]
    rows: pl.DataFrame
    line_numbers: pl.Series
    roles: dict[str, int]
    is_positional: bool
    title_lines: list[str]
    bad_lines: list[int]
    languages: pl.DataFrame | None

    def has_text(self, index: int) -> bool:
        """Return whether column `index` has a scalar dtype that can be cast to text."""
        dtype = self.rows.dtypes[index]
        return not (dtype.is_nested() or dtype in (pl.Object, pl.Binary))

    def get_text(self, index: int) -> pl.Series:
        """Return column `index` as strings, with "" for null.

        A float column that holds only integers is formatted without decimals.
        """
        column = self.rows.to_series(index)
        if column.dtype == pl.List(pl.String):
            column = column.list.join(LIST_SEPARATOR)
        elif not self.has_text(index):
            raise InputError(f"{self.source}: column {self.header[index]!r} does not hold text.")
        if column.dtype.is_float() and (column == column.round()).all():
            column = column.cast(pl.Int64, strict=False)
        return column.cast(pl.String).fill_null("")

    def get_lowercase_text(self, index: int) -> pl.Series:
        """Return column `index` as stripped, lower-case text."""
        return self.get_text(index).str.strip_chars().str.to_lowercase()

    def filter_rows(self, mask: pl.Series) -> Self:
        """Return the table with only the rows where `mask` is true."""
        if mask.all():
            return self
        languages = None if self.languages is None else self.languages.filter(mask)
        return replace(
            self,
            rows=self.rows.filter(mask),
            line_numbers=self.line_numbers.filter(mask),
            languages=languages,
        )

    def drop_bad_rows(self, is_bad: pl.Series) -> Self:
        """Drop the rows where `is_bad` is true, and add their line numbers to `bad_lines`."""
        bad_lines = sorted([*self.bad_lines, *self.line_numbers.filter(is_bad)])
        return replace(self.filter_rows(~is_bad), bad_lines=bad_lines)

    def get_unused_columns(self) -> list[int]:
        """Return the indices of the columns that have no role."""
        return [index for index in range(len(self.header)) if index not in self.roles.values()]

    def quote_column(self, index: int) -> str:
        """Return a shell-quoted reference to column `index`, for use in a suggested option."""
        return shlex.quote(format_column_reference(self.header, index))

    def raise_if_any(
        self, is_invalid: pl.Series, reason: str, suggested_options: dict[str, str] | None = None
    ) -> None:
        """Raise AmbiguousInputError with `reason` for the first row where `is_invalid` is true."""
        if is_invalid.any():
            raise AmbiguousInputError(
                f"{self.source}, line {self.line_numbers.filter(is_invalid)[0]}: {reason}",
                suggested_options,
            )

    def require_values(self, roles: Collection[str], skip_bad: bool) -> Self:
        """Return the table after checking that every row has a value for each of `roles`.

        With `skip_bad`, rows with an empty value or one of MISSING_VALUES are dropped instead.
        """
        table = self
        for role in roles:
            texts = table.get_text(table.roles[role]).str.strip_chars()
            is_empty = texts.is_in(["", *MISSING_VALUES]) if skip_bad else texts == ""
            if is_empty.any() and not skip_bad:
                line_number = table.line_numbers.filter(is_empty)[0]
                raise make_bad_line_error(table.source, line_number, f"the {role} is empty")
            table = table.drop_bad_rows(is_empty)
        return table

    def get_labels(self, role: str, spaces: str | None) -> pl.Series:
        """Return the validated labels in the column of `role`.

        `spaces` is the --spaces option, "keep" or "trim". If it is None, surrounding whitespace is
        trimmed when most values have it, and is an error when only some do.
        """
        column = self.get_text(self.roles[role]).alias(role)
        trimmed = column.str.strip_chars()
        if (is_invalid := trimmed.str.contains_any(["\n", "\r", NESTED_MARKER])).any():
            is_nested = column.str.contains(NESTED_MARKER, literal=True)
            self.raise_if_any(is_nested, f"the {role} is not one label, but a list or an object.")
            self.raise_if_any(
                is_invalid, f"the {role} spans several lines. Check for an unclosed quote."
            )
        self.raise_if_any(
            column.str.len_chars() > MAX_LABEL_CHARACTERS,
            f"the {role} is over the limit of {MAX_LABEL_CHARACTERS:,} characters.",
        )
        if spaces == "keep":
            return column
        is_padded = trimmed != column
        if spaces is None and 2 * is_padded.sum() <= len(is_padded):
            suggested_options = {
                "To remove the spaces": "--spaces trim",
                "To keep the spaces": "--spaces keep",
            }
            row = self.rows.row(is_padded.arg_max() or 0)
            row_text = " | ".join(map(str, row))[:200]
            self.raise_if_any(
                is_padded, f"the {role} has spaces around it in {row_text!r}.", suggested_options
            )
        # A CSV parser treats quotes after a comma and a space as text, so remove them here.
        if is_padded.all() and trimmed.str.contains('^".*"$').all():
            return trimmed.str.strip_prefix('"').str.strip_suffix('"')
        return trimmed

    def get_triples(self, options: ReadOptions) -> pl.DataFrame:
        """Return the head, predicate and tail labels, without applying id spaces."""
        columns = {
            role: self.get_labels(role, options.spaces)
            for role in TRIPLE_COLUMNS
            if role in self.roles
        }
        return pl.DataFrame({"predicate": options.predicate} | columns).select(TRIPLE_COLUMNS)


def to_data_frame(data: Any) -> pl.DataFrame:
    """Convert a Polars or pandas frame, an Arrow table, or a list of dicts or tuples to Polars."""
    if isinstance(data, list | tuple) and data and isinstance(data[0], str | Path):
        raise InputError("Pass each file as a separate argument, and each triple as a tuple.")
    try:
        if isinstance(data, list | tuple) and data and not isinstance(data[0], dict):
            return pl.DataFrame(
                [tuple(row) for row in data], orient="row", infer_schema_length=None
            )
        return pl.DataFrame(data, infer_schema_length=None)
    except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise InputError(f"The data cannot be read as a table: {error}") from None


def _read_parquet(path: Path) -> pl.DataFrame:
    try:
        return pl.read_parquet(io.BytesIO(read_bytes(path)))
    except pl.exceptions.PolarsError as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None


def _wrap_frame(frame: pl.DataFrame) -> tuple[RawTable, list[str] | None]:
    """Return `frame` as a RawTable, and its column names unless they are default numbers."""
    has_names = not all(name.removeprefix("column_").isdecimal() for name in frame.columns)
    raw_table = RawTable(frame, pl.int_range(1, frame.height + 1, eager=True))
    return raw_table, frame.columns if has_names else None


def _has_header_row(
    path: Path,
    raw_table: RawTable,
    layout: TableLayout,
    options: ReadOptions,
    known_labels: Collection[str],
) -> bool:
    """Return whether the first row of `raw_table` is a header.

    Raises:
        AmbiguousInputError: If `options.header` is None, and the row may be a header or data.
    """
    if options.header is not None:
        return options.header
    first_row = list(raw_table.cells.row(0))
    if headers.is_header(first_row, layout, options):
        return True
    if headers.is_default_header(first_row):
        # Above rows of integer ids, the row 0, 1, 2 may be data.
        if not all(map(headers.is_integer_column, raw_table.cells[1:])):
            return True
    elif not headers.may_be_header(raw_table.cells, layout, known_labels):
        return False
    row_text = ", ".join(first_row)[:200]
    raise AmbiguousInputError(
        f"{path}, line {raw_table.line_numbers[0]}: {row_text} may be a header.",
        {"If it is a header": "--header", "If it is data": "--no-header"},
    )


def _read_text_table(
    path: Path, layout: TableLayout, options: ReadOptions, known_labels: Collection[str]
) -> tuple[RawTable, list[str] | None]:
    """Return the data rows of the delimited file `path`, and its header or None."""
    min_width = 2 if layout is NODE_LAYOUT or options.predicate else 3
    raw_table = read_delimited(
        path, options, min_width, lambda cells: headers.is_header(cells, layout, options)
    )
    if raw_table.has_raw_quotes and (
        not has_rdf_terms(raw_table.cells) or is_requoted(raw_table.cells)
    ):
        raw_table = replace(raw_table, cells=unquote_cells(raw_table.cells))
    if not _has_header_row(path, raw_table, layout, options, known_labels):
        return raw_table, None
    is_header_row = headers.find_header_rows(path, raw_table)
    if is_header_row.all():
        raise InputError(
            f"{path}, line {raw_table.line_numbers[0]}: there is a header, but no rows."
        )
    first_row = list(raw_table.cells.row(0))
    names = None if headers.is_default_header(first_row) else first_row
    return raw_table.filter_rows(~is_header_row), names


def _read_raw_table(
    data: Any, layout: TableLayout, options: ReadOptions, known_labels: Collection[str]
) -> tuple[RawTable, list[str] | None]:
    """Return the data rows of the file or frame `data`, and its column names or None."""
    if not isinstance(data, str | Path):
        return _wrap_frame(to_data_frame(data))
    path = Path(data)
    match detect_format(path, options):
        case "parquet":
            return _wrap_frame(_read_parquet(path))
        case "jsonl":
            raw_table, has_names = read_json_lines(path, options)
            return raw_table, raw_table.cells.columns if has_names else None
        case _:
            return _read_text_table(path, layout, options, known_labels)


def _resolve_roles(
    source: str, rows: pl.DataFrame, header: list[str], layout: TableLayout, options: ReadOptions
) -> tuple[dict[str, int], bool]:
    """Return the column index of each role, and whether column order was used to assign them."""
    explicit_columns = dict(options.columns or {})
    if options.predicate:
        explicit_columns["predicate"] = ""
    ignored_indices = {find_column_index(source, header, name) for name in options.ignore or ()}
    filter_indices = {find_column_index(source, header, name) for name in options.only or ()}
    names = ["" if index in ignored_indices else name for index, name in enumerate(header)]
    roles = assign_roles(source, names, layout, explicit_columns)
    missing_roles = [
        role for role in layout.required_roles if role not in {*roles, *explicit_columns}
    ]
    if not missing_roles:
        return roles, False
    if (
        layout is TRIPLE_LAYOUT
        and headers.is_node_header(header)
        and TRIPLE_LAYOUT.count_named_roles(header) < 2
    ):
        raise InputError(
            f"{source} is a table of nodes ({', '.join(header)}), not of triples. "
            "Pass it to `kgcover names` to use its names and types."
        )
    used_indices = {*roles.values(), *ignored_indices, *filter_indices}
    unused_indices = [index for index in range(len(header)) if index not in used_indices]
    has_names = not all(name.isdecimal() for name in header)
    if not has_names or (not roles and len(unused_indices) == max(2, len(missing_roles))):
        assigned_roles = dict.fromkeys(explicit_columns, 0) | roles
        roles |= headers.assign_roles_by_position(
            source, rows, layout, assigned_roles, unused_indices
        )
        return roles, True
    raise _make_missing_column_error(source, header, missing_roles, roles, unused_indices)


def _make_missing_column_error(
    source: str,
    header: list[str],
    missing_roles: list[str],
    roles: dict[str, int],
    unused_indices: list[int],
) -> AmbiguousInputError:
    """Return the error for `missing_roles`, with suggested options that would assign them."""
    unused_indices = [
        index
        for index in unused_indices
        if normalize_column_name(header[index]) not in ("", "index", "unnamed0")
    ]
    suggested_options = {}
    if len(unused_indices) >= len(missing_roles):
        suggested_roles = dict(zip(missing_roles, unused_indices, strict=False))
        condition = ", ".join(
            f"{header[index]} is the {role}" for role, index in suggested_roles.items()
        )
        pairs = ",".join(
            f"{role}={format_column_reference(header, index)}"
            for role, index in (roles | suggested_roles).items()
        )
        suggested_options[f"If {condition}"] = f"--columns {shlex.quote(pairs)}"
    if missing_roles == ["predicate"]:
        suggested_options["If all rows have one predicate"] = "--predicate related_to"
    if missing_roles == ["id"] and "name" in roles:
        name_option = {"If the names are the ids": f"--columns id={roles['name'] + 1}"}
        suggested_options = name_option | suggested_options
    return AmbiguousInputError(
        f"{source} has no {' or '.join(missing_roles)} column with a recognized name among "
        f"{', '.join(header)[:300]}.",
        suggested_options,
    )


def read_table(
    data: Any, layout: TableLayout, options: ReadOptions, known_labels: Collection[str] = ()
) -> InputTable:
    """Read the file or frame `data`, and assign the roles of `layout` to its columns.

    `known_labels` is used for header detection. It holds the graph's predicates or, for a node
    table, its ids.
    """
    source = str(data) if isinstance(data, str | Path) else "the table"
    raw_table, names = _read_raw_table(data, layout, options, known_labels)
    if raw_table.cells.is_empty():
        raise InputError(f"{source}, line 1: there is a header, but no rows.")
    header = names or [str(number) for number in range(1, raw_table.cells.width + 1)]
    rows, languages = read_terms(source, raw_table, header, options)
    roles, is_positional = _resolve_roles(source, rows, header, layout, options)
    for role in layout.required_roles:
        if role not in roles and not (role == "predicate" and options.predicate):
            raise InputError(f"--columns: the {role} role is required.")
    table = InputTable(
        source,
        header,
        rows,
        raw_table.line_numbers,
        roles,
        is_positional,
        raw_table.title_lines,
        raw_table.bad_lines,
        languages,
    )
    field_counts = raw_table.field_counts
    if field_counts is None:
        return table
    # With a header, or in a node table, a row may omit trailing fields that are not required.
    min_field_count = len(header)
    if names or layout is NODE_LAYOUT:
        min_field_count = 1 + max(roles[role] for role in layout.required_roles if role in roles)
    is_short = field_counts < min_field_count
    may_be_truncated = not raw_table.has_final_newline and field_counts[-1] < len(header)
    if layout is TRIPLE_LAYOUT and may_be_truncated:
        # The file may be truncated inside the last field, so reject the row if that field is used.
        is_short[-1] |= field_counts[-1] - 1 in roles.values()
    if is_short.any() and not options.skip_bad:
        row_index = is_short.arg_max() or 0
        cells = list(rows.row(row_index))[: field_counts[row_index]]
        raise make_field_count_error(source, raw_table.line_numbers[row_index], len(header), cells)
    return table.drop_bad_rows(is_short)
