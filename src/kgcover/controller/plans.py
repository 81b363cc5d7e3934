"""The request, the plan and the result of an operation."""

from dataclasses import dataclass
from typing import Annotated, Literal

from kgcover.common.records import Record, StoredRecord, stored_as
from kgcover.data.splitting.cutoffs import Cutoffs
from kgcover.monitoring.summary import StatusSummary
from kgcover.registry.comparison import GuaranteeDifference
from kgcover.registry.manifest import Action

Command = Literal["run", "monitor", "recalibrate", "retrain", "promote"]
Recommendation = Literal["none", "recalibrate", "retrain"]
HELD_REASON = "The new model is clearly worse than the live one."


class OperationRequest(StoredRecord):
    """A command and its arguments.

    Attributes:
        predicates: The predicates to recalibrate. Empty means all.
        from_scratch: Whether to retrain without a warm start.
        triggering_check: The monitoring check whose event triggered the request, if any.
        adopted_release_name: The stored user model from which to build the first release, if any.
    """

    command: Annotated[Command, stored_as("command")]
    reason: Annotated[str, stored_as("reason")] = ""
    predicates: Annotated[list[str], stored_as("predicates")] = []
    from_scratch: Annotated[bool, stored_as("fresh")] = False
    triggering_check: Annotated[int | None, stored_as("answering")] = None
    adopted_release_name: Annotated[str | None, stored_as("adopted")] = None


class InProgressMarker(StoredRecord):
    """A request that is being executed. It expires once another release is live."""

    request: Annotated[OperationRequest, stored_as("request")]
    live_release_name: Annotated[str | None, stored_as("live")]


@dataclass(frozen=True)
class Plan:
    """The planner's decision.

    Attributes:
        cutoffs: The cut-offs to build a release from, or None if nothing is built.
        bypasses_gate: Whether the candidate goes live without a comparison with the live release.
    """

    action: Action
    reason: str
    cutoffs: Cutoffs | None = None
    bypasses_gate: bool = False


class OperationResult(Record):
    """The result of an operation.

    Attributes:
        action: What was done or, in a dry run, what would be done.
        release: The live release at the end. In a dry run it is unchanged, except that a rollback
            names its target.
        status_summary: The status of `release`.
        alarm_findings: If a new release responds to an alarm, the description of that alarm.
        change_summary: How a recalibration changed the coverage guarantees.
    """

    action: Action
    release: str | None
    alarms: list[str] = []
    other_alarms: list[str] = []
    reason: str
    notes: list[str] = []
    dry_run: bool = False
    status_summary: Annotated[StatusSummary | None, stored_as("verdict")] = None
    alarm_findings: Annotated[list[str], stored_as("found")] = []
    change_summary: Annotated[str | None, stored_as("changed")] = None

    @property
    def conclusion(self) -> str:
        """One line that states the action and the live release."""
        action = self.action.replace("_", " ")
        if self.action in ("none", "held"):
            sentences = ["Dry run."] if self.dry_run else []
            if self.action == "held":
                sentences.append("Held.")
            if self.release:
                sentences.append(f"Release {self.release} stays live.")
            return " ".join(sentences)
        if not self.dry_run:
            return f"{action.capitalize()}: release {self.release} is live."
        if self.action == "rolled_back":
            return f"Dry run. Release {self.release} would be live."
        return f"Dry run. A {action} release would be built, checked and made live."

    @property
    def lines(self) -> list[str]:
        """The findings, the action and the current status, in chronological order."""
        status_lines = self.status_summary.lines if self.status_summary else []
        action_lines = [self.reason, self.change_summary, self.conclusion]
        if self.dry_run or self.action in ("none", "held"):
            return list(filter(None, [*status_lines, *self.notes, *action_lines]))
        return list(filter(None, [*self.alarm_findings, *self.notes, *action_lines, *status_lines]))


class MonitorCommandResult(OperationResult):
    """The result of `monitor`: the policy's recommendation, and the monitoring check's number."""

    recommended: Recommendation
    check: int

    @property
    def lines(self) -> list[str]:
        status_lines = self.status_summary.lines if self.status_summary else []
        lines = [*status_lines, *self.notes]
        if self.recommended != "none":
            lines.append(f"{self.reason} `kgcover run`, or the schedule, will {self.recommended}.")
        return [*lines, self.conclusion]


class RecalibrationPreview(OperationResult):
    """The result of `recalibrate --dry-run`, with the guarantees that would change."""

    changes: list[GuaranteeDifference]
