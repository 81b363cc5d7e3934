"""Delegation of a DVC stage from its subprocess to the host.

The host (the kgcover process that started DVC) has already loaded the triples and the heavy
libraries. A stage subprocess writes a request to stdout, which the host reads as DVC's output,
and blocks on a named pipe for the reply. The pipe reaches EOF if the host dies.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum, auto
from pathlib import Path

from kgcover.workspace.processes import OUTPUT_INODE_VARIABLE

REQUEST_PREFIX = "kgcover stage: "
# The environment variables that hold the named pipe's path and `StageContext.reused_release`.
REPLY_PIPE_VARIABLE = "KGCOVER_REPLY_PIPE"
REUSED_RELEASE_VARIABLE = "KGCOVER_REUSED_RELEASE"


class StageReply(StrEnum):
    """The host's reply to a request. After `DECLINED`, the subprocess runs the stage itself."""

    SUCCEEDED = auto()
    FAILED = auto()
    DECLINED = auto()


def delegate_stage(stage_name: str) -> StageReply:
    """Request that the host run a stage, and return its reply.

    The result is `FAILED` if the host dies. It is `DECLINED` if there is no host (the user ran
    `dvc repro`), or if stdout is redirected so that the request would not reach the host.
    """
    pipe_path = os.environ.get(REPLY_PIPE_VARIABLE)
    host_reads_stdout = os.environ.get(OUTPUT_INODE_VARIABLE) == str(os.fstat(1).st_ino)
    if not (pipe_path and host_reads_stdout):
        return StageReply.DECLINED
    # A blocking open would never return if the host had died.
    descriptor = os.open(pipe_path, os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    with os.fdopen(descriptor, "rb", buffering=0) as pipe:
        print(REQUEST_PREFIX + stage_name, flush=True)
        return StageReply(pipe.readline().decode().strip() or StageReply.FAILED)


@contextmanager
def serve_stage_requests(
    pipe_path: Path, handle_request: Callable[[str], StageReply]
) -> Iterator[Callable[[str], None]]:
    """Create the named pipe at `pipe_path`, and yield a callback for each line of DVC's output.

    `handle_request` takes a stage name. An exception that it raises is deferred until DVC has
    exited, and then replaces DVC's error.
    """
    stage_error: Exception | None = None

    def handle_line(line: str) -> None:
        nonlocal stage_error
        if not line.startswith(REQUEST_PREFIX):
            return
        try:
            reply = handle_request(line.removeprefix(REQUEST_PREFIX).strip())
        except Exception as error:
            stage_error = stage_error or error
            reply = StageReply.FAILED
        os.write(pipe_descriptor, f"{reply}\n".encode())

    os.mkfifo(pipe_path)
    pipe_descriptor = os.open(pipe_path, os.O_RDWR)
    try:
        yield handle_line
    except Exception:
        if stage_error:
            raise stage_error from stage_error.__cause__
        raise
    finally:
        os.close(pipe_descriptor)
