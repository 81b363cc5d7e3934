"""Detection of graph changes large enough to shift the calibration scores."""

import numpy as np

from kgcover.common.arrays import IntArray
from kgcover.data.splitting.cutoffs import Cutoffs
from kgcover.data.triple_log import TripleLog

# Fractions of the triples of the whole graph, or of any one predicate.
GRAPH_RETRACTION_THRESHOLD = 0.01
PREDICATE_RETRACTION_THRESHOLD = 0.05
GRAPH_GROWTH_THRESHOLD = 0.1
PREDICATE_GROWTH_THRESHOLD = 0.5
# A predicate's threshold applies only from this many changed triples.
MIN_CHANGED_TRIPLES_PER_PREDICATE = 20


def _exceeds_threshold(
    changed_counts: IntArray,
    baseline_counts: IntArray,
    graph_threshold: float,
    predicate_threshold: float,
) -> bool:
    """Return whether the per-predicate `changed_counts` reach a fraction of `baseline_counts`."""
    if changed_counts.sum() >= graph_threshold * baseline_counts.sum():
        return True
    limits = np.maximum(predicate_threshold * baseline_counts, MIN_CHANGED_TRIPLES_PER_PREDICATE)
    return bool(((changed_counts >= limits) & (baseline_counts > 0)).any())


def has_context_changed(log: TripleLog, cutoffs: Cutoffs, has_random_holdout: bool) -> bool:
    """Return whether enough triples were retracted or added to require rescoring.

    Growth counts only with `has_random_holdout`: a triple held out by time is scored with earlier
    triples only, so later additions cannot change its score.
    """

    def count_by_predicate(triples: IntArray) -> IntArray:
        return np.bincount(triples[:, 1], minlength=len(log.predicate_labels))

    graph = log.build_snapshot()
    in_baseline = graph.batch <= max(cutoffs.rescoring_batch, cutoffs.last_snapshot_batch or 0)
    baseline_counts = count_by_predicate(graph.triples[in_baseline])
    is_new_retraction = log.is_retraction & (log.batch > cutoffs.last_scored_batch)
    retracted_counts = count_by_predicate(log.triples[is_new_retraction])
    if _exceeds_threshold(
        retracted_counts,
        baseline_counts,
        GRAPH_RETRACTION_THRESHOLD,
        PREDICATE_RETRACTION_THRESHOLD,
    ):
        return True
    added_counts = count_by_predicate(graph.triples[~in_baseline & ~graph.is_retracted])
    return has_random_holdout and _exceeds_threshold(
        added_counts, baseline_counts, GRAPH_GROWTH_THRESHOLD, PREDICATE_GROWTH_THRESHOLD
    )
