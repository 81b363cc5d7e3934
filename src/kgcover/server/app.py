"""The FastAPI application: routes, middleware, and errors formatted as {"error": message}."""

import json
import os
import socket
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from threadpoolctl import threadpool_limits

from kgcover import __version__
from kgcover.common.loopback import LOOPBACK_HOSTS
from kgcover.controller.loading import ReleaseDirectory
from kgcover.errors import InputError, KgcoverError
from kgcover.server.access_control import SecurityMiddleware
from kgcover.server.api import create_management_router, create_query_router
from kgcover.server.metrics import MetricsMiddleware, ServerMetrics
from kgcover.server.pages import STATIC_DIRECTORY, create_page_router
from kgcover.server.release_watcher import ReleaseWatcher

MAX_VALIDATION_ERRORS = 5
MIN_TOKEN_LENGTH = 16
TOKEN_GENERATION_COMMAND = (
    "export KGCOVER_TOKEN=$(python -c 'import secrets; print(secrets.token_urlsafe())')"
)


def _describe_validation_error(request: Request, error: RequestValidationError) -> str:
    """Return a sentence for each of the first MAX_VALIDATION_ERRORS invalid values."""
    if request.method == "POST" and "json" not in request.headers.get("content-type", ""):
        return "Send JSON, with the header `Content-Type: application/json`."
    sentences = []
    for detail in error.errors()[:MAX_VALIDATION_ERRORS]:
        location = ".".join(map(str, detail["loc"]))
        sentences.append(f"{location}: {detail['msg']}.")
    return " ".join(sentences)


async def _handle_error(request: Request, error: Exception) -> Response:
    """Convert `error` to a JSON error response.

    An HTTPException keeps its status code. Invalid input gives 422, and any other error 409.
    """
    headers = None
    if isinstance(error, HTTPException):
        status_code, message = error.status_code, error.detail
        headers = error.headers
    elif isinstance(error, RequestValidationError):
        status_code, message = 422, _describe_validation_error(request, error)
    elif isinstance(error, InputError):
        status_code, message = 422, str(error)
    else:
        status_code, message = 409, str(error)
    return Response(json.dumps({"error": message}), status_code, headers, "application/json")


def make_app(watcher: ReleaseWatcher, token: str | None) -> FastAPI:
    """Create the application, which serves the release of `watcher` and requires `token` if set."""
    metrics = ServerMetrics()

    @asynccontextmanager
    async def run_watcher(_: FastAPI) -> AsyncIterator[None]:
        stop_event = threading.Event()
        threading.Thread(target=watcher.poll_until_stopped, args=(stop_event,), daemon=True).start()
        yield
        stop_event.set()

    # FastAPI's Swagger UI and ReDoc pages are disabled because they load scripts from a CDN.
    app = FastAPI(
        title="kgcover", version=__version__, docs_url=None, redoc_url=None, lifespan=run_watcher
    )
    for error_type in (KgcoverError, OSError, HTTPException, RequestValidationError):
        app.add_exception_handler(error_type, _handle_error)
    app.include_router(create_query_router(watcher))
    app.include_router(create_management_router(watcher, token))
    app.include_router(create_page_router(watcher))
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))
    if watcher.source.is_workspace:
        app.mount(
            "/report", ReportFiles(directory=watcher.source.root / "reports", check_dir=False)
        )

    @app.get("/metrics", include_in_schema=False)
    async def get_metrics() -> Response:
        loaded_release = watcher.predictor.loaded_release
        metrics.release_info.info({"release": loaded_release.name})
        metrics.stale_gauge.set(watcher.reload_error is not None)
        metrics.warning_gauge.set(sum(map(bool, loaded_release.warnings)))
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.add_middleware(SecurityMiddleware, token=token)
    app.add_middleware(MetricsMiddleware, metrics=metrics)
    return app


class ReportFiles(StaticFiles):
    """Serves the report directory, which may not exist when the server starts."""

    async def check_config(self) -> None:
        """Skip Starlette's check that the directory exists."""


def _pop_token(is_loopback: bool) -> str | None:
    """Remove KGCOVER_TOKEN from the environment and return it, or None if it is unset or blank.

    Raises:
        InputError: If the token is invalid, or if it is missing and `is_loopback` is false.
    """
    # Removed so that subprocesses do not inherit it.
    token = os.environ.pop("KGCOVER_TOKEN", "").strip()
    if not (token or is_loopback):
        raise InputError(
            "host is not a loopback address, so other machines could reach it. "
            f"It needs a token in KGCOVER_TOKEN:\n  {TOKEN_GENERATION_COMMAND}"
        )
    if token and not (len(token) >= MIN_TOKEN_LENGTH and token.isascii() and token.isprintable()):
        raise InputError(
            f"KGCOVER_TOKEN must be at least {MIN_TOKEN_LENGTH} printable ASCII characters:\n"
            f"  {TOKEN_GENERATION_COMMAND}"
        )
    return token or None


def serve(folder: str | os.PathLike[str] = ".", host: str = "127.0.0.1", port: int = 8000) -> None:
    """Serve the live release over HTTP until interrupted.

    Args:
        folder: A workspace, a copy of its releases/ directory, or the directory of one release.
        host: The address to listen on. Any but loopback requires a token in KGCOVER_TOKEN.
        port: The port to listen on; 0 selects a free one.
    """
    url_host = f"[{host}]" if ":" in host else host
    token = _pop_token(url_host in LOOPBACK_HOSTS)
    root = Path(folder).resolve()
    if not root.is_dir():
        raise InputError(f"There is no directory {root}.")
    watcher = ReleaseWatcher(ReleaseDirectory(root))
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        server_socket = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {url_host}:{port}: {error.strerror}. Try another --port."
        ) from None
    bound_port = server_socket.getsockname()[1]
    print(f"Serving release {watcher.predictor.release} at http://{url_host}:{bound_port}/")
    print("Press Ctrl-C to stop.", flush=True)
    # The access log is disabled because it would record users' queries.
    config = uvicorn.Config(
        make_app(watcher, token), access_log=False, log_level="warning", ws="none"
    )
    # Requests run concurrently, so BLAS is limited to one thread for each.
    with server_socket, threadpool_limits(1, "blas"), suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([server_socket])
