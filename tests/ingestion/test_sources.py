import tempfile

import pytest
from graphs import make_synthetic_graph
from hypothesis import given, settings
from hypothesis import strategies as st

import kgcover
from kgcover.data.splitting.equivalence_classes import EquivalenceClasses
from kgcover.data.triple_log import TripleLog
from kgcover.errors import AmbiguousInputError

INITIAL_TRIPLES = make_synthetic_graph().initial_triples
STABLE_TRIPLES = make_synthetic_graph().stable_triples
TRIPLES = [(head, "p", tail) for head in "ab" for tail in "cd"]
OPERATIONS = st.tuples(
    st.sampled_from(["add", "add", "snapshot", "retract"]),
    st.sampled_from([None, "x", "y"]),
    st.lists(st.sampled_from(TRIPLES), min_size=1, unique=True),
)


def read_stored_triples(workspace):
    log = TripleLog.read(workspace.batches)
    graph = log.build_snapshot()
    return set(log.decode(graph.triples[~graph.is_retracted]).rows())


@settings(max_examples=25)
@given(st.lists(OPERATIONS, max_size=7))
def test_graph_is_the_union_of_its_sources(operations):
    with tempfile.TemporaryDirectory() as directory:
        workspace = kgcover.init(directory, versioned=False)
        triples_by_source = {None: set(), "x": set(), "y": set()}
        for operation, source, triples in operations:
            before = set().union(*triples_by_source.values())
            known_sources = {None, *workspace.batches.read_sources().values()}
            if operation == "retract" and source not in known_sources:
                continue
            options = {} if operation == "add" else {operation: True}
            result = kgcover.add(workspace, triples, source=source, confirm=True, **options)
            if operation == "retract":
                for name in [source] if source else triples_by_source:
                    triples_by_source[name] -= set(triples)
            elif operation == "snapshot":
                triples_by_source[source] = set(triples)
            else:
                triples_by_source[source] |= set(triples)
            after = set().union(*triples_by_source.values())
            assert read_stored_triples(workspace) == after
            assert result["added"] == len(after - before)
            assert result["retracted"] == len(before - after)


def test_revert_and_mark_change_which_sources_assert_a_triple(empty_workspace, run_cli):
    kgcover.add(empty_workspace, TRIPLES, source="x")
    kgcover.add(empty_workspace, TRIPLES[:1])
    assert kgcover.add(empty_workspace, TRIPLES[1:], source="x", snapshot=True)["kept"] == 1
    assert read_stored_triples(empty_workspace) == set(TRIPLES)
    assert "and retract 1" in run_cli("mark", 2, "--source", "x", "-w", empty_workspace, status=2)
    run_cli("mark", 2, "--source", "x", "--yes", "-w", empty_workspace)
    assert read_stored_triples(empty_workspace) == set(TRIPLES[1:])
    run_cli("mark", 2, "--source", "default", "--yes", "-w", empty_workspace)
    assert [row["source"] for row in run_cli("batches", "-w", empty_workspace, "--json")] == [
        "x",
        "default",
        "x",
    ]
    kgcover.revert(empty_workspace, [2])
    assert read_stored_triples(empty_workspace) == set(TRIPLES[1:])
    with pytest.raises(AmbiguousInputError, match="--source x"):
        kgcover.add(empty_workspace, TRIPLES, source="X")


def test_snapshot_without_a_predicate_requires_confirmation(empty_workspace):
    kgcover.add(empty_workspace, [*STABLE_TRIPLES, ("e1", "rare", "e2")])
    with pytest.raises(AmbiguousInputError, match="no triple with predicate rare"):
        kgcover.add(empty_workspace, STABLE_TRIPLES, snapshot=True)
    preview = kgcover.add(empty_workspace, STABLE_TRIPLES, snapshot=True, dry_run=True)
    assert "rare" in preview["notes"][0]
    result = kgcover.add(empty_workspace, STABLE_TRIPLES, snapshot=True, confirm=True)
    assert result["retracted"] == 1


def test_snapshot_with_invalid_line_requires_confirmation(empty_workspace, write_file):
    text = "".join(
        f"<urn:{head}> <urn:{predicate}> <urn:{tail}> .\n"
        for head, predicate, tail in STABLE_TRIPLES
    )
    kgcover.add(empty_workspace, write_file(text, "f.nt"))
    with pytest.raises(AmbiguousInputError, match="1 bad lines"):
        kgcover.add(empty_workspace.root, write_file(text[:-9], "f.nt"), snapshot=True)


def test_known_triples_from_second_source_are_not_evaluated(released_workspace):
    assert kgcover.add(released_workspace, INITIAL_TRIPLES[:500], source="x")["added"] == 0
    kgcover.run(released_workspace)
    assert released_workspace.read_outcomes().is_empty()
    result = kgcover.add(released_workspace, INITIAL_TRIPLES[:450], source="x", snapshot=True)
    assert result["kept"] == 50
    kgcover.run(released_workspace)
    assert kgcover.run(released_workspace)["action"] == "none"
    assert kgcover.status(released_workspace)["facts"] == len(INITIAL_TRIPLES)


def test_time_steps_order_triples_like_dates(empty_workspace, run_cli):
    kgcover.add(
        empty_workspace,
        [(*triple, step) for triple, step in zip(TRIPLES, (2088, 0, 96, 24), strict=True)],
    )
    batches = run_cli("batches", "-w", empty_workspace, "--json")
    assert [(row["step"], row["date"]) for row in batches] == [
        (step, None) for step in (0, 24, 96, 2088)
    ]
    log = TripleLog.read(empty_workspace.batches)
    no_inverse_predicates = log.triples[:0, :2]
    classes = EquivalenceClasses(
        log, log.build_snapshot(), no_inverse_predicates, last_snapshot_batch=4, seed=0
    )
    assert classes.times.tolist() == [4, 1, 3, 2]
