from pathlib import Path

import pytest
from graphs import compute_file_checksums

from kgcover.common.files import read_yaml
from kgcover.settings import ScoreSettings, Settings

ROOT = Path(__file__).parents[1]


def test_settings_template_lists_every_default():
    assert read_yaml(ROOT / "configs/settings.yaml") == Settings().model_dump()


def test_every_score_setting_is_a_param_of_some_stage():
    text = (ROOT / "dvc.yaml").read_text()
    # The settings of an earlier version lack `text`, so `encode` takes the whole section.
    assert [name for name in ScoreSettings.model_fields if f"score.{name}" not in text] == ["text"]
    assert "settings.yaml: [score]" in text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("calibrate: {taget: 0.9}", "calibrate.taget is not a setting. Did you mean 'target'"),
        ("calibrate: {target: 1}", "calibrate.target: Input should be less than 1, got 1"),
        ("calibrate: {targets: {treats: 0}}", "calibrate.targets.treats"),
        ("calibrate:\n  target: 0,9", "calibrate.target"),
        ("train: {seed: 1, seed: 2}", "duplicate key"),
        ("train: [", "cannot be read as YAML"),
    ],
)
def test_invalid_setting_is_reported_by_key_and_changes_no_file(
    released_workspace, run_cli, text, message
):
    released_workspace.settings_path.write_text(text)
    initial_checksums = compute_file_checksums(released_workspace.root)
    assert message in run_cli("run", "-w", released_workspace, status=2)
    assert compute_file_checksums(released_workspace.root) == initial_checksums


def test_settings_file_may_have_a_bom_and_crlf_line_endings(write_file):
    path = write_file(
        "\ufefftrain:\r\n  model: RotatE\r\n\r\n  learning_rate: 1e-3\r\n", "settings.yaml"
    )
    assert Settings.from_yaml(path) == Settings().copy_with_overrides(
        {"train.model": "rotate", "train.learning_rate": 0.001}
    )
