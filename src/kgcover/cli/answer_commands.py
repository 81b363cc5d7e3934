"""Commands that use a release: ask, propose, review and serve."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from kgcover.cli import answer_views, ingestion_views
from kgcover.cli.options import (
    CURRENT_DIRECTORY,
    DryRunOption,
    JsonOption,
    ShowAllOption,
    SimilarOption,
    WorkspaceOption,
    YesOption,
    add_read_options,
    emit_result,
    global_options,
    open_workspace,
)
from kgcover.cli.output import ANSWER_SET_LEGEND, TRIPLE_CHECK_LEGEND, print_definitions, print_line
from kgcover.errors import InputError

app = Typer()
OutputFileOption = Annotated[Path | None, Option(help="Write to a file: .csv, .parquet or .jsonl.")]
MAX_DISPLAYED_ANSWERS = 10


@app.command("ask")
@add_read_options("predicate", "date_format", "id_spaces", "skip_bad")
def handle_ask(
    head: Annotated[str | None, Option(help="The head entity; its tails are predicted.")] = None,
    predicate: Annotated[
        str | None, Option(help="The predicate, by label or by name, like entities.")
    ] = None,
    tail: Annotated[
        str | None,
        Option(help="The tail entity; its heads are predicted. With --head, check the triple."),
    ] = None,
    queries: Annotated[
        Path | None,
        Option(help="A file of head, predicate, tail rows: triples, or queries with a ?."),
    ] = None,
    top: Annotated[
        int | None, Option(min=1, help="Return at most this many answers per set.")
    ] = None,
    output: OutputFileOption = None,
    explain: Annotated[bool, Option("--explain", help="Explain the top-ranked answers.")] = False,
    show_all: ShowAllOption = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
    **read_options: Any,
) -> None:
    """Answer a query, check a triple, or do either for each row of a file."""
    is_single_query = head is not None or tail is not None
    if is_single_query == (queries is not None) or is_single_query == (predicate is None):
        raise InputError("Pass --predicate with --head, --tail or both, or pass --queries FILE.")
    from kgcover.controller.loading import load
    from kgcover.inference.requests import make_labeled_query, read_labeled_queries

    active_workspace = open_workspace(workspace)
    if output:
        from kgcover.inference.exports import export_responses, validate_output_path

        validate_output_path(output, queries)
    if queries:
        predictor = load(active_workspace, cluster=active_workspace.read_settings().compute.cluster)
        requests = read_labeled_queries(queries, read_options)
        results: Any = predictor.iter_responses(requests, explain, top)
    else:
        predictor = load(active_workspace)
        requests = [make_labeled_query(head, predicate, tail)]
        results = [
            predictor.ask(head=head, predicate=str(predicate), tail=tail, explain=explain, top=top)
        ]
    if output:
        counts = export_responses(results, requests, output)
        summary = counts | {"output": str(output)}
        emit_result(summary, json, lambda _: answer_views.print_export_summary(counts))
        return

    max_rows = None if show_all or top else MAX_DISPLAYED_ANSWERS
    # The definitions of the printed metrics, which follow the last result.
    legend: dict[str, str] = {}

    def print_result(result: Any) -> None:
        if "finding" in result:
            answer_views.print_triple_check(result, predictor.loaded_release)
            if result["directions"]:
                legend.update(TRIPLE_CHECK_LEGEND)
        else:
            answer_views.print_answer_set(result, predictor.loaded_release, max_rows)
            if "error" not in result:
                legend.update(ANSWER_SET_LEGEND)

    for result in results:
        emit_result(result, json, print_result)
    print_definitions(legend)


@app.command("propose")
def handle_propose(
    top: Annotated[int, Option(min=1, help="The number of proposals.")] = 20,
    predicate: Annotated[str | None, Option(help="Only triples of this predicate.")] = None,
    entity: Annotated[str | None, Option(help="Only triples with this head or tail.")] = None,
    missing: Annotated[
        float, Option(help="The assumed fraction of true triples missing from the graph.")
    ] = 0.2,
    implied: Annotated[
        bool, Option("--implied", help="List the triples implied by a stored inverse instead.")
    ] = False,
    output: OutputFileOption = None,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> None:
    """List the most probable missing triples. --output writes a file for `kgcover review`."""
    from kgcover.controller.loading import load
    from kgcover.inference.exports import export_proposals, validate_output_path

    active_workspace = open_workspace(workspace)
    if output:
        validate_output_path(output)
        if output.exists():
            raise InputError(f"--output {output} already exists. Choose another path.")
    predictor = load(active_workspace, cluster=active_workspace.read_settings().compute.cluster)
    proposals = predictor.propose(
        top, predicate=predicate, entity=entity, missing=missing, implied=implied
    )
    implied_count = 0 if implied else predictor.count_implied(predicate, entity)
    if output:
        export_proposals(proposals, output)

        def print_result(_: object) -> None:
            answer_views.print_proposal_summary(proposals, implied_count)
            print_line(
                f"Wrote {output}. Fill in its `verdict` column, and pass it to `kgcover review`."
            )

        emit_result(
            {"proposals": len(proposals), "implied": implied_count, "output": str(output)},
            json,
            print_result,
        )
    elif json or global_options["json"]:
        for proposal in proposals:
            emit_result(proposal, True, print)
    else:
        answer_views.print_proposals(proposals, implied_count)


@app.command("review")
@add_read_options("date_format", "id_spaces")
def handle_review(
    file: Annotated[Path, Argument(help="A table of head, predicate, tail and verdict.")],
    yes: YesOption = False,
    similar: SimilarOption = None,
    dry_run: DryRunOption = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
    **read_options: Any,
) -> None:
    """Store your review decisions on proposed triples, and add the accepted ones."""
    from kgcover.ingestion.review import review_triples

    active_workspace = open_workspace(workspace)
    emit_result(
        review_triples(
            active_workspace, file, dry_run, confirm=yes, similar=similar, **read_options
        ),
        json,
        ingestion_views.print_review_result,
    )


@app.command("serve")
def handle_serve(
    folder: Annotated[
        Path | None, Argument(help="A workspace, a copy of its releases/, or one release.")
    ] = None,
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    host: Annotated[
        str, Option(help="A non-loopback address requires a token in KGCOVER_TOKEN.")
    ] = "127.0.0.1",
    workspace: WorkspaceOption = None,
) -> None:
    """Serve the live release over HTTP: a web UI, and a JSON API under /api."""
    from kgcover.server.app import serve

    serve(folder or workspace or global_options["workspace"] or CURRENT_DIRECTORY, host, port)
