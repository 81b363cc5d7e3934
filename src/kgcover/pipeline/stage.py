"""The entry point of each dvc.yaml stage: `python -m kgcover.pipeline.stage NAME`."""

import os
import sys
from contextlib import nullcontext

from kgcover.errors import KgcoverError
from kgcover.pipeline.delegation import REUSED_RELEASE_VARIABLE, StageReply, delegate_stage
from kgcover.workspace.processes import LOCK_HELD_VARIABLE, reduce_garbage_collection


def _run_in_this_process(stage_name: str) -> int:
    """Run a stage and return the exit status.

    Under a user's own `dvc repro` the stage acquires the workspace lock. Under a kgcover command
    the host already holds it.
    """
    reduce_garbage_collection()
    from kgcover.pipeline.stages import STAGES, StageContext
    from kgcover.workspace.dvc import ERROR_PREFIX, format_stage_error
    from kgcover.workspace.paths import Workspace

    is_lock_held = LOCK_HELD_VARIABLE in os.environ
    reused_release = os.environ.get(REUSED_RELEASE_VARIABLE, "")
    try:
        workspace = Workspace()
        with nullcontext() if is_lock_held else workspace.acquire_lock(timeout=0):
            STAGES[stage_name](StageContext.from_workspace(workspace, reused_release))
    except (KgcoverError, OSError) as error:
        error_status = getattr(error, "exit_status", 1)
        if is_lock_held:
            print(format_stage_error(error_status, str(error)), file=sys.stderr)
        else:
            print(f"{ERROR_PREFIX}{error}", file=sys.stderr)
        return error_status
    return 0


def main(stage_name: str) -> int:
    """Run a stage, in the host process if possible, and return the exit status."""
    reply = delegate_stage(stage_name)
    if reply is StageReply.DECLINED:
        return _run_in_this_process(stage_name)
    return 0 if reply is StageReply.SUCCEEDED else 1


if __name__ == "__main__":
    exit_status = main(sys.argv[1])
    sys.stdout.flush()
    # Skip interpreter teardown, which takes almost a second with torch or Great Expectations
    # loaded. All output files are already closed.
    os._exit(exit_status)
