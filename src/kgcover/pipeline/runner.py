"""Builds the release candidate by running the stages of dvc.yaml."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from kgcover.common.files import read_optional_json
from kgcover.pipeline.delegation import (
    REPLY_PIPE_VARIABLE,
    REUSED_RELEASE_VARIABLE,
    StageReply,
    serve_stage_requests,
)
from kgcover.pipeline.in_process import reproduce_stages
from kgcover.registry.manifest import InputChecksums
from kgcover.workspace.cache import log_replaced_files
from kgcover.workspace.dvc import LOCK_FILE, read_locked_checksums, run_dvc
from kgcover.workspace.paths import Workspace
from kgcover.workspace.tracking import track_directories

if TYPE_CHECKING:
    from kgcover.pipeline.stages import PrecomputedSplit, StageContext


def is_candidate_current(workspace: Workspace) -> bool:
    """Return whether the candidate was split from the current data and cut-offs."""
    inputs = read_optional_json(InputChecksums, workspace.candidate_directory / "inputs.json")
    return inputs == workspace.fingerprint_inputs(workspace.read_cutoffs())


def _run_dvc_repro(context: StageContext, *options: str) -> None:
    """Run `dvc repro` with `options`, executing in this process the stages that need no torch."""
    from kgcover.pipeline.stages import STAGES, StageContext, needs_torch

    workspace = context.workspace

    def handle_request(stage_name: str) -> StageReply:
        # Reload the settings: DVC records the params as they are when each stage runs.
        current_context = StageContext.from_workspace(
            workspace, context.reused_release, context.precomputed_split
        )
        if stage_name not in STAGES or needs_torch(stage_name, current_context):
            return StageReply.DECLINED
        STAGES[stage_name](current_context)
        return StageReply.SUCCEEDED

    with TemporaryDirectory() as temporary_directory:
        pipe_path = Path(temporary_directory, "replies")
        with (
            serve_stage_requests(pipe_path, handle_request) as handle_line,
            log_replaced_files(workspace, [LOCK_FILE]),
        ):
            run_dvc(
                workspace.root,
                "repro",
                *options,
                lock_timeout=context.settings.compute.wait_seconds,
                extra_environment={
                    REUSED_RELEASE_VARIABLE: context.reused_release,
                    REPLY_PIPE_VARIABLE: str(pipe_path),
                },
                on_line=handle_line,
            )


def build_candidate(
    workspace: Workspace,
    reused_release: str = "",
    precomputed_split: PrecomputedSplit | None = None,
) -> dict[str, str]:
    """Bring the candidate up to date, and return the expected MD5 of each of its files.

    Args:
        workspace: The workspace whose candidate is built.
        reused_release: The name of the release whose model is copied, instead of retrained, if
            DVC's cache lacks it. Empty for none.
        precomputed_split: A split that the split stage copies, if its settings and cut-offs match.
    """
    from kgcover.pipeline.stages import STAGES, StageContext

    context = StageContext.from_workspace(workspace, reused_release, precomputed_split)
    if not workspace.is_versioned:
        return reproduce_stages(workspace, lambda stage_name: STAGES[stage_name](context))
    track_directories(workspace, ("data",))
    _run_dvc_repro(context)
    if not is_candidate_current(workspace):
        # DVC hashes deps after a stage ends, so it misses a change that was made while a user's
        # own `dvc repro` was running the split stage.
        _run_dvc_repro(context, "--force", "--single-item", "split")
        _run_dvc_repro(context)
    return read_locked_checksums(workspace)
