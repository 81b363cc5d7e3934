"""Assignment of roles (head, predicate, tail, ...) to table columns by column name."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

from kgcover.errors import AmbiguousInputError, InputError, format_suggestion

# A Neo4j import header field is name:TYPE, optionally followed by (id space) and {options}.
NEO4J_ROLE_PATTERN = re.compile(
    r"(?:.*:(START_ID|END_ID|ID|TYPE|LABEL|IGNORE)|(?i::(start_id|end_id|id|type|label|ignore)))"
    r"(?:\((?P<space>.*?)\))?\s*(?:\{.*\})?"
)
NEO4J_TYPE_PATTERN = re.compile(
    r"(?i):(int|long|float|double|boolean|byte|short|char|string|point|duration"
    r"|(local)?(date|time|datetime))(\[\])?\s*(\{.*\})?$"
)


@dataclass(frozen=True)
class TableLayout:
    """The column roles of one type of table, and the column names that identify them.

    All names are in the form that `normalize_column_name` returns.

    Attributes:
        required_roles: Roles that every table must have.
        names_by_role: The recognized column names of each role, separated by spaces.
        name_conventions: Names that are used together, in the order of `required_roles`.
        preferred_names: Names that take precedence if several columns match one role.
        fallback_names_by_role: Names that identify a role only if no column has a name in
            `names_by_role`.
    """

    required_roles: tuple[str, ...]
    names_by_role: dict[str, str]
    name_conventions: tuple[tuple[str, ...], ...] = ()
    preferred_names: tuple[str, ...] = ()
    fallback_names_by_role: dict[str, str] = field(default_factory=dict)

    def find_columns(self, header: list[str], role: str) -> list[int]:
        """Return the indices of the columns in `header` whose names match `role`."""
        names = [normalize_column_name(name) for name in header]
        for recognized in (self.names_by_role[role], self.fallback_names_by_role.get(role, "")):
            if indices := [index for index, name in enumerate(names) if name in recognized.split()]:
                return indices
        return []

    def count_named_roles(self, header: list[str]) -> int:
        """Return the number of required roles that match at least one name in `header`."""
        return sum(bool(self.find_columns(header, role)) for role in self.required_roles)


TRIPLE_LAYOUT = TableLayout(
    ("head", "predicate", "tail"),
    {
        "head": "head subject source startid start from src h s headid subjectid sourceid "
        "headentity node1 entity1 xid",
        "predicate": "predicate relation metaedge type relationship rel edge edgetype r p "
        "relationtype relationid predicateid property",
        "tail": "tail object target endid end to dst t o tailid objectid targetid "
        "tailentity node2 entity2 yid",
        "date": "date time timestamp datetime day eventdate step timestep",
        "negated": "negated predicatemodifier",
    },
    (
        ("subject", "predicate", "object"),
        ("head", "predicate", "tail"),
        ("head", "relation", "tail"),
        ("source", "metaedge", "target"),
        ("startid", "type", "endid"),
        ("subjectid", "predicateid", "objectid"),
        ("xid", "relationintegrated", "yid"),
        ("xid", "relation", "yid"),
    ),
    # Beside an id column, these hold display names. Alone, as in PyKEEN's frames, they are labels.
    fallback_names_by_role={
        "head": "headlabel headname subjectlabel subjectname",
        "predicate": "relationlabel relationname predicatelabel predicatename",
        "tail": "taillabel tailname objectlabel objectname",
    },
)
NODE_LAYOUT = TableLayout(
    ("id",),
    {
        "id": "id identifier entity entityid nodeid iri uri curie item",
        "name": "name label title entityname nodename displayname preflabel itemlabel",
        "type": "type category kind labels entitytype nodetype typelabel",
        "description": "description definition desc def itemdescription gloss abstract summary "
        "comment text",
        "synonyms": "synonyms synonym exactsynonym aliases alias altlabels altlabel itemaltlabel",
    },
    preferred_names=("id", "name", "category", "labels"),
)
# For these roles any matching column is acceptable, so several matches are not an error: the
# name that comes first in `names_by_role` is used.
FREE_TEXT_ROLES = ("description", "synonyms")


def parse_neo4j_role(name: str) -> str | None:
    """Return the upper-case role (such as START_ID) of the Neo4j header field `name`, or None."""
    match = NEO4J_ROLE_PATTERN.fullmatch(name.strip())
    return (match[1] or match[2]).upper() if match else None


def parse_id_space(name: str) -> str | None:
    """Return the id space of the Neo4j header field `name`, or None if it declares none."""
    match = NEO4J_ROLE_PATTERN.fullmatch(name.strip())
    return match["space"] if match else None


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded, without punctuation or Neo4j annotations.

    >>> list(map(normalize_column_name, [" :START_ID(Drug)", "drugId:ID", ":LABEL", "name:string"]))
    ['startid', 'id', 'labels', 'name']
    """
    role = parse_neo4j_role(name)
    name = role or NEO4J_TYPE_PATTERN.sub("", name.strip())
    return "labels" if role == "LABEL" else re.sub(r"[\W_]", "", name.casefold())


def format_columns_option(roles: Mapping[str, int]) -> str:
    """Return the --columns option that assigns `roles`, given as 0-based column indices.

    >>> format_columns_option({"id": 1, "name": 0})
    '--columns id=2,name=1'
    """
    return "--columns " + ",".join(f"{role}={index + 1}" for role, index in roles.items())


def format_column_reference(header: list[str], index: int) -> str:
    """Return how an option refers to column `index`.

    This is the column's name if it is simple and unique in `header`, else its 1-based number.
    """
    name = header[index]
    is_unique_identifier = re.fullmatch(r"[^\W\d][\w ]*", name) and header.count(name) == 1
    return name if is_unique_identifier else str(index + 1)


def find_column_index(source: str, header: list[str], column: str) -> int:
    """Return the 0-based index of `column`, which is a 1-based number or a name in `header`.

    An exact name takes precedence over a normalized one. `source` names the input in errors.
    """
    if column.isdecimal() and 1 <= int(column) <= len(header):
        return int(column) - 1
    for normalize in (str, normalize_column_name):
        matches = [
            index for index, name in enumerate(header) if normalize(name) == normalize(column)
        ]
        if len(matches) == 1:
            return matches[0]
    raise InputError(
        f"{source}: column {column!r} must match exactly one of {', '.join(header)}."
        + format_suggestion(column, header)
    )


def _filter_preferred_columns(
    header: list[str], candidates: list[int], layout: TableLayout
) -> list[int]:
    """Return the `candidates` with a Neo4j role, else those with a preferred name, else all."""
    neo4j_columns = [index for index in candidates if parse_neo4j_role(header[index])]
    preferred_columns = [
        index
        for index in candidates
        if normalize_column_name(header[index]) in layout.preferred_names
    ]
    return neo4j_columns or preferred_columns or candidates


def _resolve_explicit_roles(
    source: str, header: list[str], layout: TableLayout, explicit_columns: dict[str, str]
) -> dict[str, int]:
    """Return the column index of each role that `explicit_columns` maps to a column."""
    if unknown_roles := [role for role in explicit_columns if role not in layout.names_by_role]:
        raise InputError(
            f"--columns: role must be one of {', '.join(layout.names_by_role)}, "
            f"got {unknown_roles[0]!r}."
        )
    roles = {
        role: find_column_index(source, header, name)
        for role, name in explicit_columns.items()
        if name
    }
    if len(set(roles.values())) < len(roles):
        raise InputError(f"--columns assigns one column to two roles, got {explicit_columns}.")
    return roles


def _match_name_convention(names: list[str], layout: TableLayout) -> dict[str, int]:
    """Return the roles under the first convention that the normalized column `names` follow.

    The result is empty if there is none, or if the matching conventions disagree on the head.
    """
    conventions = [
        convention
        for convention in layout.name_conventions
        if all(names.count(name) == 1 for name in convention)
    ]
    if len({convention[0] for convention in conventions}) != 1:
        return {}
    return dict(zip(layout.required_roles, map(names.index, conventions[0]), strict=True))


def _make_ambiguous_role_error(
    source: str,
    header: list[str],
    role: str,
    candidates: list[int],
    explicit_columns: dict[str, str],
) -> AmbiguousInputError:
    """Return the error for a `role` that matches all the column indices in `candidates`."""
    explicit_pairs = [f"{other_role}={name}" for other_role, name in explicit_columns.items()]
    suggested_options = {}
    for index in candidates:
        pairs = ",".join([*explicit_pairs, f"{role}={format_column_reference(header, index)}"])
        suggested_options[f"If it is {header[index]}"] = f"--columns {shlex.quote(pairs)}"
    names = " or ".join(repr(header[index]) for index in candidates)
    return AmbiguousInputError(f"{source}: the {role} could be {names}.", suggested_options)


def assign_roles(
    source: str, header: list[str], layout: TableLayout, explicit_columns: dict[str, str]
) -> dict[str, int]:
    """Return the column index of each role in `layout`.

    A role is resolved from `explicit_columns` (the --columns option), else from a naming
    convention that `header` follows, else from a single recognized name. A role is omitted, even
    a required one, if `explicit_columns` maps it to "" or if no name matches it.

    Raises:
        AmbiguousInputError: If several columns match one role.
    """
    roles = _resolve_explicit_roles(source, header, layout, explicit_columns)
    names = [normalize_column_name(name) for name in header]
    for role, index in _match_name_convention(names, layout).items():
        if role not in explicit_columns and index not in roles.values():
            roles[role] = index
    for role in layout.names_by_role:
        if role in roles or role in explicit_columns:
            continue
        candidates = [
            index for index in layout.find_columns(header, role) if index not in roles.values()
        ]
        candidates = _filter_preferred_columns(header, candidates, layout)
        if role in FREE_TEXT_ROLES:
            ranked_names = layout.names_by_role[role].split()
            candidates.sort(key=lambda index: ranked_names.index(names[index]))
        elif len(candidates) > 1:
            raise _make_ambiguous_role_error(source, header, role, candidates, explicit_columns)
        if candidates:
            roles[role] = candidates[0]
    # If another column holds the names, a "label" column holds the types, as in Neo4j.
    has_unused_label = "label" in names and names.index("label") not in roles.values()
    if layout is NODE_LAYOUT and has_unused_label and "type" not in {*roles, *explicit_columns}:
        roles["type"] = names.index("label")
    return {role: roles[role] for role in layout.names_by_role if role in roles}
