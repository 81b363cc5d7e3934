"""Texts as weighted terms. A term is a word stem, or a character n-gram of a title."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import polars as pl
from scipy import sparse

from kgcover.common.arrays import IntArray, find_sorted_indices
from kgcover.common.records import stored_as
from kgcover.common.tensor_files import TensorRecord
from kgcover.models.text.entity_texts import has_text

# Chinese is written without spaces, so each Han character counts as a word.
WORD_PATTERN = r"\p{Han}|[\w&&[^_\p{Han}]]+"
MAX_WORDS = 64
STEM_LENGTH = 6
NGRAM_LENGTH = 4
# A word's weight decays with its position in the text, and is 0.5 at this position.
HALF_WEIGHT_POSITION = 8
TITLE_WEIGHT = 0.7


def tokenize_texts(texts: pl.Series) -> pl.DataFrame:
    """Return one row for each `word`, with its `entity`, its `weight` and its stem as `term`."""
    word = pl.col("word")
    word_lists = texts.str.normalize("NFKC").str.to_lowercase().str.extract_all(WORD_PATTERN)
    table = word_lists.list.head(MAX_WORDS).to_frame("word").with_row_index("entity")
    table = table.with_columns(position=pl.int_ranges(word.list.len()))
    return (
        table.filter(word.list.len() > 0)
        .explode("word", "position")
        .select(
            "entity",
            "word",
            term=word.str.replace("(...)s$", "${1}").str.head(STEM_LENGTH),
            weight=1 / (1 + pl.col("position") / HALF_WEIGHT_POSITION),
        )
    )


def _extract_ngrams(words: pl.DataFrame) -> pl.DataFrame:
    """Return one row for each character n-gram of `words`, with a leading space in its `term`."""
    delimited = words.with_columns(word="<" + pl.col("word").str.head(40) + ">")
    starts = pl.int_ranges((pl.col("word").str.len_chars().cast(int) - NGRAM_LENGTH + 1).clip(1))
    exploded = delimited.with_columns(start=starts).explode("start")
    return exploded.select(
        "entity", "weight", term=" " + pl.col("word").str.slice("start", NGRAM_LENGTH)
    )


def hash_term(term: str) -> int:
    """Return the key of `term`, which is its CRC-32."""
    return zlib.crc32(term.encode())


class TermMatrices(NamedTuple):
    """Sparse term weights [entities, keys] of each field. `keys` are the sorted term hashes."""

    keys: IntArray
    title: Any
    description: Any
    ngrams: Any

    @classmethod
    def from_texts(cls, texts: pl.DataFrame) -> Self:
        title_words = tokenize_texts(texts["title"])
        tables = title_words, tokenize_texts(texts["description"]), _extract_ngrams(title_words)
        terms = pl.concat(table["term"] for table in tables).unique()
        keys, columns = np.unique(np.fromiter(map(hash_term, terms), np.int64), return_inverse=True)

        def iter_matrices() -> Iterator[Any]:
            for table in tables:
                column = table["term"].replace_strict(terms, columns, return_dtype=pl.Int32)
                coordinates = table["entity"].cast(pl.Int32).to_numpy(), column.to_numpy()
                weights = table["weight"].cast(pl.Float32).to_numpy()
                yield sparse.csr_array((weights, coordinates), (texts.height, len(keys)))

        return cls(keys, *iter_matrices())

    @property
    def full_text(self) -> Any:
        """The weighted sum of title and description, with rows of unit length."""
        return normalize_sparse_rows(TITLE_WEIGHT * self.title + self.description)


def normalize_sparse_rows(matrix: Any) -> Any:
    """Return the sparse `matrix` with each nonzero row scaled to unit L2 norm."""
    norms = np.sqrt((matrix * matrix).sum(1))
    return sparse.diags_array(1 / (norms + np.float32(1e-9)), format="csr") @ matrix


@dataclass(frozen=True)
class DocumentFrequencies(TensorRecord):
    """How many of the `document_count` training texts contain each term.

    Terms that occur in only one text are not stored. Later texts do not change the counts.
    """

    keys: Annotated[IntArray, stored_as("keys")]
    counts: Annotated[IntArray, stored_as("counts")]
    document_count: Annotated[int, stored_as("texts")]

    @classmethod
    def from_terms(cls, terms: TermMatrices, texts: pl.DataFrame) -> Self:
        counts = (terms.title + terms.description + terms.ngrams).count_nonzero(0)
        return cls(terms.keys[counts > 1], counts[counts > 1], int(has_text(texts).sum()))

    def get_counts(self, keys: IntArray) -> IntArray:
        """Return the document frequency of each of `keys`, or 1 for a key that is not stored."""
        return np.append(self.counts, 1)[find_sorted_indices(keys, self.keys)]

    def apply_idf(self, terms: TermMatrices) -> TermMatrices:
        """Return `terms` weighted by inverse document frequency, with rows of unit length."""
        idf = np.log((self.document_count + 1) / self.get_counts(terms.keys)).astype(np.float32)
        idf_matrix = sparse.diags_array(idf, format="csr")
        return TermMatrices(
            terms.keys, *(normalize_sparse_rows(matrix @ idf_matrix) for matrix in terms[1:])
        )
