"""The equivalent of `dvc repro` for unversioned workspaces, such as those of replays and sweeps.

It selects stages by DVC's rule: a stage runs if its command, a dependency, a param or an output
differs from what was recorded when it last ran. There is no cache, so a stage that DVC would
restore from its cache runs again. Stages run in the order of dvc.yaml.
"""

import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from kgcover.common.files import (
    compute_checksum,
    compute_fingerprint,
    read_optional_json,
    read_yaml,
    write_text,
)
from kgcover.workspace.dvc import StageDefinition, is_ignored, read_stage_definitions
from kgcover.workspace.paths import Workspace

# The counterpart of dvc.lock, in the scratch directory.
STATES_FILE = "stages.json"
# The earlier format of STATES_FILE: one fingerprint of each stage's inputs.
LEGACY_FINGERPRINTS_FILE = "built.json"

# The hash of each file or directory by relative path, or None if it is missing.
PathHashes = dict[str, str | None]


@dataclass
class StageState:
    """The values that decide whether a stage is up to date. `params` is keyed by `FILE:KEY`."""

    command: str | list[str]
    dependencies: PathHashes
    params: dict[str, Any]
    outputs: PathHashes

    @property
    def has_missing_path(self) -> bool:
        return None in (*self.dependencies.values(), *self.outputs.values())


def _hash_path(root: Path, relative_path: str) -> str | None:
    """Return the MD5 of a file, a fingerprint of a directory's files, or None if it is missing."""
    path = root / relative_path
    if not path.is_dir():
        return compute_checksum(path, "md5") if path.exists() else None
    children = (f"{relative_path}/{child.name}" for child in path.iterdir())
    return compute_fingerprint(
        {child: _hash_path(root, child) for child in children if not is_ignored(child)}
    )


def _hash_paths(root: Path, relative_paths: list[str]) -> PathHashes:
    return {relative_path: _hash_path(root, relative_path) for relative_path in relative_paths}


def _get_param(values: Any, dotted_key: str) -> Any:
    """Return the value at `dotted_key`, or None if the file omits it."""
    for key in dotted_key.split("."):
        values = values.get(key) if isinstance(values, dict) else None
    return values


def _compute_state(
    root: Path, stage: StageDefinition, params_by_file: Mapping[str, Any]
) -> StageState:
    params = {
        f"{path}:{key}": _get_param(params_by_file[path], key)
        for path, keys in stage.param_keys.items()
        for key in keys
    }
    return StageState(
        command=stage.command,
        dependencies=_hash_paths(root, stage.dependencies),
        params=to_jsonable_python(params),
        outputs=_hash_paths(root, stage.outputs),
    )


def _is_outdated(stage: StageDefinition, current: StageState, recorded: StageState | None) -> bool:
    """Return whether DVC would select `stage`. Removing an entry from dvc.yaml is not a change."""
    if stage.is_frozen:
        return False
    if stage.is_always_changed or recorded is None or current.has_missing_path:
        return True
    return not (
        current.command == recorded.command
        and current.dependencies.items() <= recorded.dependencies.items()
        and current.params.items() <= recorded.params.items()
        and current.outputs.items() <= recorded.outputs.items()
    )


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _write_states(path: Path, states: Mapping[str, StageState]) -> None:
    # A param may be infinite, which `write_json` rejects.
    write_text(path, json.dumps(to_jsonable_python(states), indent=1))


def _compute_legacy_fingerprint(workspace: Workspace, stage: StageDefinition) -> str:
    """Return the fingerprint of a stage's dependencies and of its params' whole sections."""

    def hash_tree(path: Path) -> Any:
        if path.is_dir():
            return [hash_tree(child) for child in sorted(path.iterdir())]
        return compute_checksum(path, "md5")

    sections_by_file = {
        workspace.settings_path: workspace.read_settings().model_dump(),
        workspace.cutoffs_path: workspace.read_cutoffs().model_dump(),
    }
    inputs = [hash_tree(workspace.root / path) for path in stage.dependencies]
    for path, keys in stage.param_keys.items():
        inputs += [sections_by_file[workspace.root / path][key.split(".")[0]] for key in keys]
    return compute_fingerprint(inputs)


def _migrate_legacy_fingerprints(
    workspace: Workspace, stages: list[StageDefinition], params_by_file: Mapping[str, Any]
) -> None:
    """Convert built.json, so that the stages that it shows to be up to date do not run again."""
    legacy_path = workspace.scratch_directory / LEGACY_FINGERPRINTS_FILE
    if not (fingerprints := read_optional_json(dict, legacy_path)):
        return
    states = {}
    for stage in stages:
        state = _compute_state(workspace.root, stage, params_by_file)
        if state.has_missing_path:
            continue
        if fingerprints.get(stage.name) == _compute_legacy_fingerprint(workspace, stage):
            states[stage.name] = state
    _write_states(workspace.scratch_directory / STATES_FILE, states)
    legacy_path.unlink()


def reproduce_stages(workspace: Workspace, run_stage: Callable[[str], None]) -> dict[str, str]:
    """Call `run_stage` with each outdated stage's name, and return output hashes by file name.

    A stage that the user added to dvc.yaml is skipped, and its outputs are left in place.
    """
    from kgcover.pipeline.stages import STAGES

    root = workspace.root
    stages = [stage for stage in read_stage_definitions(root) if stage.name in STAGES]
    params_paths = {path for stage in stages for path in stage.param_keys}
    params_by_file = {path: read_yaml(root / path) for path in params_paths}
    _migrate_legacy_fingerprints(workspace, stages, params_by_file)
    states_path = workspace.scratch_directory / STATES_FILE
    states = read_optional_json(dict[str, StageState], states_path) or {}
    output_hashes: PathHashes = {}
    for stage in stages:
        state = _compute_state(root, stage, params_by_file)
        if _is_outdated(stage, state, states.get(stage.name)):
            for output in stage.outputs:
                _remove_path(root / output)
            run_stage(stage.name)
            state.outputs = _hash_paths(root, stage.outputs)
            states[stage.name] = state
            _write_states(states_path, states)
        output_hashes |= state.outputs
    return {Path(path).name: md5 for path, md5 in output_hashes.items() if md5}
