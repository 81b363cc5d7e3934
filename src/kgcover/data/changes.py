"""The log rows that result from adding or retracting triples, or from applying a snapshot."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from kgcover.common.arrays import IntArray, is_in
from kgcover.data.batches import (
    DEFAULT_SOURCE,
    TRIPLE_COLUMNS,
    ChangeType,
    make_timestamp_expression,
)
from kgcover.data.encoding import encode_triples
from kgcover.data.triple_log import TripleLog, compute_triple_keys, unpack_triple_keys
from kgcover.settings import AddOptions


@dataclass(frozen=True)
class ChangeSet:
    """The rows to append to the log, and counts of their effect on the graph.

    Attributes:
        retained_count: Triples that this source withdraws but another source still asserts.
        not_found_count: Triples to retract that the affected sources do not assert.
        retractable_count: Triples that the affected sources assert. It is complete only for a
            retraction or a snapshot.
        missing_predicates: Predicates of removed triples that do not occur in the input, which
            is possible only for a snapshot.
    """

    rows: pl.DataFrame
    added_count: int
    already_known_count: int
    retracted_count: int
    retained_count: int
    not_found_count: int
    retractable_count: int
    missing_predicates: list[str]


def deduplicate_triples(triples: pl.DataFrame) -> pl.DataFrame:
    """Return each of `triples` once, with its earliest date or step."""
    if triples["date"].count() or triples["step"].count():
        triples = triples.sort(make_timestamp_expression(), maintain_order=True)
    entity_column = pl.concat([triples["head"], triples["tail"]])
    entity_labels = entity_column.unique()
    predicate_labels = triples["predicate"].unique()
    ids = encode_triples(triples, entity_labels, predicate_labels)
    keys = compute_triple_keys(ids, len(entity_labels), len(predicate_labels))
    return triples.filter(pl.Series(keys).is_first_distinct())


def _get_asserted_keys(log: TripleLog, sources: list[str]) -> IntArray:
    """Return the keys of the triples that any of `sources` asserts, possibly with duplicates."""
    keys = [
        log.source_log.get_asserted_keys(source_id)
        for source_id, name in enumerate(log.source_names)
        if name in sources
    ]
    return np.concatenate([np.empty(0, np.int64), *keys])


def compute_change_set(log: TripleLog, triples: pl.DataFrame, options: AddOptions) -> ChangeSet:
    """Compare `triples` with `log`, and return the change that `options` requests.

    A retraction without `options.source` applies to all sources. Any other change applies to one.
    """
    vocabulary_sizes = len(log.entity_labels), len(log.predicate_labels)
    ids = log.encode(triples)
    keys = np.where((ids >= 0).all(1), compute_triple_keys(ids, *vocabulary_sizes), -1)
    source = options.source or DEFAULT_SOURCE
    if not (options.retract or options.snapshot):
        log = replace(log, source_log=log.source_log.select_keys(keys))
    is_global_retraction = options.retract and not options.source
    if is_global_retraction:
        source_keys = np.unique(_get_asserted_keys(log, log.source_names))
        other_sources = []
    else:
        source_keys = _get_asserted_keys(log, [source])
        other_sources = [name for name in log.source_names if name != source]
    other_keys = _get_asserted_keys(log, other_sources)
    in_source = is_in(keys, source_keys)
    in_graph = in_source | is_in(keys, other_keys)

    if options.retract:
        added_triples = triples.clear()
        removed_keys = source_keys[is_in(source_keys, keys)]
    elif options.snapshot:
        added_triples = triples.filter(~in_source)
        removed_keys = source_keys[~is_in(source_keys, keys)]
    else:
        # Duplicates are stored along with new triples, so that they remain in the graph if the
        # batch that first added them is reverted.
        added_triples = triples.clear() if in_source.all() else triples
        removed_keys = source_keys[:0]
    removed_triples = log.decode(unpack_triple_keys(removed_keys, *vocabulary_sizes))

    removal_type = ChangeType.RETRACT if is_global_retraction else ChangeType.WITHDRAW
    first_file = pl.lit(triples["file"].first(), triples["file"].dtype)
    additions = added_triples.with_columns(retract=int(ChangeType.ADD))
    removals = removed_triples.with_columns(retract=int(removal_type), file=first_file)
    rows = pl.concat([additions, removals], how="diagonal")
    retained_count = int(is_in(removed_keys, other_keys).sum())
    removed_predicates = set(removed_triples["predicate"].unique())
    return ChangeSet(
        rows=rows.select(*TRIPLE_COLUMNS, "date", "step", "retract", "file"),
        added_count=0 if options.retract else int((~in_graph).sum()),
        already_known_count=0 if options.retract else int(in_graph.sum()),
        retracted_count=len(removed_keys) - retained_count,
        retained_count=retained_count,
        not_found_count=int((~in_source).sum()) if options.retract else 0,
        retractable_count=len(source_keys),
        missing_predicates=sorted(removed_predicates - set(triples["predicate"].unique())),
    )
