import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

from kgcover.conformal.calibration_scores import CalibrationScores, compute_profile_ranks
from kgcover.conformal.scores import SCORE_FUNCTIONS, Ranking
from kgcover.conformal.thresholds import NO_RANK_CAP, Threshold, Thresholds
from kgcover.settings import ScoreSettings


def make_ranking(row):
    return Ranking(np.array([row], np.float32), np.array([0.3]))


def compute_reference_scores(name, logits):
    """Return the ranks and the scores of `logits`, computed directly from their definitions."""
    probabilities = np.exp(logits - logsumexp(logits))
    ranks = np.array([(logits >= logit).sum() for logit in logits])
    higher_masses = np.array([probabilities[logits > logit].sum() for logit in logits])
    aps_scores = higher_masses + 0.3 * probabilities
    return ranks, {
        "negscore": -logits,
        "minmax": (logits.max() - logits) / max(np.ptp(logits), 1e-30),
        "softmax": -np.log(probabilities),
        "graph": -np.log(probabilities),
        "aps": aps_scores,
        "raps": aps_scores + 0.01 * np.maximum(0, ranks - 5),
    }[name]


def make_thresholds(*values):
    return Thresholds.from_list([Threshold(*values)], np.array([0]), np.array([True]))


@pytest.mark.parametrize("name", SCORE_FUNCTIONS)
@given(
    st.lists(st.integers(-8, 8), min_size=1, max_size=70),
    st.floats(-4, 6),
    st.integers(1, 50),
    st.integers(0, 5),
)
def test_scores_and_set_sizes_match_reference(name, values, max_score, rank_cap, rank_floor):
    logits = np.array(values, float)
    settings = ScoreSettings(name=name)
    ranks, expected = compute_reference_scores(name, logits)
    ranking = make_ranking([*logits, -np.inf])
    scores = ranking.compute_scores(logits[None].astype("f4"), settings)[0]
    assert np.allclose(scores, expected, atol=1e-5)
    is_in_set = ((scores <= max_score) & (ranks <= rank_cap)) | (ranks <= rank_floor)
    thresholds = make_thresholds(max_score, rank_cap, rank_floor)
    assert thresholds.compute_set_sizes(np.array([0]), ranking, settings) == is_in_set.sum()


@pytest.mark.parametrize("logits", [[1000, 0, 0], [40, 10, 0], [1000, 10, 0]])
def test_extreme_logits_give_finite_scores_in_the_same_order(logits):
    settings = ScoreSettings(name="softmax")
    scores = make_ranking(logits).compute_scores(np.array([logits], "f4"), settings)[0]
    assert np.isfinite(scores).all()
    assert np.array_equal(np.sign(np.diff(scores)), -np.sign(np.diff(logits)))


def test_set_is_empty_and_a_miss_if_no_score_is_below_the_threshold():
    thresholds = make_thresholds(0.1)
    group_ids = np.array([0])
    assert thresholds.compute_set_sizes(group_ids, make_ranking([1, 1, 1]), ScoreSettings()) == 0
    assert not thresholds.is_in_set(group_ids, np.log([3]), np.array([3]))
    assert (
        make_thresholds(np.inf).compute_set_sizes(
            group_ids, make_ranking([-np.inf] * 3), ScoreSettings()
        )
        == 0
    )


@pytest.mark.parametrize("max_score", [3, 5, 7, 9, 11, 14, np.inf])
def test_set_sizes_from_profiles_approximate_exact_sizes(max_score):
    logits = np.random.default_rng(0).normal(0, 2, (200, 5000)).astype("f4")
    ranking = Ranking(logits, np.zeros(200))
    zeros = np.zeros(200, int)
    settings = ScoreSettings()
    profiles = ranking.compute_scores(
        ranking.get_logits_at_ranks(compute_profile_ranks(5000)[None]), settings
    )
    data = CalibrationScores(zeros, zeros, zeros, ranking.candidate_counts, profiles, 5000)
    sizes = data.estimate_set_sizes(make_thresholds(max_score, NO_RANK_CAP))
    exact_sizes = make_thresholds(max_score).compute_set_sizes(zeros, ranking, settings)
    assert np.array_equal(sizes[exact_sizes < 50], exact_sizes[exact_sizes < 50])
    assert np.allclose(sizes, exact_sizes, rtol=0.04)
    assert sizes.mean() == pytest.approx(exact_sizes.mean(), rel=0.003)
