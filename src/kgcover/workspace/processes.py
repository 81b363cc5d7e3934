"""Starting and terminating subprocesses."""

import atexit
import gc
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

TERMINATION_TIMEOUT_SECONDS = 15
# Set for a stage whose host process holds the workspace lock.
LOCK_HELD_VARIABLE = "KGCOVER_LOCKED"
# The inode of the pipe from which the host reads DVC's output. A stage compares it with stdout's.
OUTPUT_INODE_VARIABLE = "KGCOVER_OUTPUT_INODE"


def reduce_garbage_collection() -> None:
    """Make garbage collection rare, because scanning imported libraries' objects slows startup.

    This affects the whole interpreter, so call it only in processes that kgcover owns.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def build_subprocess_environment() -> dict[str, str]:
    """Return `os.environ` with this interpreter's directory first on PATH, and SHELL=/bin/sh.

    DVC runs a stage's `python` through $SHELL, which is `nologin` for a service account.
    """
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return os.environ | {"PATH": search_path, "SHELL": "/bin/sh"}


def terminate_process_tree(process: subprocess.Popen[str]) -> None:
    """Terminate `process`, then kill it and its descendants once it exits or times out."""
    import psutil

    descendants = []
    with suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(TERMINATION_TIMEOUT_SECONDS)
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()
    process.kill()
    process.wait()
