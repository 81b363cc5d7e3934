"""Conversion between native models and PyKEEN's model classes."""

from typing import Any

import numpy as np
import torch
from pykeen.models import Model as PykeenModule
from pykeen.models import model_resolver
from pykeen.triples import KGInfo

from kgcover.errors import InputError, format_suggestion
from kgcover.models.interactions import INTERACTIONS, get_interaction
from kgcover.models.model import EmbeddingModel
from kgcover.settings import ModelOptions


def build_pykeen_module(
    name: str, factory: Any, options: ModelOptions, seed: int = 0
) -> PykeenModule:
    """Instantiate the PyKEEN model `name`. Raise InputError if `name` or `options` is invalid."""
    model_names = list(model_resolver.lookup_dict)
    if model_resolver.normalize(name) not in model_names:
        raise InputError(
            f"train.model: PyKEEN has no model {name!r}.{format_suggestion(name, model_names)}"
        )
    try:
        return model_resolver.make(name, options, triples_factory=factory, random_seed=seed)
    except (TypeError, ValueError, AttributeError, ImportError, KeyError) as error:
        raise InputError(
            f"train.model: {name} cannot be built from triples alone with options {options}: "
            f"{error}"
        ) from None


def _interleave_complex(vectors: Any) -> Any:
    """Convert [n, 2d] real and imaginary halves to PyKEEN's layout [n, d, 2]."""
    return np.stack(np.split(vectors, 2, axis=1), axis=2)


def to_pykeen(model: EmbeddingModel) -> PykeenModule:
    """Return a PyKEEN module with the ids of `model`, and equal `predict_t` and `predict_h`."""
    interaction = get_interaction(model.name, model.options)
    entity_embeddings = model.entity_embeddings
    relation_embeddings = model.relation_embeddings
    dimension = entity_embeddings.shape[1] // interaction.floats_per_dimension
    options: ModelOptions = {"embedding_dim": dimension}
    if model.name == "transe":
        options["scoring_fct_norm"] = interaction.norm
    if model.name in ("transe", "distmult"):
        options["entity_constrainer"] = None
    if model.name == "rotate":
        relation_embeddings = np.hstack([np.cos(relation_embeddings), np.sin(relation_embeddings)])
    if interaction.is_complex:
        entity_embeddings = _interleave_complex(entity_embeddings)
        relation_embeddings = _interleave_complex(relation_embeddings)
    info = KGInfo(
        len(entity_embeddings), len(relation_embeddings) // 2, create_inverse_triples=True
    )
    module = build_pykeen_module(model.name, info, options)
    representations = (*module.entity_representations, *module.relation_representations)
    with torch.no_grad():
        for representation, values in zip(
            representations, (entity_embeddings, relation_embeddings), strict=True
        ):
            (weight,) = representation.parameters()
            weight.copy_(torch.tensor(values).view_as(weight))
    return module.eval()


def _add_inverse_relations(name: str, embeddings: Any) -> Any:
    """Interleave the relation `embeddings` of model `name` with those of their exact inverses."""
    if name == "transe":
        inverses = -embeddings
    elif name == "rescal":
        inverses = embeddings.swapaxes(1, 2)
    else:
        inverses = np.conj(embeddings)
    return np.stack([embeddings, inverses], 1).reshape(-1, *embeddings.shape[1:])


def _to_real_matrix(embeddings: Any) -> Any:
    """Return one flat, real row for each of `embeddings`."""
    if np.iscomplexobj(embeddings):
        return np.hstack([embeddings.real, embeddings.imag])
    return embeddings.reshape(len(embeddings), -1)


def to_embedding_model(module: PykeenModule) -> EmbeddingModel | None:
    """Convert `module` to a native model with the same ids, or return None if unsupported."""
    name = type(module).__name__.lower()
    if name not in INTERACTIONS:
        return None
    options = {"scoring_fct_norm": module.interaction.p} if name == "transe" else {}
    representations = (*module.entity_representations, *module.relation_representations)
    entity_embeddings, relation_embeddings = (
        representation(None).detach().cpu().numpy() for representation in representations
    )
    if not module.use_inverse_triples:
        relation_embeddings = _add_inverse_relations(name, relation_embeddings)
    if name == "rotate":
        relation_embeddings = np.angle(relation_embeddings)
    return EmbeddingModel(
        name, options, _to_real_matrix(entity_embeddings), _to_real_matrix(relation_embeddings)
    )
