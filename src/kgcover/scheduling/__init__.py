"""The implementation of a workspace's Prefect flows. Each function takes the workspace root."""

from kgcover.scheduling.deployments import deployment_values
from kgcover.scheduling.jobs import ingest, monitor, recalibrate, refresh, retrain
from kgcover.scheduling.runs import job
from kgcover.scheduling.sweeps import sweep

__all__ = [
    "deployment_values",
    "ingest",
    "job",
    "monitor",
    "recalibrate",
    "refresh",
    "retrain",
    "sweep",
]
