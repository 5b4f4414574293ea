"""Shares a fixed number of running threads among nested groups of tasks.

A thread that submits a group works on it too, so a group never waits for a free thread. Idle
threads join the oldest group that has tasks left. Coarse tasks thus run side by side, with their
serial parts overlapping, and the last of them get the other threads for their own subtasks.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import cache, cached_property

from cuvee.compute.memory import get_available_memory

_BUDGET_BYTES_PER_THREAD = 1 << 29
_MAX_POOL_THREADS = 4096
"""More than ever run, since a thread that waits for its subtasks lends its turn to another."""

_current_group: ContextVar[TaskGroup | None] = ContextVar("task_group", default=None)


class _TaskCancelled(BaseException):
    """Unwinds a task after a sibling task failed or the caller was interrupted."""


class TaskGroup:
    """The calls `run_task(0)` to `run_task(task_count - 1)`, which may run in any order."""

    def __init__(self, run_task: Callable[[int], None], task_count: int, task_bytes: float) -> None:
        self.run_task, self.task_count, self.task_bytes = run_task, task_count, task_bytes
        self.parent = _current_group.get()
        self.context = copy_context()
        self.errors: list[BaseException] = []
        self.started_count = self.worker_count = 0
        self.finished = threading.Lock()
        self.finished.acquire()

    def run(self, thread_count: int) -> None:
        """Run all tasks, on the threads of the enclosing group if it has the same limit.

        The first exception cancels this group and those inside it, and is re-raised.
        """
        if self.parent is not None and self.parent.scheduler.thread_count == thread_count:
            self.scheduler: _Scheduler = self.parent.scheduler
        else:
            self.scheduler = _Scheduler(thread_count)
        try:
            self.scheduler.run_group(self)
        except BaseException as error:  # Ctrl-C, outside a task.
            self.errors.append(error)
        if self.errors:
            raise self.errors[0]


class _Scheduler:
    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self._lock = threading.Lock()
        self._idle_count = thread_count - 1
        self._reserved_bytes = 0.0
        """For the workers of each group but one."""
        self._open_groups: list[TaskGroup] = []
        """Those with tasks that have not started, oldest first."""

    def run_group(self, group: TaskGroup) -> None:
        with self._lock:
            self._open_groups.append(group)
            task_index = self._add_worker(group)
            self._start_idle_threads()
        group.context.copy().run(self._work, group, task_index)
        group.finished.acquire()

    def _work(self, group: TaskGroup, task_index: int | None) -> None:
        _current_group.set(group)
        while task_index is not None:
            try:
                raise_if_cancelled()
                group.run_task(task_index)
            except BaseException as error:
                group.errors.append(error)
            with self._lock:
                task_index = self._claim_task(group)
                if task_index is None:
                    self._remove_worker(group)

    def _claim_task(self, group: TaskGroup) -> int | None:
        if group.started_count == group.task_count:
            return None
        task_index = group.started_count
        # After an error, one last task is claimed, which is cancelled at once.
        group.started_count = group.task_count if group.errors else task_index + 1
        if group.started_count == group.task_count:
            self._open_groups.remove(group)
        return task_index

    def _add_worker(self, group: TaskGroup) -> int | None:
        self._reserved_bytes += group.task_bytes if group.worker_count else 0
        group.worker_count += 1
        return self._claim_task(group)

    def _remove_worker(self, group: TaskGroup) -> None:
        group.worker_count -= 1
        if group.worker_count:
            self._reserved_bytes -= group.task_bytes
            self._idle_count += 1
            self._start_idle_threads()
        else:
            group.finished.release()  # The submitting thread takes over this one's turn.

    def _start_idle_threads(self) -> None:
        while self._idle_count and (group := next(filter(self._fits, self._open_groups), None)):
            self._idle_count -= 1
            task_index = self._add_worker(group)
            _get_pool(os.getpid()).submit(group.context.copy().run, self._work, group, task_index)

    def _fits(self, group: TaskGroup) -> bool:
        return not group.task_bytes or self._reserved_bytes + group.task_bytes <= self._budget

    @cached_property
    def _budget(self) -> float:
        return min(_BUDGET_BYTES_PER_THREAD * self.thread_count, get_available_memory() / 2)


def raise_if_cancelled() -> None:
    """Abort a long task if a sibling task failed or the caller was interrupted."""
    group = _current_group.get()
    while group is not None:
        if group.errors:
            raise _TaskCancelled
        group = group.parent


@cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of `process_id`; threads do not survive a fork."""
    return ThreadPoolExecutor(_MAX_POOL_THREADS, thread_name_prefix=f"cuvee-{process_id}")
