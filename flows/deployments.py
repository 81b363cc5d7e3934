"""The build step of prefect.yaml."""

from flows import ROOT
from kgcover import scheduling


def values() -> dict[str, object]:
    return scheduling.deployment_values(ROOT)
