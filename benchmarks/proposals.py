"""Evaluate proposals and triple checks, holding out a random fifth of the equivalence classes.

Usage: python benchmarks/proposals.py DATASET_DIRECTORY WORKSPACE [SEED [ROUNDS]]

The workspace is created unless it exists. Each round accepts the true triples among 1,000
proposals, rejects the others, runs, retrains, and measures coverage on the triples still held out.
"""

import random
import shutil
import sys
import time
from pathlib import Path

import numpy as np

import kgcover
from kgcover.benchmarks.datasets import read_all_triples
from kgcover.benchmarks.holdout import LabeledTriple, group_inverse_triples

HOLDOUT_DIVISOR = 5
MAX_TEST_TRIPLES = 3000
PROPOSAL_COUNT = 1000


def evaluate_proposals(workspace: Path, held_out: set[LabeledTriple]) -> list[LabeledTriple]:
    """Print the true and estimated precision of the top proposals, and return their triples."""
    shutil.rmtree(workspace / ".kgcover" / "proposals", ignore_errors=True)
    start = time.perf_counter()
    proposals = kgcover.load(workspace).propose(top=PROPOSAL_COUNT)
    print(f"{len(proposals)} proposals in {time.perf_counter() - start:.0f} s")
    triples = [
        (proposal["head"], proposal["predicate"], proposal["tail"]) for proposal in proposals
    ]
    for top_k in (200, PROPOSAL_COUNT):
        precision = np.mean([triple in held_out for triple in triples[:top_k]])
        estimated_precision = np.mean([proposal["chance"] for proposal in proposals[:top_k]])
        print(f"  top {top_k}: precision {precision:.3f}, estimated {estimated_precision:.3f}")
    return triples


def evaluate_triple_checks(workspace: Path, title: str, triples: list[LabeledTriple]) -> None:
    """Print the fraction of `triples` in their answer sets, and the fraction with p < 0.1."""
    replies = kgcover.load(workspace).ask_many(triples)
    checks = [reply for reply in replies if "directions" in reply]
    checks = [check for check in checks if check["directions"]]
    direction_results = [
        direction_result for reply in checks for direction_result in reply["directions"].values()
    ]
    rejection_rates = [
        np.mean([(row["p_value"] or 0) < 0.1 for row in rows])
        for rows in (direction_results, checks)
    ]
    coverage = np.mean([direction_result["in_set"] for direction_result in direction_results])
    print(f"{title}: fraction in the answer set {coverage:.3f}")
    print(f"  p < 0.1: {rejection_rates[0]:.3f} of directions, {rejection_rates[1]:.3f} of triples")


if __name__ == "__main__":
    source = sys.argv[1]
    workspace = Path(sys.argv[2])
    seed = int(sys.argv[3]) if len(sys.argv) > 3 else 0
    round_count = int(sys.argv[4]) if len(sys.argv) > 4 else 0
    rng = random.Random(seed)
    triples = sorted(read_all_triples(source))
    equivalence_classes = group_inverse_triples(triples)
    rng.shuffle(equivalence_classes)
    held_out_classes = equivalence_classes[: len(equivalence_classes) // HOLDOUT_DIVISOR]
    initial_classes = equivalence_classes[len(equivalence_classes) // HOLDOUT_DIVISOR :]
    held_out = {triple for members in held_out_classes for triple in members}
    if not workspace.exists():
        initial_triples = [triple for members in initial_classes for triple in members]
        kgcover.add(kgcover.init(workspace), initial_triples)
        kgcover.run(workspace)
    test_triples = [members[0] for members in held_out_classes[:MAX_TEST_TRIPLES]]
    proposed_triples = evaluate_proposals(workspace, held_out)
    evaluate_triple_checks(workspace, "Held-out triples", test_triples)
    entities = sorted({entity for triple in triples for entity in triple[::2]})
    true_triples = set(triples)
    tails_by_predicate: dict[str, list[str]] = {}
    for _, predicate, tail in triples:
        tails_by_predicate.setdefault(predicate, []).append(tail)
    for title, tail_candidates in (
        ("any entity", dict.fromkeys(tails_by_predicate, entities)),
        ("a known tail of the predicate", tails_by_predicate),
    ):
        corrupted_triples = [
            (head, p, rng.choice(tail_candidates[p])) for head, p, _ in test_triples
        ]
        evaluate_triple_checks(
            workspace,
            f"With {title} as the tail",
            [triple for triple in corrupted_triples if triple not in true_triples],
        )
    for round_number in range(1, round_count + 1):
        decisions = [
            (*triple, "accepted" if triple in held_out else "rejected")
            for triple in proposed_triples
        ]
        kgcover.review(workspace, decisions)
        kgcover.run(workspace)
        kgcover.retrain(workspace)
        evaluate_triple_checks(
            workspace, f"Still held out after round {round_number}", test_triples
        )
        proposed_triples = evaluate_proposals(workspace, held_out)
