"""Build a release from cut-offs, run the gate, and make the release live."""

import logging
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kgcover.common.files import (
    compute_checksum,
    compute_code_version,
    compute_fingerprint,
    read_required_json,
)
from kgcover.common.records import get_utc_timestamp
from kgcover.controller.plans import OperationRequest, Plan
from kgcover.controller.state import ReleasedState, WorkspaceState
from kgcover.data.splitting.cutoffs import Cutoffs
from kgcover.errors import BusyError, KgcoverError
from kgcover.pipeline.runner import build_candidate
from kgcover.registry.gate_results import HeldCandidate
from kgcover.registry.manifest import (
    SCORE_FILES,
    Action,
    Baseline,
    CoverageGuarantee,
    DataDocsDirectory,
    InputChecksums,
    Manifest,
    ReleaseFile,
    SplitCounts,
    SuspectFile,
)
from kgcover.registry.store import Release, ReleaseStore
from kgcover.settings import ReleaseSettings
from kgcover.workspace.dvc import read_directory_version
from kgcover.workspace.paths import Workspace

if TYPE_CHECKING:
    from kgcover.lifecycle.gate import Candidate
    from kgcover.pipeline.stages import PrecomputedSplit

logger = logging.getLogger(__name__)

MODEL_REUSING_ACTIONS = ("recalibrated", "refreshed")


@dataclass(frozen=True)
class _Build:
    """A completed pipeline run, whose outputs are in candidate/.

    Attributes:
        action: The planned action, or a larger one if more of the release changed than planned.
        output_checksums: The expected MD5 of each output, by file name.
        has_live_score: Whether the score function is identical to the live release's.
    """

    action: Action
    cutoffs: Cutoffs
    settings: ReleaseSettings
    output_checksums: dict[str, str]
    has_live_score: bool


def _are_files_unchanged(state: ReleasedState, *release_files: ReleaseFile) -> bool:
    """Return whether `release_files` are identical in the candidate and in the live release."""
    return all(
        compute_checksum(state.workspace.candidate_directory / release_file)
        == state.live_release.checksums[release_file]
        for release_file in release_files
    )


def _run_pipeline(state: WorkspaceState, plan: Plan, split: PrecomputedSplit | None) -> _Build:
    """Write the cut-offs of `plan`, build the candidate, and determine what changed."""
    assert plan.cutoffs
    workspace = state.workspace
    settings = state.settings.to_release_settings()
    action = plan.action
    reused_release_name = ""
    if isinstance(state, ReleasedState) and action in MODEL_REUSING_ACTIONS:
        reused_release_name = state.live_release.name
    plan.cutoffs.write_yaml(workspace.cutoffs_path)
    output_checksums = workspace.run_step(
        "Build the candidate", lambda: build_candidate(workspace, reused_release_name, split)
    )
    if workspace.read_settings().to_release_settings() != settings:
        raise BusyError("The settings changed while the release was built. Run the command again.")
    has_live_score = False
    if isinstance(state, ReleasedState):
        has_live_score = _are_files_unchanged(state, *SCORE_FILES)
        # More can change than planned if an earlier kgcover version built the live release, or if
        # the user forced a stage to run.
        if action in MODEL_REUSING_ACTIONS and not has_live_score:
            has_live_model = _are_files_unchanged(state, ReleaseFile.MODEL)
            action = "recalibrated" if has_live_model else "retrained"
    return _Build(action, plan.cutoffs, settings, output_checksums, has_live_score)


def _copy_candidate_files(
    workspace: Workspace,
    staging_directory: Path,
    expected_md5: Mapping[str, str],
    link_source: Release | None,
) -> None:
    """Copy the candidate to `staging_directory`, verifying its files against `expected_md5`.

    A file that is identical in the release `link_source` is hard-linked instead of copied.
    """

    def link_or_copy(source: str | Path, destination: str | Path) -> None:
        name = Path(destination).relative_to(staging_directory).as_posix()
        if link_source and link_source.checksums.get(name) == compute_checksum(Path(source)):
            # Some file systems do not support hard links.
            with suppress(OSError):
                return Path(destination).hardlink_to(link_source.get_verified_path(name))
        shutil.copyfile(source, destination)

    for release_file in ReleaseFile:
        destination = staging_directory / release_file
        link_or_copy(workspace.candidate_directory / release_file, destination)
        if compute_checksum(destination, "md5") != expected_md5.get(release_file):
            raise KgcoverError(
                f"candidate/{release_file} does not match dvc.lock. Run the command again."
            )
    ignore_temporary_files = shutil.ignore_patterns(".*", "*~")
    for docs_directory in DataDocsDirectory:
        shutil.copytree(
            workspace.candidate_directory / docs_directory,
            staging_directory / docs_directory,
            ignore=ignore_temporary_files,
            copy_function=link_or_copy,
        )


def _smoke_test_release(release: Release) -> None:
    """Raise an error unless `release` loads from its own files and answers a query."""
    from kgcover.inference.loaded_release import LoadedRelease

    LoadedRelease(release).run_smoke_test()


def _get_baseline(state: WorkspaceState, build: _Build) -> Baseline:
    """Return the live baseline if model and settings are unchanged, or else the candidate's."""
    reuses_model = build.action in MODEL_REUSING_ACTIONS
    if isinstance(state, ReleasedState) and reuses_model and not state.has_new_settings:
        return state.live_release.manifest.baseline
    directory = state.workspace.candidate_directory
    counts = read_required_json(SplitCounts, directory / ReleaseFile.SPLIT_COUNTS)
    guarantees = read_required_json(list[CoverageGuarantee], directory / ReleaseFile.GUARANTEES)
    return Baseline(
        triple_count=counts.triple_count_at_training,
        unseen_fraction=counts.unseen_fraction,
        mean_sizes=[guarantee.mean_size for guarantee in guarantees],
    )


def _list_alarm_recalibrated_predicates(state: ReleasedState, build: _Build) -> list[str]:
    """Return the predicates whose current calibration window was set in response to an alarm.

    A predicate whose window is replaced without a new alarm has recovered, and is dropped.
    """
    if build.action not in MODEL_REUSING_ACTIONS:
        return []
    predicates = {
        predicate
        for predicate in state.live_release.manifest.recalibrated_predicates
        if state.cutoffs.windows.get(predicate) == build.cutoffs.windows.get(predicate)
    }
    if build.action == "recalibrated":
        predicates.update(state.monitoring_result.alarmed_predicates)
    return sorted(predicates)


def _collect_suspect_files(
    state: ReleasedState, request: OperationRequest, action: Action
) -> list[SuspectFile]:
    """Return the files that misses were attributed to and that the release is fitted to.

    A file stays listed until the user requests a release manually or its batches are reverted.
    Retraining drops the files that were inherited from the live release.
    """
    if request.command != "run" and not request.triggering_check:
        return []
    inherited = [] if action == "retrained" else state.live_release.manifest.suspect_files
    root_cause = state.monitoring_result.root_cause
    mean_set_size = state.live_release.metrics.size
    attributed_files = root_cause.culprit_files if root_cause and action != "refreshed" else []
    new_suspects = [
        SuspectFile(title=file.title, batches=file.batches, size_before=mean_set_size)
        for file in attributed_files
    ]
    return [
        file
        for file in (*inherited, *new_suspects)
        if not set(file.batches) <= set(state.reverted_batches)
    ]


def _build_manifest(
    state: WorkspaceState, request: OperationRequest, build: _Build, weak_model_warning: str | None
) -> Manifest:
    workspace = state.workspace
    inputs_path = workspace.candidate_directory / "inputs.json"
    output_checksums = [build.output_checksums[release_file] for release_file in ReleaseFile]
    manifest = Manifest(
        parent=None,
        created=get_utc_timestamp(),
        action=build.action,
        reason=build.cutoffs.reason,
        alarms=[],
        reverted_batches=state.reverted_batches,
        data_version=read_directory_version(workspace, "data"),
        code_version=compute_code_version(),
        input_checksums=read_required_json(InputChecksums, inputs_path),
        output_checksum=compute_fingerprint(output_checksums),
        settings=build.settings,
        cutoffs=build.cutoffs,
        baseline=_get_baseline(state, build),
        recalibrated_predicates=[],
        state_checksum=state.input_checksum if request.command == "run" else None,
        weak_model_warning=weak_model_warning,
        suspect_files=[],
    )
    if not isinstance(state, ReleasedState):
        return manifest
    return manifest.model_copy(
        update={
            "parent": state.live_release.name,
            "alarms": state.monitoring_result.alarmed_predicates,
            "recalibrated_predicates": _list_alarm_recalibrated_predicates(state, build),
            "suspect_files": _collect_suspect_files(state, request, build.action),
        }
    )


def _activate_release(store: ReleaseStore, staging_directory: Path, manifest: Manifest) -> Release:
    """Finalize `staging_directory` as a release, smoke-test it, and make it live.

    If that fails, the new release is removed.
    """
    live_pointer = store.read_live_pointer()
    # Write live.json first, so that a kill after the first release is finalized does not look
    # like a lost live.json.
    store.write_live_pointer(live_pointer)
    if releases := store.list_releases():
        newest_release = releases[-1]
        # Remove an identical release that a killed process finalized but never made live.
        was_never_live = newest_release.name not in (live_pointer.live, *live_pointer.rollbacks)
        if was_never_live and newest_release.manifest.output_checksum == manifest.output_checksum:
            store.remove_release(newest_release)
    release = store.finalize_release(staging_directory, manifest)
    try:
        _smoke_test_release(release)
        store.write_live_pointer(live_pointer.model_copy(update={"live": release.name}))
    finally:
        if store.get_live() != release:
            store.remove_release(release)
    return release


def _release_candidate(state: WorkspaceState, build: _Build, manifest: Manifest) -> Release:
    """Copy the candidate into the release store, and make it live."""
    workspace = state.workspace
    # Only a refreshed release shares files. The others get copies, so that one corrupt file still
    # leaves a release to roll back to.
    link_source = None
    if isinstance(state, ReleasedState) and build.action == "refreshed":
        link_source = state.live_release
    with workspace.releases.create_staging_directory() as staging_directory:
        _copy_candidate_files(workspace, staging_directory, build.output_checksums, link_source)
        return _activate_release(workspace.releases, staging_directory, manifest)


def _run_gate(state: ReleasedState, candidate: Candidate, build: _Build) -> HeldCandidate | None:
    """Return the record of a held candidate, or None if `candidate` passes the gate."""
    logger.info(f"Comparing the candidate with release {state.live_release.name}.")
    gate_result = candidate.compare_with(state.live_release)
    if not (gate_result and gate_result.failures):
        return None
    return HeldCandidate(
        created=get_utc_timestamp(),
        action=build.action,
        cutoffs=build.cutoffs,
        settings=candidate.settings,
        data_checksum=state.data_checksum,
        reverted_batches=state.reverted_batches,
        live_score_checksum=state.live_release.score_checksum,
        new_triple_count=state.monitoring_result.triple_count,
        gate_result=gate_result,
    )


def _clear_obsolete_hold(store: ReleaseStore, build: _Build) -> None:
    """Forget the held candidate if the release of `build` supersedes it."""
    held = store.read_held_candidate()
    # A hold with the same settings and training cut-offs can only have been caused by entity texts,
    # which have now been corrected.
    is_resolved = (
        held is not None
        and held.settings == build.settings
        and held.cutoffs.training == build.cutoffs.training
    )
    if is_resolved or not build.has_live_score:
        store.set_held_candidate(None)


def publish_release(
    state: WorkspaceState, request: OperationRequest, plan: Plan, split: PrecomputedSplit | None
) -> Release | None:
    """Build the candidate from the cut-offs of `plan`, run the gate, and make the candidate live.

    Return the new release, or None if the gate held the candidate.
    """
    workspace = state.workspace
    build = _run_pipeline(state, plan, split)
    if isinstance(state, ReleasedState) and build.has_live_score:
        weak_model_warning = state.live_release.manifest.weak_model_warning
    else:
        from kgcover.lifecycle.gate import Candidate

        candidate = Candidate(workspace.candidate_directory, build.settings)
        if isinstance(state, ReleasedState) and not plan.bypasses_gate:
            run_gate = partial(_run_gate, state, candidate, build)
            if held_candidate := workspace.run_step("Compare it with the live release", run_gate):
                workspace.releases.set_held_candidate(held_candidate)
                return None
        weak_model_warning = candidate.check_against_baseline()
    manifest = _build_manifest(state, request, build, weak_model_warning)
    release = workspace.run_step(
        "Check the candidate and make it live", lambda: _release_candidate(state, build, manifest)
    )
    _clear_obsolete_hold(workspace.releases, build)
    return release
