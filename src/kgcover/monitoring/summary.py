"""The status summary shown by every command, page, flow run and webhook."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Literal

from kgcover.common.formatting import format_count, format_list
from kgcover.common.records import Record, stored_as
from kgcover.monitoring.result import (
    CoverageDrop,
    CoverageSample,
    MissPattern,
    MonitoringResult,
    RootCause,
    format_pool,
)
from kgcover.registry.comparison import diff_settings
from kgcover.registry.gate_results import GateFailure, GateResult, HeldCandidate
from kgcover.registry.store import Release

NOISE_EXPLANATIONS: dict[MissPattern | None, str] = {
    "scrambled": "these triples share no pattern and appear to be scrambled",
    "reversed": "these triples fit the graph better with head and tail swapped",
    "stray": "these triples are too few to show a pattern, and span many predicates",
}
GATE_FAILURE_DESCRIPTIONS = {
    GateFailure.LOWER_MRR: "it ranks true answers lower",
    GateFailure.LARGER_SETS: "its answer sets are larger",
    GateFailure.UNDERTRAINED_EMBEDDING: "its embedding is undertrained",
}
MAX_DESCRIBED_DROPS = 2


def _format_coverage(sample: CoverageSample) -> str:
    return f"{sample.coverage:.0%} on {format_count(sample.triple_count, 'triple')}"


def _describe_drops(root_cause: RootCause, live_release: Release) -> Iterator[str]:
    """Describe the first `MAX_DESCRIBED_DROPS` coverage drops, and name the others."""
    titles = {guarantee.predicate: guarantee.title for guarantee in live_release.guarantees}

    def format_scope(drop: CoverageDrop) -> str:
        return titles[drop.predicate] if drop.predicate else format_pool(drop.pool)

    for drop in root_cause.drops[:MAX_DESCRIBED_DROPS]:
        yield (
            f"Coverage of {format_scope(drop)} ({' and '.join(drop.directions)} queries) is "
            f"{_format_coverage(drop)} from batch {drop.since_batch} on; the target is "
            f"{drop.target_coverage:.0%}."
        )
    if other_scopes := [format_scope(drop) for drop in root_cause.drops[MAX_DESCRIBED_DROPS:]]:
        yield f"Coverage also dropped for {format_list(other_scopes)}."


def _describe_culprit_files(root_cause: RootCause) -> Iterator[str]:
    files = [f"{file.title}, with {_format_coverage(file)}" for file in root_cause.culprit_files]
    message = f"The misses come from {format_list(files)}."
    if root_cause.reference_sample:
        message += f" The other files have {_format_coverage(root_cause.reference_sample)}."
    yield message
    explanation = NOISE_EXPLANATIONS.get(root_cause.pattern, "the other files are on target")
    yield f"A bad file is more likely than a distribution shift: {explanation}."


def _describe_distribution_shift(root_cause: RootCause) -> Iterator[str]:
    if root_cause.reference_sample:
        yield f"Before that, coverage was {_format_coverage(root_cause.reference_sample)}."
    conclusion = "A distribution shift is more likely than a bad file."
    if len(root_cause.files) == 1:
        message = f"All of these triples came from {root_cause.files[0].title}"
        if root_cause.pattern == "patterned":
            message += ", and they follow a consistent pattern"
        yield f"{message}."
        yield conclusion
    else:
        yield (
            f"The misses are spread over the files from batch {root_cause.since_batch} on, and no "
            f"single file or source explains them. {conclusion}"
        )


def describe_root_cause(monitoring_result: MonitoringResult, live_release: Release) -> list[str]:
    """Return messages on where coverage dropped and which files the misses came from."""
    if not (root_cause := monitoring_result.root_cause):
        return []
    messages = list(_describe_drops(root_cause, live_release))
    if root_cause.culprit_files:
        messages += _describe_culprit_files(root_cause)
    elif monitoring_result.alarm_readings:
        messages += _describe_distribution_shift(root_cause)
    else:
        messages.append("Sampling variation in calibration may explain this.")
    return messages


GuaranteeState = Literal["alarm", "low", "stale", "untested", "kept"]
HeldItem = Literal["file", "candidate"]
HEADLINES: dict[GuaranteeState, str] = {
    "alarm": "The coverage guarantee is violated.",
    "low": "The coverage guarantee may be violated.",
    "stale": "Coverage is on target, but the model is becoming stale.",
    "untested": "No alarm, and too few new triples to evaluate coverage.",
    "kept": "The coverage guarantee holds.",
}
# Fewer outcomes than this cannot show whether the coverage guarantee holds.
MIN_OUTCOMES = 20
MAX_COVERAGE_SHORTFALL = 0.15
MAX_LISTED_BATCHES = 20


class PendingChanges(Record):
    """Workspace state that the summary needs besides the monitoring result.

    `is_rolled_back` means that batches were reverted after the live release was built, and that
    neither data nor settings have changed since a rollback to that release.
    """

    held_candidate: Annotated[HeldCandidate | None, stored_as("held")]
    unevaluated_batch_count: Annotated[int, stored_as("waiting")]
    reverted_batches: Annotated[list[int], stored_as("reverted")]
    is_rolled_back: Annotated[bool, stored_as("rolled_back")]


class NextStep(Record):
    """A recommended command and when or why to run it."""

    purpose: Annotated[str, stored_as("why")]
    command: str


class StatusSummary(Record):
    """The state of the coverage guarantee as text, with recommended next steps.

    `held` says what awaits the user's decision. `culprit_files` (`blamed` in JSON) names the files
    that the misses are attributed to.
    """

    state: Annotated[GuaranteeState, stored_as("standing")]
    headline: str
    details: list[str]
    steps: list[NextStep]
    held: HeldItem | None = None
    culprit_files: Annotated[list[str], stored_as("blamed")] = []

    @property
    def lines(self) -> list[str]:
        steps = (f"  {step.purpose}:  {step.command}" for step in self.steps)
        return [self.headline, *self.details, *steps]


@dataclass(frozen=True)
class _Section:
    """The details and next steps that one topic contributes to the summary."""

    details: list[str] = field(default_factory=list)
    steps: list[NextStep] = field(default_factory=list)


def _format_batch_arguments(batches: list[int]) -> str:
    """Format sorted `batches` as shell arguments, using `seq` for a long contiguous range."""
    if len(batches) > MAX_LISTED_BATCHES and batches[-1] - batches[0] + 1 == len(batches):
        return f"$(seq {batches[0]} {batches[-1]})"
    return " ".join(map(str, batches))


def _build_revert_step(root_cause: RootCause, check_number: int) -> NextStep:
    """Return the step that reverts the suspect files, or else all batches since the drop."""
    suspect_files = root_cause.culprit_files
    if not suspect_files and len(root_cause.files) == 1:
        suspect_files = root_cause.files
    batches = sorted({batch for file in suspect_files for batch in file.batches})
    if not batches:
        batches = list(range(root_cause.since_batch, check_number + 1))
    purpose = "If the triples are wrong, revert them"
    sibling_names = {name for file in suspect_files for name in file.sibling_files}
    if sibling_names - {file.file for file in suspect_files}:
        purpose += " (then re-add the other files of the same batches)"
    return NextStep(purpose=purpose, command=f"kgcover revert {_format_batch_arguments(batches)}")


def _suggest_remedies(
    root_cause: RootCause, check_number: int, settings_to_restore: list[str]
) -> list[NextStep]:
    """Return the commands that resolve a coverage drop, with the likelier remedy first."""
    prerequisite = ""
    if settings_to_restore:
        prerequisite = f"restore {format_list(settings_to_restore)}, and then "
    recalibrate_step = NextStep(
        purpose=f"If the triples are correct, {prerequisite}recalibrate on them",
        command="kgcover recalibrate",
    )
    revert_step = _build_revert_step(root_cause, check_number)
    inspect_step = NextStep(purpose="To list the missed triples", command="kgcover misses")
    if root_cause.culprit_files:
        return [revert_step, recalibrate_step, inspect_step]
    return [recalibrate_step, revert_step, inspect_step]


def _summarize_coverage(
    monitoring_result: MonitoringResult, live_release: Release, settings_to_restore: list[str]
) -> _Section:
    """Describe a coverage drop and its remedies or, without one, the overall coverage."""
    if root_cause := monitoring_result.root_cause:
        details = describe_root_cause(monitoring_result, live_release)
        if root_cause.requires_hold:
            details.append("No new release is built until you revert or recalibrate.")
        steps = _suggest_remedies(root_cause, monitoring_result.check_number, settings_to_restore)
        return _Section(details, steps)
    if monitoring_result.outcome_count < MIN_OUTCOMES:
        return _Section()
    message = (
        "Since calibration, answer sets contained the true answer for "
        f"{monitoring_result.overall_coverage:.0%} of {monitoring_result.outcome_count:,} queries "
        f"on new triples; the target is {live_release.manifest.settings.calibrate.target:.0%}."
    )
    return _Section([message])


def _summarize_staleness(monitoring_result: MonitoringResult, can_retrain: bool) -> _Section:
    """Describe the alarms on unseen entities and on set size."""
    details = []
    if monitoring_result.unseen_reading.alarm:
        details.append(monitoring_result.unseen_reading.description)
    if monitoring_result.set_size_reading.alarm:
        growth = monitoring_result.set_size_reading.growth
        details.append(
            f"Answer sets have grown to {growth:.1f} times their size right after training."
        )
    if details and can_retrain:
        step = NextStep(purpose="To train on the new triples", command="kgcover retrain")
        return _Section(details, [step])
    return _Section(details)


def format_gate_failures(failures: list[GateFailure]) -> str:
    """Return `failures` as a clause about the candidate.

    >>> format_gate_failures([GateFailure.LOWER_MRR, GateFailure.LARGER_SETS])
    'it ranks true answers lower and its answer sets are larger'
    """
    return " and ".join(GATE_FAILURE_DESCRIPTIONS[failure] for failure in failures)


def _describe_gate_result(gate_result: GateResult) -> str:
    live, candidate = gate_result.live, gate_result.candidate
    return (
        f"The gate held a new model, because {format_gate_failures(gate_result.failures)}. "
        f"On {gate_result.triple_count:,} triples that neither model was trained on, its MRR "
        f"(mean reciprocal rank; 1 is best) is {candidate.mrr:.3f} against the live release's "
        f"{live.mrr:.3f}, and for the embedding alone {candidate.embedding_mrr:.3f} against "
        f"{live.embedding_mrr:.3f}. At equal coverage its mean set size is "
        f"{candidate.mean_size:,.1f} against {live.mean_size:,.1f}."
    )


def _find_settings_to_restore(
    held_candidate: HeldCandidate | None, live_release: Release
) -> list[str]:
    """Return the model settings in which `held_candidate` differs from `live_release`."""
    if not held_candidate:
        return []
    changed = diff_settings(live_release.manifest.settings, held_candidate.settings)
    return [name for name in changed if name.startswith(("split.", "train.", "score."))]


def _summarize_held_candidate(
    held_candidate: HeldCandidate | None, settings_to_restore: list[str], is_file_held: bool
) -> _Section:
    """Describe why the gate held a candidate, and how to end the hold."""
    if not held_candidate:
        return _Section()
    details = [_describe_gate_result(held_candidate.gate_result)]
    if held_candidate.gate_result.failures == [GateFailure.UNDERTRAINED_EMBEDDING]:
        details.append(
            "Graph features compensate for much of the difference, but training probably failed."
        )
    if settings_to_restore:
        details.append(
            f"No new release is built until you restore {format_list(settings_to_restore)} in "
            "configs/settings.yaml, try other values, or promote the model."
        )
    prefix = "After deciding on the file, to" if is_file_held else "To"
    step = NextStep(purpose=f"{prefix} release the new model anyway", command="kgcover promote")
    return _Section(details, [step])


def _summarize_suspect_files(live_release: Release, reverted_batches: set[int]) -> _Section:
    """Warn if `live_release` was fitted to suspect files that are not reverted."""
    suspect_files = [
        file
        for file in live_release.manifest.suspect_files
        if not reverted_batches.issuperset(file.batches)
    ]
    if not suspect_files:
        return _Section()
    file_titles = format_list([file.title for file in suspect_files])
    message = f"The answer sets were fitted to {file_titles}, which may be bad."
    size_before, size_after = suspect_files[0].size_before, live_release.metrics.size
    if size_before and size_after:
        message += f" Their mean size went from {size_before:,.1f} to {size_after:,.1f}."
    batches = sorted({batch for file in suspect_files for batch in file.batches} - reverted_batches)
    step = NextStep(
        purpose="If those triples are wrong",
        command=f"kgcover revert {_format_batch_arguments(batches)}",
    )
    return _Section([message], [step])


def _summarize_reverted_batches(
    live_release: Release, pending: PendingChanges, is_blocked: bool
) -> _Section:
    """Warn if `live_release` contains reverted batches. If `is_blocked`, recommend no step."""
    cutoffs = live_release.manifest.cutoffs
    newly_reverted = set(pending.reverted_batches) - set(live_release.manifest.reverted_batches)
    last_context_batch = cutoffs.last_context_batch or 0
    batches = sorted(batch for batch in newly_reverted if batch <= last_context_batch)
    if not batches:
        return _Section()
    batch_list = format_list([str(batch) for batch in batches])
    details = [f"This release still contains triples of reverted batch {batch_list}."]
    if is_blocked or (pending.is_rolled_back and batches[0] > cutoffs.last_scored_batch):
        return _Section(details)
    # `run` is a no-op immediately after a rollback.
    command = "kgcover recalibrate" if pending.is_rolled_back else "kgcover run"
    return _Section(details, [NextStep(purpose="To build a release without them", command=command)])


def _summarize_weak_model(live_release: Release) -> _Section:
    warning = live_release.manifest.weak_model_warning
    return _Section([warning]) if warning else _Section()


def _summarize_unevaluated_batches(batch_count: int) -> _Section:
    if not batch_count:
        return _Section()
    subject = "1 new batch is" if batch_count == 1 else f"{batch_count:,} new batches are"
    step = NextStep(purpose="To evaluate new batches and apply the policy", command="kgcover run")
    return _Section([f"{subject} not evaluated yet."], [step])


def _get_guarantee_state(
    monitoring_result: MonitoringResult, live_release: Release
) -> GuaranteeState:
    if monitoring_result.alarm_readings:
        return "alarm"
    if monitoring_result.low_readings:
        return "low"
    if monitoring_result.other_alarms:
        return "stale"
    if monitoring_result.outcome_count < MIN_OUTCOMES:
        return "untested"
    # In a small sample nearly all triples can be missed without an alarm, so "kept" also requires
    # a minimum observed coverage.
    min_target = min(guarantee.target_coverage for guarantee in live_release.guarantees)
    is_near_target = monitoring_result.overall_coverage > min_target - MAX_COVERAGE_SHORTFALL
    return "kept" if is_near_target else "untested"


def build_status_summary(
    monitoring_result: MonitoringResult, live_release: Release, pending: PendingChanges
) -> StatusSummary:
    """Summarize `monitoring_result` and `pending` as a headline, details and next steps."""
    root_cause = monitoring_result.root_cause
    is_file_held = bool(root_cause and root_cause.requires_hold)
    settings_to_restore = _find_settings_to_restore(pending.held_candidate, live_release)
    is_blocked = is_file_held or bool(settings_to_restore)
    sections = [
        _summarize_coverage(monitoring_result, live_release, settings_to_restore),
        _summarize_staleness(monitoring_result, can_retrain=not (root_cause or is_blocked)),
        _summarize_suspect_files(live_release, set(pending.reverted_batches)),
        _summarize_reverted_batches(live_release, pending, is_blocked),
        _summarize_weak_model(live_release),
        _summarize_held_candidate(pending.held_candidate, settings_to_restore, is_file_held),
        _summarize_unevaluated_batches(pending.unevaluated_batch_count),
    ]
    steps_by_command = {step.command: step for section in sections for step in section.steps}
    held: HeldItem | None = None
    if is_file_held:
        held = "file"
    elif pending.held_candidate:
        held = "candidate"
    state = _get_guarantee_state(monitoring_result, live_release)
    culprit_files = root_cause.culprit_files if root_cause else []
    return StatusSummary(
        state=state,
        headline=HEADLINES[state],
        details=[detail for section in sections for detail in section.details],
        steps=list(steps_by_command.values()),
        held=held,
        culprit_files=[file.file or file.title for file in culprit_files],
    )
