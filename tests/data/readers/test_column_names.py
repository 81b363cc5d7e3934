import polars as pl
import pytest

from kgcover.data.readers.dispatch import read_triples
from kgcover.settings import ReadOptions

TRIPLES = [("wren", "eats", "moth"), ("owl", "eats", "wren")]


@pytest.mark.parametrize("as_file", [False, True])
def test_pykeen_label_columns_are_recognized_in_any_order(as_file, tmp_path):
    columns = ["head_label", "relation_label", "tail_label"]
    frame = pl.DataFrame(TRIPLES, columns, orient="row").select(columns[::-1])
    frame.write_csv(tmp_path / "triples.csv")
    contents = read_triples(tmp_path / "triples.csv" if as_file else frame, ReadOptions())
    assert contents.triples.select("head", "predicate", "tail").rows() == TRIPLES


def test_id_columns_take_precedence_over_label_columns():
    frame = pl.DataFrame(TRIPLES, ["head_id", "relation", "tail_id"], orient="row").with_columns(
        head_label=pl.lit("A bird"), tail_label=pl.lit("Its prey")
    )
    contents = read_triples(frame, ReadOptions())
    assert contents.triples.select("head", "predicate", "tail").rows() == TRIPLES
