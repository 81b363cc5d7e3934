import shutil

import pytest
from graphs import make_synthetic_graph
from services import run_command

import kgcover
from kgcover.data.triple_log import TripleLog
from kgcover.workspace.scaffold import update_settings
from kgcover.workspace.tracking import defer_recording

GRAPH = make_synthetic_graph()
LOCAL_TRIPLES = GRAPH.stable_triples[:50]
UPSTREAM_TRIPLES = GRAPH.stable_triples[50:120]
MERGED_TRIPLE_COUNT = len(GRAPH.initial_triples + LOCAL_TRIPLES + UPSTREAM_TRIPLES)


def count_triples(workspace):
    return len(TripleLog.read(workspace.batches).build_snapshot().triples)


def create_clones(directory):
    """Create two clones and their remotes. The URLs are relative, so `directory` can be copied."""
    first = kgcover.init(directory / "first")
    update_settings(first, {"history.commit": True, "history.push": True})
    run_command(directory, "git", "clone", "--bare", "first", "origin")
    run_command(first.root, "dvc", "remote", "add", "--default", "store", "../store")
    run_command(first.root, "git", "commit", "--all", "--message", "Add a remote")
    run_command(first.root, "git", "remote", "add", "origin", "../origin")
    run_command(first.root, "git", "push", "--set-upstream", "origin", "HEAD")
    kgcover.add(first, GRAPH.initial_triples)
    run_command(directory, "git", "clone", "origin", "second")
    run_command(directory / "second", "git", "remote", "set-url", "origin", "../origin")
    run_command(directory / "second", "dvc", "pull", "data.dvc")


@pytest.fixture
def clones(build_once, tmp_path):
    """Two clones that share a git remote and a DVC remote."""
    directory = shutil.copytree(build_once("clones", create_clones), tmp_path / "clones")
    return kgcover.Workspace(directory / "first"), kgcover.Workspace(directory / "second")


def test_outdated_clone_rejects_writes_until_it_has_pulled(clones):
    first, second = clones
    kgcover.add(first, UPSTREAM_TRIPLES)
    with pytest.raises(kgcover.InputError, match="git pull"):
        kgcover.add(second, LOCAL_TRIPLES)
    run_command(second.root, "git", "pull")
    with pytest.raises(kgcover.InputError, match="dvc pull"):
        kgcover.add(second, LOCAL_TRIPLES)
    run_command(second.root, "dvc", "pull", "--allow-missing")
    assert kgcover.add(second, LOCAL_TRIPLES)["batches"] == [3]
    assert count_triples(second) == MERGED_TRIPLE_COUNT


def test_rejected_push_lists_commands_that_merge_both_batches(clones):
    first, second = clones
    # The first clone pushes between the second clone's upstream check and its push.
    with (
        pytest.raises(kgcover.KgcoverError, match="Nothing is lost") as error,
        defer_recording(second),
    ):
        kgcover.add(second, LOCAL_TRIPLES)
        kgcover.add(first, UPSTREAM_TRIPLES)
    run_command(second.root, "sh", "-ec", str(error.value).split("\n", 1)[1])
    assert count_triples(kgcover.Workspace(f"{second.root}-merged")) == MERGED_TRIPLE_COUNT
