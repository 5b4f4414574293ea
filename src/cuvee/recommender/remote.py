"""The `client` argument of the public calls. Dask is imported only if it is not None."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

lazy from cuvee.cluster.connection import connect_cluster
lazy from cuvee.cluster.dispatch import dispatch_to_cluster


@contextmanager
def on_cluster(client: Any) -> Iterator[None]:
    """Run the jobs started inside the `with` block on a Dask cluster.

    Args:
        client: A Dask client, a scheduler's address, or None to keep the current executor.

    Raises:
        CuveeError: The cluster is unreachable, or runs another version of Cuvee.
    """
    with _open_dispatcher(client) as dispatch_jobs, dispatch_jobs():
        yield


def iter_on_cluster[Chunk](client: Any, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Yield `chunks`, each computed under `on_cluster`. The consumer's own jobs stay local."""
    with _open_dispatcher(client) as dispatch_jobs:
        while True:
            with dispatch_jobs():
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk


@contextmanager
def _open_dispatcher(client: Any) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    if client is None:
        yield nullcontext
        return
    with connect_cluster(client) as cluster:
        yield partial(dispatch_to_cluster, cluster)
