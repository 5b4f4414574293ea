"""Keeping the model and the rules current with their files, and the model with the event store."""

import ctypes
import gc
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Protocol

import polars as pl

from cuvee.compute.threads import limit_threads
from cuvee.event_store import EventStore, EventStoreError
from cuvee.recommender.model import Recommender, load
from cuvee.recommender.update import update_recommender

_POLL_INTERVAL_SECONDS = 0.25
_MAX_REFRESH_CPU_SHARE = 0.05
"""Of one core. A model whose update is slow is refreshed less often than scheduled."""

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded[Value]:
    """The last valid content of a file."""

    value: Value
    version: int
    """1 for the first load, and incremented by each reload."""
    time: datetime
    problem: str | None = None
    """Why the file's current content could not be loaded."""


@dataclass(frozen=True)
class RefreshSchedule:
    """From where, and at most how often, a served model takes in live events by `update`."""

    event_store: str | PathLike[str] = field(repr=False)
    interval_seconds: float


class ModelSource(Protocol):
    """Where an application gets its model from."""

    current: Loaded[Recommender]

    def watch_in_background(self, schedule: RefreshSchedule | None) -> AbstractContextManager[None]:
        """Keep `current` up to date while the block runs."""


class FileWatcher[Value]:
    """Calls `load_file(path)` now, and after each change. A failed reload keeps the old value."""

    def __init__(self, path: str | PathLike[str], load_file: Callable[[Path], Value]) -> None:
        self._path, self._load_file = Path(path), load_file
        self._signature = self._read_signature()
        self.current = Loaded(load_file(self._path), 1, datetime.now(UTC))

    def reload_if_changed(self) -> None:
        """Load the file if it has changed since the last attempt."""
        if (signature := self._read_signature()) != self._signature:
            self._signature = signature
            self._replace_value(self._load_file, "Loaded")

    def _replace_value(self, load_file: Callable[[Path], Value], action: str) -> None:
        try:
            value = load_file(self._path)
        except Exception as error:  # The old value works, whatever is wrong with the new one.
            self.current = replace(self.current, problem=str(error) or type(error).__name__)
            _logger.warning("Keeping version %d: %s", self.current.version, self.current.problem)
        else:
            self.current = Loaded(value, self.current.version + 1, datetime.now(UTC))
            _logger.info("%s version %d of %s", action, self.current.version, self._path)
        release_memory()

    def _read_signature(self) -> tuple[int, ...] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class ModelWatcher[Value](FileWatcher[Value]):
    """Follows a model file and, on a schedule, an event store. `convert` maps each new model."""

    def __init__(self, path: str | PathLike[str], convert: Callable[[Recommender], Value]) -> None:
        self._convert = convert
        self._cursors: dict[str, int] = {}
        """Those of the current model."""
        super().__init__(path, self._load_model)

    def refresh_model(self, event_store: str | PathLike[str]) -> None:
        """If `event_store` has new changes, serve what `cuvee update` would make of the file.

        Each refresh starts from the file, so that approximate updates do not accumulate.

        Raises:
            EventStoreError: The store is unavailable.
        """
        with EventStore(event_store) as store:
            has_changes = store.read_head().last_sequence > self._cursors.get(store.store_id, 0)
        if has_changes:
            with limit_threads(1):
                self._replace_value(
                    partial(self._load_model, event_store=event_store), "Refreshed to"
                )

    @contextmanager
    def watch_in_background(self, schedule: RefreshSchedule | None = None) -> Iterator[None]:
        """Reload, and refresh on `schedule`, in a thread while the block runs."""
        stopped = threading.Event()
        arguments = stopped, schedule
        threading.Thread(None, self._poll_sources, "cuvee-watcher", arguments, daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def _poll_sources(self, stopped: threading.Event, schedule: RefreshSchedule | None) -> None:
        idle_since, min_idle_seconds = time.monotonic(), 0.0
        while not stopped.wait(_POLL_INTERVAL_SECONDS):
            self.reload_if_changed()
            idle_seconds = time.monotonic() - idle_since
            if schedule and idle_seconds >= max(schedule.interval_seconds, min_idle_seconds):
                start_cpu_seconds = time.thread_time()
                with suppress(EventStoreError):  # The workers report it.
                    self.refresh_model(schedule.event_store)
                min_idle_seconds = (time.thread_time() - start_cpu_seconds) / _MAX_REFRESH_CPU_SHARE
                idle_since = time.monotonic()

    def _load_model(self, path: Path, event_store: str | PathLike[str] | None = None) -> Value:
        model = load(path)
        if event_store is not None:  # A text encoder would load PyTorch into the server.
            model = update_recommender(model, event_store=event_store, encode_text=False)
        value = self._convert(warm_up(model))
        self._cursors = model.update_state.event_cursors if model.update_state else {}
        return value


class Watcher(ModelWatcher[Recommender]):
    """Loads a model file, and reloads it when it changes. An invalid file keeps the old model.

    Raises:
        CuveeError: The first load of `path` failed.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        super().__init__(path, lambda model: model)


def release_memory() -> None:
    """Free replaced models and the temporary arrays of loading, and return them to the system."""
    # Loading leaves reference cycles around a model's arrays. The collector is triggered by
    # object counts, not bytes, so it would let dozens of replaced models accumulate.
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc keeps freed blocks of up to 32 MiB.


def warm_up(model: Recommender) -> Recommender:
    """Run each kind of query once, so that no request waits for a kernel or a cached property."""
    data = model.ratings
    user = data.users.external_ids[int(data.rows.counts.argmax())]
    item = data.items.external_ids[0]
    with limit_threads(1):
        model.recommend(user)
        model.recommend(history=[item])
        model.explain(user, item)
        model.similar(item)
        if model.predictor:
            model.predict(pl.DataFrame({"user": [user], "item": [item]}))
    return model
