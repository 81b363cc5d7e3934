"""Entity types, and the answer types that each directed relation allows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np

from kgcover.common.arrays import BoolArray, IntArray
from kgcover.common.records import stored_as
from kgcover.common.tensor_files import TensorRecord
from kgcover.data.queries import DIRECTIONS, Queries
from kgcover.errors import InputError, format_suggestion
from kgcover.settings import AllowedTypes


@dataclass(frozen=True)
class EntityTypes(TensorRecord):
    """Type constraints on candidate answers.

    Attributes:
        type_ids: [entity_count] the id of each entity's combination of types; 0 means untyped.
        is_allowed: [relation_count, type_count] whether a directed relation allows answers with
            a type id. Type id 0 is always allowed.
    """

    type_ids: Annotated[IntArray, stored_as("kind")]
    is_allowed: Annotated[BoolArray, stored_as("allowed")]

    @classmethod
    def create_untyped(cls, entity_count: int, relation_count: int) -> Self:
        """Return constraints under which every entity is untyped, and therefore allowed."""
        return cls(np.zeros(entity_count, np.int32), np.ones((relation_count, 1), bool))

    @classmethod
    def infer(
        cls,
        type_labels: Sequence[str],
        predicate_labels: Sequence[str],
        training_triples: IntArray,
        overrides: dict[str, AllowedTypes],
    ) -> Self:
        """Allow for each directed relation the types of its answers in `training_triples`.

        `type_labels` has one string for each entity, with multiple types separated by "|".
        `overrides` (the score.types setting) replaces the inferred types, by predicate label.
        """
        names_by_label = {label: tuple(sorted(label.split("|"))) for label in {"", *type_labels}}
        ids_by_names = {
            type_names: index
            for index, type_names in enumerate(sorted(set(names_by_label.values())))
        }
        type_ids = np.array(
            [ids_by_names[names_by_label[label]] for label in type_labels], np.int32
        )
        queries = Queries.from_triples(training_triples)
        is_allowed = np.zeros((2 * len(predicate_labels), len(ids_by_names)), bool)
        is_allowed[queries.relation_ids, type_ids[queries.answer_ids]] = True
        # A relation without a typed training answer allows all types.
        is_allowed[~is_allowed[:, 1:].any(1)] = True
        known_names = {name for type_names in ids_by_names for name in type_names}
        for predicate, override in overrides.items():
            if predicate not in predicate_labels:
                suggestion = format_suggestion(predicate, predicate_labels)
                raise InputError(
                    f"score.types: the graph has no predicate {predicate!r}.{suggestion}"
                )
            for direction_index, direction in enumerate(DIRECTIONS):
                if (requested := getattr(override, direction)) is None:
                    continue
                if unknown_names := set(requested) - known_names:
                    name = min(unknown_names)
                    suggestion = format_suggestion(name, known_names)
                    raise InputError(f"score.types: no entity has type {name!r}.{suggestion}")
                relation_id = 2 * predicate_labels.index(predicate) + direction_index
                is_allowed[relation_id] = [
                    not set(requested).isdisjoint(type_names) for type_names in ids_by_names
                ]
        is_allowed[:, 0] = True
        return cls(type_ids, is_allowed)
