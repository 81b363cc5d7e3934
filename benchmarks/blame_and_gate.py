"""Measure the accuracy of root-cause analysis and of the release gate on a real graph.

Usage: python benchmarks/blame_and_gate.py DATASET_DIRECTORY [SEEDS] [RETRAININGS]
"""

import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import kgcover
from kgcover.benchmarks.datasets import read_all_triples
from kgcover.benchmarks.holdout import LabeledTriple, make_holdout_split
from kgcover.workspace.scaffold import update_settings

FILE_COUNT = 12
MAX_TRIPLES_PER_FILE = 150
TripleFiles = list[list[LabeledTriple]]


def shuffle_tails(triples: list[LabeledTriple], rng: random.Random) -> list[LabeledTriple]:
    tails = rng.sample([tail for _, _, tail in triples], len(triples))
    return [(head, p, tail) for (head, p, _), tail in zip(triples, tails, strict=True)]


def corrupt_one_file(files: TripleFiles, corrupt_index: int, rng: random.Random) -> TripleFiles:
    """Shuffle the tails of the file at `corrupt_index`."""
    return [
        shuffle_tails(triples, rng) if index == corrupt_index else triples
        for index, triples in enumerate(files)
    ]


def corrupt_third_of_each_file(
    files: TripleFiles, corrupt_index: int, rng: random.Random
) -> TripleFiles:
    """Shuffle the tails of a third of the triples in every file."""
    return [shuffle_tails(triples[::3], rng) + triples[1::3] + triples[2::3] for triples in files]


def permute_frequent_predicates(
    files: TripleFiles, corrupt_index: int, rng: random.Random
) -> TripleFiles:
    """Cyclically permute the three most frequent predicates in every file."""
    predicate_counts = Counter(predicate for triples in files for _, predicate, _ in triples)
    frequent_predicates = [name for name, _ in predicate_counts.most_common(3)]
    permutation = dict(
        zip(frequent_predicates, frequent_predicates[1:] + frequent_predicates[:1], strict=True)
    )
    return [[(h, permutation.get(p, p), t) for h, p, t in triples] for triples in files]


def copy_workspace(base_workspace: kgcover.Workspace) -> kgcover.Workspace:
    directory = base_workspace.root.with_name("copy")
    shutil.rmtree(directory, ignore_errors=True)
    return kgcover.Workspace(shutil.copytree(base_workspace.root, directory))


def run_root_cause_trial(
    base_workspace: kgcover.Workspace,
    incoming_triples: list[LabeledTriple],
    inject_fault: Callable[[TripleFiles, int, random.Random], TripleFiles],
    seed: int,
) -> str:
    """Add `FILE_COUNT` files altered by `inject_fault`, and summarize the monitoring result."""
    rng = random.Random(seed)
    workspace = copy_workspace(base_workspace)
    triples = rng.sample(
        incoming_triples, min(len(incoming_triples), FILE_COUNT * MAX_TRIPLES_PER_FILE)
    )
    corrupt_index = rng.randrange(FILE_COUNT)
    files = [triples[index::FILE_COUNT] for index in range(FILE_COUNT)]
    for index, rows in enumerate(inject_fault(files, corrupt_index, rng)):
        path = workspace.root / f"{index}.tsv"
        path.write_text("".join("\t".join(triple) + "\n" for triple in rows), encoding="utf-8")
        kgcover.add(workspace, path, confirm=True)
    monitoring_result = kgcover.monitor(workspace)["verdict"]
    assert monitoring_result is not None
    attributed_files = monitoring_result["blamed"]
    if not attributed_files:
        attributed_cause = "none"
    elif inject_fault is corrupt_one_file and attributed_files == [f"{corrupt_index}.tsv"]:
        attributed_cause = "the bad file"
    else:
        attributed_cause = "a wrong file"
    held = monitoring_result["held"] or "nothing"
    return f"{monitoring_result['standing']}, {attributed_cause} blamed, {held} held"


def run_gate_trials(
    base_workspace: kgcover.Workspace, incoming_triples: list[LabeledTriple], retraining_count: int
) -> None:
    """Print the gate's decisions on `retraining_count` normal retrainings and an untrained model.

    The retrainings cycle through a warm start after a `run`, a warm start without one, and training
    from scratch.
    """
    workspace = copy_workspace(base_workspace)
    actions: list[str] = []
    for index in range(retraining_count):
        kgcover.add(workspace, incoming_triples[index::retraining_count], confirm=True)
        if index % 3 == 0 and kgcover.run(workspace)["action"] == "held":
            actions.append("held")
        update_settings(workspace, {"train.seed": index})
        actions.append(kgcover.retrain(workspace, fresh=index % 3 == 2)["action"])
    print("Actions of normal retrainings:", dict(Counter(actions)), flush=True)
    workspace = copy_workspace(base_workspace)
    update_settings(workspace, {"train.learning_rate": 1e-6})
    print(
        "Action for an untrained model:",
        kgcover.run(workspace)["action"],
        kgcover.status(workspace)["held"],
    )


def main(source: str, seed_count: str = "20", retraining_count: str = "10") -> None:
    os.environ["KGCOVER_QUIET"] = "1"
    holdout = make_holdout_split(read_all_triples(source), 0)
    incoming_triples = holdout.incoming_triples + holdout.test_triples
    with tempfile.TemporaryDirectory() as directory:
        base_workspace = kgcover.init(Path(directory, "origin"), versioned=False)
        kgcover.add(base_workspace, holdout.initial_triples, confirm=True)
        kgcover.run(base_workspace)
        for inject_fault in (
            corrupt_one_file,
            corrupt_third_of_each_file,
            permute_frequent_predicates,
        ):
            result_counts = Counter(
                run_root_cause_trial(base_workspace, incoming_triples, inject_fault, seed)
                for seed in range(int(seed_count))
            )
            print(f"{inject_fault.__name__}: {dict(result_counts)}", flush=True)
        run_gate_trials(base_workspace, incoming_triples, int(retraining_count))


if __name__ == "__main__":
    main(*sys.argv[1:])
