"""Text output for answer sets, triple checks and proposals."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kgcover.cli import output
from kgcover.cli.output import GUARANTEE_LABELS, print_line, print_table
from kgcover.common.formatting import format_count, format_list, format_name_and_label
from kgcover.data.batches import TRIPLE_COLUMNS

if TYPE_CHECKING:
    from kgcover.inference.loaded_release import LoadedRelease
    from kgcover.inference.proposals.listing import Proposal
    from kgcover.inference.rendering import QueryResponse
    from kgcover.inference.triple_checks import TripleCheck

GUARANTEE_DESCRIPTIONS = {
    "own": "calibrated for this predicate",
    "borrowed": "approximate",
}


def _format_label(release: LoadedRelease, label: str | None, column: str = "head") -> str:
    """Return the display form of an entity or predicate `label`, or "?" if `label` is empty."""
    vocabulary = release.predicates if column == "predicate" else release.entities
    if not label:
        return "?"
    label_id = vocabulary.get_id(label)
    return label if label_id is None else vocabulary.get_display_name(label_id)


def _print_triple(result: Mapping[str, Any], release: LoadedRelease) -> None:
    labels = (_format_label(release, result[column], column) for column in TRIPLE_COLUMNS)
    print_line(f"({', '.join(labels)})")


def _format_flags(result: Mapping[str, Any]) -> str:
    """Describe the retraction and review flags that are set in `result`."""
    return ", ".join(
        f"previously {flag}" for flag in ("retracted", "accepted", "rejected") if result.get(flag)
    )


def _print_answers(answers: Sequence[Mapping[str, Any]]) -> None:
    """Print `answers` as a table, omitting the columns that are empty in every row."""
    columns: dict[str, list[Any]] = {
        "entity": [entry["entity"] for entry in answers],
        "name": [entry.get("name") or "" for entry in answers],
        "score": [entry["score"] for entry in answers],
        "note": [_format_flags(entry) for entry in answers],
        "implied": ["by its inverse" if entry.get("implied") else "" for entry in answers],
        "explanation": ["; ".join(entry.get("evidence", [])) for entry in answers],
    }
    columns = {
        name: values for name, values in columns.items() if any(value != "" for value in values)
    }
    print_table(list(columns), zip(*columns.values(), strict=True))


def print_answer_set(result: QueryResponse, release: LoadedRelease, max_rows: int | None) -> None:
    """Print an answer set, with at most `max_rows` answers (all if None)."""
    _print_triple(result, release)
    if "error" in result:
        print_line(f"No answer: {result['error']}\n")
        return
    if "asked_as" in result:
        label = result["head"] or result["tail"]
        name = _format_label(release, label)
        print_line(f"{result['asked_as']!r} was resolved to {name}, whose label is {label!r}.")
    answers = result["answers"][:max_rows]
    set_size = result["size"]
    print_line(
        f"Answer set of size {set_size:,}; target coverage {100 * result['target']:g}%, "
        f"{GUARANTEE_DESCRIPTIONS[result['guarantee']]}."
    )
    if "caution" in result:
        print_line(f"Warning: {result['caution']}")
    if answers:
        _print_answers(answers)
    else:
        print_line("The answer set is empty: no candidate passes the conformal threshold.")
    if len(answers) < set_size:
        is_truncated_by_top = len(result["answers"]) < set_size
        advice = "increase --top" if is_truncated_by_top else "use --all or --json"
        print_line(
            f"Showing the top {len(answers)}. "
            f"The coverage guarantee applies to all {set_size:,}: {advice}."
        )
    if known_answers := [_format_label(release, label) for label in result["known"]]:
        print_line(f"Already known: {format_list(known_answers, 8)}.")
    print_line()


def print_triple_check(result: TripleCheck, release: LoadedRelease) -> None:
    """Print the finding for one triple, and its rank and p-value in each direction."""
    _print_triple(result, release)
    if "error" in result:
        print_line(f"Not checked: {result['error']}\n")
        return
    if "asked_as" in result:
        input_labels = [repr(label) for label in result["asked_as"]]
        print_line(f"This triple was resolved from {format_list(input_labels)}.")
    print_line(f"{str(result['finding']).capitalize()}. {result['meaning']}")
    if flags := _format_flags(result):
        print_line(f"It was {flags}.")
    if directions := result["directions"]:
        rows = (
            (
                direction,
                "yes" if direction_result["in_set"] else "no",
                direction_result["rank"],
                direction_result["size"],
                direction_result["p_value"],
                GUARANTEE_LABELS[direction_result["guarantee"]],
            )
            for direction, direction_result in directions.items()
        )
        print_table(("direction", "in set", "rank", "set size", "p-value", "guarantee"), rows)
        if not release.p_value_calculator:
            print_line("This release's format has no p-values. The next release will provide them.")
    warnings = [entry["caution"] for entry in directions.values() if "caution" in entry]
    for warning in dict.fromkeys(warnings):
        print_line(f"Warning: {warning}")
    if explanation := result.get("evidence"):
        print_line(f"Explanation: {'; '.join(explanation)}.")
    print_line()


def print_export_summary(counts: Mapping[str, int]) -> None:
    """Print the numbers of "queries" and "errors" that `ask --output` wrote."""
    noun = "query" if counts["queries"] == 1 else "queries"
    message = (
        f"Wrote the answers to {counts['queries']:,} {noun}; "
        f"{counts['errors']:,} could not be answered."
    )
    if counts["errors"]:
        message += " Their `error` field gives the reason."
    print_line(message)


def print_proposal_summary(proposals: list[Proposal], implied_count: int) -> None:
    """Print the expected number of true proposals, and the count of omitted implied triples."""
    if not proposals:
        print_line("There are no triples to propose.")
    elif not proposals[0]["implied"]:
        expected_true_count = sum(proposal["chance"] for proposal in proposals)
        print_line(
            f"About {expected_true_count:,.0f} of these {len(proposals):,} are expected to be "
            f"true. Assumption:"
        )
        print_line(f"{proposals[0]['assumes']} --missing sets that fraction.")
    if implied_count:
        print_line(
            f"Omitted: {format_count(implied_count, 'triple')} implied by an inverse. --implied "
            f"lists them."
        )


def print_proposals(proposals: list[Proposal], implied_count: int) -> None:
    """Print a table of `proposals`, followed by their summary."""

    def format_row(proposal: Mapping[str, Any]) -> list[Any]:
        titles = [
            format_name_and_label(proposal[column], proposal[f"{column}_name"])
            for column in TRIPLE_COLUMNS
        ]
        return [*titles, proposal["chance"], "; ".join(proposal["evidence"])]

    if proposals:
        print_table((*TRIPLE_COLUMNS, "chance", "explanation"), map(format_row, proposals))
        output.print_definitions(output.PROPOSALS_LEGEND)
    print_proposal_summary(proposals, implied_count)
