"""Selecting proposals and converting them to the JSON-compatible values that users receive."""

import numpy as np

from kgcover.common.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    count_prior_occurrences,
    hash_columns,
    is_in,
)
from kgcover.data.queries import Queries
from kgcover.data.splitting.equivalence_classes import compute_equivalence_keys
from kgcover.data.triples import Role, TripleSet
from kgcover.errors import InputError
from kgcover.inference.explanations import Explainer
from kgcover.inference.loaded_release import LoadedRelease
from kgcover.inference.responses import Proposal

MAX_PROPOSALS = 10_000
DEFAULT_MISSING_FRACTION = 0.2
# Upper bound on a proposal's probability: there are too few validation triples to support more.
MAX_PROBABILITY = 0.9


def _find_implied_triples(graph: TripleSet) -> IntArray:
    """Return the inverses of known triples that are missing from `graph`, with shape [n, 3]."""
    triples = graph.triples[graph.role != Role.RETRACTED]
    inverse_triples = [triples[:0]]
    inverse_pairs = np.vstack([graph.inverse_predicates, graph.inverse_predicates[:, ::-1]])
    for predicate_id, inverse_id in np.unique(inverse_pairs, axis=0):
        head_ids, _, tail_ids = triples[triples[:, 1] == predicate_id].T
        inverse_ids = np.full(len(head_ids), inverse_id, np.int64)
        inverse_triples.append(np.column_stack([tail_ids, inverse_ids, head_ids]))
    unique_inverses = np.unique(np.vstack(inverse_triples), axis=0)
    return unique_inverses[~is_in(hash_columns(*unique_inverses.T), hash_columns(*triples.T))]


def _is_proposable(loaded_release: LoadedRelease, triples: IntArray, implied: bool) -> BoolArray:
    """Return a mask of the `triples` that are not known, retracted, accepted or rejected.

    A retracted triple whose review decision was undone is proposable again. Unless `implied` is
    set, a triple and its inverse count as one, and only the first of them is selected.
    """
    graph = loaded_release.scorer.triple_set
    inverse_pairs = graph.inverse_predicates[:0] if implied else graph.inverse_predicates
    retracted = graph.get_triples(Role.RETRACTED)
    is_undone = is_in(
        compute_equivalence_keys(retracted, inverse_pairs),
        compute_equivalence_keys(loaded_release.triples_by_decision["undone"], inverse_pairs),
    )
    excluded_triples = [
        graph.triples[graph.role != Role.RETRACTED],
        retracted[~is_undone],
        loaded_release.triples_by_decision["accepted"],
        loaded_release.triples_by_decision["rejected"],
    ]
    excluded_keys = compute_equivalence_keys(np.vstack(excluded_triples), inverse_pairs)
    keys = compute_equivalence_keys(triples, inverse_pairs)
    return (count_prior_occurrences(keys) == 0) & ~is_in(keys, excluded_keys)


def _select_proposals(
    loaded_release: LoadedRelease,
    predicate_id: int | None,
    entity_id: int | None,
    missing_fraction: float,
    implied: bool,
) -> tuple[IntArray, FloatArray]:
    """Return the proposable triples [n, 3] and their probabilities [n], most probable first."""
    if implied:
        triples = _find_implied_triples(loaded_release.scorer.triple_set)
        if predicate_id is not None:
            triples = triples[triples[:, 1] == predicate_id]
        if entity_id is not None:
            triples = triples[(triples[:, ::2] == entity_id).any(1)]
        probabilities = np.ones(len(triples))
    else:
        ranked = loaded_release.proposer.rank_candidates(predicate_id, entity_id)
        triples = ranked.triples
        probabilities = np.minimum(
            np.exp(ranked.log_odds) * missing_fraction / (1 - missing_fraction), MAX_PROBABILITY
        )
    is_proposable = _is_proposable(loaded_release, triples, implied)
    return triples[is_proposable], probabilities[is_proposable]


def count_implied_triples(
    loaded_release: LoadedRelease, predicate_id: int | None, entity_id: int | None
) -> int:
    """Return the number of missing inverses of known triples that match the filters."""
    triples, _ = _select_proposals(
        loaded_release, predicate_id, entity_id, DEFAULT_MISSING_FRACTION, implied=True
    )
    return len(triples)


def list_proposals(
    loaded_release: LoadedRelease,
    top: int,
    predicate_filter: int | None,
    entity_filter: int | None,
    missing_fraction: float,
    implied: bool,
) -> list[Proposal]:
    """Return the `top` most probable missing triples, with explanations.

    Args:
        loaded_release: The release that scores the triples.
        top: The maximum number of proposals, from 1 to MAX_PROPOSALS.
        predicate_filter: The predicate id that each triple must have, or None.
        entity_filter: The entity id that each triple must have as head or tail, or None.
        missing_fraction: The assumed fraction of all true triples that the graph lacks.
        implied: Whether to return the missing inverses of known triples instead.
    """
    if not 1 <= top <= MAX_PROPOSALS:
        raise InputError(f"top must be from 1 to {MAX_PROPOSALS:,}, got {top}.")
    if not 0 < missing_fraction < 1:
        raise InputError(
            "missing must be a fraction strictly between 0 and 1, such as "
            f"{DEFAULT_MISSING_FRACTION}, got {missing_fraction}."
        )
    entities, predicates = loaded_release.entities, loaded_release.predicates
    if implied:
        assumption = "Every triple of these predicates has a true inverse triple."
    else:
        assumption = (
            f"The graph lacks {100 * missing_fraction:g}% of its true triples, and they are "
            "distributed like the known ones."
        )
    triples, probabilities = _select_proposals(
        loaded_release, predicate_filter, entity_filter, missing_fraction, implied
    )
    proposals = []
    for (head_id, predicate_id, tail_id), probability in zip(
        triples[:top].tolist(), probabilities.tolist(), strict=False
    ):
        if implied:
            explanation = ["its inverse triple is in the graph"]
        else:
            tail_query = Queries.from_triples(np.array([[head_id, predicate_id, tail_id]]))[:1]
            explainer = Explainer(loaded_release.scorer, tail_query, entities, predicates)
            explanation = explainer.explain_answer(tail_id)
        proposals.append(
            Proposal(
                head=entities.labels[head_id],
                predicate=predicates.labels[predicate_id],
                tail=entities.labels[tail_id],
                head_name=entities.names[head_id] or None,
                predicate_name=predicates.names[predicate_id] or None,
                tail_name=entities.names[tail_id] or None,
                chance=probability,
                assumes=assumption,
                implied=implied,
                evidence=explanation,
                release=loaded_release.name,
            )
        )
    return proposals
