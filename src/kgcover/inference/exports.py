"""Exporting answer sets, triple checks and proposals as data frames and files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl
from pydantic_core import to_json

from kgcover.common.files import write_atomically
from kgcover.data.batches import TRIPLE_COLUMNS
from kgcover.data.queries import DIRECTIONS
from kgcover.data.readers.spreadsheet_escaping import KEY_COLUMN, encode_row_key, escape_formulas
from kgcover.errors import InputError
from kgcover.inference.loaded_release import LabeledQuery
from kgcover.inference.requests import is_complete_triple
from kgcover.inference.responses import Proposal

QUERY_SCHEMA = {
    "query": int,
    **dict.fromkeys(("head", "predicate", "tail"), str),
    "target": float,
    "guarantee": str,
    "exchangeable": bool,
    "set_size": int,
    "release": str,
    "error": str,
    "caution": str,
}
FLAG_COLUMNS = ("retracted", "implied", "rejected")
ANSWER_SCHEMA = {"entity": str, "name": str, "score": float, **dict.fromkeys(FLAG_COLUMNS, bool)}
TRIPLE_CHECK_SCHEMA = {"finding": str, "p_value": float, "meaning": str, "evidence": str}
DIRECTION_CHECK_SCHEMA = {"in_set": bool, "rank": int, "p_value": float, "guarantee": str}
TRIPLE_CHECK_SCHEMA |= {
    f"{direction}_{key}": dtype
    for direction in DIRECTIONS
    for key, dtype in DIRECTION_CHECK_SCHEMA.items()
}
ROWS_PER_CHUNK = 200_000
Row = Mapping[str, Any]


def _flatten_check(triple_check: Row) -> Row:
    """Return `triple_check` with a column for each direction's field, and a joined explanation."""
    direction_checks = triple_check["directions"].items()
    columns = {
        f"{direction}_{key}": check[key]
        for direction, check in direction_checks
        for key in DIRECTION_CHECK_SCHEMA
    }
    return {
        **triple_check,
        **columns,
        "evidence": "; ".join(triple_check.get("evidence", ())) or None,
    }


def _build_frame(
    query_rows: list[Row], answer_rows: list[Row], has_triples: bool, has_queries: bool
) -> pl.DataFrame:
    """Join each of `query_rows` to its `answer_rows`, which are in the same order.

    `has_triples` and `has_queries` say whether the whole input has complete triples and queries.
    They determine the columns, so that all chunks of one export have the same schema.
    """
    schema = QUERY_SCHEMA | (TRIPLE_CHECK_SCHEMA if has_triples else {})
    query_frame = pl.DataFrame(
        [[row.get(key) for key in schema] for row in query_rows], schema, orient="row"
    )
    repeat_counts = pl.Series([max(row["answer_count"], 1) for row in query_rows], dtype=pl.Int64)
    query_frame = query_frame.select(
        pl.all().gather(pl.int_range(pl.len()).repeat_by(repeat_counts).explode())
    )
    answer_frame = pl.DataFrame(
        {key: [row.get(key) for row in answer_rows] for key in ANSWER_SCHEMA}, ANSWER_SCHEMA
    )
    rank = pl.when(pl.col("set_size") > 0).then(pl.int_range(1, pl.len() + 1).over("query"))
    table = query_frame.with_columns(rank=rank).hstack(
        answer_frame.with_columns(pl.col(FLAG_COLUMNS).fill_null(False))
    )
    if has_triples and not has_queries:
        return table.select(
            "query",
            *TRIPLE_COLUMNS,
            *TRIPLE_CHECK_SCHEMA,
            "retracted",
            "rejected",
            "release",
            "error",
        )
    return table


def iter_frames(
    responses: Iterable[Row], labeled_queries: Sequence[LabeledQuery]
) -> Iterator[pl.DataFrame]:
    """Yield data frames of about ROWS_PER_CHUNK rows, with one row for each answer.

    A checked triple, an empty answer set or a failed query takes one row.
    """
    has_triples = any(map(is_complete_triple, labeled_queries))
    has_queries = not all(map(is_complete_triple, labeled_queries))
    query_rows: list[Row] = []
    answer_rows: list[Row] = []
    for query_number, response in enumerate(responses, 1):
        answers = response.get("answers", ())
        query_fields = {
            "query": query_number,
            "set_size": response.get("size"),
            "answer_count": len(answers),
        }
        response_fields = _flatten_check(response) if "finding" in response else response
        query_rows.append({**response_fields, **query_fields})
        answer_rows += answers or [response]
        if len(answer_rows) > ROWS_PER_CHUNK:
            yield _build_frame(query_rows, answer_rows, has_triples, has_queries)
            query_rows, answer_rows = [], []
    yield _build_frame(query_rows, answer_rows, has_triples, has_queries)


def validate_output_path(output_path: Path, input_path: Path | None = None) -> None:
    """Raise InputError if `output_path` has an unsupported suffix or must not be overwritten.

    Exported answers may be overwritten. `input_path` and exported proposals, which may contain
    review decisions, may not.
    """
    if output_path.suffix.lower() not in (".csv", ".parquet", ".jsonl"):
        raise InputError(
            f"The output file must end in .csv, .parquet or .jsonl, got {output_path}."
        )
    if not output_path.is_file():
        return
    with output_path.open("rb") as file:
        first_line = file.readline(2**16)
    is_input_file = input_path and input_path.exists() and output_path.samefile(input_path)
    # `export_proposals` writes the `verdict` column first.
    is_review_file = b"verdict" in first_line[:20]
    if is_input_file or is_review_file:
        raise InputError(
            f"{output_path} contains your input queries or proposals for review, which would be "
            "lost. Choose another output file."
        )


def _is_json_lines(path: Path) -> bool:
    return path.suffix.lower() == ".jsonl"


def _write_json_lines(path: Path, rows: Iterable[Row]) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(to_json(row) + b"\n" for row in rows)


def _write_tables(path: Path, tables: Iterator[pl.DataFrame]) -> None:
    """Atomically write the concatenation of `tables` as CSV or Parquet, by `path`'s suffix."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if path.suffix.lower() == ".csv":
            for table_index, table in enumerate(tables):
                is_first = table_index == 0
                escape_formulas(table).write_csv(
                    file, include_header=is_first, include_bom=is_first, quote_style="non_numeric"
                )
        else:
            from pyarrow.parquet import ParquetWriter

            first_table = next(tables)
            with ParquetWriter(file, first_table.to_arrow().schema) as writer:
                for table in chain([first_table], tables):
                    writer.write_table(table.to_arrow())


def export_responses(
    responses: Iterable[Row], labeled_queries: Sequence[LabeledQuery], output_path: Path
) -> dict[str, int]:
    """Stream `responses` to `output_path`, and return the numbers of "queries" and "errors"."""
    error_count = 0

    def iter_and_count_errors() -> Iterator[Row]:
        nonlocal error_count
        for response in responses:
            error_count += "error" in response
            yield response

    if _is_json_lines(output_path):
        _write_json_lines(output_path, iter_and_count_errors())
    else:
        _write_tables(output_path, iter_frames(iter_and_count_errors(), labeled_queries))
    return {"queries": len(labeled_queries), "errors": error_count}


def export_proposals(proposals: Sequence[Proposal], output_path: Path) -> None:
    """Write `proposals` to `output_path`, with an empty `verdict` column for review decisions.

    CSV and Parquet files also get the key column by which `kgcover review` identifies each triple.
    """
    if _is_json_lines(output_path):
        _write_json_lines(output_path, ({"verdict": "", **proposal} for proposal in proposals))
        return
    label_columns = [name for role in TRIPLE_COLUMNS for name in (role, f"{role}_name")]
    schema = {"verdict": str, **dict.fromkeys(label_columns, str), "chance": float}
    schema |= dict.fromkeys(("evidence", "assumes", KEY_COLUMN), str)
    rows = [
        {
            **proposal,
            "verdict": "",
            "chance": round(proposal["chance"], 3),
            "evidence": "; ".join(proposal["evidence"]),
            KEY_COLUMN: encode_row_key((proposal["head"], proposal["predicate"], proposal["tail"])),
        }
        for proposal in proposals
    ]
    _write_tables(output_path, iter([pl.DataFrame(rows, schema)]))
