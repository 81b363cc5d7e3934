"""Measure the benefit of entity texts through `add`, `names`, `run` and `ask` on a 5% holdout.

Usage: python benchmarks/text.py DATASET_DIRECTORY NODES NEW_WORKSPACE CASE...

A case is a value of score.text, `shuffled` (`words` with the texts permuted among the entities) or
`half` (`words` with texts for half of the entities). Each case gets its own workspace.
"""

import json
import random
import sys
from pathlib import Path

import polars as pl

import kgcover
from kgcover.benchmarks.datasets import read_all_triples
from kgcover.benchmarks.holdout import group_inverse_triples
from kgcover.benchmarks.interface_timing import TimingRecorder, measure_holdout_coverage
from kgcover.data.batches import TRIPLE_COLUMNS
from kgcover.data.readers.dispatch import read_nodes
from kgcover.settings import ReadOptions
from kgcover.workspace.scaffold import update_settings

HOLDOUT_DIVISOR = 20

if __name__ == "__main__":
    source, node_file, output_directory, *cases = sys.argv[1:]
    equivalence_classes = group_inverse_triples(sorted(read_all_triples(source)))
    random.Random(0).shuffle(equivalence_classes)
    holdout_count = len(equivalence_classes) // HOLDOUT_DIVISOR
    initial_triples = pl.DataFrame(
        [triple for members in equivalence_classes[holdout_count:] for triple in members],
        TRIPLE_COLUMNS,
        orient="row",
    )
    test_triples = pl.DataFrame(
        [members[0] for members in equivalence_classes[:holdout_count]],
        TRIPLE_COLUMNS,
        orient="row",
    )
    nodes = read_nodes(node_file, ReadOptions()).nodes
    variants = {
        "shuffled": nodes.with_columns(pl.col("id").shuffle(0)),
        "half": nodes.sample(fraction=0.5, seed=0),
    }
    for case in cases:
        workspace = kgcover.init(Path(output_directory, Path(case).name))
        update_settings(workspace, {"score.text": "words" if case in variants else case})
        initial_triples.write_csv(workspace.root / "known.csv")
        variants.get(case, nodes).write_csv(workspace.root / "nodes.csv")
        recorder = TimingRecorder(workspace.root)
        recorder.time_cli("add", "add", "known.csv")
        recorder.time_cli("names", "names", "nodes.csv")
        recorder.time_cli("first release", "run")
        coverage_rows = measure_holdout_coverage(workspace, test_triples)
        print(
            *(json.dumps({"case": case} | row) for row in recorder.rows + coverage_rows), sep="\n"
        )
