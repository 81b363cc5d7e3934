"""The result of parsing one input file or data frame."""

from dataclasses import dataclass, field

import polars as pl

from kgcover.common.records import Record
from kgcover.data.batches import NODE_SCHEMA
from kgcover.data.readers.input_warnings import (
    InputWarning,
)

EMPTY_NODES = pl.DataFrame(schema=NODE_SCHEMA)


def fill_node_columns(nodes: pl.DataFrame) -> pl.DataFrame:
    """Return `nodes` with all NODE_SCHEMA columns, using "" for missing columns and nulls."""
    return pl.concat([EMPTY_NODES, nodes], how="diagonal").fill_null("")


class ExclusionCounts(Record):
    """Counts of the input rows and statements that produced no triple, by reason.

    Attributes:
        literals: RDF statements whose object is a literal.
        negated: Rows or statements that are marked as negated.
        about_statements: RDF statements about other, reified statements.
        filtered: Rows that do not match --only, or that have no decision in a review file.
        skipped: Invalid lines.
    """

    literals: int = 0
    negated: int = 0
    about_statements: int = 0
    filtered: int = 0
    skipped: int = 0

    def __add__(self, other: ExclusionCounts) -> ExclusionCounts:
        return ExclusionCounts(**{name: count + getattr(other, name) for name, count in self})


class ParseSummary(Record):
    """A summary of how one input was parsed, for display to the user.

    Attributes:
        columns: The column name of each role.
        ignored: The columns that have no role.
        title: The first few of the lines above the table.
        skipped_lines: The numbers of the first few invalid lines.
        samples: The first few parsed rows.
    """

    file: str = ""
    columns: dict[str, str] = {}
    ignored: list[str] = []
    title: list[str] = []
    skipped_lines: list[int] = []
    samples: list[list[str]] = []


@dataclass(frozen=True)
class ParsedInput:
    """The triples and node attributes of one input.

    Attributes:
        triples: The columns head, predicate and tail, and optionally date or step.
        nodes: Names, types and texts, with the columns of NODE_SCHEMA.
        warnings: Signs that the input was misinterpreted. The caller decides whether to raise them.
    """

    triples: pl.DataFrame
    nodes: pl.DataFrame
    exclusion_counts: ExclusionCounts
    summary: ParseSummary = field(default_factory=ParseSummary)
    warnings: list[InputWarning] = field(default_factory=list)
