"""Differences between the coverage guarantees and the settings of two releases."""

from typing import Annotated

from pydantic import JsonValue

from kgcover.common.formatting import format_cell, format_count, format_name_and_label
from kgcover.common.records import Record, stored_as
from kgcover.registry.manifest import CoverageGuarantee
from kgcover.settings import ReleaseSettings


class GuaranteeFigures(Record):
    """The fields of a coverage guarantee that are compared between releases."""

    target_coverage: Annotated[float, stored_as("target")]
    guarantee_type: Annotated[str, stored_as("guarantee")]
    calibration_count: Annotated[int, stored_as("calibration_facts")]
    coverage: float | None
    mean_size: float | None


class GuaranteeDifference(Record):
    """One directed relation in two releases. A side is None if that release lacks the relation."""

    predicate: str
    name: str | None
    direction: str
    before: GuaranteeFigures | None
    after: GuaranteeFigures | None


def _index_figures(guarantees: list[CoverageGuarantee]) -> dict[tuple[str, str], GuaranteeFigures]:
    """Return the figures of `guarantees` by (predicate, direction)."""
    return {
        (guarantee.predicate, guarantee.direction): GuaranteeFigures(**guarantee.model_dump())
        for guarantee in guarantees
    }


def diff_guarantees(
    before: list[CoverageGuarantee], after: list[CoverageGuarantee]
) -> list[GuaranteeDifference]:
    """Return the directed relations whose figures differ between `before` and `after`."""
    old_figures, new_figures = _index_figures(before), _index_figures(after)
    names = {guarantee.predicate: guarantee.name for guarantee in after}
    differences = (
        GuaranteeDifference(
            predicate=predicate,
            name=names.get(predicate),
            direction=direction,
            before=old_figures.get((predicate, direction)),
            after=new_figures.get((predicate, direction)),
        )
        for predicate, direction in old_figures | new_figures
    )
    return [difference for difference in differences if difference.before != difference.after]


def summarize_differences(changes: list[GuaranteeDifference]) -> str:
    """Summarize `changes`: the number of predicates, and the three largest changes in set size."""
    if not changes:
        return "No predicate's coverage guarantee differs."
    predicate_count = len({change.predicate for change in changes})
    summary = f"New thresholds for {format_count(predicate_count, 'predicate')}."
    sizes = [
        (change, change.before.mean_size, change.after.mean_size)
        for change in changes
        if change.before and change.before.mean_size and change.after and change.after.mean_size
    ]
    sizes.sort(key=lambda row: -abs(row[2] - row[1]))
    size_changes = [
        f"{format_name_and_label(change.predicate, change.name)}, {change.direction}s, "
        f"{format_cell(old_size)} → {format_cell(new_size)}"
        for change, old_size, new_size in sizes[:3]
    ]
    if size_changes:
        summary += f" Largest changes in mean set size: {'; '.join(size_changes)}."
    return summary


def diff_settings(
    old: ReleaseSettings, new: ReleaseSettings
) -> dict[str, tuple[JsonValue, JsonValue]]:
    """Map the dotted name of each setting that differs to its (old, new) values."""
    before, after = old.model_dump(mode="json"), new.model_dump(mode="json")
    return {
        f"{section}.{key}": (before[section][key], value)
        for section, values in after.items()
        for key, value in values.items()
        if before[section][key] != value
    }
