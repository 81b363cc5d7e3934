"""Apply conformal thresholds to get answer sets, for both answering and evaluation."""

from typing import NamedTuple

import numpy as np

from kgcover.common.arrays import BoolArray, FloatArray, IntArray
from kgcover.conformal.scores import Ranking
from kgcover.conformal.thresholds import Thresholds
from kgcover.data.queries import Queries
from kgcover.scoring.calibration import rank_block
from kgcover.scoring.logits import BlockScores
from kgcover.scoring.scorer import Scorer
from kgcover.settings import ScoreSettings


class BlockAnswerSets(NamedTuple):
    """The answer sets of a block: the candidates in `column_mask`, plus the `implied` ones.

    Attributes:
        column_mask: [queries, columns]. The columns of `block_scores` that pass a threshold.
        implied: Sorted (rows, entity ids) of the candidates whose inverse triple is known.
    """

    block_scores: BlockScores
    ranking: Ranking
    column_mask: BoolArray
    implied: tuple[IntArray, IntArray]


def build_answer_sets(
    thresholds: Thresholds, settings: ScoreSettings, scorer: Scorer, block: Queries
) -> BlockAnswerSets:
    """Score `block`, and apply the ordinary and the cold-start `thresholds`."""
    block_scores = scorer.score_block(block)
    logits = block_scores.logits
    ranking = rank_block(block, block_scores)
    column_mask = logits >= thresholds.compute_min_logits(block.relation_ids, ranking, settings)

    def find_min_logits(max_scores: FloatArray) -> FloatArray:
        return ranking.invert_softmax_score(max_scores[block.relation_ids] + thresholds.tolerance)

    anchor_scores = thresholds.cold_start_anchor_scores
    answer_scores = thresholds.cold_start_answer_scores
    if anchor_scores is not None and answer_scores is not None:
        is_cold_anchor = scorer.is_cold_start[block.anchor_ids]
        min_logits = find_min_logits(anchor_scores)
        column_mask[is_cold_anchor] |= logits[is_cold_anchor] >= min_logits[is_cold_anchor]
        if scorer.cold_start_degree:
            is_cold_answer = block_scores.to_column_mask(scorer.is_cold_start)
            column_mask |= is_cold_answer & (logits >= find_min_logits(answer_scores))
    return BlockAnswerSets(block_scores, ranking, column_mask, scorer.find_implied_answers(block))


def evaluate_answers(
    thresholds: Thresholds, settings: ScoreSettings, scorer: Scorer, block: Queries
) -> FloatArray:
    """Evaluate the true answer of each query in `block` against its answer set.

    Returns:
        [queries, 5], with the columns: covered, implied, set size, the answer's rank (0 if it is
        not a candidate), and its nonconformity score.
    """
    block_scores, ranking, column_mask, (implied_rows, implied_ids) = build_answer_sets(
        thresholds, settings, scorer, block
    )
    rows = np.arange(len(block))
    answer_index = rows, block_scores.find_columns(rows, block.answer_ids)
    is_candidate = scorer.is_candidate(block, rows, block.answer_ids)
    logits = np.where(is_candidate, block_scores.logits[answer_index], np.float32(0))[:, None]
    ranks = ranking.compute_ranks(logits)[:, 0] * is_candidate
    scores = ranking.compute_scores(logits, settings)
    is_implied = np.isin(rows, implied_rows[implied_ids == block.answer_ids[implied_rows]])
    is_covered = (column_mask[answer_index] & is_candidate) | is_implied
    implied_columns = block_scores.find_columns(implied_rows, implied_ids)
    only_implied_rows = implied_rows[~column_mask[implied_rows, implied_columns]]
    only_implied_counts = np.bincount(only_implied_rows, minlength=len(block))
    set_sizes = block_scores.compute_set_sizes(column_mask) + only_implied_counts
    return np.column_stack([is_covered, is_implied, set_sizes, ranks, scores])
