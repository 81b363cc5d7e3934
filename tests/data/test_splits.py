from datetime import date, timedelta

import numpy as np
import pytest
from graphs import make_extension_triples, make_synthetic_graph

import kgcover
from kgcover.data.splitting.cutoffs import Cutoffs
from kgcover.data.splitting.splitter import Splitter
from kgcover.data.triple_log import TripleLog
from kgcover.data.triples import Role
from kgcover.settings import SplitSettings

INITIAL_TRIPLES = make_synthetic_graph().initial_triples
STABLE_TRIPLES = make_synthetic_graph().stable_triples


def make_splitter(workspace, cutoffs=None, parent=None, **settings):
    log = TripleLog.read(workspace.batches)
    return Splitter(
        log,
        (cutoffs or Cutoffs()).pin_batches(workspace.batches),
        SplitSettings(**settings),
        parent,
    )


def get_labelled_triples(splitter, *roles):
    holdout = splitter.build_holdout()
    return {row for role in roles for row in splitter.log.decode(holdout.get_triples(role)).rows()}


def test_split_depends_on_seed_but_not_on_row_order(empty_workspace, tmp_path):
    reversed_workspace = kgcover.init(tmp_path / "other", versioned=False)
    kgcover.add(empty_workspace, INITIAL_TRIPLES)
    kgcover.add(reversed_workspace, INITIAL_TRIPLES[::-1])
    expected = get_labelled_triples(make_splitter(empty_workspace), Role.CALIBRATION)
    assert get_labelled_triples(make_splitter(reversed_workspace), Role.CALIBRATION) == expected
    assert (
        get_labelled_triples(make_splitter(empty_workspace, seed=1), Role.CALIBRATION) != expected
    )


def test_calibration_sizes_follow_per_predicate_quotas(empty_workspace):
    kgcover.add(
        empty_workspace,
        INITIAL_TRIPLES + [(f"e{index}", "rare", f"e{index + 50}") for index in range(18)],
    )
    splitter = make_splitter(empty_workspace, enough_for={"treats": 299})
    counts = np.bincount(splitter.build_holdout().get_triples(Role.CALIBRATION)[:, 1])
    assert dict(zip(splitter.log.predicate_labels, counts, strict=True)) == {
        "binds": 99,
        "causes": 99,
        "inhibits": 99,
        "rare": 9,
        "treats": 299,
    }


@pytest.mark.parametrize("inverse", ["treats", "treated_by"])
def test_triple_and_its_inverse_are_held_out_together(empty_workspace, inverse):
    triples = INITIAL_TRIPLES
    kgcover.add(
        empty_workspace,
        triples
        + [(tail, inverse, head) for head, predicate, tail in triples if predicate == "treats"],
    )

    def count_leaks(splitter):
        seen = get_labelled_triples(splitter, Role.TRAINING, Role.VALIDATION)
        held_out = get_labelled_triples(splitter, Role.CALIBRATION, Role.TEST)
        return sum(
            (tail, inverse, head) in seen
            for head, predicate, tail in held_out
            if predicate == "treats"
        )

    assert count_leaks(make_splitter(empty_workspace)) == 0
    assert count_leaks(make_splitter(empty_workspace, mirrors=[])) > 10


def test_temporal_split_holds_out_newest_and_shows_only_earlier_triples(empty_workspace):
    first_date = date(2024, 1, 1)
    kgcover.add(
        empty_workspace,
        [
            (*triple, str(first_date + timedelta(index // 100)))
            for index, triple in enumerate(INITIAL_TRIPLES)
        ],
    )
    holdout = make_splitter(empty_workspace).build_holdout()
    for predicate in range(4):
        subset = holdout.filter_rows(holdout.triples[:, 1] == predicate)
        times = [subset.time[subset.role == role] for role in list(Role)[:4]]
        assert all(times[index].max() <= times[index + 1].min() for index in range(3))
    assert (holdout.visible_until < holdout.time).all()
    assert not holdout.is_masked.any()


def test_dated_files_before_first_release_are_ordered_by_date(empty_workspace):
    dated_triples = [
        (*triple, f"2024-01-{1 + index % 28:02}") for index, triple in enumerate(INITIAL_TRIPLES)
    ]
    kgcover.add(empty_workspace, [triple for triple in dated_triples if triple[3] > "2024-01-14"])
    kgcover.add(empty_workspace, [triple for triple in dated_triples if triple[3] <= "2024-01-14"])
    date_by_triple = {triple[:3]: triple[3] for triple in dated_triples}
    assert (
        min(
            date_by_triple[triple]
            for triple in get_labelled_triples(make_splitter(empty_workspace), Role.CALIBRATION)
        )
        > "2024-01-20"
    )


def test_single_date_gives_random_split(empty_workspace):
    kgcover.add(empty_workspace, [(*triple, "2024-01-01") for triple in INITIAL_TRIPLES])
    holdout = make_splitter(empty_workspace).build_holdout()
    assert holdout.is_masked[holdout.role == Role.CALIBRATION].sum() == 4 * 99


def test_later_batch_preserves_ids_and_training_triples(empty_workspace):
    kgcover.add(empty_workspace, INITIAL_TRIPLES)
    before = make_splitter(empty_workspace)
    kgcover.add(empty_workspace, [("AAA", "AAA", "e1"), *STABLE_TRIPLES])
    kgcover.add(empty_workspace, INITIAL_TRIPLES[:50], retract=True)
    after = make_splitter(empty_workspace, before.cutoffs.copy_with(last_context_batch=3))
    assert after.log.entity_labels[:300].equals(before.log.entity_labels)
    for name, value in vars(before.training).items():
        assert np.array_equal(value, getattr(after.training, name))


def test_triples_seen_by_any_ancestor_are_never_held_out(empty_workspace):
    kgcover.add(empty_workspace, INITIAL_TRIPLES)
    parent = None
    seen = set()
    for seed in range(3):
        splitter = make_splitter(empty_workspace, parent=parent, seed=seed)
        assert not seen & get_labelled_triples(splitter, Role.CALIBRATION, Role.TEST)
        seen |= get_labelled_triples(splitter, Role.TRAINING, Role.VALIDATION)
        parent = splitter.training
    assert seen & get_labelled_triples(make_splitter(empty_workspace, seed=9), Role.CALIBRATION)


@pytest.mark.parametrize("novel_labels", ["entities", "predicates"])
def test_extension_is_split_at_random_and_mostly_used_for_training(empty_workspace, novel_labels):
    triples = make_extension_triples()[:1600]
    if novel_labels == "predicates":
        triples = [
            (f"e{head[1:]}", f"new {predicate}", f"e{tail[1:]}")
            for head, predicate, tail in triples
        ]
    kgcover.add(empty_workspace, INITIAL_TRIPLES)
    kgcover.add(empty_workspace, triples)
    splitter = make_splitter(empty_workspace, Cutoffs(last_snapshot_batch=1))
    holdout = splitter.build_holdout()
    predicates = {triple[1] for triple in triples}
    assert {
        triple
        for triple in get_labelled_triples(splitter, Role.CALIBRATION)
        if triple[1] in predicates
    } <= set(triples)
    assert len(get_labelled_triples(splitter, Role.TRAINING) & set(triples)) > 0.7 * len(triples)
    subset = holdout.filter_rows(holdout.time == 2)
    assert np.array_equal(subset.is_masked, subset.role != Role.TRAINING)
    assert (subset.visible_until == 2).all()
    untrained = make_splitter(
        empty_workspace,
        Cutoffs(last_snapshot_batch=1, training={"through": 1}, last_context_batch=2),
    ).build_context()
    assert not untrained.is_masked[untrained.time == 2].any()


def test_batch_with_some_new_entities_is_split_by_time(empty_workspace):
    kgcover.add(empty_workspace, INITIAL_TRIPLES)
    kgcover.add(empty_workspace, STABLE_TRIPLES + make_extension_triples()[:600])
    holdout = make_splitter(empty_workspace, Cutoffs(last_snapshot_batch=1)).build_holdout()
    assert not holdout.is_masked[holdout.time == 2].any()
    assert (holdout.visible_until == 1).all()


def test_every_entity_keeps_a_training_triple(empty_workspace):
    leaf_triples = [
        (f"e{index % 300}", name, f"leaf{index}") for index in range(400) for name in ("x", "y")
    ]
    kgcover.add(empty_workspace, INITIAL_TRIPLES + leaf_triples)
    assert make_splitter(empty_workspace).training.get_trained_entity_mask().all()
