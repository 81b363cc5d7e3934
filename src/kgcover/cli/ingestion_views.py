"""Text output for add, review and names: how each input file was parsed, and what was stored."""

from typing import TYPE_CHECKING

from kgcover.cli.output import print_line
from kgcover.common.formatting import format_count, format_list

if TYPE_CHECKING:
    from kgcover.data.readers.contents import ParseSummary
    from kgcover.ingestion.nodes import AddNamesResult
    from kgcover.ingestion.review import ReviewResult
    from kgcover.ingestion.triples import AddResult


def _print_file_summary(summary: ParseSummary) -> None:
    """Print a file's column mapping, its skipped content and its sample rows."""
    columns = (f"{role} from column {name}" for role, name in summary.columns.items())
    print_line(f"{summary.file}: {', '.join(columns) or 'RDF'}.")
    if summary.ignored:
        print_line(f"  Columns ignored: {', '.join(summary.ignored)}.")
    if summary.title:
        print_line(f"  Skipped as a title: {' / '.join(summary.title)}")
    if summary.skipped_lines:
        line_numbers = [str(line_number) for line_number in summary.skipped_lines]
        print_line(f"  Malformed lines: {format_list(line_numbers, 20)}.")
    for sample in summary.samples:
        print_line("    " + " | ".join(filter(None, sample))[:300])


def _print_counts(counts: dict[str, int], notes: list[str]) -> None:
    """Print the nonzero `counts`, which are keyed by description, and then `notes`."""
    nonzero_counts = [f"{count:,} {description}" for description, count in counts.items() if count]
    if nonzero_counts:
        print_line("Also: " + ", ".join(nonzero_counts) + ".")
    for note in notes:
        print_line(note)


def _format_batch_range(batch_numbers: list[int]) -> str:
    """Describe the consecutive `batch_numbers`.

    >>> _format_batch_range([7]), _format_batch_range([7, 8, 9])
    ('batch 7', 'batches 7 to 9')
    """
    first, last = batch_numbers[0], batch_numbers[-1]
    return f"batch {first}" if first == last else f"batches {first} to {last}"


def print_add_result(result: AddResult) -> None:
    for file in result.files:
        _print_file_summary(file)
    print_line(
        f"Entities: {result.entities:,} ({result.new_entities:,} new). "
        f"Predicates: {result.predicates:,} ({result.new_predicates:,} new)."
    )
    added = format_count(result.added, "triple")
    if result.dry_run:
        print_line(f"Would add {added} and retract {result.retracted:,}.")
    else:
        batch_suffix = f" as {_format_batch_range(result.batches)}" if result.batches else ""
        print_line(f"Added {added} and retracted {result.retracted:,}{batch_suffix}.")
    if result.origin == "proposed" and result.added:
        print_line(
            "They count as proposed: used for training and as context, "
            "but never for evaluation or calibration."
        )
    counts = {
        "already known": result.already_known,
        "duplicate rows": result.repeated,
        "not found for retraction": result.not_found,
        "kept because another source asserts them": result.kept,
        "literals skipped": result.literals,
        "negated rows skipped": result.negated,
        "rows filtered out by a column value": result.filtered,
        "triples about statements skipped": result.about_statements,
        "malformed lines skipped": result.skipped,
        "new names": result.named,
    }
    _print_counts(counts, result.notes)


def print_review_result(result: ReviewResult) -> None:
    print_add_result(result.model_copy(update={"filtered": 0}))
    print_line(
        f"{'Would store' if result.dry_run else 'Stored'} the review decisions: "
        f"{result.accepted:,} accepted, {result.rejected:,} rejected, {result.undone:,} undone."
    )
    _print_counts({"rows with no review decision": result.filtered}, [])


def print_names_result(result: AddNamesResult) -> None:
    for file in result.files:
        _print_file_summary(file)
    print_line(
        f"Ids: {result.ids:,}. Of them, entities: {result.entities:,}; "
        f"predicates: {result.predicates:,}; not in the graph: {result.not_in_graph:,}."
    )
    print_line(
        f"{'Would store' if result.dry_run else 'Stored'} {result.named:,} new or changed "
        "names, types or texts. They apply at the next `kgcover run`."
    )
    _print_counts(
        {"rows filtered out": result.filtered, "malformed lines skipped": result.skipped},
        result.notes,
    )
