"""Estimating the number of missing answers of each query.

A softmax over candidates gives the probability of each answer, given that one is missing. It does
not give the probability that an answer is missing at all.
"""

import numpy as np

from kgcover.common.arrays import FloatArray, IntArray, split_indices_by_group
from kgcover.common.parallel import map_blocks
from kgcover.data.queries import AnswerIndex
from kgcover.inference.anchor_typicality import AnchorCompatibility

# Shrinks Robbins' estimate toward the query's own answer count, with the weight of this many
# additional queries.
SMOOTHING_PSEUDOCOUNT = 3
# Upper bound on the estimate for a query with no known answer.
MAX_UNANSWERED_ESTIMATE = 3.0
# Added to every estimate, so that its logarithm is finite.
BASELINE_ESTIMATE = 1e-4


class MissingAnswerEstimator:
    """Estimates missing answers per query up to a common factor, assuming random missingness."""

    def __init__(
        self, known_answers: AnswerIndex, compatibility: AnchorCompatibility, relation_count: int
    ) -> None:
        self.anchor_ids = known_answers.edges.anchor_ids
        self.compatibility = compatibility
        self.rows_by_relation = split_indices_by_group(
            known_answers.edges.relation_ids, relation_count
        )
        self._weight_totals: dict[int, float] = {}

    def estimate_for_relation(
        self, relation_id: int, removed_count: int = 0, anchor_ids: IntArray | None = None
    ) -> tuple[IntArray, FloatArray]:
        """Return the known answer count and the missing answer estimate of each anchor.

        By Robbins' estimator, the queries with k known answers together miss a number of answers
        proportional to the known answers of the queries with k + 1. So a second birthplace is never
        expected, and a first one often is.

        Args:
            relation_id: The directed relation of the queries.
            removed_count: Evaluate each query as if it alone had this many fewer known answers.
            anchor_ids: The anchors of the queries; None for all entities.
        """
        answer_counts = np.bincount(
            self.anchor_ids[self.rows_by_relation[relation_id]],
            minlength=self.compatibility.entity_count,
        )
        query_counts = np.bincount(answer_counts, minlength=answer_counts.max() + 2)
        k = np.arange(len(query_counts) - 1)
        smoothed_totals = (k + 1) * query_counts[1:] + SMOOTHING_PSEUDOCOUNT * k
        estimate_by_count = smoothed_totals / (query_counts[:-1] + SMOOTHING_PSEUDOCOUNT)
        if anchor_ids is None or relation_id not in self._weight_totals:
            weights = self._compute_weights(relation_id, np.arange(len(answer_counts)))
            self._weight_totals[relation_id] = weights @ (answer_counts == 0) + 1e-9
        if anchor_ids is not None:
            weights = self._compute_weights(relation_id, anchor_ids)
            answer_counts = answer_counts[anchor_ids]
        unanswered_estimates = np.minimum(
            (query_counts[1] + 0.1) / self._weight_totals[relation_id] * weights,
            MAX_UNANSWERED_ESTIMATE,
        )
        answer_counts = np.maximum(answer_counts - removed_count, 0)
        estimates = np.where(
            answer_counts > 0, estimate_by_count[answer_counts], unanswered_estimates
        )
        return answer_counts, estimates + BASELINE_ESTIMATE

    def _compute_weights(self, relation_id: int, anchor_ids: IntArray) -> FloatArray:
        """Return the weights that distribute the estimate among anchors with no known answer.

        The fourth power gives nearly all the weight to the most compatible anchors.
        """
        scores = self.compatibility.compute_scores(relation_id, anchor_ids)
        return np.square(np.square(scores)) + 1e-9

    def estimate_for_triples(
        self, triples: IntArray, removed_count: int = 0
    ) -> tuple[IntArray, FloatArray]:
        """Apply `estimate_for_relation` to the tail query and head query of each of `triples`.

        Both returned arrays have shape [n, 2].
        """
        answer_counts = np.zeros((len(triples), 2), np.int64)
        estimates = np.zeros((len(triples), 2))

        def fill_relation(relation_id: int) -> None:
            predicate_id, direction = divmod(relation_id, 2)
            rows = triples[:, 1] == predicate_id
            answer_counts[rows, direction], estimates[rows, direction] = self.estimate_for_relation(
                relation_id, removed_count, triples[rows, 2 * direction]
            )

        relation_ids = (2 * np.unique(triples[:, 1])[:, None] + (0, 1)).ravel()
        list(map_blocks(fill_relation, relation_ids.tolist()))
        return answer_counts, estimates
