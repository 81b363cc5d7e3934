"""Divergence checks that stop two clones of a workspace overwriting each other's batches."""

import re
import shlex
from collections.abc import Collection, Iterator

from kgcover.common.files import list_matching_paths, write_parquet
from kgcover.data.batches import (
    BATCH_FILE_PATTERN,
    DECISION_FILE_PATTERN,
    DEFAULT_SOURCE,
    TRIPLE_COLUMNS,
    ChangeType,
)
from kgcover.errors import InputError, KgcoverError
from kgcover.workspace.dvc import (
    get_pointer_name,
    parse_pointer_version,
    read_directory_listing,
    read_directory_version,
)
from kgcover.workspace.git import run_git, try_run_git
from kgcover.workspace.paths import TRACKED_DIRECTORIES, Workspace

UPSTREAM = "@{upstream}"


def _read_versions_at_revision(workspace: Workspace, revision: str) -> dict[str, str | None]:
    """Return the DVC version of each tracked directory at the git `revision`."""
    pointer_texts = {
        name: try_run_git(workspace.root, "show", f"{revision}:./{get_pointer_name(name)}")
        for name in TRACKED_DIRECTORIES
    }
    return {name: parse_pointer_version(text or "") for name, text in pointer_texts.items()}


def _find_last_batch(file_names: Collection[str]) -> int:
    """Return the last batch number in the batch files among `file_names`, or 0 if there is none."""
    batch_file_names = filter(re.compile(BATCH_FILE_PATTERN).fullmatch, file_names)
    return max(
        (int(name.removesuffix(".csv").split("-")[2]) for name in batch_file_names), default=0
    )


def _export_unpushed_triples(workspace: Workspace, last_base_batch: int) -> Iterator[str]:
    """Write the batches after `last_base_batch` to .kgcover/unpushed; yield their add commands."""
    batches = workspace.batches
    rows = batches.read_latest_adds(batches.get_last_batch(), last_base_batch)
    if rows.is_empty():
        return
    rows = rows.filter(~rows["batch"].is_in(batches.read_reverted()))
    origins = batches.read_origins()
    sources = batches.read_sources()
    rows_by_add = rows.partition_by("add", "retract", as_dict=True)
    for (add_number, change_type), add_rows in rows_by_add.items():
        file_name = f"{ChangeType(change_type).name.lower()}-{add_number}.parquet"
        path = workspace.scratch_directory / "unpushed" / file_name
        time_columns = [name for name in ("date", "step") if add_rows[name].count()]
        write_parquet(path, add_rows.select(*TRIPLE_COLUMNS, *time_columns))
        options = ["--spaces keep --yes"]
        if change_type != ChangeType.ADD:
            options.append("--retract")
        if "step" in time_columns:
            options.append("--date-format steps")
        if add_number in origins:
            options.append(f"--{origins[add_number]}")
        if change_type != ChangeType.RETRACT:
            options.append(f"--source {sources.get(add_number, DEFAULT_SOURCE)}")
        yield f"kgcover add {' '.join(options)} {shlex.quote(str(path))}"


def _export_unpushed_changes(workspace: Workspace, base_data_version: str | None) -> Iterator[str]:
    """Yield the commands that apply this clone's changes since `base_data_version` to another."""
    base_files: Collection[str] = ()
    if base_data_version:
        base_files = read_directory_listing(workspace, base_data_version) or ()
    # Compare batch numbers, not file names: a locally compacted file may include shared batches.
    last_base_batch = _find_last_batch(base_files)
    yield from _export_unpushed_triples(workspace, last_base_batch)
    for path in workspace.batches.list_node_files():
        if path.name not in base_files:
            options = "--spaces keep --yes --columns id=id,name=name,type=type"
            yield f"kgcover names {options} {shlex.quote(str(path))}"
    for path in list_matching_paths(workspace.batches.directory, DECISION_FILE_PATTERN):
        if path.name not in base_files:
            options = "--spaces keep --yes --only 'verdict=accepted|rejected|undone'"
            yield f"kgcover review {options} {shlex.quote(str(path))}"
    reverted_base_batches = [
        str(number) for number in workspace.batches.read_reverted() if number <= last_base_batch
    ]
    if reverted_base_batches:
        yield f"kgcover revert {' '.join(reverted_base_batches)}"


def require_up_to_date(workspace: Workspace) -> None:
    """Raise if the upstream branch has batches or releases that this clone lacks.

    Raises:
        InputError: This clone is only behind, so a pull suffices.
        KgcoverError: The clones have diverged. The message lists the commands that merge them.
    """
    root = workspace.root
    if not (workspace.is_versioned and try_run_git(root, "rev-parse", UPSTREAM)):
        return
    if workspace.read_settings().history.push:
        try_run_git(root, "fetch")
    merge_base = (try_run_git(root, "merge-base", "HEAD", UPSTREAM) or "HEAD").strip()
    base_versions = _read_versions_at_revision(workspace, merge_base)
    if base_versions == _read_versions_at_revision(workspace, UPSTREAM):
        return
    local_versions = {name: read_directory_version(workspace, name) for name in TRACKED_DIRECTORIES}
    if base_versions == local_versions:
        raise InputError(
            "Another clone has pushed newer changes. "
            "Run `git pull` and `dvc pull --allow-missing`, then try again."
        )
    url = run_git(root, "ls-remote", "--get-url").strip()
    clone_directory = shlex.quote(f"{root}-merged")
    commands = [
        f"git clone {shlex.quote(url)} {clone_directory}",
        f"cd {clone_directory}",
        "dvc pull --allow-missing",
    ]
    raise KgcoverError(
        "This clone has diverged from another clone, which pushed first. Nothing is lost. "
        "To merge both sets of changes, run these commands and continue in the new directory:\n  "
        + "\n  ".join([*commands, *_export_unpushed_changes(workspace, base_versions["data"])])
    )
