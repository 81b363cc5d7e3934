"""The summary of a monitoring check that Evidently plots."""

import polars as pl

from kgcover.monitoring.drift_metric import compute_check_summary


def test_implied_triples_are_excluded_from_the_check_summary():
    outcomes = pl.DataFrame(
        {
            "outcome": ["answerable", "unknown entity", "implied", "implied"],
            "covered": [False, False, True, True],
            "size": [4, 0, 0, 0],
            "proposed": False,
        }
    )
    expected = {"coverage": 0, "mean_size": 4, "unanswerable_share": 0.5}
    assert compute_check_summary(outcomes) == expected
