"""Fitting the reranker, and distilling it into the retrieval score."""

import numpy as np
import torch
from graphs import make_clustered_training_set

from kgcover.models.model import EmbeddingModel
from kgcover.scoring.reranker import trainable
from kgcover.scoring.reranker.sampling import CandidateSample
from kgcover.scoring.reranker.training import fit_reranker_bundle
from kgcover.scoring.retrieval import distillation

RELATION_COUNT = 4
FEATURE_COUNT = 5


def make_random_sample(rng, query_count=30, candidate_count=12):
    return CandidateSample(
        relation_ids=rng.integers(RELATION_COUNT, size=query_count),
        query_features=rng.random((query_count, 4), "f4"),
        candidate_features=rng.random((query_count, candidate_count, FEATURE_COUNT), "f4"),
        log_weights=rng.random((query_count, candidate_count), "f4"),
    )


def compute_reference_losses(shared, deltas, feature_mask, sample):
    """Return the loss of each query, in operations that autograd can differentiate."""
    relation_ids, query_features, features, log_weights = map(torch.as_tensor, sample)
    features = features * feature_mask
    per_query = {name: (shared[name] + delta)[relation_ids] for name, delta in deltas.items()}
    linear = per_query["linear_weights"] + query_features @ shared["query_to_linear"]
    bias = per_query["hidden_bias"] + query_features @ shared["query_to_bias"]
    hidden = (features @ shared["hidden_weights"].T + bias[:, None]).relu()
    logits = features @ linear[..., None] + hidden @ per_query["output_weights"][..., None]
    return -(logits[..., 0] + log_weights).log_softmax(1)[:, 0]


def test_analytic_gradient_matches_autograd():
    rng = np.random.default_rng(0)
    sample = make_random_sample(rng)
    network = trainable.TrainableReranker(RELATION_COUNT, np.arange(FEATURE_COUNT) != 2)
    network.weights.values[:] = rng.normal(0, 0.5, len(network.weights.values))
    shared, deltas = (
        {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}
        for arrays in (network.weights.shared, network.weights.deltas)
    )
    losses = compute_reference_losses(
        shared, deltas, torch.from_numpy(network.feature_mask), sample
    )
    shrinkage = sum(delta.square().sum() for delta in deltas.values())
    decay = sum(shared[name].square().sum() for name in trainable.DECAYED_PARAMETERS)
    penalty = trainable.SHRINKAGE * shrinkage + trainable.WEIGHT_DECAY * decay
    gradients = torch.autograd.grad(
        losses.mean() + 0.01 * penalty, [*shared.values(), *deltas.values()]
    )
    expected = torch.cat([gradient.flatten() for gradient in gradients]).numpy()
    assert np.allclose(network.compute_losses(sample), losses.detach().numpy(), atol=1e-5)
    assert np.allclose(network.compute_gradient(sample, 0.01), expected, atol=1e-5)


def test_fitting_twice_gives_equal_weights():
    rng = np.random.default_rng(0)
    triple_set = make_clustered_training_set()
    triple_set = triple_set.filter_rows(
        np.arange(len(triple_set.role)) < len(triple_set.role) - 250
    )
    embeddings = (rng.standard_normal((row_count, 8), "f4") for row_count in (300, 6))
    model = EmbeddingModel("complex", {}, *embeddings)
    first, second = (fit_reranker_bundle(model, triple_set, [])[0].reranker for _ in range(2))
    assert first.output_weights.any()  # It is not the identity reranker.
    for name, weights in vars(first).items():
        assert np.array_equal(weights, getattr(second, name)), name


def test_distillation_solver_recovers_linear_teacher():
    sample = make_random_sample(np.random.default_rng(0), query_count=200)
    teacher_weights = np.array([8, -4, 0, 2, 1], np.float32)
    logits = sample.candidate_features @ teacher_weights + sample.log_weights
    teacher_probs = torch.tensor(logits).softmax(1).numpy()
    weak_prior = distillation._Gaussian(np.zeros(FEATURE_COUNT), 1e-4 * np.eye(FEATURE_COUNT))
    weights, hessian = distillation._minimize_cross_entropy(sample, teacher_probs, weak_prior)
    error = weights - teacher_weights
    excess_loss_per_query = error @ hessian @ error / 2 / len(logits)
    assert excess_loss_per_query < 2 * distillation.LOSS_TOLERANCE
