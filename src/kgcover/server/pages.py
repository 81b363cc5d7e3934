"""Routes for the HTML pages: the static index page and the generated report."""

import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse, PlainTextResponse

from kgcover.server.release_watcher import ReleaseWatcher

STATIC_DIRECTORY = Path(__file__).with_name("static")


def create_page_router(watcher: ReleaseWatcher) -> APIRouter:
    """Create the routes for the index page and the report."""
    router = APIRouter(include_in_schema=False)
    source = watcher.source
    report_lock = threading.Lock()
    # The watched paths' modification times when the report was last generated.
    report_mtimes: list[int | None] | None = None

    @router.get("/")
    def get_index_page() -> Response:
        return FileResponse(STATIC_DIRECTORY / "index.html")

    @router.get("/report/")
    @router.get("/report/index.html")
    def get_report_page() -> Response:
        """Return the report, regenerating it first if a watched path has changed.

        A subprocess generates it, so that the server never loads the reporting libraries.
        """
        nonlocal report_mtimes
        report_path = source.root / "reports" / "index.html"
        with report_lock:
            mtimes = watcher.read_mtimes()
            if source.is_workspace and find_spec("evidently") and report_mtimes != mtimes:
                command = [sys.executable, "-P", "-m", "kgcover", "report", "-w", str(source.root)]
                process = subprocess.run(command, capture_output=True, text=True)
                if process.returncode:
                    return PlainTextResponse(process.stderr[-2000:], 409)
                report_mtimes = mtimes
        if not report_path.exists():
            return PlainTextResponse(
                "The report requires a workspace and the full kgcover installation.", 404
            )
        return FileResponse(report_path)

    return router
