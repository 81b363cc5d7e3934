"""Load-test `kgcover serve`: 16 clients send queries from random known triples, with top=10.

Usage: python benchmarks/serving.py WORKSPACE REQUESTS

The workspace needs two releases: the second newest goes live halfway through, and the original is
restored at the end. The clients run in this process, on the same cores as the server.
"""

import asyncio
import random
import subprocess
import sys
import time
from collections import Counter
from urllib.parse import urlencode, urlsplit

import numpy as np
import psutil

import kgcover
from kgcover.data.triple_log import TripleLog

CLIENT_COUNT = 16
PHASE_COUNT = 10  # The server's memory is sampled after each phase.


async def run_client(
    port: int, paths: list[str], results: list[tuple[float, bytes, bytes]]
) -> None:
    """Request `paths` until none is left, appending (seconds, status, release) to `results`.

    It sends raw HTTP on one connection, because a client library would use much of a core.
    """
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    while paths:
        start = time.perf_counter()
        writer.write(f"GET {paths.pop()} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())
        headers = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(headers.split(b"content-length: ")[1].split()[0]))
        release = body.partition(b'"release":"')[2][:6]
        results.append((time.perf_counter() - start, headers.split()[1], release))


async def run_clients(port: int, paths: list[str]) -> list[tuple[float, bytes, bytes]]:
    results: list[tuple[float, bytes, bytes]] = []
    await asyncio.gather(*(run_client(port, paths, results) for _ in range(CLIENT_COUNT)))
    return results


if __name__ == "__main__":
    workspace = kgcover.Workspace(sys.argv[1])
    request_count = int(sys.argv[2])
    log = TripleLog.read(workspace.batches)
    rng = random.Random(0)
    paths = []
    for head, predicate, tail in rng.choices(
        log.decode(log.build_snapshot().triples).rows(), k=request_count
    ):
        anchor_parameter = rng.choice([{"head": head}, {"tail": tail}])
        paths.append(
            "/api/ask?" + urlencode({**anchor_parameter, "predicate": predicate, "top": 10})
        )
    store = workspace.releases
    original_pointer = workspace.releases.read_live_pointer()
    command = [sys.executable, "-m", "kgcover", "serve", str(workspace.root), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            port = urlsplit(server.stdout.readline().split()[-1]).port or 0
            results = []
            start = time.perf_counter()
            for phase in range(PHASE_COUNT):
                if phase == PHASE_COUNT // 2:
                    store.write_live_pointer(
                        original_pointer.model_copy(update={"live": store.list_releases()[-2].name})
                    )
                results += asyncio.run(run_clients(port, paths[phase::PHASE_COUNT]))
                megabytes = psutil.Process(server.pid).memory_info().rss / 2**20
                print(f"after {len(results):,} requests: {megabytes:.0f} MB", flush=True)
            requests_per_second = request_count / (time.perf_counter() - start)
        finally:
            server.terminate()
            store.write_live_pointer(original_pointer)
    median_ms, p99_ms = 1000 * np.quantile([seconds for seconds, _, _ in results], [0.5, 0.99])
    print(
        f"{requests_per_second:.0f} requests/s; latency median {median_ms:.0f} ms, p99 "
        f"{p99_ms:.0f} ms"
    )
    print("Responses by status and release:", dict(Counter(result[1:] for result in results)))
