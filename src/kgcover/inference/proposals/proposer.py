"""Rank a release's candidate triples by a logistic regression on validation triples."""

import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np

from kgcover import __version__
from kgcover.common.arrays import BoolArray, FloatArray, IntArray, hash_columns, is_in
from kgcover.common.cache import DiskCache
from kgcover.common.records import stored_as
from kgcover.common.tensor_files import TensorRecord
from kgcover.data.splitting.equivalence_classes import compute_equivalence_keys
from kgcover.data.triples import Role, TripleSet
from kgcover.inference.proposals.search import CandidateSearch, CandidateTriples, get_held_out_mask
from kgcover.scoring.scorer import Scorer

L2_PENALTY = 3.0
GRADIENT_TOLERANCE = 1e-6
# (predicate_id, entity_id), with None for an unset filter.
FilterIds = tuple[int | None, int | None]


def _build_features(candidates: CandidateTriples) -> tuple[FloatArray, FloatArray]:
    """Return the prior log-odds [n] of `candidates`, and the features that correct it.

    The prior is log(missing answer estimate * answer probability), averaged over a triple's two
    queries. Per-query features are ordered so that the query with fewer known answers is first.
    """
    query_priors = candidates.log_probabilities + np.log(candidates.missing_estimates)
    direction_order = np.argsort(candidates.answer_counts, 1, kind="stable")
    query_features = (
        candidates.log_probabilities,
        np.log1p(candidates.answer_counts),
        np.log(candidates.missing_estimates),
    )
    columns = [np.take_along_axis(values, direction_order, 1) for values in query_features]
    constant = np.ones(len(query_priors))
    features = [
        np.sort(query_priors, 1),
        *columns,
        (candidates.answer_counts == 0).any(1),
        constant,
    ]
    return query_priors.mean(1), np.column_stack(features)


def fit_logistic_regression(
    features: FloatArray, labels: BoolArray, offset: FloatArray
) -> FloatArray:
    """Return the weights [d] that minimize the summed log loss plus an L2 penalty.

    The logits are `features @ weights + offset`, for `features` [n, d] and `offset` [n].
    """
    # Imported lazily: queries import this module, and do not need scipy.optimize.
    from scipy.optimize import minimize
    from scipy.special import expit

    def compute_loss_and_gradient(weights: FloatArray) -> tuple[float, FloatArray]:
        logits = features @ weights + offset
        log_loss = np.logaddexp(0, np.where(labels, -logits, logits)).sum()
        gradient = features.T @ (expit(logits) - labels) + L2_PENALTY * weights
        return log_loss + L2_PENALTY / 2 * (weights @ weights), gradient

    def compute_hessian(weights: FloatArray) -> FloatArray:
        probabilities = expit(features @ weights + offset)
        variances = probabilities * (1 - probabilities)
        return (features.T * variances) @ features + L2_PENALTY * np.eye(len(weights))

    return minimize(
        compute_loss_and_gradient,
        np.zeros(features.shape[1]),
        method="trust-exact",
        jac=True,
        hess=compute_hessian,
        options={"gtol": GRADIENT_TOLERANCE},
    ).x


def fit_weights(
    candidates: CandidateTriples, graph: TripleSet, excluded_triples: IntArray
) -> FloatArray:
    """Fit weights that separate validation triples from the other `candidates`.

    The fit is L2-regularized, so with few validation triples the prior dominates. Other known
    triples are left out, as are `excluded_triples`, which reviews have rejected or excluded.
    """
    excluded_keys = compute_equivalence_keys(
        np.vstack([graph.triples[graph.role != Role.VALIDATION], excluded_triples]),
        graph.inverse_predicates,
    )
    is_included = ~is_in(
        compute_equivalence_keys(candidates.triples, graph.inverse_predicates), excluded_keys
    )
    candidates = CandidateTriples(*(array[is_included] for array in candidates))  # type: ignore[arg-type]
    prior, features = _build_features(candidates)
    validation_triples = graph.get_triples(Role.VALIDATION)
    is_validation = is_in(hash_columns(*candidates.triples.T), hash_columns(*validation_triples.T))
    validation_counts = np.bincount(validation_triples[:, 1], minlength=graph.predicate_count)
    triple_counts = np.bincount(graph.triples[:, 1], minlength=graph.predicate_count)
    # The offset corrects for the fraction of each predicate's triples that is used for validation,
    # since a larger fraction yields more positives.
    validation_fractions = (validation_counts + 0.01) / (triple_counts + 1)
    offset = prior + np.log(validation_fractions[candidates.triples[:, 1]])
    return fit_logistic_regression(features, is_validation, offset)


def compute_log_odds(candidates: CandidateTriples, weights: FloatArray) -> FloatArray:
    """Return the log-odds of each of `candidates`.

    The odds times the graph's ratio of missing to known triples estimate the probability that the
    candidate is true.
    """
    prior, features = _build_features(candidates)
    return prior + features @ weights


@dataclass(frozen=True)
class RankedCandidates(TensorRecord):
    """Candidate triples in descending order of log-odds.

    Attributes:
        triples: The candidates, with shape [n, 3].
        log_odds: The log-odds of each candidate.
        weights: The logistic regression weights that produced the log-odds.
        held_out_triples: The candidates that are held-out triples, with shape [m, 3].
        held_out_log_odds: The log-odds that each of those would have if it were missing.
    """

    triples: Annotated[IntArray, stored_as("facts")]
    log_odds: Annotated[FloatArray, stored_as("odds")]
    weights: Annotated[FloatArray, stored_as("weights")]
    held_out_triples: Annotated[IntArray, stored_as("held")]
    held_out_log_odds: Annotated[FloatArray, stored_as("held_odds")]


class Proposer:
    """Searches for candidate triples and ranks them. Thread-safe.

    The unfiltered ranking is cached in `cache`, if it is set, under `release_name`.
    `excluded_triples` are left out when the ranking weights are fitted.
    """

    def __init__(
        self,
        scorer: Scorer,
        excluded_triples: IntArray,
        cache: DiskCache | None,
        release_name: str,
        cluster: str | None,
    ) -> None:
        self.excluded_triples = excluded_triples
        self.scorer = scorer
        self.cache = cache
        self.cluster = cluster
        self._cache_key = f"{release_name}-{__version__}"
        self._lock = threading.Lock()
        self._last_filtered_ranking: tuple[FilterIds, RankedCandidates] | None = None

    @cached_property
    def _search(self) -> CandidateSearch:
        return CandidateSearch(self.scorer, self.cluster)

    def _sort_candidates(
        self, candidates: CandidateTriples, weights: FloatArray
    ) -> RankedCandidates:
        graph = self.scorer.triple_set
        reestimated = self._search.reestimate_on_full_graph(candidates)
        candidate_log_odds = compute_log_odds(reestimated, weights)
        order = np.argsort(-candidate_log_odds, kind="stable")
        held_out_triples = graph.triples[get_held_out_mask(graph)]
        is_held_out = is_in(hash_columns(*candidates.triples.T), hash_columns(*held_out_triples.T))
        as_if_missing = self._search.reestimate_on_full_graph(candidates, removed_count=1)
        held_out_log_odds = compute_log_odds(as_if_missing, weights)[is_held_out]
        return RankedCandidates(
            candidates.triples[order],
            candidate_log_odds[order],
            weights,
            candidates.triples[is_held_out],
            held_out_log_odds,
        )

    @cached_property
    def _full_ranking(self) -> RankedCandidates:
        """The unfiltered ranking, from the cache or else from a new search.

        A new search evicts the rankings of other releases.
        """
        if self.cache and (cached := self.cache.load(self._cache_key, RankedCandidates.load)):
            return cached
        candidates = self._search.find_candidates()
        weights = fit_weights(candidates, self.scorer.triple_set, self.excluded_triples)
        ranked = self._sort_candidates(candidates, weights)
        if self.cache:
            self.cache.replace_all(self._cache_key, ranked.save)
        return ranked

    def rank_candidates(self, predicate_id: int | None, entity_id: int | None) -> RankedCandidates:
        """Return the ranked candidates for the filters, each of which may be None.

        The result may include triples that are already known.
        """
        with self._lock:
            if predicate_id is None and entity_id is None:
                return self._full_ranking
            filter_ids = predicate_id, entity_id
            if not self._last_filtered_ranking or self._last_filtered_ranking[0] != filter_ids:
                candidates = self._search.find_candidates(predicate_id, entity_id)
                ranked = self._sort_candidates(candidates, self._full_ranking.weights)
                self._last_filtered_ranking = filter_ids, ranked
            return self._last_filtered_ranking[1]
