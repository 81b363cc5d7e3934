"""A cache of calibration scores, for the queries whose visible graph has not changed.

The rounding of a matrix product depends on a row's position, so only whole blocks are reused.
A cached result is then bit-identical to a recomputed one, and no release depends on the cache.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np

from kgcover.common.arrays import (
    BoolArray,
    FloatArray,
    HashArray,
    IntArray,
    find_sorted_indices,
    hash_columns,
)
from kgcover.common.cache import DiskCache
from kgcover.common.records import stored_as
from kgcover.common.tensor_files import TensorRecord
from kgcover.conformal.calibration_scores import CalibrationScores, compute_profile_ranks
from kgcover.data.queries import Queries
from kgcover.data.triples import Role, TripleSet
from kgcover.scoring.calibration import AnswerScores, score_answers
from kgcover.scoring.scorer import Scorer
from kgcover.settings import ScoreSettings


@dataclass(frozen=True)
class CachedScores(TensorRecord):
    """The contents of the cache. In the file, both key arrays are sorted.

    Attributes:
        keys: [queries]. A hash of the query, its visible graph and its block.
        results: [queries, 3]. The answer's score, its rank, and the candidate count.
        profile_keys: The keys of the queries that have a profile.
        profiles: [len(profile_keys), ranks]. The scores at a fixed grid of ranks.
    """

    keys: Annotated[HashArray, stored_as("keys")]
    results: Annotated[FloatArray, stored_as("table")]
    profile_keys: Annotated[HashArray, stored_as("profiled")]
    profiles: Annotated[FloatArray, stored_as("profiles")]


def _hash_queries(queries: Queries) -> HashArray:
    return hash_columns(queries.anchor_ids, queries.relation_ids, queries.answer_ids, queries.time)


def _hash_entities(
    scorer: Scorer, entity_ids: IntArray, text_hashes: HashArray | None
) -> HashArray:
    """Return a hash of everything but triples that the scores of each of `entity_ids` depend on."""
    relation_count = 2 * len(scorer.model.get_predicate_vectors())
    is_type_allowed = scorer.entity_types.is_allowed[:relation_count]
    relation_hashes = hash_columns(np.arange(len(is_type_allowed)))
    type_hashes = (relation_hashes[:, None] * is_type_allowed).sum(0)
    hashes = hash_columns(
        entity_ids,
        scorer.has_embedding[entity_ids],
        scorer.is_cold_start[entity_ids],
        type_hashes[scorer.entity_types.type_ids[entity_ids]],
    )
    if text_hashes is not None and (text_extractor := scorer.runtime.text_extractor):
        embedding_hashes = text_extractor.hash_entities()
        hashes = hash_columns(hashes, text_hashes[entity_ids], embedding_hashes[entity_ids])
    return hashes


def _hash_visible_graphs(scorer: Scorer, text_hashes: HashArray | None) -> HashArray:
    """Return, for each time, a hash of all triples and entities visible at that time."""
    triple_set = scorer.triple_set
    hashes_by_time = np.zeros(triple_set.time.max() + 1, np.uint64)
    is_active = triple_set.role != Role.RETRACTED
    triple_hashes = hash_columns(*triple_set.triples.T, triple_set.time, triple_set.is_masked)
    np.add.at(hashes_by_time, triple_set.time[is_active], triple_hashes[is_active])
    entity_ids = np.flatnonzero(scorer.first_seen_times <= triple_set.time.max())
    entity_hashes = _hash_entities(scorer, entity_ids, text_hashes)
    np.add.at(hashes_by_time, scorer.first_seen_times[entity_ids], entity_hashes)
    return np.cumsum(hashes_by_time, dtype=np.uint64)


def split_stable_blocks(
    queries: Queries, arrival_times: IntArray, max_block_size: int
) -> list[IntArray]:
    """Split the rows of `queries` into blocks of at most `max_block_size`, oldest first.

    The boundaries come from query hashes (content-defined chunking), so adding or removing a query
    changes only the nearby blocks.
    """
    order = np.lexsort(
        (queries.answer_ids, queries.anchor_ids, queries.relation_ids, queries.time, arrival_times)
    )
    is_boundary = _hash_queries(queries)[order] % np.uint64(2 * max_block_size) == 0
    chunks = np.split(order, np.flatnonzero(is_boundary))
    return [
        block_rows
        for chunk in chunks
        if len(chunk)
        for block_rows in np.array_split(chunk, math.ceil(len(chunk) / max_block_size))
    ]


def _score_block(
    settings: ScoreSettings, profile_hashes: HashArray, scorer: Scorer, block: Queries
) -> AnswerScores:
    """Score `block`, with profiles for the queries whose hash is in the sorted `profile_hashes`."""
    needs_profile = find_sorted_indices(_hash_queries(block), profile_hashes) >= 0
    return score_answers(scorer, block, [settings], needs_profile)


class ScoreCache:
    """Computes calibration scores, and reuses the blocks that the previous run saved.

    Args:
        cache: Where the scores are stored.
        cache_key: A checksum of all inputs of the score, except the graph and the texts.
        text_hashes: [entities]. A hash of each entity's text, or None if text is not used.
        held_out: The held-out triples. Every query that is scored must come from one of them.
    """

    def __init__(
        self,
        cache: DiskCache,
        cache_key: str,
        text_hashes: HashArray | None,
        held_out: TripleSet,
    ) -> None:
        hashes = _hash_queries(Queries.from_triples(held_out.triples, held_out.visible_until))
        self.query_hashes = np.sort(hashes)
        self.arrival_times = np.tile(held_out.time, 2)[np.argsort(hashes)]
        self.cache = cache
        self.cache_key = cache_key
        self.text_hashes = text_hashes
        self.cached = cache.load(cache_key, CachedScores.load)
        self.pending: list[CachedScores] = []

    def _fill_from_cache(
        self, keys: HashArray, needs_profile: BoolArray, results: FloatArray, profiles: FloatArray
    ) -> BoolArray:
        """Copy the cached rows into `results` and `profiles`, and return the mask of cache hits.

        A query in `needs_profile` is a hit only if its profile is cached too.
        """
        if not (cached := self.cached):
            return np.zeros(len(keys), bool)
        indices = find_sorted_indices(keys, cached.keys)
        profile_indices = find_sorted_indices(keys[needs_profile], cached.profile_keys)
        is_hit = indices >= 0
        results[is_hit] = cached.results[indices[is_hit]]
        if cached.profiles.shape[1] == profiles.shape[1]:
            profiles[profile_indices >= 0] = cached.profiles[profile_indices[profile_indices >= 0]]
        else:
            profile_indices[:] = -1
        is_hit[needs_profile] &= profile_indices >= 0
        return is_hit

    def compute_calibration_scores(
        self,
        scorer: Scorer,
        queries: Queries,
        needs_profile: BoolArray,
        settings: ScoreSettings,
        cluster: str | None,
    ) -> tuple[CalibrationScores, CalibrationScores]:
        """Return the scores of the queries outside `needs_profile`, and of those in it."""
        query_hashes = _hash_queries(queries)
        arrival_times = self.arrival_times[find_sorted_indices(query_hashes, self.query_hashes)]
        blocks = split_stable_blocks(queries, arrival_times, scorer.block_size)
        graph_hashes = _hash_visible_graphs(scorer, self.text_hashes)
        keys = hash_columns(graph_hashes.take(queries.time, mode="clip"), query_hashes)
        for rows in blocks:
            keys[rows] = hash_columns(keys[rows], keys[rows].sum())

        results = np.zeros((len(keys), 3))
        profiles = np.zeros((needs_profile.sum(), len(compute_profile_ranks(scorer.entity_count))))
        is_hit = self._fill_from_cache(keys, needs_profile, results, profiles)
        uncached_blocks = [rows for rows in blocks if not is_hit[rows].all()]
        profile_indices = np.cumsum(needs_profile) - 1
        score_block = partial(_score_block, settings, np.sort(query_hashes[needs_profile]))
        for rows, answers in scorer.map_query_blocks(
            score_block, queries, "Scoring", cluster, uncached_blocks
        ):
            results[rows] = np.column_stack(
                [answers.scores[0], answers.ranks, answers.candidate_counts]
            )
            profiles[profile_indices[rows[answers.profile_rows]]] = answers.profiles[0]
        self.pending.append(CachedScores(keys, results, keys[needs_profile], profiles))

        def select_scores(rows: BoolArray, profile: FloatArray) -> CalibrationScores:
            ranks, candidate_counts = results[rows, 1:].T.astype(np.int64)
            relation_ids = queries.relation_ids[rows]
            scores = results[rows, 0]
            return CalibrationScores(
                relation_ids, scores, ranks, candidate_counts, profile, scorer.entity_count
            )

        empty_profiles = np.zeros((len(keys) - len(profiles), 0))
        return select_scores(~needs_profile, empty_profiles), select_scores(needs_profile, profiles)

    def save(self) -> None:
        """Replace the cache file with all the results that this instance has returned."""
        keys = np.concatenate([entry.keys for entry in self.pending])
        results = np.concatenate([entry.results for entry in self.pending])
        profile_keys = np.concatenate([entry.profile_keys for entry in self.pending])
        profiles = np.concatenate([entry.profiles for entry in self.pending])
        order = np.argsort(keys)
        profile_order = np.argsort(profile_keys)
        merged = CachedScores(
            keys[order], results[order], profile_keys[profile_order], profiles[profile_order]
        )
        self.cache.replace_all(self.cache_key, merged.save)
