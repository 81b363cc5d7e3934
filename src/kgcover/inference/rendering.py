"""Converting an answer set to the JSON-compatible response that users receive."""

from collections.abc import Iterable

import numpy as np

from kgcover.data.queries import AnswerIndex
from kgcover.inference.explanations import Explainer
from kgcover.inference.loaded_release import AnswerSet, FailedQuery, LoadedRelease
from kgcover.inference.responses import Answer, QueryResponse, get_guarantee_type

MAX_EXPLAINED_ANSWERS = 10


def _find_answer_indices(
    answer_index: AnswerIndex, answer_set: AnswerSet, top: int | None
) -> Iterable[int]:
    """Return the indices of those `top` answers that form a triple in `answer_index`."""
    if not len(answer_index.keys):
        return ()
    _, indexed_ids = answer_index.find_answers(answer_set.query)
    return np.flatnonzero(np.isin(answer_set.entity_ids[:top], indexed_ids))


def _render_answers(
    loaded_release: LoadedRelease, answer_set: AnswerSet, explain: bool, top: int | None
) -> list[Answer]:
    """Return the `top` answers with their names and flags.

    With `explain`, the first MAX_EXPLAINED_ANSWERS also get an explanation.
    """
    labels = loaded_release.entities.labels
    entity_ids = answer_set.entity_ids[:top].tolist()
    answers: list[Answer] = [
        {"entity": labels[answer_id], "score": probability}
        for answer_id, probability in zip(
            entity_ids, answer_set.probabilities[:top].tolist(), strict=True
        )
    ]
    for answer in answers[: answer_set.implied_count]:
        answer["implied"] = True
    if loaded_release.entities.has_names:
        for answer, entity_id in zip(answers, entity_ids, strict=True):
            answer["name"] = loaded_release.entities.names[entity_id] or None
    for index in _find_answer_indices(loaded_release.retracted_index, answer_set, top):
        answers[index]["retracted"] = True
    for index in _find_answer_indices(loaded_release.rejected_index, answer_set, top):
        answers[index]["rejected"] = True
    if explain:
        explainer = Explainer(
            loaded_release.scorer,
            answer_set.query,
            loaded_release.entities,
            loaded_release.predicates,
        )
        for answer, entity_id in zip(answers[:MAX_EXPLAINED_ANSWERS], entity_ids, strict=False):
            answer["evidence"] = explainer.explain_answer(entity_id)
    return answers


def render_response(
    loaded_release: LoadedRelease, result: AnswerSet | FailedQuery, explain: bool, top: int | None
) -> QueryResponse:
    """Convert an answer set to a response, or a failed query to a response with an `error`."""
    if isinstance(result, FailedQuery):
        head, predicate, tail = result.labeled_query
        return QueryResponse(
            head=head,
            predicate=predicate,
            tail=tail,
            answers=[],
            size=0,
            known=[],
            target=loaded_release.settings.calibrate.get_target_coverage(predicate),
            guarantee="none",
            release=loaded_release.name,
            error=result.error,
        )
    labels = loaded_release.entities.labels
    guarantee = result.guarantee
    anchor_label = labels[result.query.anchor_ids[0]]
    response = QueryResponse(
        head=anchor_label if guarantee.direction == "tail" else None,
        predicate=guarantee.predicate,
        tail=anchor_label if guarantee.direction == "head" else None,
        answers=_render_answers(loaded_release, result, explain, top),
        size=len(result.entity_ids),
        known=[labels[entity_id] for entity_id in result.known_answer_ids.tolist()],
        target=guarantee.target_coverage,
        guarantee=get_guarantee_type(result.warning),
        exchangeable=guarantee.exchangeable,
        release=loaded_release.name,
    )
    if loaded_release.entities.has_names:
        response["known_names"] = [
            loaded_release.entities.names[known_id] or None
            for known_id in result.known_answer_ids.tolist()
        ]
    if result.warning:
        response["caution"] = result.warning
    return response
