"""Options that several commands share, and the choice between text and JSON output."""

import sys
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from kgcover.errors import InputError

if TYPE_CHECKING:
    from kgcover.workspace.paths import Workspace

CURRENT_DIRECTORY = Path()
READ_OPTIONS_PANEL = "Reading files"
WorkspaceOption = Annotated[
    Path | None,
    Option("--workspace", "-w", help="The workspace directory; by default the current one."),
]
JsonOption = Annotated[bool, Option("--json", help="Print only JSON.")]
DryRunOption = Annotated[
    bool, Option("--dry-run", help="Show what would change, and change nothing.")
]
ShowAllOption = Annotated[bool, Option("--all", help="Show every row.")]
YesOption = Annotated[
    bool, Option("--yes", help="Proceed despite input warnings or a large retraction.")
]
SimilarOption = Annotated[
    Literal["same", "distinct"] | None,
    Option(
        help="How to treat labels that differ from known ones only in case or a prefix.",
        rich_help_panel=READ_OPTIONS_PANEL,
    ),
]
# For each field of ReadOptions: (type, help text, *flags). Flags default to the field's name.
READ_OPTION_SPECS: dict[str, tuple[Any, ...]] = {
    "columns": (str, "Columns by name or number: head=drug,predicate=2,tail=disease."),
    "ignore": (str, "Columns to ignore, comma-separated."),
    "only": (str, "Read only the rows with these values: status=accepted|confirmed."),
    "predicate": (str, "The predicate of every row, if there is no predicate column."),
    "header": (bool, "Whether the first row is a header.", "--header/--no-header"),
    "skip": (int, "The number of lines to skip before the table."),
    "skip_bad": (bool, "Skip and count lines that cannot be parsed.", "--skip-bad"),
    "separator": (str, "The field separator, such as tab, space, ';' or '::'."),
    "format": (str, "Overrides the suffix: table, jsonl, parquet, sparql, nt, nq, ttl, trig."),
    "date_format": (str, "Such as %d/%m/%Y or %Y; %s for Unix seconds; excel; steps."),
    "spaces": (Literal["keep", "trim"], "How to treat whitespace around labels."),
    "id_spaces": (Literal["separate", "shared"], "Whether author 1 and book 1 are two entities."),
}
CommandFunction = Callable[..., None]
OverridesOption = Annotated[
    list[str] | None,
    Option("--set", "-S", help="Override a setting, such as train.model=rotate. Repeatable."),
]

# The values of the options that precede the command name.
global_options: dict[str, Any] = {"workspace": None, "json": False}


def open_workspace(directory: Path | None) -> Workspace:
    """Open `directory`, else the global --workspace, else the current directory."""
    from kgcover.workspace.paths import Workspace

    return Workspace(directory or global_options["workspace"] or CURRENT_DIRECTORY)


def parse_assignments(assignments: list[str], option_name: str) -> dict[str, str]:
    """Parse NAME=VALUE strings into a dict. `option_name` is used only in the error message."""
    values_by_name = {}
    for assignment in assignments:
        name, equals_sign, value = assignment.partition("=")
        if not equals_sign:
            raise InputError(f"{option_name}: expected NAME=VALUE, got {assignment!r}.")
        values_by_name[name.strip()] = value
    return values_by_name


def add_read_options(*excluded_names: str) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that adds the file-reading options, except `excluded_names`, to a command.

    The command's last parameter must be variadic keywords. It receives only the options that the
    user set.
    """
    option_names = [name for name in READ_OPTION_SPECS if name not in excluded_names]

    def make_parameter(name: str) -> Parameter:
        value_type, help_text, *flags = READ_OPTION_SPECS[name]
        option = Option(*flags, help=help_text, rich_help_panel=READ_OPTIONS_PANEL)
        annotation = Annotated[value_type | None, option]  # type: ignore[valid-type]
        return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def decorate(command: CommandFunction) -> CommandFunction:
        @wraps(command)
        def wrapper(**arguments: Any) -> None:
            unset_names = {name for name in option_names if arguments[name] is None}
            command(**{name: arguments[name] for name in arguments.keys() - unset_names})

        *declared_parameters, _ = signature(command).parameters.values()
        parameters = [*declared_parameters, *map(make_parameter, option_names)]
        wrapper.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def parse_overrides(assignments: list[str] | None) -> dict[str, object]:
    """Parse the NAME=VALUE arguments of --set, reading each value as YAML."""
    from ruamel.yaml import YAML, YAMLError

    try:
        return {
            key: YAML(typ="safe").load(value)
            for key, value in parse_assignments(assignments or [], "--set").items()
        }
    except YAMLError as error:
        raise InputError(f"--set: {error}") from None


def emit_result[Result](
    result: Result, as_json: bool, print_text: Callable[[Result], None]
) -> None:
    """Write `result` as one line of JSON if --json is set, and otherwise call `print_text`."""
    if not (as_json or global_options["json"]):
        print_text(result)
        return
    from pydantic_core import to_json

    sys.stdout.buffer.write(to_json(result, inf_nan_mode="null") + b"\n")
