"""An inverted file (IVF) index: entity embeddings clustered into cells, with their centroids."""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import numpy as np

from kgcover.common.arrays import BoolArray, FloatArray, IntArray
from kgcover.common.parallel import map_blocks
from kgcover.common.records import stored_as
from kgcover.common.tensor_files import TensorRecord
from kgcover.data.entity_types import EntityTypes
from kgcover.data.queries import Queries
from kgcover.scoring.features.adjacency import build_indptr

# The cell count is this multiple of the square root of the entity count.
CELLS_PER_SQRT_ENTITIES = 10
MAX_CELLS = 60_000  # Cell ids must fit in uint16.
KMEANS_ITERATIONS = 4
SAMPLES_PER_CELL = 32
BLOCK_SIZE = 1024


def _normalize_rows(vectors: FloatArray) -> FloatArray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + np.float32(1e-20))


def _assign_cells(vectors: FloatArray, centroids: FloatArray) -> IntArray:
    """Return the index of the centroid with the highest cosine similarity to each vector.

    With Euclidean distance, a heterogeneous cell's short centroid would attract ever more members.
    """
    unit_centroids = _normalize_rows(centroids)

    def assign_block(start: int) -> IntArray:
        return (vectors[start : start + BLOCK_SIZE] @ unit_centroids.T).argmax(1)

    return np.concatenate(list(map_blocks(assign_block, range(0, len(vectors), BLOCK_SIZE))))


def _compute_cell_means(vectors: FloatArray, cell_ids: IntArray, cell_count: int) -> FloatArray:
    """Return [cell_count, dim]: the mean of each cell's `vectors`, or zero for an empty cell."""
    from scipy import sparse

    weights = (1 / np.bincount(cell_ids, minlength=cell_count)[cell_ids]).astype(np.float32)
    coordinates = cell_ids, np.arange(len(cell_ids))
    return sparse.csr_array((weights, coordinates), (cell_count, len(cell_ids))) @ vectors


@dataclass(frozen=True)
class IvfIndex(TensorRecord):
    """A clustering of the model's entities.

    Attributes:
        cell_ids: [model entities]. The cell of each entity.
        centroids: [cells, dim]. The mean entity embedding of each cell.
        diffusion_centroids: [cells, DIFFUSION_DIM]. The mean diffusion embedding of each cell.
    """

    cell_ids: Annotated[IntArray, stored_as("cell")]
    centroids: Annotated[FloatArray, stored_as("centres")]
    diffusion_centroids: Annotated[FloatArray, stored_as("centre_places")]

    @classmethod
    def from_embeddings(
        cls, entity_embeddings: FloatArray, diffusion_embeddings: FloatArray
    ) -> Self:
        """Cluster `entity_embeddings` by spherical k-means, fitted on a sample.

        The order of summation, and so the result, does not depend on thread scheduling.
        """
        cell_count = min(
            int(CELLS_PER_SQRT_ENTITIES * len(entity_embeddings) ** 0.5),
            math.ceil(len(entity_embeddings) / 4),
            MAX_CELLS,
        )
        permutation = np.random.default_rng(0).permutation(len(entity_embeddings))
        sample = _normalize_rows(entity_embeddings[permutation[: SAMPLES_PER_CELL * cell_count]])
        centroids = sample[:cell_count]
        for _ in range(KMEANS_ITERATIONS):
            centroids = _compute_cell_means(sample, _assign_cells(sample, centroids), cell_count)
        cell_ids = _assign_cells(entity_embeddings, centroids).astype(np.int32)
        return cls(
            cell_ids,
            _compute_cell_means(entity_embeddings, cell_ids, cell_count),
            _compute_cell_means(diffusion_embeddings, cell_ids, cell_count),
        )


class InvertedLists(NamedTuple):
    """The entities of a graph, grouped by IVF cell.

    Two extra cells follow those of the `IvfIndex`. Both hold entities without an embedding: the
    last has the cold-start ones, and the other has the rest.

    Attributes:
        cell_ids: [entities]. The cell of each entity.
        indptr: [cells + 1]. Cell c has the members entity_ids[indptr[c]:indptr[c + 1]].
        first_seen_times: [entities]. An entity is a candidate only from this time on.
        type_ids: [entities]. Each entity's column in `is_type_allowed`.
        is_type_allowed: [relations, types]. Whether the type may answer the relation.
    """

    cell_ids: IntArray
    indptr: IntArray
    entity_ids: IntArray
    first_seen_times: IntArray
    type_ids: IntArray
    is_type_allowed: BoolArray

    @classmethod
    def from_index(
        cls,
        ivf_index: IvfIndex,
        has_embedding: BoolArray,
        is_cold_start: BoolArray,
        first_seen_times: IntArray,
        entity_types: EntityTypes,
    ) -> Self:
        cell_count = len(ivf_index.centroids)
        cell_ids = np.pad(ivf_index.cell_ids, (0, len(has_embedding) - len(ivf_index.cell_ids)))
        cell_ids = np.where(has_embedding, cell_ids, cell_count + is_cold_start).astype(np.uint16)
        indptr = build_indptr(cell_ids, cell_count + 2)
        entity_ids = np.argsort(cell_ids, kind="stable").astype(np.uint32)
        return cls(
            cell_ids,
            indptr,
            entity_ids,
            first_seen_times,
            entity_types.type_ids,
            entity_types.is_allowed,
        )


class CandidateCounter:
    """Counts the candidates in each cell, visiting only the entities first seen after time 0."""

    def __init__(self, inverted_lists: InvertedLists) -> None:
        self.inverted_lists = inverted_lists
        self.later_entity_ids = np.flatnonzero(inverted_lists.first_seen_times > 0)
        self.total_counts = self._count_by_type(np.arange(len(inverted_lists.cell_ids)))

    def _count_by_type(self, entity_ids: IntArray) -> FloatArray:
        """Return [types, cells]: how many of `entity_ids` have each type and cell."""
        inverted_lists = self.inverted_lists
        shape = inverted_lists.is_type_allowed.shape[1], len(inverted_lists.indptr) - 1
        flat_indices = np.ravel_multi_index(
            (inverted_lists.type_ids[entity_ids], inverted_lists.cell_ids[entity_ids]), shape
        )
        return np.bincount(flat_indices, minlength=shape[0] * shape[1]).reshape(shape).astype(float)

    def count_candidates(self, block: Queries) -> IntArray:
        """Return [queries, cells]: the members of an allowed type at each query's time."""
        counts = np.empty((len(block), self.total_counts.shape[1]), np.int32)
        later_times = self.inverted_lists.first_seen_times[self.later_entity_ids]
        is_type_allowed = self.inverted_lists.is_type_allowed
        for time in np.unique(block.time):
            future_ids = self.later_entity_ids[later_times > time]
            present_counts = self.total_counts - self._count_by_type(future_ids)
            rows = block.time == time
            counts[rows] = is_type_allowed[block.relation_ids[rows]] @ present_counts
        return counts
