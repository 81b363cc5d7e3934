"""The data directory: numbered, append-only batches of triples, with node attributes.

facts-000003-000009.csv   Batches 3 to 9, written by one `add`. A row names its input file only if
                          it differs from the previous row's. Small files are compacted into one,
                          which has an `add` column with each row's add id.
nodes-000001.csv          id, name, type, description, synonyms. Later files override earlier ones.
verdicts-000001.csv       head, predicate, tail, verdict. Later files override earlier ones.
reverted.json             The numbers of the reverted batches.
origins.json              The batches that the user marked as proposed or independent.
sources.json              The source of each batch that has a named source.
checksums.json            The checksums of each CSV file at the time it was written.

One `add` operation writes one or more batches. Its *add id* is the number of its first batch.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from kgcover.common.files import (
    compute_checksum,
    compute_fingerprint,
    list_matching_paths,
    make_corrupt_file_error,
    read_required_json,
    write_atomically,
    write_json,
)
from kgcover.common.numbered_files import FileSeries, SequenceNumber
from kgcover.common.records import Record

if TYPE_CHECKING:
    import polars as pl

TRIPLE_COLUMNS = ("head", "predicate", "tail")
NODE_SCHEMA = dict.fromkeys(("id", "name", "type", "description", "synonyms"), str)
SYNONYM_SEPARATOR = "|"
BATCH_FILE_PATTERN = r"facts-\d{6,}-\d{6,}\.csv"
NODE_FILE_PATTERN = r"nodes-\d{6,}(-\d{6,})?\.csv"
DECISION_FILE_PATTERN = r"verdicts-\d{6,}\.csv"
CSV_FILE_PATTERN = f"{BATCH_FILE_PATTERN}|{NODE_FILE_PATTERN}|{DECISION_FILE_PATTERN}"
METADATA_FILES = ("reverted.json", "origins.json", "sources.json")
NO_TIMESTAMP = -(2**62)
DEFAULT_SOURCE = "default"
Origin = Literal["proposed", "independent"]


class ChangeType(IntEnum):
    """The values of the `retract` column.

    RETRACT removes a triple for all sources, and WITHDRAW only for the batch's own source.
    """

    ADD = 0
    RETRACT = 1
    WITHDRAW = 2


class Checksums(NamedTuple):
    """The digests of one file. `md5` is the file's address in the DVC cache."""

    sha256: str
    md5: str


class BatchSummary(Record):
    """The metadata of one batch. `facts` and `retracted` count its added and removed triples."""

    batch: int
    date: str | None
    step: int | None
    source: str
    files: list[str]
    facts: int
    retracted: int
    reverted: bool
    origin: Origin | None


def make_timestamp_expression() -> pl.Expr:
    """Return an expression for a row's timestamp: its date in days since 1970, else its step.

    Rows with neither get NO_TIMESTAMP, which sorts first.
    """
    import polars as pl

    return pl.coalesce(pl.col("date").cast(pl.Int64), "step", pl.lit(NO_TIMESTAMP))


def merge_nodes(*tables: pl.DataFrame) -> pl.DataFrame:
    """Merge `tables` by id, taking the last non-empty value of each column, or "" if none is."""
    import polars as pl

    rows = pl.concat([pl.DataFrame(schema=NODE_SCHEMA), *tables], how="diagonal")
    latest_values = pl.exclude("id").replace("", None).last(ignore_nulls=True).fill_null("")
    return rows.group_by("id", maintain_order=True).agg(latest_values)


def _read_nodes(path: Path) -> pl.DataFrame:
    import polars as pl

    return pl.read_csv(path, infer_schema=False, glob=False)


def _parse_number_range(stem: str) -> tuple[SequenceNumber, SequenceNumber]:
    """Return the first and last number in the file name `stem`, such as facts-000003-000009."""
    numbers = stem.split("-")[1:]
    return (int(numbers[0]),), (int(numbers[-1]),)


def _write_rows(directory: Path, rows: pl.DataFrame) -> None:
    """Write `rows` atomically to a batch file in `directory`.

    Optional columns without values are omitted, and `file` is written only where it differs from
    the previous row's.
    """
    import polars as pl

    columns = [pl.col("batch", "date", "retract", *TRIPLE_COLUMNS)]
    if rows["step"].count():
        columns.append(pl.col("step"))
    if (rows["file"] != "").any():
        file = pl.col("file")
        columns.append(pl.when(file.ne_missing(file.shift())).then(file))
    if "add" in rows.columns:
        columns.append(pl.col("add"))
    first_batch, last_batch = rows.select(first=pl.min("batch"), last=pl.max("batch")).row(0)
    path = directory / f"facts-{first_batch:06}-{last_batch:06}.csv"
    with write_atomically(path) as temporary_path:
        rows.select(columns).write_csv(temporary_path)


@dataclass(frozen=True)
class BatchFile:
    """A CSV file that holds the batches from `first_batch` to `last_batch`, inclusive."""

    path: Path
    first_batch: int
    last_batch: int

    def read(self) -> pl.DataFrame:
        """Return the file's rows.

        The columns are batch, date, retract, head, predicate, tail, step, file ("" if unknown)
        and add (the add id).
        """
        import polars as pl

        schema = {"batch": pl.Int32, "date": pl.Date, "retract": pl.Int8}
        schema |= dict.fromkeys(TRIPLE_COLUMNS, pl.String)
        with self.path.open("rb") as file:
            header = file.readline().decode(errors="replace").rstrip().split(",")
        optional_schema = {"step": pl.Int64, "file": pl.String, "add": pl.Int32}
        schema |= {name: dtype for name, dtype in optional_schema.items() if name in header}
        try:
            rows = pl.read_csv(self.path, schema=schema, glob=False)
        except pl.exceptions.PolarsError:
            raise make_corrupt_file_error(self.path) from None
        null_counts = rows.select("batch", "retract", *TRIPLE_COLUMNS).null_count().row(0)
        if rows.is_empty() or any(null_counts):
            raise make_corrupt_file_error(self.path)
        missing_columns = (
            pl.lit(None, optional_schema[name]).alias(name)
            for name in optional_schema.keys() - schema
        )
        filled_columns = (
            pl.col("file").forward_fill().fill_null(""),
            pl.col("add").fill_null(self.first_batch),
        )
        return (
            rows.with_columns(missing_columns)
            .with_columns(filled_columns)
            .select("batch", "date", "retract", *TRIPLE_COLUMNS, *optional_schema)
        )


@dataclass(frozen=True)
class BatchStore:
    """Access to the data directory. Listing files is fast, because only reading imports Polars."""

    directory: Path

    @property
    def _triple_series(self) -> FileSeries:
        return FileSeries(self.directory, BATCH_FILE_PATTERN, _parse_number_range)

    @property
    def _node_series(self) -> FileSeries:
        return FileSeries(self.directory, NODE_FILE_PATTERN, _parse_number_range)

    def is_compacted(self, file_name: str) -> bool:
        """Return whether the batch or node file `file_name` was merged into another file."""
        all_series = (self._triple_series, self._node_series)
        return any(series.is_superseded(file_name) for series in all_series)

    def list_batch_files(self) -> list[BatchFile]:
        """Return the batch files in order, except those that compaction has superseded."""
        return [
            BatchFile(path, *map(int, path.stem.split("-")[1:]))
            for path in self._triple_series.list_files()
        ]

    def get_add_range(self, batch: int) -> range:
        """Return the numbers of all batches written by the `add` that wrote `batch`."""
        file = next(file for file in self.list_batch_files() if file.last_batch >= batch)
        add_ids = file.read()["add"].unique().to_list()
        next_add_id = min(
            (add_id for add_id in add_ids if add_id > batch), default=file.last_batch + 1
        )
        return range(max(add_id for add_id in add_ids if add_id < next_add_id), next_add_id)

    def read_latest_adds(self, add_count: int, after_batch: int) -> pl.DataFrame:
        """Return the rows of the last `add_count` add operations that follow `after_batch`."""
        import polars as pl

        frames: list[pl.DataFrame] = []
        add_ids: set[int] = set()
        for file in self.list_batch_files()[::-1]:
            if len(add_ids) < add_count and file.last_batch > after_batch:
                frames.insert(0, file.read().filter(pl.col("add") > after_batch))
                add_ids.update(frames[0]["add"].unique())
        if not add_ids:
            return pl.DataFrame()
        return pl.concat(frames).filter(pl.col("add") >= sorted(add_ids)[-add_count:][0])

    def get_last_batch(self) -> int:
        """Return the highest batch number, or 0 if there are no batches."""
        return max((file.last_batch for file in self.list_batch_files()), default=0)

    def list_node_files(self) -> list[Path]:
        return self._node_series.list_files()

    def read_reverted(self) -> list[int]:
        path = self.directory / "reverted.json"
        return read_required_json(list[int], path) if path.exists() else []

    def read_origins(self) -> dict[int, Origin]:
        path = self.directory / "origins.json"
        return read_required_json(dict[int, Origin], path) if path.exists() else {}

    def list_proposed(self) -> list[int]:
        """Return the sorted numbers of the batches whose origin is "proposed"."""
        return sorted(
            batch for batch, origin in self.read_origins().items() if origin == "proposed"
        )

    def read_sources(self) -> dict[int, str]:
        """Return the source name by batch number. Batches of DEFAULT_SOURCE are omitted."""
        path = self.directory / "sources.json"
        return read_required_json(dict[int, str], path) if path.exists() else {}

    def _update_metadata(
        self,
        file_name: str,
        current: Mapping[int, str],
        batch_numbers: list[int],
        value: str | None,
    ) -> None:
        """Set `batch_numbers` to `value` in the JSON file `file_name`; None removes them."""
        updated = {batch: current[batch] for batch in current if batch not in batch_numbers}
        if value:
            updated |= dict.fromkeys(batch_numbers, value)
        if updated != current:
            write_json(self.directory / file_name, updated)

    def set_origin(self, batch_numbers: list[int], origin: Origin | None) -> None:
        self._update_metadata("origins.json", self.read_origins(), batch_numbers, origin)

    def set_source(self, batch_numbers: list[int], source: str) -> None:
        stored_source = None if source == DEFAULT_SOURCE else source
        self._update_metadata("sources.json", self.read_sources(), batch_numbers, stored_source)

    def summarize_batches(self) -> list[BatchSummary]:
        """Return a summary of every batch in order, including reverted batches."""
        import polars as pl

        is_addition = pl.col("retract") == ChangeType.ADD
        aggregations = {
            "date": pl.col("date").first().cast(str),
            "step": pl.col("step").first(),
            "facts": is_addition.sum(),
            "retracted": (~is_addition).sum(),
            "files": pl.col("file").filter(pl.col("file") != "").unique(maintain_order=True),
        }
        reverted = self.read_reverted()
        origins = self.read_origins()
        sources = self.read_sources()
        return [
            BatchSummary(
                **row,
                source=sources.get(row["batch"], DEFAULT_SOURCE),
                reverted=row["batch"] in reverted,
                origin=origins.get(row["batch"]),
            )
            for file in self.list_batch_files()
            for row in file.read().group_by("batch").agg(**aggregations).sort("batch").to_dicts()
        ]

    def read_provenance(self, batch_numbers: Collection[int]) -> pl.DataFrame:
        """Return the triples that `batch_numbers` added, with batch, file, add id and source."""
        import polars as pl

        batch_numbers = set(batch_numbers)
        is_addition = pl.col("retract") == ChangeType.ADD
        is_selected = pl.col("batch").is_in(list(batch_numbers)) & is_addition
        schema = pl.Schema(
            {"batch": int, **dict.fromkeys((*TRIPLE_COLUMNS, "file"), str), "add": int}
        )
        frames = [
            file.read().filter(is_selected).select(*schema).cast(schema)
            for file in self.list_batch_files()
            if not batch_numbers.isdisjoint(range(file.first_batch, file.last_batch + 1))
        ]
        source = pl.col("batch").replace_strict(
            self.read_sources(), default=DEFAULT_SOURCE, return_dtype=pl.String
        )
        return pl.concat([pl.DataFrame(schema=schema), *frames]).with_columns(source=source)

    def read_checksums(self) -> dict[str, Checksums]:
        """Return the recorded checksums by file name."""
        path = self.directory / "checksums.json"
        return read_required_json(dict[str, Checksums], path) if path.exists() else {}

    def _list_active_files(self) -> list[Path]:
        """Return the batch, node and decision files that compaction has not superseded."""
        return [
            *self._triple_series.list_files(),
            *self.list_node_files(),
            *list_matching_paths(self.directory, DECISION_FILE_PATTERN),
        ]

    def record_checksums(self) -> None:
        """Record the checksums of new files, and then drop those of compacted files."""
        recorded = self.read_checksums()
        active_paths = self._list_active_files()
        new_checksums = {
            path.name: Checksums(compute_checksum(path), compute_checksum(path, "md5"))
            for path in active_paths
            if path.name not in recorded
        }
        if new_checksums:
            active_names = {path.name for path in active_paths}
            retained = {
                name: checksums
                for name, checksums in recorded.items()
                if name in active_names or not self.is_compacted(name)
            }
            write_json(self.directory / "checksums.json", retained | new_checksums)

    def compute_data_checksum(self) -> str:
        """Return one checksum of all data and metadata files.

        Raises:
            CorruptFileError: If a file is missing or differs from its recorded checksum.
        """
        paths = [
            *self._list_active_files(),
            *list_matching_paths(self.directory, "|".join(METADATA_FILES)),
        ]
        actual_checksums = {path.name: compute_checksum(path) for path in paths}
        for name, (sha256, md5) in self.read_checksums().items():
            if actual_checksums.get(name) != sha256 and not self.is_compacted(name):
                restore_command = f"cp .dvc/cache/files/md5/{md5[:2]}/{md5[2:]} data/{name}"
                raise make_corrupt_file_error(
                    self.directory / name, f"If `dvc repro` has run since, use `{restore_command}`."
                )
        return compute_fingerprint(actual_checksums)

    def revert(self, batch_numbers: list[int]) -> None:
        """Mark `batch_numbers` as reverted. Their files are kept."""
        write_json(
            self.directory / "reverted.json", sorted({*self.read_reverted(), *batch_numbers})
        )

    def append(
        self, rows: pl.DataFrame, origin: Origin | None = None, source: str = DEFAULT_SOURCE
    ) -> list[int]:
        """Write `rows` as one batch for each distinct timestamp, and return the batch numbers.

        `rows` has the columns head, predicate, tail, date, step, retract and file.
        """
        rows = rows.with_columns(
            batch=make_timestamp_expression().rank("dense") + self.get_last_batch()
        )
        batch_numbers = rows["batch"].unique().sort().to_list()
        # Write origin and source first, so that a crash cannot leave a batch without them.
        self.set_origin(batch_numbers, origin)
        self.set_source(batch_numbers, source)
        _write_rows(self.directory, rows)
        self._triple_series.compact(self._merge_batch_files)
        self.record_checksums()
        return batch_numbers

    def _merge_batch_files(self, paths: list[Path]) -> None:
        import polars as pl

        frames = [file.read() for file in self.list_batch_files() if file.path in paths]
        _write_rows(self.directory, pl.concat(frames))

    def read_nodes(self, *extra_tables: pl.DataFrame) -> pl.DataFrame:
        """Return the stored nodes followed by `extra_tables`, merged with `merge_nodes`."""
        return merge_nodes(*map(_read_nodes, self.list_node_files()), *extra_tables)

    def attach_names(self, triples: pl.DataFrame) -> pl.DataFrame:
        """Add head_name, predicate_name and tail_name to `triples`, with null for no name."""
        import polars as pl

        nodes = self.read_nodes().filter(pl.col("name") != "")
        names = pl.col(*TRIPLE_COLUMNS).replace_strict(
            nodes["id"], nodes["name"], default=None, return_dtype=pl.String
        )
        return triples.with_columns(names.name.suffix("_name"))

    def find_changed_nodes(self, nodes: pl.DataFrame) -> pl.DataFrame:
        """Return the merged rows of the ids that storing `nodes` would add or change."""
        columns = list(NODE_SCHEMA)
        return self.read_nodes(nodes).join(
            self.read_nodes(), on=columns, how="anti", maintain_order="left"
        )

    def append_nodes(self, nodes: pl.DataFrame) -> None:
        """Write `nodes` to a new node file, unless it is empty."""
        if nodes.is_empty():
            return
        last_number = max(
            (_parse_number_range(path.stem)[1][0] for path in self.list_node_files()), default=0
        )
        with write_atomically(self.directory / f"nodes-{last_number + 1:06}.csv") as temporary_path:
            nodes.write_csv(temporary_path)
        self._node_series.compact(self._merge_node_files)
        self.record_checksums()

    def _merge_node_files(self, paths: list[Path]) -> None:
        import polars as pl

        (first_number,), _ = _parse_number_range(paths[0].stem)
        _, (last_number,) = _parse_number_range(paths[-1].stem)
        merged_path = self.directory / f"nodes-{first_number:06}-{last_number:06}.csv"
        with write_atomically(merged_path) as temporary_path:
            pl.concat(map(_read_nodes, paths), how="diagonal").write_csv(temporary_path)
