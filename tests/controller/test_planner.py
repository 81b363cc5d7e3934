"""The planner's rules on constructed states, and on the states that command sequences produce."""

import json
import re
import shutil
from pathlib import Path

import pytest
from graphs import (
    PREDICATES,
    compute_file_checksums,
    make_synthetic_graph,
    make_unseen_triples,
    shuffle_tails,
)

import kgcover
from kgcover.controller import planner
from kgcover.controller.monitoring_status import MonitoringStatus
from kgcover.controller.plans import OperationRequest, Plan
from kgcover.controller.state import ReleasedState, read_state
from kgcover.data.splitting.cutoffs import CalibrationWindow, Cutoffs, TrainingCutoff
from kgcover.monitoring.result import (
    CoverageReading,
    IngestedFile,
    MonitoringResult,
    RootCause,
    SetSizeReading,
    UnseenReading,
)
from kgcover.registry.gate_results import HeldCandidate
from kgcover.registry.manifest import Baseline, CoverageGuarantee, InputChecksums, Manifest
from kgcover.settings import Settings

GRAPH = make_synthetic_graph()
LAST_BATCH = 2
LIVE_RELEASE_NAME = "000002-live"
DATA_CHECKSUM = "current data"

RUN = OperationRequest(command="run")
MONITOR = OperationRequest(command="monitor")
PROMOTE = OperationRequest(command="promote")
RECALIBRATE = OperationRequest(command="recalibrate", reason="Recalibration requested.")
RETRAIN = OperationRequest(command="retrain", reason="Retraining requested.")
TRIGGERED_RECALIBRATE = OperationRequest(command="recalibrate", triggering_check=LAST_BATCH)
TRIGGERED_RETRAIN = OperationRequest(command="retrain", triggering_check=LAST_BATCH)


def make_cutoffs(last_batch, parent=None, reuse_parent=False, **fields):
    training = TrainingCutoff(last_batch=last_batch, parent=parent, reuse_parent=reuse_parent)
    defaults = {"last_snapshot_batch": 1, "training": training, "last_context_batch": last_batch}
    return Cutoffs(**defaults | fields)


def make_held_candidate(cutoffs, data_checksum=DATA_CHECKSUM, new_triple_count=0):
    return HeldCandidate.model_construct(
        action="retrained",
        cutoffs=cutoffs,
        data_checksum=data_checksum,
        new_triple_count=new_triple_count,
    )


def make_release(workspace, cutoffs, state_checksum):
    """Return a release with default settings that exists only in memory."""
    release = workspace.releases.get_by_name(LIVE_RELEASE_NAME)
    manifest = Manifest.model_construct(
        cutoffs=cutoffs,
        settings=Settings().to_release_settings(),
        state_checksum=state_checksum,
        input_checksums=InputChecksums(data=DATA_CHECKSUM, cutoffs=""),
        baseline=Baseline(triple_count=4000, unseen_fraction=0, mean_sizes=[]),
        reverted_batches=[],
        recalibrated_predicates=[],
    )
    guarantees = [
        CoverageGuarantee.model_construct(
            predicate=predicate, calibration_count=99, min_calibration_count=9
        )
        for predicate in PREDICATES
        for _ in ("tail", "head")
    ]
    vars(release).update(manifest=manifest, guarantees=guarantees)
    return release


def make_state(
    workspace,
    *,
    cutoffs=None,
    settings=None,
    is_built_by_run=False,
    reverted_batches=(),
    interrupted_request=None,
    needs_reset=False,
    coverage_readings=(),
    root_cause=None,
    new_predicates=None,
    new_triple_count=0,
    **cached_properties,
):
    """Return a state that no rule applies to, except as the arguments change it."""
    cutoffs = cutoffs or make_cutoffs(LAST_BATCH)
    release = make_release(workspace, cutoffs, state_checksum=None)
    monitoring_result = MonitoringResult.model_construct(
        check_number=LAST_BATCH,
        coverage_readings=list(coverage_readings),
        unseen_reading=UnseenReading(level=-1, fraction=0),
        set_size_reading=SetSizeReading(level=-1, growth=1),
        triple_count=new_triple_count,
        proposed_batches=[],
        new_predicates=new_predicates or {},
        root_cause=root_cause,
    )
    state = ReleasedState(
        workspace=workspace,
        settings=Settings().copy_with_overrides(settings or {}),
        last_batch=LAST_BATCH,
        reverted_batches=list(reverted_batches),
        data_checksum=DATA_CHECKSUM,
        interrupted_request=interrupted_request,
        live_release=release,
        monitoring_status=MonitoringStatus(workspace, release, monitoring_result),
        needs_reset=needs_reset,
    )
    if is_built_by_run:
        vars(release).update(vars(make_release(workspace, cutoffs, state.input_checksum)))
    defaults = {
        "held_candidate": None,
        "is_unchanged_since_rollback": False,
        "has_context_shifted": False,
        "has_type_changes": False,
        "has_text_changes": False,
        "has_new_review_exclusions": False,
    }
    assert cached_properties.keys() <= defaults.keys()
    vars(state).update(defaults | cached_properties)
    return state


@pytest.fixture(scope="module")
def batch_workspace(tmp_path_factory):
    """A workspace with two batches and no release, from which calibration windows are planned."""
    workspace = kgcover.init(tmp_path_factory.mktemp("planner") / "batches", versioned=False)
    kgcover.add(workspace, GRAPH.initial_triples)
    kgcover.add(workspace, GRAPH.stable_triples)
    return workspace


# Conditions: keyword arguments of `make_state`, which `|` combines.
NEW_BATCH = {"cutoffs": make_cutoffs(1)}
ROLLED_BACK = {"is_unchanged_since_rollback": True}
BUILT_BY_RUN = {"is_built_by_run": True}
INITIAL_REVERT = {"needs_reset": True, "reverted_batches": [1]}
REVERT = {"reverted_batches": [2]}
MISSING_PARENT = {"cutoffs": make_cutoffs(LAST_BATCH, parent="000001-deleted")}
NEW_SEED = {"settings": {"train.seed": 1}}
NEW_TARGET = {"settings": {"calibrate.target": 0.8}}
FROZEN = {"settings": {"monitor.policy": "frozen"}}
NEW_PREDICATE = NEW_BATCH | {"new_predicates": {"alters": 40}}
NEW_TYPES = NEW_BATCH | {"has_type_changes": True}
NEW_TEXTS = NEW_BATCH | {"has_text_changes": True}
REVIEW = NEW_BATCH | {"has_new_review_exclusions": True}
CONTEXT_SHIFT = NEW_BATCH | {"has_context_shifted": True}
HELD = {"held_candidate": make_held_candidate(make_cutoffs(LAST_BATCH, parent=LIVE_RELEASE_NAME))}
RECALIBRATED = {
    "cutoffs": make_cutoffs(
        1,
        last_context_batch=LAST_BATCH,
        windows={"treats": CalibrationWindow(last_batch=LAST_BATCH, max_triples=50)},
    )
}
ALARM = NEW_BATCH | {
    "coverage_readings": [
        CoverageReading.model_construct(
            alarm=True, change_batch=2, relation_id=0, predicate="treats", pool=None
        )
    ]
}
NOISY_FILE = IngestedFile(triple_count=100, coverage=0.1, file="a.tsv", source="lab", batches=[2])
NOISE = ALARM | {
    "root_cause": RootCause.model_construct(culprit_files=[NOISY_FILE], pattern="scrambled")
}


def make_interruption(request):
    return {"interrupted_request": request}


# The conditions and the request under which each rule decides, and the action that it plans.
RULE_CASES = {
    "skip_after_rollback": (ALARM | ROLLED_BACK, RUN, "none"),
    "skip_unchanged_inputs": (BUILT_BY_RUN, RUN, "none"),
    "restart_after_initial_revert": (INITIAL_REVERT, RUN, "retrained"),
    "hold_noisy_files": (NOISE, RUN, "held"),
    "hold_failed_candidate": (HELD | NEW_SEED, RUN, "held"),
    "skip_handled_check": (RECALIBRATED, TRIGGERED_RECALIBRATE, "none"),
    "retrain_for_reverted_batch": (REVERT, RUN, "retrained"),
    "retrain_on_request": (NEW_BATCH, RETRAIN, "retrained"),
    "retrain_by_policy": (NEW_PREDICATE, RUN, "retrained"),
    "retrain_for_missing_parent": (MISSING_PARENT | NEW_TARGET, RUN, "retrained"),
    "retrain_for_new_settings": (NEW_SEED, RUN, "retrained"),
    "recalibrate_by_policy": (ALARM, RUN, "recalibrated"),
    "recalibrate_on_request": (NEW_BATCH, RECALIBRATE, "recalibrated"),
    "recalibrate_for_withdrawn_batch": (RECALIBRATED | REVERT, RUN, "recalibrated"),
    "recalibrate_for_new_settings": (NEW_TARGET, RUN, "recalibrated"),
    "skip_frozen_policy": (ALARM | FROZEN, RUN, "none"),
    "recalibrate_for_new_types": (NEW_TYPES, RUN, "recalibrated"),
    "recalibrate_for_new_texts": (NEW_TEXTS, RUN, "recalibrated"),
    "recalibrate_for_review": (REVIEW, RUN, "recalibrated"),
    "recalibrate_for_context_shift": (CONTEXT_SHIFT, RUN, "recalibrated"),
    "refresh_graph_context": (NEW_BATCH, RUN, "refreshed"),
    "promote_held_candidate": (HELD, PROMOTE, "retrained"),
}
RULE_NAMES = list(
    dict.fromkeys(rule.__name__ for rule in planner.get_rules("run") + planner.PROMOTE_RULES)
)


def find_deciding_rule(state, request):
    """Return the name of the rule whose plan `select_plan` returns, or None if no rule applies."""
    selected_plan = planner.select_plan(state, request)
    resolved_request = planner.resolve_request(state, request)
    for attempt in filter(None, (resolved_request.interrupted_retraining, resolved_request)):
        plans = ((rule, rule(state, attempt)) for rule in planner.get_rules(attempt.command))
        rule, plan = next(((rule, plan) for rule, plan in plans if plan), (None, None))
        if plan == selected_plan:
            return rule.__name__
    assert selected_plan == Plan("none", planner.NO_ACTION_REASONS[request.command])
    return None


@pytest.mark.parametrize("rule_name", RULE_NAMES)
def test_each_rule_decides_its_case(batch_workspace, rule_name):
    conditions, request, expected_action = RULE_CASES[rule_name]
    checksums_before = compute_file_checksums(batch_workspace.root)
    state = make_state(batch_workspace, **conditions)
    assert find_deciding_rule(state, request) == rule_name
    plan = planner.select_plan(state, request)
    assert plan.action == expected_action
    assert (plan.cutoffs is None) == (expected_action in ("none", "held"))
    assert plan.bypasses_gate == (
        rule_name in ("restart_after_initial_revert", "promote_held_candidate")
    )
    assert compute_file_checksums(batch_workspace.root) == checksums_before


@pytest.mark.parametrize(
    ("conditions", "expected_rule"),
    [
        (ROLLED_BACK | BUILT_BY_RUN | INITIAL_REVERT, "skip_after_rollback"),
        (BUILT_BY_RUN | INITIAL_REVERT, "skip_unchanged_inputs"),
        (INITIAL_REVERT | NOISE, "restart_after_initial_revert"),
        (NOISE | HELD | NEW_SEED, "hold_noisy_files"),
        (HELD | REVERT, "hold_failed_candidate"),
        (NEW_PREDICATE | MISSING_PARENT | REVERT, "retrain_for_reverted_batch"),
        (NEW_PREDICATE | MISSING_PARENT | NEW_SEED, "retrain_by_policy"),
        (MISSING_PARENT | NEW_SEED, "retrain_for_missing_parent"),
        (NEW_SEED | ALARM, "retrain_for_new_settings"),
        (ALARM | make_interruption(RECALIBRATE) | NEW_TARGET, "recalibrate_by_policy"),
        (NEW_BATCH | make_interruption(RECALIBRATE) | NEW_TARGET, "recalibrate_on_request"),
        (RECALIBRATED | REVERT | NEW_TARGET, "recalibrate_for_withdrawn_batch"),
        (
            NEW_TYPES | {"settings": FROZEN["settings"] | NEW_TARGET["settings"]},
            "recalibrate_for_new_settings",
        ),
        (FROZEN | NEW_TYPES, "skip_frozen_policy"),
        (NEW_TYPES | NEW_TEXTS, "recalibrate_for_new_types"),
        (NEW_TEXTS | REVIEW, "recalibrate_for_new_texts"),
        (REVIEW | CONTEXT_SHIFT, "recalibrate_for_review"),
    ],
)
def test_earlier_rule_takes_precedence(batch_workspace, conditions, expected_rule):
    assert find_deciding_rule(make_state(batch_workspace, **conditions), RUN) == expected_rule


# The conditions, the request, and the deciding rule or None.
EXCEPTION_CASES = {
    "manual request overrides rollback": (
        NEW_BATCH | ROLLED_BACK,
        RECALIBRATE,
        "recalibrate_on_request",
    ),
    "triggered request respects rollback": (
        NEW_BATCH | ROLLED_BACK,
        TRIGGERED_RECALIBRATE,
        "skip_after_rollback",
    ),
    "manual recalibration accepts noise": (NOISE, RECALIBRATE, "recalibrate_on_request"),
    "triggered recalibration rejects noise": (NOISE, TRIGGERED_RECALIBRATE, "hold_noisy_files"),
    "retraining rejects noise": (NOISE, RETRAIN, "hold_noisy_files"),
    "promotion rejects noise": (NOISE | HELD, PROMOTE, "hold_noisy_files"),
    "retraining ignores held candidate": (HELD | NEW_SEED, RETRAIN, "retrain_for_new_settings"),
    "policy waits for growth after hold": (NEW_PREDICATE | HELD, RUN, "refresh_graph_context"),
    "policy retrains after growth": (
        NEW_PREDICATE | HELD | {"new_triple_count": 80},
        RUN,
        "retrain_by_policy",
    ),
    "recalibration does not handle retrain event": (
        RECALIBRATED,
        TRIGGERED_RETRAIN,
        "retrain_on_request",
    ),
    "revert reopens handled check": (REVERT, TRIGGERED_RETRAIN, "retrain_for_reverted_batch"),
    "revert overrides frozen policy": (NEW_BATCH | FROZEN | REVERT, RUN, "refresh_graph_context"),
    "missing parent alone needs no build": (MISSING_PARENT, RUN, None),
    "adopted model ignores train settings": (
        NEW_SEED | {"cutoffs": make_cutoffs(LAST_BATCH, reuse_parent=True)},
        RUN,
        "recalibrate_for_new_settings",
    ),
    "monitor applies policy": (ALARM, MONITOR, "recalibrate_by_policy"),
    "monitor ignores settings": (NEW_SEED | MISSING_PARENT, MONITOR, None),
    "monitor does not refresh": (NEW_TYPES, MONITOR, None),
    "recalibrate ignores policy": (NEW_PREDICATE, RECALIBRATE, "recalibrate_on_request"),
    "recalibrate needs new triples": ({}, RECALIBRATE, None),
    "retrain needs new triples": ({}, RETRAIN, None),
    "run resumes retraining": (ALARM | make_interruption(RETRAIN), RUN, "retrain_on_request"),
    "run skips obsolete retraining": (
        NEW_TARGET | make_interruption(TRIGGERED_RETRAIN),
        RUN,
        "recalibrate_for_new_settings",
    ),
    "run resumes recalibration despite guards": (
        NOISE | ROLLED_BACK | BUILT_BY_RUN | make_interruption(RECALIBRATE),
        RUN,
        "recalibrate_by_policy",
    ),
    "run resumes promotion": (HELD | make_interruption(PROMOTE), RUN, "promote_held_candidate"),
    "run skips expired promotion": (
        NEW_BATCH | make_interruption(PROMOTE),
        RUN,
        "refresh_graph_context",
    ),
    "only run resumes": (NEW_BATCH | make_interruption(RETRAIN), MONITOR, None),
}


@pytest.mark.parametrize("case", EXCEPTION_CASES)
def test_request_determines_which_rules_apply(batch_workspace, case):
    conditions, request, expected_rule = EXCEPTION_CASES[case]
    assert find_deciding_rule(make_state(batch_workspace, **conditions), request) == expected_rule


def test_resumed_recalibration_keeps_its_reason_and_predicates(batch_workspace):
    request = OperationRequest(command="recalibrate", reason="Resumed.", predicates=["TREATS"])
    plan = planner.select_plan(
        make_state(batch_workspace, **NEW_BATCH, interrupted_request=request), RUN
    )
    assert plan.reason == "Resumed."
    assert list(plan.cutoffs.windows) == ["treats"]


@pytest.mark.parametrize(
    ("invalid_request", "message"),
    [
        (PROMOTE, "nothing to promote"),
        (OperationRequest(command="recalibrate", predicates=["treat"]), "Did you mean 'treats'"),
    ],
)
def test_invalid_request_is_rejected_before_any_guard(batch_workspace, invalid_request, message):
    with pytest.raises(kgcover.InputError, match=message):
        planner.select_plan(make_state(batch_workspace, **NOISE, **ROLLED_BACK), invalid_request)


@pytest.mark.parametrize(
    ("held_training", "expected_last_batch", "expected_parent"),
    [
        (TrainingCutoff(last_batch=1), 1, None),
        (TrainingCutoff(last_batch=1, parent=LIVE_RELEASE_NAME), LAST_BATCH, LIVE_RELEASE_NAME),
        (TrainingCutoff(last_batch=1, excluded_batches=[1]), LAST_BATCH, None),
    ],
)
def test_promotion_includes_batches_added_since_the_hold(
    batch_workspace, held_training, expected_last_batch, expected_parent
):
    held_candidate = make_held_candidate(make_cutoffs(1, training=held_training), "older data")
    state = make_state(batch_workspace, **NEW_BATCH, held_candidate=held_candidate)
    plan = planner.select_plan(state, PROMOTE)
    assert plan.bypasses_gate
    assert plan.cutoffs.last_context_batch == LAST_BATCH
    assert plan.cutoffs.training.last_batch == expected_last_batch
    assert plan.cutoffs.training.parent == expected_parent


def test_reason_text_does_not_bypass_the_gate(batch_workspace):
    request = OperationRequest(command="retrain", reason=planner.PROMOTED_REASON)
    plan = planner.select_plan(make_state(batch_workspace, **NEW_BATCH), request)
    assert plan.action == "retrained"
    assert not plan.bypasses_gate


def test_manual_lists_the_rules_in_order():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    assert re.findall(r"^\| \d+ \| `(\w+)`", page, re.MULTILINE) == RULE_NAMES


# The remaining tests read the state from a workspace with a release.


def write_in_progress_marker(workspace, command):
    marker = {"request": {"command": command}, "live": workspace.releases.get_live().name}
    workspace.unfinished_request_path.write_text(json.dumps(marker))


def reject_proposals(workspace):
    proposals = kgcover.propose(workspace, 99)
    kgcover.review(workspace, [proposal | {"verdict": "no"} for proposal in proposals])


STEPS = {
    "add-initial": lambda workspace: kgcover.add(workspace, GRAPH.initial_triples),
    "add-stable": lambda workspace: kgcover.add(workspace, GRAPH.stable_triples),
    "add-drift": lambda workspace: kgcover.add(workspace, GRAPH.drift_triples),
    "add-noise": lambda workspace: kgcover.add(
        workspace, shuffle_tails(make_unseen_triples()[:100])
    ),
    "retract": lambda workspace: kgcover.add(workspace, GRAPH.initial_triples[:100], retract=True),
    "set-type": lambda workspace: kgcover.add_names(workspace, [("e1", "One", "drug")]),
    "set-name": lambda workspace: kgcover.add_names(workspace, [("e1", "One")]),
    "review": reject_proposals,
    "revert-1": lambda workspace: kgcover.revert(workspace, [1]),
    "revert-2": lambda workspace: kgcover.revert(workspace, [2]),
    "kill-retrain": lambda workspace: write_in_progress_marker(workspace, "retrain"),
    "kill-recalibrate": lambda workspace: write_in_progress_marker(workspace, "recalibrate"),
    "run": kgcover.run,
    "rollback": kgcover.rollback,
}


@pytest.fixture
def build_workspace(build_once, released_workspace, tmp_path):
    """Return a function that applies space-separated `STEPS` to a copy of a released workspace.

    The workspace after each `run` is built once, and shared by all sequences with that prefix.
    """

    def apply_steps(steps, root):
        prefix_length = max(
            (index + 1 for index, step in enumerate(steps[:-1]) if step == "run"), default=0
        )
        workspace = kgcover.Workspace(shutil.copytree(get_shared_root(steps[:prefix_length]), root))
        for step in steps[prefix_length:]:
            STEPS[step](workspace)
        return workspace

    def get_shared_root(steps):
        if not steps:
            return released_workspace.root
        return build_once("_".join(["planner", *steps]), lambda root: apply_steps(steps, root))

    def build(sequence):
        steps = sequence.split()
        root = tmp_path / "sequence"
        if steps[-1:] == ["run"]:
            return kgcover.Workspace(shutil.copytree(get_shared_root(steps), root))
        return apply_steps(steps, root)

    return build


@pytest.mark.parametrize(
    ("sequence", "expected_rule"),
    [
        ("", "skip_unchanged_inputs"),
        ("add-drift run rollback", "skip_after_rollback"),
        ("revert-1 add-initial", "restart_after_initial_revert"),
        ("add-noise", "hold_noisy_files"),
        ("add-stable kill-retrain", "retrain_on_request"),
        ("add-stable kill-recalibrate", "recalibrate_on_request"),
        ("add-drift run revert-2", "recalibrate_for_withdrawn_batch"),
        ("set-type", "recalibrate_for_new_types"),
        ("set-name", "recalibrate_for_new_texts"),
        ("review", "recalibrate_for_review"),
        ("retract", "recalibrate_for_context_shift"),
    ],
)
def test_state_read_from_workspace_triggers_rule(build_workspace, sequence, expected_rule):
    workspace = build_workspace(sequence)
    checksums_before = compute_file_checksums(workspace.root)
    state = read_state(workspace)
    assert find_deciding_rule(state, RUN) == expected_rule
    assert planner.select_plan(state, RUN).action == RULE_CASES[expected_rule][2]
    assert compute_file_checksums(workspace.root) == checksums_before


def test_batch_reverted_and_added_again_raises_no_alarm(build_workspace):
    workspace = build_workspace("add-stable run revert-2 add-stable")
    assert kgcover.monitor(workspace)["alarms"] == []
    assert kgcover.status(workspace)["already_known"] == len(GRAPH.stable_triples)


def test_alarm_persists_after_rollback_to_the_same_thresholds(build_workspace):
    workspace = build_workspace("add-stable run add-drift")
    assert kgcover.monitor(workspace)["alarms"] == ["treats"]
    assert kgcover.rollback(workspace)["alarms"] == ["treats"]
    assert kgcover.status(workspace)["alarms"] == ["treats"]


def test_reverting_a_drift_batch_restores_the_earlier_thresholds(
    released_workspace, build_workspace
):
    first_release = released_workspace.releases.get_live()
    live_release = build_workspace("add-drift run revert-2 run").releases.get_live()
    file_name = "thresholds.safetensors"
    assert live_release.checksums[file_name] == first_release.checksums[file_name]


@pytest.mark.parametrize("date", [(), ("2024-01-01",)])
def test_reverting_the_first_batch_is_equivalent_to_a_new_workspace(
    build_once, empty_workspace, released_workspace, tmp_path, date
):
    def release_and_revert_other_graph(root):
        workspace = kgcover.Workspace(shutil.copytree(empty_workspace.root, root))
        other_triples = [
            (tail, f"was {predicate}", f"x{head}")
            for head, predicate, tail in GRAPH.initial_triples
        ]
        kgcover.add(workspace, other_triples)
        kgcover.run(workspace)
        kgcover.revert(workspace, [1])

    shared_root = build_once("planner_reverted_first_batch", release_and_revert_other_graph)
    workspace = kgcover.Workspace(shutil.copytree(shared_root, tmp_path / "reverted"))
    with pytest.raises(kgcover.InputError, match="too small"):
        kgcover.run(workspace)
    kgcover.add(workspace, [(*triple, *date) for triple in GRAPH.initial_triples])
    kgcover.run(workspace)
    actual = kgcover.load(workspace).ask(head="e1", predicate="treats")
    expected = kgcover.load(released_workspace).ask(head="e1", predicate="treats")
    assert actual | {"release": ""} == expected | {"release": ""}
    expected_guarantees = released_workspace.releases.get_live().guarantees
    assert workspace.releases.get_live().guarantees == expected_guarantees


def test_status_reports_a_reverted_batch_in_the_live_release(build_workspace, run_cli):
    workspace = build_workspace("add-stable run revert-2 run")
    assert "still contains triples of reverted batch 2" in run_cli("rollback", "-w", workspace)
    assert "still contains" in run_cli("status", "-w", workspace)


@pytest.mark.parametrize(
    "sequence",
    ["add-drift run revert-2", "add-drift run revert-2 run rollback", "add-stable run revert-2"],
)
def test_recommended_command_builds_a_release_without_the_reverted_batch(
    build_workspace, run_cli, sequence
):
    workspace = build_workspace(sequence)
    (next_step,) = kgcover.status(workspace)["verdict"]["steps"]
    run_cli(*next_step["command"].split()[1:], "-w", workspace)
    assert workspace.releases.get_live().manifest.reverted_batches == [2]
    assert kgcover.status(workspace)["verdict"]["steps"] == []


def test_dry_runs_write_nothing(build_workspace, run_cli, write_file):
    workspace = build_workspace("add-stable run add-drift")
    checksums_before = compute_file_checksums(workspace.root)
    for command in (
        ["run"],
        ["monitor"],
        ["recalibrate"],
        ["retrain"],
        ["rollback"],
        ["upgrade"],
        ["prune", "--keep", 1],
        ["revert", 2],
        ["add", write_file(GRAPH.post_drift_triples)],
        ["names", write_file([("e1", "One")], "names.tsv")],
    ):
        assert run_cli(*command, "--dry-run", "-w", workspace)
        assert run_cli(*command, "--dry-run", "-w", workspace, "--json")["dry_run"] is True
    assert compute_file_checksums(workspace.root) == checksums_before
