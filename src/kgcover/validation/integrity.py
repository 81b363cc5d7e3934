"""Counts of invariant violations in the triples and their split."""

import numpy as np
import polars as pl

from kgcover.common.arrays import is_in
from kgcover.data.splitting.equivalence_classes import compute_equivalence_keys
from kgcover.data.triple_log import compute_triple_keys
from kgcover.data.triples import Role, TripleSet

OPTIONAL_SPLITS = ("tuning", "test")


def count_integrity_violations(
    training: TripleSet, holdout: TripleSet, context: TripleSet
) -> pl.DataFrame:
    """Return one row per split, with its size and its count of each type of violation.

    The violations are ids out of range (`missing_labels`), `duplicates`, held-out triples whose
    equivalence class the model was fitted on (`leaks`), and a required split that is `empty`.
    """
    triples_by_split = {
        "training": training.get_triples(Role.TRAINING),
        "tuning": training.get_triples(Role.VALIDATION),
        "calibration": holdout.get_triples(Role.CALIBRATION),
        "test": holdout.get_triples(Role.TEST),
        "graph": context.triples,
    }
    class_keys = {
        split_name: compute_equivalence_keys(triples, training.inverse_predicates)
        for split_name, triples in triples_by_split.items()
    }
    training_class_keys = compute_equivalence_keys(training.triples, training.inverse_predicates)
    forbidden_keys = {
        "tuning": class_keys["training"],
        "calibration": training_class_keys,
        "test": training_class_keys,
    }
    id_limits = (context.entity_count, context.predicate_count, context.entity_count)
    rows = []
    for split_name, triples in triples_by_split.items():
        keys = pl.Series(
            compute_triple_keys(triples, context.entity_count, context.predicate_count)
        )
        leak_count = 0
        if split_name in forbidden_keys:
            leak_count = int(is_in(class_keys[split_name], forbidden_keys[split_name]).sum())
        rows.append(
            {
                "split": split_name,
                "facts": len(triples),
                "missing_labels": int(np.count_nonzero((triples < 0) | (triples >= id_limits))),
                "duplicates": len(keys) - keys.n_unique(),
                "leaks": leak_count,
                "empty": int(len(triples) == 0 and split_name not in OPTIONAL_SPLITS),
            }
        )
    return pl.DataFrame(rows)
