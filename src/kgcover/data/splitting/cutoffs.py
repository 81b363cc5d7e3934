"""The schema of configs/cutoffs.yaml: every input of a release other than data and settings."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import Field
from ruamel.yaml import YAML

from kgcover.common.files import write_atomically
from kgcover.common.records import stored_as
from kgcover.data.batches import BatchStore
from kgcover.errors import InputError
from kgcover.settings import StrictRecord

BatchNumber = Annotated[int, Field(ge=0)]
FILE_HEADER = (
    "# kgcover writes this file. A cut-off is a batch number; null means the newest batch.\n"
)


class TrainingCutoff(StrictRecord):
    """The batches that the model trains on, and the model that it starts from.

    Attributes:
        last_batch: The last batch used for training. None means the newest batch.
        parent: The name of the release whose model is the warm start.
        reuse_parent: Whether to use the parent's model without further training.
        excluded_batches: Reverted batches whose labels are assigned no ids.
        proposed_batches: Batches whose triples are never held out.
    """

    last_batch: Annotated[BatchNumber | None, stored_as("through")] = None
    parent: Annotated[Annotated[str, Field(pattern=r"^[\w-]+$")] | None, stored_as("parent")] = None
    reuse_parent: Annotated[bool, stored_as("reuse")] = False
    excluded_batches: Annotated[list[BatchNumber], stored_as("forgotten")] = []
    proposed_batches: Annotated[list[BatchNumber], stored_as("proposed")] = []


class CalibrationWindow(StrictRecord):
    """The calibration window of one predicate, which supplies its calibration and test triples.

    Attributes:
        last_batch: The last batch in the window.
        max_triples: The window size. The newest triples that the model has not seen are selected.
        first_batch: The first batch in the window: the predicate's change point, or 0.
    """

    last_batch: Annotated[BatchNumber, stored_as("through")]
    max_triples: Annotated[int, Field(ge=0), stored_as("facts")]
    first_batch: Annotated[BatchNumber, stored_as("since")] = 0


class Cutoffs(StrictRecord):
    """The batch numbers that determine a release's split.

    Attributes:
        last_snapshot_batch: Undated batches up to this one have no temporal order.
        last_context_batch: The last batch of the graph that queries are answered from.
        rescoring_batch: Calibration triples are scored in the graph as of this batch, or later.
        proposed_batches: Batches whose triples are never used for calibration.
        reason: Why the release was built.
        windows: The calibration window by predicate label.
    """

    last_snapshot_batch: Annotated[BatchNumber | None, stored_as("snapshot")] = None
    training: Annotated[TrainingCutoff, stored_as("training")] = TrainingCutoff()
    last_context_batch: Annotated[BatchNumber | None, stored_as("context")] = None
    rescoring_batch: Annotated[BatchNumber, stored_as("rescored")] = 0
    proposed_batches: Annotated[list[BatchNumber], stored_as("proposed")] = []
    reason: Annotated[str, stored_as("reason")] = "The first release."
    windows: Annotated[dict[str, CalibrationWindow], stored_as("windows")] = {}

    def pin_batches(self, batch_store: BatchStore) -> Cutoffs:
        """Return a copy in which each cut-off that is None is the last batch of `batch_store`.

        Pinning the training cut-off also records the store's reverted and proposed batches.
        """
        last_batch = batch_store.get_last_batch()
        cutoffs = self
        if self.training.last_batch is None:
            proposed = sorted({*self.proposed_batches, *batch_store.list_proposed()})
            training = self.training.copy_with(
                last_batch=last_batch,
                excluded_batches=batch_store.read_reverted(),
                proposed_batches=proposed,
            )
            cutoffs = self.copy_with(training=training, proposed_batches=proposed)
        if self.last_snapshot_batch is None:
            cutoffs = cutoffs.copy_with(last_snapshot_batch=last_batch)
        if self.last_context_batch is None:
            cutoffs = cutoffs.copy_with(last_context_batch=last_batch)
        return cutoffs

    @property
    def last_scored_batch(self) -> int:
        """The last batch that the thresholds depend on."""
        return max(self.rescoring_batch, self.get_last_calibration_batch())

    @property
    def last_training_batch(self) -> int:
        """The training cut-off, or 0 if it is not pinned."""
        return self.training.last_batch or 0

    def get_last_calibration_batch(self, predicate: str | None = None) -> int:
        """Return the last batch in the window of `predicate`, or in any window if it is None.

        The result is never less than `last_training_batch`.
        """
        windows = self.windows.values() if predicate is None else [self.windows.get(predicate)]
        return max([self.last_training_batch, *(window.last_batch for window in windows if window)])

    def write_yaml(self, path: Path) -> None:
        """Write the cut-offs to `path`, unless the file already holds the same values."""
        with suppress(InputError):
            if self.from_yaml(path) == self:
                return
        yaml = YAML(typ="safe")
        yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
        with (
            write_atomically(path) as temporary_path,
            temporary_path.open("w", encoding="utf-8") as file,
        ):
            file.write(FILE_HEADER)
            yaml.dump(self.model_dump(), file)
