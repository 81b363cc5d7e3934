"""Parsing of date and time-step columns. An ambiguous day/month order is an error."""

import re
import shlex
from datetime import UTC, date, datetime, timedelta

import polars as pl

from kgcover.errors import AmbiguousInputError

TIME_OF_DAY_PATTERN = (
    r"(?i)[T ,]+\d{1,2}:\d\d(:\d\d([.,]\d+)?)? ?([AP]M)? ?(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)?$"
)
UNAMBIGUOUS_FORMATS = (
    "%Y %m %d",
    "%d %b %Y",
    "%d %B %Y",
    "%b %d %Y",
    "%B %d %Y",
    "%Y %b %d",
    "%d %b %y",
)
MAX_TIME_STEPS = 20_000
AMBIGUOUS_FORMATS = ("%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d")


def _parse_date(text: str, date_format: str) -> date | None:
    """Parse `text` with `date_format`, and return None if it does not match.

    `date_format` is a strptime format, "%s" for Unix seconds or milliseconds, or "excel" for a
    spreadsheet's serial day number.
    """
    try:
        if date_format == "%s":
            seconds = float(text) / (1000 if abs(float(text)) > 1e11 else 1)
            return datetime.fromtimestamp(seconds, UTC).date()
        if date_format == "excel":
            return date(1899, 12, 30) + timedelta(int(float(text)))
        return datetime.strptime(text, date_format).date()
    except ValueError, OverflowError, OSError, re.error:
        return None


def _normalize_date_text(text: str) -> str:
    """Return `text` as space-separated date fields, without a weekday or ordinal suffix.

    A year, or a year and month, is completed to its first day.
    """
    text = re.sub(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b", "", text)
    text = re.sub(r"[-/., ]+", " ", re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", text)).strip()
    if re.fullmatch(r"\d{4}", text):
        return f"{text} 1 1"
    if re.fullmatch(r"\d{4} \d\d", text):
        return f"{text} 1"
    return text


def _build_date_format(text: str, field_order: str) -> str:
    """Return a shell-quoted strptime format with the separators of `text` and `field_order`.

    >>> _build_date_format("01.02.2024", "%d %m %Y")
    '%d.%m.%Y'
    """
    directives = iter(field_order.split())
    return shlex.quote(re.sub(r"\d+", lambda _: next(directives), text, count=3))


def parse_steps(texts: pl.Series, source: str, is_explicit: bool) -> pl.Series | None:
    """Parse `texts` as integer time steps, which define only an order.

    Return None if a value is not an integer, or if all values look like dates such as 20240325.
    `is_explicit` (--date-format steps) disables the checks for integers that encode dates.

    Raises:
        AmbiguousInputError: If the values may be spreadsheet serial dates, or if more than
            MAX_TIME_STEPS of them are distinct.
    """
    texts = texts.str.strip_chars()
    if not texts.str.contains(r"^-?[0-9]{1,18}(\.0+)?$").all():
        return None
    unique_texts = texts.unique()
    if not is_explicit and unique_texts.str.contains(r"^[12]\d{3}(0[1-9]|1[0-2])[0-3]\d$").all():
        return None
    if not is_explicit and unique_texts.str.contains(r"^[34]\d{4}$").all():
        raise AmbiguousInputError(
            f"{source}: time values such as {unique_texts.min()!s} "
            "may be spreadsheet serial dates.",
            {
                "If they are dates": "--date-format excel",
                "If they are time steps": "--date-format steps",
            },
        )
    if len(unique_texts) > MAX_TIME_STEPS:
        raise AmbiguousInputError(
            f"{source} has {len(unique_texts):,} time steps, over the limit of {MAX_TIME_STEPS:,}.",
            {"If they are Unix seconds": "--date-format %s"},
        )
    return texts.str.replace(r"\..*", "").cast(pl.Int64)


def parse_dates(
    texts: pl.Series,
    line_numbers: pl.Series,
    source: str,
    date_format: str | None,
    ignore_option: str,
) -> pl.Series:
    """Parse `texts` as dates, discarding any time of day.

    Without `date_format`, values such as 01/02/2024 require at least one value in the column that
    determines the order of day and month. `line_numbers`, `source` and `ignore_option` (the option
    that ignores this column) are used only in error messages.
    """
    texts = texts.str.strip_chars()
    if not date_format or not re.search("%[HIXc]", date_format):
        texts = texts.str.replace(TIME_OF_DAY_PATTERN, "")

    def make_error(
        text: str, reason: str, suggested_options: dict[str, str]
    ) -> AmbiguousInputError:
        return AmbiguousInputError(
            f"{source}, line {line_numbers.filter(texts == text)[0]}: {text!r} {reason}",
            suggested_options | {"To ignore this column": ignore_option},
        )

    dates_by_text: dict[str, date | None] = {}
    dates_by_order: dict[str, dict[str, date | None]] = {order: {} for order in AMBIGUOUS_FORMATS}
    for text in texts.unique(maintain_order=True):
        normalized = text if date_format else _normalize_date_text(text)
        formats = [date_format] if date_format else UNAMBIGUOUS_FORMATS
        candidates = (_parse_date(normalized, candidate_format) for candidate_format in formats)
        if parsed_date := next(filter(None, candidates), None):
            dates_by_text[text] = parsed_date
            continue
        dates_by_order = {
            order: order_dates
            for order, order_dates in dates_by_order.items()
            if not date_format and _parse_date(normalized, order)
        }
        if not dates_by_order:
            raise make_error(
                text, "is not a date in the expected format. Set --date-format, or:", {}
            )
        for order, order_dates in dates_by_order.items():
            order_dates[text] = _parse_date(normalized, order)
    first_dates, *alternatives = dates_by_order.values()
    for text, parsed_date in first_dates.items():
        if any(alternative[text] != parsed_date for alternative in alternatives):
            suggested_options = {}
            for order, order_dates in dates_by_order.items():
                condition = f"If it is {order_dates[text]:%d %B %Y}"
                suggested_options[condition] = f"--date-format {_build_date_format(text, order)}"
            raise make_error(text, "has an ambiguous day/month order.", suggested_options)
    return texts.replace_strict(dates_by_text | first_dates, return_dtype=pl.Date)
