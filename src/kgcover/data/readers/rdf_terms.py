"""Tables whose cells are RDF terms (<iri>, "text"@en or _:blank), such as SPARQL results."""

import re
from hashlib import sha256

import polars as pl

from kgcover.data.readers.delimited import RawTable
from kgcover.data.readers.rdf_statements import LABEL_PREDICATES
from kgcover.errors import AmbiguousInputError
from kgcover.settings import ReadOptions

IRI_PATTERN = r"^(\w+://|urn:|_:)\S+$"
FORMAT_OPTIONS = {
    "To read it as RDF": "--format sparql",
    "To keep all cells as text": "--format table",
}


def has_rdf_terms(cells: pl.DataFrame) -> bool:
    """Return whether a column holds only IRIs or blank nodes, in up to 100 rows below a header."""
    sample = cells.tail(max(1, cells.height - 1)).head(100)
    return any(column.str.contains(r"^\s*(<\w+:.*>|_:.+)\s*$").all() for column in sample)


def is_requoted(cells: pl.DataFrame) -> bool:
    """Return whether a spreadsheet has added CSV quoting to the RDF terms in `cells`."""
    return cells.select(pl.any_horizontal(pl.all().str.contains('^"("".|<)')).any()).item()


def find_variable_columns(header: list[str]) -> list[int]:
    """Return the indices of the names in `header` that are SPARQL variables, such as ?s."""
    return [index for index, name in enumerate(header) if re.fullmatch(r"\s*\?\w+\s*", name)]


def _detect_untagged_literals(
    source: str, cells: pl.DataFrame, options: ReadOptions
) -> pl.DataFrame | None:
    """Return a frame with "" for each literal in `cells` and null for each IRI or blank node.

    SPARQL's CSV format does not mark term types, so any cell that is not an IRI or a blank node
    is a literal. Return None unless `options.format` is set.
    """
    if options.format:
        return cells.select(
            pl.when(~pl.col(name).str.contains(IRI_PATTERN)).then(pl.lit("")).alias(name)
            for name in cells.columns
        )
    if cells.width == 3 and (cells.to_series(1) == LABEL_PREDICATES[0]).any():
        raise AmbiguousInputError(
            f"{source} holds RDF labels, which are literals, not entities.", FORMAT_OPTIONS
        )
    return None


def read_terms(
    source: str, raw_table: RawTable, header: list[str], options: ReadOptions
) -> tuple[pl.DataFrame, pl.DataFrame | None]:
    """Parse the RDF terms in `raw_table`.

    Returns:
        The terms' values, and a frame with each literal's language tag ("" if it has none) and
        null elsewhere. For a table without RDF terms, the unchanged cells and None.
    """
    cells = raw_table.cells[:, find_variable_columns(header) or list(range(len(header)))]
    if options.format != "sparql" and (options.format or raw_table.field_counts is None):
        return raw_table.cells, None
    if not has_rdf_terms(cells):
        return raw_table.cells, _detect_untagged_literals(source, raw_table.cells, options)
    has_literal = pl.any_horizontal(pl.all().str.contains(r'^".*"(@[\w-]+|\^\^<.*>)$'))
    if not options.format and not find_variable_columns(header):
        if cells.select(has_literal.any()).item():
            raise AmbiguousInputError(
                f"{source} holds RDF terms, including literals.", FORMAT_OPTIONS
            )
        return raw_table.cells, None
    values, languages = _parse_terms(source, cells, raw_table.line_numbers)
    null_cells = raw_table.cells.clear(cells.height)
    return raw_table.cells.with_columns(values), null_cells.with_columns(languages)


def _parse_terms(
    source: str, cells: pl.DataFrame, line_numbers: pl.Series
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Parse `cells` as SPARQL TSV results, and return frames of values and of language tags."""
    from pyoxigraph import BlankNode, Literal, QueryResultsFormat, QuerySolutions
    from pyoxigraph import parse_query_results as parse

    header_line = "\t".join(f"?c{index}" for index in range(cells.width))
    body = cells.select(pl.concat_str(pl.all().str.strip_chars(), separator="\t")).to_series()
    text = "\n".join([header_line, *body])
    blank_prefix = f"_:{sha256(text.encode()).hexdigest()[:8]}-"

    def get_value(term: object) -> str:
        return blank_prefix + term.value if type(term) is BlankNode else getattr(term, "value", "")

    values: list[list[str]] = []
    languages = []
    try:
        solutions = parse(text, QueryResultsFormat.TSV)
        assert isinstance(solutions, QuerySolutions)
        for solution in solutions:
            terms = list(solution)
            values.append([get_value(term) for term in terms])
            languages.append(
                [term.language or "" if type(term) is Literal else None for term in terms]
            )
    except SyntaxError:
        raise AmbiguousInputError(
            f"{source}, line {line_numbers[len(values)]}: a cell is not an RDF term.",
            {"To keep all cells as text": "--format table"},
        ) from None
    schema = dict.fromkeys(cells.columns, pl.String)
    return pl.DataFrame(values, schema, orient="row"), pl.DataFrame(languages, schema, orient="row")
