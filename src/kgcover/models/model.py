"""The interface of a trained model, and its native implementation."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from kgcover.common.arrays import FloatArray, IntArray, NamedArrays
from kgcover.models.interactions import get_interaction
from kgcover.settings import ModelOptions

# One entry per validation run, with the keys `epoch` and `tuning_mrr` (the validation MRR).
LearningCurve = list[dict[str, float]]


class Model(Protocol):
    """A trained model. The scores of an entity without training triples are arbitrary."""

    @property
    def name(self) -> str: ...

    @property
    def options(self) -> ModelOptions: ...

    def compute_scores(self, anchor_ids: IntArray, relation_ids: IntArray) -> FloatArray:
        """Return float32 scores [queries, entities], indexed by entity id. Higher is better."""

    def get_predicate_vectors(self) -> FloatArray:
        """Return [predicates, d]: each predicate's forward and inverse embeddings, concatenated."""

    def to_tensors(self) -> NamedArrays:
        """Return the arrays from which `serialization.load_model` rebuilds the model."""


@dataclass(frozen=True)
class EmbeddingModel:
    """A native model, which scores without torch.

    `entity_embeddings` has one row per entity, and `relation_embeddings` one per directed relation.
    """

    name: str
    options: ModelOptions
    entity_embeddings: FloatArray
    relation_embeddings: FloatArray

    @cached_property
    def _squared_norms(self) -> FloatArray:
        return np.einsum("ij,ij->i", self.entity_embeddings, self.entity_embeddings)

    @property
    def is_dot_product(self) -> bool:
        """Whether a score is the dot product of a query vector and an entity embedding."""
        return get_interaction(self.name, self.options).norm == 0

    def compute_query_vectors(self, anchor_ids: IntArray, relation_ids: IntArray) -> FloatArray:
        """Return the vectors [queries, d] that are compared with the entity embeddings."""
        compute_query = get_interaction(self.name, self.options).compute_query
        return compute_query(
            np, self.entity_embeddings[anchor_ids], self.relation_embeddings[relation_ids]
        )

    def compute_scores(self, anchor_ids: IntArray, relation_ids: IntArray) -> FloatArray:
        interaction = get_interaction(self.name, self.options)
        queries = self.compute_query_vectors(anchor_ids, relation_ids)
        if interaction.norm == 0:
            return queries @ self.entity_embeddings.T
        from kgcover.models.distances import compute_negative_l1, compute_negative_l2

        if interaction.norm == 1:
            return compute_negative_l1(queries, self.entity_embeddings)
        return compute_negative_l2(
            queries @ self.entity_embeddings.T, (queries**2).sum(1), self._squared_norms
        )

    def get_predicate_vectors(self) -> FloatArray:
        vectors = self.relation_embeddings
        if self.name == "rotate":
            vectors = np.hstack([np.cos(vectors), np.sin(vectors)])
        return vectors.reshape(len(vectors) // 2, -1)

    def to_tensors(self) -> NamedArrays:
        return {"entities": self.entity_embeddings, "groups": self.relation_embeddings}
