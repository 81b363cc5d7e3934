"""One trial of a sweep: a candidate built with other settings in a temporary workspace."""

import shutil
import tempfile
from pathlib import Path

from kgcover.common.files import read_json
from kgcover.common.records import Record
from kgcover.conformal.calibration_scores import CalibrationScores
from kgcover.conformal.thresholds import Thresholds
from kgcover.models.text.sentence_encoder import resolve_encoder_directory
from kgcover.pipeline.runner import build_candidate
from kgcover.registry.manifest import ReleaseFile
from kgcover.settings import SettingOverrides
from kgcover.workspace.paths import Workspace
from kgcover.workspace.scaffold import init, update_settings


class SweepTrialResult(Record):
    """The best MRR during training and the mean set size, both on validation triples."""

    tuning_mrr: float | None
    tuning_mean_size: float | None


def _share_encoder(source_workspace: Workspace, trial_workspace: Workspace) -> None:
    """Let `trial_workspace` use the sentence encoder and encoded texts of `source_workspace`."""
    if not (encoder := trial_workspace.read_settings().score.encoder):
        return
    encoder_location = resolve_encoder_directory(encoder, source_workspace.root) or encoder
    update_settings(trial_workspace, {"score.text": str(encoder_location)})
    if source_workspace.encoded_texts_directory.exists():
        shutil.copytree(
            source_workspace.encoded_texts_directory, trial_workspace.encoded_texts_directory
        )


def evaluate_settings(root: str, overrides: SettingOverrides) -> SweepTrialResult:
    """Build a candidate from the workspace at `root` with `overrides`, and return its metrics.

    The metrics use validation triples, so selecting settings by them does not leak test triples.
    """
    source_workspace = Workspace(root)
    with tempfile.TemporaryDirectory() as directory:
        trial_workspace = init(Path(directory), versioned=False)
        shutil.copytree(
            source_workspace.root / "configs", trial_workspace.root / "configs", dirs_exist_ok=True
        )
        for name in ("data", "releases"):
            (trial_workspace.root / name).symlink_to(source_workspace.root / name)
        # The trial may itself run as a cluster task, so it must not block on subtasks there.
        update_settings(trial_workspace, {**overrides, "compute.cluster": None})
        _share_encoder(source_workspace, trial_workspace)
        build_candidate(trial_workspace)
        candidate_directory = trial_workspace.candidate_directory
        validation_scores = CalibrationScores.load(candidate_directory / "tuning.safetensors")
        thresholds = Thresholds.load(candidate_directory / ReleaseFile.THRESHOLDS)
        set_sizes = validation_scores.estimate_set_sizes(thresholds)
        training_curve = read_json(candidate_directory / "training_curve.json")
    return SweepTrialResult(
        tuning_mrr=max((point["tuning_mrr"] for point in training_curve), default=None),
        tuning_mean_size=float(set_sizes.mean()) if len(set_sizes) else None,
    )
