"""The dispatcher for `compute.jobs`: each worker runs one job at a time, on all its threads."""

import queue
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from cuvee import progress
from cuvee.cluster.connection import Cluster, Future
from cuvee.cluster.serialization import collect_references, deserialize, serialize
from cuvee.cluster.worker import TaskListener
from cuvee.compute.jobs import use_dispatcher
from cuvee.errors import CuveeError
from cuvee.stored import Stored


def dispatch_to_cluster(cluster: Cluster) -> AbstractContextManager[None]:
    """Return a context in which `run_jobs` sends its jobs to `cluster`."""
    return use_dispatcher(partial(_dispatch_jobs, cluster))


def _dispatch_jobs(
    cluster: Cluster,
    job: Callable[..., Any],
    arguments: list[tuple[Any, ...]],
    done: Callable[[], None],
) -> list[Any]:
    """Run `job` on the workers for each tuple in `arguments`, and return the results in order."""
    results: list[Any] = [None] * len(arguments)
    pending = deque(enumerate(arguments))
    running: dict[Future, tuple[str, int, list[Any]]] = {}
    completed: queue.SimpleQueue[Future] = queue.SimpleQueue()
    digest_cache: dict[int, Any] = {}
    try:
        while pending or running:
            busy = {address for address, _, _ in running.values()}
            idle = [address for address in cluster.wait_for_workers() if address not in busy]
            for address in idle[: len(pending)]:
                job_index, job_arguments = pending.popleft()
                references = collect_references(job_arguments, (Stored,))
                future = cluster.submit(
                    _run_job,
                    job,
                    job_arguments,
                    references,
                    preferred_worker=address,
                    digest_cache=digest_cache,
                )
                running[future] = address, job_index, references
                future.add_done_callback(completed.put)
            if (future := cluster.poll_completed(completed)) is None:
                continue
            _, job_index, references = running.pop(future)
            results[job_index], job_error, messages = deserialize(
                cluster.get_result(future), references
            )
            for message in messages:
                progress.log_message(message)
            if job_error is not None:
                raise job_error
            done()
    finally:
        cluster.cancel(running)
    return results


def _run_job(job: Callable[..., Any], arguments: tuple[Any, ...], references: list[Any]) -> bytes:
    """Run `job`, and serialize its result, its error and its log messages.

    Objects in `references`, which the arguments contain, return as indices into the client's own
    list. Histories are thus not sent back, and a model file stores them once, as after a local fit.
    """
    listener, result, job_error = TaskListener(), None, None
    try:
        with progress.use_listener(listener):
            result = job(*arguments)
    except CuveeError as error:
        job_error = error  # Raising it here would fill the worker's log.
    index_by_id = {id(obj): index for index, obj in enumerate(references)}
    return serialize((result, job_error, listener.messages), lambda obj: index_by_id.get(id(obj)))
