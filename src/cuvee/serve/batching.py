"""Coalescing concurrent requests into calls that are cheaper for each of them."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor


class Batcher[Input, Output]:
    """Passes the inputs that arrive during one call of `function` to its next call.

    No input waits for a timer, so batches grow with the load and an idle server adds no latency.

    Args:
        function: Runs in a thread, and returns an output or an exception for each input.
        max_batch_size: The most inputs in one call.
        thread_count: The most concurrent calls. A second starts only for a full batch.
        wait_for_arrivals: Returns once the inputs that are on their way have been submitted.
            Between two calls, it is awaited as long as that fills the next batch.
    """

    def __init__(
        self,
        function: Callable[[list[Input]], Sequence[Output | Exception]],
        max_batch_size: int,
        thread_count: int = 1,
        wait_for_arrivals: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._function, self._max_batch_size = function, max_batch_size
        self._thread_count, self._wait_for_arrivals = thread_count, wait_for_arrivals
        self._executor = ThreadPoolExecutor(thread_count, "cuvee-batcher")
        self._pending: deque[tuple[Input, asyncio.Future[Output]]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()

    def submit(self, value: Input) -> asyncio.Future[Output]:
        """Return the future output for `value`. If it is cancelled in time, `value` is skipped."""
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._pending.append((value, future))
        has_full_batch = len(self._pending) >= self._max_batch_size
        if len(self._tasks) < (self._thread_count if has_full_batch else 1):
            self._tasks.add(loop.create_task(self._drain_pending()))
        return future

    async def _drain_pending(self) -> None:
        task = asyncio.current_task()
        try:
            while self._pending:
                size = min(len(self._pending), self._max_batch_size)
                batch = [self._pending.popleft() for _ in range(size)]
                if batch := [(value, future) for value, future in batch if not future.done()]:
                    await self._run_batch(batch)
                await self._fill_next_batch()
        finally:
            self._tasks.discard(task)

    async def _fill_next_batch(self) -> None:
        """Without this, clients would split into two groups that alternate in small batches."""
        size = 0
        while self._wait_for_arrivals and size < len(self._pending) < self._max_batch_size:
            size = len(self._pending)
            await self._wait_for_arrivals()

    async def _run_batch(self, batch: list[tuple[Input, asyncio.Future[Output]]]) -> None:
        loop, inputs = asyncio.get_running_loop(), [value for value, _ in batch]
        try:
            outputs = await loop.run_in_executor(self._executor, self._function, inputs)
        except Exception as error:
            outputs = [error] * len(batch)
        for (_, future), output in zip(batch, outputs, strict=True):
            if future.done():
                continue
            if isinstance(output, Exception):
                future.set_exception(output)
            else:
                future.set_result(output)
