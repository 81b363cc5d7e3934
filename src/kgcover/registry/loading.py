"""Loading a scorer from the files of a release or of a candidate."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from kgcover.common.arrays import IntArray
from kgcover.common.records import stored_as
from kgcover.common.tensor_files import TensorReader, TensorRecord
from kgcover.conformal.calibration_scores import CalibrationScores
from kgcover.data.entity_types import EntityTypes
from kgcover.data.triples import TripleSet
from kgcover.models.serialization import load_model
from kgcover.models.text.index import TextIndex
from kgcover.registry.manifest import SCORE_FILES, ReleaseFile
from kgcover.registry.store import Release
from kgcover.scoring import features
from kgcover.scoring.cold_start import ColdStartScores
from kgcover.scoring.features.mining import MinedRules
from kgcover.scoring.graph_layout import GraphLayout
from kgcover.scoring.reranker.network import Reranker
from kgcover.scoring.retrieval.ivf_index import IvfIndex
from kgcover.scoring.retrieval.retriever import Retriever
from kgcover.scoring.runtime import RerankerBundle
from kgcover.scoring.scorer import LazyGraph, Scorer
from kgcover.settings import ScoreSettings


@dataclass(frozen=True)
class ChangePoints(TensorRecord):
    """Each predicate's change point: the first batch that it calibrates on.

    Copied from the holdout, so that the calibrate stage does not depend on the holdout file.
    """

    change_points: Annotated[IntArray | None, stored_as("changed_at")] = None


def load_calibration(path: Path) -> tuple[CalibrationScores, ColdStartScores, ChangePoints]:
    """Read the three records of calibration.safetensors."""
    with TensorReader(path) as reader:
        return (
            reader.read(CalibrationScores),
            reader.read(ColdStartScores),
            reader.read(ChangePoints),
        )


def load_reranker_bundle(
    get_path: Callable[[str], Path], text_index: TextIndex | None = None
) -> RerankerBundle:
    """Load the reranker and the data for its features. `get_path` maps a file name to its path.

    `text_index` overrides the stored text index. A reranker without text features needs neither.
    """
    with TensorReader(get_path(ReleaseFile.RERANKER)) as reader:
        reranker = reader.read(Reranker)
        retriever = reader.read_optional(Retriever)
        ivf_index = reader.read_optional(IvfIndex)
    if reranker.feature_count > features.GRAPH_FEATURE_COUNT and not text_index:
        text_index = TextIndex.load(get_path(ReleaseFile.TEXT))
    return RerankerBundle(
        MinedRules.load(get_path(ReleaseFile.RULES)), reranker, text_index, retriever, ivf_index
    )


def load_scorer(
    get_path: Callable[[str], Path],
    settings: ScoreSettings,
    graph: TripleSet | LazyGraph | None = None,
    types_file: str = ReleaseFile.TYPES,
    text_index: TextIndex | None = None,
) -> Scorer:
    """Load a scorer. `get_path` maps a file name to its path.

    Pass `graph` and `types_file` to score against a graph other than the stored one.
    """
    reranker_bundle = None
    if settings.name == "graph":
        reranker_bundle = load_reranker_bundle(get_path, text_index)
    return Scorer(
        load_model(get_path(ReleaseFile.MODEL)),
        graph or TripleSet.load(get_path(ReleaseFile.GRAPH)),
        reranker_bundle,
        EntityTypes.load(get_path(types_file)),
    )


def load_release_scorer(release: Release) -> Scorer:
    """Load the scorer of `release`, verifying the checksums of the files that it reads.

    A large graph has a precomputed layout, so its triples are decoded only on first use.
    """
    paths = release.get_verified_paths(
        [*SCORE_FILES, ReleaseFile.TEXT, ReleaseFile.LAYOUT, ReleaseFile.GRAPH, ReleaseFile.TYPES]
    )
    layout_path = paths.get(ReleaseFile.LAYOUT)
    graph = None
    if layout_path and (layout := GraphLayout.load_if_stored(layout_path)):
        graph_bytes = paths[ReleaseFile.GRAPH].read_bytes()
        graph = LazyGraph(layout, partial(TripleSet.from_parquet, graph_bytes))
    return load_scorer(paths.__getitem__, release.manifest.settings.score, graph)
