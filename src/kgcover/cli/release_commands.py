"""Commands that create, monitor and manage releases."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from kgcover.cli import views
from kgcover.cli.options import (
    DryRunOption,
    JsonOption,
    ShowAllOption,
    WorkspaceOption,
    emit_result,
    open_workspace,
)
from kgcover.cli.output import print_line
from kgcover.common.formatting import format_count, format_list

ALARM_EXIT_STATUS = 3
app = Typer()


@app.command("run")
def handle_run(
    dry_run: DryRunOption = False, workspace: WorkspaceOption = None, json: JsonOption = False
) -> None:
    """Create the first release; later, evaluate new batches and act on the result."""
    from kgcover.controller.operations import run_loop

    emit_result(run_loop(open_workspace(workspace), dry_run), json, views.print_operation_result)


@app.command("status")
def handle_status(
    check: Annotated[
        bool, Option("--check", help=f"Exit with status {ALARM_EXIT_STATUS} if an alarm is active.")
    ] = False,
    show_all: ShowAllOption = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> None:
    """Show the monitoring result, and each predicate's guarantee, coverage and set size."""
    from kgcover.controller.status import get_status
    from kgcover.reporting.status import LiveStatus

    active_workspace = open_workspace(workspace)
    if check:
        active_workspace.releases.require_live().verify()
    result = get_status(active_workspace)
    max_rows = None if show_all else views.DEFAULT_MAX_ROWS
    emit_result(result, json, lambda _: views.print_status(result, max_rows))
    if check and isinstance(result, LiveStatus) and result.has_active_alarm:
        raise Exit(ALARM_EXIT_STATUS)


@app.command("misses")
def handle_misses(
    predicate: Annotated[str | None, Option(help="Only this predicate, by label or name.")] = None,
    batch: Annotated[int | None, Option(help="Only this batch.")] = None,
    show_all: ShowAllOption = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> None:
    """List the new triples that the answer sets missed, with batch, file, direction and rank."""
    from kgcover.reporting.misses import list_misses

    active_workspace = open_workspace(workspace)
    rows = list_misses(active_workspace, predicate, batch)

    def print_result(_: object) -> None:
        if batch in active_workspace.batches.read_reverted():
            print_line(f"Batch {batch} is reverted, so these misses do not count toward coverage.")
        views.print_misses(rows, None if show_all else 2 * views.DEFAULT_MAX_ROWS)

    emit_result(rows, json, print_result)


@app.command("monitor")
def handle_monitor(
    dry_run: DryRunOption = False, workspace: WorkspaceOption = None, json: JsonOption = False
) -> None:
    """Evaluate coverage on new batches, without changing the live release."""
    from kgcover.controller.operations import monitor_coverage

    emit_result(
        monitor_coverage(open_workspace(workspace), dry_run), json, views.print_operation_result
    )


@app.command("recalibrate")
def handle_recalibrate(
    predicate: Annotated[list[str] | None, Option(help="Only this predicate. Repeatable.")] = None,
    dry_run: DryRunOption = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> None:
    """Recompute the conformal thresholds from recent triples."""
    from kgcover.controller.operations import recalibrate_thresholds

    emit_result(
        recalibrate_thresholds(open_workspace(workspace), predicate or (), dry_run),
        json,
        views.print_operation_result,
    )


@app.command("retrain")
def handle_retrain(
    fresh: Annotated[
        bool, Option("--fresh", help="Train from scratch, not from the live model.")
    ] = False,
    dry_run: DryRunOption = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> None:
    """Retrain the model on all triples so far, and calibrate it."""
    from kgcover.controller.operations import retrain_model

    emit_result(
        retrain_model(open_workspace(workspace), fresh, dry_run=dry_run),
        json,
        views.print_operation_result,
    )


@app.command("promote")
def handle_promote(
    dry_run: DryRunOption = False, workspace: WorkspaceOption = None, json: JsonOption = False
) -> None:
    """Release a candidate that the gate held as clearly worse than the live model."""
    from kgcover.controller.operations import promote_candidate

    emit_result(
        promote_candidate(open_workspace(workspace), dry_run), json, views.print_operation_result
    )


@app.command("rollback")
def handle_rollback(
    to: Annotated[str | None, Option(help="A release; by default the live one's parent.")] = None,
    dry_run: DryRunOption = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> None:
    """Make an earlier release live again."""
    from kgcover.controller.rollback import roll_back_release

    emit_result(
        roll_back_release(open_workspace(workspace), to, dry_run),
        json,
        views.print_operation_result,
    )


@app.command("report")
def handle_report(workspace: WorkspaceOption = None, json: JsonOption = False) -> None:
    """Write the HTML report: the monitoring result, a timeline, and each predicate's details."""
    from kgcover.controller.report import write_report

    result = write_report(open_workspace(workspace))
    emit_result(result, json, lambda _: print_line(f"Open {Path(result.report).as_uri()}"))


@app.command("releases")
def handle_releases(workspace: WorkspaceOption = None, json: JsonOption = False) -> None:
    """List the releases, and the reason for each."""
    from kgcover.lifecycle.history import list_releases

    emit_result(list_releases(open_workspace(workspace)), json, views.print_releases)


@app.command("compare")
def handle_compare(
    first: Annotated[str, Argument(help="A release's name or number.")],
    second: Annotated[str | None, Argument(help="By default the live one.")] = None,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> None:
    """Show what differs between two releases."""
    from kgcover.lifecycle.history import compare_releases

    emit_result(
        compare_releases(open_workspace(workspace), first, second),
        json,
        views.print_release_comparison,
    )


@app.command("prune")
def handle_prune(
    keep: Annotated[int, Option(help="The number of newest releases to keep.")] = 10,
    dry_run: DryRunOption = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> None:
    """Remove old releases and reports, except the live release and those that it depends on."""
    from kgcover.lifecycle.history import prune_releases

    result = prune_releases(open_workspace(workspace), keep, dry_run)
    summary = format_count(len(result.releases), "release")
    summary += f" and {format_count(result.reports, 'report')}"
    if result.releases:
        summary += f": {format_list(result.releases, 10)}"
    emit_result(
        result, json, lambda _: print_line(f"{'Would remove' if dry_run else 'Removed'} {summary}.")
    )


@app.command("schedule")
def handle_schedule(workspace: WorkspaceOption = None) -> None:
    """Serve the Prefect deployments, with a local server unless one is configured."""
    from kgcover.scheduling.server import run_scheduler

    run_scheduler(open_workspace(workspace))
