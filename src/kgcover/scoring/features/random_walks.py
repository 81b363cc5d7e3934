"""Kernels for the anchor-dependent features, which come from a random walk from the anchor.

Every kernel skips the edges later than `query_time`, so that no future triple leaks into a
feature. A kernel that appends to `buffers.visited_ids` takes its used length as `visited_count`,
and returns the new length. The appends are branch-free: the id is always written, and the index
advances only on a first visit.
"""

import numpy as np
from numba import njit

from kgcover.common.numerics import F32, NJIT_OPTIONS
from kgcover.scoring.features import (
    IS_ANCHOR,
    IS_LINKED,
    LINK_CONFIDENCE,
    LINK_RECENCY,
    PEER_ANSWER_MASS,
    RULE_MAX,
    RULE_SUM,
    WALK_2_HOPS,
    WALK_3_HOPS,
    WALK_4_PLUS_HOPS,
)
from kgcover.scoring.features.adjacency import Adjacency, EntityRelationIndex, find_pair
from kgcover.scoring.features.buffers import SEGMENT_COUNT, ScratchBuffers
from kgcover.scoring.features.mining import compute_fanout_limit, hash_path

# The walk continues from an entity only if each of its edges would carry more than this mass.
MIN_EDGE_FLOW = 1e-5
MAX_HOPS = 7
WALK_EDGE_BUDGET = 30_000
# The entities in segment s of `visited_ids` have features in the rows bounds[s]:bounds[s + 1].
SEGMENT_FEATURE_BOUNDS = (
    IS_ANCHOR,
    RULE_MAX,
    WALK_3_HOPS,
    WALK_4_PLUS_HOPS,
    PEER_ANSWER_MASS,
    PEER_ANSWER_MASS + 1,
)
# One `find_pair` call costs about as much as scanning this many pairs of a relation.
LOOKUP_COST = 16
U64 = np.uint64


@njit(**NJIT_OPTIONS)
def _write_link_features(
    adjacency: Adjacency, buffers: ScratchBuffers, anchor_id: int, query_time: int
) -> int:
    """Write the rows IS_ANCHOR to LINK_RECENCY of `buffers.raw_features`.

    Starts `buffers.visited_ids` with the anchor and its neighbors, and returns their number.
    """
    raw_features = buffers.raw_features
    visited_ids = buffers.visited_ids
    visited_count = 1
    raw_features[IS_ANCHOR, anchor_id] = 1
    visited_ids[0] = anchor_id
    for edge in range(adjacency.indptr[anchor_id], adjacency.indptr[anchor_id + 1]):
        if adjacency.times[edge] <= query_time:
            neighbor_id = adjacency.neighbor_ids[edge]
            confidence = np.sqrt(
                buffers.path_confidences[hash_path(adjacency.relation_ids[edge], -1)]
            )
            visited_ids[visited_count] = neighbor_id
            visited_count += raw_features[IS_LINKED, neighbor_id] == 0 and neighbor_id != anchor_id
            raw_features[IS_LINKED, neighbor_id] = 1
            raw_features[LINK_CONFIDENCE, neighbor_id] = max(
                raw_features[LINK_CONFIDENCE, neighbor_id], confidence
            )
            raw_features[LINK_RECENCY, neighbor_id] = max(
                raw_features[LINK_RECENCY, neighbor_id],
                buffers.recency_weights[adjacency.times[edge]],
            )
    return visited_count


@njit(**NJIT_OPTIONS)
def _write_two_hop_features(
    adjacency: Adjacency,
    buffers: ScratchBuffers,
    anchor_id: int,
    query_time: int,
    visited_count: int,
) -> int:
    """Accumulate the rows RULE_MAX, RULE_SUM and WALK_2_HOPS of `buffers.raw_features`.

    The edges of a high-degree neighbor are subsampled with a constant stride.
    """
    indptr = adjacency.indptr
    relation_ids = adjacency.relation_ids
    neighbor_ids = adjacency.neighbor_ids
    times = adjacency.times
    rule_max = buffers.raw_features[RULE_MAX]
    rule_sum = buffers.raw_features[RULE_SUM]
    two_hop_mass = buffers.raw_features[WALK_2_HOPS]
    degrees = buffers.degrees
    path_confidences = buffers.path_confidences
    visited_ids = buffers.visited_ids
    write_index = U64(visited_count)
    fanout_limit = compute_fanout_limit(int(degrees[anchor_id]))
    for edge in range(indptr[anchor_id], indptr[anchor_id + 1]):
        if times[edge] > query_time:
            continue
        middle_id = neighbor_ids[edge]
        first_relation = relation_ids[edge]
        stride = 1 + int(degrees[middle_id]) // fanout_limit
        flow = F32(stride) / (degrees[anchor_id] * degrees[middle_id])
        start, stop = indptr[middle_id], indptr[middle_id + 1]
        all_visible = degrees[middle_id] == stop - start
        skip_count = 0
        for second_edge in range(U64(start), U64(stop), U64(stride if all_visible else 1)):
            if not all_visible:
                if times[second_edge] > query_time:
                    continue
                skip_count = (skip_count if skip_count else stride) - 1
                if skip_count != stride - 1:
                    continue
            target_id = neighbor_ids[second_edge]
            if target_id != anchor_id:
                confidence = path_confidences[hash_path(first_relation, relation_ids[second_edge])]
                rule_max[target_id] = (
                    confidence if confidence > rule_max[target_id] else rule_max[target_id]
                )
                rule_sum[target_id] += confidence
                visited_ids[write_index] = target_id
                write_index += U64(two_hop_mass[target_id] == 0)
                two_hop_mass[target_id] += flow
    return int(write_index)


@njit(**NJIT_OPTIONS)
def _propagate_frontier(
    adjacency: Adjacency,
    buffers: ScratchBuffers,
    query_time: int,
    frontier_size: int,
    visited_count: int,
) -> tuple[int, int]:
    """Add one hop's flow from the first `frontier_size` frontier entities to `buffers.walk_mass`.

    Returns the new `visited_count`, and the number of edges traversed.
    """
    indptr = adjacency.indptr
    neighbor_ids = adjacency.neighbor_ids
    times = adjacency.times
    walk_mass = buffers.walk_mass
    visited_ids = buffers.visited_ids
    write_index = U64(visited_count)
    edge_count = 0
    for k in range(frontier_size):
        entity_id = buffers.frontier_ids[k]
        flow = buffers.frontier_flows[k]
        edge_count += int(buffers.degrees[entity_id])
        all_visible = buffers.degrees[entity_id] == indptr[entity_id + 1] - indptr[entity_id]
        for edge in range(U64(indptr[entity_id]), U64(indptr[entity_id + 1])):
            if all_visible or times[edge] <= query_time:
                target_id = neighbor_ids[edge]
                visited_ids[write_index] = target_id
                write_index += U64(walk_mass[target_id] == 0)
                walk_mass[target_id] += flow
    return int(write_index), edge_count


@njit(**NJIT_OPTIONS)
def _write_multi_hop_features(
    adjacency: Adjacency, buffers: ScratchBuffers, query_time: int
) -> None:
    """Accumulate the rows WALK_3_HOPS and WALK_4_PLUS_HOPS, within WALK_EDGE_BUDGET.

    Appends segments 2 and 3 to `buffers.visited_ids`, and sets their ends in
    `buffers.segment_indptr`. Overwrites the frontier, and leaves `buffers.walk_mass` zero.
    """
    visited_ids = buffers.visited_ids
    degrees = buffers.degrees
    walk_mass = buffers.walk_mass
    segment_indptr = buffers.segment_indptr
    frontier_ids = buffers.frontier_ids
    flows = buffers.frontier_flows
    two_hop_mass = buffers.raw_features[WALK_2_HOPS]
    frontier_size = U64(0)
    total_edge_count = 0
    visited_count = segment_indptr[2]
    for entity_id in visited_ids[segment_indptr[1] : visited_count]:
        frontier_ids[frontier_size] = entity_id
        flows[frontier_size] = two_hop_mass[entity_id] / degrees[entity_id]
        frontier_size += U64(two_hop_mass[entity_id] > F32(MIN_EDGE_FLOW) * degrees[entity_id])
    for hop in range(3, MAX_HOPS + 1):
        end, edge_count = _propagate_frontier(
            adjacency, buffers, query_time, int(frontier_size), visited_count
        )
        total_edge_count += edge_count
        is_last_hop = total_edge_count > WALK_EDGE_BUDGET // 2
        feature_row = buffers.raw_features[WALK_3_HOPS if hop == 3 else WALK_4_PLUS_HOPS]
        frontier_size = U64(0)
        write_index = U64(visited_count)
        for entity_id in visited_ids[visited_count:end]:
            visited_ids[write_index] = entity_id
            write_index += U64(feature_row[entity_id] == 0)
            feature_row[entity_id] += walk_mass[entity_id]
            if not is_last_hop:
                frontier_ids[frontier_size] = entity_id
                flows[frontier_size] = walk_mass[entity_id] / degrees[entity_id]
                frontier_size += U64(walk_mass[entity_id] > F32(MIN_EDGE_FLOW) * degrees[entity_id])
            walk_mass[entity_id] = 0
        visited_count = int(write_index)
        if hop == 3:
            segment_indptr[3] = visited_count
        if frontier_size == 0:
            break
    segment_indptr[4] = visited_count


@njit(**NJIT_OPTIONS)
def _write_peer_feature(
    adjacency: Adjacency,
    relation_index: EntityRelationIndex,
    buffers: ScratchBuffers,
    relation_id: int,
    query_time: int,
    visited_count: int,
) -> int:
    """Accumulate the row PEER_ANSWER_MASS of `buffers.raw_features`.

    Each entity two hops from the anchor adds its walk mass to its own answers for `relation_id`.
    Overwrites `buffers.frontier_ids`.
    """
    two_hop_mass = buffers.raw_features[WALK_2_HOPS]
    peer_mass = buffers.raw_features[PEER_ANSWER_MASS]
    visited_ids = buffers.visited_ids
    peer_pairs = buffers.frontier_ids
    peer_ids = visited_ids[buffers.segment_indptr[1] : buffers.segment_indptr[2]]
    relation_indptr = relation_index.relation_indptr
    start, end = relation_indptr[relation_id], relation_indptr[relation_id + 1]
    relation_pairs = relation_index.pairs_by_relation[start:end]
    pair_count = U64(0)
    if len(relation_pairs) < LOOKUP_COST * len(peer_ids):
        for pair in relation_pairs:
            peer_pairs[pair_count] = pair
            pair_count += U64(two_hop_mass[relation_index.entity_ids[pair]] > 0)
    else:
        for entity_id in peer_ids:
            peer_pairs[pair_count] = peer_pair = find_pair(
                relation_index.entity_indptr, relation_index.relation_ids, entity_id, relation_id
            )
            pair_count += U64(peer_pair >= 0)
        # Both branches then sum in the same order, and so round identically.
        peer_pairs[:pair_count].sort()
    write_index = U64(visited_count)
    for pair in peer_pairs[:pair_count]:
        flow = two_hop_mass[relation_index.entity_ids[pair]]
        for edge in range(relation_index.edge_indptr[pair], relation_index.edge_indptr[pair + 1]):
            if adjacency.times[edge] <= query_time:
                answer_id = adjacency.neighbor_ids[edge]
                visited_ids[write_index] = answer_id
                write_index += U64(peer_mass[answer_id] == 0)
                peer_mass[answer_id] += flow
    return int(write_index)


@njit(**NJIT_OPTIONS)
def write_walk_features(
    adjacency: Adjacency,
    relation_index: EntityRelationIndex,
    buffers: ScratchBuffers,
    anchor_id: int,
    relation_id: int,
    query_time: int,
) -> None:
    """Overwrite the previous walk's features with those of `anchor_id`.

    Writes the rows IS_ANCHOR to PEER_ANSWER_MASS of `buffers.raw_features`, and overwrites
    `buffers.visited_ids`, `buffers.segment_indptr` and the frontier. Call `prepare_buffers` first.
    """
    segment_indptr = buffers.segment_indptr
    for segment in range(SEGMENT_COUNT):
        visited_ids = buffers.visited_ids[segment_indptr[segment] : segment_indptr[segment + 1]]
        start, end = SEGMENT_FEATURE_BOUNDS[segment], SEGMENT_FEATURE_BOUNDS[segment + 1]
        for feature_row in buffers.raw_features[start:end]:
            if 16 * len(visited_ids) > len(feature_row):
                feature_row[:] = 0
            else:
                for entity_id in visited_ids:
                    feature_row[entity_id] = 0
    segment_indptr[1] = _write_link_features(adjacency, buffers, anchor_id, query_time)
    segment_indptr[2] = _write_two_hop_features(
        adjacency, buffers, anchor_id, query_time, segment_indptr[1]
    )
    _write_multi_hop_features(adjacency, buffers, query_time)
    segment_indptr[5] = _write_peer_feature(
        adjacency, relation_index, buffers, relation_id, query_time, segment_indptr[4]
    )
