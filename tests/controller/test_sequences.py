"""Random command sequences, checked against a reference model.

KGCOVER_SEQUENCES sets the number of sequences.
"""

import itertools
import os
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest
from graphs import compute_file_checksums, make_synthetic_graph, shuffle_tails
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import kgcover
from kgcover.conformal.thresholds import Thresholds
from kgcover.data.triples import Role, TripleSet
from kgcover.workspace.scaffold import update_settings

SEQUENCE_COUNT = int(os.environ.get("KGCOVER_SEQUENCES", 6))
GRAPH = make_synthetic_graph(("treats", "causes"))
TRIPLES_BY_NAME = {
    "stable": GRAPH.stable_triples[:60],
    "overlapping": GRAPH.stable_triples[40:120],
    "drift": GRAPH.drift_triples,
    "after drift": GRAPH.post_drift_triples[:80],
    "unknown entities": [(f"e{n}", "treats", f"new{n}") for n in range(45)],
    "new predicate": [(f"e{n}", "alters", f"e{n + 1}") for n in range(40)],
    "noise": shuffle_tails(GRAPH.stable_triples[120:]),
    "initial": GRAPH.initial_triples,
}
SETTING_OVERRIDES = [
    {"calibrate.target": 0.8},
    {"calibrate.target": 0.9},
    {"train.seed": 1},
    {"split.seed": 1},
    {"train.learning_rate": 1e-6},
    {"monitor.policy": "frozen"},
    {"monitor.policy": "recalibrate"},
    {"monitor.policy": "default"},
]
COMMANDS = ["run", "monitor", "recalibrate", "retrain", "rollback", "promote"]
triple_list_names = st.sampled_from(sorted(TRIPLES_BY_NAME))
EXPECTED_ERRORS = ("too small", "no release before", "already live", "nothing to promote")


def decode_triples(workspace, release_name, triples):
    predictor = kgcover.load(workspace, release_name)
    entities = predictor.entities
    predicates = predictor.predicates
    return {
        (entities[head], predicates[predicate], entities[tail])
        for head, predicate, tail in triples.tolist()
    }


def read_thresholds(release):
    """Return the values that determine the answer sets, by predicate and direction."""
    thresholds = Thresholds.load(release.get_verified_path("thresholds.safetensors"))
    return {
        (guarantee.predicate, guarantee.direction): (
            release.checksums["model.safetensors"],
            guarantee.target_coverage,
            thresholds.max_scores[relation_id],
            thresholds.rank_caps[relation_id],
            thresholds.rank_floors[relation_id],
        )
        for relation_id, guarantee in enumerate(release.guarantees)
    }


class WorkspaceStateMachine(RuleBasedStateMachine):
    """Applies commands to a copy of `source_root`, and to a reference model of its graph."""

    source_root = None
    event_counts = Counter()

    def __init__(self):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp())
        root = shutil.copytree(self.source_root, self.directory / "workspace")
        self.workspace = kgcover.Workspace(root)
        # The added and the retracted triples, by batch number.
        self.batches = {1: (set(GRAPH.initial_triples), set())}
        self.reverted_batches = set()
        self.checksums_by_release = {}
        self.training_triples_by_release = {}
        self.thresholds_by_release = {}

    def teardown(self):
        self.event_counts["sequences"] += 1
        shutil.rmtree(self.directory)

    def get_expected_triples(self, after_batch=0):
        """Return the current triples, except those added up to and including `after_batch`."""
        triples = set()
        earlier_triples = set()
        for number, (added, retracted) in self.batches.items():
            if number not in self.reverted_batches:
                triples = (triples | added) - retracted
                if number <= after_batch:
                    earlier_triples |= added
        return triples - earlier_triples

    def apply_batch(self, triples, added, retracted, **options):
        new_triples = added - self.get_expected_triples()
        result = kgcover.add(self.workspace, sorted(triples), confirm=True, **options)
        assert (result["added"], result["retracted"]) == (len(new_triples), len(retracted))
        if new_triples or retracted:
            (number,) = result["batches"]
            self.batches[number] = (added if new_triples else set(), retracted)

    @initialize(name=triple_list_names, command=st.sampled_from(["run", "monitor", "retrain"]))
    def start_sequence(self, name, command):
        self.record_live_release()
        self.add_triples(name)
        self.check_command(command)

    @rule(name=triple_list_names)
    def add_triples(self, name):
        self.apply_batch(TRIPLES_BY_NAME[name], set(TRIPLES_BY_NAME[name]), set())

    @rule(name=triple_list_names)
    def retract_triples(self, name):
        triples = set(TRIPLES_BY_NAME[name][:30])
        self.apply_batch(triples, set(), triples & self.get_expected_triples(), retract=True)

    @rule(name=triple_list_names)
    def submit_snapshot(self, name):
        triples = {*GRAPH.initial_triples[20:], *TRIPLES_BY_NAME[name]}
        current = self.get_expected_triples()
        self.apply_batch(triples, triples - current, current - triples, snapshot=True)

    @rule(offset=st.integers(0, 3))
    def revert_batch(self, offset):
        number = max(1, len(self.batches) - offset)
        kgcover.revert(self.workspace, [number])
        self.reverted_batches.add(number)

    @rule(offset=st.integers(0, 1), proposed=st.booleans())
    def mark_batch(self, offset, proposed):
        if (number := len(self.batches) - offset) > 1:
            kgcover.mark(self.workspace, [number], proposed)

    @rule(overrides=st.sampled_from(SETTING_OVERRIDES))
    def set_overrides(self, overrides):
        update_settings(self.workspace, overrides)

    @rule(keep=st.integers(1, 2))
    def prune_releases(self, keep):
        dry_run_result = kgcover.prune(self.workspace, keep, dry_run=True)
        assert kgcover.prune(self.workspace, keep) == dry_run_result | {"dry_run": False}

    def try_command(self, command, **options):
        """Return the comparable part of the command's result, or an expected error's message."""
        try:
            result = getattr(kgcover, command)(self.workspace, **options)
        except kgcover.InputError as error:
            assert any(text in str(error) for text in EXPECTED_ERRORS)
            return str(error)
        result["reason"] = result["reason"].replace("would be", "was")
        return {key: result.get(key) for key in ("action", "reason", "alarms", "recommended")}

    def check_command(self, command, **options):
        """Run `command`, and assert that its dry run predicts the result and writes nothing."""
        checksums_before = compute_file_checksums(self.workspace.root)
        dry_run_result = self.try_command(command, dry_run=True, **options)
        assert compute_file_checksums(self.workspace.root) == checksums_before
        result = self.try_command(command, **options)
        if isinstance(result, dict) and result["action"] == "held" != dry_run_result["action"]:
            # A dry run builds no candidate, so it cannot predict the gate's result.
            assert kgcover.status(self.workspace)["held"]["faults"]
        else:
            assert result == dry_run_result
        if isinstance(result, str):
            return None
        self.event_counts[result["action"]] += 1
        self.record_live_release()
        self.assert_new_triples_are_evaluated_once()
        return result

    @rule()
    def run_loop(self):
        result = self.check_command("run")
        if not result or result["action"] == "held":
            return
        assert self.try_command("run")["action"] == "none"
        if result["action"] != "none":
            assert kgcover.status(self.workspace)["facts"] == len(self.get_expected_triples())

    @rule(command=st.sampled_from(["monitor", "recalibrate", "promote"]))
    def call_manual_command(self, command):
        self.check_command(command)

    @rule(fresh=st.booleans())
    def retrain_model(self, fresh):
        self.check_command("retrain", fresh=fresh)

    @rule(index=st.none() | st.integers(0, 3))
    def roll_back_release(self, index):
        releases = self.workspace.releases.list_releases()
        release_name = None if index is None else releases[index % len(releases)].name
        self.check_command("rollback", to=release_name)

    @rule(
        command=st.sampled_from(COMMANDS),
        write_index=st.integers(0, 16),
        fault=st.sampled_from([OSError, KeyboardInterrupt, "kill"]),
    )
    def fail_at_write(self, command, write_index, fault):
        """Inject `fault` at an atomic write. A kill restores a copy taken at that write."""
        workspace = self.workspace
        original_replace = Path.replace
        write_indices = itertools.count()
        live_release = workspace.releases.get_live()
        plan_before = self.try_command("run", dry_run=True)
        was_resuming = workspace.unfinished_request_path.exists()
        killed_root = self.directory / "killed"

        def replace_or_fail(path, target):
            if next(write_indices) != write_index:
                return original_replace(path, target)
            self.event_counts["failures"] += 1
            if fault == "kill":
                shutil.copytree(workspace.root, killed_root)
                raise KeyboardInterrupt
            raise fault

        with patch.object(Path, "replace", replace_or_fail), suppress(OSError, KeyboardInterrupt):
            self.try_command(command)
        if killed_root.exists():
            shutil.rmtree(workspace.root)
            killed_root.rename(workspace.root)
        elif workspace.releases.get_live() == live_release and not was_resuming:
            assert self.try_command("run", dry_run=True) == plan_before
        self.record_live_release()

    def record_live_release(self):
        """Record a new live release, and assert that no ancestor saw its held-out triples."""
        workspace = self.workspace
        release = workspace.releases.get_live()
        if release.name in self.checksums_by_release:
            return
        self.checksums_by_release[release.name] = compute_file_checksums(release.directory)
        self.thresholds_by_release[release.name] = read_thresholds(release)
        training = TripleSet.load(release.get_verified_path("training.safetensors"))
        parent_name = release.manifest.cutoffs.training.parent
        training_triples = decode_triples(workspace, release.name, training.triples)
        training_triples |= self.training_triples_by_release.get(parent_name, set())
        self.training_triples_by_release[release.name] = training_triples
        holdout = TripleSet.load(workspace.candidate_directory / "holdout.safetensors")
        for role in (Role.CALIBRATION, Role.TEST):
            held_out_triples = decode_triples(workspace, release.name, holdout.get_triples(role))
            assert not held_out_triples & training_triples

    def read_outcomes(self):
        return self.workspace.read_outcomes().to_dicts()

    def assert_new_triples_are_evaluated_once(self):
        """After the initial batch is reverted, evaluation is deferred until the next training."""
        cutoffs = self.workspace.releases.get_live().manifest.cutoffs
        evaluation_counts = Counter(
            (row["head"], row["predicate"], row["tail"])
            for row in self.read_outcomes()
            if row["direction"] == "tail"
        )
        assert set(evaluation_counts.values()) <= {1}
        if not any(number <= cutoffs.last_snapshot_batch for number in self.reverted_batches):
            new_triples = self.get_expected_triples(after_batch=cutoffs.last_training_batch)
            assert new_triples <= set(evaluation_counts)

    @invariant()
    def assert_only_outcomes_of_the_live_thresholds_are_counted(self):
        live_release = self.workspace.releases.get_live()
        cutoffs = live_release.manifest.cutoffs
        live_thresholds = self.thresholds_by_release[live_release.name]
        expected_counts = Counter()
        for row in self.read_outcomes():
            relation = row["predicate"], row["direction"]
            is_new = row["batch"] > cutoffs.get_last_calibration_batch(row["predicate"])
            if is_new and row["outcome"] == "answerable" and not row["proposed"]:
                thresholds = self.thresholds_by_release[row["release"]]
                if thresholds[relation] == live_thresholds.get(relation):
                    expected_counts[relation] += 1
        for row in kgcover.status(self.workspace)["predicates"]:
            assert row["labels"] == expected_counts[row["predicate"], row["direction"]]

    @invariant()
    def assert_the_live_release_is_unchanged_and_answers(self):
        release = self.workspace.releases.get_live()
        assert compute_file_checksums(release.directory) == self.checksums_by_release[release.name]
        predictor = kgcover.load(self.workspace)
        queries = [
            (entity, predicate, "?")
            for entity in predictor.entities[:20]
            for predicate in predictor.predicates
        ]
        assert any("error" not in answer for answer in predictor.ask_many(queries))


@pytest.mark.parametrize("random_seed", [0, 1])
def test_any_command_sequence_preserves_the_invariants(
    build_once, empty_workspace, random_seed, monkeypatch
):
    def build_first_release(root):
        workspace = kgcover.Workspace(shutil.copytree(empty_workspace.root, root))
        update_settings(workspace, {"train.regularization": 0.01, "score.name": "softmax"})
        kgcover.add(workspace, GRAPH.initial_triples)
        kgcover.run(workspace)

    monkeypatch.setenv("KGCOVER_QUIET", "1")
    WorkspaceStateMachine.source_root = build_once("sequences", build_first_release)
    hypothesis_settings = settings(
        max_examples=SEQUENCE_COUNT // 2,
        stateful_step_count=9,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(
        seed(random_seed)(WorkspaceStateMachine), settings=hypothesis_settings
    )
    print(WorkspaceStateMachine.event_counts)
