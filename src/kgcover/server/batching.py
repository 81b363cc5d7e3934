"""Dynamic batching of single queries, so that one pass over the model serves several requests."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from kgcover.common.parallel import get_thread_count

MAX_BATCH_SIZE = 16


class RequestBatcher[Item, Result]:
    """Runs `process_batch` on pending items in a thread pool.

    There is no batching delay: an item starts as soon as a thread is idle, so batches form only
    under load. `process_batch` must return one result for each item, in order.
    """

    def __init__(self, process_batch: Callable[[list[Item]], list[Result]]) -> None:
        self._process_batch = process_batch
        self._idle_thread_count = get_thread_count()
        self._executor = ThreadPoolExecutor(get_thread_count())
        self._pending: list[tuple[Item, asyncio.Future[Result]]] = []

    async def submit_item(self, item: Item) -> Result:
        """Queue `item`, and return its result or raise the exception of its batch."""
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._pending.append((item, future))
        self._dispatch_batch()
        return await future

    def _dispatch_batch(self) -> None:
        """Start a batch of up to MAX_BATCH_SIZE pending items, if a thread is idle."""
        if not (self._idle_thread_count and self._pending):
            return
        batch, self._pending = self._pending[:MAX_BATCH_SIZE], self._pending[MAX_BATCH_SIZE:]
        self._idle_thread_count -= 1

        def resolve_futures(batch_future: asyncio.Future[list[Result]]) -> None:
            for index, (_, future) in enumerate(batch):
                if future.cancelled():
                    continue
                if error := batch_future.exception():
                    future.set_exception(error)
                else:
                    future.set_result(batch_future.result()[index])
            self._idle_thread_count += 1
            self._dispatch_batch()

        items = [item for item, _ in batch]
        loop = asyncio.get_running_loop()
        batch_future = loop.run_in_executor(self._executor, self._process_batch, items)
        batch_future.add_done_callback(resolve_futures)
