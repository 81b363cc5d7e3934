"""Validation of incoming triples against the user's configs/expectations.yaml."""

from pathlib import Path
from typing import Any, Literal

import polars as pl
from pydantic import JsonValue

from kgcover.common.formatting import format_list
from kgcover.data.batches import TRIPLE_COLUMNS
from kgcover.errors import InputError, KgcoverError, SettingsError, format_suggestion
from kgcover.settings import StrictRecord

VALIDATED_COLUMNS = (*TRIPLE_COLUMNS, "date", "step", "file", "source")


class ExpectationEntry(StrictRecord):
    """One expectation, in Great Expectations' format. Only a critical one rejects the triples."""

    type: str
    kwargs: dict[str, JsonValue] = {}
    description: str | None = None
    severity: Literal["critical", "warning", "info"] = "critical"


class ExpectationsFile(StrictRecord):
    """The schema of configs/expectations.yaml."""

    expectations: list[ExpectationEntry] | None = None


def _create_expectation(entry: ExpectationEntry, path: Path) -> Any:
    """Instantiate the expectation of `entry`. `path` is used only in error messages."""
    from great_expectations.expectations.registry import (
        get_expectation_impl,
        list_registered_expectation_implementations,
    )

    if entry.type not in (registered_types := list_registered_expectation_implementations()):
        suggestion = format_suggestion(entry.type, registered_types)
        raise SettingsError(
            f"{path}: Great Expectations has no expectation {entry.type!r}.{suggestion}"
        )
    try:
        expectation_class: Any = get_expectation_impl(entry.type)
        return expectation_class(**entry.kwargs, description=entry.description)
    except (ValueError, TypeError) as error:
        raise SettingsError(f"{path}: {entry.type}: {error}") from None


def _format_example(row: dict[str, str]) -> str:
    triple = " | ".join(str(row[column]) for column in TRIPLE_COLUMNS)
    return f"({triple}) in {row['file']}" if row["file"] else f"({triple})"


def _format_failure(entry: ExpectationEntry, details: Any) -> str:
    description = entry.description or f"{entry.type} {entry.kwargs}"
    if "unexpected_count" not in details:
        return f"{description} Observed value: {str(details.get('observed_value'))[:200]}."
    message = f"{description} Failed for {details['unexpected_count']:,} of the triples"
    if rows := details.get("partial_unexpected_index_list"):
        message += f", such as {format_list([_format_example(row) for row in rows[:3]])}"
    return f"{message}."


def _evaluate_entry(entry: ExpectationEntry, table: pl.DataFrame, path: Path) -> Any:
    """Return the result of the expectation `entry` on `table`. `path` is used only in errors."""
    from kgcover.validation.suites import run_expectations

    expectation = _create_expectation(entry, path)
    try:
        (result,) = run_expectations(
            "incoming", table, [expectation], [*TRIPLE_COLUMNS, "file"], site_directory=None
        )
    except KgcoverError as error:
        raise SettingsError(
            f"{path}: {error} The columns are {', '.join(VALIDATED_COLUMNS)}."
        ) from None
    return result


def validate_incoming_triples(path: Path, triples: pl.DataFrame, source: str) -> list[str]:
    """Validate `triples` against the expectations at `path`, and return the non-critical failures.

    Raises:
        InputError: If a critical expectation fails.
        SettingsError: If the file is invalid, or an expectation cannot be evaluated.
    """
    try:
        entries = ExpectationsFile.from_yaml(path).expectations if path.exists() else None
    except InputError as error:
        raise SettingsError(str(error)) from None
    if not entries or triples.is_empty():
        return []
    table = triples.with_columns(pl.col("file").cast(str), source=pl.lit(source))
    table = table.select(VALIDATED_COLUMNS)
    failures = []
    for entry in entries:
        result = _evaluate_entry(entry, table, path)
        if not result.success:
            failures.append((entry.severity, _format_failure(entry, result.result)))
    if critical_failures := [message for severity, message in failures if severity == "critical"]:
        heading = "The triples fail the expectations in configs/expectations.yaml."
        raise InputError("\n  ".join([heading, *critical_failures]))
    return [f"Expectation not met: {message}" for _, message in failures]
