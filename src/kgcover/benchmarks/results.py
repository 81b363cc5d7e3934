"""Result types of the benchmarks. The columns of a `ResultTable` depend on the options."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from pydantic import JsonValue

from kgcover.common.records import Record
from kgcover.conformal.metrics import CoverageMetrics

ResultTable = list[dict[str, JsonValue]]


class Method(StrEnum):
    """A conformal method of the comparison. The value is its label in the results."""

    KGCP = "KGCP"
    MCP = "MCP"
    CLUSTERCP = "ClusterCP"
    CONDKGCP = "CondKGCP"
    DEFAULT_BY_PREDICATE = "default, by predicate"
    DEFAULT = "default"

    @property
    def is_default(self) -> bool:
        """Whether this is kgcover's default method, with separate or pooled directions."""
        return self in (Method.DEFAULT, Method.DEFAULT_BY_PREDICATE)


@dataclass(frozen=True)
class MethodEvaluation:
    """The test metrics of one method with one nonconformity score.

    Attributes:
        ablation: The label of the ablation, or None for the unmodified method.
        phi: CondKGCP's minimum partition size. None for other methods.
        gamma: CondKGCP's rank-error weight. None for other methods.
        coverages: The coverage of each predicate.
    """

    score_name: str
    method: Method
    ablation: str | None
    metrics: CoverageMetrics
    phi: int | None
    gamma: float | None
    coverages: list[float]

    def to_row(self) -> dict[str, Any]:
        """Return the evaluation as a row of a `ResultTable`."""
        return {
            "score": self.score_name,
            "method": f"{self.method}: {self.ablation}" if self.ablation else self.method.value,
            **asdict(self.metrics),
            "phi": self.phi,
            "gamma": self.gamma,
            "coverages": self.coverages,
        }


class ComparisonResult(Record):
    """The result of `kgcover benchmark`.

    Attributes:
        halvings: The number of random calibration/evaluation splits of the test queries.
        left_out: The number of test triples dropped for an entity or predicate absent from train.
        mrr: The filtered test MRR, without ("embeddings") and with ("graph") the reranker.
        mrr_with_unknown: The same, with each dropped triple counted as a reciprocal rank of 0.
        rows: The metrics of each score, method and ablation at the target coverage `target`.
        targets: The metrics at each of `TARGET_COVERAGES`.
        page: The path of the HTML page.
    """

    dataset: str
    model: str
    training_seconds: float
    target: float
    halvings: int
    left_out: int
    mrr: dict[str, float]
    mrr_with_unknown: dict[str, float]
    rows: ResultTable
    targets: ResultTable
    page: str


class ReplayResult(Record):
    """The result of `kgcover replay`.

    Attributes:
        days: The length of a step.
        policies: One summary row per policy.
        steps: One row per policy and step.
        page: The path of the HTML page.
    """

    file: str
    start: str
    days: int
    target: float
    policies: ResultTable
    steps: ResultTable
    page: str
