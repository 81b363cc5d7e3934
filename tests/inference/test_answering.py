"""Answer sets through the predictor and the `ask` command."""

import csv
import json
import shutil

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from coverage_bounds import assert_on_target
from graphs import EDGE_CASE_LABELS, INJECTION_LABELS, make_synthetic_graph, make_unseen_triples

import kgcover
from kgcover import InputError
from kgcover.workspace.scaffold import update_settings


def get_entities(response):
    return [answer["entity"] for answer in response["answers"]]


def test_served_answer_sets_reach_target_coverage_and_match_the_ledger(released_workspace):
    triples = make_unseen_triples()[:2000]
    predictor = kgcover.load(released_workspace)
    tail_responses = predictor.ask_many([(head, predicate, "?") for head, predicate, _ in triples])
    head_responses = predictor.ask_many(
        [{"predicate": predicate, "tail": tail} for _, predicate, tail in triples]
    )
    served_outcomes = {
        (*triple, "tail"): (triple[2] in get_entities(response), len(response["answers"]))
        for triple, response in zip(triples, tail_responses, strict=True)
    }
    served_outcomes |= {
        (*triple, "head"): (triple[0] in get_entities(response), len(response["answers"]))
        for triple, response in zip(triples, head_responses, strict=True)
    }
    coverage, mean_size = np.mean(list(served_outcomes.values()), axis=0)
    assert_on_target(coverage, released_workspace, triples)
    assert mean_size < 60
    kgcover.add(released_workspace, triples)
    kgcover.monitor(released_workspace)
    rows = (
        released_workspace.ledger.read_rows([])
        .select("head", "predicate", "tail", "direction", "covered", "size")
        .rows()
    )
    assert {row[:4]: row[4:] for row in rows} == served_outcomes


def test_response_has_the_documented_keys_and_order(released_workspace):
    head, predicate, _ = make_synthetic_graph().initial_triples[0]
    response = kgcover.load(released_workspace).ask(head=head, predicate=predicate)
    assert set(response["known"]) == {
        triple[2]
        for triple in make_synthetic_graph().initial_triples
        if triple[:2] == (head, predicate)
    }
    assert not set(response["known"]) & set(get_entities(response))
    scores = [answer["score"] for answer in response["answers"]]
    assert scores == sorted(scores, reverse=True)
    expected = {"head": head, "tail": None, "target": 0.9, "guarantee": "own"}
    assert {key: response[key] for key in expected} == expected


def test_invalid_row_gets_an_error_and_other_rows_are_answered(
    released_workspace, run_cli, write_file
):
    queries = write_file(
        "e1\ttreats\t?\ne1000\ttreats\t?\n?\tcauses\te2\n?\ttreats\t?\ne1\ttreets\t?\n"
    )
    first, unknown, third, no_anchor, misspelled = run_cli(
        "ask", "--queries", queries, "-w", released_workspace, "--json"
    )
    assert first["answers"] and third["answers"]
    assert (unknown["guarantee"], unknown["answers"]) == ("none", [])
    assert "Did you mean 'e100'" in unknown["error"]
    assert "a head or a tail" in no_anchor["error"]
    assert "'treats'" in misspelled["error"]
    assert "no entity 'zz'" in run_cli(
        "ask", "--head", "zz", "--predicate", "treats", "-w", released_workspace, status=2
    )


def test_truncated_output_states_that_coverage_applies_to_the_full_set(released_workspace, run_cli):
    text = run_cli(
        "ask", "--head", "e1", "--predicate", "treats", "--explain", "-w", released_workspace
    )
    assert "Showing the top 10. The coverage guarantee applies to all" in text
    assert "by the embedding" in text
    assert "ends in an answer" in text


def test_cold_start_entity_is_an_anchor_and_an_answer_without_retraining(released_workspace):
    before = released_workspace.releases.get_live().checksums["model.safetensors"]
    update_settings(released_workspace, {"calibrate.targets": {"causes": 0.999}})
    kgcover.add(released_workspace, [("new", "treats", "e1")])
    kgcover.run(released_workspace)
    assert released_workspace.releases.get_live().checksums["model.safetensors"] == before
    predictor = kgcover.load(released_workspace)
    assert predictor.ask(head="new", predicate="binds")["answers"]
    full_set = predictor.ask(tail="e2", predicate="causes")
    assert "new" in get_entities(full_set)
    assert full_set["guarantee"] == "borrowed"


def test_retracted_triple_is_flagged_in_answer_sets(released_workspace):
    retracted_triples = make_synthetic_graph().initial_triples[:20]
    kgcover.add(released_workspace, retracted_triples, retract=True)
    kgcover.run(released_workspace)
    responses = kgcover.load(released_workspace).ask_many(
        [(head, predicate, None) for head, predicate, _ in retracted_triples]
    )
    flagged_triples = {
        (response["head"], response["predicate"], answer["entity"])
        for response in responses
        for answer in response["answers"]
        if answer.get("retracted")
    }
    assert len(flagged_triples) >= 10
    assert flagged_triples <= set(retracted_triples)


def test_edge_case_labels_round_trip_in_every_output_format(
    empty_workspace, run_cli, write_file, tmp_path
):
    labels = EDGE_CASE_LABELS + INJECTION_LABELS
    label_mapping = {f"e{10 * index + 2}": label for index, label in enumerate(labels)} | {
        "binds": "part_of_inverse"
    }
    triples = [
        tuple(label_mapping.get(label, label) for label in triple)
        for triple in make_synthetic_graph().initial_triples
    ]
    kgcover.add(empty_workspace, write_file(triples))
    update_settings(empty_workspace, {"calibrate.target": 0.999})
    kgcover.run(empty_workspace)
    queries = write_file("007\tpart_of_inverse\t?\nnobody\ttreats\t?\n", "q.tsv")
    for name in ("a.csv", "a.parquet", "a.jsonl"):
        arguments = ("--queries", queries, "--output", tmp_path / name, "--json")
        assert run_cli("ask", *arguments, "-w", empty_workspace)["errors"] == 1
    response = json.loads((tmp_path / "a.jsonl").read_text().splitlines()[0])
    assert set(labels) <= set(get_entities(response))
    assert pl.read_parquet(tmp_path / "a.parquet")["entity"].to_list() == [
        *get_entities(response),
        None,
    ]
    cells = {
        row["entity"]
        for row in csv.DictReader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines())
    }
    assert set(labels) - cells == {"=1+1"}
    assert "'=1+1" in cells
    assert "[a](b)" in run_cli(
        "ask", "--head", "007", "--predicate", "treats", "--all", "-w", empty_workspace
    )


def test_ask_frame_returns_the_input_frame_type(released_workspace):
    queries = pd.DataFrame({"head": ["e1", None], "predicate": "treats", "tail": ["?", "e5"]})
    predictor = kgcover.load(released_workspace)
    frame = predictor.ask_frame(queries)
    second = frame[frame["query"] == 2]
    assert list(second["entity"]) == get_entities(predictor.ask(tail="e5", predicate="treats"))
    assert list(second["rank"]) == list(range(1, len(second) + 1))
    assert isinstance(predictor.ask_frame(pl.from_pandas(queries)), pl.DataFrame)


def test_names_resolve_to_labels_and_types_restrict_answers(
    released_workspace, run_cli, write_file
):
    rows = [
        (f"e{n}", f"Thing {min(n, 298)}", "Gene" if n % 10 > 4 else "Disease") for n in range(300)
    ]
    run_cli(
        "names",
        write_file([("id", "name", "category"), *rows, ("treats", "cures", "")]),
        "-w",
        released_workspace,
    )
    update_settings(released_workspace, {"score.types": {"treats": {"tail": ["Disease"]}}})
    kgcover.run(released_workspace)
    predictor = kgcover.load(released_workspace)
    response = predictor.ask(head="thing 1", predicate="cures")
    assert (response["head"], response["predicate"]) == ("e1", "treats")
    assert response["answers"][0]["name"].startswith("Thing")
    for response in predictor.ask_many([(f"e{n}", "treats", "?") for n in range(10)]):
        assert all(int(entity[1:]) % 10 <= 4 for entity in get_entities(response))
    with pytest.raises(InputError, match=r"ambiguous.*\n.*'e298': Thing 298; Gene\n.*'e299'"):
        predictor.ask(head="Thing 298", predicate="treats")
    with pytest.raises(InputError, match="Did you mean 'Thing 17'"):
        predictor.ask(head="Thng 17", predicate="treats")
    assert kgcover.status(released_workspace)["test"]["unanswerable_calibration_queries"] > 20
    kgcover.add(released_workspace, [("e1", "treats", "e9")])
    kgcover.monitor(released_workspace)
    assert kgcover.status(released_workspace)["unanswerable"] == {"excluded type": 1}


def test_predictor_serves_a_deleted_release_until_reload(released_workspace):
    predictor = kgcover.load(released_workspace)
    before = predictor.ask(head="e1", predicate="treats")
    kgcover.add(released_workspace, make_synthetic_graph().stable_triples)
    new_release = kgcover.run(released_workspace)["release"]
    released_workspace.releases.remove_release(released_workspace.releases.list_releases()[0])
    assert predictor.ask(head="e1", predicate="treats") == before
    assert predictor.reload() and not predictor.reload()
    assert predictor.ask(head="e1", predicate="treats")["release"] == new_release


@pytest.fixture
def two_release_workspace(released_workspace, build_once, tmp_path):
    def build_workspace(root):
        workspace = kgcover.Workspace(shutil.copytree(released_workspace.root, root))
        kgcover.add(workspace, make_synthetic_graph().stable_triples)
        kgcover.run(workspace)

    template = build_once("inference-two-releases", build_workspace)
    return kgcover.Workspace(shutil.copytree(template, tmp_path / "two-releases"))


@pytest.mark.parametrize("name", ["thresholds.safetensors", "entities.parquet", "manifest.json"])
def test_corrupt_file_is_reported_and_rollback_recovers(two_release_workspace, run_cli, name):
    path = two_release_workspace.releases.get_live().directory / name
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    ask_arguments = ("ask", "--head", "e1", "--predicate", "treats", "-w", two_release_workspace)
    assert f"{name} is missing or corrupt" in run_cli(*ask_arguments, status=1)
    run_cli("rollback", "-w", two_release_workspace)
    assert run_cli(*ask_arguments, "--json")["release"].startswith("000001")


def test_pykeen_model_ranks_answers_like_the_release(released_workspace):
    update_settings(released_workspace, {"score.name": "softmax"})
    kgcover.run(released_workspace)
    predictor = kgcover.load(released_workspace)
    response = predictor.ask(head="e1", predicate="treats")
    pair = torch.tensor([[predictor.entities.index("e1"), predictor.predicates.index("treats")]])
    ranked = [
        predictor.entities[index]
        for index in predictor.pykeen_model().predict_t(pair)[0].argsort(descending=True)
    ]
    assert [entity for entity in ranked if entity not in response["known"]][:10] == get_entities(
        response
    )[:10]
