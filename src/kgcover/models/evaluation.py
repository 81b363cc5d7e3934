"""Filtered mean reciprocal rank (MRR), the metric for early stopping."""

import numpy as np

from kgcover.common.arrays import FloatArray
from kgcover.common.parallel import map_blocks
from kgcover.data.queries import AnswerIndex, Queries
from kgcover.errors import KgcoverError
from kgcover.models.model import Model


def compute_block_size(entity_count: int) -> int:
    """Return the queries per score block: enough for a fast matmul, and about 128 MB at most."""
    return int(np.clip(2**25 // entity_count, 8, 256))


def require_finite(values: FloatArray) -> None:
    """Raise KgcoverError if `values` contains NaN or infinity."""
    if not np.isfinite(values).all():
        raise KgcoverError(
            "The model produced NaN or infinite scores, so no release was built from it. "
            "If training diverged, lower train.learning_rate."
        )


def compute_filtered_mrr(
    model: Model, queries: Queries, known_answers: AnswerIndex, entity_count: int
) -> float:
    """Return the MRR of `queries` with `known_answers` filtered out. Ties get the worst rank."""

    def compute_reciprocal_ranks(block: Queries) -> FloatArray:
        scores = model.compute_scores(block.anchor_ids, block.relation_ids)
        rows = np.arange(len(block))
        true_scores = scores[rows, block.answer_ids]
        require_finite(true_scores)
        scores[known_answers.find_answers(block)] = -np.inf
        scores[rows, block.answer_ids] = true_scores
        return 1 / np.array([np.count_nonzero(scores[row] >= true_scores[row]) for row in rows])

    block_size = compute_block_size(entity_count)
    blocks = [queries[start : start + block_size] for start in range(0, len(queries), block_size)]
    return float(np.concatenate(list(map_blocks(compute_reciprocal_ranks, blocks))).mean())
