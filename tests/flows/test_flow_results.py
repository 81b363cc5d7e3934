"""The log levels and the row order of flow results, on constructed values."""

from logging import INFO, WARNING

import pytest

from kgcover.benchmarks.sweep import SweepTrialResult
from kgcover.controller.plans import MonitorCommandResult, OperationResult
from kgcover.monitoring.summary import NextStep, StatusSummary
from kgcover.scheduling.jobs import build_log_messages
from kgcover.scheduling.sweeps import rank_trials

NEXT_STEP = NextStep(purpose="To list the missed triples", command="kgcover misses")
ALARM_STATUS = StatusSummary(state="alarm", headline="Alarm.", details=[], steps=[NEXT_STEP])
HEALTHY_STATUS = StatusSummary(state="kept", headline="No alarm.", details=[], steps=[])


@pytest.mark.parametrize(
    ("result_type", "fields", "expected_levels"),
    [
        (
            OperationResult,
            {"action": "recalibrated", "status_summary": HEALTHY_STATUS},
            [WARNING, WARNING, INFO, INFO, INFO],
        ),
        (
            OperationResult,
            {"action": "recalibrated", "dry_run": True, "status_summary": ALARM_STATUS},
            [WARNING, WARNING, WARNING, INFO, INFO],
        ),
        (OperationResult, {"action": "held"}, [WARNING, INFO, INFO]),
        (
            MonitorCommandResult,
            {
                "action": "none",
                "recommended": "retrain",
                "check": 2,
                "status_summary": HEALTHY_STATUS,
            },
            [INFO, WARNING, INFO, INFO],
        ),
    ],
)
def test_log_level_depends_on_field_and_not_on_text(result_type, fields, expected_levels):
    # The reason is logged at INFO, although a finding has the same text.
    text = "Coverage fell."
    result = result_type(release="1", reason=text, alarm_findings=[text], notes=["Note."], **fields)
    assert build_log_messages(result) == list(zip(expected_levels, result.lines, strict=True))


def test_sweep_ranks_trial_without_set_size_last():
    set_sizes = [None, 7.0, 0.0, 3.0]
    combinations = [{"train.seed": seed} for seed in range(len(set_sizes))]
    results = [SweepTrialResult(tuning_mrr=0.5, tuning_mean_size=size) for size in set_sizes]
    assert [row["train.seed"] for row in rank_trials(combinations, results)] == [2, 3, 1, 0]
