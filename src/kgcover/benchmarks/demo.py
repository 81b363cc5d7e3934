"""The demo: the UMLS graph from PyKEEN's wheel, with constructed batches that simulate drift."""

import logging
import shutil
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from pydantic import SerializeAsAny, SkipValidation

from kgcover.common.arrays import hash_columns
from kgcover.common.files import write_text
from kgcover.common.records import Record
from kgcover.controller import operations
from kgcover.controller.batch_labels import revert_batches
from kgcover.controller.loading import load
from kgcover.controller.plans import OperationResult
from kgcover.controller.report import ReportResult, write_report
from kgcover.data.batches import TRIPLE_COLUMNS
from kgcover.errors import InputError
from kgcover.inference.rendering import QueryResponse
from kgcover.ingestion.triples import add_triples
from kgcover.workspace.paths import Workspace
from kgcover.workspace.scaffold import init

logger = logging.getLogger(__name__)

MARKER_PATH = Path(".kgcover", "demo")  # Holds the data checksum of a finished demo.
DRIFTING_PREDICATE = "treats"
STEP_TITLES = {
    "graph": "A first release from the UMLS medical graph",
    "monday": "New triples arrive and test the coverage guarantee",
    "feed": "A bad file is added: constructed, with its tail column shifted by one row",
    "revert": "The bad file is reverted",
    "trial": f"A distribution shift: constructed triples use `{DRIFTING_PREDICATE}` in a new way",
    "friday": "More triples, from both the old and the new distribution",
}
MONITOR_ONLY_STEPS = ("monday", "revert", "friday")


class DemoStep(Record):
    """One step of the demo: its equivalent CLI commands, and the result of the last one."""

    title: str
    commands: list[str]
    outcome: SerializeAsAny[OperationResult]


class DemoResult(ReportResult):
    """The demo's steps, its report, and the answer to a final example query."""

    workspace: str
    steps: list[DemoStep]
    answer: SkipValidation[QueryResponse]


def read_umls_triples() -> pl.DataFrame:
    """Return the distinct UMLS triples, read directly because importing PyKEEN is slow."""
    dataset_directory = Path(str(distribution("pykeen").locate_file("pykeen/datasets/umls")))
    paths = (dataset_directory / f"{split_name}.txt" for split_name in ("train", "valid", "test"))
    options: dict[str, Any] = {
        "separator": "\t",
        "has_header": False,
        "new_columns": TRIPLE_COLUMNS,
        "glob": False,
    }
    return pl.concat(pl.read_csv(path, **options) for path in paths).unique().sort(TRIPLE_COLUMNS)


def write_default_data(workspace: Workspace) -> None:
    """Write UMLS as the first batch, unless `workspace` already has triples.

    The file is byte-identical to the one that the checkout's data.dvc records.
    """
    with workspace.acquire_lock():
        if not workspace.batches.list_batch_files():
            workspace.batches.append(
                read_umls_triples().with_columns(
                    date=pl.lit(None, pl.Date), step=None, retract=0, file=pl.lit("")
                )
            )


def _shuffle_triples(triples: pl.DataFrame) -> pl.DataFrame:
    """Return `triples` in a deterministic pseudorandom order."""
    return triples[np.argsort(hash_columns(np.arange(triples.height), 1))]


def make_demo_batches() -> dict[str, pl.DataFrame]:
    """Return the demo's batches by name.

    "graph" is most of UMLS. "monday", "feed" and "friday" are random parts of the rest, and "feed"
    has its tail column shifted by one row. "trial" and ten triples of "friday" are constructed, and
    use `treats` with a different distribution. "unseen" is one (virus, causes, ?) triple that is
    never added, so that the example query has a missing answer.
    """
    triples = read_umls_triples()
    is_virus_cause = (pl.col("head") == "virus") & (pl.col("predicate") == "causes")
    triples, virus_causes = triples.filter(~is_virus_cause), triples.filter(is_virus_cause)
    is_query_answer = pl.col("tail") == "disease_or_syndrome"
    heads = triples.filter(predicate="interacts_with").select("head").unique()
    tails = triples.filter(predicate="diagnoses").select("tail").unique()
    candidate_triples = heads.join(tails, how="cross").select(
        "head", pl.lit(DRIFTING_PREDICATE).alias("predicate"), "tail"
    )
    drift_triples = _shuffle_triples(
        candidate_triples.join(triples, on=TRIPLE_COLUMNS, how="anti").sort(TRIPLE_COLUMNS)
    )
    triples = _shuffle_triples(triples)
    return {
        "graph": pl.concat([triples[360:], virus_causes.filter(~is_query_answer)]),
        "monday": triples[:120],
        "feed": triples[120:240].with_columns(pl.col("tail").shift(1, fill_value="virus")),
        "trial": drift_triples[:60],
        "friday": pl.concat([triples[240:360], drift_triples[60:70]]),
        "unseen": virus_causes.filter(is_query_answer),
    }


def _clear_demo_directory(directory: Path) -> None:
    """Remove an earlier demo from `directory`. Raise InputError if it has other content."""
    marker_path = directory / MARKER_PATH
    if marker_path.exists():
        if marker_path.read_text() != Workspace(directory).batches.compute_data_checksum():
            raise InputError(
                f"{directory} contains triples that the demo did not add. Choose another directory."
            )
        shutil.rmtree(directory)
    elif directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} is not empty. Choose another directory for the demo.")


def _write_marker(workspace: Workspace) -> None:
    """Record the checksum of the data that the demo has added so far."""
    write_text(workspace.root / MARKER_PATH, workspace.batches.compute_data_checksum())


def _run_step(workspace: Workspace, step_name: str, triples: pl.DataFrame | None) -> DemoStep:
    """Add `triples`, or revert the last batch if it is None. Then monitor or run."""
    title = STEP_TITLES[step_name]
    logger.info(f"== {title}")
    if triples is None:
        last_batch = workspace.batches.get_last_batch()
        revert_batches(workspace, [last_batch])
        commands = [f"kgcover revert {last_batch}"]
    else:
        batch_path = workspace.root / "inbox" / "done" / f"{step_name}.tsv"
        batch_path.parent.mkdir(parents=True, exist_ok=True)
        triples.write_csv(batch_path, separator="\t")
        add_triples(workspace, batch_path)
        commands = [f"kgcover add {batch_path.name}"]
    _write_marker(workspace)
    if step_name in MONITOR_ONLY_STEPS:
        result = operations.monitor_coverage(workspace)
        commands.append("kgcover monitor")
    else:
        result = operations.run_loop(workspace)
        commands.append("kgcover run")
    return DemoStep(title=title, commands=commands, outcome=result)


def run_demo(directory: Path) -> DemoResult:
    """Create a workspace in `directory` and run the demo's steps in it.

    An earlier demo workspace there is replaced, unless its data has changed since that demo.
    """
    _clear_demo_directory(directory)
    workspace = init(directory)
    _write_marker(workspace)
    batches = make_demo_batches()
    steps = [_run_step(workspace, name, batches.get(name)) for name in STEP_TITLES]
    query = batches["unseen"].row(0, named=True)
    answer = load(workspace).ask(head=query["head"], predicate=query["predicate"])
    return DemoResult(
        workspace=str(workspace.root), steps=steps, answer=answer, **dict(write_report(workspace))
    )
