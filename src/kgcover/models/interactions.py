"""Interaction functions of the native models.

Each computes a query vector from an anchor and a relation, which is compared with all entities.
The argument `xp` is the numpy or the torch module, so that training and inference share the code.
A complex vector is stored as its real half followed by its imaginary half.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from kgcover.errors import InputError
from kgcover.settings import ModelOptions


def _split_complex(vectors: Any) -> tuple[Any, Any]:
    middle = vectors.shape[1] // 2
    return vectors[:, :middle], vectors[:, middle:]


def _multiply_complex(xp: Any, vectors: Any, real: Any, imaginary: Any) -> Any:
    a, b = _split_complex(vectors)
    return xp.concatenate([a * real - b * imaginary, a * imaginary + b * real], axis=1)


def _compute_complex_pair(xp: Any, anchors: Any, answers: Any) -> Any:
    real, imaginary = _split_complex(anchors)
    return _multiply_complex(xp, answers, real, -imaginary)


def _compute_rescal_query(xp: Any, anchors: Any, matrices: Any) -> Any:
    width = anchors.shape[1]
    return (anchors[:, None, :] @ matrices.reshape(-1, width, width))[:, 0]


@dataclass(frozen=True)
class Interaction:
    """A model's interaction function and default hyperparameters.

    Attributes:
        compute_query: Maps (xp, anchor embeddings, relation embeddings) to query vectors.
        get_relation_width: Maps the width of an entity embedding to that of a relation embedding.
        compute_pair: Maps (xp, anchor embeddings, answer embeddings) to vectors whose dot product
            with a relation embedding is the triple's score. None disables relation prediction.
        norm: 0 if the score is a dot product, or p if it is a negative Lp distance.
        relation_lr_multiplier: The learning rate of relations relative to that of entities.
        regularization: The weight of the N3 penalty.
    """

    compute_query: Callable[[Any, Any, Any], Any]
    get_relation_width: Callable[[int], int] = lambda width: width
    compute_pair: Callable[[Any, Any, Any], Any] | None = None
    norm: int = 0
    is_complex: bool = False
    dimension: int = 256
    learning_rate: float = 0.3
    relation_lr_multiplier: float = 1
    regularization: float = 0.05

    @property
    def floats_per_dimension(self) -> int:
        """The width of an entity embedding divided by its dimension."""
        return 2 if self.is_complex else 1


INTERACTIONS = {
    "complex": Interaction(
        lambda xp, e, r: _multiply_complex(xp, e, *_split_complex(r)),
        compute_pair=_compute_complex_pair,
        is_complex=True,
        dimension=128,
    ),
    "distmult": Interaction(lambda xp, e, r: e * r, compute_pair=lambda xp, e, t: e * t),
    "rescal": Interaction(
        _compute_rescal_query,
        lambda width: width * width,
        dimension=96,
        learning_rate=0.2,
        relation_lr_multiplier=0.3,
        regularization=0.03,
    ),
    "transe": Interaction(lambda xp, e, r: e + r, norm=2, regularization=0.001),
    "rotate": Interaction(
        lambda xp, e, r: _multiply_complex(xp, e, xp.cos(r), xp.sin(r)),
        lambda width: width // 2,
        norm=2,
        is_complex=True,
        dimension=128,
        relation_lr_multiplier=3,
        regularization=0.002,
    ),
}


def get_interaction(name: str, options: ModelOptions) -> Interaction:
    """Return the interaction of the native model `name`.

    Raises:
        InputError: If `options` is anything but empty or TransE's `scoring_fct_norm` of 1 or 2.
    """
    if not options:
        return INTERACTIONS[name]
    if name == "transe" and options in ({"scoring_fct_norm": 1}, {"scoring_fct_norm": 2}):
        return replace(INTERACTIONS[name], norm=1 if options["scoring_fct_norm"] == 1 else 2)
    raise InputError(f"train.options: {name} does not accept {options}.")
