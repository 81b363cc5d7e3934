"""Numba kernels for exp, log and max that compile to SIMD code, unlike Numba's built-ins."""

from typing import Any

import numpy as np
from numba import njit

from kgcover.common.arrays import FloatArray

NJIT_OPTIONS: Any = {
    "nogil": True,
    "cache": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
}
# For a sum whose terms are filtered by time. Reassociation would make its rounding depend on the
# positions of the skipped terms and on the vector width, so later triples would change a score.
NJIT_SEQUENTIAL_OPTIONS: Any = NJIT_OPTIONS | {"fastmath": NJIT_OPTIONS["fastmath"] - {"reassoc"}}
F32 = np.float32


@njit(**NJIT_OPTIONS)
def compute_logsumexp(logits: FloatArray, max_logit: float) -> float:
    """Return log Σ exp(logits) to about 1e-6, for a float32 row whose maximum is `max_logit`.

    The last chunk is padded to full length, so that trailing -inf values never change the rounding.
    exp is evaluated as 2**exponent times a polynomial approximation of 2**fraction.
    """
    total = 0.0
    for start in range(0, len(logits), 1024):
        chunk_sum = F32(0)
        chunk = logits[start : start + 1024]
        if len(chunk) < 1024:
            padded = np.full(1024, -np.inf, F32)
            for j in range(len(chunk)):
                padded[j] = chunk[j]
            chunk = padded
        for j in range(len(chunk)):
            x = (chunk[j] - F32(max_logit)) * F32(1.442695041)
            x = x if x > F32(-100) else F32(-100)
            exponent = np.floor(x + F32(0.5))
            fraction = x - exponent
            power = F32(0.009675541) + fraction * F32(0.001327647)
            power = F32(0.2402212) + fraction * (F32(0.05550713) + fraction * power)
            power = F32(1) + fraction * (F32(0.693146967) + fraction * power)
            scale_bits = np.int32((np.int32(exponent) + np.int32(127)) << np.int32(23))
            chunk_sum += power * scale_bits.view(F32)
        total += float(chunk_sum)
    return max_logit + np.log(total)


@njit(**NJIT_OPTIONS)
def compute_row_logsumexp(logits: FloatArray, max_logits: FloatArray) -> FloatArray:
    """Return the logsumexp of each row of `logits`, given the row maxima `max_logits`."""
    logsumexps = np.empty(len(logits))
    for i in range(len(logits)):
        logsumexps[i] = compute_logsumexp(logits[i], max_logits[i])
    return logsumexps


@njit(**NJIT_OPTIONS, inline="always")
def approximate_log1p(value: float, scale: float) -> np.float32:
    """Approximate log2(1 + scale·value) / 8. A float's bits are a piecewise-linear logarithm."""
    bits = F32(F32(1) + F32(scale) * value).view(np.int32)
    return F32(np.int32(bits - np.int32(127 << 23))) * F32(2.0**-26)


@njit(**NJIT_OPTIONS)
def compute_max(values: FloatArray) -> float:
    """Return the maximum of float32 `values`, or -inf if there are none.

    It compares order-preserving int32 keys, because a float comparison does not vectorize.
    """
    if not len(values):
        return -np.inf
    bits = values.view(np.int32)
    max_key = np.int32(-(2**31))
    for j in range(len(bits)):
        max_key = max(max_key, np.int32(bits[j] ^ ((bits[j] >> 31) & 0x7FFFFFFF)))
    return float(np.int32(max_key ^ ((max_key >> 31) & 0x7FFFFFFF)).view(F32))
