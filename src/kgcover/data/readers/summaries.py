"""Construction of the ParseSummary that shows the user how an input was interpreted."""

from dataclasses import replace

import polars as pl

from kgcover.data.readers.columns import find_column_index
from kgcover.data.readers.contents import ParsedInput, ParseSummary
from kgcover.data.readers.tables import InputTable
from kgcover.settings import ReadOptions

SAMPLE_COUNT = 3
MAX_REPORTED_LINES = 100


def summarize_table(
    table: InputTable, options: ReadOptions, extra_roles: dict[str, int]
) -> ParseSummary:
    """Summarize how `table` was parsed. `extra_roles` adds used columns to `table.roles`."""
    roles = table.roles | extra_roles
    for filter_index, name in enumerate(options.only or ()):
        role = f"filter {filter_index + 1}" if filter_index else "filter"
        roles[role] = find_column_index(table.source, table.header, name)
    return ParseSummary(
        file=table.source,
        columns={role: table.header[index] for role, index in roles.items()},
        ignored=[
            name or str(index + 1)
            for index, name in enumerate(table.header)
            if index not in roles.values()
        ],
        title=[line[:200] for line in table.title_lines[:SAMPLE_COUNT]],
        skipped_lines=table.bad_lines[:MAX_REPORTED_LINES],
    )


def attach_samples(parsed: ParsedInput, rows: pl.DataFrame) -> ParsedInput:
    """Return `parsed` with the first SAMPLE_COUNT `rows` as the samples in its summary."""
    samples = [list(row) for row in rows.head(SAMPLE_COUNT).cast(pl.String).fill_null("").rows()]
    return replace(parsed, summary=parsed.summary.model_copy(update={"samples": samples}))
