"""The planner's view of a workspace. Reading it writes nothing."""

import logging
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from kgcover.common.files import compute_fingerprint, read_optional_json
from kgcover.controller.monitoring_status import (
    MonitoringStatus,
    get_monitoring_status,
    has_rollback_with_inputs,
)
from kgcover.controller.plans import InProgressMarker, OperationRequest
from kgcover.data.splitting.cutoffs import Cutoffs
from kgcover.monitoring.ledger import LedgerPosition
from kgcover.monitoring.result import MonitoringResult
from kgcover.registry.gate_results import HeldCandidate
from kgcover.registry.manifest import ReleaseFile
from kgcover.registry.store import Release
from kgcover.settings import Settings
from kgcover.workspace.paths import Workspace

if TYPE_CHECKING:
    import polars as pl

    from kgcover.data.splitting.splitter import Splitter
    from kgcover.data.triple_log import TripleLog

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkspaceState:
    """The settings and batch metadata of a workspace. Triples are loaded lazily and cached.

    Attributes:
        last_batch: Number of the newest batch.
        data_checksum: Checksum of the batch store.
        interrupted_request: The request that a killed process left unfinished, if any.
    """

    workspace: Workspace
    settings: Settings
    last_batch: int
    reverted_batches: list[int]
    data_checksum: str
    interrupted_request: OperationRequest | None
    _log_cache: dict[tuple[int, ...], TripleLog] = field(default_factory=dict, kw_only=True)
    _splitter_cache: list[Splitter] = field(default_factory=list, kw_only=True)

    @property
    def ledger_position(self) -> LedgerPosition:
        """The position that the ledger has once all batches and reverts are evaluated."""
        return LedgerPosition(self.last_batch, len(self.reverted_batches))

    @property
    def input_checksum(self) -> str:
        """Checksum of the data and of the settings that `run` acts on."""
        return compute_fingerprint(
            [self.data_checksum, self.settings.to_release_settings(), self.settings.monitor]
        )

    def get_log(self, cutoffs: Cutoffs) -> TripleLog:
        """Return the triple log without the excluded batches of `cutoffs`, reading it only once."""
        from kgcover.data.triple_log import TripleLog

        excluded_batches = tuple(cutoffs.training.excluded_batches)
        if excluded_batches not in self._log_cache:
            self._log_cache[excluded_batches] = TripleLog.read(
                self.workspace.batches, excluded_batches
            )
        return self._log_cache[excluded_batches]

    def get_splitter(self, cutoffs: Cutoffs) -> Splitter:
        """Return a splitter for `cutoffs`, reusing a cached one with the same training split."""
        from kgcover.pipeline.splitting import create_splitter

        for splitter in self._splitter_cache:
            if (
                splitter.cutoffs.training == cutoffs.training
                and splitter.cutoffs.last_snapshot_batch == cutoffs.last_snapshot_batch
            ):
                return splitter.copy_with_cutoffs(cutoffs)
        splitter = create_splitter(self.workspace, self.get_log(cutoffs), self.settings, cutoffs)
        self._splitter_cache.append(splitter)
        return splitter

    def clear_caches(self) -> None:
        """Drop the cached logs and splitters to free memory for training. They reload on demand."""
        self._log_cache.clear()
        self._splitter_cache.clear()


@dataclass(frozen=True)
class ReleasedState(WorkspaceState):
    """The state of a workspace that has a live release.

    Attributes:
        monitoring_status: The status of the live release, including `new_outcomes`.
        needs_reset: Whether the initial triples were reverted, so that the split starts over.
        new_outcomes: Coverage outcomes that are not yet in the ledger, if any were evaluated.
    """

    live_release: Release
    monitoring_status: MonitoringStatus
    needs_reset: bool = False
    new_outcomes: pl.DataFrame | None = None

    @property
    def monitoring_result(self) -> MonitoringResult:
        return self.monitoring_status.result

    @property
    def cutoffs(self) -> Cutoffs:
        """The cut-offs of the live release."""
        return self.live_release.manifest.cutoffs

    @property
    def newly_reverted_batches(self) -> list[int]:
        """The batches that were reverted after the live release was built."""
        return sorted(set(self.reverted_batches) - set(self.live_release.manifest.reverted_batches))

    @property
    def proposed_batches(self) -> list[int]:
        """The batches that are marked as proposed or were detected as selection-biased."""
        return sorted(
            {*self.monitoring_result.proposed_batches, *self.workspace.batches.list_proposed()}
        )

    @property
    def _change_point_batches(self) -> set[int]:
        """The batches at which a calibration window of the live release starts."""
        return {window.first_batch for window in self.cutoffs.windows.values()} - {0}

    @cached_property
    def withdrawn_batches(self) -> set[int]:
        """The batches that must not be used for calibration.

        These are the reverted and proposed batches, and any batch at a window's change point whose
        triples were retracted.
        """
        import numpy as np

        withdrawn = {*self.reverted_batches, *self.proposed_batches}
        if change_batches := self._change_point_batches - withdrawn:
            graph = self.get_log(self.cutoffs).build_snapshot()
            net_triple_counts = np.bincount(
                graph.batch, weights=1 - 2 * graph.is_retracted, minlength=self.last_batch + 1
            )
            withdrawn |= {batch for batch in change_batches if net_triple_counts[batch] <= 0}
        return withdrawn

    @property
    def is_trained_on_reverted_batch(self) -> bool:
        last_training_batch = self.cutoffs.last_training_batch
        return any(batch <= last_training_batch for batch in self.newly_reverted_batches)

    @property
    def is_calibrated_on_withdrawn_batch(self) -> bool:
        """Whether the thresholds depend on a batch since reverted, marked or retracted."""
        relabelled_batches = set(self.proposed_batches) ^ set(self.cutoffs.proposed_batches)
        changed_batches = {*self.newly_reverted_batches, *relabelled_batches}
        if any(batch <= self.cutoffs.last_scored_batch for batch in changed_batches):
            return True
        if not (self._change_point_batches and self.has_new_data):
            return False
        return not self._change_point_batches.isdisjoint(self.withdrawn_batches)

    @cached_property
    def has_context_shifted(self) -> bool:
        """Whether the graph has shrunk or grown enough to shift the calibration scores."""
        from kgcover.data.splitting.graph_change import has_context_changed

        return has_context_changed(
            self.get_log(self.cutoffs),
            self.cutoffs,
            self.live_release.split_counts.random_holdout_count > 0,
        )

    @property
    def has_new_settings(self) -> bool:
        """Whether a release setting has changed since the live release was built."""
        return self.settings.to_release_settings() != self.live_release.manifest.settings

    @property
    def has_new_data(self) -> bool:
        """Whether the batch store has changed since the live release was built."""
        return (
            self.data_checksum != self.live_release.manifest.input_checksums.data
            or self.cutoffs.last_context_batch != self.last_batch
        )

    @cached_property
    def is_unchanged_since_rollback(self) -> bool:
        """Whether a rollback led to the live release, with the current data and settings."""
        rollbacks = self.workspace.releases.read_live_pointer().get_rollbacks_to_live()
        return has_rollback_with_inputs(rollbacks, self.data_checksum, self.settings)

    @cached_property
    def held_candidate(self) -> HeldCandidate | None:
        """The candidate that the gate held, unless the hold has expired."""
        return self.workspace.read_held_candidate(self.live_release)

    @cached_property
    def is_parent_missing(self) -> bool:
        """Whether the release from which the live model was initialized has been deleted."""
        parent = self.cutoffs.training.parent
        return (
            parent is not None
            and not self.workspace.releases.get_by_name(parent).directory.exists()
        )

    @cached_property
    def _entity_metadata(self) -> tuple[pl.DataFrame, pl.DataFrame] | None:
        """The (released, current) metadata of the entities, or None if it cannot differ."""
        if not self.has_new_data or not self.workspace.batches.list_node_files():
            return None
        from kgcover.models.text.entity_texts import join_node_metadata, read_node_metadata

        released_metadata = read_node_metadata(
            self.live_release.get_verified_path(ReleaseFile.ENTITIES)
        )
        return released_metadata, join_node_metadata(
            released_metadata["label"], self.workspace.batches.read_nodes()
        )

    @cached_property
    def has_type_changes(self) -> bool:
        """Whether the type of an entity of the live release has changed."""
        if not self._entity_metadata:
            return False
        released_metadata, current_metadata = self._entity_metadata
        return not released_metadata["type"].equals(current_metadata["type"])

    @cached_property
    def has_new_review_exclusions(self) -> bool:
        """Whether a review has excluded held-out triples since the live release was built."""
        if not self.has_new_data:
            return False
        from kgcover.data.review_decisions import REVIEW_EXCLUDED, read_decisions

        decisions = read_decisions(self.workspace.batches.directory)
        exclusions = decisions.filter(verdict=REVIEW_EXCLUDED)
        if exclusions.is_empty():
            return False
        released_decisions = self.live_release.review_decisions
        return not exclusions.join(released_decisions, exclusions.columns, "anti").is_empty()

    @cached_property
    def has_text_changes(self) -> bool:
        """Whether the score uses text and the text of an entity of the live release has changed."""
        if not (self.settings.score.reads_text and self._entity_metadata):
            return False
        from kgcover.models.text.entity_texts import build_texts

        released_texts, current_texts = map(build_texts, self._entity_metadata)
        return not released_texts.equals(current_texts)


def _needs_reset(workspace: Workspace, live_release: Release) -> bool:
    """Return whether the initial triples were reverted, so that later batches replace them.

    If `live_release` includes later batches too, at least half of the initial triples must have
    been reverted.
    """
    manifest = live_release.manifest
    last_initial_batch = manifest.cutoffs.last_snapshot_batch
    initial_batches = set(range(1, (last_initial_batch or 0) + 1)) - set(manifest.reverted_batches)
    reverted_batches = initial_batches & set(workspace.batches.read_reverted())
    if not reverted_batches:
        return False
    if manifest.cutoffs.last_context_batch == last_initial_batch:
        return True
    batch_sizes = {batch.batch: batch.facts for batch in workspace.batches.summarize_batches()}
    reverted_triple_count = sum(batch_sizes[batch] for batch in reverted_batches)
    return 2 * reverted_triple_count >= sum(batch_sizes[batch] for batch in initial_batches)


def _evaluate_new_batches(state: WorkspaceState, live_release: Release) -> ReleasedState:
    """Evaluate the new triples against `live_release` and run a monitoring check, in memory."""
    from kgcover.monitoring.evaluation import evaluate_new_triples
    from kgcover.monitoring.outcomes import build_tombstones
    from kgcover.monitoring.selection_bias import flag_selection_bias

    logger.info(f"Evaluating the new triples against release {live_release.name}.")
    workspace = state.workspace
    stored_outcomes = workspace.read_stored_outcomes()
    previous_outcomes = workspace.annotate_outcomes(stored_outcomes)
    log = state.get_log(live_release.manifest.cutoffs)
    ledger_position = workspace.ledger.get_position()
    has_new_revert = ledger_position.revert_count != len(state.reverted_batches)
    after_batch = 0 if has_new_revert else ledger_position.batch
    new_outcomes = evaluate_new_triples(
        live_release, log, previous_outcomes, after_batch, state.settings.compute.cluster
    )
    new_outcomes = flag_selection_bias(
        new_outcomes, previous_outcomes, live_release, workspace.batches.read_origins()
    )
    new_outcomes = new_outcomes.vstack(build_tombstones(log, previous_outcomes))
    monitoring_status = get_monitoring_status(
        workspace,
        live_release,
        outcomes=workspace.annotate_outcomes(stored_outcomes.vstack(new_outcomes)),
        check_number=state.last_batch,
        use_evidently=True,
    )
    return ReleasedState(
        **vars(state),
        live_release=live_release,
        monitoring_status=monitoring_status,
        new_outcomes=new_outcomes,
    )


def _read_base_state(workspace: Workspace, live_release_name: str | None) -> WorkspaceState:
    """Read the state, ignoring an in-progress marker written under another live release."""
    marker = read_optional_json(InProgressMarker, workspace.unfinished_request_path)
    interrupted_request = None
    if marker and marker.live_release_name == live_release_name:
        interrupted_request = marker.request
    return WorkspaceState(
        workspace=workspace,
        settings=workspace.read_settings(),
        data_checksum=workspace.batches.compute_data_checksum(),
        last_batch=workspace.batches.get_last_batch(),
        reverted_batches=workspace.batches.read_reverted(),
        interrupted_request=interrupted_request,
    )


def read_released_state(workspace: Workspace, live_release: Release) -> ReleasedState:
    """Read the state with `live_release` as the live release, and evaluate any new triples.

    A new revert also triggers the evaluation, because it can turn a repeated triple into a new one.
    """
    state = _read_base_state(workspace, live_release.name)
    ledger_position = workspace.ledger.get_position()
    has_new_batch = state.last_batch > max(
        ledger_position.batch, live_release.manifest.cutoffs.last_context_batch or 0
    )
    has_new_revert = len(state.reverted_batches) > max(
        ledger_position.revert_count, len(live_release.manifest.reverted_batches)
    )
    needs_reset = _needs_reset(workspace, live_release)
    if (has_new_batch or has_new_revert) and not needs_reset:
        return workspace.run_step(
            "Evaluate the new triples", lambda: _evaluate_new_batches(state, live_release)
        )
    return ReleasedState(
        **vars(state),
        live_release=live_release,
        monitoring_status=get_monitoring_status(workspace, live_release),
        needs_reset=needs_reset,
    )


def read_state(workspace: Workspace) -> WorkspaceState:
    """Return a `ReleasedState` if a release is live, and otherwise a plain `WorkspaceState`."""
    if live_release := workspace.releases.get_live():
        return read_released_state(workspace, live_release)
    return _read_base_state(workspace, None)
