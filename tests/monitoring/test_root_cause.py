"""Root-cause analysis: attributing an alarm to files, and the recommended commands."""

import shlex
import shutil

import numpy as np
import pytest
from graphs import make_synthetic_graph, make_unseen_triples, shuffle_tails

import kgcover

UNSEEN_TRIPLES = make_unseen_triples()
REVERSED_TRIPLES = [(tail, predicate, head) for head, predicate, tail in UNSEEN_TRIPLES[:160]]


def sample_file_contents(seed):
    """Return twelve disjoint lists of 50 unseen triples."""
    triples = [
        UNSEEN_TRIPLES[index]
        for index in np.random.default_rng(seed).permutation(len(UNSEEN_TRIPLES))
    ]
    return [triples[start : start + 50] for start in range(0, 600, 50)]


def shift_tails(triples):
    """Return `triples` with each tail moved to a cluster that its predicate does not lead to."""
    return [(head, predicate, f"e{(int(tail[1:]) + 5) % 300}") for head, predicate, tail in triples]


@pytest.fixture
def add_files(write_file):
    def add_each_file(workspace, files, **options):
        for name, triples in files.items():
            kgcover.add(workspace, write_file(triples, name), **options)

    return add_each_file


@pytest.mark.parametrize("seed", range(5))
def test_scrambled_file_is_the_only_culprit_and_diffuse_drift_has_none(
    released_workspace, tmp_path, add_files, seed
):
    control = kgcover.Workspace(shutil.copytree(released_workspace.root, tmp_path / "control"))
    files = {f"day{index}.tsv": triples for index, triples in enumerate(sample_file_contents(seed))}
    scrambled_name = f"day{seed * 11 // 4}.tsv"
    add_files(
        released_workspace, files | {scrambled_name: shuffle_tails(files[scrambled_name], seed)}
    )
    summary = kgcover.monitor(released_workspace)["verdict"]
    assert (summary["standing"], summary["blamed"], summary["held"]) == (
        "alarm",
        [scrambled_name],
        "file",
    )
    assert [name for name in files if name in str(summary)] == [scrambled_name]

    drifted_triples = make_synthetic_graph().post_drift_triples
    add_files(
        control,
        {name: files[name] + drifted_triples[index::12] for index, name in enumerate(files)},
    )
    result = kgcover.monitor(control)
    assert (result["alarms"], result["recommended"]) == (["treats"], "recalibrate")
    assert result["verdict"]["blamed"] == []
    assert [name for name in files if name in str(result)] == []


def test_noise_blocks_releases_until_revert_or_recalibrate(
    released_workspace, tmp_path, add_files, run_cli
):
    first_name = released_workspace.releases.get_live().name
    add_files(released_workspace, {"feed.tsv": shuffle_tails(UNSEEN_TRIPLES[:80])}, source="lab")
    for operation in (kgcover.run, kgcover.retrain):
        assert operation(released_workspace)["action"] == "held"
    assert kgcover.recalibrate(released_workspace, answering=2)["action"] == "held"
    add_files(released_workspace, {"few.tsv": UNSEEN_TRIPLES[80:92]})
    result = kgcover.run(released_workspace)
    assert (result["action"], result["release"]) == ("held", first_name)
    assert (
        result["verdict"]
        == kgcover.status(released_workspace)["verdict"]
        == kgcover.monitor(released_workspace)["verdict"]
    )
    assert "feed.tsv (batch 2, source lab)" in run_cli("status", "-w", released_workspace)
    run_cli("status", "--check", "-w", released_workspace, status=3)

    workspace_copy = shutil.copytree(released_workspace.root, tmp_path / "other")
    for workspace, step in zip(
        (released_workspace, workspace_copy), result["verdict"]["steps"], strict=False
    ):
        run_cli(*shlex.split(step["command"])[1:], "-w", workspace)
        run_cli("status", "--check", "-w", workspace)
    assert kgcover.run(released_workspace)["action"] == "refreshed"
    assert kgcover.status(workspace_copy)["action"] == "recalibrated"


def test_patterned_drift_from_one_file_is_not_held(released_workspace, add_files):
    add_files(released_workspace, {"new.tsv": make_synthetic_graph().drift_triples})
    assert "distribution shift is more likely" in str(
        kgcover.monitor(released_workspace)["verdict"]
    )
    add_files(released_workspace, {"usual.tsv": UNSEEN_TRIPLES[:200]})
    summary = kgcover.monitor(released_workspace)["verdict"]
    assert (summary["blamed"], summary["held"]) == (["new.tsv"], None)
    result = kgcover.run(released_workspace)
    assert result["action"] == "recalibrated"
    assert "new.tsv" in str(result["found"])
    assert result["verdict"]["standing"] == "untested"
    add_files(
        released_workspace,
        {"few.tsv": [triple for triple in UNSEEN_TRIPLES[200:215] if triple[1] != "treats"]},
    )
    summary = kgcover.run(released_workspace)["verdict"]
    assert "fitted to new.tsv (batch 2), which may be bad" in str(summary)
    assert [step["command"] for step in summary["steps"]] == ["kgcover revert 2"]
    kgcover.revert(released_workspace, [2])
    assert "new.tsv" not in str(kgcover.run(released_workspace)["verdict"])


def test_drop_is_attributed_to_a_source_or_to_one_file_of_a_batch(
    released_workspace, tmp_path, add_files, write_file
):
    workspace_copy = kgcover.Workspace(shutil.copytree(released_workspace.root, tmp_path / "other"))
    for index, triples in enumerate(sample_file_contents(0)[:6]):
        if index % 2:
            add_files(released_workspace, {f"{index}.tsv": shuffle_tails(triples)}, source="lab")
        else:
            add_files(released_workspace, {f"{index}.tsv": triples}, source="clinic")
    summary = kgcover.monitor(released_workspace)["verdict"]
    assert sorted(summary["blamed"]) == ["1.tsv", "3.tsv", "5.tsv"]
    assert summary["steps"][0]["command"] == "kgcover revert 3 5 7"

    kgcover.add(
        workspace_copy,
        write_file(UNSEEN_TRIPLES[:200], "good.tsv"),
        write_file(shuffle_tails(UNSEEN_TRIPLES[200:280]), "bad.tsv"),
    )
    summary = kgcover.monitor(workspace_copy)["verdict"]
    assert summary["blamed"] == ["bad.tsv"]
    assert "re-add the other files" in summary["steps"][0]["why"]


def test_misses_lists_exactly_the_uncovered_triples(released_workspace, add_files, run_cli):
    triples = make_synthetic_graph().drift_triples + UNSEEN_TRIPLES[:100]
    predictor = kgcover.load(released_workspace)
    expected = set()
    for head, predicate, tail in triples:
        queries = {"tail": ({"head": head}, tail), "head": ({"tail": tail}, head)}
        for direction, (anchor, true_answer) in queries.items():
            answers = predictor.ask(predicate=predicate, **anchor)["answers"]
            if true_answer not in [answer["entity"] for answer in answers]:
                expected.add((head, predicate, tail, direction))
    add_files(released_workspace, {"in.tsv": triples})
    kgcover.add_names(released_workspace, [(triples[0][0], "First", "")])
    assert "kgcover monitor" in run_cli("misses", "-w", released_workspace)
    kgcover.monitor(released_workspace)
    rows = run_cli("misses", "-w", released_workspace, "--json")
    assert {
        (row["head"], row["predicate"], row["tail"], row["direction"]) for row in rows
    } == expected
    assert all(
        row["rank"] > row["size"] and (row["batch"], row["file"]) == (2, "in.tsv") for row in rows
    )
    assert f"First ({triples[0][0]})" in run_cli("misses", "--all", "-w", released_workspace)
    assert kgcover.misses(released_workspace, predicate="Causes") == [
        row for row in rows if row["predicate"] == "causes"
    ]
    assert "Did you mean 'causes'" in run_cli(
        "misses", "--predicate", "cause", "-w", released_workspace, status=2
    )
    assert "no batch 7" in run_cli("misses", "--batch", 7, "-w", released_workspace, status=2)
    kgcover.revert(released_workspace, [2])
    assert kgcover.misses(released_workspace) == []
    assert kgcover.misses(released_workspace, batch=2) == rows
    assert "is reverted" in run_cli("misses", "--batch", 2, "-w", released_workspace)
    assert run_cli("--json", "misses", "--batch", 2, "-w", released_workspace) == rows


@pytest.mark.parametrize(
    ("triples", "expected_hold", "expected_text"),
    [
        (shift_tails(UNSEEN_TRIPLES[:14]), "file", "too few to show a pattern"),
        (REVERSED_TRIPLES, "file", "head and tail swapped"),
        (make_synthetic_graph().drift_triples[:14], None, "distribution shift is more likely"),
        (
            [triple for triple in REVERSED_TRIPLES if triple[1] == "treats"],
            None,
            "distribution shift is more likely",
        ),
    ],
    ids=["stray", "reversed", "stray_in_one_predicate", "reversed_in_one_predicate"],
)
def test_stray_or_reversed_triples_are_held_unless_they_share_a_predicate(
    released_workspace, add_files, triples, expected_hold, expected_text
):
    add_files(released_workspace, {"feed.tsv": triples}, confirm=True)
    summary = kgcover.monitor(released_workspace)["verdict"]
    assert summary["held"] == expected_hold
    assert expected_text in str(summary)


def test_small_sample_of_only_misses_is_reported_as_untested(released_workspace):
    kgcover.add(released_workspace, shift_tails(UNSEEN_TRIPLES[:11]))
    assert kgcover.monitor(released_workspace)["verdict"]["standing"] == "untested"
