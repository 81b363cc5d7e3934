"""Text features of a query's candidates. In a feature matrix they follow the graph features."""

from typing import NamedTuple, Self

import numpy as np
from numba import njit

from kgcover.common.arrays import (
    BoolArray,
    FloatArray,
    HashArray,
    IntArray,
    hash_columns,
    lexsort_integers,
)
from kgcover.common.numerics import F32, NJIT_OPTIONS, compute_logsumexp, compute_max
from kgcover.data.queries import Queries
from kgcover.models.text.index import FIELD_COUNT, TextIndex
from kgcover.models.text.model import to_candidate_vectors, to_query_vectors
from kgcover.scoring.features.adjacency import Adjacency, build_indptr

TEXT_FEATURE_COUNT = 10
# Row indices among the text features. The first four equal the FIELD_* id of the anchor's terms.
WORD_COSINE = 0  # Cosine of the anchor's and the candidate's full texts.
NGRAM_COSINE = 1  # Cosine of the character n-grams of their titles.
MENTIONED_BY_ANCHOR = 2  # Cosine of the anchor's description and the candidate's title.
MENTIONS_ANCHOR = 3  # Cosine of the anchor's title and the candidate's description.
NEIGHBOR_WORD_COSINE = 4  # Cosine with the summed texts of the anchor's neighbors.
ANSWER_WORD_COSINE = 5  # Cosine with the summed texts of the query's known answers.
SIMILAR_ANSWER_MASS = 6  # The candidate is an answer of entities with text like the anchor's.
SIMILAR_NEIGHBOR_MASS = 7  # The candidate is a neighbor of such entities.
TEXT_MODEL_LOG_PROB = 8  # 1 + the text model's log-probability / TEXT_MODEL_SCALE.
LACKS_TEXT = 9  # The anchor or the candidate has no text.
TEXT_MODEL_SCALE = 8.0
# Scales for log compression, as in `features.FEATURE_SCALES`.
TEXT_FEATURE_SCALES = np.array([100] * SIMILAR_ANSWER_MASS + [10_000, 10_000, 0, 0], np.float32)
MAX_NEIGHBORS = 32
MAX_SIMILAR_ENTITIES = 64
MAX_EDGES_PER_ENTITY = 1000


class CsrMatrix(NamedTuple):
    """A CSR matrix for Numba: row r has `indices` and `weights` in indptr[r]:indptr[r + 1]."""

    indptr: IntArray
    indices: IntArray
    weights: FloatArray

    def transpose(self, column_count: int) -> Self:
        order = lexsort_integers(self.indices)
        indptr = build_indptr(self.indices, column_count)
        rows = np.arange(len(self.indptr) - 1, dtype=np.uint32).repeat(np.diff(self.indptr))
        return type(self)(indptr, rows[order], self.weights[order])


@njit(**NJIT_OPTIONS, inline="always")
def _add_postings(postings: CsrMatrix, term_id: int, weight: float, out: FloatArray) -> None:
    """Add `weight` times each entity's weight for `term_id` to `out` [entities]."""
    for j in range(postings.indptr[term_id], postings.indptr[term_id + 1]):
        out[postings.indices[j]] += F32(weight) * postings.weights[j]


@njit(**NJIT_OPTIONS)
def add_anchor_similarities(
    entity_terms: CsrMatrix, postings: CsrMatrix, key_count: int, anchor_id: int, out: FloatArray
) -> None:
    """Add the four similarities with `anchor_id` to the first four rows of `out`.

    They compare full text with full text, n-grams with n-grams, the anchor's description with the
    candidate's title, and the anchor's title with the candidate's description.
    """
    for i in range(entity_terms.indptr[anchor_id], entity_terms.indptr[anchor_id + 1]):
        field, key_index = divmod(entity_terms.indices[i], key_count)
        candidate_field = field if field < MENTIONED_BY_ANCHOR else field ^ 1
        _add_postings(
            postings, candidate_field * key_count + key_index, entity_terms.weights[i], out[field]
        )


@njit(**NJIT_OPTIONS)
def write_centroid_cosines(
    entity_terms: CsrMatrix,
    postings: CsrMatrix,
    entity_ids: IntArray,
    term_sums: FloatArray,
    out: FloatArray,
) -> None:
    """Write each entity's cosine with the summed full texts of `entity_ids` to `out` [entities].

    `out` must be zero on entry. `entity_ids` is subsampled to at most MAX_NEIGHBORS. `term_sums`
    [key_count] is scratch space, and is zero on entry and on return.
    """
    entity_ids = entity_ids[:: 1 + len(entity_ids) // MAX_NEIGHBORS]
    term_ids = []
    for entity_id in entity_ids:
        for i in range(entity_terms.indptr[entity_id], entity_terms.indptr[entity_id + 1]):
            if entity_terms.indices[i] < len(term_sums):
                term_ids.append(entity_terms.indices[i])
                term_sums[entity_terms.indices[i]] += entity_terms.weights[i]
    squared_norm = 1e-12
    for term_id in term_ids:
        if term_sums[term_id]:
            squared_norm += term_sums[term_id] ** 2
            _add_postings(postings, term_id, term_sums[term_id], out)
            term_sums[term_id] = 0
    for entity_id in range(len(out) if len(term_ids) else 0):
        out[entity_id] *= F32(squared_norm**-0.5)


@njit(**NJIT_OPTIONS)
def add_similar_entity_features(
    adjacency: Adjacency,
    anchor_id: int,
    relation_id: int,
    query_time: int,
    degrees: FloatArray,
    out: FloatArray,
) -> None:
    """Add to the rows SIMILAR_ANSWER_MASS and SIMILAR_NEIGHBOR_MASS of `out`.

    The MAX_SIMILAR_ENTITIES entities with the highest out[WORD_COSINE], which must be filled in,
    pass mass to their answers for `relation_id` and to all their neighbors.
    """
    cosines = out[WORD_COSINE]
    similar_ids = np.zeros(MAX_SIMILAR_ENTITIES, np.int32)
    similarities = np.zeros(MAX_SIMILAR_ENTITIES, np.float32)
    min_index = 0
    min_similarity = F32(0)
    for entity_id in range(len(cosines)):
        if (
            cosines[entity_id] > min_similarity
            and degrees[entity_id] > 0
            and entity_id != anchor_id
        ):
            similar_ids[min_index] = entity_id
            similarities[min_index] = cosines[entity_id]
            min_index = int(np.argmin(similarities))
            min_similarity = similarities[min_index]
    weights = similarities**3 / (np.sum(similarities**3) + 1e-3)
    for k in np.flatnonzero(weights):
        stride = 1 + int(degrees[similar_ids[k]]) // MAX_EDGES_PER_ENTITY
        visible_count = 0
        for edge in range(adjacency.indptr[similar_ids[k]], adjacency.indptr[similar_ids[k] + 1]):
            if adjacency.times[edge] <= query_time:
                if visible_count % stride == 0:
                    out[SIMILAR_NEIGHBOR_MASS, adjacency.neighbor_ids[edge]] += (
                        stride * weights[k] / degrees[similar_ids[k]]
                    )
                    out[SIMILAR_ANSWER_MASS, adjacency.neighbor_ids[edge]] += (
                        stride * weights[k] * (adjacency.relation_ids[edge] == relation_id)
                    )
                visible_count += 1


@njit(**NJIT_OPTIONS)
def write_text_model_feature(
    logits: FloatArray, anchor_id: int, degrees: FloatArray, out: FloatArray
) -> None:
    """Overwrite `out` [entities] with the text model's scaled log-probabilities.

    The softmax excludes the anchor and the entities with no visible edge, whose `logits` are
    overwritten.
    """
    logits[anchor_id] = -1e4
    for entity_id in range(len(logits)):
        logits[entity_id] = logits[entity_id] if degrees[entity_id] > 0 else F32(-1e4)
    log_normalizer = F32(compute_logsumexp(logits, compute_max(logits)))
    for entity_id in range(len(logits)):
        out[entity_id] = max(
            F32(1) + (logits[entity_id] - log_normalizer) * F32(1 / TEXT_MODEL_SCALE), F32(-2)
        )


class TermIndex(NamedTuple):
    """The forward and inverted term indexes, as a tuple for Numba.

    Attributes:
        entity_terms: [entities, FIELD_COUNT * key_count]. Each entity's term weights.
        postings: The transpose of `entity_terms`.
        lacks_text: [entities]. 1 for an entity with no text, else 0.
    """

    entity_terms: CsrMatrix
    postings: CsrMatrix
    key_count: int
    lacks_text: FloatArray

    @classmethod
    def make_empty(cls) -> Self:
        matrix = CsrMatrix(np.zeros(1, np.int64), np.zeros(0, np.int32), np.zeros(0, np.float32))
        return cls(matrix, matrix.transpose(0), 0, matrix.weights)


@njit(**NJIT_OPTIONS)
def write_text_features(
    term_index: TermIndex,
    adjacency: Adjacency,
    query: tuple[int, int, int],
    text_logits: FloatArray,
    degrees: FloatArray,
    term_sums: FloatArray,
    out: FloatArray,
) -> None:
    """Overwrite `out` [TEXT_FEATURE_COUNT, entities] with the features before log compression.

    `query` is (anchor id, relation id, time). Modifies `text_logits` [entities], and uses
    `term_sums` as scratch space.
    """
    anchor_id, relation_id, query_time = query
    out[:TEXT_MODEL_LOG_PROB] = 0
    entity_terms = term_index.entity_terms
    postings = term_index.postings
    add_anchor_similarities(entity_terms, postings, term_index.key_count, anchor_id, out)
    edges = slice(adjacency.indptr[anchor_id], adjacency.indptr[anchor_id + 1])
    neighbor_ids = adjacency.neighbor_ids[edges]
    is_visible = adjacency.times[edges] <= query_time
    answer_ids = neighbor_ids[is_visible & (adjacency.relation_ids[edges] == relation_id)]
    visible_ids = neighbor_ids[is_visible]
    write_centroid_cosines(
        entity_terms, postings, visible_ids, term_sums, out[NEIGHBOR_WORD_COSINE]
    )
    write_centroid_cosines(entity_terms, postings, answer_ids, term_sums, out[ANSWER_WORD_COSINE])
    add_similar_entity_features(adjacency, anchor_id, relation_id, query_time, degrees, out)
    write_text_model_feature(text_logits, anchor_id, degrees, out[TEXT_MODEL_LOG_PROB])
    lacks_text = term_index.lacks_text
    anchor_lacks_text = term_index.lacks_text[anchor_id]
    for entity_id in range(len(lacks_text)):
        out[LACKS_TEXT, entity_id] = (
            anchor_lacks_text if anchor_lacks_text else lacks_text[entity_id]
        )


class TextFeatureExtractor:
    """A `TextIndex` prepared for scoring the entities of one graph.

    An entity outside `has_embedding` gets its text-only embedding. The logits of the first
    `trained_entity_count` entities come from a separate matrix product, so that adding entities
    never changes their rounding.
    """

    def __init__(
        self, text_index: TextIndex, has_embedding: BoolArray, trained_entity_count: int = 0
    ) -> None:
        self.trained_entity_count = trained_entity_count
        self.text_index = text_index = text_index.truncate(len(has_embedding))
        entity_terms = CsrMatrix(
            text_index.indptr, text_index.term_ids, text_index.term_weights.astype(np.float32)
        )
        lacks_text = (~text_index.has_text).astype(np.float32)
        self.term_index = TermIndex(
            entity_terms,
            entity_terms.transpose(FIELD_COUNT * len(text_index.keys)),
            len(text_index.keys),
            lacks_text,
        )
        self.embeddings = np.where(
            has_embedding[:, None],
            text_index.contextual_embeddings,
            text_index.text_only_embeddings,
        )
        self.candidate_vectors = self.embeddings.astype(np.float32)
        self.candidate_vectors[:, :-1] = to_candidate_vectors(self.candidate_vectors)

    def compute_logits(self, block: Queries) -> FloatArray:
        """Return the text model's logits [queries, entities]."""
        query_vectors = self.embeddings[block.anchor_ids].astype(np.float32)
        query_vectors[:, :-1] = to_query_vectors(
            query_vectors,
            self.text_index.gate[block.relation_ids],
            self.text_index.shift[block.relation_ids],
        )
        query_vectors[:, -1] = 1
        logits = np.empty((len(block), len(self.candidate_vectors)), np.float32)
        for columns in (slice(self.trained_entity_count), slice(self.trained_entity_count, None)):
            np.matmul(query_vectors, self.candidate_vectors[columns].T, out=logits[:, columns])
        return logits

    def hash_entities(self) -> HashArray:
        """Return a hash of all that each entity's column of `compute_logits` depends on."""
        entity_count = len(self.embeddings)
        # The rounding of a later entity's logit depends on the shape of its matrix product.
        shape_keys = np.where(np.arange(entity_count) < self.trained_entity_count, 0, entity_count)
        return hash_columns(shape_keys, *self.embeddings.view(np.uint16).T)
