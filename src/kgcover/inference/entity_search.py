"""Entity search by partial label, name or synonym, for autocompletion."""

import polars as pl
from rapidfuzz import fuzz, process

from kgcover.common.arrays import IntArray
from kgcover.data.batches import SYNONYM_SEPARATOR
from kgcover.inference.responses import EntityMatch
from kgcover.inference.vocabulary import normalize_name

# On the 0 to 100 scale of `rapidfuzz.fuzz.partial_ratio`.
MIN_FUZZY_MATCH_SCORE = 80


class EntitySearch:
    """Substring search over entity labels, names and synonyms, with a fuzzy fallback."""

    def __init__(self, entities: pl.DataFrame, degrees: IntArray) -> None:
        self.entities = entities.select(
            pl.col("label").alias("entity"), pl.col("name", "type", "description").replace("", None)
        )
        synonyms = pl.col("synonyms").str.split(SYNONYM_SEPARATOR)
        table = entities.select(
            spelling=pl.concat_list("label", "name", synonyms), degree=pl.Series(degrees)
        )
        table = table.with_row_index("id").explode("spelling").filter(pl.col("spelling") != "")
        spellings = pl.Series(
            "spelling", [normalize_name(spelling) for spelling in table["spelling"]], pl.String
        )
        self.spelling_table = table.with_columns(spellings)

    def _find_fuzzy_matches(self, normalized_text: str, top: int) -> pl.DataFrame:
        """Return up to `top` rows of `spelling_table` that nearly contain `normalized_text`."""
        min_length = len(normalized_text) - 1
        candidates = self.spelling_table.filter(pl.col("spelling").str.len_chars() >= min_length)
        matches = process.extract(
            normalized_text,
            candidates["spelling"].to_list(),
            scorer=fuzz.partial_ratio,
            limit=top,
            score_cutoff=MIN_FUZZY_MATCH_SCORE,
        )
        return candidates[[row for _, _, row in matches]] if matches else candidates.clear()

    def find_entities(self, text: str, top: int) -> list[EntityMatch]:
        """Return up to `top` entities that match `text`.

        Exact matches come first, then matches at the start of a word, then other substring matches;
        each group is sorted by descending degree. Fuzzy matching is used only if there are none.
        """
        normalized_text = normalize_name(text.encode(errors="replace").decode())
        if not normalized_text:
            return []
        spelling = pl.col("spelling")
        matches = self.spelling_table.filter(spelling.str.contains(normalized_text, literal=True))
        starts_word = (" " + spelling).str.contains(f" {normalized_text}", literal=True)
        sort_keys = [spelling != normalized_text, ~starts_word, -pl.col("degree")]
        matches = matches.sort(sort_keys, maintain_order=True)
        if matches.is_empty():
            matches = self._find_fuzzy_matches(normalized_text, top)
        entity_ids = matches["id"].unique(maintain_order=True).head(top)
        return self.entities[entity_ids].to_dicts()  # type: ignore[return-value]
