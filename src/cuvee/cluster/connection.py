"""Connecting to a Dask cluster, submitting tasks and gathering their results.

Every task can be recomputed from the scheduler's graph, so losing a worker loses no result.
"""

import queue
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from typing import Any

import cuvee
from cuvee import progress
from cuvee.cluster import worker
from cuvee.cluster.serialization import get_byte_size, serialize
from cuvee.errors import CuveeError

Future = Any
"""A Dask future. At any depth of a task's arguments, it is replaced by its value."""

CONNECT_TIMEOUT_SECONDS = 5.0
FIRST_WORKER_TIMEOUT_SECONDS = 10.0
REPLACEMENT_WORKER_TIMEOUT_SECONDS = 120.0
"""How long to wait for a new worker after the last one is lost."""

_MIN_SHARED_BYTES = 1 << 16
"""An array of at least this size is sent once as its own task, and referenced by the others."""


@contextmanager
def connect_cluster(client: Any) -> Iterator[Cluster]:
    """Connect to `client`, a Dask client or a scheduler address. Exiting cancels unfinished tasks.

    Raises:
        CuveeError: Dask is not installed, the scheduler is unreachable, no worker connects, or a
            node has another version of Cuvee.
    """
    try:
        import dask
        from distributed import Client
        from distributed.comm import get_address_host_port
    except ImportError:
        raise CuveeError("a cluster needs Dask: pip install 'dask[distributed]'") from None

    with ExitStack() as stack:
        if isinstance(client, str) and client:
            try:
                get_address_host_port(client)  # Fail early: such a client closes slowly.
                new_client = Client(client, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
            except (OSError, ValueError) as error:
                raise CuveeError(f"cannot reach a Dask scheduler at {client}: {error}") from None
            client = new_client
            stack.callback(new_client.close)
        elif not isinstance(client, Client):
            raise CuveeError(f"client must be a Dask client or a scheduler address, not {client!r}")
        # Shared arrays are in the graph on purpose: scattered data would be lost with its worker.
        stack.enter_context(
            dask.config.set({"distributed.admin.large-graph-warning-threshold": 1e18})
        )
        cluster = Cluster(client)
        stack.callback(cluster.cancel)
        yield cluster


class Cluster:
    """A Dask client whose scheduler and workers have this version of Cuvee."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._lock = threading.RLock()
        self._checked_workers: set[str] = set()
        self._connected_workers: set[str] = set()
        self._shared_arrays: dict[str, tuple[weakref.ref, Future]] = {}
        self._futures: weakref.WeakSet[Future] = weakref.WeakSet()
        with self._translate_errors():
            version = client.run_on_scheduler(_create_version_getter())
        worker.require_version("the scheduler", version, cuvee.__version__)
        self.wait_for_workers(FIRST_WORKER_TIMEOUT_SECONDS)

    def wait_for_workers(self, timeout_seconds: float | None = None) -> list[str]:
        """Block until at least one worker is connected, and return the sorted addresses.

        Raises:
            CuveeError: No worker connected within `timeout_seconds` (by default,
                `REPLACEMENT_WORKER_TIMEOUT_SECONDS`), or one has another version of Cuvee.
        """
        deadline = time.monotonic() + (
            REPLACEMENT_WORKER_TIMEOUT_SECONDS if timeout_seconds is None else timeout_seconds
        )
        with self._lock, self._translate_errors():
            while not (addresses := set(self._client.nthreads())):
                if time.monotonic() > deadline:
                    raise CuveeError("the cluster has no workers; start one with `dask worker`")
                time.sleep(0.1)
            for address in sorted(self._connected_workers - addresses):
                progress.log_message(f"The worker {address} was lost; its tasks are rescheduled.")
            self._connected_workers = addresses
            if unchecked := sorted(addresses - self._checked_workers):
                versions = self._client.run(
                    _create_version_getter(), workers=unchecked, on_error="ignore"
                )
                for address, version in versions.items():
                    worker.require_version(f"the worker {address}", version, cuvee.__version__)
                self._checked_workers.update(versions)
        return sorted(addresses)

    def submit(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        preferred_worker: str | None = None,
        task_count: int = 1,
        digest_cache: dict[int, Any] | None = None,
    ) -> Future:
        """Submit `function(*arguments)`, and return its future.

        Args:
            preferred_worker: The address of the worker to run on, while it is alive.
            task_count: How many tasks share that worker's threads.
            digest_cache: Pass one dict to calls between which no array is mutated, so that each
                large array is hashed only once.
        """
        from distributed import Future as DaskFuture

        references: list[Future] = []
        digests = {} if digest_cache is None else digest_cache

        def get_reference_index(obj: Any) -> int | None:
            if get_byte_size(obj) >= _MIN_SHARED_BYTES:
                if id(obj) not in digests:
                    digests[id(obj)] = obj, self._share_array(obj, preferred_worker)
                obj = digests[id(obj)][1]
            if not isinstance(obj, DaskFuture):
                return None
            references.append(obj)
            return len(references) - 1

        payload = serialize((function, arguments), get_reference_index)
        task = worker.run_task, cuvee.__version__, task_count, payload, *references
        return self._submit_task(
            getattr(function, "__name__", "pick").strip("_"), preferred_worker, *task
        )

    def gather(self, futures: Iterable[Future]) -> Iterator[Any]:
        """Yield the values of `futures` in order, fetching each one lazily."""
        for future in futures:
            completed: queue.SimpleQueue[Future] = queue.SimpleQueue()
            future.add_done_callback(completed.put)
            while future.status in ("pending", "lost"):
                self.poll_completed(completed)
            with self._translate_errors():
                task_result = future.result()
            yield task_result.value

    def get_result(self, future: Future) -> Any:
        return next(self.gather([future]))

    def poll_completed(self, completed: queue.SimpleQueue[Future]) -> Future | None:
        """Return the next completed future, or None after one second if workers remain."""
        try:
            return completed.get(timeout=1)
        except queue.Empty:
            if self._checked_workers - set(self.wait_for_workers()):
                with self._translate_errors():
                    self._client.run_on_scheduler(_reschedule_unrunnable_tasks)
            return None

    def cancel(self, futures: Iterable[Future] | None = None) -> None:
        """Cancel `futures`, or by default every future of this connection."""
        with self._lock:
            cancelled = list(self._futures if futures is None else futures)
        for future in cancelled:
            future.release()  # `Client.cancel` can break the scheduler on a chain of tasks.

    def _share_array(self, array: Any, preferred_worker: str | None) -> Future:
        """Send `array` unless the cluster has it. It stays there while this process holds it."""
        from dask.tokenize import tokenize

        digest = tokenize(array)
        with self._lock:
            self._shared_arrays = {
                key: entry for key, entry in self._shared_arrays.items() if entry[0]() is not None
            }
            if digest not in self._shared_arrays:
                future = self._submit_task(
                    "shared", preferred_worker, worker.load_shared_value, serialize(array)
                )
                self._shared_arrays[digest] = weakref.ref(array), future
            return self._shared_arrays[digest][1]

    def _submit_task(self, name: str, preferred_worker: str | None, *task: Any) -> Future:
        restrictions = (
            {}
            if preferred_worker is None
            else {"workers": [preferred_worker], "allow_other_workers": True}
        )
        with self._lock, self._translate_errors():
            future = self._client.submit(
                *task, key=f"cuvee_{name}-{uuid.uuid4().hex}", **restrictions
            )
            self._futures.add(future)
        return future

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from distributed import KilledWorker
        from distributed.comm import CommClosedError

        closed_message = "the connection to the Dask scheduler is closed"
        if self._client.status != "running":
            raise CuveeError(closed_message)
        try:
            yield
        except KilledWorker:
            raise CuveeError(
                "several workers died on the same task; they probably have too little memory"
            ) from None
        except CommClosedError:
            raise CuveeError(closed_message) from None
        except CancelledError as error:
            raise CuveeError(f"the cluster cancelled a task: {error}") from None


def _reschedule_unrunnable_tasks(dask_scheduler: Any) -> None:
    """After losing all workers, Dask does not reschedule tasks that preferred a lost one."""
    keys = [task.key for task in dask_scheduler.unrunnable if str(task.key).startswith("cuvee_")]
    dask_scheduler.transitions(dict.fromkeys(keys, "processing"), f"cuvee-{uuid.uuid4().hex}")


def _create_version_getter() -> Callable[[], str | None]:
    """Return a closure, which is pickled by value and so runs where Cuvee is not installed."""

    def get_version() -> str | None:
        try:
            import cuvee
        except ImportError:
            return None
        return cuvee.__version__

    return get_version
