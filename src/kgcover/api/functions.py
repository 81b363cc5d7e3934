"""The functions that `kgcover` exports, each named after its command.

Every command and DVC stage imports this module, so each function imports its implementation when
it is called. Annotations are evaluated lazily, so `kgcover.Workspace` in one imports nothing.
"""

import operator
import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, Unpack

import kgcover
from kgcover.api.results import (
    AddNamesResult,
    AddResult,
    MarkResult,
    Miss,
    MonitorResult,
    OperationResult,
    PruneResult,
    RecalibrationResult,
    ReportResult,
    RevertResult,
    ReviewResult,
    UpgradeResult,
    WorkspaceStatus,
)
from kgcover.errors import InputError
from kgcover.inference.responses import Proposal
from kgcover.table_arguments import ReadKeywords, Table, expand_read_keywords

# A `Workspace`, which is itself path-like, or the path of its directory.
type WorkspaceOrPath = str | os.PathLike[str]


def _open_workspace(workspace: WorkspaceOrPath) -> kgcover.Workspace:
    from kgcover.workspace.paths import Workspace

    return workspace if isinstance(workspace, Workspace) else Workspace(workspace)


def _to_integer(parameter: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InputError(f"{parameter} must be an integer, got {value!r}.") from None


def _to_batch_numbers(batches: Any) -> list[int]:
    if isinstance(batches, str) or not isinstance(batches, Iterable):
        raise InputError(f"batches must be a list of integers, got {batches!r}.")
    return [_to_integer("Each item of batches", batch) for batch in batches]


def _to_json_value(result: object) -> Any:
    from kgcover.common.records import to_json_value

    return to_json_value(result)


def init(folder: str | os.PathLike[str], versioned: bool = True) -> kgcover.Workspace:
    """Create a workspace, without overwriting any existing file.

    Args:
        folder: The directory of the workspace. It is created if necessary.
        versioned: Whether the workspace gets its own git and DVC repository.

    Returns:
        The new `Workspace`.

    Example:
        workspace = kgcover.init("mygraph")
    """
    from kgcover.workspace import scaffold

    return scaffold.init(folder, versioned)


@expand_read_keywords
def add(
    workspace: WorkspaceOrPath,
    *tables: Table,
    source: str | None = None,
    retract: bool = False,
    snapshot: bool = False,
    proposed: bool | None = None,
    similar: Literal["same", "distinct"] | None = None,
    confirm: bool = False,
    dry_run: bool = False,
    **read_options: Unpack[ReadKeywords],
) -> AddResult:
    """Add triples as one batch, or as one batch for each date. The next `run` releases them.

    Args:
        workspace: A `Workspace` or its path.
        tables: Files, data frames or lists of (head, predicate, tail).
        source: The name of the data source. A snapshot affects only its own source.
        retract: Remove these triples from the graph instead.
        snapshot: Treat the tables as the complete source, and retract the triples that they lack.
        proposed: True if the triples came from kgcover's own answers, so that they never calibrate
            or evaluate; False if they were found independently; None to detect it.
        similar: How to treat labels that differ from known ones only in case or a prefix.
        confirm: Proceed despite input warnings or a large retraction, like `--yes`.
        dry_run: Report what would change, and change nothing.
        **read_options: See `ReadKeywords`.

    Returns:
        An `AddResult`, with counts such as "added", "already_known" and "retracted", and the
        numbers of the new "batches".

    Raises:
        InputError: If the input is invalid or ambiguous. Nothing is changed.

    Example:
        kgcover.add("mygraph", [("aspirin", "treats", "pain")], source="lab")["added"]
    """
    from kgcover.ingestion.triples import add_triples

    result = add_triples(
        _open_workspace(workspace),
        *tables,
        source=source,
        retract=retract,
        snapshot=snapshot,
        proposed=proposed,
        similar=similar,
        confirm=confirm,
        dry_run=dry_run,
        **read_options,
    )
    return _to_json_value(result)


@expand_read_keywords
def add_names(
    workspace: WorkspaceOrPath,
    *tables: Table,
    similar: Literal["same", "distinct"] | None = None,
    confirm: bool = False,
    dry_run: bool = False,
    **read_options: Unpack[ReadKeywords],
) -> AddNamesResult:
    """Add the names, types, descriptions and synonyms of entities and predicates.

    Args:
        workspace: A `Workspace` or its path.
        tables: Node tables (files, data frames or lists) or RDF files.
        similar: How to treat ids that differ from known labels only in case or a prefix.
        confirm: Proceed despite input warnings, like `--yes`.
        dry_run: Report what would change, and change nothing.
        **read_options: See `ReadKeywords`.

    Returns:
        An `AddNamesResult`, with counts such as "named" and "not_in_graph".

    Raises:
        InputError: If the input is invalid or ambiguous. Nothing is changed.

    Example:
        kgcover.add_names("mygraph", [{"id": "DB00945", "name": "Aspirin", "type": "Drug"}])
    """
    from kgcover.ingestion import nodes

    result = nodes.add_names(
        _open_workspace(workspace),
        *tables,
        similar=similar,
        confirm=confirm,
        dry_run=dry_run,
        **read_options,
    )
    return _to_json_value(result)


@expand_read_keywords
def review(
    workspace: WorkspaceOrPath,
    file: Table,
    dry_run: bool = False,
    *,
    source: str = "review",
    similar: Literal["same", "distinct"] | None = None,
    confirm: bool = False,
    **read_options: Unpack[ReadKeywords],
) -> ReviewResult:
    """Store review decisions. Accepted triples are added, and rejected ones are not proposed again.

    Args:
        workspace: A `Workspace` or its path.
        file: A file, data frame or list of (head, predicate, tail, verdict), where the verdict is
            "accepted", "rejected" or "undone".
        dry_run: Report what would change, and change nothing.
        source: The source under which accepted triples are added.
        similar: How to treat labels that differ from known ones only in case or a prefix.
        confirm: Proceed despite input warnings, like `--yes`.
        **read_options: See `ReadKeywords`.

    Returns:
        A `ReviewResult`, with the counts "accepted", "rejected" and "undone".

    Raises:
        InputError: If the input is invalid or ambiguous. Nothing is changed.

    Example:
        kgcover.review("mygraph", [("aspirin", "treats", "fever", "accepted")])
    """
    from kgcover.ingestion.review import review_triples

    result = review_triples(
        _open_workspace(workspace),
        file,
        dry_run,
        source=source,
        similar=similar,
        confirm=confirm,
        **read_options,
    )
    return _to_json_value(result)


def mark(
    workspace: WorkspaceOrPath,
    batches: Sequence[int],
    proposed: bool | None = None,
    dry_run: bool = False,
    source: str | None = None,
    confirm: bool = False,
) -> MarkResult:
    """Set the origin or the source of batches.

    Args:
        workspace: A `Workspace` or its path.
        batches: The batch numbers.
        proposed: True if the triples came from kgcover's own answers, False if they were found
            independently, None to leave the origin unchanged.
        dry_run: Report what would change, and change nothing.
        source: The new source of the batches.
        confirm: Change the source even if that restores or retracts triples.

    Returns:
        A `MarkResult`, with the "marked" batches and their new "origin" and "source".

    Example:
        kgcover.mark("mygraph", [2, 3], proposed=True)
    """
    from kgcover.controller.batch_labels import mark_batches

    result = mark_batches(
        _open_workspace(workspace), _to_batch_numbers(batches), proposed, dry_run, source, confirm
    )
    return _to_json_value(result)


def revert(
    workspace: WorkspaceOrPath, batches: Sequence[int], dry_run: bool = False
) -> RevertResult:
    """Exclude batches from the graph and from monitoring. Their files are not deleted.

    Args:
        workspace: A `Workspace` or its path.
        batches: The batch numbers.
        dry_run: Report what would change, and change nothing.

    Returns:
        A `RevertResult`, with the "reverted" batches and the number of cancelled rows, "facts".

    Example:
        kgcover.revert("mygraph", [3])
    """
    from kgcover.controller.batch_labels import revert_batches

    return _to_json_value(
        revert_batches(_open_workspace(workspace), _to_batch_numbers(batches), dry_run)
    )


def run(workspace: WorkspaceOrPath, dry_run: bool = False) -> OperationResult:
    """Build the first release, or evaluate new batches and update the release as the policy says.

    Args:
        workspace: A `Workspace` or its path.
        dry_run: Report what would be done, and change nothing.

    Returns:
        An `OperationResult`, with the "action", its "reason" and the live "release".

    Example:
        kgcover.run("mygraph")["action"]
    """
    from kgcover.controller.operations import run_loop

    return _to_json_value(run_loop(_open_workspace(workspace), dry_run))


def monitor(workspace: WorkspaceOrPath, dry_run: bool = False) -> MonitorResult:
    """Evaluate coverage on new batches and recommend an action, without changing the release.

    Args:
        workspace: A `Workspace` or its path.
        dry_run: Do not store the monitoring check.

    Returns:
        A `MonitorResult`, with the predicates that have "alarms" and the "recommended" action.

    Example:
        kgcover.monitor("mygraph")["recommended"]
    """
    from kgcover.controller.operations import monitor_coverage

    return _to_json_value(monitor_coverage(_open_workspace(workspace), dry_run))


def recalibrate(
    workspace: WorkspaceOrPath,
    predicates: Collection[str] = (),
    dry_run: bool = False,
    reason: str = "Recalibrated manually.",
    answering: int | None = None,
) -> RecalibrationResult:
    """Compute new conformal thresholds from recent triples, and release them.

    Args:
        workspace: A `Workspace` or its path.
        predicates: Labels or names of the predicates to recalibrate. Empty means all.
        dry_run: Report the guarantees that would change, and change nothing.
        reason: The reason to store in the release's manifest.
        answering: The number of the monitoring check that triggered this call. Nothing is done if
            a release already covers that check.

    Returns:
        A `RecalibrationResult`, with the "action", the live "release" and what "changed".

    Example:
        kgcover.recalibrate("mygraph", ["treats"], dry_run=True)["changes"]
    """
    from kgcover.controller.operations import recalibrate_thresholds

    return _to_json_value(
        recalibrate_thresholds(_open_workspace(workspace), predicates, dry_run, reason, answering)
    )


def retrain(
    workspace: WorkspaceOrPath,
    fresh: bool = False,
    reason: str = "Retrained manually.",
    answering: int | None = None,
    dry_run: bool = False,
) -> OperationResult:
    """Train and calibrate a model on all triples so far, and release it if it passes the gate.

    Args:
        workspace: A `Workspace` or its path.
        fresh: Train from scratch instead of warm-starting from the live model.
        reason: The reason to store in the release's manifest.
        answering: The number of the monitoring check that triggered this call. Nothing is done if
            a release already covers that check.
        dry_run: Report what would be done, and change nothing.

    Returns:
        An `OperationResult`. Its "action" is "held" if the new model is clearly worse.

    Example:
        kgcover.retrain("mygraph", fresh=True)["action"]
    """
    from kgcover.controller.operations import retrain_model

    result = retrain_model(_open_workspace(workspace), fresh, reason, answering, dry_run)
    return _to_json_value(result)


def promote(workspace: WorkspaceOrPath, dry_run: bool = False) -> OperationResult:
    """Release the candidate that the gate held, including any triples added since.

    Args:
        workspace: A `Workspace` or its path.
        dry_run: Report what would be done, and change nothing.

    Returns:
        An `OperationResult`, with the "action" and the live "release".

    Example:
        kgcover.promote("mygraph")["release"]
    """
    from kgcover.controller.operations import promote_candidate

    return _to_json_value(promote_candidate(_open_workspace(workspace), dry_run))


def rollback(
    workspace: WorkspaceOrPath, to: str | int | None = None, dry_run: bool = False
) -> OperationResult:
    """Make an earlier release live.

    Args:
        workspace: A `Workspace` or its path.
        to: The name or number of the release. The default is the live release's parent.
        dry_run: Report which release would be live, and change nothing.

    Returns:
        An `OperationResult`, whose "release" is the one that is now live.

    Example:
        kgcover.rollback("mygraph", to="1")["release"]
    """
    from kgcover.controller.rollback import roll_back_release

    return _to_json_value(
        roll_back_release(_open_workspace(workspace), str(to) if to else None, dry_run)
    )


def adopt(
    workspace: WorkspaceOrPath,
    model: Any,
    training: Any,
    held_out: Any,
    model_options: dict[str, Any] | None = None,
    dry_run: bool = False,
) -> OperationResult:
    """Calibrate a trained PyKEEN model on held-out triples, and make it the first release.

    Args:
        workspace: A `Workspace` that has no release, or its path.
        model: The trained `pykeen.models.Model`.
        training: The `TriplesFactory` that `model` was trained on.
        held_out: A triples factory, file or data frame. Its triples must not have been used for
            training, early stopping or hyperparameter selection.
        model_options: The keyword arguments that `model` was constructed with, as JSON values.
        dry_run: Validate the model and the triples, and change nothing.

    Returns:
        An `OperationResult`, with the name of the new "release".

    Raises:
        InputError: If `held_out` overlaps `training`, or `model` cannot be stored without a pickle.

    Example:
        kgcover.adopt(kgcover.init("adopted"), model, dataset.training, dataset.testing)
    """
    from kgcover.controller.adoption import adopt_model

    return _to_json_value(
        adopt_model(_open_workspace(workspace), model, training, held_out, model_options, dry_run)
    )


def load(
    workspace: WorkspaceOrPath = ".", release: str | int | None = None, cluster: str | None = None
) -> kgcover.Predictor:
    """Load a release for answering queries.

    Args:
        workspace: A `Workspace` or its path, a copy of its releases/, or one release's directory.
        release: The name or number of a release. The default is the live release.
        cluster: The address of a Dask scheduler on which bulk queries are sharded.

    Returns:
        A `Predictor`, which keeps serving this release until its `reload` is called.

    Example:
        kgcover.load("mygraph").ask(head="virus", predicate="affects")["answers"]
    """
    from kgcover.controller import loading

    return loading.load(workspace, str(release) if release else None, cluster)


def propose(
    workspace: WorkspaceOrPath,
    top: int = 20,
    *,
    predicate: str | None = None,
    entity: str | None = None,
    missing: float = 0.2,
    implied: bool = False,
) -> list[Proposal]:
    """Return the most probable missing triples according to the live release.

    Args:
        workspace: A `Workspace` or its path.
        top: The maximum number of proposals, up to 10,000.
        predicate: If set, propose only triples with this predicate.
        entity: If set, propose only triples with this entity as head or tail.
        missing: The assumed fraction of all true triples that the graph lacks.
        implied: Return the missing inverses of known triples instead.

    Returns:
        A `Proposal` for each triple, in descending order of its probability, "chance".

    Example:
        pandas.DataFrame(kgcover.propose("mygraph", top=5, predicate="treats"))
    """
    from kgcover.controller.loading import propose_triples

    proposals = propose_triples(
        _open_workspace(workspace),
        top,
        predicate=predicate,
        entity=entity,
        missing=missing,
        implied=implied,
    )
    return _to_json_value(proposals)


def serve(folder: WorkspaceOrPath = ".", host: str = "127.0.0.1", port: int = 8000) -> None:
    """Serve the live release over HTTP until interrupted.

    Args:
        folder: A `Workspace` or its path, a copy of its releases/, or one release's directory.
        host: The address to listen on. Any but loopback requires a token in KGCOVER_TOKEN.
        port: The port to listen on; 0 selects a free one.

    Example:
        kgcover.serve("mygraph", port=8080)
    """
    from kgcover.server import app

    app.serve(folder, host, port)


def status(workspace: WorkspaceOrPath) -> WorkspaceStatus:
    """Return the live release, and each predicate's guarantee, coverage, set size and alarm.

    Args:
        workspace: A `Workspace` or its path.

    Returns:
        A `WorkspaceStatus`, with the "alarms", a row in "predicates" for each predicate and
        direction, and a summary in "verdict".

    Example:
        pandas.DataFrame(kgcover.status("mygraph")["predicates"])
    """
    from kgcover.controller.status import get_status

    return _to_json_value(get_status(_open_workspace(workspace)))


def misses(
    workspace: WorkspaceOrPath, predicate: str | None = None, batch: int | None = None
) -> list[Miss]:
    """Return the new triples that their answer sets did not cover.

    Args:
        workspace: A `Workspace` or its path.
        predicate: If set, list only triples with this predicate.
        batch: If set, list only the triples of this batch, even if it is reverted.

    Returns:
        A `Miss` for each triple and direction, newest batch first.

    Example:
        pandas.DataFrame(kgcover.misses("mygraph", predicate="treats"))
    """
    from kgcover.reporting.misses import list_misses

    batch = None if batch is None else _to_integer("batch", batch)
    return _to_json_value(list_misses(_open_workspace(workspace), predicate, batch))


def report(workspace: WorkspaceOrPath) -> ReportResult:
    """Write the HTML report on coverage to reports/index.html.

    Args:
        workspace: A `Workspace` or its path.

    Returns:
        A `ReportResult`, with the path of the "report" and its "headline".

    Example:
        webbrowser.open(kgcover.report("mygraph")["report"])
    """
    from kgcover.controller.report import write_report

    return _to_json_value(write_report(_open_workspace(workspace)))


def prune(workspace: WorkspaceOrPath, keep: int = 10, dry_run: bool = False) -> PruneResult:
    """Remove old releases and reports, except the live release and those that others depend on.

    Args:
        workspace: A `Workspace` or its path.
        keep: The number of the newest releases and reports to retain.
        dry_run: Report what would be removed, and change nothing.

    Returns:
        A `PruneResult`, with the removed "releases" and the number of removed "reports".

    Example:
        kgcover.prune("mygraph", keep=3, dry_run=True)["releases"]
    """
    from kgcover.lifecycle.history import prune_releases

    return _to_json_value(
        prune_releases(_open_workspace(workspace), _to_integer("keep", keep), dry_run)
    )


def upgrade(workspace: WorkspaceOrPath, dry_run: bool = False) -> UpgradeResult:
    """Upgrade dvc.yaml, prefect.yaml and flows/ to this version of kgcover, merging your edits.

    Args:
        workspace: A `Workspace` or its path.
        dry_run: Report what would change, and change nothing.

    Returns:
        An `UpgradeResult`, with the change to each of the "files".

    Example:
        kgcover.upgrade("mygraph")["files"]
    """
    from kgcover.workspace.upgrade import upgrade_workspace

    return _to_json_value(upgrade_workspace(_open_workspace(workspace), dry_run))
