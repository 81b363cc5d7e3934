"""Detection and handling of the field separator in delimited text."""

import csv
import re
import shlex
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from kgcover.data.readers.input_files import get_format_suffix
from kgcover.errors import AmbiguousInputError

SEPARATORS = "\t,;|"
SEPARATOR_NAMES = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}


class _SeparatorScore(NamedTuple):
    """How well a separator fits the sampled lines. Scores are compared lexicographically."""

    has_header: bool
    regular_line_count: int


def split_line(line: str, separator: str, use_quotes: bool) -> list[str]:
    """Split `line` at `separator`, applying CSV quoting rules if `use_quotes` is true."""
    if not use_quotes:
        return line.split(separator)
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator), [""])


def find_modal_width(rows: list[list[str]], min_width: int) -> int:
    """Return the most common length of `rows` that is at least `min_width`, or 0 if none is."""
    width_counts = Counter(len(cells) for cells in rows if len(cells) >= min_width)
    return max(width_counts, key=width_counts.__getitem__, default=0)


def detect_separator(
    path: Path, sample: dict[int, str], min_width: int, is_header: Callable[[list[str]], bool]
) -> str:
    """Return the separator that yields a recognized header, else the most lines of equal width.

    Raises:
        AmbiguousInputError: If no separator fits the lines in `sample`, or several fit equally.
    """
    lines = [line for line in sample.values() if line[0] != "#"] or list(sample.values())
    scores = {}
    for separator in SEPARATORS:
        rows = [split_line(line, separator, separator != "\t") for line in lines]
        if width := find_modal_width(rows, min_width):
            rows = [cells for cells in rows if len(cells) == width]
            scores[separator] = _SeparatorScore(is_header(rows[0]), len(rows))
    best_score = max(scores.values(), default=_SeparatorScore(False, 0))
    candidates = [separator for separator, score in scores.items() if score == best_score]
    fits_most_lines = 2 * best_score.regular_line_count >= len(lines)
    if candidates and (best_score.has_header or fits_most_lines or len(lines) < 8):
        if len(candidates) == 1 or (candidates[0] == "\t" and get_format_suffix(path) != ".csv"):
            return candidates[0]
        names = [SEPARATOR_NAMES[candidate] for candidate in candidates]
        raise AmbiguousInputError(
            f"{path}: more than one character could be the separator.",
            {f"If it is a {name}": f"--separator {name}" for name in names},
        )
    if all(re.fullmatch(r"[\d ]+", line) for line in lines) and " " in lines[-1].strip():
        return " "
    raise AmbiguousInputError(
        f"{path}, line {min(sample) + 1}: expected {min_width} or more fields, "
        "separated by tabs, commas, semicolons or bars.",
        _suggest_separator_options(lines[len(lines) // 2], min_width),
    )


def _suggest_separator_options(line: str, min_width: int) -> dict[str, str]:
    """Suggest options with which `line` could be parsed, the most likely first."""
    if min_width == 3 and len(re.split(f"[{SEPARATORS}]", line)) == 2:
        return {"If each row is a head and a tail": "--predicate related_to"}
    symbol_counts = Counter(re.findall(r"[^\w\s\"]+", line))
    candidates = [symbol for symbol, count in symbol_counts.most_common() if count >= min_width - 1]
    space_option = {"If the separator is whitespace": "--separator space"}
    symbol_option = {
        f"If the separator is {symbol}": f"--separator={shlex.quote(symbol)}"
        for symbol in candidates[:1]
    }
    if len(line.split()) >= min_width:
        return space_option | symbol_option
    return symbol_option | space_option


def convert_to_tabs(content: bytes, separator: str) -> bytes:
    """Replace each `separator` outside quotes with a tab; " " matches any run of spaces or tabs."""
    pattern = re.escape(separator.encode())
    if separator == " ":
        pattern = rb"[ \t]+"
        content = re.sub(rb"(?m)^ +", b"", content)
    if b'"' not in content:
        return re.sub(pattern, b"\t", content)
    return re.sub(rb'(\B"[^"\r\n]*")|' + pattern, lambda match: match[1] or b"\t", content)
