"""Great Expectations suites that validate the checks' tables and render them as Data Docs."""

from pathlib import Path
from typing import Any

import great_expectations as gx
import great_expectations.expectations as expect
import polars as pl
from great_expectations.data_context.types.base import (
    DataContextConfig,
    InMemoryStoreBackendDefaults,
    ProgressBarsConfig,
)
from great_expectations.validator.exception_info import ExceptionInfo

from kgcover.common.formatting import escape_markup
from kgcover.errors import KgcoverError
from kgcover.validation.data_docs import build_site_config, write_data_docs
from kgcover.validation.expectation import ExpectScoresToBeExchangeable

INTEGRITY_DESCRIPTIONS = {
    "empty": "Each required split has triples.",
    "missing_labels": "Every triple has a head, a predicate and a tail.",
    "duplicates": "No triple is duplicated.",
    "leaks": "No held-out triple, or its inverse, was seen by the model or an ancestor.",
}
SPLIT_COUNT_DESCRIPTION = (
    "There are five splits: training, tuning (validation), calibration, test and graph."
)
EXCHANGEABILITY_DESCRIPTION = (
    "For each predicate and direction, test and calibration triples have the same score "
    "distribution. Otherwise the threshold may not fit new triples, and answers carry a warning."
)


def _create_context(site_name: str, site_directory: Path | None) -> Any:
    """Return an in-memory context, with one Data Docs site if `site_directory` is given."""
    config = DataContextConfig(
        store_backend_defaults=InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
        progress_bars=ProgressBarsConfig(globally=False),
        data_docs_sites={site_name: build_site_config(site_directory)} if site_directory else {},
    )
    return gx.get_context(project_config=config, mode="ephemeral")


def _raise_on_exception(result: Any) -> None:
    """Raise KgcoverError if an exception occurred while `result` was computed.

    Great Expectations catches exceptions, and records them per expectation or per metric.
    """
    exception_info = result.exception_info or {}
    for entry in (exception_info, *exception_info.values()):
        if isinstance(entry, dict | ExceptionInfo) and entry.get("raised_exception"):
            raise KgcoverError(
                f"Great Expectations could not evaluate {result.expectation_config.type}, so "
                f"validation fails: {entry['exception_message']}"
            )


def run_expectations(
    name: str,
    table: pl.DataFrame,
    expectations: list[Any],
    index_columns: list[str],
    site_directory: Path | None,
) -> list[Any]:
    """Validate `table`, and return one result per expectation.

    Args:
        name: The name of the suite and of its data asset.
        table: The data to validate.
        expectations: The expectations of the suite.
        index_columns: The columns that identify an unexpected row in a result.
        site_directory: Where to write Data Docs, or None to write none.

    Raises:
        KgcoverError: If an expectation could not be evaluated. That never counts as a pass.
    """
    context = _create_context(name, site_directory)
    asset = context.data_sources.add_pandas("kgcover").add_dataframe_asset(name)
    definition = gx.ValidationDefinition(
        name=name,
        data=asset.add_batch_definition_whole_dataframe(name),
        suite=context.suites.add(gx.ExpectationSuite(name=name, expectations=expectations)),
    )
    if site_directory:
        # Data Docs render values as raw HTML, so escape them.
        table = table.with_columns(pl.col(pl.String).map_elements(escape_markup, pl.String))
    result_format = {"result_format": "SUMMARY", "unexpected_index_column_names": index_columns}
    definition = context.validation_definitions.add(definition)
    results = definition.run(
        batch_parameters={"dataframe": table.to_pandas()}, result_format=result_format
    ).results
    for result in results:
        _raise_on_exception(result)
    if site_directory:
        write_data_docs(context, site_directory)
    return results


def _format_integrity_failure(result: Any) -> str:
    failed_rows = result.result.get("partial_unexpected_index_list", [])
    split_names = ", ".join(row["split"] for row in failed_rows)
    return f"{result.expectation_config.description} Failed in: {split_names}"


def validate_integrity(table: pl.DataFrame, site_directory: Path) -> list[str]:
    """Validate a table from `count_integrity_violations`, and return a message per failure."""
    expectations: list[Any] = [
        expect.ExpectTableRowCountToEqual(value=5, description=SPLIT_COUNT_DESCRIPTION)
    ]
    for column, description in INTEGRITY_DESCRIPTIONS.items():
        not_null_description = f"The count of {column.replace('_', ' ')} is not null."
        expectations += [
            expect.ExpectColumnValuesToNotBeNull(column=column, description=not_null_description),
            expect.ExpectColumnValuesToBeInSet(
                column=column, value_set=[0], description=description
            ),
        ]
    results = run_expectations("facts", table, expectations, ["split", "facts"], site_directory)
    return [_format_integrity_failure(result) for result in results if not result.success]


def validate_exchangeability(
    scores: pl.DataFrame, significance: float, site_directory: Path
) -> tuple[int, list[int]]:
    """Return the number of directed relations tested, and the ids of those that failed.

    If the expectation fails without naming a relation, all relations count as failed.
    """
    expectation = ExpectScoresToBeExchangeable(
        significance=significance, description=EXCHANGEABILITY_DESCRIPTION
    )
    (result,) = run_expectations(
        "exchangeability", scores, [expectation], ["group"], site_directory
    )
    details = result.result["details"]
    if result.success:
        return details["tested"], []
    failed_relation_ids = sorted(row["group"] for row in details["failed"])
    return details["tested"], failed_relation_ids or scores["group"].to_list()
