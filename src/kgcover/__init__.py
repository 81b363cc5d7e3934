"""Conformal link prediction on knowledge graphs, with a coverage guarantee for each predicate.

    workspace = kgcover.init("mygraph")
    kgcover.add(workspace, "triples.tsv")
    kgcover.run(workspace)
    kgcover.load(workspace).ask(head="virus", predicate="affects")

Each function does what the command of the same name does, and `load` returns a `Predictor`. The
result types are in `kgcover.api.results`. Progress is logged to the "kgcover" logger.
"""

import os
import pkgutil
from typing import TYPE_CHECKING

from kgcover.api.functions import (
    add,
    add_names,
    adopt,
    init,
    load,
    mark,
    misses,
    monitor,
    promote,
    propose,
    prune,
    recalibrate,
    report,
    retrain,
    revert,
    review,
    rollback,
    run,
    serve,
    status,
    upgrade,
)
from kgcover.common.progress import configure_logging
from kgcover.errors import InputError, KgcoverError

if TYPE_CHECKING:
    from kgcover.inference.predictor import Predictor
    from kgcover.workspace.paths import Workspace

__version__ = "0.4.0"
__all__ = [
    "InputError",
    "KgcoverError",
    "Predictor",
    "Workspace",
    "add",
    "add_names",
    "adopt",
    "init",
    "load",
    "mark",
    "misses",
    "monitor",
    "promote",
    "propose",
    "prune",
    "recalibrate",
    "report",
    "retrain",
    "revert",
    "review",
    "rollback",
    "run",
    "serve",
    "status",
    "upgrade",
]

# Imported on first use, because they need NumPy, Polars and pydantic.
_LAZY_CLASSES = {
    "Predictor": "kgcover.inference.predictor:Predictor",
    "Workspace": "kgcover.workspace.paths:Workspace",
}


def __getattr__(name: str) -> type:
    if name not in _LAZY_CLASSES:
        raise AttributeError(f"module 'kgcover' has no attribute {name!r}")
    return pkgutil.resolve_name(_LAZY_CLASSES[name])


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _configure_libraries() -> None:
    """Set the environment variables that other libraries read when they are first imported."""
    os.environ.update(
        DO_NOT_TRACK="1",
        DVC_NO_ANALYTICS="1",
        GX_ANALYTICS_ENABLED="false",
        PREFECT_SERVER_ANALYTICS_ENABLED="false",
        PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    )
    # Training alternates between NumPy's and torch's thread pools; an idle pool must not spin.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")


def _bypass_proxy_for_loopback() -> None:
    """Add the loopback hosts to `no_proxy`, so that Prefect's client reaches a local server."""

    def get_variable(name: str) -> str:
        return os.environ.get(name) or os.environ.get(name.upper()) or ""

    has_proxy = any(map(get_variable, ("http_proxy", "all_proxy", "https_proxy")))
    direct_hosts = [host for host in get_variable("no_proxy").split(",") if host]
    if has_proxy and "*" not in direct_hosts:
        no_proxy = ",".join(dict.fromkeys([*direct_hosts, "127.0.0.1", "localhost", "::1"]))
        os.environ.update(no_proxy=no_proxy, NO_PROXY=no_proxy)


configure_logging()
_configure_libraries()
_bypass_proxy_for_loopback()
