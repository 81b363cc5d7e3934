"""The dicts that the public functions return, which equal their commands' `--json` output.

Each is the JSON form of a pydantic record, and tests/test_api.py checks that their keys and value
types match. The results of a `Predictor` are in `kgcover.inference.responses`.
"""

from typing import Literal, NotRequired, TypedDict

type Action = Literal[
    "none", "trained", "retrained", "recalibrated", "refreshed", "rolled_back", "held"
]
# "proposed" triples came from kgcover's own answers, so they never calibrate or evaluate.
type Origin = Literal["proposed", "independent"]


class ParseSummary(TypedDict):
    """How one input was parsed.

    Attributes:
        file: The name of the input.
        columns: The column name of each role.
        ignored: The columns that have no role.
        title: The first few of the lines above the table.
        skipped_lines: The numbers of the first few invalid lines.
        samples: The first few parsed rows.
    """

    file: str
    columns: dict[str, str]
    ignored: list[str]
    title: list[str]
    skipped_lines: list[int]
    samples: list[list[str]]


class AddResult(TypedDict):
    """The result of `add`.

    Attributes:
        added: The number of new triples.
        already_known: The number of triples that the graph already has.
        retracted: The number of triples that left the graph.
        kept: The number of triples that this source withdrew but another source still has.
        not_found: The number of triples to retract that were not there to retract.
        repeated: The number of duplicate rows.
        literals: The number of RDF statements whose object is a literal.
        negated: The number of rows that are marked as negated.
        about_statements: The number of RDF statements about reified statements.
        filtered: The number of rows that do not match `only`, or that have no review decision.
        skipped: The number of invalid lines.
        named: The number of labels that got a new name, type or text.
        entities: The number of entities in the input.
        new_entities: The number of those that are new to the graph.
        predicates: The number of predicates in the input.
        new_predicates: The number of those that are new to the graph.
        files: How each input was parsed.
        notes: Warnings that did not stop the operation.
        batches: The numbers of the batches that were written.
        source: The source of the batches.
        origin: The origin of the batches, or None if it is left to detection.
        dry_run: Whether this was a dry run.
    """

    added: int
    already_known: int
    retracted: int
    kept: int
    not_found: int
    repeated: int
    literals: int
    negated: int
    about_statements: int
    filtered: int
    skipped: int
    named: int
    entities: int
    new_entities: int
    predicates: int
    new_predicates: int
    files: list[ParseSummary]
    notes: list[str]
    batches: list[int]
    source: str
    origin: Origin | None
    dry_run: bool


class ReviewResult(AddResult):
    """The result of `review`: the keys of `AddResult`, and the number of each review decision.

    Attributes:
        accepted: The number of accepted triples.
        rejected: The number of rejected triples.
        undone: The number of triples whose decision was undone.
    """

    accepted: int
    rejected: int
    undone: int


class AddNamesResult(TypedDict):
    """The result of `add_names`.

    Attributes:
        named: The number of ids that got a new name, type or text.
        ids: The number of distinct ids in the input.
        entities: The number of those that are entities of the graph.
        predicates: The number of those that are predicates of the graph.
        not_in_graph: The number of those that are neither.
        filtered: The number of rows that do not match `only`.
        skipped: The number of invalid lines.
        files: How each input was parsed.
        notes: Warnings that did not stop the operation.
        dry_run: Whether this was a dry run.
    """

    named: int
    ids: int
    entities: int
    predicates: int
    not_in_graph: int
    filtered: int
    skipped: int
    files: list[ParseSummary]
    notes: list[str]
    dry_run: bool


class MarkResult(TypedDict):
    """The result of `mark`.

    Attributes:
        marked: The batch numbers.
        origin: Their new origin, or None if it is unchanged.
        source: Their new source, or None if it is unchanged.
        dry_run: Whether this was a dry run.
    """

    marked: list[int]
    origin: Origin | None
    source: str | None
    dry_run: bool


class RevertResult(TypedDict):
    """The result of `revert`.

    Attributes:
        reverted: The batch numbers.
        facts: The number of additions and retractions that were cancelled.
        dry_run: Whether this was a dry run.
    """

    reverted: list[int]
    facts: int
    dry_run: bool


class NextStep(TypedDict):
    """A recommended command.

    Attributes:
        why: When or why to run it.
        command: The command line.
    """

    why: str
    command: str


class StatusSummary(TypedDict):
    """The state of the coverage guarantee, with recommended next steps.

    Attributes:
        standing: "alarm"; "low" if the guarantee may be violated; "stale" if the model is becoming
            stale; "untested" if there are too few new triples; "kept" if the guarantee holds.
        headline: `standing`, as a sentence.
        details: The supporting findings.
        steps: The recommended commands.
        held: What awaits your decision, if anything.
        blamed: The files that root-cause analysis attributes the misses to.
    """

    standing: Literal["alarm", "low", "stale", "untested", "kept"]
    headline: str
    details: list[str]
    steps: list[NextStep]
    held: Literal["file", "candidate"] | None
    blamed: list[str]


class OperationResult(TypedDict):
    """The result of `run`, `retrain`, `promote`, `rollback` and `adopt`.

    Attributes:
        action: What was done or, in a dry run, what would be done.
        reason: The reason for `action`.
        release: The live release at the end. A dry run of `rollback` gives its target.
        alarms: The predicates that had an alarm when the operation began.
        other_alarms: The alarms that concern no single predicate.
        found: If a new release responds to an alarm, the description of that alarm.
        changed: How a recalibration changed the coverage guarantees.
        notes: Warnings that did not stop the operation.
        verdict: The status of `release`.
        dry_run: Whether this was a dry run.
    """

    action: Action
    reason: str
    release: str | None
    alarms: list[str]
    other_alarms: list[str]
    found: list[str]
    changed: str | None
    notes: list[str]
    verdict: StatusSummary | None
    dry_run: bool


class MonitorResult(OperationResult):
    """The result of `monitor`: the keys of `OperationResult`, and the recommendation.

    Attributes:
        recommended: The action that the policy recommends.
        check: The number of the monitoring check, which `answering` accepts.
    """

    recommended: Literal["none", "recalibrate", "retrain"]
    check: int


class GuaranteeFigures(TypedDict):
    """The figures of a coverage guarantee that are compared between releases.

    Attributes:
        target: The target coverage.
        guarantee: "own" (calibrated for this predicate) or "borrowed" (approximate).
        calibration_facts: The number of calibration triples.
        coverage: The coverage on the test triples.
        mean_size: The mean size of the answer sets.
    """

    target: float
    guarantee: str
    calibration_facts: int
    coverage: float | None
    mean_size: float | None


class GuaranteeDifference(TypedDict):
    """The coverage guarantee of one predicate and direction in two releases.

    Attributes:
        predicate: The predicate's label.
        name: Its display name, if any.
        direction: The predicted end, "head" or "tail".
        before: The figures of the earlier release, or None if it lacks the predicate.
        after: The figures of the later release, or None if it lacks the predicate.
    """

    predicate: str
    name: str | None
    direction: str
    before: GuaranteeFigures | None
    after: GuaranteeFigures | None


class RecalibrationResult(OperationResult):
    """The result of `recalibrate`: the keys of `OperationResult`, and a preview.

    Attributes:
        changes: In a dry run, the coverage guarantees that would change.
    """

    changes: NotRequired[list[GuaranteeDifference]]


class ReleaseMetrics(TypedDict):
    """A release's guarantee counts, and its test metrics, which are None without test triples.

    Attributes:
        own: The number of guarantees that are calibrated for their predicate.
        borrowed: The number of approximate guarantees.
        coverage: The marginal coverage.
        covgap: The mean absolute gap between a predicate's coverage and its target.
        spread: The standard deviation of the per-predicate coverages.
        under: The fraction of those that are more than 0.05 below their target.
        worst: The lowest of those.
        size: The mean size of the answer sets.
        size_over_predicates: The macro-average of the set size over predicates.
        empty: The fraction of answer sets that are empty.
        mrr: The mean reciprocal rank.
    """

    own: int
    borrowed: int
    coverage: float | None
    covgap: float | None
    spread: float | None
    under: float | None
    worst: float | None
    size: float | None
    size_over_predicates: float | None
    empty: float | None
    mrr: float | None


class HoldoutMetrics(ReleaseMetrics):
    """The keys of `ReleaseMetrics`, and the numbers of held-out queries that no set can cover.

    Attributes:
        unanswerable_calibration_queries: The number among the calibration queries.
        unanswerable_test_queries: The number among the test queries.
    """

    unanswerable_calibration_queries: int
    unanswerable_test_queries: int


class GateMetrics(TypedDict):
    """One model's metrics in the gate's comparison.

    Attributes:
        mrr: The mean reciprocal rank.
        embedding_mrr: The MRR of the embedding model alone, without the reranker.
        chance_mrr: The expected MRR of a random ranking.
        size: The mean size of the answer sets at the target coverage.
    """

    mrr: float
    embedding_mrr: float
    chance_mrr: float
    size: float


class GateResult(TypedDict):
    """The gate's comparison of a candidate model with the live one.

    Attributes:
        facts: The number of triples in the comparison. Neither model was trained on them.
        live: The live model's metrics.
        candidate: The candidate's metrics.
        faults: The ways in which the candidate is clearly worse.
    """

    facts: int
    live: GateMetrics
    candidate: GateMetrics
    faults: list[str]


class RelationStatus(TypedDict):
    """The coverage guarantee of one predicate and direction, with its monitoring figures.

    Attributes:
        predicate: The predicate's label.
        name: Its display name, if any.
        direction: The predicted end, "head" or "tail".
        target: The target coverage.
        guarantee: "own" (calibrated for this predicate) or "borrowed" (approximate).
        caution: With "borrowed", the reason why the coverage guarantee may not hold.
        exchangeable: False if the predicate failed its exchangeability test.
        alarm: Whether its drift detector has an alarm.
        coverage: The coverage on new triples if `labels` is positive, else on the test triples.
        mean_size: The mean size of the answer sets, on the same triples.
        labels: The number of coverage outcomes from new triples.
        measured_interval: The [low, high] interval of the coverage on new triples.
        interval: The [low, high] interval that holds the true coverage with probability 90%.
        calibration_facts: The number of calibration triples.
        facts_needed: The number of calibration triples that an "own" guarantee requires.
        test_facts: The number of test triples.
        unanswerable: The number of the predicate's new triples that no set can cover.
        rank_cap: The maximum rank of an answer in a set, if there is one.
        partition: The id of the group of directed relations that share calibration triples.
        place: The 2-D projection of the predicate's embedding.
        left_out: The number of calibration triples that their answer sets miss.
        left_out_both_ways: The number of those that are missed in both directions.
        far: The number of calibration triples whose answer has a rank above 10.
    """

    predicate: str
    name: str | None
    direction: str
    target: float
    guarantee: Literal["own", "borrowed"]
    caution: str | None
    exchangeable: bool
    alarm: bool
    coverage: float | None
    mean_size: float | None
    labels: int
    measured_interval: list[float] | None
    interval: list[float] | None
    calibration_facts: int
    facts_needed: int
    test_facts: int
    unanswerable: int
    rank_cap: int | None
    partition: int
    place: list[float]
    left_out: int
    left_out_both_ways: int
    far: int


class WorkspaceStatus(TypedDict):
    """The result of `status`. The keys from `action` on are present only if a release is live.

    Attributes:
        release: The name of the live release, if any.
        facts: The number of triples.
        entities: The number of entities.
        batches: The number of batches.
        candidate: The metrics of the latest `dvc repro` output, unless it has been released.
        alarms: The predicates that have an alarm.
        predicates: A row for each predicate and direction.
        verdict: The state of the coverage guarantee, with recommended next steps.
        action: The action that built the live release.
        reason: The reason for `action`.
        created: The time at which it was built, in ISO 8601 format.
        promise_is_for: The distribution of triples to which the coverage guarantee applies.
        confidence: The setting `calibrate.confidence` of the release.
        test: Its metrics on the test triples.
        unjudged_batches: The number of batches that monitoring has not evaluated.
        new_facts: The number of new triples that monitoring has seen.
        already_known: The number of new triples that were known from a reverted batch.
        implied_facts: The number of new triples that were implied by their inverse triples.
        proposed_facts: The number of new triples that came from kgcover's own answers.
        proposed_batches: The batches of those triples.
        unanswerable: The number of new triples that no set can cover, by reason.
        cautions: The number of rows of `predicates` that have a `caution`.
        other_alarms: The alarms that concern no single predicate.
        notes: Remarks on the triples that are excluded from coverage.
        held: The gate's comparison, if it is holding a candidate.
    """

    release: str | None
    facts: int
    entities: int
    batches: int
    candidate: ReleaseMetrics | None
    alarms: list[str]
    predicates: list[RelationStatus]
    verdict: StatusSummary | None
    action: NotRequired[Action]
    reason: NotRequired[str]
    created: NotRequired[str]
    promise_is_for: NotRequired[str]
    confidence: NotRequired[float | None]
    test: NotRequired[HoldoutMetrics]
    unjudged_batches: NotRequired[int]
    new_facts: NotRequired[int]
    already_known: NotRequired[int]
    implied_facts: NotRequired[int]
    proposed_facts: NotRequired[int]
    proposed_batches: NotRequired[list[int]]
    unanswerable: NotRequired[dict[str, int]]
    cautions: NotRequired[int]
    other_alarms: NotRequired[list[str]]
    notes: NotRequired[list[str]]
    held: NotRequired[GateResult | None]


class Miss(TypedDict):
    """A new triple whose answer was not in the answer set.

    Attributes:
        head: The head's label.
        predicate: The predicate's label.
        tail: The tail's label.
        head_name: The head's display name, if any.
        predicate_name: The predicate's display name, if any.
        tail_name: The tail's display name, if any.
        direction: The predicted end, "head" or "tail".
        rank: The rank of the true answer.
        size: The size of the answer set.
        batch: The number of the triple's batch.
        file: The file that the triple came from.
        source: The source of its batch.
        release: The release that produced the answer set.
    """

    head: str
    predicate: str
    tail: str
    head_name: str | None
    predicate_name: str | None
    tail_name: str | None
    direction: str
    rank: int | None
    size: int
    batch: int
    file: str
    source: str
    release: str


class ReportResult(TypedDict):
    """The result of `report`.

    Attributes:
        report: The path of the report's index page.
        headline: The state of the coverage guarantee, as a sentence.
    """

    report: str
    headline: str


class PruneResult(TypedDict):
    """The result of `prune`.

    Attributes:
        releases: The names of the removed releases.
        reports: The number of removed report pages.
        dry_run: Whether this was a dry run.
    """

    releases: list[str]
    reports: int
    dry_run: bool


class FileUpgrade(TypedDict):
    """The upgrade of one template file.

    Attributes:
        file: Its path in the workspace.
        change: Whether it was replaced ("renewed"), removed, or merged with your edits.
        kept_as: The path of your edited version, if the edits could not be merged.
    """

    file: str
    change: Literal["renewed", "removed", "merged"]
    kept_as: str | None


class UpgradeResult(TypedDict):
    """The result of `upgrade`.

    Attributes:
        files: The files that were upgraded.
        dry_run: Whether this was a dry run.
    """

    files: list[FileUpgrade]
    dry_run: bool
