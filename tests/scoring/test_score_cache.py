"""Cached calibration scores must equal recomputed ones."""

import shutil

import pytest
from graphs import make_synthetic_graph, make_text_graph, make_unseen_triples

import kgcover
from kgcover.scoring import score_cache
from kgcover.workspace.scaffold import update_settings


@pytest.fixture
def block_sizes(monkeypatch):
    """The size of each block that calibration scores. A block has at most 16 queries."""
    sizes = []
    score_block = score_cache._score_block

    def record_block_size(*arguments):
        sizes.append(len(arguments[-1]))
        return score_block(*arguments)

    monkeypatch.setattr(score_cache, "_score_block", record_block_size)
    monkeypatch.setattr(score_cache.Scorer, "block_size", 16)
    return sizes


@pytest.fixture
def cached_workspace(build_once, block_sizes, tmp_path):
    """A released workspace whose score cache holds the small blocks of `block_sizes`."""

    def build_workspace(root):
        workspace = kgcover.init(root, versioned=False)
        update_settings(workspace, {"train.epochs": 6, "train.dimension": 16})
        kgcover.add(workspace, make_synthetic_graph().initial_triples)
        kgcover.run(workspace)

    root = build_once("small_score_blocks", build_workspace)
    return kgcover.Workspace(shutil.copytree(root, tmp_path / "cached"))


def count_scored_queries(workspace, block_sizes):
    """Recalibrate with and without the cache, and return how many queries each run scored.

    Asserts that both runs produce the same release.
    """
    uncached_root = shutil.copytree(workspace.root, workspace.root.with_name("uncached"))
    uncached_workspace = kgcover.Workspace(uncached_root)
    shutil.rmtree(uncached_workspace.scratch_directory / "scores")
    counts = []
    for current_workspace in (workspace, uncached_workspace):
        block_sizes.clear()
        assert kgcover.recalibrate(current_workspace)["action"] == "recalibrated"
        counts.append(sum(block_sizes))
    assert workspace.releases.get_live().name == uncached_workspace.releases.get_live().name
    return counts


def test_new_triples_leave_earlier_blocks_cached(cached_workspace, block_sizes):
    kgcover.add(cached_workspace, make_unseen_triples()[:30])
    with_cache, without_cache = count_scored_queries(cached_workspace, block_sizes)
    assert with_cache < without_cache / 4


def test_retraction_invalidates_all_blocks(cached_workspace, block_sizes):
    kgcover.add(cached_workspace, make_unseen_triples()[:30])
    kgcover.add(cached_workspace, make_synthetic_graph().initial_triples[:1], retract=True)
    with_cache, without_cache = count_scored_queries(cached_workspace, block_sizes)
    assert with_cache == without_cache


def test_text_of_new_entity_leaves_earlier_blocks_cached(empty_workspace, block_sizes):
    triples, nodes = make_text_graph()
    kgcover.add(empty_workspace, triples[:-12])
    kgcover.add_names(empty_workspace, nodes[:-4])
    kgcover.run(empty_workspace)
    assert kgcover.load(empty_workspace).loaded_release.scorer.uses_text
    kgcover.add(empty_workspace, triples[-12::3])
    kgcover.add_names(empty_workspace, nodes[-4:])
    kgcover.add(empty_workspace, triples[-11::3])
    kgcover.recalibrate(empty_workspace)
    kgcover.add(empty_workspace, [*triples[-10::3], ("another", "kind", "k1")])
    with_cache, without_cache = count_scored_queries(empty_workspace, block_sizes)
    assert with_cache < without_cache


def test_corrupt_cache_file_is_ignored(cached_workspace, block_sizes):
    (path,) = (cached_workspace.scratch_directory / "scores").iterdir()
    path.write_bytes(path.read_bytes()[:-800] + bytes(800))
    kgcover.add(cached_workspace, make_unseen_triples()[:30])
    with_cache, without_cache = count_scored_queries(cached_workspace, block_sizes)
    assert with_cache == without_cache
