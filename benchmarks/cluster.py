"""Time a file of queries on one thread, on two threads, and on a Dask cluster of two workers.

Usage: python benchmarks/cluster.py WORKSPACE QUERIES
"""

import os
import sys
import time
from pathlib import Path

from distributed import LocalCluster

import kgcover

if __name__ == "__main__":
    workspace = sys.argv[1]
    queries_path = Path(sys.argv[2])
    replies = []
    cluster_options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **cluster_options) as cluster:
        address = cluster.scheduler_address
        for name, thread_count, cluster_address in (
            ("1 thread", 1, None),
            ("2 threads", 2, None),
            ("Dask", 2, address),
        ):
            os.environ["OMP_NUM_THREADS"] = str(thread_count)
            predictor = kgcover.load(workspace, cluster=cluster_address)
            predictor.ask_many(queries_path, top=10)
            start = time.perf_counter()
            replies.append(predictor.ask_many(queries_path, top=10))
            print(f"{name}: {time.perf_counter() - start:.1f} s")
    print("Identical answers:", replies[0] == replies[1] == replies[2])
