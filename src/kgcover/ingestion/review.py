"""Store review decisions, and keep held-out triples exchangeable with the missing ones.

Reviews remove the easiest missing triples. A held-out triple is *excluded by review* if a review
would have found it, had it been missing. It is then no longer used for calibration, nor as a
positive example for ranking proposals.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl

from kgcover.common.arrays import BoolArray, FloatArray, IntArray, count_prior_occurrences, is_in
from kgcover.data.batches import TRIPLE_COLUMNS
from kgcover.data.encoding import decode_triples, encode_triples
from kgcover.data.readers.input_warnings import (
    InputWarning,
)
from kgcover.data.readers.review_files import NAME_COLUMNS, read_review_file
from kgcover.data.review_decisions import (
    DECISION_SCHEMA,
    REVIEW_DECISIONS,
    REVIEW_EXCLUDED,
    append_decisions,
    read_decisions,
)
from kgcover.data.splitting.equivalence_classes import compute_equivalence_keys
from kgcover.data.triple_log import TripleLog
from kgcover.data.triples import TripleSet
from kgcover.errors import InputError, KgcoverError
from kgcover.inference.loaded_release import LoadedRelease
from kgcover.inference.proposals.proposer import RankedCandidates
from kgcover.ingestion.input_validation import PreloadedTable, require_confirmation
from kgcover.ingestion.triples import VERBATIM_OPTIONS, AddResult, add_triples_with_options
from kgcover.registry.manifest import ReleaseFile
from kgcover.registry.store import Release
from kgcover.settings import AddOptions
from kgcover.workspace.paths import Workspace
from kgcover.workspace.tracking import defer_recording, lock_for_writing, record_changes

logger = logging.getLogger(__name__)

REVIEW_SOURCE = "review"
# Proposals count as reviewed down to the rank at which this fraction of them has a decision. It is
# low because a reviewer may submit only the accepted triples.
MIN_REVIEWED_FRACTION = 0.2
# Fewer decisions than this remove too few missing triples to affect coverage.
MIN_DECISIONS_FOR_SEARCH = 20


def compute_review_cutoff(log_odds: FloatArray, is_reviewed: BoolArray) -> float:
    """Return the value in `log_odds`, sorted descending, down to which proposals were reviewed.

    It maximizes the cumulative excess of `is_reviewed` over MIN_REVIEWED_FRACTION, and is infinity
    if there is no excess.

    >>> compute_review_cutoff(-np.arange(30.0), np.isin(np.arange(30), [0, 1, 3, 29]))
    -3.0
    """
    cumulative_excess = np.cumsum(is_reviewed - MIN_REVIEWED_FRACTION)
    if cumulative_excess.max(initial=0) > 0:
        return float(log_odds[cumulative_excess.argmax()])
    return np.inf


def _select_excluded_triples(
    ranking: RankedCandidates,
    graph: TripleSet,
    previously_reviewed: IntArray,
    reviewed_triples: IntArray,
) -> IntArray:
    """Return the held-out triples [n, 3] whose log-odds reach their predicate's review cutoff.

    Proposals that are in `graph` or `previously_reviewed` were not listed, and are ignored.
    """
    inverse_predicates = graph.inverse_predicates
    keys = compute_equivalence_keys(ranking.triples, inverse_predicates)
    unlisted_triples = np.vstack([graph.triples, previously_reviewed])
    unlisted_keys = compute_equivalence_keys(unlisted_triples, inverse_predicates)
    reviewed_keys = compute_equivalence_keys(reviewed_triples, inverse_predicates)
    is_listed = (count_prior_occurrences(keys) == 0) & ~is_in(keys, unlisted_keys)
    predicate_ids = ranking.triples[is_listed, 1]
    log_odds = ranking.log_odds[is_listed]
    is_reviewed = is_in(keys[is_listed], reviewed_keys)

    overall_cutoff = compute_review_cutoff(log_odds, is_reviewed)
    cutoffs = np.full(graph.predicate_count, np.inf)
    for predicate_id in np.unique(predicate_ids[is_reviewed]):
        rows = predicate_ids == predicate_id
        predicate_cutoff = compute_review_cutoff(log_odds[rows], is_reviewed[rows])
        cutoffs[predicate_id] = min(overall_cutoff, predicate_cutoff)
    is_excluded = ranking.held_out_log_odds >= cutoffs[ranking.held_out_triples[:, 1]]
    return ranking.held_out_triples[is_excluded]


def _build_exclusion_table(
    ranking: RankedCandidates, release: Release, decisions: pl.DataFrame
) -> pl.DataFrame:
    """Return the labels of the triples that `decisions` exclude, as rows of review decisions."""
    entity_labels, predicate_labels = (
        pl.read_parquet(release.get_verified_path(release_file), glob=False)["label"]
        for release_file in (ReleaseFile.ENTITIES, ReleaseFile.PREDICATES)
    )

    def encode_reviewed(table: pl.DataFrame) -> IntArray:
        table = table.filter(pl.col("verdict").is_in(["accepted", "rejected"]))
        triples = encode_triples(table, entity_labels, predicate_labels)
        return triples[(triples >= 0).all(1)]

    excluded_triples = _select_excluded_triples(
        ranking,
        TripleSet.load(release.get_verified_path(ReleaseFile.GRAPH)),
        encode_reviewed(release.review_decisions),
        encode_reviewed(decisions),
    )
    table = decode_triples(excluded_triples, entity_labels, predicate_labels)
    return table.with_columns(verdict=pl.lit(REVIEW_EXCLUDED))


def find_review_excluded_triples(workspace: Workspace, decisions: pl.DataFrame) -> pl.DataFrame:
    """Return the held-out triples that `decisions`, all current review decisions, exclude.

    The cached proposal search is used if there is one. The search may have run on another machine,
    so otherwise the live release repeats it, given MIN_DECISIONS_FOR_SEARCH new decisions.
    """
    for release_name, key in workspace.list_cached_proposals().items():
        if ranking := workspace.proposal_cache.load(key, RankedCandidates.load):
            with suppress(KgcoverError):
                release = workspace.releases.get_by_name(release_name)
                return _build_exclusion_table(ranking, release, decisions)
    live_release = workspace.releases.get_live()
    if (
        not live_release
        or decisions.height - live_release.review_decisions.height < MIN_DECISIONS_FOR_SEARCH
    ):
        return pl.DataFrame(schema=DECISION_SCHEMA)
    logger.info("Searching for proposals, to find the rank that the review reached.")
    loaded_release = LoadedRelease(
        live_release, workspace.proposal_cache, workspace.read_settings().compute.cluster
    )
    return _build_exclusion_table(
        loaded_release.proposer.rank_candidates(None, None), live_release, decisions
    )


class ReviewResult(AddResult):
    """The number of triples with each review decision.

    `retracted` counts previously accepted triples that are now rejected or undone.
    """

    accepted: int
    rejected: int
    undone: int


def _check_names_used_as_labels(
    log: TripleLog, nodes: pl.DataFrame, decisions: pl.DataFrame
) -> Iterator[InputWarning]:
    """Yield a warning if `decisions` has a display name in place of a label.

    `ask` resolves a name to its label, but in a review the name would create a new entity.
    """
    input_labels = (
        pl.concat(decisions[role] for role in TRIPLE_COLUMNS)
        .unique(maintain_order=True)
        .to_frame("input_label")
    )
    known_labels = pl.concat([log.entity_labels, log.predicate_labels]).implode()
    unknown_labels = input_labels.filter(~pl.col("input_label").is_in(known_labels))
    name_matches = unknown_labels.join(
        nodes,
        left_on=pl.col("input_label").str.to_lowercase(),
        right_on=pl.col("name").str.to_lowercase(),
        maintain_order="left",
    )
    if name_matches.height:
        name, label = name_matches.select("input_label", "id").row(0)
        yield InputWarning(
            f"{name!r} is not a label, but the name of {label!r}. A review needs labels."
        )


def _check_edited_names(nodes: pl.DataFrame, decisions: pl.DataFrame) -> Iterator[InputWarning]:
    """Yield a warning for each name column in which a name belongs to a different label.

    A reviewer may have corrected a triple in the name column and left its label unchanged.
    """
    for column in sorted(NAME_COLUMNS.keys() & set(decisions.columns)):
        role = NAME_COLUMNS[column]
        joined = decisions.join(
            nodes, left_on=role, right_on="id", how="left", maintain_order="left"
        )
        input_name = pl.col(column).fill_null("").str.to_lowercase()
        stored_name = pl.col("name").fill_null("").str.to_lowercase()
        known_names = nodes["name"].str.to_lowercase().implode()
        edited = joined.filter(
            input_name != stored_name, input_name != "", input_name.is_in(known_names)
        )
        if edited.height:
            label, name = edited.select(role, column).row(0)
            yield InputWarning(
                f"The {role} {label!r} has the name of a different label, {name!r}. "
                "Only the label is used."
            )


def _describe_ineffective_rejections(log: TripleLog, rejected_triples: pl.DataFrame) -> list[str]:
    """Return notes on `rejected_triples` that have unknown labels or remain in the graph."""
    triples = log.encode(rejected_triples)
    graph = log.build_snapshot()
    has_known_labels = (triples >= 0).all(1)
    notes = []
    if unknown_count := np.count_nonzero(~has_known_labels):
        notes.append(
            f"Of the rejected triples, {unknown_count:,} have labels that are not in the graph; "
            "check their spelling."
        )
    is_rejected = graph.is_in(triples[has_known_labels])
    if in_graph_count := np.count_nonzero(is_rejected & ~graph.is_retracted):
        notes.append(
            f"Of the rejected triples, {in_graph_count:,} remain in the graph. "
            "To remove them, use `kgcover add --retract`."
        )
    return notes


def _store_new_decisions(
    workspace: Workspace, decisions: pl.DataFrame, stored_decisions: pl.DataFrame
) -> None:
    """Store the `decisions` that are not in `stored_decisions`, and the triples they exclude."""
    new_decisions = decisions.join(
        stored_decisions, decisions.columns, "anti", maintain_order="left"
    )
    if new_decisions.is_empty():
        return
    all_decisions = pl.concat([stored_decisions, new_decisions])
    current_decisions = all_decisions.unique(TRIPLE_COLUMNS, keep="last")
    review_excluded = find_review_excluded_triples(workspace, current_decisions).join(
        current_decisions, TRIPLE_COLUMNS, "anti", maintain_order="left"
    )
    append_decisions(workspace.batches.directory, pl.concat([new_decisions, review_excluded]))
    workspace.batches.record_checksums()
    record_changes(workspace, f"reviewed {new_decisions.height} triples")


def review_triples(
    workspace: Workspace, file: Any, dry_run: bool = False, **options: Any
) -> ReviewResult:
    """Store the review decisions in `file`, a path or a data frame.

    Accepted triples are added as proposed, by default under the source "review". `options` are the
    fields of `AddOptions`.
    """
    add_options = AddOptions.from_values(
        {"source": REVIEW_SOURCE, **options, "proposed": True}, "options"
    )
    if add_options.retract or add_options.snapshot:
        raise InputError("A review cannot be a retraction or a snapshot.")
    contents, decisions = read_review_file(file, add_options)
    with lock_for_writing(workspace, dry_run), defer_recording(workspace):
        stored_decisions = read_decisions(workspace.batches.directory)
        log = TripleLog.read(workspace.batches)
        nodes = workspace.batches.read_nodes()
        warnings = list(_check_names_used_as_labels(log, nodes, decisions))
        warnings += _check_edited_names(nodes, decisions)
        require_confirmation(warnings, add_options)
        decisions = decisions.select(DECISION_SCHEMA.keys())
        add_result = add_triples_with_options(
            workspace, [PreloadedTable(file, contents)], add_options, dry_run
        )
        not_accepted = decisions.filter(pl.col("verdict") != "accepted")
        previously_accepted = stored_decisions.filter(verdict="accepted")
        withdrawn = not_accepted.select(TRIPLE_COLUMNS).join(
            previously_accepted, TRIPLE_COLUMNS, "semi"
        )
        retracted_count = 0
        if withdrawn.height and add_options.source in log.source_names:
            retract_options = AddOptions(
                source=add_options.source, retract=True, proposed=True, **VERBATIM_OPTIONS
            )
            retraction = add_triples_with_options(workspace, [withdrawn], retract_options, dry_run)
            retracted_count = retraction.retracted
        rejected = decisions.filter(verdict="rejected").join(withdrawn, TRIPLE_COLUMNS, "anti")
        notes = add_result.notes + _describe_ineffective_rejections(log, rejected)
        if not dry_run:
            _store_new_decisions(workspace, decisions, stored_decisions)
    counts = {decision: decisions.filter(verdict=decision).height for decision in REVIEW_DECISIONS}
    return ReviewResult.model_validate(
        dict(add_result) | counts | {"retracted": retracted_count, "notes": notes}
    )
