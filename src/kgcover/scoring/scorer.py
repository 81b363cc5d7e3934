"""Logits for blocks of queries: the one code path for calibration, monitoring and answering."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, partial

import numpy as np

from kgcover.common.arrays import BoolArray, FloatArray, IntArray, find_sorted_indices
from kgcover.common.parallel import map_blocks
from kgcover.common.progress import track_progress
from kgcover.data.entity_types import EntityTypes
from kgcover.data.queries import INFINITE_TIME, Queries
from kgcover.data.triples import TripleSet
from kgcover.models.evaluation import compute_block_size, require_finite
from kgcover.models.model import Model
from kgcover.scoring.features.extraction import UNSEEN_LOGIT
from kgcover.scoring.graph_layout import GraphLayout, KnownAnswers
from kgcover.scoring.logits import BlockScores, IvfBlockScores
from kgcover.scoring.runtime import RerankerBundle, RerankerRuntime


class Answerability(IntEnum):
    """Whether an answer set can contain a query's true answer, and if it cannot, the reason."""

    ANSWERABLE = 0
    UNKNOWN_ENTITY = 1
    UNKNOWN_PREDICATE = 2
    EXCLUDED_TYPE = 3


# The text that the ledger stores for each `Answerability`.
ANSWERABILITY_LABELS = ("answerable", "unknown entity", "unknown predicate", "excluded type")


@dataclass(frozen=True)
class LazyGraph:
    """A prebuilt layout, with a function that loads the triples only if they are needed."""

    layout: GraphLayout
    load_triples: Callable[[], TripleSet]


class Scorer:
    """Scores the candidates of queries with a model and a graph.

    A query's candidates are the entities that exist at its time and have an allowed type, except
    its other known answers. Without a `reranker_bundle`, the logits are the model's own, and
    entities without an embedding are unknown.
    """

    def __init__(
        self,
        model: Model,
        graph: TripleSet | LazyGraph,
        reranker_bundle: RerankerBundle | None,
        entity_types: EntityTypes | None = None,
    ) -> None:
        self.model = model
        self._graph = graph
        self.reranker_bundle = reranker_bundle
        self.layout = layout = (
            graph.layout if isinstance(graph, LazyGraph) else GraphLayout.from_triples(graph)
        )
        self.adjacency = layout.adjacency
        self.known_answers = KnownAnswers(layout)
        self.is_predicate_trained = layout.is_predicate_trained
        self.first_seen_times, self.has_embedding, self.is_cold_start = layout.entity_metadata
        self.entity_count = len(self.first_seen_times)
        self.cold_start_degree = max(layout.cold_start_degree, 0)
        self.entity_types = entity_types or EntityTypes.create_untyped(
            self.entity_count, layout.adjacency.relation_count
        )
        if reranker_bundle is None:
            self.is_cold_start = np.zeros(self.entity_count, bool)
            self.first_seen_times = np.where(
                self.has_embedding, self.first_seen_times, INFINITE_TIME
            )
        if self.cold_start_degree:
            # The cold-start thresholds were calibrated on entities scored without an embedding.
            self.has_embedding = self.has_embedding & ~self.is_cold_start

    @cached_property
    def triple_set(self) -> TripleSet:
        return self._graph.load_triples() if isinstance(self._graph, LazyGraph) else self._graph

    def with_bundle(self, reranker_bundle: RerankerBundle) -> Scorer:
        """Return a scorer with `reranker_bundle` that shares this one's model and layout."""
        graph = LazyGraph(self.layout, partial(getattr, self, "triple_set"))
        return Scorer(self.model, graph, reranker_bundle, self.entity_types)

    @cached_property
    def runtime(self) -> RerankerRuntime:
        assert self.reranker_bundle is not None
        is_cold_start = self.is_cold_start & bool(self.cold_start_degree)
        return RerankerRuntime(
            self.reranker_bundle, self.layout, self.has_embedding, is_cold_start, self.entity_types
        )

    @property
    def block_size(self) -> int:
        return compute_block_size(self.entity_count)

    @property
    def uses_text(self) -> bool:
        return bool(self.reranker_bundle and self.reranker_bundle.text_index)

    def classify_answerability(self, queries: Queries) -> IntArray:
        """Return each query's `Answerability`, which indexes ANSWERABILITY_LABELS.

        An id may be -1, or beyond the graph's ids.
        """

        def is_unknown(entity_ids: IntArray) -> BoolArray:
            is_in_range = (entity_ids >= 0) & (entity_ids < len(self.first_seen_times))
            first_seen_times = self.first_seen_times[np.where(is_in_range, entity_ids, 0)]
            return ~is_in_range | (first_seen_times > queries.time)

        codes = np.full(len(queries), Answerability.ANSWERABLE.value)
        has_unknown_entity = is_unknown(queries.anchor_ids) | is_unknown(queries.answer_ids)
        codes[has_unknown_entity] = Answerability.UNKNOWN_ENTITY
        is_trained = np.isin(queries.relation_ids // 2, np.flatnonzero(self.is_predicate_trained))
        codes[~is_trained] = Answerability.UNKNOWN_PREDICATE
        known_rows = np.flatnonzero(is_trained & ~has_unknown_entity)
        is_eligible = self._is_eligible(queries[known_rows], queries.answer_ids[known_rows])
        codes[known_rows[~is_eligible]] = Answerability.EXCLUDED_TYPE
        return codes

    def select_answerable(self, queries: Queries) -> Queries:
        """Return the queries whose true answer an answer set can contain."""
        return queries[self.classify_answerability(queries) == Answerability.ANSWERABLE]

    def _is_eligible(self, queries: Queries, entity_ids: IntArray) -> BoolArray:
        """Return whether entity_ids[i] has an allowed type and exists at the time of query i."""
        type_ids = self.entity_types.type_ids[entity_ids]
        is_type_allowed = self.entity_types.is_allowed[queries.relation_ids, type_ids]
        return is_type_allowed & (self.first_seen_times[entity_ids] <= queries.time)

    def _find_other_answers(self, block: Queries) -> tuple[IntArray, IntArray]:
        """Return (rows, entity ids) of the visible known answers, except each query's own."""
        rows, answer_ids = self.known_answers.find_answers(block)
        is_other = answer_ids != block.answer_ids[rows]
        return rows[is_other], answer_ids[is_other]

    def is_candidate(self, block: Queries, rows: IntArray, entity_ids: IntArray) -> BoolArray:
        """Return whether entity_ids[i] is a candidate of the query block[rows[i]].

        A query's own answer remains a candidate even if it is known.
        """
        answer_rows, answer_ids = self._find_other_answers(block)
        packed_pairs = rows.astype(np.int64) << 32 | entity_ids
        is_known = find_sorted_indices(packed_pairs, answer_rows << 32 | answer_ids) >= 0
        return self._is_eligible(block[rows], entity_ids) & ~is_known

    def find_implied_answers(self, block: Queries) -> tuple[IntArray, IntArray]:
        """Return sorted (rows, entity ids) of the candidates whose inverse triple is known."""
        inverse_pairs = np.vstack(
            [self.layout.inverse_predicates, self.layout.inverse_predicates[:, ::-1]]
        )
        rows, pair_indices = np.nonzero(block.relation_ids[:, None] // 2 == inverse_pairs[:, 0])
        if not len(rows):
            return rows, rows
        inverse_queries = replace(
            block[rows],
            relation_ids=2 * inverse_pairs[pair_indices, 1] + 1 - block.relation_ids[rows] % 2,
        )
        inverse_rows, entity_ids = self.known_answers.find_answers(inverse_queries)
        rows, entity_ids = np.divmod(np.unique(rows[inverse_rows] << 32 | entity_ids), 2**32)
        candidate_mask = self.is_candidate(block, rows, entity_ids)
        return rows[candidate_mask], entity_ids[candidate_mask]

    @cached_property
    def _unseen_ids(self) -> IntArray:
        return np.flatnonzero(~self.has_embedding)

    @cached_property
    def _later_entity_ids(self) -> IntArray:
        return np.flatnonzero(self.first_seen_times > 0)

    def _replace_unseen_anchors(self, anchor_ids: IntArray) -> IntArray:
        """Return `anchor_ids` with the placeholder 0 for each anchor without an embedding."""
        return np.where(self.has_embedding[anchor_ids], anchor_ids, 0)

    def compute_model_logits(self, block: Queries, unseen_logit: float = -np.inf) -> FloatArray:
        """Return the model's logits [queries, entities], with `unseen_logit` if never seen."""
        logits = self.model.compute_scores(
            self._replace_unseen_anchors(block.anchor_ids), block.relation_ids
        )
        # Any NaN or infinity in a row propagates to the row's sum.
        require_finite(logits @ np.ones(logits.shape[1], np.float32))
        if missing_count := self.entity_count - logits.shape[1]:
            logits = np.pad(logits, ((0, 0), (0, missing_count)))
        logits[:, self._unseen_ids] = unseen_logit
        return np.ascontiguousarray(logits)

    def mask_non_candidates(self, logits: FloatArray, block: Queries) -> FloatArray:
        """Set the non-candidates in `logits` [queries, entities] to -inf in place; return it."""
        logits[self._find_other_answers(block)] = -np.inf
        later_ids = self._later_entity_ids
        for time in np.unique(block.time):
            future_ids = later_ids[self.first_seen_times[later_ids] > time]
            logits[np.ix_(np.flatnonzero(block.time == time), future_ids)] = -np.inf
        types = self.entity_types
        if types.is_allowed.shape[1] > 1:
            for relation_id in np.unique(block.relation_ids):
                type_offsets = np.where(types.is_allowed[relation_id], 0, -np.inf).astype(
                    np.float32
                )
                logits[block.relation_ids == relation_id] += type_offsets[types.type_ids]
        return logits

    def _compute_input_logits(self, block: Queries) -> FloatArray:
        """Return the model's logits in the form that the reranker's kernels take."""
        logits = self.compute_model_logits(block, float(UNSEEN_LOGIT))
        return self.mask_non_candidates(logits, block)

    def iter_features(self, block: Queries) -> Iterator[tuple[FloatArray, FloatArray, BoolArray]]:
        """Yield each query's own features, feature matrix and candidate mask [entities].

        Each iteration overwrites the matrix, which has shape [features, entities].
        """
        logits = self._compute_input_logits(block)
        for row, (query_features, features) in enumerate(self.runtime.iter_features(block, logits)):
            yield query_features, features, logits[row] > -np.inf

    def score_block(self, block: Queries) -> BlockScores:
        """Score `block`, through the IVF index if there is one and no relation is exhaustive."""
        if self.reranker_bundle is None:
            return BlockScores(self.mask_non_candidates(self.compute_model_logits(block), block))
        is_exhaustive = self.runtime.is_exhaustive[block.relation_ids]
        if self.reranker_bundle.ivf_index is None or is_exhaustive.all():
            return self.runtime.score_dense(block, self._compute_input_logits(block))
        if is_exhaustive.any():
            logits = np.empty((len(block), self.entity_count), np.float32)
            logits[is_exhaustive] = self.compute_logits(block[is_exhaustive])
            logits[~is_exhaustive] = self.compute_logits(block[~is_exhaustive])
            return BlockScores(logits)
        rows, known_ids = self._find_other_answers(block)
        is_eligible = self._is_eligible(block[rows], known_ids)
        anchor_ids = self._replace_unseen_anchors(block.anchor_ids)
        return self.runtime.score_ivf(
            block, self.model, anchor_ids, (rows[is_eligible], known_ids[is_eligible])
        )

    def compute_logits(self, block: Queries) -> FloatArray:
        """Return dense logits [queries, entities], with -inf for non-candidates."""
        block_scores = self.score_block(block)
        if isinstance(block_scores, IvfBlockScores):
            return self.mask_non_candidates(block_scores.to_dense_logits(), block)
        return block_scores.logits

    def map_query_blocks[Result](
        self,
        function: Callable[[Scorer, Queries], Result],
        queries: Queries,
        label: str,
        cluster: str | None = None,
        block_rows: list[IntArray] | None = None,
    ) -> Iterator[tuple[IntArray, Result]]:
        """Apply `function` to blocks of `queries` in parallel, and yield (rows, result) for each.

        `block_rows` gives the rows of each block. By default, the queries are sorted by relation
        and time, so that those which share features are adjacent. `label` names the progress bar.
        """
        if block_rows is None:
            order = np.lexsort((queries.anchor_ids, queries.time, queries.relation_ids))
            size = self.block_size
            block_rows = [order[start : start + size] for start in range(0, len(order), size)]
        if self.reranker_bundle:
            # Build the cached property now, or each thread would build its own.
            _ = self.runtime
        results = map_blocks(
            partial(function, self), [queries[rows] for rows in block_rows], cluster
        )
        with track_progress(label, len(block_rows)) as advance:
            for rows, result in zip(block_rows, results, strict=True):
                advance(1)
                yield rows, result
