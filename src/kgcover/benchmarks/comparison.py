"""Comparison of all methods, scores and ablations under the CondKGCP authors' protocol.

The known answers are the train and valid splits. The test queries are repeatedly split at random
into a calibration half and an evaluation half, and coverage is pooled over the repetitions. The
reranker and all hyperparameters are fitted on the valid split.
"""

import hashlib
import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from kgcover.benchmarks.datasets import BenchmarkDataset, load_dataset
from kgcover.benchmarks.plots import write_comparison_page
from kgcover.benchmarks.results import ComparisonResult, Method, MethodEvaluation
from kgcover.common.arrays import FloatArray
from kgcover.common.cache import DiskCache
from kgcover.common.files import compute_fingerprint, read_json, write_json
from kgcover.common.progress import track_progress
from kgcover.common.records import to_json_value
from kgcover.conformal.calibration_scores import CalibrationScores
from kgcover.conformal.calibrator import ConformalCalibrator
from kgcover.data.queries import Queries
from kgcover.data.triples import Role
from kgcover.models.model import Model
from kgcover.models.serialization import load_model, save_model
from kgcover.models.text.sentence_encoder import encode_texts
from kgcover.registry.loading import load_reranker_bundle
from kgcover.registry.manifest import ReleaseFile
from kgcover.scoring.calibration import compute_calibration_scores
from kgcover.scoring.features import FEATURE_NAMES
from kgcover.scoring.runtime import RerankerBundle
from kgcover.scoring.scorer import Scorer
from kgcover.settings import CalibrateSettings, ScoreSettings, SettingOverrides, Settings

logger = logging.getLogger(__name__)

# Both directions of a predicate share one threshold, as in the paper.
POOLED_DIRECTIONS = {"by_direction": False}
OPTIONS_BY_METHOD: dict[Method, dict[str, Any]] = {
    Method.KGCP: POOLED_DIRECTIONS | {"method": "kgcp"},
    Method.MCP: POOLED_DIRECTIONS | {"method": "mcp"},
    Method.CLUSTERCP: POOLED_DIRECTIONS | {"method": "clustercp"},
    Method.CONDKGCP: POOLED_DIRECTIONS | {"method": "condkgcp"},
    Method.DEFAULT_BY_PREDICATE: POOLED_DIRECTIONS | {"method": "default"},
    Method.DEFAULT: {"method": "default", "by_direction": True},
}
OPTIONS_BY_ABLATION: dict[str, dict[str, Any]] = {
    "no rank cap": {"rank_cap": False},
    "no merging": {"merging": "none"},
    "random merging": {"merging": "random"},
    "euclidean merging": {"merging": "euclidean"},
    "cosine merging": {"merging": "cosine"},
}
ABLATED_METHOD_BY_SCORE = {"softmax": Method.CONDKGCP, "graph": Method.DEFAULT_BY_PREDICATE}
TARGET_COVERAGES = (0.8, 0.85, 0.9, 0.95)
MAX_TARGET_SWEEP_SPLITS = 10
MAX_VALIDATION_QUERIES = 20_000


class TrainedModel(NamedTuple):
    """A model, its training time, and the cache key that identifies its triples and settings."""

    model: Model
    training_seconds: float
    cache_key: str


class SplitScores(NamedTuple):
    """The nonconformity scores of the validation queries and of the test queries."""

    validation: CalibrationScores
    test: CalibrationScores


def _open_model_cache(output_directory: Path) -> DiskCache:
    return DiskCache(output_directory / "models")


def load_or_train_model(
    dataset: BenchmarkDataset, settings: Settings, output_directory: Path
) -> TrainedModel:
    """Train a model on `dataset`, or load one cached for the same triples and `settings.train`."""
    triples_checksum = hashlib.sha256(dataset.training_set.triples.tobytes()).hexdigest()
    fingerprint = compute_fingerprint([triples_checksum, settings.train.model_dump()])[:8]
    cache_key = f"{dataset.name}-{settings.train.model}-{fingerprint}"
    cache = _open_model_cache(output_directory)
    model = cache.load(f"{cache_key}-model", load_model)
    metadata = cache.load(f"{cache_key}-metadata", read_json)
    if model is None or metadata is None:
        from kgcover.models.training import train_model

        logger.info(f"Training {settings.train.model} on {dataset.name}.")
        start = time.perf_counter()
        model, training_curve = train_model(dataset.training_set, settings.train)
        metadata = {"seconds": time.perf_counter() - start, "curve": training_curve}
        cache.store(f"{cache_key}-model", partial(save_model, model))
        cache.store(f"{cache_key}-metadata", partial(write_json, value=metadata))
    return TrainedModel(model, metadata["seconds"], cache_key)


def encode_entity_texts(
    dataset: BenchmarkDataset, score_settings: ScoreSettings, output_directory: Path
) -> pl.DataFrame | None:
    """Return the encoded entity texts, or None if `score_settings` does not use text."""
    if not score_settings.reads_text:
        return None
    return encode_texts(dataset.texts, score_settings.encoder, Path(), output_directory / "encoded")


def _load_or_fit_reranker(
    dataset: BenchmarkDataset,
    trained_model: TrainedModel,
    score_settings: ScoreSettings,
    output_directory: Path,
) -> RerankerBundle:
    """Fit the reranker, or load one cached for the same model, texts and `score_settings`."""
    fingerprint = compute_fingerprint(
        [FEATURE_NAMES, score_settings.without, score_settings.text, dataset.texts.rows()]
    )[:8]
    key_prefix = f"{trained_model.cache_key}-reranker-{fingerprint}"
    cache = _open_model_cache(output_directory)

    def get_cached_path(file_name: str) -> Path:
        if path := cache.load(f"{key_prefix}-{file_name}", Path):
            return path
        raise FileNotFoundError(file_name)

    with suppress(FileNotFoundError):
        return load_reranker_bundle(get_cached_path)
    from kgcover.scoring.reranker.training import fit_reranker_bundle

    texts = encode_entity_texts(dataset, score_settings, output_directory)
    bundle, _ = fit_reranker_bundle(
        trained_model.model, dataset.training_set, score_settings.without, texts
    )
    cache.store(f"{key_prefix}-{ReleaseFile.RULES}", bundle.rules.save)
    cache.store(f"{key_prefix}-{ReleaseFile.RERANKER}", bundle.reranker.save)
    if bundle.text_index:
        cache.store(f"{key_prefix}-{ReleaseFile.TEXT}", bundle.text_index.save)
    # Retrieval is left out, as it is on a cache hit, so that every candidate is reranked.
    return RerankerBundle(bundle.rules, bundle.reranker, bundle.text_index, None, None)


def compute_filtered_mrr(queries: Queries, test_scores: CalibrationScores) -> float:
    """Return the MRR with each query's other test answers also filtered from its ranking."""
    table = pl.DataFrame(
        {"anchor": queries.anchor_ids, "group": queries.relation_ids, "rank": test_scores.ranks}
    )
    better_answer_count = pl.col("rank").rank("max").over("anchor", "group") - 1
    return table.select((1 / (pl.col("rank") - better_answer_count).clip(1)).mean()).item()


def _score_validation_and_test(
    dataset: BenchmarkDataset,
    trained_model: TrainedModel,
    score_settings: list[ScoreSettings],
    output_directory: Path,
    cluster: str | None,
) -> dict[str, SplitScores]:
    """Return the nonconformity scores for each score name.

    All scores that need no reranker are computed in one pass over the queries.
    """
    test_queries = Queries.from_triples(dataset.triples_by_role[Role.TEST])
    validation_queries = Queries.from_triples(dataset.triples_by_role[Role.VALIDATION])
    permutation = np.random.default_rng(0).permutation(len(validation_queries))
    validation_queries = validation_queries[permutation[:MAX_VALIDATION_QUERIES]]
    scores_by_name: dict[str, SplitScores] = {}
    # Fitting the reranker has the highest peak memory, so it runs before any scores are stored.
    for uses_reranker in (True, False):
        selected = [score for score in score_settings if (score.name == "graph") == uses_reranker]
        if not selected:
            continue
        bundle = None
        if uses_reranker:
            bundle = _load_or_fit_reranker(dataset, trained_model, selected[0], output_directory)
        scorer = Scorer(trained_model.model, dataset.training_set, bundle)
        validation = compute_calibration_scores(
            scorer, validation_queries, selected, cluster=cluster
        )
        test = compute_calibration_scores(scorer, test_queries, selected, cluster=cluster)
        for score, validation_scores, test_scores in zip(selected, validation, test, strict=True):
            scores_by_name[score.name] = SplitScores(validation_scores, test_scores)
    return scores_by_name


@dataclass(frozen=True)
class _MethodEvaluator:
    """Evaluates conformal methods on one nonconformity score, over `split_count` random splits."""

    score_name: str
    scores: SplitScores
    predicate_vectors: FloatArray
    base_settings: CalibrateSettings
    split_count: int

    def evaluate(
        self,
        method: Method,
        options: dict[str, Any],
        split_count: int,
        ablation: str | None = None,
    ) -> MethodEvaluation:
        """Evaluate `method`, with `options` overriding its calibration settings."""
        settings = self.base_settings.copy_with(**(OPTIONS_BY_METHOD[method] | options))
        target_coverages = np.full(len(self.predicate_vectors), settings.target)
        calibrator = ConformalCalibrator(
            settings, self.predicate_vectors, target_coverages, self.scores.validation
        )
        accumulator = calibrator.evaluate_random_splits(
            self.scores.test, split_count, settings.seed
        )
        is_condkgcp = method is Method.CONDKGCP
        return MethodEvaluation(
            self.score_name,
            method,
            ablation,
            accumulator.compute_metrics(target_coverages),
            phi=calibrator.phi if is_condkgcp else None,
            gamma=calibrator.gamma if is_condkgcp else None,
            coverages=accumulator.compute_coverages().round(4).tolist(),
        )

    def evaluate_ablations(self, baseline: MethodEvaluation) -> list[MethodEvaluation]:
        """Evaluate each of `OPTIONS_BY_ABLATION` on the method of `baseline`."""
        tuned_options = _get_tuned_options(baseline)
        return [
            self.evaluate(baseline.method, tuned_options | options, self.split_count, ablation)
            for ablation, options in OPTIONS_BY_ABLATION.items()
        ]

    def sweep_targets(self, baseline: MethodEvaluation) -> list[dict[str, Any]]:
        """Return a result row for the method of `baseline` at each of `TARGET_COVERAGES`."""
        split_count = min(self.split_count, MAX_TARGET_SWEEP_SPLITS)
        rows = []
        for target_coverage in TARGET_COVERAGES:
            options = _get_tuned_options(baseline) | {"target": target_coverage}
            evaluation = self.evaluate(baseline.method, options, split_count)
            rows.append(evaluation.to_row() | {"target": target_coverage, "coverages": None})
        return rows

    def compare_methods(self) -> tuple[list[MethodEvaluation], list[dict[str, Any]]]:
        """Return the evaluations of all methods and ablations, and the target sweep's rows.

        Only the scores in `ABLATED_METHOD_BY_SCORE` have ablations and a target sweep.
        """
        baselines = {method: self.evaluate(method, {}, self.split_count) for method in Method}
        evaluations = list(baselines.values())
        target_rows = []
        if ablated_method := ABLATED_METHOD_BY_SCORE.get(self.score_name):
            evaluations += self.evaluate_ablations(baselines[ablated_method])
            for method, baseline in baselines.items():
                if self.score_name == "softmax" or method.is_default:
                    target_rows += self.sweep_targets(baseline)
        return evaluations, target_rows


def _get_tuned_options(baseline: MethodEvaluation) -> dict[str, Any]:
    """Return the hyperparameters that `baseline` tuned. Its variants reuse them."""
    if baseline.method is Method.CONDKGCP:
        return {"phi": baseline.phi, "gamma": baseline.gamma}
    return {}


def _build_rows(evaluations: list[MethodEvaluation]) -> list[dict[str, Any]]:
    """Return the result rows of one score's `evaluations`, with efficiency relative to KGCP."""
    marginal_metrics = next(entry.metrics for entry in evaluations if entry.method is Method.KGCP)
    return [
        entry.to_row()
        | {"efficiency_rate": entry.metrics.compute_efficiency_rate(marginal_metrics)}
        for entry in evaluations
    ]


def run_benchmark(
    source: str,
    overrides: SettingOverrides,
    split_count: int,
    score_names: list[str],
    output_directory: Path,
) -> ComparisonResult:
    """Evaluate every method with each of `score_names` over `split_count` random test splits.

    The results are also written to `output_directory` as JSON, CSV and HTML.
    """
    settings = Settings().copy_with_overrides(overrides)
    score_settings = [settings.score.copy_with(name=name.strip()) for name in score_names]
    dataset = load_dataset(source)
    trained_model = load_or_train_model(dataset, settings, output_directory)
    model = trained_model.model
    scores_by_name = _score_validation_and_test(
        dataset, trained_model, score_settings, output_directory, settings.compute.cluster
    )
    test_queries = Queries.from_triples(dataset.triples_by_role[Role.TEST])
    mrr = {}
    for score_name, scores in scores_by_name.items():
        ranking_name = "graph" if score_name == "graph" else "embeddings"
        mrr[ranking_name] = compute_filtered_mrr(test_queries, scores.test)
    # A dropped test triple has two unanswerable queries, each with a reciprocal rank of 0.
    answerable_fraction = len(test_queries) / (len(test_queries) + 2 * dataset.dropped_test_count)
    result: dict[str, Any] = {
        "dataset": dataset.name,
        "model": model.name,
        "training_seconds": trained_model.training_seconds,
        "target": settings.calibrate.target,
        "halvings": split_count,
        "left_out": dataset.dropped_test_count,
        "mrr": mrr,
        "mrr_with_unknown": {name: value * answerable_fraction for name, value in mrr.items()},
        "rows": [],
        "targets": [],
    }
    predicate_vectors = model.get_predicate_vectors()
    all_evaluations = []
    with track_progress("Comparing methods", len(scores_by_name)) as advance:
        for score_name in dict.fromkeys(score.name for score in score_settings):
            scores = scores_by_name[score_name]
            evaluator = _MethodEvaluator(
                score_name, scores, predicate_vectors, settings.calibrate, split_count
            )
            evaluations, target_rows = evaluator.compare_methods()
            all_evaluations += evaluations
            result["rows"] += _build_rows(evaluations)
            result["targets"] += target_rows
            advance(1)
    page_path = output_directory / f"{dataset.name}-{model.name}.html"
    write_json(page_path.with_suffix(".json"), result)
    pl.DataFrame(result["rows"], infer_schema_length=None).drop("coverages").write_csv(
        page_path.with_suffix(".csv")
    )
    write_comparison_page(page_path, result, all_evaluations)
    return ComparisonResult(**to_json_value(result), page=str(page_path))
