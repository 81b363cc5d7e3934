"""Resolving a label, name, synonym or misspelled name to an entity id or a predicate id."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from textwrap import shorten
from typing import Literal

from rapidfuzz import process
from rapidfuzz.distance import OSA

from kgcover.data.batches import SYNONYM_SEPARATOR
from kgcover.errors import InputError, format_suggestion
from kgcover.models.text.entity_texts import read_node_metadata

MIN_TYPO_WORD_LENGTH = 6
ACCENT_PATTERN = re.compile(r"[\u0300-\u036f]")
WORD_SEPARATOR_PATTERN = re.compile(r"[\s_]+|(?<=\w)[-\u2010-\u2015](?=\w)")
MAX_LISTED_MATCHES = 10
MAX_LINEAR_LOOKUPS = 4
MAX_LABELS_FOR_BULK_SUGGESTIONS = 5000
# Maps a normalized name, synonym or label to the ids that have it.
NameIndex = dict[str, list[int]]


def normalize_name(name: str) -> str:
    """Return `name` case-folded, without accents, and with one space between words.

    Punctuation that may be significant is preserved.

    >>> normalize_name(" Sjögren_Larsson-Syndrome"), normalize_name("CD4-"), normalize_name("C++")
    ('sjogren larsson syndrome', 'cd4-', 'c++')
    """
    unaccented = ACCENT_PATTERN.sub("", unicodedata.normalize("NFKD", name.casefold()))
    return WORD_SEPARATOR_PATTERN.sub(" ", unaccented).strip()


def is_typo(text: str, name: str) -> bool:
    """Return whether `text` is `name` with one typo in a long alphabetic word.

    A typo is an interior letter that is inserted or deleted, or two adjacent letters that are
    transposed. A substitution does not count, because it often yields another entity's name.

    >>> [is_typo(text, "aspirin") for text in ("asprin", "aspriin", "aspirine")]
    [True, True, False]
    >>> is_typo("nitrite", "nitrate"), is_typo("type ii", "type i"), is_typo("gene17", "gene117")
    (False, False, False)
    """
    text_words, name_words = text.split(), name.split()
    if len(text_words) != len(name_words) or OSA.distance(text, name) != 1:
        return False
    text_word, name_word = next(
        pair for pair in zip(text_words, name_words, strict=True) if pair[0] != pair[1]
    )
    if not (text_word + name_word).isalpha() or len(name_word) < MIN_TYPO_WORD_LENGTH:
        return False
    if len(text_word) == len(name_word):
        return sorted(text_word) == sorted(name_word)
    shorter, longer = sorted((text_word, name_word), key=len)
    return not (longer.startswith(shorter) or longer.endswith(shorter))


def _build_name_index(texts: Iterable[tuple[int, str]]) -> NameIndex:
    """Map each normalized text to its ids, given (id, text) pairs. Empty texts are skipped."""
    ids_by_name = defaultdict(list)
    for item_id, text in texts:
        if text:
            ids_by_name[normalize_name(text)].append(item_id)
    return dict(ids_by_name)


class Vocabulary:
    """The labels and names of a release's entities or predicates, indexed by id.

    A missing name is the empty string.
    """

    def __init__(self, item_type: Literal["entity", "predicate"], path: Path) -> None:
        self.item_type = item_type
        self.table = read_node_metadata(path)
        self.labels: list[str] = self.table["label"].to_list()
        self.has_names = bool((self.table["name"] != "").any())
        self.names: list[str] = (
            self.table["name"].to_list() if self.has_names else [""] * len(self.labels)
        )
        self._lookup_count = 0

    @cached_property
    def _id_by_label(self) -> dict[str, int]:
        return {label: item_id for item_id, label in enumerate(self.labels)}

    def get_id(self, label: str) -> int | None:
        """Return the id of the exact `label`, or None.

        The first MAX_LINEAR_LOOKUPS calls scan the labels, which is faster than building a dict.
        """
        self._lookup_count += 1
        if self._lookup_count > MAX_LINEAR_LOOKUPS:
            return self._id_by_label.get(label)
        with suppress(ValueError):
            return self.labels.index(label)
        return None

    @cached_property
    def _name_index(self) -> NameIndex:
        return _build_name_index(enumerate(self.names))

    @cached_property
    def _synonym_index(self) -> NameIndex:
        rows = enumerate(self.table["synonyms"])
        return _build_name_index(
            (item_id, synonym) for item_id, row in rows for synonym in row.split(SYNONYM_SEPARATOR)
        )

    @cached_property
    def _label_index(self) -> NameIndex:
        return _build_name_index(enumerate(self.labels))

    def get_display_name(self, item_id: int) -> str:
        """Return the name of `item_id`, or its label if it has no name."""
        return self.names[item_id] or self.labels[item_id]

    def is_label_or_name(self, item_id: int, text: str) -> bool:
        """Return whether `text` is the exact label of `item_id`, or its name ignoring case."""
        return text == self.labels[item_id] or text.casefold() == self.names[item_id].casefold()

    def _find_typo_matches(self, normalized_text: str) -> list[int]:
        """Return the ids with a name or synonym of which `normalized_text` is a typo.

        Labels are never matched: a nearly identical label may denote an entity that is not in
        the graph.
        """
        return [
            item_id
            for name_index in (self._name_index, self._synonym_index)
            for name, *_ in process.extract_iter(
                normalized_text, list(name_index), scorer=OSA.distance, score_cutoff=1
            )
            if is_typo(normalized_text, name)
            for item_id in name_index[name]
        ]

    def _find_matches(self, text: str, allow_typos: bool) -> list[int]:
        """Return the ids from the first matching rule that yields any.

        The rules are: name ignoring case, normalized name, normalized synonym and, only with
        `allow_typos`, normalized label and typo.
        """
        normalized_text = normalize_name(text)
        if name_matches := self._name_index.get(normalized_text):
            exact_matches = [
                item_id
                for item_id in name_matches
                if self.names[item_id].casefold() == text.casefold()
            ]
            return exact_matches or name_matches
        if synonym_matches := self._synonym_index.get(normalized_text):
            return synonym_matches
        if not allow_typos:
            return []
        return self._label_index.get(normalized_text) or self._find_typo_matches(normalized_text)

    def _format_matches(self, item_ids: list[int]) -> str:
        """Format up to MAX_LISTED_MATCHES of `item_ids` as indented lines of an error message."""
        lines = []
        for item_id in item_ids[:MAX_LISTED_MATCHES]:
            details = (self.table[column][item_id] for column in ("name", "type", "description"))
            summary = shorten("; ".join(filter(None, details)), 90, placeholder="...")
            label = self.labels[item_id]
            lines.append(f"{label!r}: {summary}" if summary else repr(label))
        if len(item_ids) > MAX_LISTED_MATCHES:
            lines.append(f"and {len(item_ids) - MAX_LISTED_MATCHES:,} more")
        return "".join(f"\n  {line}" for line in lines)

    def _find_phrase_matches(self, text: str) -> list[int]:
        """Return the ids whose name contains `text` as whole words, shortest name first.

        Labels are searched instead if the vocabulary has no names.
        """
        phrase = f" {normalize_name(text)} "
        name_index = self._name_index if self.has_names else self._label_index
        names = sorted((name for name in name_index if phrase in f" {name} "), key=len)
        return [item_id for name in names for item_id in name_index[name]]

    def resolve_id(self, text: str, allow_typos: bool = False) -> int:
        """Return the id of the exact label `text`, or else of the only name or synonym it matches.

        `allow_typos` also accepts a typo in a name or synonym, and a label that matches after
        normalization.

        Raises:
            InputError: If `text` matches no id or more than one.
        """
        if (item_id := self.get_id(text)) is not None:
            return item_id
        matches = list(dict.fromkeys(self._find_matches(text, allow_typos)))
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise InputError(
                f"The name {text!r} is ambiguous. Use one of these "
                f"labels:{self._format_matches(matches)}"
            )
        raise InputError(self._describe_unknown_text(text, allow_typos))

    def _describe_unknown_text(self, text: str, allow_typos: bool) -> str:
        """Return the error message for a `text` that matches no id, with any suggestions."""
        message = f"The release has no {self.item_type} {text!r}."
        command = "run" if self.item_type == "entity" else "retrain"
        hint = f"If you have just added it, run `kgcover {command}`."
        if allow_typos and (phrase_matches := self._find_phrase_matches(text)):
            return f"{message} {hint} These names contain it:{self._format_matches(phrase_matches)}"
        # In a bulk request, searching a large vocabulary for each invalid row would dominate
        # the run time.
        suggestion = ""
        if allow_typos or len(self.labels) <= MAX_LABELS_FOR_BULK_SUGGESTIONS:
            suggestion = format_suggestion(
                text, {*self.labels, *self.names} if self.has_names else self.labels
            )
        return f"{message}{suggestion} {hint}"
