"""The logits of a block of queries, with the mapping between columns and entities."""

from dataclasses import dataclass

import numpy as np

from kgcover.common.arrays import BoolArray, FloatArray, IntArray, find_sorted_indices
from kgcover.conformal.scores import CountedRanking, Ranking


@dataclass(frozen=True)
class BlockScores:
    """Dense `logits` [queries, entities], with -inf for non-candidates. Column j is entity j."""

    logits: FloatArray

    def to_ranking(self, noise: FloatArray) -> Ranking:
        """Return the ranking of the logits. `noise` [queries] is the uniform variate of APS."""
        return Ranking(self.logits, noise)

    def find_columns(self, rows: IntArray, entity_ids: IntArray) -> IntArray:
        """Return the column of each candidate entity_ids[i] in the row rows[i]."""
        return entity_ids

    def to_column_mask(self, entity_mask: BoolArray) -> BoolArray:
        """Convert `entity_mask` [entities] to a mask that broadcasts to [queries, columns]."""
        return entity_mask

    def compute_set_sizes(self, column_mask: BoolArray) -> IntArray:
        """Return the number of candidates in each row of `column_mask` [queries, columns]."""
        return np.array([np.count_nonzero(row) for row in column_mask], np.int64)

    def find_members(self, row: int, column_mask: BoolArray) -> tuple[IntArray, IntArray]:
        """Return the sorted entity ids in `column_mask` [columns] of `row`, and their columns.

        If a column represents an IVF cell, the ids may include non-candidates.
        """
        columns = np.flatnonzero(column_mask)
        return columns, columns


@dataclass(frozen=True)
class IvfBlockScores(BlockScores):
    """Logits with one column for each IVF cell, followed by one for each retrieved entity.

    Either all members of a cell are cold-start entities, or none is.

    Attributes:
        candidate_counts: [queries, columns]. The number of candidates that a column represents.
        retrieved_ids: [queries, max_retrieved]. The entity of each column after the cells, where
            that column's count is 1.
        cell_ids: [entities]. The cell of each entity.
        first_member_ids: [cells]. One representative member of each cell.
    """

    candidate_counts: IntArray
    retrieved_ids: IntArray
    cell_ids: IntArray
    first_member_ids: IntArray

    def _get_retrieved_ids(self, row: int) -> IntArray:
        cell_count = len(self.first_member_ids)
        return self.retrieved_ids[row, self.candidate_counts[row, cell_count:] > 0]

    def to_ranking(self, noise: FloatArray) -> Ranking:
        return CountedRanking(self.logits, self.candidate_counts, noise)

    def find_columns(self, rows: IntArray, entity_ids: IntArray) -> IntArray:
        cell_count = len(self.first_member_ids)
        columns = self.cell_ids[entity_ids].astype(np.int64)
        for row in np.unique(rows):
            pair_indices = np.flatnonzero(rows == row)
            retrieved_ids = self._get_retrieved_ids(row)
            order = np.argsort(retrieved_ids)
            indices = find_sorted_indices(entity_ids[pair_indices], retrieved_ids[order])
            columns[pair_indices[indices >= 0]] = cell_count + order[indices[indices >= 0]]
        return columns

    def to_dense_logits(self) -> FloatArray:
        """Return logits [queries, entities]. Non-candidates get their cell's logit, not -inf."""
        cell_count = len(self.first_member_ids)
        logits = self.logits.take(self.cell_ids, 1)
        rows, indices = np.nonzero(self.candidate_counts[:, cell_count:])
        logits[rows, self.retrieved_ids[rows, indices]] = self.logits[rows, cell_count + indices]
        return logits

    def to_column_mask(self, entity_mask: BoolArray) -> BoolArray:
        cell_mask = np.tile(entity_mask[self.first_member_ids], (len(self.retrieved_ids), 1))
        return np.hstack([cell_mask, entity_mask[self.retrieved_ids]])

    def compute_set_sizes(self, column_mask: BoolArray) -> IntArray:
        return (self.candidate_counts * column_mask).sum(1)

    def find_members(self, row: int, column_mask: BoolArray) -> tuple[IntArray, IntArray]:
        cell_count = len(self.first_member_ids)
        retrieved_ids = self._get_retrieved_ids(row).astype(np.int64)
        if column_mask[:cell_count].any():
            columns = self.cell_ids.astype(np.int64)
            columns[retrieved_ids] = cell_count + np.arange(len(retrieved_ids))
            entity_ids = np.flatnonzero(column_mask[columns])
            return entity_ids, columns[entity_ids]
        indices = np.flatnonzero(column_mask[cell_count:])
        indices = indices[np.argsort(retrieved_ids[indices])]
        return retrieved_ids[indices], cell_count + indices
