"""Commands that create a workspace and modify its graph.

Each imports its implementation lazily, to keep startup fast.
"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from kgcover.cli import ingestion_views, views
from kgcover.cli.options import (
    DryRunOption,
    JsonOption,
    SimilarOption,
    WorkspaceOption,
    YesOption,
    add_read_options,
    emit_result,
    open_workspace,
)
from kgcover.cli.output import print_line
from kgcover.common.formatting import format_count

app = Typer()
BatchNumbersArgument = Annotated[
    list[int], Argument(help="Batch numbers, as listed by `kgcover batches`.")
]
SourceOption = Annotated[
    str | None, Option(help="The data source: a one-word name of your choice.")
]
ORIGIN_OPTION = Option(
    "--proposed/--independent", help="Whether the triples came from kgcover's predictions."
)


@app.command("init")
def handle_init(
    directory: Annotated[Path, Argument(help="The directory to create it in.")],
    json: JsonOption = False,
) -> None:
    """Create a workspace: a git and DVC repository with settings and flows."""
    from kgcover.workspace.scaffold import init

    root = init(directory).root
    message = f"Created {root}. In it, run `kgcover add FILE`, then `kgcover run`."
    emit_result({"workspace": str(root)}, json, lambda _: print_line(message))


@app.command("upgrade")
def handle_upgrade(
    dry_run: DryRunOption = False, workspace: WorkspaceOption = None, json: JsonOption = False
) -> None:
    """Update dvc.yaml, prefect.yaml and flows/, preserving your edits."""
    from kgcover.workspace.upgrade import upgrade_workspace

    emit_result(
        upgrade_workspace(open_workspace(workspace), dry_run), json, views.print_upgrade_result
    )


@app.command("add")
@add_read_options()
def handle_add(
    files: Annotated[
        list[Path], Argument(help="TSV, CSV, JSON Lines, Parquet or RDF, compressed or not.")
    ],
    source: SourceOption = None,
    retract: Annotated[bool, Option("--retract", help="Remove these triples.")] = False,
    snapshot: Annotated[
        bool, Option("--snapshot", help="Replace all of this source's triples with the files.")
    ] = False,
    proposed: Annotated[bool | None, ORIGIN_OPTION] = None,
    yes: YesOption = False,
    similar: SimilarOption = None,
    dry_run: DryRunOption = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
    **read_options: Any,
) -> None:
    """Add the files' triples as one batch, or as batches by date if they are dated."""
    from kgcover.ingestion.triples import add_triples

    result = add_triples(
        open_workspace(workspace),
        *files,
        source=source,
        retract=retract,
        snapshot=snapshot,
        proposed=proposed,
        confirm=yes,
        similar=similar,
        dry_run=dry_run,
        **read_options,
    )
    emit_result(result, json, ingestion_views.print_add_result)


@app.command("names")
@add_read_options("predicate", "date_format")
def handle_names(
    files: Annotated[
        list[Path], Argument(help="Tables of id, name, type and description, or RDF.")
    ],
    yes: YesOption = False,
    similar: SimilarOption = None,
    dry_run: DryRunOption = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
    **read_options: Any,
) -> None:
    """Add names for entities and predicates, and types and descriptions for entities."""
    from kgcover.ingestion.nodes import add_names

    result = add_names(
        open_workspace(workspace),
        *files,
        dry_run=dry_run,
        confirm=yes,
        similar=similar,
        **read_options,
    )
    emit_result(result, json, ingestion_views.print_names_result)


@app.command("batches")
def handle_batches(workspace: WorkspaceOption = None, json: JsonOption = False) -> None:
    """List the batches, with their files and sources."""
    from kgcover.controller.batch_labels import list_batches

    emit_result(list_batches(open_workspace(workspace)), json, views.print_batches)


@app.command("revert")
def handle_revert(
    numbers: BatchNumbersArgument,
    dry_run: DryRunOption = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> None:
    """Exclude bad batches from the graph and the ledger."""
    from kgcover.controller.batch_labels import revert_batches

    result = revert_batches(open_workspace(workspace), numbers, dry_run)
    verb = "Would revert" if dry_run else "Reverted"
    noun = "batch" if len(result.reverted) == 1 else "batches"
    batch_list = ", ".join(map(str, result.reverted))
    message = (
        f"{verb} {noun} {batch_list}: {format_count(result.facts, 'active row')}. "
        "`kgcover run` builds a release without them."
    )
    emit_result(result, json, lambda _: print_line(message))


@app.command("mark")
def handle_mark(
    numbers: BatchNumbersArgument,
    proposed: Annotated[bool | None, ORIGIN_OPTION] = None,
    source: SourceOption = None,
    yes: Annotated[
        bool, Option("--yes", help="Proceed even if triples would be added or removed.")
    ] = False,
    dry_run: DryRunOption = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> None:
    """Set the origin or source of batches. Proposed triples never evaluate or calibrate."""
    from kgcover.controller.batch_labels import mark_batches

    result = mark_batches(open_workspace(workspace), numbers, proposed, dry_run, source, yes)
    description = " and ".join(filter(None, [result.origin, source and f"from {source}"]))
    message = f"{'Would mark' if dry_run else 'Marked'} as {description}. `kgcover run` applies it."
    emit_result(result, json, lambda _: print_line(message))


@app.command("adopt")
def handle_adopt(
    saved: Annotated[Path, Argument(help="A directory written by PyKEEN's save_to_directory.")],
    held_out: Annotated[Path, Option(help="True triples that the model has never seen.")],
    trust_pickle: Annotated[
        bool, Option("--trust-pickle", help="Load the pickle, which can execute arbitrary code.")
    ] = False,
    dry_run: DryRunOption = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> None:
    """Create the first release from your trained PyKEEN model."""
    from kgcover.controller.adoption import adopt_saved_model

    result = adopt_saved_model(open_workspace(workspace), saved, held_out, trust_pickle, dry_run)
    emit_result(result, json, views.print_operation_result)
