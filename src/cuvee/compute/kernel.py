"""The Numba decorators that compile every kernel."""

import os
import sys
import threading
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, cast, override

import numba
from numba.core import types
from numba.core.registry import CPUDispatcher

from cuvee.compute.compilation.cache import KernelCache
from cuvee.compute.compilation.pipeline import Callee, KernelCompiler
from cuvee.compute.compilation.workers import get_worker_pool

# The fastmath flags that vectorization needs. `nnan` and `ninf` would break isnan.
_FASTMATH = "arcp", "contract", "nsz", "reassoc"
_OPTIONS = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` in Numba's nopython mode, at its first call with each signature.

    It releases the GIL, and is cached on disk under a digest of its file, of the numeric constants
    that the file imports, and of the files of the kernels that it imports.
    """
    return _create_kernel(function, is_inline=False)


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a small helper as `kernel` does, and inline it into the kernels that call it."""
    return _create_kernel(function, is_inline=True)


def _create_kernel[Function: Callable[..., Any]](function: Function, is_inline: bool) -> Function:
    config: Any = numba.config
    return function if config.DISABLE_JIT else cast(Function, _Kernel(function, is_inline))


class _Kernel(CPUDispatcher):
    def __init__(self, function: Callable[..., Any], is_inline: bool) -> None:
        options = _OPTIONS | {"fastmath": set(_FASTMATH)}
        super().__init__(function, targetoptions=options, pipeline_class=KernelCompiler)
        self._is_inline, self._compile_lock = is_inline, threading.Lock()
        if Path(function.__code__.co_filename).is_file():  # A notebook cell has no file to hash.
            self._cache: Any = KernelCache(function, (_OPTIONS, _FASTMATH))

    @cached_property
    def _callee(self) -> Any:
        return Callee(self.py_func, self.targetoptions, self._is_inline)

    @property
    @override
    def _numba_type_(self) -> Any:
        """What compiled callers see of this one. A recursive call sees the kernel itself."""
        return types.Dispatcher(self if self.is_compiling else self._callee)

    @override
    def compile(self, signature: Any) -> Any:
        # Importing other modules than Cuvee's in a worker could run a user's script.
        if not self.__module__.startswith("cuvee."):
            return super().compile(signature)
        with self._compile_lock:  # Threads that need the same kernel wait for one compilation.
            if signature in self.overloads or self._cache.has_overload(signature):
                return super().compile(signature)
            name = f"{self.__module__}:{self.py_func.__qualname__}"
            with get_worker_pool(os.getpid()).delegate_if_busy(name, signature):
                return super().compile(signature)

    @override
    def __reduce__(self) -> Any:
        """Pickle by name, as a plain function is, unless other processes cannot import it."""
        module = sys.modules.get(self.__module__)
        if (
            self.__module__ != "__main__"
            and getattr(module, self.py_func.__qualname__, None) is self
        ):
            return self.py_func.__qualname__
        return _create_kernel, (self.py_func, self._is_inline)
