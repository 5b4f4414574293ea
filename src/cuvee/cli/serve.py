"""`cuvee serve`"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from cuvee.cli.display import limit_polars
from cuvee.cli.options import Flag
lazy from cuvee.serve import ApiKeys
lazy from cuvee.serve import serve as run_server


def serve(
    model: Path,
    /,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    event_store: Annotated[str | None, Parameter(env_var="CUVEE_EVENT_STORE")] = None,
    refresh_interval: float = 60,
    rules: Path | None = None,
    workers: int = 1,
    threads: int | None = None,
    keys_file: Path | None = None,
    allowed_host: list[str] | None = None,
    max_queue: int = 1024,
    client_timeout: float = 10,
    cache_mb: int = 64,
    access_log: Flag = False,
) -> None:
    """Serve recommendations over HTTP, learn from live events, and reload a replaced model.

    Args:
        model: A model file.
        host: The address to listen on. Any but a loopback address requires an API key.
        port: The port; 0 selects a free one.
        event_store: A SQLite file or a PostgreSQL URL, for events, erasures, stock and rules.
        refresh_interval: The least seconds between in-memory updates of the model from the event
            store, which bring in trends and new items; 0 disables them.
        rules: A TOML file of business rules, which is reloaded when it changes.
        workers: The number of processes. They share the model's memory.
        threads: The most concurrent computations in each worker; by default, its share of cores.
        keys_file: A TOML file of API keys, in addition to CUVEE_READ_KEYS and CUVEE_WRITE_KEYS.
        allowed_host: A name to accept in the Host header, such as a proxy's. It may be repeated,
            and requires an API key.
        max_queue: The most requests that wait or run in each worker; further ones get status 503.
        client_timeout: The seconds that a client has to send a request or to read a response.
        cache_mb: The size of each worker's cache of top-K responses; 0 disables it.
        access_log: Log each request's route, status and duration.
    """
    limit_polars(threads)
    run_server(
        model,
        host,
        port,
        workers=workers,
        threads=threads,
        client_timeout=client_timeout,
        access_log=access_log,
        event_store=event_store,
        refresh_interval=refresh_interval,
        rules=rules,
        keys=ApiKeys.from_environment(keys_file),
        allowed_hosts=tuple(allowed_host or ()),
        max_queue=max_queue,
        cache_mb=cache_mb,
    )
