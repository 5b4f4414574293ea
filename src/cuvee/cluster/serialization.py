"""Pickling for Dask: cached properties are dropped, and arrays arrive writable for kernels."""

import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl


def serialize(
    value: object, get_reference_index: Callable[[Any], int | None] = lambda obj: None
) -> bytes:
    """Pickle `value`.

    An object for which `get_reference_index` returns an index is left out, and `deserialize` takes
    it from that index of its `references`.
    """
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            return get_reference_index(obj)

        def reducer_override(self, obj: Any) -> Any:
            if type(obj) is np.ndarray and not obj.flags.writeable:
                return obj.copy("K").__reduce_ex__(5)  # Numba recompiles for read-only arrays.
            if cached := _get_cached_property_names(obj):
                state = {
                    name: attribute for name, attribute in vars(obj).items() if name not in cached
                }
                return object.__new__, (type(obj),), state
            return super().reducer_override(obj)

    file = io.BytesIO()
    Pickler(file, protocol=5).dump(value)
    return file.getvalue()


def deserialize(payload: bytes, references: Sequence[Any] = ()) -> Any:
    """Unpickle the output of `serialize`, resolving its indices in `references`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return references[index]

    return Unpickler(io.BytesIO(payload)).load()


def collect_references(value: object, extra_types: tuple[type, ...] = ()) -> list[Any]:
    """Return the arrays, series, frames and `extra_types` instances that `value` references."""
    found: dict[int, Any] = {}

    def record_reference(obj: Any) -> int | None:
        if isinstance(obj, (np.ndarray, pl.Series, pl.DataFrame, *extra_types)):
            found[id(obj)] = obj
        return 0 if isinstance(obj, np.ndarray | pl.Series | pl.DataFrame) else None

    serialize(value, record_reference)
    return list(found.values())


def get_byte_size(obj: object) -> int:
    """Return the size in bytes of an array, a series or a frame, and 0 for any other object."""
    if isinstance(obj, pl.Series | pl.DataFrame):
        return int(obj.estimated_size())
    return obj.nbytes if isinstance(obj, np.ndarray) else 0


@dataclass(frozen=True, repr=False)
class TaskResult:
    """Wraps a value so that Dask sizes, transfers and spills it with this module's functions."""

    value: Any

    def __sizeof__(self) -> int:
        return len(self.value) if isinstance(self.value, bytes) else self._byte_size

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_task_result, (serialize(self.value),)

    @cached_property
    def _byte_size(self) -> int:
        return sum(map(get_byte_size, collect_references(self.value)))


def _load_task_result(payload: bytes) -> TaskResult:
    return TaskResult(deserialize(payload))


def _get_cached_property_names(obj: object) -> set[str]:
    names = () if isinstance(obj, type) else getattr(obj, "__dict__", ())
    return {name for name in names if isinstance(getattr(type(obj), name, None), cached_property)}
