"""Ambiguous input changes nothing, and the first suggested option reads it correctly."""

import re
import shlex

import pytest
from graphs import compute_file_checksums, make_synthetic_graph

import kgcover
from kgcover.data.readers.rdf_statements import LABEL_PREDICATES
from kgcover.data.triple_log import TripleLog

TRIPLES = [
    ("wren", "eats", "moth"),
    ("owl", "eats", "wren"),
    ("owl", "nests_in", "barn"),
    ("moth", "eats", "wool"),
    ("wren", "nests_in", "hedge"),
    ("fox", "eats", "owl"),
    ("fox", "nests_in", "den"),
    ("fox", "eats", "moth"),
]


def format_rows(pattern, rows=TRIPLES, preamble=""):
    return preamble + "".join(
        pattern.format(*row, n=index) + "\n" for index, row in enumerate(rows)
    )


def read_stored_triples(workspace):
    log = TripleLog.read(workspace.batches)
    graph = log.build_snapshot()
    return set(log.decode(graph.triples[~graph.is_retracted]).rows())


@pytest.fixture
def retry_with_suggestion(empty_workspace, run_cli):
    """Assert that a command fails with `cause`, and rerun it with the first suggested option."""

    def retry(command, path, cause, *options):
        checksums_before = compute_file_checksums(empty_workspace.root)
        message = run_cli(command, path, "-w", empty_workspace, *options, status=2)
        assert re.search(cause, message), message
        assert compute_file_checksums(empty_workspace.root) == checksums_before
        suggested_arguments = shlex.split(re.search(r"(?m):  (--.*)$", message)[1])
        return run_cli(
            command, path, "-w", empty_workspace, "--json", *options, *suggested_arguments
        )

    return retry


TSV = format_rows("{}\t{}\t{}")
JSON_LINES = format_rows('{{"subject": "{}", "predicate": "{}", "object": "{}"}}')


@pytest.mark.parametrize(
    ("cause", "text"),
    [
        ("look like entities", format_rows("{0}\t{2}\t{1}")),
        ("look like entities", format_rows("{1}\t{0}\t{2}")),
        ("4 columns and no header", format_rows("{n}\t{}\t{}\t{}")),
        ("5 columns and no header", format_rows("{}\t{}\t{}\t{n}\t0")),
        ("may be a header", format_rows("{},{},{}", preamble="animal,verb,thing\n")),
        ("no tail column", format_rows("{},{},{},x", preamble="head,relation,thing,note\n")),
        (
            "could be 'head' or 'source'",
            format_rows("{},x,{},{}", preamble="head,source,rel,object\n"),
        ),
        ("3 or more fields", format_rows(" {}  {} {}")),
        ("3 or more fields", format_rows("{}::{}::{}")),
        ("line 1: expected 3", format_rows("{},{},{}", preamble="Birds, 2024\n")),
        ("line 9: expected 3", TSV + "a\tb\tc\td\n"),
        ("line 9: expected 3", TSV + "Total: 8\n"),
        ("line 9: the tail is empty", TSV + "owl\teats\t\n"),
        ("may hold provenance", format_rows("{},{},{},book", preamble="who,rel,target,source\n")),
        (
            "holds edge directions, not predicates",
            format_rows("{0},{2},Directed,{1}", preamble="Source,Target,Type,Label\n"),
        ),
        ("denotes a missing value", TSV + "owl\teats\t#N/A\n"),
        ("may be a header", format_rows('"{}", "{}", "{}"', preamble="animal, verb, thing\n")),
        ("spaces around", TSV.replace("barn", "barn ")),
        ("looks like JSON", JSON_LINES),
        ("ambiguous day/month order", format_rows("{},{},{},01.02.2020")),
        ("spreadsheet serial dates", format_rows("{},{},{},4530{n}")),
        ("not a date", format_rows("{},{},{},soon")),
        ("date is empty", format_rows("{},{},{},2020-01-01").replace("barn,2020-01-01", "barn,")),
        (
            "'Rejected'.*kgcover review",
            format_rows("{},{},{},ok", preamble="s,p,o,my call\na,b,c,Rejected\n"),
        ),
        ("'0'", format_rows("{},{},{},1", preamble="head,relation,tail,label\nowl,eats,barn,0\n")),
        ("'-1'", format_rows("{}\t{}\t{}\t1") + "owl\teats\tbarn\t-1\n"),
        ("'TRUE'", format_rows("{},{},{},", preamble="s,p,o,is_deleted\nowl,eats,barn,TRUE\n")),
        ("negated must be", format_rows("{},{},{},perhaps", preamble="s,p,o,negated\n")),
    ],
    ids=lambda value: value[:24],
)
def test_first_suggested_option_reads_expected_triples(
    empty_workspace, write_file, retry_with_suggestion, cause, text
):
    retry_with_suggestion("add", write_file(text, "f.txt"), cause)
    assert read_stored_triples(empty_workspace) == set(TRIPLES)


@pytest.mark.parametrize(
    ("name", "text", "cause", "expected_triples"),
    [
        ("f.txt", "a,b\nb,c\n", "3 or more", ["a related_to b", "b related_to c"]),
        ("f.csv", "source,target,w\na,b,1\n", "no predicate column", ["a 1 b"]),
        ("f.txt", "2\n5 6 0\n6 7 0\n", "look like entities", ["5 0 6", "6 0 7"]),
        ("f.txt", "<u:a> <u:p> <u:b> .\n", "like N-Triples", ["u:a u:p u:b"]),
        ("f.tsv", '<u:a>\t<u:p>\t<u:b>\n<u:a>\t<u:p>\t"x"@en\n', "RDF terms", ["u:a u:p u:b"]),
        (
            "f.csv",
            f"urn:a,urn:p,urn:b\nurn:a,{LABEL_PREDICATES[0]},A\n",
            "RDF labels",
            ["urn:a urn:p urn:b"],
        ),
        ("f.nt", "<u:a> <u:p> <u:b> .\noops\n", "line 2", ["u:a u:p u:b"]),
        ("f.jsonl", '["a", "p", "b"]\n["a", \n', "line 2", ["a p b"]),
        ("f.csv", "head,head_type,rel,tail,tail_type\n1,A,p,1,B\n", "both A and B", ["A:1 p B:1"]),
    ],
)
def test_first_suggested_option_reads_other_layouts(
    empty_workspace, write_file, retry_with_suggestion, name, text, cause, expected_triples
):
    retry_with_suggestion("add", write_file(text, name), cause)
    assert read_stored_triples(empty_workspace) == {
        tuple(triple.split()) for triple in expected_triples
    }


def test_date_format_requires_a_date_column(empty_workspace, write_file, retry_with_suggestion):
    path = write_file(format_rows("{},{},{},199{n}", preamble="head,relation,tail,year\n"))
    assert (
        len(
            retry_with_suggestion("add", path, "no date column was found", "--date-format", "%Y")[
                "batches"
            ]
        )
        == 8
    )


def test_integer_ids_of_two_entity_types_get_id_spaces(
    empty_workspace, write_file, retry_with_suggestion
):
    path = write_file("cook_id,how,dish_id\n1,made,1\n2,made,1\n")
    retry_with_suggestion(
        "add", path, "both cook and dish", "--columns", "head=cook_id,predicate=how,tail=3"
    )
    assert read_stored_triples(empty_workspace) == {
        ("cook:1", "made", "dish:1"),
        ("cook:2", "made", "dish:1"),
    }


@pytest.mark.parametrize(
    "pattern", ["<{}>\t{}\t<{}>", "ex:{}\tex:{}\tex:{}", "'{}'\t{}\thttp://x.org/a#{}", "upper"]
)
def test_variant_spellings_require_similar_option(
    empty_workspace, write_file, retry_with_suggestion, pattern
):
    kgcover.add(empty_workspace, TRIPLES)
    triples = [("owl", "eats", "moth"), *TRIPLES]
    text = (
        format_rows("{}\t{}\t{}", triples).upper()
        if pattern == "upper"
        else format_rows(pattern, triples)
    )
    result = retry_with_suggestion("add", write_file(text), "differ from known ones only")
    assert (result["added"], result["new_entities"], result["new_predicates"]) == (1, 0, 0)
    assert read_stored_triples(empty_workspace) == set(triples)
    assert kgcover.add(empty_workspace, write_file(text), similar="distinct")["added"] == len(
        triples
    )


def test_files_of_first_add_are_compared_with_each_other(
    empty_workspace, write_file, retry_with_suggestion
):
    retry_with_suggestion(
        "add", write_file(TSV), "differ from known", write_file(TSV.upper(), "upper.tsv")
    )
    assert read_stored_triples(empty_workspace) == set(TRIPLES)


def test_rare_similar_label_gives_note_and_prefixed_numbers_are_distinct(empty_workspace):
    kgcover.add(empty_workspace, [*TRIPLES, ("gene:1", "eats", "gene:2")])
    triples = [(f"drug:{n}", "eats", "Owl") for n in range(30)]
    (note,) = kgcover.add(empty_workspace, triples)["notes"]
    assert note.startswith("1 of 31 new entities")
    assert "ELK, elk" in kgcover.add(empty_workspace, [("elk", "eats", "ELK")])["notes"][0]


def test_unrelated_file_requires_confirmation(empty_workspace, write_file, retry_with_suggestion):
    kgcover.add(empty_workspace, make_synthetic_graph().stable_triples)
    assert (
        "almost no"
        in retry_with_suggestion("add", write_file(TSV), "shares almost no entity")["notes"][0]
    )
    assert read_stored_triples(empty_workspace) >= set(TRIPLES)


@pytest.mark.parametrize(
    ("text", "cause", "expected_node"),
    [
        ("wren\tbird\nowl\tbird\nfox\tbeast\nmoth\tbeast\n", "only 2 values", ("wren", "", "bird")),
        ("id,label\nwren,bird\nowl,bird\nfox,a\nmoth,a\n", "only 2 values", ("wren", "", "bird")),
        ("Wren\t0\nOwl\t1\n", "looks like ids", ("0", "Wren", "")),
        ("A wren\twren\nAn owl\towl\n", "looks like ids", ("wren", "A wren", "")),
        ("name,category\nwren,bird\n", "no id column", ("wren", "", "bird")),
        ("code,nom\nwren,Wren\nowl,Owl\n", "may be a header", ("wren", "Wren", "")),
        ("id,nom,poids\nwren,Wren,9\n", "no name, type or description", ("wren", "Wren", "")),
        ("id,name\nWREN,Wren\n", "only by case", ("wren", "Wren", "")),
        ("id,name,type\n1,Ann,cook\n1,Pie,dish\n", "both cook and dish", ("cook:1", "Ann", "cook")),
    ],
)
def test_first_suggested_option_reads_expected_nodes(
    empty_workspace, write_file, retry_with_suggestion, text, cause, expected_node
):
    kgcover.add(empty_workspace, TRIPLES)
    retry_with_suggestion("names", write_file(text), cause)
    assert empty_workspace.batches.read_nodes().row(0)[:3] == expected_node


def test_id_collisions_between_node_files_are_detected(
    empty_workspace, write_file, retry_with_suggestion
):
    kgcover.add_names(empty_workspace, write_file("id,name,type\n1,Ann,cook\n"))
    retry_with_suggestion("names", write_file("id,name,type\n1,Pie,dish\n"), "both Ann")
    assert empty_workspace.batches.read_nodes()["name"].to_list() == ["Ann", "Pie"]


def test_add_reports_parse_summary(empty_workspace, write_file, run_cli):
    kgcover.add(empty_workspace, TRIPLES[:2])
    path = write_file(
        format_rows("{2},x,{1},{0}", preamble="Birds\ntarget,weight,metaedge,source\n")
    )
    result = run_cli("add", path, "-w", empty_workspace, "--dry-run", "--json")
    (summary,) = result["files"]
    assert summary["columns"] == {"head": "source", "predicate": "metaedge", "tail": "target"}
    assert (summary["ignored"], summary["title"]) == (["weight"], ["Birds"])
    assert summary["samples"] == [list(triple) for triple in TRIPLES[:3]]
    count_keys = ("entities", "new_entities", "predicates", "new_predicates")
    assert [result[key] for key in count_keys] == [8, 5, 2, 1]
    text = run_cli("add", path, "-w", empty_workspace)
    for expected_text in (
        "head from column source",
        "ignored: weight",
        "owl | eats | wren",
        "8 (5 new)",
    ):
        assert expected_text in text


@pytest.mark.parametrize(("extra_row", "suggests_yes"), [("", False), ("OWL\tEATS\t#N/A\n", True)])
def test_yes_is_suggested_unless_similar_resolves_all_warnings(
    empty_workspace, write_file, run_cli, extra_row, suggests_yes
):
    kgcover.add(empty_workspace, TRIPLES)
    message = run_cli("add", write_file(TSV.upper() + extra_row), "-w", empty_workspace, status=2)
    # Entities and predicates each give a warning with this option.
    assert message.count("differ from known") == 2
    assert message.count("--similar same") == 1
    assert ("--yes" in message) == suggests_yes


def test_different_options_for_one_condition_are_all_suggested(
    empty_workspace, write_file, run_cli
):
    undated_path = write_file(format_rows("{0}\t{2}\t{1}"), "undated.tsv")
    dated_path = write_file(format_rows("{0}\t{2}\t{1}\t2024-01-01"), "dated.tsv")
    message = run_cli("add", undated_path, dated_path, "-w", empty_workspace, status=2)
    assert re.findall(r"--columns (\S+)", message) == [
        "head=1,predicate=3,tail=2",
        "head=1,predicate=3,tail=2,date=4",
    ]


def test_review_adds_accepted_rows_as_proposed(empty_workspace, write_file, run_cli):
    text = format_rows(
        "{},{},{},Accepted", preamble="head,predicate,tail,verdict\na,b,c,rejected\nd,e,f,\n"
    )
    assert "line 2: the review decision 'xected'" in run_cli(
        "review", write_file(text.replace("rej", "x")), "-w", empty_workspace, status=2
    )
    assert "both" in run_cli(
        "review", write_file(text + "a,b,c,accepted\n"), "-w", empty_workspace, status=2
    )
    text = text.replace("verdict", "status")
    assert run_cli("review", write_file(text), "-w", empty_workspace, "--json")["filtered"] == 1
    assert (read_stored_triples(empty_workspace), empty_workspace.batches.list_proposed()) == (
        set(TRIPLES),
        [1],
    )
