"""Black-box tests of the coverage guarantee, with the default score settings.

Each scenario has a negative control, which disables the mechanism that maintains its coverage.
"""

import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
from coverage_bounds import TARGET_COVERAGE, Z_SCORE, compute_sampling_variance
from graphs import make_synthetic_graph

import kgcover
from kgcover.benchmarks import coverage_scenarios
from kgcover.benchmarks.coverage_scenarios import CoverageExperiment
from kgcover.benchmarks.demo import read_umls_triples
from kgcover.benchmarks.holdout import make_holdout_split
from kgcover.controller import calibration_windows
from kgcover.data.splitting import graph_change
from kgcover.monitoring import selection_bias
from kgcover.pipeline import splitting
from kgcover.scoring.scorer import Scorer

SETTINGS = {"train.epochs": 10, "train.dimension": 32, "train.regularization": 0.02}
UMLS_TRIPLES = read_umls_triples().rows()
MAX_TOLERANCE = 0.03
MAX_CONTROL_COVERAGE = 0.86


def measure_with_tolerance(experiments, simulate):
    """Return a measurement for each of `experiments`, and the tolerance of their mean coverage."""
    measurements = []
    total_variance = 0
    for experiment in experiments:
        ((label, workspace, queries),) = simulate(experiment)
        measurements.append(experiment.measure_coverage(label, workspace, queries))
        total_variance += compute_sampling_variance(
            workspace, [predicate for (_, predicate, _), _ in queries]
        )
    tolerance = Z_SCORE * math.sqrt(total_variance) / len(experiments)
    assert tolerance < MAX_TOLERANCE, "too few calibration or test triples for a tight bound"
    return measurements, tolerance


def iter_measurements(experiment, simulate):
    return (experiment.measure_coverage(*scenario) for scenario in simulate(experiment))


@pytest.fixture
def create_experiment(build_once, tmp_path):
    """Return a factory of experiments whose first release is built once for each name and seed."""

    def create(name, triples, seed):
        experiment = CoverageExperiment(triples, seed, SETTINGS, tmp_path)
        root = build_once(
            f"coverage-{name}-{seed}",
            lambda directory: shutil.copytree(experiment.base_workspace.root, directory),
        )
        experiment.base_workspace = kgcover.Workspace(root)
        return experiment

    return create


@pytest.fixture
def constructed_experiment(create_experiment):
    """An experiment with 990 calibration triples and 2,500 test triples, for a tolerance of 0.028.

    The incoming and test triples are a second sample from the graph's distribution.
    """
    predicates = tuple(f"p{index}" for index in range(10))
    graph = make_synthetic_graph(predicates)
    triples = {*graph.initial_triples, *graph.stable_triples}
    second_sample = make_synthetic_graph(predicates, seed=1).initial_triples
    new_triples = [triple for triple in second_sample if triple not in triples]
    experiment = create_experiment("constructed", sorted(triples), seed=0)
    experiment.holdout = replace(
        experiment.holdout, incoming_triples=new_triples[:4500], test_triples=new_triples[4500:7000]
    )
    return experiment


def test_holdout_excludes_test_triples_and_their_inverses():
    symmetric_triples = [(head, "near", tail) for head, _, tail in UMLS_TRIPLES[:300]]
    inverse_triples = [(tail, "near", head) for head, _, tail in symmetric_triples]
    holdout = make_holdout_split(sorted({*UMLS_TRIPLES, *symmetric_triples, *inverse_triples}), 0)
    known_triples = {
        *holdout.initial_triples,
        *holdout.incoming_triples,
        *holdout.cold_start_context_triples,
    }
    assert not known_triples & {*holdout.test_triples, *holdout.cold_start_test_triples}
    assert not known_triples & {(t, p, h) for h, p, t in holdout.test_triples if p == "near"}
    initial_labels = {label for triple in holdout.initial_triples for label in triple}
    assert not holdout.cold_start_entities & initial_labels


def test_first_release_matches_target_coverage(constructed_experiment):
    (measurement,), tolerance = measure_with_tolerance(
        [constructed_experiment], coverage_scenarios.simulate_no_change
    )
    assert measurement.coverage == pytest.approx(TARGET_COVERAGE, abs=tolerance)


def test_first_release_of_umls_is_calibrated_and_reaches_target_coverage(create_experiment):
    # One split of UMLS is too small for MAX_TOLERANCE, so two are averaged. No triples are added,
    # so the incoming triples serve as test triples too.
    experiments = [create_experiment("umls", UMLS_TRIPLES, seed) for seed in range(2)]
    for experiment in experiments:
        holdout = experiment.holdout
        test_triples = holdout.test_triples + holdout.incoming_triples
        experiment.holdout = replace(holdout, test_triples=test_triples)
    measurements, tolerance = measure_with_tolerance(
        experiments, coverage_scenarios.simulate_no_change
    )
    # There is no upper bound, because the thresholds of rare predicates are conservative.
    assert np.mean([entry.coverage for entry in measurements]) > TARGET_COVERAGE - tolerance
    assert min(entry.own for entry in measurements) > 0.95


@pytest.mark.parametrize(
    ("simulate", "module", "function_name", "disabled_function"),
    [
        pytest.param(
            coverage_scenarios.simulate_new_entities,
            splitting,
            "mark_cold_start_entities",
            lambda *graphs: graphs,
            id="new_entities",
        ),
        pytest.param(
            coverage_scenarios.simulate_retraction,
            graph_change,
            "has_context_changed",
            lambda *_: False,
            id="retraction",
        ),
        pytest.param(
            coverage_scenarios.simulate_distribution_shift,
            calibration_windows,
            "get_change_points",
            lambda *_: {},
            id="distribution_shift",
        ),
    ],
)
def test_coverage_after_graph_change_depends_on_its_mitigation(
    create_experiment, monkeypatch, simulate, module, function_name, disabled_function
):
    experiment = create_experiment("umls", UMLS_TRIPLES, seed=1)
    # These scenarios have only 300 to 650 test triples, so their sampling tolerance exceeds
    # MAX_TOLERANCE. The stricter of the two applies.
    for measurement in iter_measurements(experiment, simulate):
        assert min(measurement.coverage, measurement.own_coverage) > TARGET_COVERAGE - MAX_TOLERANCE
    monkeypatch.setattr(module, function_name, disabled_function)
    controls = iter_measurements(experiment, simulate)
    assert any(control.coverage < MAX_CONTROL_COVERAGE for control in controls)


def test_triples_missing_without_their_inverses_are_covered_by_implied_answers(
    tmp_path, monkeypatch
):
    triples = sorted({*UMLS_TRIPLES[::3], *((t, p, h) for h, p, t in UMLS_TRIPLES[::3])})
    experiment = CoverageExperiment(triples, 0, SETTINGS, tmp_path)
    (scenario,) = coverage_scenarios.simulate_independent_missingness(experiment)
    coverage = experiment.measure_coverage(*scenario).coverage
    assert coverage > 0.89
    monkeypatch.setattr(
        Scorer, "find_implied_answers", lambda *_: (np.empty(0, int), np.empty(0, int))
    )
    assert experiment.measure_coverage(*scenario).coverage < coverage - 0.04


def test_coverage_after_curation_depends_on_selection_bias_detection(
    constructed_experiment, monkeypatch
):
    simulate = coverage_scenarios.simulate_curation
    (measurement,), tolerance = measure_with_tolerance([constructed_experiment], simulate)
    assert measurement.coverage > TARGET_COVERAGE - tolerance
    monkeypatch.setattr(selection_bias, "_find_biased_batches", lambda *_: {})
    (control,) = iter_measurements(constructed_experiment, simulate)
    assert control.coverage < MAX_CONTROL_COVERAGE
