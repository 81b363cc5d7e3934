"""Measure command times and disk usage after a week and after a year of hourly batches.

Each batch has 20 constructed triples: a triple of the graph with the head of another triple of the
same predicate. For speed, up to three weeks of batches are evaluated at once and stored as hourly
monitoring checks, followed by one `run`. The last day before each timing uses the real commands.

Usage: python benchmarks/year.py DATASET NEW_DIRECTORY
"""

import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import polars as pl

import kgcover
from kgcover.benchmarks.datasets import read_splits
from kgcover.benchmarks.interface_timing import TimingRecorder, hold_out_triples
from kgcover.data.batches import TRIPLE_COLUMNS
from kgcover.data.triple_log import TripleLog
from kgcover.monitoring.evaluation import evaluate_new_triples
from kgcover.monitoring.ledger import LedgerPosition
from kgcover.workspace.paths import Workspace

BATCH_SIZE = 20
HOURS_PER_WEEK = 168
REPEAT_COUNT = 3
COMMANDS = ("add", "monitor", "run", "status", "report")


def generate_batches(triples: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Return batches of new triples, made by shuffling heads within each predicate."""
    shuffled_tables = [
        triples.with_columns(pl.col("head").shuffle(seed).over("predicate")) for seed in range(20)
    ]
    new_triples = (
        pl.concat(shuffled_tables)
        .unique()
        .join(triples, TRIPLE_COLUMNS, "anti")
        .sort(TRIPLE_COLUMNS)
    )
    return new_triples.sample(fraction=1, shuffle=True, seed=0).iter_slices(BATCH_SIZE)


def simulate_weeks(
    workspace: Workspace, hourly_batches: Iterator[pl.DataFrame], week_count: int
) -> None:
    """Write `week_count` weeks of batches and checks directly to storage, then `run` once."""
    previous_batch = workspace.batches.get_last_batch()
    for _ in range(week_count * HOURS_PER_WEEK):
        empty_columns = {
            "date": pl.lit(None, pl.Date),
            "step": pl.lit(None, pl.Int64),
            "file": pl.lit(""),
        }
        workspace.batches.append(next(hourly_batches).with_columns(retract=0, **empty_columns))
    live_release = workspace.releases.require_live()
    log = TripleLog.read(workspace.batches)
    outcomes = evaluate_new_triples(
        live_release, log, workspace.read_outcomes(), previous_batch, None
    ).with_columns(check="batch")
    for (batch,), rows in sorted(outcomes.partition_by("batch", as_dict=True).items()):
        workspace.ledger.append(rows, LedgerPosition(batch))
    if kgcover.run(workspace)["action"] == "held":
        # The first model classifies these triples as noise; a manual recalibration accepts them.
        kgcover.recalibrate(workspace)


def run_hourly_commands(workspace: Workspace, hourly_batches: Iterator[pl.DataFrame]) -> None:
    """Add and monitor 24 batches through the public API, then `run`."""
    for _ in range(24):
        kgcover.add(workspace, next(hourly_batches))
        kgcover.monitor(workspace)
    kgcover.run(workspace)


def measure_disk_megabytes(directory: Path) -> float:
    return int(subprocess.check_output(["du", "-sk", directory]).split()[0]) / 1024


def time_commands(root: Path, hourly_batches: Iterator[pl.DataFrame]) -> None:
    recorder = TimingRecorder(root)
    for _ in range(REPEAT_COUNT):
        next(hourly_batches).write_csv(root / "batch.csv")
        for command in COMMANDS:
            arguments = ["batch.csv"] if command == "add" else []
            recorder.time_cli(command, command, *arguments)
    medians = {
        name: round(
            statistics.median(row["seconds"] for row in recorder.rows if row["feature"] == name), 2
        )
        for name in COMMANDS
    }
    print(root.name, medians, f"{measure_disk_megabytes(root):.0f} MB")


if __name__ == "__main__":
    triples = pl.concat(read_splits(sys.argv[1]))
    output_directory = Path(sys.argv[2])
    initial_triples, held_out = hold_out_triples(triples)
    hourly_batches = generate_batches(triples)
    workspace = kgcover.init(output_directory / "year")
    kgcover.add(workspace, initial_triples)
    kgcover.run(workspace)
    initial_megabytes = measure_disk_megabytes(workspace.root)
    kgcover.add(workspace, held_out[:10])
    kgcover.run(workspace)
    print(
        f"Disk growth from 10 drift-free triples: "
        f"{measure_disk_megabytes(workspace.root) - initial_megabytes:.2f} MB",
        flush=True,
    )
    simulate_weeks(workspace, hourly_batches, 1)
    run_hourly_commands(workspace, hourly_batches)
    shutil.copytree(workspace.root, output_directory / "week")
    for _ in range(17):
        simulate_weeks(workspace, hourly_batches, 3)
    run_hourly_commands(workspace, hourly_batches)
    for name in ("week", "year"):
        time_commands(output_directory / name, hourly_batches)
