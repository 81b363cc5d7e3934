"""Id spaces, for ids that are unique only within an entity type: author 1 is not book 1."""

import re

import polars as pl

from kgcover.data.readers.columns import (
    NODE_LAYOUT,
    TRIPLE_LAYOUT,
    normalize_column_name,
    parse_id_space,
)
from kgcover.data.readers.headers import is_integer_column
from kgcover.data.readers.input_warnings import (
    SuggestedOption,
)
from kgcover.data.readers.tables import InputTable
from kgcover.errors import AmbiguousInputError
from kgcover.settings import ReadOptions

TYPE_COLUMN_SUFFIXES = ("type", "category", "kind", "class")
ID_SPACE_OPTIONS = (
    SuggestedOption("If they are different entities", "--id-spaces separate"),
    SuggestedOption("If ids are unique across entity types", "--id-spaces shared"),
)


def _get_column_stem(table: InputTable, role: str) -> str:
    """Return the normalized name of the column of `role`, without a trailing "id"."""
    return normalize_column_name(table.header[table.roles[role]]).removesuffix("id")


def _find_type_column(table: InputTable, role: str) -> int | None:
    """Return the index of the column with the entity type of `role`, such as head_type, or None."""
    if role == "id":
        return table.roles.get("type")
    names = [_get_column_stem(table, role) + suffix for suffix in TYPE_COLUMN_SUFFIXES]
    for index in table.get_unused_columns():
        if normalize_column_name(table.header[index]) in names:
            return index
    return None


def _infer_entity_types(table: InputTable, role: str) -> pl.Series:
    """Return each row's entity type for `role`, or "" if it is unknown.

    The type comes from a type column, else from a column name such as author_id.
    """
    if (index := _find_type_column(table, role)) is not None:
        return table.get_text(index).str.strip_chars()
    name = table.header[table.roles[role]]
    layout = NODE_LAYOUT if role == "id" else TRIPLE_LAYOUT
    match = re.fullmatch(r"(?i)([^\W\d_]+?)[ _]?id", name.strip())
    entity_type = match[1] if match and not layout.find_columns([name], role) else ""
    return pl.repeat(entity_type, table.rows.height, eager=True)


def _check_id_collisions(table: InputTable, ids: dict[str, pl.Series]) -> None:
    """Raise AmbiguousInputError if one of `ids` occurs with more than one entity type.

    An id that has a prefix, such as HGNC:5, is assumed to be globally unique.
    """
    has_type_column = any(_find_type_column(table, role) is not None for role in ids)
    types_by_role = {role: _infer_entity_types(table, role) for role in ids}
    if not any((entity_types != "").any() for entity_types in types_by_role.values()):
        return
    if not has_type_column and not all(map(is_integer_column, ids.values())):
        return
    rows = pl.concat(pl.DataFrame({"id": ids[role], "type": types_by_role[role]}) for role in ids)
    rows = rows.filter(pl.col("type") != "", ~pl.col("id").str.contains("[:/]"))
    rows = rows.unique(maintain_order=True)
    collisions = rows.filter(pl.col("id").is_duplicated())
    if collisions.height:
        label = collisions["id"][0]
        raise AmbiguousInputError(
            f"{table.source}: {collisions['id'].n_unique():,} ids occur with several entity types. "
            f"{label!r} is both {' and '.join(collisions.filter(id=label)['type'][:2])}.",
            dict(ID_SPACE_OPTIONS),
        )


def build_entity_labels(
    table: InputTable, roles: tuple[str, ...], options: ReadOptions
) -> dict[str, pl.Series]:
    """Return the entity labels for each of `roles`, prefixed with any id space, as in Author:1."""
    labels = {role: table.get_labels(role, options.spaces) for role in roles}
    if options.id_spaces == "shared":
        return labels
    id_spaces: dict[str, pl.Series] = {}
    names = [normalize_column_name(name) for name in table.header]
    for role in roles:
        stem = _get_column_stem(table, role)
        if space_name := parse_id_space(table.header[table.roles[role]]):
            id_spaces[role] = pl.repeat(space_name, table.rows.height, eager=True)
        elif is_primekg(table, role):
            id_spaces[role] = table.get_text(names.index(f"{stem}source"))
        elif options.id_spaces == "separate":
            id_spaces[role] = _infer_entity_types(table, role)
    if not id_spaces:
        _check_id_collisions(table, labels)
    for role, prefixes in id_spaces.items():
        labels[role] = ((prefixes + ":").replace(":", "") + labels[role]).alias(role)
    return labels


def is_primekg(table: InputTable, role: str) -> bool:
    """Return whether `role` has PrimeKG's x_ or y_ columns: id, source, name and type."""
    stem = _get_column_stem(table, role)
    names = {normalize_column_name(name) for name in table.header}
    return (
        stem in ("x", "y") and {stem + part for part in ("id", "source", "name", "type")} <= names
    )
