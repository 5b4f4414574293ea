"""A log message that explains why a first run is slow."""

from typing import Any

from numba.core import event

from cuvee import progress


class CompilingNotice(event.Listener):
    """Tells the listener, once, that a kernel was not in the cache."""

    def __init__(self, listener: progress.Listener) -> None:
        self._listener: progress.Listener | None = listener

    def on_start(self, compile_event: Any) -> None:
        if self._listener and compile_event.data["dispatcher"].py_func.__module__.startswith(
            "cuvee"
        ):
            listener, self._listener = self._listener, None
            listener.log_message(
                "Compiling kernels, which later runs reuse if there is a cache directory."
            )

    def on_end(self, compile_event: Any) -> None:
        pass
