"""Running the application on uvicorn, in this process or in several workers."""

import gc
import ipaddress
import logging
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import uvicorn

from cuvee.compute.threads import get_thread_count, limit_threads
from cuvee.errors import CuveeError
from cuvee.serve.app import Application
from cuvee.serve.logs import configure_logging
from cuvee.serve.metrics import Metrics
from cuvee.serve.options import AppOptions
from cuvee.serve.protocol import DeadlineProtocol
from cuvee.serve.watcher import ModelSource, Watcher, release_memory
from cuvee.serve.workers import Supervisor

_MAX_WORKERS = 256
_BACKLOG = 2048
_GRACEFUL_SHUTDOWN_SECONDS = 5
_LOCAL_NAMES = {"localhost", "127.0.0.1", "[::1]"}
_KEY_REQUIREMENT = (
    "requires an API key, because /explain shows users' histories: "
    "set CUVEE_READ_KEYS or give --keys-file"
)

_logger = logging.getLogger(__name__)


def serve(
    model: str | PathLike[str],
    host: str = "127.0.0.1",
    port: int = 8000,
    *,
    workers: int = 1,
    threads: int | None = None,
    client_timeout: float = 10,
    access_log: bool = False,
    **options: Any,
) -> None:
    """Serve a model file until SIGTERM or SIGINT.

    Args:
        model: The path of the model file, which is reloaded when it changes.
        host: The address to listen on. Any but a loopback address requires an API key, and so
            does any of `allowed_hosts` but a local name.
        port: The port; 0 selects a free one.
        workers: The number of processes. They share the model's arrays.
        threads: The most concurrent computations in each worker. By default, its share of cores.
        client_timeout: The seconds that a client has to send a request or to read a response.
        access_log: Log each request's route, status and duration.
        options: The fields of `AppOptions`.

    Raises:
        CuveeError: The server cannot start.
    """
    app_options = AppOptions(**options)
    if not 1 <= workers <= _MAX_WORKERS:
        raise CuveeError(f"workers must be from 1 to {_MAX_WORKERS}; got {workers}")
    if workers > 1 and sys.platform == "win32":
        raise CuveeError("workers above 1 require a Unix system")
    if not client_timeout > 0:
        raise CuveeError(f"client_timeout must be above 0; got {client_timeout}")
    if not app_options.keys and (names := set(app_options.allowed_hosts) - _LOCAL_NAMES):
        raise CuveeError(f"serving as {min(names)} {_KEY_REQUIREMENT}")
    with limit_threads(threads):
        thread_count = threads or max(get_thread_count() // workers, 1)

    with _open_listener(host, port, has_keys=bool(app_options.keys)) as listener:
        address, port = listener.getsockname()[:2]
        name = f"[{address}]" if ":" in address else address
        is_loopback = ipaddress.ip_address(address).is_loopback
        if is_loopback or app_options.allowed_hosts:
            # Otherwise a web page could read histories, by resolving its own name to loopback.
            own_names = ("localhost", name) if ":" in host else ("localhost", name, host)
            app_options = replace(app_options, allowed_hosts=app_options.allowed_hosts + own_names)
        worker = _Worker(listener, thread_count, app_options, client_timeout, access_log)
        configure_logging(access_log)

        def log_start() -> None:
            _logger.info(
                "Serving %s at http://%s:%d with its reference under /docs", model, name, port
            )

        if workers == 1:
            worker.run(Watcher(model), Metrics(), log_start)
        else:
            Supervisor(model, workers, worker.run).run(app_options.refresh_schedule, log_start)


@dataclass(frozen=True)
class _Worker:
    listener: socket.socket
    thread_count: int
    options: AppOptions
    client_timeout: float
    access_log: bool

    def run(
        self, source: ModelSource, metrics: Metrics, on_started: Callable[[], None] = lambda: None
    ) -> None:
        configure_logging(self.access_log)
        config = uvicorn.Config(
            Application(source, self.thread_count, self.options, metrics),
            http=DeadlineProtocol,
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=self.client_timeout,  # type: ignore[arg-type]
            timeout_graceful_shutdown=_GRACEFUL_SHUTDOWN_SECONDS,
        )
        # A full collection stops every request, so it must skip the libraries' objects.
        release_memory()
        gc.freeze()
        on_started()
        uvicorn.Server(config).run([self.listener])


def _open_listener(host: str, port: int, has_keys: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host or None, 0, family, flags=socket.AI_PASSIVE)[0][4][0]
        is_allowed = has_keys or ipaddress.ip_address(address).is_loopback
        listener = is_allowed and socket.create_server(
            (address, port), family=family, backlog=_BACKLOG
        )
    except (OSError, OverflowError, TypeError, UnicodeError) as error:
        raise CuveeError(f"cannot listen on {host}, port {port}: {error}") from None
    if not listener:
        raise CuveeError(f"listening on {address} {_KEY_REQUIREMENT}")
    # Connections inherit this. Without it, a response's body waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
