"""Score the true answers of queries, for calibration and for evaluation."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from kgcover.common.arrays import BoolArray, FloatArray, IntArray, hash_columns
from kgcover.conformal.calibration_scores import CalibrationScores, compute_profile_ranks
from kgcover.conformal.scores import Ranking
from kgcover.data.queries import Queries
from kgcover.scoring.logits import BlockScores
from kgcover.scoring.scorer import Scorer
from kgcover.settings import ScoreSettings


def rank_block(block: Queries, block_scores: BlockScores) -> Ranking:
    """Return the ranking of `block_scores`.

    The uniform variate of APS is a hash of the query, so that a repeated query gets the same set.
    """
    return block_scores.to_ranking(hash_columns(block.anchor_ids, block.relation_ids) / 2.0**64)


class AnswerScores(NamedTuple):
    """The results of `score_answers` for one block. Each list has an item for each score setting.

    Attributes:
        ranks: [queries]. The rank of the true answer.
        candidate_counts: [queries].
        scores: [queries]. The nonconformity score of the true answer.
        profile_rows: The rows of the queries that have a profile.
        profiles: [len(profile_rows), ranks]. The scores at `compute_profile_ranks`.
    """

    ranks: IntArray
    candidate_counts: IntArray
    scores: list[FloatArray]
    profile_rows: IntArray
    profiles: list[FloatArray]


def score_answers(
    scorer: Scorer, block: Queries, settings: Sequence[ScoreSettings], needs_profile: BoolArray
) -> AnswerScores:
    """Score the true answers of `block`, with profiles for the queries in `needs_profile`."""
    block_scores = scorer.score_block(block)
    ranking = rank_block(block, block_scores)
    rows = np.arange(len(block))
    answer_columns = block_scores.find_columns(rows, block.answer_ids)
    answer_logits = block_scores.logits[rows, answer_columns][:, None]
    # A profile requires sorting the row, so the other rows are dropped first.
    profile_rows = rows[needs_profile]
    profile_ranking = ranking if needs_profile.all() else ranking.select_rows(profile_rows)
    rank_grid = compute_profile_ranks(scorer.entity_count)
    profile_logits = profile_ranking.get_logits_at_ranks(rank_grid[None])
    return AnswerScores(
        ranks=ranking.compute_ranks(answer_logits)[:, 0],
        candidate_counts=ranking.candidate_counts,
        scores=[ranking.compute_scores(answer_logits, setting)[:, 0] for setting in settings],
        profile_rows=profile_rows,
        profiles=[profile_ranking.compute_scores(profile_logits, setting) for setting in settings],
    )


def _score_block(
    settings: Sequence[ScoreSettings], with_profiles: bool, scorer: Scorer, block: Queries
) -> AnswerScores:
    return score_answers(scorer, block, settings, np.full(len(block), with_profiles))


def compute_calibration_scores(
    scorer: Scorer,
    queries: Queries,
    settings: Sequence[ScoreSettings],
    with_profiles: bool = True,
    cluster: str | None = None,
) -> list[CalibrationScores]:
    """Score `queries` in one pass, and return one `CalibrationScores` for each of `settings`.

    Every query must be answerable. Set sizes can be estimated only if `with_profiles` is True.
    """
    entity_count = scorer.entity_count
    profile_length = len(compute_profile_ranks(entity_count)) if with_profiles else 0
    ranks, candidate_counts = np.zeros((2, len(queries)), np.int64)
    results = [
        CalibrationScores(
            queries.relation_ids,
            np.zeros(len(queries)),
            ranks,
            candidate_counts,
            np.zeros((len(queries), profile_length)),
            entity_count,
        )
        for _ in settings
    ]
    score_block = partial(_score_block, settings, with_profiles)
    for rows, answers in scorer.map_query_blocks(score_block, queries, "Scoring", cluster):
        ranks[rows] = answers.ranks
        candidate_counts[rows] = answers.candidate_counts
        for index, result in enumerate(results):
            result.scores[rows] = answers.scores[index]
            if with_profiles:
                result.profiles[rows] = answers.profiles[index]
    return results
