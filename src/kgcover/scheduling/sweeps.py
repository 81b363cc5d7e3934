"""Grid search over settings, on a Dask cluster if compute.cluster is set."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from prefect import flow, task
from prefect.artifacts import create_table_artifact
from prefect.task_runners import ThreadPoolTaskRunner

from kgcover.benchmarks.sweep import SweepTrialResult, evaluate_settings
from kgcover.workspace.paths import Workspace

evaluate_settings_task = task(name="Evaluate one combination of settings")(evaluate_settings)


@flow(flow_run_name="Grid search over settings")
def run_trials(root: str, combinations: list[dict[str, object]]) -> list[SweepTrialResult]:
    """Evaluate each combination of setting overrides as a task, and return the results in order."""
    futures = [evaluate_settings_task.submit(root, overrides) for overrides in combinations]
    return [future.result() for future in futures]


def rank_trials(
    combinations: list[dict[str, object]], trial_results: list[SweepTrialResult]
) -> list[dict[str, object]]:
    """Return a row of overrides and metrics for each trial, in ascending order of mean set size.

    Trials with no set size come last.
    """

    def get_set_size(trial: tuple[dict[str, object], SweepTrialResult]) -> float:
        _, metrics = trial
        return math.inf if metrics.tuning_mean_size is None else metrics.tuning_mean_size

    trials = sorted(zip(combinations, trial_results, strict=True), key=get_set_size)
    return [overrides | dict(metrics) for overrides, metrics in trials]


def sweep(root: Path, grid: Mapping[str, Sequence[object]]) -> Any:
    """Evaluate every combination in `grid`, which maps setting names to values.

    Returns one row per combination, in ascending order of mean set size on validation triples.
    """
    combinations = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    runner: Any = ThreadPoolTaskRunner(max_workers=1)
    if cluster := Workspace(root).read_settings().compute.cluster:
        from prefect_dask import DaskTaskRunner

        runner = DaskTaskRunner(address=cluster)
    trial_results = run_trials.with_options(task_runner=runner)(str(root), combinations)
    rows = rank_trials(combinations, trial_results)
    create_table_artifact(rows, key="sweep")
    return rows
