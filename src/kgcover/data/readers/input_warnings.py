"""Warnings about input that parses but may be misinterpreted, and the options that resolve them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kgcover.errors import AmbiguousInputError


class SuggestedOption(NamedTuple):
    """Command-line `arguments`, and the `condition` under which the user should pass them."""

    condition: str
    arguments: str


SKIP_BAD_LINES = SuggestedOption("To skip invalid lines", "--skip-bad")
CONFIRM_INPUT = SuggestedOption("If the input is correct", "--yes")


@dataclass(frozen=True)
class InputWarning:
    """A sign that an input was misinterpreted. The user must resolve or confirm it.

    Attributes:
        cause: The message without the suggested options.
        suggested_options: The options that select other interpretations, the most likely first.
        is_exhaustive: Whether `suggested_options` include the current interpretation, so that
            CONFIRM_INPUT need not be suggested.
    """

    cause: str
    suggested_options: Sequence[SuggestedOption] = ()
    is_exhaustive: bool = False

    def to_error(self) -> AmbiguousInputError:
        """Return the warning as an error, with one line for each condition."""
        alternatives = defaultdict(list)
        for option in self.suggested_options:
            alternatives[option.condition].append(option.arguments)
        return AmbiguousInputError(
            self.cause,
            {condition: "  or  ".join(arguments) for condition, arguments in alternatives.items()},
        )


def merge_warnings(warnings: Sequence[InputWarning]) -> InputWarning:
    """Return one exhaustive warning with all causes and distinct options of `warnings`."""
    options = [option for warning in warnings for option in warning.suggested_options]
    if not all(warning.is_exhaustive for warning in warnings):
        options.append(CONFIRM_INPUT)
    cause = "\n".join(warning.cause for warning in warnings)
    return InputWarning(cause, list(dict.fromkeys(options)), is_exhaustive=True)


def make_bad_line_error(source: str, line_number: int, reason: str) -> AmbiguousInputError:
    """Return the error for a line of `source` that --skip-bad would skip."""
    cause = f"{source}, line {line_number}: {reason}. Fix the line, or:"
    return InputWarning(cause, [SKIP_BAD_LINES]).to_error()
