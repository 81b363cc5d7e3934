"""Equivalence classes of triples, and the order in which triples are held out.

One order serves both temporal and static graphs: newest first, with ties broken by a hash of the
triple's equivalence class. All triples of a snapshot have the same time, so its split is random.
"""

from functools import cached_property

import numpy as np
import polars as pl

from kgcover.common.arrays import (
    BoolArray,
    HashArray,
    IntArray,
    compute_group_minimum,
    hash_columns,
    lexsort_integers,
)
from kgcover.data.batches import NO_TIMESTAMP
from kgcover.data.queries import INFINITE_TIME
from kgcover.data.triple_log import GraphSnapshot, TripleLog

MIN_INVERSE_FRACTION = 0.5
MIN_INVERSE_TRIPLES = 4


def detect_inverse_predicates(triples: IntArray) -> IntArray:
    """Return the pairs [k, 2] of predicate ids that are inverses of each other in `triples` [n, 3].

    Two predicates are inverses if at least MIN_INVERSE_FRACTION of the triples of each, and at
    least MIN_INVERSE_TRIPLES, occur reversed in the other. Self-loops never count as reversed.
    """
    table = pl.DataFrame(triples, ["head", "predicate", "tail"], orient="row")
    table = table.filter(pl.col("head") != pl.col("tail"))
    pairs = (
        table.lazy()
        .join(table.lazy(), left_on=["head", "tail"], right_on=["tail", "head"])
        .filter(pl.col("predicate") <= pl.col("predicate_right"))
        .group_by("predicate", "predicate_right")
        .len()
        .sort("predicate", "predicate_right")
        .collect()
        .to_numpy()
        .astype(np.int32)
    )
    predicate_pairs = pairs[:, :2]
    reversed_counts = pairs[:, 2]
    max_triple_counts = np.bincount(triples[:, 1])[predicate_pairs].max(1)
    min_counts = np.maximum(MIN_INVERSE_TRIPLES, MIN_INVERSE_FRACTION * max_triple_counts)
    return predicate_pairs[reversed_counts >= min_counts]


def compute_equivalence_keys(triples: IntArray, inverse_predicates: IntArray) -> HashArray:
    """Return a 64-bit hash of each triple that it shares only with its inverse triples."""
    head_ids, predicate_ids, tail_ids = triples.T
    max_predicate_id = max(predicate_ids.max(initial=0), inverse_predicates.max(initial=0))
    # Merge inverse predicates into connected components, each labelled by its smallest id.
    component_ids = np.arange(max_predicate_id + 1)
    for pair in inverse_predicates:
        pair_components = component_ids[pair]
        component_ids[np.isin(component_ids, pair_components)] = pair_components.min()
    is_reversed = np.isin(predicate_ids, inverse_predicates) & (head_ids > tail_ids)
    return hash_columns(
        component_ids[predicate_ids],
        np.where(is_reversed, tail_ids, head_ids),
        np.where(is_reversed, head_ids, tail_ids),
    )


# An extension has at least this fraction of the graph's triples.
MIN_EXTENSION_FRACTION = 0.02
# At least this fraction of an extension's triples have a new entity or predicate.
MIN_EXTENSION_NOVELTY = 0.9


def _compute_batch_times(log: TripleLog, last_snapshot_batch: int) -> IntArray:
    """Return the time of each batch. After `last_snapshot_batch`, it is the batch number."""
    batch_times = np.arange(log.last_batch + 1, dtype=np.int32)
    snapshot_end = last_snapshot_batch + 1
    # Up to `last_snapshot_batch`, time is the rank of the date, whatever the order of files.
    timestamps = [log.timestamps.get(batch, NO_TIMESTAMP) for batch in range(snapshot_end)]
    batch_times[:snapshot_end] = np.unique(timestamps, return_inverse=True)[1]
    # If most triples have no date or the same date, as in an export, all get time 0.
    snapshot_row_count = np.searchsorted(log.batch, last_snapshot_batch, "right")
    row_counts = np.bincount(batch_times[log.batch[:snapshot_row_count]])
    if 2 * row_counts.max(initial=0) > row_counts.sum():
        batch_times[:snapshot_end] = 0
    return batch_times


class EquivalenceClasses:
    """A graph's triples, each in one equivalence class with its inverse triples.

    An *extension* is a large addition in which nearly every triple has a new entity or predicate.
    Earlier triples are uninformative about these, so they are held out at random, like a
    snapshot's. An extension is identified by the `prior_times` value of its triples. If
    `extensions` is None, they are detected in `graph`.

    Attributes:
        keys: [triples] The hash of each triple's class.
        class_ids: [triples] The index of each triple's class, below `class_count`.
        times: [triples] Each triple's position in history, or 0 if it has none.
        prior_times: [triples] The latest time visible to a query made from the triple.
        class_times: [triples] The earliest time in each triple's class.
        shuffle_keys: [triples] A seeded hash of `keys`, which breaks ties in time.
    """

    def __init__(
        self,
        log: TripleLog,
        graph: GraphSnapshot,
        inverse_predicates: IntArray,
        last_snapshot_batch: int,
        seed: int,
        extensions: IntArray | None = None,
    ) -> None:
        self.graph = graph
        self.predicate_ids = graph.triples[:, 1]
        self.keys = compute_equivalence_keys(graph.triples, inverse_predicates)
        unique_keys, self.class_ids = np.unique(self.keys, return_inverse=True)
        self.class_count = len(unique_keys)
        self.times = _compute_batch_times(log, last_snapshot_batch)[graph.batch]
        # After the snapshot, a query sees only the triples that preceded its `add`.
        is_after_snapshot = graph.batch > last_snapshot_batch
        self.prior_times = np.where(is_after_snapshot, log.add_ids[graph.batch], self.times) - 1
        first_times = compute_group_minimum(
            self.class_ids, self.times, self.class_count, INFINITE_TIME
        )
        self.class_times = first_times[self.class_ids]
        self.shuffle_keys = hash_columns(self.keys, seed)
        self._fixed_extensions = extensions

    def _has_known_ids(self, ids: IntArray, id_count: int) -> BoolArray:
        """Return whether each triple's `ids` [triples, k] all occur in the graph before it."""
        is_active = ~self.graph.is_retracted
        first_times = compute_group_minimum(
            ids[is_active].ravel(),
            self.times[is_active].repeat(ids.shape[1]),
            id_count,
            INFINITE_TIME,
        )
        return first_times[ids].max(1) <= self.prior_times

    @cached_property
    def _has_known_entities(self) -> BoolArray:
        return self._has_known_ids(self.graph.triples[:, ::2], self.graph.entity_count)

    @cached_property
    def extension_times(self) -> IntArray:
        """The `prior_times` value of each extension, ascending."""
        if self._fixed_extensions is not None:
            return self._fixed_extensions
        # The earliest triples are necessarily novel, so they are not an extension.
        is_later = (self.times > self.times.min(initial=INFINITE_TIME)) & ~self.graph.is_retracted
        has_known_predicate = self._has_known_ids(
            self.predicate_ids[:, None], self.graph.predicate_count
        )
        is_known = self._has_known_entities & has_known_predicate
        arrivals, arrival_indices, sizes = np.unique(
            self.prior_times[is_later], return_inverse=True, return_counts=True
        )
        novel_counts = np.bincount(arrival_indices, ~is_known[is_later])
        is_novel = novel_counts >= MIN_EXTENSION_NOVELTY * sizes
        # An addition stops being an extension once more ordinary triples have followed it than it
        # contains, because those are then more representative.
        later_ordinary_counts = np.cumsum((sizes * ~is_novel)[::-1])[::-1]
        min_sizes = np.maximum(MIN_EXTENSION_FRACTION * len(self.times), later_ordinary_counts)
        return arrivals[is_novel & (sizes >= min_sizes)]

    @cached_property
    def in_extension(self) -> BoolArray:
        """A mask of the triples that belong to an extension."""
        return np.isin(self.prior_times, self.extension_times) & (self.times > 0)

    @cached_property
    def is_random_split(self) -> BoolArray:
        """A mask of the triples that are split at random rather than by time."""
        return (self.class_times == 0) | (self.in_extension & (self.times == self.class_times))

    def expand_to_classes(self, mask: BoolArray) -> BoolArray:
        """Return `mask` extended to every triple in the class of a selected triple."""
        return (np.bincount(self.class_ids[mask], minlength=self.class_count) > 0)[self.class_ids]

    @cached_property
    def is_representative(self) -> BoolArray:
        """A mask of one unretracted triple per class and predicate, at the class's earliest time.

        The other triples of the class are redundant.
        """
        selected = ~self.graph.is_retracted & (self.times == self.class_times)
        shared_rows = np.flatnonzero(selected & (np.bincount(self.class_ids)[self.class_ids] > 1))
        sort_keys = hash_columns(self.shuffle_keys[shared_rows], self.graph.triples[shared_rows, 0])
        shared_rows = shared_rows[np.argsort(sort_keys)]
        group_keys = hash_columns(self.class_ids[shared_rows], self.predicate_ids[shared_rows])
        _, first_indices = np.unique(group_keys, return_index=True)
        selected[np.delete(shared_rows, first_indices)] = False
        return selected

    @cached_property
    def is_answerable(self) -> BoolArray:
        """A mask of the triples whose entities are both known without the triple's own class."""
        is_active = ~self.graph.is_retracted
        entity_count = self.graph.entity_count
        entity_pairs = self.graph.triples[:, ::2]
        entity_ids = entity_pairs[is_active].ravel()
        class_ids = self.class_ids[is_active].repeat(2)
        min_class_ids = compute_group_minimum(entity_ids, class_ids, entity_count, INFINITE_TIME)
        max_class_ids = -compute_group_minimum(entity_ids, -class_ids, entity_count, 0)
        has_multiple_classes = min_class_ids < max_class_ids
        return np.where(
            (self.times == 0) | self.in_extension,
            has_multiple_classes[entity_pairs].all(1),
            self._has_known_entities,
        )

    @cached_property
    def _holdout_order(self) -> IntArray:
        """Triple indices sorted by predicate, then newest first, then by `shuffle_keys`."""
        ages = self.times.max(initial=0) - self.times
        order = np.argsort(self.shuffle_keys, kind="stable")
        return order[lexsort_integers(ages[order], self.predicate_ids[order])]

    def select_newest(self, eligible: BoolArray, quotas: IntArray) -> BoolArray:
        """Return a mask of the newest `quotas[p]` triples of each predicate p among `eligible`."""
        rows = self._holdout_order[eligible[self._holdout_order]]
        predicate_ids = self.predicate_ids[rows]
        offsets = np.arange(len(rows)) - np.searchsorted(predicate_ids, predicate_ids)
        selected = np.zeros(len(eligible), bool)
        selected[rows[offsets < quotas[predicate_ids]]] = True
        return selected

    def count_triples_by_predicate(self, mask: BoolArray) -> IntArray:
        """Return the number of triples in `mask` for each predicate."""
        return np.bincount(self.predicate_ids[mask], minlength=self.graph.predicate_count)
