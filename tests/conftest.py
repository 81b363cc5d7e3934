"""Fixtures for all tests: workspaces, the CLI, a browser and the network guard."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
from filelock import FileLock
from graphs import make_synthetic_graph, write_triples
from hypothesis import settings
from playwright.sync_api import sync_playwright
from threadpoolctl import threadpool_limits

import kgcover
from kgcover.cli.main import main
from kgcover.workspace.processes import reduce_garbage_collection
from kgcover.workspace.scaffold import update_settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# Tests run two at a time, and their graphs are too small to gain from threads.
os.environ["OMP_NUM_THREADS"] = "1"
threadpool_limits(1)
reduce_garbage_collection()
# Setting overrides that shorten training.
QUICK_TRAINING_SETTINGS = {"train.epochs": 6, "train.dimension": 16}


@pytest.fixture(scope="session", autouse=True)
def network_guard_log(tmp_path_factory):
    """Install the network guard here and in Python subprocesses, and return the path of its log."""
    guard_directory = Path(__file__).with_name("guard")
    log_path = tmp_path_factory.mktemp("guard") / "log"
    log_path.touch()
    os.environ.update(PYTHONPATH=str(guard_directory), KGCOVER_GUARD_LOG=str(log_path))
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect"))
    os.environ.pop("PREFECT_API_URL", None)
    exec((guard_directory / "sitecustomize.py").read_text(), {})
    return log_path


@pytest.fixture(autouse=True)
def assert_no_external_connections(network_guard_log):
    yield
    attempts = network_guard_log.read_text()
    network_guard_log.write_text("")
    assert not attempts


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """`build_once(name, make)` returns a directory that `make(path)` creates once per session.

    All xdist workers share it, so a test must copy it before modifying it.
    """
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent

    def build_directory(name, make):
        directory = base_directory / name
        completion_marker = base_directory / f"{name}.done"
        with FileLock(base_directory / f"{name}.lock"):
            if not completion_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                make(directory)
                completion_marker.touch()
        return directory

    return build_directory


def build_released_workspace(root, versioned):
    workspace = kgcover.init(root, versioned)
    update_settings(workspace, QUICK_TRAINING_SETTINGS)
    kgcover.add(workspace, make_synthetic_graph().initial_triples)
    kgcover.run(workspace)


@pytest.fixture
def empty_workspace(tmp_path):
    workspace = kgcover.init(tmp_path / "empty", versioned=False)
    update_settings(workspace, QUICK_TRAINING_SETTINGS)
    return workspace


@pytest.fixture
def released_workspace(build_once, tmp_path):
    """A workspace with a first release, whose stages run in this process."""
    template = build_once("plain", partial(build_released_workspace, versioned=False))
    return kgcover.Workspace(shutil.copytree(template, tmp_path / "live"))


@pytest.fixture
def versioned_workspace(build_once, tmp_path):
    """A workspace with a first release, under git and DVC."""
    template = build_once("dvc", partial(build_released_workspace, versioned=True))
    return kgcover.Workspace(shutil.copytree(template, tmp_path / "versioned"))


@pytest.fixture
def write_file(tmp_path):
    """Write a list of triples, text or bytes to a temporary file, and return its path."""

    def write_content(content, name="facts.tsv"):
        path = tmp_path / name
        if isinstance(content, list):
            return write_triples(path, content)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


@pytest.fixture
def run_cli(capsys):
    """Run a command in this process, and assert its exit `status`.

    The result is stderr if `status` is nonzero. Otherwise it is stdout, parsed if there is --json.
    """

    def run_command(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([os.fspath(a) if isinstance(a, os.PathLike) else str(a) for a in arguments])
        stdout, stderr = capsys.readouterr()
        assert (exit_info.value.code or 0) == status, stderr
        if status:
            return stderr
        if "--json" not in arguments:
            return stdout
        values = [json.loads(line) for line in stdout.splitlines()]
        is_json_lines = "--queries" in arguments and "--output" not in arguments
        return values if is_json_lines else values[0]

    return run_command


@pytest.fixture
def page():
    """A Chromium page. A request to another host is aborted, and fails the test."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    external_urls = []

    def handle_route(route):
        if route.request.url.startswith(("file:", "data:", "http://127.0.0.1")):
            route.continue_()
        else:
            external_urls.append(route.request.url)
            route.abort()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        browser_page = browser.new_page()
        browser_page.route("**/*", handle_route)
        yield browser_page
        browser.close()
    assert external_urls == []
