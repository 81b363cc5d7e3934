"""Encoding of stored batches as integer ids. The encoding of large files is cached on disk."""

import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
import polars as pl

from kgcover.common.arrays import IntArray
from kgcover.common.cache import DiskCache
from kgcover.common.files import compute_fingerprint
from kgcover.common.numbered_files import SMALL_FILE_BYTES
from kgcover.common.records import stored_as
from kgcover.common.tensor_files import TensorRecord
from kgcover.data.batches import BatchFile, BatchStore, make_timestamp_expression

# Below this size, encoding the files again is too fast to justify the disk space of a cache.
MIN_CACHED_BYTES = 2**24
# The columns of `EncodedBatches.rows` that follow head, predicate and tail.
BATCH_COLUMN = 3
CHANGE_TYPE_COLUMN = 4


def encode_labels(labels: pl.Series, vocabulary: pl.Series) -> IntArray:
    """Return the index of each of `labels` in `vocabulary`, or -1 if it is absent."""
    id_lookup = np.arange(len(vocabulary) + 1, dtype=np.int32)
    # Building an Enum takes time linear in the vocabulary, so reduce a large vocabulary first.
    if 4 * len(labels) < len(vocabulary):
        is_needed = vocabulary.is_in(labels.implode())
        id_lookup = id_lookup[np.append(is_needed, True)]
        vocabulary = vocabulary.filter(is_needed)
    id_lookup[-1] = -1
    codes = labels.cast(pl.Enum(vocabulary), strict=False).to_physical()
    return id_lookup[codes.cast(pl.Int32).fill_null(-1).to_numpy()]


def encode_triples(
    triples: pl.DataFrame, entity_labels: pl.Series, predicate_labels: pl.Series
) -> IntArray:
    """Return the [n, 3] ids of `triples`, with -1 for a label that is not in its vocabulary."""
    entity_column = pl.concat([triples["head"], triples["tail"]])
    head, tail = np.split(encode_labels(entity_column, entity_labels), 2)
    return np.column_stack([head, encode_labels(triples["predicate"], predicate_labels), tail])


def decode_triples(
    triples: IntArray, entity_labels: pl.Series, predicate_labels: pl.Series
) -> pl.DataFrame:
    """Return the head, predicate and tail labels of the [n, 3] ids in `triples`."""
    head, predicate, tail = triples.T
    return pl.DataFrame(
        {
            "head": entity_labels.gather(head),
            "predicate": predicate_labels.gather(predicate),
            "tail": entity_labels.gather(tail),
        }
    )


def _extend_vocabulary(
    vocabulary: pl.Series, labels: pl.Series, add_ids: pl.Series
) -> tuple[pl.Series, IntArray]:
    """Append the new `labels` to `vocabulary`, leaving existing ids unchanged.

    New labels are sorted by their first add id and then by label, so ids do not depend on the
    order of rows. `add_ids` is parallel to `labels`.

    Returns:
        The extended vocabulary, and the add id that introduced each new label.
    """
    first_occurrences = pl.DataFrame({"label": labels, "add": add_ids}).group_by("label").min()
    is_new = encode_labels(first_occurrences["label"], vocabulary) < 0
    new_labels = first_occurrences.filter(is_new).sort("add", "label")
    return pl.concat([vocabulary, new_labels["label"].alias("")]), new_labels["add"].to_numpy()


def _serialize_labels(labels: pl.Series) -> IntArray:
    """Return `labels` in Arrow IPC format, as an array of bytes."""
    buffer = io.BytesIO()
    labels.to_frame("label").write_ipc(buffer)
    return np.frombuffer(buffer.getbuffer(), np.uint8)


@dataclass(frozen=True)
class _CachedEncoding(TensorRecord):
    """The cached form of EncodedBatches, with labels serialized as Arrow IPC bytes."""

    entity_labels: Annotated[IntArray, stored_as("entities")]
    predicate_labels: Annotated[IntArray, stored_as("predicates")]
    rows: Annotated[IntArray, stored_as("rows")]
    timestamps: Annotated[IntArray, stored_as("moments")]
    vocabulary_sizes: Annotated[IntArray, stored_as("adds")]


@dataclass(frozen=True)
class EncodedBatches:
    """Stored batches encoded as integer ids.

    Attributes:
        rows: [row_count, 5] head, predicate, tail, batch and ChangeType, sorted by batch.
        timestamps: [batch_count, 2] batch and timestamp.
        vocabulary_sizes: [add_count + 1, 3] add id, and the entity and predicate counts after
            that `add`. The first row is zeros, for the empty graph.
    """

    entity_labels: pl.Series
    predicate_labels: pl.Series
    rows: IntArray
    timestamps: IntArray
    vocabulary_sizes: IntArray

    @classmethod
    def create_empty(cls) -> Self:
        return cls(
            entity_labels=pl.Series(dtype=pl.String),
            predicate_labels=pl.Series(dtype=pl.String),
            rows=np.empty((0, 5), np.int32),
            timestamps=np.empty((0, 2), np.int64),
            vocabulary_sizes=np.zeros((1, 3), np.int64),
        )

    def encode_files(self, files: Sequence[BatchFile], excluded_batches: Collection[int]) -> Self:
        """Return a copy extended with the rows of `files`, except those of `excluded_batches`."""
        if not files:
            return self
        rows = pl.concat([file.read().drop("file") for file in files])
        add_ids = rows["add"].unique().sort().to_numpy()
        if excluded_batches:
            rows = rows.filter(~pl.col("batch").is_in(list(excluded_batches)))
        entity_column = pl.concat([rows["head"], rows["tail"]])
        entity_labels, entity_add_ids = _extend_vocabulary(
            self.entity_labels, entity_column, pl.concat([rows["add"]] * 2)
        )
        predicate_labels, predicate_add_ids = _extend_vocabulary(
            self.predicate_labels, rows["predicate"], rows["add"]
        )
        columns = (
            encode_triples(rows, entity_labels, predicate_labels),
            rows["batch"],
            rows["retract"],
        )
        table = np.column_stack([np.asarray(column, np.int32) for column in columns])
        timestamps = rows.unique("batch").select("batch", make_timestamp_expression()).to_numpy()
        _, entity_count, predicate_count = self.vocabulary_sizes[-1]
        entity_counts = entity_count + np.searchsorted(entity_add_ids, add_ids, "right")
        predicate_counts = predicate_count + np.searchsorted(predicate_add_ids, add_ids, "right")
        vocabulary_sizes = np.column_stack([add_ids, entity_counts, predicate_counts])
        return type(self)(
            entity_labels,
            predicate_labels,
            np.vstack([self.rows, table[np.argsort(table[:, BATCH_COLUMN], kind="stable")]]),
            np.vstack([self.timestamps, timestamps]),
            np.vstack([self.vocabulary_sizes, vocabulary_sizes]),
        )

    def to_cached(self) -> _CachedEncoding:
        labels = _serialize_labels(self.entity_labels), _serialize_labels(self.predicate_labels)
        return _CachedEncoding(*labels, self.rows, self.timestamps, self.vocabulary_sizes)

    @classmethod
    def from_cached(cls, cached: _CachedEncoding) -> Self:
        entity_labels, predicate_labels = (
            pl.read_ipc(labels.tobytes()).to_series().alias("")
            for labels in (cached.entity_labels, cached.predicate_labels)
        )
        return cls(
            entity_labels, predicate_labels, cached.rows, cached.timestamps, cached.vocabulary_sizes
        )


def encode_batches(batch_store: BatchStore, excluded_batches: Collection[int]) -> EncodedBatches:
    """Encode all batches in `batch_store` except `excluded_batches`.

    Encoding resumes from the longest cached prefix of the files whose recorded checksums and
    excluded batches are unchanged.
    """
    files = batch_store.list_batch_files()
    checksums = batch_store.read_checksums()
    file_sizes = [file.path.stat().st_size for file in files]
    if sum(file_sizes) < MIN_CACHED_BYTES or any(file.path.name not in checksums for file in files):
        return EncodedBatches.create_empty().encode_files(files, excluded_batches)

    def make_cache_key(end: int) -> str:
        digests = [checksums[file.path.name].sha256 for file in files[:end]]
        last_batch = files[end - 1].last_batch
        exclusions = sorted(batch for batch in excluded_batches if batch <= last_batch)
        return compute_fingerprint([digests, exclusions])

    cache = DiskCache(batch_store.directory.with_name(".kgcover") / "log")
    prefix_ends = [index + 1 for index, size in enumerate(file_sizes) if size >= SMALL_FILE_BYTES]
    start = 0
    encoded = EncodedBatches.create_empty()
    for end in reversed(prefix_ends):
        if cached := cache.load(make_cache_key(end), _CachedEncoding.load):
            encoded = EncodedBatches.from_cached(cached)
            start = end
            break
    if prefix_ends and sum(file_sizes[start : prefix_ends[-1]]) >= MIN_CACHED_BYTES:
        encoded = encoded.encode_files(files[start : prefix_ends[-1]], excluded_batches)
        start = prefix_ends[-1]
        cache.replace_all(make_cache_key(start), encoded.to_cached().save)
    return encoded.encode_files(files[start:], excluded_batches)
