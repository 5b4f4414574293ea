"""Progress events and log messages. The library emits them, and a listener displays them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class Listener:
    """The default listener, which ignores all events. Subclasses must be thread-safe."""

    def start_task(self, title: str, steps: int | None) -> object:
        """Return a handle for a new task. `steps` is its step count, or None if unknown."""
        return None

    def advance_task(self, handle: object, steps: int) -> None:
        """Record that the task completed `steps` more steps."""

    def finish_task(self, handle: object) -> None:
        """Record that the task ended, with or without an error."""

    def log_message(self, message: str) -> None:
        """Display `message` immediately."""


_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def use_listener(listener: Listener) -> Iterator[None]:
    """Send the events emitted inside the `with` block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def track_task(title: str, steps: int | None = None) -> Iterator[Callable[..., None]]:
    """Start a task, and yield a callback that advances it by a step count (default: 1)."""
    listener = _listener.get() or Listener()
    handle = listener.start_task(title, steps)
    try:
        yield lambda step_count=1: listener.advance_task(handle, step_count)
    finally:
        listener.finish_task(handle)


def log_message(message: str) -> None:
    """Send `message` to the current listener."""
    (_listener.get() or Listener()).log_message(message)
