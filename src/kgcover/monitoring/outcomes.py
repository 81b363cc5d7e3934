"""Operations on coverage outcomes, the rows of the ledger: metrics, provenance and tombstones.

Coverage and set size are measured on answerable, independent triples. The ledger is append-only, so
a later row, a tombstone, marks an evaluated triple as retracted.
"""

import polars as pl

from kgcover.data.batches import TRIPLE_COLUMNS, BatchStore
from kgcover.data.triple_log import TripleLog
from kgcover.monitoring.ledger import LEDGER_SCHEMA

# Outcome of a triple that an answer set can cover. `ANSWERABILITY_LABELS` has the opposite cases.
ANSWERABLE = "answerable"
UNKNOWN_PREDICATE = "unknown predicate"
# Outcome of a triple that the release already contained, from a batch that was later reverted.
ALREADY_KNOWN = "already known"
# Outcome of a triple whose inverse arrived earlier or at the same time. Answer sets include it
# as soon as the inverse is a context triple.
IMPLIED = "implied"
# Outcome of a triple retracted after its evaluation: it may be false, so it cannot test coverage.
RETRACTED = "retracted"
IS_ANSWERABLE = (pl.col("outcome") == ANSWERABLE) & ~pl.col("proposed")
IS_UNANSWERABLE = ~pl.col("outcome").is_in([ANSWERABLE, ALREADY_KNOWN, IMPLIED, RETRACTED])
IS_TOMBSTONE = pl.col("outcome") == RETRACTED
IS_MISS = ~pl.col("covered")
ALLOWED_MISS_RATE = 1 - pl.col("target")
# The number of misses beyond those that the target coverage allows.
EXCESS_MISSES = IS_MISS.sum() - ALLOWED_MISS_RATE.sum()
LEDGER_METRICS = {
    "labels": IS_ANSWERABLE.sum(),
    "coverage": pl.col("covered").filter(IS_ANSWERABLE).mean(),
    "size": pl.col("size").filter(IS_ANSWERABLE).mean(),
    "own": (pl.col("guarantee") == "own").filter(IS_ANSWERABLE).mean(),
    "unanswerable": IS_UNANSWERABLE.filter(pl.col("outcome") != IMPLIED).mean(),
    "unseen": pl.col("unseen").mean(),
}


def join_provenance(outcomes: pl.DataFrame, batch_store: BatchStore) -> pl.DataFrame:
    """Return `outcomes` with the columns `add`, `file`, `source` and `file_id`.

    `file_id` identifies the ingested file, an (add, file) pair, within the returned frame.
    """
    provenance = batch_store.read_provenance(outcomes["batch"].unique().to_list())
    provenance = provenance.unique(["batch", *TRIPLE_COLUMNS], keep="first", maintain_order=True)
    provenance = provenance.with_columns(
        file_id=pl.struct("add", "file").rank("dense").cast(pl.Int64)
    )
    return outcomes.join(provenance, ["batch", *TRIPLE_COLUMNS], "left", maintain_order="left")


def build_tombstones(log: TripleLog, ledger: pl.DataFrame) -> pl.DataFrame:
    """Return a tombstone for each evaluated triple that a later batch retracted.

    The tombstone's `batch` is the retracting batch. `ledger` must already have passed through
    `apply_tombstones`, so that triples with an earlier tombstone are skipped.
    """
    retractions = log.decode(log.triples[log.is_retraction]).with_columns(
        retraction_batch=log.batch[log.is_retraction]
    )
    evaluated = ledger.filter(~IS_TOMBSTONE, direction="tail").join(
        retractions, TRIPLE_COLUMNS, maintain_order="left"
    )
    rows = evaluated.filter(pl.col("retraction_batch") > pl.col("batch")).with_columns(
        check=log.last_batch, batch="retraction_batch", outcome=pl.lit(RETRACTED), picked_since=None
    )
    return rows.select(LEDGER_SCHEMA.keys()).cast(pl.Schema(LEDGER_SCHEMA))


def apply_tombstones(ledger: pl.DataFrame) -> pl.DataFrame:
    """Return `ledger` without tombstones, and with their triples' outcomes set to "retracted"."""
    if not ledger.select(IS_TOMBSTONE.any()).item():
        return ledger
    retracted = (
        ledger.filter(IS_TOMBSTONE)
        .select(TRIPLE_COLUMNS)
        .unique()
        .with_columns(new_outcome=pl.lit(RETRACTED))
    )
    outcomes = ledger.filter(~IS_TOMBSTONE).join(
        retracted, TRIPLE_COLUMNS, "left", maintain_order="left"
    )
    return outcomes.with_columns(outcome=pl.coalesce("new_outcome", "outcome")).drop("new_outcome")
