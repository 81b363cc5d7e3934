"""Header detection, and assignment of roles by column order for tables without a header."""

from collections.abc import Collection
from pathlib import Path

import polars as pl

from kgcover.data.readers.columns import (
    FREE_TEXT_ROLES,
    NODE_LAYOUT,
    TRIPLE_LAYOUT,
    TableLayout,
    format_columns_option,
    normalize_column_name,
    parse_neo4j_role,
)
from kgcover.data.readers.delimited import RawTable
from kgcover.data.readers.rdf_terms import find_variable_columns
from kgcover.errors import AmbiguousInputError, InputError
from kgcover.settings import ReadOptions

SAMPLE_ROW_COUNT = 20_000


def is_node_header(cells: list[str]) -> bool:
    """Return whether the names in `cells` match at least two roles of a node table."""
    return (
        sum(bool(NODE_LAYOUT.find_columns(cells, role)) for role in NODE_LAYOUT.names_by_role) > 1
    )


def is_header(cells: list[str], layout: TableLayout, options: ReadOptions) -> bool:
    """Return whether `cells` are recognized column names, or names that `options` refers to."""
    if options.header is False:
        return False
    option_columns = [
        *(options.columns or {}).values(),
        *(options.ignore or ()),
        *(options.only or ()),
    ]
    names = {
        normalize_column_name(name) for name in option_columns if name and not name.isdecimal()
    }
    if names:
        # A majority suffices, so that a mistyped name is reported against the real header.
        return 2 * len(names & {normalize_column_name(cell) for cell in cells}) > len(names)
    if len(cells) > 1 and any(cell[:1] == ":" and parse_neo4j_role(cell) for cell in cells):
        return True
    if len(find_variable_columns(cells)) > 1:
        return True
    # Single letters are treated as data unless all three roles are named, as in s, p, o.
    multi_letter_cells = [cell for cell in cells if len(normalize_column_name(cell)) > 1]
    if (
        TRIPLE_LAYOUT.count_named_roles(cells) == 3
        or TRIPLE_LAYOUT.count_named_roles(multi_letter_cells) == 2
    ):
        return True
    if (
        layout is NODE_LAYOUT
        and sum(map(bool, cells)) > 1
        and normalize_column_name(cells[0]) in ("id", "identifier")
    ):
        return True
    return is_node_header(cells) and bool(
        layout is NODE_LAYOUT or NODE_LAYOUT.count_named_roles(cells)
    )


def is_default_header(cells: list[str]) -> bool:
    """Return whether `cells` is the default header of pandas (0, 1, ...) or R (V1, V2, ...)."""
    names = cells[1:] if cells[0] == "" else cells
    indices = range(len(names))
    return names in ([str(index) for index in indices], [f"V{index + 1}" for index in indices])


def find_header_rows(path: Path, raw_table: RawTable) -> pl.Series:
    """Return a mask of the header rows in `raw_table`.

    These are the first row, its repetitions in concatenated files, and a Markdown delimiter row
    directly below it. A repetition with another column order raises InputError.
    """
    header = [cell.strip() for cell in raw_table.cells.row(0)]
    trimmed = raw_table.cells.select(pl.all().str.strip_chars().str.strip_prefix("\ufeff"))
    is_repeat = pl.all_horizontal(pl.nth(index) == name for index, name in enumerate(header))
    has_header_names = pl.all_horizontal(pl.any_horizontal(pl.all() == name) for name in header[:3])
    is_reordered = trimmed.select(has_header_names & ~is_repeat).to_series()
    if is_reordered.any() and all(header[:3]):
        line_number = raw_table.line_numbers.filter(is_reordered)[0]
        raise InputError(
            f"{path}, line {line_number}: a second header has a different column order. "
            "Split the file at that line."
        )
    is_markdown_delimiter = pl.all_horizontal(pl.all().str.contains("^(:?---+:?)?$"))
    is_second_row = pl.int_range(pl.len()) == 1
    return trimmed.select(is_repeat | (is_markdown_delimiter & is_second_row)).to_series()


def is_integer_column(column: pl.Series) -> bool:
    return column.cast(pl.String).str.contains(r"^\s*-?\d+\s*$").all()


def may_be_header(rows: pl.DataFrame, layout: TableLayout, known_labels: Collection[str]) -> bool:
    """Return whether the first of `rows` differs from the rest as an unrecognized header would.

    `known_labels` holds the graph's predicates or, for a node table, its ids.
    """
    first_row = rows.row(0)
    other_rows = rows[1:]
    label_cells = first_row[:2] if layout is TRIPLE_LAYOUT else first_row[:1]
    if rows.height < 3 or "?" in first_row or any(cell in known_labels for cell in label_cells):
        return False
    for cell, column in zip(first_row, other_rows, strict=True):
        # A cell without digits above a column of numbers or dates indicates a header.
        if (
            not any(map(str.isdigit, cell))
            and column.head(SAMPLE_ROW_COUNT).str.contains(r"^[\d./-]+$").all()
        ):
            return True
    if layout is NODE_LAYOUT:
        return all(label in known_labels for label in other_rows.to_series(0).head(50))
    sample = other_rows.head(SAMPLE_ROW_COUNT)
    if min(column.n_unique() for column in sample) > sample.height / 2:
        return False
    return not other_rows.select(pl.any_horizontal(pl.all().is_in(first_row)).any()).item()


def _is_row_number_column(column: pl.Series) -> bool:
    """Return whether `column` holds two or more strictly increasing integers, and nothing else."""
    numbers = column.cast(pl.Int64, strict=False)
    return not numbers.null_count() and len(numbers) > 1 and bool((numbers.diff() > 0).all())


def assign_roles_by_position(
    source: str,
    rows: pl.DataFrame,
    layout: TableLayout,
    assigned_roles: dict[str, int],
    unused_indices: list[int],
) -> dict[str, int]:
    """Assign the roles not in `assigned_roles` to `unused_indices`, in the order of `layout`.

    Raises:
        AmbiguousInputError: If there are more columns than roles, or if the first column of a
            triple table may hold row numbers.
    """
    open_roles = [
        role
        for role in layout.names_by_role
        if role not in (*assigned_roles, "negated", *FREE_TEXT_ROLES)
    ]
    # With --predicate, a number after head and tail is more often a weight than a time step.
    if assigned_roles.keys() == {"predicate"}:
        open_roles = open_roles[:2]
    required_roles = [role for role in open_roles if role in layout.required_roles]
    candidates = [
        index for index in unused_indices if (rows.to_series(index).cast(pl.String) != "").any()
    ]
    if len(candidates) < len(required_roles):
        candidates = unused_indices
    if len(candidates) < len(required_roles):
        raise InputError(f"{source} has too few columns for {', '.join(required_roles)}.")
    roles = dict(zip(open_roles, candidates, strict=False))
    # A node table has a name column, although only its id is required.
    expected_count = len(required_roles) + 1 if layout is NODE_LAYOUT else len(required_roles)
    extra_count = len(candidates) - expected_count
    has_row_numbers = (
        extra_count > 0
        and _is_row_number_column(rows.to_series(candidates[0]))
        and not is_integer_column(rows.to_series(candidates[1]))
    )
    if len(candidates) <= len(open_roles) and not (has_row_numbers and layout is TRIPLE_LAYOUT):
        return roles
    suggested_options = {}
    if has_row_numbers:
        shifted_roles = dict(zip(open_roles[:expected_count], candidates[1:], strict=False))
        if layout is TRIPLE_LAYOUT and extra_count == 2 and "date" in open_roles:
            shifted_roles["date"] = candidates[-1]
        suggested_options["If the first column holds row numbers"] = format_columns_option(
            shifted_roles
        )
    if layout is TRIPLE_LAYOUT and "date" in roles:
        date_texts = rows.to_series(roles["date"]).cast(pl.String)
        if not date_texts.str.contains(r"^\d+([-/]\d.*)?$").all():
            roles = {role: roles[role] for role in required_roles}
    suggested_options[f"If the first columns are {', '.join(roles)}"] = format_columns_option(roles)
    raise AmbiguousInputError(
        f"{source} has {rows.width} columns and no header with recognized names. "
        f"Its first row is {' | '.join(map(str, rows.row(0)))[:200]}.",
        suggested_options,
    )
