"""Parallel loops, and one thread limit shared by kernels and BLAS.

Tasks are split by the data, never by the thread count, so results do not depend on that count.
"""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.linalg  # noqa: F401  (its BLAS must be loaded before it can be limited)
from threadpoolctl import ThreadpoolController

from cuvee.arrays import Longs
from cuvee.compute.cgroups import read_cpu_limit
from cuvee.compute.scheduler import TaskGroup
from cuvee.compute.scheduler import raise_if_cancelled as raise_if_cancelled
from cuvee.errors import CuveeError

MAX_THREADS = 256

_thread_limit: ContextVar[int | None] = ContextVar("threads", default=None)


class _SerialBlas:
    """A reference-counted context manager that limits BLAS to one thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._caller_count = 0
        self._limit: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if self._caller_count == 0:
                controller = _get_blas_controller(len(sys.modules))
                self._limit = controller.limit(limits=1, user_api="blas")
            self._caller_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._caller_count -= 1
            if self._caller_count == 0:
                self._limit.restore_original_limits()


_serial_blas = _SerialBlas()


@contextmanager
def limit_threads(threads: int | None = None) -> Iterator[None]:
    """Limit `parallel_map` to `threads` threads, and BLAS to one, within the context.

    None keeps the current limit.

    Raises:
        CuveeError: `threads` is outside [1, MAX_THREADS].
    """
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise CuveeError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
    token = _thread_limit.set(threads or _thread_limit.get())
    try:
        with _serial_blas:
            yield
    finally:
        _thread_limit.reset(token)


def get_thread_count() -> int:
    """Return the current thread limit: by default, the cores that this process may use."""
    return _thread_limit.get() or _count_usable_cores()


def parallel_map[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], task_bytes: float = 0
) -> list[Result]:
    """Apply `function` to each of `tasks` in parallel, and return the results in order.

    Nested calls share the threads. The first exception cancels the remaining tasks and is
    re-raised. Cancellation, Ctrl-C included, takes effect between tasks, so a task of more than a
    second calls `raise_if_cancelled`.

    Args:
        task_bytes: The working memory of one task. All but one of the running tasks must fit in
            512 MiB for each thread, and in half of the free memory.
    """
    queue, thread_count = list(tasks), get_thread_count()
    results: list[Any] = [None] * len(queue)

    def run_task(index: int) -> None:
        results[index] = function(queue[index])

    if min(thread_count, len(queue)) > 1:
        TaskGroup(run_task, len(queue), task_bytes).run(thread_count)
        return results
    for index in range(len(queue)):
        raise_if_cancelled()
        run_task(index)
    return results


def spans(count: int, size: int = 1 << 16) -> list[tuple[int, int]]:
    """Split range(count) into consecutive (start, stop) ranges of at most `size` elements."""
    return [(start, min(start + size, count)) for start in range(0, count, size)]


def split_rows_by_nnz(offsets: Longs, size: int = 1 << 15) -> list[tuple[int, int]]:
    """Split the rows of a CSR matrix into (start, stop) ranges of about `size` entries each."""
    cumulative_cost = offsets + np.arange(len(offsets))  # An empty row has a cost too.
    boundaries = np.searchsorted(cumulative_cost, np.arange(0, cumulative_cost[-1], size))
    return list(pairwise(np.unique(np.append(boundaries, len(offsets) - 1)).tolist()))


def over[Result](
    pieces: Iterable[tuple[int, int]], function: Callable[..., Result], *arguments: Any
) -> list[Result]:
    """Call `function(start, stop, *arguments)` for each range, in parallel.

    Args:
        pieces: (start, stop) ranges, such as those of `spans`.
        function: Usually a `kernel`, which releases the GIL. Concurrent calls must not write to
            the same elements.
        arguments: Passed to every call.

    Returns:
        The result of each call, in the order of `pieces`.
    """
    return parallel_map(lambda span: function(*span, *arguments), pieces)


@lru_cache(maxsize=1)
def _get_blas_controller(module_count: int) -> ThreadpoolController:
    """Scan the libraries again after any import, since Faiss, for one, brings a BLAS of its own."""
    return ThreadpoolController()


@cache
def _count_usable_cores() -> int:
    return math.ceil(min(os.process_cpu_count() or 1, read_cpu_limit(), MAX_THREADS))
