"""Extraction of node names, types and texts from node tables and APOC or PrimeKG exports."""

from dataclasses import replace

import polars as pl

from kgcover.data.readers.columns import (
    FREE_TEXT_ROLES,
    NODE_LAYOUT,
    normalize_column_name,
    parse_neo4j_role,
)
from kgcover.data.readers.contents import EMPTY_NODES, fill_node_columns
from kgcover.data.readers.id_spaces import build_entity_labels, is_primekg
from kgcover.data.readers.json_lines import LIST_SEPARATOR, NESTED_MARKER
from kgcover.data.readers.tables import MISSING_VALUES, InputTable
from kgcover.settings import ReadOptions

APOC_COLUMNS = {"_id", "_labels", "_start", "_end", "_type"}
NULL_REPLACEMENTS = dict.fromkeys(["NA", "NaN", "nan", "null", "NULL", *MISSING_VALUES], "")


def _normalize_lists(texts: pl.Series) -> pl.Series:
    """Convert Python or JSON list literals in `texts` to "|"-separated text, and nulls to ""."""
    items = texts.str.replace_all(r"""^\[['"]?|['"]?\]$""", "")
    items = items.str.replace_all(r"""['"]?, ?['"]""", "|")
    unquoted_items = items.str.replace_all(", ?", "|")
    items = items.zip_with(texts.str.contains("""['"]"""), unquoted_items)
    return items.zip_with(texts.str.contains(r"^\[.*\]$"), texts).replace(NULL_REPLACEMENTS)


def _normalize_types(texts: pl.Series, column_name: str) -> pl.Series:
    """Return `texts` with multiple types separated by "|", from Neo4j labels or list literals."""
    if parse_neo4j_role(column_name) or column_name == "_labels":
        return texts.str.strip_chars(":").str.replace_all("[;:]", "|")
    return _normalize_lists(texts)


def _normalize_synonyms(texts: pl.Series) -> pl.Series:
    """Return `texts` with synonyms separated by "|". If no value has "|", ";" is the separator."""
    texts = _normalize_lists(texts)
    if texts.str.contains("|", literal=True).any():
        return texts
    return texts.str.replace_all("; ?", "|")


def _normalize_free_text(texts: pl.Series) -> pl.Series:
    """Collapse whitespace in `texts`, and replace null placeholders with ""."""
    return (
        texts.str.replace_all(rf"[\s{NESTED_MARKER}]+", " ")
        .str.strip_chars()
        .replace(NULL_REPLACEMENTS)
    )


def extract_nodes(table: InputTable, options: ReadOptions) -> pl.DataFrame:
    """Return the nodes of `table` with the columns of NODE_SCHEMA, using "" for missing values.

    Rows that have only an id are dropped.
    """
    table = table.require_values(["id"], options.skip_bad)
    columns = {
        role: table.get_text(index)
        .str.strip_chars()
        .str.replace_all(LIST_SEPARATOR, "|", literal=True)
        for role, index in table.roles.items()
    }
    if "type" in columns:
        columns["type"] = _normalize_types(columns["type"], table.header[table.roles["type"]])
    columns |= {
        role: _normalize_free_text(columns[role]) for role in FREE_TEXT_ROLES if role in columns
    }
    if "synonyms" in columns:
        columns["synonyms"] = _normalize_synonyms(columns["synonyms"])
    nodes = fill_node_columns(pl.DataFrame(columns | build_entity_labels(table, ("id",), options)))
    return nodes.filter(pl.any_horizontal(pl.exclude("id") != ""))


def select_apoc_nodes(table: InputTable) -> InputTable:
    """Return the node rows of an APOC export, with node roles assigned to its columns.

    An APOC export stores nodes and relationships as separate rows of one table.
    """
    header = table.header
    roles = {"id": header.index("_id"), "type": header.index("_labels")}
    name_indices = sorted(
        NODE_LAYOUT.find_columns(header, "name"),
        key=lambda index: normalize_column_name(header[index]) != "name",
    )
    if name_indices:
        roles["name"] = name_indices[0]
    for role in FREE_TEXT_ROLES:
        if indices := NODE_LAYOUT.find_columns(header, role):
            roles[role] = indices[0]
    return replace(table, roles=roles).filter_rows(table.get_text(roles["id"]) != "")


def extract_primekg_nodes(
    table: InputTable, triples: pl.DataFrame
) -> tuple[pl.DataFrame, dict[str, int]]:
    """Extract the names and types of the heads and tails of `triples` from a PrimeKG `table`.

    Returns:
        The nodes, and the index of each column used. Both are empty for any other table.
    """
    names = [normalize_column_name(name) for name in table.header]
    nodes = [EMPTY_NODES]
    used_columns: dict[str, int] = {}
    for role, prefix in (("head", "x"), ("tail", "y")):
        if is_primekg(table, role):
            indices = {
                attribute: names.index(prefix + attribute)
                for attribute in ("source", "name", "type")
            }
            columns = {
                attribute: table.get_text(indices[attribute]) for attribute in ("name", "type")
            }
            nodes.append(fill_node_columns(pl.DataFrame({"id": triples[role]} | columns)))
            used_columns |= {f"{role} {attribute}": index for attribute, index in indices.items()}
    return pl.concat(nodes), used_columns
