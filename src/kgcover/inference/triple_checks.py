"""Checking a triple: its membership in the answer sets of its two queries, and its p-value."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from kgcover.common.arrays import FloatArray
from kgcover.data.queries import DIRECTIONS, AnswerIndex, Queries
from kgcover.errors import InputError
from kgcover.inference.explanations import Explainer
from kgcover.inference.loaded_release import LoadedRelease
from kgcover.inference.responses import DirectionCheck, Finding, TripleCheck, get_guarantee_type
from kgcover.scoring.answer_sets import evaluate_answers
from kgcover.scoring.graph_layout import KnownAnswers

LabeledTriple = tuple[str, str, str]
TRIPLES_PER_CHUNK = 20_000


class AnswerEvaluation(NamedTuple):
    """One row of the result of `evaluate_answers`. The first two fields are 0 or 1.

    `rank` is 0 if the answer is not a candidate, and `score` is its nonconformity score.
    """

    in_set: float
    is_implied: float
    set_size: float
    rank: float
    score: float


def _check_direction(
    loaded_release: LoadedRelease, query: Queries, evaluation: AnswerEvaluation
) -> DirectionCheck:
    """Return the check of one query, given the `evaluation` of its answer."""
    in_set, is_implied, set_size, rank, score = evaluation
    anchor_id, relation_id, answer_id = (
        int(ids[0]) for ids in (query.anchor_ids, query.relation_ids, query.answer_ids)
    )
    p_value = None
    if is_implied:
        rank = 1
        p_value = 1.0
    elif rank and loaded_release.p_value_calculator:
        is_cold_start = loaded_release.scorer.is_cold_start
        is_cold_start_answer = bool(
            is_cold_start[answer_id] and loaded_release.scorer.cold_start_degree
        )
        p_value = loaded_release.p_value_calculator.compute_p_value(
            relation_id, score, int(rank), bool(is_cold_start[anchor_id]), is_cold_start_answer
        )
    warning = loaded_release.get_warning(anchor_id, relation_id)
    direction_check = DirectionCheck(
        in_set=bool(in_set),
        rank=int(rank) or None,
        p_value=p_value,
        size=int(set_size),
        target=loaded_release.guarantees[relation_id].target_coverage,
        guarantee=get_guarantee_type(warning),
    )
    if warning:
        direction_check["caution"] = warning
    return direction_check


def _classify_triple(
    direction_checks: dict[str, DirectionCheck], p_value: float | None
) -> tuple[Finding, str]:
    """Return a triple's finding, and a sentence that describes it."""
    covered_directions = [
        direction for direction, check in direction_checks.items() if check["in_set"]
    ]
    for direction, check in direction_checks.items():
        if check["rank"] is None:
            meaning = f"This predicate does not allow the entity type of its {direction}."
            return "implausible", meaning
    percent = math.ceil(100 * (p_value or 1))
    clause = f"; at most {percent}% of true triples score this poorly" if percent < 100 else ""
    if len(covered_directions) == len(direction_checks):
        return "plausible", f"It is in both answer sets, which does not prove it true{clause}."
    if covered_directions:
        (direction,) = covered_directions
        return "doubtful", f"It is only in the {direction} answer set, so verify it{clause}."
    return "implausible", f"It is in neither answer set, so it is false or atypical{clause}."


def _make_empty_check(loaded_release: LoadedRelease, triple: LabeledTriple) -> TripleCheck:
    """Return a check of `triple` that has no finding yet."""
    head, predicate, tail = triple
    return TripleCheck(
        head=head,
        predicate=predicate,
        tail=tail,
        finding=None,
        known=False,
        p_value=None,
        directions={},
        meaning="",
        release=loaded_release.name,
    )


def _check_triple(
    loaded_release: LoadedRelease,
    query_pair: Queries,
    evaluations: list[AnswerEvaluation],
    explain: bool,
) -> TripleCheck:
    """Check the triple whose tail query and head query are `query_pair`.

    `evaluations` has an item for each query. The triple's p-value is twice the smaller of the two
    queries' p-values, which is valid by the Bonferroni inequality.
    """
    head_id = int(query_pair.anchor_ids[0])
    predicate_id = int(query_pair.relation_ids[0]) // 2
    tail_id = int(query_pair.answer_ids[0])
    labels = loaded_release.entities.labels
    triple_check = _make_empty_check(
        loaded_release,
        (labels[head_id], loaded_release.predicates.labels[predicate_id], labels[tail_id]),
    )

    def contains_triple(index: AnswerIndex | KnownAnswers) -> bool:
        return tail_id in index.find_answers(query_pair[:1])[1]

    if contains_triple(loaded_release.scorer.known_answers):
        triple_check.update(
            {"finding": "known", "known": True, "meaning": "It is already in the graph."}
        )
        return triple_check
    direction_checks = {
        direction: _check_direction(loaded_release, query_pair[row : row + 1], evaluations[row])
        for row, direction in enumerate(DIRECTIONS)
    }
    p_values = [
        check["p_value"] for check in direction_checks.values() if check["p_value"] is not None
    ]
    triple_check["directions"] = direction_checks
    if len(p_values) == len(direction_checks):
        triple_check["p_value"] = min(1, 2 * min(p_values))
    triple_check["finding"], triple_check["meaning"] = _classify_triple(
        direction_checks, triple_check["p_value"]
    )
    if any(evaluation.is_implied for evaluation in evaluations):
        triple_check["finding"] = "implied"
        triple_check["meaning"] = "It is implied by its inverse triple, which is in the graph."
    accepted_triples = loaded_release.triples_by_decision["accepted"]
    if (accepted_triples == (head_id, predicate_id, tail_id)).all(1).any():
        triple_check["accepted"] = True
    if contains_triple(loaded_release.rejected_index):
        triple_check["rejected"] = True
    if contains_triple(loaded_release.retracted_index):
        triple_check["retracted"] = True
    if explain and direction_checks["tail"]["rank"]:
        explainer = Explainer(
            loaded_release.scorer,
            query_pair[:1],
            loaded_release.entities,
            loaded_release.predicates,
        )
        triple_check["evidence"] = explainer.explain_answer(tail_id)
    return triple_check


def _encode_triple(
    loaded_release: LoadedRelease, triple: LabeledTriple, allow_typos: bool
) -> tuple[int, int, int]:
    """Return the ids of `triple`. Raise InputError if a label cannot be resolved."""
    head, predicate, tail = triple
    predicate_id = loaded_release.resolve_predicate_id(predicate)
    head_id = loaded_release.resolve_entity_id(head, allow_typos)
    tail_id = loaded_release.resolve_entity_id(tail, allow_typos)
    return head_id, predicate_id, tail_id


def _evaluate_queries(
    loaded_release: LoadedRelease, queries: Queries, cluster: str | None
) -> FloatArray:
    """Return a row with the fields of `AnswerEvaluation` for each of `queries`."""
    process_block = partial(
        evaluate_answers, loaded_release.thresholds, loaded_release.settings.score
    )
    evaluation_rows = np.empty((len(queries), len(AnswerEvaluation._fields)))
    for rows, block_rows in loaded_release.scorer.map_query_blocks(
        process_block, queries, "Checking", cluster
    ):
        evaluation_rows[rows] = block_rows
    return evaluation_rows


def check_triples(
    loaded_release: LoadedRelease,
    triples: Sequence[LabeledTriple],
    explain: bool,
    cluster: str | None,
    allow_typos: bool = False,
) -> Iterator[TripleCheck]:
    """Yield a check for each of `triples`, in input order. An invalid triple gets an `error`."""
    for start in range(0, len(triples), TRIPLES_PER_CHUNK):
        chunk = triples[start : start + TRIPLES_PER_CHUNK]
        encoded_triples, errors = [], {}
        for row, triple in enumerate(chunk):
            try:
                encoded_triples.append(_encode_triple(loaded_release, triple, allow_typos))
            except InputError as error:
                errors[row] = str(error)
        queries = Queries.from_triples(np.array(encoded_triples, np.int32).reshape(-1, 3))
        evaluation_rows = _evaluate_queries(loaded_release, queries, cluster)
        # All tail queries precede all head queries.
        row_pairs = iter(np.arange(len(queries)).reshape(2, -1).T)
        for row, triple in enumerate(chunk):
            if row in errors:
                failed_check = _make_empty_check(loaded_release, triple)
                failed_check["error"] = errors[row]
                yield failed_check
                continue
            row_pair = next(row_pairs)
            evaluations = list(map(AnswerEvaluation._make, evaluation_rows[row_pair].tolist()))
            triple_check = _check_triple(loaded_release, queries[row_pair], evaluations, explain)
            texts_and_ids = zip(triple[::2], queries.anchor_ids[row_pair].tolist(), strict=True)
            if inexact_texts := [
                text
                for text, entity_id in texts_and_ids
                if not loaded_release.entities.is_label_or_name(entity_id, text)
            ]:
                triple_check["asked_as"] = inexact_texts
            yield triple_check
