"""Selection-biased triples, implied answers and coverage warnings, through the public API."""

import pytest
from graphs import make_synthetic_graph

import kgcover
from kgcover.data.triples import Role, TripleSet

GRAPH = make_synthetic_graph()
INITIAL_TRIPLES = set(GRAPH.initial_triples)
NEW_TRIPLES = [
    triple
    for triple in make_synthetic_graph(seed=1).initial_triples
    if triple not in INITIAL_TRIPLES
]


def select_covered_triples(workspace, triples, max_rank=None):
    """Return the `triples` whose tail is among the first `max_rank` answers of their tail query."""
    queries = [(head, predicate, "?") for head, predicate, _ in triples]
    results = kgcover.load(workspace).ask_many(queries)
    return [
        triple
        for triple, result in zip(triples, results, strict=True)
        if triple[2] in [answer["entity"] for answer in result["answers"][:max_rank]]
    ]


def read_calibration_batches(workspace):
    holdout = TripleSet.load(workspace.candidate_directory / "holdout.safetensors")
    return set(holdout.time[holdout.role == Role.CALIBRATION].tolist())


@pytest.mark.parametrize(("triple_count", "max_rank"), [(300, None), (250, 5)])
def test_selection_biased_batch_is_detected_and_excluded_from_calibration(
    released_workspace, run_cli, triple_count, max_rank
):
    triples = select_covered_triples(released_workspace, NEW_TRIPLES[:triple_count], max_rank)
    kgcover.add(released_workspace, triples)
    assert "kgcover mark --independent 2" in run_cli("monitor", "-w", released_workspace)
    status = kgcover.status(released_workspace)
    assert status["proposed_batches"] == [2]
    assert not any(row["labels"] for row in status["predicates"])
    assert kgcover.retrain(released_workspace)["action"] == "retrained"
    assert read_calibration_batches(released_workspace) == {0}
    assert run_cli("batches", "-w", released_workspace, "--json")[1]["origin"] == "proposed"


def test_selection_bias_accumulates_over_small_batches_until_an_independent_one(released_workspace):
    biased_triples = select_covered_triples(released_workspace, NEW_TRIPLES[:240])
    biased_batches = [biased_triples[start::8] for start in range(8)]
    for triples in (*biased_batches, NEW_TRIPLES[300:450]):
        kgcover.add(released_workspace, triples)
        kgcover.monitor(released_workspace)
    assert kgcover.status(released_workspace)["proposed_batches"] == list(range(2, 10))


def test_declared_origin_decides_whether_a_batch_calibrates(
    released_workspace, run_cli, write_file
):
    path = write_file(GRAPH.drift_triples + GRAPH.stable_triples)
    run_cli("add", path, "--proposed", "-w", released_workspace)
    result = kgcover.run(released_workspace)
    assert (result["action"], result["alarms"]) == ("refreshed", [])
    assert "no independent test" in run_cli("status", "-w", released_workspace)
    run_cli("mark", 2, "--independent", "-w", released_workspace)
    assert kgcover.status(released_workspace)["alarms"] == ["treats"]
    kgcover.run(released_workspace)
    assert 2 in read_calibration_batches(released_workspace)
    kgcover.mark(released_workspace, [2], proposed=True)
    assert kgcover.run(released_workspace)["action"] == "recalibrated"
    assert read_calibration_batches(released_workspace) == {0}


def test_graph_of_only_proposed_triples_is_rejected_with_a_suggested_command(
    empty_workspace, run_cli
):
    kgcover.add(empty_workspace, GRAPH.initial_triples, proposed=True)
    assert "kgcover mark --independent 1" in run_cli("run", "-w", empty_workspace, status=2)


def test_inverse_of_a_known_triple_is_implied_and_counted_separately(empty_workspace):
    inverse_triples = [(tail, predicate, head) for head, predicate, tail in GRAPH.initial_triples]
    kgcover.add(empty_workspace, GRAPH.initial_triples + inverse_triples[1:])
    kgcover.run(empty_workspace)
    head, predicate, tail = inverse_triples[0]
    result = kgcover.load(empty_workspace).ask(head=head, predicate=predicate)
    assert [answer for answer in result["answers"] if answer.get("implied")] == [
        {"entity": tail, "score": 1, "implied": True}
    ]
    assert tail not in result["known"]
    kgcover.add(empty_workspace, inverse_triples[:1])
    kgcover.monitor(empty_workspace)
    status = kgcover.status(empty_workspace)
    assert (status["implied_facts"], status["new_facts"]) == (1, 0)


def test_alarm_adds_a_warning_until_its_batch_is_reverted(released_workspace):
    predictor = kgcover.load(released_workspace)
    kgcover.add(released_workspace, GRAPH.drift_triples)
    kgcover.monitor(released_workspace)
    predictor.reload()
    alarmed_result = predictor.ask(head="e1", predicate="treats")
    unaffected_result = predictor.ask(head="e1", predicate="causes")
    assert (alarmed_result["guarantee"], unaffected_result["guarantee"]) == ("borrowed", "own")
    assert "An alarm is active" in alarmed_result["caution"]
    assert "caution" not in unaffected_result
    assert kgcover.status(released_workspace)["cautions"] == 2
    kgcover.revert(released_workspace, [2])
    assert kgcover.load(released_workspace).ask(head="e1", predicate="treats")["guarantee"] == "own"


def test_atypical_anchor_entity_gets_a_warning(empty_workspace):
    town_triples = [
        (f"town{n}", "borders", f"town{(n + k) % 30}") for n in range(30) for k in (1, 2, 5)
    ]
    kgcover.add(empty_workspace, GRAPH.initial_triples + town_triples)
    kgcover.run(empty_workspace)
    predictor = kgcover.load(empty_workspace)
    assert "unlike any" in predictor.ask(head="town1", predicate="treats")["caution"]
    results = predictor.ask_many([(f"e{n}", "treats", "?") for n in range(300)])
    assert {result["guarantee"] for result in results} == {"own"}


def test_one_small_dated_file_does_not_cause_a_temporal_split(empty_workspace):
    kgcover.add(empty_workspace, GRAPH.initial_triples)
    kgcover.add(empty_workspace, [(*triple, "2024-01-01") for triple in GRAPH.stable_triples])
    kgcover.run(empty_workspace)
    assert kgcover.status(empty_workspace)["promise_is_for"] == "triples missing at random"


def test_retracting_drifted_triples_removes_their_calibration_window(released_workspace):
    kgcover.add(released_workspace, GRAPH.drift_triples)
    kgcover.run(released_workspace)
    kgcover.add(released_workspace, GRAPH.drift_triples, retract=True)
    assert kgcover.run(released_workspace)["action"] == "recalibrated"
    assert kgcover.status(released_workspace)["cautions"] == 0
