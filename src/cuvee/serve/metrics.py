"""Prometheus metrics, in memory that all workers share, and the middleware that records them."""

import logging
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_MAX_ROUTE_COUNT = 32
_STATUSES = (200, 204, 307, 400, 401, 403, 404, 405, 409, 413, 422, 503, 500)
_STATUS_INDICES = {status: index for index, status in enumerate(_STATUSES)}
_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, np.inf)
_ROUTE_WIDTH = len(_STATUSES) + len(_BUCKET_SECONDS) + 1
"""For each route: a count for each status, a count for each bucket, and the sum of durations."""

_access_logger = logging.getLogger("cuvee.serve.access")


class Series(IntEnum):
    """The counters, which are summed over workers, and the gauges, which are labelled by worker."""

    EVENTS_TOTAL = 0
    DUPLICATE_EVENTS_TOTAL = 1
    CACHE_HITS_TOTAL = 2
    CACHE_MISSES_TOTAL = 3
    MODEL_VERSION = 4
    STALE = 5
    EVENT_STORE_UP = 6
    LIVE_EVENTS = 7
    QUEUED_REQUESTS = 8


_DESCRIPTIONS = {
    Series.EVENTS_TOTAL: "Events that were committed to the event store.",
    Series.DUPLICATE_EVENTS_TOTAL: "Events that were skipped as retries.",
    Series.CACHE_HITS_TOTAL: "Top-K queries that were answered from the cache.",
    Series.CACHE_MISSES_TOTAL: "Top-K queries that were scored.",
    Series.MODEL_VERSION: "The version of the served model; each load or refresh increments it.",
    Series.STALE: "1 if a changed model file or rules file could not be applied.",
    Series.EVENT_STORE_UP: "0 if the last read or write of the event store failed.",
    Series.LIVE_EVENTS: "Events that are applied on top of the model.",
    Series.QUEUED_REQUESTS: "Requests that are waiting or running.",
}

VALUES_PER_WORKER = len(Series) + _MAX_ROUTE_COUNT * _ROUTE_WIDTH


class Metrics:
    """One worker's view of a table with a row of `VALUES_PER_WORKER` doubles for each worker.

    Only that worker's event loop writes to a row, so no lock is needed.

    Args:
        buffer: The table's memory. By default, a private one for a single worker.
        worker_index: The row that this worker writes.
    """

    def __init__(self, buffer: Any = None, worker_index: int = 0) -> None:
        table = np.zeros(VALUES_PER_WORKER) if buffer is None else np.frombuffer(buffer)
        self._table = table.reshape(-1, VALUES_PER_WORKER)
        self.values: Any = self._table[worker_index].data
        """This worker's row, to be indexed by `Series`."""
        self._route_indices = {"other": 0}

    def register_routes(self, paths: Sequence[str]) -> None:
        """Set the values of the `route` label. All workers must pass the same `paths`."""
        labels = ["other", *sorted(set(paths))][:_MAX_ROUTE_COUNT]
        self._route_indices = {path: index for index, path in enumerate(labels)}

    def record_request(self, route: str, status: int, seconds: float) -> None:
        start = len(Series) + self._route_indices.get(route, 0) * _ROUTE_WIDTH
        self.values[start + _STATUS_INDICES.get(status, len(_STATUSES) - 1)] += 1
        self.values[start + len(_STATUSES) + bisect_left(_BUCKET_SECONDS, seconds)] += 1
        self.values[start + _ROUTE_WIDTH - 1] += seconds

    def render_text(self) -> bytes:
        """Return the metrics of all workers in Prometheus's text format."""
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        """Implement prometheus_client's collector protocol."""
        totals = self._table.sum(axis=0)
        yield from self._collect_requests(totals[len(Series) :].reshape(-1, _ROUTE_WIDTH))
        for series, description in _DESCRIPTIONS.items():
            name = f"cuvee_{series.name.lower()}"
            if name.endswith("_total"):
                yield CounterMetricFamily(name, description, totals[series])
                continue
            gauge = GaugeMetricFamily(name, description, labels=["worker"])
            for worker_index, value in enumerate(self._table[:, series]):
                gauge.add_metric([str(worker_index)], value)
            yield gauge

    def _collect_requests(self, rows: np.ndarray) -> list[Metric]:
        requests = CounterMetricFamily(
            "cuvee_requests_total", "HTTP requests.", labels=["route", "status"]
        )
        durations = HistogramMetricFamily(
            "cuvee_request_duration_seconds", "Time to respond.", labels=["route"]
        )
        bounds = [*map(str, _BUCKET_SECONDS[:-1]), "+Inf"]
        for route, row in zip(self._route_indices, rows, strict=False):
            for status, count in zip(_STATUSES, row, strict=False):
                if count:
                    requests.add_metric([route, str(status)], count)
            if row.any():
                counts = np.cumsum(row[len(_STATUSES) : -1])
                durations.add_metric([route], list(zip(bounds, counts, strict=True)), row[-1])
        return [requests, durations]


class MetricsMiddleware:
    """Counts and logs each request by its route's template, which holds no id and no key."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        status, start = 500, time.perf_counter()

        async def send_message(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_message)
        finally:
            seconds = time.perf_counter() - start
            route = getattr(scope.get("route"), "path_format", "other")
            self._metrics.record_request(route, status, seconds)
            if _access_logger.isEnabledFor(logging.DEBUG):
                fields = {"method": scope["method"], "route": route, "status": status}
                fields["duration_ms"] = round(1000 * seconds, 2)
                _access_logger.info("request", extra={"fields": fields})
