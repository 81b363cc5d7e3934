"""Map a function over blocks, on a local thread pool or on a Dask cluster."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from kgcover.errors import KgcoverError


def get_thread_count() -> int:
    """Return OMP_NUM_THREADS if it is a positive integer, else the number of available cores."""
    configured = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if configured.isdecimal() and int(configured) > 0:
        return int(configured)
    return os.process_cpu_count() or 1


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


def _call_single_threaded[Block, Result](
    function: Callable[[Block], Result], block: Block
) -> Result:
    """Call `function(block)` with one BLAS thread, so that rounding is the same on every worker."""
    _get_threadpool_controller().limit(limits=1, user_api="blas")
    return function(block)


def _iterate_results(futures: Iterable[Any], max_pending: int) -> Iterator[Any]:
    """Yield the results of `futures` in order, submitting at most `max_pending` futures ahead."""
    pending: deque[Any] = deque()
    for future in futures:
        pending.append(future)
        if len(pending) > max_pending:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def map_blocks[Block, Result](
    function: Callable[[Block], Result], blocks: Sequence[Block], cluster: str | None = None
) -> Iterator[Result]:
    """Yield `function(block)` for each of `blocks` in order, buffering a bounded number of results.

    `cluster` is the address of a Dask scheduler. If it is None, local threads are used.
    """
    if cluster and len(blocks) > 1:
        yield from _map_on_cluster(function, blocks, cluster)
        return
    with _get_threadpool_controller().limit(limits=1, user_api="blas"):
        if len(blocks) == 1:
            yield function(blocks[0])
            return
        thread_count = get_thread_count()
        with ThreadPoolExecutor(thread_count) as executor:
            futures = (executor.submit(function, block) for block in blocks)
            yield from _iterate_results(futures, 2 * thread_count)


def _map_on_cluster[Block, Result](
    function: Callable[[Block], Result], blocks: Sequence[Block], cluster: str
) -> Iterator[Result]:
    import cloudpickle
    from distributed import Client

    try:
        client = Client(cluster, set_as_default=False, timeout=15)
    except (OSError, ValueError) as error:
        raise KgcoverError(f"compute.cluster: no Dask scheduler at {cluster}: {error}") from None
    with client:
        # Submitted as a task, not scattered, so the scheduler can recompute it if a worker dies.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            remote_function = client.submit(
                cloudpickle.loads, cloudpickle.dumps(function), pure=False
            )
        thread_count = max(1, sum(client.nthreads().values()))
        futures = (
            client.submit(_call_single_threaded, remote_function, block, pure=False)
            for block in blocks
        )
        yield from _iterate_results(futures, 4 * thread_count)
