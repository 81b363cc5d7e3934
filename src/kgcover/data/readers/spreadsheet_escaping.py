"""Protection of exported triples that are edited in a spreadsheet.

Spreadsheets evaluate formulas and reformat text that looks like a number. Each exported row
therefore has a row key: its triple encoded in Base64, which spreadsheets leave unchanged.
"""

import base64
import json
from contextlib import suppress

import polars as pl

from kgcover.errors import InputError

KEY_COLUMN = "kgcover_key"
KEY_PREFIX = "k"


def escape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Prefix an apostrophe to each string in `frame` that a spreadsheet could run as a formula.

    A string that starts with an apostrophe also gets one.
    """
    return frame.with_columns(pl.col(pl.String).str.replace(r"^(\s*[=+@-]|[\t\r'])", "'${1}"))


def encode_row_key(triple: tuple[str, ...]) -> str:
    """Return the row key of `triple`: KEY_PREFIX followed by its JSON in URL-safe Base64."""
    return KEY_PREFIX + base64.urlsafe_b64encode(json.dumps(triple).encode()).decode()


def _is_equivalent_cell(label: str, cell: str) -> bool:
    """Return whether `cell` equals `label` up to the reformatting that a spreadsheet applies."""
    with suppress(ValueError):
        label_number = float(label)
        cell_number = float(cell.replace(",", "."))
        # Spreadsheets round a long number to scientific notation, such as 1.23457E+11.
        return label_number == cell_number or (
            "e" in cell.lower() and abs(label_number - cell_number) < 0.01 * abs(label_number)
        )
    return label.strip().casefold() in (
        cell.strip().casefold(),
        cell.removeprefix("'").strip().casefold(),
    )


def restore_triple(cells: tuple[str, ...], key: str, location: str) -> tuple[str, ...]:
    """Return the exported triple that `key` encodes, or `cells` if `key` is empty.

    Raises:
        InputError: If `key` is corrupt, or if `cells` differ from its triple by more than
            spreadsheet reformatting. The message starts with `location`.

    >>> restore_triple(("7", "'=x", "TRUE"), encode_row_key(("007", "=x", "true")), "line 2")
    ('007', '=x', 'true')
    """
    if not key:
        return cells
    hint = f"If you changed the triple intentionally, clear its {KEY_COLUMN} cell."
    try:
        triple = tuple(json.loads(base64.urlsafe_b64decode(key.removeprefix(KEY_PREFIX))))
        mismatches = [
            pair for pair in zip(triple, cells, strict=True) if not _is_equivalent_cell(*pair)
        ]
    except ValueError, TypeError, AttributeError:
        raise InputError(
            f"{location}: the {KEY_COLUMN} cell is corrupt. Clear it, or export the file again."
        ) from None
    if mismatches:
        label, cell = mismatches[0]
        raise InputError(
            f"{location}: {label!r} was exported, but the cell contains {cell!r}. "
            f"If the spreadsheet changed it, enter it again as text. {hint}"
        )
    return triple
