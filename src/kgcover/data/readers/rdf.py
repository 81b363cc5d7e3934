"""Parsing of RDF files. A few invalid statements are skipped, and their line numbers reported."""

import io
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import polars as pl
from pyoxigraph import BlankNode, Literal, NamedNode, Quad, RdfFormat, parse

from kgcover.common.files import compute_checksum
from kgcover.data.readers.input_files import (
    MAX_LABEL_CHARACTERS,
    detect_format,
    open_input,
    read_bytes,
)
from kgcover.data.readers.rdf_statements import RETAINED_LITERAL_PREDICATES, STATEMENT_SCHEMA
from kgcover.errors import AmbiguousInputError, InputError
from kgcover.settings import ReadOptions

LINE_FORMATS = {"nt": RdfFormat.N_TRIPLES, "nq": RdfFormat.N_QUADS}
BLOCK_FORMATS = {"ttl": RdfFormat.TURTLE, "trig": RdfFormat.TRIG}
# The base for relative IRIs. It is constant because, with the file's path as the base, a copy of
# the file would yield different entities.
BASE_IRI = "file:///"
BOM = b"\xef\xbb\xbf"
CHUNK_BYTES = 2**18
CHUNK_TRIPLES = 5_000
MAX_SYNTAX_ERRORS = 10_000
# The maximum number of times that a Turtle or TriG file is parsed to remove invalid statements.
MAX_PASSES = 6
STATEMENT_END_PATTERN = re.compile(rb"(?i).*\.\s*(#[^\"<>]*)?|\s*(prefix|base)\s.*>\s*")
# Syntax error messages by 1-based line number.
ErrorsByLine = dict[int, str]


def _get_error_message(error: SyntaxError) -> str:
    """Return the message of `error` without the parser's prefix, which repeats the position."""
    return str(error.msg).partition(": ")[2] or str(error.msg)


class _QuadConverter:
    """Converts chunks of quads to frames with the columns of STATEMENT_SCHEMA.

    A blank node's label is `blank_prefix` and the node's order of first occurrence in any chunk.
    """

    def __init__(self, blank_prefix: str) -> None:
        self._blank_prefix = blank_prefix
        self._blank_labels: dict[str, str] = {}

    def _get_label(self, term: object) -> str | None:
        if type(term) is NamedNode:
            return term.value
        if type(term) is BlankNode:
            new_label = f"_:{self._blank_prefix}-{len(self._blank_labels)}"
            return self._blank_labels.setdefault(term.value, new_label)
        return None

    def _to_row(self, quad: Quad) -> tuple[str | None, str, str | None, str | None]:
        predicate = quad.predicate.value
        tail = quad.object
        if type(tail) is not Literal:
            return self._get_label(quad.subject), predicate, self._get_label(tail), None
        if predicate in RETAINED_LITERAL_PREDICATES:
            return self._get_label(quad.subject), predicate, tail.value, tail.language or ""
        return "", predicate, "", ""

    def to_frame(self, quads: list[Quad]) -> pl.DataFrame:
        return pl.DataFrame(list(map(self._to_row, quads)), STATEMENT_SCHEMA, orient="row")


def _parse_line_format(
    file: BinaryIO, syntax: RdfFormat, blank_prefix: str, max_errors: float
) -> tuple[pl.DataFrame, ErrorsByLine]:
    """Return the statements and the syntax errors of the N-Triples or N-Quads `file`.

    After an unclosed quote the parser consumes the following lines, so a chunk with an error is
    parsed again line by line. Parsing stops once there are more than `max_errors` errors.
    """
    converter = _QuadConverter(blank_prefix)
    frames = [pl.DataFrame(schema=STATEMENT_SCHEMA)]
    errors: ErrorsByLine = {}
    line_offset = 0
    if file.read(len(BOM)) != BOM:
        file.seek(0)
    while len(errors) <= max_errors and (chunk := file.read(CHUNK_BYTES) + file.readline()):
        lines = chunk.splitlines()
        try:
            quads = list(parse(chunk, syntax))
        except SyntaxError:
            quads = []
            for line_number, line in enumerate(lines, line_offset + 1):
                try:
                    quads += list(parse(line, syntax))
                except SyntaxError as error:
                    errors[line_number] = _get_error_message(error)
        line_offset += len(lines)
        frames.append(converter.to_frame(quads))
    return pl.concat(frames, rechunk=True), errors


def _parse_block_format(
    text: bytes, syntax: RdfFormat, blank_prefix: str, max_errors: float
) -> tuple[pl.DataFrame, ErrorsByLine]:
    """Return the statements and the syntax errors of the Turtle or TriG `text`."""
    converter = _QuadConverter(blank_prefix)
    frames = [pl.DataFrame(schema=STATEMENT_SCHEMA)]
    errors: ErrorsByLine = {}
    parser = parse(io.BytesIO(text), syntax, base_iri=BASE_IRI)
    while len(errors) <= max_errors:
        try:
            quads = list(islice(parser, CHUNK_TRIPLES))
        except SyntaxError as error:
            errors.setdefault(error.lineno or 1, _get_error_message(error))
            if error.lineno != error.end_lineno:
                # The parser's output is unreliable after an error that spans several lines.
                break
            continue
        if not quads:
            break
        frames.append(converter.to_frame(quads))
    return pl.concat(frames, rechunk=True), errors


def _remove_invalid_statements(text: bytes, errors: ErrorsByLine) -> bytes:
    """Replace each statement at a line in `errors` with comments, preserving line numbers.

    A statement extends from the line after one terminating "." through the line of the next.
    """
    lines = text.splitlines()
    for line_number in errors:
        first = last = min(line_number, len(lines)) - 1
        while first and not STATEMENT_END_PATTERN.fullmatch(lines[first - 1]):
            first -= 1
        while last < len(lines) - 1 and not STATEMENT_END_PATTERN.fullmatch(lines[last]):
            last += 1
        lines[first : last + 1] = [b"# ."] * (last + 1 - first)
    return b"\n".join(lines)


def _read_statements(
    path: Path, format_name: str, max_errors: float
) -> tuple[pl.DataFrame, ErrorsByLine]:
    """Return the statements and the syntax errors of the RDF file `path`.

    Blank node labels include the file's checksum, so they are stable for the same content and
    distinct between different files.
    """
    with open_input(path) as file:
        blank_prefix = compute_checksum(path)[:12]
        if format_name in LINE_FORMATS:
            return _parse_line_format(file, LINE_FORMATS[format_name], blank_prefix, max_errors)
    syntax = BLOCK_FORMATS[format_name]
    text = read_bytes(path).removeprefix(BOM)
    errors: ErrorsByLine = {}
    # An invalid statement can emit wrong triples before its error is detected, so remove the whole
    # statement and parse again.
    for _ in range(MAX_PASSES):
        statements, new_errors = _parse_block_format(text, syntax, blank_prefix, max_errors)
        errors |= new_errors
        if not new_errors or len(errors) > max_errors:
            return statements, errors
        text = _remove_invalid_statements(text, new_errors)
    line_number = min(errors)
    raise InputError(
        f"{path}, line {line_number}: {errors[line_number]}. "
        "The file has more syntax errors; fix them."
    )


def _suggest_format(path: Path) -> dict[str, str]:
    """Suggest the --format option of the first RDF syntax that parses the start of `path`."""
    for format_name, syntax in (LINE_FORMATS | BLOCK_FORMATS).items():
        with open_input(path) as file, suppress(SyntaxError):
            if list(islice(parse(file, syntax, base_iri=BASE_IRI), 100)):
                return {f"If it is {syntax.name}": f"--format {format_name}"}
    return {}


def _compute_error_tolerance(statement_count: int, format_name: str) -> int:
    """Return the number of syntax errors that a file may have without --skip-bad.

    This is 1% of the statements, or up to 3 lines of a small line-based file. One Turtle statement
    can contain many triples, so a small Turtle file must have no errors.
    """
    tolerance = statement_count // 100
    if format_name in LINE_FORMATS:
        tolerance = max(tolerance, min(3, statement_count // 4))
    return min(tolerance, MAX_SYNTAX_ERRORS)


def read_rdf(path: Path, options: ReadOptions) -> tuple[pl.DataFrame, list[int]]:
    """Return the statements of `path` as STATEMENT_SCHEMA, and the line numbers of invalid ones."""
    format_name = detect_format(path, options)
    max_errors = float("inf") if options.skip_bad else MAX_SYNTAX_ERRORS
    try:
        statements, errors = _read_statements(path, format_name, max_errors)
    except MemoryError as error:
        raise InputError(f"{path}: {error}") from None
    skips_errors = options.skip_bad and statements.height > 0
    if len(errors) > _compute_error_tolerance(statements.height, format_name) and not skips_errors:
        suggested_options = _suggest_format(path) if len(errors) > statements.height else {}
        if statements.height:
            suggested_options["To skip invalid statements"] = "--skip-bad"
        raise AmbiguousInputError(
            f"{path}, line {min(errors)}: {errors[min(errors)]}. "
            f"Invalid statements so far: {len(errors):,}.",
            suggested_options,
        )
    is_too_long = pl.col("head", "predicate", "tail").str.len_chars() > MAX_LABEL_CHARACTERS
    has_long_iri = pl.any_horizontal(is_too_long) & pl.col("language").is_null()
    if statements.select(has_long_iri.any()).item():
        raise InputError(
            f"{path}: an IRI is over the limit of {MAX_LABEL_CHARACTERS:,} characters."
        )
    return statements, sorted(errors)
