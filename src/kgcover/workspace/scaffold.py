"""Creating a workspace from the template files that ship with kgcover."""

import os
import shutil
from pathlib import Path

from ruamel.yaml import YAML

from kgcover.common.files import write_atomically, write_json
from kgcover.data.splitting.cutoffs import Cutoffs
from kgcover.errors import InputError
from kgcover.settings import SettingOverrides, apply_overrides
from kgcover.workspace.dvc import IGNORE_FILE, create_repository
from kgcover.workspace.git import commit_paths, run_git
from kgcover.workspace.paths import TRACKED_DIRECTORIES, Workspace
from kgcover.workspace.upgrade import (
    TEMPLATE_VERSIONS_FILE,
    compute_template_blob_ids,
    get_template_directory,
)

TEMPLATE_PATHS = ("dvc.yaml", "prefect.yaml", "configs", "flows")
GITIGNORE_PATTERNS = (
    "/data",
    "/releases",
    "/ledger",
    "/candidate",
    "/reports",
    "/inbox",
    "/.kgcover",
    "__pycache__",
)


def update_settings(workspace: Workspace, overrides: SettingOverrides) -> None:
    """Apply `overrides`, such as {"calibrate.target": 0.95}, to the settings file.

    The new settings are validated first, and the file's comments are preserved.
    """
    yaml = YAML()
    workspace.read_settings().copy_with_overrides(overrides)
    values = apply_overrides(yaml.load(workspace.settings_path) or {}, overrides)
    with write_atomically(workspace.settings_path) as temporary_path:
        yaml.dump(values, temporary_path)


def _copy_template(root: Path) -> None:
    root.mkdir(parents=True, exist_ok=True)
    for name in TEMPLATE_PATHS:
        source = get_template_directory() / name
        if source.is_dir():
            shutil.copytree(source, root / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copyfile(source, root / name)
    write_json(root / TEMPLATE_VERSIONS_FILE, compute_template_blob_ids())


def _init_version_control(root: Path) -> None:
    """Create the git and DVC repositories in `root`, and commit the template files."""
    run_git(root, "init")
    create_repository(root)
    with (root / ".gitignore").open("a", encoding="utf-8") as file:
        if file.tell():
            # The existing content may lack a final newline.
            file.write("\n")
        file.writelines(f"{pattern}\n" for pattern in GITIGNORE_PATTERNS)
    paths = [*TEMPLATE_PATHS, ".dvc", ".gitignore", IGNORE_FILE]
    commit_paths(root, paths, "Create a kgcover workspace")


def init(folder: str | os.PathLike[str], versioned: bool = True) -> Workspace:
    """Create a workspace in the directory `folder`, without overwriting any existing file.

    If `versioned` is true, the workspace gets its own git and DVC repository.
    """
    root = Path(folder).resolve()
    if root.is_file():
        raise InputError(f"{root} is a file, not a directory.")
    reserved_names = (*TEMPLATE_PATHS, *TRACKED_DIRECTORIES, "candidate", "reports", ".dvc")
    if existing_names := [name for name in reserved_names if (root / name).exists()]:
        raise InputError(
            f"{root} already has {', '.join(existing_names)}, which a workspace needs. "
            "Choose another directory."
        )
    _copy_template(root)
    workspace = Workspace(root)
    Cutoffs().write_yaml(workspace.cutoffs_path)
    (root / workspace.read_settings().schedule.inbox).mkdir(exist_ok=True)
    if versioned:
        _init_version_control(root)
    return workspace
