"""Distill the reranker into the retrieval score, which is linear in the same features."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kgcover.common.arrays import FloatArray, split_indices_by_group
from kgcover.scoring.reranker.network import RerankerWeights, compute_reranker_logits
from kgcover.scoring.reranker.sampling import CandidateSample
from kgcover.scoring.runtime import RerankerBundle

MAX_SHARED_QUERIES = 2000
MAX_QUERIES_PER_RELATION = 300
# The shared weights are each relation's prior, with the strength of this many queries.
PRIOR_QUERY_COUNT = 5
MAX_ITERATIONS = 25
# The solver stops when a Newton step would lower the loss per query by about half of this.
LOSS_TOLERANCE = 1e-3
RIDGE_PENALTY = 1e-4


class _Gaussian(NamedTuple):
    """A Gaussian over the weights, with `mean` [features] and `precision` [features, features]."""

    mean: FloatArray
    precision: FloatArray


class _Objective(NamedTuple):
    """The loss and its derivatives at one point."""

    loss: float
    gradient: FloatArray
    hessian: FloatArray


def _log_softmax(logits: FloatArray) -> FloatArray:
    logits = logits - logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def _evaluate_objective(
    weights: FloatArray, sample: CandidateSample, teacher_probs: FloatArray, prior: _Gaussian
) -> _Objective:
    """Evaluate the summed cross-entropy with `teacher_probs`, minus the log density of `prior`."""
    candidate_features = sample.candidate_features
    flat_features = candidate_features.reshape(-1, len(weights))
    log_probs = _log_softmax(candidate_features @ weights.astype(np.float32) + sample.log_weights)
    probs = np.exp(log_probs)
    centered = candidate_features - probs[:, None] @ candidate_features
    centered *= np.sqrt(probs)[..., None]
    centered = centered.reshape(flat_features.shape)
    prior_gradient = prior.precision @ (weights - prior.mean)
    return _Objective(
        loss=float((weights - prior.mean) @ prior_gradient / 2 - (teacher_probs * log_probs).sum()),
        gradient=(probs - teacher_probs).ravel() @ flat_features + prior_gradient,
        hessian=centered.T @ centered + prior.precision,
    )


def _minimize_cross_entropy(
    sample: CandidateSample, teacher_probs: FloatArray, prior: _Gaussian
) -> _Gaussian:
    """Return the linear weights whose softmax best matches `teacher_probs`, with the Hessian.

    `teacher_probs` has shape [queries, sampled candidates]. The solver starts at `prior.mean`. It
    works in coordinates in which the initial Hessian is the identity, so that its trust region and
    its tolerance do not depend on the scales of the features.
    """
    from scipy.optimize import minimize

    @lru_cache(maxsize=2)
    def evaluate_weights(*weights: float) -> _Objective:
        return _evaluate_objective(np.array(weights), sample, teacher_probs, prior)

    eigenvalues, eigenvectors = np.linalg.eigh(evaluate_weights(*prior.mean).hessian)
    basis = eigenvectors / np.sqrt(eigenvalues.clip(min=RIDGE_PENALTY))

    def evaluate_coordinates(coordinates: FloatArray) -> _Objective:
        return evaluate_weights(*prior.mean + basis @ coordinates)

    query_count = len(teacher_probs)
    result = minimize(
        lambda coordinates: evaluate_coordinates(coordinates).loss,
        np.zeros(len(basis)),
        method="trust-exact",
        jac=lambda coordinates: evaluate_coordinates(coordinates).gradient @ basis,
        hess=lambda coordinates: basis.T @ evaluate_coordinates(coordinates).hessian @ basis,
        options={
            "gtol": np.sqrt(LOSS_TOLERANCE * query_count),
            "initial_trust_radius": np.sqrt(query_count),
            "maxiter": MAX_ITERATIONS,
        },
    )
    return _Gaussian(prior.mean + basis @ result.x, evaluate_coordinates(result.x).hessian)


def _compute_teacher_logits(teacher: RerankerWeights, sample: CandidateSample) -> FloatArray:
    """Return the reranker's logits [queries, sampled candidates]."""
    logits = np.empty(sample.log_weights.shape, np.float32)
    for row, relation_id in enumerate(sample.relation_ids):
        feature_matrix = np.ascontiguousarray(sample.candidate_features[row].T)
        compute_reranker_logits(
            teacher, relation_id, sample.query_features[row], feature_matrix, logits[row]
        )
    return logits


def _distill_weights(
    teacher: RerankerWeights, sample: CandidateSample, prior: _Gaussian
) -> _Gaussian:
    """Return the Laplace approximation of the posterior of the linear weights, given `sample`."""
    teacher_logits = _compute_teacher_logits(teacher, sample)
    teacher_probs = np.exp(_log_softmax(teacher_logits + sample.log_weights))
    # Cross-entropy ignores the order of improbable candidates, so add a squared logit error. That
    # term is quadratic in the weights, and so it merges with the prior.
    _, candidate_count, feature_count = sample.candidate_features.shape
    centered = sample.candidate_features - sample.candidate_features.mean(1, keepdims=True)
    centered = centered.reshape(-1, feature_count)
    precision = prior.precision + centered.T @ centered / candidate_count
    logit_covariance = teacher_logits.ravel() @ centered / candidate_count
    mean = np.linalg.solve(precision, logit_covariance + prior.precision @ prior.mean)
    return _minimize_cross_entropy(sample, teacher_probs, _Gaussian(mean, precision))


def fit_retrieval_weights(bundle: RerankerBundle, sample: CandidateSample) -> FloatArray:
    """Return the retrieval weights [relations, features].

    The targets are the reranker's probabilities; the true answers are not used as labels.
    """
    teacher = bundle.reranker.to_kernel_weights()
    relation_count = len(teacher.linear_weights)
    shared_sample = sample.select_rows(slice(MAX_SHARED_QUERIES))
    query_count, _, feature_count = shared_sample.candidate_features.shape
    ridge_prior = _Gaussian(
        np.zeros(feature_count), RIDGE_PENALTY * query_count * np.eye(feature_count)
    )
    shared = _distill_weights(teacher, shared_sample, ridge_prior)
    relation_prior = _Gaussian(shared.mean, shared.precision * PRIOR_QUERY_COUNT / query_count)
    weights = np.tile(shared.mean, (relation_count, 1)).astype(np.float32)
    for relation_id, rows in enumerate(split_indices_by_group(sample.relation_ids, relation_count)):
        if len(rows):
            relation_sample = sample.select_rows(rows[:MAX_QUERIES_PER_RELATION])
            weights[relation_id] = _distill_weights(teacher, relation_sample, relation_prior).mean
    return weights
