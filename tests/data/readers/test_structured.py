"""Formats with a specification: JSON Lines, Neo4j import files, SSSOM, RDF and SPARQL results."""

import json

import pytest

from kgcover import InputError
from kgcover.data.readers.dispatch import read_nodes, read_triples
from kgcover.settings import ReadOptions

RDF_NAMESPACE = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
LABEL_TERM = "<http://www.w3.org/2000/01/rdf-schema#label>"
VALID_LINES = [f"<urn:e{index}> <urn:p> <urn:e{index + 1}> .\n" for index in range(20_000)]


def parse_file(path, **options):
    return read_triples(path, ReadOptions(**options))


def read_node_rows(path):
    return read_nodes(path, ReadOptions()).nodes[:, :3].rows()


def test_json_lines_preserve_number_spelling_and_allow_varying_keys(write_file):
    text = '{"subject": 1.10, "predicate": "p", "object": "007", "extra": {"a": 1}}\n\n'
    text += '{"object": 7, "subject": "x", "predicate": "p", "negated": true}\n'
    text += '{"object": 7, "subject": "y", "predicate": "p", "extra": [1]}'
    parsed = parse_file(write_file(text, "f.jsonl"))
    assert parsed.triples.rows() == [("1.10", "p", "007"), ("y", "p", "7")]
    assert (parsed.exclusion_counts.negated, parsed.summary.ignored) == (1, ["extra"])
    kgx = {"id": "G:1", "category": ["Gene", "Thing"], "name": "shh"}
    assert read_node_rows(write_file(json.dumps(kgx), "n.jsonl")) == [("G:1", "shh", "Gene|Thing")]
    assert (
        parse_file(write_file('[\n{"s": "a", "p": "p", "o": 1}\n]', "f.json")).triples.row(0)[2]
        == "1"
    )
    assert parse_file(write_file('["a", "p", "b"]\n', "f.ndjson")).triples.rows() == [
        ("a", "p", "b")
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("f.jsonl", '{"head": {"id": 1}, "relation": "p", "tail": "b"}', "line 1: the head is not"),
        ("f.json", '{\n"edges": []\n}', "one JSON object"),
        ("f.tar.gz", "", "Unpack it"),
        ("f.zip", "", "Unpack it"),
        ("f.xlsx", "", "as CSV"),
        ("f.nt", "<urn:a> <urn:p> <urn:b> <urn:g> .\n", "(?s)line 1.*--format nq"),
        ("f.json", '{"head": {"0": "a"}, "tail": {"0": "b"}}', "one JSON object"),
        ("f.jsonl", '{"s": "a", "p": "p", "o": ["b", "c"]}', "line 1: the tail is not"),
        ("f.tsv", '?a\t?b\t?c\n<u:a>\t"A"@en\t<u:b>\n', "line 2: the predicate is a literal"),
        ("f.ttl", "".join(VALID_LINES[:9]) + "<urn:a> x:p <urn:b>, <urn:c> .", "line 10.*prefix"),
        ("f.nt", "".join(VALID_LINES[:100]) + "oops\n" * 4, "line 101.*so far: 4"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_file_error_names_the_cause(write_file, name, content, message):
    with pytest.raises(InputError, match=message):
        parse_file(write_file(content, name))


def test_neo4j_headers_define_roles_and_id_spaces(write_file):
    edges = ":START_ID(Cook),:END_ID(Dish),:TYPE,type,time:datetime{timezone:UTC}\n"
    parsed = parse_file(write_file(edges + "1,1,MADE,x,2020-02-03T10:00\n", "f.csv"))
    assert parsed.triples.cast(str).rows() == [("Cook:1", "MADE", "Dish:1", "2020-02-03")]
    header = "id:int,cookId:ID(Cook){id-type:int},name:IGNORE,title:string,:LABEL\n"
    assert read_node_rows(write_file(header + "9,1,no,Chef,Cook;Person\n")) == [
        ("Cook:1", "Chef", "Cook|Person")
    ]
    shared = parse_file(write_file(edges + "1,2,MADE,,\n"), id_spaces="shared")
    assert shared.triples.rows() == [("1", "MADE", "2")]


def test_apoc_export_gives_nodes_and_triples(write_file):
    text = "_id,_labels,name,_start,_end,_type\n0,:A:B,one,,,\n1,:B,two,,,\n,,,0,1,NEAR\n"
    parsed = parse_file(write_file(text))
    assert parsed.triples.rows() == [("0", "NEAR", "1")]
    assert (
        parsed.nodes[:, :3].rows()
        == read_node_rows(write_file(text))
        == [("0", "one", "A|B"), ("1", "two", "B")]
    )


def test_sssom_negated_mappings_are_excluded(write_file):
    text = "# curie_map:\n" * 150 + "subject_id\tpredicate_id\tobject_id\tpredicate_modifier\n"
    parsed = parse_file(write_file(text + "a\tsame\tb\tNot\na\tsame\tc\t\n"))
    assert (parsed.triples.rows(), parsed.exclusion_counts.negated) == ([("a", "same", "c")], 1)


@pytest.mark.parametrize(
    ("text", "expected_node"),
    [
        ("id,category,name,type\nx,Drug,Ex,\n", ("x", "Ex", "Drug")),
        ("ID,name,LABEL\nx,Ex,Drug\n", ("x", "Ex", "Drug")),
        ("id,name,labels\nx,Ex,\"['A', 'B']\"\n", ("x", "Ex", "A|B")),
        ("item,itemLabel,typeLabel\nx,Ex,NA\n", ("x", "Ex", "")),
        ("id,libellé\nx,Ex\n", ("x", "Ex", "")),
        ("Cities\nid;name\nx;Ex, Why\n", ("x", "Ex, Why", "")),
    ],
)
def test_node_column_names_are_recognized(write_file, text, expected_node):
    assert read_node_rows(write_file(text, "f.csv")) == [expected_node]


def test_integers_are_time_steps_unless_date_format_is_set(write_file):
    path = write_file("a\tp\tb\t2088\nb\tp\tc\t24\nc\tp\ta\t1999\n")
    assert parse_file(path).triples["step"].to_list() == [2088, 24, 1999]
    assert (
        parse_file(write_file("a\tp\tb\t1999\n"), date_format="%Y").triples["date"][0].year == 1999
    )
    assert (
        str(parse_file(write_file("a\tp\tb\t86400\n"), date_format="%s").triples["date"][0])
        == "1970-01-02"
    )


def test_isolated_invalid_statements_are_skipped(write_file):
    invalid_lines = {3: '<urn:a> <urn:p> "open .\n', 9: "<urn:a b> <urn:p> <urn:c> .\n"}
    invalid_lines |= {
        15_000: "<urn:a> <urn:p> <urn:open .\n",
        15_002: f'<urn:a> <urn:p> "x"^^<{RDF_NAMESPACE}langString> .\n',
    }
    lines = [invalid_lines.get(number, line) for number, line in enumerate(VALID_LINES, 1)]
    parsed = parse_file(write_file("".join(lines), "f.nt"))
    assert parsed.summary.skipped_lines == list(invalid_lines)
    assert (parsed.triples.height, parsed.exclusion_counts.skipped) == (
        len(VALID_LINES) - len(invalid_lines),
        len(invalid_lines),
    )
    turtle = parse_file(
        write_file("".join([*VALID_LINES[:200], invalid_lines[9], *VALID_LINES[200:400]]), "f.ttl")
    )
    assert (turtle.triples.height, turtle.summary.skipped_lines) == (400, [201])


@pytest.mark.parametrize(
    "invalid_text",
    ["<u:a> <u:p> <u:b> ;\n<u:c> <u:p> <u:d> .\n", '<u:a> <u:p> <u:b>,\n "open .\n', "oops .\n"],
)
def test_invalid_turtle_statement_gives_no_triple(write_file, invalid_text):
    parsed = parse_file(
        write_file(
            "".join(
                [
                    *VALID_LINES[:200],
                    invalid_text,
                    *VALID_LINES[200:400],
                    invalid_text,
                    *VALID_LINES[400:500],
                ]
            ),
            "f.ttl",
        )
    )
    assert parsed.triples.equals(
        parse_file(write_file("".join(VALID_LINES[:500]), "f.ttl")).triples
    )
    assert parsed.exclusion_counts.skipped == 2


def test_relative_iris_do_not_depend_on_file_path(write_file):
    text = "@prefix : <#> . :a :p <b> ."
    assert parse_file(write_file(text, "f.ttl")).triples.equals(
        parse_file(write_file(text, "other.ttl")).triples
    )
    assert (
        parse_file(write_file("@base <http://x.org/> . " + text, "f.ttl")).triples["tail"][0]
        == "http://x.org/b"
    )
    for text in ("", "# nothing", "<urn:a> <urn:p> 3 ."):
        assert parse_file(write_file(text, "f.ttl")).triples.is_empty()


def test_reified_statement_gives_its_triple(write_file):
    text = f"@prefix r: <{RDF_NAMESPACE}> . @prefix : <urn:> . "
    text += "@prefix b: <https://w3id.org/biolink/vocab/> ."
    text += ":s1 a r:Statement ; r:subject :a ; r:predicate :p ; r:object :b ; :source :paper ."
    text += ":s2 r:subject :a ; r:predicate :p ; r:object :c ; b:negated true ."
    text += ":b :p :c {| :source :paper |} ."
    parsed = parse_file(write_file(text, "f.ttl"))
    assert sorted(parsed.triples.rows()) == [
        ("urn:a", "urn:p", "urn:b"),
        ("urn:b", "urn:p", "urn:c"),
    ]
    assert parsed.exclusion_counts.negated == 1


def test_name_prefers_english_then_multilingual_label(write_file):
    names = {"a": ['"ru"@ru', '"mul"@mul'], "b": ['"mul"@mul', '"enm"@enm', '"en, so"@en']}
    text = "".join(
        f"<urn:{entity}> {LABEL_TERM} {name} .\n" for entity in names for name in names[entity]
    )
    assert sorted(read_node_rows(write_file(text, "f.nt"))) == [
        ("urn:a", "mul", ""),
        ("urn:b", "en, so", ""),
    ]


def test_sparql_results_are_parsed_as_rdf_terms(write_file):
    text = f'?s\t?p\t?o\r\n<urn:a>\t<urn:p>\t<urn:b>\r\n<urn:a>\t{LABEL_TERM}\t"A"@en\r\n'
    parsed = parse_file(write_file(text + "<urn:a>\t<urn:age>\t3\r\n"))
    assert (parsed.triples.rows(), parsed.exclusion_counts.literals) == (
        [("urn:a", "urn:p", "urn:b")],
        2,
    )
    assert parsed.nodes[:, :3].rows() == read_node_rows(
        write_file('?item\t?label2\n<urn:a>\t"A"@en\n')
    )
