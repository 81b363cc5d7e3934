"""Evaluate a candidate against the live release and a frequency baseline before it goes live.

Only the ranking is evaluated, and set sizes are compared at equal coverage. A candidate is
therefore not penalized for thresholds that had to widen.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from kgcover.common.arrays import BoolArray, FloatArray, IntArray, hash_columns, is_in
from kgcover.conformal.calibration_scores import CalibrationScores
from kgcover.conformal.thresholds import NO_RANK_CAP
from kgcover.data.encoding import encode_labels
from kgcover.data.queries import LATEST_TIME, Queries
from kgcover.data.splitting.equivalence_classes import compute_equivalence_keys
from kgcover.data.triples import Role, TripleSet
from kgcover.pipeline.stages import HOLDOUT_FILE, HOLDOUT_TYPES_FILE
from kgcover.registry.gate_results import GateFailure, GateMetrics, GateResult
from kgcover.registry.loading import load_release_scorer, load_scorer
from kgcover.registry.manifest import ReleaseFile
from kgcover.registry.store import Release
from kgcover.scoring.calibration import compute_calibration_scores
from kgcover.scoring.scorer import Scorer
from kgcover.settings import ReleaseSettings, ScoreSettings

# With fewer evaluation triples, no comparison is made.
MIN_TRIPLE_COUNT = 20
# The sample has SCORE_BUDGET / entity_count triples, clipped to these two bounds.
MIN_SAMPLE_SIZE = 200
MAX_SAMPLE_SIZE = 1000
SCORE_BUDGET = 2 * 10**7
# Limits on the ratio of the candidate's metric to the live release's. The embedding gain is the
# embedding's MRR minus that of a random ranking.
MIN_MRR_RATIO = 0.9
MIN_EMBEDDING_GAIN_RATIO = 1 / 3
MAX_SET_SIZE_RATIO = 1.5
# Set sizes are compared only if the live release can answer this fraction of held-out triples.
MIN_ANSWERABLE_FRACTION = 0.9
# A failure counts only if the candidate is also worse in every bootstrap sample.
BOOTSTRAP_SAMPLE_COUNT = 500
# To beat the frequency baseline, a model must exceed its MRR by this ratio and this z-score.
MIN_BASELINE_MRR_RATIO = 1.1
MIN_Z_SCORE = 2.5


def _compute_reciprocal_ranks(logits: FloatArray, block: Queries) -> FloatArray:
    """Return the reciprocal rank of each query's answer in `logits` [queries, entities].

    Tied candidates get their average rank.
    """
    answer_logits = np.take_along_axis(logits, block.answer_ids[:, None], 1)
    greater_counts = np.count_nonzero(logits > answer_logits, 1)
    greater_equal_counts = np.count_nonzero(logits >= answer_logits, 1)
    return 2 / (greater_counts + 1 + greater_equal_counts)


def _rank_by_embedding(scorer: Scorer, block: Queries) -> FloatArray:
    """Return the answers' reciprocal ranks under the embedding model alone."""
    logits = scorer.compute_model_logits(block)
    return _compute_reciprocal_ranks(scorer.mask_non_candidates(logits, block), block)


def _rank_by_frequency(scorer: Scorer, block: Queries) -> FloatArray:
    """Return the answers' reciprocal ranks under the frequency baseline.

    The baseline scores an entity by how often it is an answer of the query's directed relation.
    """
    relation_index = scorer.layout.relation_index
    logits = np.zeros((len(block), scorer.entity_count), np.float32)
    for row, relation_id in zip(logits, block.relation_ids, strict=True):
        entry_indices = relation_index.get_relation_pairs(relation_id ^ 1)
        row[relation_index.entity_ids[entry_indices]] = (
            relation_index.edge_indptr[entry_indices + 1]
            - relation_index.edge_indptr[entry_indices]
        )
    return _compute_reciprocal_ranks(scorer.mask_non_candidates(logits, block), block)


@dataclass(frozen=True)
class EvaluatedModel:
    """A scorer with 2n queries: the tail queries of n triples, then their head queries."""

    scorer: Scorer
    queries: Queries

    @cached_property
    def calibration_scores(self) -> CalibrationScores:
        return compute_calibration_scores(self.scorer, self.queries, [ScoreSettings()])[0]

    @cached_property
    def embedding_reciprocal_ranks(self) -> FloatArray:
        """The reciprocal rank of each query's answer under the embedding model alone."""
        return self.map_queries(_rank_by_embedding)

    def map_queries(self, block_function: Callable[[Scorer, Queries], FloatArray]) -> FloatArray:
        """Apply `block_function` to each block of queries, and return one value for each query."""
        results = np.zeros(len(self.queries))
        for rows, values in self.scorer.map_query_blocks(block_function, self.queries, "Ranking"):
            results[rows] = values
        return results

    def compute_metrics(self, rows: IntArray, target_coverage: float) -> GateMetrics:
        """Return the metrics of the queries `rows`, with one threshold at `target_coverage`."""
        scores = self.calibration_scores
        threshold = np.quantile(scores.scores[rows], target_coverage, method="higher")
        set_sizes = scores.estimate_set_sizes_at(rows, threshold, NO_RANK_CAP, 0)
        # A random ranking of n candidates has an expected reciprocal rank of H(n) / n.
        candidate_counts = scores.candidate_counts[rows]
        harmonic_numbers = np.log(candidate_counts) + np.euler_gamma + 0.5 / candidate_counts
        return GateMetrics(
            mrr=(1 / scores.ranks[rows]).mean(),
            embedding_mrr=float(self.embedding_reciprocal_ranks[rows].mean()),
            chance_mrr=(harmonic_numbers / candidate_counts).mean(),
            mean_size=float(set_sizes.mean()),
        )


def _get_answerable_mask(scorer: Scorer, triples: IntArray, visible_until: IntArray) -> BoolArray:
    """Return a mask of the `triples` for which `scorer` can answer both queries."""
    codes = scorer.classify_answerability(Queries.from_triples(triples, visible_until))
    return (codes == 0).reshape(2, -1).all(0)


def _find_leaked_triples(graph: TripleSet, triples: IntArray, visible_until: IntArray) -> BoolArray:
    """Return a mask of the triples of `graph` that would reveal one of `triples` to its own query.

    A triple or its inverse leaks if its time is at most the query's `visible_until`.
    """
    query_keys = compute_equivalence_keys(triples, graph.inverse_predicates)
    graph_keys = compute_equivalence_keys(graph.triples, graph.inverse_predicates)
    query_times = pl.DataFrame({"key": query_keys, "visible_until": visible_until})
    latest_times = pl.DataFrame({"key": graph_keys}).join(
        query_times.group_by("key").max(), "key", "left", maintain_order="left"
    )
    return graph.time <= latest_times["visible_until"].fill_null(-1).to_numpy()


def _sample_indices(triple_set: TripleSet) -> IntArray:
    """Return the indices of a deterministic sample of `triple_set`, smaller on a large graph."""
    sample_size = np.clip(SCORE_BUDGET // triple_set.entity_count, MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE)
    return np.argsort(hash_columns(*triple_set.triples.T))[:sample_size]


def _find_failures(
    live_metrics: GateMetrics,
    candidate_metrics: GateMetrics,
    bootstrap_metrics: list[tuple[GateMetrics, GateMetrics]],
    answerable_fraction: float,
) -> Iterator[GateFailure]:
    """Yield each way in which the candidate is clearly worse.

    Args:
        bootstrap_metrics: The (live, candidate) metrics of each bootstrap sample.
        answerable_fraction: The fraction of held-out triples that the live release can answer.
            The others count as 0 in its MRR, and only a set of all entities would cover them.
    """
    min_mrr = MIN_MRR_RATIO * answerable_fraction * live_metrics.mrr
    is_mrr_always_lower = all(new.mrr < old.mrr for old, new in bootstrap_metrics)
    if candidate_metrics.mrr < min_mrr and is_mrr_always_lower:
        yield GateFailure.LOWER_MRR

    max_size = MAX_SET_SIZE_RATIO * live_metrics.mean_size
    is_always_larger = all(new.mean_size > old.mean_size for old, new in bootstrap_metrics)
    are_sizes_comparable = answerable_fraction >= MIN_ANSWERABLE_FRACTION
    if are_sizes_comparable and candidate_metrics.mean_size > max_size and is_always_larger:
        yield GateFailure.LARGER_SETS

    candidate_gain = candidate_metrics.embedding_mrr - candidate_metrics.chance_mrr
    live_gain = live_metrics.embedding_mrr - live_metrics.chance_mrr
    is_always_lower = all(new.embedding_mrr < old.embedding_mrr for old, new in bootstrap_metrics)
    if candidate_gain < MIN_EMBEDDING_GAIN_RATIO * live_gain and is_always_lower:
        yield GateFailure.UNDERTRAINED_EMBEDDING


def _is_significantly_better(
    reciprocal_ranks: FloatArray, baseline_reciprocal_ranks: FloatArray
) -> bool:
    """Return whether `reciprocal_ranks` exceed the baseline's by MIN_BASELINE_MRR_RATIO.

    The paired difference must also exceed MIN_Z_SCORE standard errors. The two queries of a triple
    count as one sample.
    """
    gains = (reciprocal_ranks - baseline_reciprocal_ranks).reshape(2, -1).mean(0)
    is_significant = gains.mean() > MIN_Z_SCORE * gains.std() / np.sqrt(len(gains))
    return bool(
        is_significant
        and reciprocal_ranks.mean() > MIN_BASELINE_MRR_RATIO * baseline_reciprocal_ranks.mean()
    )


@dataclass(frozen=True)
class Candidate:
    """The pipeline outputs in `directory`, loaded for evaluation."""

    directory: Path
    settings: ReleaseSettings

    @cached_property
    def scorer(self) -> Scorer:
        holdout = TripleSet.load(self.directory / HOLDOUT_FILE)
        return load_scorer(
            self.directory.joinpath, self.settings.score, holdout, HOLDOUT_TYPES_FILE
        )

    @cached_property
    def held_out_triples(self) -> TripleSet:
        """The calibration and test triples that the candidate can answer."""
        triple_set = self.scorer.triple_set
        triple_set = triple_set.filter_rows(np.isin(triple_set.role, (Role.CALIBRATION, Role.TEST)))
        return triple_set.filter_rows(
            _get_answerable_mask(self.scorer, triple_set.triples, triple_set.visible_until)
        )

    def _encode_held_out_triples(self, live_release: Release) -> IntArray:
        """Return the held-out triples in the ids of `live_release`, with -1 for unknown labels."""

        def map_ids(release_file: ReleaseFile) -> IntArray:
            paths = (self.directory / release_file, live_release.get_verified_path(release_file))
            return encode_labels(*(pl.read_parquet(path, glob=False)["label"] for path in paths))

        entity_id_map = map_ids(ReleaseFile.ENTITIES)
        predicate_id_map = map_ids(ReleaseFile.PREDICATES)
        head, predicate, tail = self.held_out_triples.triples.T
        return np.column_stack(
            [entity_id_map[head], predicate_id_map[predicate], entity_id_map[tail]]
        )

    def _build_evaluated_models(
        self, live_release: Release
    ) -> tuple[EvaluatedModel, EvaluatedModel]:
        """Return the (live, candidate) models with queries for the same held-out triples.

        The triples are ones that the live model was not trained on, and they are masked in its
        context.
        """
        live_scorer = load_release_scorer(live_release)
        graph = live_scorer.triple_set
        held_out = self.held_out_triples
        live_triples = self._encode_held_out_triples(live_release)
        training_set = TripleSet.load(live_release.get_verified_path(ReleaseFile.TRAINING))
        training_keys = compute_equivalence_keys(training_set.triples, graph.inverse_predicates)
        # Later triples would favour the candidate: known answers are filtered from its ranking.
        last_shared_batch = live_release.manifest.cutoffs.last_context_batch or LATEST_TIME
        visible_until = np.minimum(held_out.visible_until, last_shared_batch)

        is_eligible = _get_answerable_mask(live_scorer, live_triples, visible_until)
        is_eligible &= _get_answerable_mask(self.scorer, held_out.triples, visible_until)
        keys = compute_equivalence_keys(live_triples[is_eligible], graph.inverse_predicates)
        is_eligible[is_eligible] = ~is_in(keys, training_keys)
        rows = np.flatnonzero(is_eligible)[_sample_indices(held_out.filter_rows(is_eligible))]

        is_leaked = _find_leaked_triples(graph, live_triples[rows], visible_until[rows])
        if (is_leaked & ~graph.is_masked).any():
            live_scorer = Scorer(
                live_scorer.model,
                replace(graph, is_masked=graph.is_masked | is_leaked),
                live_scorer.reranker_bundle,
                live_scorer.entity_types,
            )
            rows = rows[_get_answerable_mask(live_scorer, live_triples[rows], visible_until[rows])]
        live_queries = Queries.from_triples(live_triples[rows], visible_until[rows])
        candidate_queries = Queries.from_triples(held_out.triples[rows], visible_until[rows])
        return (
            EvaluatedModel(live_scorer, live_queries),
            EvaluatedModel(self.scorer, candidate_queries),
        )

    def compare_with(self, live_release: Release) -> GateResult | None:
        """Compare the candidate with `live_release`.

        Return None if they have fewer than MIN_TRIPLE_COUNT evaluation triples in common.
        """
        live_model, candidate_model = self._build_evaluated_models(live_release)
        triple_count = len(candidate_model.queries) // 2
        target_coverage = self.settings.calibrate.target
        if triple_count < MIN_TRIPLE_COUNT:
            return None

        def compute_metric_pair(triple_indices: IntArray) -> tuple[GateMetrics, GateMetrics]:
            rows = np.concatenate([triple_indices, triple_indices + triple_count])
            return (
                live_model.compute_metrics(rows, target_coverage),
                candidate_model.compute_metrics(rows, target_coverage),
            )

        live_metrics, candidate_metrics = compute_metric_pair(np.arange(triple_count))
        answerable_fraction = _get_answerable_mask(
            live_model.scorer,
            self._encode_held_out_triples(live_release),
            self.held_out_triples.visible_until,
        ).mean()
        resamples = np.random.default_rng(0).integers(
            triple_count, size=(BOOTSTRAP_SAMPLE_COUNT, triple_count)
        )
        bootstrap_metrics = [compute_metric_pair(resample) for resample in resamples]
        failures = _find_failures(
            live_metrics, candidate_metrics, bootstrap_metrics, answerable_fraction
        )
        return GateResult(
            triple_count=triple_count,
            live=live_metrics,
            candidate=candidate_metrics,
            failures=list(failures),
        )

    def check_against_baseline(self) -> str | None:
        """Return a warning if the embedding does not beat the frequency baseline, or else None.

        With fewer than MIN_TRIPLE_COUNT held-out triples, nothing is tested.
        """
        held_out = self.held_out_triples
        rows = _sample_indices(held_out)
        if len(rows) < MIN_TRIPLE_COUNT:
            return None
        queries = Queries.from_triples(held_out.triples[rows], held_out.visible_until[rows])
        model = EvaluatedModel(self.scorer, queries)
        baseline_reciprocal_ranks = model.map_queries(_rank_by_frequency)
        if _is_significantly_better(model.embedding_reciprocal_ranks, baseline_reciprocal_ranks):
            return None
        reciprocal_ranks = 1 / model.calibration_scores.ranks
        overall_mrr = reciprocal_ranks.mean()
        baseline_mrr = baseline_reciprocal_ranks.mean()
        embedding_mrr = model.embedding_reciprocal_ranks.mean()
        advice = "Check the settings under `train`; or the graph may have too little structure."
        if not _is_significantly_better(reciprocal_ranks, baseline_reciprocal_ranks):
            return (
                "This release is no better than the frequency baseline: its MRR (mean reciprocal "
                f"rank) is {overall_mrr:.3f}, against {baseline_mrr:.3f} for ranking each "
                f"predicate's answers by frequency. {advice}"
            )
        return (
            "This release's embedding is no better than the frequency baseline: its MRR (mean "
            f"reciprocal rank) is {embedding_mrr:.3f} against {baseline_mrr:.3f}. Graph features "
            f"raise that to {overall_mrr:.3f}. {advice}"
        )
