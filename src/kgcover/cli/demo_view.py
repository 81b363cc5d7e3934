"""Text output for the demo."""

import shlex
from pathlib import Path

from kgcover.benchmarks.demo import DemoResult
from kgcover.cli import answer_views, output, views
from kgcover.cli.output import print_line
from kgcover.controller.loading import load


def print_demo_result(result: DemoResult) -> None:
    """Print each demo step and its result, then an answer set and commands to try next."""
    for step_number, step in enumerate(result.steps, 1):
        print_line(f"\n{step_number}. {step.title}")
        print_line(f"$ {' && '.join(step.commands)}")
        views.print_operation_result(step.outcome)
    print_line(f"\n{len(result.steps) + 1}. An answer set")
    answer_views.print_answer_set(result.answer, load(result.workspace).loaded_release, 5)
    output.print_definitions(output.ANSWER_SET_LEGEND)
    print_line(f"\nReport: {Path(result.report).as_uri()}\n\nNext:")
    if Path(".venv/bin/activate").exists():
        print_line("  source .venv/bin/activate")
    print_line(f"  cd {shlex.quote(result.workspace)}\n  kgcover status")
    print_line(
        f"  kgcover ask --head {result.answer['head']} --predicate "
        f"{result.answer['predicate']} --explain"
    )
    print_line("For your own graph: kgcover init DIR; in DIR, kgcover add FILE and kgcover run.")
