"""The worker-side entry points of every task."""

from typing import Any

import cuvee
from cuvee import progress
from cuvee.cluster.serialization import TaskResult, deserialize
from cuvee.compute.jobs import use_dispatcher
from cuvee.compute.threads import MAX_THREADS, limit_threads
from cuvee.errors import CuveeError


class _TaskCancelled(Exception):
    """Aborts a task that the client has cancelled."""


class TaskListener(progress.Listener):
    """Collects a task's log messages, and aborts it at its next progress step once cancelled.

    Dask cannot stop a running thread.
    """

    def __init__(self) -> None:
        from distributed import get_worker

        worker = get_worker()
        self._task = worker.state.tasks.get(worker.get_current_task())
        self.messages: list[str] = []

    def advance_task(self, handle: object, steps: int) -> None:
        if self._task is None or self._task.state == "cancelled":
            raise _TaskCancelled

    def log_message(self, message: str) -> None:
        self.messages.append(message)


def run_task(version: str, task_count: int, payload: bytes, *references: TaskResult) -> TaskResult:
    """Run a serialized call with this worker's threads divided among `task_count` tasks."""
    from distributed import get_worker

    worker = get_worker()
    # The worker may have joined after the client last checked versions.
    require_version(f"the worker {worker.address}", cuvee.__version__, version)
    function, arguments = deserialize(payload, [reference.value for reference in references])
    threads = min(max(worker.state.nthreads // task_count, 1), MAX_THREADS)
    with limit_threads(threads), use_dispatcher(None):
        return TaskResult(function(*arguments))


def load_shared_value(payload: bytes) -> TaskResult:
    """Deserialize a value that several tasks reference."""
    return TaskResult(deserialize(payload))


def require_version(node: str, actual: Any, expected: str) -> None:
    """Raise CuveeError unless the `actual` Cuvee version of `node` is the `expected` one."""
    if actual != expected:
        installed = f"Cuvee {actual}" if actual else "no Cuvee"
        raise CuveeError(
            f"{node} has {installed}, but the client has {expected}; "
            "install the same version on all machines"
        )
