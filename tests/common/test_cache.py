from pathlib import Path

import pytest

from kgcover.common.cache import DiskCache


@pytest.fixture
def cache(tmp_path):
    cache = DiskCache(tmp_path / "cache")
    cache.store("a-1.0", lambda path: path.write_text("first"))
    cache.store("b", lambda path: path.write_text("second"))
    return cache


def test_an_entry_is_found_by_its_exact_key(cache):
    assert cache.list_keys() == ["a-1.0", "b"]
    assert cache.load("a-1.0", Path.read_text) == "first"
    assert [cache.load(key, Path.read_text) for key in ("a", "a-1x0", "...0")] == [None] * 3


def test_replace_all_evicts_the_other_entries(cache):
    cache.replace_all("c", lambda path: path.write_text("third"))
    assert cache.list_keys() == ["c"]


def test_a_corrupt_entry_is_a_miss(cache):
    (path,) = cache.directory.glob("b-*")
    path.write_text("changed")
    assert cache.load("b", Path.read_text) is None


def test_a_failed_write_is_a_miss_and_leaves_no_file(cache):
    def write_partially(path):
        path.write_text("thi")
        raise OSError("No space left on device")

    cache.store("c", write_partially)
    assert cache.load("c", Path.read_text) is None
    assert len(list(cache.directory.iterdir())) == 2
