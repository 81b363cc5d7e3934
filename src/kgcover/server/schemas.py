"""Request models, and the response models that are specific to the server."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from kgcover.data.readers.input_files import MAX_LABEL_CHARACTERS
from kgcover.inference.proposals.listing import DEFAULT_MISSING_FRACTION

MAX_ROWS = 1000
Label = Annotated[str, Field(min_length=1, max_length=MAX_LABEL_CHARACTERS)]
Top = Annotated[int, Field(ge=1, le=10**9, description="Maximum number of answers to list.")]


class RequestModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class QueryItem(RequestModel):
    """A query, which omits `head` or `tail`, or a triple to check, which has both."""

    head: Label | None = None
    predicate: Label
    tail: Label | None = None


class SingleQueryRequest(QueryItem):
    top: Top | None = None
    explain: bool = False


class BulkQueryRequest(RequestModel):
    queries: Annotated[list[QueryItem], Field(max_length=MAX_ROWS)]
    top: Top | None = None
    explain: bool = False


class ProposalRequest(RequestModel):
    top: Annotated[int, Field(ge=1, le=MAX_ROWS)] = 20
    predicate: Label | None = None
    entity: Label | None = None
    missing: Annotated[float, Field(gt=0, lt=1)] = DEFAULT_MISSING_FRACTION
    implied: bool = False


class EntitySearchRequest(RequestModel):
    q: Annotated[str, Field(max_length=200, description="Part of a label, a name or a synonym.")]
    top: Annotated[int, Field(ge=1, le=100)] = 10


class ReviewDecisionItem(RequestModel):
    head: Label
    predicate: Label
    tail: Label
    verdict: Literal["accepted", "rejected", "undone"]


class ReviewRequest(RequestModel):
    verdicts: Annotated[list[ReviewDecisionItem], Field(min_length=1, max_length=MAX_ROWS)]


class PredicateItem(BaseModel):
    predicate: str
    name: str | None


class HealthResponse(BaseModel):
    alive: bool = True


class ReadinessResponse(BaseModel):
    """`stale` is true if the live release could not be loaded, so an earlier one is served."""

    release: str
    stale: bool
    can_review: bool


class ErrorResponse(BaseModel):
    error: str
