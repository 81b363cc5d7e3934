"""The predictor that `kgcover.load` returns. Its results are JSON-compatible values."""

from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Protocol, Unpack, overload

import polars as pl

from kgcover.common.cache import DiskCache
from kgcover.errors import InputError
from kgcover.inference.loaded_release import LabeledQuery, LoadedRelease
from kgcover.inference.proposals.listing import (
    DEFAULT_MISSING_FRACTION,
    count_implied_triples,
    list_proposals,
)
from kgcover.inference.rendering import render_response
from kgcover.inference.requests import is_complete_triple, make_labeled_query, read_labeled_queries
from kgcover.inference.responses import EntityMatch, Proposal, QueryResponse, TripleCheck
from kgcover.inference.triple_checks import check_triples
from kgcover.models.model import EmbeddingModel
from kgcover.monitoring.result import MonitoringResult
from kgcover.registry.store import Release
from kgcover.table_arguments import ReadKeywords, Table, expand_read_keywords

if TYPE_CHECKING:
    import pandas as pd
    from pykeen.models import Model

# An alias is evaluated lazily, so `inspect.signature` does not need these libraries.
type DataFrame = pl.DataFrame | pd.DataFrame
type PykeenModule = Model


class ReleaseSource(Protocol):
    """Provides the live release and the state that is stored outside a release's own files.

    That state is the proposal cache, the latest monitoring result and the review decisions.
    Each is None if it is unavailable.
    """

    @property
    def proposal_cache(self) -> DiskCache | None: ...

    def get_live_release(self) -> Release: ...

    def get_monitoring_result(self, release: Release) -> MonitoringResult | None: ...

    def read_review_decisions(self) -> pl.DataFrame | None: ...


def _add_input_spelling(
    loaded_release: LoadedRelease, labeled_query: LabeledQuery, response: QueryResponse
) -> QueryResponse:
    """Set `response["asked_as"]` to the input text if it is not the entity's label or name."""
    input_text = labeled_query[0] or labeled_query[2]
    label = response["head"] or response["tail"]
    if input_text and label and input_text != label:
        entity_id = loaded_release.entities.get_id(label)
        if entity_id is not None and not loaded_release.entities.is_label_or_name(
            entity_id, input_text
        ):
            response["asked_as"] = input_text
    return response


def _validate_top(top: int | None) -> None:
    """Raise InputError unless `top` is None or a positive integer."""
    if top is not None and not (isinstance(top, Integral) and int(top) > 0):
        raise InputError(f"top must be a positive integer, got {top!r}.")


def _resolve_filter_ids(
    loaded_release: LoadedRelease, predicate: str | None, entity: str | None
) -> tuple[int | None, int | None]:
    """Return the ids of the `predicate` and `entity` filters, with None for an unset one."""
    predicate_id = entity_id = None
    if predicate is not None:
        predicate_id = loaded_release.resolve_predicate_id(str(predicate))
    if entity is not None:
        entity_id = loaded_release.resolve_entity_id(str(entity), allow_typos=True)
    return predicate_id, entity_id


class Predictor:
    """Answers queries from one release until `reload` is called, regardless of changes on disk.

    `kgcover.load` creates one. Its result types are in `kgcover.inference.responses`.

    Example:
        predictor = kgcover.load("mygraph")
        predictor.ask(head="virus", predicate="affects")["answers"]
    """

    def __init__(self, source: ReleaseSource, release: Release, cluster: str | None) -> None:
        self._source = source
        self._cluster = cluster
        self.loaded_release = LoadedRelease(release, source.proposal_cache, cluster)
        self._apply_source_state(self.loaded_release, release)

    def __repr__(self) -> str:
        return f"Predictor(release={self.release!r})"

    def _apply_source_state(self, loaded_release: LoadedRelease, release: Release) -> None:
        """Apply the source's monitoring result and review decisions to `loaded_release`."""
        loaded_release.apply_monitoring_result(self._source.get_monitoring_result(release))
        if (decisions := self._source.read_review_decisions()) is not None:
            loaded_release.apply_review_decisions(decisions)

    @property
    def release(self) -> str:
        """The name of the loaded release."""
        return self.loaded_release.name

    def reload(self) -> bool:
        """Switch to the live release, and refresh the warnings and the review decisions.

        Other threads may keep querying.

        Returns:
            Whether the live release differs from the one that was loaded.

        Example:
            if predictor.reload():
                print("Now serving", predictor.release)
        """
        live_release = self._source.get_live_release()
        has_changed = live_release.name != self.release
        loaded_release = self.loaded_release
        if has_changed:
            loaded_release = LoadedRelease(live_release, self._source.proposal_cache, self._cluster)
            loaded_release.run_smoke_test()
        self._apply_source_state(loaded_release, live_release)
        self.loaded_release = loaded_release
        return has_changed

    @overload
    def ask(
        self, *, head: str, predicate: str, explain: bool = ..., top: int | None = ...
    ) -> QueryResponse: ...

    @overload
    def ask(
        self, *, predicate: str, tail: str, explain: bool = ..., top: int | None = ...
    ) -> QueryResponse: ...

    @overload
    def ask(
        self,
        *,
        head: str | None = ...,
        predicate: str,
        tail: str | None = ...,
        explain: bool = ...,
        top: int | None = ...,
    ) -> QueryResponse | TripleCheck: ...

    def ask(
        self,
        *,
        head: str | None = None,
        predicate: str,
        tail: str | None = None,
        explain: bool = False,
        top: int | None = None,
    ) -> QueryResponse | TripleCheck:
        """Return the answer set of one query, or a triple check if `head` and `tail` are both set.

        Args:
            head: The head's label, name or synonym; None to predict heads.
            predicate: The predicate's label, name or synonym.
            tail: The tail's label, name or synonym; None to predict tails.
            explain: Whether to explain the top answers. A triple check is always explained.
            top: The maximum number of answers to list. Coverage holds for the full set only.

        Returns:
            A `QueryResponse`, with the "answers", their "target" coverage and the type of
            "guarantee"; or a `TripleCheck`, with a "finding" and a conformal "p_value".

        Raises:
            InputError: If an argument is invalid or the query cannot be answered.

        Example:
            predictor.ask(head="virus", predicate="affects")["answers"]
            predictor.ask(head="virus", predicate="affects", tail="mental_process")["p_value"]
        """
        _validate_top(top)
        (response,) = self.answer_batch([(make_labeled_query(head, predicate, tail), explain, top)])
        if "error" in response:
            raise InputError(response["error"])
        return response

    def answer_batch(
        self, requests: Sequence[tuple[LabeledQuery, bool, int | None]]
    ) -> list[QueryResponse | TripleCheck]:
        """Score independent (query, explain, top) requests together, as `ask` would each.

        A request that fails gets a response with an "error" key instead of raising.
        """
        return list(
            self._iter_responses(requests, explain_checks=True, allow_typos=True, cluster=None)
        )

    def _iter_responses(
        self,
        requests: Sequence[tuple[LabeledQuery, bool, int | None]],
        explain_checks: bool,
        allow_typos: bool,
        cluster: str | None,
    ) -> Iterator[QueryResponse | TripleCheck]:
        """Return an iterator of responses in the order of `requests`.

        `explain_checks` applies to all triple checks, and a request's own flag to its answer set.
        """
        # Bound now, so that a `reload` during the iteration does not affect it.
        loaded_release = self.loaded_release
        triples = [query for query, _, _ in requests if is_complete_triple(query)]
        queries = [query for query, _, _ in requests if not is_complete_triple(query)]
        checks = check_triples(loaded_release, triples, explain_checks, cluster, allow_typos)
        answer_sets = loaded_release.answer_queries(queries, cluster, allow_typos)

        def get_next_response(
            labeled_query: LabeledQuery, explain: bool, top: int | None
        ) -> QueryResponse | TripleCheck:
            if is_complete_triple(labeled_query):
                return next(checks)
            response = render_response(loaded_release, next(answer_sets), explain, top)
            return _add_input_spelling(loaded_release, labeled_query, response)

        return (get_next_response(*request) for request in requests)

    def iter_responses(
        self, labeled_queries: Sequence[LabeledQuery], explain: bool, top: int | None
    ) -> Iterator[QueryResponse | TripleCheck]:
        """Return an iterator of responses to a bulk request. Typos in names are not corrected."""
        _validate_top(top)
        requests = [(labeled_query, explain, top) for labeled_query in labeled_queries]
        return self._iter_responses(
            requests, explain_checks=explain, allow_typos=False, cluster=self._cluster
        )

    @expand_read_keywords
    def stream(
        self,
        queries: Table,
        explain: bool = False,
        top: int | None = None,
        **read_options: Unpack[ReadKeywords],
    ) -> Iterator[QueryResponse | TripleCheck]:
        """Answer each row of `queries` lazily, so that not all answer sets are in memory at once.

        Args:
            queries: A file, a data frame, or a list of (head, predicate, tail) tuples or dicts.
                "?" or None marks the entity to predict, and a complete triple is checked.
            explain: Whether to explain the top answers and the checked triples.
            top: The maximum number of answers to list. Coverage holds for the full set only.
            **read_options: See `ReadKeywords`.

        Returns:
            An iterator of the responses that `ask_many` would return.

        Example:
            sizes = [response["size"] for response in predictor.stream("queries.tsv")]
        """
        return self.iter_responses(read_labeled_queries(queries, read_options), explain, top)

    @expand_read_keywords
    def ask_many(
        self,
        queries: Table,
        explain: bool = False,
        top: int | None = None,
        **read_options: Unpack[ReadKeywords],
    ) -> list[QueryResponse | TripleCheck]:
        """Answer each row of `queries`. Unlike `ask`, this does not correct typos in names.

        Args:
            queries: A file, a data frame, or a list of (head, predicate, tail) tuples or dicts.
                "?" or None marks the entity to predict, and a complete triple is checked.
            explain: Whether to explain the top answers and the checked triples.
            top: The maximum number of answers to list. Coverage holds for the full set only.
            **read_options: See `ReadKeywords`.

        Returns:
            A `QueryResponse` or a `TripleCheck` for each row, in order. A row that cannot be
            answered gets an "error" key.

        Example:
            predictor.ask_many([("virus", "affects", "?"), ("?", "location_of", "virus")])
        """
        return list(self.stream(queries, explain, top, **read_options))

    @expand_read_keywords
    def ask_frame(
        self,
        queries: Table,
        explain: bool = False,
        top: int | None = None,
        **read_options: Unpack[ReadKeywords],
    ) -> DataFrame:
        """Answer each row of `queries`, and return the results as a data frame.

        Args:
            queries: A file, a data frame, or a list of (head, predicate, tail) tuples or dicts.
                "?" or None marks the entity to predict, and a complete triple is checked.
            explain: Whether to explain the top answers and the checked triples.
            top: The maximum number of answers to list. Coverage holds for the full set only.
            **read_options: See `ReadKeywords`.

        Returns:
            A frame with one row for each answer or checked triple, whose "query" column is the
            1-based input row. It is a pandas frame if `queries` is one, and else a Polars frame.

        Example:
            predictor.ask_frame([("virus", "affects", "?")])["entity"]
        """
        from kgcover.inference.exports import iter_frames

        labeled_queries = read_labeled_queries(queries, read_options)
        responses = self.iter_responses(labeled_queries, explain, top)
        frame = pl.concat(iter_frames(responses, labeled_queries))
        return frame.to_pandas() if type(queries).__module__.startswith("pandas") else frame

    def propose(
        self,
        top: int = 20,
        *,
        predicate: str | None = None,
        entity: str | None = None,
        missing: float = DEFAULT_MISSING_FRACTION,
        implied: bool = False,
    ) -> list[Proposal]:
        """Return the most probable missing triples, in descending order of probability.

        Args:
            top: The maximum number of proposals.
            predicate: If set, propose only triples with this predicate.
            entity: If set, propose only triples with this entity as head or tail.
            missing: The assumed fraction of all true triples that the graph lacks.
            implied: Whether to return the missing inverses of known triples instead.

        Returns:
            A `Proposal` for each triple, with its probability, "chance", and its "evidence".

        Example:
            predictor.propose(top=5, entity="virus")
        """
        _validate_top(top)
        loaded_release = self.loaded_release
        predicate_id, entity_id = _resolve_filter_ids(loaded_release, predicate, entity)
        return list_proposals(loaded_release, top, predicate_id, entity_id, missing, implied)

    def count_implied(self, predicate: str | None = None, entity: str | None = None) -> int:
        """Return the number of missing inverses of known triples that match the filters."""
        loaded_release = self.loaded_release
        predicate_id, entity_id = _resolve_filter_ids(loaded_release, predicate, entity)
        return count_implied_triples(loaded_release, predicate_id, entity_id)

    def search(self, text: str, top: int = 10) -> list[EntityMatch]:
        """Search for entities by part of a label, name or synonym.

        Args:
            text: The text to search for. Fuzzy matching is used if no entity contains it.
            top: The maximum number of entities.

        Returns:
            An `EntityMatch` for each entity, best first. Its "entity" is the label.

        Example:
            [match["entity"] for match in predictor.search("vir")]
        """
        _validate_top(top)
        return self.loaded_release.entity_search.find_entities(text, top)

    def pykeen_model(self) -> PykeenModule:
        """Return the release's embedding model as a PyKEEN model, without the reranker.

        Returns:
            A `pykeen.models.Model` whose ids index `entities` and `predicates`. An adopted model
            of a class that kgcover does not implement natively keeps its own ids.

        Example:
            predictor.pykeen_model().entity_representations[0]()
        """
        from kgcover.models.pykeen_adapter import to_pykeen

        model: Any = self.loaded_release.scorer.model
        return to_pykeen(model) if isinstance(model, EmbeddingModel) else model.module

    @property
    def entities(self) -> list[str]:
        """Entity labels, indexed by entity id."""
        return self.loaded_release.entities.labels

    @property
    def predicates(self) -> list[str]:
        """Predicate labels, indexed by predicate id."""
        return self.loaded_release.predicates.labels
