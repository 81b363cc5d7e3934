"""The split stage: computes the inputs of later stages from the data directory and cut-offs."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from kgcover.common.files import write_json, write_parquet
from kgcover.data.entity_types import EntityTypes
from kgcover.data.review_decisions import REVIEW_EXCLUDED, read_decisions
from kgcover.data.splitting.cold_start import mark_cold_start_entities
from kgcover.data.splitting.cutoffs import Cutoffs
from kgcover.data.splitting.splitter import Splitter
from kgcover.data.triple_log import TripleLog
from kgcover.data.triples import Role, TripleSet
from kgcover.models.text.entity_texts import join_node_metadata
from kgcover.registry.manifest import ReleaseFile, SplitCounts
from kgcover.scoring.graph_layout import GraphLayout
from kgcover.settings import Settings
from kgcover.workspace.paths import Workspace


@dataclass(frozen=True)
class DataSplit:
    """The triple sets, entity types and labels that the split stage produces.

    Attributes:
        training: The graph at the training cut-off, with its training and validation triples.
        holdout: The graph used for calibration, with its calibration and test triples.
        graph: The graph that the release answers queries against.
    """

    training: TripleSet
    holdout: TripleSet
    graph: TripleSet
    holdout_types: EntityTypes
    graph_types: EntityTypes
    entity_table: pl.DataFrame
    predicate_table: pl.DataFrame
    counts: SplitCounts

    @property
    def trained_predicates(self) -> list[str]:
        """The labels of the predicates that the model is trained on, in id order."""
        return self.predicate_table["label"][: self.training.predicate_count].to_list()

    def save(self, directory: Path) -> None:
        """Write the split's files to `directory`."""
        self.training.save(directory / ReleaseFile.TRAINING)
        self.holdout.save(directory / "holdout.safetensors")
        self.holdout_types.save(directory / "holdout_types.safetensors")
        self.graph_types.save(directory / ReleaseFile.TYPES)
        self.graph.save_parquet(directory / ReleaseFile.GRAPH)
        GraphLayout.build_and_save(self.graph, directory / ReleaseFile.LAYOUT)
        write_parquet(directory / ReleaseFile.ENTITIES, self.entity_table)
        write_parquet(directory / ReleaseFile.PREDICATES, self.predicate_table)
        write_json(directory / "trained_predicates.json", self.trained_predicates)
        write_json(directory / ReleaseFile.SPLIT_COUNTS, self.counts)


def create_splitter(
    workspace: Workspace, log: TripleLog, settings: Settings, cutoffs: Cutoffs
) -> Splitter:
    """Create a Splitter from `log`, the parent's training triples and the review exclusions.

    DVC need not track the parent release's files: a release is immutable and its name contains
    its checksum, so the name in `cutoffs` identifies them exactly.
    """
    parent_training = None
    if cutoffs.training.parent:
        parent = workspace.releases.get_by_name(cutoffs.training.parent)
        parent_training = TripleSet.load(parent.get_verified_path(ReleaseFile.TRAINING))
    review_excluded = log.encode(
        read_decisions(workspace.batches.directory).filter(verdict=REVIEW_EXCLUDED)
    )
    return Splitter(
        log,
        cutoffs,
        settings.split,
        parent_training,
        review_excluded[(review_excluded >= 0).all(1)],
    )


def _compute_split_counts(splitter: Splitter, holdout: TripleSet, graph: TripleSet) -> SplitCounts:
    active_triples = graph.triples[graph.role != Role.RETRACTED]
    graph_at_training = splitter.get_equivalence_classes(splitter.last_training_batch).graph
    return SplitCounts(
        triple_count=len(active_triples),
        entity_count=int(np.count_nonzero(np.bincount(active_triples[:, ::2].ravel()))),
        triple_count_at_training=int(np.count_nonzero(~graph_at_training.is_retracted)),
        training_count=len(holdout.get_triples(Role.TRAINING)),
        validation_count=len(holdout.get_triples(Role.VALIDATION)),
        calibration_count=len(holdout.get_triples(Role.CALIBRATION)),
        test_count=len(holdout.get_triples(Role.TEST)),
        random_holdout_count=int(
            np.count_nonzero(holdout.is_masked & (holdout.role == Role.CALIBRATION))
        ),
        unseen_fraction=splitter.compute_unknown_fraction(),
        inverse_predicate_count=len(np.unique(splitter.training.inverse_predicates)),
    )


def make_split(splitter: Splitter, node_table: pl.DataFrame, settings: Settings) -> DataSplit:
    """Compute the split. `node_table` holds the names, types and texts that users have added."""

    def infer_types(triple_set: TripleSet) -> EntityTypes:
        entity_types = entity_table["type"][: triple_set.entity_count].to_list()
        predicate_labels = predicate_table["label"][: triple_set.predicate_count].to_list()
        return EntityTypes.infer(
            entity_types,
            predicate_labels,
            training.get_triples(Role.TRAINING),
            settings.score.types,
        )

    training = splitter.training
    holdout = splitter.build_holdout()
    graph = splitter.build_context()
    holdout, graph = mark_cold_start_entities(holdout, graph)
    entity_table = join_node_metadata(splitter.log.entity_labels[: graph.entity_count], node_table)
    predicate_table = join_node_metadata(
        splitter.log.predicate_labels[: graph.predicate_count], node_table
    )
    return DataSplit(
        training=training,
        holdout=holdout,
        graph=graph,
        holdout_types=infer_types(holdout),
        graph_types=infer_types(graph),
        entity_table=entity_table,
        predicate_table=predicate_table,
        counts=_compute_split_counts(splitter, holdout, graph),
    )
