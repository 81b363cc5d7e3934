"""Array type aliases, and vectorized array operations that several packages share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.integer[Any]]
FloatArray = NDArray[np.floating[Any]]
BoolArray = NDArray[np.bool_]
HashArray = NDArray[np.uint64]
NamedArrays = dict[str, NDArray[Any]]


def expand_ranges(starts: IntArray, counts: IntArray) -> tuple[IntArray, IntArray]:
    """Enumerate the elements of the ranges [starts[i], starts[i] + counts[i]).

    Returns:
        For each element, the index i of its range, and its value.

    >>> [part.tolist() for part in expand_ranges(np.array([5, 0]), np.array([2, 1]))]
    [[0, 0, 1], [5, 6, 0]]
    """
    range_indices = np.repeat(np.arange(len(starts)), counts)
    output_starts = np.cumsum(counts) - counts
    values = np.arange(len(range_indices)) + np.repeat(starts - output_starts, counts)
    return range_indices, values


def lexsort_integers(*columns: IntArray) -> IntArray:
    """Return `np.lexsort(columns)` for integers in [0, 2**31). The last column is the primary key.

    Sorting each value and its index packed in one int64 is several times faster than np.lexsort.

    >>> lexsort_integers(np.array([1, 0, 0]), np.array([7, 7, 2])).tolist()
    [2, 1, 0]
    """
    order = indices = np.arange(len(columns[0]))
    for column in columns:
        packed = column[order].astype(np.int64) << 32 | indices
        packed.sort()
        order = order[packed & 0xFFFFFFFF]
    return order


def argsort_descending(values: FloatArray) -> IntArray:
    """Return the stable descending order of float32 `values`, several times faster than np.argsort.

    >>> argsort_descending(np.float32([-1, 2, -3, 2])).tolist()
    [1, 3, 0, 2]
    """
    bits = values.view(np.int32).astype(np.int64)
    # The XOR flips the magnitude bits of negative floats, so the integers have the floats' order.
    packed = -(bits ^ (bits >> 31 & 0x7FFFFFFF)) << 32 | np.arange(len(bits))
    packed.sort()
    return packed & 0xFFFFFFFF


def split_indices_by_group(group_ids: IntArray, group_count: int) -> list[IntArray]:
    """Return, for each group in range(group_count), its indices in `group_ids`, ascending."""
    order = lexsort_integers(group_ids)
    return np.split(order, np.searchsorted(group_ids[order], np.arange(1, group_count)))


def hash_columns(*columns: Any) -> HashArray:
    """Return a platform-independent SplitMix64 hash of each row of the integer `columns`."""
    state = np.zeros(1, np.uint64)
    for column in columns:
        state = state + np.asarray(column).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state = state ^ (state >> np.uint64(31))
    return state


def is_in(values: Any, test_values: Any) -> BoolArray:
    """Return `np.isin(values, test_values)` by hashing: far faster on millions of sparse keys."""
    import polars as pl

    return pl.Series(values).is_in(pl.Series(test_values).implode()).to_numpy(writable=True)


def find_sorted_indices(
    values: IntArray | HashArray, sorted_values: IntArray | HashArray
) -> IntArray:
    """Return the index of each of `values` in `sorted_values`, or -1 if it is absent.

    >>> find_sorted_indices(np.array([7, 4, 9]), np.array([3, 7])).tolist()
    [1, -1, -1]
    """
    indices = np.searchsorted(sorted_values, values)
    return np.where(np.searchsorted(sorted_values, values, "right") > indices, indices, -1)


def count_prior_occurrences(group_ids: IntArray) -> IntArray:
    """Return, for each element of `group_ids`, the number of earlier elements equal to it.

    >>> count_prior_occurrences(np.array([7, 3, 7, 7])).tolist()
    [0, 0, 1, 2]
    """
    order = np.argsort(group_ids, kind="stable")
    counts = np.empty(len(group_ids), np.int64)
    counts[order] = np.arange(len(group_ids)) - np.searchsorted(group_ids[order], group_ids[order])
    return counts


def compute_group_minimum(
    group_ids: IntArray, values: Any, group_count: int, fill_value: int
) -> IntArray:
    """Return the minimum of `fill_value` and each group's `values`, as int32 [group_count]."""
    minimums = np.full(group_count, fill_value, np.int32)
    np.minimum.at(minimums, group_ids, np.asarray(values, np.int32))
    return minimums
