"""Terminal output, and the definitions of the metrics that commands print.

User-supplied text is never interpreted as markup or as escape sequences.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kgcover.common.formatting import escape_control_characters, format_cell

# The text for each JSON value of `guarantee`.
GUARANTEE_LABELS = {"own": "calibrated", "borrowed": "approximate"}


def print_line(text: str = "") -> None:
    """Print `text` with its control characters escaped."""
    print(escape_control_characters(text))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print `rows` under `header`, with numeric columns right-aligned."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    rows = list(rows)
    numeric_flags = [
        any(isinstance(row[index], int | float) for row in rows) for index in range(len(header))
    ]
    columns = (
        Column(name, justify="right" if is_numeric else "left", overflow="fold")
        for name, is_numeric in zip(header, numeric_flags, strict=True)
    )
    rich_table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        rich_table.add_row(*(Text(format_cell(value)) for value in row))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(rich_table)


COVERAGE_LEGEND = "fraction of queries whose answer set contains the true answer"
MEAN_SET_SIZE_LEGEND = "mean number of answers per query"
DIRECTION_LEGEND = "the entity that the query predicts"
GUARANTEE_LEGEND = "calibrated for this predicate, or only approximate"
RANK_LEGEND = "position of the answer among all candidates (1 is best)"
MRR_LEGEND = "mean reciprocal rank of the true answer, with other known answers filtered out"

ANSWER_SET_LEGEND = {
    "coverage": "probability that the set contains the answer, for a random missing triple",
    "score": "softmax probability among the candidates",
}
TRIPLE_CHECK_LEGEND = {
    "direction": DIRECTION_LEGEND,
    "rank": RANK_LEGEND,
    "set size": "number of answers in the query's answer set",
    "p-value": "fraction of calibration triples that score as badly or worse (small is unusual)",
    "guarantee": GUARANTEE_LEGEND,
}
BATCHES_LEGEND = {
    "step": "integer timestamp, for triples that have an order but no date",
    "added": "number of triples that the batch adds",
    "origin": "whether the batch is marked as proposed by kgcover or as independent",
}
PROPOSALS_LEGEND = {"chance": "estimated probability that the triple is true"}
MISSES_LEGEND = {
    "direction": DIRECTION_LEGEND,
    "rank": RANK_LEGEND,
    "set size": "number of answers in the set that missed it",
}
TEST_METRICS_LEGEND = {
    "coverage": f"{COVERAGE_LEGEND}, on test triples",
    "set size": MEAN_SET_SIZE_LEGEND,
}
GUARANTEE_CHANGES_LEGEND = {
    "direction": DIRECTION_LEGEND,
    "guarantee": GUARANTEE_LEGEND,
    "n": "number of calibration triples",
    **TEST_METRICS_LEGEND,
}
STATUS_LEGEND = {
    "direction": DIRECTION_LEGEND,
    "target": "the coverage that the thresholds are calibrated to reach",
    "guarantee": GUARANTEE_LEGEND,
    "n": "number of calibration triples",
    "expected": "90% interval for the true coverage, given n",
    "coverage": COVERAGE_LEGEND,
    "sample": "number of new or test triples that coverage is measured on",
    "set size": MEAN_SET_SIZE_LEGEND,
}
BENCHMARK_LEGEND = {
    "coverage": COVERAGE_LEGEND,
    "covgap": "mean absolute gap between a predicate's coverage and the target",
    "spread, worst": "standard deviation and minimum of the predicates' coverages",
    "under": "fraction of predicates more than 0.05 below the target",
    "size, size over predicates": "mean set size over queries, and over predicates",
    "empty": "fraction of empty answer sets",
    "phi, gamma": "CondKGCP's minimum partition size and rank-error weight",
    "efficiency rate": "extra answers per 0.01 of covgap removed, relative to KGCP",
    "MRR": MRR_LEGEND,
}
SCENARIOS_LEGEND = {
    "coverage": COVERAGE_LEGEND,
    "own, own coverage": "fraction of queries with a calibrated guarantee, and their coverage",
    "size": MEAN_SET_SIZE_LEGEND,
}
REPLAY_LEGEND = {
    "coverage": COVERAGE_LEGEND,
    "size": MEAN_SET_SIZE_LEGEND,
    "unanswerable": "fraction of queries with an unknown entity or predicate, or an excluded type",
    "unanswerable at start, unanswerable at end": "the same, in the first and the last block",
    "worst four weeks": "lowest coverage in a four-week block",
    "groups kept": "fraction of well-sampled directed relations at most 0.05 below the target",
    "own at end": "fraction of the last block's queries with a calibrated guarantee",
}
# By the name of the table in the result of `kgcover speed`.
SPEED_LEGEND = {
    "interfaces": {"peak mb": "peak resident memory of the largest process, in MiB"},
    "held_back": {
        "coverage": COVERAGE_LEGEND,
        "mean size": MEAN_SET_SIZE_LEGEND,
        "own": "fraction of queries with a calibrated guarantee",
    },
    "scoring": {
        "queries a second": "kgcover's scoring throughput",
        "pykeen, bare product": "queries per second of PyKEEN, and of a plain matrix product",
        "times pykeen, share of bare": "kgcover's throughput divided by each of those",
        "calibration over bare": "time to compute calibration scores, relative to the product",
    },
    "training": {"validation mrr": MRR_LEGEND},
}


def print_definitions(legend: Mapping[str, str]) -> None:
    """Print one indented line for each term in `legend`."""
    for term, definition in legend.items():
        print_line(f"  {term}: {definition}")
