"""The text data that a release stores, which is enough to answer without the encoder."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

from kgcover.common.arrays import BoolArray, FloatArray, IntArray
from kgcover.common.records import stored_as
from kgcover.common.tensor_files import TensorRecord

# The fields in which a term occurs. Its id is field * len(keys) + the index of its key.
FIELD_FULL_TEXT = 0
FIELD_NGRAMS = 1
FIELD_DESCRIPTION = 2
FIELD_TITLE = 3
FIELD_COUNT = 4


@dataclass(frozen=True)
class TextIndex(TensorRecord):
    """The TF-IDF terms and the text-model embeddings of all entities.

    The last component of an embedding is the entity's bias as a candidate.

    Attributes:
        keys: The sorted hashes of all terms.
        indptr: [entities + 1]. Entity e has `term_ids` and `term_weights` in
            indptr[e]:indptr[e + 1].
        contextual_embeddings: [entities, EMBEDDING_DIM + 1]. From the entity's text, its
            neighbors' texts and its relations.
        text_only_embeddings: [entities, EMBEDDING_DIM + 1]. From its text alone, as if it were new.
        gate: [relations, EMBEDDING_DIM]. Multiplies the anchor's embedding, elementwise.
        shift: [relations, EMBEDDING_DIM]. Is added to that product to give the query vector.
    """

    keys: Annotated[IntArray, stored_as("keys")]
    indptr: Annotated[IntArray, stored_as("starts")]
    term_ids: Annotated[IntArray, stored_as("terms")]
    term_weights: Annotated[FloatArray, stored_as("weights")]
    has_text: Annotated[BoolArray, stored_as("has_text")]
    contextual_embeddings: Annotated[FloatArray, stored_as("placed")]
    text_only_embeddings: Annotated[FloatArray, stored_as("alone")]
    gate: Annotated[FloatArray, stored_as("gate")]
    shift: Annotated[FloatArray, stored_as("shift")]

    def truncate(self, entity_count: int) -> Self:
        """Return the index of the first `entity_count` entities."""
        end = self.indptr[entity_count]
        return replace(
            self,
            indptr=self.indptr[: entity_count + 1],
            term_ids=self.term_ids[:end],
            term_weights=self.term_weights[:end],
            has_text=self.has_text[:entity_count],
            contextual_embeddings=self.contextual_embeddings[:entity_count],
            text_only_embeddings=self.text_only_embeddings[:entity_count],
        )

    def get_word_weights(self, entity_id: int) -> dict[int, float]:
        """Return the weight of each word in the full text of `entity_id`, by term hash."""
        span = slice(*self.indptr[entity_id : entity_id + 2])
        term_ids = self.term_ids[span]
        weights = self.term_weights[span]
        is_full_text = term_ids // len(self.keys) == FIELD_FULL_TEXT
        word_keys = self.keys[term_ids[is_full_text]]
        return dict(zip(word_keys.tolist(), weights[is_full_text].tolist(), strict=True))
