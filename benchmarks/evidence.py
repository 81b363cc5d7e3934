"""Ablate each family of reranker features.

The reranker is fitted on one half of the valid split and evaluated on the other.

Usage: python benchmarks/evidence.py DATASET_DIRECTORY BENCHMARK_OUTPUT
"""

import sys
from pathlib import Path

import numpy as np

from kgcover.benchmarks.comparison import encode_entity_texts, load_or_train_model
from kgcover.benchmarks.datasets import load_dataset
from kgcover.conformal.calibrator import ConformalCalibrator
from kgcover.data.queries import Queries
from kgcover.data.triples import Role, TripleSet
from kgcover.scoring.calibration import compute_calibration_scores
from kgcover.scoring.features import FEATURE_FAMILIES
from kgcover.scoring.reranker.training import fit_reranker_bundle
from kgcover.scoring.scorer import Scorer
from kgcover.settings import Settings

SPLIT_COUNT = 30

if __name__ == "__main__":
    dataset = load_dataset(sys.argv[1])
    settings = Settings()
    model = load_or_train_model(dataset, settings, Path(sys.argv[2])).model
    validation_triples = np.random.default_rng(0).permutation(
        dataset.triples_by_role[Role.VALIDATION]
    )
    fit_triples, evaluation_triples = np.array_split(validation_triples, 2)
    triples_by_role = {
        Role.TRAINING: dataset.triples_by_role[Role.TRAINING],
        Role.VALIDATION: fit_triples,
    }
    triple_set = TripleSet.from_roles(
        triples_by_role, dataset.entity_count, len(dataset.predicate_labels)
    )
    target_coverages = np.full(triple_set.predicate_count, settings.calibrate.target)
    texts = encode_entity_texts(dataset, settings.score, Path(sys.argv[2]))
    for ablated in ("nothing", "text", *sorted(FEATURE_FAMILIES.keys() - {"model", "recency"})):
        excluded_families = [ablated] if ablated in FEATURE_FAMILIES else []
        bundle = fit_reranker_bundle(
            model, triple_set, excluded_families, None if ablated == "text" else texts
        )[0]
        scorer = Scorer(model, triple_set, bundle)
        (scores,) = compute_calibration_scores(
            scorer, Queries.from_triples(evaluation_triples), [settings.score]
        )
        calibrator = ConformalCalibrator(
            settings.calibrate, model.get_predicate_vectors(), target_coverages, scores[:0]
        )
        accumulator = calibrator.evaluate_random_splits(scores, SPLIT_COUNT, 0)
        mean_set_size = accumulator.compute_metrics(target_coverages).size
        print(
            f"without {ablated}: mean set size {mean_set_size:.0f}, log loss "
            f"{scores.scores.mean():.3f}"
        )
