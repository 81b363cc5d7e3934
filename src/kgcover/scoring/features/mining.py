"""Path rules, relation co-occurrence and diffusion embeddings, mined from training triples."""

import math
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from numba import njit

from kgcover.common.arrays import FloatArray, IntArray, hash_columns
from kgcover.common.numerics import NJIT_OPTIONS
from kgcover.common.parallel import get_thread_count, map_blocks
from kgcover.common.records import stored_as
from kgcover.common.tensor_files import TensorRecord
from kgcover.data.triples import Role, TripleSet
from kgcover.scoring.features.adjacency import Adjacency, EntityRelationIndex

DIFFUSION_DIM = 64
ROUND_COUNT = 20
WHITENED_ROUND_COUNT = 5
STEPS_PER_ROUND = 4
SELF_LOOP_WEIGHT = 0.25  # The weight of an entity's own vector in each averaging step.

PATH_TABLE_SIZE = 2**18
MAX_ANCHORS_PER_RELATION = 400
# Sets the fan-out limit of two-hop paths. Beyond the limit, a neighbor's edges are subsampled.
PATH_EDGE_BUDGET = 60_000
SMOOTHING = 10  # A pseudo-count in the denominator of each path confidence.
MIN_CONFIDENCE = 0.002

RIDGE_PENALTY = 30
MAX_REGRESSED_RELATIONS = 3000


def compute_diffusion_embeddings(adjacency: Adjacency) -> FloatArray:
    """Return unit vectors [entities, DIFFUSION_DIM], or zero for an entity with no edge.

    Gaussian noise is repeatedly averaged over neighbors, until the entities of one community have
    similar vectors. Whitening in the first rounds prevents the largest communities from dominating
    every dimension.
    """
    from scipy import sparse

    degrees = np.diff(adjacency.indptr)
    entity_count = len(degrees)
    edge_weights = ((1 - SELF_LOOP_WEIGHT) / degrees.repeat(degrees)).astype(np.float32)
    transition = sparse.csr_array(
        (edge_weights, adjacency.neighbor_ids.view(np.int32), adjacency.indptr),
        (entity_count, entity_count),
    )
    transition = transition + SELF_LOOP_WEIGHT * sparse.eye_array(entity_count, dtype=np.float32)
    block_size = math.ceil(entity_count / get_thread_count())
    row_blocks = [
        transition[start : start + block_size] for start in range(0, entity_count, block_size)
    ]
    embeddings: FloatArray = np.random.default_rng(0).standard_normal(
        (entity_count, DIFFUSION_DIM), np.float32
    )
    for round_index in range(ROUND_COUNT):
        for _ in range(STEPS_PER_ROUND):
            embeddings = np.vstack(list(map_blocks(methodcaller("dot", embeddings), row_blocks)))
        embeddings -= embeddings.mean(0)
        embeddings[degrees == 0] = 0
        if round_index < WHITENED_ROUND_COUNT:
            eigenvalues, eigenvectors = np.linalg.eigh(embeddings.T @ embeddings)
            eigenvalues = eigenvalues.clip(min=1e-4 * eigenvalues.max() + 1e-20)
            embeddings = embeddings @ (eigenvectors / np.sqrt(eigenvalues))
        embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True) + 1e-20
    return embeddings


@njit(**NJIT_OPTIONS)
def hash_path(first_relation: int, second_relation: int) -> np.uint64:
    """Return the index of a two-hop relation path in a table of PATH_TABLE_SIZE entries.

    `second_relation` is -1 for a path of one edge. Collisions are not resolved.
    """
    # Paths with the same first relation are adjacent in the table, for CPU cache locality.
    base_slot = (np.uint64(first_relation) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(46)
    return (base_slot + np.uint64(second_relation + 1)) & np.uint64(PATH_TABLE_SIZE - 1)


@njit(**NJIT_OPTIONS)
def compute_fanout_limit(degree: int) -> int:
    """Return about how many edges of each neighbor to follow from an anchor of this `degree`."""
    return max(8, min(8 * PATH_EDGE_BUDGET // (degree + 1), 2000))


@njit(**NJIT_OPTIONS)
def _count_paths(
    adjacency: Adjacency, relation_id: int, anchor_ids: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Count the one-hop and two-hop paths from `anchor_ids`, by `hash_path` index.

    Returns:
        Two arrays [PATH_TABLE_SIZE]: the number of paths, and the number that end at an answer of
        their anchor for `relation_id`.
    """
    path_counts = np.zeros(PATH_TABLE_SIZE, np.float32)
    hit_counts = np.zeros(PATH_TABLE_SIZE, np.float32)
    anchor_by_answer = np.full(len(adjacency.indptr), -1, np.int32)
    for anchor_id in anchor_ids:
        start, end = adjacency.indptr[anchor_id], adjacency.indptr[anchor_id + 1]
        for edge in range(start, end):
            if adjacency.relation_ids[edge] == relation_id:
                anchor_by_answer[adjacency.neighbor_ids[edge]] = anchor_id
        fanout_limit = compute_fanout_limit(end - start)
        for edge in range(start, end):
            middle_id = adjacency.neighbor_ids[edge]
            first_relation = adjacency.relation_ids[edge]
            if first_relation != relation_id:
                slot_index = hash_path(first_relation, -1)
                path_counts[slot_index] += 1
                hit_counts[slot_index] += anchor_by_answer[middle_id] == anchor_id
            middle_start, middle_end = adjacency.indptr[middle_id], adjacency.indptr[middle_id + 1]
            stride = 1 + (middle_end - middle_start) // fanout_limit
            for second_edge in range(middle_start, middle_end, stride):
                target_id = adjacency.neighbor_ids[second_edge]
                if target_id != anchor_id and target_id != middle_id and middle_id != anchor_id:
                    slot_index = hash_path(first_relation, adjacency.relation_ids[second_edge])
                    path_counts[slot_index] += 1
                    hit_counts[slot_index] += anchor_by_answer[target_id] == anchor_id
    return path_counts, hit_counts


def _fit_cooccurrence_weights(
    cooccurrence: Any, target_ids: IntArray, predictor_ids: IntArray
) -> FloatArray:
    """Return the ridge weight of each (target_ids[i], predictor_ids[i]) pair of relations.

    Each relation's indicator is regressed on all the others in closed form. `cooccurrence` is a
    sparse matrix [relations, relations] that counts the entities with both relations. Only the
    MAX_REGRESSED_RELATIONS most frequent take part; a pair with any other relation has weight 0.
    """
    frequent_ids = np.argsort(-cooccurrence.diagonal(), kind="stable")[:MAX_REGRESSED_RELATIONS]
    gram = cooccurrence[frequent_ids][:, frequent_ids].toarray()
    inverse = np.linalg.inv(gram + RIDGE_PENALTY * np.eye(len(frequent_ids)))
    weights = np.pad(-inverse / inverse.diagonal()[:, None], (0, 1))
    index_by_relation = np.full(cooccurrence.shape[0], -1)
    index_by_relation[frequent_ids] = np.arange(len(frequent_ids))
    pair_weights = weights[index_by_relation[target_ids], index_by_relation[predictor_ids]]
    return pair_weights.astype(np.float32)


def _mine_paths(
    adjacency: Adjacency, relation_index: EntityRelationIndex
) -> tuple[IntArray, IntArray, FloatArray]:
    """Return the path table of `MinedRules`: its row offsets, slots and confidences."""
    entity_ids = relation_index.entity_ids.view(np.int32)

    def mine_relation(relation_id: int) -> tuple[IntArray, FloatArray]:
        anchor_ids = entity_ids[relation_index.get_relation_pairs(relation_id)]
        order = np.argsort(hash_columns(anchor_ids, relation_id))
        anchor_ids = anchor_ids[order[:MAX_ANCHORS_PER_RELATION]]
        path_counts, hit_counts = _count_paths(adjacency, relation_id, anchor_ids)
        slots = np.flatnonzero(hit_counts > MIN_CONFIDENCE * (path_counts + SMOOTHING))
        return slots.astype(np.int32), hit_counts[slots] / (path_counts[slots] + SMOOTHING)

    rows = map_blocks(mine_relation, range(adjacency.relation_count))
    slots, confidences = zip(*rows, strict=True)
    return np.cumsum([0, *map(len, slots)]), np.concatenate(slots), np.concatenate(confidences)


def _mine_cooccurrence(
    relation_index: EntityRelationIndex, entity_count: int, relation_count: int
) -> tuple[IntArray, IntArray, FloatArray, FloatArray]:
    """Return the co-occurrence table of `MinedRules`: offsets, relations, confidences, weights."""
    from scipy import sparse

    coordinates = relation_index.entity_ids.view(np.int32), relation_index.relation_ids
    ones = np.ones(len(relation_index.entity_ids), np.float32)
    incidence = sparse.csr_array((ones, coordinates), (entity_count, relation_count))
    cooccurrence = (incidence.T @ incidence).tocsr()
    # An entity answers a relation if it has an edge of the inverse relation.
    inverse_ids = np.arange(relation_count) ^ 1
    table = cooccurrence[inverse_ids]
    entity_counts = cooccurrence.diagonal()
    confidences = (table.data / (entity_counts[table.indices] + 2)).astype(np.float32)
    target_ids = inverse_ids.repeat(np.diff(table.indptr))
    weights = _fit_cooccurrence_weights(cooccurrence, target_ids, table.indices)
    return table.indptr, table.indices, confidences, weights


class RuleTables(NamedTuple):
    """The two CSR tables of `MinedRules`, as a tuple for Numba."""

    path_indptr: IntArray
    path_slots: IntArray
    path_confidences: FloatArray
    cooccurrence_indptr: IntArray
    cooccurrence_relation_ids: IntArray
    cooccurrence_confidences: FloatArray
    cooccurrence_weights: FloatArray


@dataclass(frozen=True)
class MinedRules(TensorRecord):
    """Two CSR tables with a row for each directed relation, and the diffusion embeddings.

    Attributes:
        path_indptr: [relations + 1]. Row offsets of the path table.
        path_slots: The `hash_path` index of each path.
        path_confidences: The probability that the path ends at an answer of the row's relation.
        cooccurrence_indptr: [relations + 1]. Row offsets of the co-occurrence table.
        cooccurrence_relation_ids: The co-occurring relation of each entry.
        cooccurrence_confidences: The probability that an entity with an edge of that relation is
            an answer of the row's relation.
        cooccurrence_weights: That relation's weight in a ridge regression of the same event on
            all of an entity's relations.
        diffusion_embeddings: [entities at training, DIFFUSION_DIM]. Empty in release format 1.
    """

    path_indptr: Annotated[IntArray, stored_as("path_starts")]
    path_slots: Annotated[IntArray, stored_as("path_slots")]
    path_confidences: Annotated[FloatArray, stored_as("path_confidence")]
    cooccurrence_indptr: Annotated[IntArray, stored_as("sign_starts")]
    cooccurrence_relation_ids: Annotated[IntArray, stored_as("sign_groups")]
    cooccurrence_confidences: Annotated[FloatArray, stored_as("sign_confidence")]
    cooccurrence_weights: Annotated[FloatArray, stored_as("sign_weight")]
    diffusion_embeddings: Annotated[FloatArray, stored_as("places")] = field(
        default_factory=lambda: np.zeros((0, 0), np.float32)
    )

    @classmethod
    def from_triples(cls, training: TripleSet) -> Self:
        """Mine the rules from the triples of `training` that have the role TRAINING."""
        adjacency = Adjacency.from_triples(training, training.role == Role.TRAINING)
        relation_index = EntityRelationIndex.from_adjacency(adjacency)
        path_indptr, path_slots, path_confidences = _mine_paths(adjacency, relation_index)
        indptr, relation_ids, confidences, weights = _mine_cooccurrence(
            relation_index, training.entity_count, adjacency.relation_count
        )
        return cls(
            path_indptr=path_indptr,
            path_slots=path_slots,
            path_confidences=path_confidences,
            cooccurrence_indptr=indptr,
            cooccurrence_relation_ids=relation_ids,
            cooccurrence_confidences=confidences,
            cooccurrence_weights=weights,
            diffusion_embeddings=compute_diffusion_embeddings(adjacency),
        )

    def to_tables(self) -> RuleTables:
        """Return the tables as contiguous arrays of fixed dtypes, so that kernels compile once."""
        return RuleTables(
            np.ascontiguousarray(self.path_indptr, np.int64),
            np.ascontiguousarray(self.path_slots, np.int32),
            np.ascontiguousarray(self.path_confidences, np.float32),
            np.ascontiguousarray(self.cooccurrence_indptr, np.int64),
            np.ascontiguousarray(self.cooccurrence_relation_ids, np.int32),
            np.ascontiguousarray(self.cooccurrence_confidences, np.float32),
            np.ascontiguousarray(self.cooccurrence_weights, np.float32),
        )

    def get_diffusion_embeddings(self, anchor_ids: IntArray) -> FloatArray:
        """Return [anchors, dim], with zeros for an anchor that has no diffusion embedding."""
        has_embedding = anchor_ids < len(self.diffusion_embeddings)
        embeddings = np.zeros((len(anchor_ids), self.diffusion_embeddings.shape[1]), np.float32)
        embeddings[has_embedding] = self.diffusion_embeddings[anchor_ids[has_embedding]]
        return embeddings

    def compute_diffusion_cosines(self, anchor_ids: IntArray) -> FloatArray:
        """Return the cosine similarities [anchors, entities with a diffusion embedding]."""
        return self.get_diffusion_embeddings(anchor_ids) @ self.diffusion_embeddings.T

    def build_path_table(self, relation_id: int) -> FloatArray:
        """Return the path confidences of `relation_id` as a dense array [PATH_TABLE_SIZE]."""
        table = np.zeros(PATH_TABLE_SIZE, np.float32)
        span = slice(*self.path_indptr[relation_id : relation_id + 2])
        table[self.path_slots[span]] = self.path_confidences[span]
        return table
