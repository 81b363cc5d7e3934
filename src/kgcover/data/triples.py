"""Triples with their split roles: the output of the split stage and the input of later stages."""

import json
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Self

import numpy as np

from kgcover.common.arrays import (
    BoolArray,
    IntArray,
    compute_group_minimum,
    count_prior_occurrences,
)
from kgcover.common.files import write_parquet
from kgcover.common.records import get_stored_keys, stored_as
from kgcover.common.tensor_files import TensorRecord
from kgcover.data.batches import TRIPLE_COLUMNS
from kgcover.data.queries import INFINITE_TIME, LATEST_TIME, AnswerIndex, Queries
from kgcover.errors import CorruptFileError

# An entity with fewer triples than this has an unreliable embedding.
LOW_DEGREE_LIMIT = 10
# The stored keys that graph.parquet holds as columns, and those that it holds as metadata.
PARQUET_COLUMN_KEYS = ("time", "sees", "role", "hidden")
PARQUET_METADATA_KEYS = ("entities", "predicates", "newcomer_degree", "mirrors", "newcomers")


class Role(IntEnum):
    """The split that a triple belongs to. UNASSIGNED triples are in the graph but in no split."""

    TRAINING = 0
    VALIDATION = 1
    CALIBRATION = 2
    TEST = 3
    UNASSIGNED = 4
    RETRACTED = 5


@dataclass(frozen=True)
class TripleSet(TensorRecord):
    """Triples as ids, with parallel arrays of their roles and visibility.

    Attributes:
        triples: [n, 3] head, predicate and tail ids.
        time: [n] each triple's position in the graph's history, or 0 if it has none.
        visible_until: [n] the latest `time` that is visible to a query made from the triple.
        role: [n] Role values.
        is_masked: [n] whether the triple was held out at random, so that no feature may use it.
        inverse_predicates: [k, 2] pairs of predicate ids that are inverses of each other.
        is_cold_start: [entity_count] the entities that are too new for the ordinary thresholds.
        cold_start_degree: A number of triples that most cold-start entities have at least, or 0
            if real calibration triples represent these entities.
        change_points: [predicate_count] the first batch from which each predicate calibrates.
    """

    triples: Annotated[IntArray, stored_as("facts")]
    time: Annotated[IntArray, stored_as("time")]
    visible_until: Annotated[IntArray, stored_as("sees")]
    role: Annotated[IntArray, stored_as("role")]
    is_masked: Annotated[BoolArray, stored_as("hidden")]
    inverse_predicates: Annotated[IntArray, stored_as("mirrors")]
    entity_count: Annotated[int, stored_as("entities")]
    predicate_count: Annotated[int, stored_as("predicates")]
    is_cold_start: Annotated[BoolArray | None, stored_as("newcomers")] = None
    cold_start_degree: Annotated[int | None, stored_as("newcomer_degree")] = None
    change_points: Annotated[IntArray | None, stored_as("changed_at")] = None

    @classmethod
    def from_roles(
        cls, triples_by_role: dict[Role, IntArray], entity_count: int, predicate_count: int
    ) -> Self:
        """Build a triple set without history from a predefined split.

        All triples except the training triples are masked.
        """
        triples = np.concatenate(list(triples_by_role.values())).astype(np.int32)
        triple_counts = [len(role_triples) for role_triples in triples_by_role.values()]
        role = np.repeat(np.array(list(triples_by_role), np.int8), triple_counts)
        return cls(
            triples=triples,
            time=np.zeros(len(triples), np.int32),
            visible_until=np.full(len(triples), LATEST_TIME, np.int32),
            role=role,
            is_masked=role != Role.TRAINING,
            inverse_predicates=np.empty((0, 2), np.int32),
            entity_count=entity_count,
            predicate_count=predicate_count,
        )

    def save_parquet(self, path: Path) -> None:
        """Write the triple set to `path` as Parquet, without `change_points`.

        Every release stores its own graph, and Parquet is a tenth of the size of safetensors.
        """
        import polars as pl

        stored_keys = get_stored_keys(TripleSet)
        values = {key: getattr(self, name) for name, key in stored_keys.items()}
        columns = dict(zip(TRIPLE_COLUMNS, self.triples.T, strict=True))
        table = pl.DataFrame(columns | {key: values[key] for key in PARQUET_COLUMN_KEYS})
        metadata = {key: values[key] for key in PARQUET_METADATA_KEYS}
        metadata["mirrors"] = self.inverse_predicates.tolist()
        if self.is_cold_start is not None:
            metadata["newcomers"] = np.flatnonzero(self.is_cold_start).tolist()
        write_parquet(path, table, kgcover=json.dumps(metadata))

    @classmethod
    def from_parquet(cls, content: bytes) -> Self:
        """Load a triple set from the `content` of a file that `save_parquet` wrote."""
        import polars as pl

        table = pl.read_parquet(content)
        metadata = json.loads(pl.read_parquet_metadata(content)["kgcover"])
        actual_keys = {*table.columns, *metadata}
        expected_keys = {*TRIPLE_COLUMNS, *PARQUET_COLUMN_KEYS, *PARQUET_METADATA_KEYS}
        if actual_keys != expected_keys:
            raise CorruptFileError(
                f"graph.parquet has unknown or missing keys: {sorted(actual_keys ^ expected_keys)}."
            )
        metadata["mirrors"] = np.array(metadata["mirrors"], np.int32).reshape(-1, 2)
        if (cold_start_ids := metadata["newcomers"]) is not None:
            metadata["newcomers"] = np.bincount(cold_start_ids, minlength=metadata["entities"]) > 0
        metadata |= {key: table[key].to_numpy(writable=True) for key in PARQUET_COLUMN_KEYS}
        metadata["facts"] = table.select(TRIPLE_COLUMNS).to_numpy(order="c", writable=True)
        return cls(
            **{name: metadata[key] for name, key in get_stored_keys(cls).items() if key in metadata}
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        """Load a Parquet or safetensors file, according to the suffix of `path`."""
        if path.suffix == ".parquet":
            return cls.from_parquet(path.read_bytes())
        return super().load(path)

    def filter_rows(self, mask: BoolArray) -> Self:
        """Return a copy with only the triples where `mask` is true."""
        return replace(
            self,
            triples=self.triples[mask],
            time=self.time[mask],
            visible_until=self.visible_until[mask],
            role=self.role[mask],
            is_masked=self.is_masked[mask],
        )

    def get_triples(self, role: Role) -> IntArray:
        """Return the [n, 3] triples that have `role`."""
        return self.triples[self.role == role]

    def make_queries(self, role: Role) -> Queries:
        """Return the tail and head queries of the triples that have `role`."""
        return Queries.from_triples(self.get_triples(role), self.visible_until[self.role == role])

    def build_answer_index(self) -> AnswerIndex:
        """Index all triples that are not retracted, including masked ones."""
        is_active = self.role != Role.RETRACTED
        return AnswerIndex(self.triples[is_active], self.time[is_active])

    def has_low_degree_anchor(self, queries: Queries) -> BoolArray:
        """Return whether each query's anchor had under LOW_DEGREE_LIMIT triples at its time."""
        is_active = self.role != Role.RETRACTED
        order = np.argsort(self.time[is_active], kind="stable")
        entity_ids = self.triples[is_active][order, ::2].ravel()
        times = self.time[is_active][order].repeat(2)
        reaches_limit = count_prior_occurrences(entity_ids) == LOW_DEGREE_LIMIT - 1
        limit_times = compute_group_minimum(
            entity_ids[reaches_limit], times[reaches_limit], self.entity_count, INFINITE_TIME
        )
        return limit_times[queries.anchor_ids] > queries.time

    def get_trained_entity_mask(self) -> BoolArray:
        """Return an [entity_count] mask of the entities that occur in a training triple."""
        entity_ids = self.get_triples(Role.TRAINING)[:, ::2].ravel()
        return np.bincount(entity_ids, minlength=self.entity_count) > 0

    def get_trained_predicate_mask(self) -> BoolArray:
        """Return a [predicate_count] mask of the predicates that occur in a training triple."""
        predicate_ids = self.get_triples(Role.TRAINING)[:, 1]
        return np.bincount(predicate_ids, minlength=self.predicate_count) > 0
