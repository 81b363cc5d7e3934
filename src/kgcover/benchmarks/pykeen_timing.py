"""Speed against PyKEEN and a bare matrix product, with the same models, data and threads."""

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from pykeen.training import LCWATrainingLoop, SLCWATrainingLoop, TrainingCallback

from kgcover.benchmarks.datasets import BenchmarkDataset
from kgcover.common.arrays import IntArray
from kgcover.common.parallel import map_blocks
from kgcover.data.queries import AnswerIndex, Queries
from kgcover.data.triples import Role
from kgcover.models.evaluation import compute_block_size, compute_filtered_mrr
from kgcover.models.interactions import INTERACTIONS
from kgcover.models.model import EmbeddingModel, Model
from kgcover.models.pykeen_adapter import build_pykeen_module, to_embedding_model, to_pykeen
from kgcover.models.pykeen_model import make_triples_factory
from kgcover.models.training import train_model
from kgcover.scoring.calibration import compute_calibration_scores
from kgcover.scoring.scorer import Scorer
from kgcover.settings import ModelOptions, ScoreSettings, TrainSettings

Row = dict[str, Any]
EMBEDDING_WIDTH = 256
RESCAL_EMBEDDING_WIDTH = 128
MAX_QUERIES = 4096
PYKEEN_TIME_FACTOR = 10
MIN_TIMING_SECONDS = 1
MODELS: list[tuple[str, ModelOptions]] = [
    *((name, {}) for name in INTERACTIONS),
    ("transe", {"scoring_fct_norm": 1}),
]
# (training loop class, batch size, loop options) by configuration name.
PYKEEN_TRAINING_CONFIGS: dict[str, tuple[Any, int, dict[str, Any]]] = {
    "sLCWA, 1 negative": (
        SLCWATrainingLoop,
        4096,
        {"negative_sampler_kwargs": {"num_negs_per_pos": 1}},
    ),
    "sLCWA, 16 negatives": (
        SLCWATrainingLoop,
        1024,
        {"negative_sampler_kwargs": {"num_negs_per_pos": 16}},
    ),
    "LCWA": (LCWATrainingLoop, 32, {}),
}


def _measure_throughput(function: Callable[[], Any], item_count: int) -> float:
    """Return `item_count` per second in the fastest of three or more calls, after a warm-up."""
    function()
    durations: list[float] = []
    while len(durations) < 3 or sum(durations) < MIN_TIMING_SECONDS:
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return item_count / min(durations)


def _measure_pykeen_throughput(model: EmbeddingModel, triples: IntArray) -> float:
    """Return PyKEEN's tail queries per second on `triples`, at the best of three batch sizes."""
    pykeen_model = to_pykeen(model)
    query_pairs = torch.tensor(triples[:, :2]).long()
    # Except for ComplEx and RESCAL, PyKEEN allocates a [queries, entities, width] tensor.
    batch_sizes = (64, 256, 1024) if model.name in ("complex", "rescal") else (1, 4, 16)
    batches = [query_pairs[:batch_size] for batch_size in batch_sizes]
    with torch.no_grad():
        return max(
            _measure_throughput(partial(pykeen_model.predict_t, batch), len(batch))
            for batch in batches
        )


def _time_model_scoring(dataset: BenchmarkDataset, model_name: str, options: ModelOptions) -> Row:
    rng = np.random.default_rng(0)
    width = RESCAL_EMBEDDING_WIDTH if model_name == "rescal" else EMBEDDING_WIDTH
    shapes = (
        (dataset.entity_count, width),
        (2 * len(dataset.predicate_labels), INTERACTIONS[model_name].get_relation_width(width)),
    )
    model = EmbeddingModel(
        model_name, options, *(rng.standard_normal(shape, np.float32) / 4 for shape in shapes)
    )
    triples = dataset.triples_by_role[Role.TEST][:MAX_QUERIES]
    queries = Queries.from_triples(triples)[: len(triples)]
    queries_per_block = compute_block_size(dataset.entity_count)
    blocks = [
        queries[start : start + queries_per_block]
        for start in range(0, len(queries), queries_per_block)
    ]

    def measure_block_throughput(score_block: Callable[[Queries], Any]) -> float:
        return _measure_throughput(
            lambda: list(map_blocks(lambda block: score_block(block).shape, blocks)), len(queries)
        )

    kgcover_rate = measure_block_throughput(
        lambda block: model.compute_scores(block.anchor_ids, block.relation_ids)
    )
    matmul_rate = measure_block_throughput(
        lambda block: model.entity_embeddings[block.anchor_ids] @ model.entity_embeddings.T
    )
    pykeen_rate = _measure_pykeen_throughput(model, triples)
    scorer = Scorer(model, dataset.training_set, None)
    score_settings = [ScoreSettings(name="softmax")]
    calibration_rate = _measure_throughput(
        lambda: compute_calibration_scores(scorer, queries, score_settings, with_profiles=False),
        len(queries),
    )
    return {
        "model": f"{model_name} L1" if options else model_name,
        "queries_a_second": kgcover_rate,
        "pykeen": pykeen_rate,
        "times_pykeen": kgcover_rate / pykeen_rate,
        "bare_product": matmul_rate,
        "share_of_bare": kgcover_rate / matmul_rate,
        "calibration_over_bare": matmul_rate / calibration_rate,
    }


def time_scoring(dataset: BenchmarkDataset) -> list[Row]:
    """Return the scoring throughput of each of `MODELS`, with random embeddings."""
    return [_time_model_scoring(dataset, model_name, options) for model_name, options in MODELS]


class _TimeoutCallback(TrainingCallback):
    """Raises `TimeoutError` in PyKEEN's training loop, `timeout_seconds` after its first batch."""

    def __init__(self, timeout_seconds: float) -> None:
        super().__init__()
        self.timeout_seconds = timeout_seconds
        self.start_time = 0.0

    def pre_batch(self, **kwargs: Any) -> None:
        self.start_time = self.start_time or time.perf_counter()
        if time.perf_counter() - self.start_time > self.timeout_seconds:
            raise TimeoutError


def _initialize_embeddings(embeddings: torch.Tensor) -> torch.Tensor:
    return 0.05 * torch.randn_like(embeddings)


def _train_with_pykeen(
    dataset: BenchmarkDataset, config_name: str, timeout_seconds: float
) -> EmbeddingModel:
    """Train ComplEx in PyKEEN for `timeout_seconds`, with one of `PYKEEN_TRAINING_CONFIGS`."""
    loop_class, batch_size, loop_options = PYKEEN_TRAINING_CONFIGS[config_name]
    factory = make_triples_factory(
        dataset.triples_by_role[Role.TRAINING],
        dataset.entity_count,
        len(dataset.predicate_labels),
        True,
    )
    options: Any = {
        "embedding_dim": INTERACTIONS["complex"].dimension,
        "loss": "crossentropy",
        "regularizer": None,
        "entity_initializer": _initialize_embeddings,
        "relation_initializer": _initialize_embeddings,
    }
    pykeen_model = build_pykeen_module("complex", factory, options)
    training_loop = loop_class(
        model=pykeen_model,
        triples_factory=factory,
        optimizer=torch.optim.Adam(pykeen_model.get_grad_params(), lr=0.005, fused=True),
        automatic_memory_optimization=False,
        **loop_options,
    )
    callback = _TimeoutCallback(timeout_seconds)
    with suppress(TimeoutError), warnings.catch_warnings(action="ignore"):
        training_loop.train(factory, 10**6, batch_size, use_tqdm=False, callbacks=callback)
    model = to_embedding_model(pykeen_model)
    assert model is not None
    return model


def time_training(dataset: BenchmarkDataset, target_mrr: float) -> list[Row]:
    """Compare the training time and validation MRR of kgcover and PyKEEN.

    kgcover trains for increasing epoch counts until it reaches `target_mrr`. Each PyKEEN
    configuration then trains for `PYKEEN_TIME_FACTOR` times the duration of that last run.
    """
    known_answers = AnswerIndex(np.concatenate(list(dataset.triples_by_role.values())))
    validation_queries = Queries.from_triples(dataset.triples_by_role[Role.VALIDATION])

    def make_row(trainer: str, seconds: float, model: Model) -> Row:
        mrr = compute_filtered_mrr(model, validation_queries, known_answers, dataset.entity_count)
        return {"trainer": trainer, "seconds": seconds, "validation_mrr": mrr}

    for epochs in (1, 2, 3, 4, 8, 16, 32):
        start = time.perf_counter()
        model, _ = train_model(dataset.training_set, TrainSettings(epochs=epochs))
        kgcover_row = make_row(f"kgcover, {epochs} epochs", time.perf_counter() - start, model)
        if kgcover_row["validation_mrr"] >= target_mrr:
            break
    rows = [kgcover_row]
    timeout_seconds = PYKEEN_TIME_FACTOR * kgcover_row["seconds"]
    for config_name in PYKEEN_TRAINING_CONFIGS:
        pykeen_model = _train_with_pykeen(dataset, config_name, timeout_seconds)
        rows.append(make_row(f"PyKEEN, {config_name}", timeout_seconds, pykeen_model))
    return rows
