"""Loading a release and computing answer sets from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import polars as pl

from kgcover.common.arrays import FloatArray, IntArray, argsort_descending
from kgcover.common.cache import DiskCache
from kgcover.conformal.thresholds import Thresholds
from kgcover.data.encoding import encode_triples
from kgcover.data.queries import INFINITE_TIME, AnswerIndex, Queries
from kgcover.data.review_decisions import REVIEW_DECISIONS, REVIEW_EXCLUDED
from kgcover.errors import InputError, KgcoverError
from kgcover.inference.anchor_typicality import AnchorCompatibility
from kgcover.inference.entity_search import EntitySearch
from kgcover.inference.p_values import PValueCalculator
from kgcover.inference.proposals.proposer import Proposer
from kgcover.inference.vocabulary import Vocabulary
from kgcover.monitoring.coverage_warnings import get_guarantee_warning
from kgcover.monitoring.result import MonitoringResult
from kgcover.registry.loading import load_release_scorer
from kgcover.registry.manifest import CoverageGuarantee, ReleaseFile
from kgcover.registry.store import Release
from kgcover.scoring.answer_sets import build_answer_sets
from kgcover.scoring.scorer import Scorer
from kgcover.settings import ScoreSettings

# (head, predicate, tail) as user-supplied text, with None for the entity to predict.
LabeledQuery = tuple[str | None, str, str | None]
# Limit on query_count * entity_count in one chunk. A chunk's answer sets are all buffered in order
# to restore the input order, so this bounds memory use.
MAX_SCORES_PER_CHUNK = 2**28
MIN_QUERIES_PER_CHUNK = 2048


@dataclass(frozen=True)
class AnswerSet:
    """The answer set of one query.

    Attributes:
        query: The query, as a `Queries` of length 1.
        guarantee: The coverage guarantee of the query's directed relation.
        warning: The reason why the guarantee may not hold for this query, or None.
        known_answer_ids: The answers that are already in the graph.
        entity_ids: The members of the set, in descending order of probability.
        probabilities: The probability of each member.
        implied_count: The number of leading members that a known inverse triple implies.
    """

    query: Queries
    guarantee: CoverageGuarantee
    warning: str | None
    known_answer_ids: IntArray
    entity_ids: IntArray
    probabilities: FloatArray
    implied_count: int


@dataclass(frozen=True)
class FailedQuery:
    """A query that cannot be answered, with the error message."""

    labeled_query: LabeledQuery
    error: str


def _compute_block_answer_sets(
    thresholds: Thresholds, settings: ScoreSettings, scorer: Scorer, block: Queries
) -> list[tuple[IntArray, FloatArray, int]]:
    """Return (entity_ids, probabilities, implied_count) for each query in `block`.

    Entities are in descending order of probability. Implied ones come first, with probability 1.
    """
    scored, ranking, in_set, (implied_rows, implied_entity_ids) = build_answer_sets(
        thresholds, settings, scorer, block
    )
    row_offsets = np.searchsorted(implied_rows, np.arange(len(block) + 1))
    answer_sets: list[tuple[IntArray, FloatArray, int]] = []
    set_sizes = scored.compute_set_sizes(in_set)
    for row, log_normalizer in enumerate(ranking.logsumexps):
        entity_ids, columns = scored.find_members(row, in_set[row])
        logits = scored.logits[row, columns]
        if len(entity_ids) > set_sizes[row]:
            is_candidate = scorer.is_candidate(
                block[row : row + 1], np.zeros_like(entity_ids), entity_ids
            )
            entity_ids, logits = entity_ids[is_candidate], logits[is_candidate]
        implied_ids = implied_entity_ids[row_offsets[row] : row_offsets[row + 1]]
        if len(implied_ids):
            is_not_implied = ~np.isin(entity_ids, implied_ids)
            entity_ids = np.append(implied_ids, entity_ids[is_not_implied])
            logits = np.append(
                np.full(len(implied_ids), np.inf, np.float32), logits[is_not_implied]
            )
        order = argsort_descending(logits)
        probabilities = np.exp(np.minimum(logits[order] - log_normalizer, 0))
        answer_sets.append((entity_ids[order], probabilities, len(implied_ids)))
    return answer_sets


class LoadedRelease:
    """A release that is ready for inference and no longer needs its directory.

    Ranked proposals are cached in `proposal_cache`, if it is set.
    """

    def __init__(
        self, release: Release, proposal_cache: DiskCache | None = None, cluster: str | None = None
    ) -> None:
        self.name = release.original_name
        self.guarantees = release.guarantees
        self.settings = release.manifest.settings
        self.scorer = load_release_scorer(release)
        self.thresholds = Thresholds.load(release.get_verified_path(ReleaseFile.THRESHOLDS))
        self.entities = Vocabulary("entity", release.get_verified_path(ReleaseFile.ENTITIES))
        self.predicates = Vocabulary("predicate", release.get_verified_path(ReleaseFile.PREDICATES))
        self.retracted_index = AnswerIndex(self.scorer.layout.retracted_triples)
        # Releases before format 4 do not store calibration scores, so they give no p-values.
        self.p_value_calculator = None
        if ReleaseFile.CALIBRATION in release.checksums:
            cap_in_score = self.settings.calibrate.method == "default"
            self.p_value_calculator = PValueCalculator(
                release.get_verified_path(ReleaseFile.CALIBRATION), self.thresholds, cap_in_score
            )
        decisions = release.review_decisions
        self._accepted_before_release = decisions.filter(verdict="accepted")
        self.apply_review_decisions(decisions)
        self.apply_monitoring_result(None)
        excluded_triples = np.vstack(
            [self.triples_by_decision["rejected"], self.triples_by_decision[REVIEW_EXCLUDED]]
        )
        self.proposer = Proposer(self.scorer, excluded_triples, proposal_cache, self.name, cluster)

    def apply_review_decisions(self, decisions: pl.DataFrame) -> None:
        """Index the review `decisions` by value, skipping triples with labels the release lacks.

        Acceptances that predate the release are skipped too: each such triple is either in the
        release's graph or was reverted.
        """
        decisions = decisions.join(self._accepted_before_release, decisions.columns, "anti")
        triples = encode_triples(
            decisions, self.entities.table["label"], self.predicates.table["label"]
        )
        has_known_labels = (triples >= 0).all(1)
        self.triples_by_decision = {
            decision: triples[has_known_labels & (decisions["verdict"] == decision).to_numpy()]
            for decision in (*REVIEW_DECISIONS, REVIEW_EXCLUDED)
        }
        self.rejected_index = AnswerIndex(self.triples_by_decision["rejected"])

    def apply_monitoring_result(self, monitoring_result: MonitoringResult | None) -> None:
        """Recompute `warnings`, using `monitoring_result` only if it refers to this release."""
        if monitoring_result and monitoring_result.release != self.name:
            monitoring_result = None
        self.warnings = [
            get_guarantee_warning(guarantee, monitoring_result) for guarantee in self.guarantees
        ]

    @cached_property
    def anchor_compatibility(self) -> AnchorCompatibility:
        return AnchorCompatibility(self.scorer.layout.relation_index)

    def get_warning(self, anchor_id: int, relation_id: int) -> str | None:
        """Return the reason why the coverage guarantee may not hold for a query, or None."""
        if warning := self.warnings[relation_id]:
            return warning
        if self.anchor_compatibility.is_outlier(anchor_id, relation_id):
            return "This entity is unlike any of the entities that the predicate was calibrated on."
        edge_offsets = self.scorer.adjacency.indptr
        degree = edge_offsets[anchor_id + 1] - edge_offsets[anchor_id]
        if self.scorer.is_cold_start[anchor_id] and degree < self.scorer.cold_start_degree:
            return "This cold-start entity has fewer triples than any entity used for calibration."
        return None

    @cached_property
    def entity_search(self) -> EntitySearch:
        return EntitySearch(self.entities.table, np.diff(self.scorer.adjacency.indptr))

    def resolve_predicate_id(self, text: str) -> int:
        """Return the id of the predicate `text`. Raise InputError if it is unknown or untrained."""
        if text == "?" and self.predicates.get_id(text) is None:
            raise InputError("predicate must not be '?': only a head or a tail can be predicted.")
        predicate_id = self.predicates.resolve_id(text)
        if not self.scorer.is_predicate_trained[predicate_id]:
            raise InputError(
                f"The model is not trained on predicate {text!r} yet. Run `kgcover retrain`."
            )
        return predicate_id

    def resolve_entity_id(self, text: str, allow_typos: bool = False) -> int:
        """Return the id of the entity `text`. Raise InputError if it is unknown or unusable."""
        entity_id = self.entities.resolve_id(text, allow_typos)
        if self.scorer.first_seen_times[entity_id] == INFINITE_TIME:
            raise InputError(
                f"The entity {text!r} has no triple that the live release can use: its triples are "
                "retracted, or newer than the model (`kgcover retrain` includes those)."
            )
        return entity_id

    def encode_query(
        self, labeled_query: LabeledQuery, allow_typos: bool = False
    ) -> tuple[int, int]:
        """Return (anchor_id, relation_id) for a query that sets exactly one of head and tail."""
        head, predicate, tail = labeled_query
        if (head is None) == (tail is None):
            raise InputError(
                "A query must specify a head or a tail, with ? for the other; "
                f"got head={head!r} and tail={tail!r}."
            )
        relation_id = 2 * self.resolve_predicate_id(predicate) + (head is None)
        anchor_text = str(tail if head is None else head)
        return self.resolve_entity_id(anchor_text, allow_typos), relation_id

    def _iter_answer_sets(
        self, encoded_queries: list[tuple[int, int]], cluster: str | None
    ) -> Iterator[AnswerSet]:
        """Yield the answer set of each (anchor_id, relation_id) pair, in input order."""
        queries = Queries.from_anchors(*np.array(encoded_queries, np.int32).reshape(-1, 2).T)
        process_block = partial(_compute_block_answer_sets, self.thresholds, self.settings.score)
        sets_by_row: dict[int, tuple[IntArray, FloatArray, int]] = {}
        for rows, block_sets in self.scorer.map_query_blocks(
            process_block, queries, "Answering", cluster
        ):
            sets_by_row.update(zip(rows.tolist(), block_sets, strict=True))
        known_rows, known_ids = self.scorer.known_answers.find_answers(queries)
        row_offsets = np.searchsorted(known_rows, np.arange(len(queries) + 1))
        for row, (anchor_id, relation_id) in enumerate(encoded_queries):
            known_answer_ids = known_ids[row_offsets[row] : row_offsets[row + 1]]
            warning = self.get_warning(anchor_id, relation_id)
            yield AnswerSet(
                queries[row : row + 1],
                self.guarantees[relation_id],
                warning,
                known_answer_ids,
                *sets_by_row.pop(row),
            )

    def answer_queries(
        self,
        labeled_queries: Sequence[LabeledQuery],
        cluster: str | None,
        allow_typos: bool = False,
    ) -> Iterator[AnswerSet | FailedQuery]:
        """Yield an `AnswerSet` or a `FailedQuery` for each of `labeled_queries`, in input order."""
        chunk_size = max(MIN_QUERIES_PER_CHUNK, MAX_SCORES_PER_CHUNK // self.scorer.entity_count)
        for start in range(0, len(labeled_queries), chunk_size):
            chunk = labeled_queries[start : start + chunk_size]
            encoded_queries, failures = [], {}
            for row, labeled_query in enumerate(chunk):
                try:
                    encoded_queries.append(self.encode_query(labeled_query, allow_typos))
                except InputError as error:
                    failures[row] = FailedQuery(labeled_query, str(error))
            answer_sets = self._iter_answer_sets(encoded_queries, cluster)
            yield from (failures.get(row) or next(answer_sets) for row in range(len(chunk)))

    def run_smoke_test(self) -> None:
        """Answer one query, and raise KgcoverError if that fails.

        This also initializes the lazily built state that later queries need.
        """
        head_id = np.flatnonzero(self.scorer.first_seen_times < INFINITE_TIME)[0]
        predicate_id = self.scorer.is_predicate_trained.argmax()
        labeled_query = self.entities.labels[head_id], self.predicates.labels[predicate_id], None
        if isinstance(result := next(self.answer_queries([labeled_query], None)), FailedQuery):
            raise KgcoverError(
                f"Release {self.name} failed a test query, so it is not used: {result.error}"
            )
