"""List the new triples that the answer sets missed. This takes no lock and writes nothing."""

import polars as pl

from kgcover.common.records import Record
from kgcover.data.batches import TRIPLE_COLUMNS
from kgcover.errors import InputError
from kgcover.monitoring.outcomes import IS_ANSWERABLE, IS_MISS, join_provenance
from kgcover.workspace.paths import Workspace


class Miss(Record):
    """A triple whose answer was not in the answer set.

    Attributes:
        direction: The end of the triple that was queried, "head" or "tail".
        rank: The rank of the true answer.
        size: The size of the answer set.
        release: The release that produced the answer set.
    """

    head: str
    predicate: str
    tail: str
    head_name: str | None
    predicate_name: str | None
    tail_name: str | None
    direction: str
    rank: int | None
    size: int
    batch: int
    file: str
    source: str
    release: str


def list_misses(
    workspace: Workspace, predicate: str | None = None, batch: int | None = None
) -> list[Miss]:
    """Return a row for each evaluated triple and direction that was missed, newest batch first.

    The triples of a reverted batch are listed only if `batch` selects it.
    """
    live_release = workspace.releases.require_live()
    outcomes = workspace.read_outcomes()
    if batch is not None:
        if not 1 <= batch <= workspace.batches.get_last_batch():
            raise InputError(f"There is no batch {batch}. `kgcover batches` lists them.")
        if batch in workspace.batches.read_reverted():
            outcomes = workspace.ledger.read_rows([]).with_columns(proposed=False)
        outcomes = outcomes.filter(batch=batch)
    if predicate is not None:
        predicate_label = live_release.resolve_predicate(predicate)
        outcomes = outcomes.filter(pl.col("predicate") == predicate_label)
    rows = join_provenance(outcomes.filter(IS_ANSWERABLE, IS_MISS), workspace.batches)
    rows = rows.sort(
        "batch",
        "rank",
        *TRIPLE_COLUMNS,
        descending=[True, True, False, False, False],
        nulls_last=True,
    )
    return [Miss(**row) for row in workspace.batches.attach_names(rows).iter_rows(named=True)]
