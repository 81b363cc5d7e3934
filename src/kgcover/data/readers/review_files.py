"""Reading of review files: tables of triples with a column of review decisions."""

from dataclasses import replace
from typing import Any

import polars as pl

from kgcover.data.batches import TRIPLE_COLUMNS
from kgcover.data.readers.columns import TRIPLE_LAYOUT, normalize_column_name
from kgcover.data.readers.contents import EMPTY_NODES, ExclusionCounts, ParsedInput
from kgcover.data.readers.row_filters import (
    ACCEPTED_VALUES,
    FALSE_VALUES,
    REJECTED_VALUES,
    TRUE_VALUES,
    apply_only_filter,
)
from kgcover.data.readers.spreadsheet_escaping import KEY_COLUMN, restore_triple
from kgcover.data.readers.summaries import attach_samples, summarize_table
from kgcover.data.readers.tables import InputTable, read_table
from kgcover.errors import InputError
from kgcover.settings import ReadOptions

# The role of each column of display names.
NAME_COLUMNS = {f"{role}_name": role for role in TRIPLE_COLUMNS}
UNDONE_VALUES = ["undone", "undo"]
DECISION_BY_VALUE = {
    **dict.fromkeys(ACCEPTED_VALUES + TRUE_VALUES, "accepted"),
    **dict.fromkeys(REJECTED_VALUES + FALSE_VALUES, "rejected"),
    **dict.fromkeys(UNDONE_VALUES, "undone"),
    "": "",
}


def _find_decision_column(table: InputTable) -> int:
    """Return the index of the column named "verdict", else of the first with a review decision."""
    candidates = table.get_unused_columns()
    # Without a header, a fourth column has been assigned the date role.
    if "date" in table.roles:
        candidates.append(table.roles["date"])
    for index in candidates:
        if normalize_column_name(table.header[index]) == "verdict":
            return index
    decision_words = [*ACCEPTED_VALUES, *REJECTED_VALUES, *UNDONE_VALUES]
    for index in candidates:
        if table.get_lowercase_text(index).is_in(decision_words).any():
            return index
    raise InputError(
        f"{table.source} has no column of review decisions. "
        "Add a column named verdict with the values accepted or rejected."
    )


def _parse_decisions(table: InputTable, index: int) -> pl.Series:
    """Return each row's decision in column `index`: "accepted", "rejected", "undone" or ""."""
    values = table.get_lowercase_text(index)
    is_invalid = ~values.is_in(list(DECISION_BY_VALUE))
    allowed = "accepted or yes, rejected or no, undone, or empty"
    table.raise_if_any(
        is_invalid, f"the review decision {values.filter(is_invalid).first()!r} is not {allowed}."
    )
    return values.replace_strict(DECISION_BY_VALUE, return_dtype=pl.String).alias("verdict")


def _restore_triples(table: InputTable, key_index: int, options: ReadOptions) -> pl.DataFrame:
    """Return the triples of `table` as exported, using the row keys in column `key_index`."""
    triples = table.get_triples(options.copy_with(spaces="keep"))
    keys = table.get_text(key_index).str.strip_chars()
    rows = [
        restore_triple(cells, key, f"{table.source}, line {line_number}")
        for cells, key, line_number in zip(triples.rows(), keys, table.line_numbers, strict=True)
    ]
    return pl.DataFrame(rows, triples.schema, orient="row")


def read_review_file(data: Any, options: ReadOptions) -> tuple[ParsedInput, pl.DataFrame]:
    """Parse a table of triples with review decisions.

    Returns:
        The accepted triples as a ParsedInput, and a frame with one row for each triple that has a
        decision, including its "verdict" and any NAME_COLUMNS of the input.
    """
    full_table = read_table(data, TRIPLE_LAYOUT, options)
    table = apply_only_filter(full_table, options)
    decision_index = _find_decision_column(table)
    triple_roles = {role: index for role, index in table.roles.items() if role in TRIPLE_COLUMNS}
    has_decision = _parse_decisions(table, decision_index) != ""
    table = replace(table, roles=triple_roles).filter_rows(has_decision)
    table = table.require_values(triple_roles, options.skip_bad)

    extra_roles = {"verdict": decision_index}
    if KEY_COLUMN in table.header:
        extra_roles[KEY_COLUMN] = table.header.index(KEY_COLUMN)
        triples = _restore_triples(table, extra_roles[KEY_COLUMN], options)
    else:
        triples = table.get_triples(options)
    rows = triples.with_columns(_parse_decisions(table, decision_index))
    table.raise_if_any(
        rows.select(pl.col("verdict").n_unique().over(TRIPLE_COLUMNS) > 1).to_series(),
        "this triple has conflicting review decisions, such as both accepted and rejected.",
    )

    accepted = rows.filter(verdict="accepted").select(TRIPLE_COLUMNS)
    exclusion_counts = ExclusionCounts(
        filtered=full_table.rows.height - table.rows.height, skipped=len(table.bad_lines)
    )
    summary = summarize_table(table, options, extra_roles)
    parsed = attach_samples(ParsedInput(accepted, EMPTY_NODES, exclusion_counts, summary), rows)
    name_columns = {
        name: table.get_text(index)
        for index, name in enumerate(table.header)
        if name in NAME_COLUMNS
    }
    decisions = rows.with_columns(**name_columns)
    return parsed, decisions.unique(TRIPLE_COLUMNS, keep="first", maintain_order=True)
