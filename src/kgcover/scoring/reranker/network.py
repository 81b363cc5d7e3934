"""The reranker: a small MLP that maps a candidate's features to its logit."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import numpy as np
from numba import njit

from kgcover.common.arrays import FloatArray
from kgcover.common.numerics import F32, NJIT_OPTIONS
from kgcover.common.records import stored_as
from kgcover.common.tensor_files import TensorRecord
from kgcover.scoring.features import GRAPH_FEATURE_COUNT, MODEL_LOG_PROB, MODEL_SCALE, text_features

HIDDEN_SIZE = 16
QUERY_FEATURE_COUNT = 4
TILE_SIZE = 256
# Values for the `unroll` parameter of `_apply_mlp`.
UNROLL_GRAPH_FEATURES = (0,) * GRAPH_FEATURE_COUNT
UNROLL_ALL_FEATURES = (0,) * (GRAPH_FEATURE_COUNT + text_features.TEXT_FEATURE_COUNT)


@njit(**NJIT_OPTIONS)
def _apply_mlp(
    unroll: tuple[int, ...],
    features: FloatArray,
    hidden_weights: FloatArray,
    linear_weights: FloatArray,
    hidden_bias: FloatArray,
    output_weights: FloatArray,
    out: FloatArray,
) -> None:
    """Overwrite `out` [candidates] with the MLP's logits, TILE_SIZE candidates at a time.

    With x = features[:, :len(out)], the result is

        linear_weights @ x + output_weights @ relu(hidden_weights @ x + hidden_bias)

    `unroll` has one item for each feature, and only its length is used. A tuple's length is a
    compile-time constant in Numba, so the loops over features are unrolled.
    """
    tile = np.zeros((len(unroll), TILE_SIZE), np.float32)
    tile_logits = np.empty(TILE_SIZE, np.float32)
    for start in range(0, len(out), TILE_SIZE):
        tile_size = min(TILE_SIZE, len(out) - start)
        for feature in range(len(unroll)):
            source, target = features[feature, start : start + tile_size], tile[feature]
            for j in range(tile_size):
                target[j] = source[j]
        flat_tile = tile.reshape(-1)
        for j in range(TILE_SIZE):
            total = F32(0)
            for feature in range(len(unroll)):
                total += linear_weights[feature] * flat_tile[feature * TILE_SIZE + j]
            tile_logits[j] = total
        for unit in range(0, HIDDEN_SIZE, 2):
            weights_a, weights_b = hidden_weights[unit], hidden_weights[unit + 1]
            for j in range(TILE_SIZE):
                activation_a = hidden_bias[unit]
                activation_b = hidden_bias[unit + 1]
                for feature in range(len(unroll)):
                    activation_a += weights_a[feature] * flat_tile[feature * TILE_SIZE + j]
                    activation_b += weights_b[feature] * flat_tile[feature * TILE_SIZE + j]
                activation_a = activation_a if activation_a > 0 else F32(0)
                activation_b = activation_b if activation_b > 0 else F32(0)
                tile_logits[j] += (
                    output_weights[unit] * activation_a + output_weights[unit + 1] * activation_b
                )
        target = out[start : start + tile_size]
        for j in range(tile_size):
            target[j] = tile_logits[j]


class RerankerWeights(NamedTuple):
    """The weights of a `Reranker` as a tuple for Numba, zero-padded to all graph features."""

    hidden_weights: FloatArray
    linear_weights: FloatArray
    hidden_bias: FloatArray
    output_weights: FloatArray
    query_to_bias: FloatArray
    query_to_linear: FloatArray


@dataclass(frozen=True)
class Reranker(TensorRecord):
    """A linear term plus one hidden ReLU layer, with weights for each directed relation.

    It reads the first `feature_count` features, so a reranker stored by an older version ignores
    the features that were added later.

    Attributes:
        hidden_weights: [HIDDEN_SIZE, features]. Shared by all relations.
        linear_weights: [relations, features].
        hidden_bias: [relations, HIDDEN_SIZE].
        output_weights: [relations, HIDDEN_SIZE].
        query_to_bias: [QUERY_FEATURE_COUNT, HIDDEN_SIZE]. Maps the query features to an offset
            of `hidden_bias`.
        query_to_linear: [QUERY_FEATURE_COUNT, features]. Maps them to an offset of
            `linear_weights`.
    """

    hidden_weights: Annotated[FloatArray, stored_as("hidden")]
    linear_weights: Annotated[FloatArray, stored_as("linear")]
    hidden_bias: Annotated[FloatArray, stored_as("bias")]
    output_weights: Annotated[FloatArray, stored_as("mix")]
    query_to_bias: Annotated[FloatArray, stored_as("query_bias")]
    query_to_linear: Annotated[FloatArray, stored_as("query_linear")]

    @classmethod
    def make_identity(cls, relation_count: int, feature_count: int = GRAPH_FEATURE_COUNT) -> Self:
        """Return the reranker that reproduces the embedding model's softmax."""
        reranker = cls(
            hidden_weights=np.zeros((HIDDEN_SIZE, feature_count), np.float32),
            linear_weights=np.zeros((relation_count, feature_count), np.float32),
            hidden_bias=np.zeros((relation_count, HIDDEN_SIZE), np.float32),
            output_weights=np.zeros((relation_count, HIDDEN_SIZE), np.float32),
            query_to_bias=np.zeros((QUERY_FEATURE_COUNT, HIDDEN_SIZE), np.float32),
            query_to_linear=np.zeros((QUERY_FEATURE_COUNT, feature_count), np.float32),
        )
        reranker.linear_weights[:, MODEL_LOG_PROB] = MODEL_SCALE
        return reranker

    @property
    def feature_count(self) -> int:
        return self.hidden_weights.shape[1]

    def to_kernel_weights(self) -> RerankerWeights:
        padding = ((0, 0), (0, max(0, GRAPH_FEATURE_COUNT - self.feature_count)))
        return RerankerWeights(
            hidden_weights=np.pad(self.hidden_weights, padding),
            linear_weights=np.pad(self.linear_weights, padding),
            hidden_bias=self.hidden_bias,
            output_weights=self.output_weights,
            query_to_bias=self.query_to_bias,
            query_to_linear=np.pad(self.query_to_linear, padding),
        )


@njit(**NJIT_OPTIONS)
def compute_reranker_logits(
    weights: RerankerWeights,
    relation_id: int,
    query_features: FloatArray,
    features: FloatArray,
    out: FloatArray,
) -> None:
    """Overwrite `out` with the logits of the first len(out) candidates.

    `features` has shape [features, candidates], and `query_features` [QUERY_FEATURE_COUNT].
    """
    linear_weights = weights.linear_weights[relation_id].copy()
    hidden_bias = weights.hidden_bias[relation_id].copy()
    for k in range(QUERY_FEATURE_COUNT):
        for feature in range(len(linear_weights)):
            linear_weights[feature] += query_features[k] * weights.query_to_linear[k, feature]
        for unit in range(HIDDEN_SIZE):
            hidden_bias[unit] += query_features[k] * weights.query_to_bias[k, unit]
    if len(linear_weights) == GRAPH_FEATURE_COUNT:
        _apply_mlp(
            UNROLL_GRAPH_FEATURES,
            features,
            weights.hidden_weights,
            linear_weights,
            hidden_bias,
            weights.output_weights[relation_id],
            out,
        )
    else:
        _apply_mlp(
            UNROLL_ALL_FEATURES,
            features,
            weights.hidden_weights,
            linear_weights,
            hidden_bias,
            weights.output_weights[relation_id],
            out,
        )
