"""Write a constructed graph with community structure, as TSV or N-Triples by the output's suffix.

There are ten triples per entity and one predicate per 1,000 entities. Entities form communities of
100, and each community has four fixed (predicate, tail community) links. With `skewed`, degrees
follow a power law, and a fifth of the triples have one of 200 hub entities as their tail.

Usage: python benchmarks/large_graph.py ENTITIES OUTPUT [skewed]
"""

import sys

import numpy as np
import polars as pl

from kgcover.common.arrays import IntArray

HUB_COUNT = 200
HUB_PREDICATE_COUNT = 5


def sample_zipf(rng: np.random.Generator, value_count: int, size: int, exponent: float) -> IntArray:
    """Sample `size` integers i in [0, `value_count`) with weights (i + 1) ** -`exponent`."""
    weights = np.arange(1.0, value_count + 1) ** -exponent
    return rng.choice(value_count, size, p=weights / weights.sum())


def generate_graph(entity_count: int, skewed: bool) -> pl.DataFrame:
    rng = np.random.default_rng(0)
    community_count = entity_count // 100
    predicate_count = entity_count // 1000
    triple_count = 10 * entity_count
    head_ids = rng.integers(entity_count, size=triple_count)
    link_indices = rng.integers(4, size=triple_count)
    if skewed:
        head_ids = rng.permutation(entity_count)[sample_zipf(rng, entity_count, triple_count, 0.6)]
    links = head_ids // 100, link_indices
    predicate_ids = rng.integers(predicate_count, size=(community_count, 4))[links]
    tail_communities = rng.integers(community_count, size=(community_count, 4))[links]
    if skewed:
        tail_offsets = sample_zipf(rng, 100, triple_count, 1)
    else:
        tail_offsets = rng.integers(100, size=triple_count)
    tail_ids = 100 * tail_communities + tail_offsets
    if skewed:
        hub_rows = np.flatnonzero(rng.random(triple_count) < 0.2)
        hub_predicate_ids = rng.integers(HUB_PREDICATE_COUNT, size=len(hub_rows))
        preferred_hubs = sample_zipf(
            rng, HUB_COUNT, community_count * HUB_PREDICATE_COUNT, 1.2
        ).reshape(community_count, -1)
        hub_ids = preferred_hubs[head_ids[hub_rows] // 100, hub_predicate_ids]
        hub_ids = np.where(
            rng.random(len(hub_rows)) < 0.8,
            hub_ids,
            sample_zipf(rng, HUB_COUNT, len(hub_rows), 1.2),
        )
        predicate_ids[hub_rows] = predicate_count + hub_predicate_ids
        tail_ids[hub_rows] = entity_count + hub_ids
    return pl.DataFrame({"head": head_ids, "predicate": predicate_ids, "tail": tail_ids})


if __name__ == "__main__":
    table = generate_graph(int(sys.argv[1]), "skewed" in sys.argv[3:])
    path = sys.argv[2]
    if path.endswith(".nt"):
        table = table.select(pl.format("<urn:e:{}> <urn:p:{}> <urn:e:{}> .", *table.columns))
    else:
        table = table.select(pl.format("e{}\tp{}\te{}", *table.columns))
    table.write_csv(path, include_header=False, quote_style="never")
