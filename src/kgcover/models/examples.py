"""Training examples: one row per distinct query, with its answers as a soft label."""

from dataclasses import dataclass, replace

import numpy as np

from kgcover.common.arrays import FloatArray, IntArray, expand_ranges
from kgcover.data.queries import AnswerIndex

MAX_LABELS_PER_QUERY = 128


@dataclass(frozen=True)
class TrainingBatch:
    """The queries and sparse soft labels of one gradient step.

    `anchor_indices` and `label_indices` index `candidate_ids`, or are entity ids if it is None.

    Attributes:
        weights: [rows] The loss weight of each query. The weights sum to 1.
        label_rows: [labels] The row of each label, ascending.
        label_weights: [labels] The row's weight, divided equally among its labels.
        candidate_ids: The entities in the sampled softmax, or None for a full softmax.
        logq_correction: [candidates] -log of each candidate's probability of being sampled.
    """

    anchor_indices: IntArray
    relation_ids: IntArray
    weights: FloatArray
    label_rows: IntArray
    label_indices: IntArray
    label_weights: FloatArray
    candidate_ids: IntArray | None = None
    logq_correction: FloatArray | None = None


class TrainingExamples:
    """The distinct queries of `triples`, in both directions.

    A query's weight is the square root of its answer count, so that hubs do not dominate the loss.
    `negative_count` is the number of uniform negatives per batch, or None for a full softmax.
    """

    def __init__(
        self,
        triples: IntArray,
        entity_count: int,
        batch_size: int | None,
        negative_count: int | None,
    ) -> None:
        answer_index = AnswerIndex(triples)
        self.answer_offsets = np.flatnonzero(np.diff(answer_index.keys, prepend=-1))
        self.answer_counts = np.diff(self.answer_offsets, append=len(answer_index.keys))
        self.anchor_ids = answer_index.edges.anchor_ids[self.answer_offsets]
        self.relation_ids = answer_index.edges.relation_ids[self.answer_offsets]
        self.answer_ids = answer_index.edges.answer_ids
        self.entity_count = entity_count
        self.negative_count = negative_count
        self.batch_size = batch_size or int(np.clip(len(self) // 40, 64, 512))
        if negative_count:
            self.logq_correction = self._compute_logq_correction(negative_count)

    def _compute_logq_correction(self, negative_count: int) -> FloatArray:
        """Return [entities]: -log of each entity's probability of being a candidate in a batch."""
        label_probabilities = np.minimum(1, MAX_LABELS_PER_QUERY / self.answer_counts)
        label_probabilities = label_probabilities.repeat(self.answer_counts)
        occurrences = np.bincount(self.answer_ids, label_probabilities, self.entity_count)
        occurrences += np.bincount(self.anchor_ids, minlength=self.entity_count)
        expected_draws = occurrences * self.batch_size / len(self)
        expected_draws += negative_count / self.entity_count
        return -np.log(-np.expm1(-expected_draws)).astype(np.float32)

    def __len__(self) -> int:
        return len(self.answer_offsets)

    def sample_batch(self, rows: IntArray, rng: np.random.Generator) -> TrainingBatch:
        """Return a batch of the queries at `rows`, each with up to MAX_LABELS_PER_QUERY labels."""
        answer_counts = self.answer_counts[rows]
        anchor_ids = self.anchor_ids[rows]
        label_counts = np.minimum(answer_counts, MAX_LABELS_PER_QUERY)
        # A query's labels are a cyclic run of its answers, from a random start.
        label_rows, offsets = expand_ranges(rng.integers(answer_counts), label_counts)
        offsets %= answer_counts[label_rows]
        answer_ids = self.answer_ids[self.answer_offsets[rows][label_rows] + offsets]
        weights = np.sqrt(answer_counts, dtype=np.float32)
        weights /= weights.sum()
        batch = TrainingBatch(
            anchor_indices=anchor_ids,
            relation_ids=self.relation_ids[rows],
            weights=weights,
            label_rows=label_rows,
            label_indices=answer_ids,
            label_weights=(weights / label_counts).astype(np.float32)[label_rows],
        )
        if not self.negative_count:
            return batch
        negative_ids = rng.integers(self.entity_count, size=self.negative_count)
        sampled_ids = np.concatenate([anchor_ids, answer_ids, negative_ids])
        candidate_ids, indices = np.unique(sampled_ids, return_inverse=True)
        return replace(
            batch,
            anchor_indices=indices[: len(rows)],
            label_indices=indices[len(rows) : len(rows) + len(answer_ids)],
            candidate_ids=candidate_ids,
            logq_correction=self.logq_correction[candidate_ids],
        )
