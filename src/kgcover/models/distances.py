"""Numba kernels for the distances between query vectors and all entity embeddings."""

import numpy as np
from numba import njit

from kgcover.common.arrays import FloatArray


@njit(nogil=True, cache=True, fastmath={"reassoc", "contract", "nsz"})
def compute_negative_l1(query_vectors: FloatArray, entity_embeddings: FloatArray) -> FloatArray:
    """Return the negative L1 distances [q, n] between vectors [q, d] and embeddings [n, d].

    Entities are processed in tiles that fit in the CPU cache.
    """
    scores = np.empty((len(query_vectors), len(entity_embeddings)), np.float32)
    for start in range(0, len(entity_embeddings), 32):
        for i in range(len(query_vectors)):
            query = query_vectors[i]
            for j in range(start, min(start + 32, len(entity_embeddings))):
                entity = entity_embeddings[j]
                total = np.float32(0)
                for k in range(len(query)):
                    total += abs(query[k] - entity[k])
                scores[i, j] = -total
    return scores


@njit(nogil=True, cache=True, error_model="numpy")
def compute_negative_l2(
    products: FloatArray, query_squared_norms: FloatArray, entity_squared_norms: FloatArray
) -> FloatArray:
    """Convert the dot `products` [q, n] to negative L2 distances in place, and return them."""
    for i in range(len(products)):
        row = products[i]
        squared_norm = query_squared_norms[i]
        for j in range(len(row)):
            row[j] = -np.sqrt(abs(squared_norm + entity_squared_norms[j] - row[j] - row[j]))
    return products
