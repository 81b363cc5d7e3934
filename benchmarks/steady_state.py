"""Measure false alarms, unnecessary recalibrations and the warm start on a random holdout.

Usage: python benchmarks/steady_state.py DATASET_DIRECTORY
"""

import shutil
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

import kgcover
from kgcover.benchmarks.datasets import read_splits
from kgcover.benchmarks.interface_timing import hold_out_triples
from kgcover.conformal.calibration_scores import CalibrationScores
from kgcover.data.queries import AnswerIndex, Queries
from kgcover.data.splitting.cutoffs import TrainingCutoff
from kgcover.data.triple_log import TripleLog
from kgcover.data.triples import TripleSet
from kgcover.models.evaluation import compute_filtered_mrr
from kgcover.models.serialization import load_model
from kgcover.models.training import ParentModel, train_model
from kgcover.monitoring.assessment import compute_coverage_readings
from kgcover.pipeline.splitting import create_splitter
from kgcover.registry.loading import load_calibration
from kgcover.settings import Settings
from kgcover.validation.exchangeability import build_score_table, compute_exchangeability_p_values

BATCH_SIZES = (20, 200, 20_000)
MAX_CHECKS = 20
PERMUTATION_COUNT = 8
SUITE_RUN_COUNT = 100
rng = np.random.default_rng(0)
settings = Settings()


def copy_workspace(base_workspace: kgcover.Workspace) -> kgcover.Workspace:
    directory = base_workspace.root.with_name("copy")
    shutil.rmtree(directory, ignore_errors=True)
    return kgcover.Workspace(shutil.copytree(base_workspace.root, directory))


def measure_false_alarms(workspace: kgcover.Workspace, held_out: pl.DataFrame) -> None:
    """Count alarms over many orderings of the outcomes of relations that meet their target."""
    kgcover.add(workspace, held_out)
    kgcover.monitor(workspace)
    guarantees = workspace.releases.require_live().guarantees
    outcomes = workspace.ledger.read_rows([]).filter(outcome="answerable")
    outcomes = outcomes.filter(pl.col("covered").mean().over("group") >= pl.col("target"))
    for batch_size in BATCH_SIZES:
        for sort_column in (None, "head", "tail"):
            alarm_count = 0
            for seed in range(PERMUTATION_COUNT):
                stream = outcomes[rng.permutation(outcomes.height)]
                if sort_column:
                    stream = stream.sort(pl.col(sort_column).hash(seed), "predicate")
                stream = stream.with_columns(batch=pl.int_range(pl.len()) // (2 * batch_size))
                stream = stream[rng.permutation(stream.height)].sort("batch", maintain_order=True)
                alarm_count += sum(
                    reading.alarm
                    for reading in compute_coverage_readings(stream, guarantees, settings.monitor)
                )
            print(
                f"batch size {batch_size}, sorted by {sort_column}: "
                f"{alarm_count} alarms in {PERMUTATION_COUNT * outcomes.height} outcomes"
            )


def measure_recalibration_rate(base_workspace: kgcover.Workspace, held_out: pl.DataFrame) -> None:
    """Print the monitoring checks that recommend an action, by batch size and row order."""
    for order in ("shuffled", "sorted"):
        workspace = copy_workspace(base_workspace)
        start = 0
        for batch_size in BATCH_SIZES:
            check_count = min(MAX_CHECKS, (held_out.height - start) // batch_size)
            triples = held_out[start : start + check_count * batch_size]
            start += triples.height
            if order == "sorted":
                triples = triples.sort(triples.columns)
            reason_by_check = {}
            for check_index, batch in enumerate(triples.iter_slices(batch_size)):
                kgcover.add(workspace, batch)
                result = kgcover.monitor(workspace)
                if result["recommended"] != "none":
                    reason_by_check[check_index] = result["reason"]
                    if check_index + 1 < check_count:
                        kgcover.recalibrate(workspace)
            print(
                f"batch size {batch_size}, {order}: {check_count} checks; "
                f"recommendations by check: {reason_by_check}"
            )


def measure_exchangeability_failures(base_workspace: kgcover.Workspace) -> None:
    """Count exchangeability failures with calibration and test scores permuted per relation."""
    calibration_scores, _, _ = load_calibration(
        base_workspace.candidate_directory / "calibration.safetensors"
    )
    test_scores = CalibrationScores.load(base_workspace.candidate_directory / "test.safetensors")
    relation_ids = np.append(calibration_scores.group_ids, test_scores.group_ids)
    scores = np.append(calibration_scores.scores, test_scores.scores)
    failure_count = 0
    for _ in range(SUITE_RUN_COUNT):
        shuffled_order = np.lexsort((rng.random(len(relation_ids)), relation_ids))
        scores[np.argsort(relation_ids, kind="stable")] = scores[shuffled_order]
        permuted_samples = (
            replace(calibration_scores, scores=scores[: len(calibration_scores)]),
            replace(test_scores, scores=scores[len(calibration_scores) :]),
        )
        relations = pl.DataFrame({"target": np.full(relation_ids.max() + 1, 0.9)})
        table = compute_exchangeability_p_values(build_score_table(*permuted_samples, relations))
        failure_count += (table["adjusted_p_value"] < settings.check.significance).any()
    print(f"{failure_count} of {SUITE_RUN_COUNT} exchangeability suites fail")


def measure_warm_start(workspace: kgcover.Workspace, held_out: pl.DataFrame) -> None:
    """Compare a warm start with training from scratch after the graph grows by 10%."""
    live_release = workspace.releases.require_live()
    added_count = kgcover.status(workspace)["facts"] // 10
    kgcover.add(workspace, held_out[:added_count])
    cutoffs = live_release.manifest.cutoffs.copy_with(
        training=TrainingCutoff(last_batch=2, parent=live_release.name), last_context_batch=2
    )
    splitter = create_splitter(workspace, TripleLog.read(workspace.batches), settings, cutoffs)
    test_triples = splitter.log.encode(held_out[added_count:])
    test_triples = test_triples[(test_triples >= 0).all(1)]
    known_answers = AnswerIndex(np.vstack([splitter.log.build_snapshot().triples, test_triples]))
    parent = ParentModel(
        load_model(live_release.get_verified_path("model.safetensors")),
        TripleSet.load(live_release.get_verified_path("training.safetensors")),
    )
    for name, initialization in (("warm start", parent), ("from scratch", None)):
        start_time = time.perf_counter()
        model, _ = train_model(splitter.training, settings.train, initialization)
        seconds = time.perf_counter() - start_time
        entity_count = splitter.training.entity_count
        mrr = compute_filtered_mrr(
            model, Queries.from_triples(test_triples), known_answers, entity_count
        )
        print(
            f"{name}: {seconds:.0f} s, filtered MRR {mrr:.3f} on {len(test_triples)} unseen triples"
        )


if __name__ == "__main__":
    initial_triples, held_out = hold_out_triples(
        pl.concat(read_splits(sys.argv[1])), holdout_divisor=7
    )
    with tempfile.TemporaryDirectory() as directory:
        base_workspace = kgcover.init(Path(directory, "origin"), versioned=False)
        kgcover.add(base_workspace, initial_triples)
        kgcover.run(base_workspace)
        measure_warm_start(copy_workspace(base_workspace), held_out)
        measure_false_alarms(copy_workspace(base_workspace), held_out)
        measure_exchangeability_failures(base_workspace)
        measure_recalibration_rate(base_workspace, held_out)
