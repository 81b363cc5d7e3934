import pytest
from graphs import compute_file_checksums, make_synthetic_graph

import kgcover
from kgcover.workspace.scaffold import update_settings

INITIAL_TRIPLES = make_synthetic_graph().initial_triples
STABLE_TRIPLES = make_synthetic_graph().stable_triples


def test_add_reports_counts_and_is_idempotent(empty_workspace, run_cli, write_file):
    path = write_file("a\tp\tb\na\tp\tb\nb\tp\tc\n")

    def run_add(*options):
        result = run_cli("add", path, "-w", empty_workspace, "--json", *options)
        return [result[key] for key in ("added", "already_known", "retracted")]

    assert run_add("--dry-run") == run_add() == [2, 0, 0]
    checksums_before = compute_file_checksums(empty_workspace.root)
    assert run_add() == [0, 2, 0]
    assert compute_file_checksums(empty_workspace.root) == checksums_before
    write_file("a\tp\tb\nc\tp\td\n")
    assert run_add() == [1, 1, 0]
    assert run_add("--retract", "--yes") == [0, 0, 2]
    assert run_add() == [2, 0, 0]


def test_each_date_is_a_batch_and_duplicates_keep_earliest_date(
    empty_workspace, run_cli, write_file
):
    path = write_file("a,p,b,2024-01-09\nb,p,c,2024-01-05\na,p,b,2024-01-01\n")
    assert run_cli("add", path, "-w", empty_workspace, "--json")["batches"] == [1, 2]
    assert [row["date"] for row in run_cli("batches", "-w", empty_workspace, "--json")] == [
        "2024-01-01",
        "2024-01-05",
    ]


def test_truncated_snapshot_requires_confirmation(released_workspace, run_cli, write_file):
    checksums_before = compute_file_checksums(released_workspace.root)
    truncated_path = write_file(INITIAL_TRIPLES[:1000] + STABLE_TRIPLES)
    assert f"retract {len(INITIAL_TRIPLES) - 1000:,} of" in run_cli(
        "add", truncated_path, "--snapshot", "-w", released_workspace, status=2
    )
    assert compute_file_checksums(released_workspace.root) == checksums_before
    result = run_cli(
        "add",
        write_file(INITIAL_TRIPLES[10:] + STABLE_TRIPLES),
        "--snapshot",
        "-w",
        released_workspace,
        "--json",
    )
    assert (result["added"], result["retracted"]) == (200, 10)


def test_invalid_file_aborts_the_whole_add(empty_workspace, run_cli, write_file):
    checksums_before = compute_file_checksums(empty_workspace.root)
    error = run_cli(
        "add",
        write_file(STABLE_TRIPLES),
        write_file("a\tp\tb\nbroken\n", "bad.tsv"),
        "-w",
        empty_workspace,
        status=2,
    )
    assert "bad.tsv, line 2" in error
    assert "No such file" in run_cli("add", "missing.tsv", "-w", empty_workspace, status=2)
    assert compute_file_checksums(empty_workspace.root) == checksums_before


def test_batches_before_first_release_form_one_snapshot(empty_workspace):
    for predicates in (("treats", "causes"), ("binds", "inhibits")):
        kgcover.add(
            empty_workspace,
            [triple for triple in INITIAL_TRIPLES if triple[1] in predicates],
        )
    kgcover.run(empty_workspace)
    status = kgcover.status(empty_workspace)
    assert status["promise_is_for"] == "triples missing at random"
    assert [row["guarantee"] for row in status["predicates"]] == ["own"] * 8


@pytest.mark.parametrize(
    ("triples", "message"),
    [
        ([], "too small: it has 0 triples"),
        (INITIAL_TRIPLES[:20], "too small: it has 20 triples"),
        ([(f"a{index}", "p", f"b{index}") for index in range(500)], "too sparse"),
    ],
)
def test_run_rejects_graph_that_cannot_be_split(empty_workspace, run_cli, triples, message):
    if triples:
        kgcover.add(empty_workspace, triples)
    checksums_before = compute_file_checksums(empty_workspace.root)
    assert message in run_cli("run", "-w", empty_workspace, status=2)
    assert compute_file_checksums(empty_workspace.root) == checksums_before


def test_status_reports_required_calibration_size(empty_workspace, run_cli):
    kgcover.add(
        empty_workspace,
        INITIAL_TRIPLES + [(f"e{index}", "has_code", f"code{index}") for index in range(200)],
    )
    update_settings(empty_workspace, {"calibrate.targets": {"treats": 0.99, "causes": 0.995}})
    kgcover.run(empty_workspace)
    rows = {row["predicate"]: row for row in kgcover.status(empty_workspace)["predicates"]}
    assert (rows["has_code"]["guarantee"], rows["has_code"]["calibration_facts"]) == ("borrowed", 0)
    assert (rows["treats"]["guarantee"], rows["treats"]["target"]) == ("own", 0.99)
    assert rows["causes"]["guarantee"] == "borrowed"
    assert "needs 199 triples" in run_cli("status", "-w", empty_workspace)


def test_each_triple_records_its_input_file(empty_workspace, write_file, run_cli):
    first_path = write_file("a\tp\tb\t2024-01-01\nb\tp\tc\t2024-01-03\n", "one.tsv")
    second_path = write_file("c\tp\td\t2024-01-01\nd\tp\te\t2024-01-02\n", 'two, "b".tsv')
    kgcover.add(empty_workspace, first_path, second_path, [("e", "p", "f", "2024-01-03")])
    kgcover.add(empty_workspace, [("f", "p", "g")])
    rows = empty_workspace.batches.list_batch_files()[0].read()
    assert dict(rows.select("head", "file").rows()) == {
        "a": first_path.name,
        "b": first_path.name,
        "c": second_path.name,
        "d": second_path.name,
        "e": "",
    }
    files_by_batch = [row["files"] for row in run_cli("batches", "-w", empty_workspace, "--json")]
    assert files_by_batch == [
        [first_path.name, second_path.name],
        [second_path.name],
        [first_path.name],
        [],
    ]
