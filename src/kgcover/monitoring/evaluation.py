"""Evaluation of new triples against a release's answer sets."""

from functools import partial

import numpy as np
import polars as pl

from kgcover.common.arrays import BoolArray, IntArray, expand_ranges, hash_columns, is_in
from kgcover.conformal.thresholds import Thresholds
from kgcover.data.queries import DIRECTIONS, Queries
from kgcover.data.splitting.equivalence_classes import EquivalenceClasses, compute_equivalence_keys
from kgcover.data.triple_log import TripleLog
from kgcover.monitoring.ledger import LEDGER_SCHEMA
from kgcover.monitoring.outcomes import ALREADY_KNOWN, ANSWERABLE, IMPLIED, UNKNOWN_PREDICATE
from kgcover.monitoring.threshold_keys import compute_threshold_keys
from kgcover.registry.loading import load_release_scorer
from kgcover.registry.manifest import ReleaseFile
from kgcover.registry.store import Release
from kgcover.scoring.answer_sets import evaluate_answers
from kgcover.scoring.scorer import ANSWERABILITY_LABELS, Scorer

# An entity in at least this fraction of a predicate's triples is expected to recur, so its misses
# are never discounted as a burst.
DOMINANT_ENTITY_FRACTION = 0.5
MIN_DOMINANT_ENTITY_TRIPLES = 10
# An outcome code is an index in this tuple.
OUTCOME_LABELS = (*ANSWERABILITY_LABELS, ALREADY_KNOWN, IMPLIED)


def _get_burst_entity_ids(scorer: Scorer, queries: Queries) -> IntArray:
    """Return each query's anchor id for burst detection, or -1 if it dominates the predicate."""
    relation_ids, relation_indices = np.unique(queries.relation_ids, return_inverse=True)
    triple_counts = np.array(
        [
            scorer.known_answers.count_relation_answers(relation_id)
            for relation_id in relation_ids.tolist()
        ]
    )
    min_counts = np.maximum(DOMINANT_ENTITY_FRACTION * triple_counts, MIN_DOMINANT_ENTITY_TRIPLES)
    is_dominant = scorer.known_answers.count_answers(queries) >= min_counts[relation_indices]
    return np.where(is_dominant, -1, queries.anchor_ids)


def _collect_incident_triples(scorer: Scorer, triples: IntArray) -> IntArray:
    """Return a superset of the release's triples that equal `triples` or their inverses.

    These are the context triples incident to a head in `triples`, and all masked or retracted ones.
    """
    layout = scorer.layout
    adjacency = layout.adjacency
    head_ids = np.unique(triples[:, 0])
    head_ids = head_ids[head_ids < scorer.entity_count]
    starts = adjacency.indptr
    head_indices, edge_indices = expand_ranges(
        starts[head_ids], starts[head_ids + 1] - starts[head_ids]
    )
    predicate_ids, is_inverse = np.divmod(adjacency.relation_ids[edge_indices], 2)
    context_triples = np.column_stack(
        [head_ids[head_indices], predicate_ids, adjacency.neighbor_ids[edge_indices]]
    )
    return np.vstack(
        [
            np.where(is_inverse[:, None], context_triples[:, ::-1], context_triples),
            layout.masked_triples,
            layout.retracted_triples,
        ]
    )


def _select_new_triples(
    classes: EquivalenceClasses, is_evaluated: BoolArray, last_snapshot_batch: int
) -> IntArray:
    """Return the indices in `classes.graph` of the triples to evaluate, in the ledger's order.

    That order is by batch, and pseudo-random within a batch.
    """
    graph = classes.graph
    is_new = ~graph.is_retracted & ~is_evaluated & (graph.batch > last_snapshot_batch)
    indices = np.flatnonzero(is_new)
    return indices[np.lexsort((hash_columns(*graph.triples[indices].T), graph.batch[indices]))]


def _measure_answer_sets(
    release: Release,
    scorer: Scorer,
    queries: Queries,
    is_answerable: BoolArray,
    cluster: str | None,
) -> tuple[IntArray, IntArray, IntArray]:
    """Return each query's coverage (0 or 1), set size and answer rank; zeros if unanswerable."""
    thresholds = Thresholds.load(release.get_verified_path(ReleaseFile.THRESHOLDS))
    measure_block = partial(evaluate_answers, thresholds, release.manifest.settings.score)
    indices = np.flatnonzero(is_answerable)
    measurements = np.zeros((len(queries), 5))
    for rows, block_measurements in scorer.map_query_blocks(
        measure_block, queries[indices], "Evaluating", cluster
    ):
        measurements[indices[rows]] = block_measurements
    covered, _, sizes, ranks = measurements[:, :4].T.astype(np.int64)
    return covered, sizes, ranks


def _add_guarantee_columns(rows: pl.DataFrame, release: Release) -> pl.DataFrame:
    """Return `rows` with the threshold key, target coverage and guarantee type of `release`."""
    settings = release.manifest.settings.calibrate
    guarantee_types = {
        relation_id: guarantee.guarantee_type
        for relation_id, guarantee in enumerate(release.guarantees)
    }
    return rows.with_columns(
        thresholds=compute_threshold_keys(release).take(rows["group"].to_numpy(), mode="clip"),
        target=pl.col("predicate").replace_strict(
            settings.targets, default=settings.target, return_dtype=pl.Float64
        ),
        guarantee=pl.col("group").replace_strict(
            guarantee_types, default="none", return_dtype=pl.String
        ),
    )


def evaluate_new_triples(
    release: Release,
    log: TripleLog,
    ledger: pl.DataFrame,
    evaluated_through: int,
    cluster: str | None,
) -> pl.DataFrame:
    """Return two ledger rows, one per direction, for each new triple that is not in `ledger`.

    The inverse of a known triple gets the outcome "implied", and is counted separately from
    coverage. Batches up to `evaluated_through` have been evaluated already.
    """
    last_snapshot_batch = release.manifest.cutoffs.last_snapshot_batch or 0
    scorer = load_release_scorer(release)
    inverse_predicates = scorer.layout.inverse_predicates
    changed_log = log.select_pairs_changed_after(max(evaluated_through, last_snapshot_batch))
    classes = EquivalenceClasses(
        log, changed_log.build_snapshot(), inverse_predicates, last_snapshot_batch, 0
    )
    is_evaluated = classes.graph.is_in(log.encode(ledger.filter(direction="tail")))
    new_indices = _select_new_triples(classes, is_evaluated, last_snapshot_batch)
    triples = classes.graph.triples[new_indices]
    queries = Queries.from_triples(triples)

    incident_triples = _collect_incident_triples(scorer, triples)
    known_keys = compute_equivalence_keys(incident_triples, inverse_predicates)
    is_known = is_in(classes.keys[new_indices], known_keys)
    is_implied = (~classes.is_representative | classes.expand_to_classes(is_evaluated))[new_indices]
    # `queries` has the tail queries of `triples`, then their head queries.
    outcome_codes = scorer.classify_answerability(queries)
    outcome_codes[np.tile(is_known, 2)] = OUTCOME_LABELS.index(ALREADY_KNOWN)
    outcome_codes[np.tile(is_implied, 2)] = OUTCOME_LABELS.index(IMPLIED)
    is_answerable = outcome_codes == OUTCOME_LABELS.index(ANSWERABLE)
    covered, sizes, ranks = _measure_answer_sets(release, scorer, queries, is_answerable, cluster)
    covered[np.tile(is_known & is_implied, 2)] = True

    embedded_entity_ids = np.flatnonzero(scorer.layout.entity_metadata.has_embedding)
    is_embedded = np.isin(triples[:, ::2], embedded_entity_ids).all(1)
    has_unknown_predicate = outcome_codes[: len(triples)] == OUTCOME_LABELS.index(UNKNOWN_PREDICATE)
    head_burst_ids, tail_burst_ids = np.split(_get_burst_entity_ids(scorer, queries), 2)
    triple_rows = log.decode(triples).with_columns(
        check=log.last_batch,
        batch=classes.graph.batch[new_indices],
        release=pl.lit(release.name),
        unseen=~is_embedded | has_unknown_predicate,
        head_suspect=head_burst_ids,
        tail_suspect=tail_burst_ids,
    )
    table = pl.concat([triple_rows, triple_rows]).with_columns(
        direction=pl.Series(DIRECTIONS).gather(queries.relation_ids % 2),
        outcome=pl.Series(OUTCOME_LABELS).gather(outcome_codes),
        covered=covered,
        size=sizes,
        rank=ranks,
        picked_since=None,
        group=queries.relation_ids,
    )
    table = _add_guarantee_columns(table, release)
    return table.select(LEDGER_SCHEMA.keys()).cast(pl.Schema(LEDGER_SCHEMA))
