"""Searching for candidate triples, and scoring each by its tail query and its head query."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from kgcover.common.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    count_prior_occurrences,
    expand_ranges,
    hash_columns,
)
from kgcover.common.numerics import compute_row_logsumexp
from kgcover.common.parallel import map_blocks
from kgcover.data.queries import INFINITE_TIME, Queries
from kgcover.data.triples import Role, TripleSet
from kgcover.inference.anchor_typicality import AnchorCompatibility
from kgcover.inference.proposals.missing_answers import MissingAnswerEstimator
from kgcover.scoring.scorer import Scorer

# The forward and backward passes each score up to MAX_SCORES_PER_PASS // entity_count queries,
# clipped to QUERY_BUDGET_RANGE.
MAX_SCORES_PER_PASS = 4 * 10**8
QUERY_BUDGET_RANGE = (1000, 30_000)
# Top answers taken from each query; more if there are too few queries to reach the candidate limit.
BASE_ANSWERS_PER_QUERY = 100
MAX_CANDIDATES = 60_000
# The candidate limit of a search that is restricted to one entity.
MAX_CANDIDATES_PER_ENTITY = 2000
MIN_LOG_PROBABILITY = -16.0


class CandidateTriples(NamedTuple):
    """Candidate triples [n, 3], with features [n, 2] of their tail queries and head queries.

    The features are the answer's log-probability, the query's number of known answers, and its
    missing answer estimate.
    """

    triples: IntArray
    log_probabilities: FloatArray
    answer_counts: IntArray
    missing_estimates: FloatArray


def _compute_log_probabilities(scorer: Scorer, block: Queries) -> FloatArray:
    """Return the log-softmax of the logits of `block`, with shape [query_count, entity_count]."""
    logits = scorer.compute_logits(block)
    max_logits = np.nan_to_num(logits.max(1), neginf=0).astype(np.float64)
    logits -= compute_row_logsumexp(logits, max_logits).astype(np.float32)[:, None]
    return logits


def _find_top_answers(
    answer_count: int, scorer: Scorer, block: Queries
) -> tuple[IntArray, FloatArray]:
    """Return the ids and log-probabilities of each query's top `answer_count` answers, unsorted."""
    log_probabilities = _compute_log_probabilities(scorer, block)
    partitioned_ids = np.argpartition(log_probabilities, -answer_count, 1)
    answer_ids = partitioned_ids[:, -answer_count:].astype(np.int32)
    return answer_ids, np.take_along_axis(log_probabilities, answer_ids, 1)


def _gather_log_probabilities(
    requested: Queries, sorted_keys: IntArray, scorer: Scorer, block: Queries
) -> tuple[IntArray, FloatArray]:
    """Return the rows of `requested` whose query is in `block`, and their log-probabilities.

    `requested` is sorted by query key, and `sorted_keys` are those keys. Each log-probability is
    that of the row's answer.
    """
    starts, ends = (np.searchsorted(sorted_keys, block.keys, side) for side in ("left", "right"))
    block_rows, rows = expand_ranges(starts, ends - starts)
    return rows, _compute_log_probabilities(scorer, block)[block_rows, requested.answer_ids[rows]]


def get_held_out_mask(graph: TripleSet) -> BoolArray:
    """Return a mask of the validation triples and the masked triples that are not retracted."""
    return (graph.role == Role.VALIDATION) | (graph.is_masked & (graph.role != Role.RETRACTED))


class CandidateSearch:
    """Finds candidate triples in the graph without its held-out triples.

    Held-out triples therefore appear as candidates in the same way as missing ones.
    """

    def __init__(self, release_scorer: Scorer, cluster: str | None) -> None:
        graph = release_scorer.triple_set.filter_rows(~get_held_out_mask(release_scorer.triple_set))
        self.scorer = Scorer(
            release_scorer.model, graph, release_scorer.reranker_bundle, release_scorer.entity_types
        )
        compatibility = AnchorCompatibility(self.scorer.layout.relation_index)
        relation_count = 2 * graph.predicate_count
        self.estimator = MissingAnswerEstimator(
            graph.build_answer_index(), compatibility, relation_count
        )
        self.full_graph_estimator = MissingAnswerEstimator(
            release_scorer.triple_set.build_answer_index(), compatibility, relation_count
        )
        self.query_budget = int(
            np.clip(MAX_SCORES_PER_PASS // graph.entity_count, *QUERY_BUDGET_RANGE)
        )
        self.cluster = cluster

    def _select_queries(
        self, predicate_id: int | None, entity_id: int | None
    ) -> tuple[Queries, FloatArray]:
        """Return up to `query_budget` queries with the largest estimates, and those estimates.

        `predicate_id` and `entity_id`, if set, restrict the queries' predicate and anchor.
        """
        is_allowed: BoolArray = self.scorer.first_seen_times != INFINITE_TIME
        if entity_id is not None:
            is_allowed &= np.arange(len(is_allowed)) == entity_id
        anchor_ids = np.flatnonzero(is_allowed)
        # Rows: anchor id, directed relation id, missing answer estimate.
        selected = np.zeros((3, 0))
        relation_ids = np.flatnonzero(self.scorer.is_predicate_trained.repeat(2)).tolist()
        relation_ids = [
            relation_id for relation_id in relation_ids if predicate_id in (None, relation_id // 2)
        ]
        anchor_subset = None if entity_id is None else anchor_ids
        results = map_blocks(
            partial(self.estimator.estimate_for_relation, anchor_ids=anchor_subset), relation_ids
        )
        for relation_id, (_, estimates) in zip(relation_ids, results, strict=True):
            if entity_id is None:
                estimates = estimates[anchor_ids]
            is_budget_reached = selected.shape[1] == self.query_budget
            is_large = estimates > (selected[2].min() if is_budget_reached else 0)
            relation_row = np.full(is_large.sum(), relation_id)
            additions = [anchor_ids[is_large], relation_row, estimates[is_large]]
            selected = np.hstack([selected, additions])
            if selected.shape[1] > self.query_budget:
                # Break the many ties by a hash, so that they do not depend on predicate id order.
                jitter = 1e-3 * hash_columns(selected[0], selected[1]) / 2.0**64
                order = np.argpartition(selected[2] * (1 + jitter), -self.query_budget)
                selected = selected[:, order[-self.query_budget :]]
        return Queries.from_anchors(selected[0], selected[1]), selected[2]

    def _score_forward(
        self, queries: Queries, missing_estimates: FloatArray, max_candidates: int
    ) -> tuple[Queries, FloatArray]:
        """Return up to `max_candidates` queries with answers, and the answers' log-probabilities.

        They are in descending order of the answer's probability times the query's estimate.
        """
        answer_count = min(
            self.scorer.triple_set.entity_count,
            max(BASE_ANSWERS_PER_QUERY, max_candidates // max(1, len(missing_estimates))),
        )
        answer_ids = np.empty((len(queries), answer_count), np.int32)
        log_probabilities = np.empty(answer_ids.shape, np.float32)
        for rows, block_result in self.scorer.map_query_blocks(
            partial(_find_top_answers, answer_count), queries, "Searching", self.cluster
        ):
            answer_ids[rows], log_probabilities[rows] = block_result
        log_estimates = np.log(missing_estimates, dtype=np.float32)
        priorities = (log_probabilities + log_estimates[:, None]).ravel()
        top_indices = np.argsort(-priorities, kind="stable")[:max_candidates]
        top_indices = top_indices[priorities[top_indices] > -np.inf]
        top_queries = queries[top_indices // answer_count]
        top_queries = replace(top_queries, answer_ids=answer_ids.ravel()[top_indices])
        return top_queries, log_probabilities.ravel()[top_indices]

    def _score_backward(self, requested: Queries) -> FloatArray:
        """Return the log-probability of each answer in `requested`.

        Only the first `query_budget` distinct queries are scored. The other rows get -inf.
        """
        keys = requested.keys
        first_rows = np.flatnonzero(count_prior_occurrences(keys) == 0)[: self.query_budget]
        order = np.argsort(keys, kind="stable")
        process_block = partial(_gather_log_probabilities, requested[order], keys[order])
        log_probabilities = np.full(len(requested), -np.inf)
        unique_queries = Queries.from_anchors(
            requested.anchor_ids[first_rows], requested.relation_ids[first_rows]
        )
        for _, (rows, block_values) in self.scorer.map_query_blocks(
            process_block, unique_queries, "Scoring reverse queries", self.cluster
        ):
            log_probabilities[order[rows]] = block_values
        return log_probabilities

    def find_candidates(
        self, predicate_id: int | None = None, entity_id: int | None = None
    ) -> CandidateTriples:
        """Return the distinct candidate triples that were scored in both directions.

        `predicate_id` and `entity_id`, if set, restrict the search to triples that contain them.
        """
        max_candidates = MAX_CANDIDATES if entity_id is None else MAX_CANDIDATES_PER_ENTITY
        queries, forward = self._score_forward(
            *self._select_queries(predicate_id, entity_id), max_candidates
        )
        is_head_query = queries.relation_ids % 2 == 1
        head_ids = np.where(is_head_query, queries.answer_ids, queries.anchor_ids)
        tail_ids = np.where(is_head_query, queries.anchor_ids, queries.answer_ids)
        triples = np.column_stack([head_ids, queries.relation_ids // 2, tail_ids])
        is_first = count_prior_occurrences(hash_columns(*triples.T)) == 0
        triples = triples[is_first]
        queries = queries[is_first]
        forward = forward[is_first]
        is_head_query = is_head_query[is_first]
        backward = self._score_backward(
            Queries(queries.answer_ids, queries.relation_ids ^ 1, queries.anchor_ids, queries.time)
        )
        log_probabilities = np.where(is_head_query, [backward, forward], [forward, backward]).T
        is_scored = backward > -np.inf
        triples = triples[is_scored]
        log_probabilities = log_probabilities[is_scored]
        return CandidateTriples(
            triples,
            np.maximum(log_probabilities, MIN_LOG_PROBABILITY),
            *self.estimator.estimate_for_triples(triples),
        )

    def reestimate_on_full_graph(
        self, candidates: CandidateTriples, removed_count: int = 0
    ) -> CandidateTriples:
        """Recompute answer counts and estimates on the graph that includes the held-out triples.

        An answer that a held-out triple supplies then no longer counts as missing. Pass
        `removed_count=1` to evaluate each held-out triple as if it alone were missing.
        """
        return CandidateTriples(
            candidates.triples,
            candidates.log_probabilities,
            *self.full_graph_estimator.estimate_for_triples(candidates.triples, removed_count),
        )
