"""Durable writes from the event loop. Concurrent batches of events share one commit."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from os import PathLike

from cuvee.event_store import Event, EventStore, EventStoreError
from cuvee.serve.batching import Batcher

_MAX_BATCHES_PER_COMMIT = 64
_TIMEOUT_SECONDS = 8
_FAILURE_EXPIRY_SECONDS = 5

_logger = logging.getLogger(__name__)


class StoreWriter:
    """Its coroutines return once the change is durable, or raise `EventStoreError`."""

    def __init__(self, location: str | PathLike[str]) -> None:
        self._store, self._lock = EventStore(location), threading.Lock()
        self._batcher = Batcher(self._commit_batches, _MAX_BATCHES_PER_COMMIT)
        self._executor = ThreadPoolExecutor(1, "cuvee-writer")
        self._failure_time = -math.inf

    @property
    def has_failed(self) -> bool:
        """Whether the last write failed. It expires, because a load balancer stops the writes."""
        return time.monotonic() < self._failure_time + _FAILURE_EXPIRY_SECONDS

    async def append_events(self, events: list[Event]) -> int:
        """Return the number of `events` that were not retries."""
        return await self._wait_for_write(self._batcher.submit(events))

    async def write_change(self, change: Callable[[EventStore], None]) -> None:
        """Call `change` with the store."""
        loop = asyncio.get_running_loop()
        await self._wait_for_write(loop.run_in_executor(self._executor, self._use_store, change))

    def close(self) -> None:
        self._executor.submit(self._use_store, EventStore.close)

    def _commit_batches(self, batches: list[list[Event]]) -> list[int]:
        return self._use_store(lambda store: store.append_events(batches))

    def _use_store[Result](self, function: Callable[[EventStore], Result]) -> Result:
        with self._lock:
            return function(self._store)

    async def _wait_for_write[Result](self, write: Awaitable[Result]) -> Result:
        try:
            result = await asyncio.wait_for(write, _TIMEOUT_SECONDS)
        except EventStoreError as error:
            cause = str(error)
        except TimeoutError:
            cause = f"the event store did not respond in {_TIMEOUT_SECONDS} s"
        else:
            self._failure_time = -math.inf
            return result
        if not self.has_failed:
            _logger.error("Rejecting writes: %s", cause)
        self._failure_time = time.monotonic()
        raise EventStoreError(f"the write was not confirmed; retry it: {cause}")
