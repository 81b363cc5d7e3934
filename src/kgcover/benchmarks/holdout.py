"""Holdout splits for black-box evaluation, in plain Python that shares no code with `split`."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass

LabeledTriple = tuple[str, str, str]
MAX_COLD_START_ENTITIES = 60
COLD_START_DEGREE = 3  # Equivalence classes with which each cold-start entity arrives.


@dataclass(frozen=True)
class HoldoutSplit:
    """A graph's triples, partitioned for a black-box evaluation.

    Attributes:
        initial_triples: The data of the first release.
        incoming_triples: Triples that a scenario may add later.
        test_triples: Triples that are only queried, one per equivalence class.
        cold_start_entities: Entities that occur in none of the three lists above.
        cold_start_context_triples: The first triples with which those entities arrive.
        cold_start_test_triples: Their remaining triples, one per equivalence class.
    """

    initial_triples: list[LabeledTriple]
    incoming_triples: list[LabeledTriple]
    test_triples: list[LabeledTriple]
    cold_start_entities: set[str]
    cold_start_context_triples: list[LabeledTriple]
    cold_start_test_triples: list[LabeledTriple]


def group_inverse_triples(triples: list[LabeledTriple]) -> list[list[LabeledTriple]]:
    """Group `triples` into equivalence classes, each a triple with its inverse triples.

    Predicates p and q count as inverses if at least half of the triples of each occur reversed
    under the other. A symmetric predicate is its own inverse.
    """
    predicates_by_pair = defaultdict(list)
    predicate_sizes = Counter(predicate for _, predicate, _ in triples)
    for head, predicate, tail in triples:
        predicates_by_pair[head, tail].append(predicate)
    inverse_counts = Counter(
        (p, q) for h, p, t in triples if h != t for q in predicates_by_pair.get((t, h), ())
    )

    def are_inverses(p: str, q: str) -> bool:
        return 2 * inverse_counts[p, q] >= max(predicate_sizes[p], predicate_sizes[q])

    equivalence_classes = []
    assigned = set()
    for triple in triples:
        if triple in assigned:
            continue
        members = [triple]
        # Breadth-first search: `members` grows during the iteration.
        for head, p, tail in members:
            assigned.add((head, p, tail))
            for q in predicates_by_pair.get((tail, head), ()):
                if are_inverses(p, q) and (tail, q, head) not in members:
                    members.append((tail, q, head))
        equivalence_classes.append(members)
    return equivalence_classes


def make_holdout_split(triples: list[LabeledTriple], seed: int) -> HoldoutSplit:
    """Hold out the cold-start entities and a fifth of the remaining equivalence classes.

    8% of those classes become test triples, and 12% incoming triples. Cold-start entities are
    sampled among those with a degree above `COLD_START_DEGREE` and at most the 90th percentile.
    """
    rng = random.Random(seed)
    triples = sorted(triples)
    rng.shuffle(triples)
    degrees = Counter(entity for head, _, tail in triples for entity in (head, tail))
    max_degree = sorted(degrees.values())[len(degrees) * 9 // 10]
    eligible_entities = [
        entity for entity, degree in degrees.items() if COLD_START_DEGREE < degree <= max_degree
    ]
    cold_start_entities = set(
        rng.sample(eligible_entities, min(MAX_COLD_START_ENTITIES, len(eligible_entities) // 12))
    )
    equivalence_classes = group_inverse_triples(triples)
    rng.shuffle(equivalence_classes)
    warm_classes, context_triples, test_triples = [], [], []
    context_counts: Counter[str] = Counter()
    for members in equivalence_classes:
        head, _, tail = members[0]
        cold_endpoints = cold_start_entities & {head, tail}
        if not cold_endpoints:
            warm_classes.append(members)
            continue
        entity, *other_endpoints = cold_endpoints
        if not other_endpoints and context_counts[entity] < COLD_START_DEGREE:
            context_counts[entity] += 1
            context_triples += members
        else:
            test_triples.append(members[0])
    test_end = len(warm_classes) * 8 // 100
    incoming_end = len(warm_classes) // 5
    return HoldoutSplit(
        initial_triples=[triple for members in warm_classes[incoming_end:] for triple in members],
        incoming_triples=[
            triple for members in warm_classes[test_end:incoming_end] for triple in members
        ],
        test_triples=[members[0] for members in warm_classes[:test_end]],
        cold_start_entities=cold_start_entities,
        cold_start_context_triples=context_triples,
        cold_start_test_triples=test_triples,
    )
