"""`python -m kgcover.warmup` precompiles the Numba kernels, to speed up the first run."""

import numpy as np

from kgcover.conformal.calibrator import ConformalCalibrator
from kgcover.data.triples import Role, TripleSet
from kgcover.inference.anchor_typicality import AnchorCompatibility
from kgcover.models.model import EmbeddingModel
from kgcover.scoring.answer_sets import evaluate_answers
from kgcover.scoring.calibration import compute_calibration_scores
from kgcover.scoring.features.mining import MinedRules
from kgcover.scoring.reranker.network import Reranker
from kgcover.scoring.reranker.sampling import CandidateSample
from kgcover.scoring.retrieval.distillation import fit_retrieval_weights
from kgcover.scoring.retrieval.ivf_index import IvfIndex
from kgcover.scoring.retrieval.retriever import Retriever
from kgcover.scoring.runtime import RerankerBundle
from kgcover.scoring.scorer import Scorer
from kgcover.settings import CalibrateSettings, ScoreSettings


def compile_kernels() -> None:
    """Score and calibrate a cycle graph of 8 entities, which fills Numba's on-disk cache."""
    cycle_triples = np.array([[entity_id, 0, (entity_id + 1) % 8] for entity_id in range(8)])
    triple_set = TripleSet.from_roles({Role.TRAINING: cycle_triples}, 8, 1)
    model = EmbeddingModel("complex", {}, np.ones((8, 4), np.float32), np.ones((2, 4), np.float32))
    rules = MinedRules.from_triples(triple_set)
    reranker = Reranker.make_identity(2)
    queries = triple_set.make_queries(Role.TRAINING)
    retriever = Retriever(
        reranker.linear_weights,
        min_log_prob=-9.0,
        min_retrieved=2,
        max_retrieved=4,
        is_exhaustive=np.zeros(2, bool),
    )
    ivf_index = IvfIndex.from_embeddings(model.entity_embeddings, rules.diffusion_embeddings)
    for bundle in (
        RerankerBundle(rules, reranker),
        RerankerBundle(rules, reranker, None, retriever, ivf_index),
    ):
        scorer = Scorer(model, triple_set, bundle)
        (calibration_scores,) = compute_calibration_scores(scorer, queries, [ScoreSettings()])
        calibrator = ConformalCalibrator(
            CalibrateSettings(), model.get_predicate_vectors(), np.array([0.9]), calibration_scores
        )
        calibrator.evaluate_random_splits(calibration_scores, 1, 0)
        evaluate_answers(calibrator.calibrate(calibration_scores), ScoreSettings(), scorer, queries)
    fit_retrieval_weights(bundle, CandidateSample.from_queries(scorer, queries))
    AnchorCompatibility(scorer.layout.relation_index).is_outlier(0, 0)
    AnchorCompatibility(scorer.layout.relation_index).compute_scores(0, np.arange(8))


if __name__ == "__main__":
    compile_kernels()
