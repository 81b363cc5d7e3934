"""The routes under /api. A route that is named after a CLI command calls the same code."""

from collections.abc import AsyncIterator, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Annotated, Any

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import to_json

from kgcover.controller.status import get_standalone_status, get_status
from kgcover.data.batches import TRIPLE_COLUMNS
from kgcover.errors import InputError
from kgcover.inference.loaded_release import LabeledQuery, LoadedRelease
from kgcover.inference.requests import make_labeled_query
from kgcover.inference.responses import EntityMatch, Proposal, QueryResponse, TripleCheck
from kgcover.ingestion.review import ReviewResult, review_triples
from kgcover.reporting.status import LiveStatus, WorkspaceStatus
from kgcover.server import schemas
from kgcover.server.access_control import SESSION_COOKIE_NAME, derive_session_key
from kgcover.server.batching import RequestBatcher
from kgcover.server.release_watcher import ReleaseWatcher
from kgcover.workspace.paths import Workspace

ERROR_RESPONSES: dict[int | str, Any] = {
    code: {"model": schemas.ErrorResponse, "description": text}
    for code, text in {
        400: "The request body cannot be parsed",
        401: "The token is missing or invalid",
        403: "The request is cross-site, or this server is read-only",
        409: "The workspace is locked or corrupt",
        413: "The request body is too large",
        422: "The request is invalid or cannot be answered",
    }.items()
}
# Maximum time that a write waits for the workspace lock, which a run may hold.
LOCK_TIMEOUT_SECONDS = 5
STREAM_CHUNK_BYTES = 2**18


def _make_json_response(value: object) -> Response:
    """Serialize `value` without response model validation. NaN and infinity become null."""
    return Response(to_json(value, inf_nan_mode="null"), media_type="application/json")


def _to_labeled_query(query: schemas.QueryItem) -> LabeledQuery:
    return make_labeled_query(query.head, query.predicate, query.tail)


def create_query_router(watcher: ReleaseWatcher) -> APIRouter:
    """Create the read-only routes for queries, proposals, entity search and predicates."""
    router = APIRouter(prefix="/api", responses=ERROR_RESPONSES)
    predictor = watcher.predictor

    def answer_batch(
        requests: list[schemas.SingleQueryRequest],
    ) -> list[QueryResponse | TripleCheck]:
        return predictor.answer_batch(
            [(_to_labeled_query(item), item.explain, item.top) for item in requests]
        )

    batcher = RequestBatcher(answer_batch)
    # Bulk requests and proposals get one thread each, so that they cannot starve single queries.
    bulk_limiter, proposal_limiter = CapacityLimiter(1), CapacityLimiter(1)

    @router.get("/ask", response_model=QueryResponse | TripleCheck)
    async def get_answer(query: Annotated[schemas.SingleQueryRequest, Query()]) -> Response:
        """Return one answer set, or a triple check if `head` and `tail` are both set."""
        response = await batcher.submit_item(query)
        if "error" in response:
            raise InputError(response["error"])
        return _make_json_response(response)

    @router.post("/ask", response_model=list[QueryResponse | TripleCheck])
    async def post_queries(body: schemas.BulkQueryRequest) -> Response:
        """Return a response for each query or triple, in order. A failed one has an `error`."""
        responses = predictor.iter_responses(
            list(map(_to_labeled_query, body.queries)), body.explain, body.top
        )
        chunks = _iter_json_array_chunks(responses)

        async def stream_chunks() -> AsyncIterator[bytes]:
            while chunk := await to_thread.run_sync(next, chunks, b"", limiter=bulk_limiter):
                yield chunk

        return StreamingResponse(stream_chunks(), media_type="application/json")

    @router.get("/propose", response_model=list[Proposal])
    async def get_proposals(parameters: Annotated[schemas.ProposalRequest, Query()]) -> Response:
        """Return the most probable missing triples, in descending order of probability.

        The first search on a release can take a minute.
        """
        compute_proposals = partial(predictor.propose, **dict(parameters))
        return _make_json_response(
            await to_thread.run_sync(compute_proposals, limiter=proposal_limiter)
        )

    @router.get("/entities", response_model=list[EntityMatch])
    def search_entities(parameters: Annotated[schemas.EntitySearchRequest, Query()]) -> Response:
        """Search for entities by part of a label, name or synonym."""
        return _make_json_response(predictor.search(parameters.q, parameters.top))

    @router.get("/predicates")
    def get_predicates() -> list[schemas.PredicateItem]:
        """List the predicates that can be queried."""
        guarantees = predictor.loaded_release.guarantees[::2]
        return [
            schemas.PredicateItem(predicate=item.predicate, name=item.name) for item in guarantees
        ]

    return router


def _iter_json_array_chunks(values: Iterator[object]) -> Iterator[bytes]:
    """Yield `values` as a JSON array in chunks, so that the full text is never in memory."""
    chunk = bytearray(b"[")
    for index, value in enumerate(values):
        if index:
            chunk += b","
        chunk += to_json(value, inf_nan_mode="null")
        if len(chunk) > STREAM_CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk + b"]")


def _validate_labels(
    loaded_release: LoadedRelease, decisions: list[schemas.ReviewDecisionItem]
) -> None:
    """Raise InputError if one of `decisions` has a label that `loaded_release` lacks."""
    vocabularies = loaded_release.entities, loaded_release.predicates, loaded_release.entities
    for decision in decisions:
        for role, vocabulary in zip(TRIPLE_COLUMNS, vocabularies, strict=True):
            label = getattr(decision, role)
            if vocabulary.get_id(label) is None:
                raise InputError(f"The live release has no {role} with the label {label!r}.")


def create_management_router(watcher: ReleaseWatcher, token: str | None) -> APIRouter:
    """Create the routes for status, reviews, health checks and browser sessions."""
    router = APIRouter(prefix="/api", responses=ERROR_RESPONSES)
    source = watcher.source
    can_review = source.is_workspace and find_spec("dvc") is not None

    @router.get("/status", response_model=LiveStatus | WorkspaceStatus)
    def get_status_json() -> Response:
        """Return the output of `kgcover status --json`.

        Outside a workspace it has no monitoring result (`verdict`).
        """
        if source.is_workspace:
            return _make_json_response(get_status(Workspace(source.root)))
        return _make_json_response(get_standalone_status(source.get_live_release()))

    @router.post("/review")
    def post_review(body: schemas.ReviewRequest) -> ReviewResult:
        """Store review decisions, as `kgcover review` does. Labels must be in the release."""
        if not can_review:
            raise HTTPException(
                403, "Reviewing requires a workspace and the full kgcover installation."
            )
        workspace = Workspace(source.root)
        _validate_labels(watcher.predictor.loaded_release, body.verdicts)
        latest_decisions = {
            (decision.head, decision.predicate, decision.tail): dict(decision)
            for decision in body.verdicts
        }
        with workspace.acquire_lock(LOCK_TIMEOUT_SECONDS):
            result = review_triples(workspace, list(latest_decisions.values()), spaces="keep")
        watcher.reload_if_changed()
        return result

    @router.get("/health")
    async def get_health() -> schemas.HealthResponse:
        """Report that the process is alive. No token is required."""
        return schemas.HealthResponse()

    @router.get("/ready")
    async def get_readiness() -> schemas.ReadinessResponse:
        """Report which release is being served. No token is required."""
        is_stale = watcher.reload_error is not None
        return schemas.ReadinessResponse(
            release=watcher.predictor.release, stale=is_stale, can_review=can_review
        )

    @router.post("/session", status_code=204)
    async def create_session(request: Request, response: Response) -> None:
        """Exchange the bearer token for a session cookie, for use by a browser."""
        if token:
            is_https = request.headers.get("origin", "").startswith("https:")
            response.set_cookie(
                SESSION_COOKIE_NAME,
                derive_session_key(token),
                secure=is_https,
                httponly=True,
                samesite="strict",
            )

    return router
