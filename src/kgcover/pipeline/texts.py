"""The intermediate files that pass entity texts between stages."""

from itertools import pairwise
from pathlib import Path

import polars as pl

from kgcover.common.files import write_parquet
from kgcover.common.tensor_files import has_tensors
from kgcover.data.triples import TripleSet
from kgcover.models.text.index import TextIndex
from kgcover.registry.manifest import ReleaseFile

# Texts are partitioned by when the entity appeared: by the training cut-off, in the holdout graph,
# or later. Each partition has its own file, so that the text of a new entity makes DVC rerun
# neither score fitting nor calibration.
TEXT_PARTITIONS = ("training", "holdout", "graph")
# This file contains no tensors if the score does not use text.
TEXT_MODEL_FILE = "text_model.safetensors"


def write_texts(directory: Path, texts: pl.DataFrame) -> None:
    """Write `texts`, which has one row per entity id, as one file per text partition."""
    entity_counts = [
        TripleSet.load(directory / f"{partition}.safetensors").entity_count
        for partition in TEXT_PARTITIONS[:-1]
    ]
    bounds = [0, *entity_counts, None]
    for partition, (start, end) in zip(TEXT_PARTITIONS, pairwise(bounds), strict=True):
        write_parquet(directory / f"{partition}_texts.parquet", texts[start:end].rechunk())


def read_texts(directory: Path, last_partition: str) -> pl.DataFrame:
    """Return the texts of all partitions up to and including `last_partition`."""
    partitions = TEXT_PARTITIONS[: TEXT_PARTITIONS.index(last_partition) + 1]
    return pl.concat(
        pl.read_parquet(directory / f"{partition}_texts.parquet", glob=False)
        for partition in partitions
    )


def build_text_index(directory: Path, last_partition: str) -> TextIndex | None:
    """Index the texts through `last_partition`, or return None if there is no text model."""
    if not has_tensors(directory / TEXT_MODEL_FILE):
        return None
    from kgcover.models.text.model import TextModel

    training = TripleSet.load(directory / ReleaseFile.TRAINING)
    return TextModel.load(directory / TEXT_MODEL_FILE).build_index(
        read_texts(directory, last_partition), training
    )
