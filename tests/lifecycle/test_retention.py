"""Compaction of small files, and retention of releases, reports and cached data."""

import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
from graphs import make_synthetic_graph, make_unseen_triples, write_triples
from services import run_command

import kgcover
from kgcover.common import numbered_files
from kgcover.data import encoding
from kgcover.data.triple_log import TripleLog
from kgcover.ingestion import inbox
from kgcover.workspace import dvc, tracking
from kgcover.workspace.scaffold import update_settings


def simulate_history(workspace, tmp_path):
    """Add and monitor nine files, the sixth with drift, then dated triples and retractions."""
    unseen_triples = make_unseen_triples()
    for hour in range(9):
        if hour == 5:
            triples = make_synthetic_graph().drift_triples
        else:
            triples = [*unseen_triples[hour * 10 :][:10], (f"new{9 - hour}", "treats", "e1")]
        path = write_triples(tmp_path / f"{hour}.tsv", triples)
        kgcover.add(workspace, path, source=f"s{hour % 2}")
        kgcover.add_names(workspace, [("e1", f"Name {hour}", "")])
        kgcover.monitor(workspace)
    kgcover.add(workspace, [(*unseen_triples[200 + day], f"2030-01-0{day}") for day in (1, 2)])
    kgcover.add(workspace, unseen_triples[:3], retract=True)
    return kgcover.monitor(workspace)


def test_compaction_preserves_data_and_results(released_workspace, tmp_path, monkeypatch):
    compacted = kgcover.Workspace(shutil.copytree(released_workspace.root, tmp_path / "compacted"))
    result = simulate_history(released_workspace, tmp_path)
    monkeypatch.setattr(numbered_files, "COMPACTION_FILE_COUNT", 4)
    assert simulate_history(compacted, tmp_path) == result
    assert result["verdict"]["blamed"] == ["5.tsv"] or result["alarms"] == ["treats"]
    for files in (
        compacted.batches.list_batch_files(),
        compacted.batches.list_node_files(),
        compacted.ledger.list_files(),
    ):
        assert len(files) < 4
    assert compacted.batches.summarize_batches() == released_workspace.batches.summarize_batches()
    assert compacted.batches.read_nodes().equals(released_workspace.batches.read_nodes())
    assert compacted.ledger.read_rows([]).equals(released_workspace.ledger.read_rows([]))
    assert compacted.ledger.read_alarms(200) == released_workspace.ledger.read_alarms(200) != []
    add_ranges = [compacted.batches.get_add_range(batch) for batch in (1, 11, 12, 13)]
    assert add_ranges == [range(1, 2), range(11, 13), range(11, 13), range(13, 14)]
    for workspace in (released_workspace, compacted):
        kgcover.revert(workspace, [7])
    assert kgcover.misses(compacted) == kgcover.misses(released_workspace)
    assert (
        kgcover.recalibrate(compacted)["release"]
        == kgcover.recalibrate(released_workspace)["release"]
    )


def test_kill_between_compaction_and_dvc_add_loses_no_triples(versioned_workspace, monkeypatch):
    monkeypatch.setattr(numbered_files, "COMPACTION_FILE_COUNT", 3)
    kgcover.add(versioned_workspace, make_unseen_triples()[:5])
    with monkeypatch.context() as patch:
        patch.setattr(tracking, "track_directories", lambda *_: None)
        for start in (5, 10):
            kgcover.add(versioned_workspace, make_unseen_triples()[start : start + 5])
    assert not (versioned_workspace.batches.directory / "facts-000002-000002.csv").exists()
    assert kgcover.add(versioned_workspace, make_unseen_triples()[:20])["added"] == 5


@pytest.mark.parametrize("invalidation", [None, "corruption", "revert"])
def test_cached_encoding_equals_uncached_encoding(empty_workspace, monkeypatch, invalidation):
    monkeypatch.setattr(encoding, "SMALL_FILE_BYTES", 1000)
    for triples in (
        make_synthetic_graph().initial_triples,
        [("a", "treats", "e1"), *make_unseen_triples()[:99]],
        [("b", "binds", "e1")],
    ):
        kgcover.add(empty_workspace, triples, confirm=True)
    with monkeypatch.context() as patch:
        patch.setattr(encoding, "MIN_CACHED_BYTES", 1000)
        TripleLog.read(empty_workspace.batches)
        (path,) = (empty_workspace.scratch_directory / "log").iterdir()
        if invalidation == "corruption":
            path.write_bytes(path.read_bytes()[:-9000] + bytes(9000))
        elif invalidation == "revert":
            empty_workspace.batches.revert([2])
        batches_read = []
        read_file = encoding.BatchFile.read

        def record_read(batch_file):
            batches_read.append(batch_file.first_batch)
            return read_file(batch_file)

        patch.setattr(encoding.BatchFile, "read", record_read)
        cached_log = TripleLog.read(empty_workspace.batches)
    assert batches_read == ([1, 2, 3] if invalidation else [3])
    uncached_log = TripleLog.read(empty_workspace.batches)
    assert np.array_equal(cached_log.triples, uncached_log.triples)
    assert cached_log.entity_labels.equals(uncached_log.entity_labels)
    assert (cached_log.vocabulary_sizes, cached_log.timestamps) == (
        uncached_log.vocabulary_sizes,
        uncached_log.timestamps,
    )


def test_retention_removes_only_old_refreshed_releases_and_reports(released_workspace):
    update_settings(released_workspace, {"keep.refreshed_releases": 1, "keep.reports": 2})
    for day in range(7):
        kgcover.add(released_workspace, make_unseen_triples()[day * 5 :][:5])
        assert kgcover.run(released_workspace)["action"] == "refreshed"
        if day == 0:
            kgcover.propose(released_workspace)
        elif day == 2:
            kgcover.retrain(released_workspace)
    numbers = [release.number for release in released_workspace.releases.list_releases()]
    # The first release, that of the proposals, the retrained one and its parent, and the live one
    # and its parent.
    assert numbers == [1, 2, 4, 5, 8, 9]
    *_, trained, parent, newest = released_workspace.releases.list_releases()
    assert newest.get_verified_path("model.safetensors").samefile(
        trained.get_verified_path("model.safetensors")
    )
    assert not newest.get_verified_path("graph.parquet").samefile(
        parent.get_verified_path("graph.parquet")
    )
    check_pages = list(released_workspace.reports_directory.glob("checks/*"))
    assert len(check_pages) == 2
    assert max(path.stat().st_size for path in check_pages) < 100_000
    assert len(list(released_workspace.reports_directory.glob("evidently/*/snapshots/*"))) == 2
    assert released_workspace.ledger.read_rows([]).height == 70
    assert kgcover.rollback(released_workspace)["release"] == parent.name
    with pytest.raises(kgcover.InputError, match="It was removed"):
        kgcover.rollback(released_workspace, "3")
    assert "nearest earlier" in kgcover.rollback(released_workspace)["notes"][0]


def test_dvc_cache_pruning_removes_only_replaced_unreferenced_files(versioned_workspace):
    root = versioned_workspace.root

    def list_cache_files(name):
        return [*root.glob(f".dvc/cache/files/md5/{name[:2]}/{name[2:]}")]

    def read_version(name):
        return dvc.parse_pointer_version((root / f"{name}.dvc").read_text())

    update_settings(versioned_workspace, {"keep.dvc_changes": 1})
    user_file_hashes = []
    for text in ("old", "new"):
        (root / "user.txt").write_text(text)
        run_command(root, "dvc", "add", "user.txt")
        user_file_hashes.append((root / "user.txt.dvc").read_text().split()[3])
    versions = [read_version("data")]
    for start in range(5):
        kgcover.add(versioned_workspace, [make_unseen_triples()[start]])
        versions.append(read_version("data"))
        if start == 1:
            run_command(root, "git", "add", "data.dvc")
            run_command(root, "git", "commit", "--message", "For the paper")
    # In order: referenced by the release, unreferenced, referenced by the user's commit,
    # unreferenced, and the two most recent.
    assert [len(list_cache_files(name)) for name in versions] == [1, 0, 1, 0, 1, 1]
    assert all(map(list_cache_files, user_file_hashes))
    shutil.rmtree(root / "data")
    run_command(root, "git", "checkout", "data.dvc")
    run_command(root, "dvc", "checkout", "data.dvc")
    assert versioned_workspace.batches.get_last_batch() == 3


def test_inbox_files_are_tracked_once_and_evaluated_in_one_check(versioned_workspace, monkeypatch):
    update_settings(versioned_workspace, {"schedule.settle_seconds": 0})
    for number in range(6):
        write_triples(
            versioned_workspace.root / f"inbox/{number}.tsv",
            make_unseen_triples()[number * 5 :][:5],
        )
    run_dvc = Mock(wraps=tracking.run_dvc)
    monkeypatch.setattr(tracking, "run_dvc", run_dvc)
    ingested_files = inbox.ingest_files(
        versioned_workspace, inbox.scan_inbox(versioned_workspace)[0]
    )
    assert [file.added for file in ingested_files] == [5] * 6
    assert run_dvc.call_count == 1
    dvc_status = run_command(versioned_workspace.root, "dvc", "status", "--json", "data.dvc")
    assert json.loads(dvc_status) == {}
    kgcover.monitor(versioned_workspace)
    assert len(versioned_workspace.ledger.list_files()) == 1
