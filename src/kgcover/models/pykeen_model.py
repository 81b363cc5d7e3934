"""Train and score, through PyKEEN's own interface, a model with no native implementation."""

import inspect
import threading
import warnings
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from pykeen.models import Model as PykeenModule
from pykeen.models import model_resolver
from pykeen.training import SLCWATrainingLoop
from pykeen.triples import CoreTriplesFactory

from kgcover.common.arrays import FloatArray, IntArray, NamedArrays
from kgcover.common.progress import track_progress
from kgcover.data.triples import Role, TripleSet
from kgcover.errors import InputError
from kgcover.models.model import LearningCurve, Model
from kgcover.models.pykeen_adapter import build_pykeen_module
from kgcover.models.trainer import select_device
from kgcover.settings import ModelOptions, TrainSettings

# The limit on queries * entities * representation size in one call to PyKEEN.
MAX_ELEMENTS_PER_CALL = 2**24
STATE_PREFIX = "state."  # Marks the entries of the module's state dict in a model file.
DEFAULT_EPOCHS = 100
DEFAULT_LEARNING_RATE = 0.005
DEFAULT_NEGATIVE_COUNT = 8
VALIDATION_RUN_COUNT = 20
# Training stops after this many validation runs without improvement.
EARLY_STOPPING_PATIENCE = 3


def make_triples_factory(
    triples: IntArray, entity_count: int, predicate_count: int, create_inverse_triples: bool
) -> CoreTriplesFactory:
    return CoreTriplesFactory(
        torch.tensor(triples, dtype=torch.long),
        entity_count,
        predicate_count,
        create_inverse_triples,
    )


class PykeenModel:
    """A `Model` backed by a PyKEEN module.

    Attributes:
        factory: The training triples, which some models, such as R-GCN, need for construction.
        entity_ids: PyKEEN's entity id for each of kgcover's.
        predicate_ids: PyKEEN's relation id for each of kgcover's predicate ids.
    """

    _lock = threading.Lock()

    def __init__(
        self,
        name: str,
        options: ModelOptions,
        module: PykeenModule,
        factory: CoreTriplesFactory,
        entity_ids: IntArray,
        predicate_ids: IntArray,
    ) -> None:
        self.name = name
        self.options = options
        self.factory = factory
        self.module = module.to(select_device()).eval()
        self.entity_ids = entity_ids
        self.predicate_ids = predicate_ids

    @classmethod
    def from_tensors(cls, name: str, options: ModelOptions, tensors: NamedArrays) -> Self:
        """Rebuild a model from the output of `to_tensors`."""
        entity_count, predicate_count, has_inverses = tensors["shape"].tolist()
        factory = make_triples_factory(
            tensors["facts"], entity_count, predicate_count, bool(has_inverses)
        )
        module = build_pykeen_module(name, factory, options)
        state = {
            key.removeprefix(STATE_PREFIX): torch.tensor(array)
            for key, array in tensors.items()
            if key.startswith(STATE_PREFIX)
        }
        module.load_state_dict(state)
        return cls(name, options, module, factory, tensors["entity_ids"], tensors["predicate_ids"])

    def to_tensors(self) -> NamedArrays:
        factory = self.factory
        shape = [factory.num_entities, factory.real_num_relations, factory.create_inverse_triples]
        state = {
            STATE_PREFIX + key: tensor.cpu().numpy().copy()
            for key, tensor in self.module.state_dict().items()
        }
        return state | {
            "shape": np.array(shape),
            "facts": factory.mapped_triples.numpy(),
            "entity_ids": self.entity_ids,
            "predicate_ids": self.predicate_ids,
        }

    def compute_scores(self, anchor_ids: IntArray, relation_ids: IntArray) -> FloatArray:
        module = self.module
        representations = (*module.entity_representations, *module.relation_representations)
        width = sum(int(np.prod(representation.shape)) for representation in representations)
        slice_size = max(1, MAX_ELEMENTS_PER_CALL // width)
        batch_size = max(1, slice_size // module.num_entities)
        entity_slice_size = slice_size if slice_size < module.num_entities else None
        pairs = np.column_stack(
            [self.entity_ids[anchor_ids], self.predicate_ids[relation_ids // 2]]
        )
        scores = np.empty((len(anchor_ids), len(self.entity_ids)), np.float32)
        with self._lock, torch.no_grad():
            for direction, predict in enumerate((module.predict_t, module.predict_h)):
                rows = np.flatnonzero(relation_ids % 2 == direction)
                for start in range(0, len(rows), batch_size):
                    batch_rows = rows[start : start + batch_size]
                    # `predict_t` takes (head, relation), and `predict_h` takes (relation, tail).
                    batch_pairs = pairs[batch_rows][:, [direction, 1 - direction]]
                    batch = torch.tensor(batch_pairs, dtype=torch.long)
                    batch_scores = predict(batch, slice_size=entity_slice_size).cpu().numpy()
                    scores[batch_rows] = batch_scores[:, self.entity_ids]
        return scores

    def get_predicate_vectors(self) -> FloatArray:
        predicate_count = self.factory.real_num_relations
        with torch.no_grad():
            tables = [table(None).cpu().numpy() for table in self.module.relation_representations]
        blocks = [
            np.ascontiguousarray(table).view(np.float32).reshape(predicate_count, -1)
            for table in tables
        ]
        return np.hstack([np.zeros((predicate_count, 1), np.float32), *blocks])[self.predicate_ids]


def _can_warm_start(model: PykeenModel, parent: PykeenModel) -> bool:
    """Return whether `parent` has the architecture and the entity ids of `model`."""
    return (
        parent.name == model.name
        and parent.options == model.options
        and parent.factory.create_inverse_triples == model.factory.create_inverse_triples
        and np.array_equal(parent.entity_ids, np.arange(len(parent.entity_ids)))
    )


def _copy_parent_weights(model: PykeenModel, parent: PykeenModel) -> None:
    """Copy the weights of `parent` into `model`. A table that has grown keeps its new rows."""
    parent_state = parent.module.state_dict()
    with torch.no_grad():
        for key, parameter in model.module.named_parameters():
            if not parameter.ndim:
                continue
            weights = parent_state[key]
            if weights.shape[1:] == parameter.shape[1:] and len(weights) <= len(parameter):
                parameter[: len(weights)] = weights


def _initialize_model(training: TripleSet, settings: TrainSettings) -> PykeenModel:
    """Return an untrained `settings.model` with the entity and predicate ids of `training`."""
    factory = make_triples_factory(
        training.get_triples(Role.TRAINING),
        training.entity_count,
        training.predicate_count,
        create_inverse_triples=settings.model != "rgcn",  # R-GCN adds inverse edges itself.
    )
    options = dict(settings.options)
    model_class = model_resolver.lookup_dict.get(model_resolver.normalize(settings.model))
    has_dimension = model_class and "embedding_dim" in inspect.signature(model_class).parameters
    if settings.dimension and has_dimension:
        options["embedding_dim"] = settings.dimension
    module = build_pykeen_module(settings.model, factory, options, settings.seed)
    if not hasattr(module, "entity_representations"):
        raise InputError(
            f"train.model: {settings.model} is a wrapper or a stub, with no embeddings."
        )
    entity_ids = np.arange(training.entity_count)
    predicate_ids = np.arange(training.predicate_count)
    return PykeenModel(settings.model, options, module, factory, entity_ids, predicate_ids)


def _make_training_loop(model: PykeenModel, settings: TrainSettings) -> SLCWATrainingLoop:
    negatives = settings.negatives
    negative_count = negatives if isinstance(negatives, int) else DEFAULT_NEGATIVE_COUNT
    learning_rate = settings.learning_rate or DEFAULT_LEARNING_RATE
    return SLCWATrainingLoop(
        model=model.module,
        triples_factory=model.factory,
        optimizer=torch.optim.Adam(model.module.get_grad_params(), lr=learning_rate),
        negative_sampler_kwargs={"num_negs_per_pos": negative_count},
        automatic_memory_optimization=False,
    )


def train_pykeen_model(
    training: TripleSet,
    settings: TrainSettings,
    parent: Model | None,
    evaluate_mrr: Callable[[Model], float],
) -> tuple[Model, LearningCurve]:
    """Train `settings.model` with early stopping on `evaluate_mrr`, and return the best model."""
    model = _initialize_model(training, settings)
    if isinstance(parent, PykeenModel) and _can_warm_start(model, parent):
        _copy_parent_weights(model, parent)
    loop = _make_training_loop(model, settings)
    epochs = settings.epochs or DEFAULT_EPOCHS
    validation_interval = max(1, epochs // VALIDATION_RUN_COUNT)
    best_tensors = {}
    curve: LearningCurve = []
    with track_progress("Training", epochs) as advance, warnings.catch_warnings(action="ignore"):
        for epoch in [*range(validation_interval, epochs, validation_interval), epochs]:
            loop.train(
                model.factory,
                num_epochs=epoch,
                batch_size=settings.batch_size or min(256, model.factory.num_triples),
                continue_training=bool(curve),
                use_tqdm=False,
                pin_memory=False,
            )
            advance(validation_interval)
            curve.append({"epoch": epoch, "tuning_mrr": evaluate_mrr(model)})
            runs_since_best = np.argmax([point["tuning_mrr"] for point in reversed(curve)])
            if runs_since_best == 0:
                best_tensors = model.to_tensors()
            elif runs_since_best >= EARLY_STOPPING_PATIENCE:
                break
    return PykeenModel.from_tensors(model.name, model.options, best_tensors), curve
