"""The network guard. On PYTHONPATH, it blocks and logs connections to non-loopback hosts."""

import gc
import os
import sys
from pathlib import Path

LOOPBACK_PREFIXES = ("127.", "::1", "localhost")


def reject_external_connection(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    if host and not host.startswith(LOOPBACK_PREFIXES):
        with Path(os.environ["KGCOVER_GUARD_LOG"]).open("a") as log:
            log.write(f"{sys.argv} {event} {host}\n")
        raise OSError(f"{host} is not a loopback host")


sys.addaudithook(reject_external_connection)
# DVC and Prefect start faster with less frequent garbage collection.
gc.set_threshold(100_000)
