"""Black-box measurement of the coverage guarantee: each case uses only the public operations."""

import logging
import random
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import kgcover
from kgcover.benchmarks.holdout import HoldoutSplit, LabeledTriple, make_holdout_split
from kgcover.common.records import Record
from kgcover.errors import InputError, format_suggestion
from kgcover.ingestion.triples import VERBATIM_OPTIONS
from kgcover.settings import SettingOverrides
from kgcover.workspace.paths import Workspace
from kgcover.workspace.scaffold import update_settings

logger = logging.getLogger(__name__)

MAX_TEST_TRIPLES = 2500
MAX_CURATED_TRIPLES = 1500  # Per round of curation.
PRE_SHIFT_TRIPLE_COUNT = 3000  # Triples added before the distribution shift.
SHIFTED_TRIPLE_COUNT = 100  # Triples added after the shift, before coverage is measured.


class LabeledQuery(NamedTuple):
    """A query, with "?" for one entity, and its true answer if it has one."""

    query: LabeledTriple
    true_answer: str | None


class _QueryOutcome(NamedTuple):
    """The result of one answerable query. `is_covered` is None if it has no true answer."""

    is_covered: bool | None
    is_calibrated: bool
    set_size: int


class CoverageMeasurement(Record):
    """The metrics of one scenario, over its answerable queries.

    Attributes:
        own_coverage: The coverage of the answer sets that are calibrated for their predicate.
        own: The fraction of answer sets that are calibrated for their predicate.
        size: The mean set size.
    """

    case: str
    seed: int
    queries: int
    coverage: float | None
    own_coverage: float | None
    own: float | None
    size: float | None


def make_labeled_queries(triples: list[LabeledTriple]) -> list[LabeledQuery]:
    """Return the tail and head queries of the first `MAX_TEST_TRIPLES` of `triples`."""
    triples = triples[:MAX_TEST_TRIPLES]
    tail_queries = [LabeledQuery((head, p, "?"), tail) for head, p, tail in triples]
    head_queries = [LabeledQuery(("?", p, tail), head) for head, p, tail in triples]
    return tail_queries + head_queries


def _compute_mean(values: Iterable[float]) -> float | None:
    value_list = list(values)
    return sum(value_list) / len(value_list) if value_list else None


def _compute_coverage(outcomes: Iterable[_QueryOutcome]) -> float | None:
    return _compute_mean(entry.is_covered for entry in outcomes if entry.is_covered is not None)


# A label, the workspace to measure, and the queries to measure it on.
Scenario = tuple[str, Workspace, list[LabeledQuery]]


class CoverageExperiment:
    """One seeded holdout split of a graph, and the workspaces built from it in `directory`."""

    def __init__(
        self, triples: list[LabeledTriple], seed: int, overrides: SettingOverrides, directory: Path
    ) -> None:
        self.triples = triples
        self.seed = seed
        self.overrides = overrides
        self.directory = directory
        self.holdout: HoldoutSplit = make_holdout_split(triples, seed)

    def create_released_workspace(self, *batches: Sequence[tuple[str, ...]]) -> Workspace:
        """Create a workspace, add each of `batches`, and build the first release."""
        workspace = kgcover.init(tempfile.mkdtemp(dir=self.directory), versioned=False)
        update_settings(workspace, self.overrides)
        for rows in batches:
            kgcover.add(workspace, rows, **VERBATIM_OPTIONS)
        kgcover.run(workspace)
        return workspace

    @property
    def test_queries(self) -> list[LabeledQuery]:
        """The queries of the holdout's test triples."""
        return make_labeled_queries(self.holdout.test_triples)

    @cached_property
    def base_workspace(self) -> Workspace:
        """The workspace released from the initial triples. It is shared, so do not modify it."""
        return self.create_released_workspace(self.holdout.initial_triples)

    def copy_base_workspace(self, *batches: list[LabeledTriple]) -> Workspace:
        """Return a copy of `base_workspace` with each of `batches` added."""
        directory = Path(tempfile.mkdtemp(dir=self.directory), "workspace")
        workspace = Workspace(shutil.copytree(self.base_workspace.root, directory))
        for triples in batches:
            kgcover.add(workspace, triples, **VERBATIM_OPTIONS)
        return workspace

    def measure_coverage(
        self, case: str, workspace: Workspace, labeled_queries: list[LabeledQuery]
    ) -> CoverageMeasurement:
        """Measure the live release of `workspace` on `labeled_queries`.

        A query is skipped if it fails, or if its true answer is an unknown entity or already known.
        """
        predictor = kgcover.load(workspace)
        known_entities = {None, *predictor.entities}
        replies = predictor.stream([labeled_query.query for labeled_query in labeled_queries])
        outcomes = []
        for (_, true_answer), reply in zip(labeled_queries, replies, strict=True):
            if "answers" not in reply or "error" in reply or true_answer not in known_entities:
                continue
            if true_answer in reply["known"]:
                continue
            answers = [answer["entity"] for answer in reply["answers"]]
            is_covered = None if true_answer is None else true_answer in answers
            outcomes.append(_QueryOutcome(is_covered, reply["guarantee"] == "own", len(answers)))
        return CoverageMeasurement(
            case=case,
            seed=self.seed,
            queries=len(outcomes),
            coverage=_compute_coverage(outcomes),
            own_coverage=_compute_coverage(entry for entry in outcomes if entry.is_calibrated),
            own=_compute_mean(entry.is_calibrated for entry in outcomes),
            size=_compute_mean(entry.set_size for entry in outcomes),
        )


def simulate_no_change(experiment: CoverageExperiment) -> Iterator[Scenario]:
    """Query the first release with no later changes, as the control."""
    yield "no change", experiment.base_workspace, experiment.test_queries


def simulate_independent_missingness(experiment: CoverageExperiment) -> Iterator[Scenario]:
    """Hold out a fifth of the triples independently of their inverse triples."""
    triples = sorted(experiment.triples)
    random.Random(experiment.seed).shuffle(triples)
    test_count = len(triples) // 5
    yield (
        "missing one by one",
        experiment.create_released_workspace(triples[test_count:]),
        make_labeled_queries(triples[:test_count]),
    )


def _select_covered_triples(
    workspace: Workspace, triples: list[LabeledTriple], top_k: int | None
) -> list[LabeledTriple]:
    """Return the triples whose tail is in the answer set, within its `top_k` answers if given."""
    replies = kgcover.load(workspace).stream([(head, p, "?") for head, p, _ in triples])
    return [
        triple
        for triple, reply in zip(triples, replies, strict=True)
        if "answers" in reply
        and any(answer["entity"] == triple[2] for answer in reply["answers"][:top_k])
    ]


def simulate_curation(experiment: CoverageExperiment) -> Iterator[Scenario]:
    """Add three rounds of triples taken from answer sets, without marking them as proposed.

    In the second round only the top five answers of each set are used.
    """
    workspace = experiment.copy_base_workspace()
    for round_index, top_k in enumerate((None, 5, None)):
        triples = experiment.holdout.incoming_triples[round_index::3][:MAX_CURATED_TRIPLES]
        kgcover.add(
            workspace, _select_covered_triples(workspace, triples, top_k), **VERBATIM_OPTIONS
        )
        kgcover.run(workspace)
        kgcover.retrain(workspace)
    yield "three rounds of curation", workspace, experiment.test_queries


def simulate_small_batch_curation(experiment: CoverageExperiment) -> Iterator[Scenario]:
    """Add triples taken from answer sets, in batches too small to show selection bias singly."""
    workspace = experiment.copy_base_workspace()
    triples = _select_covered_triples(workspace, experiment.holdout.incoming_triples[:300], None)
    for start in range(0, len(triples), 25):
        kgcover.add(workspace, triples[start : start + 25], **VERBATIM_OPTIONS)
        kgcover.monitor(workspace)
    kgcover.recalibrate(workspace)
    yield "curation in small batches", workspace, experiment.test_queries


def simulate_new_entities(experiment: CoverageExperiment) -> Iterator[Scenario]:
    """Measure cold-start entities as anchors and as answers, before and after retraining."""
    holdout = experiment.holdout
    workspace = experiment.copy_base_workspace(holdout.cold_start_context_triples)
    queries = make_labeled_queries(holdout.cold_start_test_triples)
    new_anchor_queries = [
        query for query in queries if query.true_answer not in holdout.cold_start_entities
    ]
    new_answer_queries = [
        query for query in queries if query.true_answer in holdout.cold_start_entities
    ]
    for operation, suffix in ((kgcover.run, ""), (kgcover.retrain, ", retrained")):
        operation(workspace)
        yield f"new entity in the query{suffix}", workspace, new_anchor_queries
        yield f"new entity as the answer{suffix}", workspace, new_answer_queries


def simulate_retraction(experiment: CoverageExperiment) -> Iterator[Scenario]:
    """Retract 30% of the initial triples."""
    workspace = experiment.copy_base_workspace()
    initial_triples = experiment.holdout.initial_triples
    retracted_triples = initial_triples[: len(initial_triples) * 3 // 10]
    kgcover.add(workspace, retracted_triples, retract=True, **VERBATIM_OPTIONS)
    kgcover.run(workspace)
    yield "three in ten retracted", workspace, experiment.test_queries


def simulate_growth(experiment: CoverageExperiment) -> Iterator[Scenario]:
    """Add all incoming triples, which grows the graph by about a seventh."""
    workspace = experiment.copy_base_workspace(experiment.holdout.incoming_triples)
    kgcover.run(workspace)
    yield "growth by a seventh", workspace, experiment.test_queries


def simulate_distribution_shift(experiment: CoverageExperiment) -> Iterator[Scenario]:
    """Add unshifted triples and recalibrate, then give every second new triple a random head."""
    rng = random.Random(experiment.seed)
    true_triples = set(experiment.triples)
    heads = sorted({head for head, _, _ in experiment.holdout.initial_triples})
    shifted_triples = []
    for index, (head, p, tail) in enumerate(experiment.holdout.test_triples):
        if index % 2 == 0:
            shifted_triples.append((head, p, tail))
        elif (corrupted_triple := (rng.choice(heads), p, tail)) not in true_triples:
            shifted_triples.append(corrupted_triple)
    workspace = experiment.copy_base_workspace(
        experiment.holdout.incoming_triples[:PRE_SHIFT_TRIPLE_COUNT]
    )
    kgcover.recalibrate(workspace)
    kgcover.add(workspace, shifted_triples[:SHIFTED_TRIPLE_COUNT], **VERBATIM_OPTIONS)
    kgcover.run(workspace)
    yield (
        "right after a thin, wide change",
        workspace,
        make_labeled_queries(shifted_triples[SHIFTED_TRIPLE_COUNT:][:1000]),
    )


def simulate_single_dated_file(experiment: CoverageExperiment) -> Iterator[Scenario]:
    """Build a release where the only dated file has one predicate, so is not representative."""
    initial_triples = experiment.holdout.initial_triples
    dated_triples = [triple for triple in initial_triples if triple[1] == initial_triples[0][1]]
    dated_triples = sorted(dated_triples, key=lambda triple: triple[2])[:120]
    undated_triples = sorted(set(initial_triples) - set(dated_triples))
    workspace = experiment.create_released_workspace(
        undated_triples, [(*triple, "2024-01-01") for triple in dated_triples]
    )
    yield "one stray date", workspace, experiment.test_queries


def simulate_implausible_queries(experiment: CoverageExperiment) -> Iterator[Scenario]:
    """Query heads that share no (predicate, position) pair with any known head of the predicate."""
    roles_by_entity = defaultdict(set)
    heads_by_predicate = defaultdict(set)
    rng = random.Random(experiment.seed)
    for head, predicate, tail in experiment.holdout.initial_triples:
        roles_by_entity[head].add((predicate, "head"))
        roles_by_entity[tail].add((predicate, "tail"))
        heads_by_predicate[predicate].add(head)
    typical_head_roles = {
        p: set().union(*(roles_by_entity[head] for head in heads_by_predicate[p]))
        for p in heads_by_predicate
    }
    entities = sorted(roles_by_entity)
    pairs = [
        (rng.choice(entities), predicate) for _, predicate, _ in experiment.holdout.test_triples
    ]
    implausible_queries = [
        LabeledQuery((entity, p, "?"), None)
        for entity, p in pairs
        if p in typical_head_roles and not roles_by_entity[entity] & typical_head_roles[p]
    ]
    yield "a query that makes no sense", experiment.base_workspace, implausible_queries[:200]


# The keys are the values that --cases accepts.
CASES: dict[str, Callable[[CoverageExperiment], Iterator[Scenario]]] = {
    "control": simulate_no_change,
    "one-by-one": simulate_independent_missingness,
    "curation": simulate_curation,
    "trickle": simulate_small_batch_curation,
    "newcomers": simulate_new_entities,
    "retraction": simulate_retraction,
    "growth": simulate_growth,
    "change": simulate_distribution_shift,
    "stray-date": simulate_single_dated_file,
    "nonsense": simulate_implausible_queries,
}


def run_coverage_benchmark(
    triples: list[LabeledTriple],
    case_names: list[str],
    seeds: Iterable[int],
    overrides: SettingOverrides,
) -> list[CoverageMeasurement]:
    """Measure each of `case_names`, or all `CASES` if it is empty, once per seed."""
    for name in case_names:
        if name not in CASES:
            raise InputError(
                f"--cases: {name!r} is not one of "
                f"{', '.join(CASES)}.{format_suggestion(name, CASES)}"
            )
    measurements = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as directory:
            experiment = CoverageExperiment(triples, seed, overrides, Path(directory))
            for name in case_names or CASES:
                for scenario in CASES[name](experiment):
                    measurements.append(experiment.measure_coverage(*scenario))
                    logger.info(f"Measured: {measurements[-1]}")
    return measurements
