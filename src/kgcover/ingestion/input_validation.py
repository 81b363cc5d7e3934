"""Validate input against the graph: detect variant spellings of labels and unrelated files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import polars as pl

from kgcover.common.formatting import format_list
from kgcover.data.batches import TRIPLE_COLUMNS
from kgcover.data.readers.contents import ExclusionCounts, ParsedInput, ParseSummary
from kgcover.data.readers.dispatch import KnownLabels, read_triples
from kgcover.data.readers.input_warnings import (
    InputWarning,
    SuggestedOption,
    merge_warnings,
)
from kgcover.errors import InputError
from kgcover.settings import AddOptions

ENCLOSING_CHARACTERS = "<>[]\"'“”‘’`(){} "  # noqa: RUF001
# Matches an IRI's namespace, or a short prefix such as wd: or Gene::.
PREFIX_PATTERN = r"^(\w+://.*[/#]|[\w.-]+::?)"


def _normalize_labels(labels: pl.Series) -> pl.DataFrame:
    """Return each `label` with its `normalized` form, split into `prefix` and `local`."""
    normalized = pl.col("label").str.to_lowercase().str.strip_chars(ENCLOSING_CHARACTERS)
    # pandas writes an integer column as floats (7.0) if it has a missing value.
    normalized = normalized.str.replace(r"^(\d+)\.0$", "${1}")
    frame = pl.DataFrame({"label": labels}).with_columns(normalized=normalized)
    return frame.with_columns(
        local=pl.col("normalized").str.replace(PREFIX_PATTERN, ""),
        prefix=pl.col("normalized").str.extract(PREFIX_PATTERN).fill_null(""),
    )


def find_similar_labels(new_labels: pl.Series, known_labels: pl.Series) -> pl.DataFrame:
    """Find the `new_labels` that equal `known_labels` except for case, brackets, quotes or prefix.

    Numeric ids under two different short prefixes, such as Author:1 and Book:1, never match.

    Returns:
        A frame with the columns `label` (the new label), `known` (the first matching known label
        in sort order) and `match_count` (the number of matching known labels).

    >>> new_labels = pl.Series(["<Oak>", "ex:fern", "B:1"])
    >>> find_similar_labels(new_labels, pl.Series(["oak", "fern", "A:1"])).rows()
    [('<Oak>', 'oak', 1), ('ex:fern', 'fern', 1)]
    """
    if new_labels.is_empty() or known_labels.is_empty():
        new_labels = known_labels = new_labels.clear()
    new_forms = _normalize_labels(new_labels)
    known_forms = _normalize_labels(known_labels).filter(
        pl.col("local").is_in(new_forms["local"].implode())
    )
    aggregations = {"known": pl.col("label").min(), "match_count": pl.len()}
    exact_matches = new_forms.join(
        known_forms.group_by("normalized").agg(**aggregations), "normalized"
    )
    unmatched = new_forms.join(exact_matches, "label", how="anti").filter(pl.col("local") != "")
    # The same number under two IRI namespaces, or under two short prefixes, is two distinct ids.
    prefix_type = (
        pl.when(pl.col("prefix").str.contains("://"))
        .then(pl.lit("namespace"))
        .when(pl.col("prefix") != "")
        .then(pl.lit("short"))
        .otherwise(pl.lit("none"))
    )
    groups = known_forms.group_by("local", known_prefix_type=prefix_type).agg(**aggregations)
    is_numeric = pl.col("local").str.contains(r"^\d+$")
    prefix_matches = unmatched.join(groups, "local").filter(
        (prefix_type != pl.col("known_prefix_type")) | ~is_numeric
    )
    prefix_matches = prefix_matches.group_by("label").agg(
        pl.col("known").min(), pl.col("match_count").sum()
    )
    return pl.concat([exact_matches.select(prefix_matches.columns), prefix_matches]).sort("label")


# If a smaller fraction of the new labels resembles known ones, that is treated as coincidence and
# gives a note instead of a warning.
MIN_SIMILAR_LABEL_FRACTION = 0.1
NULL_LIKE_LABELS = ["NA", "N/A", "NaN", "nan", "None", "null", "NULL"]
# Input is unrelated to the graph if at most this fraction of its labels is known or similar.
MAX_UNRELATED_OVERLAP = 0.02
MIN_OVERLAP_CHECK_TRIPLES = 5


@dataclass(frozen=True)
class LabelCheck:
    """The comparison of one type of input labels with the labels of the graph.

    Attributes:
        label_type: The plural noun for messages, such as "entities".
        label_count: Number of distinct input labels.
        unknown_count: Number of those that are not in the graph.
        similar_labels: Unknown labels that resemble known ones, with the columns `label`, `known`
            and `match_count` (the number of matches).
        case_variants: Unknown labels that differ from each other only by letter case.
        null_like_labels: Unknown labels that may denote a missing value.
        similar_policy: The value of the --similar option.
    """

    label_type: str
    label_count: int
    unknown_count: int
    similar_labels: pl.DataFrame
    case_variants: list[str]
    null_like_labels: list[str]
    similar_policy: Literal["same", "distinct"] | None

    @classmethod
    def from_labels(
        cls,
        label_type: str,
        labels: pl.Series,
        known_labels: pl.Series,
        options: AddOptions,
        reference_count: int = 0,
    ) -> LabelCheck:
        """Compare `labels` with `known_labels`.

        If `known_labels` is empty, similar labels are sought among the first `reference_count` of
        `labels`.
        """
        reference_labels = known_labels
        if known_labels.is_empty() and reference_count != len(labels):
            reference_labels = labels.head(reference_count).unique()
        labels = labels.unique()
        unknown_labels = labels.filter(~labels.is_in(known_labels.implode()))
        new_labels = unknown_labels.filter(~unknown_labels.is_in(reference_labels.implode()))
        case_variants = unknown_labels.filter(unknown_labels.str.to_lowercase().is_duplicated())
        null_like_labels = unknown_labels.filter(unknown_labels.is_in(NULL_LIKE_LABELS))
        return cls(
            label_type=label_type,
            label_count=len(labels),
            unknown_count=len(unknown_labels),
            similar_labels=find_similar_labels(new_labels, reference_labels),
            case_variants=case_variants.sort().to_list(),
            null_like_labels=null_like_labels.sort().to_list(),
            similar_policy=options.similar,
        )

    @property
    def new_count(self) -> int:
        """The number of labels that are new, excluding those that `--similar same` merges."""
        if self.similar_policy == "same":
            return self.unknown_count - self.similar_labels.height
        return self.unknown_count

    @property
    def is_unrelated(self) -> bool:
        """Whether at most MAX_UNRELATED_OVERLAP of the labels match or resemble known ones."""
        overlap_count = self.label_count - self.unknown_count + self.similar_labels.height
        return overlap_count <= MAX_UNRELATED_OVERLAP * self.label_count

    def _describe_similar_labels(self) -> str:
        pairs = "; ".join(
            f"{new_label!r} and {known_label!r}"
            for new_label, known_label, _ in self.similar_labels.head(3).rows()
        )
        return (
            f"{self.similar_labels.height:,} of {self.unknown_count:,} new {self.label_type} "
            f"differ from known ones only by case, brackets, quotes or a prefix: {pairs}."
        )

    def iter_warnings(self) -> Iterator[InputWarning]:
        """Yield a warning if many unknown labels resemble known ones and --similar is not set."""
        min_similar_count = max(1, MIN_SIMILAR_LABEL_FRACTION * self.unknown_count)
        if self.similar_policy or self.similar_labels.height < min_similar_count:
            return
        options = []
        if self.similar_labels["match_count"].max() == 1:
            options.append(SuggestedOption("If they are the same", "--similar same"))
        options.append(SuggestedOption("If they are distinct", "--similar distinct"))
        yield InputWarning(self._describe_similar_labels(), options, is_exhaustive=True)

    def iter_notes(self) -> Iterator[str]:
        """Yield informational notes on null-like labels, case variants and similar labels."""
        if self.null_like_labels:
            yield (
                f"These are treated as {self.label_type}, not as missing values: "
                f"{format_list(self.null_like_labels)}."
            )
        if self.case_variants and not self.similar_policy:
            variant_list = format_list(sorted(self.case_variants, key=str.lower), 6)
            yield (
                f"Some new {self.label_type} differ only by case, and are kept distinct: "
                f"{variant_list}."
            )
        if self.similar_labels.height and self.similar_policy != "distinct":
            interpretation = "the same" if self.similar_policy else "distinct"
            yield f"{self._describe_similar_labels()} They are treated as {interpretation}."

    def normalize_column(self, column: str) -> pl.Expr:
        """Return an expression for `column` that uses the graph's spelling under `--similar same`.

        Raise `InputError` if a label then resembles more than one known label.
        """
        if self.similar_policy != "same":
            return pl.col(column)
        ambiguous_labels = self.similar_labels.filter(pl.col("match_count") > 1)
        if ambiguous_labels.height:
            label, known_label, match_count = ambiguous_labels.row(0)
            raise InputError(
                f"{label!r} resembles {match_count} known labels, such as {known_label!r}. "
                "Use the graph's spelling."
            )
        return pl.col(column).replace(self.similar_labels["label"], self.similar_labels["known"])


@dataclass(frozen=True)
class ValidatedInput:
    """The triples and nodes of the input files, in the graph's spelling under `--similar same`."""

    triples: pl.DataFrame
    nodes: pl.DataFrame
    entity_check: LabelCheck
    predicate_check: LabelCheck
    exclusion_counts: ExclusionCounts
    files: list[ParseSummary]
    warnings: list[InputWarning]
    notes: list[str]


@dataclass(frozen=True)
class PreloadedTable:
    """A file or data frame whose contents have already been parsed."""

    table: Any
    contents: ParsedInput


def _get_file_names(tables: Sequence[Any], inbox_directory: Path | None) -> list[str]:
    """Return the name to store for each table, with no local directory; "" for a data frame.

    An inbox file keeps its path relative to `inbox_directory`. Repeated names get a number.
    """
    names: list[str] = []
    for table in tables:
        name = ""
        if isinstance(table, str | Path):
            path = Path(table)
            name = path.relative_to(inbox_directory).as_posix() if inbox_directory else path.name
            if name in names:
                name = f"{name} ({len(names) + 1})"
        names.append(name.encode(errors="replace").decode())
    return names


def _concatenate_triples(contents: list[ParsedInput], file_names: list[str]) -> pl.DataFrame:
    """Concatenate the triples of `contents`, adding a `file` column from `file_names`."""
    schema = dict.fromkeys(TRIPLE_COLUMNS, pl.String) | {"date": pl.Date, "step": pl.Int64}
    file_dtype = pl.Enum(sorted({"", *file_names}))
    frames = (
        parsed.triples.with_columns(file=pl.lit(name, file_dtype))
        for parsed, name in zip(contents, file_names, strict=True)
    )
    triples = pl.concat([pl.DataFrame(schema=schema), *frames], how="diagonal")
    if triples["date"].count() and triples["step"].count():
        raise InputError("Some files have dates and others time steps. Add them separately.")
    return triples


def _check_kgcover_output(files: list[ParseSummary], options: AddOptions) -> Iterator[InputWarning]:
    """Yield a warning for each file of kgcover's own output, whose triples are not independent."""
    for file in files:
        if {"chance", "assumes"} <= set(file.ignored) and "verdict" not in file.columns:
            yield InputWarning(
                f"{file.file} contains unverified proposals. Pass it to `kgcover review`."
            )
        elif options.proposed is None and {"finding", "meaning"} <= set(file.ignored):
            suggested_options = [
                SuggestedOption("If you chose its rows by the findings", "--proposed"),
                SuggestedOption("If not", "--independent"),
            ]
            yield InputWarning(f"{file.file} has been checked by kgcover.", suggested_options)


def _make_unrelated_warning(
    files: list[ParseSummary], triples: pl.DataFrame, known_labels: KnownLabels
) -> InputWarning:
    file_names = format_list([file.file for file in files])
    first_triple = " | ".join(triples.select(TRIPLE_COLUMNS).row(0))
    return InputWarning(
        f"{file_names} shares almost no entity or predicate with the graph. "
        f"Its first triple is {first_triple}; "
        f"the graph has entities such as {known_labels.entity_labels[0]!r} "
        f"and predicates such as {known_labels.predicate_labels[0]!r}."
    )


def read_and_validate_tables(
    tables: Sequence[Any],
    options: AddOptions,
    known_labels: KnownLabels,
    inbox_directory: Path | None,
) -> ValidatedInput:
    """Read `tables`, compare their labels with `known_labels`, and collect warnings and notes.

    `inbox_directory` is set if the files came through the inbox. No user has inspected those, so
    the overlap check applies to any number of triples.
    """
    contents = [
        item.contents
        if isinstance(item, PreloadedTable)
        else read_triples(item, options, known_labels)
        for item in tables
    ]
    tables = [table.table if isinstance(table, PreloadedTable) else table for table in tables]
    files = [parsed.summary for parsed in contents]
    triples = _concatenate_triples(contents, _get_file_names(tables, inbox_directory))
    entity_labels = pl.concat(
        parsed.triples[role] for parsed in contents for role in ("head", "tail")
    )
    first_row_count = contents[0].triples.height
    entity_check = LabelCheck.from_labels(
        "entities", entity_labels, known_labels.entity_labels, options, 2 * first_row_count
    )
    predicate_check = LabelCheck.from_labels(
        "predicates", triples["predicate"], known_labels.predicate_labels, options, first_row_count
    )
    warnings = [warning for parsed in contents for warning in parsed.warnings]
    warnings += _check_kgcover_output(files, options)
    # A few manually added triples need not overlap with the graph.
    min_triple_count = 1 if inbox_directory else MIN_OVERLAP_CHECK_TRIPLES
    should_check_overlap = len(known_labels.entity_labels) and triples.height >= min_triple_count
    is_unrelated = entity_check.is_unrelated and predicate_check.is_unrelated
    if should_check_overlap and is_unrelated and not warnings:
        warnings.append(_make_unrelated_warning(files, triples, known_labels))
    notes = [
        *(warning.cause for warning in warnings),
        *entity_check.iter_notes(),
        *predicate_check.iter_notes(),
    ]
    normalized_columns = (
        entity_check.normalize_column("head"),
        predicate_check.normalize_column("predicate"),
        entity_check.normalize_column("tail"),
    )
    nodes = pl.concat(parsed.nodes for parsed in contents)
    return ValidatedInput(
        triples=triples.with_columns(normalized_columns),
        nodes=nodes.with_columns(entity_check.normalize_column("id")),
        entity_check=entity_check,
        predicate_check=predicate_check,
        exclusion_counts=sum((parsed.exclusion_counts for parsed in contents), ExclusionCounts()),
        files=files,
        warnings=[*warnings, *entity_check.iter_warnings(), *predicate_check.iter_warnings()],
        notes=notes,
    )


def require_confirmation(warnings: list[InputWarning], options: AddOptions) -> None:
    """Raise all `warnings` as one `AmbiguousInputError`, unless `options.confirm` is set.

    They are combined so that --yes cannot confirm a warning that the user has not seen.
    """
    if warnings and not options.confirm:
        raise merge_warnings(warnings).to_error()
