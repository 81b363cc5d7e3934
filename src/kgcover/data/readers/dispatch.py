"""Entry points that read triples, nodes and queries from files or frames."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import polars as pl

from kgcover.data.batches import TRIPLE_COLUMNS
from kgcover.data.readers import heuristics, row_filters
from kgcover.data.readers.columns import (
    NODE_LAYOUT,
    TRIPLE_LAYOUT,
    format_columns_option,
)
from kgcover.data.readers.contents import EMPTY_NODES, ExclusionCounts, ParsedInput, ParseSummary
from kgcover.data.readers.dates import parse_dates, parse_steps
from kgcover.data.readers.id_spaces import build_entity_labels
from kgcover.data.readers.input_files import RDF_FORMATS, detect_format
from kgcover.data.readers.input_warnings import SKIP_BAD_LINES, InputWarning
from kgcover.data.readers.nodes import (
    APOC_COLUMNS,
    extract_nodes,
    extract_primekg_nodes,
    select_apoc_nodes,
)
from kgcover.data.readers.rdf_statements import convert_statements
from kgcover.data.readers.summaries import MAX_REPORTED_LINES, attach_samples, summarize_table
from kgcover.data.readers.tables import InputTable, read_table
from kgcover.errors import AmbiguousInputError, InputError
from kgcover.settings import ReadOptions

EMPTY_TRIPLES = pl.DataFrame(schema=dict.fromkeys(TRIPLE_COLUMNS, pl.String))


@dataclass(frozen=True)
class KnownLabels:
    """The entity and predicate labels of the existing graph."""

    entity_labels: pl.Series = field(default_factory=lambda: pl.Series(dtype=pl.String))
    predicate_labels: pl.Series = field(default_factory=lambda: pl.Series(dtype=pl.String))


def _is_rdf(data: Any, options: ReadOptions) -> bool:
    return isinstance(data, str | Path) and detect_format(Path(data), options) in RDF_FORMATS


def _parse_rdf_input(path: Path, options: ReadOptions) -> ParsedInput:
    from kgcover.data.readers.rdf import read_rdf

    for option_name in ("columns", "only", "predicate"):
        if getattr(options, option_name):
            raise InputError(
                f"{path} is RDF, but --{option_name} applies only to tables. "
                "Add this file separately."
            )
    statements, bad_lines = read_rdf(path, options)
    parsed = convert_statements(statements)
    return replace(
        parsed,
        exclusion_counts=parsed.exclusion_counts + ExclusionCounts(skipped=len(bad_lines)),
        summary=ParseSummary(file=str(path), skipped_lines=bad_lines[:MAX_REPORTED_LINES]),
    )


def _make_missing_date_error(table: InputTable) -> AmbiguousInputError:
    suggested_options = {
        f"If it is {table.header[index]}": format_columns_option(table.roles | {"date": index})
        for index in table.get_unused_columns()[:5]
    }
    return AmbiguousInputError(
        f"{table.source}: --date-format is set, but no date column was found.", suggested_options
    )


def _parse_time_column(table: InputTable, options: ReadOptions) -> pl.Series | None:
    """Return the parsed "date" or "step" column, or None if `table` has neither."""
    index = table.roles.get("date")
    if index is None:
        if options.date_format and "date" not in (options.columns or {}):
            raise _make_missing_date_error(table)
        return None
    texts = table.get_text(index)
    if (texts == "").all():
        return None
    ignore_option = f"--ignore {table.quote_column(index)}"
    suggested_options = {"To ignore this column": ignore_option}
    table.raise_if_any(
        texts == "", "the date is empty, though other rows have one.", suggested_options
    )
    is_explicit = options.date_format == "steps"
    if is_explicit or not options.date_format:
        steps = parse_steps(texts, table.source, is_explicit)
        if steps is not None:
            return steps.alias("step")
    dates = parse_dates(texts, table.line_numbers, table.source, options.date_format, ignore_option)
    return dates.alias("date")


def _to_statements(
    table: InputTable, languages: pl.DataFrame, options: ReadOptions
) -> pl.DataFrame:
    """Convert a `table` of RDF terms to a frame with the columns of STATEMENT_SCHEMA."""
    columns = {
        role: table.get_text(table.roles[role]) for role in TRIPLE_COLUMNS if role in table.roles
    }
    for role in columns.keys() - {"tail"}:
        is_literal = languages.to_series(table.roles[role]).is_not_null()
        table.raise_if_any(is_literal, f"the {role} is a literal. Use --columns or --predicate.")
    columns["language"] = languages.to_series(table.roles["tail"])
    return pl.DataFrame({"predicate": options.predicate} | columns).select(
        *TRIPLE_COLUMNS, "language"
    )


def _build_triples(table: InputTable, options: ReadOptions) -> pl.DataFrame:
    """Return the labels of `table`, with id spaces applied, and any date or step column."""
    predicate = (
        pl.lit(options.predicate)
        if options.predicate
        else table.get_labels("predicate", options.spaces)
    )
    entity_columns = pl.DataFrame(build_entity_labels(table, ("head", "tail"), options))
    triples = entity_columns.with_columns(predicate=predicate).select(TRIPLE_COLUMNS)
    time_column = _parse_time_column(table, options)
    return triples if time_column is None else triples.with_columns(time_column)


def _select_triple_rows(
    table: InputTable, options: ReadOptions
) -> tuple[InputTable, ExclusionCounts]:
    """Return `table` without filtered, negated and invalid rows, and the count of each."""
    filtered_table = row_filters.apply_only_filter(table, options)
    positive_table = row_filters.drop_negated_rows(filtered_table)
    row_filters.check_negative_labels(positive_table, options)
    triple_roles = [role for role in TRIPLE_COLUMNS if role in table.roles]
    valid_table = positive_table.require_values(triple_roles, options.skip_bad)
    exclusion_counts = ExclusionCounts(
        filtered=table.rows.height - filtered_table.rows.height,
        negated=filtered_table.rows.height - positive_table.rows.height,
        skipped=len(valid_table.bad_lines),
    )
    return valid_table, exclusion_counts


def _collect_warnings(
    table: InputTable, triples: pl.DataFrame, options: ReadOptions, known_labels: KnownLabels
) -> list[InputWarning]:
    """Apply the heuristics to `table`, except those on roles that --columns assigns."""
    explicit_roles = set(options.columns or {})
    warnings = [*heuristics.detect_prose(table), *heuristics.detect_missing_values(table)]
    if explicit_roles.isdisjoint({"head", "predicate"}):
        warnings += heuristics.detect_misleading_names(table)
    if "predicate" not in explicit_roles:
        warnings += heuristics.detect_swapped_predicates(
            table, triples, known_labels.entity_labels, known_labels.predicate_labels
        )
    return warnings


def _parse_table_input(data: Any, options: ReadOptions, known_labels: KnownLabels) -> ParsedInput:
    table = read_table(data, TRIPLE_LAYOUT, options, set(known_labels.predicate_labels))
    nodes = EMPTY_NODES
    extra_roles = {}
    if set(table.header) >= APOC_COLUMNS:
        node_table = select_apoc_nodes(table)
        nodes = extract_nodes(node_table, options)
        extra_roles = {f"node {role}": index for role, index in node_table.roles.items()}
        table = table.filter_rows(table.get_text(node_table.roles["id"]) == "")
    table, exclusion_counts = _select_triple_rows(table, options)
    if table.languages is not None:
        parsed = convert_statements(_to_statements(table, table.languages, options))
        triples = parsed.triples
        nodes = parsed.nodes
        exclusion_counts += parsed.exclusion_counts
    else:
        triples = _build_triples(table, options)
        primekg_nodes, primekg_roles = extract_primekg_nodes(table, triples)
        nodes = pl.concat([nodes, primekg_nodes])
        extra_roles |= primekg_roles
    warnings = _collect_warnings(table, triples, options, known_labels)
    if "step" in triples.columns:
        roles = {"step" if role == "date" else role: index for role, index in table.roles.items()}
        table = replace(table, roles=roles)
    return ParsedInput(
        triples, nodes, exclusion_counts, summarize_table(table, options, extra_roles), warnings
    )


def read_triples(
    data: Any, options: ReadOptions, known_labels: KnownLabels | None = None
) -> ParsedInput:
    """Parse triples from `data`: a file path, a data frame or a list of rows.

    `known_labels` is used to detect headers and swapped columns. Warnings are returned in the
    result, not raised.
    """
    if _is_rdf(data, options):
        parsed = _parse_rdf_input(Path(data), options)
    else:
        parsed = _parse_table_input(data, options, known_labels or KnownLabels())
    return attach_samples(parsed, parsed.triples)


def read_triples_strict(data: Any, options: ReadOptions) -> pl.DataFrame:
    """Return the triples in `data`, raising the first warning, if there is one, as an error."""
    parsed = read_triples(data, options)
    if parsed.warnings:
        raise parsed.warnings[0].to_error()
    return parsed.triples


def to_labelled_triples(data: Any) -> pl.DataFrame:
    """Return head, predicate and tail labels from a PyKEEN triples factory or any `add` input."""
    if not hasattr(data, "mapped_triples"):
        return read_triples_strict(data, ReadOptions()).select(TRIPLE_COLUMNS)
    if not hasattr(data, "entity_id_to_label"):
        raise InputError(
            "The triples factory has no labels. Pass a TriplesFactory, not a CoreTriplesFactory."
        )
    label_maps = (data.entity_id_to_label, data.relation_id_to_label, data.entity_id_to_label)
    for label_map in label_maps:
        for label in label_map.values():
            if not isinstance(label, str):
                raise InputError(
                    f"The triples factory has non-string labels, such as {label}: "
                    "PyKEEN's loader converts 007 to 7. "
                    "Pass its directory to `kgcover adopt`, which preserves the labels."
                )
    columns = zip(TRIPLE_COLUMNS, data.mapped_triples.numpy().T, label_maps, strict=True)
    return pl.DataFrame(
        {role: pl.Series(ids).replace_strict(dict(labels)) for role, ids, labels in columns}
    )


def read_nodes(
    data: Any, options: ReadOptions, known_labels: KnownLabels | None = None
) -> ParsedInput:
    """Parse node names, types, descriptions and synonyms from the table or RDF file `data`."""
    if _is_rdf(data, options):
        parsed = _parse_rdf_input(Path(data), options)
        if parsed.nodes.is_empty():
            raise InputError(f"{data} has no rdfs:label, rdfs:comment or similar literal.")
        return attach_samples(replace(parsed, triples=EMPTY_TRIPLES), parsed.nodes)
    known_labels = known_labels or KnownLabels()
    known_ids = {*known_labels.entity_labels, *known_labels.predicate_labels}
    table = read_table(data, NODE_LAYOUT, options, known_ids)
    if set(table.header) >= APOC_COLUMNS:
        table = select_apoc_nodes(table)
    filtered_table = row_filters.apply_only_filter(table, options)
    exclusion_counts = ExclusionCounts(filtered=table.rows.height - filtered_table.rows.height)
    table = heuristics.infer_name_column(filtered_table.require_values(["id"], options.skip_bad))
    heuristics.check_node_roles(table, known_ids, options.columns or {})
    nodes = extract_nodes(table, options)
    exclusion_counts += ExclusionCounts(skipped=len(table.bad_lines))
    warnings = list(heuristics.detect_prose(table))
    summary = summarize_table(table, options, {})
    parsed = ParsedInput(EMPTY_TRIPLES, nodes, exclusion_counts, summary, warnings)
    return attach_samples(parsed, nodes)


def read_queries(data: Any, options: ReadOptions) -> list[tuple[str, str, str]]:
    """Return the (head, predicate, tail) rows of `data`.

    Rows are not validated as queries here: an invalid query is reported in its own result.
    """
    try:
        table = row_filters.apply_only_filter(read_table(data, TRIPLE_LAYOUT, options), options)
        return table.get_triples(options).rows()
    except AmbiguousInputError as error:
        # Each row must get a result, so `ask` has no option to skip lines.
        suggested_options = error.suggested_options.copy()
        suggested_options.pop(SKIP_BAD_LINES.condition, None)
        raise AmbiguousInputError(error.cause, suggested_options) from None
