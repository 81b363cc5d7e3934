"""Timing of each feature through each interface, on a graph with a random 5% held out."""

import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import kgcover
from kgcover.benchmarks.datasets import collect_labels, load_dataset, read_splits
from kgcover.benchmarks.results import ResultTable
from kgcover.common.arrays import hash_columns
from kgcover.common.files import write_json
from kgcover.data.batches import TRIPLE_COLUMNS
from kgcover.data.encoding import encode_triples
from kgcover.data.splitting.equivalence_classes import (
    compute_equivalence_keys,
    detect_inverse_predicates,
)
from kgcover.errors import InputError, KgcoverError
from kgcover.pipeline.stages import STAGES
from kgcover.workspace.processes import build_subprocess_environment

logger = logging.getLogger(__name__)

MAX_BATCH_SIZE = 2000
MAX_BULK_QUERIES = 10_000
FLOW_SCRIPT_TEMPLATE = "from flows import jobs; jobs.{}()"
BENCHMARK_PARTS = ("scoring", "training", "interfaces")
# Runs the command in its arguments, and prints its peak RSS (bytes on macOS, otherwise KiB).
LAUNCHER_SCRIPT = """import resource, subprocess, sys
code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print("", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)"""


def hold_out_triples(
    triples: pl.DataFrame, holdout_divisor: int = 20
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the (retained, held-out) triples, each in pseudorandom order.

    About 1 / `holdout_divisor` of the triples are held out. A triple and its inverse triples are
    always on the same side.
    """
    triples = triples.select(TRIPLE_COLUMNS).unique().sort(TRIPLE_COLUMNS)
    triple_ids = encode_triples(triples, *collect_labels(triples))
    class_hashes = hash_columns(
        compute_equivalence_keys(triple_ids, detect_inverse_predicates(triple_ids)), 5
    )
    order = np.argsort(class_hashes)
    is_held_out = class_hashes[order] % np.uint64(holdout_divisor) == 0
    return triples[order].filter(~is_held_out), triples[order].filter(is_held_out)


class TimingRecorder:
    """Collects rows of feature, interface, seconds, and the largest process's peak memory."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.rows: list[dict[str, Any]] = []

    def record_timing(
        self, feature: str, interface: str, seconds: float, peak_megabytes: float | None = None
    ) -> None:
        logger.info(f"{feature} ({interface}): {seconds:.3f} s")
        self.rows.append(
            {
                "feature": feature,
                "interface": interface,
                "seconds": seconds,
                "peak_mb": peak_megabytes,
            }
        )

    def time_process(self, feature: str, interface: str, *command: Any) -> None:
        """Run `command` in the workspace, and record its wall time and peak memory."""
        start = time.perf_counter()
        prefect_variables = {
            "PREFECT_HOME": str(self.root / ".kgcover" / "prefect"),
            "PREFECT_API_URL": "",
        }
        with tempfile.TemporaryFile() as log_file:
            # A child's peak RSS includes its parent's memory, so a small launcher starts it.
            exit_status = subprocess.call(
                [sys.executable, "-c", LAUNCHER_SCRIPT, *map(str, command)],
                cwd=self.root,
                env=build_subprocess_environment() | prefect_variables,
                stdout=log_file,
                stderr=log_file,
            )
            seconds = time.perf_counter() - start
            log_file.seek(0)
            output = log_file.read().decode(errors="replace")
        if exit_status:
            raise KgcoverError(f"{feature} ({interface}) failed:\n{output[-2000:]}")
        rss_units_per_megabyte = 2**20 if sys.platform == "darwin" else 2**10
        peak_megabytes = int(output.split()[-1]) / rss_units_per_megabyte
        self.record_timing(feature, interface, seconds, peak_megabytes)

    def time_cli(self, feature: str, *arguments: Any) -> None:
        """Time the `kgcover` command with `arguments`."""
        self.time_process(feature, "CLI", "kgcover", *arguments)

    def time_call(self, feature: str, function: Callable[[], Any], repeat_count: int = 1) -> Any:
        """Record the mean time of `repeat_count` calls of `function`; return the last result."""
        start = time.perf_counter()
        results = [function() for _ in range(repeat_count)]
        self.record_timing(feature, "Python", (time.perf_counter() - start) / repeat_count)
        return results[-1]


def measure_holdout_coverage(
    workspace: kgcover.Workspace, held_out: pl.DataFrame
) -> list[dict[str, Any]]:
    """Measure the live release on `held_out` triples, with one row per query direction.

    A row has the coverage, the mean set size, and in "own" the fraction of answer sets that are
    calibrated for their predicate. Unanswerable queries are excluded.
    """
    predictor = kgcover.load(workspace)
    rows = []
    for direction in ("tail", "head"):
        answerable = held_out.filter(pl.col(direction).is_in(predictor.entities))
        replies_with_truth = zip(
            predictor.stream(answerable.with_columns(pl.lit("?").alias(direction))),
            answerable[direction],
            strict=True,
        )
        outcomes = [
            (
                any(answer["entity"] == true_answer for answer in reply["answers"]),
                len(reply["answers"]),
                reply["guarantee"] == "own",
            )
            for reply, true_answer in replies_with_truth
            if "answers" in reply
            if "error" not in reply
        ]
        means = dict(
            zip(("coverage", "mean_size", "own"), np.mean(outcomes, 0).tolist(), strict=True)
        )
        rows.append({"asking_for": direction, "facts": len(outcomes), **means})
    return rows


def time_query_commands(
    recorder: TimingRecorder, known_triple: tuple[str, ...], held_out: pl.DataFrame
) -> None:
    """Time querying, triple checking and proposing, through the CLI and the Python API.

    `known_triple` is any triple of the graph. The single queries come from different `held_out`
    triples, so that they measure scoring and not a cache.
    """
    root = recorder.root
    head, predicate, tail = known_triple
    bulk_triples = held_out.head(MAX_BULK_QUERIES)
    is_head_query = pl.int_range(pl.len()) % 2 == 0
    query_columns = {"head": pl.when(is_head_query).then(pl.lit("?")).otherwise("head")}
    query_columns["tail"] = pl.when(is_head_query).then("tail").otherwise(pl.lit("?"))
    bulk_triples.with_columns(**query_columns).write_csv(root / "queries.csv")
    ask_arguments = "ask", "--head", head, "--predicate", predicate
    recorder.time_cli("ask", *ask_arguments)
    recorder.time_cli("ask, with evidence", *ask_arguments, "--explain")
    recorder.time_cli("check a fact", *ask_arguments, "--tail", tail)
    recorder.time_cli(
        f"ask {bulk_triples.height:,} queries", "ask", "--queries", "queries.csv", "--json"
    )
    predictor = recorder.time_call("load", lambda: kgcover.load(root))
    recorder.time_call(
        f"ask {bulk_triples.height:,} queries",
        lambda: sum(1 for _ in predictor.stream(root / "queries.csv")),
    )
    single_triples = cycle(held_out.tail(100).rows())
    recorder.time_call("ask", lambda: predictor.ask_many([(*next(single_triples)[:2], "?")]), 100)
    triples_to_check = held_out.head(1000)
    recorder.time_call(
        f"check {triples_to_check.height:,} facts", lambda: predictor.ask_many(triples_to_check)
    )
    recorder.time_cli("propose", "propose", "--top", 100)
    recorder.time_call("propose again", lambda: kgcover.propose(root, 100))


def time_update_commands(recorder: TimingRecorder, held_out: pl.DataFrame) -> None:
    """Time adding, monitoring, reporting, recalibrating and reviewing, with `held_out` triples."""
    root = recorder.root
    batch_size = min(MAX_BATCH_SIZE, held_out.height // 4)
    recorder.time_cli("run, nothing new", "run")
    recorder.time_process("run, nothing new", "dvc repro", "dvc", "repro")
    recorder.time_cli("status", "status")
    held_out[:batch_size].write_csv(root / "batch.csv")
    recorder.time_cli(f"add {batch_size:,} facts", "add", "batch.csv")
    recorder.time_cli(f"monitor {batch_size:,} facts", "monitor")
    recorder.time_cli("report", "report")
    recorder.time_cli("recalibrate", "recalibrate")
    recorder.time_call(
        f"add {batch_size:,} facts",
        lambda: kgcover.add(root, held_out[batch_size : 2 * batch_size]),
    )
    recorder.time_call(f"monitor {batch_size:,} facts", lambda: kgcover.monitor(root))
    recorder.time_call("report", lambda: kgcover.report(root))
    recorder.time_call("recalibrate", lambda: kgcover.recalibrate(root))
    kgcover.add(root, held_out[2 * batch_size : 3 * batch_size])
    for flow_name in ("monitor", "recalibrate"):
        recorder.time_process(
            flow_name,
            "flow, with a temporary server",
            sys.executable,
            "-c",
            FLOW_SCRIPT_TEMPLATE.format(flow_name),
        )
    held_out[3 * batch_size :][:10].with_columns(verdict=pl.lit("accepted")).write_csv(
        root / "review.csv"
    )
    recorder.time_cli("review 10 facts", "review", "review.csv")
    recorder.time_cli("run after those", "run")


def time_interfaces(triples: pl.DataFrame) -> dict[str, list[dict[str, Any]]]:
    """Build a temporary workspace from `triples`, and return its timings and holdout coverage."""
    initial_triples, held_out = hold_out_triples(triples)
    with tempfile.TemporaryDirectory() as directory:
        workspace = kgcover.init(directory)
        recorder = TimingRecorder(workspace.root)
        initial_triples.write_csv(Path(directory, "known.csv"))
        recorder.time_cli("help", "--help")
        recorder.time_cli(f"add {initial_triples.height:,} facts", "add", "known.csv")
        for stage in STAGES:
            recorder.time_process(stage, "dvc repro", "dvc", "repro", "--single-item", stage)
        recorder.time_cli("put the candidate live", "run")
        coverage_rows = measure_holdout_coverage(workspace, held_out)
        time_query_commands(recorder, initial_triples.row(0), held_out)
        time_update_commands(recorder, held_out)
    return {"interfaces": recorder.rows, "held_back": coverage_rows}


def run_speed_benchmark(
    source: str, parts: list[str], target_mrr: float, output_directory: Path
) -> dict[str, ResultTable]:
    """Run the selected `parts` on the dataset `source`, and write JSON to `output_directory`.

    `target_mrr` is the filtered validation MRR that the training benchmark aims for.
    """
    for part in parts:
        if part not in BENCHMARK_PARTS:
            raise InputError(f"--parts: {part!r} is not one of {', '.join(BENCHMARK_PARTS)}.")
    dataset = load_dataset(source)
    result: dict[str, ResultTable] = {}
    if "interfaces" in parts:
        result |= time_interfaces(pl.concat(read_splits(source)))
    if "scoring" in parts:
        from kgcover.benchmarks.pykeen_timing import time_scoring

        result["scoring"] = time_scoring(dataset)
    if "training" in parts:
        from kgcover.benchmarks.pykeen_timing import time_training

        result["training"] = time_training(dataset, target_mrr)
    write_json(output_directory / f"speed-{dataset.name}.json", result)
    return result
