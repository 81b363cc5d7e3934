"""Derive the cut-offs of the next release from those of the live one, for each type of build."""

from collections.abc import Collection

from kgcover.controller.plans import Plan
from kgcover.controller.state import ReleasedState
from kgcover.data.splitting.cutoffs import CalibrationWindow, Cutoffs, TrainingCutoff
from kgcover.registry.manifest import Action


def plan_build(action: Action, reason: str, cutoffs: Cutoffs) -> Plan:
    """Return a plan that builds a release from `cutoffs`, with `reason` stored in them."""
    return Plan(action, reason, cutoffs.copy_with(reason=reason))


def advance_cutoffs(state: ReleasedState) -> Cutoffs:
    """Return the live cut-offs with all batches as context, minus windows on withdrawn batches."""
    cutoffs = state.cutoffs
    untrained_batches = set(range(cutoffs.last_training_batch + 1, state.last_batch + 1))
    oldest_active_batch = min(
        untrained_batches - state.withdrawn_batches, default=state.last_batch + 1
    )

    def is_withdrawn(window: CalibrationWindow) -> bool:
        return (
            cutoffs.last_training_batch < window.last_batch < oldest_active_batch
            or window.first_batch in state.withdrawn_batches
        )

    return cutoffs.copy_with(
        last_context_batch=state.last_batch,
        rescoring_batch=state.last_batch if state.has_context_shifted else cutoffs.rescoring_batch,
        proposed_batches=state.proposed_batches,
        windows={
            predicate: window
            for predicate, window in cutoffs.windows.items()
            if not is_withdrawn(window)
        },
    )


def plan_retraining(state: ReleasedState, reason: str, from_scratch: bool) -> Plan:
    """Plan training on all batches, warm-started from the live model unless `from_scratch`."""
    from kgcover.controller.calibration_windows import get_change_points

    # A warm start needs stable ids, so reverted batches whose labels the parent model indexed are
    # not excluded.
    excluded_batches = [
        batch
        for batch in state.reverted_batches
        if from_scratch
        or batch in state.cutoffs.training.excluded_batches
        or batch > state.cutoffs.last_training_batch
    ]
    training = TrainingCutoff(
        last_batch=state.last_batch,
        parent=None if from_scratch else state.live_release.name,
        excluded_batches=excluded_batches,
        proposed_batches=state.proposed_batches,
    )
    cutoffs = advance_cutoffs(state)
    change_points = {
        predicate: window.first_batch
        for predicate, window in cutoffs.windows.items()
        if window.first_batch
    }
    change_points |= get_change_points(state.monitoring_result, state.live_release)
    windows = {
        predicate: CalibrationWindow(
            last_batch=state.last_batch, max_triples=state.settings.split.most, first_batch=batch
        )
        for predicate, batch in change_points.items()
    }
    cutoffs = cutoffs.copy_with(
        training=training, rescoring_batch=state.last_batch, windows=windows
    )
    return plan_build("retrained", reason, cutoffs)


def plan_recalibration(
    state: ReleasedState, reason: str, selected_predicates: Collection[str] = ()
) -> Plan | None:
    """Plan new calibration windows, or return None if no predicate has new triples to use."""
    from kgcover.controller.calibration_windows import plan_windows

    cutoffs = advance_cutoffs(state)
    windows = plan_windows(
        state.get_splitter(cutoffs),
        state.monitoring_result,
        state.live_release,
        state.settings,
        selected_predicates,
    )
    if not windows:
        return None
    return plan_build("recalibrated", reason, cutoffs.copy_with(windows=cutoffs.windows | windows))


def plan_rescoring(state: ReleasedState, reason: str) -> Plan:
    """Plan a recalibration on the existing calibration windows."""
    return plan_build("recalibrated", reason, advance_cutoffs(state))
