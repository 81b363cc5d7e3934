"""Classification of missed triples as a coherent pattern or as noise.

Answer sets miss both a real distribution shift and a scrambled file. But the triples of a real
shift are more similar to each other than to scrambled copies of themselves.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from kgcover.common.arrays import FloatArray, IntArray, split_indices_by_group
from kgcover.data.batches import TRIPLE_COLUMNS
from kgcover.data.encoding import encode_labels
from kgcover.data.queries import Queries
from kgcover.data.triples import Role, TripleSet
from kgcover.models.evaluation import compute_block_size
from kgcover.models.model import Model
from kgcover.models.serialization import load_model
from kgcover.monitoring.result import MissPattern
from kgcover.registry.manifest import ReleaseFile
from kgcover.registry.store import Release

MIN_TRIPLES = 15
MAX_TRIPLES = 1000
PROBE_COUNT = 256
COPY_COUNT = 8
# Noise has a coherence of 0.5, and a predicate's typical entities have an atypicality of 0.5.
MIN_COHERENCE = 0.6
MAX_ATYPICALITY = 0.7
# Half of all scrambled triples rank better with head and tail swapped.
MAX_REVERSED_FRACTION = 0.8
ENTITY_COLUMNS = (0, 2)
# Lower than any sum of two cosine similarities.
EXCLUDED_SIMILARITY = -4


def _has_no_majority_label(triples: pl.DataFrame) -> bool:
    """Return whether no predicate, head or tail occurs in more than half of `triples`."""
    return all((2 * column.unique_counts() <= len(column)).all() for column in triples)


def _sample_reference_triples(
    triples: IntArray, training_triples: IntArray, rng: np.random.Generator
) -> IntArray:
    """Sample training triples with each triple's predicate, shape [COPY_COUNT, triples, 3]."""
    indices_by_predicate = split_indices_by_group(
        training_triples[:, 1], int(training_triples[:, 1].max()) + 1
    )
    sampled_indices = [
        rng.choice(indices_by_predicate[predicate_id], COPY_COUNT) for predicate_id in triples[:, 1]
    ]
    return training_triples[np.array(sampled_indices).T]


def _generate_scrambled_copies(
    triples: IntArray,
    reference_triples: IntArray,
    training_triples: IntArray,
    typical_columns: list[int],
    rng: np.random.Generator,
) -> Iterator[IntArray]:
    """Yield copies of `triples`, shape [COPY_COUNT, triples, 3], for each scrambling scheme.

    Scrambling one entity column leaves the other intact, so that scheme is used only if the other
    column is in `typical_columns`.
    """
    random_indices = rng.integers(len(training_triples), size=reference_triples.shape[:2])
    random_triples = training_triples[random_indices]
    trained_entity_ids = np.flatnonzero(np.bincount(training_triples[:, ::2].ravel()))
    uniform_entities = rng.choice(trained_entity_ids, reference_triples.shape)
    # A scheme is the columns to replace, and the array to take their values from.
    schemes = [
        ([2 - entity_column], replacements)
        for entity_column in typical_columns
        for replacements in (reference_triples, random_triples, uniform_entities)
    ]
    schemes += [
        (list(ENTITY_COLUMNS), replacements) for replacements in (random_triples, uniform_entities)
    ]
    if np.bincount(triples[:, 1]).max() <= len(triples) / 2:
        shuffled = np.array([rng.permutation(triples) for _ in range(COPY_COUNT)])
        schemes += [([column], shuffled) for column in range(3)]
    for columns, replacements in schemes:
        copies = np.tile(triples, (COPY_COUNT, 1, 1))
        copies[..., columns] = replacements[..., columns]
        yield copies


def _compute_atypicality(
    predicate_ids: IntArray, observed_profiles: FloatArray, reference_profiles: FloatArray
) -> float:
    """Return how often an entity is farther than a reference entity from its predicate's centroid.

    `observed_profiles` has shape [triples, probes], and `reference_profiles` has shape
    [COPY_COUNT, triples, probes]. Half of the copies give the centroids; the rest are compared.
    """
    centroids = np.zeros((predicate_ids.max() + 1, observed_profiles.shape[1]))
    np.add.at(centroids, predicate_ids, reference_profiles[COPY_COUNT // 2 :].sum(0))
    differences = reference_profiles[: COPY_COUNT // 2] - observed_profiles
    margins = (differences * centroids[predicate_ids]).sum(-1)
    return float(1 + np.sign(margins).mean()) / 2


@dataclass(frozen=True)
class NoiseTest:
    """Classifies a file's triples, using the model and the training triples of `release`."""

    release: Release

    @cached_property
    def _training_set(self) -> TripleSet:
        return TripleSet.load(self.release.get_verified_path(ReleaseFile.TRAINING))

    @cached_property
    def _model(self) -> Model:
        return load_model(self.release.get_verified_path(ReleaseFile.MODEL))

    def _score_blocks(self, queries: Queries) -> Iterator[tuple[Queries, FloatArray]]:
        """Yield blocks of `queries` with their model scores, shape [block, entities]."""
        queries_per_block = compute_block_size(self._training_set.entity_count)
        for start in range(0, len(queries), queries_per_block):
            block = queries[start : start + queries_per_block]
            yield block, self._model.compute_scores(block.anchor_ids, block.relation_ids)

    def _compute_profiles(self, entity_ids: IntArray) -> FloatArray:
        """Return each entity's scores for fixed probe queries as a unit vector.

        The shape is [entities, PROBE_COUNT]. Unlike embeddings, scores exist for every model type.
        """
        training_triples = self._training_set.get_triples(Role.TRAINING)
        rng = np.random.default_rng(0)
        probe_indices = rng.integers(len(training_triples), size=PROBE_COUNT // 2)
        probe_queries = Queries.from_triples(training_triples[probe_indices])
        scores = np.vstack(
            [block_scores[:, entity_ids] for _, block_scores in self._score_blocks(probe_queries)]
        )
        profiles = (scores - scores.mean(1, keepdims=True)).T
        return profiles / (np.linalg.norm(profiles, axis=1, keepdims=True) + 1e-12)

    def _encode_triples(self, outcomes: pl.DataFrame) -> IntArray:
        """Return the id triples of `outcomes` whose head and tail both have trained embeddings."""
        entities_path = self.release.get_verified_path(ReleaseFile.ENTITIES)
        entity_labels = pl.read_parquet(entities_path, glob=False)["label"]
        rows = outcomes.filter(direction="tail")
        head_ids = encode_labels(rows["head"], entity_labels)
        tail_ids = encode_labels(rows["tail"], entity_labels)
        triples = np.column_stack([head_ids, rows["group"].to_numpy() // 2, tail_ids])
        trained_entity_ids = np.flatnonzero(self._training_set.get_trained_entity_mask())
        return triples[np.isin(triples[:, ::2], trained_entity_ids).all(1)]

    def _find_typical_columns(self, triples: IntArray, reference_triples: IntArray) -> list[int]:
        """Return the entity columns of `triples` whose entities are typical of their predicates."""
        entity_ids = np.union1d(triples[:, ::2], reference_triples[..., ::2])
        profiles = self._compute_profiles(entity_ids)

        def compute_column_atypicality(column: int) -> float:
            observed = profiles[entity_ids.searchsorted(triples[:, column])]
            reference = profiles[entity_ids.searchsorted(reference_triples[..., column])]
            return _compute_atypicality(triples[:, 1], observed, reference)

        return [
            column
            for column in ENTITY_COLUMNS
            if compute_column_atypicality(column) < MAX_ATYPICALITY
        ]

    def compute_coherence(self, triples: IntArray) -> float:
        """Return how often a triple is nearer to the other `triples` than to scrambled copies.

        The result is the minimum over the scrambling schemes.
        """
        rng = np.random.default_rng(0)
        triples = rng.permutation(triples)[:MAX_TRIPLES]
        training_triples = self._training_set.get_triples(Role.TRAINING)
        reference_triples = _sample_reference_triples(triples, training_triples, rng)
        typical_columns = self._find_typical_columns(triples, reference_triples)
        copies_by_scheme = _generate_scrambled_copies(
            triples, reference_triples, training_triples, typical_columns, rng
        )
        scrambled = np.array(list(copies_by_scheme))
        entity_ids = np.union1d(triples[:, ::2], scrambled[..., ::2])
        profiles = self._compute_profiles(entity_ids)

        def compute_max_similarity(other_triples: IntArray) -> FloatArray:
            """Return each triple's highest similarity to `other_triples` of its predicate.

            The triple at the same index, which is itself or its own copy, is excluded.
            """
            similarities = np.zeros((len(triples), len(other_triples)), np.float32)
            for column in ENTITY_COLUMNS:
                own_profiles = profiles[entity_ids.searchsorted(triples[:, column])]
                other_profiles = profiles[entity_ids.searchsorted(other_triples[:, column])]
                similarities += own_profiles @ other_profiles.T
            similarities[triples[:, 1, None] != other_triples[:, 1]] = EXCLUDED_SIMILARITY
            np.fill_diagonal(similarities, EXCLUDED_SIMILARITY)
            return similarities.max(1)

        real_similarity = compute_max_similarity(triples)
        mean_signs = [
            [np.sign(real_similarity - compute_max_similarity(copy)).mean() for copy in copies]
            for copies in scrambled
        ]
        return float(1 + np.mean(mean_signs, 1).min()) / 2

    def _compute_reversed_fraction(self, sample: IntArray) -> float:
        """Return the fraction of triples that the model ranks better with head and tail swapped."""
        sample = np.random.default_rng(0).permutation(sample)[:PROBE_COUNT]

        def compute_rank_sums(triples: IntArray) -> IntArray:
            block_ranks = []
            for block, scores in self._score_blocks(Queries.from_triples(triples)):
                answer_scores = np.take_along_axis(scores, block.answer_ids[:, None], 1)
                block_ranks.append(np.count_nonzero(scores > answer_scores, 1))
            return np.concatenate(block_ranks).reshape(2, -1).sum(0)

        return float((compute_rank_sums(sample[:, ::-1]) < compute_rank_sums(sample)).mean())

    def classify_pattern(self, outcomes: pl.DataFrame) -> MissPattern | None:
        """Classify the triples of `outcomes`.

        Returns None if they are too few and homogeneous, if too few have trained embeddings, or if
        the model is no better than the frequency baseline.
        """
        labeled_triples = outcomes.select(TRIPLE_COLUMNS).unique()
        has_no_majority_label = _has_no_majority_label(labeled_triples)
        if labeled_triples.height < MIN_TRIPLES:
            return "stray" if has_no_majority_label else None
        if self.release.manifest.weak_model_warning:
            return None
        triples = self._encode_triples(outcomes)
        if len(triples) < MIN_TRIPLES:
            return None
        if (
            has_no_majority_label
            and self._compute_reversed_fraction(triples) > MAX_REVERSED_FRACTION
        ):
            return "reversed"
        return "scrambled" if self.compute_coherence(triples) < MIN_COHERENCE else "patterned"
