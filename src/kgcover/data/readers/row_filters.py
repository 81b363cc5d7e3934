"""Row filters and negative labels: columns that exclude rows from the graph."""

import shlex

from kgcover.data.readers.columns import (
    find_column_index,
    format_column_reference,
    normalize_column_name,
)
from kgcover.data.readers.tables import InputTable
from kgcover.errors import AmbiguousInputError, InputError, format_suggestion
from kgcover.settings import ReadOptions

TRUE_VALUES = ["true", "t", "yes", "y", "1", "1.0", "+1"]
FALSE_VALUES = ["false", "f", "no", "n", "0", "0.0", "-1", "-1.0"]
NULL_VALUES = ["", "none", "null", "nan", "na"]
ACCEPTED_VALUES = ["accepted", "accept", "approved", "confirmed", "correct", "valid", "positive"]
REJECTED_VALUES = [
    *("rejected", "reject", "refuted", "declined", "denied", "incorrect", "wrong", "invalid"),
    *("not", "retracted", "withdrawn", "deleted", "disproved", "negated"),
]
# Column names under which a false value (POSITIVE_COLUMN_NAMES) or a true value
# (NEGATIVE_COLUMN_NAMES) marks the row as a negative example.
POSITIVE_COLUMN_NAMES = {
    *("verdict", "label", "truth", "true", "correct", "valid", "accepted", "approved", "verified"),
    *("confirmed", "status", "decision", "judgement", "judgment", "review", "positive", "exists"),
    *("holds", "class", "y", "target", "groundtruth"),
}
NEGATIVE_COLUMN_NAMES = {
    *("rejected", "false", "negative", "negation", "wrong", "incorrect", "invalid", "deleted"),
    *("removed", "retracted", "not"),
}
# A column with more distinct values than this is not checked for negative labels.
MAX_DISTINCT_LABELS = 12


def drop_negated_rows(table: InputTable) -> InputTable:
    """Drop the rows that KGX's `negated` column or SSSOM's `Not` modifier marks as negated."""
    if (index := table.roles.get("negated")) is None:
        return table
    flags = table.get_lowercase_text(index)
    table.raise_if_any(
        ~flags.is_in([*TRUE_VALUES, *FALSE_VALUES, *NULL_VALUES, "not"]),
        f"{table.header[index]} must be true, false, Not or empty.",
        {"To ignore this column": f"--ignore {table.quote_column(index)}"},
    )
    return table.filter_rows(flags.is_in(FALSE_VALUES + NULL_VALUES))


def apply_only_filter(table: InputTable, options: ReadOptions) -> InputTable:
    """Return the rows of `table` that match every column filter in `options.only`."""
    for name, requested in (options.only or {}).items():
        values = table.get_lowercase_text(find_column_index(table.source, table.header, name))
        mask = values.is_in([value.strip().lower() for value in requested.split("|")])
        may_be_typo = not mask.any() and "|" not in requested
        if may_be_typo and (suggestion := format_suggestion(requested, values.unique().head(1000))):
            raise InputError(f"{table.source}: no row has {name}={requested}.{suggestion}")
        table = table.filter_rows(mask)
    return table


def _find_negative_values(name: str, values: set[str]) -> set[str]:
    """Return the subset of `values` that are negative labels in a column called `name`."""
    name = normalize_column_name(name)
    names = {name, name.removeprefix("is")}
    if names & NEGATIVE_COLUMN_NAMES:
        return values & {*TRUE_VALUES, *REJECTED_VALUES, "x"}
    is_binary = values <= {*TRUE_VALUES, *FALSE_VALUES, *NULL_VALUES} and values != {"0"}
    if names & POSITIVE_COLUMN_NAMES or (name.isdecimal() and is_binary):
        is_ordinal = any(
            value.isdecimal() and value not in TRUE_VALUES + FALSE_VALUES for value in values
        )
        false_values = [] if is_ordinal else FALSE_VALUES
        return values & {*false_values, *REJECTED_VALUES, "negative"}
    return values & set(REJECTED_VALUES)


def _make_negative_label_error(
    table: InputTable, index: int, negative_values: set[str]
) -> AmbiguousInputError:
    """Return the error for column `index`, whose `negative_values` may mark rows as false."""
    values = table.get_lowercase_text(index)
    other_values = set(values.unique()) - negative_values
    positive_values = other_values & {*ACCEPTED_VALUES, *TRUE_VALUES} or other_values
    suggested_options = {}
    if positive_values:
        column = format_column_reference(table.header, index)
        only_argument = shlex.quote(f"{column}={'|'.join(sorted(positive_values))}")
        suggested_options["To add only the true rows"] = f"--only {only_argument}"
    suggested_options["If all rows are true"] = f"--ignore {table.quote_column(index)}"
    if index == table.roles.get("date"):
        suggested_options["If they are time steps"] = "--columns head=1,predicate=2,tail=3,date=4"
    is_negative = values.is_in(list(negative_values))
    line_number = table.line_numbers.filter(is_negative)[0]
    first_value = table.get_text(index).filter(is_negative)[0]
    cause = (
        f"{table.source}, line {line_number}: column {table.header[index]} is {first_value!r}, "
        f"so {is_negative.sum():,} of {len(values):,} rows may be negative examples."
    )
    if not negative_values.isdisjoint(REJECTED_VALUES):
        cause += " For review decisions on kgcover's answers, use `kgcover review`."
    return AmbiguousInputError(cause, suggested_options)


def check_negative_labels(table: InputTable, options: ReadOptions) -> None:
    """Raise AmbiguousInputError if a column appears to label some rows as false.

    Columns that `options.ignore` or `options.only` names are not checked.
    """
    option_columns = [*(options.ignore or ()), *(options.only or ())]
    handled_indices = {
        find_column_index(table.source, table.header, name) for name in option_columns
    }
    candidates = table.get_unused_columns()
    # Without a header, a fourth column of 1 and 0 is read as time steps but may hold labels.
    if table.is_positional and "date" in table.roles:
        candidates.append(table.roles["date"])
    for index in candidates:
        if index in handled_indices or not table.has_text(index):
            continue
        if table.get_text(index).n_unique() > MAX_DISTINCT_LABELS:
            continue
        values = set(table.get_lowercase_text(index).unique())
        if negative_values := _find_negative_values(table.header[index], values):
            raise _make_negative_label_error(table, index, negative_values)
