"""Commands for the demo and for experiments: demo, benchmark, replay and speed."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from kgcover.cli import views
from kgcover.cli.options import (
    JsonOption,
    OverridesOption,
    WorkspaceOption,
    add_read_options,
    emit_result,
    open_workspace,
    parse_overrides,
)
from kgcover.cli.output import (
    BENCHMARK_LEGEND,
    REPLAY_LEGEND,
    SCENARIOS_LEGEND,
    SPEED_LEGEND,
    print_line,
)

app = Typer()
DatasetArgument = Annotated[
    str, Argument(help="A directory of train, valid and test files, or a PyKEEN dataset.")
]
OutputDirectoryOption = Annotated[
    Path, Option(help="The directory for results and trained models.")
]
DEFAULT_OUTPUT_DIRECTORY = Path("benchmark-results")


@app.command("demo")
def handle_demo(
    directory: Annotated[Path, Argument(help="The directory for the demo workspace.")] = Path(
        "demo"
    ),
    data: Annotated[
        bool, Option("--data", help="Only write the UMLS graph to a workspace's data/.")
    ] = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> None:
    """Run an end-to-end demo on UMLS: a bad file, a distribution shift, and the fix for each."""
    from kgcover.benchmarks.demo import run_demo, write_default_data
    from kgcover.cli.demo_view import print_demo_result

    if data:
        write_default_data(open_workspace(workspace))
    else:
        emit_result(run_demo(directory), json, print_demo_result)


@app.command("benchmark")
def handle_benchmark(
    source: DatasetArgument,
    overrides: OverridesOption = None,
    halvings: Annotated[
        int, Option(min=1, help="Random calibration/test splits of the test queries.")
    ] = 100,
    scores: Annotated[
        str, Option(help="The nonconformity scores to compare, comma-separated.")
    ] = "softmax,negscore,minmax,aps,raps,graph",
    promise: Annotated[
        bool, Option("--promise", help="Measure end-to-end coverage in usage scenarios instead.")
    ] = False,
    cases: Annotated[
        str, Option(help="For --promise: the scenarios, comma-separated; by default all.")
    ] = "",
    seeds: Annotated[
        int, Option(min=1, help="For --promise: the number of random held-out samples.")
    ] = 3,
    output: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    json: JsonOption = False,
) -> None:
    """Compare all methods, scores and ablations under the CondKGCP authors' protocol."""
    if promise:
        from kgcover.benchmarks.coverage_scenarios import run_coverage_benchmark
        from kgcover.benchmarks.datasets import read_all_triples
        from kgcover.common.files import write_json

        case_names = cases.replace(",", " ").split()
        rows = run_coverage_benchmark(
            read_all_triples(source), case_names, range(seeds), parse_overrides(overrides)
        )
        write_json(output / f"promise-{Path(source).resolve().name}.json", rows)
        emit_result(rows, json, lambda _: views.print_records(rows, SCENARIOS_LEGEND))
        return
    from kgcover.benchmarks.comparison import run_benchmark

    result = run_benchmark(source, parse_overrides(overrides), halvings, scores.split(","), output)

    def print_result(_: object) -> None:
        views.print_records(result.rows, BENCHMARK_LEGEND)
        for title, mrr_by_score in (
            ("Filtered test MRR", result.mrr),
            ("With the excluded triples counted as 0", result.mrr_with_unknown),
        ):
            print_line(
                f"{title}: " + ", ".join(f"{name} {mrr:.3f}" for name, mrr in mrr_by_score.items())
            )
        print_line(
            f"Test triples excluded for an unknown entity or predicate: {result.left_out}. "
            f"Plots: {result.page}"
        )

    emit_result(result, json, print_result)


@app.command("replay")
@add_read_options()
def handle_replay(
    file: Annotated[Path, Argument(help="A file of dated triples.")],
    start: Annotated[
        str, Option(help="Triples before this date (YYYY-MM-DD) form the first release.")
    ],
    every: Annotated[str, Option(help="The length of a step, in days or weeks: 7d, 4w.")] = "7d",
    policies: Annotated[
        str, Option(help="The policies to compare, comma-separated.")
    ] = "frozen,recalibrate,adaptive,default,retrain",
    overrides: OverridesOption = None,
    output: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    json: JsonOption = False,
    **read_option_values: Any,
) -> None:
    """Replay a dated graph through `add` and `run`, once for each policy."""
    from kgcover.benchmarks.replay import run_replay
    from kgcover.settings import ReadOptions

    read_options = ReadOptions.from_values(read_option_values, "options")
    result = run_replay(
        file, start, every, policies.split(","), parse_overrides(overrides), read_options, output
    )

    def print_result(_: object) -> None:
        views.print_records(result.policies, REPLAY_LEGEND)
        print_line(f"Plots: {result.page}")

    emit_result(result, json, print_result)


@app.command("speed")
def handle_speed(
    source: DatasetArgument,
    parts: Annotated[
        str, Option(help="The parts to time, comma-separated.")
    ] = "scoring,training,interfaces",
    mrr: Annotated[float, Option(help="Time training until this filtered validation MRR.")] = 0.3,
    output: OutputDirectoryOption = DEFAULT_OUTPUT_DIRECTORY,
    json: JsonOption = False,
) -> None:
    """Time kgcover against PyKEEN and a plain matrix product, and through each interface."""
    from kgcover.benchmarks.interface_timing import run_speed_benchmark

    def print_result(result: Mapping[str, Iterable[object]]) -> None:
        for table_name, rows in result.items():
            views.print_records(rows, SPEED_LEGEND[table_name])

    emit_result(run_speed_benchmark(source, parts.split(","), mrr, output), json, print_result)
