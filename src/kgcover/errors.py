"""Exceptions that the CLI reports as one message, without a traceback."""

from collections.abc import Iterable, Mapping


class KgcoverError(Exception):
    """Base class of expected failures. The message states the cause."""

    exit_status = 1


class InputError(KgcoverError, ValueError):
    """A file, setting or argument is invalid. The workspace was not modified."""

    exit_status = 2


class AmbiguousInputError(InputError):
    """The input has more than one plausible interpretation.

    Attributes:
        cause: The message without the suggested options.
        suggested_options: For each interpretation, the command-line options that select it.
    """

    def __init__(self, cause: str, suggested_options: Mapping[str, str] | None = None) -> None:
        self.cause = cause
        self.suggested_options = dict(suggested_options or {})
        lines = [f"  {case}:  {options}" for case, options in self.suggested_options.items()]
        super().__init__("\n".join([cause, *lines]))


class SettingsError(InputError):
    """A file in configs/ is invalid. The input file being ingested is not the cause."""


class BusyError(KgcoverError):
    """Another process holds the workspace lock. A later retry may succeed."""


class CorruptFileError(KgcoverError):
    """A stored file is missing or differs from what kgcover wrote."""


def format_suggestion(text: str, choices: Iterable[str]) -> str:
    """Return a "Did you mean" sentence with up to three `choices` similar to `text`, or "".

    >>> format_suggestion("treets", ["treats", "causes"])
    " Did you mean 'treats'?"
    """
    from rapidfuzz import fuzz, process

    matches = process.extract(
        text, list(choices), scorer=fuzz.ratio, processor=str.casefold, limit=3, score_cutoff=60
    )
    return f" Did you mean {' or '.join(repr(match[0]) for match in matches)}?" if matches else ""
