"""Worker processes that compile kernels into the disk cache.

A process compiles one function at a time, mostly with the GIL held. Once two threads need different
kernels, each therefore waits for a worker instead, which uses the core that the thread leaves idle.

A worker is a new interpreter that imports only Cuvee, so the caller's script needs no main guard.
It exits when its standard input closes: after an idle timeout, or when the caller ends. If it
fails, the cache still lacks the kernel, and the caller compiles that itself.
"""

import gc
import os
import pickle
import pkgutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from cuvee.compute.compilation.cache import ensure_writable, get_cache_directories

_MAX_WORKER_COUNT = 4
"""Each takes about 250 MB."""
_IDLE_TIMEOUT_SECONDS = 20.0


class _Worker:
    def __init__(self) -> None:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
            "NUMBA_CACHE_DIR": str(get_cache_directories()[0]),
            "OPENBLAS_NUM_THREADS": "1",
        }
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve_requests()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env=environment,
        )
        self.idle_timer: threading.Timer | None = None

    def compile_kernel(self, kernel_name: str, signature: Any) -> None:
        """Return when the kernel is compiled. Raise OSError if the process has ended."""
        pickle.dump((kernel_name, signature), self.process.stdin)
        if not self.process.stdout.read(1):
            raise BrokenPipeError

    def stop(self) -> None:
        with self.process:
            self.process.kill()


class WorkerPool:
    """Decides where each kernel is compiled, and starts and stops the workers."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(_MAX_WORKER_COUNT)
        self._idle_workers: list[_Worker] = []
        self._request_count = 0
        # In a frozen program or an embedding server, `sys.executable` is that program.
        self._is_enabled = Path(sys.executable or "").name.lower().startswith("python")

    @contextmanager
    def delegate_if_busy(self, kernel_name: str, signature: Any) -> Iterator[None]:
        """Enclose the loading or compilation of a kernel that the cache lacks.

        A worker compiles it first if another thread is inside this context, or a worker is idle.

        Args:
            kernel_name: As in "cuvee.data.csr:count_keys".
            signature: The Numba types of the arguments.
        """
        with self._lock:
            should_delegate = self._is_enabled and bool(self._request_count or self._idle_workers)
            self._request_count += 1
        try:
            if should_delegate and ensure_writable(get_cache_directories()[0]):
                with self._slots:
                    self._compile_in_worker(kernel_name, signature)
            yield
        finally:
            with self._lock:
                self._request_count -= 1

    def _compile_in_worker(self, kernel_name: str, signature: Any) -> None:
        try:
            with self._borrow_worker() as worker:
                worker.compile_kernel(kernel_name, signature)
        except OSError, pickle.PicklingError:
            self._is_enabled = False

    @contextmanager
    def _borrow_worker(self) -> Iterator[_Worker]:
        with self._lock:
            worker = self._idle_workers.pop() if self._idle_workers else _Worker()
        if worker.idle_timer:
            worker.idle_timer.cancel()
        try:
            yield worker
        except BaseException:
            worker.stop()
            raise
        worker.idle_timer = threading.Timer(_IDLE_TIMEOUT_SECONDS, self._stop_if_idle, [worker])
        worker.idle_timer.daemon = True
        with self._lock:
            self._idle_workers.append(worker)
            worker.idle_timer.start()

    def _stop_if_idle(self, worker: _Worker) -> None:
        with self._lock:
            if worker in self._idle_workers:
                self._idle_workers.remove(worker)
                worker.stop()


@cache
def get_worker_pool(process_id: int) -> WorkerPool:
    """Return the pool of `process_id`; a forked process must not share its parent's pipes."""
    return WorkerPool()


def serve_requests() -> None:
    """Run a worker: compile each kernel that standard input names, and reply with one byte."""
    gc.set_threshold(200_000)  # The compiler allocates much, and frees little.
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    with suppress(EOFError):
        while True:
            kernel_name, signature = pickle.load(sys.stdin.buffer)
            pkgutil.resolve_name(kernel_name).compile(signature)
            replies.write(b"\n")
            replies.flush()
    os._exit(0)  # Freeing the compiler's objects would take a second.
