"""Rejecting valid requests that the server cannot take, such as those beyond a full queue."""

from collections.abc import Iterator
from contextlib import contextmanager

from cuvee.errors import CuveeError


class UnavailableError(CuveeError):
    """The request may succeed later. It becomes HTTP 503."""


class ReadOnlyError(CuveeError):
    """A write to a server that has no event store. It becomes HTTP 409."""


class RequestQueue:
    """Counts the requests that are waiting or running, and rejects those beyond `capacity`."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size = capacity, 0

    @property
    def is_full(self) -> bool:
        return self.size >= self.capacity

    @contextmanager
    def admit_request(self, weight: int = 1) -> Iterator[None]:
        """Count the block as `weight` requests, or raise `UnavailableError`."""
        if self.is_full:
            raise UnavailableError(f"the request queue is full ({self.capacity}); retry later")
        self.size += weight
        try:
            yield
        finally:
            self.size -= weight
