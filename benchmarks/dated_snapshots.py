"""Assign constructed dates to the snapshots of a growing graph.

The output is for `kgcover replay --start 2020-01-02`. The first snapshot has one date. Each later
one is split into two random halves, dated a week apart.

Usage: python benchmarks/dated_snapshots.py SNAPSHOTS_DIRECTORY OUTPUT.csv
"""

import sys
from datetime import date
from pathlib import Path

import polars as pl

from kgcover.benchmarks.datasets import read_splits

if __name__ == "__main__":
    tables = []
    for snapshot_index, directory in enumerate(sorted(Path(sys.argv[1]).glob("snapshot-*"))):
        triples = pl.concat(read_splits(str(directory))).sample(fraction=1, shuffle=True, seed=0)
        week = (2 * snapshot_index - pl.int_range(pl.len()) % 2).clip(0)
        tables.append(triples.with_columns(date=date(2020, 1, 1) + pl.duration(weeks=week)))
    pl.concat(tables).write_csv(sys.argv[2])
