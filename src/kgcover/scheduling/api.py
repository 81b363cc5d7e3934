"""The Prefect server that `kgcover schedule` starts, with arguments PORT and REPORTS_DIRECTORY.

It rejects cross-origin requests, and serves the report under /report.
"""

import sys
from pathlib import Path

import uvicorn
from prefect.server.api.server import create_app
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from kgcover.common.loopback import SameOriginMiddleware

if __name__ == "__main__":
    port, reports_directory = int(sys.argv[1]), Path(sys.argv[2])
    reports_directory.mkdir(exist_ok=True)
    app = create_app(final=True)
    app.router.routes.insert(
        0, Mount("/report", StaticFiles(directory=reports_directory, html=True))
    )
    uvicorn.run(SameOriginMiddleware(app), host="127.0.0.1", port=port, log_level="warning")
