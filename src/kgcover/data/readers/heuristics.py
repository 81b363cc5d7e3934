"""Heuristics that detect tables that parse successfully but are probably misinterpreted."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from kgcover.data.batches import TRIPLE_COLUMNS
from kgcover.data.readers.columns import format_columns_option, normalize_column_name
from kgcover.data.readers.headers import SAMPLE_ROW_COUNT, is_integer_column
from kgcover.data.readers.input_warnings import (
    SKIP_BAD_LINES,
    InputWarning,
    SuggestedOption,
)
from kgcover.data.readers.tables import MISSING_VALUES, InputTable
from kgcover.errors import AmbiguousInputError

# Heuristics that compare counts of distinct values need at least this many rows.
MIN_ROWS = 3
# A type column is implausible if it has more distinct values than this and than half of its rows.
# The limit depends on whether the column was identified by position or by name.
MAX_TYPES_POSITIONAL = 10
MAX_TYPES_NAMED = 50
MIN_SENTENCE_WORDS = 10


class _ColumnSwap(NamedTuple):
    """The `role`, head or tail, whose column appears to hold the predicates."""

    role: str
    predicates_are_entities: bool


def _compute_overlap(labels: pl.Series, reference_labels: pl.Series) -> float:
    """Return the fraction of `labels` that occur in `reference_labels`."""
    return int(labels.is_in(reference_labels.implode()).sum()) / max(1, len(labels))


def _format_swapped_columns(table: InputTable, role: str) -> str:
    """Return the --columns option that reads the predicate from the column of `role`.

    The other two columns become head and tail, in file order.
    """
    predicate = table.roles[role]
    head, tail = sorted(table.roles[other] for other in TRIPLE_COLUMNS if other != role)
    roles = {"head": head, "predicate": predicate, "tail": tail}
    if "date" in table.roles:
        roles["date"] = table.roles["date"]
    return format_columns_option(roles)


def _find_column_swap(
    table: InputTable, triples: pl.DataFrame, entity_labels: pl.Series, predicate_labels: pl.Series
) -> _ColumnSwap | None:
    """Return the entity column that more probably holds the predicates of `triples`, if any."""
    sample = triples.gather_every(1 + triples.height // SAMPLE_ROW_COUNT)
    predicate_values = sample["predicate"].unique()
    entity_values = {role: sample[role].unique() for role in ("tail", "head")}
    is_integer_coded = all(map(is_integer_column, [predicate_values, *entity_values.values()]))
    # An OpenKE file starts with the triple count, and its columns are head, tail and predicate.
    is_openke = is_integer_coded and table.title_lines == [str(triples.height)]

    def compute_label_overlap(labels: pl.Series, reference_labels: pl.Series) -> float:
        # Integer ids of entities and of predicates overlap by coincidence.
        return 0 if is_integer_coded else _compute_overlap(labels, reference_labels)

    known_fraction = _compute_overlap(predicate_values, predicate_labels)
    has_known_predicates = known_fraction == 1 if is_integer_coded else known_fraction > 0.5
    if is_openke and table.is_positional:
        return _ColumnSwap("tail", predicates_are_entities=False)
    if has_known_predicates:
        return None

    role, other_role = sorted(
        entity_values,
        key=lambda role: (
            -compute_label_overlap(entity_values[role], predicate_labels),
            len(entity_values[role]),
        ),
    )
    candidate_values = entity_values[role]
    other_entities = pl.concat([entity_values[other_role], entity_labels])
    predicates_are_entities = compute_label_overlap(predicate_values, other_entities) > 0.5
    candidates_are_predicates = compute_label_overlap(candidate_values, predicate_labels) > 0.5
    is_disjoint = compute_label_overlap(candidate_values, entity_values[other_role]) < 0.5
    predicate_count = len(predicate_values)
    has_fewer_values = len(candidate_values) < predicate_count and sample.height >= MIN_ROWS
    has_far_fewer_values = (
        2 * len(candidate_values) <= predicate_count and predicate_count > MIN_ROWS
    )

    is_swapped = predicates_are_entities and (has_fewer_values or candidates_are_predicates)
    if table.is_positional:
        is_swapped |= candidates_are_predicates or (has_far_fewer_values and is_disjoint)
    return _ColumnSwap(role, predicates_are_entities) if is_swapped else None


def detect_swapped_predicates(
    table: InputTable, triples: pl.DataFrame, entity_labels: pl.Series, predicate_labels: pl.Series
) -> Iterator[InputWarning]:
    """Yield a warning if the predicate column appears to be swapped with an entity column.

    A real predicate column has few distinct values, and they do not occur as entities.
    `entity_labels` and `predicate_labels` are those of the existing graph.
    """
    if "predicate" not in table.roles or triples.is_empty():
        return
    swap = _find_column_swap(table, triples, entity_labels, predicate_labels)
    if swap is None:
        return
    predicate_index = table.roles["predicate"]
    candidate_index = table.roles[swap.role]
    candidate_column = table.header[candidate_index]
    overlap_clause = ", which are entities too" if swap.predicates_are_entities else ""
    option = SuggestedOption(
        f"If column {candidate_column} holds the predicates",
        _format_swapped_columns(table, swap.role),
    )
    yield InputWarning(
        f"{table.source}: the predicates look like entities. "
        f"Column {table.header[predicate_index]} has "
        f"{table.get_text(predicate_index).n_unique():,} values{overlap_clause}, "
        f"and column {candidate_column} has {table.get_text(candidate_index).n_unique():,}.",
        [option],
    )


def _detect_provenance_column(table: InputTable, candidates: list[int]) -> Iterator[InputWarning]:
    """Yield a warning if the first of `candidates` is a likelier head than a `source` column."""
    roles = table.roles
    head_column = table.header[roles["head"]]
    is_last = roles["head"] > max(roles["predicate"], roles["tail"])
    if not (candidates and is_last and normalize_column_name(head_column) == "source"):
        return
    index = candidates[0]
    source_count = table.get_text(roles["head"]).n_unique()
    if index < roles["predicate"] and table.get_text(index).n_unique() > source_count:
        option = SuggestedOption(
            f"If {table.header[index]} is the head", format_columns_option(roles | {"head": index})
        )
        yield InputWarning(
            f"{table.source}: column {head_column} may hold provenance, not head entities.",
            [option],
        )


def _detect_direction_column(table: InputTable, candidates: list[int]) -> Iterator[InputWarning]:
    """Yield a warning if the predicates are Gephi's edge types; suggest `candidates` instead."""
    predicate_index = table.roles["predicate"]
    if not table.get_text(predicate_index).head(100).is_in(["Directed", "Undirected"]).all():
        return
    options = [
        SuggestedOption(
            f"If {table.header[index]} holds the predicates",
            format_columns_option(table.roles | {"predicate": index}),
        )
        for index in candidates[:2]
    ]
    options.append(SuggestedOption("If all rows have one predicate", "--predicate related_to"))
    yield InputWarning(
        f"{table.source}: column {table.header[predicate_index]} holds edge directions, "
        "not predicates.",
        options,
    )


def detect_misleading_names(table: InputTable) -> Iterator[InputWarning]:
    """Yield a warning if a recognized column name appears to have another meaning.

    A `source` column may hold provenance, and a `type` column Gephi's Directed or Undirected.
    """
    if table.is_positional or "predicate" not in table.roles:
        return
    candidates = [
        index
        for index in table.get_unused_columns()
        if table.has_text(index)
        and normalize_column_name(table.header[index]) not in ("", "id", "index", "weight")
    ]
    yield from _detect_provenance_column(table, candidates)
    yield from _detect_direction_column(table, candidates)


def detect_missing_values(table: InputTable) -> Iterator[InputWarning]:
    """Yield a warning if a head or tail is one of MISSING_VALUES."""
    for role in ("head", "tail"):
        texts = table.get_text(table.roles[role])
        if (is_missing := texts.is_in(MISSING_VALUES)).any():
            yield InputWarning(
                f"{table.source}, line {table.line_numbers.filter(is_missing)[0]}: the {role} is "
                f"{texts.filter(is_missing)[0]!r}, which usually denotes a missing value.",
                [SKIP_BAD_LINES],
            )


def detect_prose(table: InputTable) -> Iterator[InputWarning]:
    """Yield a warning if a small table without a header appears to be sentences split at commas.

    In sentences, a space follows each comma and punctuation ends each line.
    """
    if not table.is_positional or table.rows.height > 100 or table.rows.is_empty():
        return
    later_columns = [table.get_text(index) for index in sorted(table.roles.values())[1:]]
    has_leading_spaces = all(column.str.starts_with(" ").all() for column in later_columns)
    word_count = sum(
        table.get_text(index).str.count_matches(r"\S+").sum() for index in table.roles.values()
    )
    has_final_punctuation = later_columns[-1].str.contains(r"[.!?:]\s*$").all()
    if (
        has_leading_spaces
        and has_final_punctuation
        and word_count > len(table.roles) * table.rows.height
    ):
        yield InputWarning(f"{table.source} appears to contain sentences, not table rows.")


def _reassign_to_description(roles: dict[str, int], old_role: str) -> dict[str, int]:
    """Return `roles` with the column of `old_role` reassigned to "description"."""
    other_roles = {role: index for role, index in roles.items() if role != old_role}
    return other_roles | {"description": roles[old_role]}


def _check_type_column(table: InputTable) -> None:
    """Raise AmbiguousInputError if the type column has too many distinct values."""
    index = table.roles["type"]
    type_count = table.get_text(index).n_unique()
    max_type_count = MAX_TYPES_POSITIONAL if table.is_positional else MAX_TYPES_NAMED
    if type_count > max_type_count and 2 * type_count > table.rows.height:
        description_roles = _reassign_to_description(table.roles, "type")
        raise AmbiguousInputError(
            f"{table.source}: column {table.header[index]} has {type_count:,} values, "
            "which is too many for types.",
            {
                "If it holds descriptions": format_columns_option(description_roles),
                "To ignore this column": f"--ignore {table.quote_column(index)}",
                "If it holds types": format_columns_option(table.roles),
            },
        )


def _check_name_column(table: InputTable, known_labels: Collection[str]) -> None:
    """Raise AmbiguousInputError if the name column appears to hold ids, descriptions or types."""
    roles = table.roles
    ids = table.get_text(roles["id"])
    names = table.get_text(roles["name"])
    current_option = {"If it holds names": format_columns_option(roles)}
    message_prefix = f"{table.source}: column {table.header[roles['name']]}"

    known_id_count = sum(label in known_labels for label in ids.head(1000))
    known_name_count = sum(label in known_labels for label in names.head(1000))
    has_only_integer_names = is_integer_column(names) and not is_integer_column(ids)
    if known_name_count > 2 * known_id_count or has_only_integer_names:
        swapped_roles = roles | {"id": roles["name"], "name": roles["id"]}
        raise AmbiguousInputError(
            f"{message_prefix} looks like ids, not names.",
            {"If it holds the ids": format_columns_option(swapped_roles)} | current_option,
        )

    names = names.filter(names != "")
    sentence_count = (names.str.count_matches(r"\S+") >= MIN_SENTENCE_WORDS).sum()
    if 2 * sentence_count > len(names):
        description_roles = _reassign_to_description(roles, "name")
        raise AmbiguousInputError(
            f"{message_prefix} looks like descriptions, not names.",
            {"If it holds descriptions": format_columns_option(description_roles)} | current_option,
        )

    if len(names) > MIN_ROWS and 2 * names.n_unique() <= len(names):
        type_roles = {"id": roles["id"], "type": roles["name"]}
        if "type" in roles:
            type_roles["name"] = roles["type"]
        raise AmbiguousInputError(
            f"{message_prefix} has only {names.n_unique():,} values in {len(names):,} rows.",
            {"If it holds types": format_columns_option(type_roles)} | current_option,
        )


def check_node_roles(
    table: InputTable, known_labels: Collection[str], explicit_roles: Collection[str]
) -> None:
    """Raise AmbiguousInputError if the type or name column of a node table is implausible.

    Names are expected to be mostly distinct, and types to repeat. `known_labels` holds the graph's
    ids. Roles in `explicit_roles` were assigned with --columns, and are not checked.
    """
    inferred_roles = table.roles.keys() - set(explicit_roles)
    if "type" in inferred_roles:
        _check_type_column(table)
    if "name" in inferred_roles:
        column_name = normalize_column_name(table.header[table.roles["name"]])
        if table.is_positional or column_name == "label":
            _check_name_column(table, known_labels)


def infer_name_column(table: InputTable) -> InputTable:
    """Assign the name role to the one unused column if the id is the only role in `table`.

    The result is marked `is_positional`, so that `check_node_roles` validates the names.

    Raises:
        AmbiguousInputError: If the id is the only role, and there is not exactly one other column.
    """
    if len(table.roles) > 1:
        return table
    unused_indices = table.get_unused_columns()
    if len(unused_indices) == 1:
        return replace(table, roles=table.roles | {"name": unused_indices[0]}, is_positional=True)
    raise AmbiguousInputError(
        f"{table.source} has no name, type or description column with a recognized name among "
        f"{', '.join(table.header)[:300]}.",
        {
            f"If {table.header[index]} holds names": format_columns_option(
                table.roles | {"name": index}
            )
            for index in unused_indices[:3]
        },
    )
