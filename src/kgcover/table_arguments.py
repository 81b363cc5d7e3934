"""The types of the public functions' table arguments, and of the keywords for reading a table.

`import kgcover` loads this module, so it imports only the standard library.
"""

import inspect
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

# A file, a data frame, or a list of tuples or dicts.
type Table = str | os.PathLike[str] | pl.DataFrame | pd.DataFrame | Sequence[Any]


class ReadKeywords(TypedDict, total=False):
    """The fields of `kgcover.settings.ReadOptions`, as keyword arguments.

    Attributes:
        columns: The column of each role, by name or 1-based index: {"head": "drug", "tail": 3}.
        ignore: The columns to ignore.
        only: Read only the rows with these values: {"status": "accepted|confirmed"}.
        predicate: The predicate of every row, if there is no predicate column.
        header: Whether the first row is a header; None to detect it.
        skip: The number of lines to skip before the table.
        skip_bad: Skip and count the lines that cannot be parsed.
        separator: The field separator, such as "tab", "space" or "::"; None to detect it.
        format: The file format; None to infer it from the suffix.
        date_format: A format such as "%d/%m/%Y", or "%s" (Unix time), "excel" or "steps".
        spaces: Whether to keep or trim the whitespace around labels.
        id_spaces: Whether equal ids of different entity types are separate entities.
    """

    columns: Mapping[str, str | int] | str | None
    ignore: Sequence[str] | None
    only: Mapping[str, str] | str | None
    predicate: str | None
    header: bool | None
    skip: int
    skip_bad: bool
    separator: str | None
    format: Literal["table", "jsonl", "parquet", "sparql", "nt", "nq", "ttl", "trig"] | None
    date_format: str | None
    spaces: Literal["keep", "trim"] | None
    id_spaces: Literal["separate", "shared"] | None


# The other keywords default to None.
READ_KEYWORD_DEFAULTS = {"skip": 0, "skip_bad": False}


def expand_read_keywords[Function: Callable[..., Any]](function: Function) -> Function:
    """Name each of `ReadKeywords` in the signature and the docstring of `function`.

    Its last parameter must be `**read_options: Unpack[ReadKeywords]`, which type checkers expand
    but `help()` and tab completion do not. Calls are unaffected.
    """
    signature = inspect.signature(function)
    *parameters, _ = signature.parameters.values()
    for name, annotation in ReadKeywords.__annotations__.items():
        default = READ_KEYWORD_DEFAULTS.get(name)
        parameters.append(
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
            )
        )
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    # Docstrings are None under `python -OO`.
    if function.__doc__ and ReadKeywords.__doc__:
        descriptions = textwrap.dedent(ReadKeywords.__doc__.partition("Attributes:\n")[2])
        function.__doc__ = function.__doc__.replace(
            "    **read_options: See `ReadKeywords`.\n", textwrap.indent(descriptions, "    ")
        )
    return function
