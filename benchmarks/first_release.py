"""Time each feature on one graph, starting from `add`, and measure coverage on held-out triples.

A random 5% of the triples are held out, or about 15,000 of a larger graph.

Usage: python benchmarks/first_release.py FILE_OR_DATASET NEW_WORKSPACE [text] [only]

`text` also adds the dataset's entity names and texts. `only` skips the timing of later batches.
"""

import json
import sys
from pathlib import Path

import polars as pl

import kgcover
from kgcover.benchmarks.datasets import read_splits
from kgcover.benchmarks.interface_timing import (
    TimingRecorder,
    hold_out_triples,
    measure_holdout_coverage,
    time_query_commands,
    time_update_commands,
)
from kgcover.data.readers.dispatch import read_triples
from kgcover.settings import ReadOptions

HOLDOUT_SIZE = 15_000

if __name__ == "__main__":
    source = Path(sys.argv[1]).resolve()
    tables = (
        read_splits(str(source))
        if source.is_dir()
        else [read_triples(source, ReadOptions()).triples]
    )
    triples = pl.concat(tables)
    initial_triples, held_out = hold_out_triples(triples, max(20, triples.height // HOLDOUT_SIZE))
    workspace = kgcover.init(sys.argv[2])
    known_triple = initial_triples.row(0)
    initial_triples.write_csv(workspace.root / "known.csv")
    held_out.write_csv(workspace.root / "held.csv")
    del tables, triples, initial_triples
    recorder = TimingRecorder(workspace.root)
    recorder.time_cli("add", "add", "known.csv")
    if "text" in sys.argv[3:]:
        kgcover.add_names(workspace, *sorted(source.glob("entity_*")))
    recorder.time_cli("first release", "run")
    print(*map(json.dumps, measure_holdout_coverage(workspace, held_out)), sep="\n", flush=True)
    time_query_commands(recorder, known_triple, held_out)
    if "only" not in sys.argv[3:]:
        time_update_commands(recorder, held_out)
    print(*map(json.dumps, recorder.rows), sep="\n")
