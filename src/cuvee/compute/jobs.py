"""Coarse-grained independent jobs (base models, folds, bags), run locally or on a cluster."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from cuvee.compute.threads import parallel_map

type Dispatcher = Callable[
    [Callable[..., Any], list[tuple[Any, ...]], Callable[[], None]], list[Any]
]
"""Runs jobs remotely. It receives the `job`, `arguments` and `on_complete` of `run_jobs`."""

_JOB_BASE_BYTES, _JOB_BYTES_PER_ROW = 1 << 27, 128

_dispatcher: ContextVar[Dispatcher | None] = ContextVar("dispatcher", default=None)


@contextmanager
def use_dispatcher(dispatcher: Dispatcher | None) -> Iterator[None]:
    """Route `run_jobs` to `dispatcher` within the context; None runs jobs in this process."""
    token = _dispatcher.set(dispatcher)
    try:
        yield
    finally:
        _dispatcher.reset(token)


def run_jobs[Result](
    job: Callable[..., Result],
    arguments: Iterable[tuple[Any, ...]],
    *,
    job_bytes: float = 0,
    on_complete: Callable[[], None] = lambda: None,
) -> list[Result]:
    """Call `job` once for each tuple in `arguments`, and return the results in the same order.

    Args:
        job: A picklable function that does not mutate its arguments.
        arguments: The positional arguments of each call.
        job_bytes: The working memory of one job, which limits how many run at once locally.
        on_complete: Called after each job completes.
    """
    if dispatcher := _dispatcher.get():
        return dispatcher(job, list(arguments), on_complete)

    def run_job(job_arguments: tuple[Any, ...]) -> Result:
        result = job(*job_arguments)
        on_complete()
        return result

    return parallel_map(run_job, arguments, job_bytes)


def map_side_by_side[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], job_bytes: float
) -> list[Result]:
    """Apply `function`, which calls `run_jobs` itself, to each of `tasks` in this process.

    The calls run one after the other if `job_bytes` exceeds the memory budget, or on a cluster,
    where the jobs of each occupy all workers.
    """
    return parallel_map(function, tasks, math.inf if _dispatcher.get() else job_bytes)


def run_side_by_side[First, Second](
    first: Callable[[], First], second: Callable[[], Second], job_bytes: float
) -> tuple[First, Second]:
    """Call two independent functions as `map_side_by_side` does, and return their results."""
    functions: list[Callable[[], Any]] = [first, second]
    first_result, second_result = map_side_by_side(operator.call, functions, job_bytes)
    return first_result, second_result


def estimate_job_bytes(row_count: int) -> float:
    """Return a bound for the working memory of a typical model that trains on so many rows."""
    return _JOB_BASE_BYTES + _JOB_BYTES_PER_ROW * row_count
