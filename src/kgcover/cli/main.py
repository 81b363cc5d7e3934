"""The CLI entry point, which converts an exception into one message and an exit status."""

import signal
import sys
from typing import Annotated

from typer import Exit, Option, Typer

from kgcover import __version__
from kgcover.cli import answer_commands, benchmark_commands, graph_commands, release_commands
from kgcover.cli.command_groups import QUICKSTART_EPILOG, register_commands
from kgcover.cli.options import JsonOption, WorkspaceOption, global_options
from kgcover.common.formatting import escape_control_characters
from kgcover.errors import KgcoverError
from kgcover.workspace.processes import reduce_garbage_collection

CANCELLED_EXIT_STATUS = 130  # 128 + SIGINT
app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
register_commands(
    app, answer_commands.app, graph_commands.app, release_commands.app, benchmark_commands.app
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"kgcover {__version__}")
        raise Exit


VersionOption = Annotated[
    bool, Option("--version", callback=_print_version, help="Show the version.")
]


@app.callback(epilog=QUICKSTART_EPILOG)
def set_global_options(
    workspace: WorkspaceOption = None, json: JsonOption = False, version: VersionOption = False
) -> None:
    """Conformal link prediction: answer sets with a coverage guarantee for each predicate."""
    global_options.update(workspace=workspace, json=json)


def main(arguments: list[str] | None = None) -> None:
    """Run the CLI with `arguments` (sys.argv if None). Always raises SystemExit."""
    reduce_garbage_collection()
    # Handle SIGTERM like Ctrl-C: raise KeyboardInterrupt, which cancels the command.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(arguments, prog_name="kgcover")
    except SystemExit as system_exit:
        if system_exit.code == CANCELLED_EXIT_STATUS:
            print("Cancelled. `kgcover status` shows the current state.", file=sys.stderr)
        raise
    except (KgcoverError, OSError) as error:
        print(f"Error: {escape_control_characters(str(error))}", file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 1))
