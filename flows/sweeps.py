"""Hyperparameter sweeps, on a Dask cluster if one is set."""

from typing import Any

from flows import ROOT
from kgcover import scheduling


@scheduling.job(ROOT)
def sweep(grid: dict[str, list[Any]]) -> Any:
    """Try each combination of {"train.model": ["complex", "rotate"]}, making no release."""
    return scheduling.sweep(ROOT, grid)
