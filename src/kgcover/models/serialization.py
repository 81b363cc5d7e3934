"""Save and load trained models as safetensors files."""

import json
from pathlib import Path

import numpy as np
from safetensors import safe_open

from kgcover.common.tensor_files import load_tensors, save_tensors
from kgcover.models.interactions import INTERACTIONS
from kgcover.models.model import EmbeddingModel, Model


def save_model(model: Model, path: Path) -> None:
    """Write the tensors, name and options of `model` to the safetensors file `path`."""
    # A single metadata key, because safetensors writes multiple keys in nondeterministic order.
    metadata = json.dumps({"name": model.name, "options": model.options}, sort_keys=True)
    save_tensors(model.to_tensors(), path, {"model": metadata})


def load_model(path: Path) -> Model:
    """Read a model written by `save_model`. PyKEEN is imported only if the model needs it."""
    with safe_open(path, "numpy") as file:
        metadata = json.loads(file.metadata()["model"])
    tensors = {key: np.asarray(value) for key, value in load_tensors(path).items()}
    if metadata["name"] in INTERACTIONS and "entities" in tensors:
        return EmbeddingModel(
            metadata["name"], metadata["options"], tensors["entities"], tensors["groups"]
        )
    from kgcover.models.pykeen_model import PykeenModel

    return PykeenModel.from_tensors(metadata["name"], metadata["options"], tensors)
