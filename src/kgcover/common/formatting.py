"""Escaping of user-supplied text, and formatting of values for messages and tables."""

import re
from typing import Any


def escape_markup(text: str) -> str:
    """Replace characters that are special in HTML, Markdown or templates by character references.

    >>> escape_markup("<b>[a](b)")
    '&#60;b&#62;&#91;a&#93;&#40;b&#41;'
    """
    return re.sub(r"[^\w ,/-]|(?<![^\W_])_", lambda match: f"&#{ord(match[0])};", text)


def escape_control_characters(text: str) -> str:
    """Replace each control character in `text`, except newline, by its backslash escape."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, with an "s" appended unless `count` is 1.

    >>> format_count(1, "triple"), format_count(1000, "triple")
    ('1 triple', '1,000 triples')
    """
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_list(names: list[str], max_items: int = 5) -> str:
    """Join the first `max_items` of `names` with commas, and append the number omitted.

    >>> format_list(["a", "b", "c"], 2)
    'a, b and 1 more'
    """
    listed = ", ".join(names[:max_items])
    omitted_count = len(names) - max_items
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed


def format_name_and_label(label: str, name: str | None) -> str:
    """Return "name (label)", or only `label` if `name` is empty or equal to it.

    >>> format_name_and_label("P19", "place of birth"), format_name_and_label("treats", None)
    ('place of birth (P19)', 'treats')
    """
    return f"{name} ({label})" if name and name != label else label


def format_cell(value: Any) -> str:
    """Format `value` for a table. A float has three decimals up to 1, one below 100, else none.

    >>> format_cell(0.91234), format_cell(1234.5), format_cell(None)
    ('0.912', '1,234', '-')
    """
    if value is None:
        return "-"
    if isinstance(value, float):
        if abs(value) <= 1:
            return f"{value:.3f}"
        return f"{value:,.1f}" if abs(value) < 100 else f"{value:,.0f}"
    if type(value) is int:
        return f"{value:,}"
    return escape_control_characters(str(value))
