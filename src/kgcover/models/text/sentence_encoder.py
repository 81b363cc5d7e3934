"""Sentence-encoder vectors of entity texts, cached so that each text is encoded once."""

import logging
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from kgcover.common.arrays import FloatArray
from kgcover.common.cache import DiskCache
from kgcover.common.files import compute_checksum, compute_fingerprint, write_parquet
from kgcover.common.progress import track_progress
from kgcover.errors import InputError, KgcoverError
from kgcover.models.text.entity_texts import VECTOR_COLUMN, has_text

logger = logging.getLogger(__name__)

MAX_TOKENS = 128
# An interrupted run loses the vectors of at most this many texts.
TEXTS_PER_FILE = 4096
PROBE_COUNT = 8
NO_ENCODER_HINT = "To run without a sentence encoder, set score.text to words."


def resolve_encoder_directory(encoder: str, root: Path) -> Path | None:
    """Return the directory of `encoder`, relative to `root`, or None if it is a model name.

    Raises:
        InputError: If `encoder` is written as a path, but is not a directory.
    """
    directory = root / Path(encoder).expanduser()
    if not directory.is_dir() and encoder.startswith((".", "/", "~")):
        raise InputError(
            f"score.text: the encoder directory {directory} does not exist. {NO_ENCODER_HINT}"
        )
    return directory if directory.is_dir() else None


def _fingerprint_encoder(encoder: str, root: Path) -> str:
    """Return a cache key from the checksums of a local encoder's weights, or else from its name."""
    directory = resolve_encoder_directory(encoder, root)
    weight_paths = list(directory.rglob("*.safetensors")) if directory else []
    weight_checksums = sorted(map(compute_checksum, weight_paths))
    return compute_fingerprint(weight_checksums or encoder)[:16]


def _load_encoder(encoder_name: str, root: Path) -> Any:
    """Load the encoder from a directory, else from the local cache, else from Hugging Face."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        raise InputError(
            f"score.text: the encoder {encoder_name} requires kgcover's `text` extra. "
            f"In kgcover's source directory, run `pip install '.[text]'`. {NO_ENCODER_HINT}"
        ) from None
    source = str(resolve_encoder_directory(encoder_name, root) or encoder_name)
    # The other weight formats are pickles, which can execute code when loaded.
    options: Any = {"model_kwargs": {"use_safetensors": True}}
    with suppress(Exception):
        return SentenceTransformer(source, local_files_only=True, **options)
    try:
        return SentenceTransformer(source, **options)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise KgcoverError(
            f"score.text: the encoder {encoder_name} cannot be loaded: {cause}\n"
            "It must be a model for sentence-transformers, with safetensors weights. "
            f"With no network, run `hf download {encoder_name} --local-dir encoder` on another "
            "machine, copy that directory into the workspace, and set score.text to ./encoder. "
            f"{NO_ENCODER_HINT}"
        ) from None


def _encode_sentences(encoder: Any, sentences: pl.Series) -> FloatArray:
    """Return normalized float16 vectors [sentences, dim]."""
    encoder.max_seq_length = min(encoder.max_seq_length or MAX_TOKENS, MAX_TOKENS)
    vectors = encoder.encode(
        sentences.to_list(), show_progress_bar=False, normalize_embeddings=True
    )
    return vectors.astype(np.float16)


def _load_cached_tables(cache: DiskCache) -> list[pl.DataFrame]:
    tables = (cache.load(key, partial(pl.read_parquet, glob=False)) for key in cache.list_keys())
    return [table for table in tables if table is not None]


def _has_encoder_changed(encoder: Any, cached: pl.DataFrame) -> bool:
    """Return whether `encoder` fails to reproduce the first PROBE_COUNT vectors of `cached`.

    New weights under the same name would give vectors that are incompatible with the cached ones.
    """
    cached_vectors = cached[VECTOR_COLUMN].head(PROBE_COUNT).to_numpy()
    current_vectors = _encode_sentences(encoder, cached["sentence"].head(PROBE_COUNT))
    if current_vectors.shape != cached_vectors.shape:
        return True
    return not np.allclose(current_vectors, cached_vectors, atol=0.005)


def _load_or_encode(
    sentences: pl.Series, encoder_name: str, root: Path, cache: DiskCache
) -> pl.DataFrame:
    """Return a table with the columns `sentence` and `vector` that includes all `sentences`.

    Only uncached sentences are encoded. If the encoder has changed, `cache` is cleared.
    """
    tables = _load_cached_tables(cache)
    uncached = sentences.unique()
    for table in tables:
        uncached = uncached.filter(~uncached.is_in(table["sentence"].implode()))
    if uncached.is_empty():
        return pl.concat(tables)
    encoder = _load_encoder(encoder_name, root)
    if tables and _has_encoder_changed(encoder, tables[0]):
        cache.clear()
        tables = []
        uncached = sentences.unique()
    logger.info(f"Encoding {len(uncached):,} texts with {encoder_name}.")
    # Sort by length, to minimize the padding within a batch.
    ordered = uncached.to_frame().select(pl.first().sort_by(pl.first().str.len_bytes(), pl.first()))
    with track_progress("Encoding", len(uncached)) as advance:
        for chunk in ordered.iter_slices(TEXTS_PER_FILE):
            vectors = _encode_sentences(encoder, chunk["sentence"])
            table = chunk.with_columns(pl.Series(VECTOR_COLUMN, vectors))
            cache.store(compute_fingerprint(chunk.rows())[:16], partial(write_parquet, table=table))
            tables.append(table)
            advance(chunk.height)
    return pl.concat(tables)


def encode_texts(
    texts: pl.DataFrame, encoder: str | None, root: Path, cache_directory: Path
) -> pl.DataFrame:
    """Return `texts` with a VECTOR_COLUMN, or unchanged if there is no `encoder` or no text.

    If `encoder` is a directory, it is relative to `root`.
    """
    if not (encoder and has_text(texts).any()):
        return texts
    sentence = pl.concat_str("title", "description", separator=": ").str.strip_chars(": ")
    table = texts.with_columns(sentence=sentence)
    cache = DiskCache(cache_directory / _fingerprint_encoder(encoder, root))
    vectors = _load_or_encode(table["sentence"], encoder, root, cache)
    vectors = vectors.unique("sentence", keep="first")
    return table.join(vectors, "sentence", "left", maintain_order="left").drop("sentence")
