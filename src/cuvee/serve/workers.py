"""Several worker processes on one listening socket, and the supervisor that keeps them running."""

import logging
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from os import PathLike
from typing import IO, Any

from cuvee.errors import CuveeError
from cuvee.recommender.model import Recommender
from cuvee.serve.metrics import VALUES_PER_WORKER, Metrics
from cuvee.serve.shared_model import SnapshotLayout, map_snapshot, write_snapshot
from cuvee.serve.watcher import (
    Loaded,
    ModelSource,
    ModelWatcher,
    RefreshSchedule,
    release_memory,
    warm_up,
)

type RunWorker = Callable[[ModelSource, Metrics], None]

_POLL_INTERVAL_SECONDS = 0.1
_RESTART_INTERVAL_SECONDS = 1
_STOP_TIMEOUT_SECONDS = 8

_logger = logging.getLogger(__name__)
# Polars's thread pool does not survive a fork.
_context = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class _Snapshot:
    file: IO[bytes]
    layout: SnapshotLayout


def _create_snapshot(model: Recommender) -> _Snapshot:
    try:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with its last reference)
        return _Snapshot(file, write_snapshot(model, file))
    except OSError as error:
        raise CuveeError(f"cannot write the workers' model to TMPDIR: {error}") from None


class Supervisor:
    """Starts workers, restarts those that die, and sends them each new model.

    Args:
        path: The model file.
        worker_count: The number of processes.
        run_worker: A picklable function that serves requests until SIGTERM.
    """

    def __init__(self, path: str | PathLike[str], worker_count: int, run_worker: RunWorker) -> None:
        self._watcher = ModelWatcher(path, _create_snapshot)
        release_memory()
        self._worker_count, self._run_worker = worker_count, run_worker
        self._metrics_buffer = _context.RawArray("d", worker_count * VALUES_PER_WORKER)
        self._workers: list[_WorkerHandle] = []
        self._is_stopping = False

    def run(self, schedule: RefreshSchedule | None, on_started: Callable[[], None]) -> None:
        """Block until SIGTERM or SIGINT, and then stop the workers.

        Raises:
            CuveeError: A worker failed before all were serving and `on_started` was called.
        """
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._request_stop)
        try:
            self._workers.extend(map(self._start_worker, range(self._worker_count)))
            self._wait_until_started()
            on_started()
            with self._watcher.watch_in_background(schedule):
                while not self._is_stopping:
                    self._restart_dead_workers()
                    self._poll_workers()
        finally:
            _stop_processes([worker.process for worker in self._workers])

    def _request_stop(self, *_: object) -> None:
        self._is_stopping = True

    def _start_worker(self, index: int) -> _WorkerHandle:
        connection, worker_connection = _context.Pipe()
        arguments = self._run_worker, worker_connection, self._metrics_buffer, index
        process = _context.Process(target=_run_worker_process, args=arguments)
        process.start()
        worker_connection.close()
        return _WorkerHandle(process, connection, time.monotonic())

    def _wait_until_started(self) -> None:
        while not self._is_stopping and not all(worker.has_started for worker in self._workers):
            self._poll_workers()
            if failures := [worker.failure for worker in self._workers if worker.failure]:
                raise CuveeError(failures[0])

    def _restart_dead_workers(self) -> None:
        for index, worker in enumerate(self._workers):
            is_due = time.monotonic() > worker.start_time + _RESTART_INTERVAL_SECONDS
            if worker.failure and is_due and not worker.process.is_alive():
                _logger.error("Restarting worker %d: %s", index, worker.failure)
                self._workers[index] = self._start_worker(index)

    def _poll_workers(self) -> None:
        for worker in self._workers:
            worker.exchange_messages(self._watcher.current)
        time.sleep(_POLL_INTERVAL_SECONDS)


@dataclass
class _WorkerHandle:
    """A worker acknowledges each model with None, or sends the message of its fatal error."""

    process: BaseProcess
    connection: Connection
    start_time: float
    sent: Loaded[_Snapshot] | None = None
    is_loading: bool = False
    has_started: bool = False
    failure: str | None = None

    def exchange_messages(self, current: Loaded[_Snapshot]) -> None:
        """Send `current` if it is new and the worker has acknowledged the previous one."""
        try:
            if self.connection.poll():
                self.failure = self.connection.recv()
                self.is_loading, self.has_started = False, True
            if current is not self.sent and not self.is_loading:
                self.connection.send((current.value.layout, replace(current, value=None)))  # type: ignore[arg-type]
                _send_descriptor(self.connection, current.value.file.fileno())
                self.sent, self.is_loading = current, True
        except OSError, EOFError:
            self.failure = self.failure or "the worker process exited"


class _SupervisedSource:
    """A worker's `ModelSource`, which receives its models from the supervisor."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.current = self._receive_model(None)

    @contextmanager
    def watch_in_background(self, schedule: RefreshSchedule | None) -> Iterator[None]:
        """The supervisor follows `schedule`, once for all workers."""
        threading.Thread(target=self._receive_models, name="cuvee-receiver", daemon=True).start()
        yield

    def _receive_models(self) -> None:
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    self._connection.send(None)
                    self.current = self._receive_model(self.current)
                    release_memory()
        finally:  # Without its supervisor, a worker would serve an outdated model forever.
            os.kill(os.getpid(), signal.SIGTERM)

    def _receive_model(self, current: Loaded[Recommender] | None) -> Loaded[Recommender]:
        (layout, received), descriptor = (
            self._connection.recv(),
            _receive_descriptor(self._connection),
        )
        try:
            if current is not None and current.version == received.version:
                return replace(received, value=current.value)
            return replace(received, value=warm_up(map_snapshot(descriptor, layout)))
        finally:
            os.close(descriptor)


def _run_worker_process(
    run_worker: RunWorker, connection: Connection, metrics_buffer: Any, index: int
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches the whole process group.
    try:
        run_worker(_SupervisedSource(connection), Metrics(metrics_buffer, index))
    except CuveeError as error:
        connection.send(str(error))


def _send_descriptor(connection: Connection, descriptor: int) -> None:
    # multiprocessing's `send_handle` waits for the receiver, which may be starting or stuck.
    with socket.socket(fileno=os.dup(connection.fileno())) as channel:
        socket.send_fds(channel, [b"\0"], [descriptor])


def _receive_descriptor(connection: Connection) -> int:
    with socket.socket(fileno=os.dup(connection.fileno())) as channel:
        descriptors = socket.recv_fds(channel, 1, 1)[1]
    if not descriptors:
        raise EOFError
    return descriptors[0]


def _stop_processes(processes: list[BaseProcess]) -> None:
    deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
    for process in processes:
        process.terminate()
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()
