"""Add and retract triples."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kgcover.common.formatting import format_list
from kgcover.data.batches import DEFAULT_SOURCE, Origin
from kgcover.data.changes import ChangeSet, compute_change_set, deduplicate_triples
from kgcover.data.readers.contents import ExclusionCounts, ParseSummary
from kgcover.data.readers.dispatch import KnownLabels
from kgcover.data.readers.input_warnings import (
    InputWarning,
    SuggestedOption,
)
from kgcover.data.triple_log import TripleLog
from kgcover.errors import AmbiguousInputError, InputError, format_suggestion
from kgcover.ingestion.input_validation import read_and_validate_tables, require_confirmation
from kgcover.settings import AddOptions
from kgcover.validation.incoming import validate_incoming_triples
from kgcover.workspace.paths import Workspace
from kgcover.workspace.tracking import lock_for_writing, record_changes

MAX_UNCONFIRMED_RETRACTION_FRACTION = 0.1
ORIGIN_BY_PROPOSED_FLAG: dict[bool | None, Origin | None] = {
    True: "proposed",
    False: "independent",
    None: None,
}
# Options for triples that already consist of exact labels, so that no input can be misread.
VERBATIM_OPTIONS: dict[str, Any] = {"spaces": "keep", "similar": "distinct", "confirm": True}


class AddResult(ExclusionCounts):
    """The result of `add_triples`.

    Attributes:
        kept: Triples that this source withdrew but that remain because another source has them.
        not_found: Triples that were to be retracted but that the affected sources do not assert.
        repeated: Duplicate rows in the input.
        named: Labels that got a new name, type or text.
        batches: Numbers of the batches that were written.
    """

    added: int
    already_known: int
    retracted: int
    kept: int
    not_found: int
    repeated: int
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


def validate_source_case(source: str | None, known_sources: Sequence[str]) -> None:
    """Raise `AmbiguousInputError` if `source` differs from a known source only by letter case."""
    for known_source in (DEFAULT_SOURCE, *known_sources):
        if source and source != known_source and source.casefold() == known_source.casefold():
            raise AmbiguousInputError(
                f"Source {source!r} differs only by case "
                f"from the existing source {known_source!r}.",
                {"To use it": f"--source {known_source}"},
            )


def _check_retractions(
    change: ChangeSet, skipped_line_count: int, options: AddOptions
) -> Iterator[InputWarning]:
    """Yield a warning for each sign that `change` retracts triples by mistake."""
    if change.retracted_count > MAX_UNCONFIRMED_RETRACTION_FRACTION * change.retractable_count:
        owner = f"{options.source}'s" if options.source else "the graph's"
        yield InputWarning(
            f"This would retract {change.retracted_count:,} of {owner} "
            f"{change.retractable_count:,} triples. Is the file complete?"
        )
    if options.snapshot and skipped_line_count and change.retracted_count:
        yield InputWarning(
            f"The snapshot has {skipped_line_count:,} bad lines, whose triples would be retracted."
        )
    if options.snapshot and change.missing_predicates:
        source_option = SuggestedOption("If it is one source of several", "--source NAME")
        yield InputWarning(
            f"The snapshot has no triple with predicate {format_list(change.missing_predicates)}.",
            [] if options.source else [source_option],
        )


def add_triples(
    workspace: Workspace, *tables: Any, dry_run: bool = False, **options: Any
) -> AddResult:
    """Add the triples of files or data frames as one batch, or as batches by date.

    `options` are the fields of `AddOptions`.
    """
    return add_triples_with_options(
        workspace, tables, AddOptions.from_values(options, "options"), dry_run
    )


def add_triples_with_options(
    workspace: Workspace,
    tables: Sequence[Any],
    options: AddOptions,
    dry_run: bool = False,
    inbox_directory: Path | None = None,
) -> AddResult:
    """Validate `tables`, and append their triples or retractions to the batch store.

    `inbox_directory` is set if the files came through the inbox, which makes validation stricter.
    """
    if options.retract and options.snapshot:
        raise InputError("Pass --retract or --snapshot, not both.")
    if not tables:
        raise InputError("Pass at least one file or table of triples.")
    with lock_for_writing(workspace, dry_run):
        log = TripleLog.read(workspace.batches)
        validate_source_case(options.source, log.source_names)
        if options.retract and options.source and options.source not in log.source_names:
            suggestion = format_suggestion(options.source, log.source_names)
            raise InputError(f"No batch has the source {options.source}.{suggestion}")
        known_labels = KnownLabels(log.entity_labels, log.predicate_labels)
        validated_input = read_and_validate_tables(tables, options, known_labels, inbox_directory)
        triples = deduplicate_triples(validated_input.triples)
        change = compute_change_set(log, triples, options)
        skipped_line_count = validated_input.exclusion_counts.skipped
        warnings = list(validated_input.warnings)
        notes = list(validated_input.notes)
        if not options.confirm:
            for warning in _check_retractions(change, skipped_line_count, options):
                # A dry run previews a large retraction, so it needs no confirmation.
                if dry_run:
                    notes.append(f"{warning.cause} That needs --yes.")
                else:
                    warnings.append(warning)
        require_confirmation(warnings, options)
        nodes = validated_input.nodes.clear() if options.retract else validated_input.nodes
        if nodes.height:
            nodes = workspace.batches.find_changed_nodes(nodes)
        origin = ORIGIN_BY_PROPOSED_FLAG[options.proposed]
        source = options.source or DEFAULT_SOURCE
        if not options.retract:
            notes += validate_incoming_triples(workspace.expectations_path, triples, source)
        batch_numbers = []
        if not dry_run:
            if change.rows.height:
                batch_numbers = workspace.batches.append(change.rows, origin, source)
            workspace.batches.append_nodes(nodes)
            record_changes(
                workspace, f"added {change.added_count} triples, retracted {change.retracted_count}"
            )
    return AddResult(
        **dict(validated_input.exclusion_counts),
        added=change.added_count,
        already_known=change.already_known_count,
        retracted=change.retracted_count,
        kept=change.retained_count,
        not_found=change.not_found_count,
        repeated=validated_input.triples.height - triples.height,
        named=nodes.height,
        entities=validated_input.entity_check.label_count,
        new_entities=validated_input.entity_check.new_count,
        predicates=validated_input.predicate_check.label_count,
        new_predicates=validated_input.predicate_check.new_count,
        files=validated_input.files,
        notes=notes,
        batches=batch_numbers,
        source=source,
        origin=origin,
        dry_run=dry_run,
    )
