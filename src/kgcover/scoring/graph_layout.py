"""The indexed form of a graph that scoring uses, so that no query has to scan the triples."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import numpy as np

from kgcover.common.arrays import BoolArray, IntArray, expand_ranges
from kgcover.common.records import stored_as
from kgcover.common.tensor_files import TensorRecord, has_tensors, save_tensors
from kgcover.data.queries import AnswerIndex, Queries
from kgcover.data.triples import Role, TripleSet
from kgcover.scoring.features.adjacency import Adjacency, EdgeHistory, EntityRelationIndex

# A smaller layout is fast to rebuild, so releases omit it to save disk space.
MIN_TRIPLES_TO_STORE = 500_000


class EntityMetadata(NamedTuple):
    """Per-entity arrays, each of shape [entities].

    Attributes:
        first_seen_times: Time of the entity's first context edge, or INFINITE_TIME.
        has_embedding: Whether the entity occurs in a training triple.
        is_cold_start: Whether the entity is too new for the ordinary thresholds.
    """

    first_seen_times: Annotated[IntArray, stored_as("since")]
    has_embedding: Annotated[BoolArray, stored_as("embedded")]
    is_cold_start: Annotated[BoolArray, stored_as("newcomers")]


@dataclass(frozen=True)
class GraphLayout(TensorRecord):
    """The indexes and masks that scoring needs of a `TripleSet`.

    Attributes:
        is_predicate_trained: [predicates]. Whether the predicate has a training triple.
        masked_triples: [n, 3]. Triples that are known answers but that no feature may read.
        masked_times: [n]. The time of each masked triple.
        inverse_predicates: [pairs, 2]. Predicates that are each other's inverse.
        cold_start_degree: As in `TripleSet`, but -1 if there are no cold-start entities.
    """

    adjacency: Annotated[Adjacency, stored_as("context.")]
    relation_index: Annotated[EntityRelationIndex, stored_as("kinds.")]
    history: Annotated[EdgeHistory, stored_as("history.")]
    entity_metadata: Annotated[EntityMetadata, stored_as("marks.")]
    is_predicate_trained: Annotated[BoolArray, stored_as("trained.")]
    masked_triples: Annotated[IntArray, stored_as("hidden.")]
    masked_times: Annotated[IntArray, stored_as("hidden_time.")]
    retracted_triples: Annotated[IntArray, stored_as("retracted.")]
    inverse_predicates: Annotated[IntArray, stored_as("mirrors.")]
    cold_start_degree: Annotated[int, stored_as("newcomer_degree.")]

    @classmethod
    def from_triples(cls, triple_set: TripleSet) -> Self:
        """Build the layout of `triple_set`."""
        adjacency = Adjacency.from_triples(triple_set)
        is_masked = triple_set.is_masked & (triple_set.role != Role.RETRACTED)
        is_cold_start = triple_set.is_cold_start
        if is_cold_start is None:
            is_cold_start = np.zeros(triple_set.entity_count, bool)
        return cls(
            adjacency,
            EntityRelationIndex.from_adjacency(adjacency),
            EdgeHistory.from_adjacency(adjacency),
            EntityMetadata(
                adjacency.compute_first_seen_times(),
                triple_set.get_trained_entity_mask(),
                is_cold_start,
            ),
            triple_set.get_trained_predicate_mask(),
            triple_set.triples[is_masked],
            triple_set.time[is_masked],
            triple_set.get_triples(Role.RETRACTED),
            triple_set.inverse_predicates,
            -1 if triple_set.cold_start_degree is None else triple_set.cold_start_degree,
        )

    @classmethod
    def build_and_save(cls, triple_set: TripleSet, path: Path) -> None:
        """Write the layout of `triple_set` to `path`.

        Below MIN_TRIPLES_TO_STORE triples, the file holds no array.
        """
        if len(triple_set.triples) >= MIN_TRIPLES_TO_STORE:
            cls.from_triples(triple_set).save(path)
        else:
            save_tensors({}, path)

    @classmethod
    def load_if_stored(cls, path: Path) -> Self | None:
        """Return the layout in `path`, or None if the file holds no array."""
        return cls.load(path) if has_tensors(path) else None


class KnownAnswers:
    """Lookup of the known answers of queries, in both the context and the masked triples."""

    def __init__(self, layout: GraphLayout) -> None:
        self.adjacency = layout.adjacency
        self.relation_index = layout.relation_index
        self.masked_index = AnswerIndex(layout.masked_triples, layout.masked_times)

    def count_answers(self, queries: Queries) -> IntArray:
        """Return the number of known answers of each query, regardless of the query's time."""
        _, context_counts = self.relation_index.find_edge_ranges(queries)
        return context_counts + self.masked_index.count_answers(queries)

    def count_relation_answers(self, relation_id: int) -> int:
        """Return the number of known answers over all queries of `relation_id`."""
        count = int(np.count_nonzero(self.masked_index.edges.relation_ids == relation_id))
        if relation_id < self.adjacency.relation_count:
            pairs = self.relation_index.get_relation_pairs(relation_id)
            edge_indptr = self.relation_index.edge_indptr
            count += int((edge_indptr[pairs + 1] - edge_indptr[pairs]).sum())
        return count

    def find_answers(self, queries: Queries) -> tuple[IntArray, IntArray]:
        """Return the known answers visible at each query's time, as sorted (rows, entity ids)."""
        rows, edge_indices = expand_ranges(*self.relation_index.find_edge_ranges(queries))
        is_visible = self.adjacency.times[edge_indices] <= queries.time[rows]
        context_ids = self.adjacency.neighbor_ids[edge_indices[is_visible]].view(np.int32)
        masked_rows, masked_ids = self.masked_index.find_answers(queries)
        rows = np.concatenate([rows[is_visible], masked_rows])
        entity_ids = np.concatenate([context_ids, masked_ids])
        packed_pairs = np.sort(rows << 32 | entity_ids)
        return packed_pairs >> 32, packed_pairs.astype(np.int32)
