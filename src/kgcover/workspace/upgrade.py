"""Upgrading the template files that `init` copied into a workspace, preserving user edits."""

import hashlib
import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal, NamedTuple

from kgcover.common.files import find_unused_path, read_optional_json, write_json, write_text
from kgcover.common.records import Record, stored_as
from kgcover.workspace.dvc import IGNORE_FILE, PIPELINE_FILE, update_ignore_file
from kgcover.workspace.git import commit_paths, try_run_git
from kgcover.workspace.paths import Workspace

logger = logging.getLogger(__name__)

# Maps each copied file to its git blob id as shipped, so that git can supply the merge base.
TEMPLATE_VERSIONS_FILE = "configs/generated.json"
# Versions 0.1.0 and 0.2.0 did not write that file, and both shipped these blobs.
LEGACY_TEMPLATE_BLOB_IDS = {
    "dvc.yaml": "4603c8039be2d5952852995754af5844b244b477",
    "flows/__init__.py": "820f14700133bfa5f8ea05dd5635b405d8ecff55",
    "flows/deployments.py": "c679d013082660dd2ab496e2e1c078f74e45ca18",
    "flows/jobs.py": "a3a04621d61b94c320fbd936824b51d086fd647e",
    "flows/serve.py": "60dfd2b3722a146ee3b3a513cbcd20b5d8b13a7a",
    "flows/signals.py": "c73f2d821dab8c006266d72293902ef1e5a48389",
    "flows/sweeps.py": "b6c7b18db45b8c1a2401a4a168f8662d890ceda8",
    "prefect.yaml": "01c115917da56a119a1e4ef360faaa9f764bf23f",
}


class FileUpgrade(Record):
    """The upgrade of one file.

    If the user's edits cannot be merged, the file is replaced or removed, and the edited version is
    moved to `backup_path`.
    """

    file: str
    change: Literal["renewed", "removed", "merged"]
    backup_path: Annotated[str | None, stored_as("kept_as")] = None

    @property
    def has_user_edits(self) -> bool:
        return self.change == "merged" or self.backup_path is not None


class UpgradeResult(Record):
    """The files that were upgraded, or that would be in a dry run."""

    files: list[FileUpgrade]
    dry_run: bool


class PlannedUpgrade(NamedTuple):
    """A file's upgrade and its new content, which is None if the file is removed."""

    upgrade: FileUpgrade
    new_text: str | None


def get_template_directory() -> Path:
    """Return the template directory inside the wheel, or the repository root in a checkout."""
    package_directory = Path(__file__).parents[1]
    if (package_directory / "template").is_dir():
        return package_directory / "template"
    return package_directory.parents[1]


def _read_optional_text(path: Path) -> str | None:
    return path.read_text(encoding="utf-8", errors="replace") if path.exists() else None


def _compute_blob_id(text: str | None) -> str | None:
    """Return the id that `git hash-object` gives `text`, or None for None."""
    if text is None:
        return None
    content = text.encode()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()


def compute_template_blob_ids() -> dict[str, str | None]:
    """Return the git blob id of each upgradable template file, by relative path."""
    flow_files = (
        f"flows/{path.name}" for path in sorted(get_template_directory().glob("flows/*.py"))
    )
    return {
        name: _compute_blob_id(_read_optional_text(get_template_directory() / name))
        for name in ("dvc.yaml", "prefect.yaml", *flow_files)
    }


def _merge_user_edits(root: Path, name: str, base_blob_id: str | None) -> str | None:
    """Three-way merge the user's edits to `name` into the new template file.

    Return None on a conflict, or if the merge base or the template file is unavailable.
    """
    base_text = try_run_git(root, "cat-file", "blob", base_blob_id) if base_blob_id else None
    if base_text is None or not (get_template_directory() / name).exists():
        return None
    with TemporaryDirectory() as directory:
        Path(directory, "base").write_text(base_text, encoding="utf-8")
        merge_inputs = (root / name, Path(directory, "base"), get_template_directory() / name)
        return try_run_git(root, "merge-file", "--stdout", *map(str, merge_inputs))


def _plan_file_upgrade(root: Path, name: str, recorded_id: str | None) -> PlannedUpgrade | None:
    """Return the upgrade of the file `name`, shipped as blob `recorded_id`, or None if current."""
    new_text = _read_optional_text(get_template_directory() / name)
    workspace_id = _compute_blob_id(_read_optional_text(root / name))
    is_pipeline_missing = name == PIPELINE_FILE and workspace_id is None
    if _compute_blob_id(new_text) in (recorded_id, workspace_id) and not is_pipeline_missing:
        return None
    backup_path = None
    has_user_edits = workspace_id not in (None, recorded_id)
    if has_user_edits:
        if merged_text := _merge_user_edits(root, name, recorded_id):
            return PlannedUpgrade(FileUpgrade(file=name, change="merged"), merged_text)
        backup_path = find_unused_path(root / f"{name}.yours").relative_to(root).as_posix()
    upgrade = FileUpgrade(
        file=name, change="removed" if new_text is None else "renewed", backup_path=backup_path
    )
    return PlannedUpgrade(upgrade, new_text)


def _plan_upgrades(root: Path) -> list[PlannedUpgrade]:
    """Return the upgrade of each outdated file."""
    recorded_ids = (
        read_optional_json(dict[str, str], root / TEMPLATE_VERSIONS_FILE)
        or LEGACY_TEMPLATE_BLOB_IDS
    )
    names = sorted({*recorded_ids, *compute_template_blob_ids()})
    plans = (_plan_file_upgrade(root, name, recorded_ids.get(name)) for name in names)
    return [plan for plan in plans if plan]


def _apply_upgrades(workspace: Workspace, plans: list[PlannedUpgrade], is_complete: bool) -> None:
    """Apply `plans`, and commit the changed files if the settings specify it.

    `is_complete` means that no outdated file remains, so the template versions are recorded too.
    """
    root = workspace.root
    changed_paths = []
    if workspace.is_versioned and update_ignore_file(root):
        changed_paths.append(IGNORE_FILE)
    for upgrade, new_text in plans:
        path = root / upgrade.file
        if upgrade.backup_path:
            path.rename(root / upgrade.backup_path)
        if new_text is None:
            path.unlink(missing_ok=True)
        else:
            write_text(path, new_text)
            # Store the shipped file in git, as the merge base of the next upgrade.
            try_run_git(root, "hash-object", "-w", str(get_template_directory() / upgrade.file))
        changed_paths.append(upgrade.file)
    template_ids = compute_template_blob_ids()
    if is_complete and read_optional_json(dict, root / TEMPLATE_VERSIONS_FILE) != template_ids:
        write_json(root / TEMPLATE_VERSIONS_FILE, template_ids)
        changed_paths.append(TEMPLATE_VERSIONS_FILE)
    if changed_paths and workspace.is_versioned and workspace.read_settings().history.commit:
        commit_paths(root, changed_paths, "kgcover: upgraded")


def upgrade_workspace(workspace: Workspace, dry_run: bool = False) -> UpgradeResult:
    """Upgrade dvc.yaml, prefect.yaml and flows/ to this version of kgcover, merging user edits."""
    if workspace.root == get_template_directory():
        return UpgradeResult(files=[], dry_run=dry_run)
    with workspace.acquire_lock():
        plans = _plan_upgrades(workspace.root)
        if not dry_run:
            _apply_upgrades(workspace, plans, is_complete=True)
    return UpgradeResult(files=[plan.upgrade for plan in plans], dry_run=dry_run)


def upgrade_if_unedited(workspace: Workspace) -> list[str]:
    """Upgrade the template files unless the user edited an outdated one; return those edited.

    If there are any, only an unedited dvc.yaml is upgraded; the rest requires `kgcover upgrade`.
    """
    outdated_files = upgrade_workspace(workspace, dry_run=True).files
    edited_files = [upgrade.file for upgrade in outdated_files if upgrade.has_user_edits]
    if not edited_files:
        upgrade_workspace(workspace)
        return []
    logger.info(
        f"These edited files are from an earlier kgcover version: {', '.join(edited_files)}. "
        "Run `kgcover upgrade`."
    )
    # The stages do not depend on the flows, and an outdated dvc.yaml cannot build a release.
    pipeline_plans = [
        plan
        for plan in _plan_upgrades(workspace.root)
        if plan.upgrade.file == PIPELINE_FILE and not plan.upgrade.has_user_edits
    ]
    _apply_upgrades(workspace, pipeline_plans, is_complete=False)
    return edited_files
