"""Constructed graphs for the tests."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from kgcover.common.files import compute_checksum
from kgcover.data.triples import Role, TripleSet

INJECTION_LABELS = ["</script><b>x</b>", "[a](b)", "{{ 1 }}", "=1+1"]
EDGE_CASE_LABELS = ["nan", "NA", "null", "None", "007", "7", "1e3", '5" disk', "part_of_inverse"]
PREDICATES = ["treats", "causes", "binds", "inhibits"]


@dataclass(frozen=True)
class SyntheticGraph:
    """Labeled triples in order of arrival.

    Attributes:
        initial_triples: The triples of the first release.
        stable_triples: 200 more from the same distribution.
        drift_triples: 60 in which the first predicate leads to a different cluster.
        post_drift_triples: More from the distribution of `drift_triples`.
    """

    initial_triples: list
    stable_triples: list
    drift_triples: list
    post_drift_triples: list


@cache
def make_synthetic_graph(predicates=tuple(PREDICATES), seed=0):
    """Return 300 entities in 10 clusters. Predicate p leads from cluster c to c + p + 1."""
    rng = np.random.default_rng(seed)

    def sample_triples(predicate, cluster_offset, sample_count):
        heads = rng.integers(300, size=sample_count)
        tails = (heads + cluster_offset) % 10 + 10 * rng.integers(30, size=sample_count)
        return list(
            dict.fromkeys((f"e{h}", predicate, f"e{t}") for h, t in zip(heads, tails, strict=True))
        )

    triples = [
        triple
        for index, predicate in enumerate(predicates)
        for triple in sample_triples(predicate, index + 1, 1100)
    ]
    triples = [triples[index] for index in rng.permutation(len(triples))]
    drifted_triples = sample_triples(predicates[0], 7, 260)
    return SyntheticGraph(triples[200:], triples[:200], drifted_triples[:60], drifted_triples[60:])


def make_unseen_triples():
    """Return more triples from the stable distribution, none of them initial or stable triples."""
    graph = make_synthetic_graph()
    existing_triples = {*graph.initial_triples, *graph.stable_triples}
    sampled_triples = make_synthetic_graph(seed=1).initial_triples
    return [triple for triple in sampled_triples if triple not in existing_triples]


def shuffle_tails(triples, seed=0):
    """Return `triples` with the tail column permuted."""
    tails = np.random.default_rng(seed).permutation([tail for _, _, tail in triples]).tolist()
    return [(head, p, tail) for (head, p, _), tail in zip(triples, tails, strict=True)]


def make_extension_triples():
    """Return a noisier version of the cluster pattern, among 300 new entities."""
    rng = np.random.default_rng(1)
    heads = rng.integers(300, size=6000)
    predicate_ids = rng.integers(4, size=6000)
    tail_clusters = (heads + predicate_ids + rng.integers(3, size=6000)) % 10
    tails = tail_clusters + 10 * rng.integers(30, size=6000)
    rows = zip(heads, predicate_ids, tails, strict=True)
    return list(dict.fromkeys((f"n{h}", PREDICATES[p], f"n{t}") for h, p, t in rows))


@cache
def make_text_graph(item_count=900):
    """Return the triples and node rows of a sparse graph that only its texts can predict.

    An item's description names its category, one of 100. Another word in it determines its market,
    one of 20, but does not occur in the market's label. Its maker is random.
    """
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("bdfgklmnpqrtvz"), 6)) for _ in range(500)]
    nodes = [(f"k{index}", words[index], "") for index in range(100)]
    triples = []
    for index in range(item_count):
        category, market, maker = rng.integers([100, 20, 10])
        filler = " ".join(rng.choice(words[200:], 3))
        nodes.append(
            (f"i{index}", "", f"A {words[category]} in {words[100 + market]}, with {filler}.")
        )
        triples += [(f"i{index}", "kind", f"k{category}"), (f"i{index}", "market", f"m{market}")]
        triples += [(f"i{index}", "maker", f"x{maker}")]
    return triples, [dict(zip(("id", "name", "description"), row, strict=True)) for row in nodes]


def make_random_triples(entity_count, predicate_count, sample_count, seed=0):
    triples = np.random.default_rng(seed).integers(
        [entity_count, predicate_count, entity_count], size=(sample_count, 3)
    )
    return np.random.default_rng(seed).permutation(np.unique(triples, axis=0)).astype(np.int32)


def make_clustered_training_set(entity_count=300, sample_count=4000, seed=0, cluster_offset=1):
    triples = make_random_triples(entity_count, 3, sample_count, seed)
    tail_clusters = (triples[:, 0] + cluster_offset * (triples[:, 1] + 1)) % 10
    triples[:, 2] = triples[:, 2] // 10 * 10 + tail_clusters
    triples = np.random.default_rng(seed).permutation(np.unique(triples, axis=0))
    return TripleSet.from_roles(
        {Role.TRAINING: triples[300:], Role.VALIDATION: triples[:300]}, entity_count, 3
    )


def write_triples(path, triples):
    path.write_text("".join("\t".join(triple) + "\n" for triple in triples), encoding="utf-8")
    return path


def compute_file_checksums(root):
    """Return the checksum of each file under `root`, except for tool state and caches."""
    paths = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
    excluded_directories = {".git", ".dvc", ".kgcover"}
    return {
        path: compute_checksum(root / path)
        for path in paths
        if path.parts[0] not in excluded_directories
    }
