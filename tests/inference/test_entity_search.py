"""Resolving a name, a synonym or a misspelled name to an entity."""

import polars as pl
import pytest

import kgcover
from kgcover import InputError
from kgcover.inference.vocabulary import Vocabulary

ENTITY_ROWS = [
    ("D1", "Aspirin", "", "", "acetylsalicylic acid|ASA"),
    ("D2", "Sjögren-Larsson syndrome", "", "", ""),
    ("D3", "sodium nitrate", "", "", ""),
    ("D4", "Cold", "Disease", "An infection of the nose", "coryza"),
    ("D5", "cold", "Feeling", "", "chill"),
    ("D6", "Coryza", "", "", "chill"),
    ("D7", "hepatitis B", "", "", ""),
    ("Left_Ventricle", "", "", "", ""),
]


@pytest.fixture
def resolve_label(tmp_path):
    columns = ["label", "name", "type", "description", "synonyms"]
    pl.DataFrame(ENTITY_ROWS, columns, orient="row").write_parquet(tmp_path / "entities.parquet")
    entities = Vocabulary("entity", tmp_path / "entities.parquet")
    return lambda text, allow_typos=True: entities.labels[entities.resolve_id(text, allow_typos)]


def test_unambiguous_text_resolves_to_its_label(resolve_label):
    assert (
        resolve_label("asa")
        == resolve_label("Acetylsalicylic  Acid", False)
        == resolve_label("asprin")
        == "D1"
    )
    assert (
        resolve_label("sjogren larsson syndrome", False)
        == resolve_label("sjogren larsson sydnrome")
        == "D2"
    )
    assert resolve_label("coryza") == "D6"
    assert resolve_label("left ventricle") == "Left_Ventricle"


@pytest.mark.parametrize(
    ("text", "allow_typos", "message"),
    [
        ("COLD", True, "'D4': Cold; Disease; An infection of the nose\n  'D5': cold; Feeling"),
        ("chill", True, "ambiguous.*\n  'D5'.*\n  'D6'"),
        ("syndrome", True, "These names contain it:\n  'D2'"),
        ("sodium nitrite", True, "Did you mean 'sodium nitrate'"),
        ("hepatitis C", True, "Did you mean 'hepatitis B'"),
        ("Left_Ventrcle", True, "Did you mean 'Left_Ventricle'"),
        ("asprin", False, "Did you mean 'Aspirin'"),
        ("d1", False, "Did you mean 'D1'"),
    ],
)
def test_unresolved_text_raises_an_error_that_lists_candidates(
    resolve_label, text, allow_typos, message
):
    with pytest.raises(InputError, match=message):
        resolve_label(text, allow_typos)


def test_response_reports_the_input_text_of_an_inexact_match(released_workspace, run_cli):
    kgcover.add_names(released_workspace, [{"id": "e1", "name": "Aspirin", "synonyms": "ASA"}])
    kgcover.run(released_workspace)
    output = run_cli("ask", "--head", "asprin", "--predicate", "treats", "-w", released_workspace)
    assert "'asprin' was resolved to Aspirin, whose label is 'e1'." in output
    responses = kgcover.load(released_workspace).ask_many(
        [(name, "treats", "?") for name in ("asa", "aspirin")]
    )
    assert [(response["head"], response.get("asked_as")) for response in responses] == [
        ("e1", "asa"),
        ("e1", None),
    ]
