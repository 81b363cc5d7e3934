"""Staging and removal of releases, also after a kill."""

import shutil
from fnmatch import fnmatch

import pytest

import kgcover
from kgcover.registry.store import LivePointer
from kgcover.workspace.dvc import IGNORE_PATTERNS


def test_finalized_release_that_never_became_live_is_replaced(released_workspace):
    store = released_workspace.releases
    # The state after a kill between `finalize_release` and the update of live.json.
    store.write_live_pointer(LivePointer(live=None, rollbacks={}))
    assert kgcover.run(released_workspace)["action"] == "trained"
    assert store.list_releases() == [store.require_live()]
    store.verify()


def test_removing_a_release_preserves_the_staging_directory(released_workspace):
    store = released_workspace.releases
    with store.create_staging_directory() as staging_directory:
        (staging_directory / "metrics.json").write_text("{}")
        store.remove_release(store.require_live())
        assert (staging_directory / "metrics.json").read_text() == "{}"
    assert [path.name for path in store.directory.iterdir()] == ["live.json"]


def test_interrupted_removal_leaves_only_a_directory_that_dvc_ignores(
    released_workspace, monkeypatch
):
    store = released_workspace.releases

    def interrupt_deletion(path, **options):
        if path.exists():
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", interrupt_deletion)
        store.remove_release(store.require_live())
    assert store.list_releases() == []
    (leftover_directory,) = (path for path in store.directory.iterdir() if path.is_dir())
    assert any(fnmatch(leftover_directory.name, pattern) for pattern in IGNORE_PATTERNS)
    with store.create_staging_directory():
        assert not leftover_directory.exists()
