"""The text model, which predicts a query's answers from entity texts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import polars as pl
from scipy import sparse

from kgcover.common.arrays import BoolArray, FloatArray, IntArray, find_sorted_indices
from kgcover.common.parallel import map_blocks
from kgcover.common.records import stored_as
from kgcover.common.tensor_files import TensorReader, TensorRecord
from kgcover.data.queries import Queries
from kgcover.data.triples import Role, TripleSet
from kgcover.models.text.entity_texts import VECTOR_COLUMN, has_text
from kgcover.models.text.index import FIELD_COUNT, TextIndex
from kgcover.models.text.terms import DocumentFrequencies, TermMatrices

EMBEDDING_DIM = 128
HIDDEN_SIZE = 192
# A logit is LOGIT_SCALE times a cosine, plus the candidate's bias.
LOGIT_SCALE = 14.0
# With more directed relations than this, they share input columns, modulo this number.
MAX_RELATION_COLUMNS = 512
BLOCK_SIZE = 4096
# Terms that occur in more than this fraction of the texts are not indexed, because they have the
# longest posting lists and the least information. The resulting count is clipped to the bounds.
MAX_DOCUMENT_FRACTION = 0.1
MAX_DOCUMENT_COUNT_BOUNDS = (1000, 20_000)


def embed_inputs(
    inputs: Any, input_weights: Any, bias: Any, output_weights: Any, dropout_mask: Any = 1
) -> Any:
    """Return [entities, EMBEDDING_DIM + 1]: a linear map of `inputs` plus one hidden ReLU layer.

    The last column is the entity's bias as a candidate. `dropout_mask` scales the hidden units.
    """
    projected = inputs @ input_weights + bias
    linear_term = projected[:, : EMBEDDING_DIM + 1]
    hidden = projected[:, EMBEDDING_DIM + 1 :].clip(min=0) * dropout_mask
    return linear_term + hidden @ output_weights


def _normalize_rows(vectors: Any) -> Any:
    return vectors * ((vectors * vectors).sum(1)[:, None] + 1e-12) ** -0.5


def to_candidate_vectors(embeddings: Any) -> Any:
    """Return `embeddings` without the bias column, normalized to unit length."""
    return _normalize_rows(embeddings[:, :-1])


def to_query_vectors(embeddings: Any, gate: Any, shift: Any) -> Any:
    """Apply a relation's `gate` and `shift` to anchor `embeddings`, normalized to LOGIT_SCALE."""
    return LOGIT_SCALE * _normalize_rows(embeddings[:, :-1] * gate + shift)


def _build_count_matrix(
    rows: IntArray, columns: IntArray, shape: tuple[int, int]
) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape)


class TextModelInputs:
    """Builds input rows [input_dim] from `text_vectors` [entities, dim] and the training triples.

    Triples with other roles are ignored. `text_vectors` may include entities without any triple.
    """

    def __init__(self, text_vectors: FloatArray, training: TripleSet) -> None:
        self.text_vectors = text_vectors
        self.edges = edges = Queries.from_triples(training.get_triples(Role.TRAINING))
        entity_count = len(text_vectors)
        column_count = min(2 * training.predicate_count, MAX_RELATION_COLUMNS)
        adjacency = _build_count_matrix(
            edges.anchor_ids, edges.answer_ids, (entity_count, entity_count)
        ).sign()
        self.neighbor_counts = adjacency.sum(1)
        self.neighbor_sums = adjacency @ text_vectors
        self.edge_counts = _build_count_matrix(
            edges.anchor_ids, edges.relation_ids % column_count, (entity_count, column_count)
        )
        self.input_dim = 2 * text_vectors.shape[1] + column_count

    def _concatenate_inputs(
        self,
        entity_ids: IntArray,
        neighbor_sums: FloatArray,
        neighbor_counts: FloatArray,
        edge_counts: FloatArray,
    ) -> FloatArray:
        # Between a mean and a sum, so that the magnitude is similar for one neighbor and for many.
        normalizer = np.sqrt(np.maximum(neighbor_counts * (0.7 + 0.3 * neighbor_counts), 1))
        return np.hstack(
            [
                self.text_vectors[entity_ids],
                neighbor_sums / normalizer[:, None],
                3 * np.log1p(edge_counts),
            ]
        )

    def build_inputs(self, entity_ids: IntArray) -> FloatArray:
        """Return the inputs [len(entity_ids), input_dim], using all training edges."""
        edge_counts = self.edge_counts[entity_ids].toarray()
        return self._concatenate_inputs(
            entity_ids,
            self.neighbor_sums[entity_ids],
            self.neighbor_counts[entity_ids],
            edge_counts,
        )

    def build_unlinked_inputs(
        self, entity_ids: IntArray, neighbor_ids: IntArray, pair_edge_counts: FloatArray
    ) -> FloatArray:
        """Return the inputs as if entity_ids[i] had no edge to neighbor_ids[i].

        `pair_edge_counts` [len(entity_ids), relation columns] counts those edges by relation.
        """
        neighbor_sums = self.neighbor_sums[entity_ids] - self.text_vectors[neighbor_ids]
        edge_counts = self.edge_counts[entity_ids].toarray() - pair_edge_counts
        return self._concatenate_inputs(
            entity_ids, neighbor_sums, self.neighbor_counts[entity_ids] - 1, edge_counts
        )

    def count_pair_edges(self) -> tuple[IntArray, sparse.csr_array]:
        """Return each edge's entity-pair id, and the edge counts [pairs, relation columns]."""
        edges = self.edges
        column_count = self.edge_counts.shape[1]
        keys = edges.anchor_ids.astype(np.int64) << 32 | edges.answer_ids
        unique_keys, pair_ids = np.unique(keys, return_inverse=True)
        return pair_ids, _build_count_matrix(
            pair_ids, edges.relation_ids % column_count, (len(unique_keys), column_count)
        )


@dataclass(frozen=True)
class TextVectorizer(TensorRecord):
    """Maps a text to a dense vector whose components have mean 0 and, on average, variance 1.

    The starting point is the sentence encoder's vector or, without an encoder, an SVD projection of
    the word weights.

    Attributes:
        word_keys: [words]. The sorted term hashes of the rows of `loadings`.
        loadings: [words, components]. The SVD projection.
    """

    word_keys: Annotated[IntArray, stored_as("loaded_keys")]
    loadings: Annotated[FloatArray, stored_as("loadings")]
    mean: Annotated[FloatArray, stored_as("centre")]
    scale: Annotated[float, stored_as("scale")]

    def vectorize_texts(self, terms: TermMatrices, texts: pl.DataFrame) -> FloatArray:
        """Return [entities, dim], with zeros for an entity with no text."""
        if VECTOR_COLUMN in texts.columns:
            vectors = texts[VECTOR_COLUMN].to_numpy().astype(np.float32)
        else:
            rows = find_sorted_indices(terms.keys, self.word_keys)
            vectors = terms.full_text[:, rows >= 0] @ self.loadings[rows[rows >= 0]]
        vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None] + np.float32(1e-9)
        vectors -= self.mean
        vectors *= (has_text(texts).to_numpy() * np.float32(self.scale))[:, None]
        return vectors


@dataclass(frozen=True)
class TextModelWeights(TensorRecord):
    """The weights of `embed_inputs`, and each directed relation's `gate` and `shift`."""

    input_weights: Annotated[FloatArray, stored_as("first")]
    bias: Annotated[FloatArray, stored_as("bias")]
    output_weights: Annotated[FloatArray, stored_as("second")]
    gate: Annotated[FloatArray, stored_as("gate")]
    shift: Annotated[FloatArray, stored_as("shift")]


def predict_text_only_embeddings(
    text_vectors: FloatArray, embeddings: FloatArray, is_trained: BoolArray
) -> FloatArray:
    """Predict `embeddings` from `text_vectors`, by a ridge regression on the trained entities.

    The predictions for entities in `is_trained` are leave-one-out. So an entity that simulates a
    cold-start entity at calibration gains nothing from what the network has memorized about it.
    """
    trained_vectors = text_vectors[is_trained]
    mean = embeddings[is_trained].mean(0)
    targets = embeddings[is_trained] - mean
    dimension = text_vectors.shape[1]
    ridge = dimension * np.eye(dimension, dtype=np.float32)
    inverse_gram = np.linalg.inv(trained_vectors.T @ trained_vectors + ridge)
    coefficients = inverse_gram @ (trained_vectors.T @ targets)
    predicted = text_vectors @ coefficients
    leverage = np.einsum("ij,ij->i", trained_vectors @ inverse_gram, trained_vectors)[:, None]
    predicted[is_trained] = (predicted[is_trained] - leverage * targets) / (1 - leverage)
    return predicted + mean


@dataclass(frozen=True)
class TextModel:
    """The fitted text pipeline: IDF statistics, the vectorizer and the network's weights."""

    frequencies: DocumentFrequencies
    vectorizer: TextVectorizer
    weights: TextModelWeights

    def save(self, path: Path) -> None:
        self.frequencies.save(path, self.vectorizer, self.weights)

    @classmethod
    def load(cls, path: Path) -> Self:
        with TensorReader(path) as reader:
            return cls(
                reader.read(DocumentFrequencies),
                reader.read(TextVectorizer),
                reader.read(TextModelWeights),
            )

    def _build_term_matrix(self, terms: TermMatrices) -> sparse.csr_array:
        """Return the term weights [entities, FIELD_COUNT * keys], without frequent terms."""
        max_document_count = np.clip(
            MAX_DOCUMENT_FRACTION * self.frequencies.document_count, *MAX_DOCUMENT_COUNT_BOUNDS
        )
        is_retained = self.frequencies.get_counts(terms.keys) <= max_document_count
        matrix = sparse.hstack(
            [terms.full_text, terms.ngrams, terms.description, terms.title], "csr"
        )
        matrix.data *= np.tile(is_retained, FIELD_COUNT)[matrix.indices]
        matrix.eliminate_zeros()
        matrix.sort_indices()
        return matrix

    def build_index(self, texts: pl.DataFrame, training: TripleSet) -> TextIndex:
        """Build the index of `texts`, which has one row for each entity.

        An entity's terms and input depend only on its own text and its training neighbors' texts.
        """
        terms = self.frequencies.apply_idf(TermMatrices.from_texts(texts))
        weights = self.weights
        inputs = TextModelInputs(self.vectorizer.vectorize_texts(terms, texts), training)

        def embed_block(start: int) -> FloatArray:
            entity_ids = np.arange(start, min(start + BLOCK_SIZE, texts.height))
            block_inputs = inputs.build_inputs(entity_ids)
            return embed_inputs(
                block_inputs, weights.input_weights, weights.bias, weights.output_weights
            )

        block_starts = range(0, texts.height, BLOCK_SIZE)
        contextual_embeddings = np.vstack(list(map_blocks(embed_block, block_starts)))
        text_only_embeddings = predict_text_only_embeddings(
            inputs.text_vectors, contextual_embeddings, inputs.neighbor_counts > 0
        )
        term_matrix = self._build_term_matrix(terms)
        return TextIndex(
            terms.keys,
            term_matrix.indptr.astype(np.int64),
            term_matrix.indices.astype(np.int32),
            term_matrix.data.astype(np.float16),
            has_text(texts).to_numpy(),
            contextual_embeddings.astype(np.float16),
            text_only_embeddings.astype(np.float16),
            weights.gate,
            weights.shift,
        )
