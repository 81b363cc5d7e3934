"""Build the first release from a PyKEEN model that the user has trained."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from kgcover.controller.operations import run_operation
from kgcover.controller.plans import OperationRequest, OperationResult
from kgcover.data.batches import TRIPLE_COLUMNS
from kgcover.data.readers.dispatch import to_labelled_triples
from kgcover.data.triple_log import TripleLog
from kgcover.data.triples import Role, TripleSet
from kgcover.errors import InputError
from kgcover.ingestion.triples import VERBATIM_OPTIONS, add_triples
from kgcover.models.model import EmbeddingModel, Model
from kgcover.models.serialization import load_model, save_model
from kgcover.registry.manifest import ReleaseFile
from kgcover.registry.store import Release
from kgcover.settings import ModelOptions
from kgcover.workspace.paths import Workspace
from kgcover.workspace.scaffold import update_settings
from kgcover.workspace.tracking import lock_for_writing

PROBE_QUERY_COUNT = 8


def _convert_pykeen_model(
    pykeen_model: Any,
    factory: Any,
    entity_labels: list[str],
    predicate_labels: list[str],
    options: ModelOptions,
) -> Model:
    """Convert `pykeen_model` to a model whose ids index `entity_labels` and `predicate_labels`.

    A label that `factory` lacks is mapped to row 0, and its embedding is never read.
    """
    from kgcover.models.pykeen_adapter import to_embedding_model
    from kgcover.models.pykeen_model import PykeenModel

    entity_ids = np.array([factory.entity_to_id.get(label, 0) for label in entity_labels])
    predicate_ids = np.array([factory.relation_to_id.get(label, 0) for label in predicate_labels])
    if native_model := to_embedding_model(pykeen_model):
        relation_ids = (2 * predicate_ids[:, None] + [0, 1]).ravel()
        return EmbeddingModel(
            native_model.name,
            native_model.options,
            native_model.entity_embeddings[entity_ids],
            native_model.relation_embeddings[relation_ids],
        )
    return PykeenModel(
        type(pykeen_model).__name__.lower(),
        options,
        pykeen_model,
        factory,
        entity_ids,
        predicate_ids,
    )


def _verify_round_trip(
    pykeen_model: Any, factory: Any, options: ModelOptions, temporary_path: Path
) -> None:
    """Raise `InputError` unless `pykeen_model` gives the same finite scores after save and load.

    This runs before anything is added to the workspace.
    """
    from kgcover.models.pykeen_model import PykeenModel

    entity_labels = list(factory.entity_to_id)
    predicate_labels = list(factory.relation_to_id)
    entity_ids = np.array(list(factory.entity_to_id.values()))
    predicate_ids = np.array(list(factory.relation_to_id.values()))
    anchor_ids = np.arange(PROBE_QUERY_COUNT) % len(entity_labels)
    relation_ids = np.arange(PROBE_QUERY_COUNT) % (2 * len(predicate_labels))
    original_model = PykeenModel("", {}, pykeen_model, factory, entity_ids, predicate_ids)
    expected_scores = original_model.compute_scores(anchor_ids, relation_ids)
    advice = "Pass the keyword arguments of its constructor, as JSON values, in `model_options`."
    try:
        stored_options = json.loads(json.dumps(options))
        converted_model = _convert_pykeen_model(
            pykeen_model, factory, entity_labels, predicate_labels, stored_options
        )
        save_model(converted_model, temporary_path)
        actual_scores = load_model(temporary_path).compute_scores(anchor_ids, relation_ids)
    except (RuntimeError, TypeError, InputError) as error:
        raise InputError(
            f"The model cannot be rebuilt without a pickle ({str(error)[:200]}). {advice}"
        ) from None
    finally:
        temporary_path.unlink(missing_ok=True)
    if not np.isfinite(expected_scores).all():
        raise InputError("The model gives NaN or infinite scores.")
    if not np.allclose(
        actual_scores, expected_scores, rtol=1e-3, atol=1e-2 * expected_scores.std()
    ):
        raise InputError(
            f"The model gives different scores when rebuilt from its weights. {advice}"
        )


def _validate_factory(pykeen_model: Any, factory: Any) -> None:
    """Raise `InputError` unless `factory` has the entity and predicate counts of the model."""
    if (
        pykeen_model.num_entities != factory.num_entities
        or pykeen_model.num_real_relations != factory.real_num_relations
    ):
        raise InputError(
            f"The triples factory does not match the model: it has {factory.num_entities:,} "
            f"entities and {factory.real_num_relations:,} predicates, but the model has "
            f"{pykeen_model.num_entities:,} and {pykeen_model.num_real_relations:,}."
        )


def _validate_no_leakage(training_triples: pl.DataFrame, held_out_triples: pl.DataFrame) -> None:
    leaked_triples = held_out_triples.join(training_triples, on=TRIPLE_COLUMNS)
    if leaked_triples.height:
        raise InputError(
            f"{leaked_triples.height:,} held-out triples are among the model's training triples, "
            f"such as {leaked_triples.row(0)}. They would inflate the measured coverage; "
            "remove them."
        )


def _store_parent_release(
    workspace: Workspace,
    pykeen_model: Any,
    factory: Any,
    training_triples: pl.DataFrame,
    options: ModelOptions,
) -> Release:
    """Store the model and its training triples as a parent release, and update `train` settings."""
    log = TripleLog.read(workspace.batches)
    entity_labels = log.entity_labels.to_list()
    predicate_labels = log.predicate_labels.to_list()
    model = _convert_pykeen_model(pykeen_model, factory, entity_labels, predicate_labels, options)
    training_set = TripleSet.from_roles(
        {Role.TRAINING: log.encode(training_triples)}, len(entity_labels), len(predicate_labels)
    )
    with workspace.releases.create_staging_directory() as staging_directory:
        save_model(model, staging_directory / ReleaseFile.MODEL)
        training_set.save(staging_directory / ReleaseFile.TRAINING)
        parent = workspace.releases.finalize_release(staging_directory, None)
    update_settings(workspace, {"train.model": model.name, "train.options": model.options})
    return parent


def adopt_model(
    workspace: Workspace,
    model: Any,
    training: Any,
    held_out: Any,
    model_options: ModelOptions | None = None,
    dry_run: bool = False,
) -> OperationResult:
    """Calibrate a trained PyKEEN model on held-out triples, and make it the first release.

    Args:
        model: The trained PyKEEN model.
        training: The `TriplesFactory` that `model` was trained on.
        held_out: A triples factory, file or data frame. Its triples must not have been used for
            training, early stopping or hyperparameter selection.
        model_options: The keyword arguments that `model` was constructed with, as JSON values.
    """
    if not hasattr(model, "predict_t"):
        raise InputError(
            f"model must be a PyKEEN model, got {type(model).__name__}. "
            "For a saved model, use `kgcover adopt --trust-pickle`."
        )
    training_triples = to_labelled_triples(training)
    held_out_triples = to_labelled_triples(held_out)
    _validate_factory(model, training)
    _validate_no_leakage(training_triples, held_out_triples)
    options = model_options or {}
    if not options and len(shape := model.entity_representations[0].shape) == 1:
        options = {"embedding_dim": shape[0]}
    with lock_for_writing(workspace, dry_run):
        if workspace.releases.get_live():
            raise InputError(
                "This workspace has a release already. Adopt into a new one from `kgcover init`."
            )
        _verify_round_trip(
            model, training, options, workspace.scratch_directory / "adopted.safetensors"
        )
        add_triples(
            workspace,
            pl.concat([training_triples, held_out_triples]),
            dry_run=dry_run,
            **VERBATIM_OPTIONS,
        )
        if dry_run:
            reason = "The model can be stored, and was trained on none of the held-out triples."
            return OperationResult(action="trained", release=None, reason=reason, dry_run=True)
        parent = _store_parent_release(workspace, model, training, training_triples, options)
        return run_operation(
            workspace, OperationRequest(command="run", adopted_release_name=parent.name)
        )


def _load_triples_factory(directory: Path) -> Any:
    """Load the `TriplesFactory` saved in `directory`, with its labels verbatim.

    PyKEEN's own loader would turn the label 007 into 7, and NA into NaN.
    """
    from pykeen.triples import CoreTriplesFactory, TriplesFactory

    def read_label_to_id(name: str) -> dict[str, int]:
        table = pl.read_csv(
            directory / f"{name}.tsv.gz", separator="\t", infer_schema=False, glob=False
        )
        return dict(table.select(pl.col("label").fill_null(""), pl.col("id").cast(int)).rows())

    core_factory = CoreTriplesFactory.from_path_binary(directory)
    return TriplesFactory(
        core_factory.mapped_triples,
        read_label_to_id("entity_to_id"),
        read_label_to_id("relation_to_id"),
        create_inverse_triples=core_factory.create_inverse_triples,
    )


def adopt_saved_model(
    workspace: Workspace,
    model_directory: Path,
    held_out: Path,
    trust_pickle: bool,
    dry_run: bool = False,
) -> OperationResult:
    """Adopt the model that PyKEEN's `save_to_directory` wrote to `model_directory`."""
    if not trust_pickle:
        raise InputError(
            "PyKEEN saves models as pickles, which can run any code. If you trust this one, "
            "add --trust-pickle."
        )
    for name in ("trained_model.pkl", "training_triples"):
        if not (model_directory / name).exists():
            raise InputError(
                f"{model_directory} has no {name}. Pass a directory written by PyKEEN's "
                f"save_to_directory."
            )
    import torch

    model = torch.load(
        model_directory / "trained_model.pkl", map_location="cpu", weights_only=False
    )
    training_factory = _load_triples_factory(model_directory / "training_triples")
    return adopt_model(workspace, model, training_factory, held_out, dry_run=dry_run)
