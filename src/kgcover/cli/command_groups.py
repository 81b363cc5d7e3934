"""The layout of `--help`: command groups, and usage examples for each command."""

from typer import Typer

# Help panel -> command name -> the arguments of each example.
COMMAND_GROUPS: dict[str, dict[str, list[str]]] = {
    "Getting started": {
        "init": ["mygraph"],
        "add": ["triples.tsv", "export.csv --source lab --snapshot", "wrong.tsv --retract"],
        "names": ["nodes.tsv"],
        "run": ["", "--dry-run"],
    },
    "Prediction": {
        "ask": [
            "--head virus --predicate causes",
            "--head virus --predicate causes --tail disease",
            "--queries queries.tsv --top 5 --output answers.csv",
        ],
        "propose": ["", "--predicate treats --top 200 --output proposals.csv"],
        "review": ["proposals.csv"],
        "serve": ["", "--port 8080 releases"],
    },
    "Monitoring": {
        "status": ["", "--check"],
        "monitor": [""],
        "misses": ["--predicate treats", "--batch 7 --json"],
        "report": [""],
        "schedule": [""],
    },
    "Responding to an alarm": {
        "revert": ["7", "7 8 9 --dry-run"],
        "recalibrate": ["", "--predicate treats --dry-run"],
        "retrain": ["", "--fresh"],
        "promote": [""],
        "rollback": ["", "--to 3"],
    },
    "Workspace maintenance": {
        "batches": [""],
        "mark": ["7 --proposed", "7 8 --source lab"],
        "releases": [""],
        "compare": ["1", "1 3"],
        "prune": ["--keep 5"],
        "upgrade": [""],
        "adopt": ["saved_model --held-out test.tsv --trust-pickle"],
    },
    "Demo and benchmarks": {
        "demo": [""],
        "benchmark": ["umls --halvings 10"],
        "replay": ["events.tsv --start 2014-05-01"],
        "speed": ["umls"],
    },
}
QUICKSTART_EPILOG = """First steps:

kgcover init mygraph && cd mygraph

kgcover add ../triples.tsv && kgcover run

kgcover ask --head virus --predicate causes

`kgcover COMMAND --help` has examples for each."""


def register_commands(app: Typer, *command_apps: Typer) -> None:
    """Add the commands of `command_apps` to `app`, with their help panels and examples."""
    commands = {
        command_info.name: command_info.callback
        for command_app in command_apps
        for command_info in command_app.registered_commands
        if command_info.callback
    }
    for panel, examples_by_command in COMMAND_GROUPS.items():
        for name, examples in examples_by_command.items():
            command_lines = (f"kgcover {name} {arguments}".strip() for arguments in examples)
            epilog = "\n\n".join(["Examples:", *command_lines])
            app.command(name, rich_help_panel=panel, epilog=epilog)(commands.pop(name))
    assert not commands, f"Commands missing from COMMAND_GROUPS: {list(commands)}"
