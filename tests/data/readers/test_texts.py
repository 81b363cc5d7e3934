"""Descriptions and synonyms, from each file format."""

import json

import pytest

import kgcover
from kgcover import InputError
from kgcover.data.readers.dispatch import read_nodes
from kgcover.settings import ReadOptions

EXPECTED_NODE = ("w", "wren", "", 'A small, "loud" bird; it sings', "Jenny's bird|kinglet, false")
DESCRIPTION = EXPECTED_NODE[3]
SYNONYMS = EXPECTED_NODE[4].split("|")
QUOTED_DESCRIPTION = '"A small,\r\n ""loud"" bird; it sings"'
TURTLE = f"""
@prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .
@prefix skos: <http://www.w3.org/2004/02/skos/core#> .
<urn:w> rdfs:label "Zaunkönig"@de, "wren"@en ; skos:altLabel "jenny"@en, "wren"@en ;
    rdfs:comment "Seen in May"@en ; skos:definition "Ein Vogel"@de, '{DESCRIPTION}'@en .
<urn:x> rdfs:comment "Only a comment" .
"""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("n.tsv", f"id\tname\tdescription\tsynonym\nw\twren\t{DESCRIPTION}\t{EXPECTED_NODE[4]}\n"),
        (
            "n.csv",
            f'ID,Aliases,Name,Comment,Definition\nw,"{EXPECTED_NODE[4]}",wren,seen,{QUOTED_DESCRIPTION}\n',
        ),
        ("n.tsv", f"id\tname\ttext\tsynonyms\nw\twren\t{DESCRIPTION}\t{SYNONYMS}\n"),
        (
            "n.jsonl",
            json.dumps(
                {"id": "w", "name": "wren", "description": DESCRIPTION, "synonym": SYNONYMS}
            ),
        ),
    ],
)
def test_node_table_variants_give_the_same_texts(write_file, name, content):
    assert read_nodes(write_file(content, name), ReadOptions()).nodes.rows() == [EXPECTED_NODE]


def test_rdf_gives_preferred_definition_and_other_labels_as_synonyms(write_file):
    assert read_nodes(write_file(TURTLE, "n.ttl"), ReadOptions()).nodes.rows() == [
        ("urn:w", "wren", "", DESCRIPTION, "jenny|Zaunkönig"),
        ("urn:x", "", "", "Only a comment", ""),
    ]


@pytest.mark.parametrize(
    ("row", "id_and_name_columns"), [("{0}\t{1}", "id=1"), ("{0}\tn{0}\t{1}", "id=1,name=2")]
)
def test_headerless_descriptions_are_not_read_as_names_or_types(
    write_file, row, id_and_name_columns
):
    rows = [
        row.format(f"e{index}", f"bird {index} is one of the many that live by the sea")
        for index in range(20)
    ]
    with pytest.raises(
        InputError, match=f"descriptions: +--columns {id_and_name_columns},description="
    ):
        read_nodes(write_file("\n".join(rows)), ReadOptions())


def test_description_is_merged_with_name_from_older_node_file(empty_workspace):
    kgcover.add(empty_workspace, [("w", "eats", "m")])
    (empty_workspace.batches.directory / "nodes-000001.csv").write_text('id,name,type\nw,wren,""\n')
    assert kgcover.add_names(empty_workspace, [{"id": "w", "description": "A bird"}])["named"] == 1
    assert empty_workspace.batches.read_nodes().rows() == [("w", "wren", "", "A bird", "")]
    assert kgcover.add_names(empty_workspace, [{"id": "w", "name": "wren"}])["named"] == 0
