import bz2
import csv
import gzip
import io
import lzma
from datetime import date

import pandas as pd
import polars as pl
import pytest
from graphs import EDGE_CASE_LABELS, INJECTION_LABELS
from hypothesis import given
from hypothesis import strategies as st

from kgcover import InputError
from kgcover.data.readers import input_files
from kgcover.data.readers.dispatch import read_nodes, read_queries, read_triples
from kgcover.settings import ReadOptions

TRIPLES = [("a", "likes", "b"), ("b", "likes", "c, d"), ("é", "knows", "a")]
TSV = "a\tlikes\tb\nb\tlikes\tc, d\né\tknows\ta\n"
CSV = 'a,likes,b\nb,likes,"c, d"\né,knows,a\n'


def read_rows(data, **options):
    return (
        read_triples(data, ReadOptions(**options))
        .triples.select("head", "predicate", "tail")
        .rows()
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("f.tsv", TSV),
        ("f.txt", TSV.rstrip()),
        ("f.csv", CSV),
        ("f.CSV", TSV),
        ("f.csv", "\ufeffHead,Relation,TAIL\n" + CSV),
        ("f.tsv", "\ufeff" + TSV.replace("\n", "\r\n")),
        ("f.tsv", TSV.replace("\n", "\r")),
        ("f.csv", TSV.replace("\t", ";")),
        ("f.csv", TSV.replace("\t", "|")),
        ("f.csv", "\n\n" + CSV.replace("\n", "\n,,\n  \n\n")),
        ("f.csv", "My graph,,\nExported today\n\nsubject,predicate,object\n" + CSV),
        ("f.csv", "sep=;\nsource;metaedge;target\n" + TSV.replace("\t", ";")),
        ("f.tsv", "# a comment\n" + TSV),
        ("f.tsv", TSV.replace("\n", "\t\t\n")),
        ("f.tsv", TSV.replace("\t", "\t ")),
        ("f.tsv", TSV.replace("c, d", '"c, d"')),
        ("f.tsv", '"' + TSV.rstrip().replace("\t", '"\t"').replace("\n", '"\n"') + '"\n'),
        ("f.csv", ':END_ID,w:int,:TYPE,:START_ID\nb,1,likes,a\n"c, d",,likes,b\na,3,knows,é\n'),
        ("f.tsv", "subject\tpredicate\tobject\trelation\n" + TSV.replace("\n", "\tRO:1\n")),
        ("f.tsv", "A survey\t\t\n" + TSV),
        ("f.csv", '"V1","V2","V3"\n' + CSV),
        ("f.tsv", "head\trelation\ttail\n1\t" + TSV.replace("\nb", "\n2\tb").replace("é", "3\té")),
        ("f.csv", "s,p,o\n" + CSV.replace("é", "\ufeffs,p,o\né")),
        ("f.md", "|s|p|o|\n|---|---|---|\n|" + TSV.replace("\t", "|").replace("\n", "|\n|")[:-1]),
        ("f.csv", "0,1,2\n" + CSV),
        ("f.tsv", "head\trelation\ttail\n" + TSV.replace("é", "head\trelation\ttail\né")),
        ("f.tsv", "head\trelation\ttail\tnote\n" + TSV.replace("b\n", "b\tseen\n", 1)),
        ("f.tsv", "head\trelation\ttail\tnote\n" + TSV.replace("\n", '\t"a\tb\nc"\n')),
        ("f.csv", "type:IGNORE,:START_ID,:TYPE,:END_ID\n," + CSV.replace("\n", "\nx,", 2)),
        ("f.tsv.gz", gzip.compress(TSV.encode())),
        ("f.csv.bz2", bz2.compress(CSV.encode())),
        ("f.tsv.xz", lzma.compress(TSV.encode())),
    ],
)
def test_delimited_file_variants_give_the_same_triples(write_file, name, content):
    assert read_rows(write_file(content, name)) == TRIPLES


def test_full_row_that_starts_with_hash_is_not_a_comment(write_file):
    assert read_rows(write_file("# 1\tp\tb\n" + TSV))[0] == ("# 1", "p", "b")


def test_data_frames_and_parquet_give_the_same_triples(tmp_path):
    frame = pd.DataFrame(TRIPLES, columns=["Subject", "Predicate", "Object"])
    frame.to_parquet(tmp_path / "f.parquet")
    for data in (
        frame,
        pl.from_pandas(frame),
        tmp_path / "f.parquet",
        TRIPLES,
        pd.DataFrame(TRIPLES),
    ):
        assert read_rows(data) == TRIPLES


@pytest.mark.parametrize("separator", ["\t", ","])
def test_edge_case_labels_are_preserved(write_file, separator):
    labels = (
        EDGE_CASE_LABELS + INJECTION_LABELS + (['"q"', "q", '"open'] if separator == "\t" else [])
    )
    rows = [(label, "p", label) for label in labels]
    assert read_rows(write_file("".join(separator.join(row) + "\n" for row in rows))) == rows


LABELS = st.text(st.characters(exclude_categories=["C", "Z"]), min_size=1, max_size=6)


@given(st.lists(st.tuples(LABELS, LABELS, LABELS), min_size=1, max_size=5))
def test_arbitrary_labels_round_trip_through_csv(tmp_path_factory, rows):
    text = io.StringIO()
    csv.writer(text).writerows([("head", "predicate", "tail"), *rows])
    path = tmp_path_factory.mktemp("csv") / "f.csv"
    path.write_bytes(text.getvalue().encode())
    assert read_rows(path) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TSV + "\n \na\t\tb\n", "line 6: the predicate is empty"),
        (TSV + "a\tb\n", "line 4: expected 3 fields, found 2"),
        ("a\tb\n" + TSV, "line 1: expected 3 fields"),
        ("head\tpredicate\ttail\n", "line 1: there is a header, but no rows"),
        ("", "the file is empty"),
        ("a b c\n", "expected 3 or more fields"),
        (CSV + 'a,p,"open\nb,p,c\n', "line 4: .* unclosed quote"),
        (TSV + "a \tlikes\tb\n", "line 4: the head has spaces around it"),
        (TSV.encode("utf-16"), "not UTF-8"),
        (TSV.encode("latin-1"), "not UTF-8"),
        (gzip.compress(TSV.encode() * 99)[:-20], "cannot be read"),
        ("id\tname\tcategory\nx\tX\tGene\n", "table of nodes.*kgcover names"),
        ("head,source,relation,object\na,b,c,d\n", "head could be 'head' or 'source'"),
        ("drug,link,illness\n" + "a,p,b\n" * 4, "may be a header"),
        ("head,relation,tail,note\na,p,b,x\na,p,cu", "line 3: expected 4 fields"),
        ("s,p,o\na,p,b\no,p,s\n", "line 3: a second header"),
        ("a,p,b,1,2\n", "5 columns and no header"),
        ("a\tp\t" + "x" * 10_001 + "\n", "limit of 10,000 characters"),
        (TSV + "x" * (2**20 + 1), "line 4: longer than the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_file_error_names_file_and_cause(write_file, content, message):
    with pytest.raises(InputError, match=f"input.tsv.*{message}"):
        read_rows(write_file(content, "input.tsv"))


def test_size_limit_applies_to_decompressed_content(write_file, monkeypatch):
    monkeypatch.setattr(input_files, "MAX_FILE_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        read_rows(write_file(gzip.compress(TSV.encode() * 100), "f.tsv.gz"))


def test_options_resolve_ambiguous_input(write_file):
    path = write_file("Title\nillness,drug,link\nflu ,aspirin,treats\ncold,tea,treats\n")
    columns = {"head": "Drug", "predicate": "3", "tail": "illness"}
    assert read_rows(path, columns=columns, spaces="trim")[0] == ("aspirin", "treats", "flu")
    assert read_rows(path, columns=columns, spaces="keep")[0] == ("aspirin", "treats", "flu ")
    assert read_rows(write_file("s,p,o\n"), header=False) == [("s", "p", "o")]


def read_dates(write_file, *texts, **options):
    path = write_file([("a", "p", f"b{index}", text) for index, text in enumerate(texts)])
    return read_triples(path, ReadOptions(**options)).triples["date"].to_list()


@pytest.mark.parametrize(
    "text",
    [
        *("2024-03-25", "2024/3/25", "20240325", "2024-03-25T23:10:00+02:00", "25.03.2024"),
        *(
            "3/25/2024 1:05 PM",
            "25 Mar 2024",
            "March 25th, 2024",
            "25-Mar-24",
            "Mon, 25 March 2024",
        ),
    ],
)
def test_unambiguous_date_formats_are_parsed(write_file, text):
    assert read_dates(write_file, text) == [date(2024, 3, 25)]


def test_ambiguous_day_month_order_is_rejected(write_file):
    with pytest.raises(InputError, match=r"line 2: '01/02/2024'.*ambiguous day/month order"):
        read_dates(write_file, "01/01/2024", "01/02/2024")
    with pytest.raises(InputError, match=r"line 2: .*not a date in the expected format"):
        read_dates(write_file, "13/02/2024", "02/13/2024")
    assert read_dates(write_file, "01/02/2024", "13/02/2024")[0] == date(2024, 2, 1)
    assert read_dates(write_file, "01/02/2024", date_format="%m/%d/%Y") == [date(2024, 1, 2)]


def test_negated_row_is_excluded(write_file):
    parsed = read_triples(
        write_file("subject,predicate,object,negated\na,p,b,True\na,p,c,\n"), ReadOptions()
    )
    assert (parsed.triples["tail"].to_list(), parsed.exclusion_counts.negated) == (["c"], 1)


def test_primekg_ids_are_prefixed_with_their_source(write_file):
    header = "relation,x_id,x_type,x_name,x_source,y_id,y_type,y_name,y_source\n"
    parsed = read_triples(write_file(header + "p,7,gene,G,NCBI,7,disease,D,MONDO\n"), ReadOptions())
    assert parsed.triples.row(0)[:3] == ("NCBI:7", "p", "MONDO:7")
    assert parsed.nodes[:, :3].rows() == [("NCBI:7", "G", "gene"), ("MONDO:7", "D", "disease")]


TURTLE = """@prefix : <urn:x:> . @prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .
:a :p :b, [ :p :c ] ; rdfs:label "Ah"@de, "A"@en ; :age 3 .
"""


def test_rdf_counts_literals_and_keeps_labels(write_file):
    parsed = read_triples(
        write_file(gzip.compress(("\ufeff" + TURTLE).encode()), "f.ttl.gz"), ReadOptions()
    )
    assert (parsed.triples.height, parsed.exclusion_counts.literals) == (3, 3)
    assert parsed.nodes[:, :3].rows() == [("urn:x:a", "A", "")]
    with pytest.raises(InputError, match=r"f\.nt.*line 1"):
        read_rows(write_file("<urn:a> <urn:b> .\n", "f.nt"))


def test_blank_node_labels_depend_on_file_content(write_file):
    first_rows, second_rows = (
        read_rows(write_file(f"_:x <urn:p> <urn:{tail}> .\n", "f.nt")) for tail in "ab"
    )
    assert first_rows[0][0] != second_rows[0][0]
    assert read_rows(write_file(TURTLE, "f.ttl")) == read_rows(write_file(TURTLE, "copy.ttl"))


def test_node_tables_and_query_files_are_parsed(write_file):
    assert read_nodes(write_file("x\tEx\n"), ReadOptions()).nodes[:, :3].rows() == [("x", "Ex", "")]
    kgx = write_file("category\tid\ttaxon\tname\nDrug\ty\nGene\tx\t9606\tEx\n")
    assert read_nodes(kgx, ReadOptions()).nodes[:, :3].rows() == [
        ("y", "", "Drug"),
        ("x", "Ex", "Gene"),
    ]
    queries = write_file("\ufeffQueries\r\nTail;Predicate;Head\r\n?;p;a\r\n;;\r\n")
    assert read_queries(queries, ReadOptions()) == [("a", "p", "?")]
