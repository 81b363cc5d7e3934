"""Triple checks, their p-values, and files that mix triples with queries."""

import numpy as np
import polars as pl
import pytest
from graphs import make_synthetic_graph, make_unseen_triples
from hypothesis import given
from hypothesis import strategies as st

import kgcover
from kgcover.conformal.threshold_selection import compute_lexicographic_threshold, compute_p_value
from kgcover.conformal.thresholds import Thresholds

SCORES_AND_RANKS = st.tuples(st.integers(0, 8).map(float), st.integers(1, 6))


@given(st.lists(SCORES_AND_RANKS, max_size=40), SCORES_AND_RANKS, st.integers(1, 7))
def test_p_value_exceeds_the_miscoverage_rate_exactly_for_set_members(
    calibration, test_point, rank_cap
):
    scores, ranks = np.array(calibration).reshape(-1, 2).T
    thresholds = Thresholds.from_list(
        [compute_lexicographic_threshold(scores, ranks, rank_cap, 0.75)], np.zeros(1), np.ones(1)
    )
    score, rank = test_point
    p_value = compute_p_value(score, scores, rank, ranks, rank_cap)
    assert (p_value > 0.25) == thresholds.is_in_set(0, score, rank)


def test_p_values_are_uniform_for_exchangeable_scores_and_small_for_shifted_ones():
    draws = np.random.default_rng(0).standard_normal((4000, 100))
    exchangeable, shifted = (
        np.array([compute_p_value(row[0] + shift, row[1:]) for row in draws]) for shift in (0, 1)
    )
    for level in (0.05, 0.1, 0.5):
        assert np.mean(exchangeable <= level) == pytest.approx(level, abs=0.02)
    assert np.mean(shifted <= 0.1) > 0.3


def test_p_values_separate_true_triples_from_corrupted_ones(released_workspace):
    predictor = kgcover.load(released_workspace)
    true_triples = make_unseen_triples()[:1000]
    corrupted = [
        (head, predicate, f"e{(int(tail[1:]) + 5) % 300}") for head, predicate, tail in true_triples
    ]
    true_checks = predictor.ask_many(true_triples)
    corrupted_checks = predictor.ask_many(corrupted)
    assert np.mean([check["p_value"] < 0.1 for check in true_checks]) < 0.11
    assert np.mean([check["p_value"] < 0.1 for check in corrupted_checks]) > 0.9
    for check in true_checks[:40] + corrupted_checks[:5]:
        for direction, anchor_role in (("tail", "head"), ("head", "tail")):
            response = predictor.ask(
                predicate=check["predicate"], **{anchor_role: check[anchor_role]}
            )
            direction_check = check["directions"][direction]
            ranking = [answer["entity"] for answer in response["answers"]]
            assert direction_check["size"] == len(ranking)
            assert direction_check["in_set"] == (check[direction] in ranking)
            assert direction_check["in_set"] == (direction_check["p_value"] > 0.1)
            if direction_check["in_set"]:
                assert ranking[direction_check["rank"] - 1] == check[direction]


def test_file_may_mix_triples_and_queries(released_workspace, run_cli, write_file, tmp_path):
    known_triple = make_synthetic_graph().initial_triples[0]
    new_triple = make_unseen_triples()[0]
    triples = [known_triple, new_triple, ("e1", "treats", "nobody")]
    path = write_file([*triples, ("e1", "treats", "?")])
    *checks, failed, query = run_cli(
        "ask", "--queries", path, "--top", 2, "--json", "-w", released_workspace
    )
    assert [(check["known"], len(check["directions"])) for check in checks] == [
        (True, 0),
        (False, 2),
    ]
    assert "no entity 'nobody'" in failed["error"]
    response = kgcover.load(released_workspace).ask(head="e1", predicate="treats")
    assert (len(query["answers"]), query["size"]) == (2, len(response["answers"]))
    arguments = ("--queries", path, "--top", 2, "--output", tmp_path / "mixed.csv")
    run_cli("ask", *arguments, "-w", released_workspace)
    assert pl.read_csv(tmp_path / "mixed.csv")["query"].to_list() == [1, 2, 3, 4, 4]
    same_file_arguments = ("--queries", tmp_path / "mixed.csv", "--output", tmp_path / "mixed.csv")
    assert "would be lost" in run_cli(
        "ask", *same_file_arguments, "-w", released_workspace, status=2
    )
    arguments = ("--queries", write_file(triples), "--output", tmp_path / "feed.csv")
    run_cli("ask", *arguments, "-w", released_workspace)
    assert "--proposed" in run_cli("add", tmp_path / "feed.csv", "-w", released_workspace, status=2)
    frame = kgcover.load(released_workspace).ask_frame(triples)
    assert frame["finding"].to_list() == ["known", checks[1]["finding"], None]
    assert frame["head_rank"][1] == checks[1]["directions"]["head"]["rank"]
    head, predicate, tail = new_triple
    arguments = ("--head", head, "--predicate", predicate, "--tail", tail)
    output = run_cli("ask", *arguments, "-w", released_workspace)
    assert checks[1]["meaning"] in output
    assert "by the embedding" in output
