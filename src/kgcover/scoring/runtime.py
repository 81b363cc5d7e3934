"""The fitted parts of the graph-aware score, and the runtime that passes them to the kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kgcover.common.arrays import BoolArray, FloatArray, IntArray
from kgcover.data.entity_types import EntityTypes
from kgcover.data.queries import Queries
from kgcover.models.evaluation import require_finite
from kgcover.models.model import EmbeddingModel, Model
from kgcover.models.text.index import TextIndex
from kgcover.scoring import features
from kgcover.scoring.dense_kernel import score_block_dense
from kgcover.scoring.features import text_features
from kgcover.scoring.features.adjacency import build_indptr
from kgcover.scoring.features.buffers import KernelInputs, ScratchBuffers, prepare_buffers
from kgcover.scoring.features.extraction import (
    UNSEEN_LOGIT,
    gather_features,
    update_entity_features,
    write_anchor_features,
)
from kgcover.scoring.features.mining import MinedRules
from kgcover.scoring.features.text_features import TermIndex, TextFeatureExtractor
from kgcover.scoring.graph_layout import GraphLayout
from kgcover.scoring.ivf_kernel import DotProductInputs, score_block_ivf
from kgcover.scoring.logits import BlockScores, IvfBlockScores
from kgcover.scoring.reranker.network import Reranker
from kgcover.scoring.retrieval.ivf_index import CandidateCounter, InvertedLists, IvfIndex
from kgcover.scoring.retrieval.retriever import Retriever


@dataclass(frozen=True)
class RerankerBundle:
    """Everything that the graph-aware score has learned, apart from the embedding model.

    Attributes:
        text_index: None if the reranker uses no text features.
        retriever: Selects the candidates to rerank. If None, all candidates are reranked.
        ivf_index: If present, the retriever searches it instead of scoring every entity.
    """

    rules: MinedRules
    reranker: Reranker
    text_index: TextIndex | None = None
    retriever: Retriever | None = None
    ivf_index: IvfIndex | None = None

    def save_weights(self, path: Path) -> None:
        """Write the reranker, the retriever and the IVF index to `path`.

        Retrieval affects the score, so all three share one file and therefore one checksum.
        """
        self.reranker.save(path, *filter(None, (self.retriever, self.ivf_index)))


def _to_query_array(block: Queries) -> IntArray:
    """Return int64 [queries, 3] with the columns anchor id, relation id and time."""
    return np.column_stack([block.anchor_ids, block.relation_ids, block.time]).astype(np.int64)


class RerankerRuntime:
    """A `RerankerBundle` bound to one graph, with a pool of scratch buffers for its threads.

    `is_cold_start` [entities] marks the cold-start entities that have a separate threshold as
    answers. The IVF index puts them in a separate cell.
    """

    def __init__(
        self,
        bundle: RerankerBundle,
        layout: GraphLayout,
        has_embedding: BoolArray,
        is_cold_start: BoolArray,
        entity_types: EntityTypes,
    ) -> None:
        self.bundle = bundle
        self.weights = bundle.reranker.to_kernel_weights()
        self.text_extractor: TextFeatureExtractor | None = None
        term_index = TermIndex.make_empty()
        feature_scales = features.FEATURE_SCALES
        if bundle.text_index:
            trained_entity_count = len(bundle.rules.diffusion_embeddings)
            self.text_extractor = TextFeatureExtractor(
                bundle.text_index, has_embedding, trained_entity_count
            )
            term_index = self.text_extractor.term_index
            feature_scales = np.append(feature_scales, text_features.TEXT_FEATURE_SCALES)
        self.inputs = KernelInputs(
            layout.adjacency,
            layout.relation_index,
            layout.history,
            bundle.rules.to_tables(),
            has_embedding,
            term_index,
            feature_scales,
        )
        linear_weights = self.weights.linear_weights
        # Without a retriever, every relation is exhaustive, and the kernel reads no other field.
        retriever = bundle.retriever or Retriever(
            weights=linear_weights,
            min_log_prob=0.0,
            min_retrieved=0,
            max_retrieved=0,
            is_exhaustive=np.ones(len(linear_weights), bool),
        )
        self.is_exhaustive = retriever.is_exhaustive
        self.retriever_params = (
            retriever.weights,
            retriever.min_log_prob,
            retriever.min_retrieved,
            retriever.max_retrieved,
        )
        if bundle.ivf_index:
            first_seen_times = layout.entity_metadata.first_seen_times
            inverted_lists = InvertedLists.from_index(
                bundle.ivf_index, has_embedding, is_cold_start, first_seen_times, entity_types
            )
            self.candidate_counter = CandidateCounter(inverted_lists)
        self._buffer_pool: list[ScratchBuffers] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_buffer_pool": []}

    @property
    def feature_count(self) -> int:
        """The number of features of each candidate."""
        return len(self.inputs.feature_scales)

    @contextmanager
    def _acquire_buffers(self) -> Iterator[ScratchBuffers]:
        """Yield buffers from the pool, or new ones if it is empty, and put them back on exit."""
        try:
            buffers = self._buffer_pool.pop()
        except IndexError:
            buffers = ScratchBuffers.allocate(self.inputs)
        try:
            yield buffers
        finally:
            self._buffer_pool.append(buffers)

    def _compute_dense_features(self, block: Queries) -> tuple[FloatArray, FloatArray]:
        """Return the diffusion cosines and the text model's logits, each with a row per query.

        Without a text index, the logits have no columns.
        """
        if self.text_extractor:
            text_logits = self.text_extractor.compute_logits(block)
        else:
            text_logits = np.zeros((len(block), 0), np.float32)
        return self.bundle.rules.compute_diffusion_cosines(block.anchor_ids), text_logits

    def iter_features(
        self, block: Queries, logits: FloatArray
    ) -> Iterator[tuple[FloatArray, FloatArray]]:
        """Yield each query's own features and its feature matrix [features, entities].

        `logits` [queries, entities] are the model's. Each iteration overwrites the matrix.
        """
        inputs = self.inputs
        cosines, text_logits = self._compute_dense_features(block)
        all_ids = np.arange(logits.shape[1], dtype=np.uint32)
        feature_matrix = np.empty((self.feature_count, len(all_ids)), np.float32)
        queries = _to_query_array(block).tolist()
        with self._acquire_buffers() as buffers:
            for row, (anchor_id, relation_id, query_time) in enumerate(queries):
                if prepare_buffers(inputs, buffers, relation_id, query_time) or row == 0:
                    update_entity_features(inputs, buffers, all_ids)
                query_features = write_anchor_features(
                    inputs, buffers, anchor_id, logits[row], cosines[row], text_logits[row]
                )
                gather_features(
                    buffers.raw_features, inputs.feature_scales, all_ids, feature_matrix
                )
                yield query_features, feature_matrix

    def score_dense(self, block: Queries, logits: FloatArray) -> BlockScores:
        """Overwrite the model's `logits` [queries, entities] with the graph-aware logits."""
        cosines, text_logits = self._compute_dense_features(block)
        with self._acquire_buffers() as buffers:
            score_block_dense(
                self.inputs,
                buffers,
                self.weights,
                self.retriever_params,
                self.is_exhaustive,
                _to_query_array(block),
                logits,
                cosines,
                text_logits,
            )
        return BlockScores(logits)

    def _prepare_dot_products(
        self, block: Queries, model: Model, anchor_ids: IntArray
    ) -> tuple[DotProductInputs, DotProductInputs]:
        """Return the operands of the model's score and of the diffusion cosine."""
        ivf_index = self.bundle.ivf_index
        rules = self.bundle.rules
        assert ivf_index and isinstance(model, EmbeddingModel)
        query_vectors = model.compute_query_vectors(anchor_ids, block.relation_ids)
        anchor_diffusion = rules.get_diffusion_embeddings(block.anchor_ids)
        cell_logits = query_vectors @ ivf_index.centroids.T
        cell_cosines = anchor_diffusion @ ivf_index.diffusion_centroids.T
        require_finite(cell_logits)
        # `InvertedLists` has two extra cells, for the entities without an embedding.
        padding = ((0, 0), (0, 2))
        cell_logits = np.pad(cell_logits, padding, constant_values=UNSEEN_LOGIT)
        cell_cosines = np.pad(cell_cosines, padding)
        return (
            DotProductInputs(query_vectors, model.entity_embeddings, cell_logits),
            DotProductInputs(anchor_diffusion, rules.diffusion_embeddings, cell_cosines),
        )

    def score_ivf(
        self,
        block: Queries,
        model: Model,
        anchor_ids: IntArray,
        known_answers: tuple[IntArray, IntArray],
    ) -> BlockScores:
        """Score `block` through the IVF index.

        Args:
            block: The queries.
            model: An `EmbeddingModel` whose score is a dot product.
            anchor_ids: [queries]. The anchors to give the model; each must have an embedding.
            known_answers: (rows, entity ids), sorted by row, of the known answers that would
                otherwise be candidates.
        """
        inverted_lists = self.candidate_counter.inverted_lists
        products = self._prepare_dot_products(block, model, anchor_ids)
        *_, max_retrieved = self.retriever_params
        known_rows, known_ids = known_answers
        cell_counts = self.candidate_counter.count_candidates(block)
        np.subtract.at(cell_counts, (known_rows, inverted_lists.cell_ids[known_ids]), 1)
        counts = np.pad(cell_counts, ((0, 0), (0, max_retrieved)))
        logits = np.full(counts.shape, -np.inf, np.float32)
        retrieved_ids = np.zeros((len(block), max_retrieved), np.uint32)
        with self._acquire_buffers() as buffers:
            score_block_ivf(
                self.inputs,
                buffers,
                self.weights,
                self.retriever_params,
                inverted_lists,
                _to_query_array(block),
                (build_indptr(known_rows, len(block)), known_ids),
                products,
                (logits, counts, retrieved_ids),
            )
        first_members = inverted_lists.entity_ids.take(inverted_lists.indptr[:-1], mode="clip")
        return IvfBlockScores(logits, counts, retrieved_ids, inverted_lists.cell_ids, first_members)
