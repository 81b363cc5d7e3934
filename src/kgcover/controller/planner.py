"""Select the plan for a state and a request. The planner writes nothing.

`resolve_request` interprets the request once. Then the first rule that returns a plan decides:

1. `GUARD_RULES` override the request.
2. `RETRAIN_RULES` replace the model.
3. `RECALIBRATE_RULES` replace the thresholds.
4. `REFRESH_RULES` incorporate any remaining new data. Only `run` applies them.

`promote` applies `PROMOTE_RULES` instead. To add a rule, write a function of type `Rule` and insert
it into one of these lists.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from kgcover.common.formatting import format_list
from kgcover.controller.build_plans import (
    advance_cutoffs,
    plan_build,
    plan_recalibration,
    plan_rescoring,
    plan_retraining,
)
from kgcover.controller.plans import HELD_REASON, Command, OperationRequest, Plan
from kgcover.controller.policy import MIN_RETRAIN_GROWTH, get_recalibrate_reason, get_retrain_reason
from kgcover.controller.state import ReleasedState, WorkspaceState
from kgcover.data.splitting.cutoffs import Cutoffs, TrainingCutoff
from kgcover.errors import InputError

NO_ACTION_REASONS: dict[Command, str] = {
    "run": "Nothing is new.",
    "monitor": "No action is needed.",
    "recalibrate": "There is nothing new to learn from: "
    "no usable triple has arrived since the last calibration.",
    "retrain": "There is nothing new to learn from: no triple has arrived since training.",
}
PROMOTED_REASON = "Promoted by hand, though the gate had held it."


@dataclass(frozen=True)
class ResolvedRequest:
    """A validated request, merged with the interrupted request that it resumes.

    Attributes:
        reason: The reason to store for the requested retraining or recalibration.
        predicate_labels: The predicates to recalibrate. Empty means all.
        triggering_check: The monitoring check whose event triggered `retrain` or `recalibrate`.
        is_forced: Whether to plan even if data and settings are unchanged. This holds for a manual
            `retrain` or `recalibrate`, and for a `run` that resumes an interrupted request.
        requests_recalibration: Whether the command is `recalibrate`, or resumes one.
        accepts_noise: Whether that recalibration is manual, which overrides a hold on noisy files.
        interrupted_retraining: The `retrain` request that `run` tries first.
    """

    command: Command
    reason: str
    predicate_labels: list[str]
    from_scratch: bool
    triggering_check: int | None
    is_forced: bool
    requests_recalibration: bool
    accepts_noise: bool
    interrupted_retraining: ResolvedRequest | None

    @property
    def applies_policy(self) -> bool:
        """Whether `monitor.policy` selects the action."""
        return self.command in ("run", "monitor")

    @property
    def applies_settings(self) -> bool:
        """Whether changed release settings take effect. `monitor` ignores them."""
        return self.command != "monitor"


type Rule = Callable[[ReleasedState, ResolvedRequest], Plan | None]


def resolve_request(state: ReleasedState, request: OperationRequest) -> ResolvedRequest:
    """Validate `request` and, if it is `run`, merge it with the interrupted request.

    Raises:
        InputError: If `request` names a predicate that the live release does not have, or is
            `promote` while no candidate is held.
    """
    resumed = state.interrupted_request if request.command == "run" else None
    if resumed and resumed.command == "promote" and state.held_candidate:
        return resolve_request(state, resumed)
    if request.command == "promote" and not state.held_candidate:
        raise InputError(
            "No candidate is held, so there is nothing to promote. A hold expires when "
            "the candidate's settings change, a batch is reverted, or another model goes live."
        )
    is_explicit = request.command in ("recalibrate", "retrain")
    effective = resumed or request
    requests_recalibration = effective.command == "recalibrate"
    interrupted_retraining = None
    if resumed and resumed.command == "retrain":
        interrupted_retraining = resolve_request(state, resumed)
    return ResolvedRequest(
        command=request.command,
        reason=effective.reason,
        predicate_labels=list(map(state.live_release.resolve_predicate, effective.predicates)),
        from_scratch=request.from_scratch,
        triggering_check=request.triggering_check if is_explicit else None,
        is_forced=resumed is not None or (is_explicit and not request.triggering_check),
        requests_recalibration=requests_recalibration,
        accepts_noise=requests_recalibration and not effective.triggering_check,
        interrupted_retraining=interrupted_retraining,
    )


# Guard rules


def skip_after_rollback(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Do nothing if data and settings are unchanged since a rollback, so as not to undo it."""
    if state.is_unchanged_since_rollback and not request.is_forced:
        return Plan("none", "Nothing is new since the rollback.")
    return None


def skip_unchanged_inputs(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Do nothing if `run` built the live release from the current data and settings."""
    is_unchanged = state.live_release.manifest.state_checksum == state.input_checksum
    if request.applies_policy and is_unchanged and not request.is_forced:
        return Plan("none", NO_ACTION_REASONS[request.command])
    return None


def restart_after_initial_revert(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Train on a new split, without the gate, if the initial triples were reverted."""
    if not state.needs_reset:
        return None
    cutoffs = Cutoffs(proposed_batches=state.proposed_batches).pin_batches(state.workspace.batches)
    reason = "The initial triples were reverted, so training restarts."
    return replace(plan_build("retrained", reason, cutoffs), bypasses_gate=True)


def hold_noisy_files(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Hold if the misses are attributed to files of noise."""
    root_cause = state.monitoring_result.root_cause
    if root_cause and root_cause.requires_hold and not request.accepts_noise:
        file_list = format_list([file.title for file in root_cause.culprit_files])
        return Plan("held", f"No release is built on {file_list}.")
    return None


def hold_failed_candidate(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Hold if any build would reproduce the candidate that failed the gate, except on `retrain`."""
    if not state.held_candidate or request.command == "retrain":
        return None
    released_settings = state.live_release.manifest.settings
    has_new_scoring_settings = state.settings.scoring_sections != released_settings.scoring_sections
    has_same_data = state.held_candidate.data_checksum == state.data_checksum
    if has_new_scoring_settings or (state.is_trained_on_reverted_batch and has_same_data):
        return Plan("held", HELD_REASON)
    return None


def skip_handled_check(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Do nothing if the live release already includes the check that triggered `request`."""
    if not request.triggering_check or state.is_calibrated_on_withdrawn_batch:
        return None
    if request.command == "retrain":
        last_handled_batch = state.cutoffs.last_training_batch
    elif alarmed_predicates := state.monitoring_result.alarmed_predicates:
        last_handled_batch = min(map(state.cutoffs.get_last_calibration_batch, alarmed_predicates))
    else:
        last_handled_batch = state.cutoffs.get_last_calibration_batch()
    if last_handled_batch >= request.triggering_check:
        return Plan("none", "That check has been acted on already.")
    return None


GUARD_RULES: tuple[Rule, ...] = (
    skip_after_rollback,
    skip_unchanged_inputs,
    restart_after_initial_revert,
    hold_noisy_files,
    hold_failed_candidate,
    skip_handled_check,
)


# Retrain rules


def retrain_for_reverted_batch(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Retrain from scratch if the model was trained on a batch that is now reverted."""
    if state.is_trained_on_reverted_batch:
        reason = "A batch that the model was trained on was reverted."
        return plan_retraining(state, reason, from_scratch=True)
    return None


def retrain_on_request(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Retrain on `retrain` if there are new batches, or a warm start to discard."""
    has_new_batches = state.last_batch > state.cutoffs.last_training_batch
    discards_warm_start = request.from_scratch and state.cutoffs.training.parent is not None
    if request.command == "retrain" and (has_new_batches or discards_warm_start):
        return plan_retraining(state, request.reason, request.from_scratch)
    return None


def retrain_by_policy(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Retrain if the policy gives a reason. After a hold, the graph must first grow again."""
    if not request.applies_policy:
        return None
    if state.held_candidate:
        added_count = state.monitoring_result.triple_count - state.held_candidate.new_triple_count
        if added_count < MIN_RETRAIN_GROWTH * state.live_release.manifest.baseline.triple_count:
            return None
    reason = get_retrain_reason(state.monitoring_result, state.live_release, state.settings.monitor)
    return plan_retraining(state, reason, from_scratch=False) if reason else None


def retrain_for_missing_parent(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Retrain from scratch if a build is needed and the model's parent release was deleted."""
    if request.command == "monitor" or not state.is_parent_missing:
        return None
    if request.command == "run" and not (state.has_new_settings or state.has_new_data):
        return None
    reason = "The release that the model started from was deleted."
    return plan_retraining(state, reason, from_scratch=True)


def retrain_for_new_settings(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Retrain if the `split` or `train` settings changed, unless the model is an adopted one."""
    if not request.applies_settings or state.cutoffs.training.reuse_parent:
        return None
    current, released = state.settings, state.live_release.manifest.settings
    if current.split != released.split or current.train != released.train:
        return plan_build("retrained", "The settings changed.", advance_cutoffs(state))
    return None


RETRAIN_RULES: tuple[Rule, ...] = (
    retrain_for_reverted_batch,
    retrain_on_request,
    retrain_by_policy,
    retrain_for_missing_parent,
    retrain_for_new_settings,
)


# Recalibrate rules


def recalibrate_by_policy(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Recalibrate if the policy gives a reason and some predicate has new triples."""
    if not request.applies_policy:
        return None
    reason = get_recalibrate_reason(
        state.monitoring_result, state.live_release, state.settings.monitor
    )
    return plan_recalibration(state, reason) if reason else None


def recalibrate_on_request(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Recalibrate the requested predicates that have new triples."""
    if request.requests_recalibration:
        return plan_recalibration(state, request.reason, request.predicate_labels)
    return None


def recalibrate_for_withdrawn_batch(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Recalibrate if the thresholds depend on a batch since reverted, marked or retracted."""
    if state.is_calibrated_on_withdrawn_batch:
        reason = "A batch used for calibration was reverted or marked."
        return plan_recalibration(state, reason) or plan_rescoring(state, reason)
    return None


def recalibrate_for_new_settings(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Recalibrate if any other release setting changed."""
    if request.applies_settings and state.has_new_settings:
        return plan_rescoring(state, "The settings changed.")
    return None


RECALIBRATE_RULES: tuple[Rule, ...] = (
    recalibrate_by_policy,
    recalibrate_on_request,
    recalibrate_for_withdrawn_batch,
    recalibrate_for_new_settings,
)


# Refresh rules. New data that changes the calibration scores needs a recalibration too.


def skip_frozen_policy(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Do nothing if `monitor.policy` is "frozen", unless a batch was reverted."""
    if state.settings.monitor.policy == "frozen" and not state.newly_reverted_batches:
        return Plan("none", "The policy is frozen.")
    return None


def recalibrate_for_new_types(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Recalibrate if the type of a known entity changed."""
    if state.has_type_changes:
        return plan_rescoring(state, "Entities' types changed.")
    return None


def recalibrate_for_new_texts(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Recalibrate if the text of a known entity changed and the score uses text."""
    if state.has_text_changes:
        return plan_rescoring(state, "Entities' names or descriptions changed.")
    return None


def recalibrate_for_review(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Recalibrate if a review has excluded more held-out triples."""
    if state.has_new_review_exclusions:
        reason = "Reviews found the easiest missing triples, so the rest are harder."
        return plan_recalibration(state, reason) or plan_rescoring(state, reason)
    return None


def recalibrate_for_context_shift(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Recalibrate if the graph has shrunk or grown enough to shift the calibration scores."""
    if state.has_new_data and state.has_context_shifted:
        reason = "The graph has changed enough to shift the scores."
        return plan_recalibration(state, reason) or plan_rescoring(state, reason)
    return None


def refresh_graph_context(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Refresh the graph context if the data changed in any other way."""
    if not state.has_new_data:
        return None
    if state.newly_reverted_batches:
        return plan_build("refreshed", "A batch was reverted.", advance_cutoffs(state))
    return plan_build("refreshed", "New data became graph context.", advance_cutoffs(state))


REFRESH_RULES: tuple[Rule, ...] = (
    skip_frozen_policy,
    recalibrate_for_new_types,
    recalibrate_for_new_texts,
    recalibrate_for_review,
    recalibrate_for_context_shift,
    refresh_graph_context,
)


# Promote rules


def promote_held_candidate(state: ReleasedState, request: ResolvedRequest) -> Plan | None:
    """Rebuild the held candidate with any data added since, without the gate."""
    if not (held := state.held_candidate):
        return None
    if held.data_checksum == state.data_checksum:
        plan = plan_build(held.action, PROMOTED_REASON, held.cutoffs)
    elif held.cutoffs.training == state.cutoffs.training:
        plan = plan_build(held.action, PROMOTED_REASON, advance_cutoffs(state))
    else:
        from_scratch = held.cutoffs.training.parent is None
        plan = plan_retraining(state, PROMOTED_REASON, from_scratch)
    return replace(plan, bypasses_gate=True)


PROMOTE_RULES: tuple[Rule, ...] = (hold_noisy_files, promote_held_candidate)


def get_rules(command: Command) -> tuple[Rule, ...]:
    """Return the rules that `command` applies, in order of precedence."""
    if command == "promote":
        return PROMOTE_RULES
    rules = GUARD_RULES + RETRAIN_RULES + RECALIBRATE_RULES
    return rules + REFRESH_RULES if command == "run" else rules


def _apply_rules(state: ReleasedState, request: ResolvedRequest) -> Plan:
    for rule in get_rules(request.command):
        if plan := rule(state, request):
            return plan
    return Plan("none", NO_ACTION_REASONS[request.command])


def _plan_first_release(state: WorkspaceState, request: OperationRequest) -> Plan:
    """Plan the first release, from an adopted model if this or an interrupted request has one."""
    adopted_name = request.adopted_release_name
    if not adopted_name and state.interrupted_request:
        adopted_name = state.interrupted_request.adopted_release_name
    cutoffs = Cutoffs(training=TrainingCutoff(parent=adopted_name, reuse_parent=bool(adopted_name)))
    reason = "A model was adopted." if adopted_name else cutoffs.reason
    return plan_build("trained", reason, cutoffs.pin_batches(state.workspace.batches))


def select_plan(state: WorkspaceState, request: OperationRequest) -> Plan:
    """Return the plan of the first rule that applies to `state` and `request`.

    Raises:
        InputError: If `request` is invalid; see `resolve_request`.
    """
    if not isinstance(state, ReleasedState):
        return _plan_first_release(state, request)
    resolved_request = resolve_request(state, request)
    if resolved_request.interrupted_retraining:
        plan = _apply_rules(state, resolved_request.interrupted_retraining)
        if plan.action == "retrained":
            return plan
    return _apply_rules(state, resolved_request)
