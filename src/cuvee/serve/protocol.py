"""The limits on a connection that uvicorn lacks: deadlines for clients, and a header size."""

import asyncio
import math
import time

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_HEAD_BYTES = 1 << 16
_CHECK_INTERVAL_SECONDS = 0.5


class DeadlineProtocol(HttpToolsProtocol):
    """Aborts a connection whose client takes too long to send a request or to read a response.

    Whenever the server waits for the client, the limit is uvicorn's `timeout_keep_alive`. It
    applies to a whole request, so sending one byte at a time does not extend it.
    """

    _client_deadline = math.inf
    _unparsed_bytes = 0
    """Received since the last complete head or body chunk: the parser buffers them."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_deadline()
        self._check_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._unparsed_bytes += len(data)
        super().data_received(data)
        if self._unparsed_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The URL and headers exceed {_MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._start_deadline()

    def on_headers_complete(self) -> None:
        self._unparsed_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if not self.cycle.response_complete and not self.flow.write_paused:
            self._client_deadline = math.inf

    def on_response_complete(self) -> None:
        self._start_deadline()
        super().on_response_complete()

    def _start_deadline(self) -> None:
        self._client_deadline = time.monotonic() + self.timeout_keep_alive

    def _check_deadline(self) -> None:
        """One periodic timer is cheaper than a timer for each request."""
        self._deadline_timer = self.loop.call_later(_CHECK_INTERVAL_SECONDS, self._check_deadline)
        if time.monotonic() > self._client_deadline:
            self.transport.abort()
