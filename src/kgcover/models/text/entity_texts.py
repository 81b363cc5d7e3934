"""Build the text of each entity: a title and a description."""

from pathlib import Path

import polars as pl

from kgcover.data.batches import SYNONYM_SEPARATOR

# The start of a description is the most informative part, and a release stores no more of it.
MAX_CHARACTERS = 1000
MAX_SYNONYMS = 5
# An optional column of a table of texts, with the sentence encoder's vector of each text.
VECTOR_COLUMN = "vector"


def join_node_metadata(labels: pl.Series, nodes: pl.DataFrame) -> pl.DataFrame:
    """Return one row for each of `labels`, with its columns from `nodes`, or "" where missing."""
    table = labels.to_frame("label")
    table = table.join(nodes, left_on="label", right_on="id", how="left", maintain_order="left")
    return table.fill_null("").with_columns(pl.col("description").str.head(MAX_CHARACTERS))


def read_node_metadata(path: Path) -> pl.DataFrame:
    """Read a release's entity or predicate table.

    Before release format 4 it has only names and types, so the other columns are filled with "".
    """
    table = pl.read_parquet(path, glob=False)
    missing_columns = [name for name in ("description", "synonyms") if name not in table.columns]
    return table.with_columns(pl.lit("").alias(name) for name in missing_columns)


def label_to_words(label: pl.Expr) -> pl.Expr:
    """Convert `label` to words without its namespace, or to "" if it is an opaque identifier.

    >>> ids = ["Police (India)", "http://x.org/Left_Ventricle", "ex:heartValve", "/m/02_fj", "Q42"]
    >>> pl.select(label_to_words(pl.lit(pl.Series(ids)))).to_series().to_list()
    ['Police (India)', 'Left Ventricle', 'heart Valve', '', '']
    """
    local_name = label.str.replace(r"^(_:|urn:uuid:)\S*$|^\S*[/#:](\S*)$", "${2}")
    camel_case_boundary = r"\b(\p{L}?\p{Ll}+)(\p{Lu})"
    words = local_name.str.replace_all("_", " ").str.replace_all(camel_case_boundary, "${1} ${2}")
    is_opaque_id = local_name.str.contains(r"^[A-Z]+[_-]\d+$|^\d[a-z\d_]*$|^[[:xdigit:]-]{16,}$")
    has_word = words.str.contains(r"\b\p{L}{2,}\b")
    return pl.when(has_word & ~is_opaque_id).then(words).otherwise(pl.lit(""))


def build_texts(entity_table: pl.DataFrame) -> pl.DataFrame:
    """Return the columns `title` and `description` for a table from `join_node_metadata`.

    The title is the name, or else the label as words, followed by up to MAX_SYNONYMS synonyms.
    """
    name = pl.when(pl.col("name") == "").then(label_to_words(pl.col("label"))).otherwise("name")
    synonyms = pl.col("synonyms").str.split(SYNONYM_SEPARATOR).list.head(MAX_SYNONYMS)
    title = pl.concat_str(name, synonyms.list.join(", "), separator=", ").str.strip_chars(", ")
    return entity_table.select(title=title.str.head(MAX_CHARACTERS), description="description")


def has_text(texts: pl.DataFrame) -> pl.Series:
    """Return whether each row of `texts` has a title or a description."""
    return (texts["title"] != "") | (texts["description"] != "")
