"""List batches, revert them, and change their origin or source."""

from collections.abc import Sequence

from kgcover.common.records import Record
from kgcover.controller.monitoring_status import get_monitoring_status
from kgcover.data.batches import BatchSummary, Origin
from kgcover.data.triple_log import TripleLog
from kgcover.errors import AmbiguousInputError, InputError
from kgcover.ingestion.triples import ORIGIN_BY_PROPOSED_FLAG, validate_source_case
from kgcover.settings import AddOptions
from kgcover.workspace.paths import Workspace
from kgcover.workspace.tracking import lock_for_writing, record_changes


class RevertResult(Record):
    """The result of `revert_batches`. `facts` counts the added and retracted rows it cancelled."""

    reverted: list[int]
    facts: int
    dry_run: bool


class MarkResult(Record):
    """The result of `mark_batches`."""

    marked: list[int]
    origin: Origin | None
    source: str | None
    dry_run: bool


def list_batches(workspace: Workspace) -> list[BatchSummary]:
    """Verify the data and list its batches. Selection-biased ones get the origin "proposed"."""
    # Computing the checksum raises an error if a batch file is corrupt.
    workspace.batches.compute_data_checksum()
    proposed_batches = []
    if live_release := workspace.releases.get_live():
        proposed_batches = get_monitoring_status(workspace, live_release).result.proposed_batches
    return [
        summary.model_copy(update={"origin": "proposed"})
        if summary.batch in proposed_batches
        else summary
        for summary in workspace.batches.summarize_batches()
    ]


def _validate_batch_numbers(workspace: Workspace, batches: Sequence[int]) -> None:
    if isinstance(batches, int):
        raise InputError(f"batches must be a list, such as [{batches}]; got {batches}.")
    for batch_number in batches:
        if not 1 <= batch_number <= workspace.batches.get_last_batch():
            raise InputError(f"There is no batch {batch_number}. `kgcover batches` lists them.")


def _record_batch_change(workspace: Workspace, message: str) -> None:
    """Update the stored monitoring result, and record the change in DVC and git.

    The warnings on answers come from the stored result, so it must not be stale.
    """
    if live_release := workspace.releases.get_live():
        get_monitoring_status(workspace, live_release).store()
    record_changes(workspace, message)


def revert_batches(
    workspace: Workspace, batches: Sequence[int], dry_run: bool = False
) -> RevertResult:
    """Exclude `batches` from the graph and from the ledger. Their files are not deleted."""
    with lock_for_writing(workspace, dry_run):
        _validate_batch_numbers(workspace, batches)
        summaries = [
            summary for summary in workspace.batches.summarize_batches() if not summary.reverted
        ]
        row_count = sum(
            summary.facts + summary.retracted for summary in summaries if summary.batch in batches
        )
        if not dry_run:
            workspace.batches.revert(list(batches))
            _record_batch_change(workspace, f"reverted batches {sorted(batches)}")
    return RevertResult(reverted=sorted(batches), facts=row_count, dry_run=dry_run)


def _check_source_change(workspace: Workspace, new_sources: dict[int, str]) -> None:
    """Raise `AmbiguousInputError` if `new_sources`, by batch number, would change the graph.

    A snapshot retracts only its own source's triples, so reassigning a batch can change its effect.
    """
    was_retracted = TripleLog.read(workspace.batches).build_snapshot().is_retracted
    reassigned_log = TripleLog.read(workspace.batches, source_overrides=new_sources)
    is_retracted = reassigned_log.build_snapshot().is_retracted
    if (was_retracted != is_retracted).any():
        raise AmbiguousInputError(
            f"Snapshots act on their own source only, so this would restore "
            f"{(was_retracted & ~is_retracted).sum():,} triples and retract "
            f"{(is_retracted & ~was_retracted).sum():,}.",
            {"To confirm": "--yes"},
        )


def mark_batches(
    workspace: Workspace,
    batches: Sequence[int],
    proposed: bool | None = None,
    dry_run: bool = False,
    source: str | None = None,
    confirm: bool = False,
) -> MarkResult:
    """Set the origin or the source of `batches`.

    Args:
        proposed: True if the triples came from kgcover's own answers, False if they were found
            independently, None to leave the origin unchanged.
        source: The new source of the batches.
        confirm: Change the source even if that restores or retracts triples.
    """
    if proposed is None and not source:
        raise InputError("Pass --proposed, --independent or --source.")
    AddOptions.from_values({"source": source}, "options")
    origin = ORIGIN_BY_PROPOSED_FLAG[proposed]
    with lock_for_writing(workspace, dry_run):
        _validate_batch_numbers(workspace, batches)
        validate_source_case(source, list(workspace.batches.read_sources().values()))
        if source and not confirm:
            _check_source_change(workspace, dict.fromkeys(batches, source))
        if not dry_run:
            if origin:
                workspace.batches.set_origin(list(batches), origin)
            if source:
                workspace.batches.set_source(list(batches), source)
            _record_batch_change(workspace, f"marked batches {sorted(batches)} {origin or source}")
    return MarkResult(marked=sorted(batches), origin=origin, source=source, dry_run=dry_run)
