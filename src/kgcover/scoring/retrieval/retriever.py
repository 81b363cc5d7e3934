"""The retrieval score, which selects the candidates to rerank and scores all the others."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numba import njit

from kgcover.common.arrays import BoolArray, FloatArray, IntArray
from kgcover.common.numerics import F32, NJIT_OPTIONS, approximate_log1p
from kgcover.common.records import stored_as
from kgcover.common.tensor_files import TensorRecord
from kgcover.scoring.features.buffers import SEGMENT_COUNT, ScratchBuffers
from kgcover.scoring.features.random_walks import SEGMENT_FEATURE_BOUNDS

MAX_BISECTION_STEPS = 12


@dataclass(frozen=True)
class Retriever(TensorRecord):
    """A linear first-stage scorer, and the limits on how many candidates it retrieves.

    Attributes:
        weights: [relations, features].
        min_log_prob: Candidates with a retrieval log-probability above this are retrieved,
            subject to the two limits.
        min_retrieved: An approximate lower limit on the number of retrieved candidates.
        max_retrieved: A strict upper limit.
        is_exhaustive: [relations]. Whether to skip retrieval and rerank every candidate.
    """

    weights: Annotated[FloatArray, stored_as("cheap")]
    min_log_prob: Annotated[float, stored_as("floor")]
    min_retrieved: Annotated[int, stored_as("fewest")]
    max_retrieved: Annotated[int, stored_as("most")]
    is_exhaustive: Annotated[BoolArray, stored_as("hard")]


@njit(**NJIT_OPTIONS)
def add_weighted_feature(
    raw_values: FloatArray, scale: float, weight: float, out: FloatArray
) -> None:
    """Add `weight` times `raw_values` to `out`, log-compressed unless `scale` is 0."""
    if weight and scale:
        for j in range(len(out)):
            out[j] += weight * approximate_log1p(raw_values[j], scale)
    elif weight:
        for j in range(len(out)):
            out[j] += weight * raw_values[j]


@njit(**NJIT_OPTIONS)
def add_walk_scores(
    buffers: ScratchBuffers, scales: FloatArray, weights: FloatArray, out: FloatArray
) -> None:
    """Add the walk features' part of the retrieval score to `out` [entities].

    Only the entities that the walk visited change. `scales` and `weights` have shape [features].
    """
    for segment in range(SEGMENT_COUNT):
        start, end = buffers.segment_indptr[segment], buffers.segment_indptr[segment + 1]
        visited_ids = buffers.visited_ids[start:end]
        for feature in range(SEGMENT_FEATURE_BOUNDS[segment], SEGMENT_FEATURE_BOUNDS[segment + 1]):
            raw_values = buffers.raw_features[feature]
            scale = scales[feature]
            weight = weights[feature]
            if 8 * len(visited_ids) > len(out):
                add_weighted_feature(raw_values, scale, weight, out)
            else:
                for entity_id in visited_ids:
                    value = raw_values[entity_id]
                    out[entity_id] += weight * (approximate_log1p(value, scale) if scale else value)


@njit(**NJIT_OPTIONS)
def _count_above(scores: FloatArray, multiplicities: IntArray, cutoff: float) -> int:
    """Return the number of candidates whose score exceeds `cutoff`; see `find_cutoff`."""
    count = np.int32(0)
    cutoff_f32 = F32(cutoff)
    for j in range(len(multiplicities)):
        count = np.int32(count + (multiplicities[j] if scores[j] > cutoff_f32 else np.int32(0)))
    single_scores = scores[len(multiplicities) :]
    for j in range(len(single_scores)):
        count = np.int32(count + np.int32(single_scores[j] > cutoff_f32))
    return int(count)


@njit(**NJIT_OPTIONS)
def find_cutoff(
    scores: FloatArray,
    multiplicities: IntArray,
    max_score: float,
    cutoff: float,
    count_bounds: tuple[int, int],
) -> float:
    """Return a cutoff such that the number of candidates above it is within `count_bounds`.

    The bisection starts at `cutoff`. The first len(multiplicities) `scores` each represent that
    many candidates, and the others one each. With ties the count may be below count_bounds[0], but
    it never exceeds count_bounds[1].
    """
    high, low = max_score, -np.inf
    for _ in range(MAX_BISECTION_STEPS):
        cutoff = np.float64(F32(cutoff))
        count = _count_above(scores, multiplicities, cutoff)
        if count > count_bounds[1]:
            low = cutoff
        elif count < count_bounds[0]:
            high = cutoff
        else:
            return cutoff
        cutoff = high - 2 if low == -np.inf else (high + low) / 2
    return high


@njit(**NJIT_OPTIONS)
def compute_score_offset(
    reranker_scores: FloatArray, retrieval_scores: FloatArray, cutoff: float
) -> float:
    """Return the offset that aligns the retrieval scores with the reranker scores at `cutoff`.

    It is their mean difference over the retrieved candidates, weighted by closeness to `cutoff`.
    """
    weighted_sum = weight_sum = 0.0
    for j in range(len(reranker_scores)):
        weight = 1 / (1 + (retrieval_scores[j] - cutoff) ** 2) ** 2
        weighted_sum += weight * (reranker_scores[j] - retrieval_scores[j])
        weight_sum += weight
    return weighted_sum / weight_sum if weight_sum else 0.0
