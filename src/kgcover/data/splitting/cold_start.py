"""Detection of cold-start entities, which are too new for the ordinary thresholds to be valid."""

from dataclasses import replace

import numpy as np

from kgcover.common.arrays import IntArray, compute_group_minimum
from kgcover.data.queries import INFINITE_TIME, Queries
from kgcover.data.triples import LOW_DEGREE_LIMIT, Role, TripleSet

# An arrival time is represented in calibration if at least this fraction of the calibration triples
# have an entity that arrived then or later.
MIN_REPRESENTED_FRACTION = 0.05
SIMULATED_DEGREES = (1, 3, LOW_DEGREE_LIMIT)
# Cold starts are routine if at least this fraction of the calibration triples have a new,
# low-degree entity, and those entities have at least MIN_ROUTINE_ARRIVALS distinct arrival times.
MIN_ROUTINE_FRACTION = 0.02
MIN_ROUTINE_ARRIVALS = 10


def _are_cold_starts_routine(holdout: TripleSet, queries: Queries, arrival_times: IntArray) -> bool:
    """Return whether enough calibration `queries` have a new, low-degree anchor entity."""
    anchor_arrivals = arrival_times[queries.anchor_ids]
    arrivals = anchor_arrivals[holdout.has_low_degree_anchor(queries) & (anchor_arrivals > 0)]
    # Each triple gives two queries.
    is_frequent = 2 * len(arrivals) >= MIN_ROUTINE_FRACTION * len(queries)
    return is_frequent and len(set(arrivals)) >= MIN_ROUTINE_ARRIVALS


def mark_cold_start_entities(holdout: TripleSet, graph: TripleSet) -> tuple[TripleSet, TripleSet]:
    """Return `holdout` with `cold_start_degree` set, and `graph` with cold-start entities marked.

    `cold_start_degree` is the degree at which cold starts are simulated for calibration. It is 0 if
    cold starts are routine, because real calibration triples then represent them. Both arguments
    are returned unchanged if there are no cold-start entities.
    """
    active = graph.filter_rows(graph.role != Role.RETRACTED)
    entity_ids = active.triples[:, ::2].ravel()
    degrees = np.bincount(entity_ids, minlength=graph.entity_count)
    arrival_times = compute_group_minimum(
        entity_ids, active.time.repeat(2), graph.entity_count, INFINITE_TIME
    )
    if not arrival_times[degrees > 0].any():
        return holdout, graph
    queries = holdout.make_queries(Role.CALIBRATION)
    if _are_cold_starts_routine(holdout, queries, arrival_times):
        is_cold_start = (degrees > 0) & (degrees < LOW_DEGREE_LIMIT)
        cold_start_degree = 0
    else:
        latest_arrivals = np.maximum(
            arrival_times[queries.anchor_ids], arrival_times[queries.answer_ids]
        )
        arrival_cutoff = np.quantile(latest_arrivals, 1 - MIN_REPRESENTED_FRACTION, method="lower")
        is_new = (degrees > 0) & (arrival_times > arrival_cutoff)
        is_cold_start = is_new & ((degrees < LOW_DEGREE_LIMIT) | ~graph.get_trained_entity_mask())
        if not is_cold_start.any():
            return holdout, graph
        lower_quartile = np.quantile(degrees[is_cold_start], 0.25)
        cold_start_degree = max(degree for degree in SIMULATED_DEGREES if degree <= lower_quartile)
    marked_graph = replace(graph, is_cold_start=is_cold_start, cold_start_degree=cold_start_degree)
    return replace(holdout, cold_start_degree=cold_start_degree), marked_graph
