"""The disk cache of compiled kernels: one immutable file for each kernel, signature and CPU.

Numba's own cache misses edits to a kernel's helpers, must be writable to be read, depends on the
installation's path, and has an index file that concurrent processes can corrupt.
"""

import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast, override

import numba
from numba.core import serialize, types
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.sigutils import normalize_signature
from platformdirs import user_cache_path

INSTALLATION_DIRECTORY = Path(sys.prefix, "share", "cuvee", "kernels")
"""Where `cuvee compile` writes, so that every user of the installation finds the kernels."""

_X86_64_V3_FEATURES = {"+avx2", "+bmi", "+bmi2", "+f16c", "+fma", "+lzcnt", "+movbe"}
_CONFIG: Any = numba.config


def get_cache_directories() -> list[Path]:
    """Return the directories that are searched. New kernels are written to the first."""
    if _CONFIG.CACHE_DIR:
        return [Path(_CONFIG.CACHE_DIR)]
    return [user_cache_path("cuvee"), INSTALLATION_DIRECTORY]


def ensure_writable(directory: Path) -> bool:
    """Create `directory` if possible, and return whether this process may write to it."""
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return os.access(directory, os.W_OK)


def get_portable_cpu_name() -> str:
    """Return LLVM's name of a baseline instruction set that this CPU, like most others, has."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return "x86-64-v3" if set(features.split(",")) >= _X86_64_V3_FEATURES else "generic"


class KernelCache(NullCache):
    """The compiled versions of one function. A damaged file or a full disk is only a cache miss."""

    def __init__(self, function: Callable[..., Any], options: object) -> None:
        self._name = f"{function.__module__}.{function.__name__}"
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        self._key = (
            _compute_fingerprint(function.__module__),
            function.__code__.co_firstlineno,
            serialize.dumps(cells) if cells else None,
            options,
            numba.__version__,
            sys.implementation.cache_tag,
            _CONFIG.BOUNDSCHECK,
        )

    def has_overload(self, signature: Any) -> bool:
        return any(map(os.path.exists, self._iter_paths(signature)))

    @override
    def load_overload(self, signature: Any, target_context: Any) -> Any:
        if self._name.startswith("cuvee."):
            rtsys.initialize(target_context)  # All that these kernels need of the slow `refresh`.
        else:
            target_context.refresh()
        for path in self._iter_paths(signature):
            with suppress(EOFError, OSError, pickle.UnpicklingError):
                argument_types, state = pickle.loads(path.read_bytes())
                if argument_types == signature:  # Distinct tuple classes can have one name.
                    return CompileResult._rebuild(target_context, *state)
        return None

    @override
    def save_overload(self, signature: Any, result: Any) -> None:
        if result.lifted or result.library.has_dynamic_globals:
            return  # The code holds addresses of this process.
        path = next(self._iter_paths(signature))
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                temporary_path.write_bytes(serialize.dumps((signature, result._reduce())))
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)

    def _iter_paths(self, signature: Any) -> Iterator[Path]:
        """Yield the paths of the code for this CPU, then those of the portable code."""
        target = cpu_target.target_context.codegen().magic_tuple()
        argument_types, return_type = normalize_signature(signature)
        description = [_describe_type(each) for each in (*argument_types, return_type)]
        for each_target in target, (target[0], get_portable_cpu_name(), ""):
            key = self._key, each_target, description
            digest = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
            for directory in get_cache_directories():
                yield directory / f"{self._name}-{digest}.nbc"


def _describe_type(numba_type: Any) -> object:
    """Return the name of a type, with the field names that a named tuple's name lacks."""
    if isinstance(numba_type, types.BaseTuple):
        fields = getattr(numba_type, "fields", ())
        return str(numba_type), fields, [_describe_type(each) for each in cast(Any, numba_type)]
    return str(numba_type)


@cache
def _compute_fingerprint(module_name: str) -> str:
    """Hash a module's source, its numeric constants, and the modules whose kernels it imports."""
    module = sys.modules[module_name]
    namespace = dict(vars(module))
    dependencies = {
        value.__module__
        for value in namespace.values()
        if isinstance(value, Dispatcher)
        or (type(value).__module__.startswith("numba.") and callable(value))
    }
    constants = {name: value for name, value in namespace.items() if isinstance(value, int | float)}
    source = Path(getattr(module, "__file__", None) or "")
    digest = hashlib.sha256(source.read_bytes() if source.is_file() else b"")
    digest.update(repr(constants).encode())
    for dependency in sorted(dependencies - {module_name}):
        if not dependency.startswith("numba"):
            digest.update(_compute_fingerprint(dependency).encode())
    return digest.hexdigest()
