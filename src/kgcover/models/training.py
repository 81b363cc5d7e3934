"""Model training with early stopping on validation triples, from scratch or from a parent."""

import json
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from kgcover.common.arrays import NamedArrays
from kgcover.common.files import write_atomically
from kgcover.common.progress import track_progress
from kgcover.common.tensor_files import save_tensors
from kgcover.data.queries import AnswerIndex, Queries
from kgcover.data.triples import Role, TripleSet
from kgcover.models.evaluation import compute_filtered_mrr, require_finite
from kgcover.models.examples import TrainingExamples
from kgcover.models.interactions import INTERACTIONS, Interaction, get_interaction
from kgcover.models.model import EmbeddingModel, LearningCurve, Model
from kgcover.models.trainer import Trainer, limit_threads
from kgcover.settings import TrainSettings

logger = logging.getLogger(__name__)

# Keys in `Trainer.state` and in model files. "groups" is the table of directed relations.
TABLE_NAMES = ("entities", "groups")
INITIAL_SCALE = 1e-3
MAX_FULL_SOFTMAX_ENTITIES = 2000
DEFAULT_NEGATIVE_COUNT = 512
# Above this many entities the default dimension is halved, so that the model fits on one machine.
LARGE_GRAPH_ENTITIES = 200_000
# The default epoch count gives about this many steps, within MIN_EPOCHS and MAX_EPOCHS.
TARGET_STEP_COUNT = 5500
MIN_EPOCHS = 3
MAX_EPOCHS = 40
SMALL_GRAPH_TRIPLES = 15_000
PLATEAU_PATIENCE = 4
MAX_VALIDATION_QUERIES = 3000
MIN_WARM_START_EPOCH_FRACTION = 1 / 8
WARM_START_LR_MULTIPLIER = 0.12
CHECKPOINT_INTERVAL_SECONDS = 30


@dataclass(frozen=True)
class ParentModel:
    """The model to warm-start from, and the triples that it has seen."""

    model: Model
    training: TripleSet


@dataclass
class LearningRateSchedule:
    """A learning rate that is constant until epoch `anneal`, then decays to zero at `epochs`.

    The field names are keys in a checkpoint's metadata.
    """

    epochs: int
    anneal: float
    curve: LearningCurve = field(default_factory=list)

    def get_multiplier(self, epoch: float) -> float:
        """Return the learning rate multiplier at the fractional `epoch`."""
        return min(1, (self.epochs - epoch) / (self.epochs - self.anneal))

    def record_epoch(self, mrr: float) -> bool:
        """Append an epoch's validation `mrr`, and return whether it is the best so far.

        After PLATEAU_PATIENCE epochs without improvement, the decay starts early.
        """
        epoch = len(self.curve) + 1
        self.curve.append({"epoch": epoch, "tuning_mrr": mrr})
        epochs_since_best = int(np.argmax([point["tuning_mrr"] for point in reversed(self.curve)]))
        if epochs_since_best >= PLATEAU_PATIENCE and epoch < self.anneal:
            self.anneal = epoch
            self.epochs = min(self.epochs, epoch + epoch // 2)
        return epochs_since_best == 0

    def save_checkpoint(self, path: Path, arrays: NamedArrays) -> None:
        """Write `arrays` to `path` atomically, with this schedule as metadata."""
        with write_atomically(path) as temporary_path:
            save_tensors(arrays, temporary_path, {"schedule": json.dumps(asdict(self))})

    @classmethod
    def load_checkpoint(cls, path: Path) -> tuple[Self, NamedArrays]:
        with safe_open(path, "numpy") as file:
            return cls(**json.loads(file.metadata()["schedule"])), load_file(path)


def make_mrr_evaluator(training: TripleSet) -> Callable[[Model], float]:
    """Return a function that computes a model's filtered MRR on sampled validation queries.

    Only triples whose entities both occur in training are used. With none, the MRR is 0.
    """
    validation_triples = training.get_triples(Role.VALIDATION)
    is_embedded = training.get_trained_entity_mask()
    has_embeddings = is_embedded[validation_triples[:, ::2]].all(1)
    queries = Queries.from_triples(validation_triples[has_embeddings])
    queries = queries[np.random.default_rng(0).permutation(len(queries))[:MAX_VALIDATION_QUERIES]]
    known_answers = AnswerIndex(training.triples[training.role <= Role.VALIDATION])

    def evaluate_mrr(model: Model) -> float:
        if not len(queries):
            return 0.0
        return compute_filtered_mrr(model, queries, known_answers, training.entity_count)

    return evaluate_mrr


def _select_width(
    entity_count: int, settings: TrainSettings, interaction: Interaction, parent: Model | None
) -> int:
    """Return the number of floats in an entity embedding."""
    if settings.dimension:
        return settings.dimension * interaction.floats_per_dimension
    if isinstance(parent, EmbeddingModel) and parent.name == settings.model:
        return parent.entity_embeddings.shape[1]
    dimension = interaction.dimension
    if entity_count > LARGE_GRAPH_ENTITIES:
        dimension //= 2
    return dimension * interaction.floats_per_dimension


def _select_negative_count(entity_count: int, settings: TrainSettings) -> int | None:
    """Return the number of sampled negatives per batch, or None for a full softmax."""
    if isinstance(settings.negatives, int):
        return settings.negatives
    if settings.negatives == "auto" and entity_count > MAX_FULL_SOFTMAX_ENTITIES:
        return DEFAULT_NEGATIVE_COUNT
    return None


def _select_epochs(settings: TrainSettings, steps_per_epoch: int, new_fraction: float) -> int:
    """Return the epoch count, reduced if only `new_fraction` of the triples is new to the model."""
    default_epochs = int(np.clip(TARGET_STEP_COUNT / steps_per_epoch, MIN_EPOCHS, MAX_EPOCHS))
    epochs = settings.epochs or default_epochs
    reduced_epochs = round(epochs * max(new_fraction, MIN_WARM_START_EPOCH_FRACTION))
    return max(reduced_epochs, min(epochs, 2))


def _copy_parent_rows(state: NamedArrays, parent: ParentModel) -> None:
    """Copy the trained rows of `parent` into `state`, and reduce those rows' learning rates."""
    parent_tables = parent.model.to_tensors()
    trained_masks = {
        "entities": parent.training.get_trained_entity_mask(),
        "groups": parent.training.get_trained_predicate_mask().repeat(2),
    }
    for name, is_trained in trained_masks.items():
        rows = np.flatnonzero(is_trained)
        state[name][rows] = parent_tables[name][rows]
        state[f"{name}_rates"][rows] *= WARM_START_LR_MULTIPLIER


def _initialize_state(
    training: TripleSet,
    settings: TrainSettings,
    interaction: Interaction,
    parent: ParentModel | None,
) -> tuple[NamedArrays, float]:
    """Return the initial `Trainer.state`, and the fraction of triples that are new to it."""
    parent_model = parent.model if parent else None
    width = _select_width(training.entity_count, settings, interaction, parent_model)
    shapes = {
        "entities": (training.entity_count, width),
        "groups": (2 * training.predicate_count, interaction.get_relation_width(width)),
    }
    lr_multipliers = {"entities": 1, "groups": interaction.relation_lr_multiplier}
    rng = np.random.default_rng(settings.seed)
    state: NamedArrays = {}
    for name, shape in shapes.items():
        state[name] = rng.standard_normal(shape, np.float32)
        state[name] *= INITIAL_SCALE
        state[f"{name}_sums"] = np.zeros(shape, np.float32)
        state[f"{name}_rates"] = np.full(shape[0], lr_multipliers[name], np.float32)
    is_compatible = (
        isinstance(parent_model, EmbeddingModel)
        and parent_model.name == settings.model
        and parent_model.entity_embeddings.shape[1] == width
    )
    if parent is None or not is_compatible:
        return state, 1.0
    _copy_parent_rows(state, parent)
    parent_triple_count = len(parent.training.get_triples(Role.TRAINING))
    return state, max(0, 1 - parent_triple_count / len(training.get_triples(Role.TRAINING)))


def _train_native_model(
    training: TripleSet,
    settings: TrainSettings,
    regularization: float,
    parent: ParentModel | None,
    checkpoint: Path | None,
) -> tuple[Model, LearningCurve]:
    """Run the training loop with the N3 weight `regularization`. See `train_model`."""
    interaction = get_interaction(settings.model, settings.options)
    examples = TrainingExamples(
        training.get_triples(Role.TRAINING),
        training.entity_count,
        settings.batch_size,
        _select_negative_count(training.entity_count, settings),
    )
    steps_per_epoch = math.ceil(len(examples) / examples.batch_size)
    state, new_fraction = _initialize_state(training, settings, interaction, parent)
    epochs = _select_epochs(settings, steps_per_epoch, new_fraction)
    schedule = LearningRateSchedule(epochs, epochs / 2)
    if checkpoint and checkpoint.exists():
        with suppress(SafetensorError):
            schedule, state = LearningRateSchedule.load_checkpoint(checkpoint)
            logger.info(f"Resuming after epoch {len(schedule.curve)}.")
    best_tables = {name: state.pop(f"best_{name}", np.empty(0)) for name in TABLE_NAMES}
    trainer = Trainer(interaction, state, regularization)
    learning_rate = settings.learning_rate or interaction.learning_rate
    evaluate_mrr = make_mrr_evaluator(training)

    def build_model(tables: NamedArrays) -> EmbeddingModel:
        return EmbeddingModel(
            settings.model, settings.options, tables["entities"], tables["groups"]
        )

    last_checkpoint_time = time.monotonic()
    with (
        track_progress("Training", (epochs - len(schedule.curve)) * steps_per_epoch) as advance,
        limit_threads(training.entity_count),
    ):
        while (epoch := len(schedule.curve)) < schedule.epochs:
            rng = np.random.default_rng([settings.seed, epoch])
            batch_rows = np.array_split(rng.permutation(len(examples)), steps_per_epoch)
            for step, rows in enumerate(batch_rows):
                multiplier = schedule.get_multiplier(epoch + step / steps_per_epoch)
                trainer.train_step(examples.sample_batch(rows, rng), learning_rate * multiplier)
                advance(1)
            arrays = {name: tensor.cpu().numpy() for name, tensor in trainer.state.items()}
            require_finite(arrays["groups"])
            is_best = schedule.record_epoch(evaluate_mrr(build_model(arrays)))
            if is_best:
                best_tables = {name: arrays[name].copy() for name in TABLE_NAMES}
            elapsed_seconds = time.monotonic() - last_checkpoint_time
            if checkpoint and elapsed_seconds >= CHECKPOINT_INTERVAL_SECONDS:
                best_arrays = {f"best_{name}": table for name, table in best_tables.items()}
                schedule.save_checkpoint(checkpoint, arrays | best_arrays)
                last_checkpoint_time = time.monotonic()
    return build_model(best_tables), schedule.curve


def train_model(
    training: TripleSet,
    settings: TrainSettings,
    parent: ParentModel | None = None,
    checkpoint: Path | None = None,
) -> tuple[Model, LearningCurve]:
    """Train `settings.model`, and return the model of the best epoch and the learning curve.

    Resuming from `checkpoint` gives the same model as an uninterrupted run.
    """
    if settings.model not in INTERACTIONS:
        from kgcover.models.pykeen_model import train_pykeen_model

        parent_model = parent.model if parent else None
        return train_pykeen_model(training, settings, parent_model, make_mrr_evaluator(training))
    if settings.regularization is not None:
        return _train_native_model(training, settings, settings.regularization, parent, checkpoint)
    regularization = get_interaction(settings.model, settings.options).regularization
    if len(training.get_triples(Role.TRAINING)) > SMALL_GRAPH_TRIPLES:
        return _train_native_model(training, settings, regularization, parent, checkpoint)
    # Small graphs vary most in density, and are cheap enough to train with two penalties.
    results = [
        _train_native_model(training, settings, regularization * factor, parent, checkpoint=None)
        for factor in (1, 0.2)
    ]
    return max(results, key=lambda result: max(point["tuning_mrr"] for point in result[1]))
