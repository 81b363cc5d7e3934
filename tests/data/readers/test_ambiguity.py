"""Which tables are read without options, and which are rejected as ambiguous."""

import csv
import io
import json
from dataclasses import dataclass

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kgcover.data.readers.dispatch import read_triples_strict
from kgcover.errors import AmbiguousInputError
from kgcover.settings import ReadOptions

SEPARATORS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
HEADER = ("Subject", "Predicate", "Object")
EXPLICIT_COLUMNS = {"head": "1", "predicate": "2", "tail": "3"}
TRIPLES = [
    ("wren", "eats", "moth"),
    ("owl", "eats", "wren"),
    ("moth", "eats", "wool"),
    ("fox", "eats", "owl"),
]


@dataclass(frozen=True)
class DelimitedFormat:
    separator: str
    has_header: bool
    quote_all: bool

    def __str__(self):
        header = "header" if self.has_header else "headerless"
        quoting = "quoted" if self.quote_all else "minimal"
        return f"{SEPARATORS[self.separator]}-{header}-{quoting}"

    def write_rows(self, directory, rows):
        text = io.StringIO()
        quoting = csv.QUOTE_ALL if self.quote_all else csv.QUOTE_MINIMAL
        writer = csv.writer(text, delimiter=self.separator, quoting=quoting)
        writer.writerows([HEADER, *rows] if self.has_header else rows)
        path = directory / ("triples.tsv" if self.separator == "\t" else "triples.csv")
        path.write_bytes(text.getvalue().encode())
        return path

    def get_explicit_options(self):
        return ReadOptions(
            separator=self.separator, header=self.has_header, columns=EXPLICIT_COLUMNS
        )


class JsonLinesFormat:
    has_header = True

    def __str__(self):
        return "jsonl"

    def write_rows(self, directory, rows):
        lines = [json.dumps(dict(zip("spo", row, strict=True))) for row in rows]
        path = directory / "triples.jsonl"
        path.write_text("\n".join(lines))
        return path

    def get_explicit_options(self):
        return ReadOptions(columns=EXPLICIT_COLUMNS)


DELIMITED_FORMATS = [
    DelimitedFormat(separator, has_header, quote_all)
    for separator in SEPARATORS
    for has_header in (False, True)
    for quote_all in (False, True)
]
HEADERLESS_FORMATS = [
    file_format for file_format in DELIMITED_FORMATS if not file_format.has_header
]
ALL_FORMATS = [*DELIMITED_FORMATS, JsonLinesFormat()]


@st.composite
def draw_label(draw):
    """Draw up to 4 characters that include a letter or digit and have no surrounding space."""
    text = draw(st.text("ab1é,;|#\"' :<>.", max_size=3))
    index = draw(st.integers(0, len(text)))
    return (text[:index] + draw(st.sampled_from("ab1é")) + text[index:]).strip()


def is_unambiguous(file_format, rows):
    """Return whether the separator, header and column order have one plausible interpretation."""
    heads, predicates, tails = map(set, zip(*rows, strict=True))
    # Value counts are evidence of a header or of swapped columns only from three rows.
    is_short = len(rows) < 3
    if file_format.has_header:
        return is_short or predicates.isdisjoint(heads | tails)
    label_characters = set("".join(heads | predicates | tails))
    return is_short and label_characters.isdisjoint(SEPARATORS.keys() - {file_format.separator})


def read_rows(path, options=None):
    return read_triples_strict(path, options or ReadOptions()).rows()


@pytest.mark.parametrize("file_format", ALL_FORMATS, ids=str)
@settings(max_examples=30)
@given(rows=st.lists(st.tuples(draw_label(), draw_label(), draw_label()), min_size=1, max_size=8))
@example(rows=[('a"b', "#1", "é: a"), ("<a>", "b.", "'1'")])
def test_triples_round_trip_and_only_ambiguous_ones_need_options(
    tmp_path_factory, file_format, rows
):
    path = file_format.write_rows(tmp_path_factory.getbasetemp(), rows)
    try:
        actual_rows = read_rows(path)
    except AmbiguousInputError as error:
        assert not is_unambiguous(file_format, rows)
        assert error.suggested_options
        actual_rows = read_rows(path, file_format.get_explicit_options())
    assert actual_rows == rows


@pytest.mark.parametrize("file_format", ALL_FORMATS, ids=str)
def test_typical_graph_is_read_and_swapped_columns_are_rejected(tmp_path, file_format):
    assert read_rows(file_format.write_rows(tmp_path, TRIPLES)) == TRIPLES
    swapped_rows = [(head, tail, predicate) for head, predicate, tail in TRIPLES]
    path = file_format.write_rows(tmp_path, swapped_rows)
    with pytest.raises(AmbiguousInputError, match="the predicates look like entities"):
        read_rows(path)
    assert read_rows(path, file_format.get_explicit_options()) == swapped_rows


@pytest.mark.parametrize("file_format", HEADERLESS_FORMATS, ids=str)
def test_unrecognized_header_is_rejected(tmp_path, file_format):
    rows = [("animal", "verb", "thing"), *TRIPLES]
    path = file_format.write_rows(tmp_path, rows)
    with pytest.raises(AmbiguousInputError, match="may be a header"):
        read_rows(path)
    assert read_rows(path, ReadOptions(header=False)) == rows
    assert read_rows(path, ReadOptions(header=True)) == TRIPLES


def test_two_plausible_separators_are_rejected(write_file):
    path = write_file("a;b,c;d,e\n", "triples.csv")
    with pytest.raises(AmbiguousInputError, match="more than one character could be the separator"):
        read_rows(path)
    assert read_rows(path, ReadOptions(separator="comma")) == [("a;b", "c;d", "e")]
    assert read_rows(path, ReadOptions(separator="semicolon")) == [("a", "b,c", "d,e")]
