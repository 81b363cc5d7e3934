"""Nonconformity scores. Lower is more plausible, and every score is monotonic in the rank."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numba import njit

from kgcover.common.arrays import FloatArray, IntArray
from kgcover.common.numerics import NJIT_OPTIONS, compute_logsumexp, compute_max
from kgcover.settings import ScoreSettings


@njit(**NJIT_OPTIONS)
def _count_below(sorted_rows: FloatArray, values: FloatArray) -> IntArray:
    """Return, for each of `values` [n, m], the number of smaller elements in its sorted row."""
    counts = np.empty(values.shape, np.int64)
    for i in range(len(values)):
        row = sorted_rows[i]
        for k in range(values.shape[1]):
            low, high = 0, len(row)
            while low < high:
                middle = (low + high) // 2
                if row[middle] < values[i, k]:
                    low = middle + 1
                else:
                    high = middle
            counts[i, k] = low
    return counts


@njit(**NJIT_OPTIONS)
def _count_at_least(logits: FloatArray, values: FloatArray) -> IntArray:
    """Return [n, 1]: the number of logits in each row that are at least `values` [n, 1]."""
    counts = np.empty((len(logits), 1), np.int64)
    for i in range(len(logits)):
        row = logits[i]
        min_logit = values[i, 0]
        count = np.int32(0)
        for j in range(len(row)):
            count = np.int32(count + np.int32(row[j] >= min_logit))
        counts[i] = count
    return counts


@njit(**NJIT_OPTIONS)
def _compute_row_statistics(logits: FloatArray) -> tuple[IntArray, FloatArray, FloatArray]:
    """Return each row's candidate count, maximum and logsumexp, while the row is in CPU cache."""
    counts = np.empty(len(logits), np.int64)
    max_logits = np.zeros(len(logits))
    logsumexps = np.empty(len(logits))
    min_finite = np.full((1, 1), np.finfo(np.float32).min, np.float32)
    for i in range(len(logits)):
        counts[i] = _count_at_least(logits[i : i + 1], min_finite)[0, 0]
        max_logits[i] = compute_max(logits[i]) if counts[i] else 0
        logsumexps[i] = compute_logsumexp(logits[i], max_logits[i])
    return counts, max_logits, logsumexps


@njit(nogil=True, cache=True)
def _find_min_logits(logsumexps: FloatArray, max_scores: FloatArray) -> FloatArray:
    """Return, for each row, the smallest finite float32 x with logsumexp - x ≤ max_score, or inf.

    The search is a bisection on the bit pattern of x.
    """
    min_logits = np.empty(len(logsumexps), np.float32)
    for i in range(len(logsumexps)):
        low, high = -0x7F7FFFFF, 0x7F800000
        while True:
            middle = (low + high) // 2
            min_logits[i] = np.int32(abs(middle)).view(np.float32) * (-1 if middle < 0 else 1)
            if low == high:
                break
            if logsumexps[i] - min_logits[i] <= max_scores[i]:
                high = middle
            else:
                low = middle + 1
    return min_logits


class Ranking:
    """Ranks and nonconformity scores for a block of queries.

    A method's `logits` argument holds [queries, m] logits of candidates. A sorted copy of the block
    is made lazily; the rank of one logit per query does not need it.

    Args:
        logits: [queries, entities] Logits, with -inf for entities that are not candidates.
        noise: [queries] The uniform random variable of APS.
    """

    def __init__(self, logits: FloatArray, noise: FloatArray) -> None:
        self._logits = logits
        self.noise = noise[:, None]
        self.column_count = logits.shape[1]
        self.candidate_counts, max_logits, logsumexps = _compute_row_statistics(
            np.ascontiguousarray(logits)
        )
        self.max_logits = max_logits[:, None]
        self.logsumexps = logsumexps[:, None]

    @cached_property
    def sorted_logits(self) -> FloatArray:
        """[queries, entities]: each row's logits in ascending order."""
        return np.sort(self._logits, axis=1)

    def select_rows(self, rows: IntArray) -> Ranking:
        return Ranking(self._logits[rows], self.noise[rows, 0])

    def invert_softmax_score(self, max_scores: FloatArray) -> FloatArray:
        """Return [queries, 1]: the smallest logit whose softmax score is at most `max_scores`."""
        min_logits = _find_min_logits(self.logsumexps[:, 0].copy(), max_scores.astype(np.float64))
        return min_logits[:, None]

    def get_logits_at_ranks(self, ranks: IntArray) -> FloatArray:
        """Return the logits at the 1-based `ranks` [queries, m], clipped to the candidate count.

        A query without candidates gets 0.
        """
        ranks = np.maximum(np.minimum(ranks, self.candidate_counts[:, None]), 1)
        logits = np.take_along_axis(self.sorted_logits, self.column_count - ranks, 1)
        return np.where(self.candidate_counts[:, None] > 0, logits, np.float32(0))

    def compute_ranks(self, logits: FloatArray) -> IntArray:
        """Return the 1-based ranks of `logits`. Ties get the worst rank."""
        logits = np.ascontiguousarray(logits)
        if logits.shape[1] == 1:
            return _count_at_least(self._logits, logits)
        return self.column_count - _count_below(self.sorted_logits, logits)

    @cached_property
    def _cumulative_masses(self) -> FloatArray:
        """[queries, entities + 1]: column k is the unnormalized probability of the top k."""
        masses = np.zeros((len(self.sorted_logits), self.column_count + 1))
        np.exp(self.sorted_logits[:, ::-1] - self.max_logits, out=masses[:, 1:])
        return np.cumsum(masses, axis=1, out=masses)

    def compute_aps_scores(self, logits: FloatArray) -> FloatArray:
        """Return the probability of all higher logits, plus `noise` times the candidate's own."""
        higher_counts = self.compute_ranks(np.nextafter(logits, np.float32(np.inf)))
        higher_mass = np.take_along_axis(self._cumulative_masses, higher_counts, 1)
        mass = higher_mass + self.noise * np.exp(logits - self.max_logits)
        return mass / np.maximum(self._cumulative_masses[:, -1:], 1)

    def compute_scores(self, logits: FloatArray, settings: ScoreSettings) -> FloatArray:
        """Return the nonconformity scores of `logits` under the function `settings.name`."""
        return SCORE_FUNCTIONS[settings.name](self, logits, settings)


class CountedRanking(Ranking):
    """A ranking in which each logit represents `counts` tied candidates. Softmax score only."""

    def __init__(self, logits: FloatArray, counts: IntArray, noise: FloatArray) -> None:
        super().__init__(logits + np.log(np.maximum(counts, 1), dtype=np.float32), noise)
        self._logits = logits
        self._counts = counts
        self.candidate_counts = counts.sum(1)

    def select_rows(self, rows: IntArray) -> Ranking:
        return CountedRanking(self._logits[rows], self._counts[rows], self.noise[rows, 0])

    @cached_property
    def _sorted_logits_and_ranks(self) -> tuple[FloatArray, IntArray]:
        """The logits in descending order, and the last rank that each represents."""
        order = np.argsort(-self._logits, axis=1)
        counts = np.take_along_axis(self._counts, order, 1)
        return np.take_along_axis(self._logits, order, 1), np.cumsum(counts, axis=1)

    def get_logits_at_ranks(self, ranks: IntArray) -> FloatArray:
        logits, last_ranks = self._sorted_logits_and_ranks
        ranks = np.minimum(np.maximum(ranks, 1), self.candidate_counts[:, None])
        selected = np.take_along_axis(logits, _count_below(last_ranks, ranks), 1)
        return np.where(self.candidate_counts[:, None] > 0, selected, np.float32(0))

    def compute_ranks(self, logits: FloatArray) -> IntArray:
        return np.column_stack(
            [(self._counts * (self._logits >= column[:, None])).sum(1) for column in logits.T]
        )


def _compute_minmax_scores(ranking: Ranking, logits: FloatArray, _: ScoreSettings) -> FloatArray:
    min_logits = ranking.get_logits_at_ranks(ranking.candidate_counts[:, None])
    return (ranking.max_logits - logits) / np.maximum(ranking.max_logits - min_logits, 1e-30)


def _compute_raps_scores(
    ranking: Ranking, logits: FloatArray, settings: ScoreSettings
) -> FloatArray:
    excess_ranks = np.maximum(0, ranking.compute_ranks(logits) - settings.raps_free_ranks)
    return ranking.compute_aps_scores(logits) + settings.raps_penalty * excess_ranks


def _compute_softmax_scores(ranking: Ranking, logits: FloatArray, _: ScoreSettings) -> FloatArray:
    """Return -log p, which has the same order as 1 - p but does not tie when p is tiny."""
    return ranking.logsumexps - logits


SOFTMAX_SCORE_NAMES = ("graph", "softmax")
SCORE_FUNCTIONS: dict[str, Callable[[Ranking, FloatArray, ScoreSettings], FloatArray]] = {
    **dict.fromkeys(SOFTMAX_SCORE_NAMES, _compute_softmax_scores),
    "negscore": lambda ranking, logits, _: -logits.astype(np.float64),
    "minmax": _compute_minmax_scores,
    "aps": lambda ranking, logits, _: ranking.compute_aps_scores(logits),
    "raps": _compute_raps_scores,
}
