import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from graphs import compute_file_checksums
from typer.main import get_command

from kgcover.benchmarks import demo
from kgcover.cli.command_groups import COMMAND_GROUPS
from kgcover.cli.main import app
from kgcover.workspace import scaffold

ROOT = Path(__file__).parents[2]


def test_demo_prints_each_step_in_order(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "init", lambda root: scaffold.init(root, versioned=False))
    text = run_cli("demo", tmp_path / "demo")
    expected_fragments = [
        "Trained: release",
        "The coverage guarantee holds",
        "The misses come from feed.tsv",
        "Held.",
        "Coverage of treats",
        "Recalibrated: release",
        "(virus, causes, ?)",
        "disease_or_syndrome",
        "Next:",
    ]
    assert re.search(".*".join(map(re.escape, expected_fragments)), text, re.DOTALL)
    assert run_cli("status", "--check", "-w", tmp_path / "demo").startswith(
        "The coverage guarantee holds"
    )


def test_interrupted_demo_is_replaced_only_if_the_user_added_nothing(
    run_cli, tmp_path, monkeypatch, write_file
):
    def interrupt(workspace):
        raise KeyboardInterrupt

    monkeypatch.setattr(demo, "init", lambda root: scaffold.init(root, versioned=False))
    monkeypatch.setattr(demo.operations, "run_loop", interrupt)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            demo.run_demo(tmp_path / "demo")
    run_cli("add", write_file([("new_virus", "isa", "virus")]), "-w", tmp_path / "demo")
    assert "triples that the demo did not add" in run_cli("demo", tmp_path / "demo", status=2)


def test_help_examples_parse(run_cli):
    commands = get_command(app).commands
    help_text = run_cli("--help")
    for group, examples_by_command in COMMAND_GROUPS.items():
        assert group in help_text
        for name, examples in examples_by_command.items():
            assert f"kgcover {name}" in run_cli(name, "--help")
            for example in examples:
                commands[name].make_context(name, example.split())


def test_init_and_demo_do_not_overwrite_a_workspace(run_cli, released_workspace):
    initial_checksums = compute_file_checksums(released_workspace.root)
    assert "already has" in run_cli("init", released_workspace.root, status=2)
    assert "not empty" in run_cli("demo", released_workspace.root, status=2)
    assert compute_file_checksums(released_workspace.root) == initial_checksums


def test_usage_errors_exit_with_status_2(run_cli, empty_workspace, tmp_path):
    assert "not a workspace" in run_cli("status", "-w", tmp_path, status=2)
    assert "no release yet" in run_cli(
        "ask", "--head", "a", "--predicate", "p", "-w", empty_workspace, status=2
    )
    assert "--head, --tail or both" in run_cli("ask", "--predicate", "p", status=2)
    assert run_cli("--workspace", empty_workspace, "--json", "status")["release"] is None


def test_add_and_revert_use_singular_and_plural_nouns(run_cli, empty_workspace, write_file):
    options = ("-w", empty_workspace)
    for batch in (1, 2):
        path = write_file([("virus", "causes", f"disease_{batch}")])
        assert "Would add 1 triple and" in run_cli("add", path, "--yes", "--dry-run", *options)
        expected_message = f"Added 1 triple and retracted 0 as batch {batch}."
        assert expected_message in run_cli("add", path, "--yes", *options)
    assert "Would revert batch 2: 1 active row." in run_cli("revert", 2, "--dry-run", *options)
    assert "Reverted batches 1, 2: 2 active rows." in run_cli("revert", 1, 2, *options)


def test_status_has_the_documented_keys(run_cli, released_workspace):
    status = run_cli("status", "-w", released_workspace, "--json")
    assert status["entities"] == 300
    expected_keys = {
        "predicate",
        "direction",
        "target",
        "guarantee",
        "calibration_facts",
        "coverage",
        "mean_size",
        "alarm",
    }
    assert all(expected_keys <= set(row) for row in status["predicates"])
    assert "0.85-0.94" in run_cli("status", "-w", released_workspace)


def test_wheel_includes_workspace_files_and_templates(tmp_path):
    build_command = [
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "--target",
        "wheel",
        "--directory",
        tmp_path,
    ]
    subprocess.run(build_command, cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    code = "import kgcover; kgcover.init('workspace', versioned=False); print(kgcover.__file__)"
    assert str(tmp_path) in subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, text=True
    )
    for name in ("dvc.yaml", "prefect.yaml", "configs/settings.yaml", "flows/jobs.py"):
        assert (tmp_path / "workspace" / name).read_bytes() == (ROOT / name).read_bytes()
    assert (tmp_path / "kgcover/reporting/templates/report.html").exists()


def test_invalid_query_file_suggests_no_option_that_ask_lacks(
    released_workspace, run_cli, write_file
):
    path = write_file("e1\ttreats\t?\ne2\ttreats\ne3\ttreats\t?\n")
    message = run_cli("ask", "--queries", path, "-w", released_workspace, status=2)
    assert "line 2" in message
    assert "--skip-bad" not in message
