"""The ASGI application: its middleware, its OpenAPI description and its lifespan."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.types import ASGIApp

from cuvee import __version__
from cuvee.compute.threads import get_thread_count, limit_threads
from cuvee.serve import routes
from cuvee.serve.metrics import Metrics, MetricsMiddleware
from cuvee.serve.options import AppOptions
from cuvee.serve.preview import add_preview_routes
from cuvee.serve.routing import StrictRoute
from cuvee.serve.schemas import MAX_BODY_BYTES, ErrorResponse
from cuvee.serve.service import Service
from cuvee.serve.watcher import ModelSource

_ERROR_DESCRIPTIONS = {
    401: "The API key is missing or unknown.",
    403: "The API key lacks the permission.",
    409: "The server has no event store.",
    422: "The request is invalid.",
    503: "The queue is full, or the event store is unavailable. Retry later.",
}
_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
}


def create_app(watcher: ModelSource, threads: int | None = None, **options: Any) -> FastAPI:
    """Return an ASGI application that serves the model of `watcher`.

    It follows the model file and the rules file only while its lifespan runs.

    Args:
        watcher: `Watcher(path)`.
        threads: The most queries, or batches of queries, that are computed at once. By default,
            one for each core.
        options: `event_store`, `rules`, `keys`, `allowed_hosts`, `max_queue`, `cache_mb` and
            `refresh_interval`, as in `AppOptions`.

    Raises:
        CuveeError: An option or the rules file is invalid, or the event store is unavailable.
    """
    return Application(watcher, threads, AppOptions(**options), Metrics())


class Application(FastAPI):
    """The application of one worker."""

    def __init__(
        self, source: ModelSource, threads: int | None, options: AppOptions, metrics: Metrics
    ) -> None:
        with limit_threads(threads):
            service = Service(source, get_thread_count(), options, metrics)

        @asynccontextmanager
        async def run_lifespan(_: FastAPI) -> AsyncIterator[None]:
            async with service.run_in_background():
                yield

        super().__init__(
            title="Cuvee",
            version=__version__,
            lifespan=run_lifespan,
            redoc_url=None,
            max_body_size=MAX_BODY_BYTES,
            telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
            responses={
                status: {"model": ErrorResponse, "description": description}
                for status, description in _ERROR_DESCRIPTIONS.items()
            },
        )
        self.state.keys, self._metrics = options.keys, metrics
        default_route_class, self.router.route_class = self.router.route_class, StrictRoute
        routes.add_read_routes(self, service)
        routes.add_write_routes(self, service)
        routes.add_operations_routes(self, service)
        add_preview_routes(self, service)
        self.router.route_class = default_route_class  # For the routes that a caller adds.
        metrics.register_routes([getattr(route, "path_format", "") for route in self.routes])
        if options.allowed_hosts:
            self.add_middleware(
                TrustedHostMiddleware, allowed_hosts=options.allowed_hosts, www_redirect=False
            )

    def build_middleware_stack(self) -> ASGIApp:
        # Outermost, so that it also counts the errors of FastAPI's own middleware.
        return MetricsMiddleware(super().build_middleware_stack(), self._metrics)

    def openapi(self) -> dict[str, Any]:
        description = super().openapi()
        description["components"]["securitySchemes"] = _SECURITY_SCHEMES
        for operations in description["paths"].values():
            for operation in operations.values():
                if self.state.keys and {"read", "write"}.intersection(operation.get("tags", ())):
                    operation["security"] = [{name: []} for name in _SECURITY_SCHEMES]
        return description
