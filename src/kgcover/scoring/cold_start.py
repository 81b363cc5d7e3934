"""Calibration scores for cold-start entities, from real triples or else from simulation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from kgcover.common.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    count_prior_occurrences,
    hash_columns,
)
from kgcover.common.records import stored_as
from kgcover.common.tensor_files import TensorRecord
from kgcover.conformal.calibration_scores import CalibrationScores
from kgcover.conformal.calibrator import ConformalCalibrator
from kgcover.conformal.thresholds import Thresholds
from kgcover.data.queries import Queries
from kgcover.data.triples import Role, TripleSet
from kgcover.scoring.scorer import Scorer

# Only one fold of entities is simulated at a time, so that most of the graph is unchanged.
FOLD_COUNT = 8
MAX_QUERIES_PER_RELATION = 100
# The rules were mined with a simulated entity's removed triples, which makes its scores slightly
# optimistic. To compensate, `calibrate.confidence` is raised to at least this value.
MIN_CONFIDENCE = 0.75


@dataclass(frozen=True)
class ColdStartScores(TensorRecord):
    """Scores of held-out queries that involve a real or a simulated cold-start entity.

    The fields are parallel arrays over queries, or all None if there are no such scores.
    `is_cold_anchor` is True where that entity is the anchor, and False where it is the answer.
    """

    relation_ids: Annotated[IntArray | None, stored_as("newcomer_group")] = None
    scores: Annotated[FloatArray | None, stored_as("newcomer_score")] = None
    is_cold_anchor: Annotated[BoolArray | None, stored_as("newcomer_anchor")] = None

    def extend_thresholds(
        self, thresholds: Thresholds, calibrator: ConformalCalibrator
    ) -> Thresholds:
        """Return `thresholds` plus per-relation thresholds for cold-start anchors and answers.

        If every score is of a cold-start anchor, as with real triples, the answer thresholds are
        -inf, so that only the ordinary thresholds apply to cold-start answers.
        """
        relation_ids = self.relation_ids
        scores = self.scores
        is_cold_anchor = self.is_cold_anchor
        if relation_ids is None or scores is None or is_cold_anchor is None:
            return thresholds
        calibration_scores = CalibrationScores.from_scores(relation_ids, scores)
        has_only_anchors = is_cold_anchor.all()
        settings = calibrator.settings.copy_with(
            method="default", rank_cap=False, by_direction=True
        )
        if not has_only_anchors:
            settings = settings.copy_with(confidence=max(settings.confidence or 0, MIN_CONFIDENCE))
        change_points = calibrator.change_points[:: 2 // calibrator.groups_per_stratum]
        cold_start_calibrator = ConformalCalibrator(
            settings,
            calibrator.predicate_vectors,
            calibrator.target_coverages,
            calibration_scores,
            change_points,
        )

        def compute_max_scores(row_mask: BoolArray) -> FloatArray:
            return cold_start_calibrator.calibrate(calibration_scores[row_mask]).max_scores

        if has_only_anchors:
            answer_thresholds = np.full_like(thresholds.max_scores, -np.inf)
        else:
            answer_thresholds = compute_max_scores(~is_cold_anchor)
        return replace(
            thresholds,
            cold_start_anchor_scores=compute_max_scores(is_cold_anchor),
            cold_start_answer_scores=answer_thresholds,
        )


def simulate_cold_start(triple_set: TripleSet, is_selected: BoolArray, degree: int) -> TripleSet:
    """Return the graph in which the selected entities are cold-start entities.

    Each entity in `is_selected` [entities] retains only its first `degree` context triples, and any
    that another selected entity retains.
    """
    rows = np.flatnonzero(~triple_set.is_masked & (triple_set.role != Role.RETRACTED))
    rows = rows[is_selected[triple_set.triples[rows, ::2]].any(1)]
    rows = rows[np.lexsort((hash_columns(*triple_set.triples[rows].T), triple_set.time[rows]))]
    endpoint_ids = triple_set.triples[rows, ::2].ravel()
    is_retained = ~(is_selected[triple_set.triples[:, 0]] | is_selected[triple_set.triples[:, 2]])
    is_within_degree = is_selected[endpoint_ids] & (count_prior_occurrences(endpoint_ids) < degree)
    is_retained[rows.repeat(2)[is_within_degree]] = True
    return replace(triple_set.filter_rows(is_retained), is_cold_start=is_selected)


def _select_simulation_queries(triple_set: TripleSet) -> Queries:
    """Return up to MAX_QUERIES_PER_RELATION held-out queries of each relation.

    They are the oldest, so that new triples change neither the selection nor its scores.
    """
    held_out = triple_set.filter_rows(np.isin(triple_set.role, (Role.CALIBRATION, Role.TEST)))
    queries = Queries.from_triples(held_out.triples, held_out.visible_until)
    tie_breakers = hash_columns(queries.anchor_ids, queries.answer_ids)
    queries = queries[np.lexsort((tie_breakers, np.tile(held_out.time, 2)))]
    return queries[count_prior_occurrences(queries.relation_ids) < MAX_QUERIES_PER_RELATION]


def _make_simulated_scorer(scorer: Scorer, is_selected: BoolArray, degree: int) -> Scorer:
    """Return a scorer of the graph that `simulate_cold_start` derives from that of `scorer`."""
    graph = simulate_cold_start(scorer.triple_set, is_selected, degree)
    simulated = Scorer(scorer.model, graph, scorer.reranker_bundle, scorer.entity_types)
    # The model was still trained on the removed triples, so keep the original masks.
    simulated.has_embedding = scorer.has_embedding & ~is_selected
    simulated.is_predicate_trained = scorer.is_predicate_trained
    return simulated


def compute_cold_start_scores(
    scorer: Scorer,
    queries: Queries,
    scores: FloatArray,
    compute_scores: Callable[[Scorer, Queries], CalibrationScores],
) -> ColdStartScores:
    """Return the calibration scores for the cold-start thresholds.

    If `cold_start_degree` is 0, new entities arrive routinely, and the result is the subset of the
    calibration `queries` and their `scores` that has low-degree anchors. If it is positive, each
    fold of entities is simulated as cold-start in turn, and scored with `compute_scores`.
    """
    triple_set = scorer.triple_set
    if triple_set.cold_start_degree is None or not scorer.reranker_bundle:
        return ColdStartScores()
    if not triple_set.cold_start_degree:
        is_low_degree = triple_set.has_low_degree_anchor(queries)
        return ColdStartScores(
            queries.relation_ids[is_low_degree], scores[is_low_degree], is_low_degree[is_low_degree]
        )
    queries = _select_simulation_queries(triple_set)
    fold_ids = hash_columns(np.arange(triple_set.entity_count)) % np.uint64(FOLD_COUNT)
    fold_results = []
    for fold in range(FOLD_COUNT):
        is_selected = fold_ids == fold
        fold_scorer = _make_simulated_scorer(scorer, is_selected, triple_set.cold_start_degree)
        fold_queries = queries[is_selected[queries.anchor_ids] != is_selected[queries.answer_ids]]
        fold_queries = fold_scorer.select_answerable(fold_queries)
        fold_scores = compute_scores(fold_scorer, fold_queries)
        fold_results.append(
            (fold_queries.relation_ids, fold_scores.scores, is_selected[fold_queries.anchor_ids])
        )
    return ColdStartScores(*map(np.concatenate, zip(*fold_results, strict=True)))
