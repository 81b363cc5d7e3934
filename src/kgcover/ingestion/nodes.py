"""Add display names for entities and predicates, and types and descriptions for entities."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from kgcover.common.records import Record
from kgcover.data.readers.contents import ExclusionCounts, ParseSummary
from kgcover.data.readers.dispatch import KnownLabels, read_nodes
from kgcover.data.readers.id_spaces import ID_SPACE_OPTIONS
from kgcover.data.readers.input_warnings import (
    InputWarning,
)
from kgcover.data.triple_log import TripleLog
from kgcover.errors import InputError
from kgcover.ingestion.input_validation import LabelCheck, require_confirmation
from kgcover.settings import AddOptions
from kgcover.workspace.paths import Workspace
from kgcover.workspace.tracking import lock_for_writing, record_changes


class AddNamesResult(Record):
    """The result of `add_names`.

    Attributes:
        named: Ids that got a new name, type or text.
        ids: Distinct ids in the input.
        entities: Ids that are entities of the graph.
        predicates: Ids that are predicates of the graph.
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


def _check_id_collisions(tables: list[pl.DataFrame]) -> Iterator[InputWarning]:
    """Yield a warning for each table that changes both name and type of most ids it repeats.

    That suggests that the tables use one range of ids for different entity types.
    """
    previous_nodes = tables[0]
    for table in tables[1:]:
        shared_ids = table.join(previous_nodes, "id", suffix="_before", maintain_order="left")
        conflicts = shared_ids.filter(
            *(pl.col(column) != pl.col(f"{column}_before") for column in ("name", "type")),
            pl.all_horizontal(pl.col("^(name|type).*$") != ""),
            ~pl.col("id").str.contains("[:/]"),
        )
        if 2 * conflicts.height > shared_ids.height:
            conflict = conflicts.row(0, named=True)
            yield InputWarning(
                f"{conflicts.height:,} ids repeat across entity types. {conflict['id']!r} is both "
                f"{conflict['name_before']} ({conflict['type_before']}) "
                f"and {conflict['name']} ({conflict['type']}).",
                ID_SPACE_OPTIONS,
            )
        previous_nodes = pl.concat([previous_nodes, table]).unique("id", keep="last")


def add_names(
    workspace: Workspace, *tables: Any, dry_run: bool = False, **options: Any
) -> AddNamesResult:
    """Store names, types, descriptions and synonyms from node tables or RDF files."""
    return add_names_with_options(
        workspace, tables, AddOptions.from_values(options, "options"), dry_run
    )


def add_names_with_options(
    workspace: Workspace, tables: Sequence[Any], options: AddOptions, dry_run: bool = False
) -> AddNamesResult:
    """Validate `tables`, and append their new or changed nodes to the batch store."""
    if not tables:
        raise InputError("Pass at least one file or table of names.")
    if options.retract or options.snapshot:
        raise InputError("Names cannot be retracted or be a snapshot. Add newer names instead.")
    with lock_for_writing(workspace, dry_run):
        log = TripleLog.read(workspace.batches)
        known_labels = KnownLabels(log.entity_labels, log.predicate_labels)
        contents = [read_nodes(table, options, known_labels) for table in tables]
        nodes = pl.concat(parsed.nodes for parsed in contents)
        label_check = LabelCheck.from_labels(
            "ids", nodes["id"], pl.concat([log.entity_labels, log.predicate_labels]), options
        )
        warnings = [warning for parsed in contents for warning in parsed.warnings]
        # A node table may list ids beyond the graph, so warn only if near matches outnumber
        # exact ones.
        if label_check.similar_labels.height > label_check.label_count - label_check.unknown_count:
            warnings += label_check.iter_warnings()
        if not options.id_spaces:
            warnings += _check_id_collisions(
                [workspace.batches.read_nodes(), *(parsed_table.nodes for parsed_table in contents)]
            )
        require_confirmation(warnings, options)
        nodes = nodes.with_columns(label_check.normalize_column("id"))
        changed_nodes = workspace.batches.find_changed_nodes(nodes)
        if not dry_run:
            workspace.batches.append_nodes(changed_nodes)
            record_changes(workspace, f"named {changed_nodes.height} nodes")
    ids = nodes["id"].unique()
    exclusion_counts = sum((parsed.exclusion_counts for parsed in contents), ExclusionCounts())
    return AddNamesResult(
        named=changed_nodes.height,
        ids=len(ids),
        entities=int(ids.is_in(log.entity_labels.implode()).sum()),
        predicates=int(ids.is_in(log.predicate_labels.implode()).sum()),
        not_in_graph=label_check.new_count,
        filtered=exclusion_counts.filtered,
        skipped=exclusion_counts.skipped,
        files=[parsed.summary for parsed in contents],
        notes=list(label_check.iter_notes()),
        dry_run=dry_run,
    )
