"""Replay of a dated graph through `add` and `run`, once per monitoring policy."""

import logging
import re
import shutil
import tempfile
import time
from collections import Counter
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import polars as pl

from kgcover.benchmarks.adaptive import AdaptiveConformalBaseline
from kgcover.benchmarks.plots import write_replay_page
from kgcover.benchmarks.results import ReplayResult
from kgcover.common.files import write_json
from kgcover.common.records import to_json_value
from kgcover.controller.operations import run_loop
from kgcover.data.readers.dispatch import read_triples_strict
from kgcover.errors import InputError
from kgcover.inference.loaded_release import LoadedRelease
from kgcover.ingestion.triples import VERBATIM_OPTIONS, add_triples
from kgcover.monitoring.outcomes import IS_ANSWERABLE, LEDGER_METRICS
from kgcover.registry.loading import load_calibration
from kgcover.registry.manifest import ReleaseFile
from kgcover.settings import ReadOptions, SettingOverrides, Settings
from kgcover.workspace.paths import Workspace
from kgcover.workspace.scaffold import init, update_settings

logger = logging.getLogger(__name__)

ADAPTIVE_POLICY = "adaptive"
# "groups_kept" is the fraction of directed relations, among those with at least this many
# answerable outcomes, whose coverage is at most the tolerance below their target.
MIN_RELATION_OUTCOMES = 100
COVERAGE_TOLERANCE = 0.05


def _parse_schedule(start: str, interval: str) -> tuple[date, int]:
    """Return the date of `start` and the length of `interval` in days."""
    try:
        start_date = date.fromisoformat(start)
    except ValueError:
        raise InputError(f"--start must be a date such as 2014-05-21, got {start!r}.") from None
    if not (match := re.fullmatch(r"([1-9]\d*)([dw])", interval.lower())):
        raise InputError(f"--every must be a duration such as 7d or 4w, got {interval!r}.")
    return start_date, int(match[1]) * (7 if match[2] == "w" else 1)


def _partition_by_step(
    triples: pl.DataFrame, start_date: date, step_days: int
) -> dict[date, pl.DataFrame]:
    """Return the `triples` of each non-empty step, keyed by its first date, in date order."""
    step_index = (pl.col("date") - start_date).dt.total_days() // step_days
    triples_by_step = triples.with_columns(step=step_index).partition_by(
        "step", as_dict=True, include_key=False
    )
    return {
        start_date + timedelta(step_days * step): triples_by_step[step,]
        for (step,) in sorted(triples_by_step)
    }


def _summarize_policy(
    outcomes: pl.DataFrame, steps: list[dict[str, Any]], step_days: int
) -> dict[str, Any]:
    """Return one policy's metrics, overall and by four-week block.

    A final block that is shorter than four weeks is merged into the previous one.
    """
    steps_per_block = max(1, round(28 / step_days))
    last_block = max(0, len(steps) // steps_per_block - 1)
    block_by_check = {
        step["check"]: min(index // steps_per_block, last_block) for index, step in enumerate(steps)
    }
    block_metrics = (
        outcomes.group_by(block=pl.col("check").replace_strict(block_by_check))
        .agg(**LEDGER_METRICS)
        .sort("block")
    )
    meets_target = pl.col("covered").mean() >= pl.col("target").mean() - COVERAGE_TOLERANCE - 1e-9
    relations = (
        outcomes.filter(IS_ANSWERABLE)
        .group_by("group")
        .agg(pl.len(), kept=meets_target)
        .filter(pl.col("len") >= MIN_RELATION_OUTCOMES)
    )
    action_counts = Counter(step["action"] for step in steps)
    overall_metrics = outcomes.select(**LEDGER_METRICS).row(0, named=True)
    return {key: overall_metrics[key] for key in ("coverage", "size", "unanswerable")} | {
        "worst_four_weeks": block_metrics["coverage"].min(),
        "groups_kept": relations["kept"].mean(),
        "own_at_end": block_metrics["own"][-1],
        "unanswerable_at_start": block_metrics["unanswerable"][0],
        "unanswerable_at_end": block_metrics["unanswerable"][-1],
        "recalibrations": action_counts["recalibrated"],
        "retrainings": action_counts["retrained"],
        "cpu_seconds": sum(step["cpu_seconds"] for step in steps),
    }


def _prune_workspace(workspace: Workspace) -> None:
    """Remove the reports, and all releases except the live one and its training parent."""
    live_release = workspace.releases.require_live()
    retained_names = (live_release.name, live_release.manifest.cutoffs.training.parent)
    for release in workspace.releases.list_releases():
        if release.name not in retained_names:
            workspace.releases.remove_release(release)
    shutil.rmtree(workspace.reports_directory, ignore_errors=True)


def _replay_policy(
    workspace: Workspace, batches: dict[date, pl.DataFrame], policy: str
) -> tuple[list[dict[str, Any]], pl.DataFrame]:
    """Add and run each of `batches` under `policy`; return per-step metrics and all outcomes.

    The adaptive baseline runs under the `recalibrate` policy, so it keeps the first model.
    """
    update_settings(
        workspace, {"monitor.policy": "recalibrate" if policy == ADAPTIVE_POLICY else policy}
    )
    calibration_scores, _, _ = load_calibration(
        workspace.candidate_directory / ReleaseFile.CALIBRATION
    )
    baseline = AdaptiveConformalBaseline(
        calibration_scores, workspace.read_settings().calibrate.target
    )
    steps = []
    outcome_tables = [workspace.read_outcomes()]
    for day, triples in batches.items():
        if not add_triples(workspace, triples, **VERBATIM_OPTIONS).batches:
            continue
        previous_release = workspace.releases.require_live()
        start = time.process_time()
        run_result = run_loop(workspace)
        check_number = workspace.batches.get_last_batch()
        step = {
            "policy": policy,
            "date": str(day),
            "check": check_number,
            "action": run_result.action,
            "reason": run_result.reason,
            "cpu_seconds": time.process_time() - start,
        }
        outcomes = workspace.read_outcomes().filter(check=check_number)
        if policy == ADAPTIVE_POLICY:
            outcomes = baseline.evaluate_and_update(LoadedRelease(previous_release), outcomes)
        outcome_tables.append(outcomes)
        steps.append(step | outcomes.select(**LEDGER_METRICS).row(0, named=True))
        logger.info(f"{policy}, {day}: {run_result.action}. {run_result.reason}")
        _prune_workspace(workspace)
    return steps, pl.concat(outcome_tables)


def run_replay(
    path: Path,
    start: str,
    interval: str,
    policies: list[str],
    overrides: SettingOverrides,
    read_options: ReadOptions,
    output_directory: Path,
) -> ReplayResult:
    """Replay the triples in `path` from the date `start`, in steps of `interval`, for each policy.

    All policies start from the same first release, whose cost is not counted. The results are also
    written to `output_directory` as JSON and HTML.
    """
    start_date, step_days = _parse_schedule(start, interval)
    settings = Settings().copy_with_overrides(overrides)
    policies = [policy.strip().lower() for policy in policies]
    for policy in set(policies) - {ADAPTIVE_POLICY}:
        settings.monitor.copy_with(policy=policy)  # Raises if the policy is unknown.
    triples = read_triples_strict(path, read_options)
    if "date" not in triples.columns:
        raise InputError(
            f"{path} has no dates, so there is no history to replay. "
            "For a column of years, pass --date-format %Y."
        )
    initial_triples = triples.filter(pl.col("date") < start_date)
    later_triples = triples.filter(pl.col("date") >= start_date)
    if initial_triples.is_empty() or later_triples.is_empty():
        raise InputError(
            "--start must lie within the file's dates, "
            f"{triples['date'].min()!s} to {triples['date'].max()!s}, got {start!r}."
        )
    batches = _partition_by_step(later_triples, start_date, step_days)
    result: dict[str, Any] = {
        "file": path.name,
        "start": start,
        "days": step_days,
        "target": settings.calibrate.target,
        "policies": [],
        "steps": [],
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        base_workspace = init(Path(temporary_directory, "origin"), versioned=False)
        update_settings(base_workspace, overrides)
        add_triples(base_workspace, initial_triples, **VERBATIM_OPTIONS)
        run_loop(base_workspace)
        for policy in dict.fromkeys(policies):
            workspace = Workspace(
                shutil.copytree(base_workspace.root, Path(temporary_directory, policy))
            )
            steps, outcomes = _replay_policy(workspace, batches, policy)
            if outcomes.is_empty():
                raise InputError(
                    f"No triple dated {start} or later is new, so there is nothing to evaluate."
                )
            result["policies"].append(
                {"policy": policy} | _summarize_policy(outcomes, steps, step_days)
            )
            result["steps"] += steps
    page_path = output_directory / f"replay-{path.name.partition('.')[0]}.html"
    write_json(page_path.with_suffix(".json"), result)
    write_replay_page(page_path, result)
    return ReplayResult(**to_json_value(result), page=str(page_path))
