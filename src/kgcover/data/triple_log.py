"""The log of added and retracted triples as ids, and snapshots of the graph at any batch.

A triple is in the graph while any source asserts it.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from kgcover.common.arrays import BoolArray, HashArray, IntArray, hash_columns, is_in
from kgcover.data.batches import DEFAULT_SOURCE, BatchStore, ChangeType
from kgcover.data.encoding import (
    BATCH_COLUMN,
    CHANGE_TYPE_COLUMN,
    decode_triples,
    encode_batches,
    encode_triples,
)


@dataclass(frozen=True)
class SourceLog:
    """Stored rows in batch order, as parallel arrays of triple key, ChangeType and source id."""

    keys: IntArray
    change_types: IntArray
    source_ids: IntArray

    def find_ineffective_withdrawals(self) -> BoolArray:
        """Return a mask of the rows that withdraw a triple that another source still asserts."""
        order = np.argsort(self.keys, kind="stable")
        # A segment is a run of rows of one triple. A retraction cancels the assertions of all
        # sources, so it starts a new segment.
        is_segment_start = np.diff(self.keys[order], prepend=-1) != 0
        is_segment_start |= self.change_types[order] == ChangeType.RETRACT
        segment_ids = np.cumsum(is_segment_start)
        is_asserted = (self.change_types[order] == ChangeType.ADD).astype(np.int32)
        source_count = self.source_ids.max(initial=0) + 1
        segment_source_keys = segment_ids * source_count + self.source_ids[order]
        source_order = np.argsort(segment_source_keys, kind="stable")
        continues_source = np.diff(segment_source_keys[source_order]) == 0
        was_asserted = np.zeros_like(is_asserted)
        was_asserted[source_order[1:]] = is_asserted[source_order[:-1]] * continues_source
        # Count the sources that assert the triple after each row, restarting at each segment.
        running_total = np.cumsum(is_asserted - was_asserted)
        segment_offsets = (running_total - is_asserted)[is_segment_start]
        asserting_counts = running_total - segment_offsets[segment_ids - 1]
        is_withdrawal = self.change_types[order] == ChangeType.WITHDRAW
        is_ineffective = np.zeros(len(order), bool)
        is_ineffective[order] = is_withdrawal & (asserting_counts > 0)
        return is_ineffective

    def select_keys(self, keys: IntArray) -> SourceLog:
        """Return the rows whose triple key is in `keys`."""
        mask = is_in(self.keys, keys)
        return SourceLog(self.keys[mask], self.change_types[mask], self.source_ids[mask])

    def get_asserted_keys(self, source_id: int) -> IntArray:
        """Return the sorted keys of the triples that `source_id` currently asserts."""
        affects_source = (self.source_ids == source_id) | (self.change_types == ChangeType.RETRACT)
        rows = np.flatnonzero(affects_source)[::-1]
        keys, latest_indices = np.unique(self.keys[rows], return_index=True)
        return keys[self.change_types[rows[latest_indices]] == ChangeType.ADD]


def compute_triple_keys(triples: IntArray, entity_count: int, predicate_count: int) -> IntArray:
    """Return one int64 key for each of the [n, 3] `triples`, ordered as (head, predicate, tail)."""
    head, predicate, tail = triples.T
    return (head.astype(np.int64) * predicate_count + predicate) * entity_count + tail


def unpack_triple_keys(keys: IntArray, entity_count: int, predicate_count: int) -> IntArray:
    """Return the [n, 3] triples of `keys`. This is the inverse of `compute_triple_keys`."""
    head_and_predicate, tail = np.divmod(keys, max(1, entity_count))
    head, predicate = np.divmod(head_and_predicate, max(1, predicate_count))
    return np.column_stack([head, predicate, tail])


def _hash_unordered_pairs(pairs: IntArray) -> HashArray:
    return hash_columns(*np.sort(pairs, axis=1).T)


@dataclass(frozen=True)
class GraphSnapshot:
    """The graph as of one batch.

    Attributes:
        triples: [n, 3] the distinct triples that were ever added, sorted by key.
        batch: [n] the batch that first added each triple.
        is_retracted: [n] whether the triple's latest change removed it.
    """

    triples: IntArray
    batch: IntArray
    is_retracted: BoolArray
    entity_count: int
    predicate_count: int

    def is_in(self, triples: IntArray) -> BoolArray:
        """Return a mask over `self.triples` of those that also occur in the argument `triples`."""
        id_limits = (self.entity_count, self.predicate_count, self.entity_count)
        in_range = ((triples >= 0) & (triples < id_limits)).all(1)
        return is_in(
            compute_triple_keys(self.triples, self.entity_count, self.predicate_count),
            compute_triple_keys(triples[in_range], self.entity_count, self.predicate_count),
        )


@dataclass(frozen=True)
class TripleLog:
    """The rows of all batches that are not reverted, in batch order.

    A withdrawal of a triple that another source still asserts appears only in `source_log`.

    Attributes:
        triples: [n, 3] the triple of each row.
        batch: [n] the batch number of each row.
        is_retraction: [n] whether the row removes its triple.
        timestamps: The timestamp by batch number.
        add_ids: By batch number, the add id: the first batch of the `add` that wrote the batch.
        vocabulary_sizes: By add id, the entity and predicate counts after that `add`.
        source_log: All rows with their source ids, which are indices into `source_names`.
    """

    entity_labels: pl.Series
    predicate_labels: pl.Series
    triples: IntArray
    batch: IntArray
    is_retraction: BoolArray
    timestamps: dict[int, int]
    add_ids: IntArray
    vocabulary_sizes: dict[int, tuple[int, int]]
    source_log: SourceLog
    source_names: list[str]

    @classmethod
    def read(
        cls,
        batch_store: BatchStore,
        excluded_batches: Collection[int] | None = None,
        source_overrides: Mapping[int, str] | None = None,
    ) -> Self:
        """Read and encode the log in `batch_store`.

        Args:
            excluded_batches: Batches whose labels get no ids; by default, the reverted batches.
                The labels of any other reverted batch keep their ids.
            source_overrides: Source names by batch number, which replace the stored ones.
        """
        reverted = batch_store.read_reverted()
        excluded_batches = reverted if excluded_batches is None else excluded_batches
        encoded = encode_batches(batch_store, excluded_batches)
        rows = encoded.rows
        if reverted:
            rows = rows[~np.isin(rows[:, BATCH_COLUMN], reverted)]
        vocabulary_sizes = {
            add_id: (entity_count, predicate_count)
            for add_id, entity_count, predicate_count in encoded.vocabulary_sizes.tolist()
        }
        first_batches = encoded.vocabulary_sizes[:, 0].astype(np.int32)
        batch_counts = np.diff(first_batches, append=batch_store.get_last_batch() + 1)
        add_ids = first_batches.repeat(batch_counts)

        source_by_batch = batch_store.read_sources() | dict(source_overrides or {})
        source_names = sorted({DEFAULT_SOURCE, *source_by_batch.values()})
        batch_sources = [
            source_by_batch.get(batch, DEFAULT_SOURCE) for batch in range(len(add_ids))
        ]
        source_ids = np.array([source_names.index(source) for source in batch_sources])
        keys = compute_triple_keys(
            rows[:, :3], len(encoded.entity_labels), len(encoded.predicate_labels)
        )
        source_log = SourceLog(keys, rows[:, CHANGE_TYPE_COLUMN], source_ids[rows[:, BATCH_COLUMN]])
        if source_by_batch and (source_log.change_types == ChangeType.WITHDRAW).any():
            rows = rows[~source_log.find_ineffective_withdrawals()]
        return cls(
            entity_labels=encoded.entity_labels,
            predicate_labels=encoded.predicate_labels,
            triples=rows[:, :3],
            batch=rows[:, BATCH_COLUMN],
            is_retraction=rows[:, CHANGE_TYPE_COLUMN] != ChangeType.ADD,
            timestamps=dict(encoded.timestamps.tolist()),
            add_ids=add_ids,
            vocabulary_sizes=vocabulary_sizes,
            source_log=source_log,
            source_names=source_names,
        )

    @property
    def last_batch(self) -> int:
        return len(self.add_ids) - 1

    def encode(self, triples: pl.DataFrame) -> IntArray:
        """Return the [n, 3] ids of the labelled `triples`, with -1 for an unknown label."""
        return encode_triples(triples, self.entity_labels, self.predicate_labels)

    def decode(self, triples: IntArray) -> pl.DataFrame:
        """Return the head, predicate and tail labels of the [n, 3] ids in `triples`."""
        return decode_triples(triples, self.entity_labels, self.predicate_labels)

    def select_pairs_changed_after(self, batch: int) -> Self:
        """Return a copy with only the rows whose unordered entity pair occurs after `batch`."""
        changed_pairs = self.triples[np.searchsorted(self.batch, batch, "right") :, ::2]
        is_changed = np.bincount(changed_pairs.ravel(), minlength=len(self.entity_labels)) > 0
        indices = np.flatnonzero(is_changed[self.triples[:, 0]] & is_changed[self.triples[:, 2]])
        candidate_hashes = _hash_unordered_pairs(self.triples[indices, ::2])
        indices = indices[is_in(candidate_hashes, _hash_unordered_pairs(changed_pairs))]
        return replace(
            self,
            triples=self.triples[indices],
            batch=self.batch[indices],
            is_retraction=self.is_retraction[indices],
        )

    def build_snapshot(self, last_batch: int | None = None) -> GraphSnapshot:
        """Return the graph at `last_batch` (default: the latest). Later batches never alter it."""
        last_batch = self.last_batch if last_batch is None else last_batch
        entity_count, predicate_count = self.vocabulary_sizes[int(self.add_ids[last_batch])]
        end = np.searchsorted(self.batch, last_batch, "right")
        keys = compute_triple_keys(self.triples[:end], entity_count, predicate_count)
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        additions = np.flatnonzero(~self.is_retraction[order])
        first_additions = additions[np.diff(keys[additions], prepend=-1) != 0]
        last_changes = np.searchsorted(keys, keys[first_additions], "right") - 1
        indices = order[first_additions]
        return GraphSnapshot(
            self.triples[indices],
            self.batch[indices],
            self.is_retraction[order[last_changes]],
            entity_count,
            predicate_count,
        )
