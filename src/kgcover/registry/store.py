"""Immutable releases, and the pointer to the live one."""

import shutil
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import model_validator

from kgcover.common.files import (
    compute_checksum,
    compute_fingerprint,
    fsync_path,
    list_matching_paths,
    make_corrupt_file_error,
    read_checksummed_json,
    read_optional_json,
    read_required_json,
    write_atomically,
    write_checksummed_json,
    write_json,
)
from kgcover.common.records import StoredRecord, stored_as
from kgcover.data.review_decisions import DECISION_SCHEMA
from kgcover.errors import CorruptFileError, InputError, KgcoverError, format_suggestion
from kgcover.registry.gate_results import HeldCandidate
from kgcover.registry.manifest import (
    LEGACY_GRAPH_FILE,
    SCORE_FILES,
    CoverageGuarantee,
    Manifest,
    ReleaseFile,
    ReleaseMetrics,
    SplitCounts,
)
from kgcover.settings import ReleaseSettings

if TYPE_CHECKING:
    import polars as pl

FORMAT_VERSION = 6
# The keys of manifest.json that belong to the store, and not to the Manifest.
ENVELOPE_KEYS = ("format", "release", "files")
# Temporary directories in releases/. Both match the pattern ".*.partial" in .dvcignore.
STAGING_DIRECTORY_NAME = ".release.partial"
REMOVAL_DIRECTORY_NAME = ".removed.partial"
CORRUPT_RELEASE_HINT = (
    "If there is no backup, run `kgcover rollback` if the release is live; otherwise delete its "
    "directory."
)


def _has_checksum(path: Path, expected_checksum: str | None) -> bool:
    return path.is_file() and compute_checksum(path) == expected_checksum


def is_intact(release_or_store: Release | ReleaseStore) -> bool:
    """Return whether all files of `release_or_store` match their checksums."""
    try:
        release_or_store.verify()
    except CorruptFileError:
        return False
    return True


@dataclass(frozen=True)
class Release:
    """A directory whose manifest holds the checksum of every file and of itself."""

    directory: Path

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def number(self) -> int:
        """The sequence number at the start of `name`. An adopted model has none."""
        return int(self.name.partition("-")[0])

    @cached_property
    def _raw_manifest(self) -> Any:
        if not (raw_manifest := read_checksummed_json(self.directory / "manifest.json")):
            raise make_corrupt_file_error(self.directory / "manifest.json", CORRUPT_RELEASE_HINT)
        if raw_manifest["format"] > FORMAT_VERSION:
            raise KgcoverError(
                f"Release {self.name} has format {raw_manifest['format']}, but this version of "
                f"kgcover reads formats up to {FORMAT_VERSION}. Upgrade kgcover to open it."
            )
        return raw_manifest

    @property
    def original_name(self) -> str:
        """The name in the manifest, which stays the same if the directory is copied or renamed."""
        return self._raw_manifest["release"]

    @property
    def checksums(self) -> dict[str, str]:
        return self._raw_manifest["files"]

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.model_validate(
            {key: value for key, value in self._raw_manifest.items() if key not in ENVELOPE_KEYS}
        )

    @cached_property
    def guarantees(self) -> list[CoverageGuarantee]:
        """The guarantee of each directed relation that the model knows, indexed by relation id."""
        return read_required_json(
            list[CoverageGuarantee], self.get_verified_path(ReleaseFile.GUARANTEES)
        )

    @property
    def metrics(self) -> ReleaseMetrics:
        return read_required_json(ReleaseMetrics, self.get_verified_path(ReleaseFile.METRICS))

    @property
    def split_counts(self) -> SplitCounts:
        return read_required_json(SplitCounts, self.get_verified_path(ReleaseFile.SPLIT_COUNTS))

    @property
    def review_decisions(self) -> pl.DataFrame:
        """The review decisions at the time of the build. Empty for releases before format 4."""
        import polars as pl

        if ReleaseFile.REVIEW_DECISIONS not in self.checksums:
            return pl.DataFrame(schema=DECISION_SCHEMA)
        return pl.read_parquet(self.get_verified_path(ReleaseFile.REVIEW_DECISIONS), glob=False)

    @property
    def score_checksum(self) -> str:
        return compute_fingerprint([self.checksums[file] for file in SCORE_FILES])

    def resolve_predicate(self, text: str) -> str:
        """Return the label of the predicate whose label or name is `text`, ignoring case.

        Raises:
            InputError: If there is no exact label match and no unique case-insensitive match.
        """
        labels = {guarantee.predicate: guarantee.predicate for guarantee in self.guarantees}
        if text in labels:
            return text
        labels_by_name = {
            guarantee.name: guarantee.predicate for guarantee in self.guarantees if guarantee.name
        }
        labels_by_name |= labels
        matches = {
            label for name, label in labels_by_name.items() if name.casefold() == text.casefold()
        }
        if len(matches) != 1:
            suggestion = format_suggestion(text, labels_by_name)
            raise InputError(f"The live release has no predicate {text!r}.{suggestion}")
        return matches.pop()

    def get_nonexchangeable_predicates(self) -> list[str]:
        """Return the predicates that failed the exchangeability test, sorted."""
        return sorted(
            {guarantee.predicate for guarantee in self.guarantees if not guarantee.exchangeable}
        )

    def get_verified_path(self, name: str) -> Path:
        """Return the path of the file `name` after verifying its checksum.

        All reads of release files go through this method, so a corrupt file is never used.
        """
        if name == ReleaseFile.GRAPH and LEGACY_GRAPH_FILE in self.checksums:
            name = LEGACY_GRAPH_FILE
        path = self.directory / name
        if not _has_checksum(path, self.checksums.get(name)):
            raise make_corrupt_file_error(path, CORRUPT_RELEASE_HINT)
        return path

    def get_verified_paths(self, names: Collection[str]) -> dict[str, Path]:
        """Verify in parallel those of `names` that the release has, and return their paths."""
        present_names = [
            name for name in names if name in self.checksums or name == ReleaseFile.GRAPH
        ]
        with ThreadPoolExecutor() as pool:
            paths = pool.map(self.get_verified_path, present_names)
            return dict(zip(present_names, paths, strict=True))

    def verify(self) -> None:
        """Raise `CorruptFileError` if any file is missing or does not match its checksum."""
        self.get_verified_paths(self.checksums)


class Rollback(StoredRecord):
    """The time of a rollback, the data and settings at that time, and the release it restored."""

    time: Annotated[str, stored_as("time")]
    data_checksum: Annotated[str, stored_as("data")]
    settings: Annotated[ReleaseSettings, stored_as("settings")]
    restored_release: Annotated[str | None, stored_as("to")] = None

    @model_validator(mode="before")
    @classmethod
    def _migrate_format_2(cls, values: Any) -> Any:
        """Drop the checksum of the cut-offs, which formats 1 and 2 stored and nothing reads."""
        return {key: value for key, value in values.items() if key != "cutoffs"}


class LivePointer(StoredRecord):
    """The contents of live.json: the live release's name, and rollbacks by rolled-back release."""

    format: Annotated[int, stored_as("format")] = FORMAT_VERSION
    live: Annotated[str | None, stored_as("live")]
    rollbacks: Annotated[dict[str, Rollback], stored_as("rejected")]

    def get_rollbacks_to_live(self) -> list[Rollback]:
        """Return the rollbacks that restored the current live release.

        Format 2 did not store `restored_release`; there, any rollback of a later release counts.
        """
        return [
            rollback
            for name, rollback in self.rollbacks.items()
            if self._has_restored_live(name, rollback)
        ]

    def _has_restored_live(self, rolled_back_name: str, rollback: Rollback) -> bool:
        if rollback.restored_release:
            return rollback.restored_release == self.live
        return rolled_back_name > str(self.live)


@dataclass(frozen=True)
class ReleaseStore:
    """The releases/ directory: a subdirectory per release, live.json and held.json."""

    directory: Path

    def read_live_pointer(self) -> LivePointer:
        """Read live.json, or return an empty pointer if nothing has been released yet."""
        path = self.directory / "live.json"
        is_tracked = self.directory.with_suffix(".dvc").exists()
        if not path.exists():
            if is_tracked and not any(self.directory.glob("[!.]*")):
                raise InputError(
                    f"{self.directory} is tracked by DVC but missing. "
                    "Run `dvc pull --allow-missing`."
                )
            if not (is_tracked and self.list_releases()):
                return LivePointer(live=None, rollbacks={})
        return read_required_json(
            LivePointer, path, "If there is no backup, `kgcover rollback` recreates it."
        )

    def get_live(self) -> Release | None:
        name = self.read_live_pointer().live
        return self.get_by_name(name) if name else None

    def set_held_candidate(self, held_candidate: HeldCandidate | None) -> None:
        """Record a candidate that failed the gate in held.json; None deletes the record."""
        if held_candidate:
            write_json(self.directory / "held.json", held_candidate)
        else:
            (self.directory / "held.json").unlink(missing_ok=True)

    def read_held_candidate(self) -> HeldCandidate | None:
        return read_optional_json(HeldCandidate, self.directory / "held.json")

    def get_by_name(self, name: str) -> Release:
        """Return the release with the exact `name`, without checking that it exists."""
        return Release(self.directory / name)

    def require_live(self) -> Release:
        if not (live_release := self.get_live()):
            raise InputError("There is no release yet. Add triples and run `kgcover run`.")
        return live_release

    def list_releases(self) -> list[Release]:
        """Return all numbered releases, oldest first."""
        return [
            Release(path) for path in list_matching_paths(self.directory, r"\d{6,}-[0-9a-f]{8}")
        ]

    def verify(self) -> None:
        """Raise `CorruptFileError` if any release has a missing or corrupt file."""
        for release in filter(None, {self.get_live(), *self.list_releases()}):
            release.verify()

    def resolve_release(self, name: str) -> Release:
        """Return the release whose name or number is `name`, or raise `InputError`."""
        releases = self.list_releases()
        for release in releases:
            if name == release.name or name.lstrip("0") == str(release.number):
                return release
        hint = format_suggestion(name, [release.name for release in releases])
        numbers = [release.number for release in releases]
        prefix = name.partition("-")[0]
        requested_number = int(prefix) if prefix.isdecimal() else 0
        if 0 < requested_number < max(numbers, default=0) and requested_number not in numbers:
            hint = " It was removed by `prune` or by the setting keep.refreshed_releases."
        raise InputError(f"There is no release {name!r}.{hint} `kgcover releases` lists them.")

    @contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        """Yield an empty directory in which to assemble a release, and delete it on exit.

        Temporary directories that a killed process left are deleted first.
        """
        for name in (STAGING_DIRECTORY_NAME, REMOVAL_DIRECTORY_NAME):
            shutil.rmtree(self.directory / name, ignore_errors=True)
        staging_directory = self.directory / STAGING_DIRECTORY_NAME
        staging_directory.mkdir(parents=True)
        try:
            yield staging_directory
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    def finalize_release(self, staging_directory: Path, manifest: Manifest | None) -> Release:
        """Write manifest.json and rename `staging_directory` to the release's final name.

        If `manifest` is None, the directory holds an adopted model, which never becomes live.
        """
        paths = sorted(path for path in staging_directory.rglob("*") if path.is_file())
        checksums = {
            path.relative_to(staging_directory).as_posix(): compute_checksum(path) for path in paths
        }
        number = 1 + max((release.number for release in self.list_releases()), default=0)
        content_hash = compute_fingerprint(
            {name: value for name, value in checksums.items() if "/" not in name}
        )
        name = f"{number:06}-{content_hash[:8]}" if manifest else f"adopted-{content_hash[:8]}"
        for path in paths:
            fsync_path(path)
        values = manifest.model_dump(mode="json") if manifest else {}
        raw_manifest = {"format": FORMAT_VERSION, "release": name, **values, "files": checksums}
        write_checksummed_json(staging_directory / "manifest.json", raw_manifest)
        if not (self.directory / name).exists():
            staging_directory.rename(self.directory / name)
        return Release(self.directory / name)

    def write_live_pointer(self, live_pointer: LivePointer) -> None:
        """Replace live.json atomically."""
        write_json(self.directory / "live.json", live_pointer)

    def remove_release(self, release: Release) -> None:
        """Delete `release`, renaming it first so that a kill cannot leave a partial release."""
        removal_directory = self.directory / REMOVAL_DIRECTORY_NAME
        shutil.rmtree(removal_directory, ignore_errors=True)
        shutil.rmtree(release.directory.replace(removal_directory))

    def find_repairable_files(self, release: Release, backup_directory: Path) -> list[str]:
        """Return `release`'s corrupt files if all are intact in `backup_directory`, else []."""
        try:
            checksums = release.checksums
        except CorruptFileError:
            return []
        corrupt_names = [
            name
            for name in checksums
            if not _has_checksum(release.directory / name, checksums[name])
        ]
        is_repairable = all(
            _has_checksum(backup_directory / name, checksums[name]) for name in corrupt_names
        )
        return corrupt_names if is_repairable else []

    def repair_release(self, release: Release, backup_directory: Path) -> None:
        """Restore `release`'s corrupt files from `backup_directory`, if it has all of them."""
        for name in self.find_repairable_files(release, backup_directory):
            with write_atomically(release.directory / name) as temporary_path:
                shutil.copyfile(backup_directory / name, temporary_path)

    def move_release(self, release: Release, destination_directory: Path) -> None:
        """Move `release` into `destination_directory`, replacing any release of the same name."""
        destination_directory.mkdir(exist_ok=True)
        shutil.rmtree(destination_directory / release.name, ignore_errors=True)
        shutil.move(release.directory, destination_directory)
