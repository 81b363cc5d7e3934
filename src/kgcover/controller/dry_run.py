"""Validate and preview a plan without changing the workspace."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from kgcover.common.files import read_required_json
from kgcover.controller.plans import Plan
from kgcover.controller.state import ReleasedState, WorkspaceState
from kgcover.data.splitting.cutoffs import Cutoffs
from kgcover.registry.comparison import GuaranteeDifference, diff_guarantees
from kgcover.registry.manifest import CoverageGuarantee

if TYPE_CHECKING:
    from kgcover.pipeline.stages import PrecomputedSplit


def _save_validated_split(state: WorkspaceState, cutoffs: Cutoffs, directory: Path) -> None:
    from kgcover.pipeline.splitting import make_split
    from kgcover.pipeline.stages import validate_target_predicates

    nodes = state.workspace.batches.read_nodes()
    split = make_split(state.get_splitter(cutoffs), nodes, state.settings)
    validate_target_predicates(state.settings, split.trained_predicates)
    state.clear_caches()
    split.save(directory)


@contextmanager
def precompute_split(state: WorkspaceState, plan: Plan) -> Iterator[PrecomputedSplit | None]:
    """Yield the split that `plan` builds from, or None if it builds nothing.

    This raises early the errors that a pipeline stage would raise: too few triples, and settings
    that do not match the triples.
    """
    if not plan.cutoffs:
        yield None
        return
    from kgcover.pipeline.stages import PrecomputedSplit

    # A fixed path, so that the next operation removes what a killed one left.
    directory = state.workspace.scratch_directory / "split"
    shutil.rmtree(directory, ignore_errors=True)
    try:
        _save_validated_split(state, plan.cutoffs, directory)
        yield PrecomputedSplit(directory, state.settings, plan.cutoffs)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def preview_recalibration(
    state: ReleasedState, plan: Plan, split: PrecomputedSplit | None
) -> list[GuaranteeDifference]:
    """Return how the recalibration in `plan` would change the coverage guarantees.

    The stages run in a temporary directory and reuse the live model, so nothing is trained.
    """
    from kgcover.pipeline.stages import STAGES, StageContext

    if plan.action != "recalibrated" or not plan.cutoffs:
        return []
    with tempfile.TemporaryDirectory(dir=state.workspace.scratch_directory) as temporary_directory:
        context = StageContext(
            state.workspace,
            state.settings,
            plan.cutoffs,
            Path(temporary_directory),
            state.live_release.name,
            split,
        )
        for stage in ("split", "encode", "train", "tune", "score", "calibrate"):
            STAGES[stage](context)
        guarantees = read_required_json(list[CoverageGuarantee], context.get_path("groups.json"))
    return diff_guarantees(state.live_release.guarantees, guarantees)
