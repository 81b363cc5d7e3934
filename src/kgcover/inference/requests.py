"""Parsing user input into queries (head or tail unset) and complete triples to check."""

from collections.abc import Mapping
from typing import Any, TypeGuard

from kgcover.data.batches import TRIPLE_COLUMNS
from kgcover.errors import InputError
from kgcover.inference.loaded_release import LabeledQuery
from kgcover.inference.triple_checks import LabeledTriple
from kgcover.settings import ReadOptions


def make_labeled_query(head: Any, predicate: Any, tail: Any) -> LabeledQuery:
    """Return (head, predicate, tail) as strings, with None for the entity to predict.

    None and "" mark that entity. So does "?", unless the other entity is None or "", in which case
    "?" is a literal label.
    """
    head, tail = (
        None if entity is None or entity == "" else str(entity) for entity in (head, tail)
    )
    if None not in (head, tail):
        head, tail = (None if entity == "?" else entity for entity in (head, tail))
    return head, str(predicate), tail


def is_complete_triple(labeled_query: LabeledQuery) -> TypeGuard[LabeledTriple]:
    """Return whether `labeled_query` has both a head and a tail."""
    return None not in labeled_query


def read_labeled_queries(queries: Any, options: Mapping[str, object]) -> list[LabeledQuery]:
    """Read `queries` from a file, a data frame, or a list of tuples or dicts.

    `options` are `ReadOptions` fields. Without any, a list bypasses the table reader, for speed.
    """
    if options or not isinstance(queries, list | tuple):
        from kgcover.data.readers.dispatch import read_queries

        rows: Any = read_queries(queries, ReadOptions.from_values(options, "options"))
    else:
        rows = [
            tuple(map(row.get, TRIPLE_COLUMNS)) if isinstance(row, dict) else row for row in queries
        ]
        if any(isinstance(row, str) or len(row) != len(TRIPLE_COLUMNS) for row in rows):
            raise InputError(
                "Each row of queries must be (head, predicate, tail), with ? for the entity to "
                "predict."
            )
    return [make_labeled_query(*row) for row in rows]
