"""Run the manual's `sh` and `python` examples in order, as a reader would."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from graphs import write_triples

from kgcover.benchmarks.demo import make_demo_batches, read_umls_triples
from kgcover.common.files import read_yaml
from kgcover.settings import Settings
from kgcover.workspace import scaffold

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def read_code_blocks(language, *pages):
    pattern = rf"(?s)```{language}\n(.*?)```"
    return [block for page in pages for block in re.findall(pattern, (ROOT / page).read_text())]


FIRST_RELEASE_SCRIPT = read_code_blocks("sh", "docs/your-graph.md")[0]


@pytest.fixture
def run_script(monkeypatch, run_cli):
    """Run the `cd` and `kgcover` lines of a script. Other tests cover DVC."""
    init = scaffold.init
    monkeypatch.setattr(scaffold, "init", lambda directory, *_, **__: init(directory, False))

    def run(script):
        for program, *arguments in map(shlex.split, script.splitlines()):
            if program == "cd":
                monkeypatch.chdir(*arguments)
            elif program == "kgcover":
                assert run_cli(*arguments)

    return run


@pytest.fixture
def first_release(build_once, run_script, tmp_path, monkeypatch):
    """Change to the workspace that FIRST_RELEASE_SCRIPT leaves, beside the example files."""

    def build(directory):
        directory.mkdir()
        triples = read_umls_triples().sample(fraction=1, shuffle=True, seed=0).rows()
        write_triples(directory / "triples.tsv", triples[400:])
        write_triples(directory / "more.tsv", triples[:200])
        write_triples(directory / "later.tsv", triples[200:400])
        write_triples(directory / "nodes.tsv", [("virus", "Virus")])
        write_triples(directory / "queries.tsv", [("virus", "affects", "?")])
        monkeypatch.chdir(directory)
        run_script(FIRST_RELEASE_SCRIPT)

    directory = shutil.copytree(build_once("manual", build), tmp_path / "manual")
    monkeypatch.chdir(directory / "mygraph")


@pytest.mark.parametrize("pages", ["README.md", "docs/your-graph.md docs/answers.md"])
def test_getting_started_examples_run(first_release, run_script, pages):
    script = "".join(read_code_blocks("sh", *pages.split()))
    assert script.startswith(FIRST_RELEASE_SCRIPT)
    run_script(script.removeprefix(FIRST_RELEASE_SCRIPT))
    assert Path("releases/live.json").exists()


def normalize_output(text):
    """Mask the numbers, and the directions that barely pass a limit. Both depend on the machine."""
    text = re.sub("(head and tail|head|tail) queries", "queries", text)
    return [re.sub(r"[\da-f-]{15}|\d[\d,.]*\d|\d", "0", line).split() for line in text.splitlines()]


def test_tutorial_shows_the_sentences_that_commands_print(
    run_script, run_cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name, triples in make_demo_batches().items():
        triples.write_csv(f"{name}.tsv", separator="\t")
    transcript = "".join(read_code_blocks("console", "docs/tutorial.md"))
    assert read_code_blocks("console", "README.md")[0] in transcript
    for command, shown_output in re.findall(r"(?m)^\$ (.*)\n((?:[^$\n].*\n|\n)*)", transcript):
        if not shown_output:
            run_script(command)
            continue
        printed_lines = normalize_output(run_cli(*shlex.split(command)[1:]))
        sentences = [
            line for line in normalize_output(shown_output) if line and line[-1][-1] == "."
        ]
        assert [line for line in sentences if line not in printed_lines] == [], command


def test_task_operation_and_python_examples_run(first_release, run_script):
    run_script("".join(read_code_blocks("sh", "docs/tasks.md", "docs/operations.md")) + "cd ..")
    namespace = {}
    exec("".join(read_code_blocks("python", "docs/python.md")), namespace)
    assert namespace["outcome"]["action"] != "none"
    assert Path("adopted/releases/live.json").exists()


def test_settings_examples_are_valid(write_file):
    for text in read_code_blocks("yaml", "docs/settings.md", "docs/operations.md"):
        assert Settings.from_values(read_yaml(write_file(text)), "") != Settings()


def test_links_and_anchors_exist():
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        for link, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (link or page.name)
            assert target.exists(), (page, link)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                slugs = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
                assert anchor in slugs, (page, link, anchor)


def test_expectations_example_rejects_and_warns(empty_workspace, run_cli, write_file):
    empty_workspace.expectations_path.write_text(*read_code_blocks("yml", "docs/tasks.md"))
    invalid_file = write_file([("A", "b", "c")])
    assert "Heads are" in run_cli("add", invalid_file, "-w", empty_workspace, status=2)
    long_file = write_file(read_umls_triples().rows()[::9])
    assert "not met" in run_cli("add", long_file, "-w", empty_workspace)
