"""The append-only ledger of coverage outcomes.

Each new triple is evaluated once per direction, by the release that was live at the time.
"""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from pydantic import TypeAdapter

from kgcover.common.files import (
    make_corrupt_file_error,
    read_checksummed_json,
    write_checksummed_json,
    write_parquet,
)
from kgcover.common.numbered_files import FileSeries
from kgcover.common.records import StoredRecord, stored_as
from kgcover.monitoring.result import MonitoringResult

if TYPE_CHECKING:
    import polars as pl

FORMAT_VERSION = 3
CHECK_FILE_PATTERN = r"check-\d{6,}(-\d+)?(\.to-\d{6,}(-\d+)?)?\.parquet"
RESULT_FILE = "verdict.json"
# Column names are part of the stored format. Those that need a definition:
#   unseen: whether the triple has an entity or predicate that the model was not trained on.
#   group: the directed relation id.
#   head_suspect, tail_suspect: entity ids for burst detection, or -1 if exempt.
#   thresholds: the key from `compute_threshold_keys`.
#   picked_since: the first batch of a selection-biased run that ends in this batch.
LEDGER_SCHEMA = {
    "check": int,
    "batch": int,
    "release": str,
    "head": str,
    "predicate": str,
    "tail": str,
    "direction": str,
    "outcome": str,
    "unseen": bool,
    "covered": bool,
    "size": int,
    "target": float,
    "guarantee": str,
    "group": int,
    "head_suspect": int,
    "tail_suspect": int,
    "thresholds": int,
    "rank": int,
    "picked_since": int,
}


class LedgerPosition(NamedTuple):
    """Version of the data at a check: the last batch number and the number of reverted batches."""

    batch: int = 0
    revert_count: int = 0


class Alarm(StoredRecord):
    """The messages about an alarm, as they were reported at that check."""

    check_number: Annotated[int, stored_as("check")]
    release: Annotated[str, stored_as("release")]
    messages: Annotated[list[str], stored_as("sentences")]


ALARM_LIST_ADAPTER = TypeAdapter(list[Alarm | None])


def _parse_position_range(stem: str) -> tuple[LedgerPosition, LedgerPosition]:
    """Return the first and last position encoded in the `stem` of a ledger file's name."""
    positions = [LedgerPosition(*map(int, part.split("-")[1:])) for part in stem.split(".")]
    return positions[0], positions[-1]


def _format_position(position: LedgerPosition) -> str:
    revert_suffix = f"-{position.revert_count}" if position.revert_count else ""
    return f"{position.batch:06}{revert_suffix}"


def _read_file_alarms(path: Path) -> list[Alarm | None]:
    """Return the alarm, or None, of each check in the file at `path`."""
    import polars as pl

    metadata = pl.read_parquet_metadata(path)
    # Before format 3, a file held one check, with its alarm under "kgcover_alarm".
    alarms_json = metadata.get("kgcover_alarms") or f"[{metadata.get('kgcover_alarm', 'null')}]"
    return ALARM_LIST_ADAPTER.validate_json(alarms_json)


def _read_rows(paths: list[Path]) -> pl.DataFrame:
    """Read and concatenate `paths`. On failure, raise `CorruptFileError` for the first bad one."""
    import polars as pl

    try:
        return pl.read_parquet(
            paths, schema=pl.Schema(LEDGER_SCHEMA), missing_columns="insert", glob=False
        )
    except pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError:
        for path in paths[:-1]:
            _read_rows([path])
        raise make_corrupt_file_error(
            paths[-1], "If there is no backup, delete it and ledger.dvc."
        ) from None


@dataclass(frozen=True)
class Ledger:
    """A directory with the outcomes of all checks, and the cached monitoring result.

    Each Parquet file is named after the positions of its first and last check. Within a batch,
    rows are in pseudo-random order, which is the order in which the detectors read them.
    """

    directory: Path

    @property
    def file_series(self) -> FileSeries:
        return FileSeries(self.directory, CHECK_FILE_PATTERN, _parse_position_range)

    def list_files(self) -> list[Path]:
        return self.file_series.list_files()

    def get_position(self) -> LedgerPosition:
        """Return the position of the latest check, or zeros if there is none."""
        return max(
            (_parse_position_range(path.stem)[1] for path in self.list_files()),
            default=LedgerPosition(),
        )

    def _write_file(self, name: str, rows: pl.DataFrame, alarms: list[Alarm | None]) -> None:
        metadata = {
            "kgcover_format": str(FORMAT_VERSION),
            "kgcover_alarms": ALARM_LIST_ADAPTER.dump_json(alarms).decode(),
        }
        write_parquet(self.directory / f"check-{name}.parquet", rows, **metadata)

    def _merge_files(self, paths: list[Path]) -> None:
        first_position, _ = _parse_position_range(paths[0].stem)
        _, last_position = _parse_position_range(paths[-1].stem)
        name = f"{_format_position(first_position)}.to-{_format_position(last_position)}"
        rows = _read_rows(paths).rechunk()
        self._write_file(name, rows, [alarm for path in paths for alarm in _read_file_alarms(path)])

    def append(
        self, rows: pl.DataFrame, position: LedgerPosition, alarm: Alarm | None = None
    ) -> None:
        """Write the `rows` and the `alarm` of one check, then compact small files."""
        self._write_file(_format_position(position), rows, [alarm])
        self.file_series.compact(self._merge_files)

    def read_alarms(self, max_checks: int) -> list[Alarm]:
        """Return the alarms of the last `max_checks` checks.

        An alarm that persists over consecutive checks of one release is returned once, from the
        first of them.
        """
        check_alarms: list[Alarm | None] = []
        for path in self.list_files()[::-1]:
            if len(check_alarms) >= max_checks:
                break
            check_alarms = _read_file_alarms(path) + check_alarms
        return [
            alarm
            for previous, alarm in pairwise([None, *check_alarms[-max_checks:]])
            if alarm and not (previous and previous.release == alarm.release)
        ]

    def read_rows(self, reverted_batches: list[int]) -> pl.DataFrame:
        """Return all ledger rows except those of `reverted_batches`."""
        import polars as pl

        paths = self.list_files()
        rows = _read_rows(paths) if paths else pl.DataFrame(schema=LEDGER_SCHEMA)
        return rows.filter(~pl.col("batch").is_in(reverted_batches)) if reverted_batches else rows

    def load_result(self, input_checksum: str | None = None) -> MonitoringResult | None:
        """Return the cached monitoring result, or None if it is missing or corrupt.

        If `input_checksum` is given, a result that was saved with another one is also None.
        """
        stored = read_checksummed_json(self.directory / RESULT_FILE)
        if not stored or input_checksum not in (stored.pop("basis"), None):
            return None
        return MonitoringResult.model_validate(stored)

    def save_result(self, monitoring_result: MonitoringResult, input_checksum: str) -> None:
        """Cache `monitoring_result` with the checksum of the inputs that it was computed from."""
        write_checksummed_json(
            self.directory / RESULT_FILE,
            {"basis": input_checksum, **monitoring_result.model_dump()},
        )
