"""Keeping a worker's state current with the event store, the model file and the rules file."""

import asyncio
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from cuvee.errors import CuveeError
from cuvee.event_store import EventStore, EventStoreError
from cuvee.ranking.rules import BusinessRules, load_rules
from cuvee.recommender.model import Recommender
from cuvee.serve.live_state import LiveState
from cuvee.serve.options import AppOptions
from cuvee.serve.watcher import FileWatcher, Loaded, ModelSource

_POLL_INTERVAL_SECONDS = 0.1
_POLL_TIMEOUT_SECONDS = 2

_logger = logging.getLogger(__name__)


class Synchronizer:
    """Gives each request a state that includes all writes acknowledged before it, on any worker.

    A request waits for a poll of the store that starts after its arrival; concurrent requests
    share one. While the store is unavailable, requests get the last state without waiting.

    Raises:
        CuveeError: The store is unavailable, or the rules file is invalid for the model.
    """

    def __init__(self, source: ModelSource, options: AppOptions) -> None:
        store_location, rules_path = options.event_store, options.rules
        self._source, self._store_location = source, store_location
        self._refresh_schedule = options.refresh_schedule
        self._rules_watcher = None if rules_path is None else FileWatcher(rules_path, load_rules)
        self._store = None if store_location is None else EventStore(store_location, create=True)
        self._executor = ThreadPoolExecutor(1, "cuvee-synchronizer")
        self._next_poll: asyncio.Event | None = None
        self._poll_task: asyncio.Task[None] | None = None
        self._replacement: LiveState | None = None
        """The state of the newest model, which a poll makes current."""
        self.store_problem: str | None = None
        self.state = self._build_state(source.current)
        if self.state.rules_problem and self.state.stored_rules is None:
            raise CuveeError(f"{rules_path}: {self.state.rules_problem}")

    @property
    def file_rules(self) -> BusinessRules | None:
        return self._rules_watcher.current.value if self._rules_watcher else None

    @property
    def problem(self) -> str | None:
        """Why a changed model or changed rules are not in use."""
        replacement, latest = self._replacement, self._source.current
        is_blocked = self.store_problem and latest.version != self.state.loaded.version
        return (
            latest.problem
            or (self._rules_watcher and self._rules_watcher.current.problem)
            or self.state.rules_problem
            or (replacement and replacement.rules_problem)
            or (self.store_problem if is_blocked else None)
        )

    async def get_state(self) -> LiveState:
        if self._store is not None and self.store_problem is None:
            await self._request_poll().wait()
        return self.state

    @asynccontextmanager
    async def run_in_background(self) -> AsyncIterator[None]:
        """Follow the files, and the store between requests, while the block runs."""
        tasks = [
            asyncio.create_task(self._follow_model()),
            asyncio.create_task(self._keep_polling()),
        ]
        try:
            with self._source.watch_in_background(self._refresh_schedule):
                yield
        finally:
            for task in tasks:
                task.cancel()
            if self._store is not None:
                self._executor.submit(self._store.close)

    async def _keep_polling(self) -> None:
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            if self._rules_watcher:
                self._rules_watcher.reload_if_changed()
            await self._request_poll().wait()

    async def _follow_model(self) -> None:
        version = self.state.loaded.version
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            # Without the store, a new model would lack the latest erasures.
            if self._source.current.version != version and self.store_problem is None:
                try:
                    state = await asyncio.to_thread(self._build_state, self._source.current)
                except Exception:
                    _logger.exception("Cannot apply the event store to the new model")
                    await asyncio.sleep(_POLL_TIMEOUT_SECONDS)
                else:
                    self._replacement, version = state, state.loaded.version
                    del state

    def _build_state(self, loaded: Loaded[Recommender]) -> LiveState:
        """The replay can take long, so it has its own connection."""
        state = LiveState(loaded, self._store.store_id if self._store else None)
        if self._store_location is None:
            state.apply_changes(None, self.file_rules)
        else:
            with EventStore(self._store_location) as store:
                state.apply_changes(store, self.file_rules)
        return state

    def _request_poll(self) -> asyncio.Event:
        """Return an event that is set after a poll that has not started yet."""
        if self._next_poll is None:
            self._next_poll = asyncio.Event()
        if self._poll_task is None or self._poll_task.done():
            self._poll_task = asyncio.create_task(self._run_polls())
        return self._next_poll

    async def _run_polls(self) -> None:
        loop = asyncio.get_running_loop()
        while (finished := self._next_poll) is not None:
            self._next_poll = None
            timer = loop.call_later(_POLL_TIMEOUT_SECONDS, self._release_waiters, finished)
            try:
                await loop.run_in_executor(self._executor, self._poll_changes)
                self._set_store_problem(None)
            except EventStoreError as error:
                self._set_store_problem(str(error))
            except Exception:
                _logger.exception("Cannot apply the event store's changes")
                self._set_store_problem("the event store holds a change that cannot be applied")
            finally:
                timer.cancel()
                finished.set()

    def _poll_changes(self) -> None:
        # The switch happens in a poll, so that the new state is as current as the old one.
        if (replacement := self._replacement) not in (None, self.state):
            assert replacement is not None
            replacement.apply_changes(self._store, self.file_rules)
            if replacement.items.is_usable or not self.state.items.is_usable:
                self.state = replacement
                return
        self.state.apply_changes(self._store, self.file_rules)

    def _release_waiters(self, finished: asyncio.Event) -> None:
        if self._store is not None:
            self._set_store_problem(f"the event store did not respond in {_POLL_TIMEOUT_SECONDS} s")
        finished.set()
        if self._next_poll is not None:
            self._next_poll.set()
            self._next_poll = asyncio.Event()

    def _set_store_problem(self, problem: str | None) -> None:
        if problem and not self.store_problem:
            _logger.error("Serving without new changes: %s", problem)
        elif self.store_problem and not problem:
            _logger.info("The event store is available again")
        self.store_problem = problem
