"""The reranker's training loss and its gradient.

The gradient is computed analytically in NumPy. The matrices are so small that autograd's overhead
per operation would take several times as long as the arithmetic.
"""

from typing import NamedTuple

import numpy as np
import torch

from kgcover.common.arrays import BoolArray, FloatArray, NamedArrays
from kgcover.scoring.reranker.network import Reranker
from kgcover.scoring.reranker.sampling import CandidateSample

SHRINKAGE = 30.0  # L2 penalty on each relation's difference from the shared weights.
WEIGHT_DECAY = 1.0  # L2 penalty on the shared weights in DECAYED_PARAMETERS.
# Field names of `Reranker`.
DECAYED_PARAMETERS = ("hidden_weights", "output_weights", "query_to_bias", "query_to_linear")
PER_RELATION_PARAMETERS = ("linear_weights", "hidden_bias", "output_weights")
PER_FEATURE_PARAMETERS = ("hidden_weights", "linear_weights", "query_to_linear")


class ParameterVector:
    """One flat float32 array, with a view for each weight matrix.

    Attributes:
        values: The flat array, initially zero.
        shared: The weights that all relations share, by field name of `Reranker`.
        deltas: For each of PER_RELATION_PARAMETERS, each relation's difference from `shared`.
    """

    def __init__(self, relation_count: int, feature_count: int) -> None:
        shared = vars(Reranker.make_identity(1, feature_count))
        shared_shapes = {name: weights.shape for name, weights in shared.items()}
        delta_shapes = {
            name: (relation_count, shared_shapes[name][1]) for name in PER_RELATION_PARAMETERS
        }
        shapes = [*shared_shapes.values(), *delta_shapes.values()]
        ends = np.cumsum([rows * columns for rows, columns in shapes])
        self.values = np.zeros(ends[-1], np.float32)
        segments = iter(np.split(self.values, ends[:-1]))
        self.shared = {name: next(segments).reshape(shape) for name, shape in shared_shapes.items()}
        self.deltas = {name: next(segments).reshape(shape) for name, shape in delta_shapes.items()}


class _ForwardPass(NamedTuple):
    """The values of a forward pass that the gradient needs.

    Attributes:
        output_weights: [queries, HIDDEN_SIZE]. Those of each query's relation.
        activations: [queries, HIDDEN_SIZE, candidates]. The hidden layer after the ReLU.
        logits: [queries, candidates]. With the importance weights, and a maximum of 0 in each row.
    """

    output_weights: FloatArray
    activations: FloatArray
    logits: FloatArray


def _run_forward_pass(reranker: Reranker, sample: CandidateSample) -> _ForwardPass:
    relation_ids, query_features, candidate_features, log_weights = sample
    linear = reranker.linear_weights[relation_ids] + query_features @ reranker.query_to_linear
    bias = reranker.hidden_bias[relation_ids] + query_features @ reranker.query_to_bias
    output_weights = reranker.output_weights[relation_ids]
    activations = reranker.hidden_weights @ candidate_features.mT
    activations += bias[..., None]
    # NumPy vectorizes `maximum` only if both operands are contiguous, so 0 is given as an array.
    np.maximum(activations, np.zeros(activations.shape[1:], np.float32), out=activations)
    logits = (linear[:, None] @ candidate_features.mT + output_weights[:, None] @ activations)[:, 0]
    logits += log_weights
    logits -= logits.max(1, keepdims=True)
    return _ForwardPass(output_weights, activations, logits)


def _backpropagate(forward: _ForwardPass, sample: CandidateSample) -> NamedArrays:
    """Return the gradient of the mean loss, by field name of `Reranker`.

    The gradients of PER_RELATION_PARAMETERS have a row for each query, not for each relation.
    """
    logit_gradient = np.exp(forward.logits)
    logit_gradient /= logit_gradient.sum(1, keepdims=True)
    logit_gradient[:, 0] -= 1
    logit_gradient /= len(logit_gradient)
    # [queries, HIDDEN_SIZE, candidates]. The factor `output_weights` is applied after the sums.
    gated_gradient = (forward.activations > 0).astype(np.float32)
    gated_gradient *= logit_gradient[:, None]
    linear_gradient = (logit_gradient[:, None] @ sample.candidate_features)[:, 0]
    bias_gradient = forward.output_weights * np.einsum("qhc->qh", gated_gradient)
    hidden_gradients = gated_gradient @ sample.candidate_features
    return {
        "hidden_weights": np.einsum("qh,qhf->hf", forward.output_weights, hidden_gradients),
        "linear_weights": linear_gradient,
        "hidden_bias": bias_gradient,
        "output_weights": (forward.activations @ logit_gradient[..., None])[..., 0],
        "query_to_bias": sample.query_features.T @ bias_gradient,
        "query_to_linear": sample.query_features.T @ linear_gradient,
    }


class TrainableReranker:
    """A `Reranker` parameterized as shared weights plus a delta for each directed relation.

    It starts as the identity reranker, with random hidden weights.

    Attributes:
        parameters: One tensor for the optimizer, which shares its memory with `weights.values`.
        feature_mask: [features]. 0 for a feature whose weights are fixed at zero, else 1.
    """

    def __init__(self, relation_count: int, feature_mask: BoolArray) -> None:
        feature_count = len(feature_mask)
        self.feature_mask = feature_mask.astype(np.float32)
        self.weights = ParameterVector(relation_count, feature_count)
        self.parameters = [torch.from_numpy(self.weights.values)]
        identity = Reranker.make_identity(1, feature_count)
        self.weights.shared["linear_weights"][:] = identity.linear_weights
        hidden_weights = torch.from_numpy(self.weights.shared["hidden_weights"])
        hidden_weights.normal_(0, 0.5, generator=torch.Generator().manual_seed(0))

        self._gradient = ParameterVector(relation_count, feature_count)
        self._penalties = ParameterVector(relation_count, feature_count)
        for name in DECAYED_PARAMETERS:
            self._penalties.shared[name][:] = WEIGHT_DECAY
        for penalties in self._penalties.deltas.values():
            penalties[:] = SHRINKAGE

    def _mask_features(self, arrays: NamedArrays) -> NamedArrays:
        """Return `arrays`, keyed by field name, with zeros in the columns of masked features."""
        return arrays | {name: arrays[name] * self.feature_mask for name in PER_FEATURE_PARAMETERS}

    def to_reranker(self) -> Reranker:
        """Return the reranker with the current weights."""
        weights: NamedArrays = {
            name: shared + self.weights.deltas.get(name, 0)
            for name, shared in self.weights.shared.items()
        }
        return Reranker(**self._mask_features(weights))

    def compute_losses(self, sample: CandidateSample) -> FloatArray:
        """Return [queries]: the importance-sampled softmax cross-entropy of each true answer."""
        logits = _run_forward_pass(self.to_reranker(), sample).logits
        return np.log(np.exp(logits).sum(1)) - logits[:, 0]

    def compute_gradient(self, batch: CandidateSample, penalty_weight: float) -> FloatArray:
        """Return the gradient of the mean loss of `batch` plus `penalty_weight` * the L2 penalty.

        It has the layout of `weights.values`. The next call overwrites it.
        """
        gradient = self._gradient
        np.multiply(self._penalties.values, self.weights.values, out=gradient.values)
        gradient.values *= 2 * penalty_weight
        loss_gradients = _backpropagate(_run_forward_pass(self.to_reranker(), batch), batch)
        for name, loss_gradient in self._mask_features(loss_gradients).items():
            if name in gradient.deltas:
                np.add.at(gradient.deltas[name], batch.relation_ids, loss_gradient)
                gradient.shared[name] += loss_gradient.sum(0)
            else:
                gradient.shared[name] += loss_gradient
        return gradient.values
