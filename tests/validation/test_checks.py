import re
from dataclasses import replace

import jinja2
import numpy as np
import polars as pl
import pytest

from kgcover.conformal.calibration_scores import CalibrationScores
from kgcover.data.triples import Role, TripleSet
from kgcover.settings import CheckSettings
from kgcover.validation.exchangeability import build_score_table, compute_exchangeability_p_values
from kgcover.validation.integrity import count_integrity_violations
from kgcover.validation.suites import validate_exchangeability, validate_integrity


def make_calibration_scores(scores):
    """Convert `scores` [relations, triples]."""
    relation_ids = np.repeat(np.arange(len(scores)), scores.shape[1])
    return CalibrationScores.from_scores(relation_ids, scores.ravel())


def make_score_table(calibration_scores, test_scores):
    return build_score_table(
        make_calibration_scores(calibration_scores),
        make_calibration_scores(test_scores),
        pl.DataFrame({"target": [0.9] * len(calibration_scores)}),
    )


def find_failed_relations(calibration_scores, test_scores):
    table = compute_exchangeability_p_values(make_score_table(calibration_scores, test_scores))
    return table.filter(table["adjusted_p_value"] < CheckSettings().significance)["group"].to_list()


def test_family_wise_error_rate_is_bounded_without_drift():
    rng = np.random.default_rng(0)
    has_failure = [bool(find_failed_relations(*rng.normal(size=(2, 12, 60)))) for _ in range(200)]
    assert np.mean(has_failure) <= 0.05


@pytest.mark.parametrize("drift_type", ["mean shift", "outliers"])
def test_coverage_drop_to_70_percent_is_detected(drift_type):
    rng = np.random.default_rng(0)
    is_detected = []
    for _ in range(100):
        calibration_scores, test_scores = rng.normal(size=(2, 10, 200))
        test_scores[3] += 0.757 if drift_type == "mean shift" else 9 * (rng.random(200) < 2 / 9)
        is_detected.append(3 in find_failed_relations(calibration_scores, test_scores))
    assert np.mean(is_detected) >= 0.9


def test_integrity_failures_name_the_violation_and_the_split(tmp_path):
    def validate_triples(name, *triple_sets):
        return validate_integrity(count_integrity_violations(*triple_sets), tmp_path / name)

    training_triples = {Role.TRAINING: np.array([[0, 0, 1], [1, 0, 2]])}
    calibration_triples = {Role.CALIBRATION: np.array([[1, 0, 0]])}
    training = TripleSet.from_roles(training_triples, 3, 1)
    holdout = TripleSet.from_roles(training_triples | calibration_triples, 3, 1)
    assert validate_triples("valid", training, holdout, holdout) == []

    with_inverse = replace(training, inverse_predicates=np.array([[0, 0]]))
    with_duplicate = holdout.filter_rows(np.array([0, 0, 1, 2]))
    leak, duplicate = sorted(validate_triples("invalid", with_inverse, holdout, with_duplicate))
    assert duplicate.endswith("duplicated. Failed in: graph")
    assert leak.endswith("ancestor. Failed in: calibration")

    assert "has triples" in validate_triples("empty", training, training, training)[0]


def test_data_docs_work_offline_and_reuse_compiled_templates(tmp_path, monkeypatch):
    scores = make_score_table(*np.random.default_rng(0).normal(size=(2, 1, 20)))
    validate_exchangeability(scores, 0.04, tmp_path / "first")
    # Compiling any template would now fail, and its page would be missing.
    monkeypatch.delattr(jinja2.Environment, "compile")
    site_directory = tmp_path / "second"
    validate_exchangeability(scores, 0.04, site_directory)

    pages = {
        path.relative_to(site_directory).as_posix(): path.read_text(encoding="utf-8")
        for path in site_directory.rglob("*.html")
    }
    result_url = re.search(r'url=([^"]+)', pages["index.html"])[1]
    assert pages.keys() == {"index.html", "expectations/exchangeability.html", result_url}
    assert "0 of 1 differ" in pages[result_url]
    assert not any(re.search(r"<(script|link|img)\b", html) for html in pages.values())
