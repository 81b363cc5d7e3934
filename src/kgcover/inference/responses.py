"""The dicts that a `Predictor` and the server return.

`import kgcover` loads this module, so it imports only the standard library.
"""

from typing import Literal, NotRequired, TypedDict, final

# "own" is calibrated for this predicate, and "borrowed" is approximate.
GuaranteeType = Literal["own", "borrowed"]
Finding = Literal["known", "implied", "plausible", "doubtful", "implausible"]


def get_guarantee_type(warning: str | None) -> GuaranteeType:
    """Return the guarantee type of a query with `warning`. Any warning makes it approximate."""
    return "borrowed" if warning else "own"


class Answer(TypedDict):
    """One member of an answer set.

    Attributes:
        entity: The entity's label.
        score: Its softmax probability.
        name: Its display name. Present if the graph has names.
        retracted: Present and true if the triple was retracted from the graph.
        rejected: Present and true if a review rejected the triple.
        implied: Present and true if the inverse triple is in the graph.
        evidence: The explanation. With `explain`, the first ten answers have one.
    """

    entity: str
    score: float
    name: NotRequired[str | None]
    retracted: NotRequired[bool]
    rejected: NotRequired[bool]
    implied: NotRequired[bool]
    evidence: NotRequired[list[str]]


@final
class QueryResponse(TypedDict):
    """The answer set of one query.

    Attributes:
        head: The head's label, or None if heads are predicted.
        predicate: The predicate's label.
        tail: The tail's label, or None if tails are predicted.
        asked_as: The input text, if it is neither the entity's label nor its name.
        answers: The answer set, in descending order of score.
        size: The size of the full set, even if `top` truncates `answers`.
        known: The answers that are already in the graph, which `answers` omits.
        known_names: The display names of `known`. Present if the graph has names.
        target: The target coverage.
        guarantee: "own" (calibrated for this predicate), "borrowed" (approximate) or "none".
        caution: With "borrowed", the reason why the coverage guarantee may not hold.
        exchangeable: False if the predicate failed its exchangeability test.
        release: The name of the release that answered.
        error: In a bulk request, the reason why the row has no answer.
    """

    head: str | None
    predicate: str
    tail: str | None
    asked_as: NotRequired[str]
    answers: list[Answer]
    size: int
    known: list[str]
    known_names: NotRequired[list[str | None]]
    target: float
    guarantee: Literal[GuaranteeType, "none"]
    caution: NotRequired[str]
    exchangeable: NotRequired[bool]
    release: str
    error: NotRequired[str]


class DirectionCheck(TypedDict):
    """The result of a triple's tail query or head query.

    Attributes:
        in_set: Whether the answer set contains the triple's answer.
        rank: The answer's filtered rank, or None if the predicate does not allow its entity type.
        p_value: The answer's conformal p-value, or None if it has no rank.
        size: The size of the answer set.
        target: The target coverage.
        guarantee: "own" (calibrated for this predicate) or "borrowed" (approximate).
        caution: With "borrowed", the reason why the coverage guarantee may not hold.
    """

    in_set: bool
    rank: int | None
    p_value: float | None
    size: int
    target: float
    guarantee: GuaranteeType
    caution: NotRequired[str]


@final
class TripleCheck(TypedDict):
    """The result of checking one triple.

    Attributes:
        head: The head's label.
        predicate: The predicate's label.
        tail: The tail's label.
        finding: "known" or "implied" if the triple or its inverse is in the graph. Otherwise
            "plausible", "doubtful" or "implausible" if it is in two, one or no answer sets.
        known: Whether the triple is in the graph.
        p_value: The conformal p-value: twice the smaller of the two directions' p-values.
        directions: The results of the "tail" and "head" queries. Empty for a known triple.
        meaning: `finding`, as a sentence.
        evidence: The explanation. In a bulk request it requires `explain`.
        accepted: Present and true if a review accepted the triple since the release.
        rejected: Present and true if a review rejected the triple.
        retracted: Present and true if the triple was retracted from the graph.
        asked_as: The input texts that are neither their entity's label nor its name.
        release: The name of the release that answered.
        error: In a bulk request, the reason why the row was not checked.
    """

    head: str
    predicate: str
    tail: str
    finding: Finding | None
    known: bool
    p_value: float | None
    directions: dict[str, DirectionCheck]
    meaning: str
    evidence: NotRequired[list[str]]
    accepted: NotRequired[bool]
    rejected: NotRequired[bool]
    retracted: NotRequired[bool]
    asked_as: NotRequired[list[str]]
    release: str
    error: NotRequired[str]


class Proposal(TypedDict):
    """A triple that is probably missing from the graph.

    Attributes:
        head: The head's label.
        predicate: The predicate's label.
        tail: The tail's label.
        head_name: The head's display name, if any.
        predicate_name: The predicate's display name, if any.
        tail_name: The tail's display name, if any.
        chance: The estimated probability that the triple is true.
        assumes: The assumption on which `chance` depends.
        implied: Whether the inverse triple is in the graph.
        evidence: The explanation.
        release: The name of the release that proposed it.
    """

    head: str
    predicate: str
    tail: str
    head_name: str | None
    predicate_name: str | None
    tail_name: str | None
    chance: float
    assumes: str
    implied: bool
    evidence: list[str]
    release: str


class EntityMatch(TypedDict):
    """An entity that matches a search.

    Attributes:
        entity: The entity's label.
        name: Its display name, if any.
        type: Its entity type, if any.
        description: Its description, if any.
    """

    entity: str
    name: str | None
    type: str | None
    description: str | None
