"""Review decisions on proposed triples, stored in append-only files in the data directory."""

from pathlib import Path
from typing import TYPE_CHECKING

from kgcover.common.files import list_matching_paths, make_corrupt_file_error, write_atomically
from kgcover.data.batches import DECISION_FILE_PATTERN, TRIPLE_COLUMNS

if TYPE_CHECKING:
    import polars as pl

REVIEW_DECISIONS = ("accepted", "rejected", "undone")
# Set by kgcover, not by a reviewer: marks a held-out triple that a review would have found if it
# had been missing from the graph.
REVIEW_EXCLUDED = "swept"
DECISION_SCHEMA = dict.fromkeys((*TRIPLE_COLUMNS, "verdict"), str)


def read_decisions(directory: Path) -> pl.DataFrame:
    """Return the latest decision on each triple in `directory`, as DECISION_SCHEMA."""
    import polars as pl

    tables = [pl.DataFrame(schema=DECISION_SCHEMA)]
    for path in list_matching_paths(directory, DECISION_FILE_PATTERN):
        try:
            tables.append(pl.read_csv(path, schema=tables[0].schema, glob=False))
        except pl.exceptions.PolarsError:
            raise make_corrupt_file_error(path) from None
    return pl.concat(tables).unique(TRIPLE_COLUMNS, keep="last", maintain_order=True)


def append_decisions(directory: Path, decisions: pl.DataFrame) -> None:
    """Write `decisions` to the next numbered decision file in `directory`."""
    file_number = len(list_matching_paths(directory, DECISION_FILE_PATTERN)) + 1
    with write_atomically(directory / f"verdicts-{file_number:06}.csv") as temporary_path:
        decisions.select(DECISION_SCHEMA.keys()).write_csv(temporary_path)
