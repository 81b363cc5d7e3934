"""The exchangeability test as a custom Expectation.

Answers for the directed relations that fail it carry a warning.
"""

from typing import Any, ClassVar

import polars as pl
from great_expectations.core.metric_domain_types import MetricDomainTypes
from great_expectations.execution_engine import PandasExecutionEngine
from great_expectations.expectations.expectation import BatchExpectation
from great_expectations.expectations.metrics.metric_provider import metric_value
from great_expectations.expectations.metrics.table_metric_provider import TableMetricProvider
from great_expectations.render import LegacyDiagnosticRendererType, RenderedTableContent
from great_expectations.render.renderer.renderer import renderer

from kgcover.common.formatting import format_cell
from kgcover.validation.exchangeability import compute_exchangeability_p_values

METRIC_NAME = "table.exchangeability"
COLUMN_HEADERS = {
    "predicate": "Predicate",
    "direction": "Direction",
    "calibration_facts": "Calibration triples",
    "test_facts": "Test triples",
    "adjusted_p_value": "Adjusted p-value (small: the score distributions differ)",
}
MAX_RENDERED_ROWS = 200


class ExchangeabilityMetric(TableMetricProvider):
    """A table metric with one row of p-values per tested directed relation.

    The batch is a table from `build_score_table`.
    """

    metric_name = METRIC_NAME

    @metric_value(engine=PandasExecutionEngine)
    def _pandas(cls, execution_engine: Any, metric_domain_kwargs: Any, **_: Any) -> Any:
        scores, *_rest = execution_engine.get_compute_domain(
            metric_domain_kwargs, domain_type=MetricDomainTypes.TABLE
        )
        return compute_exchangeability_p_values(pl.from_pandas(scores)).to_dicts()


class ExpectScoresToBeExchangeable(BatchExpectation):
    """Expect each directed relation's calibration and test scores to have the same distribution.

    Without drift, the probability that any relation fails is at most `significance`.
    """

    significance: float
    metric_dependencies: ClassVar[tuple[str, ...]] = (METRIC_NAME,)
    success_keys: ClassVar[tuple[str, ...]] = ("significance",)

    def _validate(
        self, metrics: Any, runtime_configuration: Any = None, execution_engine: Any = None
    ) -> Any:
        rows = metrics[METRIC_NAME]
        # Negated, so that a NaN p-value fails.
        failed = [row for row in rows if not row["adjusted_p_value"] >= self.significance]
        summary = f"{len(failed):,} of {len(rows):,} differ"
        details = {"tested": len(rows), "failed": sorted(failed, key=lambda row: row["p_value"])}
        return {"success": not failed, "result": {"observed_value": summary, "details": details}}

    @classmethod
    @renderer(renderer_type=LegacyDiagnosticRendererType.UNEXPECTED_TABLE)
    def _diagnostic_unexpected_table_renderer(cls, result: Any = None, **_: Any) -> Any:
        """Render the failed relations, with the diagnostics of their calibration and test sets."""
        if not (failed := result.result.get("details", {}).get("failed")):
            return None
        non_diagnostic_keys = {*COLUMN_HEADERS, "group", "p_value"}
        keys = [*COLUMN_HEADERS, *(key for key in failed[0] if key not in non_diagnostic_keys)]
        headers = [COLUMN_HEADERS.get(key, key.replace("_", " ").capitalize()) for key in keys]
        cells = [[format_cell(row[key]) for key in keys] for row in failed[:MAX_RENDERED_ROWS]]
        return [RenderedTableContent(content_block_type="table", header_row=headers, table=cells)]
