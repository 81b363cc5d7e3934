"""Benchmark datasets with predefined train, valid and test splits."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from kgcover.common.arrays import IntArray
from kgcover.data.batches import TRIPLE_COLUMNS, merge_nodes
from kgcover.data.encoding import encode_triples
from kgcover.data.readers.dispatch import (
    KnownLabels,
    read_nodes,
    read_triples_strict,
    to_labelled_triples,
)
from kgcover.data.triples import Role, TripleSet
from kgcover.errors import InputError, format_suggestion
from kgcover.models.text.entity_texts import build_texts, join_node_metadata
from kgcover.settings import ReadOptions

ROLE_BY_SPLIT_NAME = {"train": Role.TRAINING, "valid": Role.VALIDATION, "test": Role.TEST}
NODE_FILE_PREFIXES = ("entity_names.", "entity_texts.", "nodes.")


@dataclass(frozen=True)
class BenchmarkDataset:
    """An id-encoded dataset whose vocabulary is that of its train split.

    Valid and test triples with an entity or predicate that is absent from train are dropped.

    Attributes:
        triples_by_role: The [n, 3] id array of each split.
        dropped_test_count: The number of test triples dropped.
        texts: The entity texts, one row per entity id.
    """

    name: str
    triples_by_role: dict[Role, IntArray]
    entity_count: int
    predicate_labels: list[str]
    dropped_test_count: int
    texts: pl.DataFrame

    def select_triples(self, *roles: Role) -> TripleSet:
        """Return the triples of `roles` as one `TripleSet`."""
        return TripleSet.from_roles(
            {role: self.triples_by_role[role] for role in roles},
            self.entity_count,
            len(self.predicate_labels),
        )

    @property
    def training_set(self) -> TripleSet:
        """The training and validation triples."""
        return self.select_triples(Role.TRAINING, Role.VALIDATION)


def _read_directory_splits(directory: Path) -> list[pl.DataFrame]:
    tables = []
    for split_name in ROLE_BY_SPLIT_NAME:
        matching_paths = [
            path
            for path in directory.iterdir()
            if path.name.lower().startswith((f"{split_name}.", f"{split_name}ation."))
        ]
        if len(matching_paths) != 1:
            raise InputError(
                f"{directory} must contain exactly one file named {split_name}.*, found "
                f"{len(matching_paths)}."
            )
        tables.append(read_triples_strict(matching_paths[0], ReadOptions()).select(TRIPLE_COLUMNS))
    return tables


def _read_pykeen_splits(name: str) -> list[pl.DataFrame]:
    from pykeen.datasets import dataset_resolver

    if dataset_resolver.normalize(name) not in dataset_resolver.lookup_dict:
        suggestion = format_suggestion(name, dataset_resolver.lookup_dict)
        raise InputError(f"{name!r} is neither a directory nor a PyKEEN dataset.{suggestion}")
    try:
        dataset = dataset_resolver.make(name)
        factories = dataset.training, dataset.validation, dataset.testing
    except Exception as error:
        raise InputError(
            f"PyKEEN could not fetch the dataset {name}: {error}. "
            "Pass a directory with its train, valid and test files instead."
        ) from error
    return [to_labelled_triples(factory) for factory in factories]


def read_splits(source: str) -> list[pl.DataFrame]:
    """Return the train, valid and test tables of `source`, a directory or a PyKEEN dataset name."""
    if Path(source).is_dir():
        return _read_directory_splits(Path(source))
    return _read_pykeen_splits(source)


def read_entity_texts(source: str, entity_labels: pl.Series) -> pl.DataFrame:
    """Return entity texts from the node files in `source` and from human-readable labels."""
    paths = sorted(
        path for path in Path(source).glob("*") if path.name.lower().startswith(NODE_FILE_PREFIXES)
    )
    tables = (read_nodes(path, ReadOptions(), KnownLabels(entity_labels)).nodes for path in paths)
    return build_texts(join_node_metadata(entity_labels, merge_nodes(*tables)))


def read_all_triples(source: str) -> list[tuple[str, str, str]]:
    """Return the distinct triples of `source`: all splits of a dataset, or a single file."""
    if Path(source).is_file():
        tables = [read_triples_strict(Path(source), ReadOptions())]
    else:
        tables = read_splits(source)
    return pl.concat(table.select(TRIPLE_COLUMNS) for table in tables).unique().rows()


def collect_labels(triples: pl.DataFrame) -> tuple[pl.Series, pl.Series]:
    """Return the sorted entity labels and predicate labels of `triples`."""
    entity_labels = pl.concat([triples["head"], triples["tail"]]).unique().sort()
    return entity_labels, triples["predicate"].unique().sort()


def load_dataset(source: str) -> BenchmarkDataset:
    """Read and id-encode `source`, a directory or a PyKEEN dataset name."""
    tables = read_splits(source)
    entity_labels, predicate_labels = collect_labels(tables[0])
    triples_by_role = {}
    dropped_test_count = 0
    for role, table in zip(ROLE_BY_SPLIT_NAME.values(), tables, strict=True):
        triples = encode_triples(table, entity_labels, predicate_labels)
        triples_by_role[role] = np.unique(triples[(triples >= 0).all(1)], axis=0)
        if not len(triples_by_role[role]):
            raise InputError(
                f"{source}: no {role.name.lower()} triple has entities and a predicate that all "
                "occur in the train split."
            )
        if role == Role.TEST:
            dropped_test_count = int((triples < 0).any(1).sum())
    return BenchmarkDataset(
        Path(source).resolve().name,
        triples_by_role,
        len(entity_labels),
        predicate_labels.to_list(),
        dropped_test_count,
        read_entity_texts(source, entity_labels),
    )
