"""Proposals and review decisions, on a constructed graph that lacks a fifth of its triples."""

import csv
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
from graphs import compute_file_checksums

import kgcover
from kgcover.data.readers.spreadsheet_escaping import encode_row_key
from kgcover.data.triples import Role, TripleSet
from kgcover.inference.anchor_typicality import AnchorCompatibility
from kgcover.inference.proposals.missing_answers import MissingAnswerEstimator
from kgcover.inference.proposals.proposer import L2_PENALTY, fit_logistic_regression
from kgcover.scoring.features.adjacency import Adjacency, EntityRelationIndex
from kgcover.workspace.scaffold import update_settings

PEOPLE = ["007", "7", "=1+1", "true", *(f"p{n}" for n in range(4, 240))]


def make_team_graph():
    """Return the equivalence classes of the true graph's triples, in random order.

    The six members of each team know each other, and own the same three items. Each person has
    exactly one hobby, which is random and so cannot be predicted.
    """
    rng = random.Random(0)
    equivalence_classes = []
    for n, person in enumerate(PEOPLE):
        teammates = [PEOPLE[m] for m in range(n % 40, n, 40)]
        equivalence_classes += [
            [(person, "knows", teammate), (teammate, "knows", person)] for teammate in teammates
        ]
        equivalence_classes += [[(person, "owns", f"t{n % 40}-{k}")] for k in range(3)]
        equivalence_classes += [[(person, "hobby", f"h{rng.randrange(3)}")]]
    rng.shuffle(equivalence_classes)
    return equivalence_classes


EQUIVALENCE_CLASSES = make_team_graph()
MISSING_TRIPLES = {triple for members in EQUIVALENCE_CLASSES[:300] for triple in members}
KNOWN_TRIPLES = [triple for members in EQUIVALENCE_CLASSES[300:] for triple in members]
# Omitted from the graph, which still has its inverse.
IMPLIED_TRIPLE = next(triple for triple in KNOWN_TRIPLES if triple[1] == "knows")


def get_triples(proposals):
    return [(proposal["head"], proposal["predicate"], proposal["tail"]) for proposal in proposals]


@pytest.fixture
def team_workspace(build_once, tmp_path):
    def build_workspace(root):
        workspace = kgcover.init(root, versioned=False)
        update_settings(
            workspace, {"train.epochs": 10, "train.dimension": 32, "score.text": "none"}
        )
        kgcover.add(workspace, [triple for triple in KNOWN_TRIPLES if triple != IMPLIED_TRIPLE])
        kgcover.run(workspace)
        kgcover.propose(workspace)

    return kgcover.Workspace(
        shutil.copytree(build_once("teams", build_workspace), tmp_path / "teams")
    )


def test_top_proposals_are_missing_triples_with_calibrated_probabilities(team_workspace):
    proposals = kgcover.propose(team_workspace, 1000)
    triples = get_triples(proposals)
    assert np.mean([triple in MISSING_TRIPLES for triple in triples[:100]]) > 0.85
    assert np.mean([triple in MISSING_TRIPLES for triple in triples[-300:]]) < 0.1
    true_count = sum(triple in MISSING_TRIPLES for triple in triples)
    assert sum(proposal["chance"] for proposal in proposals) == pytest.approx(true_count, rel=0.3)
    assert not {*triples} & {*KNOWN_TRIPLES}
    assert not {*triples} & {triple[::-1] for triple in triples if triple[0] != triple[2]}
    assert all(
        proposal["evidence"] and "lacks 20%" in proposal["assumes"] for proposal in proposals
    )
    assert get_triples(kgcover.propose(team_workspace, implied=True)) == [IMPLIED_TRIPLE]
    shutil.rmtree(team_workspace.scratch_directory / "proposals")
    assert kgcover.propose(team_workspace, 50) == proposals[:50]


def test_proposals_can_be_filtered_by_predicate_or_entity(team_workspace, run_cli):
    hobbies = get_triples(kgcover.propose(team_workspace, 20, predicate="hobby"))
    assert {predicate for _, predicate, _ in hobbies} == {"hobby"}
    assert not {head for head, *_ in hobbies} & {
        head for head, predicate, _ in KNOWN_TRIPLES if predicate == "hobby"
    }
    person = min(triple for triple in MISSING_TRIPLES if triple[1] == "owns")[0]
    entity_triples = get_triples(kgcover.propose(team_workspace, 5, entity=person))
    assert all(person in triple for triple in entity_triples)
    assert {*entity_triples} & MISSING_TRIPLES
    assert "Omitted: 1 triple implied" in run_cli("propose", "-w", team_workspace)
    assert "Did you mean 'owns'" in run_cli(
        "propose", "--predicate", "own", "-w", team_workspace, status=2
    )
    assert "missing must be a fraction" in run_cli(
        "propose", "--missing", 20, "-w", team_workspace, status=2
    )


def test_missing_answer_estimate_is_proportional_to_the_true_count():
    rng = np.random.default_rng(0)
    heads = np.arange(6000).repeat(rng.choice([1, 6], 6000))
    triples = np.column_stack([heads, 0 * heads, 6000 + np.arange(len(heads))])
    is_observed = rng.random(len(triples)) < 0.8
    graph = TripleSet.from_roles({Role.TRAINING: triples[is_observed]}, 6000 + len(heads), 1)
    relation_index = EntityRelationIndex.from_adjacency(Adjacency.from_triples(graph))
    estimator = MissingAnswerEstimator(
        graph.build_answer_index(), AnchorCompatibility(relation_index), 2
    )
    counts, estimates = estimator.estimate_for_relation(0)
    missing = np.bincount(heads[~is_observed], minlength=len(counts))
    for count in (1, 3, 4, 5, 6):
        expected = missing[counts == count].mean()
        assert estimates[counts == count][0] * 0.2 / 0.8 == pytest.approx(
            expected, rel=0.25, abs=0.02
        )


@pytest.mark.parametrize(("row_count", "positive_rate"), [(5000, 0.05), (50, 0), (0, 0)])
def test_logistic_regression_reaches_a_zero_gradient(row_count, positive_rate):
    rng = np.random.default_rng(0)
    features = rng.normal(-4, 4, (row_count, 10))
    offset = rng.normal(-8, 2, row_count)
    labels = rng.random(row_count) < positive_rate
    weights = fit_logistic_regression(features, labels, offset)
    probabilities = 1 / (1 + np.exp(-(features @ weights + offset)))
    gradient = features.T @ (probabilities - labels) + L2_PENALTY * weights
    assert np.abs(gradient).max() < 1e-4


def test_queries_do_not_import_the_optimizer(released_workspace):
    program = (
        "import sys, kgcover; kgcover.load(sys.argv[1]).ask(head='e1', predicate='treats'); "
        "assert 'scipy.optimize' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, released_workspace.root], check=True)


def test_review_decisions_apply_immediately_and_can_be_undone(team_workspace):
    before = get_triples(kgcover.propose(team_workspace, 10))
    accepted, rejected = before[:2]
    decisions = [(*accepted, "accepted"), (*rejected, "Rejected")]
    initial_checksums = compute_file_checksums(team_workspace.root)
    assert kgcover.review(team_workspace, decisions, dry_run=True)["rejected"] == 1
    assert compute_file_checksums(team_workspace.root) == initial_checksums
    result = kgcover.review(team_workspace, decisions)
    assert (result["added"], team_workspace.batches.list_proposed()) == (1, result["batches"])
    assert get_triples(kgcover.propose(team_workspace, 8)) == before[2:]

    def get_rejected_answers(predictor):
        answers = predictor.ask(head=rejected[0], predicate=rejected[1])["answers"]
        return [answer["entity"] for answer in answers if answer.get("rejected")]

    assert get_rejected_answers(kgcover.load(team_workspace)) == [rejected[2]]
    reviewed_checksums = compute_file_checksums(team_workspace.root)
    kgcover.review(team_workspace, decisions)
    assert compute_file_checksums(team_workspace.root) == reviewed_checksums
    kgcover.run(team_workspace)
    assert kgcover.status(team_workspace)["proposed_facts"] == 1
    standalone_predictor = kgcover.load(team_workspace.releases.get_live().directory)
    assert get_rejected_answers(standalone_predictor) == [rejected[2]]
    checks = standalone_predictor.ask_many([accepted, rejected])
    assert [check["known"] for check in checks] == [True, False]

    result = kgcover.review(team_workspace, [(*accepted, "undone"), (*rejected, "undone")])
    assert result["retracted"] == 1
    kgcover.run(team_workspace)
    assert {accepted, rejected} <= {*get_triples(kgcover.propose(team_workspace, 20))}
    assert get_rejected_answers(kgcover.load(team_workspace)) == []
    ineffective_rejections = [(*KNOWN_TRIPLES[9], "reject"), ("who", "owns", "7", "no")]
    notes = kgcover.review(team_workspace, ineffective_rejections)["notes"]
    assert "check their spelling" in notes[0]
    assert "--retract" in notes[1]


def get_calibration_counts(workspace):
    rows = kgcover.status(workspace)["predicates"]
    return {row["predicate"]: row["calibration_facts"] for row in rows}


@pytest.mark.parametrize("is_cache_cleared", [False, True])
def test_review_excludes_held_out_triples_above_its_cutoff(
    team_workspace, build_once, tmp_path, is_cache_cleared
):
    before = get_calibration_counts(team_workspace)
    proposed_triples = get_triples(kgcover.propose(team_workspace, 500, predicate="owns"))

    def reject_last_proposal(root):
        workspace = kgcover.Workspace(shutil.copytree(team_workspace.root, root))
        kgcover.review(workspace, [(*proposed_triples[-1], "rejected")])
        assert kgcover.run(workspace)["action"] == "refreshed"

    template = build_once("teams-with-rejection", reject_last_proposal)
    workspace = kgcover.Workspace(shutil.copytree(template, tmp_path / "reviewed"))
    if is_cache_cleared:
        workspace.proposal_cache.clear()
    decisions = [(*triple, "accepted") for triple in proposed_triples if triple in MISSING_TRIPLES]
    kgcover.review(workspace, decisions[: len(decisions) // 2])
    assert kgcover.run(workspace)["action"] == "recalibrated"
    after = get_calibration_counts(workspace)
    assert 0.2 < after.pop("owns") / before.pop("owns") < 0.8
    assert after == before


def test_review_rejects_a_display_name_used_as_a_label(team_workspace):
    kgcover.add_names(team_workspace, [("p9", "Nine")])
    with pytest.raises(kgcover.InputError, match="the name of 'p9'"):
        kgcover.review(team_workspace, [("nine", "owns", "t1-0", "accepted")])
    edited = {"head": "p8", "head_name": "Nine", "predicate": "owns", "tail": "t1-0"}
    with pytest.raises(kgcover.InputError, match="'p8' has the name of a different label"):
        kgcover.review(team_workspace, [edited | {"verdict": "accepted"}])


def test_triple_is_proposed_again_after_its_acceptance_is_reverted(team_workspace):
    (best,) = get_triples(kgcover.propose(team_workspace, 1))
    batches = kgcover.review(team_workspace, [(*best, "accepted")])["batches"]
    assert kgcover.load(team_workspace).ask_many([best])[0]["accepted"]
    kgcover.revert(team_workspace, batches)
    kgcover.run(team_workspace)
    assert get_triples(kgcover.propose(team_workspace, 1)) == [best]


def test_exported_proposals_round_trip_through_a_spreadsheet(team_workspace, run_cli, tmp_path):
    csv_path = tmp_path / "proposals.csv"
    run_cli("propose", "--top", 1000, "--output", csv_path, "-w", team_workspace)
    assert "would be lost" in run_cli(
        "propose", "--output", csv_path, "-w", team_workspace, status=2
    )
    assert "1,000 rows with no review decision" in run_cli("review", csv_path, "-w", team_workspace)
    assert "contains unverified proposals" in run_cli(
        "add", csv_path, "-w", team_workspace, status=2
    )
    ask_arguments = ("ask", "--head", "7", "--predicate", "owns", "--output", csv_path)
    assert "would be lost" in run_cli(*ask_arguments, "-w", team_workspace, status=2)
    with csv_path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    triples = get_triples(kgcover.propose(team_workspace, 1000))
    assert not any(cell.startswith("=") for row in rows for cell in row)
    assert {"007", "=1+1", "true"} <= {label for triple in triples for label in triple}

    def save_with_replacements(replacements):
        with csv_path.open("w", encoding="utf-8", newline="") as file:
            cells = ([replacements.get(cell, cell) for cell in row] for row in rows)
            csv.writer(file, delimiter=";").writerows([header, *cells])

    for row, triple in zip(rows, triples, strict=True):
        row[0] = "Accepted" if triple in MISSING_TRIPLES else "rejected"
    save_with_replacements({"true": "2-Sep"})
    assert "'true' was exported, but the cell contains '2-Sep'" in run_cli(
        "review", csv_path, "-w", team_workspace, status=2
    )
    save_with_replacements({encode_row_key(triples[0]): "k!"})
    assert "line 2: the kgcover_key cell" in run_cli(
        "review", csv_path, "-w", team_workspace, status=2
    )
    save_with_replacements({"007": "7", "true": "TRUE"})
    result = run_cli("review", csv_path, "--json", "-w", team_workspace)
    assert (result["added"], result["new_entities"]) == (len(MISSING_TRIPLES & {*triples}), 0)
    assert not {*get_triples(kgcover.propose(team_workspace, 1000))} & {*triples}
