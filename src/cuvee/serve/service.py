"""One worker's operations, independent of HTTP: queueing, caching, batching and writing."""

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

from cuvee.compute.threads import limit_threads
from cuvee.errors import CuveeError
from cuvee.ranking.rules import BusinessRules
from cuvee.serve.admission import ReadOnlyError, RequestQueue
from cuvee.serve.batching import Batcher
from cuvee.serve.cache import ResponseCache
from cuvee.serve.histories import get_user_key
from cuvee.serve.ingestion import prepare_events, prepare_items
from cuvee.serve.live_items import merge_rules
from cuvee.serve.live_state import LiveState
from cuvee.serve.metrics import Metrics, Series
from cuvee.serve.options import AppOptions
from cuvee.serve.schemas import ItemUpdate, LiveEvent, RecommendRequest
from cuvee.serve.synchronizer import Synchronizer
from cuvee.serve.top_k import TopKQuery, get_options_key, score_queries
from cuvee.serve.watcher import ModelSource
from cuvee.serve.writer import StoreWriter

_MAX_BATCH_SIZE = 64
_ARRIVAL_ITERATION_COUNT = 3
"""Of the event loop: one each to send responses, to read requests and to start their handlers."""
_GAUGE_INTERVAL_SECONDS = 0.5


class Service:
    """Its coroutines run on the event loop, and move computation and I/O to threads."""

    def __init__(
        self, source: ModelSource, thread_count: int, options: AppOptions, metrics: Metrics
    ) -> None:
        self.metrics, self.queue = metrics, RequestQueue(options.max_queue)
        self.synchronizer = Synchronizer(source, options)
        self._writer = None if options.event_store is None else StoreWriter(options.event_store)
        self._scorer = Batcher(
            score_queries, _MAX_BATCH_SIZE, thread_count, self._wait_for_arrivals
        )
        self._executor = ThreadPoolExecutor(thread_count, "cuvee-query")
        self._cache_bytes = options.cache_mb << 20
        self._cache, self._cache_revision = ResponseCache(self._cache_bytes), -1

    @asynccontextmanager
    async def run_in_background(self) -> AsyncIterator[None]:
        """Follow the files and the event store while the block runs."""
        gauge_task = asyncio.create_task(self._keep_updating_gauges())
        try:
            with limit_threads():  # BLAS is limited once, not for each request.
                async with self.synchronizer.run_in_background():
                    yield
        finally:
            gauge_task.cancel()
            if self._writer:
                self._writer.close()

    @property
    def is_store_up(self) -> bool | None:
        """None without an event store."""
        if self._writer is None:
            return None
        return not (self._writer.has_failed or self.synchronizer.store_problem)

    async def recommend(self, request: RecommendRequest) -> bytes:
        """Return the encoded top-K response."""
        with self.queue.admit_request():
            return await self._get_top_k(await self.synchronizer.get_state(), request)

    async def recommend_batch(self, requests: Sequence[RecommendRequest]) -> bytes:
        """Return the encoded responses, or raise the first error."""
        with self.queue.admit_request(len(requests)):
            state = await self.synchronizer.get_state()
            pending = (self._get_top_k(state, request) for request in requests)
            responses: list[Any] = await asyncio.gather(*pending, return_exceptions=True)
        for index, response in enumerate(responses):
            if type(response) is CuveeError:
                raise CuveeError(f"requests.{index}: {response}")
            if isinstance(response, BaseException):
                raise response
        return b'{"results":[%b]}' % b",".join(responses)

    async def run_query[Request, Result](
        self, function: Callable[[LiveState, Request], Result], request: Request
    ) -> Result:
        """Return `function(state, request)` for the current state, computed in a thread."""

        def run_on_one_thread(state: LiveState) -> Result:
            with limit_threads(1):
                return function(state, request)

        with self.queue.admit_request():
            state, loop = await self.synchronizer.get_state(), asyncio.get_running_loop()
            return await loop.run_in_executor(self._executor, run_on_one_thread, state)

    async def append_events(self, posted: Sequence[LiveEvent]) -> dict[str, Any]:
        """Store all events or none, and return the fields of `EventsResponse`."""
        writer = self._require_writer()
        with self.queue.admit_request():
            events, unknown = prepare_events(await self.synchronizer.get_state(), posted)
            accepted_count = await writer.append_events(events)
        self.metrics.values[Series.EVENTS_TOTAL] += accepted_count
        self.metrics.values[Series.DUPLICATE_EVENTS_TOTAL] += len(events) - accepted_count
        return {
            "accepted": accepted_count,
            "duplicates": len(events) - accepted_count,
            "ignored": len(posted) - len(events),
            "unknown": unknown,
        }

    async def erase_user(self, user: str) -> None:
        writer, key = self._require_writer(), get_user_key(self._state.data.users, user)
        with self.queue.admit_request():
            await writer.write_change(lambda store: store.erase_user(key))

    async def update_items(self, posted: Sequence[ItemUpdate]) -> dict[str, Any]:
        """Store the attributes, and return the fields of `ItemsResponse`."""
        writer = self._require_writer()
        changes, unknown = await self.run_query(prepare_items, posted)
        with self.queue.admit_request():
            await writer.write_change(lambda store: store.update_items(changes))
        return {"updated": len(changes), "unknown": unknown}

    async def replace_rules(self, rules: BusinessRules | None) -> None:
        """Store `rules` if they are valid, together with the file's, for the served model."""
        writer, effective = self._require_writer(), merge_rules(self.synchronizer.file_rules, rules)
        await self.run_query(lambda state, rules: state.items.replace_rules(rules), effective)
        with self.queue.admit_request():
            await writer.write_change(lambda store: store.set_rules(_dump_rules(rules)))

    async def get_rules(self) -> dict[str, Any]:
        """Return the fields of `RulesResponse`."""
        state = await self.synchronizer.get_state()
        return {"stored": state.stored_rules, "effective": _dump_rules(state.items.rules)}

    def get_health(self) -> dict[str, Any]:
        """Return the fields of `HealthResponse`."""
        state, problem = self._state, self.synchronizer.problem
        data = state.data
        return {
            "status": "stale" if problem else "ok",
            "problem": problem,
            "version": state.loaded.version,
            "loaded": state.loaded.time,
            "kind": data.kind,
            "ratings": len(data),
            "users": len(data.users),
            "items": len(data.items),
            "live_events": state.users.event_count,
            "event_store": {True: "ok", False: "unavailable", None: None}[self.is_store_up],
        }

    def update_gauges(self) -> None:
        values = self.metrics.values
        values[Series.MODEL_VERSION] = self._state.loaded.version
        values[Series.STALE] = bool(self.synchronizer.problem)
        values[Series.EVENT_STORE_UP] = self.is_store_up is not False
        values[Series.LIVE_EVENTS] = self._state.users.event_count
        values[Series.QUEUED_REQUESTS] = self.queue.size

    @property
    def _state(self) -> LiveState:
        return self.synchronizer.state

    async def _get_top_k(self, state: LiveState, request: RecommendRequest) -> bytes:
        query = TopKQuery(request, state, state.items)
        # A reload, or a change of items or rules, invalidates all entries. An event or an erasure
        # changes the key of that user's entries.
        if query.items.revision != self._cache_revision:
            self._cache, self._cache_revision = (
                ResponseCache(self._cache_bytes),
                query.items.revision,
            )
        cache, key = self._cache, self._get_cache_key(state, request)
        if key is not None and (response := cache.get(key)) is not None:
            self.metrics.values[Series.CACHE_HITS_TOTAL] += 1
            return response
        self.metrics.values[Series.CACHE_MISSES_TOTAL] += 1
        response = await self._scorer.submit(query)
        if key is not None:
            cache.put(key, response)
        return response

    async def _wait_for_arrivals(self) -> None:
        """Let the event loop send its responses, and admit the requests that it has received."""
        for _ in range(_ARRIVAL_ITERATION_COUNT):
            await asyncio.sleep(0)
        await self.synchronizer.get_state()

    def _get_cache_key(self, state: LiveState, request: RecommendRequest) -> Hashable:
        """Return None for a request with filters or a history, whose key could be large."""
        is_large = request.only or request.exclude or request.rules or request.extra_history
        if request.user is None or is_large or not self._cache_bytes:
            return None
        user = get_user_key(state.data.users, request.user)
        return user, state.users.get_activity(user).sequence, get_options_key(request)

    def _require_writer(self) -> StoreWriter:
        if self._writer is None:
            raise ReadOnlyError("the server is read-only: start it with --event-store")
        return self._writer

    async def _keep_updating_gauges(self) -> None:
        while True:
            self.update_gauges()
            await asyncio.sleep(_GAUGE_INTERVAL_SECONDS)


def _dump_rules(rules: BusinessRules | None) -> dict[str, Any] | None:
    return None if rules is None else rules.model_dump(mode="json", exclude_defaults=True)
