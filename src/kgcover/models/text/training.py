"""Train the text model on training triples, if the texts are related to the graph.

A permutation test decides that. Validation loss alone cannot: the text model gains a little from
any texts that identify entities, even random ones.
"""

import math
from dataclasses import replace

import numpy as np
import polars as pl
import torch
from torch import Tensor

from kgcover.common.arrays import BoolArray, FloatArray, IntArray
from kgcover.data.queries import Queries
from kgcover.data.triples import TripleSet
from kgcover.models.descent import minimize_with_adam
from kgcover.models.text.entity_texts import VECTOR_COLUMN, has_text
from kgcover.models.text.model import (
    EMBEDDING_DIM,
    HIDDEN_SIZE,
    TextModel,
    TextModelInputs,
    TextModelWeights,
    TextVectorizer,
    embed_inputs,
    to_candidate_vectors,
    to_query_vectors,
)
from kgcover.models.text.terms import DocumentFrequencies, TermMatrices

MAX_PAIRS = 10_000
PERMUTATION_COUNT = 30
# The observed similarity must exceed the permuted mean by this many standard deviations.
MIN_Z_SCORE = 4.0

SVD_DIM = 256
MAX_SVD_WORDS = 50_000
MAX_SVD_TEXTS = 100_000

BATCH_SIZE = 256
NEGATIVE_COUNT = 256
# Training runs for EPOCHS, clipped to STEP_BOUNDS steps, and never for more than MAX_EPOCHS.
EPOCHS = 3
STEP_BOUNDS = (400, 1500)
MAX_EPOCHS = 8
LEARNING_RATE = 0.004
# Scales the effective learning rate of each relation's gate and shift.
RELATION_LR_MULTIPLIER = 5.0
DROPOUT = 0.1


def _sample_related_pairs(edges: Queries, rng: np.random.Generator) -> tuple[IntArray, IntArray]:
    """Return linked entities, and entities that answer the same relation, each as [pairs, 2]."""
    edges = edges[rng.permutation(len(edges))[: 20 * MAX_PAIRS]]
    relation_answers = rng.permutation(
        np.unique(np.column_stack([edges.relation_ids, edges.answer_ids]), axis=0)
    )
    relation_ids, answer_ids = relation_answers[np.argsort(relation_answers[:, 0], kind="stable")].T
    consecutive_pairs = np.column_stack([answer_ids[1:], answer_ids[:-1]])
    same_relation_pairs = consecutive_pairs[relation_ids[1:] == relation_ids[:-1]]
    linked_pairs = np.column_stack([edges.anchor_ids, edges.answer_ids])
    return linked_pairs, rng.permutation(same_relation_pairs)


def is_text_relevant(
    text_vectors: FloatArray, has_text: BoolArray, edges: Queries, rng: np.random.Generator
) -> bool:
    """Return whether linked entities, or answers of one relation, have unusually similar texts.

    The null distribution comes from permuting `text_vectors` among the entities in `has_text`.
    """

    def sum_similarities(pairs: IntArray) -> float:
        return float(np.vdot(text_vectors[pairs[:, 0]], text_vectors[pairs[:, 1]]))

    def draw_permutation() -> IntArray:
        permutation = np.arange(len(text_vectors))
        permutation[has_text] = rng.permutation(permutation[has_text])
        return permutation

    for pairs in _sample_related_pairs(edges, rng):
        pairs = pairs[has_text[pairs].all(1) & (pairs[:, 0] != pairs[:, 1])][:MAX_PAIRS]
        null_similarities = [
            sum_similarities(draw_permutation()[pairs]) for _ in range(PERMUTATION_COUNT)
        ]
        critical_value = np.mean(null_similarities) + MIN_Z_SCORE * np.std(null_similarities)
        if sum_similarities(pairs) > critical_value:
            return True
    return False


def _fit_vectorizer(
    terms: TermMatrices, texts: pl.DataFrame, rng: np.random.Generator
) -> TextVectorizer:
    """Fit the SVD of the word weights, unless `texts` has encoder vectors, and then the scaling."""
    rows = rng.permutation(np.flatnonzero(has_text(texts)))[:MAX_SVD_TEXTS]
    word_columns = np.zeros(0, np.int64)
    loadings = np.zeros((0, 1), np.float32)
    if VECTOR_COLUMN not in texts.columns:
        word_matrix = terms.full_text[rows]
        document_counts = word_matrix.count_nonzero(0)
        word_count = min(MAX_SVD_WORDS, np.sum(document_counts > 1))
        word_columns = np.sort(np.argsort(-document_counts, kind="stable")[:word_count])
    if component_count := min(SVD_DIM, len(word_columns), len(rows)):
        from sklearn.utils.extmath import randomized_svd

        _, _, components = randomized_svd(
            word_matrix[:, word_columns], component_count, n_iter=2, random_state=0
        )
        loadings = components.T
    unscaled = TextVectorizer(terms.keys[word_columns], loadings, np.zeros(1, np.float32), 1.0)
    vectors = unscaled.vectorize_texts(terms, texts)[rows]
    mean = vectors.mean(0)
    return replace(unscaled, mean=mean, scale=1 / max(float((vectors - mean).std()), 1e-3))


def _initialize_parameters(input_dim: int, relation_count: int) -> list[Tensor]:
    """Return the input weights, the output weights, the bias, and the stacked gates and shifts."""
    generator = torch.Generator().manual_seed(0)

    def draw_weights(fan_in: int, fan_out: int) -> Tensor:
        return torch.randn(fan_in, fan_out, generator=generator) / math.sqrt(3 * fan_in)

    projection_dim = EMBEDDING_DIM + 1 + HIDDEN_SIZE
    parameters = [
        draw_weights(input_dim, projection_dim),
        draw_weights(HIDDEN_SIZE, EMBEDDING_DIM + 1),
        torch.zeros(projection_dim),
        torch.zeros(2, relation_count, EMBEDDING_DIM),
    ]
    return [parameter.requires_grad_() for parameter in parameters]


class TextModelTrainer:
    """Holds the text model's parameters, and computes a sampled-softmax loss for each batch.

    A batch has both queries of up to BATCH_SIZE triples. The candidates are the batch's entities
    and NEGATIVE_COUNT random ones. The inputs of a triple's two entities omit the edges between
    them, as they would for a missing triple.
    """

    def __init__(
        self, inputs: TextModelInputs, relation_count: int, rng: np.random.Generator
    ) -> None:
        self.inputs = inputs
        self.rng = rng
        self.pair_ids, self.pair_edge_counts = inputs.count_pair_edges()
        edges = inputs.edges
        entity_count = len(inputs.text_vectors)
        self.triple_count = len(edges) // 2
        is_self_loop = edges.anchor_ids == edges.answer_ids
        self.usable_rows = np.flatnonzero(~is_self_loop[: self.triple_count])
        self.remaining_rows = self.usable_rows[:0]
        degrees = np.bincount(edges.anchor_ids, minlength=entity_count)
        expected_draws = degrees * BATCH_SIZE / self.triple_count + NEGATIVE_COUNT / entity_count
        self.sampling_correction = -np.log(expected_draws).astype(np.float32)
        self.parameters = _initialize_parameters(inputs.input_dim, relation_count)

    def compute_weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Return the tensors in the field order of `TextModelWeights`."""
        input_weights, output_weights, bias, relation_parameters = self.parameters
        gate, shift = RELATION_LR_MULTIPLIER * relation_parameters
        return input_weights, bias, output_weights, 1 + gate, shift

    def _draw_edge_rows(self) -> IntArray:
        """Return the rows in `inputs.edges` of the next triples, followed by their inverses."""
        if len(self.remaining_rows) < BATCH_SIZE:
            self.remaining_rows = self.rng.permutation(self.usable_rows)
        triple_rows, self.remaining_rows = np.split(self.remaining_rows, [BATCH_SIZE])
        return np.concatenate([triple_rows, triple_rows + self.triple_count])

    def _compute_logit_offsets(
        self, queries: Queries, candidate_ids: IntArray, answer_columns: IntArray
    ) -> FloatArray:
        """Return [queries, candidates]: the sampling correction, or a mask value.

        All occurrences of a triple's two entities are masked out, except in `answer_columns`.
        """
        is_duplicate = candidate_ids == queries.answer_ids[:, None]
        is_duplicate |= candidate_ids == queries.anchor_ids[:, None]
        is_duplicate[np.arange(len(queries)), answer_columns] = False
        return np.where(is_duplicate, np.float32(-1e4), self.sampling_correction[candidate_ids])

    def compute_batch_loss(self) -> Tensor:
        """Draw the next batch, and return its mean cross-entropy."""
        inputs = self.inputs
        rows = self._draw_edge_rows()
        queries = inputs.edges[rows]
        negative_ids = self.rng.integers(len(inputs.text_vectors), size=NEGATIVE_COUNT)
        candidate_ids = np.concatenate([queries.anchor_ids, negative_ids])
        pair_edge_counts = self.pair_edge_counts[self.pair_ids[rows]].toarray()
        anchor_inputs = inputs.build_unlinked_inputs(
            queries.anchor_ids, queries.answer_ids, pair_edge_counts
        )
        batch_inputs = np.vstack([anchor_inputs, inputs.build_inputs(negative_ids)])
        is_retained = self.rng.random((len(batch_inputs), HIDDEN_SIZE), np.float32) > DROPOUT
        dropout_mask = is_retained / np.float32(1 - DROPOUT)
        # A query's answer is the anchor of its triple's other query.
        answer_columns = np.roll(np.arange(len(rows)), len(rows) // 2)
        offsets = self._compute_logit_offsets(queries, candidate_ids, answer_columns)

        input_weights, bias, output_weights, gate, shift = self.compute_weights()
        embeddings = embed_inputs(
            torch.as_tensor(batch_inputs),
            input_weights,
            bias,
            output_weights,
            torch.as_tensor(dropout_mask),
        )
        relation_ids = torch.as_tensor(queries.relation_ids).long()
        query_vectors = to_query_vectors(
            embeddings[: len(rows)],
            gate.index_select(0, relation_ids),
            shift.index_select(0, relation_ids),
        )
        logits = query_vectors @ to_candidate_vectors(embeddings).T
        logits = logits + embeddings[:, -1] + torch.as_tensor(offsets)
        return torch.nn.functional.cross_entropy(logits, torch.as_tensor(answer_columns))


def train_text_model(texts: pl.DataFrame, training: TripleSet) -> TextModel | None:
    """Train on `texts`, with one row for each entity; return None if `is_text_relevant` fails."""
    rng = np.random.default_rng(0)
    terms = TermMatrices.from_texts(texts)
    frequencies = DocumentFrequencies.from_terms(terms, texts)
    terms = frequencies.apply_idf(terms)
    vectorizer = _fit_vectorizer(terms, texts, rng)
    inputs = TextModelInputs(vectorizer.vectorize_texts(terms, texts), training)
    if not is_text_relevant(inputs.text_vectors, has_text(texts).to_numpy(), inputs.edges, rng):
        return None
    trainer = TextModelTrainer(inputs, 2 * training.predicate_count, rng)
    steps_per_epoch = math.ceil(len(trainer.usable_rows) / BATCH_SIZE)
    step_count = min(
        int(np.clip(EPOCHS * steps_per_epoch, *STEP_BOUNDS)), MAX_EPOCHS * steps_per_epoch
    )
    minimize_with_adam(
        trainer.parameters,
        lambda: torch.autograd.grad(trainer.compute_batch_loss(), trainer.parameters),
        step_count,
        LEARNING_RATE,
        "Training the text model",
    )
    weights = TextModelWeights(*(tensor.detach().numpy() for tensor in trainer.compute_weights()))
    return TextModel(frequencies, vectorizer, weights)
